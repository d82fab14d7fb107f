"""Creates the endpoint of each protocol. An AMQP version is imported when its first client connects."""

from functools import cached_property
from typing import TYPE_CHECKING

import trio

from qmgr.api.remote import HEARTBEAT_INTERVAL
from qmgr.protocols.network.python_client import PythonClients, RemoteClientConnection
from qmgr.server.authentication import TokenService
from qmgr.server.connection_info import ConnectionInfo
from qmgr.server.runtime import Runtime
from qmgr.server.transport import Endpoint, SocketTransport

if TYPE_CHECKING:
    from qmgr.protocols.amqp.gateway import Gateway


class EndpointFactory:
    """Holds what the endpoints of one node share."""

    def __init__(self, runtime: Runtime, tokens: TokenService) -> None:
        self._runtime = runtime
        self._tokens = tokens

    @cached_property
    def _gateway(self) -> "Gateway":
        from qmgr.protocols.amqp.gateway import Gateway

        return Gateway(self._runtime, self._tokens)

    @cached_property
    def _python_clients(self) -> PythonClients:
        clients = PythonClients(self._runtime.broker, self._tokens, self._runtime.client_registry)
        self._runtime.nursery.start_soon(_send_heartbeats, clients)
        return clients

    def create_endpoint(self, transport: SocketTransport, connection_info: ConnectionInfo) -> Endpoint:
        """Return the endpoint for `connection_info.protocol`. Its first input is the protocol header."""
        if connection_info.protocol == "qmgr":
            return RemoteClientConnection(self._python_clients, transport, connection_info)
        if connection_info.protocol == "amqp091":
            from qmgr.protocols.amqp091 import endpoint as amqp091_endpoint

            return amqp091_endpoint.create_endpoint(self._gateway, transport, connection_info)
        from qmgr.protocols.amqp10 import endpoint as amqp10_endpoint

        return amqp10_endpoint.create_endpoint(self._gateway, transport, connection_info)


async def _send_heartbeats(clients: PythonClients) -> None:
    while True:
        await trio.sleep(HEARTBEAT_INTERVAL)
        clients.send_heartbeats()
