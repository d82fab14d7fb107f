"""Uses strace to check which systems sync to disk before they confirm a put."""

import re
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.bodies import BodyGenerator, Load
from benchmarks.strace import build_strace_command
from benchmarks.systems.driver import Client
from benchmarks.systems.registry import System
from benchmarks.transfer import SendMode, consume_load, transfer_load
from benchmarks.workers import Worker, wait_for_workers
from benchmarks.workspaces import open_workspace

PUT_COUNT = 100

Span = tuple[float, float]

# If another thread's output interrupts a call, the timestamp of its "resumed" line is the call's end time.
_SYSCALL_PATTERN = re.compile(r"^(?:\d+ +)?(\d+\.\d+) (<\.\.\. )?.* = 0 <(\d+\.\d+)>$", re.MULTILINE)


@dataclass(frozen=True)
class SyncCheck:
    """A system's declared sync behaviour (`claimed`) and the syncs that strace recorded."""

    system: str
    claimed: bool
    synced_put_count: int
    """The number of sequential puts on A that had a complete sync between the call and its confirmation."""
    syncs_on_b: int
    """The number of syncs on B while it received `PUT_COUNT` messages one at a time."""

    @property
    def observed(self) -> bool:
        """Whether every put was synced on A before its confirmation, and B synced at least once per message."""
        return self.synced_put_count == PUT_COUNT and self.syncs_on_b >= PUT_COUNT


def check_syncs(system: System, parent: Path) -> SyncCheck:
    """Run `system` under strace in a new directory under `parent`, and count its syncs."""
    load = Load(PUT_COUNT)
    with open_workspace(parent, _build_trace_command) as workspace:
        pair = system.start(workspace)
        start_time = time.time()
        transfer_load(pair, load, SendMode.PING_PONG)
        transfer_span = start_time, time.time()
        # With the link down, nothing but the puts can cause a sync on A.
        pair.prepare(load.size, pair.link_port)
        with Worker("producer", partial(_time_puts, pair.client, load)) as producer:
            wait_for_workers([producer], lambda: "some puts are unconfirmed")
        pair.start_link()
        consume_load(pair.client, load, pair.get_depth)
        syncs_on_a, syncs_on_b = (parse_trace((workspace.directory / f"{node}.strace").read_text()) for node in "AB")
    synced_put_count = count_synced_puts(producer.result, syncs_on_a)
    return SyncCheck(
        system.name,
        system.syncs,
        synced_put_count,
        sum(transfer_span[0] <= start <= transfer_span[1] for start, _ in syncs_on_b),
    )


def parse_trace(trace: str) -> list[Span]:
    """Return the sorted (start, end) times of the successful calls in strace's output."""
    calls = (
        (float(timestamp), bool(is_resumed), float(duration))
        for timestamp, is_resumed, duration in _SYSCALL_PATTERN.findall(trace)
    )
    return sorted(
        (timestamp - duration, timestamp) if is_resumed else (timestamp, timestamp + duration)
        for timestamp, is_resumed, duration in calls
    )


def count_synced_puts(puts: Sequence[Span], syncs: Sequence[Span]) -> int:
    """Count the `puts` whose time span contains a complete sync. `syncs` must be sorted."""
    return sum(
        any(end <= confirm_time for _, end in syncs[bisect_left(syncs, (call_time, 0.0)) :])
        for call_time, confirm_time in puts
    )


def _build_trace_command(log_file: Path) -> list[str]:
    return build_strace_command("-ttt", "-T", "-A", "-o", str(log_file.with_suffix(".strace")))


def _time_puts(client: Client, load: Load) -> list[Span]:
    spans: list[Span] = []

    def iter_timed_bodies() -> Iterator[bytes]:
        for body in BodyGenerator(load).iter_bodies():
            call_time = time.time()
            yield body
            spans.append((call_time, time.time()))

    client.put_blocking([iter_timed_bodies()])
    return spans
