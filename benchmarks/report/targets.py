"""Defines the performance targets and evaluates qmgr's results against them."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.bodies import KIB, MIB
from benchmarks.report.results import Metric, Results, Verdict
from benchmarks.systems.registry import ONE_KEY_SYSTEMS, OPTIONS, QMGR, QMGR_HA, SLOW_SYNC_SYSTEM
from benchmarks.workloads import metrics
from benchmarks.workloads.disk import DISK

DISK_LIMIT_FRACTION = 0.85
"""The fraction of the `DISK_APPEND` throughput that counts as the disk's limit."""

BaselineGetter = Callable[[Results, Metric], tuple[str, float] | None]
"""Returns the name and value of the baseline for a metric, or None if the run did not measure it."""


@dataclass(frozen=True)
class Target:
    """A required ratio between a system's value of `metric` and a baseline."""

    metric: Metric
    ratio: float
    """The minimum ratio to the baseline, or the maximum if lower is better."""
    get_baseline: BaselineGetter
    system: str = QMGR
    disk_bytes: int = 0
    """If the disk's limit also meets the target, the bytes that the nodes must write per unit of `metric`."""


def _use_best_peer(*, syncs: bool) -> BaselineGetter:
    def get_baseline(results: Results, metric: Metric) -> tuple[str, float] | None:
        for series in results.group_by_metric()[metric]:
            system_info = results.systems[series.system]
            if system_info.peer and system_info.syncs == syncs:
                return results.format_label(series.system), series.median
        return None

    return get_baseline


def _use_measurement(name: str, metric: Metric) -> BaselineGetter:
    def get_baseline(results: Results, _: Metric) -> tuple[str, float] | None:
        series = results.find_series(metric, QMGR)
        return (name, series.median) if series else None

    return get_baseline


def _use_constant(value: float, name: str = "a fixed figure") -> BaselineGetter:
    return lambda results, metric: (name, value)


_BEST_SYNC_PEER, _BEST_NO_SYNC_PEER = _use_best_peer(syncs=True), _use_best_peer(syncs=False)
_PLAIN_STREAM = _use_measurement("plain W1", metrics.STREAM)

TARGETS = (
    # In a stream, both nodes write each body to the one disk. In a drain, only B does.
    Target(metrics.STREAM, 12, _BEST_SYNC_PEER, disk_bytes=2 * KIB),
    Target(metrics.STREAM, 4, _BEST_NO_SYNC_PEER, disk_bytes=2 * KIB),
    Target(metrics.DRAIN, 15, _BEST_SYNC_PEER, disk_bytes=KIB),
    Target(metrics.LATENCY_P50, 0.85, _BEST_SYNC_PEER),
    Target(metrics.LATENCY_P99, 0.85, _BEST_SYNC_PEER),
    Target(metrics.LARGE, 1.5, _BEST_SYNC_PEER, disk_bytes=2 * MIB),
    Target(metrics.ONE_CALLER, 1.5, _BEST_SYNC_PEER),
    Target(metrics.MANY_CALLERS, 3, _BEST_SYNC_PEER),
    Target(metrics.LINK_RANDOM, 0.9, _use_constant(100, "the link")),
    Target(metrics.LINK_JSON, 3, _use_constant(100, "the link")),
    Target(metrics.HUB_TIME, 1, _use_constant(15)),
    Target(metrics.HUB_MEMORY, 1, _use_constant(250)),
    Target(metrics.HUB_IDLE, 1, _use_constant(3)),
    Target(metrics.FAN_OUT_300_TIME, 3, _use_measurement("one destination", metrics.FAN_OUT_1_TIME)),
    Target(metrics.FAN_OUT_300_DISK, 1.2, _use_measurement("one destination", metrics.FAN_OUT_1_DISK)),
    Target(metrics.MIXED_STREAM, 5, _BEST_SYNC_PEER),
    Target(metrics.UNBATCHED_DRAIN, 3, _BEST_SYNC_PEER),
    *(Target(metrics.ONE_KEY, 1, _use_constant(20_000), system.name) for system in ONE_KEY_SYSTEMS),
    Target(metrics.AMQP_STREAM, 3, _BEST_SYNC_PEER),
    Target(metrics.AMQP_STREAM, 2, _BEST_NO_SYNC_PEER),
    Target(metrics.AMQP_PRODUCERS, 3, _BEST_SYNC_PEER),
    Target(metrics.AMQP_PRODUCERS, 2, _BEST_NO_SYNC_PEER),
    Target(metrics.JMS_ASYNC, 2, _BEST_SYNC_PEER),
    Target(metrics.JMS_SENDERS, 2, _BEST_SYNC_PEER),
    Target(metrics.JMS_TRANSACTIONS, 2, _BEST_SYNC_PEER),
    Target(metrics.REPLICATED, 3, _BEST_SYNC_PEER, QMGR_HA.name),
    Target(metrics.FAILOVER_KILL, 1, _use_constant(2), QMGR_HA.name),
    Target(metrics.FAILOVER_KILL, 1, _BEST_SYNC_PEER, QMGR_HA.name),
    Target(metrics.FAILOVER_FREEZE, 1, _use_constant(10), QMGR_HA.name),
    Target(metrics.FAILOVER_FREEZE, 1, _BEST_SYNC_PEER, QMGR_HA.name),
    Target(metrics.FILES, 1, _use_constant(2000)),
    Target(metrics.ROWS_POSTGRES, 1, _use_constant(20_000)),
    Target(metrics.ROWS_SQLITE, 1, _use_constant(20_000)),
    Target(metrics.SLOW_SYNC_CALLERS, 1, _use_constant(8000), SLOW_SYNC_SYSTEM.name),
    Target(metrics.BACKLOG_MEMORY, 1, _use_constant(100)),
    Target(metrics.BACKLOG_START, 1, _use_constant(2)),
    # The target is "no slower", with a tolerance for the 10% variation between identical runs.
    Target(metrics.BACKLOG_PUTS, 0.9, _use_measurement("none waiting", metrics.EMPTY_PUTS)),
    *(
        Target(metrics.STREAM, 0.8 if system.name.endswith("publish") else 0.5, _PLAIN_STREAM, system.name)
        for system in OPTIONS
    ),
)


def evaluate_targets(results: Results) -> list[Verdict]:
    """Return a verdict for each target whose metric and baseline are both in `results`."""
    verdicts = []
    for target in TARGETS:
        series = results.find_series(target.metric, target.system)
        if series and (baseline := target.get_baseline(results, target.metric)):
            baseline_name, reference = baseline
            ratio = series.median / reference
            is_ratio_met = ratio <= target.ratio if target.metric.lower_is_better else ratio >= target.ratio
            disk_limit = _compute_disk_limit(results, target)
            verdicts.append(
                Verdict(
                    figure=target.metric,
                    system=target.system,
                    value=series.median,
                    against=baseline_name,
                    reference=reference,
                    ratio=ratio,
                    target=target.ratio,
                    met=is_ratio_met or (disk_limit is not None and series.median >= disk_limit),
                    disk_limit=disk_limit,
                )
            )
    return verdicts


def _compute_disk_limit(results: Results, target: Target) -> float | None:
    """Return the disk's limit in the unit of the target's metric, or None if it does not apply or was not measured."""
    series = results.find_series(metrics.DISK_APPEND, DISK)
    return DISK_LIMIT_FRACTION * series.median * MIB / target.disk_bytes if series and target.disk_bytes else None
