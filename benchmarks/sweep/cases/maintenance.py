"""Sweep cases for verify, backup and restore, and for the start of a node that holds messages."""

import json

from benchmarks.sweep.fixtures import build_local_network, put_messages, run_command, verify_stored
from benchmarks.sweep.profiles import MessageProfile, create_profile_cases
from benchmarks.sweep.trial import Trial, expect_equal


def measure_backup_cycle(trial: Trial, profile: MessageProfile) -> None:
    """Time verify, backup, restore and start, then check that every message was preserved."""
    cluster, specs = trial.start_node(build_local_network(profile.queues)), profile.create_messages(trial.size)
    put_messages(cluster.get_client("HQ"), specs)
    directory = trial.workspace.directory / "backups"
    for _ in trial.iter_runs():
        with trial.time_step("verify"):
            report = run_command(cluster, "verify", "--json")
        expect_equal("number of verified messages", json.loads(report.read_bytes())["messages"], trial.size)
        with trial.time_step("backup"):
            run_command(cluster, "backup", directory, "--replace")
        cluster.stop("HQ")
        with trial.time_step("restore"):
            run_command(cluster, "restore", directory, "--discard")
        with trial.time_step("start"):
            cluster.start("HQ")
    verify_stored(cluster.get_client("HQ"), profile, specs)


CASES = create_profile_cases(
    "upkeep", measure_backup_cycle, {"1KiB": 15_000, "16MiB": 1, "dedupe-keys": 5000, "expiries": 1000}
)
