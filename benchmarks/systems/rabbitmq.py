"""RabbitMQ: a shovel on A moves a queue's messages to B, acking each when B has confirmed it."""

import base64
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from itertools import count, islice
from typing import Any, Literal

import pika
from pika.adapters.select_connection import IOLoop
from pika.channel import Channel

from benchmarks.errors import BenchmarkError
from benchmarks.mixed import build_attributes, check_attributes
from benchmarks.servers import HOST, Server, find_free_port, is_listening
from benchmarks.systems.driver import LARGE_BODY_BYTES, BodyHandler, Client, FailoverClient, Pair, get_ack_interval
from benchmarks.systems.java_clients import JavaClients
from benchmarks.systems.programs import RABBITMQ
from benchmarks.workspaces import Workspace

_PERSISTENT = pika.BasicProperties(delivery_mode=2)


def build_parameters(port: int) -> pika.ConnectionParameters:
    """Return the parameters of a connection to the loopback port `port`."""
    return pika.ConnectionParameters(HOST, port, heartbeat=0)


def _build_mixed_properties(body: bytes) -> pika.BasicProperties:
    message_class, dedupe_key, headers, ttl_seconds = build_attributes(body)
    return pika.BasicProperties(
        delivery_mode=2,
        type=message_class,
        message_id=dedupe_key,
        headers=dict(headers),
        expiration=f"{ttl_seconds}000",
    )


class _Session:
    """One channel on its own connection. `_run_sessions` calls `start`, and returns when all have called `close`."""

    channel: Channel
    failure = "the connection ended"

    def set_up(self, on_ready: Callable[[object], None]) -> None:
        """Configure `channel`, and call `on_ready` when the broker has replied."""
        raise NotImplementedError

    def start(self) -> None:
        raise NotImplementedError

    def close(self, failure: str = "") -> None:
        self.failure = failure
        self.channel.connection.close()


def _run_sessions(port: int, sessions: Sequence[_Session]) -> None:
    """Run `sessions` on pika's own event loop, which is its fastest adapter. They start when all are connected."""
    ioloop = IOLoop()
    ready_numbers, closed_numbers = count(1), count(1)
    failures: list[str] = []

    def on_ready(_: object) -> None:
        if next(ready_numbers) == len(sessions):
            for session in sessions:
                session.start()

    def connect_session(session: _Session) -> None:
        def on_channel_open(channel: Channel) -> None:
            session.channel = channel
            session.set_up(on_ready)

        def on_connection_open(connection: Any) -> None:
            connection.channel(on_open_callback=on_channel_open)

        def on_connection_closed(_: object, reason: object) -> None:
            if session.failure:
                failures.append(f"{session.failure} ({reason!r})")
            if failures or next(closed_numbers) == len(sessions):
                ioloop.stop()

        pika.SelectConnection(
            build_parameters(port), on_connection_open, on_connection_closed, on_connection_closed, ioloop
        )

    for session in sessions:
        connect_session(session)
    ioloop.start()
    ioloop.close()
    if failures:
        raise BenchmarkError(f"RabbitMQ: {failures[0]}")


class _Publisher(_Session):
    def __init__(self, bodies: Iterator[bytes], window: int, queue: str, *, mixed: bool) -> None:
        self._bodies, self._window, self._queue, self._mixed = bodies, window, queue, mixed
        self._tags = count(1)
        self._unconfirmed_tags: set[int] = set()
        self._last_confirmed_tag = 0

    def set_up(self, on_ready: Callable[[object], None]) -> None:
        self.channel.confirm_delivery(self._on_confirm, callback=on_ready)

    def start(self) -> None:
        self._fill_window()

    def _fill_window(self) -> None:
        for body in islice(self._bodies, self._window - len(self._unconfirmed_tags)):
            properties = _build_mixed_properties(body) if self._mixed else _PERSISTENT
            self.channel.basic_publish("", self._queue, body, properties)
            self._unconfirmed_tags.add(next(self._tags))
        if not self._unconfirmed_tags:
            self.close()

    def _on_confirm(self, frame: Any) -> None:
        tag = frame.method.delivery_tag
        if isinstance(frame.method, pika.spec.Basic.Nack):
            self.close("a message was rejected")
            return
        if frame.method.multiple:
            self._unconfirmed_tags.difference_update(range(self._last_confirmed_tag + 1, tag + 1))
            self._last_confirmed_tag = tag
        else:
            self._unconfirmed_tags.remove(tag)
        self._fill_window()


class _GroupPublisher(_Publisher):
    """Publishes the messages of each of `groups` together, once those of the previous group are confirmed."""

    def __init__(self, groups: Iterator[list[bytes]], queue: str) -> None:
        super().__init__(iter(()), 0, queue, mixed=True)
        self._groups = groups

    def _fill_window(self) -> None:
        if not self._unconfirmed_tags:
            bodies = next(self._groups, [])
            self._bodies, self._window = iter(bodies), len(bodies)
            super()._fill_window()


class _Consumer(_Session):
    def __init__(self, handle_body: BodyHandler, prefetch: int, *, mixed: bool) -> None:
        self._handle_body, self._prefetch, self._interval = handle_body, prefetch, get_ack_interval(prefetch)
        self._mixed = mixed

    def set_up(self, on_ready: Callable[[object], None]) -> None:
        self.channel.basic_qos(prefetch_count=self._prefetch, callback=on_ready)

    def start(self) -> None:
        self.channel.basic_consume("IN", self._on_delivery)

    def _on_delivery(self, channel: Channel, method: Any, properties: Any, body: bytes) -> None:
        if self._mixed:
            check_attributes(body, properties.type, properties.message_id, properties.headers or {})
        is_last = self._handle_body(body)
        if is_last or method.delivery_tag % self._interval == 0:
            channel.basic_ack(method.delivery_tag, multiple=True)
        if is_last:
            self.close()


@dataclass(frozen=True)
class PikaClient(Client, FailoverClient):
    """An AMQP 0-9-1 client that uses publisher confirms and cumulative acks."""

    port_a: int
    port_b: int
    mixed: bool = False
    put_queue: str = "OUT"

    def put_blocking(self, feeds: Sequence[Iterator[bytes]]) -> None:
        _run_sessions(self.port_a, [_Publisher(feed, 1, self.put_queue, mixed=self.mixed) for feed in feeds])

    def put_pipelined(self, bodies: Iterator[bytes], window: int) -> None:
        _run_sessions(self.port_a, [_Publisher(bodies, window, self.put_queue, mixed=self.mixed)])

    def put_groups(self, groups: Iterator[list[bytes]]) -> None:
        # The broker at `port_a` resends the unconfirmed messages to the queue's new leader.
        _run_sessions(self.port_a, [_GroupPublisher(groups, self.put_queue)])

    def consume(self, handle_body: BodyHandler, prefetch: int) -> None:
        _run_sessions(self.port_b, [_Consumer(handle_body, prefetch, mixed=self.mixed)])


class ErlangHost:
    """Starts brokers that share a port mapper and a cookie. `env` is the environment of RabbitMQ's programs."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._program = RABBITMQ.get_path()
        epmd_port = find_free_port()
        self.env = {
            "PATH": f"{self._program.parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(workspace.directory),
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(epmd_port),
        }
        # By default, Erlang starts a port mapper that listens on all interfaces and outlives the run.
        workspace.start_server("epmd", ["epmd"], self.env).wait_until(lambda: is_listening(epmd_port))
        (workspace.directory / ".erlang.cookie").touch(0o600)
        (workspace.directory / ".erlang.cookie").write_text(os.urandom(16).hex())

    def start_broker(self, name: str, port: int, plugins: str, settings: str) -> Server:
        """Start the broker `name`, with a comma-separated list of `plugins` and further lines of `settings`."""
        home = self._workspace.directory / name
        home.mkdir(exist_ok=True)
        (home / "plugins").write_text(f"[{plugins}].\n")
        (home / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {HOST}:{port}\ndistribution.listener.interface = {HOST}\n{settings}"
        )
        env = {
            "RABBITMQ_NODENAME": f"{name.lower()}@localhost",
            "RABBITMQ_DIST_PORT": str(find_free_port()),
            "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(home / "data"),
            "RABBITMQ_LOG_BASE": str(home / "log"),
        }
        return self._workspace.start_server(name, [self._program], self.env | env)


class RabbitPair(Pair):
    """Two RabbitMQ brokers with queues of `queue_type`, connected by a shovel."""

    client: PikaClient

    def __init__(self, workspace: Workspace, *, queue_type: Literal["quorum", "classic"]) -> None:
        port_a, port_b, self._management_port = (find_free_port() for _ in range(3))
        self.client = PikaClient(port_a, port_b)
        self.java_clients = JavaClients(workspace, port_b, "guest", "guest", "IN")
        self.link_port = port_b
        host = ErlangHost(workspace)
        management_settings = (
            f"management.tcp.ip = {HOST}\nmanagement.tcp.port = {self._management_port}\n"
            "management_agent.disable_metrics_collector = true\n"
        )
        server_a = host.start_broker("A", port_a, "rabbitmq_shovel,rabbitmq_management", management_settings)
        server_b = host.start_broker("B", port_b, "", "")
        server_a.wait_until(lambda: is_listening(port_a) and is_listening(self._management_port))
        server_b.wait_until(lambda: is_listening(port_b))
        self._arguments = {"x-queue-type": queue_type}
        self._channels = {
            queue: workspace.stack.enter_context(pika.BlockingConnection(build_parameters(port))).channel()
            for queue, port in (("OUT", port_a), ("IN", port_b))
        }
        self.version = json.loads(self._call_management_api("GET", "overview"))["rabbitmq_version"]
        self._is_linked = False

    def prepare(self, size: int, port: int, *, mixed: bool = False) -> None:
        self.client = replace(self.client, mixed=mixed)
        if self._is_linked:
            self._call_management_api("DELETE", "parameters/shovel/%2F/link")
        self._is_linked = False
        # A shovel that is stopped with confirmations in flight would send those messages again.
        for queue, channel in self._channels.items():
            channel.queue_delete(queue)
            channel.queue_declare(queue, durable=True, arguments=self._arguments)
        # The shovel's own protocol is the faster source for small messages, and AMQP 0-9-1 for large ones.
        source = (
            {"src-protocol": "amqp091", "src-prefetch-count": 32}
            if size >= LARGE_BODY_BYTES
            else {"src-protocol": "local"}
        )
        self._shovel = {
            **source,
            "src-uri": "amqp://",
            "src-queue": "OUT",
            "src-predeclared": True,
            "dest-protocol": "amqp091",
            "dest-uri": f"amqp://{HOST}:{port}",
            "dest-queue": "IN",
            "dest-predeclared": True,
            "ack-mode": "on-confirm",
        }

    def start_link(self) -> None:
        self._call_management_api("PUT", "parameters/shovel/%2F/link", {"value": self._shovel})
        self._is_linked = True

    def get_depth(self) -> int:
        return self._channels["IN"].queue_declare("IN", passive=True).method.message_count or 0

    def _call_management_api(self, method: str, path: str, body: object = None) -> bytes:
        connection = HTTPConnection(HOST, self._management_port, timeout=60)
        headers = {
            "Authorization": f"Basic {base64.b64encode(b'guest:guest').decode()}",
            "Content-Type": "application/json",
        }
        connection.request(method, f"/api/{path}", json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        content = response.read()
        connection.close()
        if response.status >= 300:
            raise BenchmarkError(f"RabbitMQ rejected {method} {path}: {content!r}")
        return content
