"""The progress of one selector through a local queue's passed messages.

It outlives a get, so that the next get with that selector does not examine the same messages again.
"""

import heapq
from collections import defaultdict
from typing import Final

from qmgr.api.segment import Segment
from qmgr.errors import Corrupt
from qmgr.queues.dispatch_result import DispatchResult
from qmgr.queues.passed_messages import PassedMessages
from qmgr.queues.refs import get_base_ref, get_priority
from qmgr.selector import Selector
from qmgr.selector.matching import MatchResult, match_messages
from qmgr.store.records import Entry
from qmgr.store.store import Store
from qmgr.store.subqueues import Subqueue

#: For each priority. With more entries to examine again, the scan moves its cursor back to the first of them.
MAX_REVISITS: Final = 4096
_MAX_CACHED_RESULTS: Final = 16


def match_entry(
    selector: Selector, subqueue: Subqueue, entry: Entry, segment: Segment, mask: int, max_cost: int
) -> MatchResult:
    """Call `match_messages` for the messages `mask` of a stored entry, whose content is `segment`."""
    return match_messages(
        selector,
        entry.envelope,
        segment,
        mask,
        priority=subqueue.state.priority,
        max_cost=max_cost,
        get_attempt_count=entry.delivery_state.get_attempts if entry.delivery_state else None,
    )


class SelectorScan:
    """No passed message before the scan's cursors matches `selector`, except in the entries that it must revisit.

    If `selector` is None, every message matches. With `skips_suspects`, no suspected poison message does.
    """

    def __init__(
        self, store: Store, passed_messages: PassedMessages, selector: Selector | None, *, skips_suspects: bool
    ) -> None:
        self.selector = selector
        self.skips_suspects = skips_suspects
        self._store = store
        self._passed_messages = passed_messages
        self._change_count = passed_messages.change_count
        #: By priority: the lowest base ref that has not been examined.
        self._cursors: dict[int, int] = {}
        #: By priority: a heap of base refs before the cursor, whose entries have gained passed messages.
        self._revisit_heaps: defaultdict[int, list[int]] = defaultdict(list)
        #: For the base refs that were last examined: the masks of the evaluated messages, and of those that match.
        self._results: dict[int, tuple[int, int]] = {}
        self._exhausted_addition_count: int | None = None

    @property
    def is_exhausted(self) -> bool:
        """Whether no message has been passed since `mark_exhausted`, so that no passed message matches."""
        return self._exhausted_addition_count == self._passed_messages.addition_count

    def mark_exhausted(self) -> None:
        """Record that a complete selection has found no match."""
        self._exhausted_addition_count = self._passed_messages.addition_count

    def find_base_ref(self, priority: int) -> int | None:
        """Return the base ref of the first entry of `priority` that may have a matching passed message, or None."""
        if self._change_count != self._passed_messages.change_count:
            self._apply_changes()
        heap = self._revisit_heaps.get(priority)
        return heap[0] if heap else self._passed_messages.find_base_ref(priority, self._cursors.get(priority, 0))

    def skip_entry(self, base_ref: int) -> None:
        """Continue after the entry that `find_base_ref` has just returned. None of its passed messages may match."""
        priority = get_priority(base_ref)
        heap = self._revisit_heaps.get(priority)
        if not heap:
            self._cursors[priority] = base_ref + 1
        while heap and heap[0] == base_ref:
            heapq.heappop(heap)

    def match_messages(self, result: DispatchResult, subqueue: Subqueue, entry: Entry, mask: int) -> tuple[int, int]:
        """Evaluate the messages `mask` as far as the scan limit of `result` allows, and at least one.

        Returns the mask of those that match and follow no unevaluated message, and the mask of the unevaluated ones.
        """
        if self.selector is None:
            return mask, 0
        base_ref = get_base_ref(subqueue, entry)
        evaluated_mask, matched_mask = self._results.pop(base_ref, (0, 0))
        if mask & ~evaluated_mask:
            try:
                segment = self._store.read_segment(entry)
            except Corrupt:
                # They count as matches, so that the attempt to deliver them reports the damage.
                return mask, 0
            max_cost = result.scan_limit - result.scanned_count
            match = match_entry(self.selector, subqueue, entry, segment, mask & ~evaluated_mask, max_cost)
            result.scanned_count += match.cost
            evaluated_mask |= match.evaluated_mask
            matched_mask |= match.matched_mask
        self._results[base_ref] = evaluated_mask, matched_mask
        if len(self._results) > _MAX_CACHED_RESULTS:
            del self._results[next(iter(self._results))]
        unevaluated_mask = mask & ~evaluated_mask
        return mask & matched_mask & (unevaluated_mask & -unevaluated_mask) - 1, unevaluated_mask

    def _apply_changes(self) -> None:
        changed_base_refs = self._passed_messages.get_changes(self._change_count)
        self._change_count = self._passed_messages.change_count
        if changed_base_refs is None:
            self._cursors.clear()
            self._revisit_heaps.clear()
            return
        for base_ref in changed_base_refs:
            priority = get_priority(base_ref)
            if base_ref < self._cursors.get(priority, 0):
                heap = self._revisit_heaps[priority]
                heapq.heappush(heap, base_ref)
                if len(heap) > MAX_REVISITS:
                    self._cursors[priority] = self._revisit_heaps.pop(priority)[0]
