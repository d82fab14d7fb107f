"""Writes the entries of messages that move to a retry, error, no-handler or cancelled subqueue.

Messages that get one verdict together share one entry, which refers to their batch's blob. Messages of one entry that
get the same verdict in separate settlements are merged into one entry too, where that changes no order.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from qmgr.api.segment import Segment
from qmgr.errors import Corrupt
from qmgr.queues.enqueue import enqueue
from qmgr.store.records import DeliveryState, Entry, SubqueueKind
from qmgr.store.store import Store
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap

#: Merging makes a retry late by at most this many milliseconds, and by at most one part in `_LATENESS_DIVISOR` of
#: its delay. It never makes one early.
MAX_LATENESS: Final = 1000
_LATENESS_DIVISOR: Final = 20
_MAX_MERGE_TARGETS: Final = 64


@dataclass(slots=True)
class _MergeTarget:
    """An entry into which further messages of the same source entry may be merged."""

    end: int
    #: The earliest retry time that one of its messages requested.
    earliest_due: int
    highest_index: int


class SubqueueMoveWriter:
    """Appends or extends the target entries for one local queue."""

    def __init__(self, store: Store) -> None:
        self._store = store
        #: The entries that were written last, by source entry, target subqueue and verdict.
        self._merge_targets: dict[tuple[object, ...], _MergeTarget] = {}

    def write_messages(
        self, source_subqueue: Subqueue, source: Entry, mask: int, subqueue: Subqueue, delivery_state: DeliveryState
    ) -> Entry:
        """Add the messages `mask` of `source` to `subqueue` with `delivery_state`, and return their entry."""
        merge_key = (
            source_subqueue,
            source.end,
            subqueue,
            delivery_state.reason,
            delivery_state.is_suspected_poison,
            delivery_state.failure_count,
        )
        target = self._merge_targets.pop(merge_key, None)
        entry = subqueue.get_entry(target.end) if target else None
        if target and entry and self._can_merge(source, mask, delivery_state, subqueue, entry, target):
            self._merge_messages(source, mask, delivery_state, subqueue, entry)
            target.earliest_due = min(target.earliest_due, delivery_state.due_at)
            target.highest_index = max(target.highest_index, mask.bit_length() - 1)
        else:
            entry = self._append_entry(source, mask, delivery_state, subqueue)
            target = _MergeTarget(entry.end, delivery_state.due_at, mask.bit_length() - 1)
        if mask != source.live_mask:
            self._merge_targets[merge_key] = target
            if len(self._merge_targets) > _MAX_MERGE_TARGETS:
                del self._merge_targets[next(iter(self._merge_targets))]
        return entry

    def _append_entry(self, source: Entry, mask: int, delivery_state: DeliveryState, subqueue: Subqueue) -> Entry:
        envelope = source.envelope
        entry = replace(source)
        entry.delivery_state = replace(
            delivery_state, destination=source.delivery_state.destination if source.delivery_state else None
        )
        if subqueue.state.kind is not SubqueueKind.RETRY:
            entry.deadline, entry.ttl_base = 0, None
        shared_bytes = 0
        if source.delivery_state and mask == source.live_mask:
            shared_bytes = source.shared_bytes
        elif mask.bit_count() < envelope.count:
            shared_bytes = self._measure_content(source, mask)
        if envelope.has_ordering_keys and mask.bit_count() == 1:
            segment = self._read_segment(source)
            entry.delivery_state.key = segment.keys[mask.bit_length() - 1] if segment and segment.keys else None
        # The outcome has the entry's location, so the batch's index record is not rewritten.
        return enqueue(self._store, entry, mask, (subqueue,), record=None, share_blob=True, shared_bytes=shared_bytes)

    def _can_merge(
        self,
        source: Entry,
        mask: int,
        delivery_state: DeliveryState,
        subqueue: Subqueue,
        entry: Entry,
        target: _MergeTarget,
    ) -> bool:
        assert entry.delivery_state
        clock = self._store.clock
        if entry.blob != source.blob or not entry.shared_bytes or clock.is_expired(entry):
            return False
        earliest_due, latest_due = (
            min(target.earliest_due, delivery_state.due_at),
            max(entry.delivery_state.due_at, delivery_state.due_at),
        )
        now = clock.get_message_time(entry)
        if latest_due > now:
            return latest_due - earliest_due <= min((earliest_due - now) // _LATENESS_DIVISOR, MAX_LATENESS)
        # Messages that are due are listed and delivered in subqueue order, so they can only extend the last entry.
        # A retry with no due time acquires its key lock later than one with a due time.
        is_in_order = entry.end == subqueue.state.tail and not mask & bitmap.full_mask(target.highest_index + 1)
        return is_in_order and bool(earliest_due) == bool(latest_due)

    def _merge_messages(
        self, source: Entry, mask: int, delivery_state: DeliveryState, subqueue: Subqueue, entry: Entry
    ) -> None:
        assert entry.delivery_state
        size_bytes = self._measure_content(source, mask)
        entry.removed_mask = bitmap.pack(bitmap.unpack(entry.removed_mask) & ~mask)
        entry.shared_bytes += size_bytes
        entry.delivery_state.key = None
        entry.delivery_state.due_at = max(entry.delivery_state.due_at, delivery_state.due_at)
        entry.delivery_state.set_attempts(mask, delivery_state.attempt_count, entry.live_mask)
        subqueue.state.depth += mask.bit_count()
        subqueue.state.backlog_bytes += size_bytes
        subqueue.save_entry(entry)
        subqueue.mark_dirty()
        if source.ttl_base is not None and subqueue.state.kind is SubqueueKind.RETRY:
            deadline = self._store.deadlines.find_earliest_deadline(source, mask)
            if deadline and not 0 < entry.deadline <= deadline:
                entry.ttl_base = source.ttl_base
                subqueue.set_deadline(entry, deadline)

    def _measure_content(self, entry: Entry, mask: int) -> int:
        """Return the size of these messages' bodies, headers and properties, which is at least 1."""
        segment = self._read_segment(entry)
        if segment is None:
            return max(entry.envelope.size * mask.bit_count() // entry.envelope.count, 1)
        indexes = bitmap.to_indexes(mask)
        size_bytes = sum(len(segment.bodies[index]) for index in indexes)
        for column in segment.headers, segment.properties:
            if column:
                size_bytes += sum(len(column[index] or b"") for index in indexes)
        return max(size_bytes, 1)

    def _read_segment(self, entry: Entry) -> Segment | None:
        with suppress(Corrupt):
            return self._store.read_segment(entry)
        return None
