"""The driver for qmgr, which uses its public client and default settings."""

import asyncio
import random
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle
from pathlib import Path
from typing import Any, TypeVar

import qmgr
from benchmarks.cluster import Cluster, format_address
from benchmarks.mixed import MESSAGE_CLASSES, build_attributes, check_attributes
from benchmarks.servers import HOST, find_free_port, is_listening, wait_until
from benchmarks.systems.driver import BodyHandler, Client, FailoverClient, Pair
from benchmarks.systems.java_clients import JavaClients
from benchmarks.workspaces import Workspace
from qmgr.api.limits import DEFAULT_LEASE
from qmgr.api.operating import ListChannels, Reload, StartChannels, StopChannels
from qmgr.api.tokens import CreateToken, Scope
from qmgr.config.loading import load_network
from qmgr.worker.worker import Worker, create_local_factory

T = TypeVar("T")

QUEUE = "IN"
"""The destination queue on B. It is also the inbox of the system of that name."""

_PARTITION_COUNTS = {"keys": 1000, "priorities": 10}


def _publish_mixed(publish: Callable[..., T], body: bytes) -> T:
    message_class, dedupe_key, headers, ttl_seconds = build_attributes(body)
    return publish(message_class, body, source="till", dedupe_key=dedupe_key, headers=headers, expiry=ttl_seconds)


@dataclass(frozen=True)
class QmgrClient(Client, FailoverClient):
    """A qmgr client. `option` is "mixed", or names one of the variants in `registry`."""

    config_file: Path
    option: str = ""
    url: str | None = None
    """The URL of a node that is both A and B, to use with `token` instead of the local sockets."""
    token: str | None = None

    def _connect(self, connect: Callable[..., T], node: str) -> T:
        return connect(self.url, token=self.token) if self.url else connect(self.config_file, node=node)

    def put_blocking(self, feeds: Sequence[Iterator[bytes]]) -> None:
        if len(feeds) > 1:
            asyncio.run(self._put_concurrently(feeds))
            return
        with self._connect(qmgr.connect, "A") as client:
            put = self._bind_options(client.put, client.publish)
            for body in feeds[0]:
                put(body)

    async def _put_concurrently(self, feeds: Sequence[Iterator[bytes]]) -> None:
        async def put_feed(client: qmgr.AsyncClient, feed: Iterator[bytes]) -> None:
            put = self._bind_options(client.put, client.publish)
            for body in feed:
                await put(body)

        async with AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(self._connect(qmgr.connect_async, "A")) for _ in feeds]
            await asyncio.gather(*map(put_feed, clients, feeds))

    def put_pipelined(self, bodies: Iterator[bytes], window: int) -> None:
        with self._connect(qmgr.connect, "A") as client:
            put = self._bind_options(client.put_nowait, client.publish_nowait)
            unconfirmed_puts: deque[qmgr.Pending] = deque()
            for body in bodies:
                if len(unconfirmed_puts) == window:
                    unconfirmed_puts.popleft().result()
                unconfirmed_puts.append(put(body))
            client.flush()

    def put_groups(self, groups: Iterator[list[bytes]]) -> None:
        with self._connect(qmgr.connect, "A") as client:
            put = self._bind_options(client.put_nowait, client.publish_nowait)
            for bodies in groups:
                for body in bodies:
                    put(body)
                client.flush()

    def _bind_options(self, put_to_queue: Callable[..., T], publish: Callable[..., T]) -> Callable[[bytes], T]:
        """Return a function that calls `put_to_queue` or `publish` with a body and the arguments for `option`."""
        put = partial(put_to_queue, f"{QUEUE}@B")
        partitions = range(_PARTITION_COUNTS.get(self.option, 0))
        match self.option:
            case "headers":
                numbers = count()
                return lambda body: put(body, headers={"type": "order", "shop": "SHOP17", "n": next(numbers)})
            case "keys":
                keys = cycle([f"customer-{partition}" for partition in partitions])
                return lambda body: put(body, key=next(keys))
            case "dedupe-keys":
                return lambda body: put(body, dedupe_key=f"order-{random.getrandbits(96):x}")
            case "priorities":
                priorities = cycle(partitions)
                return lambda body: put(body, priority=next(priorities))
            case "publish":
                return partial(publish, "order", source="till")
            case "one-key" | "one-key-handler":
                return partial(publish, "order", source="till", key="customer-1")
            case "mixed":
                return partial(_publish_mixed, publish)
        return put

    def consume(self, handle_body: BodyHandler, prefetch: int) -> None:
        if self.option == "one-key-handler":
            self._run_handler(handle_body)
            return
        is_mixed = self.option == "mixed"
        with self._connect(qmgr.connect, "B") as client:
            for message in client.consume(QUEUE):
                if is_mixed:
                    check_attributes(message.body, message.message_class, message.dedupe_key, message.headers)
                is_last = handle_body(message.body)
                message.ack()
                if is_last:
                    break

    def _run_handler(self, handle_body: BodyHandler) -> None:
        """Run the worker of `qmgr work`, with its defaults, until `handle_body` returns True."""
        app = qmgr.App(QUEUE)

        def handle_message(message: qmgr.Message) -> None:
            if handle_body(message.body):
                signal.raise_signal(signal.SIGTERM)

        for message_class in MESSAGE_CLASSES:
            app.incoming(message_class)(handle_message)
        Worker(app, create_local_factory(app, load_network(self.config_file)), 1, DEFAULT_LEASE).run()


def build_routing_config(consumers: dict[str, str]) -> dict[str, Any]:
    """Return the config sections that route A's classes to `consumers`, which maps system names to their nodes."""
    systems = {name: {"node": node, "groups": ["readers"]} for name, node in consumers.items()}
    return {
        "systems": {"till": {"node": "A"}, **systems},
        "classes": {name: {} for name in MESSAGE_CLASSES},
        "routes": [{"class": name, "source": "till", "destination": "readers"} for name in MESSAGE_CLASSES],
    }


def _start_proxy(workspace: Workspace) -> str:
    """Start tinyproxy, and return its URL."""
    port, config_file = find_free_port(), workspace.directory / "tinyproxy.conf"
    config_file.write_text(f"Port {port}\nListen {HOST}\n")
    workspace.start_server("tinyproxy", ["tinyproxy", "-d", "-c", config_file]).wait_until(lambda: is_listening(port))
    return f"http://{format_address(port)}"


class QmgrPair(Pair):
    """Two qmgr daemons connected by a channel: through a third node if `option` is "hop", or tinyproxy if "proxy"."""

    compresses = True
    stores_batches = True

    def __init__(self, workspace: Workspace, *, option: str = "") -> None:
        self.version = qmgr.__version__
        self.partition_count = _PARTITION_COUNTS.get(option, 1)
        self.link_port = self._target_port = find_free_port()
        nodes: dict[str, Any] = {
            "A": {"address": format_address(find_free_port())},
            "B": {"address": format_address(self.link_port), "listen": format_address(self.link_port)},
        }
        client_port = find_free_port()
        nodes["B"]["client_listen"] = format_address(client_port)
        self._network = {"nodes": nodes, **build_routing_config({QUEUE: "B"})}
        self._option = option
        if option == "hop":
            nodes["HOP"] = {"address": format_address(find_free_port())}
            nodes["A"]["via"] = "HOP"
        if option == "proxy":
            nodes["A"]["proxy"] = _start_proxy(workspace)
        self.cluster = Cluster(workspace, self._network, tls=option in ("tls", "proxy"))
        self.cluster.start(*nodes)
        self.client = QmgrClient(self.cluster.config_file, option)
        token = self.cluster.get_client("B").call(CreateToken("bench", Scope.OPERATE))
        self.java_clients = JavaClients(workspace, client_port, token.name, token.token, QUEUE)

    def prepare(self, size: int, port: int, *, mixed: bool = False) -> None:
        self.client = QmgrClient(self.cluster.config_file, "mixed" if mixed else self._option)
        client_a = self.cluster.get_client("A")
        client_a.call(StopChannels(pattern="A.TO.*"))
        wait_until(
            lambda: all(channel.state == "stopped" for channel in client_a.call(ListChannels(pattern="A.TO.*"))),
            "the channel to stop",
        )
        if port != self._target_port:
            self._target_port = port
            self._network["nodes"]["B"]["address"] = format_address(port)
            self.cluster.write_config(self._network)
            client_a.call(Reload())

    def start_link(self) -> None:
        self.cluster.get_client("A").call(StartChannels(pattern="A.TO.*"))

    def get_depth(self) -> int:
        return self.cluster.get_depth("B", QUEUE)
