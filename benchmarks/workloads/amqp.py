"""W12 and W13: Java clients produce to and consume from one node, which is B of a pair whose link is stopped."""

import math

from benchmarks.bodies import KIB
from benchmarks.errors import BenchmarkError
from benchmarks.report.results import Metric
from benchmarks.servers import wait_until
from benchmarks.systems.driver import Pair
from benchmarks.systems.java_clients import JMS_LOAD, PERF_TEST, LoadProgram
from benchmarks.workloads.metrics import Measurement


def measure_perf_test(
    pair: Pair, count: int, *, metric: Metric, producer_count: int, max_unconfirmed: int, ack_interval: int
) -> Measurement:
    """W12: measure the throughput of at least `count` messages from PerfTest's producers to its consumer."""
    # The consumer acks only after a whole interval, so a remainder would stay in the queue.
    count_per_producer = math.ceil(count / producer_count / ack_interval) * ack_interval
    return _measure_load(pair, metric, PERF_TEST, producer_count, count_per_producer, max_unconfirmed, ack_interval)


def measure_jms(
    pair: Pair,
    count: int,
    *,
    metric: Metric,
    sender_count: int = 1,
    max_unconfirmed: int = 1,
    transaction_size: int = 0,
) -> Measurement:
    """W13: measure the throughput of at least `count` messages from JMS senders to one consumer."""
    count_per_sender = math.ceil(count / sender_count)
    return _measure_load(pair, metric, JMS_LOAD, sender_count, count_per_sender, max_unconfirmed, transaction_size)


def _measure_load(
    pair: Pair, metric: Metric, program: LoadProgram, producer_count: int, count_per_producer: int, *options: int
) -> Measurement:
    if pair.java_clients is None:
        raise BenchmarkError(f"{metric.key} needs a system that serves AMQP.")
    pair.prepare(KIB, pair.link_port)
    seconds = pair.java_clients.run_load(program, producer_count, count_per_producer, *options)
    wait_until(lambda: not pair.get_depth(), "every message to be acked")
    count = producer_count * count_per_producer
    return Measurement({metric: count / seconds}, count, seconds)
