"""Keeps a client's allocator from returning each batch-sized buffer to the kernel."""

from functools import cache
from typing import Final

_BLOCK_BYTES: Final = 4 << 20


@cache
def raise_allocator_thresholds() -> None:
    """Have glibc keep up to twice `_BLOCK_BYTES` of freed memory, so that the next batch takes no page faults.

    glibc raises its mmap and trim thresholds whenever a larger block is freed: see `M_MMAP_THRESHOLD` in mallopt(3).
    Unlike `mallopt`, this leaves the application's own settings in effect, and does nothing with another allocator.
    """
    bytes(_BLOCK_BYTES)
