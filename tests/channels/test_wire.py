"""Framing, and how a node handles a client that violates the protocol."""

from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from qmgr_channels import framing, wire
from qmgr_channels.envelope import MAX_SEGMENT, START_POSITION, Envelope, Position, SubqueueKey, TransferHeader
from qmgr_channels.flow import MAX_CHUNK_SIZE
from qmgr_channels.spec import ChannelType
from tests.channels.in_memory import MemoryNetwork

BIND = wire.Bind(wire.VERSION, "A.TO.B", ChannelType.SENDER, "A", "B", 77, 10.0, 1 << 20)
SUBQUEUE_KEY = SubqueueKey("Q", "B", 4)
HEADER = TransferHeader(Envelope(bytes(16), 1, "A", bytes(8), 3), Position(1, 1))


class FrameClient:
    """A connection to `node` on which a test sends single frames. It implements `PeerTransport`."""

    remote = "memory"

    def __init__(self, node):
        self.node, self.received_messages, self.closed = node, [], False
        self.connection = node.initiator.accept_connection()
        self.connection.handle_connect(self)

    def has_deferred_input(self):
        return False

    def get_rejection_reason(self, node):
        return None

    def send(self, frames):
        self.received_messages += [message for frame in frames for message in wire.decode(memoryview(frame)[4:])]

    def close(self):
        self.closed = True

    def exchange_frame(self, *messages, raw=None):
        self.connection.receive_data(bytes(raw or framing.encode_frame(messages)))
        self.node.run_iteration()
        return self.received_messages[-1]


@pytest.fixture
def node():
    network = MemoryNetwork()
    network.define_channel("A", "B")
    return network["B"]


@settings(database=None, deadline=None)
@given(st.lists(st.binary(max_size=40), max_size=8), st.lists(st.integers(0, 400)))
def test_frames_are_reassembled_for_any_stream_split(values, split_offsets):
    stream, reader = b"".join(map(framing.encode_frame, values)), framing.FrameReader(100)
    boundaries = [0, *sorted(split_offsets), 400]
    frames = [frame for start, end in pairwise(boundaries) for frame in reader.feed(stream[start:end])]
    assert [msgspec.msgpack.decode(frame) for frame in frames] == values


def test_frame_is_reassembled_from_single_bytes():
    body, reader = bytes(range(256)) * 20, framing.FrameReader(10_000)
    (frame,) = [frame for byte in framing.encode_frame(body) for frame in reader.feed(bytes([byte]))]
    assert msgspec.msgpack.decode(frame) == body


def test_largest_frame_with_longest_names_fits_max_frame():
    name, max_number = "n" * 256, 1 << 62
    envelope = Envelope(
        bytes(16), 1024, name, bytes(8), MAX_SEGMENT, 1 << 27, name, name, True, max_number, bytes(16), max_number
    )
    header = TransferHeader(envelope, Position(max_number, max_number), bytes(128), max_number, True)
    transfer = wire.Transfer(SubqueueKey(name, name, 9), header.end, header, max_number, bytes(8), memoryview(b""))
    assert len(wire.encode([transfer] * wire.MAX_TRANSFERS_PER_FRAME)) + MAX_CHUNK_SIZE + MAX_SEGMENT < wire.MAX_FRAME


def test_bind_with_higher_version_and_extra_fields_is_accepted(node):
    extended_bind = [1, *msgspec.structs.astuple(replace(BIND, version=wire.VERSION + 1)), "a new field"]
    assert isinstance(FrameClient(node).exchange_frame(extended_bind), wire.Resume)


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"version": 0}, "uses protocol version 0"),
        ({"to": "C"}, "the node at this address is B"),
        ({"node": "C"}, "paired with A, not with C"),
        ({"channel": "OTHER"}, "its channel is named A.TO.B"),
        ({"type": ChannelType.REQUESTER}, "do not pair"),
    ],
)
def test_mismatched_bind_is_rejected_with_reason(node, overrides, expected_text):
    client = FrameClient(node)
    assert expected_text in client.exchange_frame(replace(BIND, **overrides)).reason
    assert client.closed and expected_text in node.rejection_texts[-1]
    assert node.initiator.channels["A.TO.B"].state == "inactive"


@pytest.mark.parametrize(
    ("message", "expected_text"),
    [
        (wire.Transfer(SUBQUEUE_KEY, START_POSITION, HEADER, 0, bytes(8), memoryview(b"abc")), "damaged in transit"),
        (wire.Transfer(SUBQUEUE_KEY, Position(5, 5), HEADER, 0, bytes(8), memoryview(b"abc")), "does not follow"),
        (wire.Ready(), "Ready to a receiving end that is running"),
        (wire.Resume(wire.Timeline(1, []), []), "malformed"),
        ([99], "malformed"),
    ],
)
def test_protocol_violation_closes_connection_and_stores_nothing(node, message, expected_text):
    client, channel = FrameClient(node), node.initiator.channels["A.TO.B"]
    client.exchange_frame(BIND, wire.Ready())
    assert expected_text in client.exchange_frame(message).reason
    assert client.closed and channel.state == "inactive" and expected_text in channel.reason
    assert node.inbounds["A"].received_bodies == []


def test_unauthenticated_frame_size_is_limited_even_if_compressed(node):
    assert "limit is 8,192" in FrameClient(node).exchange_frame(raw=b"\0\1\0\0").reason
    assert (
        "decompresses to more than"
        in FrameClient(node).exchange_frame(raw=wire.encode_compressed([wire.Heartbeat()] * 10_000)).reason
    )


def test_client_that_sends_nothing_is_not_recorded_as_rejected(node):
    FrameClient(node).connection.handle_disconnect("the other side closed the connection")
    assert node.rejection_texts == []


def test_displaced_process_that_reconnects_is_rejected_as_clone(node):
    FrameClient(node).exchange_frame(BIND)
    FrameClient(node).exchange_frame(replace(BIND, process=78))
    assert "clone" in FrameClient(node).exchange_frame(BIND).reason


@pytest.mark.parametrize("time", [[2, 1], [-1, 1], [0, wire.MAX_TIME + 1]])
def test_bind_with_invalid_time_is_rejected(node, time):
    client = FrameClient(node)
    reply = client.exchange_frame(replace(BIND, time=time))
    assert (type(reply), client.closed) == (wire.Close, True)


def test_time_is_accepted_only_from_bound_peer(node):
    accepted_times, time = [], wire.TimeInterval(1, 2)
    node.accept_peer_time = lambda peer, peer_time, max_delay: accepted_times.append((peer, peer_time))
    for message in (wire.Heartbeat(time=time), replace(BIND, node="C", time=time)):
        assert isinstance(FrameClient(node).exchange_frame(message), wire.Close)
    assert accepted_times == []
    FrameClient(node).exchange_frame(replace(BIND, time=time), wire.Heartbeat(time=time))
    assert accepted_times == [("A", time)] * 2
