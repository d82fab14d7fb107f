"""Measures the throughput of a no-op handler: python -m benchmarks.interfaces.handlers"""

import sys
import time

import click
import psutil

import qmgr
from benchmarks.bodies import KIB
from benchmarks.cluster import Cluster
from benchmarks.errors import BenchmarkError
from benchmarks.servers import wait_until
from benchmarks.workspaces import CACHE_DIRECTORY, REPOSITORY_ROOT, open_workspace
from qmgr.api.operating import GetStatus

sync_app = qmgr.App("erp")
async_app = qmgr.App("erp")

NETWORK = {
    "nodes": {"HQ": {}},
    "systems": {"erp": {"node": "HQ"}, "till": {"node": "HQ"}},
    "classes": {"order": {}},
    "routes": [{"class": "order", "source": "till", "destination": "erp"}],
}


@sync_app.incoming("order")
def ignore_message(message: qmgr.Message) -> None:
    """Do nothing, so that only the worker's overhead is measured."""


@async_app.incoming("order")
async def ignore_message_async(message: qmgr.Message) -> None:
    """Do nothing, so that only the async worker's overhead is measured."""


def measure_throughput(app: str, concurrency: int, count: int, key_count: int) -> str:
    """Time `count` messages from the worker's start until the node has synced the last ack. Return a report line."""
    with open_workspace(CACHE_DIRECTORY / "interfaces") as workspace:
        cluster = Cluster(workspace, NETWORK)
        cluster.start("HQ")
        client = cluster.get_client("HQ")
        for number in range(count):
            client.publish_nowait(
                "order", bytes(KIB), source="till", key=f"k{number % key_count}" if key_count else None
            )
        client.flush()
        node = psutil.Process(cluster.get_pid("HQ"))
        node_cpu_before, start_time = sum(node.cpu_times()[:2]), time.perf_counter()
        command = [
            sys.executable,
            "-m",
            "qmgr",
            "-c",
            str(cluster.config_file),
            "work",
            f"benchmarks.interfaces.handlers:{app}",
        ]
        worker = workspace.start_server(
            "worker", [*command, f"--concurrency={concurrency}"], {"PYTHONPATH": str(REPOSITORY_ROOT)}
        )
        wait_until(lambda: not cluster.get_depth("HQ", "erp"), "the inbox to empty", interval=0.05)
        seconds = time.perf_counter() - start_time
        if client.call(GetStatus()).failed:
            raise BenchmarkError("Some messages failed.")
        cpu_seconds = sum(psutil.Process(worker.pid).cpu_times()[:2]), sum(node.cpu_times()[:2]) - node_cpu_before
    return (
        f"{app:<10}  concurrency {concurrency:<3} keys {key_count:<6,} {count / seconds:>9,.0f}/s   "
        f"CPU per message: worker {cpu_seconds[0] / count * 1e6:.1f} µs, node {cpu_seconds[1] / count * 1e6:.1f} µs"
    )


@click.command(help=__doc__)
@click.option("--count", default=300_000, show_default=True, help="Messages of 1 KiB that wait in the inbox.")
def main(count: int) -> None:
    for app, concurrency, key_count in [
        ("sync_app", 1, 0),
        ("sync_app", 8, 0),
        ("async_app", 8, 0),
        ("sync_app", 1, 10_000),
    ]:
        click.echo(measure_throughput(app, concurrency, count, key_count))


if __name__ == "__main__":
    main()
