"""Serves `qmgr ha` on an instance's control socket.

It runs on threads and never uses the broker, so it responds on a standby, and while PostgreSQL holds up the commits.
"""

import errno
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

import msgspec

from qmgr.api.ha import ForgetInstance, GetHaStatus, HaStatus, InitializeNode, Role, SwitchOver
from qmgr.api.request import Request, RequestFrame, build_reply_frame
from qmgr.config import names
from qmgr.errors import BadRequest, Conflict, NodeNotRunning, NotFound, QmgrError, TimedOut
from qmgr.ha.database import SUCCESSOR_TIMEOUT, NodeDatabase
from qmgr.ha.rows import DatabaseUnavailable
from qmgr.ha.standby import require_no_store
from qmgr.ha.status import read_status
from qmgr_channels import framing

#: Seconds for which a request waits for an instance to become active.
ACTIVATION_TIMEOUT: Final = 3 * SUCCESSOR_TIMEOUT
#: A standby that lags by more seconds could not catch up while the lease is reserved for it.
MAX_SWITCHOVER_LAG: Final = SUCCESSOR_TIMEOUT / 2
_REQUEST_TIMEOUT: Final = 5.0
_MAX_REQUEST_BYTES: Final = 4096
_MAX_CONNECTIONS: Final = 16
_POLL_INTERVAL: Final = 0.05
_FRAME_DECODER: Final = msgspec.msgpack.Decoder(RequestFrame)


class ControlServer:
    """The handlers of the requests in `qmgr.api.ha`."""

    def __init__(
        self,
        database: NodeDatabase,
        get_role: Callable[[], Role],
        get_standby_error: Callable[[], str | None],
        request_store: Callable[[], None],
    ) -> None:
        """`request_store` makes the standby create the node's first store.

        `get_standby_error` returns why the standby's own session fails, or None.
        """
        self._database = database
        self._get_role = get_role
        self._get_standby_error = get_standby_error
        self._request_store = request_store
        self._connection_slots = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        self._handlers: dict[type[Request[HaStatus]], Callable[[Any], HaStatus]] = {
            GetHaStatus: lambda request: self.read_status(),
            SwitchOver: self._switch_over,
            InitializeNode: self._initialize_node,
            ForgetInstance: self._forget_instance,
        }

    def read_status(self) -> HaStatus:
        """Return the node's status. It blocks for as long as the database does."""
        self._database.discard_closed_connection()
        status = read_status(self._database, self._get_role())
        if status.database_error:
            # If the standby may not create the tables, a query reports only that they are missing.
            status.database_error = self._get_standby_error() or status.database_error
        return status

    def start_serving(self, listener: socket.socket) -> None:
        """Serve `listener` on background threads, until it is shut down."""
        threading.Thread(target=self._accept_connections, args=(listener,), name="ha control", daemon=True).start()

    def _accept_connections(self, listener: socket.socket) -> None:
        while self._connection_slots.acquire():
            try:
                connection, _ = listener.accept()
            except OSError as error:
                if error.errno in (errno.EINVAL, errno.EBADF):
                    return
                # The process may be out of descriptors only for a while.
                self._connection_slots.release()
                time.sleep(_POLL_INTERVAL)
            else:
                threading.Thread(target=self._serve_connection, args=(connection,), daemon=True).start()

    def _serve_connection(self, connection: socket.socket) -> None:
        reader, frames = framing.FrameReader(_MAX_REQUEST_BYTES), list[memoryview]()
        try:
            with connection, suppress(OSError, framing.ProtocolError):
                connection.settimeout(_REQUEST_TIMEOUT)
                while not frames and (data := connection.recv(_MAX_REQUEST_BYTES)):
                    frames += reader.feed(data)
                for frame in frames[:1]:
                    request_frame = framing.decode(_FRAME_DECODER, frame)
                    reply = build_reply_frame(request_frame.number, self._handle_request(request_frame))
                    connection.sendall(framing.encode_frame(reply))
        finally:
            self._connection_slots.release()

    def _handle_request(self, frame: RequestFrame) -> HaStatus | QmgrError:
        for request_type, handler in self._handlers.items():
            if request_type.__name__ == frame.name:
                try:
                    return handler(framing.decode(msgspec.msgpack.Decoder(request_type), frame.request))
                except DatabaseUnavailable as error:
                    return NodeNotRunning(f"PostgreSQL is unavailable: {error}.")
                except QmgrError as error:
                    return error
        return BadRequest(f"Unknown request type {frame.name[:100]!r}. Is the command newer than the instance?")

    def _switch_over(self, request: SwitchOver) -> HaStatus:
        status = self._require_status()
        infos = {info.name: info for info in status.instances}
        if request.to is None:
            ready_standbys = [info for info in status.instances if info.ready]
            if not ready_standbys:
                raise Conflict(f"No standby of {status.node} can take over. See why with: qmgr ha status")
            successor = min(ready_standbys, key=lambda info: info.lag or 0)
        elif request.to in infos:
            successor = infos[request.to]
        else:
            raise NotFound(names.format_unknown_name("instance", request.to, infos, f" of {status.node}"))
        if successor.role != "active":
            if not successor.ready:
                raise Conflict(f"{successor.name} cannot take over. {successor.reason}")
            if (successor.lag or 0) > MAX_SWITCHOVER_LAG:
                raise Conflict(f"{successor.name} lags by {successor.lag:.0f}s. Try again once it has caught up.")
            self._database.request_switchover(successor.name)
        return self._wait_until_active(successor.name)

    def _initialize_node(self, request: InitializeNode) -> HaStatus:
        self._require_status()
        require_no_store(self._database)
        self._request_store()
        return self._wait_until_active(self._database.instance)

    def _forget_instance(self, request: ForgetInstance) -> HaStatus:
        status = self._require_status()
        roles = {info.name: info.role for info in status.instances}
        if request.name not in roles:
            raise NotFound(names.format_unknown_name("instance", request.name, roles, f" of {status.node}"))
        if roles[request.name] != "missing":
            raise Conflict(f"The instance {request.name} is running. Stop it first.")
        self._database.delete_instance(request.name)
        return self.read_status()

    def _require_status(self) -> HaStatus:
        status = self.read_status()
        if status.database_error:
            raise DatabaseUnavailable(status.database_error)
        return status

    def _wait_until_active(self, name: str) -> HaStatus:
        deadline = time.monotonic() + ACTIVATION_TIMEOUT
        while time.monotonic() < deadline:
            status = self.read_status()
            if any(info.name == name and info.role == "active" and not info.reason for info in status.instances):
                return status
            time.sleep(_POLL_INTERVAL)
        raise TimedOut(f"{name} has not become active within {ACTIVATION_TIMEOUT:g}s. See why with: qmgr ha status")
