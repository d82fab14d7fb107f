"""Runs the client listener on the address that the network file gives."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from qmgr.config import Network
from qmgr.server.authentication import TokenService
from qmgr.server.runtime import Runtime
from qmgr.server.service import CommitStep, Service
from qmgr.server.tcp_listener import TcpListener

if TYPE_CHECKING:
    from qmgr.protocols.network.server import ClientServer


class ClientListenerService(Service):
    """It imports the server only once `client_listen` is set, so that other nodes start faster and use less memory."""

    def __init__(self, runtime: Runtime, tokens: TokenService) -> None:
        self._runtime = runtime
        self._tokens = tokens
        self._server: ClientServer | None = None

    def reconfigure(self, network: Network) -> CommitStep | None:
        node = network.nodes[self._runtime.broker.name]
        if self._server is None and node.client_listen:
            from qmgr.protocols.network.endpoints import EndpointFactory
            from qmgr.protocols.network.server import ClientServer

            self._server = ClientServer(self._runtime, EndpointFactory(self._runtime, self._tokens).create_endpoint)
        if self._server is None:
            return None
        return self._server.prepare_config(node.tls_dir if node.client_listen and not network.insecure else None)

    def get_listeners(self) -> Iterable[TcpListener]:
        return [self._server.listener] if self._server else []
