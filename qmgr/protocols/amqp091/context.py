"""The state and the output that the parts of one channel share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

from pamqp.base import Frame as Method

from qmgr.errors import QmgrError
from qmgr.protocols.amqp.gateway import Gateway
from qmgr.protocols.amqp.session import GatewaySession
from qmgr.protocols.amqp.transaction import Transaction
from qmgr.protocols.amqp091.handshake import ClientSettings
from qmgr.protocols.amqp091.methods import encode_method
from qmgr_channels.output_buffer import OutputBuffer

#: The name under which a client consumes direct replies, and which it sets as `reply_to` in its requests.
REPLY_TO_QUEUE: Final = "amq.rabbitmq.reply-to"


@dataclass(slots=True)
class ChannelContext:
    """One channel, as its publisher, consumers and declarations see it."""

    number: int
    gateway: Gateway
    session: GatewaySession
    settings: ClientSettings
    output: OutputBuffer
    #: Closes the channel with an error, which a method of that class has caused.
    fail_channel: Callable[[QmgrError, type[Method]], None]
    #: Once it is false, results that arrive late are not sent: the channel number may be in use again.
    is_open: bool = True
    is_transactional: bool = False
    #: None until the first operation after tx.select, tx.commit or tx.rollback.
    transaction: Transaction | None = None
    #: The address of the channel's consumer of direct replies.
    reply_address: str | None = None

    def send_method(self, method_class: type[Method], **fields: Any) -> None:
        """Send a method, unless the channel has closed."""
        if self.is_open:
            self.output.write(encode_method(self.number, method_class, **fields))

    def send_reply(self, request: Method, reply_class: type[Method], **fields: Any) -> None:
        """Send the reply to `request`, unless that has the flag no-wait."""
        if not getattr(request, "nowait", False):
            self.send_method(reply_class, **fields)

    def send_frames(self, parts: list[bytes]) -> None:
        """Send the concatenation of `parts`, unless the channel has closed."""
        if self.is_open:
            self.output.write(bytearray().join(parts))

    def log_error(self, event: str, error: QmgrError) -> None:
        """Log `error`, at a limited rate for each token."""
        principal = self.session.identity.session.principal
        self.gateway.log.log_rate_limited(event, principal, who=principal, reason=str(error))

    def ensure_transaction(self) -> Transaction:
        """Return the open transaction, and begin one if there is none. Raises `QuotaExceeded`."""
        if self.transaction is None:
            self.transaction = self.session.begin_transaction()
        return self.transaction
