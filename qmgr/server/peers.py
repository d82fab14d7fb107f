"""TCP connections to and from other nodes."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Final

import trio

from qmgr.config.proxy import Proxy, get_proxy
from qmgr.config.units import split_address
from qmgr.server.dialing import DialError, connect_to_any, is_ip_address, open_stream, resolve_address
from qmgr.server.driver import Driver
from qmgr.server.foreign_clients import PEEK_SIZE, identify_foreign_client
from qmgr.server.transport import CLOSE_TIMEOUT, SocketTransport
from qmgr.tls.credentials import Credentials, TlsConnection
from qmgr.tls.errors import TlsHandshakeError
from qmgr_channels import wire
from qmgr_channels.connection import HANDSHAKE_TIMEOUT, PeerConnection
from qmgr_channels.dial_target import DialTarget

#: Connections that have not yet sent a bind. Beyond this the oldest is closed, so idle sockets cannot lock out peers.
MAX_UNAUTHENTICATED: Final = 600
#: The first byte of a bind's length. No TLS record starts with it.
_PLAINTEXT_FIRST_BYTE: Final = b"\0"
#: The first byte that `qmgr join` sends.
JOIN_FIRST_BYTE: Final = b"\1"


class PeerSocketTransport(SocketTransport):
    """A connection to another node. It implements `qmgr_channels.interfaces.PeerTransport`."""

    def __init__(
        self, peers: "PeerConnections", stream: trio.SocketStream, tls_connection: TlsConnection | None, remote: str
    ) -> None:
        super().__init__(stream, tls_connection.stream if tls_connection else None)
        self._peers = peers
        self._identity = tls_connection.identity if tls_connection else None
        self.remote = remote

    def get_rejection_reason(self, node: str) -> str | None:
        credentials, identity = self._peers.credentials, self._identity
        if credentials is None:
            return None
        if identity is None:
            return "the connection is not encrypted, and the config no longer has insecure = true"
        if not identity.is_node(node):
            return f"the certificate of {identity} was presented for node {node}, which needs its own"
        return credentials.get_rejection_reason(identity)


class PeerConnections:
    """Dials and accepts channel connections."""

    def __init__(self, nursery: trio.Nursery, credentials: Credentials | None, driver: Driver) -> None:
        self._nursery = nursery
        self._driver = driver
        self.credentials = credentials
        self._unauthenticated: dict[PeerConnection, trio.CancelScope] = {}
        self._join_handler: Callable[[trio.SocketStream, str], Awaitable[None]] | None = None

    def set_join_handler(self, handler: Callable[[trio.SocketStream, str], Awaitable[None]]) -> None:
        """Pass each connection of `qmgr join` to `handler`, with its remote host. It counts as unauthenticated."""
        self._join_handler = handler

    def set_credentials(self, credentials: Credentials | None) -> None:
        """Use `credentials` for new connections, and to check the existing ones. None means plain TCP."""
        self.credentials = credentials

    def dial(self, connection: PeerConnection, peer: str, address: str) -> None:
        """Start connecting `connection` to the node `peer` at `address`. The result is reported to `connection`."""
        self._nursery.start_soon(self._connect, connection, peer, address)

    async def serve_connection(self, stream: trio.SocketStream, remote: str) -> None:
        """Serve a connection that was accepted from the host `remote`, until it ends."""
        initiator = self._driver.broker.channels.initiator
        connection = initiator.accept_connection()
        if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
            self._unauthenticated = {
                other_connection: scope
                for other_connection, scope in self._unauthenticated.items()
                if other_connection.owner is initiator
            }
        if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
            self._unauthenticated.pop(next(iter(self._unauthenticated))).cancel()
        self._driver.wake()
        try:
            with trio.CancelScope() as self._unauthenticated[connection]:
                first_bytes = await _peek_first_bytes(stream)
                if not first_bytes:
                    # A port check closes without sending.
                    return
                if self._join_handler and first_bytes.startswith(JOIN_FIRST_BYTE):
                    # It is no channel, so the timeout for a bind does not apply.
                    connection.close()
                    await self._join_handler(stream, remote)
                    return
                if foreign_client := identify_foreign_client(first_bytes):
                    self._driver.broker.channels.record_rejection(remote, foreign_client.reason)
                    await _send_rejection(stream, foreign_client.response)
                    return
                tls_connection = None
                if self.credentials:
                    tls_connection = await self._accept_tls(stream, self.credentials, first_bytes)
                await self._run_connection(connection, PeerSocketTransport(self, stream, tls_connection, remote))
        except (TlsHandshakeError, trio.TooSlowError) as error:
            self._driver.broker.channels.record_rejection(remote, str(error) or "the TLS handshake timed out")
        finally:
            self._unauthenticated.pop(connection, None)
            connection.close()
            await trio.aclose_forcefully(stream)

    async def _accept_tls(
        self, stream: trio.SocketStream, credentials: Credentials, first_bytes: bytes
    ) -> TlsConnection:
        if first_bytes.startswith(_PLAINTEXT_FIRST_BYTE):
            # A plaintext client cannot decode a TLS alert, so it gets a close frame.
            reason = f"{self._driver.broker.name} requires TLS, but the client's config has insecure = true"
            await _send_rejection(stream, bytes(wire.encode([wire.Close(f"{reason}. Give both nodes the same file")])))
            raise TlsHandshakeError("The client does not use TLS. Is it a qmgr node whose config has insecure = true?")
        with trio.fail_after(HANDSHAKE_TIMEOUT):
            return await credentials.accept(stream)

    async def _connect(self, connection: PeerConnection, peer: str, address: str) -> None:
        assert connection.target
        broker = self._driver.broker
        proxy = get_proxy(broker.queues.config, peer, broker.network.path.parent)
        tls_connection = None
        try:
            with trio.fail_after(connection.timeout):
                stream = await _open_target_stream(connection.target, proxy)
                if self.credentials:
                    tls_connection = await self.credentials.connect(stream, peer)
        except DialError as error:
            self._driver.submit_input(partial(connection.handle_disconnect, str(error)))
        except (TlsHandshakeError, trio.TooSlowError) as error:
            cause = str(error) or "no reply before the timeout"
            is_labelled = connection.target.ip_address or proxy
            self._driver.submit_input(
                partial(connection.handle_disconnect, cause if is_labelled else f"{address}: {cause}")
            )
        else:
            await self._run_connection(connection, PeerSocketTransport(self, stream, tls_connection, address))

    async def _run_connection(self, connection: PeerConnection, transport: PeerSocketTransport) -> None:
        self._driver.submit_input(partial(connection.handle_connect, transport))
        await transport.run(connection, self._driver.poller, self._driver.input_queue)


async def _open_target_stream(target: DialTarget, proxy: Proxy | None) -> trio.SocketStream:
    """Connect to `target`, and record in it where the stream leads. Raises `DialError`."""
    host, port = split_address(target.address)
    target.proxy_url = proxy.url if proxy else None
    if proxy or is_ip_address(host):
        return await open_stream(target.address, proxy)
    if target.get_untried_ip_addresses() is None:
        target.set_ip_addresses(await resolve_address(target.address))
    result = await connect_to_any(target.get_untried_ip_addresses() or (), port, target.record_connect_failure)
    if result is None:
        raise DialError(f"{target.address} cannot be reached")
    target.ip_address, stream = result
    return stream


async def _peek_first_bytes(stream: trio.SocketStream) -> bytes:
    """Return the start of the input without consuming it. It is empty if the client closes or stays silent."""
    with trio.move_on_after(HANDSHAKE_TIMEOUT), suppress(OSError):
        return await stream.socket.recv(PEEK_SIZE, socket.MSG_PEEK)
    return b""


async def _send_rejection(stream: trio.SocketStream, response: bytes) -> None:
    with trio.move_on_after(CLOSE_TIMEOUT), suppress(trio.BrokenResourceError):
        await stream.send_all(response)
        # Closing with input unread would reset the connection, and the response could be lost with it.
        await stream.receive_some(max(PEEK_SIZE, wire.MAX_FIRST_FRAME))
