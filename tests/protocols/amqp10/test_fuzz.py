"""Mutated conversations, which must end in replies that decode, and leave nothing held. `QMGR_FUZZ_COUNT` runs more."""

import os
from contextlib import suppress
from random import Random

import pytest

from qmgr.api.objects import ListObjects
from qmgr.codecs.amqp10_types import decode_value, encode_value
from qmgr.codecs.values import Array, DecodeError, Described, Symbol, UByte, UInt, ULong
from qmgr.protocols.amqp10.frames import encode_frame
from qmgr.protocols.amqp10.performatives import (
    MAX_UINT,
    RECEIVER,
    SENDER,
    Accepted,
    Attach,
    Begin,
    Close,
    Coordinator,
    Declare,
    Detach,
    Discharge,
    Disposition,
    End,
    Flow,
    Modified,
    Open,
    Released,
    Source,
    Target,
    TransactionalState,
    Transfer,
)
from qmgr.protocols.amqp10.sources import SELECTOR_FILTER
from tests.protocols.amqp10.fixtures import (
    FrameClient,
    connect,
    encode_command,
    encode_login,
    encode_payload,
    put_bodies,
)

RUN_COUNT = int(os.environ.get("QMGR_FUZZ_COUNT", 300))
TRANSACTION_ID = (1).to_bytes(8)
REPLACEMENTS = [
    *(None, True, False, -1, 1.5, UByte(1), UByte(200), ULong(1), ULong((1 << 64) - 1)),
    *map(UInt, (0, 1, 2, 3, 4, 5, 512, 1 << 31, MAX_UINT)),
    *("", "ORDERS", "DEPTH_1", "price", "@", "|", "\0", "я" * 300, "topic://#", "/exchanges/amq.direct", b"", b"\xff"),
    *(Symbol("copy"), Array([Symbol("topic"), Symbol("shared")]), [], {}, {Symbol("key"): [None]}),
    *(Described(code, []) for code in (0x24, 0x25, 0x26, 0x28, 0x29, 0x30)),
]


def create_flow(handle, window, **fields):
    return Flow(incoming_window=window, next_outgoing_id=0, outgoing_window=0, handle=handle, link_credit=5, **fields)


def create_conversation():
    """Return the performatives of a valid conversation that uses every feature, each with its payload."""
    selector = {"jms-selector": Described(SELECTOR_FILTER, "shop = 1")}
    payload = encode_payload(bytes(700), to="ORDERS", subject="a", properties={"shop": 1})
    frames = [
        Open("till", max_frame_size=512, idle_time_out=1000),
        Begin(next_outgoing_id=0, incoming_window=3, outgoing_window=0),
        Attach("relay", 0, SENDER, target=Target(), initial_delivery_count=0),
        Attach("orders", 1, RECEIVER, source=Source("ORDERS", default_outcome=Released()), max_message_size=9000),
        Attach("coordinator", 2, SENDER, target=Coordinator()),
        Attach("audit|1", 3, RECEIVER, source=Source("news", 2, filter=selector, capabilities=("topic", "shared"))),
        Attach("browser", 4, RECEIVER, source=Source("ORDERS", distribution_mode="copy", filter=selector)),
        Attach("temporary", 5, SENDER, target=Target(dynamic=True, capabilities=("temporary-queue",))),
        (Transfer(0, 0, b"0", 0, more=True), payload[:300]),
        (Transfer(0), payload[300:]),
        (Transfer(5, 1, b"1", 0, settled=True), payload),
        (Transfer(0, 2, b"2", 0), encode_payload(b"a", to="topic://news", properties={"shop": 1})),
        create_flow(1, window=3),
        create_flow(4, window=4, drain=True),
        create_flow(3, window=100, echo=True),
        (Transfer(2, 3, b"3", 0), encode_command(Declare())),
        (Transfer(0, 4, b"4", 0, state=TransactionalState(TRANSACTION_ID)), payload),
        Disposition(RECEIVER, 0, 0, True, TransactionalState(TRANSACTION_ID, Accepted())),
        Disposition(RECEIVER, 1, 1, False, Modified(True)),
        (Transfer(2, 5, b"5", 0), encode_command(Discharge(TRANSACTION_ID))),
        Disposition(RECEIVER, 0, 100, True, Accepted()),
        Detach(3, closed=True),
        Detach(5),
        End(),
        Close(),
    ]
    return [frame if isinstance(frame, tuple) else (frame, b"") for frame in frames]


def mutate_value(value, random):
    if isinstance(value, Described) and random.random() < 0.9:
        return Described(value.descriptor, mutate_value(value.value, random))
    if type(value) is list and random.random() < 0.95:
        items = [*value, None, None]
        index = random.randrange(len(items))
        items[index] = mutate_value(items[index], random)
        return items
    return random.choice(REPLACEMENTS)


def mutate_frames(frames, random):
    """Change a field or a byte of one of `frames`, or remove or repeat it."""
    index, kind = random.randrange(len(frames)), random.random()
    frame = frames[index]
    if kind < 0.55:
        with suppress(DecodeError):
            value, end = decode_value(frame, 8)
            frames[index] = encode_frame(0, encode_value(mutate_value(value, random)) + frame[end:])
    elif kind < 0.7:
        offset = random.randrange(min(len(frame), 80))
        frames[index] = frame[:offset] + random.randbytes(1) + frame[offset + 1 :]
    elif kind < 0.85:
        frames.insert(random.randrange(len(frames)), frame)
    else:
        del frames[index]


def encode_conversation():
    return [encode_frame(0, frame.encode() + payload) for frame, payload in create_conversation()]


def test_unmutated_conversation_has_no_errors(node):
    client = FrameClient(node)
    replies = [
        reply
        for data in [encode_login(node.create_token()), *encode_conversation()]
        for reply in client.send_bytes(data)
    ]
    assert "Error(" not in repr(replies)
    assert (replies[-1], len(client.transfer_sizes) > 4) == (Close(), True)


@pytest.mark.slow
def test_mutated_conversations_leave_the_node_sound(node):
    token, valid_frames = node.create_token(), encode_conversation()
    for seed in range(RUN_COUNT):
        random, frames, client = Random(seed), list(valid_frames), FrameClient(node)
        for _ in range(random.randint(1, 3)):
            mutate_frames(frames, random)
        replies = client.send_bytes(encode_login(token))
        for frame in frames:
            client.endpoint.receive_data(frame)
            if random.random() < 0.6:
                replies += client.read_replies()
        assert "internal error" not in repr(replies + client.read_replies()), seed
        client.endpoint.handle_disconnect("the peer closed the connection")
        node.run_until_idle()
        assert [quota.total for quota in node.registry.quotas.values()] == [0] * 5, seed
        assert all(queue.durable for queue in node.call(ListObjects()).queues), seed
    client = connect(node)
    put_bodies(node, b"last", queue="tills")
    assert client.send_flow(client.open_receiver("tills"), 10_000)[-1].body == b"last"
