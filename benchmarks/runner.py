"""Runs the selected workloads on the selected systems, interleaved so that noise affects all systems equally."""

import os
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bodies import KIB, Load
from benchmarks.errors import BenchmarkError
from benchmarks.report.results import Results, SystemInfo, describe_machine, format_value
from benchmarks.report.targets import evaluate_targets
from benchmarks.systems.driver import Pair
from benchmarks.systems.registry import QMGR, System
from benchmarks.transfer import transfer_load
from benchmarks.workers import PROCESS_CONTEXT
from benchmarks.workloads.metrics import Measurement
from benchmarks.workloads.registry import LONG_WORKLOADS, WORKLOADS, PairStep, StandaloneStep
from benchmarks.workspaces import open_workspace

DEFAULT_RUNS = 5
DEFAULT_SECONDS = 5.0

# Fractions of `Plan.seconds`. A recorded run's target exceeds 1, so that it lasts long enough if throughput rises.
_CALIBRATION_TARGET, _CALIBRATION_MINIMUM, _RECORDED_TARGET = 0.2, 0.12, 1.2
_MAX_WARM_UP_RUNS, _MIN_WARM_UP_GAIN = 8, 1.05
# A system is restarted after a failure, and skipped after this many.
_MAX_FAILURES = 3

Step = PairStep | StandaloneStep


@dataclass(frozen=True)
class Plan:
    """The workloads and systems to run, and the directory for their stores."""

    workloads: Sequence[str]
    systems: Sequence[System]
    directory: Path
    runs: int = DEFAULT_RUNS
    long_runs: int = 1
    """The number of runs of each of `LONG_WORKLOADS`."""
    seconds: float = DEFAULT_SECONDS
    """The minimum duration for which a run's message count is calibrated."""
    no_sync_workloads: Sequence[str] = ()
    """The only workloads that run on the systems that do not sync. If it is empty, all do."""

    def get_run_count(self, workload: str) -> int:
        """Return how many times to run `workload`."""
        return self.long_runs if workload in LONG_WORKLOADS else self.runs

    def select_systems(self, workload: str, step: Step) -> list[str]:
        """Return the names of the systems on which to run `step` of `workload`."""
        has_qmgr = any(system.name == QMGR for system in self.systems)
        if isinstance(step, StandaloneStep):
            return [step.system] if has_qmgr else []
        if step.is_replicated:
            return [system.replicated.name for system in self.systems if system.replicated]
        if step.variants:
            return [system.name for system in step.variants] if has_qmgr else []
        includes_no_sync = not self.no_sync_workloads or workload in self.no_sync_workloads
        systems = [system for system in self.systems if step.load_program in (None, *system.load_programs)]
        return [system.name for system in systems if system.syncs or includes_no_sync]


class CalibratedStep:
    """A step on one system. Short, unrecorded runs determine its message count and warm up the pair."""

    def __init__(self, step: PairStep, seconds: float) -> None:
        self._step, self._seconds = step, seconds
        self._last_measurement: Measurement | None = None

    def measure(self, pair: Pair) -> Measurement:
        """Return the measurement of one run on `pair`. The first call calibrates before that run."""
        step = self._step
        if step.min_count == step.max_count:
            return self._run_once(pair, step.min_count)
        previous_measurement = self._last_measurement or self._calibrate(pair)
        self._last_measurement = self._run_once(pair, self._scale_count(previous_measurement, _RECORDED_TARGET))
        return self._last_measurement

    def _calibrate(self, pair: Pair) -> Measurement:
        probe = self._run_once(pair, self._step.min_count)
        while probe.seconds < self._seconds * _CALIBRATION_MINIMUM:
            previous_count = probe.message_count
            probe = self._run_once(pair, self._scale_count(probe, _CALIBRATION_TARGET))
            # The step has reached its maximum count.
            if probe.message_count <= previous_count:
                break
        return self._warm_up(pair, probe) if self._step.load_program else probe

    def _warm_up(self, pair: Pair, probe: Measurement) -> Measurement:
        """Repeat full runs until the throughput stops rising, since a JVM compiles for longer than a run lasts."""
        best_rate = 0.0
        for _ in range(_MAX_WARM_UP_RUNS):
            probe = self._run_once(pair, self._scale_count(probe, _RECORDED_TARGET))
            rate = probe.message_count / probe.seconds
            if rate < best_rate * _MIN_WARM_UP_GAIN:
                break
            best_rate = rate
        return probe

    def _scale_count(self, measurement: Measurement, fraction: float) -> int:
        """Return the message count that lasts `fraction` of the planned duration at the rate of `measurement`."""
        count = round(measurement.message_count * self._seconds * fraction / measurement.seconds)
        return max(self._step.min_count, min(count, self._step.max_count))

    def _run_once(self, pair: Pair, count: int) -> Measurement:
        measurement = self._step.measure(pair, count)
        # Reset immediately, so that a peer discards unflushed data and its link is idle while the next system runs.
        pair.prepare(KIB, pair.link_port)
        return measurement


class Runner:
    """Executes a `Plan` and reports each step through `print_progress`."""

    def __init__(self, plan: Plan, print_progress: Callable[[str], None]) -> None:
        self._plan, self._print_progress = plan, print_progress
        self._results = Results(describe_machine())
        steps = (step for name in plan.workloads for step in WORKLOADS[name] if isinstance(step, PairStep))
        variants = (system for step in steps for system in step.variants)
        self._replicated_systems = [system.replicated for system in plan.systems if system.replicated]
        self._systems = {system.name: system for system in (*variants, *plan.systems, *self._replicated_systems)}
        self._pairs: dict[str, tuple[Pair, ExitStack]] = {}
        self._calibrated_steps: dict[tuple[PairStep, str], CalibratedStep] = {}
        self._failure_counts: Counter[str] = Counter()
        self._failed_steps: set[tuple[Step, str]] = set()

    def run(self) -> Results:
        """Run every round, and return the results with their verdicts.

        If it is interrupted, it returns the results so far, with the interruption as a failure.
        """
        plan = self._plan
        PROCESS_CONTEXT.set_forkserver_preload(["benchmarks.runner", *(system.module for system in plan.systems)])
        try:
            for round_number in range(1, max(map(plan.get_run_count, plan.workloads)) + 1):
                self._run_round(round_number)
        except KeyboardInterrupt:
            self._record_failure("The run was interrupted, so its results are incomplete.")
        finally:
            for system in list(self._pairs):
                self._stop_pair(system)
        self._results.verdicts = evaluate_targets(self._results)
        return self._results

    def _run_round(self, round_number: int) -> None:
        # Workloads share steps, such as the disk's baselines. A round runs each step once.
        scheduled_steps: dict[tuple[Step, str], str] = {}
        for name in self._plan.workloads:
            if round_number <= self._plan.get_run_count(name):
                for step in WORKLOADS[name]:
                    # Each round starts with a different system, so that none always runs after the same one's writes.
                    systems = deque(self._plan.select_systems(name, step))
                    systems.rotate(1 - round_number)
                    for system in systems:
                        scheduled_steps.setdefault((step, system), name)
        for (step, system), name in scheduled_steps.items():
            if (step, system) in self._failed_steps or self._failure_counts[system] >= _MAX_FAILURES:
                continue
            try:
                self._measure_step(step, system, f"run {round_number} {name}")
            except Exception as error:
                reason = str(error) if isinstance(error, BenchmarkError) else repr(error)
                self._record_failure(f"{system}, {name}. {reason}")
                self._failed_steps.add((step, system))
                self._failure_counts[system] += 1
                # The pair may still hold messages, which would invalidate its later runs.
                if isinstance(step, PairStep) and system in self._pairs:
                    self._stop_pair(system)
        # The heartbeats of an idle replica set would affect the other workloads.
        for replicated_system in self._replicated_systems:
            if replicated_system.name in self._pairs:
                self._stop_pair(replicated_system.name)

    def _measure_step(self, step: Step, system: str, title: str) -> None:
        if isinstance(step, PairStep) and system not in self._pairs:
            self._start_pair(self._systems[system])
        # Flush dirty pages left by a system that does not sync, so that writeback does not affect this run.
        os.sync()
        if isinstance(step, StandaloneStep):
            with open_workspace(self._plan.directory) as workspace:
                measurement = step.measure(workspace, self._plan.seconds) if step.is_timed else step.measure(workspace)
        else:
            calibrated_step = self._calibrated_steps.setdefault(
                (step, system), CalibratedStep(step, self._plan.seconds)
            )
            measurement = calibrated_step.measure(self._pairs[system][0])
        for metric, value in measurement.values.items():
            self._results.add_value(metric, system, value, measurement.message_count, measurement.seconds)
        values = ", ".join(f"{format_value(value)} {metric.unit}" for metric, value in measurement.values.items())
        self._print_progress(f"{title} {system}: {values}")

    def _start_pair(self, system: System) -> None:
        self._print_progress(f"starting {system.name}")
        with ExitStack() as stack:
            pair = system.start(stack.enter_context(open_workspace(self._plan.directory)))
            if system.warm_up_count:
                transfer_load(pair, Load(system.warm_up_count))
            self._pairs[system.name] = pair, stack.pop_all()
        self._results.systems[system.name] = SystemInfo(pair.version, system.syncs, peer=system.program is not None)

    def _stop_pair(self, system: str) -> None:
        try:
            self._pairs.pop(system)[1].close()
        except Exception as error:
            # Closing a connection to a crashed server can fail. The stack still kills the servers.
            self._print_progress(f"stopping {system}: {error!r}")

    def _record_failure(self, description: str) -> None:
        self._results.failures.append(f"FAILED: {description}")
        self._print_progress(self._results.failures[-1])
