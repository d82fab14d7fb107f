"""Runs the HTTP server on the address that the network file gives."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from qmgr.config import Network
from qmgr.server.authentication import TokenService
from qmgr.server.runtime import Runtime
from qmgr.server.service import CommitStep, Service
from qmgr.server.tcp_listener import TcpListener

if TYPE_CHECKING:
    from qmgr.protocols.http.server import HttpServer


class HttpService(Service):
    """The service imports the server only once `http` is set, so that other nodes start faster and use less memory."""

    def __init__(self, runtime: Runtime, tokens: TokenService) -> None:
        self._runtime = runtime
        self._tokens = tokens
        self._server: HttpServer | None = None

    def reconfigure(self, network: Network) -> CommitStep | None:
        node = network.nodes[self._runtime.broker.name]
        if self._server is None and node.http:
            from qmgr.protocols.http.server import HttpServer

            self._server = HttpServer(self._runtime, self._tokens)
        if self._server is None:
            return None
        return self._server.prepare_config(network)

    def get_listeners(self) -> Iterable[TcpListener]:
        return [self._server.listener] if self._server else []
