"""Bitmaps of the messages in a batch.

Bit i of an integer mask stands for message i. On disk and on the wire, a mask is little-endian bytes.
"""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Final, TypeVar

T = TypeVar("T")

_DIGITS_TO_FLAGS: Final = bytes.maketrans(b"01", b"\0\1")


def full_mask(count: int) -> int:
    """Return the mask of all the messages in a batch of `count`."""
    return (1 << count) - 1


def pack(mask: int) -> bytes:
    """Encode `mask` in as few bytes as possible."""
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def unpack(data: bytes) -> int:
    """Decode a mask that `pack` encoded."""
    return int.from_bytes(data, "little")


def from_indexes(indexes: Iterable[int]) -> int:
    """Return the mask that has the bits `indexes` set."""
    mask = 0
    for index in indexes:
        mask |= 1 << index
    return mask


def to_indexes(mask: int) -> Sequence[int]:
    """Return the indexes of the bits that are set in `mask`, in ascending order."""
    if not mask:
        return ()
    start, end = (mask & -mask).bit_length() - 1, mask.bit_length()
    if mask.bit_count() == end - start:
        return range(start, end)
    return list(compress(range(end), bin(mask).encode()[:1:-1].translate(_DIGITS_TO_FLAGS)))


def take_lowest(mask: int, count: int) -> int:
    """Return `mask` with only its lowest `count` set bits."""
    if mask.bit_count() <= count:
        return mask
    return mask & full_mask(to_indexes(mask)[max(count, 0)])


def select_values(column: Sequence[T | None], mask: int) -> list[T | None]:
    """Return a copy of `column`, which has a value for each message of a batch, with None outside `mask`."""
    if mask == full_mask(len(column)):
        return list(column)
    selected_values: list[T | None] = [None] * len(column)
    for index in to_indexes(mask & full_mask(len(column))):
        selected_values[index] = column[index]
    return selected_values


def build_column(count: int, masked_values: Iterable[tuple[int, T]], default: T) -> list[T]:
    """Return a value for each of `count` messages: that of the last (mask, value) that has it, or else `default`."""
    column, all_mask = [default] * count, full_mask(count)
    for mask, value in masked_values:
        if mask & all_mask == all_mask:
            column = [value] * count
        else:
            for index in to_indexes(mask & all_mask):
                column[index] = value
    return column
