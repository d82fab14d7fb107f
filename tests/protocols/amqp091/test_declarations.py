"""Each field of the exchange and queue methods reaches the node, and each result reaches the client."""

import pytest
from pamqp.commands import Basic, Channel, Exchange, Queue

from qmgr.api.operating import ListQueues
from qmgr.api.tokens import Scope
from tests.harness.gateway import GatewayNode
from tests.protocols.amqp091.frame_client import FrameClient, assert_closed, list_bodies, list_names

TWO_NODES = """
insecure = true
[nodes.HQ]
address = "127.0.0.1:1"
[nodes.HQ.queues.orders]
target = "ORDERS@DEPOT"
[nodes.DEPOT.queues.ORDERS]
[systems]
erp = { node = "HQ" }
web = { node = "HQ" }
[classes.price]
[[routes]]
class = "price"
source = "erp"
destination = "web"
"""


def test_bindings_route_until_they_are_removed(client):
    queue = client.declare_queue(exclusive=True)
    client.call(Exchange.Declare(exchange="events", exchange_type="topic"))
    client.call(Exchange.Declare(exchange="by-shop", exchange_type="headers", internal=True))
    exchange_binding = {"destination": "by-shop", "source": "events", "routing_key": "order.#"}
    queue_binding = {"queue": queue, "exchange": "by-shop", "arguments": {"shop": 7}}
    for method, expected_count in (
        (Exchange.Bind(**exchange_binding), 0),
        (Queue.Bind(**queue_binding), 1),
        (Exchange.Unbind(**exchange_binding), 0),
        (Exchange.Bind(**exchange_binding), 1),
        (Queue.Unbind(**queue_binding), 0),
    ):
        assert client.call(method).name == method.name + "Ok"
        for routing_key, shop in ("order.new", 7), ("order.new", 8), ("price.new", 7):
            client.publish(routing_key, b"x", exchange="events", headers={"shop": shop})
        assert client.call(Queue.Purge(queue=queue)).message_count == expected_count
    assert_closed(client.publish("", b"x", exchange="by-shop"), Channel.Close, 403)


@pytest.mark.parametrize(
    ("method", "reply_code"),
    [
        (Queue.Declare(queue="jobs", durable=True), 406),
        (Queue.Declare(queue="other", arguments={"x-single-active-consumer": True}), 406),
        (Queue.Declare(queue="other", passive=True), 404),
        (Queue.Delete(queue="jobs", if_empty=True), 406),
        (Exchange.Declare(exchange="events", exchange_type="fanout"), 406),
        (Exchange.Declare(exchange="other", exchange_type="", passive=True), 404),
        (Exchange.Delete(exchange="events", if_unused=True), 406),
    ],
)
def test_failed_request_closes_the_channel_and_changes_nothing(node, client, method, reply_code):
    client.call(Exchange.Declare(exchange="events"))
    client.call(Queue.Bind(queue=client.declare_queue("jobs"), exchange="events"))
    client.publish("", b"1", exchange="events")
    assert_closed(client.send(method), Channel.Close, reply_code)
    other_client = FrameClient(node).open()
    other_client.publish("", b"2", exchange="events")
    assert other_client.call(Queue.Delete(queue="jobs")).message_count == 2


def test_expired_message_is_dead_lettered_with_its_history(client):
    arguments = {"x-message-ttl": 100, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "expired"}
    client.declare_queue("expired")
    client.publish(client.declare_queue("short", arguments=arguments), b"x")
    client.receive(5)
    assert client.call(Basic.Get(queue="short")).name == "Basic.GetEmpty"
    (death,) = client.call(Basic.Get(queue="expired")).properties.headers["x-death"]
    assert (death["queue"], death["reason"], death["count"]) == ("short", "expired", 1)


def test_delay_header_postpones_the_delivery(client):
    client.consume("ORDERS")
    assert client.publish("ORDERS", b"x", headers={"x-delay": 5000}) + client.receive(4) == []
    assert list_bodies(client.receive(2)) == [b"x"]


def test_messages_reach_other_nodes_and_the_routes_of_a_class(tmp_path):
    node = GatewayNode(tmp_path, TWO_NODES)
    token = node.create_token(Scope.SYSTEM, system="erp", put=("orders",), declare=("events",))
    client = FrameClient(node, token).open()
    replies = client.send(Exchange.Declare(exchange="events"))
    replies += client.send(Queue.Bind(queue=client.declare_queue("orders", durable=True), exchange="events"))
    for exchange, routing_key in ("", "ORDERS@DEPOT"), ("", "orders"), ("events", ""), ("price", ""):
        replies += client.publish(routing_key, b"x", exchange=exchange, mandatory=True)
    assert list_names(replies) == ["Exchange.DeclareOk", "Queue.BindOk"]
    assert node.call(ListQueues("DEPOT"))[0].depth == 3
    (price,) = FrameClient(node, node.create_token(Scope.SYSTEM, system="web")).open().consume("web")
    assert price.properties.headers == {"qmgr_class": "price", "qmgr_source": "erp"}
    node.close()
