"""The entry point of the AMQP protocols: it authenticates clients and opens their sessions."""

from qmgr.config import names
from qmgr.errors import Unauthorized
from qmgr.protocols.amqp.interfaces import ClientTransport, SessionListener
from qmgr.protocols.amqp.session import GatewaySession, SharedState
from qmgr.server import authorization
from qmgr.server.authentication import Identity, TokenService
from qmgr.server.connection_info import ConnectionInfo
from qmgr.server.runtime import Runtime
from qmgr_channels.input_scheduler import InputBacklog
from qmgr_channels.output_buffer import OutputBuffer, Transport


class Gateway:
    """The state that the AMQP connections of one node share."""

    def __init__(self, runtime: Runtime, tokens: TokenService) -> None:
        self._broker = runtime.broker
        self._tokens = tokens
        self.node_name = self._broker.name
        self.timers = self._broker.timers
        self.log = self._broker.log
        self._shared_state = SharedState(self._broker, runtime.put_batcher, runtime.client_registry)
        self._broker.register_keepalive_sender(self._send_keepalives)

    @property
    def max_message_size(self) -> int:
        """The largest body that the node accepts, in bytes."""
        return self._broker.queues.config.max_message_size

    def create_output_buffer(self, transport: Transport) -> OutputBuffer:
        """Return a buffer that holds a connection's output until the commit."""
        return OutputBuffer(self._broker.output_buffers, transport)

    def create_input_backlog(self) -> InputBacklog:
        """Return a backlog that runs a connection's input steps within the node's time slice."""
        return InputBacklog(self._broker.channels.initiator.context.input_scheduler)

    def authenticate(self, user_name: str, password: bytes) -> Identity:
        """Return the identity of the token `user_name` whose secret is `password`, or raise `Unauthorized`."""
        identity = self._tokens.authenticate(password)
        if identity.token.name != names.normalize_nfc(user_name):
            raise Unauthorized(f"The user name {user_name[:100]!r} is not the name of the token that is its password.")
        return identity

    def open_session(
        self, identity: Identity, connection_info: ConnectionInfo, transport: ClientTransport, listener: SessionListener
    ) -> GatewaySession:
        """Return the session of a connection. Deliveries pause while `transport` has too much unsent output.

        Raises `Forbidden` if the token's scope allows no use of queues, `Unauthorized` if it has been revoked, and
        `QuotaExceeded`.
        """
        authorization.require_access(identity, "use")
        return GatewaySession(self._shared_state, identity, connection_info, transport, listener)

    def _send_keepalives(self) -> None:
        for listener in self._shared_state.listeners.values():
            listener.send_keepalive()
