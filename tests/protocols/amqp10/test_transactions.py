"""Local transactions."""

import pytest

from qmgr.protocols.amqp10.frames import encode_frame
from qmgr.protocols.amqp10.performatives import (
    RECEIVER,
    SENDER,
    Accepted,
    Close,
    Coordinator,
    Declare,
    Detach,
    Discharge,
    Disposition,
    End,
    TransactionalState,
)
from qmgr.server.client_quotas import Resource
from tests.protocols.amqp10.fixtures import encode_command, encode_payload, put_bodies, take_bodies


@pytest.fixture
def coordinator(client):
    return client.open_sender(Coordinator())


def forward_order(node, client, coordinator, settled=True):
    """Accept an order and send an invoice in a new transaction. Returns its id, and the order's delivery."""
    put_bodies(node, b"order")
    (delivery,) = client.send_flow(client.open_receiver("ORDERS"), 1)
    transaction_id = client.declare_transaction(coordinator)
    client.publish(client.open_sender("INVOICES"), b"invoice", state=TransactionalState(transaction_id))
    assert client.settle(delivery, TransactionalState(transaction_id, Accepted()), settled) == []
    return transaction_id, delivery


def read_queues(node, client):
    client.send(Close())
    return take_bodies(node), take_bodies(node, "INVOICES")


def test_commit_applies_publishes_and_settlements(node, client, coordinator):
    transaction_id, _ = forward_order(node, client, coordinator)
    assert take_bodies(node, "INVOICES") == []
    assert client.discharge_transaction(coordinator, transaction_id)[0].state == Accepted()
    assert read_queues(node, client) == ([], [b"invoice"])


def test_rollback_requeues_the_settled_deliveries(node, client, coordinator):
    transaction_id, delivery = forward_order(node, client, coordinator)
    assert client.discharge_transaction(coordinator, transaction_id, fail=True)[0].state == Accepted()
    (redelivery,) = client.send_flow(delivery.handle, 1)
    assert (redelivery.body, redelivery.delivery_count, take_bodies(node, "INVOICES")) == (b"order", 1, [])


def test_unsettled_delivery_stays_with_the_client_until_a_commit(node, client, coordinator):
    transaction_id, delivery = forward_order(node, client, coordinator, settled=False)
    client.discharge_transaction(coordinator, transaction_id, fail=True)
    assert take_bodies(node) == []
    transaction_id = client.declare_transaction(coordinator)
    client.settle(delivery, TransactionalState(transaction_id, Accepted()), settled=False)
    assert Disposition(SENDER, 0, 0, True, Accepted()) in client.discharge_transaction(coordinator, transaction_id)
    assert read_queues(node, client) == ([], [])


@pytest.mark.parametrize("frame", [Detach(0, closed=True), End(), Close()])
def test_transaction_rolls_back_when_its_coordinator_ends(node, client, coordinator, frame):
    forward_order(node, client, coordinator)
    client.send(frame)
    assert (take_bodies(node), take_bodies(node, "INVOICES")) == ([b"order"], [])
    assert node.registry.quotas[Resource.TRANSACTIONS].total == 0


def test_settlement_outlives_its_link(node, client, coordinator):
    transaction_id, delivery = forward_order(node, client, coordinator)
    client.send(Detach(delivery.handle, closed=True))
    assert take_bodies(node) == []
    client.discharge_transaction(coordinator, transaction_id)
    assert read_queues(node, client) == ([], [b"invoice"])


@pytest.mark.parametrize("address", ["DEPTH_1", "MISSING"])
def test_failed_publish_rolls_back_the_whole_transaction(node, client, coordinator, address):
    transaction_id, _ = forward_order(node, client, coordinator)
    client.publish(client.open_sender(None), b"a", b"b", to=address, state=TransactionalState(transaction_id))
    (reply,) = client.discharge_transaction(coordinator, transaction_id)
    assert reply.state.error.condition == "amqp:transaction:rollback"
    assert address in reply.state.error.description
    assert (take_bodies(node), take_bodies(node, "INVOICES"), take_bodies(node, "DEPTH_1")) == ([b"order"], [], [])


def test_pipelined_transaction_is_answered_in_order(node, client, coordinator):
    put_bodies(node, b"order")
    client.send_flow(client.open_receiver("ORDERS"), 1)
    handle, transaction_id = client.open_sender("INVOICES"), client.declare_transaction(coordinator)
    frames = [
        *(client.encode_transfer(handle, encode_payload(b"a"), state=TransactionalState(transaction_id)) for _ in "ab"),
        encode_frame(0, Disposition(RECEIVER, 0, 0, True, TransactionalState(transaction_id, Accepted())).encode()),
        client.encode_transfer(coordinator, encode_command(Discharge(transaction_id))),
    ]
    assert client.send_bytes(b"".join(frames)) == [
        Disposition(RECEIVER, 1, 2, True, TransactionalState(transaction_id, Accepted())),
        Disposition(RECEIVER, 3, 3, True, Accepted()),
    ]
    assert read_queues(node, client) == ([], [b"a", b"a"])


def test_concurrent_transactions_are_independent(node, client, coordinator):
    handle = client.open_sender("ORDERS")
    transaction_ids = [client.declare_transaction(coordinator) for _ in range(2)]
    for transaction_id, body in zip(transaction_ids, (b"a", b"b"), strict=True):
        client.publish(handle, body, state=TransactionalState(transaction_id))
    client.discharge_transaction(coordinator, transaction_ids[0], fail=True)
    client.discharge_transaction(coordinator, transaction_ids[1])
    assert take_bodies(node) == [b"b"]


def test_invalid_command_is_rejected(client, coordinator):
    for payload, condition in (
        (encode_command(Discharge(b"unknown")), "amqp:transaction:unknown-id"),
        (encode_command(Declare(global_id=b"xid")), "amqp:not-implemented"),
        (encode_command(Accepted()), "amqp:decode-error"),
        (encode_payload(b"not a command"), "amqp:decode-error"),
    ):
        (reply,) = client.send_bytes(client.encode_transfer(coordinator, payload))
        assert reply.state.error.condition == condition


def test_invalid_use_of_a_transaction_detaches_the_link(node, client, coordinator):
    (detach,) = client.publish(client.open_sender("ORDERS"), b"a", state=TransactionalState(b"unknown"))
    assert (detach.error.condition, take_bodies(node)) == ("amqp:transaction:unknown-id", [])
    (detach,) = client.send_flow(client.open_receiver("ORDERS"), 1, properties={"txn-id": b"any"})
    assert detach.error.condition == "amqp:not-implemented"
    (detach,) = client.send_bytes(client.encode_transfer(coordinator, encode_command(Declare()), settled=True))
    assert detach.error.condition == "amqp:illegal-state"
