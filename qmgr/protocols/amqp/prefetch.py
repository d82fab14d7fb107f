"""Limits on the number of messages that have been delivered and not settled."""

from collections.abc import Callable

from qmgr.protocols.amqp.interfaces import UNLIMITED


class PrefetchLimit:
    """A limit on the unsettled deliveries of the consumers that share it, as set by `basic.qos`."""

    __slots__ = ("_waiters", "max_count", "unsettled_count")

    def __init__(self, max_count: int = 0) -> None:
        """A `max_count` of 0 means no limit."""
        self.max_count = max_count
        self.unsettled_count = 0
        #: An ordered set, so that consumers resume in the order in which they paused.
        self._waiters: dict[Callable[[], object], None] = {}

    @property
    def free_count(self) -> int:
        """How many more messages may be delivered."""
        return max(self.max_count - self.unsettled_count, 0) if self.max_count else UNLIMITED

    def set_max_count(self, max_count: int) -> None:
        """Change the limit. Deliveries that exceed it stay unsettled."""
        self.max_count = max_count
        self.release_messages(0)

    def release_messages(self, count: int) -> None:
        """Record that `count` messages have been settled, and call each waiter once."""
        self.unsettled_count -= count
        if self._waiters:
            waiters, self._waiters = self._waiters, {}
            for waiter in waiters:
                waiter()

    def add_waiter(self, waiter: Callable[[], object]) -> None:
        """Call `waiter` at the next settlement or change of the limit."""
        self._waiters[waiter] = None

    def discard_waiter(self, waiter: Callable[[], object]) -> None:
        """Undo `add_waiter`."""
        self._waiters.pop(waiter, None)
