"""Granting, settling and losing leases."""

import pytest

from qmgr.api.messaging import Verdict
from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.api.status import Status
from qmgr.errors import LeaseLost
from qmgr.store.records import SubqueueKind
from tests.queues.queue_node import LEASE_SECONDS, list_bodies


def disconnect_consumer(node, owner="consumer"):
    node.orders.leases.revoke_leases(owner, create_reason(ReasonCode.CONSUMER_DISCONNECTED))


def test_lease_ends_when_its_last_message_is_settled(queue_node):
    leases = queue_node.orders.leases
    queue_node.put_batch("ab")
    (delivery,) = queue_node.get_deliveries()
    queue_node.settle_delivery(delivery, mask=0b01)
    assert (leases.count_messages(), leases.require_lease(delivery.lease).mask) == (1, 0b10)
    queue_node.settle_delivery(delivery, mask=0b10)
    assert (leases.count_messages(), queue_node.orders.count_messages(*SubqueueKind)) == (0, 0)
    with pytest.raises(LeaseLost):
        leases.require_lease(delivery.lease)


@pytest.mark.parametrize(
    ("verdict", "expected_kind", "expected_status"),
    [
        (Verdict.RETRY, SubqueueKind.RETRY, Status.AWAITING_PROCESSING),
        (Verdict.FAIL, SubqueueKind.ERROR, Status.ERROR),
        (Verdict.NO_HANDLER, SubqueueKind.NO_HANDLER, Status.NO_HANDLER),
        (Verdict.CANCEL, SubqueueKind.CANCELLED, Status.CANCELLED),
    ],
)
def test_verdict_moves_a_message_once_even_if_it_is_resent(queue_node, verdict, expected_kind, expected_status):
    entry = queue_node.put_batch("a")
    (delivery,) = queue_node.get_deliveries()
    assert [queue_node.settle_delivery(delivery, verdict) for _ in range(2)] == [0, 0]
    assert queue_node.orders.count_messages(expected_kind) == queue_node.orders.count_messages(*SubqueueKind) == 1
    assert queue_node.list_outcomes(entry) == [(0b1, expected_status, ReasonCode.FREE_TEXT)]


@pytest.mark.parametrize(("verdict", "expected_attempt"), [(Verdict.RELEASE, 1), (Verdict.RETRY, 2)])
def test_retry_counts_as_an_attempt_and_release_does_not(queue_node, verdict, expected_attempt):
    queue_node.put_batch("a")
    queue_node.settle_delivery(queue_node.get_deliveries()[0], verdict)
    queue_node.restart()
    assert [delivery.attempt for delivery in queue_node.get_deliveries()] == [expected_attempt]


def test_restart_counts_an_attempt_only_for_messages_that_were_leased(queue_node):
    queue_node.put_batch("a")
    queue_node.put_batch("b")
    queue_node.get_deliveries(1)
    queue_node.restart()
    assert [delivery.attempt for delivery in queue_node.get_deliveries()] == [2, 1]


def test_renewed_lease_expires_at_its_new_deadline(queue_node):
    leases = queue_node.orders.leases
    entry = queue_node.put_batch("a")
    (delivery,) = queue_node.get_deliveries()
    leases.renew_lease(leases.require_lease(delivery.lease), 2 * LEASE_SECONDS)
    queue_node.advance_time(LEASE_SECONDS)
    assert leases.count_messages() == 1
    queue_node.advance_time(LEASE_SECONDS)
    assert leases.count_messages() == 0
    assert queue_node.list_outcomes(entry) == [(0b1, Status.AWAITING_PROCESSING, ReasonCode.LEASE_EXPIRED)]


def test_late_ack_applies_except_to_messages_that_another_consumer_has_leased(queue_node):
    queue_node.put_batch("ab")
    (expired_delivery,) = queue_node.get_deliveries()
    queue_node.advance_time(LEASE_SECONDS)
    assert list_bodies(queue_node.get_deliveries(owner="other consumer")) == ["a"]
    assert queue_node.settle_delivery(expired_delivery) == 0b01
    assert (queue_node.queues.counters.processed, queue_node.orders.count_messages(*SubqueueKind)) == (1, 1)


def test_disconnect_ends_only_the_leases_of_that_consumer(queue_node):
    queue_node.put_batch("ab")
    queue_node.get_deliveries(1)
    (other_delivery,) = queue_node.get_deliveries(1, owner="other consumer")
    disconnect_consumer(queue_node)
    assert list(queue_node.orders.leases.by_id) == [other_delivery.lease]


def test_suspected_poison_message_is_never_prefetched_and_can_be_skipped(queue_node):
    queue_node.put_batch("ab")
    queue_node.get_deliveries(1)
    disconnect_consumer(queue_node)
    assert queue_node.get_deliveries(is_prefetch=True) == []
    assert list_bodies(queue_node.get_deliveries(skip_suspects=True)) == ["b"]
    assert list_bodies(queue_node.get_deliveries()) == ["a"]


def test_message_fails_after_max_attempts_isolated_deliveries_and_its_batch_continues(queue_node):
    entry = queue_node.put_batch("ab")
    queue_node.get_deliveries()
    disconnect_consumer(queue_node)
    isolated_bodies = []
    for _ in range(3):
        (delivery,) = queue_node.get_deliveries()
        assert delivery.alone
        isolated_bodies += list_bodies([delivery])
        if list_bodies([delivery]) == ["a"]:
            disconnect_consumer(queue_node)
        else:
            queue_node.settle_delivery(delivery)
    assert isolated_bodies == list("aba")
    assert queue_node.list_outcomes(entry)[-1] == (0b01, Status.ERROR, ReasonCode.MAX_ATTEMPTS)
    assert queue_node.orders.count_messages(SubqueueKind.ERROR) == queue_node.orders.count_messages(*SubqueueKind) == 1


def test_removal_of_a_keyed_retry_reads_its_keys_before_its_content_is_deleted(queue_node):
    queue_node.put_batch("ab", keys=["x", "y"])
    queue_node.settle_delivery(queue_node.get_deliveries()[0], Verdict.RETRY, delay_seconds=10)
    queue_node.restart()
    subqueue = queue_node.orders.get_subqueue(SubqueueKind.RETRY, 4)
    queue_node.orders.remove_messages(subqueue, subqueue.find_entry(0), 0b11)
    assert queue_node.store.db.failure is None
    assert queue_node.orders.count_messages(SubqueueKind.RETRY) == 0


def test_resent_retry_succeeds_after_its_message_has_expired(queue_node):
    queue_node.put_batch("abc", ttl_seconds=1)
    (first_delivery,), (second_delivery,) = queue_node.get_deliveries(1), queue_node.get_deliveries(1)
    queue_node.advance_time(2)
    assert queue_node.get_deliveries() == []
    queue_node.settle_delivery(first_delivery)
    assert queue_node.settle_delivery(second_delivery, Verdict.RETRY) == 0
    assert queue_node.get_deliveries() == []
    assert queue_node.settle_delivery(second_delivery, Verdict.RETRY) == 0
