"""A lost connection redelivers its messages, and only a message that keeps crashing its consumer is failed."""

import pytest

from qmgr.api.operating import ListMessages
from qmgr.api.status import Status
from qmgr.protocols.amqp.interfaces import Outcome
from qmgr.protocols.amqp.prefetch import PrefetchLimit
from qmgr.protocols.amqp.queue_consumer import MAX_ISOLATION_TIMEOUT, MIN_ISOLATION_TIMEOUT
from tests.harness.gateway import create_bodies, list_bodies


def list_failed_bodies(node):
    return [message.body for message in node.call(ListMessages("ORDERS", status=Status.ERROR, body_bytes=100)).messages]


def cut_connections(node, count):
    """Connect a consumer and lose its connection, `count` times."""
    for _ in range(count):
        client = node.connect()
        client.consume("ORDERS")
        client.close(is_clean=False)


def test_one_lost_connection_redelivers_the_whole_prefetch_at_once(node, client):
    client.publish("ORDERS", *create_bodies(1000))
    cut_connections(node, 1)
    sink = client.consume("ORDERS")
    assert sink.bodies == create_bodies(1000)
    assert {message.attempt for message in sink.messages} == {2}


def test_clean_closes_never_fail_a_message(node, client):
    client.publish("ORDERS", *create_bodies(5))
    for _ in range(10):
        consumer_client = node.connect()
        assert consumer_client.consume("ORDERS").bodies == create_bodies(5)
        consumer_client.close()
    assert list_failed_bodies(node) == []


def test_ack_before_the_connection_is_lost_still_applies(node, client):
    client.publish("ORDERS", b"1", b"2")
    client.session.settle_messages(client.consume("ORDERS").messages[:1], Outcome.ACCEPT)
    client.close(is_clean=False)
    assert list_bodies(node, "ORDERS") == [b"2"]


@pytest.mark.parametrize("processing_time", [0, 3])
def test_only_the_poison_message_is_failed(node, client, processing_time):
    bodies = [b"a", b"b", b"poison", b"c", b"d"]
    client.publish("ORDERS", *bodies)
    processed_bodies = []
    for _ in range(30):
        consumer_client = node.connect()
        sink = consumer_client.consume("ORDERS", prefetch_limits=[PrefetchLimit(250)])
        # The list grows while it is iterated.
        for index, message in enumerate(sink.messages):
            node.run_until_idle(processing_time)
            if sink.bodies[index] == b"poison":
                break
            processed_bodies.append(sink.bodies[index])
            consumer_client.settle([message], Outcome.ACCEPT)
        consumer_client.close(is_clean=False)
    assert list_failed_bodies(node) == [b"poison"]
    assert processed_bodies == [b"a", b"b", b"c", b"d"]


def test_consumer_that_acks_in_batches_waits_for_one_isolation_timeout(node, client):
    client.publish("ORDERS", *create_bodies(100))
    cut_connections(node, 2)
    sink = client.consume("ORDERS", prefetch_limits=[PrefetchLimit(50)])
    assert len(sink.bodies) == 1
    node.run_until_idle(MIN_ISOLATION_TIMEOUT)
    assert len(sink.bodies) == 50
    client.settle(sink.messages[:], Outcome.ACCEPT)
    assert sink.bodies == create_bodies(100)


def test_lost_connections_of_a_batch_consumer_fail_no_message(node, client):
    client.publish("ORDERS", *create_bodies(10))
    for _ in range(12):
        consumer_client = node.connect()
        sink = consumer_client.consume("ORDERS")
        node.run_until_idle(MAX_ISOLATION_TIMEOUT)
        assert sorted(sink.bodies) == create_bodies(10)
        consumer_client.close(is_clean=False)
    assert list_failed_bodies(node) == []


def test_drain_does_not_wait_for_an_isolation(node, client):
    client.publish("ORDERS", *create_bodies(5))
    cut_connections(node, 2)
    sink, counts_at_drain = client.consume("ORDERS", credit=10), []
    sink.consumer.drain_credit(lambda: counts_at_drain.append(len(sink.bodies)))
    node.run_until_idle()
    assert counts_at_drain == [5]
