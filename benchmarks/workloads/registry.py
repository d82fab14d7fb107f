"""The registry of workloads by name, with the limits on their message counts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.report.results import Metric
from benchmarks.systems.driver import Pair
from benchmarks.systems.java_clients import JMS_LOAD, PERF_TEST, LoadProgram
from benchmarks.systems.registry import ONE_KEY_SYSTEMS, OPTIONS, QMGR, SLOW_SYNC_SYSTEM, SYSTEMS, System
from benchmarks.workloads import amqp, metrics, pairs
from benchmarks.workloads.backlog import measure_backlog
from benchmarks.workloads.disk import DISK, measure_append_rate, measure_sync_time
from benchmarks.workloads.failover import measure_failover
from benchmarks.workloads.fan_out import measure_fan_out
from benchmarks.workloads.files import measure_files
from benchmarks.workloads.hub import measure_hub
from benchmarks.workloads.metrics import Measurement
from benchmarks.workloads.rows import measure_rows
from benchmarks.workloads.slow_link import measure_slow_link
from benchmarks.workloads.slow_sync import measure_delayed_sync_time, measure_slow_sync_callers


@dataclass(frozen=True)
class PairStep:
    """A step that runs on pairs, with a message count calibrated between `min_count` and `max_count`."""

    measure: Callable[[Pair, int], Measurement]
    min_count: int
    max_count: int
    variants: tuple[System, ...] = ()
    """The variants of qmgr on which the step runs. If there are none, it runs on every selected system."""
    load_program: LoadProgram | None = None
    """The step's Java client. The step then runs only on systems that list it, after a longer warm-up."""
    is_replicated: bool = False
    """Whether the step runs on the `replicated` configuration of each selected system that has one."""


@dataclass(frozen=True)
class StandaloneStep:
    """A step that runs for one system and starts its servers in a new workspace for each run."""

    measure: Callable[..., Measurement]
    """Takes the workspace and, if `is_timed`, the duration of the run in seconds."""
    system: str = QMGR
    is_timed: bool = False


def _create_perf_test_step(metric: Metric, **options: Any) -> PairStep:
    return PairStep(partial(amqp.measure_perf_test, metric=metric, **options), 3200, 5_000_000, load_program=PERF_TEST)


def _create_jms_step(metric: Metric, **options: Any) -> PairStep:
    return PairStep(partial(amqp.measure_jms, metric=metric, **options), 1600, 5_000_000, load_program=JMS_LOAD)


def _create_failover_step(metric: Metric, *, freeze: bool) -> PairStep:
    return PairStep(partial(measure_failover, metric=metric, freeze=freeze), 10_000, 10_000, is_replicated=True)


STREAM = PairStep(pairs.measure_stream, 2000, 5_000_000)
_DISK_APPEND = StandaloneStep(measure_append_rate, DISK, is_timed=True)
_SYNC_TIME = StandaloneStep(measure_sync_time, DISK)

WORKLOADS: dict[str, tuple[PairStep | StandaloneStep, ...]] = {
    "W1": (STREAM, _DISK_APPEND),
    "W2": (PairStep(pairs.measure_drain, 2000, 3_000_000), _DISK_APPEND),
    "W3": (PairStep(pairs.measure_latency, 100, 10_000), _SYNC_TIME),
    "W4": (PairStep(pairs.measure_large_messages, 16, 4000), _DISK_APPEND),
    "W5": (
        PairStep(partial(pairs.measure_callers, 1, metrics.ONE_CALLER), 200, 200_000),
        PairStep(partial(pairs.measure_callers, pairs.CALLER_COUNT, metrics.MANY_CALLERS), 1280, 1_000_000),
        _SYNC_TIME,
    ),
    "W6": (
        PairStep(partial(measure_slow_link, documents=False), 5000, 5000),
        PairStep(partial(measure_slow_link, documents=True), 4000, 4000),
    ),
    "W7": (StandaloneStep(measure_hub),),
    "W8": (StandaloneStep(measure_fan_out),),
    "W9": (PairStep(pairs.measure_mixed_stream, 2000, 5_000_000),),
    "W10": (PairStep(pairs.measure_unbatched_drain, 2000, 1_000_000),),
    "W11": (PairStep(partial(pairs.measure_stream, metric=metrics.ONE_KEY), 500, 5_000_000, ONE_KEY_SYSTEMS),),
    "W12": (
        _create_perf_test_step(metrics.AMQP_STREAM, producer_count=1, max_unconfirmed=1000, ack_interval=250),
        _create_perf_test_step(metrics.AMQP_PRODUCERS, producer_count=64, max_unconfirmed=1, ack_interval=50),
    ),
    "W13": (
        _create_jms_step(metrics.JMS_ASYNC, max_unconfirmed=1000),
        _create_jms_step(metrics.JMS_SENDERS, sender_count=16),
        _create_jms_step(metrics.JMS_TRANSACTIONS, transaction_size=100),
    ),
    "W14": (
        PairStep(partial(pairs.measure_mixed_stream, metric=metrics.REPLICATED), 2000, 5_000_000, is_replicated=True),
    ),
    "W15": (
        _create_failover_step(metrics.FAILOVER_KILL, freeze=False),
        _create_failover_step(metrics.FAILOVER_FREEZE, freeze=True),
    ),
    "W16": (
        StandaloneStep(measure_files, is_timed=True),
        StandaloneStep(partial(measure_rows, kind="postgresql", metric=metrics.ROWS_POSTGRES), is_timed=True),
        StandaloneStep(partial(measure_rows, kind="sqlite", metric=metrics.ROWS_SQLITE), is_timed=True),
    ),
    "trickle": (PairStep(pairs.measure_trickle, 100, 20_000),),
    "slow-sync": (
        PairStep(measure_slow_sync_callers, 1280, 1_000_000, (SLOW_SYNC_SYSTEM,)),
        StandaloneStep(measure_delayed_sync_time, DISK),
        _SYNC_TIME,
    ),
    "options": (replace(STREAM, variants=(SYSTEMS[QMGR], *OPTIONS)),),
    "backlog": (StandaloneStep(measure_backlog),),
}

LONG_WORKLOADS = frozenset({"W6", "W7", "backlog"})
"""These workloads take up to a minute per run, so `--long-runs` sets their number of runs."""
