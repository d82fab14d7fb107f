"""Runs a producer on node A and a consumer on node B. Every workload is built from these operations."""

import time
from collections.abc import Callable, Iterator
from ctypes import c_int64
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from multiprocessing.synchronize import Semaphore

from benchmarks.bodies import BODY_HEADER, BodyGenerator, DeliveryChecker, Load
from benchmarks.errors import BenchmarkError
from benchmarks.servers import wait_until
from benchmarks.systems.driver import LARGE_BODY_BYTES, Client, Pair
from benchmarks.workers import PROCESS_CONTEXT, Worker, wait_for_workers

# Sent before timing starts, so that a run starts with the link up and the consumer attached.
# The warm-up message is the only one whose body is just a header.
_WARM_UP_PARTITION = 0xFFFF
# Lets the ack of one message reach the disk before the next put.
_PING_PONG_DELAY_SECONDS = 0.002
# Shorter than the 2 ms without a new batch that end the linger of a qmgr channel.
TRICKLE_INTERVAL_SECONDS = 0.0015


class SendMode(Enum):
    """How the producer schedules its puts."""

    STREAM = auto()
    """One non-blocking call per message, limited by a window of unconfirmed messages."""
    BLOCKING = auto()
    """One caller per partition, which blocks until each put is confirmed."""
    PING_PONG = auto()
    """A message is put only after the previous one has been consumed."""
    TRICKLE = auto()
    """One blocking caller starts a put every `TRICKLE_INTERVAL_SECONDS`, whether or not the last has been consumed."""


@dataclass(frozen=True)
class ProducerResult:
    """The monotonic times at which a producer started and finished."""

    start_time: float
    end_time: float
    """When the last put was confirmed."""


@dataclass(frozen=True)
class ConsumerResult:
    """The monotonic time of a consumer's last message, and the total size of the bodies."""

    end_time: float
    byte_count: int
    latencies: list[float]
    """Seconds from put to delivery for each message. Recorded only in the modes `PING_PONG` and `TRICKLE`."""


def prepare_pair(pair: Pair, load: Load, port: int | None = None) -> None:
    """Stop the link and set up `pair` for `load`. `port` overrides the port to which A connects."""
    pair.prepare(load.size, port or pair.link_port, mixed=load.mixed)


def transfer_load(
    pair: Pair, load: Load, mode: SendMode = SendMode.STREAM, port: int | None = None
) -> tuple[ProducerResult, ConsumerResult]:
    """Put `load` on A while consuming it from B.

    `port` overrides the port to which A connects. Raises `BenchmarkError` unless each message arrives once, in order
    and unchanged.
    """
    prepare_pair(pair, load, port)
    pair.start_link()
    arrival_semaphore, missing_count = PROCESS_CONTEXT.Semaphore(0), PROCESS_CONTEXT.RawValue(c_int64, load.count)
    with (
        Worker("consumer", partial(_consume, pair.client, load, mode, arrival_semaphore, missing_count)) as consumer,
        Worker("producer", partial(_produce, pair.client, load, mode, arrival_semaphore)) as producer,
    ):
        wait_for_workers([producer, consumer], partial(_format_progress, load, missing_count))
    _wait_until_empty(pair.get_depth)
    return producer.result, consumer.result


def produce_load(
    client: Client, load: Load, indexes: range | None = None, mode: SendMode = SendMode.STREAM
) -> ProducerResult:
    """Put `load`, or only its messages at `indexes`, on A without running a consumer."""
    with Worker("producer", partial(_produce, client, load, mode, None, indexes)) as producer:
        wait_for_workers([producer], lambda: "some puts are unconfirmed", timeout=300)
    return producer.result


def consume_load(client: Client, load: Load, get_depth: Callable[[], int]) -> None:
    """Consume `load` from B with the checks of `transfer_load`. `get_depth` returns the depth of B's queue."""
    missing_count = PROCESS_CONTEXT.RawValue(c_int64, load.count)
    with Worker("consumer", partial(_consume, client, load, SendMode.STREAM, None, missing_count)) as consumer:
        wait_for_workers([consumer], partial(_format_progress, load, missing_count))
    _wait_until_empty(get_depth)


def get_window_size(load: Load) -> int:
    """Return the maximum number of unconfirmed messages for `load`."""
    return 16 if load.size >= LARGE_BODY_BYTES else 1000


def _format_progress(load: Load, missing_count: c_int64) -> str:
    return f"{missing_count.value:,} of {load.count:,} messages have not arrived"


def _wait_until_empty(get_depth: Callable[[], int]) -> None:
    wait_until(lambda: get_depth() == 0, "B to be empty after the last message: one may have been duplicated")


def _produce(
    client: Client, load: Load, mode: SendMode, arrival_semaphore: Semaphore | None, indexes: range | None = None
) -> ProducerResult:
    generator = BodyGenerator(load)
    if arrival_semaphore:
        client.put_blocking([iter([BODY_HEADER.pack(_WARM_UP_PARTITION, 0, time.monotonic())])])
        arrival_semaphore.acquire()
    if mode is SendMode.STREAM:
        client.put_pipelined(generator.iter_bodies(indexes), get_window_size(load))
        return ProducerResult(generator.start_time, time.monotonic())
    if mode is SendMode.BLOCKING:
        client.put_blocking(
            [generator.iter_bodies(load.get_partition_indexes(partition)) for partition in range(load.partition_count)]
        )
    elif mode is SendMode.TRICKLE:
        client.put_blocking([_iter_at_interval(generator.iter_bodies())])
    else:
        assert arrival_semaphore
        client.put_blocking([_iter_after_arrival(generator.iter_bodies(), arrival_semaphore)])
    return ProducerResult(generator.start_time, generator.end_time)


def _iter_after_arrival(bodies: Iterator[bytes], arrival_semaphore: Semaphore) -> Iterator[bytes]:
    for body in bodies:
        yield body
        arrival_semaphore.acquire()
        time.sleep(_PING_PONG_DELAY_SECONDS)


def _iter_at_interval(bodies: Iterator[bytes]) -> Iterator[bytes]:
    """Yield `bodies` at a fixed interval. A late put delays the later ones, instead of causing a burst."""
    start_time = time.monotonic()
    for body in bodies:
        yield body
        start_time = max(start_time + TRICKLE_INTERVAL_SECONDS, now := time.monotonic())
        time.sleep(start_time - now)


def _consume(
    client: Client, load: Load, mode: SendMode, arrival_semaphore: Semaphore | None, missing_count: c_int64
) -> ConsumerResult:
    checker = DeliveryChecker(load)
    is_ping_pong = mode is SendMode.PING_PONG
    records_latency = is_ping_pong or mode is SendMode.TRICKLE
    latencies: list[float] = []
    end_time = 0.0

    def handle_body(body: bytes) -> bool:
        nonlocal end_time
        if len(body) == BODY_HEADER.size and arrival_semaphore:
            arrival_semaphore.release()
            return False
        put_time = checker.check_body(body)
        missing_count.value = checker.missing_count
        if records_latency:
            latencies.append(time.monotonic() - put_time)
        if is_ping_pong and arrival_semaphore:
            arrival_semaphore.release()
        if checker.missing_count and not checker.first_error:
            return False
        end_time = time.monotonic()
        return True

    client.consume(handle_body, prefetch=8 if is_ping_pong else 2 * get_window_size(load))
    if checker.first_error:
        raise BenchmarkError(checker.first_error)
    return ConsumerResult(end_time, checker.byte_count, latencies)
