"""The TLS and connection set-up that the HTTP servers of an active node and of a standby share."""

import ssl
from collections.abc import Callable

import trio

from qmgr.config import Network
from qmgr.protocols.http.connection import Connection
from qmgr.server.authentication import Identity
from qmgr.server.client_tls import create_server_context, is_loopback_only, select_server_context
from qmgr.server.tcp_listener import ServeConnection, TcpListener
from qmgr.tls.credentials import Credentials
from qmgr.tls.stream import TlsStream


def load_tls_context(network: Network, name: str) -> ssl.SSLContext | None:
    """Return the context for the HTTPS of the node `name`, or None if it needs none. Raises `ConfigError`."""
    node = network.nodes[name]
    return create_server_context(node.tls_dir, "HTTPS") if node.http and not network.insecure else None


class HttpListener(TcpListener):
    """Listens on the node's `http` address, and turns each accepted socket into a `Connection`."""

    def __init__(
        self, nursery: trio.Nursery, serve: ServeConnection, get_credentials: Callable[[], Credentials | None]
    ) -> None:
        """`get_credentials` returns the node's current ones, so that a renewed certificate is served."""
        super().__init__(nursery, "http", lambda node: node.http, serve)
        self._get_credentials = get_credentials
        self.tls_context: ssl.SSLContext | None = None

    def set_tls_context(self, tls_context: ssl.SSLContext | None) -> None:
        """Use `tls_context` for new connections, unless the listener is on loopback. Call it once that is bound."""
        self.tls_context = None if is_loopback_only(self) else tls_context

    async def open_connection(
        self, transport: trio.SocketStream, scope: trio.CancelScope, on_authenticated: Callable[[Identity], None]
    ) -> Connection:
        """Perform any TLS handshake, and return the connection. Raises `TlsHandshakeError`."""
        tls_stream = self.tls_context and TlsStream(
            transport, select_server_context(self.tls_context, self._get_credentials())
        )
        if tls_stream:
            await tls_stream.handshake()
        return Connection(tls_stream or transport, transport, scope, on_authenticated)
