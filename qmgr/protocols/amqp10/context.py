"""What the sessions and links of one open connection share."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

from qmgr.api.request import Request
from qmgr.broker.log import Log
from qmgr.errors import QmgrError
from qmgr.protocols.amqp.session import GatewaySession
from qmgr.protocols.amqp10.transactions import TransactionTable
from qmgr_channels.output_buffer import OutputBuffer

R = TypeVar("R")
#: Input steps, as `qmgr_channels.input_scheduler` defines them, that return a result.
Operation = Generator[bool, None, R]


@dataclass(slots=True)
class ConnectionContext:
    """The state of a connection after the exchange of open frames."""

    gateway_session: GatewaySession
    log: Log
    output: OutputBuffer
    transactions: TransactionTable
    #: The client's container id, which is its JMS client id.
    container_id: str
    #: The largest frame that may be sent, and the largest encoded message that is received.
    max_frame_size: int
    max_message_size: int
    #: Whether the client names Qpid JMS as its product.
    is_qpid_jms: bool

    def log_error(self, event: str, error: Exception) -> None:
        """Log `error`, at a limited rate for each token."""
        principal = self.gateway_session.identity.session.principal
        self.log.log_rate_limited(event, principal, who=principal, reason=str(error))

    def call_handler(self, request: Request[R]) -> Operation[R]:
        """Return the reply to `request`, or raise its error. The connection's later input waits meanwhile."""
        results: list[R | QmgrError] = []
        self.gateway_session.call_handler(request, results.append)
        while not results:
            yield True
        result = results[0]
        if isinstance(result, QmgrError):
            raise result
        return result
