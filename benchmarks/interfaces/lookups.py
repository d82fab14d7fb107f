"""Measures trace and listing latency as a queue grows: python -m benchmarks.interfaces.lookups"""

import random
import statistics
import time
from collections.abc import Callable

import click

import qmgr
from benchmarks.cluster import Cluster
from benchmarks.workspaces import CACHE_DIRECTORY, open_workspace
from qmgr.api.operating import ListMessages
from qmgr.api.status import Status

BATCH_SIZE = 10_000


def measure_median_ms(call: Callable[[], object]) -> float:
    """Return the median duration of 200 invocations of `call`, in milliseconds."""
    durations = []
    for _ in range(200):
        start_time = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations) * 1000


def measure_lookups(client: qmgr.Client, ids: list[str]) -> str:
    """Time traces of random entries of `ids` and listings of ORDERS. Return a report line."""
    calls: dict[str, Callable[[], object]] = {
        "trace by id": lambda: client.trace(random.choice(ids)),
        "by dedupe key": lambda: client.trace(f"order-{random.randrange(len(ids))}"),
        "list": lambda: client.call(ListMessages("ORDERS")),
        "list errors": lambda: client.call(ListMessages("ORDERS", Status.ERROR)),
    }
    return "   ".join(f"{name} {measure_median_ms(call):.2f} ms" for name, call in calls.items())


@click.command(help=__doc__)
@click.option("--count", default=10_000_000, show_default=True, help="Messages of 16 bytes to store.")
def main(count: int) -> None:
    with open_workspace(CACHE_DIRECTORY / "interfaces") as workspace:
        cluster = Cluster(workspace, {"nodes": {"HQ": {"queues": {"ORDERS": {}}}}})
        cluster.start("HQ")
        client = cluster.get_client("HQ")
        client.put_many("ORDERS", [bytes(16)] * 100)
        client.fail(client.get("ORDERS", 100), "test failure")
        ids: list[str] = []
        bodies = [bytes(16)] * (BATCH_SIZE - 1)
        for stored_count in range(BATCH_SIZE, count + 1, BATCH_SIZE):
            keyed_message = qmgr.Outgoing(bytes(16), {"dedupe_key": f"order-{len(ids)}"})
            ids.append(client.put_many("ORDERS", [keyed_message, *bodies])[0])
            if stored_count == BATCH_SIZE or stored_count + BATCH_SIZE > count:
                click.echo(f"{stored_count:>10,} stored   {measure_lookups(client, ids)}")


if __name__ == "__main__":
    main()
