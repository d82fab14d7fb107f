"""Finds the deliverable messages of a local queue that match a selector.

A selection with a selector first turns every ready message into a passed message, and then fresh ones as it needs them.
They own their key locks like any ready message, so a message that does not match still blocks the later ones of its
key. The matches go to a private heap, from which the dispatcher selects as it does from a ready heap. A selection
without a selector returns the passed messages to the ready heaps, in order, as it reaches them.
"""

from collections.abc import Callable
from typing import Final

from qmgr.queues import refs
from qmgr.queues.dispatch_result import DispatchResult
from qmgr.queues.key_locks import KeyLocks, iter_keys
from qmgr.queues.passed_messages import PassedMessages
from qmgr.queues.ready_refs import ReadyRefs
from qmgr.queues.selector_scan import SelectorScan
from qmgr.queues.suspects import UnstoredSuspects
from qmgr.selector import Selector
from qmgr.store.records import SubqueueKind
from qmgr.store.store import Store
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap
from qmgr_channels.envelope import MAX_BATCH_COUNT

#: The number of selectors whose scans a queue keeps between gets.
MAX_CACHED_SCANS: Final = 256
#: The costs, against the scan limit, of looking up an entry, and of passing a fresh one.
_ENTRY_LOOKUP_COST: Final = 24
_FRESH_ENTRY_COST: Final = 8


class SelectiveDispatcher:
    """The passed messages and the selector scans of one local queue."""

    def __init__(
        self,
        store: Store,
        subqueues: refs.SubqueueMap,
        ready_refs: ReadyRefs,
        key_locks: KeyLocks,
        suspects: UnstoredSuspects,
        select_fresh_messages: Callable[[DispatchResult, Subqueue], None],
    ) -> None:
        """`select_fresh_messages` adds the next deliverable messages of a fresh subqueue to a result."""
        self._store = store
        self._subqueues = subqueues
        self._ready_refs = ready_refs
        self._key_locks = key_locks
        self._suspects = suspects
        self._select_fresh_messages = select_fresh_messages
        self.passed_messages = PassedMessages()
        #: By the selector's text and `skips_suspects`, least recently used first.
        self._scans: dict[tuple[str | None, bool], SelectorScan] = {}

    def open_scan(self, selector: Selector | None, *, skip_suspects: bool) -> SelectorScan:
        """Return the cached scan of `selector`, or a new one. It remains valid after it has left the cache."""
        scan = self._scans.get((selector.text if selector else None, skip_suspects))
        if scan is None:
            scan = SelectorScan(self._store, self.passed_messages, selector, skips_suspects=skip_suspects)
        self.cache_scan(scan)
        return scan

    def cache_scan(self, scan: SelectorScan) -> None:
        """Keep `scan` for the next get with its selector."""
        key = scan.selector.text if scan.selector else None, scan.skips_suspects
        self._scans.pop(key, None)
        self._scans[key] = scan
        if len(self._scans) > MAX_CACHED_SCANS:
            del self._scans[next(iter(self._scans))]

    def discard_messages(self, base_ref: int, mask: int) -> None:
        """Discard the passed messages of `mask`, which have left the queue, and release their key locks."""
        passed_mask = self.passed_messages.remove_messages(base_ref, mask)
        if self._ready_refs.keys_by_ref:
            for index in bitmap.to_indexes(passed_mask):
                self._key_locks.release_stale_ref(base_ref + index)

    def restore_first_entry(self, priority: int) -> None:
        """Make the first passed messages of `priority` ready again, unless a ready message precedes them."""
        base_ref, heap = self.passed_messages.find_base_ref(priority, 0), self._ready_refs.heaps[priority]
        if base_ref is not None and (not heap or base_ref <= heap[0]):
            self._ready_refs.push_mask(base_ref, self.passed_messages.remove_messages(base_ref, -1))

    def push_matches(self, result: DispatchResult, scan: SelectorScan, priority: int, heap: list[int]) -> None:
        """If the private `heap` is empty, move the first matches of `priority` to it, all from one entry."""
        while not heap and not result.is_incomplete:
            if self._ready_refs.heaps[priority]:
                self._pass_ready_messages(result, self._ready_refs.heaps[priority])
                continue
            base_ref = scan.find_base_ref(priority)
            if base_ref is not None:
                self._examine_entry(result, scan, base_ref, heap)
            elif not self._pass_fresh_messages(result, priority):
                return

    def _examine_entry(self, result: DispatchResult, scan: SelectorScan, base_ref: int, heap: list[int]) -> None:
        result.scanned_count += _ENTRY_LOOKUP_COST
        mask, subqueue = self.passed_messages.get_mask(base_ref), refs.get_subqueue(self._subqueues, base_ref)
        entry = refs.find_entry(subqueue, base_ref) if mask else None
        live_mask = mask & entry.live_mask if entry else 0
        if live_mask != mask:
            self.discard_messages(base_ref, mask & ~live_mask)
        if entry and scan.skips_suspects:
            live_mask &= ~self._suspects.get_all_suspects(entry, base_ref)
        matched_mask, unevaluated_mask = scan.match_messages(result, subqueue, entry, live_mask) if entry else (0, 0)
        taken_mask = bitmap.take_lowest(matched_mask, result.remaining_count)
        if taken_mask:
            self.passed_messages.remove_messages(base_ref, taken_mask)
            self._ready_refs.push_mask(base_ref, taken_mask, heap)
        if taken_mask == matched_mask and not unevaluated_mask:
            scan.skip_entry(base_ref)

    def _pass_ready_messages(self, result: DispatchResult, ready_heap: list[int]) -> None:
        """Pass the ready messages of the first entry in `ready_heap`."""
        result.scanned_count += _ENTRY_LOOKUP_COST
        subqueue = refs.get_subqueue(self._subqueues, ready_heap[0])
        entry = refs.find_live_entry(subqueue, ready_heap[0])
        if entry is None:
            self._key_locks.release_stale_ref(self._ready_refs.pop_ref(ready_heap))
            return
        base_ref, ref_count = refs.get_base_ref(subqueue, entry), len(ready_heap)
        mask = self._ready_refs.pop_mask(ready_heap, base_ref, entry.envelope.count)
        self.passed_messages.add_messages(base_ref, mask)
        result.scanned_count += ref_count - len(ready_heap)

    def _pass_fresh_messages(self, result: DispatchResult, priority: int) -> bool:
        """Pass the next fresh messages of `priority`. Return False if none is deliverable."""
        subqueue = self._subqueues.get((SubqueueKind.FRESH, priority))
        if subqueue is None or not subqueue.state.depth:
            return False
        scan_limit = result.scan_limit - result.scanned_count
        fresh_result = DispatchResult(MAX_BATCH_COUNT, scan_limit, is_prefetch=False, skips_suspects=False)
        self._select_fresh_messages(fresh_result, subqueue)
        result.scanned_count += fresh_result.scanned_count + _FRESH_ENTRY_COST * len(fresh_result.candidates)
        for candidate in fresh_result.candidates:
            base_ref = candidate.base_ref
            self.passed_messages.add_messages(base_ref, candidate.mask)
            for index, key in iter_keys(candidate.keys, candidate.mask):
                self._ready_refs.keys_by_ref[base_ref + index] = key
                result.scanned_count += 1
        return bool(fresh_result.candidates)
