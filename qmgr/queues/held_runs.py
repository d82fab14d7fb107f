"""Starts and extends *held runs*, which give a consumer the later messages of each ordering key that it holds.

Unlike the runs of `run_selection`, a held run grows with each get of its holder, and the application may see all its
messages at once. So it also takes retried, suspected and large messages. Successors take only the capacity that the
other deliverable messages have left, oldest first across all keys.
"""

import heapq
from collections.abc import Callable
from typing import Final

from qmgr.queues import refs
from qmgr.queues.dispatch_result import DeliveryCandidate, DispatchResult
from qmgr.queues.key_locks import KeyLocks, iter_keys
from qmgr.queues.selector_scan import SelectorScan
from qmgr.queues.suspects import UnstoredSuspects
from qmgr.queues.unstored_attempts import UnstoredAttempts
from qmgr.store.records import Entry
from qmgr.store.store import Store
from qmgr.store.subqueues import Subqueue

#: The costs, against the scan limit, of a ref whose message has left the queue, and of expiring an entry's messages.
_STALE_REF_COST: Final = 4
_EXPIRY_COST: Final = 100


class HeldRunSelector:
    """Selects the successors for the held runs of one local queue."""

    def __init__(
        self,
        store: Store,
        subqueues: refs.SubqueueMap,
        locks: KeyLocks,
        suspects: UnstoredSuspects,
        attempts: UnstoredAttempts,
        expire_messages: Callable[[Subqueue, Entry, int], None],
        hash_content: Callable[[DispatchResult, Entry], bool],
    ) -> None:
        """`hash_content` returns whether an entry's large content has been checked, and otherwise ends a result."""
        self._store = store
        self._subqueues = subqueues
        self._locks = locks
        self._suspects = suspects
        self._attempts = attempts
        self._expire_messages = expire_messages
        self._hash_content = hash_content

    def extend_runs(self, result: DispatchResult, holder: object, scan: SelectorScan | None) -> None:
        """Start a run of `holder` for each key in `result`, and add the successors of all its runs to `result`."""
        locks = self._locks
        for candidate in result.candidates:
            for index, key in iter_keys(candidate.keys, candidate.mask):
                locks.add_to_held_run(holder, key, candidate.base_ref + index)
        heap = locks.list_first_successors(holder) if result.has_capacity else []
        heapq.heapify(heap)
        while heap and result.has_capacity and not result.is_incomplete:
            subqueue = refs.get_subqueue(self._subqueues, heap[0][0])
            entry = refs.find_live_entry(subqueue, heap[0][0])
            if entry is None:
                result.scanned_count += _STALE_REF_COST
                locks.wait_queues.advance_first_key(heap)
            else:
                self._select_from_entry(result, holder, scan, heap, DeliveryCandidate(subqueue, entry))

    def _select_from_entry(
        self,
        result: DispatchResult,
        holder: object,
        scan: SelectorScan | None,
        heap: list[tuple[int, str]],
        candidate: DeliveryCandidate,
    ) -> None:
        """Move the first refs of `heap`, which begins in the entry of the empty `candidate`, to `result`."""
        subqueue, entry, base_ref = candidate.subqueue, candidate.entry, candidate.base_ref
        index, deadlines, clock = heap[0][0] - base_ref, self._store.deadlines, self._store.clock
        expired_mask = deadlines.get_expired_mask(entry, entry.live_mask)
        if expired_mask >> index & 1:
            result.scanned_count += _EXPIRY_COST
            self._expire_messages(subqueue, entry, 1 << index)
            self._locks.wait_queues.advance_first_key(heap)
            return
        withheld_mask = deadlines.get_withheld_mask(entry, entry.live_mask)
        suspect_mask = self._suspects.get_all_suspects(entry, base_ref)
        is_suspect = bool(suspect_mask >> index & 1)
        if (
            withheld_mask >> index & 1
            or clock.get_due_time(entry) > clock.get_elapsed_time()
            or not self._matches_selector(result, scan, candidate, *heap[0])
        ):
            heapq.heappop(heap)
            return
        if entry.envelope.large_size and not self._hash_content(result, entry):
            return
        if is_suspect and (result.candidates or result.is_prefetch):
            result.has_reached_suspect = True
            return
        result.has_reached_suspect = candidate.is_isolated = is_suspect
        eligible_mask = 0 if is_suspect else entry.live_mask & ~(suspect_mask | expired_mask | withheld_mask)
        # A delivery states one attempt number for all its messages.
        eligible_mask &= self._attempts.get_equal_count_mask(base_ref, index)
        if entry.delivery_state and eligible_mask:
            eligible_mask = entry.delivery_state.group_by_attempts(eligible_mask)[
                entry.delivery_state.get_attempts(index)
            ]
        keys = candidate.keys = [None] * entry.envelope.count
        for selected_count in range(1, result.remaining_count + 1):
            ref, key = heap[0]
            candidate.mask |= 1 << ref - base_ref
            keys[ref - base_ref] = key
            self._locks.add_to_held_run(holder, key, ref)
            self._locks.wait_queues.advance_first_key(heap)
            if not heap or selected_count == result.remaining_count or not eligible_mask >> heap[0][0] - base_ref & 1:
                break
            if not self._matches_selector(result, scan, candidate, *heap[0]):
                break
        result.add_candidate(candidate)

    def _matches_selector(
        self, result: DispatchResult, scan: SelectorScan | None, candidate: DeliveryCandidate, ref: int, key: str
    ) -> bool:
        """Return whether `ref` is known to match `scan`. A mismatch is cached, since a holder has one selector."""
        if scan is None:
            return True
        run = self._locks.get_run(key)
        if run.unmatched_ref == ref or result.is_incomplete:
            return False
        matched_mask, unevaluated_mask = scan.match_messages(
            result, candidate.subqueue, candidate.entry, 1 << ref - candidate.base_ref
        )
        if not (matched_mask or unevaluated_mask):
            run.unmatched_ref = ref
        return bool(matched_mask)
