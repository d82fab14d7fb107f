"""Reports publishes that were accepted but had no destination."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from shlex import quote
from typing import Final

from qmgr.api.messaging import Target
from qmgr.api.reports import Problem
from qmgr.broker.log import Log
from qmgr.config.units import format_duration
from qmgr.queues.registry import QueueRegistry

#: Seconds after the last unrouted publish of a class and source for which it is reported.
REPORT_SECONDS: Final = 86400.0
#: The maximum number of pairs of class and source. Beyond it, the least recent pair is evicted.
MAX_ENTRIES: Final = 100


@dataclass(frozen=True, slots=True)
class _Entry:
    count: int
    #: The monotonic time of the last publish.
    published_at: float


class UnroutedPublishes:
    """Counts, in memory, the messages of each class and source that had no route."""

    def __init__(self, queues: QueueRegistry, log: Log) -> None:
        self._queues = queues
        self._log = log
        #: By class and source, least recent first.
        self._entries: dict[tuple[str, str], _Entry] = {}

    def record_publish(self, target: Target, count: int) -> None:
        """Count and log `count` messages that were published to `target` and have no destination.

        They are a problem only if their class and source have no route. A route that selects no system, because of
        `target.recipients` or because the source is its group's only member, works as configured.
        """
        message_class, source = target.message_class, target.source
        assert message_class and source
        self._queues.counters.unrouted += count
        fields = {"class": message_class, "source": source, "recipients": target.recipients, "count": count}
        self._log.log_rate_limited("publish unrouted", f"{message_class} {source}", logging.WARNING, **fields)
        if self._queues.topology.routes.has_route(source, message_class):
            return
        now = self._queues.timers.now()
        previous_entry = self._entries.pop((message_class, source), None)
        if previous_entry and now - previous_entry.published_at < REPORT_SECONDS:
            count += previous_entry.count
        self._entries[message_class, source] = _Entry(count, now)
        if len(self._entries) > MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]

    def remove_routed_entries(self) -> None:
        """Remove each class and source that now has a route. Call it after the config has changed."""
        routes = self._queues.topology.routes
        self._entries = {
            (message_class, source): entry
            for (message_class, source), entry in self._entries.items()
            if not routes.has_route(source, message_class)
        }

    def get_problems(self) -> Iterator[Problem]:
        """Yield a problem for each class and source with an unrouted publish within `REPORT_SECONDS`, latest first."""
        now = self._queues.timers.now()
        for (message_class, source), entry in reversed(self._entries.items()):
            age_seconds = now - entry.published_at
            if age_seconds < REPORT_SECONDS:
                messages = "1 message," if entry.count == 1 else f"{entry.count:,} messages, the last"
                yield Problem(
                    "routes",
                    f"No route matches class {message_class} from {source}, so nobody received {messages} published "
                    f"{format_duration(round(age_seconds))} ago. Publish again after: "
                    f"qmgr route add {quote(message_class)} {quote(source)} DESTINATION",
                )
