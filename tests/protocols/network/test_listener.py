"""The client listener's protocol detection, timeouts and limits. The node runs in the test's process."""

import os

import msgspec
import pytest
import trio

import qmgr
from qmgr import config
from qmgr.api.messaging import Hello, Upload
from qmgr.api.remote import HEARTBEAT_INTERVAL, MAX_HANDSHAKE_FRAME, PROTOCOL_HEADER, STALLED, Authenticate
from qmgr.api.request import NO_REPLY, ReplyFrame
from qmgr.api.tokens import CreateToken, Scope
from qmgr.broker.session import Session
from qmgr.config.units import split_address
from qmgr.daemon import lifecycle
from qmgr.protocols.network import endpoints, server
from qmgr.protocols.network.detection import detect_protocol
from qmgr.protocols.network.python_client import RemoteClientConnection
from qmgr.server.client_quotas import Resource
from qmgr.server.quotas import Quota
from qmgr_channels import framing
from tests.harness.commits import block_commits
from tests.protocols.network.fixtures import NETWORK, encode_handshake, encode_request

AMQP091_HEADER = b"AMQP\x00\x00\x09\x01"


class ListeningNode:
    def __init__(self, network, runtime, token):
        self.network = network
        self.runtime = runtime
        self.token = token
        self.url = f"qmgr://{network.get_address('clients')}"

    async def open_stream(self, data=b"", local_address=None):
        stream = await trio.open_tcp_stream(
            *split_address(self.network.get_address("clients")), local_address=local_address
        )
        await stream.send_all(data)
        return stream

    async def open_authenticated_stream(self, client_id=None):
        stream = await self.open_stream(encode_handshake(self.token, client_id))
        assert (await read_reply(stream)).error is None
        return stream

    def reload_with(self, text):
        self.network.write(text)
        self.runtime.reload_config()


@pytest.fixture
async def hq(network, nursery):
    test_network = network(NETWORK)
    runtime = await nursery.start(lifecycle.serve_node, config.load_network(test_network.path), "HQ", trio.Event())
    token = await runtime.driver.call_handler(CreateToken("t", Scope.OPERATE), Session("test"))
    return ListeningNode(test_network, runtime, token.token)


async def read_exactly(stream, size):
    data = b""
    while len(data) < size:
        chunk = await stream.receive_some(size - len(data))
        assert chunk, "the node closed the connection"
        data += chunk
    return data


async def read_frame(stream):
    with trio.fail_after(30):
        size = int.from_bytes(await read_exactly(stream, 4))
        return msgspec.msgpack.decode(await read_exactly(stream, size), type=ReplyFrame)


async def read_reply(stream):
    while (reply := await read_frame(stream)).number == NO_REPLY:
        pass
    return reply


async def read_until_closed(stream):
    chunks = []
    with trio.fail_after(30):
        async with stream:
            try:
                async for chunk in stream:
                    chunks.append(chunk)
            except trio.BrokenResourceError:
                pass
    return b"".join(chunks)


async def assert_is_served(stream):
    await stream.send_all(encode_request(2, Hello()))
    reply = await read_reply(stream)
    assert (reply.number, reply.error) == (2, None)


async def wait_for_condition(condition):
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.002)


@pytest.mark.parametrize(
    ("header", "protocol"),
    [
        (AMQP091_HEADER, "amqp091"),
        (b"AMQP\x00\x01\x00\x00", "amqp10"),
        (b"AMQP\x03\x01\x00\x00", "amqp10"),
        (PROTOCOL_HEADER, "qmgr"),
        (b"AMQP\x01\x01\x00\x0a", None),
        (b"QMGR\x00\x00\x00\x02", None),
        (b"GET / HT", None),
    ],
)
def test_header_selects_protocol(header, protocol):
    assert detect_protocol(header) == protocol


async def test_unsupported_header_gets_a_supported_one_and_is_closed(hq):
    for data, expected_reply in (
        (b"AMQP\x01\x01\x08\x00", AMQP091_HEADER),
        (b"GET / HTTP/1.1\r\nHost: hq\r\n\r\n", AMQP091_HEADER),
        (b"QMGR\x00\x00\x00\x02", PROTOCOL_HEADER),
    ):
        assert await read_until_closed(await hq.open_stream(data)) == expected_reply


async def test_handshake_may_arrive_byte_by_byte(hq):
    async with await hq.open_stream() as stream:
        for byte in encode_handshake(hq.token):
            await stream.send_all(bytes([byte]))
            await trio.lowlevel.checkpoint()
        assert (await read_reply(stream)).error is None


async def test_handshake_timeout_closes_only_unauthenticated_connections(hq, monkeypatch):
    async with await hq.open_authenticated_stream() as authenticated_stream:
        monkeypatch.setattr(server, "HANDSHAKE_TIMEOUT", 0.02)
        for data in (b"", b"QMG", PROTOCOL_HEADER, encode_handshake(hq.token)[:-1]):
            assert await read_until_closed(await hq.open_stream(data)) == b""
        await assert_is_served(authenticated_stream)
        (client,) = hq.runtime.client_registry.records.values()
        assert client.info.protocol == "qmgr"


async def test_unauthenticated_connections_displace_only_those_of_their_own_host(hq, monkeypatch):
    monkeypatch.setattr(server, "MAX_UNAUTHENTICATED_CONNECTIONS", 4)
    authenticated_stream = await hq.open_authenticated_stream()
    slow_stream = await hq.open_stream(local_address="127.0.0.2")
    idle_streams = [await hq.open_stream() for _ in range(10)]
    for stream in idle_streams[:7]:
        assert await read_until_closed(stream) == b""
    await slow_stream.send_all(encode_handshake(hq.token))
    assert (await read_reply(slow_stream)).error is None
    await assert_is_served(authenticated_stream)
    for stream in (authenticated_stream, slow_stream, *idle_streams):
        await stream.aclose()


async def test_invalid_first_request_gets_its_error_and_is_closed(hq):
    for request, code in (
        (Hello(), "unauthorized"),
        (Authenticate("qmgr_unknown", bytes(16)), "unauthorized"),
        (Authenticate(hq.token, b"short"), "bad_request"),
        (Authenticate(hq.token, bytes(16), node="SHOP1"), "unknown_node"),
    ):
        # The request that follows must not be handled.
        stream = await hq.open_stream(PROTOCOL_HEADER + encode_request(1, request) + encode_request(2, Hello()))
        assert (await read_reply(stream)).error == code
        assert await read_until_closed(stream) == b""
    assert not hq.runtime.client_registry.records


async def test_large_or_malformed_frame_closes_only_its_connection(hq):
    async with await hq.open_authenticated_stream() as sound_stream:
        for data in ((MAX_HANDSHAKE_FRAME + 1).to_bytes(4), bytes(framing.encode_frame("no request"))):
            assert await read_until_closed(await hq.open_stream(PROTOCOL_HEADER + data)) == b""
        stream = await hq.open_authenticated_stream()
        await stream.send_all(b"\xff" * 4)
        await read_until_closed(stream)
        await assert_is_served(sound_stream)
        assert len(hq.runtime.client_registry.records) == 1


async def test_internal_error_in_an_endpoint_closes_only_its_connection(hq, monkeypatch):
    def raise_error(connection, frame):
        raise KeyError("a defect")

    logged_events = []
    async with await hq.open_authenticated_stream() as sound_stream:
        stream = await hq.open_authenticated_stream()
        with monkeypatch.context() as patcher:
            patcher.setattr(RemoteClientConnection, "_handle_frame", raise_error)
            patcher.setattr(
                hq.runtime.broker.log, "log_rate_limited", lambda event, *_, **__: logged_events.append(event)
            )
            await stream.send_all(encode_request(2, Hello()))
            await read_until_closed(stream)
        await assert_is_served(sound_stream)
        assert len(hq.runtime.client_registry.records) == 1
    assert logged_events[0] == "client connection failed"


async def test_reconnection_with_same_client_id_closes_earlier_connection(hq):
    client_id = os.urandom(16)
    earlier_stream = await hq.open_authenticated_stream(client_id)
    async with await hq.open_authenticated_stream(client_id) as stream:
        await read_until_closed(earlier_stream)
        await assert_is_served(stream)
        assert len(hq.runtime.client_registry.records) == 1


async def test_connection_over_quota_is_refused_until_one_closes(hq):
    quota = Quota(Resource.CONNECTIONS, 1, reserved=0, guaranteed=1)
    hq.runtime.client_registry.quotas[Resource.CONNECTIONS] = quota
    async with await hq.open_authenticated_stream():
        with pytest.raises(qmgr.QuotaExceeded, match="client connections for token t"):
            await qmgr.connect_async(hq.url, token=hq.token)
    await wait_for_condition(lambda: not quota.total)
    async with qmgr.connect_async(hq.url, token=hq.token) as client:
        assert client.node == "HQ"


async def test_partly_received_request_is_charged_to_its_token(hq):
    quota = hq.runtime.client_registry.quotas[Resource.BUFFERED_BYTES]
    frame = encode_request(2, Hello())
    async with await hq.open_authenticated_stream() as stream:
        await stream.send_all(frame[:-1])
        await wait_for_condition(lambda: quota.total == len(frame))
        await stream.send_all(frame[-1:])
        assert (await read_reply(stream)).error is None
        await wait_for_condition(lambda: quota.total == 0)
        quota.capacity = 1 << 20
        await stream.send_all((2 << 20).to_bytes(4) + b"x")
        await read_until_closed(stream)
    assert quota.total == 0
    assert any("buffered bytes" in problem.text for problem in hq.runtime.get_problems())


async def test_partly_received_chunk_extends_the_timeout_of_its_upload(hq):
    async with await hq.open_authenticated_stream() as stream:
        await stream.send_all(encode_request(2, Upload(bytes(16), 0, memoryview(b"first chunk"))))
        assert (await read_reply(stream)).error is None
        (upload,) = hq.runtime.broker.uploads.pending_uploads
        first_deadline = upload.deadline
        await stream.send_all(encode_request(3, Upload(bytes(16), 11, memoryview(bytes(1 << 20))))[:10_000])
        await wait_for_condition(lambda: upload.deadline > first_deadline)


async def test_reload_closes_connections_only_if_the_listener_changes(hq):
    stream = await hq.open_authenticated_stream()
    hq.reload_with(NETWORK.replace("ORDERS", "INVOICES"))
    await assert_is_served(stream)
    hq.reload_with(NETWORK.replace('client_listen = "<clients>"', ""))
    await read_until_closed(stream)
    await wait_for_condition(lambda: not hq.runtime.client_registry.records)
    with pytest.raises(OSError):
        await hq.open_stream()
    hq.reload_with(NETWORK)
    await (await hq.open_authenticated_stream()).aclose()


async def test_heartbeats_answer_a_partly_received_request(hq, monkeypatch):
    monkeypatch.setattr(endpoints, "HEARTBEAT_INTERVAL", HEARTBEAT_INTERVAL / 100)
    async with await hq.open_authenticated_stream() as stream:
        await stream.send_all(encode_request(2, Hello())[:-1])
        heartbeat = await read_frame(stream)
        assert (heartbeat.number, heartbeat.error) == (NO_REPLY, None)


@pytest.mark.slow
async def test_stalled_disk_keeps_the_connection_but_not_the_client_timeout(hq, monkeypatch):
    monkeypatch.setattr(endpoints, "HEARTBEAT_INTERVAL", HEARTBEAT_INTERVAL / 10)
    async with qmgr.connect_async(hq.url, token=hq.token, timeout=4, wait=60) as client:
        stream = await hq.open_authenticated_stream()
        with block_commits():
            with pytest.raises(qmgr.OutcomeUnknown, match="has not replied for 4s") as error:
                await client.put("ORDERS", b"once")
            await stream.send_all(encode_request(2, Hello()))
            while (await read_frame(stream)).error != STALLED:
                pass
            assert client.connection.generation == 1
        await stream.aclose()
        assert await client.resend(error.value) == error.value.ids
        assert [message.body for message in await client.get("ORDERS", 10)] == [b"once"]
