"""A single wait for a few sockets. It uses `poll`, since `selectors` costs more to set up than the call itself.

The client also runs on Windows, which has only `select`, and on macOS, which has no POLLRDHUP.
"""

import select
import socket
from collections.abc import Sequence
from typing import Final

#: Flags for `send`. With them, a broken connection raises an error, and sends the process no SIGPIPE.
SEND_FLAGS: Final = int(getattr(socket, "MSG_NOSIGNAL", 0))
_HAS_POLL: Final = hasattr(select, "poll")


def poll_descriptors(descriptors: Sequence[int], write_descriptor: int | None, timeout: float) -> list[int]:
    """Wait up to `timeout` seconds, and return those of `descriptors` that are readable, closed or in error.

    The wait also ends when `write_descriptor`, which is one of `descriptors`, is writable.
    """
    if not _HAS_POLL:
        try:
            return select.select(descriptors, () if write_descriptor is None else (write_descriptor,), (), timeout)[0]
        except OSError:
            # Another thread has closed one of the sockets.
            return []
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN | (select.POLLOUT if descriptor == write_descriptor else 0))
    return [descriptor for descriptor, events in poller.poll(timeout * 1000) if events & ~select.POLLOUT]


def is_peer_closed(connected_socket: socket.socket) -> bool:
    """Return whether the peer of a non-blocking socket has closed its end. Only Linux sees that behind unread data."""
    if not hasattr(select, "POLLRDHUP"):
        try:
            return not connected_socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    poller = select.poll()
    poller.register(connected_socket, select.POLLRDHUP)
    return bool(poller.poll(0))
