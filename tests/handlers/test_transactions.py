"""A transaction applies all its puts and settlements or none, and once however often it is resent."""

import pytest
from msgspec.structs import replace

from qmgr import BadRequest, DedupeConflict, IdReused, LeaseLost, NoSpace, Outgoing, QueueFull, TooLarge, UnknownQueue
from qmgr.api.limits import MAX_BATCHED
from qmgr.api.messaging import Verdict
from qmgr.api.operating import ChangeMessages, ListQueues
from qmgr.api.status import Status
from qmgr.client.message import build_settlements
from qmgr.client.transaction import Transaction, TransactionBuilder
from qmgr.store.capacity import CapacityTracker
from tests.queues.dedupe.conftest import create_network, network  # noqa: F401
from tests.queues.dedupe.network import DAY, Node

# ruff: noqa: F811


@pytest.fixture
def hq(network):
    return network.hq


def begin_transaction(node: Node):
    async def send_request(prepared):
        return node.api.send_request(prepared)

    def run_commit(transaction):
        with pytest.raises(StopIteration) as stop:
            transaction.send_commit(send_request).send(None)
        return stop.value.value

    return Transaction(run_commit)


def lease_orders(node: Node, count):
    node.api.put_many("ORDERS", [b"order %d" % index for index in range(count)])
    return node.api.get("ORDERS", count)


def get_state(node: Node):
    """Return the depth, leased count and failed count of each queue that has messages."""
    infos = node.api.call(ListQueues())
    return {info.name: (info.depth, info.processing, info.failed) for info in infos if info.depth or info.failed}


def consume_bodies(node: Node, queue):
    return [message.body for message in node.consume_all(queue)]


def test_commit_applies_every_operation_in_one_commit(hq):
    acked, retried, failed = lease_orders(hq, 3)
    commit_number = hq.store.meta.commit_number
    with begin_transaction(hq) as transaction:
        transaction.ack(acked)
        transaction.retry(retried, 10, "later")
        transaction.fail(failed, "invalid")
        message_ids = [
            transaction.put("OTHER", b"0", expiry=DAY),
            transaction.publish("note", b"note", source="erp"),
            *transaction.put_many("OTHER", [b"1", Outgoing(b"delayed", {"delay": 10})]),
            transaction.put("OTHER", b"2" * (MAX_BATCHED + 1)),
            transaction.put("till@SHOP", b"remote"),
        ]
        assert hq.store.meta.commit_number == commit_number
    assert (transaction.ids, hq.store.meta.commit_number) == (message_ids, commit_number + 1)
    hq.restart()
    assert get_state(hq) == {"ORDERS": (1, 0, 1), "OTHER": (3, 0, 0), "crm": (1, 0, 0), "SHOP": (1, 0, 0)}
    hq.run_until_idle(10)
    assert [body[:7] for body in consume_bodies(hq, "OTHER")] == [b"0", b"1", b"2" * 7, b"delayed"]
    assert [(message.id, message.reason) for message in hq.consume_all("ORDERS")] == [(retried.id, "later")]
    hq.assert_store_valid()


def test_small_messages_share_a_batch(hq):
    with begin_transaction(hq) as transaction:
        for index in range(100):
            transaction.put(("ORDERS", "OTHER")[index % 2], b"x", expiry=100 + index)
    assert hq.count_rows("ids") == 1


@pytest.mark.parametrize(
    ("error_type", "add_operation"),
    [
        (UnknownQueue, lambda transaction: transaction.put("MISSING", b"")),
        (QueueFull, lambda transaction: [transaction.put_many("SMALL", [b"", b""]), transaction.put("SMALL", b"")]),
        (DedupeConflict, lambda transaction: [transaction.put("crm", body, dedupe_key="k") for body in (b"a", b"b")]),
        (TooLarge, lambda transaction: transaction.put("OTHER", b"x" * 200_000)),
    ],
)
def test_rejected_put_leaves_everything_unchanged(create_network, error_type, add_operation):
    hq = create_network(max_message_size="100KiB").hq
    acked, failed = lease_orders(hq, 2)
    with pytest.raises(error_type), begin_transaction(hq) as transaction:
        transaction.ack(acked)
        transaction.fail(failed, "invalid")
        transaction.put("OTHER", b"valid")
        add_operation(transaction)
    assert get_state(hq) == {"ORDERS": (2, 2, 0)}


@pytest.mark.parametrize("put_count", [0, 1])
def test_one_lost_lease_leaves_everything_unchanged(hq, put_count):
    hq.api.put_many("ORDERS", [b"lost", b"kept"])
    (lost,), (kept,) = hq.api.get("ORDERS", lease=1), hq.api.get("ORDERS")
    hq.run_until_idle(2)
    hq.api.call(ChangeMessages("delete", ids=[lost.id]))
    with pytest.raises(LeaseLost), begin_transaction(hq) as transaction:
        transaction.ack([kept, lost])
        transaction.put_many("OTHER", [b""] * put_count)
    assert get_state(hq) == {"ORDERS": (1, 1, 0)}


def test_retry_without_space_prevents_the_acks(hq, monkeypatch):
    acked, retried = lease_orders(hq, 2)
    monkeypatch.setattr(CapacityTracker, "get_change_rejection_reason", lambda self, size_bytes: "the store is full")
    with pytest.raises(NoSpace), begin_transaction(hq) as transaction:
        transaction.ack(acked)
        transaction.retry(retried)
    assert get_state(hq) == {"ORDERS": (2, 2, 0)}


def test_acks_free_depth_for_the_puts(hq):
    hq.api.put_many("SMALL", [b"0", b"1"])
    with begin_transaction(hq) as transaction:
        transaction.ack(hq.api.get("SMALL", 2))
        transaction.put_many("SMALL", [b"2", b"3"])
    assert consume_bodies(hq, "SMALL") == [b"2", b"3"]


def test_two_verdicts_for_one_message_are_rejected(hq):
    (order,) = lease_orders(hq, 1)
    with pytest.raises(BadRequest, match="two verdicts"), begin_transaction(hq) as transaction:
        transaction.ack(order)
        transaction.retry(order)
    assert get_state(hq) == {"ORDERS": (1, 1, 0)}


def test_exception_rolls_back_and_an_ended_transaction_takes_nothing(hq):
    (order,) = lease_orders(hq, 1)
    with pytest.raises(ZeroDivisionError), begin_transaction(hq) as transaction:
        transaction.ack(order)
        transaction.put("OTHER", b"%d" % (1 // 0))
    for operation in (transaction.commit, lambda: transaction.ack(order), lambda: transaction.put("OTHER", b"")):
        with pytest.raises(BadRequest, match="has ended"):
            operation()
    assert get_state(hq) == {"ORDERS": (1, 1, 0)}


def test_invalid_argument_leaves_the_transaction_usable(hq):
    with begin_transaction(hq) as transaction:
        transaction.put("OTHER", b"0")
        for options in ({"priority": 10}, {"delay": -1}, {"key": ""}, {"expiry": -1}):
            with pytest.raises(BadRequest):
                transaction.put("OTHER", b"invalid", **options)
        with pytest.raises(BadRequest):
            transaction.put_many("OTHER", [b"valid", "text"])
        with pytest.raises(BadRequest):
            transaction.ack(["an id"])
        transaction.put("OTHER", b"1")
    assert consume_bodies(hq, "OTHER") == [b"0", b"1"]


def test_duplicate_gets_the_id_of_its_original_and_trace_links_it_to_the_acked_message(hq):
    original_id, (order,) = hq.api.put("OTHER", b"invoice", dedupe_key="17"), lease_orders(hq, 1)
    with begin_transaction(hq) as transaction:
        transaction.ack(order)
        transaction.put("OTHER", b"invoice", dedupe_key="17")
    assert transaction.ids == hq.api.trace(order.id)[0].published == [original_id]
    assert get_state(hq) == {"OTHER": (1, 0, 0)}


def test_second_transaction_for_one_delivery_stores_nothing(hq):
    (order,) = lease_orders(hq, 1)
    hq.api.ack(order)
    with pytest.raises(LeaseLost, match="an earlier request has settled"), begin_transaction(hq) as transaction:
        transaction.ack(order)
        transaction.put("OTHER", b"invoice")
    assert get_state(hq) == {}


def test_transaction_that_a_restart_interrupted_can_still_commit(hq):
    (order,) = lease_orders(hq, 1)
    with begin_transaction(hq) as transaction:
        transaction.ack(order)
        transaction.put("OTHER", b"invoice")
        hq.restart()
    assert get_state(hq) == {"OTHER": (1, 0, 0)}


@pytest.mark.parametrize("has_put", [False, True])
def test_resend_succeeds_after_the_retried_message_was_processed_and_archived(hq, has_put):
    orders, builder = lease_orders(hq, 1), TransactionBuilder()
    builder.put_many("OTHER", [b"invoice"] * has_put)
    prepared = builder.prepare_request(build_settlements(orders, Verdict.RETRY))
    first_reply = hq.api.send_request(prepared)
    assert (consume_bodies(hq, "ORDERS"), consume_bodies(hq, "OTHER")) == ([b"order 0"], [b"invoice"] * has_put)
    for _ in range(2):
        assert (hq.api.send_request(prepared), get_state(hq)) == (first_reply, {})
        hq.advance_time(DAY)
        hq.assert_store_valid()
    assert hq.api.trace(orders[0].id)[0].copies[0].status is Status.PROCESSED


def test_id_of_another_transaction_or_of_a_batch_is_rejected(hq):
    first, second = lease_orders(hq, 2)
    request = TransactionBuilder().prepare_request(build_settlements(first, Verdict.ACK)).request
    hq.api.call(request)
    for transaction_id in (request.id, second.received.delivery.envelope.id):
        with pytest.raises(IdReused):
            hq.api.call(replace(request, settlements=build_settlements(second, Verdict.ACK), id=transaction_id))
    assert get_state(hq) == {"ORDERS": (1, 1, 0)}
