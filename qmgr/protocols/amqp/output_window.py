"""Bounds the delivered bytes that wait for a commit or for a client that does not read."""

from collections.abc import Callable
from functools import partial

from qmgr.protocols.amqp.context import ConnectionContext
from qmgr.protocols.amqp.interfaces import ClientTransport
from qmgr.protocols.amqp.limits import MAX_UNSENT_BYTES


class OutputWindow:
    """The flow control of one connection's deliveries. The delivery that fills the window may exceed it."""

    def __init__(self, context: ConnectionContext, transport: ClientTransport) -> None:
        self._context = context
        self._transport = transport
        #: The bytes of deliveries that the output buffer has not yet passed to the transport.
        self._held_bytes = 0
        self._waiters: dict[Callable[[], object], None] = {}

    @property
    def is_full(self) -> bool:
        """Whether deliveries must pause."""
        return self._held_bytes + self._transport.unsent_bytes >= MAX_UNSENT_BYTES

    def add_delivered_bytes(self, size_bytes: int) -> None:
        """Record that a delivery of `size_bytes` has been written to the output buffer."""
        self._held_bytes += size_bytes
        self._context.broker.call_after_commit(partial(self._release_held_bytes, size_bytes))

    def add_waiter(self, waiter: Callable[[], object]) -> None:
        """Call `waiter` once, when the window is no longer full."""
        self._waiters[waiter] = None
        self._check_waiters()

    def discard_waiter(self, waiter: Callable[[], object]) -> None:
        """Undo `add_waiter`."""
        self._waiters.pop(waiter, None)

    def _release_held_bytes(self, size_bytes: int) -> None:
        self._held_bytes -= size_bytes
        self._check_waiters()

    def _check_waiters(self) -> None:
        if not self._waiters:
            return
        if not self.is_full:
            waiters, self._waiters = self._waiters, {}
            for waiter in waiters:
                waiter()
        elif self._transport.unsent_bytes > MAX_UNSENT_BYTES // 2:
            self._transport.call_when_writable(MAX_UNSENT_BYTES // 2, self._check_waiters)
