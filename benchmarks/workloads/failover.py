"""W15: how long puts go unconfirmed after the leader of a replica set is killed or frozen."""

import time
from collections.abc import Iterator
from ctypes import c_double, c_int64
from dataclasses import dataclass
from functools import partial
from itertools import islice

from benchmarks.bodies import BODY_HEADER, BodyGenerator, DeliveryChecker, Load
from benchmarks.errors import BenchmarkError
from benchmarks.report.results import Metric
from benchmarks.servers import wait_until
from benchmarks.systems.driver import Client, FailoverClient, Pair, ReplicaSet
from benchmarks.transfer import prepare_pair
from benchmarks.workers import PROCESS_CONTEXT, Worker, wait_for_workers
from benchmarks.workloads.metrics import Measurement

#: The number of messages that the producer puts before it waits for their confirmations.
GROUP_SIZE = 100
#: The producer stops after the failover, so this count is never reached.
_LOAD = Load(1 << 32, mixed=True)


@dataclass(frozen=True)
class _Outage:
    seconds: float
    message_count: int


def measure_failover(pair: Pair, count: int, *, metric: Metric, freeze: bool) -> Measurement:
    """Kill or `freeze` the leader once `count` messages are confirmed, and measure the time until puts succeed again.

    The time ends when a whole group that was started after the fault is confirmed. The leader is then restarted.
    Raises `BenchmarkError` unless every message arrives.
    """
    assert isinstance(pair, ReplicaSet)
    prepare_pair(pair, _LOAD)
    pair.wait_until_replicated()
    leader_index = pair.find_leader()
    leader = pair.servers[leader_index]
    fault_time, confirmed_count = PROCESS_CONTEXT.RawValue(c_double, 0), PROCESS_CONTEXT.RawValue(c_int64, 0)
    job = partial(_put_until_recovered, pair.get_failover_client(leader_index), fault_time, confirmed_count)
    with Worker("producer", job) as producer:
        wait_until(lambda: confirmed_count.value >= count or producer.pipe.poll(), "the first messages to be confirmed")
        signal_time = time.monotonic()
        if freeze:
            leader.freeze()
        else:
            leader.kill()
        fault_time.value = signal_time
        wait_for_workers([producer], lambda: "no put is confirmed after the fault")
    leader.kill()
    pair.servers[leader_index] = pair.start_server(leader_index)
    pair.wait_until_replicated()
    outage = producer.result
    with Worker(
        "consumer", partial(_consume_all, pair.client, outage.message_count, pair.resends_in_order)
    ) as consumer:
        wait_for_workers([consumer], lambda: "some confirmed messages have not arrived")
    if pair.resends_in_order:
        wait_until(lambda: not pair.get_depth(), "the queue to be empty: a message may have been duplicated")
    return Measurement({metric: outage.seconds}, outage.message_count)


def _put_until_recovered(client: FailoverClient, fault_time: c_double, confirmed_count: c_int64) -> _Outage:
    bodies = BodyGenerator(_LOAD).iter_bodies()
    end_time = 0.0

    def iter_groups() -> Iterator[list[bytes]]:
        nonlocal end_time
        is_after_fault = False
        while not is_after_fault:
            is_after_fault = bool(fault_time.value)
            yield list(islice(bodies, GROUP_SIZE))
            confirmed_count.value += GROUP_SIZE
        end_time = time.monotonic()

    client.put_groups(iter_groups())
    return _Outage(end_time - fault_time.value, confirmed_count.value)


def _consume_all(client: Client, count: int, is_ordered: bool) -> None:
    """Consume until each of `count` messages has arrived. Unless `is_ordered`, they may be repeated or reordered."""
    checker = DeliveryChecker(_LOAD)
    missing_sequences = set(range(count))

    def handle_body(body: bytes) -> bool:
        if is_ordered:
            checker.check_body(body)
        missing_sequences.discard(BODY_HEADER.unpack_from(body)[1])
        return not missing_sequences or bool(checker.first_error)

    client.consume(handle_body, prefetch=2000)
    if checker.first_error:
        raise BenchmarkError(checker.first_error)
