"""Times a config push and `qmgr node list` with hundreds of managed nodes: python -m benchmarks.interfaces.fleet"""

import statistics
import sys
import time
from typing import Any

import click
import psutil

from benchmarks.cluster import Cluster, format_address
from benchmarks.errors import BenchmarkError
from benchmarks.servers import find_free_port, raise_open_file_limit, run_subprocess, wait_until
from benchmarks.workspaces import CACHE_DIRECTORY, open_workspace
from qmgr.api.fleet import FileState, ListNodes, PushFile
from qmgr.api.operating import GetStatus

SHOPS_PER_PROCESS = 75
LISTING_RUNS = 5


def build_network(shops: list[str]) -> dict[str, Any]:
    """Return a network config in which HQ manages the nodes named in `shops`."""
    return {
        "managed_by": "HQ",
        "nodes": {"HQ": {"address": format_address(find_free_port())}} | {shop: {} for shop in shops},
        "systems": {"erp": {"node": "HQ"}} | {f"till-{shop}": {"node": shop, "groups": ["tills"]} for shop in shops},
        "classes": {"order": {}},
    }


def wait_until_current(cluster: Cluster) -> None:
    """Wait until every node reports that it runs the manager's config."""

    def are_all_current() -> bool:
        return all(node.config_state is FileState.CURRENT for node in cluster.get_client("HQ").call(ListNodes()).nodes)

    wait_until(are_all_current, "every shop to report the manager's config", interval=0.05)


def push_config(cluster: Cluster) -> str:
    """Push the config and return its digest after every node has reported that it is active."""
    digest = cluster.get_client("HQ").call(PushFile()).config_digest
    wait_until_current(cluster)
    return digest


def expect_active_config(cluster: Cluster, shops: list[str], digest: str) -> None:
    """Raise `BenchmarkError` unless the active config of each node in `shops` has `digest`."""
    if any(cluster.get_client(shop).call(GetStatus()).config_digest != digest for shop in shops):
        raise BenchmarkError(f"A shop reported the config {digest}, but its active config differs.")


def get_cpu_seconds(cluster: Cluster, nodes: list[str]) -> float:
    """Return the total CPU time of the processes that run `nodes`."""
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in set(map(cluster.get_pid, nodes)))


def time_push(cluster: Cluster, network: dict[str, Any], shops: list[str]) -> str:
    """Write and push `network`, and return the elapsed and CPU times as text."""
    cluster.write_config(network)
    manager_cpu_before, shops_cpu_before = get_cpu_seconds(cluster, ["HQ"]), get_cpu_seconds(cluster, shops)
    start_time = time.perf_counter()
    digest = push_config(cluster)
    seconds = time.perf_counter() - start_time
    manager_cpu, shops_cpu = (
        get_cpu_seconds(cluster, ["HQ"]) - manager_cpu_before,
        get_cpu_seconds(cluster, shops) - shops_cpu_before,
    )
    expect_active_config(cluster, shops, digest)
    return f"{seconds:.1f} s (CPU: manager {manager_cpu:.1f} s, all shops {shops_cpu:.1f} s)"


def time_listing(cluster: Cluster, shops: list[str]) -> float:
    """Return the duration of `qmgr node list` in seconds, including interpreter startup."""
    start_time = time.perf_counter()
    output = run_subprocess([sys.executable, "-m", "qmgr", "-c", cluster.config_file, "-n", "HQ", "node", "list"])
    seconds = time.perf_counter() - start_time
    if len(output.splitlines()) != len(shops) + 1:
        raise BenchmarkError(f"Wrong node list: {len(output.splitlines())} lines, expected {len(shops) + 1}.")
    return seconds


@click.command(help=__doc__)
@click.option("--shops", "count", default=300, show_default=True)
@click.option(
    "--idle", default=300.0, show_default=True, help="Idle seconds to measure. Every shop reports within 300."
)
def main(count: int, idle: float) -> None:
    raise_open_file_limit()
    shops = [f"SHOP{number}" for number in range(1, count + 1)]
    network = build_network(shops)
    with open_workspace(CACHE_DIRECTORY / "interfaces") as workspace:
        cluster = Cluster(workspace, network)
        cluster.start("HQ")
        cluster.start_shared(shops, processes=-(-count // SHOPS_PER_PROCESS))
        wait_until_current(cluster)
        network["routes"] = [{"class": "order", "source": "tills", "destination": "erp"}]
        click.echo(f"push of a route: {time_push(cluster, network, shops)}")
        network["defaults"] = {"channel": {"retry_max": "20s"}}
        click.echo(
            f"push of a channel setting, with a trial period on every shop: {time_push(cluster, network, shops)}"
        )
        click.echo(
            f"qmgr node list: {statistics.median(time_listing(cluster, shops) for _ in range(LISTING_RUNS)):.2f} s"
        )
        click.echo(f"idle manager: {psutil.Process(cluster.get_pid('HQ')).cpu_percent(idle):.1f}% of a core")


if __name__ == "__main__":
    main()
