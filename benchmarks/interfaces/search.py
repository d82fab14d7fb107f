"""Measures a search by header of waiting messages and of history: python -m benchmarks.interfaces.search"""

import json
import resource
import sys
import time
from collections.abc import Callable
from http.client import HTTPConnection
from urllib.parse import urlencode

import click
import psutil
from xxhash import xxh3_64_digest

from benchmarks.cluster import Cluster, format_address
from benchmarks.errors import BenchmarkError
from benchmarks.servers import HOST, find_free_port, run_subprocess
from benchmarks.workspaces import CACHE_DIRECTORY, open_workspace
from qmgr.api import headers, ids
from qmgr.api.messaging import Batch, Put, Target
from qmgr.api.segment import Segment
from qmgr.api.tokens import CreateToken, Scope

BODY = bytes(100)
_MESSAGES_PER_PUT = 1000
#: By the number of messages in a batch: the target for a million messages, in seconds.
_TARGET_SECONDS = {1000: 3, 1: 15}


def _build_batch(numbers: range) -> Batch:
    column: list[bytes | None] = [headers.encode({"order_id": number, "region": "north"}) for number in numbers]
    content = Segment([BODY] * len(numbers), column).encode()
    return Batch(ids.generate_batch_id(), len(numbers), xxh3_64_digest(content), len(content), [memoryview(content)])


def _put_orders(cluster: Cluster, count: int, batch_size: int) -> None:
    """Put `count` orders on SHOP in batches of `batch_size`, and wait until they are on HQ."""
    for start in range(0, count, _MESSAGES_PER_PUT):
        numbers = range(start, min(start + _MESSAGES_PER_PUT, count))
        batches = [_build_batch(numbers[index : index + batch_size]) for index in range(0, len(numbers), batch_size)]
        cluster.get_client("SHOP").call(Put(Target("ORDERS@HQ"), batches))
    while cluster.get_depth("HQ", "ORDERS") < count:
        time.sleep(0.2)


def _process_orders(cluster: Cluster) -> None:
    client = cluster.get_client("HQ")
    while messages := client.get("ORDERS", 1000):
        client.ack(messages)
        last_id = messages[-1].id
    while cluster.get_client("SHOP").trace(last_id)[0].copies[0].remote_status != "processed":
        time.sleep(0.2)


def _wait_until_idle(daemons: list[psutil.Process]) -> None:
    """Wait until the daemons have finished archiving, which begins some seconds after the last change."""
    previous_time = -1.0
    while (cpu_time := _read_cpu_time(daemons)) - previous_time > 0.3:
        previous_time = cpu_time
        time.sleep(6)


def _read_cpu_time(daemons: list[psutil.Process]) -> float:
    """Return the CPU seconds of `daemons`, of this process and of the commands that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    daemon_time = sum(sum(daemon.cpu_times()[:2]) for daemon in daemons)
    return float(daemon_time + time.process_time() + children.ru_utime + children.ru_stime)


def _search_with_cli(cluster: Cluster, node: str, selector: str) -> list[str]:
    arguments = ["-c", str(cluster.config_file), "-n", "HQ", "message", "search", "--on", node, "--where", selector]
    output = run_subprocess([sys.executable, "-m", "qmgr", *arguments, "--json"])
    return [message["status"] for message in json.loads(output)]


def _search_with_http(port: int, token: str, node: str, selector: str) -> list[str]:
    connection, statuses, query = HTTPConnection(HOST, port), [], {"on": node, "selector": selector}
    while True:
        connection.request("GET", f"/v1/search?{urlencode(query)}", headers={"Authorization": f"Bearer {token}"})
        page = json.load(connection.getresponse())
        statuses += [message["status"] for message in page["messages"]]
        if page["next"] is None:
            connection.close()
            return statuses
        query["after"] = page["next"]


def _measure_searches(count: int, batch_size: int, *, process: bool) -> None:
    with open_workspace(CACHE_DIRECTORY / "interfaces") as workspace:
        port = find_free_port()
        hq = {"address": format_address(find_free_port()), "http": format_address(port), "queues": {"ORDERS": {}}}
        cluster = Cluster(workspace, {"managed_by": "HQ", "nodes": {"HQ": hq, "SHOP": {}}})
        cluster.start("HQ", "SHOP")
        token = cluster.get_client("HQ").call(CreateToken("bench", Scope.READ)).token
        daemons = [psutil.Process(cluster.get_pid(node)) for node in ("HQ", "SHOP")]
        selector = f"order_id = {count - 1}"

        def measure_state(state: str, node: str, expected_statuses: set[str]) -> None:
            searches: dict[str, Callable[[], list[str]]] = {
                "CLI": lambda: _search_with_cli(cluster, node, selector),
                "HTTP": lambda: _search_with_http(port, token, node, selector),
            }
            for interface, search in searches.items():
                start_time, start_cpu_time = time.perf_counter(), _read_cpu_time(daemons)
                statuses = search()
                wall_time, cpu_time = time.perf_counter() - start_time, _read_cpu_time(daemons) - start_cpu_time
                if len(statuses) != 1 or statuses[0] not in expected_statuses:
                    raise BenchmarkError(f"The search found {statuses}; expected one of {sorted(expected_statuses)}.")
                verdict = "   MISS" if wall_time > _TARGET_SECONDS[batch_size] * max(count / 1e6, 1) else ""
                click.echo(
                    f"{batch_size:>10,}  {state:<10}{interface:<10}{cpu_time:>6.2f} s{wall_time:>7.2f} s{verdict}"
                )

        try:
            _put_orders(cluster, count, batch_size)
            _wait_until_idle(daemons)
            measure_state("waiting", "HQ", {"new"})
            measure_state("sent", "SHOP", {"sent", "new"})
            if process:
                _process_orders(cluster)
                _wait_until_idle(daemons)
                measure_state("processed", "SHOP", {"processed"})
        finally:
            cluster.require_running()


@click.command(help=__doc__)
@click.option("--count", type=click.IntRange(1), default=1_000_000, show_default=True, help="Messages of 100 bytes.")
@click.option(
    "--batch-size", "batch_sizes", type=click.Choice(list(_TARGET_SECONDS)), multiple=True, help="Default: both."
)
@click.option("--process", is_flag=True, help="Also consume every message, and search the history again.")
def main(count: int, batch_sizes: tuple[int, ...], process: bool) -> None:
    click.echo(f"{'batch size':>10}  {'messages':<10}{'interface':<10}{'CPU':>8}{'wall':>9}")
    for batch_size in batch_sizes or _TARGET_SECONDS:
        _measure_searches(count, batch_size, process=process)


if __name__ == "__main__":
    main()
