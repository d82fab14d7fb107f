"""Delayed and scheduled delivery, on in-process nodes with a virtual clock."""

from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from qmgr import BadRequest, Outgoing
from qmgr.api.operating import ChangeMessages, GetStatus, ListMessages, ListQueues, ShowMessage
from qmgr.api.status import Status
from qmgr.client.batch_builder import BatchBuilder
from qmgr.client.batch_merge import merge_puts
from qmgr.client.prepared import prepare_messages
from qmgr.client.targets import TargetOptions
from qmgr.queues.sizing import NO_SPACE_DELAY
from qmgr.store.capacity import CapacityTracker
from tests.queues.dedupe.network import DAY, Node

#: The wall clock of a node is this many seconds ahead of its `now`.
EPOCH = 1.8e9


@pytest.fixture
def hq(network):
    return network.hq


def consume_after(node: Node, seconds, queue="ORDERS"):
    node.run_until_idle(seconds)
    return [message.body for message in node.consume_all(queue)]


def get_queue_info(node: Node, queue="ORDERS"):
    return node.api.call(ListQueues(queue))[0]


def get_wall_time(node: Node, offset):
    return datetime.fromtimestamp(EPOCH + node.now + offset, UTC)


@pytest.mark.parametrize("size", [1, 300_000])
@pytest.mark.parametrize("option", ["delay", "deliver_at"])
def test_message_is_delivered_once_due_and_survives_restarts(hq, option, size):
    value = timedelta(seconds=60) if option == "delay" else get_wall_time(hq, 60)
    message_id = hq.api.put("ORDERS", b"x" * size, **{option: value})
    hq.assert_store_valid()
    assert consume_after(hq, 59.99) == []
    hq.restart()
    hq.run_until_idle(0.02)
    hq.assert_store_valid()
    (message,) = hq.consume_all("ORDERS")
    assert (message.id, message.body, message.attempt, message.reason) == (message_id, b"x" * size, 1, None)
    assert hq.api.trace(message_id)[0].copies[0].status is Status.PROCESSED
    assert [hq.count_rows(tree) for tree in ("schedule", "entries", "blobs")] == [0, 0, 0]


def test_scheduled_message_blocks_neither_its_batch_nor_its_key(hq):
    hq.api.put_many("ORDERS", [Outgoing(b"delayed", {"delay": 10}), b"first"], key="k")
    hq.api.put("ORDERS", b"second", key="k")
    assert consume_after(hq, 0) == [b"first", b"second"]
    assert consume_after(hq, 10) == [b"delayed"]


def test_due_message_joins_the_end_of_its_priority(hq):
    hq.api.put("ORDERS", b"delayed", delay=10)
    hq.api.put("ORDERS", b"urgent", delay=10, priority=9)
    hq.api.put("ORDERS", b"before")
    hq.run_until_idle(10)
    hq.api.put("ORDERS", b"after")
    assert consume_after(hq, 0) == [b"urgent", b"before", b"delayed", b"after"]


def test_zero_delay_and_past_time_keep_the_order_of_the_puts(hq):
    messages = [Outgoing(b"0", {"deliver_at": get_wall_time(hq, -5)}), b"1", Outgoing(b"2", {"delay": 0})]
    hq.api.put_many("ORDERS", messages)
    assert consume_after(hq, 0) == [b"0", b"1", b"2"]


@pytest.mark.parametrize("step", [3, 1000])
def test_messages_enter_in_order_of_due_time_and_then_of_put(hq, step):
    random, expected_rows = Random(step), []
    for batch_number in range(6):
        messages = []
        for index in range(12):
            delay = random.randint(1, 15)
            fields = {"delay": delay} if random.random() < 0.5 else {"deliver_at": EPOCH + hq.now + delay + 0.5}
            messages.append(Outgoing(b"%d.%d" % (batch_number, index), fields))
            expected_rows.append((delay, "deliver_at" in fields, batch_number, index))
        hq.api.put_many("ORDERS", messages)
    bodies = [body for _ in range(6) for body in consume_after(hq, step)]
    assert bodies == [b"%d.%d" % row[2:] for row in sorted(expected_rows)]
    hq.assert_store_valid()


def test_delay_counts_from_the_put_and_not_from_the_arrival(network, hq):
    network.shop.api.put("ORDERS@HQ", b"delayed", delay=100)
    network.shop.run_until_idle(70)
    network.send_to_hq()
    assert get_queue_info(hq).scheduled == 1
    assert (consume_after(hq, 29.9), consume_after(hq, 0.2)) == ([], [b"delayed"])


def test_delivery_time_is_compared_with_the_clock_of_the_destination(network, hq):
    network.shop.run_until_idle(DAY)
    network.shop.api.put("ORDERS@HQ", b"scheduled", deliver_at=get_wall_time(hq, 100))
    network.send_to_hq()
    assert (consume_after(hq, 99.9), consume_after(hq, 0.2)) == ([], [b"scheduled"])


def test_publish_is_held_at_each_destination_and_a_replay_adds_no_copy(network, hq):
    network.shop.api.publish("sale", b"delayed", source="till", delay=10)
    network.deliver_transfers(network.send_to_hq(), replayed=True)
    assert [get_queue_info(hq, name).scheduled for name in ("erp", "crm")] == [1, 1]
    assert (consume_after(hq, 10, "erp"), consume_after(hq, 0, "crm")) == ([b"delayed"], [b"delayed"])
    hq.assert_store_valid()


def test_dedupe_key_and_trace_last_while_a_message_outwaits_history(create_network):
    hq = create_network(history="1h").hq
    message_id = hq.api.put("ORDERS", b"delayed", delay=2 * DAY, dedupe_key="once")
    hq.advance_time(DAY)
    assert hq.api.put("ORDERS", b"delayed", dedupe_key="once") == message_id
    hq.advance_time(DAY)
    hq.advance_time(DAY)
    assert hq.api.trace(message_id)[0].copies[0].status is Status.NEW
    assert consume_after(hq, 0) == [b"delayed"]


def test_delay_counts_in_neither_depth_nor_age(hq):
    hq.api.put("ORDERS", b"delayed", delay=DAY)
    hq.run_until_idle(DAY - 1)
    info, status = get_queue_info(hq), hq.api.call(GetStatus())
    assert (info.depth, info.scheduled, info.oldest_age) == (0, 1, None)
    assert (status.depth, status.scheduled) == (0, 1)
    assert [problem for problem in status.problems if problem.subject == "ORDERS"] == []
    hq.run_until_idle(1)
    hq.run_until_idle(5)
    info = get_queue_info(hq)
    assert (info.depth, info.scheduled, info.oldest_age) == (1, 0, 5)


def test_listing_and_traces_give_the_due_time(network, hq):
    due_at = get_wall_time(hq, 3600)
    message_id = network.shop.api.put("ORDERS@HQ", b"delayed", delay=3600)
    assert network.shop.api.call(ShowMessage(message_id))[0].deliver_at == due_at
    network.send_to_hq()
    expected_reason = f"scheduled for {due_at:%Y-%m-%d %H:%M:%S} UTC"
    (info,) = hq.api.call(ListMessages("ORDERS")).messages
    assert (info.id, info.deliver_at, info.reason) == (message_id, due_at, expected_reason)
    assert [node.api.trace(message_id)[0].copies[0].reason for node in (network.shop, hq)] == [expected_reason] * 2
    hq.run_until_idle(3600)
    (info,) = hq.api.call(ListMessages("ORDERS")).messages
    assert (info.deliver_at, info.reason) == (None, None)


def test_due_messages_wait_for_free_depth_and_scheduled_ones_take_none(hq):
    hq.api.put_many("SMALL", [b"2", b"3"], delay=10)
    hq.api.put_many("SMALL", [b"0", b"1"])
    hq.run_until_idle(10)
    assert len(hq.api.get("SMALL", 10)) == 2
    hq.restart()
    assert consume_after(hq, 0, "SMALL") == [b"0", b"1", b"2", b"3"]


def test_expiry_counts_from_the_put(hq):
    expired_id = hq.api.put("ORDERS", b"expires while scheduled", delay=20, expiry=10)
    hq.api.put("ORDERS", b"expires when due", delay=20, expiry=30)
    hq.api.put("OTHER", b"delivered", delay=20, expiry=30)
    hq.run_until_idle(15)
    assert (hq.api.trace(expired_id)[0].copies[0].reason, get_queue_info(hq).scheduled) == ("expired", 1)
    assert (consume_after(hq, 14, "OTHER"), consume_after(hq, 2)) == ([b"delivered"], [])
    hq.assert_store_valid()


def test_operator_can_cancel_delete_move_and_release_scheduled_messages(hq):
    message_ids = hq.api.put_many("ORDERS", [b"cancel", b"delete", b"move", b"retry", b"keep"], delay=100)
    hq.run_until_idle(50)
    assert hq.api.call(ChangeMessages("retry", "ORDERS")).count == 0
    for action, message_id in zip(("cancel", "delete", "move", "retry"), message_ids, strict=False):
        request = ChangeMessages(action, ids=[message_id], to="OTHER" if action == "move" else None)
        assert hq.api.call(request).count == 1
    hq.assert_store_valid()
    assert (consume_after(hq, 49), consume_after(hq, 0, "OTHER")) == ([b"retry"], [])
    assert (consume_after(hq, 1), consume_after(hq, 0, "OTHER")) == ([b"keep"], [b"move"])


def test_purge_deletes_scheduled_messages_and_their_rows(hq):
    hq.api.put_many("ORDERS", [Outgoing(b"0", {"delay": DAY}), Outgoing(b"1", {"deliver_at": EPOCH + DAY})])
    assert hq.api.call(ChangeMessages("delete", "ORDERS")).count == 2
    assert [hq.count_rows(tree) for tree in ("schedule", "entries", "blobs")] == [0, 0, 0]


def test_dead_letter_is_visible_at_once_and_keeps_its_schedule_when_resent(network, hq):
    network.shop.api.put("ORDERS@HQ", b"delayed", delay=100)
    transfers = network.take_transfers(network.shop, hq)
    network.deliver_transfers(transfers, checksum=bytes(8), reduced_checksum=transfers[0].checksum)
    network.deliver_transfers(transfers)
    assert get_queue_info(hq, "DEAD").depth == 1
    hq.api.call(ChangeMessages("move", "DEAD", to="OTHER"))
    assert (consume_after(hq, 99, "OTHER"), consume_after(hq, 1, "OTHER")) == ([], [b"delayed"])


def test_full_store_releases_whole_batches_and_postpones_partial_ones(hq, monkeypatch):
    first_id, _ = hq.api.put_many("ORDERS", [Outgoing(b"partial", {"delay": 1}), Outgoing(b"late", {"delay": DAY})])
    hq.api.put_many("ORDERS", [Outgoing(b"whole 1", {"delay": 2}), Outgoing(b"whole 2", {"delay": 3})])
    with monkeypatch.context() as patch:
        patch.setattr(CapacityTracker, "get_change_rejection_reason", lambda self, size_bytes: "the store is full")
        assert consume_after(hq, 3) == [b"whole 1", b"whole 2"]
        assert "once the store has space" in hq.api.trace(first_id)[0].copies[0].reason
    assert consume_after(hq, NO_SPACE_DELAY) == [b"partial"]


def test_batch_with_one_delay_takes_one_row_and_one_release(hq):
    hq.api.put_many("ORDERS", [b"x"] * 3000, delay=10)
    assert (hq.count_rows("schedule"), hq.count_rows("entries")) == (3, 3)
    hq.run_until_idle(10)
    assert (hq.count_rows("schedule"), hq.count_rows("entries"), get_queue_info(hq).depth) == (0, 3, 3000)


@pytest.mark.parametrize("other_fields", [{}, {"delay": 5}])
def test_one_scheduled_message_does_not_keep_the_rest_of_its_batch_on_disk(hq, other_fields):
    messages = [Outgoing(b"x" * 1000, other_fields)] * 200
    hq.api.put_many("ORDERS", [*messages, Outgoing(b"last", {"delay": DAY}), *messages])
    assert len(consume_after(hq, 5)) == 400
    hq.run_until_idle(2)
    assert (get_queue_info(hq).bytes < 100, hq.count_rows("blobs")) == (True, 1)
    hq.assert_store_valid()
    assert (consume_after(hq, DAY - 8), consume_after(hq, 2)) == ([], [b"last"])


def test_merged_publications_of_a_handler_keep_their_schedules(hq):
    fields_of_puts = [{"delay": 1.001}, {"deliver_at": EPOCH + hq.now + 2.003}, {}]
    target = TargetOptions(None, "note", "erp", (), None, None)
    (put,) = merge_puts([prepare_messages(target, [b""], fields, 0) for fields in fields_of_puts], may_mix=True)
    hq.api.send(put)
    delivery_times = [info.deliver_at for info in hq.api.call(ListMessages("crm")).messages]
    assert delivery_times == [None, get_wall_time(hq, 1.001), get_wall_time(hq, 2.003)]


def test_many_due_entries_are_released_over_several_iterations(hq):
    for index in range(80):
        hq.api.put("ORDERS", b"%d" % index, deliver_at=EPOCH + hq.now + 10)
    hq.now += 10
    hq.broker.run_iteration()
    assert 0 < hq.count_rows("schedule") < 80
    hq.api.put("ORDERS", b"80", deliver_at=EPOCH + hq.now)
    assert consume_after(hq, 0) == [b"%d" % index for index in range(81)]


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"delay": -1}, "delay=-1"),
        ({"delay": float("nan")}, "delay=nan"),
        ({"delay": 1e12}, "a hundred years"),
        ({"delay": "5"}, "delay='5'"),
        ({"deliver_at": datetime(2030, 1, 1)}, "no time zone"),
        ({"deliver_at": float("inf")}, "deliver_at=inf"),
        ({"deliver_at": 1.8e12}, "Unix seconds"),
        ({"delay": 1, "deliver_at": 2e9}, "both"),
    ],
)
def test_invalid_schedule_is_rejected(options, expected_text):
    with pytest.raises(BadRequest, match=expected_text):
        BatchBuilder().add_message(b"", options)
