"""A consumer receives the later messages of each group that it holds, and a group is redelivered in order."""

from itertools import permutations

import pytest

from qmgr.protocols.amqp10.performatives import Accepted, Coordinator, Modified, Released, TransactionalState
from tests.protocols.amqp10.fixtures import connect, list_bodies, put_bodies, take_bodies

REQUEUED = Modified(delivery_failed=True)


def list_attempts(deliveries):
    return [(delivery.body, delivery.delivery_count + 1) for delivery in deliveries]


def test_later_messages_go_to_the_holder_within_its_credit(node, client):
    other_client = connect(node)
    put_bodies(node, b"1", key="x")
    (first,) = client.send_flow(client.open_receiver("ORDERS"), 1)
    assert other_client.send_flow(other_client.open_receiver("ORDERS"), 10) == []
    # The holder's get now waits behind one that finds nothing.
    assert client.send_flow(first.handle, 2) == []
    put_bodies(node, b"2", b"3", b"4", key="x")
    successors = client.read_replies()
    assert list_bodies(successors) == [b"2", b"3"]
    for delivery in [first, *successors]:
        assert other_client.read_replies() == []
        client.settle(delivery, Accepted())
    assert list_bodies(other_client.read_replies()) == [b"4"]


def test_two_links_of_one_connection_do_not_share_a_group(node, client):
    put_bodies(node, b"1", b"2", key="x")
    assert list_bodies(client.send_flow(client.open_receiver("ORDERS"), 1)) == [b"1"]
    assert client.send_flow(client.open_receiver("ORDERS"), 10) == []


def test_repeated_rollbacks_keep_the_order_and_count_attempts(node, client):
    coordinator, handle = client.open_sender(Coordinator()), client.open_receiver("ORDERS")
    put_bodies(node, b"1", b"2", b"3", key="x")
    for expected_attempts in [[1, 1], [2], [3, 2, 1], [4, 3, 2]]:
        deliveries = client.send_flow(handle, len(expected_attempts))
        assert list_attempts(deliveries) == list(zip([b"1", b"2", b"3"], expected_attempts, strict=False))
        transaction_id = client.declare_transaction(coordinator)
        for delivery in deliveries:
            client.settle(delivery, TransactionalState(transaction_id, Accepted()))
        client.discharge_transaction(coordinator, transaction_id, fail=expected_attempts != [4, 3, 2])
    assert client.send_flow(handle, 10) == []


@pytest.mark.parametrize("indexes", list(permutations(range(3))))
def test_group_is_redelivered_in_order_after_settlements_in_any_order(node, client, indexes):
    other_client = connect(node)
    put_bodies(node, b"1", b"2", b"3", b"4", key="x")
    deliveries = client.send_flow(client.open_receiver("ORDERS"), 3)
    other_client.send_flow(other_client.open_receiver("ORDERS"), 10)
    for index in indexes:
        assert other_client.read_replies() == []
        client.settle(deliveries[index], [Released(), REQUEUED, REQUEUED][index])
    assert list_attempts(other_client.read_replies()) == [(b"1", 1), (b"2", 2), (b"3", 2), (b"4", 1)]


def test_requeue_pauses_the_group_until_its_later_messages_are_settled(node, client):
    put_bodies(node, b"1", b"2", key="x")
    first, second = client.send_flow(client.open_receiver("ORDERS"), 10)
    assert client.settle(first, REQUEUED) == []
    put_bodies(node, b"3", key="x")
    assert client.read_replies() == []
    assert list_bodies(client.settle(second, Accepted())) == [b"1", b"3"]


def test_requeued_last_message_returns_to_the_holder(node, client):
    put_bodies(node, b"1", b"2", key="x")
    _, second = client.send_flow(client.open_receiver("ORDERS"), 10)
    assert list_attempts(client.settle(second, REQUEUED)) == [(b"2", 2)]
    assert take_bodies(node) == []
