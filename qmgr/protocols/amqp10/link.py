"""The base class of an attached link."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from qmgr.protocols.amqp10.context import ConnectionContext, Operation
from qmgr.protocols.amqp10.performatives import Attach, Flow
from qmgr.protocols.amqp10.session_writer import SessionWriter


class Link(ABC):
    """The node's end of a link. The session calls `attach`, writes the reply, and then calls `start`."""

    def __init__(
        self,
        context: ConnectionContext,
        writer: SessionWriter,
        handle: int,
        on_failure: Callable[["Link", Exception], object],
    ) -> None:
        """`on_failure` detaches the link with an error, and calls `stop`."""
        self.handle = handle
        self._context = context
        self._writer = writer
        self._on_failure = on_failure
        self._is_stopped = False

    @abstractmethod
    def attach(self, request: Attach) -> Operation[Attach]:
        """Find or create the terminus, and return the reply. Raises `LinkFailure` or `QmgrError` to refuse it."""

    @abstractmethod
    def start(self) -> None:
        """Begin the link's work, now that the client has been sent the attach frame."""

    @abstractmethod
    def handle_flow(self, flow: Flow) -> None:
        """Apply the link fields of the client's `flow`."""

    @abstractmethod
    def stop(self, *, is_clean: bool) -> None:
        """Release what the link holds, and write no more frames. `is_clean` means that neither side had an error."""

    @abstractmethod
    def close_terminus(self) -> Operation[None]:
        """Delete what outlives a link that is only detached. It follows `stop`. Raises `QmgrError`."""
