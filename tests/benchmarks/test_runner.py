"""Tests of the runner's scheduling, calibration and handling of failures."""

from types import SimpleNamespace

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.runner import CalibratedStep, Plan, Runner
from benchmarks.systems.java_clients import JMS_LOAD
from benchmarks.systems.registry import SYSTEMS, System
from benchmarks.workloads import metrics, pairs
from benchmarks.workloads.metrics import Measurement
from benchmarks.workloads.registry import STREAM, WORKLOADS, PairStep

IDLE_PAIR = SimpleNamespace(link_port=0, prepare=lambda size, port: None)


@pytest.mark.parametrize("rate", [1500, 30_000, 300_000])
def test_recorded_runs_last_planned_seconds_after_short_calibration(rate):
    durations = []

    def measure_constant_rate(pair, count):
        durations.append(0.03 + count / rate)
        return Measurement({}, count, durations[-1])

    step = CalibratedStep(PairStep(measure_constant_rate, 2000, 5_000_000), seconds=5)
    recorded_durations = [step.measure(IDLE_PAIR).seconds for _ in range(3)]
    assert all(5 <= seconds <= 6.1 for seconds in recorded_durations)
    assert sum(durations[:-3]) < 2


def test_calibration_ends_if_step_limits_its_count():
    def measure_at_most_3000(pair, count):
        return Measurement({}, min(count, 3000), 0.01)

    step = CalibratedStep(PairStep(measure_at_most_3000, 2000, 5_000_000), seconds=5)
    assert step.measure(IDLE_PAIR).message_count == 3000


def test_step_with_a_java_client_is_recorded_only_once_its_rate_stops_rising():
    rates = iter([1000, 2000, 4000, 8000, 8100, 8200])

    def measure_next_rate(pair, count):
        return Measurement({}, count, count / next(rates))

    step = CalibratedStep(PairStep(measure_next_rate, 2000, 5_000_000, load_program=JMS_LOAD), seconds=5)
    measurement = step.measure(IDLE_PAIR)
    assert measurement.message_count / measurement.seconds == pytest.approx(8200)


def test_no_sync_systems_run_only_their_workloads(tmp_path):
    plan = Plan(
        ["W1", "W9"], [SYSTEMS[name] for name in ("qmgr", "artemis", "nats")], tmp_path, no_sync_workloads=["W1"]
    )
    assert plan.select_systems("W1", STREAM) == ["qmgr", "artemis", "nats"]
    assert plan.select_systems("W9", WORKLOADS["W9"][0]) == ["qmgr", "artemis"]


def run_after_faulty_step(monkeypatch, tmp_path, error):
    """Run two rounds of three steps. The second step leaves a message on the pair and raises `error`."""

    def leave_message_and_raise(pair, count):
        pair.client.put_blocking([iter([b"a message that is left over"])])
        raise error

    steps = (
        PairStep(pairs.measure_stream, 10, 10),
        PairStep(leave_message_and_raise, 1, 1),
        PairStep(pairs.measure_mixed_stream, 10, 10),
    )
    monkeypatch.setitem(WORKLOADS, "faulty", steps)
    results = Runner(Plan(["faulty"], [SYSTEMS["qmgr"]], tmp_path, runs=2), print).run()
    assert list(tmp_path.iterdir()) == []
    return {series.figure: len(series.values) for series in results.series}, results.failures


@pytest.mark.slow
def test_system_is_restarted_after_failure_and_skips_only_failed_step(monkeypatch, tmp_path):
    assert run_after_faulty_step(monkeypatch, tmp_path, BenchmarkError("Injected failure.")) == (
        {metrics.STREAM: 2, metrics.MIXED_STREAM: 2},
        ["FAILED: qmgr, faulty. Injected failure."],
    )


@pytest.mark.slow
def test_interrupted_run_returns_results_so_far(monkeypatch, tmp_path):
    assert run_after_faulty_step(monkeypatch, tmp_path, KeyboardInterrupt()) == (
        {metrics.STREAM: 1},
        ["FAILED: The run was interrupted, so its results are incomplete."],
    )


@pytest.mark.slow
def test_system_that_cannot_start_does_not_lose_results_of_others(monkeypatch, tmp_path):
    monkeypatch.setitem(WORKLOADS, "short", (PairStep(pairs.measure_stream, 10, 10),))
    broken_system = System("broken", True, "qmgr:QmgrPair", {"unknown_option": 1})
    results = Runner(Plan(["short"], [broken_system, SYSTEMS["qmgr"]], tmp_path, runs=2), print).run()
    assert [(series.system, len(series.values)) for series in results.series] == [("qmgr", 2)]
    assert [failure.partition(".")[0] for failure in results.failures] == ["FAILED: broken, short"]
