"""Consumers and browsers of an AMQP session: credit, limits, settlement and flow control."""

import pytest

from qmgr.api.connections import ListConsumers
from qmgr.api.limits import MAX_GET_BYTES
from qmgr.api.objects import Bind, DeclareExchange, DeclareQueue, DeleteQueue
from qmgr.api.operating import ListMessages, ListQueues, Trace
from qmgr.api.status import Status
from qmgr.api.tokens import Scope
from qmgr.errors import BadRequest, Forbidden, NotFound, QuotaExceeded
from qmgr.protocols.amqp import session
from qmgr.protocols.amqp.interfaces import UNLIMITED, Outcome, PublishStatus
from qmgr.protocols.amqp.limits import MAX_UNSENT_BYTES
from qmgr.protocols.amqp.prefetch import PrefetchLimit
from tests.harness.gateway import RecordingSink, create_bodies, list_bodies, unwrap_result


def get_message(client, queue, **options):
    results = []
    client.session.get_message(queue, results.append, **options)
    client.node.run_until_idle()
    return unwrap_result(results)


def test_consumer_receives_no_more_than_its_credit(node, client):
    client.publish("ORDERS", *create_bodies(5))
    sink = client.consume("ALIAS", credit=2)
    assert (sink.bodies, sink.consumer.credit, sink.consumer.queue) == (create_bodies(2), 0, "ORDERS")
    sink.consumer.set_credit(10)
    node.run_until_idle()
    assert (sink.bodies, sink.consumer.credit) == (create_bodies(5), 7)
    sink.consumer.set_credit(0)
    client.publish("ORDERS", b"later")
    node.run_until_idle()
    assert len(sink.bodies) == 5


@pytest.mark.parametrize("is_browser", [False, True])
def test_drain_delivers_what_is_available_and_clears_the_credit(node, client, is_browser):
    client.publish("ORDERS", *create_bodies(3))
    sink, counts_at_drain = client.consume("ORDERS", credit=0, is_browser=is_browser), []
    for credit in 2, 5, 5:
        sink.consumer.set_credit(credit)
        sink.consumer.drain_credit(lambda: counts_at_drain.append(len(sink.bodies)))
        node.run_until_idle()
        assert sink.consumer.credit == 0
    assert counts_at_drain == [2, 3, 3]


def test_drain_ends_the_wait_of_an_idle_consumer(node, client):
    sink, drains = client.consume("ORDERS", credit=5), []
    sink.consumer.drain_credit(lambda: drains.append(sink.consumer.credit))
    node.run_until_idle()
    assert drains == [0]


def test_shared_prefetch_limit_holds_across_queues(node, client):
    limit = PrefetchLimit(3)
    sinks = [client.consume(queue, prefetch_limits=[limit]) for queue in ("ORDERS", "OTHER")]
    client.publish("ORDERS", *create_bodies(5))
    client.publish("OTHER", *create_bodies(5))
    node.run_until_idle()
    settled_messages = []
    for expected_count in 3, 3, 3, 1:
        messages = [message for sink in sinks for message in sink.messages if message not in settled_messages]
        assert len(messages) == expected_count
        settled_messages += messages
        client.settle(messages, Outcome.ACCEPT)
    assert [sink.bodies for sink in sinks] == [create_bodies(5)] * 2
    assert {message.attempt for message in settled_messages} == {1}


def test_backlog_of_one_queue_does_not_starve_another_under_a_shared_limit(node, client):
    client.publish("ORDERS", *create_bodies(20))
    client.publish("OTHER", *create_bodies(20))
    limit = PrefetchLimit(1)
    sinks = [client.consume(queue, prefetch_limits=[limit]) for queue in ("ORDERS", "OTHER")]
    for _ in range(9):
        client.settle(sinks[0].messages + sinks[1].messages, Outcome.ACCEPT)
    assert min(len(sink.bodies) for sink in sinks) >= 4


def test_auto_ack_of_many_batches_never_makes_the_connection_wait(node, client):
    node_client = node.create_client()
    for body in create_bodies(300):
        node_client.put("ORDERS", body)
    sink = client.consume("ORDERS", credit=0, is_auto_ack=True)
    sink.consumer.set_credit(UNLIMITED)
    node.broker.run_iteration()
    assert len(sink.bodies) == 300 and not client.session.is_waiting


def test_cancelled_consumer_no_longer_counts_as_one(node, client):
    sink = client.consume("ORDERS")
    assert node.call(ListQueues("ORDERS"))[0].consumers == 1
    sink.consumer.cancel()
    assert node.call(ListQueues("ORDERS"))[0].consumers == 0


def test_waiting_consumers_share_a_batch_evenly(node, client):
    sinks = [node.connect().consume("ORDERS", prefetch_limits=[PrefetchLimit(250)]) for _ in range(4)]
    client.publish("ORDERS", *create_bodies(100))
    node.run_until_idle()
    assert [len(sink.bodies) for sink in sinks] == [25] * 4


def test_each_outcome_has_its_effect(node, client):
    client.publish("ORDERS", b"accept", b"requeue", b"release", b"reject")
    sink = client.consume("ORDERS")
    for message, outcome in zip(sink.take_messages(), Outcome, strict=True):
        client.session.settle_messages([message], outcome, "bad total")
        client.session.settle_messages([message], Outcome.ACCEPT)
    node.run_until_idle()
    assert dict(zip(sink.bodies, [message.attempt for message in sink.messages], strict=True)) == {
        b"requeue": 2,
        b"release": 1,
    }
    (rejected_message,) = node.call(ListMessages("ORDERS", status=Status.ERROR, body_bytes=10)).messages
    assert (rejected_message.body, rejected_message.reason) == (b"reject", "bad total")


def test_rejection_goes_to_the_dead_letter_exchange(node, client):
    client.call(DeclareExchange("dead", "fanout"))
    client.call(Bind("dead", "OTHER"))
    client.call(DeclareQueue("work", arguments={"x-dead-letter-exchange": "dead"}))
    client.publish("work", b"1")
    client.settle(client.consume("work").messages, Outcome.REJECT)
    assert list_bodies(node, "OTHER") == [b"1"]


def test_ack_applies_before_the_cancellation_deletes_the_queue(node, client):
    client.call(DeclareQueue("work", auto_delete=True))
    client.publish("work", b"1")
    sink = client.consume("work")
    client.session.settle_messages(sink.messages, Outcome.ACCEPT)
    sink.consumer.cancel()
    (trace,) = node.call(Trace(sink.messages[0].id))
    assert [copy.status for copy in trace.copies] == [Status.PROCESSED]


def test_auto_ack_removes_messages_and_ignores_prefetch_limits(node, client):
    client.publish("ORDERS", *create_bodies(3))
    assert client.consume("ORDERS", is_auto_ack=True, prefetch_limits=[PrefetchLimit(1)]).bodies == create_bodies(3)
    node.restart()
    assert list_bodies(node, "ORDERS") == []


def test_lease_outlasts_time_and_cancellation(node, client):
    client.publish("ORDERS", b"1")
    sink = client.consume("ORDERS")
    sink.consumer.cancel()
    node.run_until_idle(86_400)
    assert node.connect().consume("ORDERS").bodies == []
    client.settle(sink.messages, Outcome.ACCEPT)
    assert node.call(ListMessages("ORDERS")).messages == []


def test_get_message_follows_earlier_operations(client):
    assert get_message(client, "ORDERS") == (None, 0)
    client.publish("ORDERS", b"1", b"2")
    message, remaining_count = get_message(client, "ORDERS")
    assert remaining_count == 1
    client.session.settle_messages([message], Outcome.REQUEUE)
    redelivered_message, _ = get_message(client, "ORDERS", is_auto_ack=True)
    assert (redelivered_message.id, redelivered_message.attempt) == (message.id, 2)
    with pytest.raises(NotFound):
        get_message(client, "MISSING")


def test_unsettled_messages_are_limited_for_a_connection_and_a_token(node, monkeypatch):
    monkeypatch.setattr(session, "MAX_UNSETTLED_PER_CONNECTION", 4)
    monkeypatch.setattr(session, "MAX_UNSETTLED_PER_TOKEN", 6)
    token = node.create_token()
    clients = [node.connect(token), node.connect(token), node.connect()]
    clients[0].publish("ORDERS", *create_bodies(20))
    sinks = [client.consume("ORDERS") for client in clients]
    assert [len(sink.bodies) for sink in sinks] == [4, 2, 4]
    assert "limit of its connection or token" in node.call(ListConsumers())[1].paused
    with pytest.raises(QuotaExceeded):
        get_message(clients[1], "ORDERS")
    clients[0].close()
    assert len(sinks[1].bodies) == 4


@pytest.mark.parametrize("options", [{}, {"is_auto_ack": True}, {"is_browser": True}])
def test_client_that_does_not_read_receives_a_bounded_amount(node, client, options):
    body_size, message_count = 200_000, 80
    node.create_client().put_many("ORDERS", [bytes(body_size)] * 10)
    client.publish("ORDERS", *[bytes(body_size)] * (message_count - 10))
    client.transport.is_stalled = True
    sinks = [client.consume("ORDERS", **options) for _ in range(2)]
    assert 0 < client.transport.unsent_bytes <= MAX_UNSENT_BYTES + MAX_GET_BYTES + 3 * body_size
    assert {info.paused for info in node.call(ListConsumers())} == {"the client is not reading its connection"}
    client.transport.resume_reading()
    node.run_until_idle()
    assert sum(len(sink.bodies) for sink in sinks) == message_count * (2 if "is_browser" in options else 1)


def test_unsettled_message_keeps_no_content(client):
    client.publish("ORDERS", bytes(1000))
    (message,) = client.consume("ORDERS").messages
    assert (message.body, message.received.segment.bodies, len(message.received.delivery.segment)) == (b"", [], 0)


def test_settlement_of_many_batches_precedes_later_operations(node, client):
    node_client = node.create_client()
    for body in create_bodies(300):
        node_client.put("ORDERS", body)
    sink = client.consume("ORDERS")
    sink.consumer.cancel()
    client.session.settle_messages(sink.messages, Outcome.REQUEUE)
    assert client.session.is_waiting
    while client.session.is_waiting:
        node.broker.run_iteration()
    assert client.call(DeclareQueue("ORDERS", passive=True)).message_count == 300
    assert list_bodies(node, "ORDERS") == create_bodies(300)


def test_deleting_the_queue_cancels_its_consumers(node, client):
    client.call(DeclareQueue("work"))
    client.publish("work", b"1")
    client.publish("ORDERS", b"2")
    sink, browser_sink = client.consume("work"), client.consume("work", is_browser=True)
    other_sink = client.consume("ORDERS")
    node.connect().call(DeleteQueue("work"))
    node.run_until_idle(1)
    assert isinstance(sink.error, NotFound) and isinstance(browser_sink.error, NotFound)
    client.settle(sink.messages + other_sink.messages, Outcome.ACCEPT)
    assert [info.queue for info in node.call(ListConsumers())] == ["ORDERS"]
    assert node.call(ListMessages("ORDERS")).messages == []


def test_failed_consumer_leaves_no_record(node, client):
    client.consume("ORDERS", is_exclusive=True)
    with pytest.raises(Forbidden):
        node.connect().consume("ORDERS")
    with pytest.raises(BadRequest):
        client.consume("OTHER", selector="a = = 1")
    assert len(node.call(ListConsumers())) == 1


def test_reload_that_removes_the_right_cancels_the_consumer(node):
    sink = node.connect(node.create_token(Scope.SYSTEM, system="till", get=("OTHER",))).consume("OTHER")
    node.reload(node.config_text.replace("OTHER = {}", "").replace("[systems]", '[systems]\nOTHER = { node = "HQ" }'))
    node.create_client().put("OTHER", b"private")
    assert sink.bodies == [] and isinstance(sink.error, Forbidden)
    assert [message.attempt for message in node.create_client().get("OTHER")] == [1]


@pytest.mark.parametrize("is_browser", [False, True])
def test_selector_leaves_the_other_messages(node, client, is_browser):
    for number in range(6):
        client.publish("ORDERS", b"%d" % number, headers={"number": number})
    sink = client.consume("ORDERS", credit=2, selector="number > 2", is_browser=is_browser)
    assert sink.bodies == [b"3", b"4"]
    sink.consumer.set_credit(UNLIMITED)
    node.run_until_idle()
    assert sink.bodies == [b"3", b"4", b"5"]
    assert list_bodies(node, "ORDERS") == create_bodies(6 if is_browser else 3)


def test_browser_skips_leased_scheduled_and_expired_messages(node, client):
    client.publish("ORDERS", b"leased", b"ready")
    client.publish("ORDERS", b"scheduled", delay=100)
    client.publish("ORDERS", b"expired", ttl=1)
    client.consume("ORDERS", credit=1)
    node.run_until_idle(1)
    sink = client.consume("ORDERS", is_browser=True)
    client.publish("ORDERS", b"new")
    node.run_until_idle()
    node.run_until_idle(1)
    assert sink.bodies == [b"ready", b"new"]


def test_any_token_can_reply_to_a_direct_reply_address_until_it_is_cancelled(node):
    requester = node.connect(node.create_token(Scope.SYSTEM, system="till"))
    replier = node.connect(node.create_token(Scope.SYSTEM, system="erp"))
    sink = RecordingSink(requester.output)
    consumer = requester.session.open_reply_consumer(sink, name="replies")
    consumer.set_credit(UNLIMITED)
    replier.publish(consumer.queue, b"reply")
    node.run_until_idle()
    assert consumer.queue.startswith("amq.rabbitmq.reply-to.") and sink.bodies == [b"reply"]
    consumer.cancel()
    node.run_until_idle()
    replier.publish(consumer.queue, b"late")
    assert replier.results[-1] == (b"late", PublishStatus.UNROUTABLE)
