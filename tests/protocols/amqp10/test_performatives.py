"""The table of composite types, and the faster codec of transfer and disposition frames."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from qmgr.codecs.amqp10_types import encode_value
from qmgr.codecs.values import DecodeError, Described, Symbol, UInt
from qmgr.protocols.amqp10.composites import decode_composite
from qmgr.protocols.amqp10.delivery_frames import (
    decode_disposition,
    decode_transfer,
    encode_settlement,
    encode_transfer_header,
)
from qmgr.protocols.amqp10.errors import AmqpError, Condition
from qmgr.protocols.amqp10.frames import MIN_FRAME_SIZE, encode_frame
from qmgr.protocols.amqp10.performatives import (
    MAX_UINT,
    PERFORMATIVE,
    RECEIVER,
    Accepted,
    Detach,
    Disposition,
    Error,
    Modified,
    Open,
    Rejected,
    TransactionalState,
    Transfer,
)

NUMBERS = st.sampled_from([0, 1, 255, 256, MAX_UINT])
STATES = st.sampled_from(
    [None, Accepted(), Modified(True), TransactionalState(b"1", Accepted()), Rejected(Error("app:error", "x" * 300))]
)
TRANSFERS = st.builds(
    Transfer,
    NUMBERS,
    st.none() | NUMBERS,
    st.sampled_from([None, b"", b"tag"]),
    settled=st.none() | st.booleans(),
    more=st.booleans(),
    state=STATES,
)
DISPOSITIONS = st.builds(Disposition, st.booleans(), NUMBERS, st.none() | NUMBERS, st.booleans(), STATES)


def decode_performative(data):
    return decode_composite(data, 0, PERFORMATIVE)[0]


def decode_with_fast_path(body):
    if body[2] == Transfer.code:
        handle, delivery_id, transfer, end = decode_transfer(body)
        return replace(transfer, handle=handle, delivery_id=delivery_id, delivery_tag=None), end
    first_id, last_id, disposition = decode_disposition(body)
    return replace(disposition, first=first_id, last=last_id), None


def decode_with_table(body):
    frame, end = decode_composite(body, 0, PERFORMATIVE)
    return (replace(frame, delivery_tag=None), end) if isinstance(frame, Transfer) else (frame, None)


def get_result(decode, body):
    try:
        return decode(body)
    except DecodeError:
        return DecodeError


def test_encoding_omits_defaults_and_uses_the_declared_types():
    assert Open("a", max_frame_size=512).encode() == bytes.fromhex("005310 c00a03 a10161 40 7000000200")
    assert Detach(1, closed=True).encode() == bytes.fromhex("005316 c00402 5201 41")


def test_symbolic_descriptor_single_symbol_and_extra_fields_are_accepted():
    fields = ["a", None, None, None, None, None, None, Symbol("one"), None, None, "a later field"]
    frame = decode_performative(encode_value(Described("amqp:open:list", fields)))
    assert frame == Open("a", offered_capabilities=("one",))


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ([], "the field handle must be a uint, but is null"),
        ([-1], "the field handle must be a uint, but is a value of the type int"),
        ([True], "the field handle must be a uint, but is a value of the type bool"),
        ([UInt(0), None, Described(0x24, [])], "the field error must be error, but is a value with the descriptor 36"),
    ],
)
def test_error_names_the_invalid_field(fields, expected_text):
    with pytest.raises(DecodeError, match=f"Invalid detach: {expected_text}"):
        decode_performative(encode_value(Described(Detach.code, fields)))


def test_any_error_fits_in_the_smallest_frame():
    error = Error.from_exception(AmqpError(max(Condition, key=len), "я\ud800" * 1000))
    state = TransactionalState(bytes(8), Rejected(error)).encode()
    assert len(encode_settlement(0, RECEIVER, 0, 0, state)) <= MIN_FRAME_SIZE
    assert len(encode_frame(0, Detach(MAX_UINT, True, error).encode())) <= MIN_FRAME_SIZE


def test_fast_encoders_agree_with_the_table():
    header = encode_transfer_header(3, 300, MAX_UINT, 0, True, False)
    assert header == encode_frame(3, header[8:])
    assert decode_performative(header[8:]) == Transfer(300, MAX_UINT, b"\xff" * 4, 0, True, False)
    frame = encode_settlement(3, RECEIVER, 1, 300, Accepted().encode())
    assert frame == encode_frame(3, frame[8:])
    assert decode_performative(frame[8:]) == Disposition(RECEIVER, 1, 300, True, Accepted())


@pytest.mark.slow
@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(
    TRANSFERS | DISPOSITIONS,
    st.lists(st.tuples(st.integers(3, 40), st.integers(0, 255)), max_size=2),
    st.integers(0, 3),
)
def test_fast_decoders_agree_with_the_table(frame, mutations, payload_size):
    body = bytearray(frame.encode() + b"\x40" * payload_size)
    for index, byte in mutations:
        body[min(index, len(body) - 1)] = byte
    result, expected_result = get_result(decode_with_fast_path, bytes(body)), get_result(decode_with_table, bytes(body))
    assert result == expected_result
