"""Counts of messages since the daemon started."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """Each field counts messages, except `accepted_bytes`."""

    accepted: int = 0
    accepted_bytes: int = 0
    delivered: int = 0
    processed: int = 0
    retried: int = 0
    failed: int = 0
    #: Dropped for an id or a dedupe key that was already known.
    duplicates: int = 0
    #: Published with no matching route.
    unrouted: int = 0
    dead: int = 0
    expired: int = 0
    superseded: int = 0
    #: Removed from a declared queue that exceeded a limit of length.
    overflowed: int = 0
    #: Published to a dead-letter exchange.
    dead_lettered: int = 0
    #: Replies that were dropped because no requester waited for them.
    late_answers: int = 0
