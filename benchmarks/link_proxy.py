"""A TCP proxy on loopback that emulates a WAN link by adding latency and limiting bandwidth."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from functools import partial

from benchmarks.servers import HOST
from benchmarks.workers import Worker

_CHUNK_BYTES = 8192
# Reading ahead of the schedule keeps the link saturated when a timer fires late.
_READ_AHEAD_SECONDS = 0.02


class _LinkDirection:
    """One direction of the link. All connections share its bandwidth."""

    def __init__(self, delay: float, rate: float) -> None:
        self._delay, self._rate = delay, rate
        self._busy_until = 0.0

    async def forward_stream(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Copy `reader` to `writer` with this direction's delay and rate, until end of file."""
        loop = asyncio.get_running_loop()
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def read_chunks() -> None:
            while True:
                chunk = await reader.read(_CHUNK_BYTES)
                self._busy_until = max(self._busy_until, loop.time()) + len(chunk) / self._rate
                in_flight.put_nowait((self._busy_until + self._delay, chunk))
                if not chunk:
                    return
                await asyncio.sleep(self._busy_until - _READ_AHEAD_SECONDS - loop.time())
                await writer.drain()

        async def write_chunks() -> None:
            while True:
                delivery_time, chunk = await in_flight.get()
                await asyncio.sleep(delivery_time - loop.time())
                if not chunk:
                    return
                writer.write(chunk)

        with contextlib.closing(writer):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(read_chunks())
                tasks.create_task(write_chunks())


@contextlib.contextmanager
def open_slow_link(target_port: int, delay: float, rate: float) -> Iterator[int]:
    """Yield a port that forwards to `target_port`.

    Each direction has a latency of `delay` seconds and a bandwidth of `rate` bytes per second.
    """
    with socket.create_server((HOST, 0)) as listener:
        # The default receive buffer would hold seconds of traffic and hide backpressure from the sender.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * 1024)
        with Worker("proxy", partial(_run_proxy, listener, target_port, delay, rate)):
            yield listener.getsockname()[1]


def _run_proxy(listener: socket.socket, target_port: int, delay: float, rate: float) -> None:
    upstream, downstream = _LinkDirection(delay, rate), _LinkDirection(delay, rate)

    async def proxy_connection(client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter) -> None:
        # asyncio disables Nagle's algorithm only on sockets that it created.
        client_writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server_reader, server_writer = await asyncio.open_connection(HOST, target_port)
        directions = (
            upstream.forward_stream(client_reader, server_writer),
            downstream.forward_stream(server_reader, client_writer),
        )
        await asyncio.gather(*directions, return_exceptions=True)

    async def serve_connections() -> None:
        server = await asyncio.start_server(proxy_connection, sock=listener)
        await server.serve_forever()

    asyncio.run(serve_connections())
