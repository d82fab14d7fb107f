"""Seeded fault schedules, and their exact replay."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from qmgr.queues.inbound import InboundStores
from tests.simulation.__main__ import main
from tests.simulation.runner import run_schedule

SEEDS = range(120)
FIRST_SLOW_SEED = 20
SEEDS_PER_TEST = 20


@pytest.mark.parametrize(
    "first_seed",
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= FIRST_SLOW_SEED)) for seed in SEEDS[::SEEDS_PER_TEST]],
)
def test_schedules_satisfy_delivery_guarantees(first_seed):
    results = map(run_schedule, range(first_seed, first_seed + SEEDS_PER_TEST))
    reports = [result.format_failure() for result in results if result.failure]
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(6061, id="a restored hop resends a run after history"),
        pytest.param(6450, id="a full store postpones a release while its clock is ahead"),
        pytest.param(7292, id="a lost commit had created a subqueue"),
    ],
)
def test_rare_schedule_satisfies_delivery_guarantees(seed):
    assert run_schedule(seed).failure is None


def test_seed_replays_exactly():
    for seed in range(5):
        assert run_schedule(seed).scheduler.trace == run_schedule(seed).scheduler.trace
    assert run_schedule(0).scheduler.trace != run_schedule(1).scheduler.trace


def test_seed_replays_exactly_in_another_process():
    replay = subprocess.run(
        [sys.executable, "-m", "tests.simulation", "--seed", "7", "--trace"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
    )
    assert replay.stdout.splitlines() == [*run_schedule(7).scheduler.format_trace(), "Passed."]


@pytest.mark.slow
def test_injected_bug_is_detected_and_its_seed_fails_on_replay(monkeypatch):
    monkeypatch.setattr(InboundStores, InboundStores.flush_states.__name__, lambda self: None)
    result = next(result for result in map(run_schedule, SEEDS) if result.failure)
    assert f"--seed {result.seed} " in result.format_failure()
    replay = CliRunner().invoke(main, ["--seed", str(result.seed), "--trace"])
    assert (replay.exit_code, replay.output.endswith(f"{result.failure}\n")) == (1, True)
