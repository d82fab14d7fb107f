"""The callbacks that a protocol implements for the gateway, and the values that the two exchange."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Final, Protocol

from qmgr.client.message import Message
from qmgr.codecs.metadata import ParsedMessage as ParsedMessage
from qmgr.errors import QmgrError
from qmgr.server.client_registry import CloseCause as CloseCause
from qmgr_channels.output_buffer import Transport

#: A credit that deliveries do not reduce.
UNLIMITED: Final = 1 << 62


class PublishStatus(Enum):
    """The result of a publish that did not fail."""

    STORED = auto()
    #: No queue matches, so nothing was stored. On the default exchange, the queue does not exist.
    UNROUTABLE = auto()


PublishResult = PublishStatus | QmgrError
#: Receives the tags of consecutive messages of one publisher, and their common result. Results arrive in order.
PublishCallback = Callable[[list[Any], PublishResult], object]


class Outcome(Enum):
    """How a client settles a delivery."""

    ACCEPT = auto()
    #: Deliver it again in its original order, and count this attempt. It does not count as a failure.
    REQUEUE = auto()
    #: As `REQUEUE`, but the application has not seen the message, so this attempt does not count.
    RELEASE = auto()
    #: Send it to the queue's dead-letter exchange, or else give it the status `error`.
    REJECT = auto()


class ClientTransport(Transport, Protocol):
    """A transport that reports its unsent output and its deferred input. `SocketTransport` documents the members."""

    @property
    def unsent_bytes(self) -> int: ...

    def call_when_writable(self, max_unsent_bytes: int, callback: Callable[[], object]) -> None: ...

    def has_deferred_input(self) -> bool: ...


class SessionListener(Protocol):
    """The connection that owns a session."""

    def close_connection(self, cause: CloseCause, reason: str) -> None:
        """Send the protocol's close frame with `reason`, and close the output. The session has already ended."""

    def set_blocked(self, reason: str | None) -> None:
        """Tell the client that publishes fail for lack of space, or with None that they may succeed again."""

    def send_keepalive(self) -> None:
        """If a heartbeat is due, pass it straight to the transport. A slow commit is holding the output."""


class DeliverySink(Protocol):
    """The receiver of one consumer's messages. Neither method is called from within a method of the consumer."""

    def deliver_messages(self, messages: list[Message]) -> None:
        """Send `messages`, whose bodies are complete. The consumer's credit has already been reduced.

        Each message is its own handle for `GatewaySession.settle_messages`. `Message.attempt` is above 1 if it is
        redelivered. Encode the messages within this call: their bodies and fields are freed when it returns.
        """

    def handle_cancellation(self, error: QmgrError) -> None:
        """Tell the client that the node has cancelled the consumer, for example because its queue was deleted."""
