"""Suspected poison messages that stay in their entry, and are therefore suspected only until the node restarts.

The messages of a lost lease normally move to a retry entry that records the suspicion. They stay if the store is full,
or if they follow another message in a run.
"""

from qmgr.store.records import Entry
from qmgr_channels import bitmap


class UnstoredSuspects:
    """The unstored suspects of one local queue. Masks are relative to the `base_ref` of their entry."""

    def __init__(self) -> None:
        self._masks: dict[int, int] = {}
        self._failure_counts: dict[int, int] = {}

    def __bool__(self) -> bool:
        return bool(self._masks)

    def add_messages(self, base_ref: int, mask: int, failure_count: int = 0) -> None:
        """Suspect the messages `mask`. A single message may have a `failure_count` of lost isolated leases."""
        self._masks[base_ref] = self.get_mask(base_ref) | mask
        if failure_count:
            self._failure_counts[base_ref + mask.bit_length() - 1] = failure_count

    def get_mask(self, base_ref: int) -> int:
        """Return the mask of the entry's suspected messages."""
        return self._masks.get(base_ref, 0)

    def get_all_suspects(self, entry: Entry, base_ref: int) -> int:
        """Return the mask of the suspected messages of `entry`, including those whose suspicion is stored."""
        is_stored = entry.delivery_state and entry.delivery_state.is_suspected_poison
        return entry.live_mask if is_stored else self.get_mask(base_ref)

    def get_failure_count(self, base_ref: int, mask: int) -> int:
        """Return the `failure_count` of the single message `mask`, or 0."""
        return self._failure_counts.get(base_ref + mask.bit_length() - 1, 0)

    def discard_messages(self, base_ref: int, mask: int) -> None:
        """Discard the state of the messages `mask`, which have left their entry."""
        suspect_mask = self._masks.pop(base_ref, 0)
        if suspect_mask & ~mask:
            self._masks[base_ref] = suspect_mask & ~mask
        for index in bitmap.to_indexes(suspect_mask & mask):
            self._failure_counts.pop(base_ref + index, None)
