"""Runs: several messages of one ordering key that one get leases together."""

import pytest

from qmgr.api.messaging import Verdict
from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.store.records import SubqueueKind
from tests.queues.queue_node import LEASE_SECONDS, list_bodies


def get_run(node, max_count=100, max_successors=100):
    return node.get_deliveries(max_count, max_successors=max_successors)


def get_bodies(node, max_count=100, max_successors=100):
    return "".join(list_bodies(get_run(node, max_count, max_successors)))


def put_unbatched_messages(node, bodies):
    for body in bodies:
        node.put_batch(body, keys=["x"])


def drain_queue(node):
    """Get and ack every message, and return the bodies, attempt and isolation of each delivery."""
    results = []
    while deliveries := get_run(node):
        for delivery in deliveries:
            results.append(("".join(list_bodies([delivery])), delivery.attempt, delivery.alone))
            node.settle_delivery(delivery)
    return results


def disconnect_consumer(node):
    node.orders.leases.revoke_leases("consumer", create_reason(ReasonCode.CONSUMER_DISCONNECTED))


def test_run_spans_entries_and_priorities(queue_node):
    queue_node.put_batch("de", keys=["x", "x"], priority=1)
    put_unbatched_messages(queue_node, "abc")
    assert get_bodies(queue_node) == "abcde"


def test_successors_use_only_remaining_capacity_and_are_oldest_first(queue_node):
    queue_node.put_batch("abcdefg", keys=["x", "x", "y", "y", "x", None, "y"])
    assert get_bodies(queue_node, max_count=5) == "acfbd"


@pytest.mark.parametrize(("max_successors", "expected"), [(0, "a"), (2, "abc")])
def test_max_successors_limits_a_run(queue_node, max_successors, expected):
    put_unbatched_messages(queue_node, "abcde")
    assert get_bodies(queue_node, max_successors=max_successors) == expected


def test_key_stays_locked_until_every_message_of_the_run_is_settled(queue_node):
    put_unbatched_messages(queue_node, "abcd")
    for delivery in reversed(get_run(queue_node, max_count=3)):
        assert get_bodies(queue_node) == ""
        queue_node.settle_delivery(delivery)
    assert get_bodies(queue_node) == "d"


@pytest.mark.parametrize("is_release_first", [True, False])
def test_retry_precedes_released_successors_which_count_no_attempt(queue_node, is_release_first):
    put_unbatched_messages(queue_node, "abc")
    first_delivery, second_delivery, third_delivery = get_run(queue_node)
    settlements = [
        (first_delivery, Verdict.RETRY),
        (second_delivery, Verdict.RELEASE),
        (third_delivery, Verdict.RELEASE),
    ]
    for delivery, verdict in reversed(settlements) if is_release_first else settlements:
        assert get_bodies(queue_node) == ""
        queue_node.settle_delivery(delivery, verdict, delay_seconds=10)
    assert get_bodies(queue_node) == ""
    queue_node.advance_time(11)
    assert drain_queue(queue_node) == [("a", 2, False), ("b", 1, False), ("c", 1, False)]


def test_lost_run_is_redelivered_in_isolation_and_later_messages_are_unaffected(queue_node):
    queue_node.put_batch("abcde", keys=["x"] * 5)
    get_run(queue_node, max_count=3)
    disconnect_consumer(queue_node)
    assert drain_queue(queue_node) == [("a", 2, True), ("b", 2, True), ("c", 2, True), ("d", 1, False), ("e", 1, False)]


def test_lost_run_keeps_its_order_and_attempts_through_a_retry_and_a_restart(queue_node):
    put_unbatched_messages(queue_node, "abc")
    get_run(queue_node)
    disconnect_consumer(queue_node)
    (delivery,) = get_run(queue_node)
    queue_node.settle_delivery(delivery, Verdict.RETRY)
    queue_node.settle_delivery(get_run(queue_node)[0], Verdict.RELEASE)
    queue_node.restart()
    assert [(body, attempt) for body, attempt, _ in drain_queue(queue_node)] == [("a", 3), ("b", 2), ("c", 2)]


@pytest.mark.parametrize("renewed_index", range(3))
def test_run_keeps_its_order_when_its_leases_expire_separately(queue_node, renewed_index):
    put_unbatched_messages(queue_node, "abc")
    renewed_delivery = get_run(queue_node)[renewed_index]
    leases = queue_node.orders.leases
    leases.renew_lease(leases.require_lease(renewed_delivery.lease), 3 * LEASE_SECONDS)
    queue_node.advance_time(LEASE_SECONDS)
    assert get_bodies(queue_node) == ""
    queue_node.settle_delivery(renewed_delivery, Verdict.RELEASE)
    assert [body for body, _, _ in drain_queue(queue_node)] == list("abc")


def test_run_ends_at_the_scan_limit_and_the_next_selection_continues(queue_node, monkeypatch):
    put_unbatched_messages(queue_node, "a")
    entry = queue_node.put_batch("b" * 100 + "c", keys=["x"] * 101)
    put_unbatched_messages(queue_node, "d")
    queue_node.settle_delivery(get_run(queue_node, max_successors=0)[0], Verdict.RELEASE)
    queue = queue_node.orders
    queue.remove_messages(queue.get_subqueue(SubqueueKind.FRESH, 4), entry, (1 << 100) - 2)
    monkeypatch.setattr("qmgr.queues.dispatch.SCAN_LIMIT", 100)
    deliveries = get_run(queue_node)
    assert list_bodies(deliveries) == list("abc")
    for delivery in deliveries:
        queue_node.settle_delivery(delivery)
    assert get_bodies(queue_node) == "d"


def test_run_skips_removed_messages_and_excludes_expired_ones(queue_node):
    put_unbatched_messages(queue_node, "a")
    removed_entry = queue_node.put_batch("b", keys=["x"])
    put_unbatched_messages(queue_node, "c")
    queue_node.put_batch("d", keys=["x"], ttl_seconds=1)
    put_unbatched_messages(queue_node, "e")
    queue_node.settle_delivery(get_run(queue_node, max_successors=0)[0], Verdict.RELEASE)
    queue = queue_node.orders
    queue.remove_messages(queue.get_subqueue(SubqueueKind.FRESH, 4), removed_entry, 0b1)
    queue_node.advance_time(2)
    assert [body for body, _, _ in drain_queue(queue_node)] == list("ace")
