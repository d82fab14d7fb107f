"""Confirms the node's time from the kernel or a peer, detects suspends, and reports the effects on expiry."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Final

from qmgr.api.metrics import MetricFamily, build_scalar_metric
from qmgr.api.reports import Problem
from qmgr.broker.log import Log
from qmgr.config.units import format_duration
from qmgr.queues.expiry import ExpiryTask
from qmgr.queues.registry import QueueRegistry
from qmgr_channels.timers import Timer
from qmgr_channels.wire import MAX_TIME, TimeInterval

#: Seconds between checks of the kernel's clocks: by default, and while messages may be withheld.
POLL_INTERVAL: Final = 5.0
UNCONFIRMED_POLL_INTERVAL: Final = 0.5
#: A smaller increase of the suspended time, in seconds, is measurement error from reading two clocks in sequence.
MIN_SUSPEND_SECONDS: Final = 0.05
_REMEDY: Final = "Run a time service, such as systemd-timesyncd, on this node or on a peer."


class ClockMonitor:
    """Polls the kernel's clocks and accepts peers' times, and resets the timers that depend on them."""

    def __init__(self, queues: QueueRegistry, expiry: ExpiryTask, log: Log, announce_time: Callable[[], None]) -> None:
        """`announce_time` is called once the time is confirmed, to notify the peers that are already connected."""
        self._queues = queues
        self._expiry = expiry
        self._log = log
        self._announce_time = announce_time
        self._clock = queues.store.clock
        self._suspended_seconds = self._clock.get_suspended_seconds()
        self._resumed_at = -math.inf
        self._is_awaiting_confirmation = self._clock.get_remaining_wait() > 0
        self._timer = Timer(queues.timers, self._poll_clocks)
        self._poll_clocks()

    def accept_peer_time(self, peer: str, sent_time: TimeInterval, max_delay: float) -> None:
        """Use the confirmed time at which `peer` sent a frame that took at most `max_delay` seconds to arrive."""
        self._detect_suspend()
        # A recent suspend adds to the delay: the frame may have been in a socket buffer throughout.
        if self._queues.timers.now() - self._resumed_at < max_delay:
            max_delay += self._suspended_seconds
        latest_time = min(sent_time.latest + math.ceil(max_delay * 1000), MAX_TIME)
        self._confirm_time(TimeInterval(sent_time.earliest, latest_time), peer)

    def get_problems(self) -> Iterator[Problem]:
        """Yield a problem while the expiry of any message depends on downtime that is not measured."""
        scan = self._expiry.last_scan
        cause = "The machine has rebooted, and neither the kernel nor a peer has confirmed the time since."
        if scan.withheld_count:
            remaining_wait = format_duration(math.ceil(self._clock.get_remaining_wait() / 1000))
            effect = (
                f"Messages that may have expired meanwhile ({scan.withheld_count:,}) are withheld for up to "
                f"{remaining_wait}, and later messages of the same queue and priority wait behind them."
            )
            yield Problem("clock", f"{cause} {effect} {_REMEDY}")
        elif scan.unmeasured_count:
            effect = (
                f"For older messages with an expiry ({scan.unmeasured_count:,}) only running time counts, "
                "so they may be delivered late."
            )
            yield Problem("clock", f"{cause} {effect} {_REMEDY}")

    def get_metrics(self) -> list[MetricFamily]:
        """Return whether the time is confirmed, and how many messages depend on that."""
        scan, is_confirmed = self._expiry.last_scan, self._clock.get_confirmed_time() is not None
        return [
            build_scalar_metric(
                "qmgr_clock_confirmed", "1 if the kernel or a peer has confirmed the time.", int(is_confirmed)
            ),
            build_scalar_metric(
                "qmgr_messages_withheld", "Messages withheld until the time is confirmed.", scan.withheld_count
            ),
            build_scalar_metric(
                "qmgr_messages_unmeasured_downtime",
                "Messages whose expiry does not yet count the time for which the host was powered off.",
                scan.unmeasured_count,
            ),
        ]

    def _poll_clocks(self) -> None:
        self._timer.schedule_after(UNCONFIRMED_POLL_INTERVAL if self._is_awaiting_confirmation else POLL_INTERVAL)
        self._detect_suspend()
        kernel_time = self._queues.store.environment.read_synchronized_time()
        if kernel_time:
            self._confirm_time(kernel_time, peer=None)
        if self._is_awaiting_confirmation and not self._clock.get_remaining_wait():
            self._is_awaiting_confirmation = False
            self._log.log_event("clock not confirmed", logging.WARNING, effect="expiry counts only running time")
            self._reset_timers()

    def _detect_suspend(self) -> None:
        suspended_seconds = self._clock.get_suspended_seconds()
        if suspended_seconds - self._suspended_seconds >= MIN_SUSPEND_SECONDS:
            self._suspended_seconds, self._resumed_at = suspended_seconds, self._queues.timers.now()
            self._reset_timers()

    def _confirm_time(self, now: TimeInterval, peer: str | None) -> None:
        clock = self._clock
        was_confirmed, credit_before = clock.get_confirmed_time() is not None, clock.get_credit(0)
        clock.confirm_time(now, from_kernel=peer is None)
        if was_confirmed:
            return
        self._is_awaiting_confirmation = False
        self._log.log_event(
            "clock confirmed",
            source="kernel" if peer is None else f"peer {peer}",
            wall_clock_error_seconds=round((clock.get_wall_time() - now.earliest) / 1000),
            downtime_seconds=round((clock.get_credit(0) - credit_before) / 1000),
        )
        self._reset_timers()
        self._announce_time()

    def _reset_timers(self) -> None:
        """Recompute every timer that depends on an expiry deadline, a retry time or the confirmation of the time."""
        self._expiry.reset_timers()
        self._queues.scheduler.wake()
        for queue in self._queues.local_queues.values():
            queue.dispatcher.reset_delays()
            queue.wake_consumers()
        for transmission in self._queues.transmission_queues.values():
            transmission.wake_all_subqueues()
