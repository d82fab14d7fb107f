"""The workloads that run on any pair of nodes over a direct link."""

import statistics
import time
from collections.abc import Sequence

from benchmarks.bodies import MIB, Load
from benchmarks.report.results import Metric
from benchmarks.servers import wait_until
from benchmarks.systems.driver import Pair
from benchmarks.transfer import SendMode, consume_load, prepare_pair, produce_load, transfer_load
from benchmarks.workloads import metrics
from benchmarks.workloads.metrics import Measurement

CALLER_COUNT = 64
# Putting messages one at a time takes many times as long as draining them.
_MAX_UNBATCHED_PUT_COUNT = 100_000


def measure_stream(pair: Pair, count: int, metric: Metric = metrics.STREAM) -> Measurement:
    """W1 and W11: measure the end-to-end throughput of `count` pipelined messages."""
    return _measure_transfer(pair, Load(count, partition_count=pair.partition_count), metric)


def measure_mixed_stream(pair: Pair, count: int, metric: Metric = metrics.MIXED_STREAM) -> Measurement:
    """W9 and W14: measure the end-to-end throughput of `count` pipelined messages that vary in size and attributes."""
    return _measure_transfer(pair, Load(count, mixed=True), metric)


def _measure_transfer(pair: Pair, load: Load, metric: Metric) -> Measurement:
    producer_result, consumer_result = transfer_load(pair, load)
    seconds = consumer_result.end_time - producer_result.start_time
    return Measurement({metric: load.count / seconds}, load.count, seconds)


def measure_drain(pair: Pair, count: int) -> Measurement:
    """W2: measure the transfer rate of a backlog of `count` pipelined messages."""
    return _measure_backlog_transfer(pair, Load(count), SendMode.STREAM, metrics.DRAIN)


def measure_unbatched_drain(pair: Pair, count: int) -> Measurement:
    """W10: measure the transfer rate of up to `count` messages of W9 that were put one at a time."""
    # Without `stores_batches`, the stored records do not depend on `mode`, so the fastest mode fills the queue.
    mode = SendMode.STREAM
    if pair.stores_batches:
        mode, count = SendMode.BLOCKING, min(count, _MAX_UNBATCHED_PUT_COUNT)
    load = Load(count, partition_count=CALLER_COUNT, mixed=True)
    return _measure_backlog_transfer(pair, load, mode, metrics.UNBATCHED_DRAIN)


def _measure_backlog_transfer(pair: Pair, load: Load, fill_mode: SendMode, metric: Metric) -> Measurement:
    prepare_pair(pair, load)
    produce_load(pair.client, load, mode=fill_mode)
    start_time = time.monotonic()
    pair.start_link()
    wait_until(lambda: pair.get_depth() >= load.count, "the backlog to reach B", interval=0.02)
    seconds = time.monotonic() - start_time
    consume_load(pair.client, load, pair.get_depth)
    return Measurement({metric: load.count / seconds}, load.count, seconds)


def measure_latency(pair: Pair, count: int) -> Measurement:
    """W3: measure the latency from put to delivery, with one message in flight."""
    producer_result, consumer_result = transfer_load(pair, Load(count), SendMode.PING_PONG)
    median, p99 = _compute_percentiles_ms(consumer_result.latencies)
    return Measurement(
        {metrics.LATENCY_P50: median, metrics.LATENCY_P99: p99},
        count,
        consumer_result.end_time - producer_result.start_time,
    )


def measure_trickle(pair: Pair, count: int) -> Measurement:
    """Measure the latency from put to delivery while one caller puts at a steady rate."""
    producer_result, consumer_result = transfer_load(pair, Load(count), SendMode.TRICKLE)
    median, p99 = _compute_percentiles_ms(consumer_result.latencies)
    seconds = producer_result.end_time - producer_result.start_time
    values = {metrics.TRICKLE_P50: median, metrics.TRICKLE_P99: p99, metrics.TRICKLE_RATE: count / seconds}
    return Measurement(values, count, seconds)


def _compute_percentiles_ms(seconds: Sequence[float]) -> tuple[float, float]:
    """Return the median and the 99th percentile of `seconds`, in milliseconds."""
    percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
    return percentiles[49] * 1000, percentiles[98] * 1000


def measure_large_messages(pair: Pair, count: int) -> Measurement:
    """W4: measure the throughput of `count` messages of 1 MiB."""
    producer_result, consumer_result = transfer_load(pair, Load(count, size=MIB))
    seconds = consumer_result.end_time - producer_result.start_time
    return Measurement({metrics.LARGE: consumer_result.byte_count / MIB / seconds}, count, seconds)


def measure_callers(caller_count: int, metric: Metric, pair: Pair, count: int) -> Measurement:
    """W5: measure the put rate of `caller_count` connections that each wait for every confirmation."""
    producer_result, _ = transfer_load(pair, Load(count, partition_count=caller_count), SendMode.BLOCKING)
    seconds = producer_result.end_time - producer_result.start_time
    return Measurement({metric: count / seconds}, count, seconds)
