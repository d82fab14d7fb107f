"""Controls when the daemon's freed memory returns to the kernel. Only glibc has these settings, or needs them."""

import ctypes
from typing import Final

import trio

TRIM_INTERVAL: Final = 2.0
#: Between two trims, glibc keeps this many free bytes at the top of the heap. A stream of large messages cycles through
#: a checkpoint, deferred input and held output.
TRIM_THRESHOLD: Final = 64 << 20
#: Parameters of `mallopt`.
_M_TRIM_THRESHOLD: Final = -1
_M_MMAP_THRESHOLD: Final = -3
_M_ARENA_MAX: Final = -8


async def trim_heap_periodically() -> None:
    """Have glibc keep freed memory, and return it every `TRIM_INTERVAL` seconds, until cancelled.

    By default glibc returns each batch-sized buffer at once, and the kernel must fault it in and zero it again. With
    higher thresholds alone it never returns the gaps between live objects, and the daemon's size grows slowly.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    libc.mallopt(_M_TRIM_THRESHOLD, TRIM_THRESHOLD)
    libc.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
    # An arena for each commit thread would take 64 MiB of the address space that `ulimit -v` leaves.
    libc.mallopt(_M_ARENA_MAX, 1)
    while True:
        await trio.sleep(TRIM_INTERVAL)
        libc.malloc_trim(0)
