"""`TlsStream` after the handshake."""

import random

import pytest
import trio
import trio.testing

from tests.tls.loopback import open_socket_pair, run_concurrently


@pytest.fixture
async def streams(hq, shop):
    async with open_socket_pair() as (client_socket, server_socket):
        yield [
            connection.stream
            for connection in await run_concurrently(shop.connect(client_socket, "HQ"), hq.accept(server_socket))
        ]


async def receive_exactly(stream, size, limit=None):
    data = bytearray()
    while len(data) < size:
        chunk = await stream.receive_some(limit)
        assert 0 < len(chunk) <= (limit or size)
        data += chunk
    return data


async def test_stream_passes_trio_conformance_checks(hq, shop):
    async def create_stream_pair():
        client_socket, server_socket = map(trio.SocketStream, trio.socket.socketpair())
        return tuple(
            connection.stream
            for connection in await run_concurrently(shop.connect(client_socket, "HQ"), hq.accept(server_socket))
        )

    await trio.testing.check_two_way_stream(create_stream_pair, None)


@pytest.mark.parametrize("limit", [None, 1000, 1 << 20])
async def test_bulk_data_is_transferred_in_both_directions_concurrently(streams, limit):
    data = random.Random(1).randbytes(5_000_001)
    results = await run_concurrently(
        *(receive_exactly(stream, len(data), limit) for stream in streams),
        *(stream.send_all(data) for stream in streams),
    )
    assert results[:2] == [data, data]


async def test_cancelled_receive_loses_no_data(streams):
    client, server = streams
    await client.send_all(b"one two")
    assert await server.receive_some(4) == b"one "
    with trio.CancelScope() as scope:
        scope.cancel()
        await server.receive_some()
    assert await server.receive_some() == b"two"


async def test_send_fails_after_cancelled_send(streams):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(streams[0].send_all, bytes(64 << 20))
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    with pytest.raises(trio.BrokenResourceError):
        await streams[0].send_all(b"more")


async def test_corrupt_record_is_reported_after_preceding_data(streams):
    client, server = streams
    await client.send_all(b"valid")
    await client.transport.send_all(b"\x17\x03\x03\x00\x20" + bytes(32))
    assert await server.receive_some() == b"valid"
    with pytest.raises(trio.BrokenResourceError) as exc_info:
        await server.receive_some()
    assert "damaged" in str(exc_info.value)
