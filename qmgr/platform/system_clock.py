"""Reads the boot id, the suspended time and the clock's synchronization state from the Linux kernel."""

import ctypes
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

from xxhash import xxh3_64_intdigest

from qmgr_channels.wire import TimeInterval

_BOOT_ID_FILE: Final = Path("/proc/sys/kernel/random/boot_id")
_TIME_NAMESPACE_FILE: Final = Path("/proc/self/timens_offsets")
#: The result of `adjtimex` for a clock that is not synchronized. Setting the clock manually also causes it.
_TIME_ERROR: Final = 5
_LIBC: Final = ctypes.CDLL(None)


class _Timex(ctypes.Structure):
    """The start of `struct timex`, padded to more than its size. With `modes` 0, `adjtimex` only reads."""

    _fields_ = (
        ("modes", ctypes.c_uint),
        ("offset", ctypes.c_long),
        ("freq", ctypes.c_long),
        ("maxerror", ctypes.c_long),
        ("padding", ctypes.c_byte * 512),
    )


def read_boot_id() -> int:
    """Return a number that two processes share only if they share `CLOCK_BOOTTIME`, or 0 if it is unknown."""
    try:
        identity = _BOOT_ID_FILE.read_bytes()
    except OSError:
        return 0
    # A time namespace shifts the clock within one boot. Kernels without such namespaces lack the file.
    with suppress(OSError):
        identity += _TIME_NAMESPACE_FILE.read_bytes()
    return xxh3_64_intdigest(identity) >> 1


def read_boot_time() -> float:
    """Return the seconds since the machine booted, including suspends."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def read_suspended_seconds() -> float:
    """Return a lower bound of the time for which the machine has been suspended since it booted."""
    return max(read_boot_time() - time.clock_gettime(time.CLOCK_MONOTONIC), 0.0)


def read_synchronized_time() -> TimeInterval | None:
    """Return the bounds of the present time, or None unless the kernel reports that its clock is synchronized."""
    if _read_max_error() is None:
        return None
    now = int(time.clock_gettime(time.CLOCK_REALTIME) * 1000)
    # The second check detects a step of the clock after the first.
    max_error = _read_max_error()
    return None if max_error is None else TimeInterval(max(now - max_error, 0), now + max_error)


def _read_max_error() -> int | None:
    """Return milliseconds, or None if the clock is not synchronized or a system call filter denies `adjtimex`."""
    timex = _Timex()
    state = _LIBC.adjtimex(ctypes.byref(timex))
    return int(timex.maxerror) // 1000 + 1 if 0 <= state < _TIME_ERROR else None
