"""The fuzz targets. Each has well-formed input as plain values, an encoder, and a function that feeds a harness."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import NamedTuple

import msgpack
import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_digest

from qmgr.api import headers, ids, messaging, operating, segment
from qmgr.api.address import RECEIPTS, Address
from qmgr.api.messaging import Batch, Put, Settlement, Target
from qmgr.api.status import Status
from qmgr.errors import Corrupt
from qmgr.store.index_records import Receipt
from qmgr_channels import wire
from qmgr_channels.envelope import START_POSITION, BatchPart, Envelope, Position, SubqueueKey, TransferHeader
from qmgr_channels.spec import ChannelType
from tests.fuzz.harness import INBOX, INCOMING_BATCH_ID, NODE, OUTGOING_BATCH_ID, FuzzHarness
from tests.simulation.clients import create_batch, create_put, encode_request
from tests.simulation.configs import SMALL

HEADERS = {"n": [1, {"d": Decimal("1.5")}], "on": date(2020, 1, 2), "for": timedelta(1), "big": 1 << 70}
SEGMENT = segment.Segment([b"one", b"two"], [headers.encode(HEADERS), None], ["k", "k"], ["c", None], [None, INBOX])
MIXED_SEGMENT = segment.Segment([b"one", b"two", b"three"], dedupe_keys=["x", "y", None], ttls=[500, None, 30_000])
MIXED_PARTS = (BatchPart(b"\x05", "news", "atA", b"scope 01"), BatchPart(b"\x02", "price", "tillA", b"scope 02"))
SENDER_BIND = wire.Bind(wire.VERSION, "A.TO.H", ChannelType.SENDER, "A", NODE, 7, 2.0, 1 << 20)
REQUESTER_BIND = wire.Bind(wire.VERSION, "H.TO.A", ChannelType.REQUESTER, "A", NODE, 7, 2.0, 1 << 20)
SENDER_HANDSHAKE = [bytes(wire.encode([SENDER_BIND, wire.Ready()]))]
REQUESTER_HANDSHAKE = [bytes(wire.encode([REQUESTER_BIND]))]


class FuzzTarget(NamedTuple):
    create_valid_input: Callable[[], list]
    #: Encodes the values as chunks of bytes.
    encode: Callable[[list], list[bytes]]
    #: Returns the transport that received the node's replies, if there is one.
    feed: Callable[[FuzzHarness, list[bytes]], object]

    def run_input(self, chunks):
        """Feed `chunks` to a new harness, check the node, and return the transport."""
        with FuzzHarness() as harness:
            return self.feed(harness, chunks)


def _to_plain_value(value):
    return msgpack.unpackb(msgspec.msgpack.encode(value))


def _encode_frames(values):
    return [len(data).to_bytes(4) + data for data in map(msgpack.packb, values)]


def _encode_unframed(values):
    return [msgpack.packb(values)]


def _create_transfer(number, subqueue_key, content, count, chunk_range=slice(0, None), **fields) -> wire.Transfer:
    envelope = Envelope(
        ids.build_batch_id(9, number), count, "A", xxh3_64_digest(content), max(len(content), 1), **fields
    )
    header, data = TransferHeader(envelope, Position(count, number), ttl=30_000), content[chunk_range]
    return wire.Transfer(
        subqueue_key, START_POSITION, header, chunk_range.start, xxh3_64_digest(data), memoryview(data)
    )


def _expand_fields(value):
    """Convert `value` to plain values, including the default fields that encoding omits, so that they are mutated."""
    if isinstance(value, msgspec.Struct):
        config, fields = value.__struct_config__, msgspec.structs.asdict(value)
        fields = {name: _expand_fields(field) for name, field in fields.items()}
        return [*([] if config.tag is None else [config.tag]), *fields.values()] if config.array_like else fields
    return [_expand_fields(item) for item in value] if isinstance(value, (list, tuple)) else _to_plain_value(value)


@cache
def _create_binds():
    return _expand_fields([[SENDER_BIND], [wire.Heartbeat(1)], [wire.Ready()], [wire.Close("done")]])


@cache
def _create_transfers():
    content, small_key, forwarded_key = SEGMENT.encode(), SubqueueKey(SMALL, NODE, 4), SubqueueKey("atB", "B", 4)
    five_messages = _create_transfer(2, small_key, segment.Segment([b"x"] * 5).encode(), 5)
    return _expand_fields(
        [
            [
                _create_transfer(1, SubqueueKey(INBOX, NODE, 4), content, 2, has_ordering_keys=True),
                five_messages,
                wire.Mark(1),
            ],
            [
                _create_transfer(3, forwarded_key, content, 2, slice(0, 9)),
                _create_transfer(3, forwarded_key, content, 2, slice(9, None)),
            ],
            [
                wire.Probe(small_key, five_messages.header),
                wire.Seek(forwarded_key, Position(2, 3), START_POSITION),
                wire.Heartbeat(1),
            ],
        ]
    )


def _create_mixed_transfer(number, subqueue_key, content) -> wire.Transfer:
    transfer = _create_transfer(number, subqueue_key, content, 3, parts=MIXED_PARTS, has_ttls=True)
    return replace(transfer, header=replace(transfer.header, ttl=None, age=100))


@cache
def _create_mixed_transfers():
    keys = SubqueueKey(SMALL, NODE, 4), SubqueueKey("atB", "B", 4)
    return _expand_fields(
        [[_create_mixed_transfer(number, key, MIXED_SEGMENT.encode()) for number, key in enumerate(keys, 1)]]
    )


@cache
def _create_confirmations():
    subqueue_key, lost_report = (
        SubqueueKey("atA", "A", 4),
        wire.SubqueueReport(SubqueueKey(SMALL, "A", 4), Position(8, 8), moved_at=5),
    )
    return _expand_fields(
        [
            [
                wire.Resume(
                    wire.Timeline(5, [(6, 1), (7, 1)]), [wire.SubqueueReport(subqueue_key, START_POSITION), lost_report]
                )
            ],
            [wire.Confirm(1, 2, [wire.SubqueueReport(subqueue_key, Position(1, 1), "it is full")]), wire.Echo(1)],
            [wire.Confirm(1, 3, [wire.SubqueueReport(subqueue_key, Position(1, 1))])],
            [wire.Confirm(2, 4, [wire.SubqueueReport(subqueue_key, Position(3, 1))]), wire.Quiesce("enough")],
        ]
    )


def _create_calls(*requests):
    return [[number, type(request).__name__, _expand_fields(request)] for number, request in enumerate(requests, 1)]


@cache
def _create_puts():
    keyed_batch, uploaded_batch = (
        create_batch(ids.build_batch_id(3, 3), [b"f", b"g"]),
        create_batch(ids.build_batch_id(4, 4), [b"h"]),
    )
    keyed_batch.dedupe_keys = ["once", None]
    upload, uploaded_batch.content = messaging.Upload(uploaded_batch.id, 0, uploaded_batch.content[0]), []
    return _create_calls(
        messaging.Hello(),
        Put(Target(SMALL, expiry=30.0), [keyed_batch]),
        upload,
        Put(Target("atB@B"), [uploaded_batch]),
    )


@cache
def _create_mixed_puts():
    targets = [Target(INBOX, expiry=0.5), Target("atB@B", priority=7), Target(None, "news", INBOX, expiry=30.0)]
    put = create_put(ids.build_batch_id(7, 7), targets, [b"j", b"k", b"l"], ["x", "y", None])
    return _create_calls(put, put)


@cache
def _create_gets():
    settlement = Settlement(INBOX, 1, INCOMING_BATCH_ID, b"\x01", messaging.Verdict.RETRY, 0.5, "later", ["x"])
    return _create_calls(
        messaging.Settle(
            [settlement], [Put(Target(None, "news", INBOX), [create_batch(ids.build_batch_id(5, 5), [b"i"])])]
        ),
        messaging.Get(INBOX, 2, 0.5, 0.5),
        messaging.Extend(INBOX, [1], 1.0),
        messaging.ReadBody(INBOX, 1, 0),
        messaging.GetAnswer(OUTGOING_BATCH_ID, 0.5),
        messaging.MapId(INBOX, "order", "theirs", "ours"),
        messaging.LookUpId(INBOX, "order", "theirs"),
    )


@cache
def _create_commands():
    message_id = ids.format_message_id(INCOMING_BATCH_ID, 0)
    return _create_calls(
        operating.ListMessages(INBOX, limit=1, body_bytes=9),
        operating.ShowMessage(message_id),
        operating.Trace(message_id),
        operating.ChangeMessages("move", INBOX, [message_id], to="atB@B"),
        operating.ChangeMessages("cancel", "A"),
        operating.ListQueues("at*"),
        operating.StopChannels("H.TO.*"),
        operating.StartChannels("H.TO.A"),
        operating.PingChannels("H.TO.A"),
        operating.ReplayChannels("H.TO.A", datetime(2020, 1, 1, tzinfo=UTC)),
    )


def _feed_segment(harness: FuzzHarness, chunks):
    """Feed a segment with valid checksums, from a peer and from a client."""
    content = b"".join(chunks)
    batch = Batch(ids.build_batch_id(6, 6), 2, xxh3_64_digest(content), len(content), [memoryview(content)])
    transfer = _create_transfer(1, SubqueueKey(INBOX, NODE, 4), content, 2, has_ordering_keys=True)
    harness.feed_from_peer([*SENDER_HANDSHAKE, bytes(wire.encode([transfer]))])
    return harness.feed_from_client([encode_request(1, Put(Target(INBOX), [batch]))])


def _feed_mixed_segment(harness: FuzzHarness, chunks):
    """Feed a mixed batch's segment with valid checksums, from a peer and from a client."""
    content = b"".join(chunks)
    keys = SubqueueKey(INBOX, NODE, 4), SubqueueKey("atB", "B", 4)
    transfers = [_create_mixed_transfer(number, key, content) for number, key in enumerate(keys, 1)]
    _feed_mixed_transfers(harness, [bytes(wire.encode(transfers))])
    batch = Batch(ids.build_batch_id(6, 6), 3, xxh3_64_digest(content), len(content), [memoryview(content)])
    parts = [messaging.TargetPart(Target(INBOX), b"\x05"), messaging.TargetPart(Target("atB@B"), b"\x02")]
    return harness.feed_from_client([encode_request(1, Put(None, [batch], parts=parts))])


def _feed_mixed_transfers(harness: FuzzHarness, chunks):
    """Feed transfers from A, then let B fetch what is forwarded. B accepts no mixed batches, so it is sent runs."""
    transport = harness.feed_from_peer(SENDER_HANDSHAKE + chunks)
    bind, resume = replace(REQUESTER_BIND, channel="H.TO.B", node="B"), wire.Resume(wire.Timeline(5, [(6, 1)]), [])
    harness.feed_from_peer([bytes(wire.encode([bind])), bytes(wire.encode([resume]))])
    return transport


def _feed_receipts(harness: FuzzHarness, chunks):
    transfer = _create_transfer(1, SubqueueKey(RECEIPTS, NODE, 8), segment.Segment([b"".join(chunks)]).encode(), 1)
    return harness.feed_from_peer([*SENDER_HANDSHAKE, bytes(wire.encode([transfer]))])


def decode_headers(data):
    with suppress(Corrupt):
        assert isinstance(headers.decode(data), dict)


TARGETS = {
    "binds": FuzzTarget(_create_binds, _encode_frames, FuzzHarness.feed_from_peer),
    "transfers": FuzzTarget(
        _create_transfers, _encode_frames, lambda harness, chunks: harness.feed_from_peer(SENDER_HANDSHAKE + chunks)
    ),
    "confirms": FuzzTarget(
        _create_confirmations,
        _encode_frames,
        lambda harness, chunks: harness.feed_from_peer(REQUESTER_HANDSHAKE + chunks),
    ),
    "receipts": FuzzTarget(
        lambda: _expand_fields([Receipt(OUTGOING_BATCH_ID, Address("atA", "A"), b"\x01", Status.ERROR, 5, "why")]),
        _encode_unframed,
        _feed_receipts,
    ),
    "segments": FuzzTarget(lambda: _expand_fields(SEGMENT), _encode_unframed, _feed_segment),
    "mixed-transfers": FuzzTarget(_create_mixed_transfers, _encode_frames, _feed_mixed_transfers),
    "mixed-segments": FuzzTarget(lambda: _expand_fields(MIXED_SEGMENT), _encode_unframed, _feed_mixed_segment),
    "mixed-puts": FuzzTarget(_create_mixed_puts, _encode_frames, FuzzHarness.feed_from_client),
    "puts": FuzzTarget(_create_puts, _encode_frames, FuzzHarness.feed_from_client),
    "gets": FuzzTarget(_create_gets, _encode_frames, FuzzHarness.feed_from_client),
    "commands": FuzzTarget(_create_commands, _encode_frames, FuzzHarness.feed_from_client),
}
