"""Tests of the sweep's logic, and a minimal run of each case. No test asserts on qmgr's speed."""

import json
import subprocess
import sys
import time
from subprocess import PIPE

import pytest
from click.testing import CliRunner

from benchmarks.errors import BenchmarkError
from benchmarks.sweep import __main__ as command
from benchmarks.sweep.profiles import PROFILES, MessageChecker
from benchmarks.sweep.registry import CASES
from benchmarks.sweep.runner import CaseRunner
from benchmarks.sweep.trial import Case, Trial, expect_equal
from benchmarks.workspaces import open_workspace


@pytest.fixture
def workspace(tmp_path):
    with open_workspace(tmp_path) as workspace:
        yield workspace


@pytest.fixture
def create_case(monkeypatch):
    """Return a factory of cases whose step takes `seconds(size, run)` on a fake clock. Each run appends to `sizes`."""
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def create_timed_case(name, seconds, sizes=None):
        def measure_step(trial):
            for run in trial.iter_runs():
                with trial.time_step("step"):
                    clock[0] += seconds(trial.size, run)
                if sizes is not None:
                    sizes.append(trial.size)

        return Case(name, measure_step, 4)

    return create_timed_case


@pytest.fixture
def run_sweep(monkeypatch, tmp_path):
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)

    def invoke_sweep(cases, *arguments):
        monkeypatch.setattr(command, "CASES", cases)
        return CliRunner().invoke(command.main, [f"--dir={tmp_path}", *arguments])

    return invoke_sweep


def test_only_growth_above_limit_is_flagged(create_case, run_sweep):
    cases = [
        create_case(f"grows/{large}", lambda size, _, large=large: 1 if size == 4 else large) for large in (12, 13)
    ]
    rows = json.loads(run_sweep(cases, "--json").stdout)["rows"]
    assert [(row["sizes"], row["growth"], row["flagged"]) for row in rows] == [
        ([4, 40], 12, False),
        ([4, 40], 13, True),
    ]
    result = run_sweep(cases)
    assert [line.split()[1] for line in result.stdout.splitlines() if "STEEP" in line] == ["grows/13"]
    assert result.exit_code == 0


def test_best_run_is_reported_and_large_size_repeats_only_above_limit(create_case, workspace):
    sizes = []
    (row,) = CaseRunner(workspace).measure(create_case("noisy", lambda size, run: size * (5 if run == 0 else 1), sizes))
    assert (row.seconds, row.flagged) == ((4, 40), False)
    assert sizes == [4, 4, 4, 40, 40]


def test_failed_and_skipped_cases_are_reported_and_later_cases_run(create_case, run_sweep, tmp_path):
    failing_case = Case("wrong", lambda trial: expect_equal("count", 1, 2), 1)
    skipped_case = Case("absent", failing_case.measure, 1, get_skip_reason=lambda: "it needs java.")
    result = run_sweep([failing_case, skipped_case, create_case("fine", lambda size, _: size)], "--json")
    output = json.loads(result.stdout)
    assert output["failures"] == {"wrong": "Wrong count: 1, expected 2."}
    assert output["left_out"] == {"absent": "it needs java."}
    assert [row["case"] for row in output["rows"]] == ["fine"]
    assert result.exit_code == 1
    assert list(tmp_path.iterdir()) == []


def test_patterns_match_whole_name_segments(run_sweep):
    selected_names = run_sweep(CASES, "--list", "mqsc", "client/stream/keys", "http/*/16MiB").stdout.split()
    assert selected_names == ["client/stream/keys", "http/singly/16MiB", "mqsc/queues", "mqsc/shops"]
    rejected_result = run_sweep(CASES, "mqs")
    assert rejected_result.exit_code == 2
    assert "No case matches 'mqs'" in rejected_result.stderr


def test_cpu_time_includes_child_processes(workspace):
    trial = Trial(workspace, workspace, 1, 1, lambda _: True)
    busy_script = "import sys, time\nwhile time.process_time() < 0.1: pass\nprint(flush=True)\nsys.stdin.read()"
    background_process = subprocess.Popen(
        [sys.executable, "-c", "input()\n" + busy_script], stdin=PIPE, stdout=PIPE, bufsize=0
    )
    with background_process, trial.time_step("both"):
        background_process.stdin.write(b"\n")
        background_process.stdout.readline()
        subprocess.run([sys.executable, "-c", busy_script], input=b"", capture_output=True, check=True)
    assert trial.best_costs["both"].cpu > 0.14


@pytest.mark.parametrize(
    ("order", "headers", "expected_error"),
    [([0], None, "missing"), ([0, 0], None, "duplicate"), ([1, 0], None, "out of order"), ([0, 1], {}, "headers")],
)
def test_checker_detects_loss_duplication_reordering_and_missing_headers(order, headers, expected_error):
    specs = PROFILES["headers"].create_messages(2)
    checker = MessageChecker(PROFILES["headers"], specs)
    with pytest.raises(BenchmarkError, match=expected_error):
        for _, body, options in (specs[index] for index in order):
            checker.check_message(body, options["headers"] if headers is None else headers, None)
        checker.check_complete()


@pytest.fixture(scope="module")
def shared_workspace(tmp_path_factory):
    with open_workspace(tmp_path_factory.mktemp("sweep")) as workspace:
        yield workspace


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case_passes_verification_in_two_runs(case, workspace, shared_workspace):
    if skip_reason := case.get_skip_reason():
        pytest.skip(skip_reason)
    trial = Trial(workspace, shared_workspace, min(case.size, 3), 2, lambda _: False)
    case.measure(trial)
    assert trial.best_costs
