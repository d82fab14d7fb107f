"""Measures durable puts over HTTP, single and batched: `python -m benchmarks.interfaces.http`."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import click
import psutil

from benchmarks.cluster import Cluster, format_address
from benchmarks.servers import HOST, find_free_port
from benchmarks.workspaces import CACHE_DIRECTORY, open_workspace
from qmgr.api.messaging import Hello
from qmgr.api.tokens import CreateToken, Scope

BODY = "x" * 1024
BATCH_SIZE = 500


def _build_request(resource: str, token: str, body: str) -> bytes:
    head = f"POST /v1/queues/ORDERS/{resource} HTTP/1.1\r\nHost: hq\r\nAuthorization: Bearer {token}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def _send_requests(deadline: float, port: int, request: bytes) -> int:
    """Send `request` sequentially on one connection until `deadline`, and return the number of responses."""
    count = 0
    with socket.create_connection((HOST, port)) as connection:
        while time.monotonic() < deadline:
            connection.sendall(request)
            response = HTTPResponse(connection)
            response.begin()
            text = response.read()
            if response.status != 200:
                raise click.ClickException(text.decode())
            count += 1
    return count


def _measure_puts(name: str, messages_per_request: int, client_count: int, seconds: float) -> None:
    with open_workspace(CACHE_DIRECTORY / "http") as workspace:
        port = find_free_port()
        network = {
            "nodes": {"HQ": {"http": format_address(port), "queues": {"ORDERS": {}}}},
            "systems": {"erp": {"node": "HQ"}},
        }
        cluster = Cluster(workspace, network)
        cluster.start("HQ")
        client, daemon = cluster.get_client("HQ"), psutil.Process(cluster.get_pid("HQ"))
        token = client.call(CreateToken("bench", Scope.SYSTEM, "erp", put=("ORDERS",))).token
        batch = json.dumps({"messages": [{"body": BODY}] * messages_per_request})
        request = (
            _build_request("messages", token, BODY)
            if messages_per_request == 1
            else _build_request("batch", token, batch)
        )
        cpu_time, start_time, max_latency = sum(daemon.cpu_times()[:2]), time.monotonic(), 0.0
        with ThreadPoolExecutor(client_count) as pool:
            futures = [pool.submit(_send_requests, start_time + seconds, port, request) for _ in range(client_count)]
            while (request_time := time.monotonic()) < start_time + seconds:
                # This request waits for the same core loop iteration that would send a heartbeat.
                client.call(Hello())
                max_latency = max(max_latency, time.monotonic() - request_time)
                time.sleep(0.02)
            count = messages_per_request * sum(future.result() for future in futures)
        duration, cpu_time = time.monotonic() - start_time, sum(daemon.cpu_times()[:2]) - cpu_time
        if (depth := cluster.get_depth("HQ", "ORDERS")) != count:
            raise click.ClickException(f"{count:,} messages were accepted, but the queue depth is {depth:,}.")
        click.echo(
            f"{name}, {client_count} callers: {count / duration:,.0f} messages/s; {cpu_time / count * 1e6:,.1f} µs "
            f"of the daemon's CPU time each; the longest wait for the core loop was {max_latency * 1000:,.0f} ms"
        )


@click.command()
@click.option("--seconds", default=5.0, show_default=True, help="Duration of each of the two measurements.")
def main(seconds: float) -> None:
    """Put 1 KiB messages on a dedicated node, and check that all are stored."""
    _measure_puts("Single puts", 1, 32, seconds)
    _measure_puts(f"Batches of {BATCH_SIZE}", BATCH_SIZE, 4, seconds)


if __name__ == "__main__":
    main()
