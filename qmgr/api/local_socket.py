"""The locations of a node's local sockets."""

import socket
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Final

from qmgr.platform.sockets import open_unix_address

NAME: Final = "qmgr.sock"
#: The socket on which an instance serves `qmgr.api.ha`. A connection carries one request frame and its reply.
CONTROL_SOCKET: Final = "ha.sock"


def open_socket_address(data_directory: Path) -> AbstractContextManager[str]:
    """Return a context manager that yields the address of the socket in `data_directory`, to bind or connect to."""
    return open_unix_address(data_directory / NAME)


def is_standby_running(data_directory: Path) -> bool:
    """Return whether an instance of a node with `ha` runs on `data_directory`, and serves no clients."""
    return _is_listening(data_directory / CONTROL_SOCKET) and not _is_listening(data_directory / NAME)


def _is_listening(path: Path) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe, open_unix_address(path) as address:
        probe.setblocking(False)
        probe.connect(address)
        return True
    return False
