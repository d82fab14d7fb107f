"""Applies a declared queue's arguments: its TTL, its limits of length, and its dead-letter exchange.

The limits count *ready* messages: those that are deliverable and not leased. They are applied after each wakeup's
deliveries, so a message that a waiting consumer can take is not dropped.
"""

from collections.abc import Callable, Iterator
from typing import Final

from qmgr.api.reasons import Reason, ReasonCode, create_reason
from qmgr.broker.objects.arguments import QueueOptions
from qmgr.errors import Corrupt
from qmgr.queues.local import ACTIVE_KINDS, LocalQueue
from qmgr.queues.policy import QueuePolicy
from qmgr.queues.registry import EntrySelection, QueueRegistry
from qmgr.store.records import DeliveryState, Entry, SubqueueKind
from qmgr.store.store import Store
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap

MAX_ENTRIES_PER_STEP: Final = 100
#: The milliseconds for which a message waits for an attached consumer if `x-message-ttl` is 0.
ZERO_TTL_GRACE_PERIOD: Final = 100
#: With more leases than this, the search for the oldest ready message continues where the previous one ended.
_MAX_RESCANNED_LEASES: Final = 200


def count_ready_messages(queue: LocalQueue) -> int:
    """Return the number of messages in `queue` that are deliverable and not leased."""
    leased_count = sum(
        lease.mask.bit_count() for lease in queue.leases.by_id.values() if lease.subqueue.state.kind in ACTIVE_KINDS
    )
    return queue.count_messages(*ACTIVE_KINDS) - leased_count


def _read_body_sizes(store: Store, entry: Entry, mask: int) -> list[int]:
    """Return the body size of each message in `mask`. It is 0 if the content is damaged."""
    if entry.envelope.large_size:
        return [entry.envelope.large_size] * mask.bit_count()
    try:
        bodies = store.read_segment(entry).bodies
    except Corrupt:
        return [0] * mask.bit_count()
    return [len(bodies[index]) for index in bitmap.to_indexes(mask)]


class _BodyByteCounter:
    """The total body size of a queue's active messages. It reads each entry once after its arrival or a restart."""

    def __init__(self, store: Store, queue: LocalQueue) -> None:
        self._store = store
        self._queue = queue
        self._total_bytes = 0
        #: By subqueue: the entries up to this sequence number are included in the total.
        self._counted_until: dict[Subqueue, int] = {}
        #: By lease id: its mask when it was last measured, and the size of those messages.
        self._lease_sizes: dict[int, tuple[int, int]] = {}

    def count_new_entries(self) -> bool:
        """Do one step of counting the entries that have arrived, and return whether all are counted."""
        entry_count = 0
        for subqueue in self._queue.list_subqueues(*ACTIVE_KINDS):
            for entry in subqueue.iter_entries(self._counted_until.get(subqueue, 0)):
                if entry_count == MAX_ENTRIES_PER_STEP:
                    return False
                self._total_bytes += sum(_read_body_sizes(self._store, entry, entry.live_mask))
                self._counted_until[subqueue] = entry.end
                entry_count += 1
        if not self._queue.count_messages(*ACTIVE_KINDS):
            # Content that was damaged after it was counted leaves a remainder.
            self._total_bytes = 0
        return True

    def track_change(self, subqueue: Subqueue, entry: Entry, mask: int, sign: int) -> None:
        """Add the messages `mask` to the total, or subtract them for `sign=-1`, if `entry` has been counted."""
        if entry.end <= self._counted_until.get(subqueue, 0):
            self._total_bytes += sign * sum(_read_body_sizes(self._store, entry, mask))

    def get_ready_bytes(self) -> int:
        """Return the body size of the counted messages that are not leased."""
        previous_sizes, self._lease_sizes = self._lease_sizes, {}
        for lease in self._queue.leases.by_id.values():
            mask, size_bytes = previous_sizes.get(lease.id, (0, 0))
            if mask != lease.mask:
                size_bytes = sum(_read_body_sizes(self._store, lease.read_entry(), lease.mask))
            self._lease_sizes[lease.id] = lease.mask, size_bytes
        return self._total_bytes - sum(size_bytes for _, size_bytes in self._lease_sizes.values())


class DeclaredQueuePolicy(QueuePolicy):
    """The policy of a declared queue with `options`."""

    def __init__(
        self,
        queues: QueueRegistry,
        queue: LocalQueue,
        options: QueueOptions,
        has_consumers: Callable[[], bool],
        forward_dead_letters: Callable[[], int] | None,
    ) -> None:
        """`forward_dead_letters` does one step of publishing the failed messages to the dead-letter exchange."""
        self._store = queues.store
        self._counters = queues.counters
        self._queue = queue
        self._options = options
        self._has_consumers = has_consumers
        self._forward_dead_letters = forward_dead_letters
        self._is_rejecting = options.overflow == "reject-publish"
        self._byte_counter = None if options.max_length_bytes is None else _BodyByteCounter(queues.store, queue)
        #: By subqueue: where the previous search for a ready message ended.
        self._search_seqs: dict[Subqueue, int] = {}
        self.max_priority = options.max_priority

    def get_message_ttl(self) -> int | None:
        if self._options.message_ttl == 0 and self._has_consumers():
            return ZERO_TTL_GRACE_PERIOD
        return self._options.message_ttl

    def get_free_depth(self) -> int | None:
        if not self._is_rejecting:
            return None
        if self.get_free_bytes() == 0:
            return 0
        max_length = self._options.max_length
        return None if max_length is None else max(max_length - count_ready_messages(self._queue), 0)

    def get_free_bytes(self) -> int | None:
        max_bytes = self._options.max_length_bytes
        if not self._is_rejecting or max_bytes is None or self._byte_counter is None:
            return None
        is_counted = self._byte_counter.count_new_entries()
        ready_bytes = self._byte_counter.get_ready_bytes() if is_counted else self._queue.get_backlog()[0]
        return max(max_bytes - ready_bytes, 0)

    def describe_limits(self) -> str:
        limits = {"x-max-length": self._options.max_length, "x-max-length-bytes": self._options.max_length_bytes}
        return ", ".join(f"{name} is {limit:,}" for name, limit in limits.items() if limit is not None)

    def finish_dispatch(self) -> int:
        cost = self.apply_length_limits()
        return cost + self._forward_dead_letters() if self._forward_dead_letters else cost

    def apply_length_limits(self) -> int:
        cost = 0
        if self._byte_counter and not self._byte_counter.count_new_entries():
            cost = MAX_ENTRIES_PER_STEP
            self._queue.wake_consumers()
        if self._is_rejecting:
            return cost
        max_length, max_bytes = self._options.max_length, self._options.max_length_bytes
        excess_count = excess_bytes = 0
        if max_length is not None and self._queue.count_messages(*ACTIVE_KINDS) > max_length:
            excess_count = count_ready_messages(self._queue) - max_length
        if max_bytes is not None and self._byte_counter:
            excess_bytes = self._byte_counter.get_ready_bytes() - max_bytes
        if excess_count > 0 or excess_bytes > 0:
            cost += self._drop_oldest_messages(excess_count, excess_bytes)
        return cost

    def intercept_expiry(self, subqueue: Subqueue, entry: Entry, mask: int) -> bool:
        return self._mark_as_dead_letters(EntrySelection(subqueue, entry, mask), create_reason(ReasonCode.EXPIRED))

    def track_move(self, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        if self._byte_counter:
            self._byte_counter.track_change(subqueue, entry, mask, 1)

    def track_removal(self, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        if self._byte_counter:
            self._byte_counter.track_change(subqueue, entry, mask, -1)

    def _drop_oldest_messages(self, excess_count: int, excess_bytes: int) -> int:
        """Do one step of removing `excess_count` messages and `excess_bytes`, and return the number of entries."""
        entry_count = 0
        reason = create_reason(ReasonCode.QUEUE_OVERFLOW, limits=self.describe_limits())
        for entry_count, (subqueue, entry, ready_mask) in enumerate(self._iter_ready_messages(), 1):
            count = max(excess_count, 0)
            if excess_bytes > 0:
                for index, size_bytes in enumerate(_read_body_sizes(self._store, entry, ready_mask)):
                    if excess_bytes <= 0 and index >= count:
                        break
                    excess_bytes -= size_bytes
                    count = max(count, index + 1)
            mask = bitmap.take_lowest(ready_mask, count)
            excess_count -= mask.bit_count()
            self._counters.overflowed += mask.bit_count()
            if not self._mark_as_dead_letters(EntrySelection(subqueue, entry, mask), reason):
                self._queue.discard_messages(subqueue, entry, mask, reason)
            if entry_count == MAX_ENTRIES_PER_STEP or (excess_count <= 0 and excess_bytes <= 0):
                # Each removal has woken the queue, so any remaining excess is removed in the next iteration.
                return entry_count
        if self._search_seqs:
            # The remaining excess was released after a search had passed it.
            self._search_seqs.clear()
            self._queue.wake_consumers()
        return entry_count

    def _iter_ready_messages(self) -> Iterator[EntrySelection]:
        """Yield the ready messages, by ascending priority and then from the oldest."""
        leases = self._queue.leases
        is_resuming = len(leases.by_id) > _MAX_RESCANNED_LEASES
        if not is_resuming:
            self._search_seqs.clear()
        for subqueue in reversed(self._queue.list_subqueues(SubqueueKind.FRESH, SubqueueKind.RETRY)):
            for entry in subqueue.iter_entries(self._search_seqs.get(subqueue, 0)):
                if is_resuming:
                    self._search_seqs[subqueue] = entry.start
                ready_mask = entry.live_mask & ~leases.get_leased_mask(subqueue, entry)
                if ready_mask:
                    yield EntrySelection(subqueue, entry, ready_mask)

    def _mark_as_dead_letters(self, selection: EntrySelection, reason: Reason) -> bool:
        """Move `selection` to the failed messages, if those are dead-lettered and it fits. Returns whether it moved."""
        subqueue, entry, mask = selection
        if self._forward_dead_letters is None or not self._queue.has_space_to_move(entry, mask, reason.text):
            return False
        delivery_state = DeliveryState(reason.text, reason_code=reason.code)
        self._queue.move_to_subqueue(subqueue, entry, mask, SubqueueKind.ERROR, delivery_state)
        self._queue.remove_messages(subqueue, entry, mask)
        return True
