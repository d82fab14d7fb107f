"""W5's 64 callers on nodes whose syncs are delayed, as on a slow disk."""

import sys

from benchmarks.bodies import BodyGenerator, Load
from benchmarks.errors import BenchmarkError
from benchmarks.servers import run_subprocess
from benchmarks.strace import SYNC_DELAY_SECONDS, build_delay_command
from benchmarks.systems.driver import Pair
from benchmarks.transfer import consume_load, prepare_pair
from benchmarks.workloads import metrics
from benchmarks.workloads.disk import SYNC_SAMPLE_COUNT
from benchmarks.workloads.metrics import Measurement
from benchmarks.workloads.pairs import CALLER_COUNT, measure_callers
from benchmarks.workspaces import REPOSITORY_ROOT, Workspace

_PROBE_PROGRAM = (
    "import pathlib, sys; from benchmarks.workloads.disk import measure_sync_ms; "
    "print(measure_sync_ms(pathlib.Path(sys.argv[1])))"
)


def measure_slow_sync_callers(pair: Pair, count: int) -> Measurement:
    """Measure the put rate of 64 waiting callers. Raises `BenchmarkError` if the pair's syncs are not delayed."""
    check_sync_delay(pair)
    return measure_callers(CALLER_COUNT, metrics.SLOW_SYNC_CALLERS, pair, count)


def check_sync_delay(pair: Pair) -> None:
    """Raise `BenchmarkError` if A confirms puts faster than the delay allows, because it syncs by another call."""
    load = Load(10)
    prepare_pair(pair, load)
    generator = BodyGenerator(load)
    pair.client.put_blocking([generator.iter_bodies()])
    put_seconds = (generator.end_time - generator.start_time) / load.count
    pair.start_link()
    consume_load(pair.client, load, pair.get_depth)
    if put_seconds < SYNC_DELAY_SECONDS:
        raise BenchmarkError(
            f"A put took {put_seconds * 1000:.1f} ms, less than the sync delay of {SYNC_DELAY_SECONDS * 1000:g} ms."
        )


def measure_delayed_sync_time(workspace: Workspace) -> Measurement:
    """Measure the real duration of a delayed sync, which includes the disk's time and strace's overhead."""
    command = [*build_delay_command(), sys.executable, "-c", _PROBE_PROGRAM, str(workspace.directory / "probe")]
    milliseconds = float(run_subprocess(command, {"PYTHONPATH": str(REPOSITORY_ROOT)}))
    return Measurement({metrics.DELAYED_SYNC_TIME: milliseconds}, SYNC_SAMPLE_COUNT)
