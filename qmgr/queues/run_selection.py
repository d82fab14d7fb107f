"""Extends a selection with *successors*: waiting messages that form a run with a selected message of their key.

Successors take only the capacity that the other deliverable messages have left, oldest first across all keys. A run
ends before a message that is retried, suspected, large, withheld or expired, has a higher priority, or does not match
the selector.
"""

import heapq
from collections import defaultdict
from typing import Final

from qmgr.queues import refs
from qmgr.queues.dispatch_result import DeliveryCandidate, DispatchResult
from qmgr.queues.key_locks import KeyLocks, iter_keys
from qmgr.queues.selector_scan import SelectorScan
from qmgr.queues.suspects import UnstoredSuspects
from qmgr.store.deadlines import MessageDeadlines
from qmgr.store.records import SubqueueKind

#: The cost, against the scan limit, of reading an entry. A ref whose message has left the queue costs 1.
_ENTRY_SCAN_COST: Final = 16


class RunSelector:
    """Selects the runs of one local queue."""

    def __init__(
        self, subqueues: refs.SubqueueMap, locks: KeyLocks, suspects: UnstoredSuspects, deadlines: MessageDeadlines
    ) -> None:
        self._subqueues = subqueues
        self._locks = locks
        self._suspects = suspects
        self._deadlines = deadlines

    def add_successors(self, result: DispatchResult, max_count: int, scan: SelectorScan | None) -> None:
        """Add up to `max_count` successors to `result`, and give the key locks to their runs."""
        result.remaining_count = min(result.remaining_count, max_count)
        heap = self._list_first_successors(result) if result.has_capacity else []
        heapq.heapify(heap)
        successor_refs: defaultdict[str, list[int]] = defaultdict(list)
        scanned_count = 0
        while heap and result.has_capacity and scanned_count < result.scan_limit:
            scanned_count += _ENTRY_SCAN_COST
            ref, key = heap[0]
            subqueue = refs.get_subqueue(self._subqueues, ref)
            entry = refs.find_live_entry(subqueue, ref)
            if entry is None:
                self._locks.wait_queues.advance_first_key(heap)
                continue
            candidate = DeliveryCandidate(subqueue, entry)
            allowed_mask = entry.live_mask
            if scan and _can_join_run(candidate):
                if result.is_incomplete:
                    break
                first_index = ref - candidate.base_ref
                allowed_mask, _ = scan.match_messages(
                    result, subqueue, entry, allowed_mask >> first_index << first_index
                )
            scanned_count += self._fill_candidate(heap, candidate, allowed_mask, result.remaining_count, successor_refs)
            if candidate.mask:
                result.add_candidate(candidate)
        for key, run_refs in successor_refs.items():
            self._locks.start_run(key, [self._locks.owners[key], *run_refs])

    def _list_first_successors(self, result: DispatchResult) -> list[tuple[int, str]]:
        """Return the first waiting ref and the key, for each selected message that can start a run."""
        get_first_ref, successors = self._locks.wait_queues.get_first_ref, []
        for candidate in result.candidates:
            if candidate.keys and _can_join_run(candidate):
                base_ref = candidate.base_ref
                for index, key in iter_keys(candidate.keys, candidate.mask):
                    ref = get_first_ref(key)
                    if ref is not None and ref > base_ref + index:
                        successors.append((ref, key))
        return successors

    def _fill_candidate(
        self,
        heap: list[tuple[int, str]],
        candidate: DeliveryCandidate,
        allowed_mask: int,
        max_count: int,
        successor_refs: defaultdict[str, list[int]],
    ) -> int:
        """Move up to `max_count` of the messages `allowed_mask` from `heap` to `candidate` and `successor_refs`.

        Returns the number of refs that were discarded because their messages have left the queue.
        """
        entry, base_ref = candidate.entry, candidate.base_ref
        live_mask, end_ref = entry.live_mask, base_ref + entry.envelope.count
        eligible_mask = allowed_mask & ~self._suspects.get_mask(base_ref) if _can_join_run(candidate) else 0
        if entry.has_expiry:
            eligible_mask &= ~self._deadlines.get_expired_mask(entry, live_mask)
            eligible_mask &= ~self._deadlines.get_withheld_mask(entry, live_mask)
        keys = candidate.keys = [None] * entry.envelope.count
        remaining_count, discarded_count = max_count, 0
        while remaining_count and heap and heap[0][0] < end_ref:
            ref, key = heap[0]
            message_mask = 1 << ref - base_ref
            if eligible_mask & message_mask:
                candidate.mask |= message_mask
                keys[ref - base_ref] = key
                successor_refs[key].append(ref)
                remaining_count -= 1
            elif live_mask & message_mask:
                heapq.heappop(heap)
                continue
            else:
                discarded_count += 1
            self._locks.wait_queues.advance_first_key(heap)
        return discarded_count


def _can_join_run(candidate: DeliveryCandidate) -> bool:
    # A client omits a large message whose body it cannot fetch, and would then treat its successor as the first.
    return candidate.subqueue.state.kind is SubqueueKind.FRESH and not candidate.entry.envelope.large_size
