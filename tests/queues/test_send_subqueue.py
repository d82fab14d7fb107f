"""Confirmations, cancellations, history and reconciliation of one send subqueue."""

import pytest

from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.api.status import Status
from qmgr_channels.envelope import START_POSITION, Position, SubqueueKey
from qmgr_channels.wire import SubqueueReport, Timeline
from tests.queues.queue_node import DEFAULT_PRIORITY

SUBQUEUE_KEY = SubqueueKey("PRICES", "SHOP", DEFAULT_PRIORITY)
PEER_STORE_ID, PEER_RUN_ID, CONFIRMED_COMMIT = 1, 2, 10
INTACT_TIMELINE = Timeline(PEER_STORE_ID, [(PEER_RUN_ID, CONFIRMED_COMMIT)])
RESTORED_TIMELINE = Timeline(PEER_STORE_ID, [(PEER_RUN_ID, CONFIRMED_COMMIT - 1), (PEER_RUN_ID + 1, 99)])
CANCEL_REASON = create_reason(ReasonCode.CANCELLED, operator="admin")
UNLIMITED = 1 << 60


def get_send_subqueue(node):
    return node.queues.transmission_queues["SHOP"].send_subqueues[SUBQUEUE_KEY]


def get_end_position(entry):
    return Position(entry.end, entry.tag)


def resume_at(send_subqueue, position, timeline=INTACT_TIMELINE):
    return send_subqueue.resume_sending(SubqueueReport(SUBQUEUE_KEY, position), timeline)


def confirm_at(send_subqueue, position):
    send_subqueue.confirm_position(position, PEER_STORE_ID, PEER_RUN_ID, CONFIRMED_COMMIT, is_final=False)


def trim_history(send_subqueue, max_entries=UNLIMITED):
    return send_subqueue.trim_history(UNLIMITED, 0, max_entries)


@pytest.fixture
def entries(queue_node):
    """Three entries of two messages each, on a bound channel that has sent nothing."""
    entries = [queue_node.put_batch(bodies, target="PRICES@SHOP") for bodies in ("ab", "cd", "ef")]
    resume_at(get_send_subqueue(queue_node), START_POSITION)
    return entries


@pytest.fixture
def send_subqueue(queue_node, entries):
    return get_send_subqueue(queue_node)


def test_entry_becomes_history_once_all_its_messages_are_confirmed(queue_node, entries, send_subqueue):
    confirm_at(send_subqueue, Position(1, entries[0].tag))
    assert (send_subqueue.state.depth, queue_node.queues.history_bytes) == (5, 0)
    confirm_at(send_subqueue, get_end_position(entries[0]))
    queue_node.restart()
    assert (get_send_subqueue(queue_node).state.depth, queue_node.queues.history_bytes) == (4, entries[0].history_size)


def test_trim_keeps_unconfirmed_entries_and_history_that_the_peer_still_needs(queue_node, entries, send_subqueue):
    confirm_at(send_subqueue, get_end_position(entries[1]))
    resume_at(send_subqueue, get_end_position(entries[0]), RESTORED_TIMELINE)
    assert trim_history(send_subqueue) == 1
    send_subqueue.clear_peer_position()
    assert trim_history(send_subqueue) == 1
    assert ([entry.end for entry in send_subqueue.subqueue.iter_entries()], queue_node.queues.history_bytes) == ([6], 0)


def test_unsent_message_is_cancelled_at_once(queue_node, entries, send_subqueue):
    assert send_subqueue.cancel_messages(entries[0], 0b10, CANCEL_REASON) == (1, 0)
    assert queue_node.list_outcomes(entries[0]) == [(0b10, Status.CANCELLED, ReasonCode.CANCELLED)]
    assert send_subqueue.state.depth == 5


def test_next_position_decides_the_outcome_of_in_doubt_messages(queue_node, entries, send_subqueue):
    send_subqueue.mark_offered(entries[0].end)
    assert send_subqueue.cancel_messages(entries[0], 0b11, CANCEL_REASON) == (0, 2)
    assert queue_node.list_outcomes(entries[0]) == []
    queue_node.restart()
    resume_at(get_send_subqueue(queue_node), Position(1, entries[0].tag))
    assert queue_node.list_outcomes(entries[0]) == [
        (0b01, Status.SENT, ReasonCode.TOO_LATE),
        (0b10, Status.CANCELLED, ReasonCode.CANCELLED),
    ]


@pytest.mark.parametrize(
    ("reason", "expected_count"),
    [(create_reason(ReasonCode.EXPIRED), 2), (create_reason(ReasonCode.FREE_TEXT, text="expired"), 0)],
    ids=["code", "same text"],
)
def test_in_doubt_expiry_is_counted_by_its_stored_code(queue_node, entries, send_subqueue, reason, expected_count):
    send_subqueue.mark_offered(entries[0].end)
    send_subqueue.cancel_messages(entries[0], 0b11, reason)
    queue_node.restart()
    resume_at(get_send_subqueue(queue_node), START_POSITION)
    assert queue_node.queues.counters.expired == expected_count


def test_known_position_at_a_bind_counts_as_a_confirmation(entries, send_subqueue):
    position = get_end_position(entries[1])
    assert resume_at(send_subqueue, position) == position
    assert send_subqueue.state.depth == 2
    assert not send_subqueue.reconciler.may_have_arrived(entries[2], position.seq)


def test_restored_peer_gets_history_again_as_replayed(entries, send_subqueue):
    confirm_at(send_subqueue, get_end_position(entries[1]))
    position = get_end_position(entries[0])
    assert resume_at(send_subqueue, position, RESTORED_TIMELINE) == position
    assert send_subqueue.reconciler.may_have_arrived(entries[1], position.seq)
    assert send_subqueue.reconciler.find_lost_commit(RESTORED_TIMELINE) == (PEER_RUN_ID, CONFIRMED_COMMIT)
    assert send_subqueue.send_state.gap is None


def test_restored_sender_resumes_at_its_confirmed_position_and_stores_the_divergence(
    queue_node, entries, send_subqueue
):
    confirm_at(send_subqueue, get_end_position(entries[0]))
    unknown_position = Position(entries[1].end, entries[1].tag + 1)
    assert send_subqueue.reconciler.is_lost_position(unknown_position, INTACT_TIMELINE)
    assert resume_at(send_subqueue, unknown_position) == get_end_position(entries[0])
    queue_node.restart()
    send_subqueue = get_send_subqueue(queue_node)
    resume_at(send_subqueue, get_end_position(entries[0]))
    send_subqueue.cancel_messages(entries[2], 0b1, CANCEL_REASON)
    assert queue_node.list_outcomes(entries[2]) == [(0b1, Status.CANCELLED, ReasonCode.MAY_HAVE_ARRIVED)]


def test_peer_restored_to_before_trimmed_history_causes_a_gap_that_is_counted_once(entries, send_subqueue):
    confirm_at(send_subqueue, get_end_position(entries[2]))
    trim_history(send_subqueue, max_entries=2)
    for _ in range(2):
        assert resume_at(send_subqueue, get_end_position(entries[0]), RESTORED_TIMELINE) == get_end_position(entries[1])
        assert send_subqueue.send_state.gap.count == 2
    send_subqueue.clear_gap()
    assert send_subqueue.send_state.gap is None


def test_reinstalled_peer_gets_all_history_except_what_it_has_processed(entries, send_subqueue):
    confirm_at(send_subqueue, get_end_position(entries[1]))
    assert send_subqueue.resume_sending(None, Timeline(PEER_STORE_ID + 1, [(7, 1)])) == START_POSITION
    assert (send_subqueue.send_state.skip_processed_until, send_subqueue.send_state.gap) == (entries[1].end, None)


def test_replay_resumes_at_the_first_entry_confirmed_after_its_start_time(queue_node, entries, send_subqueue):
    confirm_at(send_subqueue, get_end_position(entries[0]))
    queue_node.advance_time(60)
    confirm_at(send_subqueue, get_end_position(entries[2]))
    with pytest.raises(StopIteration) as stop:
        next(send_subqueue.schedule_replay(queue_node.store.clock.get_wall_time()))
    assert stop.value.value == 4
    assert send_subqueue.has_work
    assert resume_at(send_subqueue, get_end_position(entries[2])) == get_end_position(entries[0])


def test_unfinished_resend_of_history_needs_a_connection(queue_node, entries):
    send_subqueue = get_send_subqueue(queue_node)
    confirm_at(send_subqueue, get_end_position(entries[2]))
    send_subqueue.clear_peer_position()
    assert not send_subqueue.has_work
    resume_at(send_subqueue, get_end_position(entries[0]), RESTORED_TIMELINE)
    send_subqueue.clear_peer_position()
    assert send_subqueue.has_work
    resume_at(send_subqueue, get_end_position(entries[2]), RESTORED_TIMELINE)
    assert not send_subqueue.has_work
