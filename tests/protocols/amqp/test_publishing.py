"""Publishes of an AMQP session: batching, order, results and limits."""

import pytest

from qmgr.api import ids
from qmgr.api.limits import MAX_BATCHED, MAX_INLINE
from qmgr.api.objects import Bind, DeclareExchange, DeclareQueue, DeleteQueue
from qmgr.api.tokens import Scope
from qmgr.codecs.metadata import ParsedMessage
from qmgr.errors import DedupeConflict, Forbidden, NoSpace, NotFound, QueueFull
from qmgr.protocols.amqp import publisher, space_monitor
from qmgr.protocols.amqp.interfaces import Outcome, PublishStatus
from tests.harness.gateway import list_bodies

STORED, UNROUTABLE = PublishStatus.STORED, PublishStatus.UNROUTABLE


def list_result_kinds(client):
    """Return each publish's status, or the class of its error."""
    client.node.run_until_idle()
    return [result if isinstance(result, PublishStatus) else type(result) for _, result in client.results]


def test_publishes_of_all_connections_share_one_batch_and_survive_restart(node):
    clients = [node.connect(), node.connect()]
    for number in range(6):
        clients[number % 2].publish("ALIAS" if number % 3 else "ORDERS", b"%d" % number)
    node.run_until_idle()
    assert clients[0].results == [(b"0", STORED), (b"2", STORED), (b"4", STORED)]
    node.restart()
    messages = node.create_client().get("ORDERS", 10)
    assert [message.body for message in messages] == [b"0", b"1", b"2", b"3", b"4", b"5"]
    assert len({ids.parse_message_id(message.id)[0] for message in messages}) == 1


def test_consecutive_publishes_get_one_callback(node, client):
    calls = []
    stream = client.session.create_publisher(lambda tags, result: calls.append((tags, result)))
    for tag in range(500):
        stream.publish_message("", "ORDERS", ParsedMessage(b"x", {}), tag)
    node.run_until_idle()
    assert calls == [(list(range(500)), STORED)]


def test_results_keep_the_order_of_the_publishes(node, client):
    client.publish("ORDERS", b"1")
    client.publish("MISSING", b"2")
    client.publish("ORDERS", b"3", dedupe_key="key")
    client.publish("ORDERS", b"4", dedupe_key="key")
    client.publish("ORDERS", b"3", dedupe_key="key")
    client.publish("ORDERS", b"6" * (MAX_BATCHED + 1))
    client.publish("ORDERS", b"7")
    assert list_result_kinds(client) == [STORED, UNROUTABLE, STORED, DedupeConflict, STORED, STORED, STORED]
    assert [tag[:1] for tag, _ in client.results] == [b"1", b"2", b"3", b"4", b"3", b"6", b"7"]
    assert [body[:1] for body in list_bodies(node, "ORDERS")] == [b"1", b"3", b"6", b"7"]


def test_full_queue_rejects_only_the_publishes_that_do_not_fit(node, client):
    other_client = node.connect()
    client.publish("SMALL", b"1", b"2", b"3", b"4", b"5")
    other_client.publish("ORDERS", b"other")
    assert list_result_kinds(client) == [STORED] * 3 + [QueueFull] * 2
    assert list_result_kinds(other_client) == [STORED]
    assert list_bodies(node, "SMALL") == [b"1", b"2", b"3"]


@pytest.mark.parametrize("padding", [0, MAX_BATCHED])
def test_priority_and_ttl_apply_to_each_message(node, client, padding):
    client.publish("ORDERS", b"default" + bytes(padding))
    client.publish("ORDERS", b"expiring" + bytes(padding), ttl=1000)
    client.publish("ORDERS", b"urgent" + bytes(padding), priority=9, ttl=60_000)
    node.run_until_idle()
    node.run_until_idle(2)
    assert [body.rstrip(b"\0") for body in list_bodies(node, "ORDERS")] == [b"urgent", b"default"]


def test_body_above_the_inline_limit_is_stored_and_delivered_whole(node, client):
    body = bytes(range(256)) * (3 * MAX_INLINE // 256) + b"end"
    client.publish("ORDERS", body)
    assert list_result_kinds(client) == [STORED]
    assert client.consume("ORDERS", is_browser=True).bodies == [body]
    assert client.consume("ORDERS").bodies == [body]


def test_unknown_exchange_and_missing_right_raise_at_the_publish(node):
    client = node.connect(node.create_token(Scope.SYSTEM, system="till", put=("ORDERS",), declare=("app.*",)))
    with pytest.raises(NotFound):
        client.publish("key", b"1", exchange="app.missing")
    with pytest.raises(Forbidden):
        client.publish("OTHER", b"2")
    client.publish("", b"routed", exchange="order")
    client.publish("", b"no route", exchange="audit")
    assert list_result_kinds(client) == [STORED, UNROUTABLE]
    assert list_bodies(node, "erp") == [b"routed"]


def test_reload_before_the_batch_is_stored_authorizes_the_publish_again(node):
    client = node.connect(node.create_token(Scope.SYSTEM, system="till", put=("ORDERS",)))
    client.publish("ALIAS", b"1")
    node.reload(node.config_text.replace('target = "ORDERS"', 'target = "OTHER"'))
    assert list_result_kinds(client) == [Forbidden]
    assert list_bodies(node, "OTHER") == []


def test_queue_deleted_after_routing_makes_the_publish_unroutable(node, client):
    other_client = node.connect()
    client.call(DeclareQueue("temporary"))
    client.publish("temporary", b"1")
    other_client.session.call_handler(DeleteQueue("temporary"), lambda result: None)
    assert list_result_kinds(client) == [UNROUTABLE]


def test_later_request_sees_earlier_publishes(client):
    client.publish("ORDERS", b"1", b"2")
    assert client.call(DeclareQueue("ORDERS", passive=True)).message_count == 2


def test_extra_routing_keys_store_one_copy_in_each_queue(node, client):
    client.call(DeclareExchange("direct"))
    for queue, routing_key in ("ORDERS", "a"), ("ORDERS", "b"), ("OTHER", "b"):
        client.call(Bind("direct", queue, routing_key))
    client.publisher.publish_message("direct", "a", ParsedMessage(b"1", {}, extra_routing_keys=("b", "c")), 1)
    client.publisher.publish_message("", "MISSING", ParsedMessage(b"2", {}, extra_routing_keys=("ORDERS", "OTHER")), 2)
    assert list_result_kinds(client) == [STORED, STORED]
    assert list_bodies(node, "ORDERS") == list_bodies(node, "OTHER") == [b"1", b"2"]


def test_connection_waits_at_the_limit_of_pending_publishes(node, client, monkeypatch):
    monkeypatch.setattr(publisher, "MAX_PENDING_PUBLISHES", 10)
    for tag in range(10):
        assert not client.session.is_waiting
        client.publisher.publish_message("", "ORDERS", ParsedMessage(b"x", {}), tag)
    assert client.session.is_waiting
    assert list_result_kinds(client) == [STORED] * 10
    assert not client.session.is_waiting


def test_close_stores_the_pending_publishes(node, client):
    client.publish("ORDERS", b"1")
    client.close(is_clean=False)
    assert client.results == []
    assert list_bodies(node, "ORDERS") == [b"1"]


@pytest.mark.slow
def test_full_store_blocks_the_publisher_until_acks_free_space(create_node):
    node = create_node('max_bytes = "16MiB"\nhistory = "1s"')
    client = node.connect()
    while NoSpace not in list_result_kinds(client):
        client.publish("ORDERS", *[bytes(50_000)] * 10)
    stored_count = list_result_kinds(client).count(STORED)
    node.run_until_idle(5)
    (reason,) = client.blocked_reasons
    assert "rejected the put" in reason
    sink = client.consume("ORDERS")
    assert len(sink.messages) == stored_count
    client.settle(sink.messages, Outcome.ACCEPT)
    for _ in range(40):
        node.run_until_idle(space_monitor.CHECK_INTERVAL)
    assert client.blocked_reasons == [reason, None]
    client.publish("ORDERS", bytes(50_000))
    assert list_result_kinds(client)[-1] is STORED
