"""Accepts connections on `client_listen`, and passes each to the endpoint of its protocol.

It bounds the number and the duration of the connections that have not authenticated. The limits of a token apply to the
others.
"""

import logging
import math
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Final

import trio

from qmgr.errors import StoreFailed
from qmgr.platform.keepalive import enable_keepalive
from qmgr.protocols.network import detection
from qmgr.server.client_tls import create_server_context, is_loopback_only, select_server_context
from qmgr.server.connection_info import ConnectionInfo
from qmgr.server.quotas import EvictionPool
from qmgr.server.runtime import Runtime
from qmgr.server.tcp_listener import TcpListener
from qmgr.server.transport import CLOSE_TIMEOUT, Endpoint, SocketTransport
from qmgr.store.errors import StorageEngineError
from qmgr.tls.errors import TlsHandshakeError
from qmgr.tls.stream import TlsStream

#: Seconds for the TLS handshake, the protocol header and authentication together.
HANDSHAKE_TIMEOUT: Final = 20.0
#: At this limit, a new connection evicts the oldest unauthenticated one of the host that has the most.
MAX_UNAUTHENTICATED_CONNECTIONS: Final = 512
#: How many bytes of a refused client are discarded, so that it reads the reply and not a TCP reset.
_MAX_DISCARDED_BYTES: Final = 64 << 10


@dataclass(eq=False, slots=True)
class _Client:
    """One connection. Cancelling `scope` closes it."""

    remote_host: str
    is_tls: bool
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    #: Why `scope` was cancelled before its deadline.
    close_reason: str | None = None

    def get_close_reason(self) -> str:
        return self.close_reason or f"it did not authenticate within {HANDSHAKE_TIMEOUT:g}s"


class ClientServer:
    """One node's client listener. The runtime binds `listener`."""

    def __init__(
        self, runtime: Runtime, create_endpoint: Callable[[SocketTransport, ConnectionInfo], Endpoint]
    ) -> None:
        """An endpoint's first input is the protocol header. Its `handle_disconnect` may be called more than once."""
        self._runtime = runtime
        self._create_endpoint = create_endpoint
        self.listener = TcpListener(
            runtime.nursery, "client_listen", lambda node: node.client_listen, self._serve_connection
        )
        self._address: str | None = None
        self._tls: ssl.SSLContext | None = None
        self._clients: set[_Client] = set()
        self._unauthenticated_clients = EvictionPool[_Client](0)

    def prepare_config(self, tls_dir: Path | None) -> Callable[[], None]:
        """Load the certificate in `tls_dir` (None for plain TCP). Call the result once the listener is bound."""
        return partial(self._commit_config, create_server_context(tls_dir, "client_listen") if tls_dir else None)

    def _commit_config(self, tls: ssl.SSLContext | None) -> None:
        previous_endpoint = self._address, self._tls is None
        self._address = self.listener.address
        self._tls = None if is_loopback_only(self.listener) else tls
        if previous_endpoint != (self._address, self._tls is None):
            # These connections are long-lived, and would otherwise keep an access that the file no longer gives.
            for client in list(self._clients):
                self._close_client(client, "client_listen or its use of TLS has changed")

    async def _serve_connection(self, stream: trio.SocketStream, remote_host: str) -> None:
        client = _Client(remote_host, is_tls=self._tls is not None)
        client.scope.deadline = trio.current_time() + HANDSHAKE_TIMEOUT
        self._admit_client(client)
        try:
            with stream.socket, client.scope:
                await self._serve_client(client, stream)
            if client.scope.cancelled_caught:
                self._log_rejection(client, client.get_close_reason())
        except TlsHandshakeError as error:
            self._log_rejection(client, str(error))
        except trio.BrokenResourceError:
            pass
        finally:
            self._clients.discard(client)
            self._unauthenticated_clients.discard(client)

    async def _serve_client(self, client: _Client, stream: trio.SocketStream) -> None:
        try:
            remote_port = stream.socket.getpeername()[1]
        except OSError:
            return
        enable_keepalive(stream.setsockopt)
        tls_context = self._tls and select_server_context(self._tls, self._runtime.peers.credentials)
        tls_stream = TlsStream(stream, tls_context) if tls_context else None
        if tls_stream:
            await tls_stream.handshake()
        header = await _read_header(tls_stream or stream)
        if header is None:
            # A load balancer's health check connects and disconnects, so this is not logged.
            return
        protocol = detection.detect_protocol(header)
        if protocol is None:
            self._log_rejection(client, detection.describe_unsupported_header(header))
            await (tls_stream or stream).send_all(detection.get_supported_header(header))
            await _discard_input(stream)
            return
        mark_authenticated = partial(self._mark_authenticated, client)
        connection_info = ConnectionInfo(protocol, client.remote_host, remote_port, client.is_tls, mark_authenticated)
        transport = SocketTransport(stream, tls_stream)
        endpoint = self._create_endpoint(transport, connection_info)
        endpoint.input_backlog.set_guard(partial(self._run_guarded, client, endpoint))
        driver = self._runtime.driver
        driver.submit_input(partial(endpoint.receive_data, header))
        try:
            await transport.run(endpoint, driver.poller, driver.input_queue)
        except trio.Cancelled:
            if client.scope.cancel_called:
                disconnect = partial(endpoint.handle_disconnect, client.get_close_reason())
                driver.submit_input(partial(endpoint.input_backlog.call_when_drained, disconnect))
            raise

    def _run_guarded(self, client: _Client, endpoint: Endpoint, run_steps: Callable[[], bool]) -> bool:
        """Close only this connection if its input causes an internal error, unless a change may be half written."""
        broker = self._runtime.broker
        initial_written_bytes = broker.store.db.written_bytes
        try:
            return run_steps()
        except (StoreFailed, StorageEngineError):
            raise
        except Exception as error:
            if broker.store.db.failure or broker.store.db.written_bytes != initial_written_bytes:
                raise
            broker.log.log_rate_limited(
                "client connection failed", type(error).__name__, logging.CRITICAL, remote=client.remote_host
            )
        self._close_client(client, "its input caused an internal error")
        endpoint.handle_disconnect(client.get_close_reason())
        return False

    def _admit_client(self, client: _Client) -> None:
        pool = self._unauthenticated_clients
        if len(pool) >= MAX_UNAUTHENTICATED_CONNECTIONS and (victim := pool.select_victim()):
            reason = f"{MAX_UNAUTHENTICATED_CONNECTIONS} connections have not authenticated, and its host has the most"
            self._close_client(victim, reason)
        self._clients.add(client)
        pool.add(client, client.remote_host, authenticated=False)

    def _mark_authenticated(self, client: _Client) -> None:
        client.scope.deadline = math.inf
        self._unauthenticated_clients.discard(client)

    def _close_client(self, client: _Client, reason: str) -> None:
        client.close_reason = reason
        client.scope.cancel()
        self._unauthenticated_clients.discard(client)

    def _log_rejection(self, client: _Client, reason: str) -> None:
        host = client.remote_host
        self._runtime.broker.log.log_rate_limited("client refused", host, remote=host, reason=reason)


async def _read_header(stream: trio.abc.Stream) -> bytes | None:
    """Return the protocol header, or None if the client disconnects first. Later bytes stay unread."""
    header = b""
    while len(header) < detection.HEADER_SIZE:
        data = await stream.receive_some(detection.HEADER_SIZE - len(header))
        if not data:
            return None
        header += data
    return header


async def _discard_input(stream: trio.SocketStream) -> None:
    with trio.move_on_after(CLOSE_TIMEOUT), suppress(trio.BrokenResourceError):
        await stream.send_eof()
        remaining_bytes = _MAX_DISCARDED_BYTES
        while remaining_bytes > 0 and (data := await stream.receive_some(remaining_bytes)):
            remaining_bytes -= len(data)
