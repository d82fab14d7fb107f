"""Removes messages whose deadline has passed.

The expiry table is ordered by stored deadline. A message with a downtime credit (see `qmgr.store.clock`) expires before
its row comes first, so a separate scan of the table finds those. Delivery and sending check each entry themselves, so
a scan that comes late only delays the removal.

An entry whose messages have their own expiries has one row, which is moved to its next deadline each time that it is
examined.
"""

import math
from dataclasses import dataclass
from typing import Final

from qmgr.api.address import is_reserved
from qmgr.queues.registry import QueueRegistry
from qmgr.store.records import Entry
from qmgr.store.subqueues import EXPIRY_KEY, Subqueue
from qmgr_channels.timers import BackgroundTimer

_MAX_ENTRIES_PER_ITERATION: Final = 200
#: The budget cost of an entry with a TTL column, since its segment may have to be read.
_TTL_COLUMN_COST: Final = 8
#: The minimum milliseconds between removals from one entry, so that close deadlines share a write and a receipt.
REMOVAL_INTERVAL: Final = 1000
#: The missing rows of a subqueue are added this many milliseconds before the earliest of their deadlines.
INDEXING_LEAD_TIME: Final = 60_000
#: Seconds of delay before the next scan, for each row that a scan has read. It limits scans to about 1% of a core.
SCAN_DELAY_PER_ROW: Final = 0.001
#: Seconds between two scans while there are messages to count whose downtime is unmeasured.
RECOUNT_INTERVAL: Final = 5.0


@dataclass(slots=True)
class ExpiryScan:
    """The position and the results of one pass over the expiry table."""

    next_key: bytes = b""
    row_count: int = 0
    #: The earliest elapsed time at which a message with a credit expires.
    next_deadline: float = math.inf
    #: Users' messages whose expiry depends on unmeasured downtime, and those among them that are withheld.
    unmeasured_count: int = 0
    withheld_count: int = 0


class ExpiryTask:
    """The background task that expires messages in all queues."""

    def __init__(self, queues: QueueRegistry) -> None:
        self._queues = queues
        self._subqueues = queues.store.subqueues
        self._clock = queues.store.clock
        self._deadlines = queues.store.deadlines
        #: The latest complete scan.
        self.last_scan = ExpiryScan()
        self._scan = ExpiryScan()
        self._expiry_timer = BackgroundTimer(queues.timers, self._expire_due_entries)
        self._indexing_timer = BackgroundTimer(queues.timers, self._index_near_deadlines)
        self._scan_timer = BackgroundTimer(queues.timers, self._continue_scan)
        self.reset_timers()

    def reset_timers(self) -> None:
        """Check every deadline again, after a suspend or a change in the measured downtime."""
        self._expiry_timer.schedule_after(0)
        self._indexing_timer.schedule_after(0)
        self._scan = ExpiryScan()
        self._scan_timer.schedule_after(0)

    def schedule_deadlines(self) -> None:
        """Set the timer for the deadlines that were added in this loop iteration."""
        deadline = self._subqueues.pop_next_deadline()
        if deadline is not None:
            self._expiry_timer.schedule_no_later_than(self._clock.to_monotonic(deadline))
        deadline = self._subqueues.pop_unindexed_deadline()
        if deadline is not None:
            self._schedule_indexing(deadline)

    def _schedule_indexing(self, deadline: int) -> None:
        self._indexing_timer.schedule_no_later_than(self._clock.to_monotonic(deadline - INDEXING_LEAD_TIME))

    def _index_near_deadlines(self) -> None:
        next_deadline = self._index_deadlines(self._clock.get_elapsed_time() + INDEXING_LEAD_TIME)
        if next_deadline is not None:
            self._schedule_indexing(next_deadline)

    def _index_deadlines(self, max_deadline: float) -> int | None:
        """Do one step of adding the missing rows of each subqueue that lacks one for a deadline up to `max_deadline`.

        Returns the earliest deadline that may still lack a row, or None.
        """
        budget = _MAX_ENTRIES_PER_ITERATION
        subqueues = [subqueue for subqueue in self._subqueues.by_number.values() if subqueue.state.unindexed_deadline]
        with self._queues.store.db.defer_sync():
            for subqueue in subqueues:
                if budget > 0 and subqueue.state.unindexed_deadline <= max_deadline:
                    budget -= subqueue.index_deadlines(budget)
        return min(filter(None, (subqueue.state.unindexed_deadline for subqueue in subqueues)), default=None)

    def _expire_due_entries(self) -> None:
        now, budget = self._clock.get_elapsed_time(), _MAX_ENTRIES_PER_ITERATION
        while budget > 0:
            earliest_row = self._subqueues.find_earliest_deadline()
            if earliest_row is None:
                return
            deadline, subqueue, end = earliest_row
            if deadline > now:
                break
            subqueue.clear_deadline(deadline, end)
            entry = subqueue.get_entry(end)
            budget -= _get_cost(entry)
            if entry and entry.deadline == deadline:
                self._expire_entry(subqueue, entry)
        self._expiry_timer.schedule_at(self._clock.to_monotonic(deadline))

    def _expire_entry(self, subqueue: Subqueue, entry: Entry) -> None:
        """Remove the expired messages of `entry`, whose row has been deleted, and add a row for its later deadlines."""
        waiting_mask = subqueue.state.get_waiting_mask(entry)
        expired_mask = self._deadlines.get_expired_mask(entry, waiting_mask)
        if entry.ttl_base is not None:
            deadline = self._deadlines.find_earliest_deadline(entry, waiting_mask & ~expired_mask)
            earliest_removal = self._clock.get_message_time(entry) + (REMOVAL_INTERVAL if expired_mask else 0)
            subqueue.set_deadline(entry, deadline and max(deadline, earliest_removal))
        if not expired_mask:
            return
        if subqueue.state.send_state:
            queue = self._queues.transmission_queues[subqueue.state.queue]
            queue.get_send_subqueue(subqueue).expire_messages(entry, expired_mask)
        else:
            self._queues.local_queues[subqueue.state.queue].expire_unleased_messages(subqueue, entry, expired_mask)

    def _continue_scan(self) -> None:
        scan, max_credit = self._scan, self._clock.get_credit(0)
        is_counting = self._clock.has_unmeasured_downtime()
        if (max_credit or is_counting) and not scan.next_key and self._index_deadlines(math.inf) is not None:
            self._scan_timer.schedule_after(0)
            return
        budget = _MAX_ENTRIES_PER_ITERATION
        while budget > 0:
            row = self._subqueues.expiry.find_first_row(scan.next_key) if max_credit or is_counting else None
            if row is None:
                self._finish_scan()
                return
            deadline, subqueue_number, end = EXPIRY_KEY.unpack(row[0])
            if not is_counting and deadline - max_credit >= scan.next_deadline:
                self._finish_scan()
                return
            scan.next_key = EXPIRY_KEY.pack(deadline, subqueue_number, end + 1)
            scan.row_count += 1
            subqueue = self._subqueues.by_number[subqueue_number]
            entry = subqueue.get_entry(end)
            budget -= _get_cost(entry)
            if entry:
                self._scan_entry(subqueue, entry)
        self._scan_timer.schedule_after(0)

    def _scan_entry(self, subqueue: Subqueue, entry: Entry) -> None:
        scan, clock = self._scan, self._clock
        if entry.deadline <= clock.get_message_time(entry):
            subqueue.clear_deadline(entry.deadline, entry.end)
            self._expire_entry(subqueue, entry)
            return
        credit = clock.get_credit(entry.stored_at)
        if credit:
            scan.next_deadline = min(scan.next_deadline, entry.deadline - credit)
        if clock.has_unmeasured_expiry(entry) and not is_reserved(self._queues.get_destination(subqueue).queue):
            count = self._deadlines.get_pending_mask(entry, entry.live_mask).bit_count()
            scan.unmeasured_count += count
            if clock.is_withheld(entry):
                scan.withheld_count += count

    def _finish_scan(self) -> None:
        scan, now = self._scan, self._queues.timers.now()
        self.last_scan, self._scan = scan, ExpiryScan()
        due_time = now + RECOUNT_INTERVAL if scan.unmeasured_count else math.inf
        if scan.next_deadline < math.inf:
            due_time = min(due_time, self._clock.to_monotonic(int(scan.next_deadline)))
        if due_time < math.inf:
            self._scan_timer.schedule_at(max(due_time, now + scan.row_count * SCAN_DELAY_PER_ROW))


def _get_cost(entry: Entry | None) -> int:
    """Return the cost of examining `entry`, against `_MAX_ENTRIES_PER_ITERATION`."""
    return _TTL_COLUMN_COST if entry and entry.ttl_base is not None else 1
