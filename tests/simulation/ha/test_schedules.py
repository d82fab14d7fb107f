"""Seeded schedules with failovers, their exact replay, and the bugs that they must detect."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from qmgr.ha import election
from qmgr.ha.log_writer import LogWriter
from qmgr.store.replica import Replica
from qmgr.store.trees import TREES
from tests.simulation import runner

pytestmark = pytest.mark.slow

SEEDS = range(24)
SEEDS_PER_TEST = 6
#: A search for a planted bug ends at the first seed that fails.
SEARCHED_SEEDS = range(200)
run_schedule = partial(runner.run_schedule, has_ha=True)


@pytest.mark.parametrize("first_seed", SEEDS[::SEEDS_PER_TEST])
def test_failovers_satisfy_delivery_guarantees(first_seed):
    results = list(map(run_schedule, range(first_seed, first_seed + SEEDS_PER_TEST)))
    reports = [result.format_failure() for result in results if result.failure]
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)
    takeover_count = sum("takes the lease" in words for result in results for _, words in result.scheduler.trace)
    assert takeover_count > len(results)


def test_seed_replays_exactly_in_another_process():
    replay = subprocess.run(
        [sys.executable, "-m", "tests.simulation", "--ha", "--seed", "0", "--trace"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
    )
    assert replay.stdout.splitlines() == [*run_schedule(0).scheduler.format_trace(), "Passed."]


def drop_lease_check(monkeypatch):
    """Make an instance confirm a commit whose append PostgreSQL has rejected."""
    append_record = LogWriter._append_record

    def append_without_check(log_writer, record):
        append_record(log_writer, record)
        log_writer.head = record.position

    monkeypatch.setattr(LogWriter, "_append_record", append_without_check)


def find_failure(expected_text):
    """Return the result of the first seed whose failure contains `expected_text`, or None."""
    results = map(run_schedule, SEARCHED_SEEDS)
    return next((result for result in results if expected_text in (result.failure or "")), None)


def test_dropped_lease_check_is_detected_and_its_seed_fails_again(monkeypatch):
    drop_lease_check(monkeypatch)
    result = find_failure("confirmed, is not in the log")
    assert f"--ha --seed {result.seed} " in result.format_failure()
    assert run_schedule(result.seed).failure == result.failure


def test_dropped_survey_is_detected(monkeypatch):
    monkeypatch.setattr(election, "decide_takeover", lambda *arguments: election.Decision(None))
    assert find_failure("reports no restore")


def test_standby_that_skips_deletions_of_content_is_detected(monkeypatch):
    apply_changes = Replica.apply_changes

    def apply_some_changes(replica, changes):
        apply_changes(replica, [change for change in changes if change[2] is not None or TREES[change[0]] != "blobs"])

    monkeypatch.setattr(Replica, "apply_changes", apply_some_changes)
    assert find_failure("differ in")
