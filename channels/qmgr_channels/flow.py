"""A sender's flow control: its window, its frame size, its rate limit, and whether it compresses."""

import math
from collections import deque
from typing import Final

from qmgr_channels.spec import ChannelSettings

MIN_WINDOW: Final = 32 << 10
#: A receiver reads ahead during a checkpoint of 8 MiB, so the window covers that one and the next.
MAX_WINDOW: Final = 16 << 20
MAX_CHUNK_SIZE: Final = 512 << 10
#: Seconds of traffic that may queue on the link in addition to what the round trip needs.
TARGET_QUEUE_DELAY: Final = 0.5
#: A frame that followed many others and was still delayed by less than this shows spare bandwidth. It counts
#: `RAMP_UP_FACTOR` times towards the window.
LOW_QUEUE_DELAY: Final = 0.1
RAMP_UP_FACTOR: Final = 8
#: Compression does not speed up a link that confirms more bytes a second than this.
FAST_LINK_RATE: Final = 12 << 20
#: The number of frames that are sent uncompressed after one that did not shrink.
COMPRESSION_BACKOFF_FRAMES: Final = 16


class FlowController:
    """Sizes the window to the bytes that the link recently confirmed in two round trips plus `TARGET_QUEUE_DELAY`.

    The window therefore grows each round trip until the link is saturated. It stays small on a slow link, where a
    long queue would delay the other subqueues.
    """

    def __init__(self, settings: ChannelSettings, now: float) -> None:
        self._settings = settings
        #: For each unconfirmed frame: its size, its send time, and the bytes in flight at that time.
        self._frames: deque[tuple[int, float, int]] = deque()
        self._in_flight_bytes = 0
        #: An exponentially decaying sum, with the time constant `_decay_time`, as of `_confirmed_at`.
        self._confirmed_bytes = 0.0
        self._confirmed_at = now
        self._decay_time = TARGET_QUEUE_DELAY
        self._min_round_trip = math.inf
        self._last_limited_at = self._last_fast_at = -math.inf
        self._compression_backoff = 0
        #: The number for the next frame's `Mark`.
        self.next_mark = 1
        #: The earliest time at which `max_rate` allows the next frame.
        self.throttled_until = now

    @property
    def is_idle(self) -> bool:
        """Whether every frame has been confirmed."""
        return not self._frames

    def get_frame_size_limit(self, now: float) -> int:
        """Return the next frame's size, or 0 if the sender must wait for a confirmation or for `throttled_until`."""
        window = min(MIN_WINDOW + int(self._get_recent_bytes(now)), MAX_WINDOW)
        if self._in_flight_bytes >= window or now < self.throttled_until:
            self._last_limited_at = now
            return 0
        chunk_size = min(window // 4, MAX_CHUNK_SIZE)
        max_rate = self._settings.max_rate
        return min(chunk_size, max(max_rate // 8, 256)) if max_rate else chunk_size

    def should_compress(self, now: float) -> bool:
        """Return whether to compress the next frame. Call it once for each frame."""
        mode = self._settings.compression
        if mode != "auto":
            return mode == "on"
        if self._compression_backoff:
            self._compression_backoff -= 1
            return False
        has_low_max_rate = (self._settings.max_rate or math.inf) < FAST_LINK_RATE
        cutoff = now - 4 * self._decay_time
        return self._last_limited_at > cutoff and (has_low_max_rate or self._last_fast_at < cutoff)

    def record_frame(self, content_size: int, frame_size: int, now: float, *, compressed: bool) -> None:
        """Record that `content_size` bytes of messages were sent in a frame of `frame_size` bytes."""
        if compressed and frame_size > 0.9 * content_size:
            self._compression_backoff = COMPRESSION_BACKOFF_FRAMES
        self._in_flight_bytes += frame_size
        self._frames.append((frame_size, now, self._in_flight_bytes))
        self.next_mark += 1
        max_rate = self._settings.max_rate
        if max_rate:
            # Up to 50 ms of credit compensates for timers that fire late.
            self.throttled_until = max(self.throttled_until, now - 0.05) + frame_size / max_rate

    def record_confirm(self, mark: int, now: float) -> None:
        """Record that the receiver has confirmed the frames up to the number `mark`."""
        self._confirmed_bytes = self._get_recent_bytes(now)
        self._confirmed_at = now
        while self._frames and self.next_mark - len(self._frames) <= mark:
            size, sent_at, in_flight_bytes = self._frames.popleft()
            round_trip = now - sent_at
            # The average rate cannot detect a fast link, because compression keeps it low.
            if in_flight_bytes > FAST_LINK_RATE * round_trip:
                self._last_fast_at = now
            self._in_flight_bytes -= size
            has_low_delay = round_trip < self._min_round_trip + LOW_QUEUE_DELAY < math.inf
            has_spare_bandwidth = has_low_delay and in_flight_bytes >= MIN_WINDOW // 2
            self._confirmed_bytes += size * RAMP_UP_FACTOR if has_spare_bandwidth else size
            self._min_round_trip = min(self._min_round_trip, round_trip)
            self._decay_time = 2 * self._min_round_trip + TARGET_QUEUE_DELAY

    def _get_recent_bytes(self, now: float) -> float:
        return self._confirmed_bytes * math.exp((self._confirmed_at - now) / self._decay_time)
