"""The order in which the dispatcher selects messages."""

from qmgr.api.messaging import Verdict
from qmgr.api.reasons import ReasonCode
from qmgr.api.status import Status
from qmgr.queues import dispatch
from tests.queues.queue_node import list_bodies


def test_messages_are_selected_by_priority_and_then_by_arrival(queue_node):
    for bodies, priority in [("ab", 4), ("c", 0), ("d", 9), ("e", 4)]:
        queue_node.put_batch(bodies, priority=priority)
    assert list_bodies(queue_node.get_deliveries()) == list("dabec")


def test_max_count_splits_a_batch(queue_node):
    queue_node.put_batch("abcde")
    assert ["".join(list_bodies(queue_node.get_deliveries(2))) for _ in range(4)] == ["ab", "cd", "e", ""]


def test_due_retry_precedes_fresh_messages_of_its_priority_only(queue_node):
    queue_node.put_batch("ab")
    (delivery,) = queue_node.get_deliveries(1)
    queue_node.settle_delivery(delivery, Verdict.RETRY)
    queue_node.put_batch("c", priority=9)
    assert list_bodies(queue_node.get_deliveries()) == list("cab")


def test_delayed_retry_is_selected_and_wakes_the_queue_only_when_due(queue_node):
    queue_node.put_batch("a")
    (delivery,) = queue_node.get_deliveries()
    queue_node.settle_delivery(delivery, Verdict.RETRY, delay_seconds=10)
    queue_node.advance_time(9)
    assert queue_node.get_deliveries() == []
    queue_node.queues.wakeups.take_queue_names()
    queue_node.advance_time(1.01)
    assert list(queue_node.queues.wakeups.take_queue_names()) == ["ORDERS"]
    assert list_bodies(queue_node.get_deliveries()) == ["a"]


def test_key_lock_blocks_only_messages_with_the_same_key(queue_node):
    queue_node.put_batch("abcd", keys=["x", "x", "y", None])
    (delivery,) = queue_node.get_deliveries()
    assert list_bodies([delivery]) == list("acd")
    assert queue_node.get_deliveries() == []
    queue_node.settle_delivery(delivery, mask=0b1)
    assert list_bodies(queue_node.get_deliveries()) == ["b"]


def test_delayed_retry_keeps_its_key_lock_across_a_restart(queue_node):
    queue_node.put_batch("ab", keys=["x", "x"])
    (delivery,) = queue_node.get_deliveries()
    queue_node.settle_delivery(delivery, Verdict.RETRY, delay_seconds=10)
    assert queue_node.get_deliveries() == []
    queue_node.restart()
    assert queue_node.get_deliveries() == []
    queue_node.advance_time(11)
    assert list_bodies(queue_node.get_deliveries()) == ["a"]


def test_failed_message_releases_its_key_lock(queue_node):
    queue_node.put_batch("ab", keys=["x", "x"])
    (delivery,) = queue_node.get_deliveries()
    queue_node.settle_delivery(delivery, Verdict.FAIL)
    assert list_bodies(queue_node.get_deliveries()) == ["b"]


def test_expired_messages_are_discarded_counted_and_logged(queue_node):
    expired_entry = queue_node.put_batch("ab", ttl_seconds=1)
    queue_node.put_batch("c")
    queue_node.advance_time(2)
    assert list_bodies(queue_node.get_deliveries()) == ["c"]
    assert queue_node.list_outcomes(expired_entry) == [(0b11, Status.CANCELLED, ReasonCode.EXPIRED)]
    assert (queue_node.queues.counters.expired, queue_node.log_events) == (2, [("messages expired", 2)])


def test_selection_stops_at_the_scan_limit_and_the_next_one_continues(queue_node, monkeypatch):
    monkeypatch.setattr(dispatch, "SCAN_LIMIT", 3)
    queue_node.put_batch("abcd", keys=["x"] * 4)
    queue_node.put_batch("e")
    assert [list_bodies(queue_node.get_deliveries()) for _ in range(2)] == [["a"], ["e"]]
