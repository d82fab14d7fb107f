"""The *passed messages* of a local queue: deliverable messages that a get with a selector has taken out of the heaps.

A heap gives only its first item. These messages are kept sorted instead, so that each selector can walk through them
with a cursor of its own. Memory grows with the number of entries, not of messages.
"""

from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Final

from sortedcontainers import SortedList

from qmgr.queues.refs import get_priority

#: A scan that falls behind by more changes than this starts again.
MAX_LOGGED_CHANGES: Final = 4096


class PassedMessages:
    """The passed messages of one local queue, as a mask for each entry's base ref."""

    def __init__(self) -> None:
        #: For each priority that has passed messages: the base refs of their entries.
        self.base_refs: dict[int, SortedList] = {}
        #: The masks other than 1, so that an entry of one message takes no memory here.
        self._masks: dict[int, int] = {}
        #: By priority: the highest base ref that was ever added. No scan's cursor is beyond it.
        self._highest_base_refs: dict[int, int] = {}
        #: The latest changes: the base refs that gained messages when a cursor could already have passed them.
        self._changes: deque[int] = deque(maxlen=MAX_LOGGED_CHANGES)
        self.change_count = 0
        #: The number of calls of `add_messages`.
        self.addition_count = 0

    def get_mask(self, base_ref: int) -> int:
        """Return the mask of the passed messages of the entry at `base_ref`."""
        return self._masks.get(base_ref) or int(base_ref in self.base_refs.get(get_priority(base_ref), ()))

    def add_messages(self, base_ref: int, mask: int) -> None:
        """Add the messages `mask` of the entry at `base_ref`."""
        self.addition_count += 1
        priority = get_priority(base_ref)
        if base_ref > self._highest_base_refs.get(priority, -1):
            self._highest_base_refs[priority] = base_ref
            previous_mask = 0
        else:
            self._changes.append(base_ref)
            self.change_count += 1
            previous_mask = self.get_mask(base_ref)
        if priority not in self.base_refs:
            self.base_refs[priority] = SortedList()
        if not previous_mask:
            self.base_refs[priority].add(base_ref)
        if previous_mask | mask != 1:
            self._masks[base_ref] = previous_mask | mask

    def remove_messages(self, base_ref: int, mask: int) -> int:
        """Remove the messages `mask` of the entry at `base_ref`, and return the mask of those that were here."""
        previous_mask = self.get_mask(base_ref)
        if not previous_mask & mask:
            return 0
        self._masks.pop(base_ref, None)
        remaining_mask = previous_mask & ~mask
        if remaining_mask > 1:
            self._masks[base_ref] = remaining_mask
        elif not remaining_mask:
            priority = get_priority(base_ref)
            self.base_refs[priority].remove(base_ref)
            if not self.base_refs[priority]:
                del self.base_refs[priority]
        return previous_mask & mask

    def find_base_ref(self, priority: int, min_ref: int) -> int | None:
        """Return the lowest base ref of `priority` that is at least `min_ref`, or None."""
        base_refs = self.base_refs.get(priority)
        if base_refs is None or min_ref > self._highest_base_refs[priority]:
            return None
        return next(base_refs.irange(min_ref), None)

    def get_changes(self, since_count: int) -> Iterable[int] | None:
        """Return the changes since `change_count` was `since_count`, or None if they are no longer all logged."""
        count = self.change_count - since_count
        return islice(reversed(self._changes), count) if count <= len(self._changes) else None
