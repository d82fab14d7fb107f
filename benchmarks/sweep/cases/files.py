"""Sweep cases for both directions of the file bridge."""

import os

from benchmarks.bodies import KIB, MIB
from benchmarks.servers import wait_until
from benchmarks.sweep.fixtures import build_local_network
from benchmarks.sweep.trial import Case, Trial, expect_equal
from benchmarks.workloads.files import check_files, write_file
from qmgr.api.bridges import ListBridges, StartBridges, StopBridges

_BRIDGES = {
    "sources": {"out": {"system": "till", "class": "order", "directory": "out", "settle_time": "10ms"}},
    "destinations": {"in": {"system": "erp", "directory": "in"}},
}


def measure_transfer(trial: Trial, file_size: int, *, is_backlog: bool = False) -> None:
    """Time files from directory to directory. With `is_backlog`, they are written while the source is stopped."""
    cluster = trial.start_node(build_local_network() | {"files": _BRIDGES})
    client = cluster.get_client("HQ")
    source_directory, destination_directory = trial.workspace.directory / "out", trial.workspace.directory / "in"
    wait_until(lambda: all(bridge.state == "running" for bridge in client.call(ListBridges())), "the bridges")
    for _ in trial.iter_runs():
        bodies = {f"{index}.bin": os.urandom(file_size) for index in range(trial.size)}
        if is_backlog:
            client.call(StopBridges("out", "files"))
            wait_until(lambda: client.call(ListBridges("out"))[0].state == "stopped", "the source to stop")
        with trial.time_step("write, publish, deliver"):
            for name, body in bodies.items():
                write_file(source_directory, name, body)
            client.call(StartBridges("out", "files"))
            wait_until(lambda: not os.listdir(source_directory), "the source", interval=0.05)
            wait_until(lambda: not cluster.get_depth("HQ", "erp"), "the destination")
        check_files(destination_directory, bodies)
        for name in bodies:
            (destination_directory / name).unlink()


def measure_same_name(trial: Trial) -> None:
    """Time a destination whose messages all have one name, so that each but the first needs a suffix."""
    cluster = trial.start_node(build_local_network() | {"files": {"destinations": _BRIDGES["destinations"]}})
    client, directory = cluster.get_client("HQ"), trial.workspace.directory / "in"
    wait_until(lambda: client.call(ListBridges())[0].state == "running", "the destination")
    for run in trial.iter_runs():
        with trial.time_step("put, deliver"):
            client.put_many("erp", [b"sale"] * trial.size, headers={"filename": "sales.xml"})
            wait_until(lambda: not cluster.get_depth("HQ", "erp"), "the destination")
        expect_equal("number of files", len(list(directory.glob("sales*.xml"))), (run + 1) * trial.size)


CASES = [
    Case("files/10KiB", lambda trial: measure_transfer(trial, 10 * KIB), 1000, "files"),
    Case("files/4MiB", lambda trial: measure_transfer(trial, 4 * MIB), 5, "files"),
    Case("files/backlog", lambda trial: measure_transfer(trial, KIB, is_backlog=True), 2000, "files"),
    Case("files/same-name", measure_same_name, 1000, "files"),
]
