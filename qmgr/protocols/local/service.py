"""Serves the clients of the local socket."""

from contextlib import ExitStack

import trio

from qmgr.api.limits import MAX_CLIENTS
from qmgr.platform import accounts
from qmgr.protocols.local.connection import ClientConnection
from qmgr.server import listeners
from qmgr.server.quotas import Quota
from qmgr.server.runtime import Runtime
from qmgr.server.service import Service
from qmgr.server.transport import SocketTransport


class LocalService(Service):
    """It accepts connections as soon as it has started, so it must be the last service to start."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # A process gets a smaller share than its user, so that an operator who runs as the same user can still connect.
        self._process_quota = Quota("local connections", MAX_CLIENTS, reserved=MAX_CLIENTS // 2, guaranteed=16)
        self._user_quota = Quota("local connections", MAX_CLIENTS, reserved=MAX_CLIENTS // 16, guaranteed=16)

    async def start(self) -> None:
        nursery = self._runtime.nursery
        nursery.start_soon(listeners.accept_connections, self._runtime.local_listener, nursery, self._serve_client)

    async def _serve_client(self, stream: trio.SocketStream, remote: str) -> None:
        runtime, peer = self._runtime, accounts.get_peer_process(stream.getsockopt)
        process = f"process {peer.pid} of {peer.user}"
        with stream.socket, ExitStack() as cleanup:
            for quota, owner in (self._process_quota, process), (self._user_quota, peer.user):
                if not quota.try_acquire(owner):
                    runtime.quota_monitor.record_rejection(quota, owner)
                    return
                cleanup.callback(quota.release, owner)
            transport = SocketTransport(stream)
            connection = ClientConnection(runtime.broker, transport, peer.user, process)
            await transport.run(connection, runtime.driver.poller, runtime.driver.input_queue)
