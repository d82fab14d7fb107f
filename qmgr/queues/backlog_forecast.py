"""Reports how much of its quota each peer's backlog takes, and when it will reach that quota.

The growth rate is the backlog's size divided by the age of its oldest message. For a peer that is offline this is the
average over the outage, and it needs no samples, so it survives a restart.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from qmgr.api.metrics import MetricFamily, build_metric_family
from qmgr.api.reports import Problem
from qmgr.config.units import format_duration, format_size
from qmgr.queues.backlog_quota import BacklogSizes
from qmgr.queues.registry import QueueRegistry

#: A backlog is a problem from this fraction of its quota, or when it will reach the quota within `WARNING_SECONDS`.
WARNING_RATIO: Final = 0.5
WARNING_SECONDS: Final = 24 * 3600
#: Below this backlog age, the growth rate reflects a burst, so `seconds_left` is not estimated.
MIN_AGE_SECONDS: Final = 600


@dataclass(frozen=True, slots=True)
class BacklogForecast:
    """The size on disk of one peer's backlog, its quota, and the estimated time until it reaches that quota."""

    peer: str
    size_bytes: int
    quota_bytes: int
    #: Until the quota is reached, if nothing is sent. None if the backlog is too recent to extrapolate.
    seconds_left: float | None

    @property
    def quota_ratio(self) -> float:
        """The fraction of the quota that is in use."""
        return self.size_bytes / max(self.quota_bytes, 1)


def forecast_backlogs(queues: QueueRegistry) -> Iterator[BacklogForecast]:
    """Yield a forecast for each peer that has messages waiting."""
    queues.store.capacity.measure_usage()
    sizes = BacklogSizes(queues)
    for peer, queue in queues.transmission_queues.items():
        oldest_stored_at = queue.get_oldest_stored_at()
        if oldest_stored_at is None:
            continue
        size_bytes = max(sizes.get_disk_bytes(queue.get_backlog()[0]), 1)
        quota_bytes = sizes.get_quota_bytes(size_bytes)
        age = queues.store.clock.get_age_seconds(oldest_stored_at)
        seconds_left = age * max(quota_bytes - size_bytes, 0) / size_bytes if age >= MIN_AGE_SECONDS else None
        yield BacklogForecast(peer, size_bytes, quota_bytes, seconds_left)


def get_backlog_problems(queues: QueueRegistry) -> Iterator[Problem]:
    """Yield a problem for each backlog that is approaching its quota, the largest first."""
    for forecast in sorted(forecast_backlogs(queues), key=lambda forecast: -forecast.size_bytes):
        seconds_left = forecast.seconds_left
        is_urgent = seconds_left is not None and seconds_left < WARNING_SECONDS
        if forecast.quota_ratio < WARNING_RATIO and not is_urgent:
            continue
        rejection_period = "at the quota"
        if forecast.quota_ratio >= 1:
            rejection_period = "until it shrinks"
        elif seconds_left is not None:
            rejection_period += f", in about {format_duration(max(round(seconds_left), 1))} at its average growth rate"
        yield Problem(
            "backlog",
            f"The backlog for {forecast.peer} takes {format_size(forecast.size_bytes)}, {forecast.quota_ratio:.0%} of "
            f"its quota of {format_size(forecast.quota_bytes)}. Every put or publish that includes {forecast.peer} is "
            f"refused {rejection_period}. Reconnect {forecast.peer}, add space, or delete messages that it no longer "
            "needs.",
        )


def get_backlog_metrics(queues: QueueRegistry) -> Iterator[MetricFamily]:
    """Yield the quota usage and the estimated time left of each peer's backlog."""
    forecasts = list(forecast_backlogs(queues))
    yield build_metric_family(
        "qmgr_backlog_quota_ratio",
        "The size on disk of a peer's backlog, divided by its quota. At 1, puts that include the peer are refused.",
        (({"peer": forecast.peer}, forecast.quota_ratio) for forecast in forecasts),
    )
    yield build_metric_family(
        "qmgr_backlog_time_left_seconds",
        "Time until a peer's backlog reaches its quota, at its average growth rate and if nothing is sent.",
        (({"peer": forecast.peer}, forecast.seconds_left) for forecast in forecasts),
    )
