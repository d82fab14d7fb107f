"""Holds scheduled messages until they are due.

A message with a delay or a delivery time travels like any other. At its destination it enters the queue's `SCHEDULED`
subqueue, which consumers do not read and which counts in neither the queue's depth nor its age. When it is due, it is
*released*: it moves to the end of the fresh subqueue, as if it had just arrived. Releases follow the order of the due
times, also after downtime. The only state is on disk (see `qmgr.store.schedule`).
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Final, NamedTuple

from msgspec.structs import replace

from qmgr.api.address import DEAD
from qmgr.api.status import Status
from qmgr.queues.enqueue import enqueue
from qmgr.queues.local import LocalQueue
from qmgr.queues.sizing import NO_SPACE_DELAY, estimate_change_size
from qmgr.store.index_records import BatchRecord, EntryLocation, Outcome
from qmgr.store.records import Entry, SubqueueKind, TimeScale
from qmgr.store.store import Store
from qmgr.store.subqueues import SCHEDULE_KEY, Subqueue
from qmgr_channels import bitmap
from qmgr_channels.timers import Timer, Timers

_MAX_RELEASES_PER_ITERATION: Final = 32
#: The longest wait for a Unix time, in seconds, so that a step of the wall clock takes effect.
CLOCK_CHECK_INTERVAL: Final = 5.0
_ARRIVAL_KINDS: Final = (SubqueueKind.FRESH, SubqueueKind.OVERFLOW)


class Placement(NamedTuple):
    """Messages of an entry, and the subqueues that get them."""

    entry: Entry
    mask: int
    subqueues: Sequence[Subqueue]


class _Row(NamedTuple):
    """A row of the schedule table. Rows of both scales sort in the order of their release."""

    #: Milliseconds from now until `time`. It is not positive if the row is due.
    wait: int
    subqueue_number: int
    end: int
    scale: TimeScale
    time: int


class Scheduler:
    """Places scheduled messages as they arrive in any local queue, and releases them."""

    def __init__(self, store: Store, timers: Timers, get_queue: Callable[[str], LocalQueue]) -> None:
        self._store = store
        self._schedule = store.schedule
        self._get_queue = get_queue
        self._now = timers.now
        self._timer = Timer(timers, self._release_due_messages)
        self.wake()

    def wake(self) -> None:
        """Check the schedule table in this loop iteration or the next, after a change to it or to the clock."""
        self._timer.schedule_no_later_than(self._now())

    def place_messages(self, entry: Entry, mask: int, subqueues: Sequence[Subqueue]) -> list[Placement]:
        """Return where to enqueue the messages `mask` of `entry`, which would otherwise go to each of `subqueues`."""
        local_subqueues = [
            subqueue for subqueue in subqueues if subqueue.state.kind in _ARRIVAL_KINDS and subqueue.state.queue != DEAD
        ]
        if entry.schedule is None or not local_subqueues:
            return [Placement(entry, mask, subqueues)]
        due_mask, held_mask = self._schedule.partition_messages(entry, mask)
        if due_mask and any(row.wait <= 0 for row in self._read_first_rows()):
            # They must not overtake messages that were due earlier and have not been released yet.
            held_mask |= due_mask
        scheduled_subqueues = []
        if held_mask:
            self.wake()
            scheduled_subqueues = [
                self._get_queue(subqueue.state.queue).get_subqueue(SubqueueKind.SCHEDULED, subqueue.state.priority)
                for subqueue in local_subqueues
            ]
        placements = (
            Placement(entry, mask, [subqueue for subqueue in subqueues if subqueue not in local_subqueues]),
            Placement(replace(entry, schedule=None), mask & ~held_mask, local_subqueues),
            Placement(entry, held_mask, scheduled_subqueues),
        )
        return [placement for placement in placements if placement.mask and placement.subqueues]

    def enqueue_messages(self, source: Entry, mask: int, subqueues: Sequence[Subqueue], record: BatchRecord) -> None:
        """As `enqueue`, for messages that may be scheduled. The caller saves `record`."""
        if source.schedule is None:
            enqueue(self._store, source, mask, subqueues, record, saves_record=False)
            return
        for placement in self.place_messages(source, mask, subqueues):
            enqueue(self._store, *placement, record, share_blob=True, saves_record=False)
        self._store.blobs.release_reference(source.blob)

    def release_messages(self, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        """Move the messages `mask` from a scheduled subqueue to the end of their queue. The caller checks for space."""
        store, clock, envelope = self._store, self._store.clock, entry.envelope
        queue, message_count = self._get_queue(subqueue.state.queue), mask.bit_count()
        source = replace(entry, schedule=None)
        # The messages' age starts now, unless their expiry still needs the credit for downtime since `stored_at`.
        if not clock.has_unmeasured_expiry(entry):
            credit = clock.get_credit(entry.stored_at)
            source.stored_at = clock.get_elapsed_time()
            source.deadline = entry.deadline and max(entry.deadline - credit, 1)
            source.ttl_base = None if entry.ttl_base is None else entry.ttl_base - credit
        kind = SubqueueKind.OVERFLOW if queue.must_overflow(message_count) else SubqueueKind.FRESH
        target = queue.get_subqueue(kind, subqueue.state.priority)
        stored_count = entry.live_mask.bit_count() if envelope.reduced_checksum else envelope.count
        shared_bytes = max(envelope.size * message_count // stored_count, 1) if message_count < stored_count else 0
        # An outcome has the new location, since rewriting the batch's record for each release would cost far more.
        end = enqueue(store, source, mask, (target,), record=None, share_blob=True, shared_bytes=shared_bytes).end
        outcome = Outcome(queue.address, bitmap.pack(mask), Status.AWAITING_PROCESSING, clock.get_wall_time())
        outcome.location, outcome.copy_id = EntryLocation(target.number, end), envelope.copy_id
        store.index.add_outcome(envelope.id, outcome)
        queue.remove_messages(subqueue, entry, mask)

    def _read_first_rows(self) -> list[_Row]:
        """Return the first two rows of each scale, in the order of their release."""
        rows = []
        for scale in TimeScale:
            now = self._schedule.get_current_time(scale)
            for key, _ in islice(self._store.subqueues.schedule.iter_items(bytes((scale,))), 2):
                _, time, subqueue_number, end = SCHEDULE_KEY.unpack(key)
                rows.append(_Row(time - now, subqueue_number, end, scale, time))
        return sorted(rows)

    def _release_due_messages(self) -> None:
        for _ in range(_MAX_RELEASES_PER_ITERATION):
            rows = self._read_first_rows()
            if not rows:
                return
            if rows[0].wait > 0:
                has_unix_time = any(row.scale is TimeScale.UNIX for row in rows)
                wait_seconds = rows[0].wait / 1000
                self._timer.schedule_after(min(wait_seconds, CLOCK_CHECK_INTERVAL) if has_unix_time else wait_seconds)
                return
            self._process_row(rows[0], next_wait=min(rows[1].wait, 1) if len(rows) > 1 else 1)
        self._timer.schedule_after(0)

    def _process_row(self, row: _Row, next_wait: int) -> None:
        """Release messages of the row's entry that are due before `next_wait` from now, and move or delete the row."""
        subqueue = self._store.subqueues.by_number[row.subqueue_number]
        entry = subqueue.get_entry(row.end)
        self._store.subqueues.schedule.delete(SCHEDULE_KEY.pack(row.scale, row.time, row.subqueue_number, row.end))
        if entry is None or entry.schedule is None or entry.schedule.row_times[row.scale] != row.time:
            return
        now, mask, next_time = row.time - row.wait, 0, 0
        for due_time, group_mask in self._schedule.iter_due_times(entry, entry.live_mask, row.scale):
            is_next = due_time <= row.time or due_time < now + next_wait
            # The messages of one entry are delivered in the order of their indexes.
            if not is_next or group_mask & bitmap.full_mask(mask.bit_length()):
                next_time = due_time
                break
            mask |= group_mask
        if not mask and not next_time:
            # A column that has become unreadable has no due times. Delivery then reports the damage.
            due_mask, pending_mask = self._schedule.partition_messages(entry, entry.live_mask)
            mask = entry.live_mask & ~due_mask & ~pending_mask
        if mask and not self._has_space(entry, mask):
            # A full store can still release a whole entry, which replaces its records.
            is_entry_due = not self._schedule.partition_messages(entry, entry.live_mask)[1]
            mask, next_time = (entry.live_mask, 0) if is_entry_due else (0, now + int(NO_SPACE_DELAY * 1000))
        if mask != entry.live_mask:
            subqueue.set_schedule_row(entry, row.scale, next_time)
            if mask and row.scale is not TimeScale.UNIX:
                self._reset_unix_row(subqueue, entry, entry.live_mask & ~mask)
        if mask:
            self.release_messages(subqueue, entry, mask)

    def _reset_unix_row(self, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        """Undo a postponement for lack of space, whose time may have come from a wall clock that was far ahead."""
        scale = TimeScale.UNIX
        row_time = entry.schedule.row_times[scale] if entry.schedule else 0
        due_time = self._schedule.find_earliest_time(entry, mask, scale)
        if 0 < due_time < row_time:
            self._store.subqueues.schedule.delete(SCHEDULE_KEY.pack(scale, row_time, subqueue.number, entry.end))
            subqueue.set_schedule_row(entry, scale, due_time)

    def _has_space(self, entry: Entry, mask: int) -> bool:
        if mask == entry.live_mask:
            return True
        return self._store.capacity.get_change_rejection_reason(estimate_change_size(entry, mask, "")) is None
