"""Estimates the bytes that a state change adds to the store."""

from typing import Final

from qmgr.store.records import Entry

#: Seconds until a change that the node makes by itself is retried, if it did not fit in the store.
NO_SPACE_DELAY: Final = 10.0
#: The bytes of an entry, an outcome row and a receipt, without their masks and reasons.
_RECORDS_SIZE: Final = 400
#: A reason up to this length may replace a shorter one on a full store, so that an operator's retry can drain it.
_SHORT_REASON_LENGTH: Final = 64


def needs_reduced_copy(entry: Entry, mask: int) -> bool:
    """Return whether a copy of the messages `mask` in another queue must omit the other bodies of their blob."""
    return entry.delivery_state is not None and mask.bit_count() < entry.envelope.count


def estimate_change_size(entry: Entry, mask: int, reason_text: str, *, is_move: bool = False) -> int:
    """Return the bytes that moving the messages `mask` to another subqueue, or queue if `is_move`, adds.

    The result is 0 if an entry that already has a delivery state changes as a whole, since its records are replaced.
    """
    delivery_state = entry.delivery_state
    is_whole_entry = mask == entry.live_mask and not is_move
    if delivery_state and is_whole_entry:
        replaced_length = max(len(delivery_state.reason or ""), _SHORT_REASON_LENGTH)
        if len(reason_text) <= replaced_length:
            return 0
    content_size = entry.backlog_bytes if is_move and needs_reduced_copy(entry, mask) else 0
    return _RECORDS_SIZE + 3 * (entry.envelope.count // 8 + len(reason_text.encode())) + content_size
