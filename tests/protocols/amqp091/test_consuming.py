"""Consumers, gets, acknowledgements and prefetch limits."""

from datetime import UTC, datetime

import pytest
from pamqp.commands import Basic, Channel, Connection, Queue

from tests.protocols.amqp091.frame_client import FrameClient, assert_closed, list_bodies, list_names

BODIES = [b"1", b"2", b"3", b"4", b"5"]


@pytest.fixture
def client(client):
    """A client with `BODIES` in ORDERS."""
    client.publish("ORDERS", *BODIES)
    return client


def consume_after_disconnect(client):
    """Return what ORDERS delivers once `client` has closed its channel."""
    client.send(Channel.Close(200, "", 0, 0))
    return FrameClient(client.node).open().consume("ORDERS")


def test_all_properties_are_delivered_unchanged(client):
    properties = {
        "content_type": "application/json",
        "content_encoding": "gzip",
        "headers": {"shop": 7, "lines": [{"sku": "A"}], "raw": b"\xff"},
        "delivery_mode": 1,
        "priority": 200,
        "correlation_id": "c",
        "reply_to": "replies",
        "expiration": "600000",
        "message_id": "m",
        "timestamp": datetime(2020, 1, 2, tzinfo=UTC),
        "message_type": "order",
        "user_id": client.token.name,
        "app_id": "till",
    }
    client.publish("INVOICES", b"x", **properties)
    (delivery,) = client.consume("INVOICES")
    assert delivery.properties == Basic.Properties(**properties)
    assert (delivery.exchange, delivery.routing_key, delivery.redelivered) == ("", "INVOICES", False)
    assert delivery.consumer_tag.startswith("amq.ctag-")


def test_get_and_deliver_share_the_delivery_tags(client):
    message = client.call(Basic.Get(queue="ORDERS"))
    assert (message.delivery_tag, message.message_count, message.body) == (1, 4, b"1")
    assert [delivery.delivery_tag for delivery in client.consume("ORDERS")] == [2, 3, 4, 5]
    assert client.call(Basic.Get(queue="ORDERS")).name == "Basic.GetEmpty"


@pytest.mark.parametrize(
    ("methods", "expected_bodies"),
    [
        ([], BODIES),
        ([Basic.Ack(2)], [b"1", b"3", b"4", b"5"]),
        ([Basic.Ack(2), Basic.Ack(4, multiple=True)], [b"5"]),
        ([Basic.Ack(0, multiple=True)], []),
        ([Basic.Reject(1, requeue=False), Basic.Nack(3, multiple=True, requeue=False)], [b"4", b"5"]),
    ],
)
def test_closing_a_channel_redelivers_what_is_unsettled_in_order(client, methods, expected_bodies):
    client.consume("ORDERS")
    for method in methods:
        assert client.send(method) == []
    deliveries = consume_after_disconnect(client)
    assert list_bodies(deliveries) == expected_bodies
    assert all(delivery.redelivered for delivery in deliveries)


@pytest.mark.parametrize(
    ("method", "expected_bodies"),
    [
        (Basic.Reject(2, requeue=True), [b"2"]),
        (Basic.Nack(2, multiple=True, requeue=True), [b"1", b"2"]),
        (Basic.Recover(requeue=True), BODIES),
    ],
)
def test_requeued_messages_are_redelivered_with_new_tags(client, method, expected_bodies):
    client.consume("ORDERS")
    deliveries = [reply for reply in client.send(method) if reply.name != "Basic.RecoverOk"]
    assert list_bodies(deliveries) == expected_bodies
    assert (deliveries[0].delivery_tag, deliveries[0].redelivered) == (6, True)


@pytest.mark.parametrize("method", [Basic.Ack(1), Basic.Ack(6, multiple=True), Basic.Ack(0), Basic.Reject(99)])
def test_unknown_delivery_tag_closes_the_channel(client, method):
    client.consume("ORDERS")
    client.send(Basic.Ack(1))
    assert_closed(client.send(method), Channel.Close, 406, "unknown delivery tag")
    assert FrameClient(client.node).open().count_messages("ORDERS") == 4


def test_no_ack_settles_at_delivery_and_ignores_the_prefetch_limit(client):
    client.call(Basic.Qos(prefetch_count=1))
    assert client.call(Basic.Get(queue="ORDERS", no_ack=True)).body == b"1"
    assert list_bodies(client.consume("ORDERS", no_ack=True)) == BODIES[1:]
    assert consume_after_disconnect(client) == []


def test_prefetch_limit_applies_to_each_new_consumer(client):
    client.publish("INVOICES", *BODIES)
    client.call(Basic.Qos(prefetch_count=1))
    assert list_bodies(client.consume("ORDERS")) == [b"1"]
    client.call(Basic.Qos(prefetch_count=3))
    assert list_bodies(client.consume("INVOICES")) == BODIES[:3]
    assert list_bodies(client.send(Basic.Ack(1))) == [b"2"]


@pytest.mark.parametrize(("product", "is_global"), [("pika", True), ("py-amqp", False)])
def test_channel_prefetch_limit_is_shared_and_can_change(node, client, product, is_global):
    client.publish("INVOICES", *BODIES)
    consumer = FrameClient(node).open(product=product)
    consumer.call(Basic.Qos(prefetch_count=2, global_=is_global))
    assert len(consumer.consume("ORDERS") + consumer.consume("INVOICES")) == 2
    assert list_names(consumer.send(Basic.Qos(prefetch_count=3, global_=is_global))) == ["Basic.QosOk", "Basic.Deliver"]


def test_cancelled_consumer_keeps_its_unacked_messages(client):
    client.consume("ORDERS", consumer_tag="tag")
    assert client.call(Basic.Cancel("tag")).consumer_tag == "tag"
    assert client.publish("ORDERS", b"6") + client.send(Basic.Ack(5, multiple=True)) == []
    assert list_bodies(consume_after_disconnect(client)) == [b"6"]


def test_deleting_a_queue_cancels_its_consumers(node, client):
    legacy_client = FrameClient(node, client.token).open(capabilities={})
    queue = client.declare_queue("temporary")
    client.publish(queue, b"unacked")
    client.consume(queue, consumer_tag="tag")
    legacy_client.consume(queue)
    replies = {reply.name: reply for reply in client.send(Queue.Delete(queue=queue))}
    assert (sorted(replies), replies["Basic.Cancel"].consumer_tag) == (["Basic.Cancel", "Queue.DeleteOk"], "tag")
    assert client.send(Basic.Ack(1)) == []
    assert_closed(legacy_client.receive(), Channel.Close, 404)


def test_duplicate_consumer_tag_closes_the_connection(client):
    client.consume("INVOICES", consumer_tag="tag")
    assert_closed(client.send(Basic.Consume(queue="ORDERS", consumer_tag="tag")), Connection.Close, 530, "'tag'")


def test_exclusive_consumer_and_queue_exclude_other_connections(node, client):
    client.consume("INVOICES", exclusive=True)
    assert_closed(FrameClient(node).open().send(Basic.Consume(queue="INVOICES")), Channel.Close, 403)
    queue = client.declare_queue(exclusive=True)
    assert_closed(FrameClient(node).open().send(Basic.Consume(queue=queue)), Channel.Close, 405)


@pytest.mark.slow
def test_selector_argument_filters_messages(client):
    client.publish("ORDERS", b"urgent", headers={"level": 9})
    arguments = {"x-selector": "level > 5", "x-priority": 0, "x-cancel-on-ha-failover": True}
    assert list_bodies(client.consume("ORDERS", arguments=arguments)) == [b"urgent"]


@pytest.mark.parametrize(
    "options",
    [
        {"no_local": True},
        {"arguments": {"x-priority": 5}},
        {"arguments": {"x-stream-offset": "first"}},
        {"arguments": {"x-selector": 1}},
        {"arguments": {"x-selector": "level >"}},
    ],
)
def test_unsupported_consumer_option_is_refused(client, options):
    assert_closed(client.send(Basic.Consume(queue="ORDERS", **options)), Channel.Close, 406)
