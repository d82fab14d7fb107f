"""Counts the unroutable publishes of an exchange whose publishers were not told of the loss."""

from typing import Final

from qmgr.broker.unrouted_publishes import REPORT_SECONDS

MAX_ROUTING_KEYS: Final = 3


class DroppedPublishes:
    """The dropped publishes of one exchange, in memory of a fixed size."""

    __slots__ = ("dropped_at", "recent_count", "routing_keys", "total_count")

    def __init__(self) -> None:
        self.total_count = 0
        #: The count since the last interval of `REPORT_SECONDS` without a dropped publish.
        self.recent_count = 0
        #: The monotonic time of the last one.
        self.dropped_at = 0.0
        #: The last `MAX_ROUTING_KEYS` distinct routing keys, latest first.
        self.routing_keys: list[str] = []

    def record_publishes(self, routing_key: str, count: int, now: float) -> None:
        """Count `count` messages with `routing_key` that were dropped at the monotonic time `now`."""
        if not self.is_recent(now):
            self.recent_count, self.routing_keys = 0, []
        self.total_count += count
        self.recent_count += count
        self.dropped_at = now
        self.routing_keys = list(dict.fromkeys((routing_key, *self.routing_keys)))[:MAX_ROUTING_KEYS]

    def is_recent(self, now: float) -> bool:
        """Return whether a publish was dropped within `REPORT_SECONDS` before `now`."""
        return self.recent_count > 0 and now - self.dropped_at < REPORT_SECONDS
