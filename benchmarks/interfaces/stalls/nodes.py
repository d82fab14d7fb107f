"""Real brokers in one process, connected through memory, with the CPU time of each loop iteration recorded.

Their clock is the process's CPU time, so other load on the machine changes nothing, and idle time is skipped.
"""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from benchmarks.errors import BenchmarkError
from benchmarks.interfaces.dedupe_index import read_anonymous_bytes
from qmgr import config
from qmgr.api.request import ReplyFrame, Request, RequestFrame, get_reply_type
from qmgr.broker.core import Broker
from qmgr.handlers.table import HANDLERS
from qmgr.protocols.local.connection import ClientConnection
from qmgr.server.transport import READ_SIZE
from qmgr.store.environment import Environment
from qmgr_channels import framing
from qmgr_channels.connection import PeerConnection

R = TypeVar("R")
CONFIG_TEXT = """insecure = true
[nodes.HQ]
address = "hq.invalid:1414"
queues = { ORDERS = {}, OTHER = {} }
[nodes.HUB]
address = "hub.invalid:1414"
[nodes.SHOP]
"""


class Pipe:
    """One direction of a connection, as its sender's transport."""

    remote = "memory"

    def __init__(self, endpoint: ClientConnection | PeerConnection | None) -> None:
        self.endpoint = endpoint
        self.buffers: deque[bytes | bytearray] = deque()
        self.is_closed = False

    def get_rejection_reason(self, node: str) -> str | None:
        return None

    def has_deferred_input(self) -> bool:
        return False

    def send(self, frames: list[bytearray]) -> None:
        self.buffers += frames

    def close(self) -> None:
        self.is_closed = True

    def read(self) -> bytes:
        """Remove and return up to `READ_SIZE` bytes, as one socket read does."""
        data = bytearray()
        while self.buffers and len(data) < READ_SIZE:
            data += self.buffers.popleft()
        if len(data) > READ_SIZE:
            self.buffers.appendleft(data[READ_SIZE:])
        return bytes(data[:READ_SIZE])


class Node:
    """A broker and its inbound pipes."""

    def __init__(self, network: "Network", name: str) -> None:
        self._network = network
        self.pipes: list[Pipe] = []
        self.deadline = 0.0
        self._pending_dials: list[tuple[PeerConnection, str]] = []
        settings = network.parse_config()
        self.broker = Broker(settings, name, network.environment, self._dial_peer)
        self.broker.register_handlers(HANDLERS)
        self.broker.apply_config(settings)

    @property
    def is_busy(self) -> bool:
        """Whether the node has input, or a timer that is due."""
        has_input = any(pipe.buffers or pipe.is_closed for pipe in self.pipes)
        return has_input or bool(self._pending_dials) or self.deadline <= self._network.read_time()

    def run_iteration(self) -> None:
        """Read each pipe once, and run a loop iteration, as the daemon's driver does."""
        while self._pending_dials:
            self._connect_peer(*self._pending_dials.pop())
        for pipe in list(self.pipes):
            assert pipe.endpoint
            if pipe.endpoint.input_backlog.is_backlogged:
                continue
            if pipe.buffers:
                pipe.endpoint.receive_data(pipe.read())
            elif pipe.is_closed:
                self.pipes.remove(pipe)
                pipe.endpoint.handle_disconnect("the other side closed the connection")
        self.deadline = self.broker.run_iteration()

    def _dial_peer(self, connection: PeerConnection, peer: str, address: str) -> None:
        self._pending_dials.append((connection, peer))

    def _connect_peer(self, connection: PeerConnection, name: str) -> None:
        peer = self._network.nodes.get(name)
        if peer is None:
            connection.handle_disconnect(f"{name} is not running")
            return
        accepted_connection = peer.broker.channels.initiator.accept_connection()
        peer.pipes.append(Pipe(accepted_connection))
        self.pipes.append(Pipe(connection))
        accepted_connection.handle_connect(self.pipes[-1])
        connection.handle_connect(peer.pipes[-1])


class Network:
    """The running nodes, whose stores are under `directory`. The clock starts at `start_time` seconds."""

    def __init__(self, directory: Path, start_time: float) -> None:
        self.directory = directory
        self.nodes: dict[str, Node] = {}
        self._clock_offset = start_time - time.process_time()
        self.environment = Environment(
            self.read_time, lambda: 1.8e9 + self.read_time(), read_synchronized_time=lambda: None
        )
        self.reset_measurements()

    def reset_measurements(self) -> None:
        """Start a new measurement."""
        #: The CPU seconds of the longest iteration of any node, and the peak anonymous memory after any iteration.
        self.longest_iteration = 0.0
        self.peak_memory = 0

    def read_time(self) -> float:
        """Return the nodes' monotonic time."""
        return self._clock_offset + time.process_time()

    def parse_config(self, shop_settings: str = "") -> config.Network:
        """Return the network, with the TOML lines `shop_settings` in the table of SHOP."""
        return config.parse_network(CONFIG_TEXT + shop_settings, self.directory / "qmgr.toml")

    def measure_call(self, call: Callable[[], R]) -> R:
        """Return the result of `call`, and record it as one loop iteration."""
        start_time = time.process_time()
        result = call()
        self.longest_iteration = max(self.longest_iteration, time.process_time() - start_time)
        self.peak_memory = max(self.peak_memory, read_anonymous_bytes())
        return result

    def start_node(self, name: str) -> Node:
        """Open the store of the node `name`, and add it to `nodes`."""
        node = self.nodes[name] = self.measure_call(lambda: Node(self, name))
        return node

    def stop_nodes(self) -> None:
        """Shut every node down, and close its store."""
        for node in self.nodes.values():
            node.broker.shut_down()
            node.broker.write_checkpoint()
            node.broker.store.close()
        self.nodes.clear()

    def run_until(self, is_done: Callable[[], object]) -> None:
        """Run loop iterations until `is_done` returns true. The clock skips the time in which every node is idle."""
        while not is_done():
            busy_nodes = [node for node in self.nodes.values() if node.is_busy]
            for node in busy_nodes:
                self.measure_call(node.run_iteration)
            if not busy_nodes:
                self.skip_time(max(min(node.deadline for node in self.nodes.values()) - self.read_time(), 0))

    def run_for(self, seconds: float) -> None:
        """Run for `seconds`, and then until no node is busy."""
        end_time = self.read_time() + seconds
        self.run_until(lambda: self.read_time() >= end_time and not any(node.is_busy for node in self.nodes.values()))

    def skip_time(self, seconds: float) -> None:
        """Advance the clock by `seconds`, with no loop iteration."""
        self._clock_offset += seconds


class Client:
    """A connection to the local socket of the node `name`."""

    def __init__(self, network: Network, name: str) -> None:
        self._network = network
        node = network.nodes[name]
        self._replies = Pipe(None)
        self._requests = Pipe(ClientConnection(node.broker, self._replies, "benchmark"))
        node.pipes.append(self._requests)

    def send_request(self, request: Request[Any]) -> None:
        """Send `request` without waiting for its reply."""
        encoded_request = msgspec.Raw(msgspec.msgpack.encode(request))
        self._requests.send([framing.encode_frame(RequestFrame(1, type(request).__name__, encoded_request))])

    def receive_reply(self) -> msgspec.Raw:
        """Run the network until the next reply arrives, and return it. Raises `BenchmarkError` for an error."""
        self._network.run_until(lambda: self._replies.buffers)
        frame = msgspec.msgpack.decode(self._replies.buffers.popleft()[4:], type=ReplyFrame)
        if frame.error:
            raise BenchmarkError(f"The node rejected a request: {msgspec.msgpack.decode(frame.result)}")
        return frame.result

    def call(self, request: Request[R]) -> R:
        """Send `request`, and return its reply."""
        self.send_request(request)
        reply: R = msgspec.msgpack.decode(self.receive_reply(), type=get_reply_type(type(request)))
        return reply

    def close(self) -> None:
        """Disconnect."""
        self._requests.close()
