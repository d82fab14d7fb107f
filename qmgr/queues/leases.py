"""The leases of a local queue: granting, settlement, expiry and revocation.

Leases exist only in memory. Only the attempt count is stored: for a retry in its delivery state, and for fresh
messages as one sequence number for each subqueue, before which messages may have been delivered. It commits before the
delivery is sent, so that a crash cannot make a second attempt look like a first.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol

from qmgr.api.address import Address
from qmgr.api.limits import MAX_INLINE
from qmgr.api.messaging import Delivery, Settlement, Verdict
from qmgr.api.reasons import Reason, ReasonCode, create_reason
from qmgr.api.status import Status
from qmgr.config import Queue
from qmgr.errors import Corrupt, LeaseLost
from qmgr.queues.context import QueueContext
from qmgr.queues.copies import iter_waiting_entries
from qmgr.queues.dispatch import Dispatcher, DispatchSource
from qmgr.queues.dispatch_result import DeliveryCandidate
from qmgr.queues.refs import get_base_ref
from qmgr.queues.sizing import NO_SPACE_DELAY, estimate_change_size
from qmgr.store.outcome_folding import UNFOLDED_ROW_COUNT
from qmgr.store.records import DeliveryState, Entry, SubqueueKind
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap
from qmgr_channels.timers import Timer

#: For each verdict that moves messages: the kind of subqueue that they move to, and the status that they then have.
_VERDICT_TARGETS: Final = {
    Verdict.RETRY: (SubqueueKind.RETRY, Status.AWAITING_PROCESSING),
    Verdict.FAIL: (SubqueueKind.ERROR, Status.ERROR),
    Verdict.NO_HANDLER: (SubqueueKind.NO_HANDLER, Status.NO_HANDLER),
    Verdict.CANCEL: (SubqueueKind.CANCELLED, Status.CANCELLED),
}
_LEASABLE_KINDS: Final = (SubqueueKind.FRESH, SubqueueKind.RETRY, SubqueueKind.REPLY)
#: In a store that is over half full, a batch's outcome rows are folded after this many settlements.
_FOLD_INTERVAL: Final = 128
_MAX_COUNTED_BATCHES: Final = 256
_MAX_REVOCATIONS_PER_ITERATION: Final = 128


class LeasedQueue(DispatchSource, Protocol):
    """The queue interface that `LeaseTable` requires. `LocalQueue` documents the members."""

    address: Address
    settings: Queue

    @property
    def dispatcher(self) -> Dispatcher: ...

    def has_space_to_move(self, entry: Entry, mask: int, reason_text: str) -> bool: ...

    def move_to_subqueue(
        self,
        subqueue: Subqueue,
        entry: Entry,
        mask: int,
        kind: SubqueueKind,
        delivery_state: DeliveryState,
        lease_id: int = 0,
    ) -> None: ...

    def remove_messages(self, subqueue: Subqueue, entry: Entry, mask: int) -> None: ...


@dataclass(slots=True, eq=False)
class Lease:
    """Messages of one entry that are leased to one consumer, until it settles them or `deadline` passes."""

    id: int
    #: The consumer's session.
    owner: object
    subqueue: Subqueue
    #: The `Entry.end` of the entry, and the id of its batch.
    entry_end: int
    batch_id: bytes
    #: The messages that have not been settled.
    mask: int
    keys: list[str | None] | None
    attempt: int
    is_isolated: bool
    #: In seconds, and in monotonic time.
    duration: float
    deadline: float = 0.0
    #: Whether losing the lease makes its messages suspected poison messages.
    is_loss_suspicious: bool = True

    def read_entry(self) -> Entry:
        """Return the entry as it is stored now."""
        entry = self.subqueue.get_entry(self.entry_end)
        assert entry, "only the owner of its lease removes a leased message"
        return entry


class _SettlementParts(NamedTuple):
    """The messages of a settlement, by whether it can still be applied to them."""

    #: Still under the settlement's lease.
    leased_mask: int
    #: No longer under that lease, but still in the queue and under no other lease.
    unleased_candidates: list[DeliveryCandidate]
    #: Since leased, settled or removed by another client.
    lost_mask: int


class LeaseTable:
    """Grants, renews, settles and expires the leases of one local queue."""

    def __init__(self, context: QueueContext, queue: LeasedQueue) -> None:
        self._context = context
        self._queue = queue
        self._store = context.store
        self._counters = context.counters
        self._now = context.timers.now
        self._expiry_timer = Timer(context.timers, self._expire_leases)
        self._revocation_timer = Timer(context.timers, self._revoke_lost_leases)
        self.by_id: dict[int, Lease] = {}
        #: The leases that remain to be revoked, each with its reason. None means that the lease expired.
        self._lost_leases: deque[tuple[Lease, Reason | None]] = deque()
        #: By subqueue and `Entry.end`: the messages that are under any lease.
        self._leased_masks: dict[tuple[Subqueue, int], int] = {}
        #: By fresh subqueue: messages before this sequence number count as attempted once, as from an earlier run.
        self._attempted_until: dict[Subqueue, int] = {}
        #: By fresh subqueue: messages before this sequence number may have stayed in it after a counted attempt.
        self._lost_until: dict[Subqueue, int] = {}
        #: By batch id: the number of settlements since its outcome rows were last folded.
        self._settlement_counts: dict[bytes, int] = {}

    def get_leased_mask(self, subqueue: Subqueue, entry: Entry) -> int:
        """Return the mask of the messages of `entry` that are under any lease."""
        return self._leased_masks.get((subqueue, entry.end), 0)

    def get_leased_masks(self, subqueue: Subqueue) -> dict[int, int]:
        """Return the mask of the leased messages of each entry of `subqueue` that has any, by `Entry.end`."""
        return {end: mask for (leased_subqueue, end), mask in self._leased_masks.items() if leased_subqueue is subqueue}

    def count_messages(self) -> int:
        """Return the number of leased messages."""
        return sum(mask.bit_count() for mask in self._leased_masks.values())

    def get_attempt_count(self, subqueue: Subqueue, entry: Entry, mask: int) -> int:
        """Return how many deliveries the messages `mask` may have had, apart from those in flight or released."""
        if entry.delivery_state and subqueue.state.kind is not SubqueueKind.FRESH:
            return max(entry.delivery_state.group_by_attempts(mask), default=0)
        if subqueue in self._lost_until:
            dispatcher, base_ref = self._queue.dispatcher, get_base_ref(subqueue, entry)
            if attempt_count := dispatcher.unstored_attempts.get_count(base_ref, mask):
                return attempt_count
            if mask & dispatcher.unstored_suspects.get_mask(base_ref):
                return 1
        attempted_until = self._attempted_until.get(subqueue, subqueue.state.delivered_until)
        return int(entry.start + (mask & -mask).bit_length() <= attempted_until)

    def grant_lease(
        self, candidate: DeliveryCandidate, owner: object, duration: float, unsuspected_attempts: int = 0
    ) -> Delivery | None:
        """Lease `candidate` to `owner` for `duration` seconds, and return its delivery.

        Returns None if the content is damaged. Those messages are then dead-lettered. `Get` describes
        `unsuspected_attempts`.
        """
        store, subqueue, entry, mask = self._store, candidate.subqueue, candidate.entry, candidate.mask
        envelope = entry.envelope
        try:
            if 2 * mask.bit_count() < envelope.count:
                segment = memoryview(store.read_segment(entry).select_messages(mask).encode())
            else:
                segment = store.read_segment_bytes(entry)
            inline_size = envelope.large_size if envelope.large_size <= MAX_INLINE else 0
            large_body = store.blobs.read_chunks(entry.blob, envelope.segment_size, inline_size)
        except Corrupt as error:
            self._release_keys(candidate)
            self._queue.dead_letter_corrupt(subqueue, entry, mask, error)
            return None
        attempt = self._record_attempt(candidate)
        # The id has 53 bits, so that it is exact in the JSON of any language.
        lease_id = store.create_tag() >> 9
        lease = Lease(
            id=lease_id,
            owner=owner,
            subqueue=subqueue,
            entry_end=entry.end,
            batch_id=envelope.id,
            mask=mask,
            keys=candidate.keys,
            attempt=attempt,
            is_isolated=candidate.is_isolated,
            duration=duration,
            is_loss_suspicious=attempt > unsuspected_attempts or candidate.is_isolated,
        )
        self.by_id[lease_id] = lease
        self._leased_masks[subqueue, entry.end] = self.get_leased_mask(subqueue, entry) | mask
        self.renew_lease(lease, duration)
        self._counters.delivered += mask.bit_count()
        return Delivery(
            lease=lease_id,
            queue=self._queue.name,
            envelope=envelope,
            members=bitmap.pack(mask),
            priority=subqueue.state.priority,
            attempt=attempt,
            replayed=entry.is_replayed,
            alone=candidate.is_isolated,
            reason=entry.delivery_state.reason if entry.delivery_state else None,
            segment=segment,
            large=large_body,
        )

    def require_lease(self, lease_id: int) -> Lease:
        """Return the lease `lease_id`. Raises `LeaseLost` if it has ended."""
        lease = self.by_id.get(lease_id)
        if lease is None:
            raise LeaseLost(
                f"The lease on queue {self._queue.name} has ended (lease={lease_id}), so its messages will be "
                "delivered again. Settle sooner, or request a longer lease."
            )
        return lease

    def renew_lease(self, lease: Lease, duration: float) -> None:
        """Make `lease` expire `duration` seconds from now."""
        lease.duration = duration
        lease.deadline = self._now() + duration
        self._expiry_timer.schedule_no_later_than(lease.deadline)

    def read_body(self, lease: Lease, offset: int) -> list[memoryview]:
        """Renew `lease`, and return up to `MAX_INLINE` bytes of its large body from `offset` on.

        Raises `Corrupt` if the body is damaged. The lease has then ended, and the message is dead-lettered.
        """
        entry = lease.read_entry()
        size_bytes = min(entry.envelope.large_size - offset, MAX_INLINE)
        self.renew_lease(lease, lease.duration)
        try:
            return self._store.blobs.read_chunks(entry.blob, entry.envelope.segment_size + offset, size_bytes)
        except Corrupt as error:
            mask = lease.mask
            self._remove_from_lease(lease, mask)
            self._release_keys(DeliveryCandidate(lease.subqueue, entry, mask, lease.keys))
            self._queue.dead_letter_corrupt(lease.subqueue, entry, mask, error)
            raise

    def get_lost_mask(self, settlement: Settlement) -> int:
        """Return the mask of the messages to which `settlement` can no longer be applied. Changes nothing."""
        return self._partition_settlement(settlement).lost_mask

    def get_settled_mask(self, settlement: Settlement) -> int:
        """Return the mask of the messages to which `settlement` has been applied before. Changes nothing."""
        leased_mask, unleased_candidates, lost_mask = self._partition_settlement(settlement)
        mask = 0 if settlement.verdict is Verdict.RELEASE else bitmap.unpack(settlement.members)
        for candidate in unleased_candidates:
            mask &= ~candidate.mask
        return mask & ~leased_mask & ~lost_mask

    def estimate_sizes(self, settlement: Settlement) -> list[int]:
        """Return the bytes that `settlement` would add for each entry from which it moves messages."""
        if settlement.verdict not in _VERDICT_TARGETS:
            return []
        leased_mask, unleased_candidates, _ = self._partition_settlement(settlement)
        selections = [(candidate.entry, candidate.mask) for candidate in unleased_candidates]
        if leased_mask:
            selections.append((self.by_id[settlement.lease].read_entry(), leased_mask))
        return [estimate_change_size(entry, mask, settlement.reason or "") for entry, mask in selections]

    def apply_settlement(self, settlement: Settlement) -> int:
        """Apply `settlement`, and return the mask of the messages to which it could no longer be applied.

        It still applies after its lease has ended, to messages that no other client has leased or removed since.
        """
        leased_mask, unleased_candidates, lost_mask = self._partition_settlement(settlement)
        if leased_mask and settlement.verdict is Verdict.RETRY:
            requeued_mask = self._requeue_held_successors(self.by_id[settlement.lease], leased_mask)
            self._counters.retried += requeued_mask.bit_count()
            leased_mask &= ~requeued_mask
        if leased_mask:
            lease = self.by_id[settlement.lease]
            self._remove_from_lease(lease, leased_mask)
            if settlement.verdict is Verdict.RELEASE:
                self._release_messages(lease, leased_mask)
            else:
                candidate = DeliveryCandidate(lease.subqueue, lease.read_entry(), leased_mask, lease.keys)
                self._apply_verdict(settlement, candidate, lease.attempt, is_leased=True)
        for candidate in unleased_candidates:
            attempt = max(self.get_attempt_count(candidate.subqueue, candidate.entry, candidate.mask), 1)
            self._apply_verdict(settlement, candidate, attempt, is_leased=False)
        return lost_mask

    def revoke_leases(self, owner: object, reason: Reason) -> None:
        """End every lease of `owner`. Its messages become suspected poison messages, with `reason`.

        If there are many, this continues in the following loop iterations.
        """
        is_revoking = bool(self._lost_leases)
        self._lost_leases += [(lease, reason) for lease in self.by_id.values() if lease.owner is owner]
        if not is_revoking:
            self._revoke_lost_leases()

    def _partition_settlement(self, settlement: Settlement) -> _SettlementParts:
        """Messages to which this settlement was already applied are in no part: a client resends after a lost reply."""
        mask, lease = bitmap.unpack(settlement.members), self.by_id.get(settlement.lease)
        leased_mask = mask & lease.mask if lease and lease.batch_id == settlement.batch else 0
        remaining_mask = mask & ~leased_mask
        if not remaining_mask or settlement.verdict is Verdict.RELEASE:
            return _SettlementParts(leased_mask, [], 0)
        target = _VERDICT_TARGETS.get(settlement.verdict)
        status = target[1] if target else Status.PROCESSED
        for outcome in self._store.index.list_outcomes(settlement.batch, self._queue.address):
            # The expiry of a retried message overwrites the outcome of its retry.
            is_expired_retry = settlement.verdict is Verdict.RETRY and outcome.reason_code is ReasonCode.EXPIRED
            if is_expired_retry or (outcome.lease == settlement.lease and outcome.status is status):
                remaining_mask &= ~bitmap.unpack(outcome.packed_mask)
        unleased_candidates = []
        for subqueue, entry, live_mask in iter_waiting_entries(self._store, settlement.batch) if remaining_mask else ():
            if subqueue.state.kind not in _LEASABLE_KINDS or subqueue.state.queue != self._queue.name:
                continue
            unleased_mask = remaining_mask & live_mask & ~self.get_leased_mask(subqueue, entry)
            if unleased_mask:
                unleased_candidates.append(DeliveryCandidate(subqueue, entry, unleased_mask))
                remaining_mask &= ~unleased_mask
        return _SettlementParts(leased_mask, unleased_candidates, remaining_mask)

    def _apply_verdict(
        self, settlement: Settlement, candidate: DeliveryCandidate, attempt: int, *, is_leased: bool
    ) -> None:
        entry, mask = candidate.entry, candidate.mask
        if settlement.verdict is Verdict.ACK:
            self._counters.processed += mask.bit_count()
            self._context.outcomes.record_outcome(
                entry.envelope,
                mask,
                self._queue.address,
                Status.PROCESSED,
                lease_id=settlement.lease,
                published=settlement.published,
            )
            self._release_keys(candidate)
        else:
            kind, _ = _VERDICT_TARGETS[settlement.verdict]
            delivery_state = DeliveryState(settlement.reason, attempt, failure_count=self._get_failure_count(candidate))
            if kind is SubqueueKind.RETRY:
                delivery_state.due_at = self._store.clock.get_message_time(entry) + round(settlement.delay * 1000)
            self._move_messages(candidate, kind, delivery_state, settlement.lease)
        if not is_leased:
            # The same settlement may have changed the stored entry since it was read.
            entry = candidate.subqueue.get_entry(entry.end) or entry
        self._queue.remove_messages(candidate.subqueue, entry, mask)
        self._fold_outcomes_if_due(entry)

    def _fold_outcomes_if_due(self, entry: Entry) -> None:
        """Count one settlement of the entry's batch, and fold its outcome rows if the count reaches the limit."""
        capacity, counts, batch_id = self._store.capacity, self._settlement_counts, entry.envelope.id
        if entry.envelope.count <= UNFOLDED_ROW_COUNT or 2 * capacity.used_bytes < capacity.limit_bytes:
            return
        count = counts.pop(batch_id, 0) + 1
        if count >= _FOLD_INTERVAL or (count > UNFOLDED_ROW_COUNT and not entry.live_mask):
            self._store.index.fold_outcomes(batch_id)
        else:
            counts[batch_id] = count
            if len(counts) > _MAX_COUNTED_BATCHES:
                del counts[next(iter(counts))]

    def _move_messages(
        self, candidate: DeliveryCandidate, kind: SubqueueKind, delivery_state: DeliveryState, lease_id: int = 0
    ) -> None:
        self._queue.move_to_subqueue(
            candidate.subqueue, candidate.entry, candidate.mask, kind, delivery_state, lease_id
        )
        if kind is SubqueueKind.RETRY:
            self._counters.retried += candidate.mask.bit_count()
            locks = self._queue.dispatcher.key_locks
            locks.return_from_runs(candidate.base_ref, candidate.keys, candidate.mask, is_retry=True)
        else:
            self._counters.failed += candidate.mask.bit_count()
            self._release_keys(candidate)

    def _requeue_held_successors(self, lease: Lease, mask: int) -> int:
        """Release the messages of `mask` that are successors in held runs, count their attempt, and return their mask.

        They stay in their entry, because the retry subqueue would order them by the time of their settlement.
        """
        if not lease.keys:
            return 0
        candidate = DeliveryCandidate(lease.subqueue, lease.read_entry())
        locks = self._queue.dispatcher.key_locks
        candidate.mask = locks.get_successor_mask(candidate.base_ref, lease.keys, mask, is_held_only=True)
        if candidate.mask:
            self._remove_from_lease(lease, candidate.mask)
            if lease.subqueue.state.kind is SubqueueKind.FRESH:
                self._keep_attempted(candidate)
                self._queue.dispatcher.unstored_attempts.set_count(candidate.base_ref, candidate.mask, lease.attempt)
            self._release_messages(lease, candidate.mask, is_attempt_counted=True)
        return candidate.mask

    def _revoke_lease(self, lease: Lease, reason: Reason) -> None:
        entry, mask = lease.read_entry(), lease.mask
        self._remove_from_lease(lease, mask)
        if lease.subqueue.state.kind is SubqueueKind.REPLY:
            self._release_messages(lease, mask)
            return
        # The successors in a run stay in their entry. As retries, they would overtake a predecessor that is retried
        # again before a restart. They are suspects too, since the acks before any of them may not have arrived.
        base_ref = get_base_ref(lease.subqueue, entry)
        successor_mask = self._queue.dispatcher.key_locks.get_successor_mask(base_ref, lease.keys, mask)
        if successor_mask != mask:
            self._move_suspects(
                lease, DeliveryCandidate(lease.subqueue, entry, mask & ~successor_mask, lease.keys), reason
            )
        if successor_mask:
            successors = DeliveryCandidate(lease.subqueue, entry, successor_mask)
            if (lease.attempt > 1 or not lease.is_loss_suspicious) and lease.subqueue.state.kind is SubqueueKind.FRESH:
                self._queue.dispatcher.unstored_attempts.set_count(base_ref, successor_mask, lease.attempt)
            if lease.is_loss_suspicious:
                self._add_unstored_suspects(successors, failure_count=0)
            else:
                self._keep_attempted(successors)
            self._release_messages(lease, successor_mask, is_attempt_counted=True)

    def _move_suspects(self, lease: Lease, candidate: DeliveryCandidate, reason: Reason) -> None:
        """Retry or fail `candidate`, whose `lease` was lost. On a full store, it stays in its entry."""
        entry, mask = candidate.entry, candidate.mask
        # A lost lease counts as a failure of a message only if the message was delivered in isolation.
        failure_count = self._get_failure_count(candidate) + lease.is_isolated
        if failure_count >= self._queue.settings.max_attempts:
            kind = SubqueueKind.ERROR
            reason = create_reason(ReasonCode.MAX_ATTEMPTS, cause=reason.text, failure_count=failure_count)
            delivery_state = DeliveryState(reason.text, lease.attempt)
        else:
            kind = SubqueueKind.RETRY
            delivery_state = DeliveryState(
                reason.text, lease.attempt, is_suspected_poison=lease.is_loss_suspicious, failure_count=failure_count
            )
        delivery_state.reason_code = reason.code
        if self._queue.has_space_to_move(entry, mask, reason.text):
            self._move_messages(candidate, kind, delivery_state)
            self._queue.remove_messages(lease.subqueue, entry, mask)
            self._fold_outcomes_if_due(entry)
        else:
            self._add_unstored_suspects(candidate, failure_count)
            delay_seconds = NO_SPACE_DELAY if kind is SubqueueKind.ERROR else 0
            self._queue.dispatcher.postpone_messages(lease.subqueue, entry, mask, lease.keys, delay_seconds)
            self._queue.wake_consumers()

    def _add_unstored_suspects(self, candidate: DeliveryCandidate, failure_count: int) -> None:
        self._keep_attempted(candidate)
        self._queue.dispatcher.unstored_suspects.add_messages(candidate.base_ref, candidate.mask, failure_count)

    def _keep_attempted(self, candidate: DeliveryCandidate) -> None:
        """Make `candidate`, which stays in its entry, count as attempted after a restart."""
        subqueue, mask = candidate.subqueue, candidate.mask
        if subqueue.state.kind is SubqueueKind.FRESH:
            end_seq = candidate.entry.start + mask.bit_length()
            self._lost_until[subqueue] = max(self._lost_until.get(subqueue, 0), end_seq)

    def _get_failure_count(self, candidate: DeliveryCandidate) -> int:
        stored_count = candidate.entry.delivery_state.failure_count if candidate.entry.delivery_state else 0
        suspects = self._queue.dispatcher.unstored_suspects
        return max(stored_count, suspects.get_failure_count(candidate.base_ref, candidate.mask))

    def _release_messages(self, lease: Lease, mask: int, *, is_attempt_counted: bool = False) -> None:
        """Make the messages `mask` deliverable again in their original order. By default, the attempt is undone."""
        subqueue, entry = lease.subqueue, lease.read_entry()
        expired_mask = self._store.deadlines.get_expired_mask(entry, mask)
        if expired_mask:
            self._release_keys(DeliveryCandidate(subqueue, entry, expired_mask, lease.keys))
            self._queue.expire_messages(subqueue, entry, expired_mask)
            mask &= ~expired_mask
        if mask and subqueue.state.kind is SubqueueKind.REPLY:
            # The requester may already be waiting again, on a new connection.
            self._context.wakeups.wake_requester(entry.envelope.request_batch_id or b"")
        elif mask:
            self._queue.dispatcher.postpone_messages(subqueue, entry, mask, lease.keys, delay_seconds=0)
            if entry.delivery_state and subqueue.state.kind is SubqueueKind.RETRY and not is_attempt_counted:
                entry.delivery_state.set_attempts(mask, lease.attempt - 1, entry.live_mask)
                subqueue.save_entry(entry)
            self._queue.wake_consumers()
        if not self.by_id:
            # With no lease left, the only fresh messages attempted since the start are those of `_lost_until`.
            for fresh_subqueue, attempted_until in self._attempted_until.items():
                fresh_subqueue.state.delivered_until = max(attempted_until, self._lost_until.get(fresh_subqueue, 0))
                fresh_subqueue.mark_dirty()

    def _record_attempt(self, candidate: DeliveryCandidate) -> int:
        """Store that `candidate` is being delivered, and return the number of this attempt."""
        subqueue, entry, mask = candidate.subqueue, candidate.entry, candidate.mask
        if subqueue.state.kind is SubqueueKind.RETRY:
            # One get can select from an entry twice, and has then changed the entry since it read it.
            entry = subqueue.get_entry(entry.end) or entry
            assert entry.delivery_state
            attempt = self.get_attempt_count(subqueue, entry, mask) + 1
            entry.delivery_state.set_attempts(mask, attempt, entry.live_mask)
            subqueue.save_entry(entry)
            return attempt
        self._attempted_until.setdefault(subqueue, subqueue.state.delivered_until)
        end_seq = entry.start + mask.bit_length()
        if end_seq > subqueue.state.delivered_until:
            subqueue.state.delivered_until = end_seq
            subqueue.mark_dirty()
        return self.get_attempt_count(subqueue, entry, mask) + 1

    def _release_keys(self, candidate: DeliveryCandidate) -> None:
        # A queue that has only replies never needs its dispatcher.
        if candidate.keys:
            self._queue.dispatcher.key_locks.release_locks(candidate.base_ref, candidate.keys, candidate.mask)

    def _remove_from_lease(self, lease: Lease, mask: int) -> None:
        lease.mask &= ~mask
        if not lease.mask:
            del self.by_id[lease.id]
        remaining_mask = self._leased_masks.pop((lease.subqueue, lease.entry_end)) & ~mask
        if remaining_mask:
            self._leased_masks[lease.subqueue, lease.entry_end] = remaining_mask

    def _expire_leases(self) -> None:
        if self._lost_leases:
            self._expiry_timer.schedule_after(0)
            return
        now, leases = self._now(), self.by_id.values()
        self._lost_leases += [(lease, None) for lease in leases if lease.deadline <= now]
        next_deadline = min([lease.deadline for lease in leases if lease.deadline > now], default=math.inf)
        self._expiry_timer.schedule_no_later_than(next_deadline)
        self._revoke_lost_leases()

    def _revoke_lost_leases(self) -> None:
        now = self._now()
        for _ in range(min(len(self._lost_leases), _MAX_REVOCATIONS_PER_ITERATION)):
            lease, reason = self._lost_leases.popleft()
            # It may have been settled or renewed while it waited here.
            if lease.mask and (reason or lease.deadline <= now):
                self._revoke_lease(lease, reason or create_reason(ReasonCode.LEASE_EXPIRED, duration=lease.duration))
        if self._lost_leases:
            self._revocation_timer.schedule_after(0)
