"""Selects the messages of a local queue to deliver next.

Messages are ordered by descending priority. Within one, due retries precede fresh messages, each in order of
arrival. A message with an ordering key needs that key's lock (see `key_locks`). A message whose lease was lost is a
*suspected poison message*, and is delivered in isolation, so that a further lost lease can be attributed to it.
A selection with a selector follows the same order among the messages that match (see `selective_dispatch`).

None of this state is durable: it is rebuilt from the subqueues after a restart.
"""

import heapq
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final, Protocol

from qmgr.errors import Corrupt
from qmgr.queues import refs
from qmgr.queues.dispatch_result import DeliveryCandidate, DispatchResult
from qmgr.queues.held_runs import HeldRunSelector
from qmgr.queues.key_locks import KeyColumn, KeyLocks, iter_keys
from qmgr.queues.key_wait_queues import KeyWaitQueues
from qmgr.queues.ready_refs import ReadyRefs
from qmgr.queues.refs import MAX_PRIORITY, get_base_ref
from qmgr.queues.run_selection import RunSelector
from qmgr.queues.selective_dispatch import SelectiveDispatcher
from qmgr.queues.selector_scan import SelectorScan
from qmgr.queues.suspects import UnstoredSuspects
from qmgr.queues.unstored_attempts import UnstoredAttempts
from qmgr.store.records import Entry, SubqueueKind
from qmgr.store.store import Store
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap
from qmgr_channels.timers import Timer, Timers

#: The maximum number of messages that one selection examines. It continues in the next loop iteration.
SCAN_LIMIT: Final = 20_000
#: The cost, against `SCAN_LIMIT`, of reading an entry that yields no message.
_ENTRY_SCAN_COST: Final = 16
#: The costs of expiring an entry's messages, and of ending the delay of a retry.
_EXPIRY_COST: Final = 100
_DELAY_COST: Final = 4


class DispatchSource(Protocol):
    """The queue interface that a dispatcher requires. `LocalQueue` documents the members."""

    name: str
    subqueues: dict[tuple[SubqueueKind, int], Subqueue]
    priorities: list[int]

    def wake_consumers(self) -> None: ...

    def expire_messages(self, subqueue: Subqueue, entry: Entry, mask: int) -> None: ...

    def dead_letter_corrupt(self, subqueue: Subqueue, entry: Entry, mask: int, error: Corrupt) -> None: ...


class Dispatcher:
    """The delivery order of one local queue."""

    def __init__(self, store: Store, timers: Timers, queue: DispatchSource) -> None:
        self._store = store
        self._clock = store.clock
        self._deadlines = store.deadlines
        self._now = timers.now
        self._queue = queue
        self._wake_timer = Timer(timers, queue.wake_consumers)
        #: By priority: the sequence number of the first fresh message, and of the first retry, not yet examined.
        self._fresh_cursors = [0] * (MAX_PRIORITY + 1)
        self._retry_cursors = [0] * (MAX_PRIORITY + 1)
        self._ready_refs = ReadyRefs(store.clock, self._wake_timer)
        wait_queues = KeyWaitQueues(store.db, queue.name, partial(refs.is_range_removed, queue.subqueues))
        self.key_locks = KeyLocks(wait_queues, self._ready_refs)
        self.unstored_suspects = UnstoredSuspects()
        self._run_selector = RunSelector(queue.subqueues, self.key_locks, self.unstored_suspects, store.deadlines)
        self.unstored_attempts = UnstoredAttempts()
        self._held_run_selector = HeldRunSelector(
            store,
            queue.subqueues,
            self.key_locks,
            self.unstored_suspects,
            self.unstored_attempts,
            queue.expire_messages,
            self._hash_content,
        )
        self.selective = SelectiveDispatcher(
            store,
            queue.subqueues,
            self._ready_refs,
            self.key_locks,
            self.unstored_suspects,
            self._select_fresh_messages,
        )
        #: The priorities that have passed messages are its keys.
        self._passed_base_refs = self.selective.passed_messages.base_refs
        #: Suspected poison messages that were removed from the ready heaps by a selection that skips them.
        self._skipped_suspect_refs: list[int] = []
        #: The refs and keys of failed messages that an operator has retried. They lock after every other retry.
        self._operator_retries: deque[tuple[int, str]] = deque()

    def select_messages(
        self,
        max_count: int,
        *,
        is_prefetch: bool,
        skip_suspects: bool,
        max_successors: int = 0,
        run_holder: object = None,
        scan: SelectorScan | None = None,
    ) -> DispatchResult:
        """Select up to `max_count` messages. The caller must lease every candidate in the result to one consumer.

        A selection with `is_prefetch` ends before a suspected poison message, and one with `skip_suspects` omits it.
        Up to `max_successors` of the messages have the ordering key of an earlier one. With `scan`, from
        `selective.open_scan` with the same `skip_suspects`, only the messages that match its selector are selected.
        A `run_holder` identifies a consumer that also receives the successors of the messages that it already holds.
        """
        result = DispatchResult(max_count, SCAN_LIMIT, is_prefetch=is_prefetch, skips_suspects=skip_suspects)
        while self._skipped_suspect_refs and not skip_suspects:
            self._ready_refs.push_ref(self._skipped_suspect_refs.pop())
        if skip_suspects and not scan and self._passed_base_refs:
            # Otherwise it would take the suspects from the passed messages, and each selector would pass them again.
            scan = self.selective.open_scan(None, skip_suspects=True)
        now, locks = self._clock.get_elapsed_time(), self.key_locks
        self._scan_retries(result, now)
        # A key lock that is released during a pass may go to a message of a priority that the pass has finished.
        locks.has_transferred_lock = True
        while locks.has_transferred_lock:
            locks.has_transferred_lock = False
            for priority in self._queue.priorities:
                if scan:
                    self._select_matching_messages(result, scan, priority, now)
                    continue
                heap = self._ready_refs.heaps[priority]
                if priority in self._passed_base_refs:
                    self._select_ready_messages(
                        result, heap, now, partial(self.selective.restore_first_entry, priority)
                    )
                elif heap:
                    self._select_ready_messages(result, heap, now)
                subqueue = self._queue.subqueues.get((SubqueueKind.FRESH, priority))
                if subqueue and subqueue.state.depth:
                    self._select_fresh_messages(result, subqueue)
        if run_holder is not None and locks.owners:
            self._held_run_selector.extend_runs(result, run_holder, scan)
        elif max_successors and locks.owners:
            self._run_selector.add_successors(result, max_successors, scan)
        if result.is_incomplete:
            self._wake_timer.schedule_no_later_than(self._now())
        elif scan and result.has_capacity and not result.candidates:
            scan.mark_exhausted()
        return result

    def reset_delays(self) -> None:
        """Make the next selection recompute the due time of each delayed retry."""
        self._ready_refs.end_all_delays()

    def add_retries(self, source_base_ref: int, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        """Track the messages `mask`, which have moved to `entry` in a retry subqueue from the entry `source_base_ref`.

        Each that owns a key lock keeps it under its new ref.
        """
        base_ref = get_base_ref(subqueue, entry)
        for index, key in self._find_owned_keys(entry, mask, source_base_ref):
            self.key_locks.owners[key] = base_ref + index
        # A selection scans only from the cursor on, so it would miss messages that were merged into an earlier entry.
        merged_mask = mask & ~entry.get_live_mask_from(self._retry_cursors[subqueue.state.priority])
        if merged_mask:
            self._track_retries(subqueue, entry, merged_mask)

    def postpone_messages(
        self, subqueue: Subqueue, entry: Entry, mask: int, keys: KeyColumn, delay_seconds: float
    ) -> None:
        """Make selected messages deliverable again after `delay_seconds`. They keep the locks of `keys`, if given.

        A message of a run waits for its key lock instead.
        """
        base_ref, ready_refs = get_base_ref(subqueue, entry), self._ready_refs
        mask &= ~self.key_locks.return_from_runs(base_ref, keys, mask, is_retry=False)
        for index, key in iter_keys(keys, mask):
            ready_refs.keys_by_ref[base_ref + index] = key
        if mask and delay_seconds:
            ready_refs.delay_mask(base_ref, mask, self._clock.get_elapsed_time() + round(delay_seconds * 1000))
        elif mask:
            ready_refs.push_mask(base_ref, mask)

    def untrack_messages(self, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        """Discard the state of messages that have left `subqueue`. A delayed retry releases its key lock at once."""
        if subqueue.state.kind is SubqueueKind.RETRY:
            for _, key in self._find_owned_keys(entry, mask, get_base_ref(subqueue, entry)):
                self.key_locks.release_lock(key)
        if self._passed_base_refs:
            self.selective.discard_messages(get_base_ref(subqueue, entry), mask)
        if self.unstored_suspects:
            self.unstored_suspects.discard_messages(get_base_ref(subqueue, entry), mask)
        if self.unstored_attempts:
            self.unstored_attempts.discard_messages(get_base_ref(subqueue, entry), mask)

    def _read_keys(self, entry: Entry, mask: int) -> list[tuple[int, str]]:
        """Return the index and key of each message in `mask` that has a key. Raises `Corrupt`."""
        if not entry.envelope.has_ordering_keys:
            return []
        if entry.delivery_state and entry.delivery_state.key is not None:
            return [(index, entry.delivery_state.key) for index in bitmap.to_indexes(mask)]
        return list(iter_keys(self._store.read_segment(entry).keys, mask))

    def _find_owned_keys(self, entry: Entry, mask: int, base_ref: int) -> list[tuple[int, str]]:
        """Return the index and key of each message in `mask` that owns its key lock under `base_ref`."""
        try:
            indexed_keys = self._read_keys(entry, mask)
        except Corrupt:
            owners = ((ref - base_ref, key) for key, ref in self.key_locks.owners.items())
            return [(index, key) for index, key in owners if 0 <= index < mask.bit_length() and mask >> index & 1]
        return [(index, key) for index, key in indexed_keys if self.key_locks.owners.get(key) == base_ref + index]

    def _scan_retries(self, result: DispatchResult, now: int) -> None:
        """Track new retries, and make the due ones ready.

        If this reaches `SCAN_LIMIT`, the selection delivers nothing, since an unexamined retry may own any key lock.
        """
        cursors = self._retry_cursors
        for priority in self._queue.priorities:
            subqueue = self._queue.subqueues.get((SubqueueKind.RETRY, priority))
            if subqueue and cursors[priority] < subqueue.state.tail:
                for entry in subqueue.iter_entries(cursors[priority]):
                    new_mask = entry.get_live_mask_from(cursors[priority])
                    is_keyed = entry.envelope.has_ordering_keys
                    mask = bitmap.take_lowest(new_mask, SCAN_LIMIT - result.scanned_count) if is_keyed else new_mask
                    self._track_retries(subqueue, entry, mask)
                    cursors[priority] = entry.end if mask == new_mask else entry.start + mask.bit_length()
                    cost = max(mask.bit_count() if is_keyed else 0, _ENTRY_SCAN_COST)
                    result.scanned_count = min(result.scanned_count + cost, SCAN_LIMIT)
                    if result.is_incomplete:
                        return
                cursors[priority] = subqueue.state.tail
        while self._operator_retries and not result.is_incomplete:
            ref, key = self._operator_retries.popleft()
            result.scanned_count += 1
            if self.key_locks.acquire_lock(key, ref):
                self._ready_refs.push_ref(ref, key)
        if not result.is_incomplete:
            self.key_locks.release_ended_runs()
        result.scanned_count += _DELAY_COST * self._ready_refs.end_due_delays(now, SCAN_LIMIT // _DELAY_COST + 1)

    def _track_retries(self, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        base_ref, delivery_state = get_base_ref(subqueue, entry), entry.delivery_state
        assert delivery_state
        try:
            indexed_keys = self._read_keys(entry, mask)
        except Corrupt:
            # The messages are dead-lettered when they are due.
            indexed_keys = []
        for index, key in indexed_keys:
            # After a restart, a key lock must return to its previous owner, not to a message that an operator retried.
            if not (delivery_state.due_at or delivery_state.is_suspected_poison):
                self._operator_retries.append((base_ref + index, key))
            elif self.key_locks.acquire_lock(key, base_ref + index):
                self._ready_refs.keys_by_ref[base_ref + index] = key
                continue
            mask &= ~(1 << index)
        if mask:
            due_time = self._clock.get_due_time(entry)
            self._ready_refs.delay_retries(base_ref, mask, due_time, self._clock.get_elapsed_time())

    def _discard_stale_ref(self, heap: list[int]) -> None:
        """Pop the first ref of `heap`, whose message was removed while it was ready, and release its key lock."""
        self.key_locks.release_stale_ref(self._ready_refs.pop_ref(heap))

    def _select_matching_messages(self, result: DispatchResult, scan: SelectorScan, priority: int, now: int) -> None:
        heap: list[int] = []
        self._select_ready_messages(
            result, heap, now, partial(self.selective.push_matches, result, scan, priority, heap)
        )
        for ref in heap:
            self._ready_refs.push_ref(ref)

    def _select_ready_messages(
        self, result: DispatchResult, heap: list[int], now: int, refill_heap: Callable[[], None] | None = None
    ) -> None:
        """Select from `heap` until it is empty. `refill_heap` is called before each step, and may add refs to it."""
        while result.has_capacity and not result.is_incomplete:
            if refill_heap:
                refill_heap()
            if not heap:
                return
            ref = heap[0]
            result.scanned_count += _ENTRY_SCAN_COST
            subqueue = refs.get_subqueue(self._queue.subqueues, ref)
            entry = refs.find_live_entry(subqueue, ref)
            if entry is None:
                self._discard_stale_ref(heap)
                continue
            base_ref = get_base_ref(subqueue, entry)
            index = ref - base_ref
            delivery_state = entry.delivery_state
            suspect_mask = self.unstored_suspects.get_all_suspects(entry, base_ref)
            is_suspect = bool(suspect_mask >> index & 1)
            if is_suspect and result.skips_suspects:
                # If the whole entry is suspected, the ref is skipped together with its followers.
                skipped_ref = heapq.heappop(heap) if suspect_mask == entry.live_mask else self._ready_refs.pop_ref(heap)
                self._skipped_suspect_refs.append(skipped_ref)
                continue
            due_time = self._clock.get_due_time(entry)
            if due_time > now:
                self._ready_refs.delay_first_ref(heap, base_ref, due_time)
                continue
            expired_mask = self._deadlines.get_expired_mask(entry, entry.live_mask)
            if expired_mask >> index & 1:
                expired_candidate = self._fill_candidate(
                    heap, DeliveryCandidate(subqueue, entry), expired_mask, entry.envelope.count
                )
                self.key_locks.release_locks(base_ref, expired_candidate.keys, expired_candidate.mask)
                self._queue.expire_messages(subqueue, entry, expired_candidate.mask)
                result.scanned_count += _EXPIRY_COST
                continue
            if entry.envelope.large_size and not self._hash_content(result, entry):
                return
            if is_suspect and (result.candidates or result.is_prefetch):
                result.has_reached_suspect = True
                return
            eligible_mask = 1 << index if is_suspect else entry.live_mask & ~suspect_mask & ~expired_mask
            if delivery_state:
                # A delivery states one attempt number for all its messages.
                eligible_mask = delivery_state.group_by_attempts(eligible_mask)[delivery_state.get_attempts(index)]
            if self.unstored_attempts:
                eligible_mask &= self.unstored_attempts.get_equal_count_mask(base_ref, index)
            result.has_reached_suspect = is_suspect
            candidate = DeliveryCandidate(subqueue, entry, is_isolated=is_suspect)
            result.add_candidate(self._fill_candidate(heap, candidate, eligible_mask, result.remaining_count))

    def _fill_candidate(
        self, heap: list[int], candidate: DeliveryCandidate, eligible_mask: int, max_count: int
    ) -> DeliveryCandidate:
        """Pop up to `max_count` refs of the candidate's entry into it. Stop at a live message that is not eligible."""
        entry = candidate.entry
        base_ref, live_mask, batch_size = get_base_ref(candidate.subqueue, entry), entry.live_mask, entry.envelope.count
        if entry.envelope.has_ordering_keys:
            candidate.keys = [None] * batch_size
        remaining_count = max_count
        while remaining_count and heap:
            index = heap[0] - base_ref
            if not 0 <= index < batch_size:
                break
            if not live_mask >> index & 1:
                self._discard_stale_ref(heap)
                continue
            if not eligible_mask >> index & 1:
                break
            ref = self._ready_refs.pop_ref(heap)
            candidate.mask |= 1 << index
            remaining_count -= 1
            if candidate.keys:
                candidate.keys[index] = self._ready_refs.keys_by_ref.pop(ref, None)
        return candidate

    def _select_fresh_messages(self, result: DispatchResult, subqueue: Subqueue) -> None:
        cursors, priority = self._fresh_cursors, subqueue.state.priority
        db, scan_state = self._store.db, None
        while result.has_capacity and not result.is_incomplete:
            # The scan starts again after any write, and if the previous entry was not selected to its end.
            if scan_state != (db.written_bytes, cursors[priority]):
                entries = subqueue.scan_entries(cursors[priority])
            entry = next(entries, None)
            if entry is None or (entry.envelope.large_size and not self._hash_content(result, entry)):
                return
            candidate = DeliveryCandidate(subqueue, entry, entry.get_live_mask_from(cursors[priority]))
            cursors[priority] = entry.end
            scan_state = db.written_bytes, entry.end
            if entry.has_expiry and not self._apply_expiry(result, candidate):
                return
            if not candidate.mask:
                continue
            if entry.envelope.has_ordering_keys:
                self._select_keyed_messages(result, candidate)
            else:
                if candidate.mask.bit_count() > result.remaining_count:
                    candidate.mask = bitmap.take_lowest(candidate.mask, result.remaining_count)
                    cursors[priority] = entry.start + candidate.mask.bit_length()
                result.add_candidate(candidate)

    def _hash_content(self, result: DispatchResult, entry: Entry) -> bool:
        """Do one step of checking the large content of `entry`. If more steps remain, end `result` and return False."""
        if self._store.blobs.prepare_content_check(entry.blob, entry.envelope):
            return True
        result.scanned_count += result.scan_limit
        return False

    def _apply_expiry(self, result: DispatchResult, candidate: DeliveryCandidate) -> bool:
        """Expire the due messages of the fresh `candidate`, and end it before its first withheld message.

        Returns False if that leaves no message, so that the rest of the subqueue must wait.
        """
        subqueue, entry = candidate.subqueue, candidate.entry
        withheld_mask = self._deadlines.get_withheld_mask(entry, candidate.mask)
        expired_mask = self._deadlines.get_expired_mask(entry, candidate.mask)
        if expired_mask:
            result.scanned_count += _EXPIRY_COST
            self._queue.expire_messages(subqueue, entry, expired_mask)
            candidate.mask &= ~expired_mask
        if not withheld_mask:
            return True
        first_withheld_index = (withheld_mask & -withheld_mask).bit_length() - 1
        self._fresh_cursors[subqueue.state.priority] = entry.start + first_withheld_index
        candidate.mask &= bitmap.full_mask(first_withheld_index)
        return bool(candidate.mask)

    def _select_keyed_messages(self, result: DispatchResult, candidate: DeliveryCandidate) -> None:
        """Add the fresh messages of `candidate` that can lock their keys to `result`, and make the others wait."""
        subqueue, entry = candidate.subqueue, candidate.entry
        try:
            keys = self._store.read_segment(entry).keys or [None] * entry.envelope.count
        except Corrupt as error:
            self._queue.dead_letter_corrupt(subqueue, entry, candidate.mask, error)
            return
        base_ref, key_owners = get_base_ref(subqueue, entry), self.key_locks.owners
        push_waiting_ref = self.key_locks.wait_queues.push_ref
        remaining_count = result.remaining_count
        blocked_mask = 0
        for index in bitmap.to_indexes(candidate.mask):
            if not remaining_count:
                self._fresh_cursors[subqueue.state.priority] = entry.start + index
                candidate.mask &= bitmap.full_mask(index)
                break
            key = keys[index]
            if key is None:
                remaining_count -= 1
            elif key not in key_owners:
                key_owners[key] = base_ref + index
                remaining_count -= 1
            else:
                push_waiting_ref(key, base_ref + index)
                blocked_mask |= 1 << index
        candidate.mask &= ~blocked_mask
        candidate.keys = keys
        result.scanned_count += blocked_mask.bit_count()
        if candidate.mask:
            result.add_candidate(candidate)
        else:
            result.scanned_count += _ENTRY_SCAN_COST
