"""Backlog workloads that run only on qmgr."""

import time

from benchmarks.bodies import Load
from benchmarks.errors import BenchmarkError
from benchmarks.systems.qmgr import QmgrPair
from benchmarks.transfer import consume_load, produce_load
from benchmarks.workloads import metrics
from benchmarks.workloads.metrics import Measurement
from benchmarks.workspaces import Workspace


def measure_backlog(workspace: Workspace, backlog_size: int = 1_000_000) -> Measurement:
    """Measure a node's memory, startup time and put rate with `backlog_size` messages queued."""
    pair = QmgrPair(workspace)
    cluster = pair.cluster
    sample_count = backlog_size // 10
    load = Load(backlog_size + sample_count)
    pair.prepare(load.size, pair.link_port)

    def measure_put_rate(indexes: range) -> float:
        producer_result = produce_load(pair.client, load, indexes)
        return len(indexes) / (producer_result.end_time - producer_result.start_time)

    empty_rate = measure_put_rate(range(sample_count))
    measure_put_rate(range(sample_count, backlog_size))
    filled_mib = cluster.get_anonymous_mib("A")
    cluster.stop("A")
    start_time = time.monotonic()
    cluster.start("A")
    depth = cluster.get_depth("A", "B")
    startup_seconds = time.monotonic() - start_time
    if depth != backlog_size:
        raise BenchmarkError(f"Wrong depth after a restart: {depth:,}, expected {backlog_size:,}.")
    full_rate = measure_put_rate(range(backlog_size, load.count))
    values = {
        metrics.BACKLOG_MEMORY: max(filled_mib, cluster.get_anonymous_mib("A")),
        metrics.BACKLOG_START: startup_seconds,
        metrics.EMPTY_PUTS: empty_rate,
        metrics.BACKLOG_PUTS: full_rate,
    }
    pair.start_link()
    consume_load(pair.client, load, pair.get_depth)
    return Measurement(values, backlog_size)
