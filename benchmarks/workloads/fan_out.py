"""W8: one publish to many destinations whose links are down."""

from pathlib import Path

from benchmarks.bodies import KIB, MIB, Load
from benchmarks.cluster import Cluster, format_address
from benchmarks.errors import BenchmarkError
from benchmarks.report.results import Metric
from benchmarks.servers import find_free_port
from benchmarks.systems.qmgr import QUEUE, QmgrClient, build_routing_config
from benchmarks.transfer import consume_load, produce_load
from benchmarks.workloads import metrics
from benchmarks.workloads.metrics import Measurement
from benchmarks.workspaces import Workspace, open_workspace
from qmgr.api.operating import GetStatus, ListQueues


def measure_fan_out(workspace: Workspace, destinations: int = 300, count: int = 1000) -> Measurement:
    """Measure the time and disk usage of `count` publishes to one destination, then to `destinations`."""
    load = Load(count, size=64 * KIB)
    values: dict[Metric, float] = {}
    for destination_count, run_metrics in (
        (1, (metrics.FAN_OUT_1_TIME, metrics.FAN_OUT_1_DISK, metrics.FAN_OUT_1_FILES)),
        (destinations, (metrics.FAN_OUT_300_TIME, metrics.FAN_OUT_300_DISK, metrics.FAN_OUT_300_FILES)),
    ):
        with open_workspace(workspace.directory) as run_workspace:
            values |= dict(zip(run_metrics, _measure_publish(run_workspace, load, destination_count), strict=True))
    return Measurement(values, count)


def _measure_publish(workspace: Workspace, load: Load, destination_count: int) -> tuple[float, float, float]:
    """Return the elapsed seconds, the MiB of newly used pages, and the MiB of the files, which are preallocated."""
    consumers = {QUEUE: "B"} | {f"shop{number}": f"SHOP{number}" for number in range(1, destination_count)}
    nodes = {"A": {"address": format_address(find_free_port())}, **{node: {} for node in consumers.values()}}
    cluster = Cluster(workspace, {"nodes": nodes, **build_routing_config(consumers)})
    cluster.start("A")
    client = QmgrClient(cluster.config_file, "publish")
    initial_used_bytes = cluster.get_client("A").call(GetStatus()).used_bytes
    producer_result = produce_load(client, load)
    # A clean stop moves what is still in the journal to the store.
    cluster.stop("A")
    cluster.start("A")
    used_bytes = cluster.get_client("A").call(GetStatus()).used_bytes - initial_used_bytes
    file_bytes = _get_allocated_bytes(cluster.get_data_directory("A"))

    depths = {queue.name: queue.depth for queue in cluster.get_client("A").call(ListQueues())}
    if incomplete_nodes := [node for node in consumers.values() if depths.get(node) != load.count]:
        raise BenchmarkError(
            f"{depths.get(incomplete_nodes[0], 0):,} messages wait for {incomplete_nodes[0]}, not {load.count:,}."
        )
    # The depth check above covers every destination. Only the copies for B are consumed and verified.
    cluster.start("B")
    consume_load(client, load, lambda: cluster.get_depth("B", QUEUE))
    return producer_result.end_time - producer_result.start_time, used_bytes / MIB, file_bytes / MIB


def _get_allocated_bytes(directory: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in directory.rglob("*"))
