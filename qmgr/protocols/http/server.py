"""Accepts HTTP connections, with TLS unless the address is loopback or the network is insecure, and limits their
number.
"""

import logging
import math
import ssl
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import h11
import trio

from qmgr.config import Network
from qmgr.protocols.http import limits
from qmgr.protocols.http.connection import ClientDisconnected, Connection
from qmgr.protocols.http.listener import HttpListener, load_tls_context
from qmgr.protocols.http.router import Router
from qmgr.server.authentication import Identity, TokenService
from qmgr.server.quotas import EvictionPool
from qmgr.server.runtime import Runtime
from qmgr.tls.errors import TlsHandshakeError


@dataclass(eq=False, slots=True)
class _Client:
    """The state of one connection. Cancelling `scope` closes the connection."""

    remote: str
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    #: The identity of the last token that the connection presented.
    identity: Identity | None = None

    def set_identity(self, identity: Identity | None) -> None:
        """Register the connection with `identity`, so that revoking that token closes it."""
        if identity is self.identity:
            return
        if self.identity:
            self.identity.connection_scopes.discard(self.scope)
            # A proxy sends the requests of several tokens on one connection.
            self.scope.deadline = math.inf
        if identity:
            identity.connection_scopes.add(self.scope)
        self.identity = identity


class HttpServer:
    """One node's HTTP server. The runtime binds `listener`."""

    def __init__(self, runtime: Runtime, tokens: TokenService) -> None:
        self._runtime = runtime
        self._router = Router(runtime, tokens)
        self.listener = HttpListener(runtime.nursery, self._serve_connection, lambda: runtime.peers.credentials)
        self._address: str | None = None
        self._clients: set[_Client] = set()
        #: The members of `_clients` that have no authenticated request in flight.
        self._evictable_clients = EvictionPool[_Client](limits.UNAUTHENTICATED_CONNECTIONS // 2)
        #: Incremented when the address or the use of TLS changes. Older connections close after their request.
        self._generation = 0

    def prepare_config(self, network: Network) -> Callable[[], None]:
        """Load the certificate that `network` names, if any. Call the result once the listener is bound."""
        return partial(self._commit_config, load_tls_context(network, self._runtime.broker.name))

    def _commit_config(self, tls: ssl.SSLContext | None) -> None:
        previous_endpoint = self._address, self.listener.tls_context is None
        self._address = self.listener.address
        self.listener.set_tls_context(tls)
        if previous_endpoint != (self._address, self.listener.tls_context is None):
            self._generation += 1
            for client in self._evictable_clients:
                client.scope.cancel()

    async def _serve_connection(self, transport: trio.SocketStream, remote: str) -> None:
        log = self._runtime.broker.log
        client = _Client(remote)
        with transport.socket, client.scope, trio.move_on_after(limits.HEADER_TIMEOUT) as timeout_scope:
            if not self._reserve_connection_slot():
                log.log_rate_limited(
                    "http refused", "", remote=remote, reason=f"{limits.MAX_CONNECTIONS} connections are busy"
                )
                return
            self._clients.add(client)
            self._mark_evictable(client)
            try:
                await self._serve_requests(client, transport, timeout_scope)
            except TlsHandshakeError as error:
                log.log_rate_limited("http refused", remote, remote=remote, reason=str(error))
            except (trio.BrokenResourceError, ClientDisconnected):
                pass
            except Exception as error:
                log.log_rate_limited("http connection failed", type(error).__name__, logging.CRITICAL, remote=remote)
            finally:
                self._remove_client(client)

    async def _serve_requests(self, client: _Client, transport: trio.SocketStream, scope: trio.CancelScope) -> None:
        generation = self._generation
        connection = await self.listener.open_connection(transport, scope, partial(self._mark_authenticated, client))
        try:
            while request := await connection.read_request():
                if (
                    not await self._serve_request(client, connection, request, generation)
                    or generation != self._generation
                ):
                    return
                self._mark_evictable(client)
        except h11.RemoteProtocolError as error:
            self._mark_evictable(client)
            await connection.send_protocol_error(error)

    async def _serve_request(
        self, client: _Client, connection: Connection, request: h11.Request, generation: int
    ) -> bool:
        with ExitStack() as cleanup:
            response = await self._router.handle_request(connection, request, cleanup)
            is_revoked = client.identity is not None and client.identity.is_revoked
            try:
                if response.on_send_failure and connection.is_disconnected:
                    raise ClientDisconnected
                return await connection.send_response(response, is_last=is_revoked or generation != self._generation)
            except (trio.BrokenResourceError, trio.Cancelled, ClientDisconnected):
                if response.on_send_failure:
                    response.on_send_failure()
                raise

    def _mark_authenticated(self, client: _Client, identity: Identity) -> None:
        client.set_identity(identity)
        self._evictable_clients.discard(client)

    def _mark_evictable(self, client: _Client) -> None:
        owner = client.identity.session.principal if client.identity else client.remote
        self._evictable_clients.add(client, owner, authenticated=client.identity is not None)

    def _remove_client(self, client: _Client) -> None:
        client.set_identity(None)
        self._clients.discard(client)
        self._evictable_clients.discard(client)

    def _reserve_connection_slot(self) -> bool:
        """Evict a connection if the server is full, and return whether there is a free slot."""
        if len(self._clients) >= limits.MAX_CONNECTIONS and (victim := self._evictable_clients.select_victim()):
            victim.scope.cancel()
            self._remove_client(victim)
        return len(self._clients) < limits.MAX_CONNECTIONS
