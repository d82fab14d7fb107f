"""The interface through which a declared queue's arguments, or an inbox's subscriptions, act on a local queue."""

from qmgr.store.records import Entry
from qmgr.store.subqueues import Subqueue


class QueuePolicy:
    """The base class of policies, in which no method has an effect. Most queues have no policy."""

    #: If set, a put stores a higher priority as this one, and a message with no priority as 0.
    max_priority: int | None = None

    def get_message_ttl(self) -> int | None:
        """Return the milliseconds after which a message that arrives now expires, or None for no limit."""
        return None

    def get_free_depth(self) -> int | None:
        """Return how many more messages the queue accepts, or None for no limit."""
        return None

    def get_free_bytes(self) -> int | None:
        """Return how many more bytes of bodies the queue accepts, or None for no limit."""
        return None

    def describe_limits(self) -> str:
        """Return the limits behind `get_free_depth` and `get_free_bytes`, for an error message."""
        return ""

    def prepare_dispatch(self) -> bool:
        """Do one step of the work that precedes any delivery. If more remains, wake the queue and return False."""
        return True

    def finish_dispatch(self) -> int:
        """Do one step of the work that follows each wakeup's deliveries, and wake the queue if more remains.

        Returns its cost: the number of entries that it changed, and of messages that it tried to dead-letter.
        """
        return 0

    def apply_length_limits(self) -> int:
        """Do one step of removing the messages that exceed the queue's limits, and return the number of entries."""
        return 0

    def intercept_expiry(self, subqueue: Subqueue, entry: Entry, mask: int) -> bool:
        """Return True after moving the expired messages `mask` elsewhere, or False to have them discarded."""
        return False

    def track_move(self, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        """Record that the messages `mask` have moved to `entry` from another subqueue."""

    def track_removal(self, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        """Record that the messages `mask` are about to be removed from `entry`."""
