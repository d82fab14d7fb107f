"""Network configs for the node HQ, and the setup and verification operations that the cases share."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import qmgr
from benchmarks.cluster import Cluster
from benchmarks.errors import BenchmarkError
from benchmarks.interfaces import fleet
from benchmarks.sweep.profiles import MessageChecker, MessageProfile, MessageSpec
from benchmarks.sweep.trial import expect_equal
from qmgr.api.operating import GetStatus

#: Seconds after which an expected message counts as lost.
RECEIVE_TIMEOUT_SECONDS = 20


def build_local_network(queues: Iterable[str] = ("ORDERS",), **settings: str) -> dict[str, Any]:
    """Return a single-node config that routes orders from `till` to `erp`, and invoices back."""
    return {
        "nodes": {"HQ": {"queues": {queue: {} for queue in queues}, **settings}},
        "systems": {"erp": {"node": "HQ"}, "till": {"node": "HQ"}},
        "classes": {"order": {}, "invoice": {}},
        "routes": [
            {"class": "order", "source": "till", "destination": "erp"},
            {"class": "invoice", "source": "erp", "destination": "till"},
        ],
    }


def generate_names(prefix: str, count: int) -> list[str]:
    """Return `count` names that consist of `prefix` and an index from 0."""
    return [f"{prefix}{number}" for number in range(count)]


def build_retail_network(shop_count: int, **settings: str) -> dict[str, Any]:
    """Return a config with HQ and `shop_count` shops. Each shop has a route in both directions and a queue on HQ."""
    names = generate_names("SHOP", shop_count)
    network = fleet.build_network(names)
    network["nodes"]["HQ"] |= {"queues": {f"FROM.{shop}": {} for shop in names}, **settings}
    network["classes"]["price"] = {}
    network["routes"] = [{"class": "price", "source": "erp", "destination": "tills"}]
    network["routes"] += [{"class": "order", "source": f"till-{shop}", "destination": "erp"} for shop in names]
    return network


def put_messages(client: qmgr.Client, specs: Iterable[MessageSpec]) -> None:
    """Put `specs` without blocking, then wait for all confirmations."""
    for queue, body, options in specs:
        client.put_nowait(queue, body, **options)
    client.flush()


def publish_orders(client: qmgr.Client, specs: Iterable[MessageSpec]) -> None:
    """Publish `specs` as orders, which are routed to the inbox of `erp`, and wait for all confirmations."""
    for _, body, options in specs:
        client.publish_nowait("order", body, source="till", **options)
    client.flush()


def drain_queue(client: qmgr.Client, queue: str, checker: MessageChecker, count: int) -> None:
    """Get, check and ack messages from `queue` until `count` have been received or a get times out."""
    while count > 0 and (messages := client.get(queue, 1000, RECEIVE_TIMEOUT_SECONDS)):
        for message in messages:
            checker.check_message(message.body, message.headers, message.key)
        client.ack(messages)
        count -= len(messages)


def verify_stored(
    client: qmgr.Client, profile: MessageProfile, specs: list[MessageSpec], queue: str | None = None
) -> None:
    """Consume and check `specs` from `queue`, or by default from their own queues. The node must then be empty."""
    checker = MessageChecker(profile, specs)
    for name in profile.queues:
        drain_queue(client, queue or name, checker, profile.count_for_queue(len(specs), name))
    verify_complete(client, checker)


def verify_complete(client: qmgr.Client, checker: MessageChecker) -> None:
    """Raise `BenchmarkError` unless `checker` received every message intact and the node is empty."""
    checker.check_complete()
    expect_empty(client)


def expect_empty(client: qmgr.Client) -> None:
    """Raise `BenchmarkError` if the node holds a waiting, failed or dead-lettered message."""
    status = client.call(GetStatus())
    expect_equal("numbers of waiting, failed and dead messages", (status.depth, status.failed, status.dead), (0, 0, 0))


def build_command(cluster: Cluster, *arguments: str | Path) -> list[str | Path]:
    """Return the command line that runs `qmgr` with `arguments` on HQ."""
    return [sys.executable, "-m", "qmgr", "-c", cluster.config_file, "-n", "HQ", *arguments]


def run_command(cluster: Cluster, *arguments: str | Path) -> Path:
    """Run `qmgr` on HQ and return the file that holds its stdout. The next command overwrites that file."""
    output = cluster.config_file.with_name("output")
    with output.open("wb") as file:
        process = subprocess.run(build_command(cluster, *arguments), stdout=file, stderr=subprocess.PIPE, check=False)
    if process.returncode:
        output_tail = (output.read_bytes() + process.stderr)[-1000:].decode(errors="replace")
        raise BenchmarkError(f"qmgr {arguments[0]} exited with {process.returncode}:\n{output_tail}")
    return output
