"""Inspects a pipe through its write end."""

import fcntl
import select
import struct
import termios
from typing import Final

_COUNT: Final = struct.Struct("i")


def get_unread_size(descriptor: int) -> int:
    """Return the number of bytes in the pipe `descriptor` that no reader has read, even after the last has closed."""
    return int(_COUNT.unpack(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(_COUNT.size)))[0])


def has_reader(descriptor: int) -> bool:
    """Return whether any process has the read end of the pipe `descriptor` open."""
    poller = select.poll()
    # With no events requested, only POLLERR and POLLHUP are reported.
    poller.register(descriptor, 0)
    return not poller.poll(0)
