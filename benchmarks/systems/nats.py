"""NATS JetStream: A is a leaf node of B, and a stream on B sources the one on A."""

import asyncio
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import count
from typing import Any

import nats
import uvloop
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg
from nats.errors import NoRespondersError

from benchmarks.errors import BenchmarkError
from benchmarks.mixed import build_attributes, check_attributes
from benchmarks.servers import HOST, Server, find_free_port, is_listening, run_subprocess, wait_until
from benchmarks.systems.driver import LARGE_BODY_BYTES, BodyHandler, Client, Pair, get_ack_interval
from benchmarks.systems.nats_batches import (
    SUBJECT,
    Confirmations,
    Outgoing,
    Publisher,
    publish_atomic_batches,
    publish_fast_ingest,
)
from benchmarks.systems.programs import NATS
from benchmarks.workspaces import Workspace

_DELIVERIES = "deliveries"


async def connect_to_server(port: int) -> Connection:
    """Return a connection to the server at the loopback port `port`."""
    return await nats.connect(f"nats://{HOST}:{port}", allow_reconnect=False)


def _build_plain(body: bytes) -> Outgoing:
    return SUBJECT, body, None


def build_mixed_message(body: bytes) -> Outgoing:
    """Return the message of a mixed load that has `body`."""
    message_class, dedupe_key, headers, ttl_seconds = build_attributes(body)
    headers["Nats-Msg-Id"], headers["Nats-TTL"] = dedupe_key, str(ttl_seconds)
    return f"{SUBJECT}.{message_class}", body, headers


def read_version() -> str:
    """Return the version of the installed server."""
    return run_subprocess([NATS.get_path(), "--version"]).split()[-1].lstrip("v")


def start_nats_server(
    workspace: Workspace, name: str, port: int, jetstream: Mapping[str, object], settings: Mapping[str, object]
) -> Server:
    """Start a server with these further `jetstream` and top-level `settings`, and wait until it listens on `port`."""
    config = {
        "server_name": name,
        "listen": f"{HOST}:{port}",
        "max_payload": 2 << 20,
        "max_pending": 256 << 20,
        "jetstream": {"store_dir": str(workspace.directory / name), **jetstream},
        **settings,
    }
    file = workspace.directory / f"{name}.conf"
    file.write_text(json.dumps(config, indent=2, ensure_ascii=False))
    server = workspace.start_server(name, [NATS.get_path(), "-c", file])
    server.wait_until(lambda: is_listening(port))
    return server


async def request_api(connection: Connection, subject: str, body: object, timeout: float) -> dict[str, Any]:
    """Send `body`, if any, as JSON to the JetStream API's `subject`, and return the decoded response."""
    reply = await connection.request(subject, json.dumps(body).encode() if body else b"", timeout=timeout)
    response: dict[str, Any] = json.loads(reply.data)
    return response


def build_consumer_request(*, is_large: bool) -> dict[str, object]:
    """Return the request that creates the consumer of the stream IN, tuned for small or large messages."""
    config = {
        "durable_name": "reader",
        "deliver_subject": _DELIVERIES,
        "ack_policy": "explicit" if is_large else "all",
        "max_ack_pending": 32 if is_large else 4000,
    }
    return {"stream_name": "IN", "config": config}


def get_consumer_depth(consumer_info: Mapping[str, int]) -> int:
    """Return the number of messages that the consumer has not acked."""
    return consumer_info["num_pending"] + consumer_info["num_ack_pending"]


@dataclass(frozen=True)
class NatsClient(Client):
    """A nats-py client on uvloop. `ack_each` disables cumulative acks."""

    port_a: int
    port_b: int
    publisher: Publisher
    ack_each: bool
    mixed: bool

    def put_blocking(self, feeds: Sequence[Iterator[bytes]]) -> None:
        uvloop.run(self._put_blocking(feeds))

    def put_pipelined(self, bodies: Iterator[bytes], window: int) -> None:
        uvloop.run(self._put_pipelined(bodies, window))

    def consume(self, handle_body: BodyHandler, prefetch: int) -> None:
        uvloop.run(self._consume(handle_body, 1 if self.ack_each else get_ack_interval(prefetch)))

    async def _put_blocking(self, feeds: Sequence[Iterator[bytes]]) -> None:
        async def put_feed(connection: Connection, feed: Iterator[bytes]) -> None:
            jetstream = connection.jetstream(timeout=60)
            for subject, body, headers in map(build_mixed_message if self.mixed else _build_plain, feed):
                await jetstream.publish(subject, body, headers=headers)

        async with AsyncExitStack() as stack:
            connections = [await stack.enter_async_context(await connect_to_server(self.port_a)) for _ in feeds]
            await asyncio.gather(*map(put_feed, connections, feeds))

    async def _put_pipelined(self, bodies: Iterator[bytes], window: int) -> None:
        async with await connect_to_server(self.port_a) as connection:
            confirmations = Confirmations(connection.new_inbox())
            await connection.subscribe(f"{confirmations.inbox}.>", cb=confirmations.handle_reply)
            messages = map(build_mixed_message if self.mixed else _build_plain, bodies)
            await self.publisher(connection, messages, window, confirmations)

    async def _consume(self, handle_body: BodyHandler, interval: int) -> None:
        done_event = asyncio.Event()
        numbers = count(1)
        errors: list[BenchmarkError] = []

        async def handle_message(message: Msg) -> None:
            if self.mixed:
                headers = message.headers or {}
                try:
                    check_attributes(
                        message.data, message.subject.partition(".")[2], headers.get("Nats-Msg-Id"), headers
                    )
                except BenchmarkError as error:
                    # nats-py would only log an exception of this callback.
                    errors.append(error)
                    done_event.set()
            if handle_body(message.data):
                await message.ack()
                done_event.set()
            elif next(numbers) % interval == 0:
                await message.ack()

        async with await connect_to_server(self.port_b) as connection:
            await connection.subscribe(_DELIVERIES, cb=handle_message)
            await done_event.wait()
            await connection.flush()
        if errors:
            raise errors[0]


class NatsPair(Pair):
    """Two NATS servers connected as leaf node and hub. `sync` makes them sync every write."""

    compresses = True
    client: NatsClient

    def __init__(self, workspace: Workspace, *, sync: bool) -> None:
        self._workspace, self._sync = workspace, sync
        self.version = read_version()
        self._ports = {"A": find_free_port(), "B": find_free_port()}
        self.link_port = find_free_port()
        self._loop = workspace.stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        self._start_server("B", {"listen": f"{HOST}:{self.link_port}", "compression": "s2_auto"})
        self._connection = self._loop.run(connect_to_server(self._ports["B"]))
        workspace.stack.callback(lambda: self._loop.run(self._connection.close()))
        self._leaf_server = self._start_leaf(self.link_port)

    def prepare(self, size: int, port: int, *, mixed: bool = False) -> None:
        self._call_api("B", "STREAM.DELETE.IN", ignore_error=True)
        self._call_api("A", "STREAM.DELETE.OUT", ignore_error=True)
        if port != self._target_port:
            self._leaf_server.stop()
            self._leaf_server = self._start_leaf(port)
        # Limits retention is faster for small messages, and work-queue retention for large ones.
        self._is_large = size >= LARGE_BODY_BYTES
        self._stream_config: dict[str, object] = {
            "storage": "file",
            "retention": "workqueue" if self._is_large else "limits",
        }
        if not self._sync:
            self._stream_config["persist_mode"] = "async"
        if mixed:
            self._stream_config["allow_msg_ttl"] = True
        publisher = publish_atomic_batches if self._sync and not self._is_large else publish_fast_ingest
        self.client = NatsClient(self._ports["A"], self._ports["B"], publisher, ack_each=self._is_large, mixed=mixed)
        out_config = {
            "name": "OUT",
            "subjects": [SUBJECT, f"{SUBJECT}.*"],
            "allow_atomic": self._sync,
            "allow_batched": True,
        }
        self._call_api("A", "STREAM.CREATE.OUT", self._stream_config | out_config)

    def start_link(self) -> None:
        source = {"name": "OUT", "external": {"api": "$JS.A.API"}}
        self._call_api("B", "STREAM.CREATE.IN", self._stream_config | {"name": "IN", "sources": [source]})
        self._call_api("B", "CONSUMER.CREATE.IN.reader", build_consumer_request(is_large=self._is_large))

    def get_depth(self) -> int:
        return get_consumer_depth(self._call_api("B", "CONSUMER.INFO.IN.reader"))

    def _start_leaf(self, port: int) -> Server:
        self._target_port = port
        compression = "off" if port == self.link_port else "s2_best"
        server = self._start_server(
            "A", {"remotes": [{"url": f"nats-leaf://{HOST}:{port}", "compression": compression}]}
        )
        wait_until(self._is_leaf_connected, "the leaf node to connect")
        return server

    def _is_leaf_connected(self) -> bool:
        try:
            return bool(self._call_api("A", "INFO", timeout=1))
        except (NoRespondersError, TimeoutError):
            return False

    def _start_server(self, name: str, leafnodes: dict[str, object]) -> Server:
        jetstream = {"domain": name} | ({"sync_interval": "always"} if self._sync else {})
        # The connection that manages the streams is idle while the other systems run.
        settings = {"ping_interval": "1h", "leafnodes": leafnodes}
        return start_nats_server(self._workspace, name, self._ports[name], jetstream, settings)

    def _call_api(
        self, domain: str, operation: str, body: object = None, *, ignore_error: bool = False, timeout: float = 30
    ) -> dict[str, Any]:
        response = self._loop.run(request_api(self._connection, f"$JS.{domain}.API.{operation}", body, timeout))
        if "error" in response and not ignore_error:
            raise BenchmarkError(f"NATS rejected {operation}: {response['error']}")
        return response
