"""Sends heartbeats, and detects a client that has stopped sending."""

from collections.abc import Callable
from typing import Final

from qmgr.protocols.amqp091.frames import HEARTBEAT_FRAME, encode_frame
from qmgr_channels.output_buffer import Transport
from qmgr_channels.timers import Timer, Timers

#: The interval that the node proposes, in seconds. The client's choice applies, and 0 disables heartbeats.
HEARTBEAT_INTERVAL: Final = 60
#: A connection is closed after this many intervals with no input.
MAX_MISSED_HEARTBEATS: Final = 2
_CHECKS_PER_INTERVAL: Final = 2


class HeartbeatMonitor:
    """The heartbeats of one connection. They bypass the output buffer, because they depend on no commit."""

    def __init__(
        self,
        timers: Timers,
        transport: Transport,
        has_pending_input: Callable[[], bool],
        on_timeout: Callable[[], None],
    ) -> None:
        #: The connection sets it at each read.
        self.has_received_data = False
        #: In seconds, or 0 if no heartbeats are sent.
        self.interval = 0
        self._get_time = timers.now
        self._transport = transport
        self._has_pending_input = has_pending_input
        self._on_timeout = on_timeout
        self._timer = Timer(timers, self._on_timer)
        self._idle_check_count = 0
        self._last_sent_at = 0.0

    def start(self, interval: int) -> None:
        """Send heartbeats, and expect input at least every `interval` seconds. An interval of 0 does nothing."""
        self.interval = interval
        if interval:
            self._last_sent_at = self._get_time()
            self._timer.schedule_after(interval / _CHECKS_PER_INTERVAL)

    def stop(self) -> None:
        """Stop sending and checking."""
        self.interval = 0
        self._timer.cancel()

    def send_if_due(self) -> None:
        """Send a heartbeat unless one was sent in the last third of an interval."""
        now = self._get_time()
        if self.interval and now - self._last_sent_at >= self.interval / 3:
            self._last_sent_at = now
            self._transport.send([encode_frame(HEARTBEAT_FRAME, 0, b"")])

    def _on_timer(self) -> None:
        # Counting checks instead of seconds means that a stall of the node is not attributed to the client.
        is_idle = not (self.has_received_data or self._has_pending_input())
        self._idle_check_count = self._idle_check_count + 1 if is_idle else 0
        self.has_received_data = False
        if self._idle_check_count >= MAX_MISSED_HEARTBEATS * _CHECKS_PER_INTERVAL:
            self._on_timeout()
        else:
            self.send_if_due()
            self._timer.schedule_after(self.interval / _CHECKS_PER_INTERVAL)
