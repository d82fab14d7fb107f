"""The frame reader and the method codec."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pamqp import commands, frame

from qmgr.protocols.amqp091.errors import ProtocolError, ReplyCode, format_reply_text
from qmgr.protocols.amqp091.frames import FrameReader, encode_frame
from qmgr.protocols.amqp091.methods import decode_method, encode_method
from tests.fuzz.test_parsers import create_settings

FIELD_VALUES = {
    "octet": 7,
    "short": 300,
    "long": 70_000,
    "longlong": 1 << 40,
    "shortstr": "Заказы%",
    "longstr": b"\xff",
}


def create_fields(method_class):
    values = FIELD_VALUES | {"table": {"name": "value"}}
    return {
        name: values.get(method_class.amqp_type(name), index % 2 == 0)
        for index, name in enumerate(method_class.attributes())
    }


@pytest.mark.filterwarnings("ignore:This command is deprecated")
def test_every_method_round_trips_and_agrees_with_pamqp():
    for method_class in commands.INDEX_MAPPING.values():
        fields = create_fields(method_class)
        data = bytes(encode_method(5, method_class, **fields))
        _, channel_number, reference_method = frame.unmarshal(data)
        assert (channel_number, dict(reference_method)) == (5, fields)
        assert dict(decode_method(data[7:-1])) == fields


def test_every_truncated_or_extended_method_is_a_syntax_error():
    for method_class in commands.INDEX_MAPPING.values():
        payload = bytes(encode_method(1, method_class, **create_fields(method_class))[7:-1])
        for invalid_payload in [payload[:size] for size in range(4, len(payload))] + [payload + b"\0"]:
            with pytest.raises(ProtocolError) as error:
                decode_method(invalid_payload)
            assert error.value.reply_code == ReplyCode.SYNTAX_ERROR


def test_unknown_field_is_not_encoded_silently():
    with pytest.raises(TypeError, match="activ"):
        encode_method(1, commands.Channel.FlowOk, activ=True)


@pytest.mark.slow
@create_settings(60)
@given(st.lists(st.tuples(st.integers(0, 255), st.integers(0, 65535), st.binary(max_size=30))), st.data())
def test_frames_are_independent_of_read_boundaries(frames, data):
    stream = b"".join(encode_frame(*item) for item in frames)
    offsets = sorted(data.draw(st.sets(st.integers(0, len(stream)))) | {0, len(stream)})
    reader = FrameReader()
    steps = [step for start, end in pairwise(offsets) for step in reader.feed(stream[start:end])]
    assert [item for step in steps for item in step] == frames


def test_large_read_is_split_into_steps():
    steps = list(FrameReader().feed(bytes(encode_frame(3, 1, bytes(1000))) * 1000))
    assert sum(map(len, steps)) == 1000
    assert max(map(len, steps)) < 50


def test_reply_text_is_truncated_at_a_character_boundary():
    assert format_reply_text(ReplyCode.NOT_FOUND, "я" * 300) == "NOT_FOUND - " + "я" * 121
