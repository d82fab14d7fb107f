"""A minimal STOMP 1.2 client for puts, consumption and management, with too little overhead to limit a broker."""

import selectors
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import count

from benchmarks.errors import BenchmarkError
from benchmarks.mixed import build_attributes, check_attributes
from benchmarks.servers import HOST
from benchmarks.systems.driver import BodyHandler, Client, get_ack_interval


@dataclass(frozen=True, slots=True)
class Frame:
    """A STOMP frame. `head` holds the command and the header lines."""

    head: bytes
    body: bytes

    def get_header(self, name: bytes) -> bytes:
        """Return the value of the header `name`, or empty bytes if it is absent."""
        return _find_header(self.head, name)


def _find_header(head: bytes, name: bytes) -> bytes:
    return head.partition(b"\n%b:" % name)[2].partition(b"\n")[0]


class StompConnection:
    """A STOMP connection that buffers outgoing frames until it next waits for input."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection((HOST, port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._output: list[bytes] = []
        self._input = bytearray()
        self.send(b"CONNECT\naccept-version:1.2\nhost:%b\nheart-beat:0,0" % HOST.encode())
        self.receive()

    def send(self, head: bytes, body: bytes = b"") -> None:
        """Append a frame to the output buffer."""
        self._output += head, b"\n\n", body, b"\0"

    def receive(self) -> Frame:
        """Return the next frame. Raises `BenchmarkError` on an ERROR frame or a closed connection."""
        data = self._input
        while (head_end := data.find(b"\n\n", 1)) < 0:
            self._flush_and_read()
        head, start = bytes(data[:head_end]).lstrip(), head_end + 2
        while (end := data.find(b"\0", start + int(_find_header(head, b"content-length") or 0))) < 0:
            self._flush_and_read()
        frame = Frame(head, bytes(data[start:end]))
        del data[: end + 1]
        if head.startswith(b"ERROR"):
            raise BenchmarkError(f"The broker sent an error: {frame}")
        return frame

    def flush(self) -> None:
        """Send the buffered frames."""
        if self._output:
            self._socket.sendall(b"".join(self._output))
            self._output.clear()

    def fileno(self) -> int:
        """Return the socket's descriptor, for a selector."""
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def _flush_and_read(self) -> None:
        self.flush()
        if not (chunk := self._socket.recv(1 << 18)):
            raise BenchmarkError("The broker closed the connection.")
        self._input += chunk


def _format_mixed_headers(body: bytes) -> bytes:
    message_class, dedupe_key, headers, ttl_seconds = build_attributes(body)
    header_lines = "".join([f"\n{name}:{value}" for name, value in headers.items()])
    expires_at_ms = int((time.time() + ttl_seconds) * 1000)
    return f"\nclass:{message_class}\n_AMQ_DUPL_ID:{dedupe_key}\nexpires:{expires_at_ms}{header_lines}".encode()


def _check_mixed_frame(frame: Frame) -> None:
    headers = dict([line.split(":", 1) for line in frame.head.decode().split("\n")[1:]])
    check_attributes(frame.body, headers.get("class"), headers.get("_AMQ_DUPL_ID"), headers)


@dataclass(frozen=True)
class StompClient(Client):
    """A STOMP client that uses receipts as confirmations, and cumulative acks."""

    port_a: int
    port_b: int
    mixed: bool = False

    def put_blocking(self, feeds: Sequence[Iterator[bytes]]) -> None:
        def put_next_body(connection: StompConnection, feed: Iterator[bytes]) -> None:
            if body := next(feed, None):
                self._send_body(connection, body)
                connection.flush()
            else:
                selector.unregister(connection)

        with ExitStack() as stack, selectors.DefaultSelector() as selector:
            callers = [(stack.enter_context(closing(StompConnection(self.port_a))), feed) for feed in feeds]
            for connection, feed in callers:
                selector.register(connection, selectors.EVENT_READ, (connection, feed))
                put_next_body(connection, feed)
            while selector.get_map():
                for key, _ in selector.select():
                    connection, feed = key.data
                    connection.receive()
                    put_next_body(connection, feed)

    def put_pipelined(self, bodies: Iterator[bytes], window: int) -> None:
        unconfirmed_count = 0
        with closing(StompConnection(self.port_a)) as connection:
            for body in bodies:
                if unconfirmed_count == window:
                    connection.receive()
                else:
                    unconfirmed_count += 1
                self._send_body(connection, body)
            for _ in range(unconfirmed_count):
                connection.receive()

    def _send_body(self, connection: StompConnection, body: bytes) -> None:
        # Receipts are only counted, so they all have the same id.
        head = b"SEND\ndestination:OUT\npersistent:true\nreceipt:1\ncontent-length:%d" % len(body)
        connection.send(head + _format_mixed_headers(body) if self.mixed else head, body)

    def consume(self, handle_body: BodyHandler, prefetch: int) -> None:
        interval = get_ack_interval(prefetch)
        with closing(StompConnection(self.port_b)) as connection:
            connection.send(b"SUBSCRIBE\nid:1\ndestination:IN\nack:client\nconsumer-window-size:%d" % (32 << 20))
            for number in count(1):
                frame = connection.receive()
                if self.mixed:
                    _check_mixed_frame(frame)
                if handle_body(frame.body):
                    break
                if number % interval == 0:
                    connection.send(b"ACK\nid:%b" % frame.get_header(b"ack"))
            connection.send(b"ACK\nid:%b\nreceipt:last" % frame.get_header(b"ack"))
            connection.receive()
