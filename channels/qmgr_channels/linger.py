"""Delays a send briefly, so that single messages in quick succession share a frame and a commit at the receiver."""

import math
from typing import Final

#: A linger ends this many seconds after the last append, and after `MAX_LINGER_TIME` at the latest.
LINGER_TIME: Final = 0.002
MAX_LINGER_TIME: Final = 0.010
#: No linger follows a flush of this many bytes, which justify a commit of their own.
FULL_FLUSH_SIZE: Final = 32 << 10
#: A linger that batches fewer transfers than this is ineffective.
MIN_BATCHED_TRANSFERS: Final = 4
#: One ineffective linger is tolerated. Each consecutive one after it disables lingering for more flushes, up to this.
MAX_BACKOFF_FLUSHES: Final = 64
#: A node is saturated if it was idle for less than this fraction of the last `LOAD_INTERVAL` seconds.
MIN_IDLE_FRACTION: Final = 0.35
LOAD_INTERVAL: Final = 0.05


class LoadMonitor:
    """Reports whether a node is saturated. It counts as saturated until its driver has reported an interval."""

    def __init__(self) -> None:
        self.is_saturated = True
        self._interval_start: float | None = None
        self._idle_seconds = 0.0

    def record_idle_time(self, start: float, end: float) -> None:
        """Record that the node had no work and no pending commit between the monotonic times `start` and `end`."""
        if self._interval_start is None:
            self._interval_start = start
        self._idle_seconds += end - start
        elapsed_seconds = end - self._interval_start
        if elapsed_seconds >= LOAD_INTERVAL:
            self.is_saturated = self._idle_seconds < MIN_IDLE_FRACTION * elapsed_seconds
            self._interval_start, self._idle_seconds = end, 0.0


class LingerPolicy:
    """Decides when a sender waits for more messages.

    It trades latency for throughput, so it waits only while the node is saturated. A message after an idle period is
    sent at once. So are nearly all those of a client that waits for each reply.
    """

    def __init__(self, load: LoadMonitor) -> None:
        self._load = load
        self.deadline = self._max_deadline = -math.inf
        self._has_lingered = False
        self._backoff_flushes = self._next_backoff_flushes = 0

    def record_append(self, now: float) -> None:
        """Extend the current linger, if there is one, because a message was appended."""
        if now < self.deadline:
            self.deadline = min(now + LINGER_TIME, self._max_deadline)

    def should_wait(self, now: float) -> bool:
        """Return whether the sender should delay its ready messages until `deadline`, and record it if so."""
        self._has_lingered |= now < self.deadline
        return now < self.deadline

    def record_flush(self, transfer_count: int, size: int, now: float) -> None:
        """Record that everything ready was sent, in `transfer_count` transfers of `size` bytes in total."""
        if not self._has_lingered:
            self._backoff_flushes = max(self._backoff_flushes - 1, 0)
        elif transfer_count < MIN_BATCHED_TRANSFERS:
            self._backoff_flushes = self._next_backoff_flushes
            self._next_backoff_flushes = min(8 * self._next_backoff_flushes or 1, MAX_BACKOFF_FLUSHES)
        else:
            self._next_backoff_flushes = 0
        self._has_lingered = False
        if size < FULL_FLUSH_SIZE and not self._backoff_flushes and self._load.is_saturated:
            self.deadline = now + LINGER_TIME
            self._max_deadline = now + MAX_LINGER_TIME
