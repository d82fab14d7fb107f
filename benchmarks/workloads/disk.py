"""The disk's baselines, measured without qmgr."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.bodies import KIB, MIB
from benchmarks.workloads import metrics
from benchmarks.workloads.metrics import Measurement
from benchmarks.workspaces import Workspace

DISK = "disk"
_WRITER_COUNT = 2
_CHUNK_BYTES = 4 * MIB
SYNC_SAMPLE_COUNT = 100


def measure_append_rate(workspace: Workspace, seconds: float) -> Measurement:
    """Measure the combined throughput of two writers that each append to a file, and sync after every 4 MiB."""
    files = [workspace.directory / f"writer{index}" for index in range(_WRITER_COUNT)]
    chunk = os.urandom(_CHUNK_BYTES)
    start_time = time.monotonic()
    with ThreadPoolExecutor(_WRITER_COUNT) as pool:
        chunk_count = sum(pool.map(partial(_append_until, start_time + seconds, chunk), files))
    elapsed_seconds = time.monotonic() - start_time
    rate = chunk_count * _CHUNK_BYTES / MIB / elapsed_seconds
    return Measurement({metrics.DISK_APPEND: rate}, chunk_count, elapsed_seconds)


def _append_until(deadline: float, chunk: bytes, path: Path) -> int:
    chunk_count = 0
    with path.open("ab") as file:
        while not chunk_count or time.monotonic() < deadline:
            file.write(chunk)
            file.flush()
            os.fdatasync(file.fileno())
            chunk_count += 1
    return chunk_count


def measure_sync_ms(path: Path) -> float:
    """Return the median milliseconds that a sync takes after 1 KiB of the file `path` has been overwritten."""
    durations = []
    with path.open("wb", buffering=0) as file:
        for _ in range(SYNC_SAMPLE_COUNT):
            os.pwrite(file.fileno(), os.urandom(KIB), 0)
            start_time = time.monotonic()
            os.fdatasync(file.fileno())
            durations.append(time.monotonic() - start_time)
    return statistics.median(durations) * 1000


def measure_sync_time(workspace: Workspace) -> Measurement:
    """Measure the duration of a small sync, which bounds the latency and the rate of one caller."""
    return Measurement({metrics.SYNC_TIME: measure_sync_ms(workspace.directory / "probe")}, SYNC_SAMPLE_COUNT)
