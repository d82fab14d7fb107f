"""TCP keepalive, with whichever of its options the operating system has."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Final

#: An idle connection is probed after 30 s, and ends after three probes at 10 s intervals have had no reply.
#: TCP_KEEPALIVE is macOS's name for TCP_KEEPIDLE.
_OPTIONS: Final = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def enable_keepalive(set_option: Callable[[int, int, int], object]) -> None:
    """Have the kernel detect a peer that has vanished. `set_option` is the socket's `setsockopt`.

    The peer's kernel answers the probes, so a process that is busy or idle keeps its connection.
    """
    with suppress(OSError):
        set_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _OPTIONS.items():
            if hasattr(socket, name):
                set_option(socket.IPPROTO_TCP, getattr(socket, name), value)
