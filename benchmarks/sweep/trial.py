"""Defines a sweep case, and the trial that runs and times it at one size."""

import gc
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import psutil

from benchmarks.cluster import Cluster
from benchmarks.errors import BenchmarkError
from benchmarks.workspaces import Workspace


class Cost(NamedTuple):
    """The elapsed time and CPU time of a step, in seconds."""

    seconds: float
    cpu: float
    """The CPU time of this process and all its descendants."""


@dataclass(frozen=True)
class Trial:
    """The execution of one case at one size. `best_costs` holds the lowest cost of each step."""

    workspace: Workspace
    shared_workspace: Workspace
    """A workspace that stays open for the whole sweep, for servers that are slow to start."""
    size: int
    max_runs: int
    can_stop: Callable[[Mapping[str, Cost]], bool]
    """Takes the best costs so far and returns whether further runs are unnecessary."""
    best_costs: dict[str, Cost] = field(default_factory=dict)

    def start_node(self, network: Mapping[str, Any]) -> Cluster:
        """Start the node HQ with the config `network`, and return its cluster."""
        cluster = Cluster(self.workspace, network)
        cluster.start("HQ")
        return cluster

    def iter_runs(self) -> Iterator[int]:
        """Yield run indexes until `max_runs` is reached or `can_stop` returns true."""
        for run in range(self.max_runs):
            yield run
            if self.can_stop(self.best_costs):
                return

    @contextmanager
    def time_step(self, step: str) -> Iterator[None]:
        """Time the `with` block, and keep the lowest cost of `step` in `best_costs`."""
        # Otherwise the garbage collector would traverse the prepared input and add to the step's cost.
        gc.freeze()
        try:
            start_cpu_seconds, start_time = _get_cpu_seconds(), time.perf_counter()
            yield
            cost = Cost(time.perf_counter() - start_time, _get_cpu_seconds() - start_cpu_seconds)
        finally:
            gc.unfreeze()
        self.best_costs[step] = Cost(*map(min, cost, self.best_costs.get(step, cost)))


@dataclass(frozen=True)
class Case:
    """A named benchmark, with its base `size` counted in `unit`."""

    name: str
    measure: Callable[[Trial], None]
    """Performs the setup, then times the steps and verifies their results in each of the trial's runs."""
    size: int
    unit: str = "messages"
    get_skip_reason: Callable[[], str | None] = lambda: None
    """Returns a description of the missing dependencies, or None if the case can run."""

    def matches_pattern(self, pattern: str) -> bool:
        """Return whether the glob `pattern` matches the name, or a prefix of it that ends at a slash."""
        return fnmatchcase(f"{self.name}/", f"{pattern.rstrip('/')}/*")


def expect_equal(description: str, actual: object, expected: object) -> None:
    """Raise a `BenchmarkError` that includes `description` if `actual` differs from `expected`."""
    if actual != expected:
        raise BenchmarkError(f"Wrong {description}: {actual!r:.200}, expected {expected!r:.200}.")


def _get_cpu_seconds() -> float:
    total_seconds = time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for child in psutil.Process().children(recursive=True):
        with suppress(OSError):
            # The clock id that clock_getcpuclockid(3) returns. psutil's resolution is only 10 ms.
            total_seconds += time.clock_gettime(~child.pid << 3 | 2)
    return total_seconds
