"""Compares both directions of the Kafka bridge with plain confluent-kafka: `python -m benchmarks.interfaces.kafka`."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
import psutil
from confluent_kafka import Consumer, KafkaError, Producer

from benchmarks.bodies import KIB
from benchmarks.cluster import Cluster, format_address
from benchmarks.errors import BenchmarkError
from benchmarks.servers import TIMEOUT_SECONDS, find_free_port, run_subprocess, wait_until
from benchmarks.workspaces import CACHE_DIRECTORY, REPOSITORY_ROOT, Workspace, open_workspace
from qmgr.api.bridges import ListBridges
from qmgr.api.operating import Reload
from qmgr.bridges.kafka.headers import MESSAGE_ID

NETWORK: dict[str, Any] = {
    "nodes": {"HQ": {}},
    "systems": {"erp": {"node": "HQ"}, "web": {"node": "HQ"}},
    "classes": {"order": {}},
    "routes": [{"class": "order", "source": "web", "destination": "erp"}],
}
TARGET_RATE = 20_000
TARGET_RATIO = 0.7


@dataclass(frozen=True)
class BridgeMeasurement:
    """The throughput of a bridge in messages per second, and its CPU cost."""

    rate: float
    #: Seconds of CPU time per message.
    bridge_cpu: float
    node_cpu: float


def start_broker(workspace: Workspace) -> str:
    """Start a Kafka broker that runs until `workspace` closes, and return its address."""
    port = find_free_port()

    def run_broker_script(action: str) -> None:
        script = REPOSITORY_ROOT / "scripts" / "kafka-broker"
        run_subprocess([sys.executable, script, action, f"--port={port}", f"--data={workspace.directory / 'kafka'}"])

    workspace.stack.callback(run_broker_script, "kill")
    run_broker_script("start")
    return format_address(port)


def _measure_producer(broker: str, topic: str, count: int, key_count: int) -> float:
    """Return the records produced per second, with the bridge's guarantees and a header of the same size."""
    producer = Producer({"bootstrap.servers": broker, "enable.idempotence": True, "log_level": 0})
    wait_until(lambda: producer.list_topics(topic, TIMEOUT_SECONDS).topics[topic].partitions, f"the topic {topic}")
    delivery_errors: list[KafkaError | None] = []

    def record_delivery(error: KafkaError | None, _: object) -> None:
        delivery_errors.append(error)

    start_time = time.perf_counter()
    for number in range(count):
        key = b"k%d" % (number % key_count) if key_count else None
        producer.produce(
            topic, number.to_bytes(KIB), key, headers=[(MESSAGE_ID, bytes(36))], on_delivery=record_delivery
        )
        while number % 1000 == 0 and len(producer) > 50_000:
            producer.poll(0.01)
    if producer.flush(TIMEOUT_SECONDS) or any(delivery_errors):
        raise BenchmarkError(f"Kafka did not accept every record of {topic}.")
    return count / (time.perf_counter() - start_time)


def _iter_batches(broker: str, topic: str, count: int) -> Iterator[list[int]]:
    """Consume `count` records from `topic` and yield the sequence numbers of each batch."""
    settings = {"group.id": f"bench-{topic}", "auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 10}
    consumer = Consumer({"bootstrap.servers": broker, **settings})
    try:
        consumer.subscribe([topic])
        while count > 0:
            if not (records := consumer.consume(min(count, 2000), TIMEOUT_SECONDS)):
                raise BenchmarkError(f"{count:,} records are missing from {topic}.")
            count -= len(records)
            yield [int.from_bytes((record.value() or b"")[-8:]) for record in records]
    finally:
        consumer.close()


def _measure_consumer(broker: str, topic: str, count: int) -> float:
    """Return the records consumed per second after the first batch. Raises unless each record occurs once."""
    batches = _iter_batches(broker, topic, count)
    numbers = next(batches)
    first_batch_size, start_time, end_time = len(numbers), time.perf_counter(), 0.0
    for batch in batches:
        numbers += batch
        end_time = time.perf_counter()
    if sorted(numbers) != list(range(count)):
        raise BenchmarkError(f"Records of {topic} were lost or duplicated.")
    return (count - first_batch_size) / (end_time - start_time)


def _measure_bridge(
    cluster: Cluster, kafka_config: dict[str, Any], count: int, get_moved_count: Callable[[], int]
) -> BridgeMeasurement:
    """Add the bridge in `kafka_config` to the config, and time it from its first batch to its last."""

    def has_advanced(previous_count: int) -> bool:
        return get_moved_count() > previous_count

    client, node = cluster.get_client("HQ"), psutil.Process(cluster.get_pid("HQ"))
    cluster.write_config(NETWORK | {"kafka": kafka_config})
    client.call(Reload())
    wait_until(get_moved_count, "the bridge's first batch")
    processes = *node.children(), node
    cpu_before, start_time = [sum(process.cpu_times()[:2]) for process in processes], time.perf_counter()
    if not (remaining_count := count - get_moved_count()):
        raise BenchmarkError("The bridge finished before timing started. Increase --count.")
    while (moved_count := get_moved_count()) < count:
        wait_until(partial(has_advanced, moved_count), "the bridge to make progress", interval=0.05)
    seconds = time.perf_counter() - start_time
    cpu_per_message = [
        (sum(process.cpu_times()[:2]) - initial_cpu) / remaining_count
        for process, initial_cpu in zip(processes, cpu_before, strict=True)
    ]
    cluster.write_config(NETWORK)
    client.call(Reload())
    wait_until(lambda: not node.children() and not client.call(ListBridges()), "the bridge to exit")
    if get_moved_count() != count:
        raise BenchmarkError(f"The bridge moved {get_moved_count():,} messages of {count:,}.")
    return BridgeMeasurement(remaining_count / seconds, *cpu_per_message)


def _print_measurement(direction: str, measurement: BridgeMeasurement, baseline_rate: float) -> None:
    is_target_met = measurement.rate >= min(TARGET_RATE, TARGET_RATIO * baseline_rate)
    click.echo(
        f"{direction}: {measurement.rate:,.0f} messages/s, "
        f"{measurement.rate / baseline_rate:.0%} of confluent-kafka alone ({baseline_rate:,.0f}/s); "
        f"target {'met' if is_target_met else 'missed'}. "
        f"CPU per message: bridge {measurement.bridge_cpu * 1e6:.1f} µs, node {measurement.node_cpu * 1e6:.1f} µs"
    )


@click.command()
@click.option("--count", type=click.IntRange(20_000), default=200_000, show_default=True, help="Records of 1 KiB.")
@click.option("--keys", type=click.IntRange(0), default=0, help="Spread the records over this many keys.")
def main(count: int, keys: int) -> None:
    """Move records from a topic to an inbox and on to another topic, and check that each arrives once."""
    with open_workspace(CACHE_DIRECTORY / "interfaces") as workspace:
        broker, cluster = start_broker(workspace), Cluster(workspace, NETWORK)
        cluster.start("HQ")
        # The broker's JVM compiles its code during the first run.
        _measure_producer(broker, "warm", count // 2, keys)
        _measure_consumer(broker, "warm", count // 2)
        produce_rate, consume_rate = (
            _measure_producer(broker, "in", count, keys),
            _measure_consumer(broker, "in", count),
        )
        source = {"sources": {"in": {"brokers": [broker], "topic": "in", "system": "web", "class": "order"}}}
        _print_measurement(
            "Source", _measure_bridge(cluster, source, count, lambda: cluster.get_depth("HQ", "erp")), consume_rate
        )
        destination = {"destinations": {"out": {"brokers": [broker], "topic": "out", "system": "erp"}}}
        _print_measurement(
            "Destination",
            _measure_bridge(cluster, destination, count, lambda: count - cluster.get_depth("HQ", "erp")),
            produce_rate,
        )
        _measure_consumer(broker, "out", count)


if __name__ == "__main__":
    main()
