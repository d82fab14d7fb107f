"""W16's files: from a directory of node A, through a source, a channel and a destination, to a directory of node B."""

import os
import time
from pathlib import Path

from benchmarks.bodies import KIB
from benchmarks.cluster import Cluster, format_address
from benchmarks.errors import BenchmarkError
from benchmarks.servers import find_free_port, wait_until
from benchmarks.workloads import metrics
from benchmarks.workloads.bridges import start_bridges
from benchmarks.workloads.metrics import Measurement
from benchmarks.workspaces import Workspace

FILE_SIZE = 10 * KIB
#: The file count makes a run last its planned duration at this many files a second.
_PLANNED_RATE = 4000


def measure_files(workspace: Workspace, seconds: float) -> Measurement:
    """Measure from the first write until every file has been synced at B, acked, and removed at A."""
    cluster = Cluster(workspace, _build_network())
    source_directory, destination_directory = workspace.directory / "out", workspace.directory / "in"
    start_bridges(cluster)
    bodies = [os.urandom(FILE_SIZE) for _ in range(max(round(seconds * _PLANNED_RATE), 1))]

    def is_drained() -> bool:
        # Each check is of a later stage than the one before, so no file can pass between two of them unseen.
        return _is_empty(source_directory) and not cluster.get_depth("A", "B") and not cluster.get_depth("B", "erp")

    start_time = time.monotonic()
    for index, body in enumerate(bodies):
        write_file(source_directory, f"{index}.bin", body)
    wait_until(is_drained, "the files to arrive")
    elapsed_seconds = time.monotonic() - start_time
    check_files(destination_directory, {f"{index}.bin": body for index, body in enumerate(bodies)})
    return Measurement({metrics.FILES: len(bodies) / elapsed_seconds}, len(bodies), elapsed_seconds)


def write_file(directory: Path, name: str, body: bytes) -> None:
    """Write a file under a temporary name, and rename it to `name`."""
    temporary_path = f"{directory}/.new"
    with open(temporary_path, "wb") as file:
        file.write(body)
    os.rename(temporary_path, f"{directory}/{name}")


def check_files(directory: Path, expected_bodies: dict[str, bytes]) -> None:
    """Raise `BenchmarkError` unless the visible files of `directory` are exactly `expected_bodies`."""
    bodies = {name: (directory / name).read_bytes() for name in os.listdir(directory) if not name.startswith(".")}
    if bodies != expected_bodies:
        intact_count = len(bodies.items() & expected_bodies.items())
        raise BenchmarkError(f"{len(bodies):,} files arrived, {intact_count:,} intact, of {len(expected_bodies):,}.")


def _is_empty(directory: Path) -> bool:
    with os.scandir(directory) as entries:
        return next(entries, None) is None


def _build_network() -> dict[str, object]:
    return {
        "nodes": {"A": {}, "B": {"address": format_address(find_free_port())}},
        "systems": {"till": {"node": "A"}, "erp": {"node": "B"}},
        "classes": {"sale": {}},
        "routes": [{"class": "sale", "source": "till", "destination": "erp"}],
        "files": {
            "sources": {"sales": {"system": "till", "class": "sale", "directory": "out"}},
            "destinations": {"import": {"system": "erp", "directory": "in"}},
        },
    }
