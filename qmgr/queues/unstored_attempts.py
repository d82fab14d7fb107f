"""The attempt counts of fresh messages that were requeued as successors in a held run, and so stay in their entry.

The counts last until the node restarts. Such a message then counts as attempted once.
"""


class UnstoredAttempts:
    """The unstored attempt counts of one local queue. Masks are relative to the `base_ref` of their entry."""

    def __init__(self) -> None:
        #: By `base_ref` and attempt count: the mask of the messages.
        self._masks: dict[int, dict[int, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._masks)

    def set_count(self, base_ref: int, mask: int, attempt_count: int) -> None:
        """Record that the messages `mask` have had `attempt_count` deliveries."""
        self.discard_messages(base_ref, mask)
        masks = self._masks.setdefault(base_ref, {})
        masks[attempt_count] = masks.get(attempt_count, 0) | mask

    def get_count(self, base_ref: int, mask: int) -> int:
        """Return the highest attempt count of the messages `mask`, or 0 if none has one."""
        masks = self._masks.get(base_ref)
        return max((count for count in masks if masks[count] & mask), default=0) if masks else 0

    def get_equal_count_mask(self, base_ref: int, index: int) -> int:
        """Return the mask of the messages whose attempt count equals that of message `index`. It may be negative."""
        uncounted_mask = -1
        for mask in self._masks.get(base_ref, {}).values():
            if mask >> index & 1:
                return mask
            uncounted_mask &= ~mask
        return uncounted_mask

    def discard_messages(self, base_ref: int, mask: int) -> None:
        """Discard the attempt counts of the messages `mask`."""
        masks = {
            count: old_mask & ~mask for count, old_mask in self._masks.pop(base_ref, {}).items() if old_mask & ~mask
        }
        if masks:
            self._masks[base_ref] = masks
