"""Unroutable publishes are reported, and replies reach another node through a queue of the network file."""

import pika
import pytest
from pamqp import frame
from pamqp.commands import Basic, Confirm, Exchange, Queue, Tx

from qmgr.api.operating import GetStatus, Trace
from qmgr.broker.objects.health import get_object_metrics
from qmgr.broker.unrouted_publishes import REPORT_SECONDS
from tests.harness.client_listener import create_login
from tests.harness.files import FAST_RETRIES
from tests.protocols.amqp091.frame_client import list_bodies, list_names

TWO_NODES = f"""insecure = true
systems = {{ erp = {{ node = "HQ" }}, till = {{ node = "SHOP1" }} }}
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
client_listen = "<HQ_clients>"
queues = {{ REQUESTS = {{}} }}
[nodes.SHOP1]
address = "<SHOP1>"
client_listen = "<SHOP1_clients>"
queues = {{ REPLIES = {{}} }}
"""


def get_problems(status):
    return {problem.subject: problem.text for problem in status.problems if "No queue matched" in problem.text}


def count_dropped(node):
    (family,) = [item for item in get_object_metrics(node.broker.objects) if "exchange_dropped" in item.name]
    return sum(sample.value for sample in family.samples)


def test_dropped_publishes_are_one_problem_with_the_latest_keys(node, client):
    client.call(Confirm.Select())
    assert list_names(client.publish("returned", b"x", mandatory=True)) == ["Basic.Return", "Basic.Ack"]
    assert get_problems(node.call(GetStatus())) == {}
    for number in range(5):
        assert list_names(client.publish(f"reply{number}", b"x")) == ["Basic.Ack"]
    text = get_problems(node.call(GetStatus()))["default exchange"]
    assert "5 messages" in text and "keys: 'reply4', 'reply3', 'reply2'." in text
    assert count_dropped(node) == 5
    dropped = node.broker.objects.catalog.exchanges[""].dropped_publishes
    assert not dropped.is_recent(dropped.dropped_at + REPORT_SECONDS + 1)


@pytest.mark.parametrize("exchange_type", ["fanout", "topic"])
def test_exchange_without_subscribers_is_counted_but_is_no_problem(node, client, exchange_type):
    client.call(Exchange.Declare(exchange="events", exchange_type=exchange_type))
    client.publish("task.sent", b"x", exchange="events")
    assert (get_problems(node.call(GetStatus())), count_dropped(node)) == ({}, 1)


@pytest.mark.parametrize("is_durable", [False, True])
def test_unmatched_topic_is_a_problem_only_with_a_durable_queue(node, client, is_durable):
    client.declare_queue("workers", durable=is_durable)
    client.call(Queue.Bind(queue="workers", exchange="amq.topic", routing_key="worker.#"))
    client.publish("task.sent", b"x", exchange="amq.topic")
    assert ("amq.topic" in get_problems(node.call(GetStatus()))) is is_durable


def test_transaction_drops_a_publish_only_at_its_commit(node, client):
    client.call(Tx.Select())
    client.publish("missing", b"x")
    client.call(Tx.Rollback())
    assert count_dropped(node) == 0
    client.publish("missing", b"x", b"y")
    client.call(Tx.Commit())
    assert count_dropped(node) == 2


@pytest.mark.parametrize("has_exchange", [False, True])
def test_reject_just_before_auto_deletion_is_dead_lettered_or_explained(node, client, has_exchange):
    client.declare_queue("failed")
    arguments = {"x-dead-letter-exchange": "" if has_exchange else "missing", "x-dead-letter-routing-key": "failed"}
    client.declare_queue("work", auto_delete=True, arguments=arguments)
    message_id = node.create_client().put("work", b"x")
    (delivery,) = client.consume("work")
    methods = Basic.Reject(delivery.delivery_tag, requeue=False), Basic.Cancel(delivery.consumer_tag)
    client.send_data(b"".join(frame.marshal(method, 1) for method in methods))
    assert "work" not in node.broker.objects.catalog.queues
    assert list_bodies(client.consume("failed")) == [b"x"] * has_exchange
    assert ("dead-letter" if has_exchange else "it was auto-delete") in str(node.call(Trace(message_id)))


@pytest.mark.slow
def test_reply_reaches_another_node_only_through_a_queue_of_the_network_file(network):
    hq, shop = network(TWO_NODES).start("HQ", "SHOP1")
    till_login = create_login(shop, system="till", put=("REQUESTS@HQ",), get=("REPLIES",))
    erp_login = create_login(hq, system="erp", put=("REPLIES@SHOP1",), get=("REQUESTS",))
    with (
        pika.BlockingConnection(pika.URLParameters(till_login.amqp_url)) as till_connection,
        pika.BlockingConnection(pika.URLParameters(erp_login.amqp_url)) as erp_connection,
    ):
        till, erp = till_connection.channel(), erp_connection.channel()
        till.confirm_delivery()
        erp.confirm_delivery()
        temporary_queue = till.queue_declare("", exclusive=True).method.queue
        till.basic_consume("amq.rabbitmq.reply-to", lambda *arguments: None, auto_ack=True)
        requests = erp.consume("REQUESTS", auto_ack=True, inactivity_timeout=60)
        for reply_to in temporary_queue, "amq.rabbitmq.reply-to", "REPLIES@SHOP1":
            till.basic_publish(
                "", "REQUESTS@HQ", b"request", pika.BasicProperties(reply_to=reply_to, correlation_id="7")
            )
            _, request, _ = next(requests)
            erp.basic_publish(
                "", request.reply_to, b"reply", pika.BasicProperties(correlation_id=request.correlation_id)
            )
        _, reply, body = next(till.consume("REPLIES", auto_ack=True, inactivity_timeout=60))
    assert (reply.correlation_id, body) == ("7", b"reply")
    text = get_problems(hq.client.call(GetStatus()))["default exchange"]
    assert "2 messages" in text and temporary_queue in text
