"""The HTTP server of a standby. It answers probes and scrapes, and refuses every other request with status 503."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import h11
import trio

from qmgr.api.metrics import MetricFamily
from qmgr.config import Network
from qmgr.errors import NodeNotRunning
from qmgr.metrics.exposition import CONTENT_TYPE, render_metrics
from qmgr.protocols.http import limits
from qmgr.protocols.http.connection import ClientDisconnected
from qmgr.protocols.http.listener import HttpListener, load_tls_context
from qmgr.protocols.http.monitoring import Health
from qmgr.protocols.http.response import Response, build_json_response, build_problem_response
from qmgr.server.tcp_listener import rebind_listeners
from qmgr.tls.credentials import Credentials
from qmgr.tls.errors import TlsHandshakeError

#: Scrapes need no token, so those within this many seconds share one query of the database.
_METRICS_MAX_AGE: Final = 0.5


class StandbyHttpServer:
    """Serves the node's `http` address in `nursery`, until that is cancelled. Raises if the address cannot be bound."""

    def __init__(
        self,
        nursery: trio.Nursery,
        network: Network,
        name: str,
        credentials: Credentials | None,
        get_reason: Callable[[], str],
        read_metrics: Callable[[], list[MetricFamily]],
    ) -> None:
        """`get_reason` returns why the instance serves no clients. `read_metrics` may block."""
        self._name = name
        self._get_reason = get_reason
        self._read_metrics = read_metrics
        self._metrics_lock = trio.Lock()
        self._metrics_body, self._metrics_read_at = b"", -math.inf
        #: An ordered set. At the limit, the oldest connection is closed.
        self._connection_scopes: dict[trio.CancelScope, None] = {}
        self._listener = HttpListener(nursery, self._serve_connection, lambda: credentials)
        with rebind_listeners([self._listener], network.nodes[name]):
            tls_context = load_tls_context(network, name)
        self._listener.set_tls_context(tls_context)

    async def _serve_connection(self, transport: trio.SocketStream, remote: str) -> None:
        if len(self._connection_scopes) >= limits.UNAUTHENTICATED_CONNECTIONS:
            oldest_scope = next(iter(self._connection_scopes))
            del self._connection_scopes[oldest_scope]
            oldest_scope.cancel()
        with transport.socket, trio.move_on_after(limits.HEADER_TIMEOUT) as scope:
            self._connection_scopes[scope] = None
            try:
                with suppress(TlsHandshakeError, trio.BrokenResourceError, ClientDisconnected, h11.RemoteProtocolError):
                    connection = await self._listener.open_connection(transport, scope, lambda identity: None)
                    if request := await connection.read_request():
                        await connection.send_response(await self._build_response(request), is_last=True)
            finally:
                self._connection_scopes.pop(scope, None)

    async def _build_response(self, request: h11.Request) -> Response:
        path = request.target.partition(b"?")[0] if request.method in (b"GET", b"HEAD") else None
        if path == b"/healthz":
            return build_json_response(Health("standby", self._name))
        if path != b"/metrics":
            return build_problem_response(NodeNotRunning(self._get_reason()))
        async with self._metrics_lock:
            if trio.current_time() - self._metrics_read_at > _METRICS_MAX_AGE:
                self._metrics_body = await trio.to_thread.run_sync(
                    lambda: render_metrics(self._read_metrics()), abandon_on_cancel=True
                )
                self._metrics_read_at = trio.current_time()
        return Response(self._metrics_body, CONTENT_TYPE)
