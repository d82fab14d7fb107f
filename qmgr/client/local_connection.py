"""The connection to the local socket of a node on this machine."""

import socket
import time
from pathlib import Path
from typing import Final

from qmgr.api.local_socket import is_standby_running, open_socket_address
from qmgr.client.connection import RECONNECT_INTERVAL, Connection
from qmgr.client.future import Future
from qmgr.errors import ConfigError, Forbidden, NodeNotRunning

SEND_BUFFER_SIZE: Final = 4 << 20


class LocalConnection(Connection):
    """A connection to the socket of `node` in `data_directory`."""

    def __init__(self, data_directory: Path, node: str, timeout: float) -> None:
        if not hasattr(socket, "AF_UNIX"):
            raise ConfigError("This operating system has no Unix sockets. Connect with a qmgr:// or qmgrs:// URL.")
        self._data_directory = data_directory
        self._connect_error: OSError | None = None
        super().__init__(node, timeout)

    def open(self, startup_timeout: float) -> Future:
        """As `Connection.open`. It raises `NodeNotRunning` itself, and `Forbidden` if this user may not connect."""
        with self.lock:
            self._begin_connect()
            if isinstance(self._connect_error, PermissionError):
                raise Forbidden(
                    f"This user may not use node {self.node}'s socket in {self._data_directory}. See its `group`."
                )
            if self._connect_error and not startup_timeout:
                if is_standby_running(self._data_directory):
                    raise NodeNotRunning(
                        f"This instance of {self.node} is a standby. For the active one, see: qmgr ha status"
                    )
                raise NodeNotRunning(f"Node {self.node} is not running. Start it with: qmgr -n {self.node} run")
            return super().open(startup_timeout)

    def _begin_connect(self) -> None:
        self._reconnect_at = time.monotonic() + RECONNECT_INTERVAL
        new_socket = socket.socket(socket.AF_UNIX)
        new_socket.setblocking(False)
        try:
            with open_socket_address(self._data_directory) as path:
                new_socket.connect(path)
        except OSError as error:
            new_socket.close()
            self._connect_error = error.with_traceback(None)
            return
        self._connect_error = None
        new_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_SIZE)
        self._attach_socket(new_socket)
