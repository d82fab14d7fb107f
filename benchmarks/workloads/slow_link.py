"""W6: the utilization of a link with low bandwidth and high latency."""

from benchmarks.bodies import Load
from benchmarks.link_proxy import open_slow_link
from benchmarks.systems.driver import Pair
from benchmarks.transfer import transfer_load
from benchmarks.workloads import metrics
from benchmarks.workloads.metrics import Measurement

ROUND_TRIP_SECONDS = 0.2
BYTES_PER_SECOND = 10_000_000 / 8


def measure_slow_link(pair: Pair, count: int, *, documents: bool) -> Measurement:
    """Measure body throughput as a percentage of the link's bandwidth, with JSON `documents` or random bytes."""
    # Compressed documents transfer several times faster, so more are needed for the same duration.
    load = Load(count * 4 if documents and pair.compresses else count, documents=documents)
    with open_slow_link(pair.link_port, ROUND_TRIP_SECONDS / 2, BYTES_PER_SECOND) as port:
        producer_result, consumer_result = transfer_load(pair, load, port=port)
        pair.prepare(load.size, pair.link_port)
    seconds = consumer_result.end_time - producer_result.start_time
    metric = metrics.LINK_JSON if documents else metrics.LINK_RANDOM
    return Measurement({metric: 100 * consumer_result.byte_count / seconds / BYTES_PER_SECOND}, load.count, seconds)
