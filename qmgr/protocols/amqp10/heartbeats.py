"""Sends the empty frames that a client's idle timeout requires, and detects a client that has stopped sending."""

from collections.abc import Callable
from typing import Final

from qmgr.protocols.amqp10.frames import encode_frame
from qmgr_channels.output_buffer import Transport
from qmgr_channels.timers import Timer, Timers

#: Seconds without input after which a connection is closed. Clients are told half of it, as the standard advises.
IDLE_TIMEOUT: Final = 60.0
#: The shortest idle timeout that a client may request, in seconds.
MIN_CLIENT_IDLE_TIMEOUT: Final = 0.1
_CHECK_INTERVAL: Final = IDLE_TIMEOUT / 4


class HeartbeatMonitor:
    """The two timers of one open connection."""

    def __init__(
        self,
        timers: Timers,
        transport: Transport,
        client_idle_timeout: float,
        has_pending_input: Callable[[], bool],
        on_timeout: Callable[[], object],
    ) -> None:
        """`client_idle_timeout` is in seconds, and 0 if the client needs no heartbeats."""
        self._now = timers.now
        self._transport = transport
        self._send_interval = client_idle_timeout / 2
        self._has_pending_input = has_pending_input
        self._on_timeout = on_timeout
        #: The connection sets it whenever it receives data.
        self.has_received_input = False
        self._last_input_at = self._now()
        self._send_timer = Timer(timers, self._send_heartbeat)
        self._check_timer = Timer(timers, self._check_input)
        self._check_timer.schedule_after(_CHECK_INTERVAL)
        if client_idle_timeout:
            self._send_timer.schedule_after(self._send_interval)

    def send_overdue_heartbeat(self) -> None:
        """Send a heartbeat if one is due, although the timers are not running."""
        if self._send_timer.deadline <= self._now():
            self._send_heartbeat()

    def stop(self) -> None:
        """Cancel both timers."""
        self._send_timer.cancel()
        self._check_timer.cancel()

    def _send_heartbeat(self) -> None:
        # It reveals nothing of the store, so it does not wait in the output buffer for a commit.
        self._transport.send([bytearray(encode_frame(0, b""))])
        self._send_timer.schedule_after(self._send_interval)

    def _check_input(self) -> None:
        if self.has_received_input or self._has_pending_input():
            self.has_received_input, self._last_input_at = False, self._now()
        elif self._now() - self._last_input_at >= IDLE_TIMEOUT:
            self._on_timeout()
            return
        self._check_timer.schedule_after(_CHECK_INTERVAL)
