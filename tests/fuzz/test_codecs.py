"""The message codecs reject what is malformed with their own errors, and every reader can read what they accept."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qmgr.codecs import values
from qmgr.codecs.amqp091_properties import encode_property_list
from qmgr.codecs.amqp091_tables import decode_table, encode_table
from qmgr.codecs.amqp10_types import decode_value, encode_value
from tests.codecs.messages import deliver_message, encode_sections
from tests.fuzz import codec_targets
from tests.fuzz.codec_targets import CODEC_TARGETS
from tests.fuzz.test_parsers import create_settings, create_splice_strategy


def create_integer_strategy(value_type, bit_count, is_signed):
    minimum = -(1 << bit_count - 1) if is_signed else 0
    return st.integers(minimum, minimum + (1 << bit_count) - 1).map(value_type)


def create_nested_strategy(scalars, keys):
    return st.recursive(
        scalars, lambda items: st.lists(items, max_size=3) | st.dictionaries(keys, items, max_size=3), max_leaves=6
    )


NAMES = st.text(max_size=8) | st.sampled_from(["x-death", "x-opt-qmgr-headers", "x-exchange", "count", "CC", "x-delay"])
COMMON_SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.floats(allow_nan=False),
    st.text(max_size=300),
    st.binary(max_size=300),
    create_integer_strategy(int, 32, True),
)
AMQP_SCALARS = st.one_of(
    COMMON_SCALARS,
    st.floats(allow_nan=False, width=32).map(values.Float32),
    create_integer_strategy(values.Byte, 8, True),
    create_integer_strategy(values.Short, 16, True),
    create_integer_strategy(values.Long, 64, True),
    create_integer_strategy(values.UByte, 8, False),
    create_integer_strategy(values.UShort, 16, False),
    create_integer_strategy(values.UInt, 32, False),
)
AMQP091_VALUES = create_nested_strategy(
    st.one_of(
        AMQP_SCALARS,
        create_integer_strategy(lambda seconds: values.Timestamp(1000 * seconds), 64, True),
        create_integer_strategy(lambda coefficient: Decimal(coefficient).scaleb(-2), 32, True),
    ),
    NAMES,
)
AMQP10_SCALARS = st.one_of(
    AMQP_SCALARS,
    create_integer_strategy(values.ULong, 64, False),
    create_integer_strategy(values.Timestamp, 64, True),
    st.characters(exclude_categories=["Cs"]).map(values.Char),
    NAMES.map(values.Symbol),
    st.binary(min_size=16, max_size=16).map(values.Uuid),
    st.sampled_from([4, 8, 16]).flatmap(lambda size: st.binary(min_size=size, max_size=size)).map(values.DecimalBits),
)
AMQP10_VALUES = create_nested_strategy(
    AMQP10_SCALARS
    | st.builds(values.Described, st.just(1), AMQP10_SCALARS)
    | st.builds(lambda value, count: values.Array([value] * count), AMQP10_SCALARS, st.integers(0, 3)),
    NAMES | AMQP10_SCALARS,
)
NATIVE_VALUES = create_nested_strategy(
    st.one_of(COMMON_SCALARS, st.integers(), st.decimals(), st.datetimes(), st.dates(), st.times(), st.timedeltas()),
    NAMES,
)


def test_valid_inputs_are_accepted():
    codec_targets.amqp10_message.parse_message(codec_targets.AMQP10_PAYLOAD)
    for target in CODEC_TARGETS.values():
        for data in target.valid_inputs:
            target.run_input(data)


@pytest.mark.slow
@pytest.mark.parametrize("name", CODEC_TARGETS)
@create_settings(300)
@given(data=st.data())
def test_codec_tolerates_corrupt_bytes(name, data):
    target = CODEC_TARGETS[name]
    target.run_input(data.draw(st.sampled_from(target.valid_inputs).flatmap(create_splice_strategy)))


@pytest.mark.slow
@create_settings(150)
@given(st.dictionaries(NAMES, AMQP091_VALUES, max_size=4))
def test_any_amqp091_table_round_trips_and_is_readable(table):
    assert decode_table(encode_table(table))[0] == table
    codec_targets.run_amqp091_properties(encode_property_list({"headers": table}))


@pytest.mark.slow
@create_settings(150)
@given(st.dictionaries(NAMES, AMQP10_VALUES, max_size=4), st.lists(st.none() | AMQP10_SCALARS, max_size=3))
def test_any_amqp10_map_round_trips_and_is_readable(mapping, fields):
    assert decode_value(encode_value(mapping))[0] == mapping
    codec_targets.run_amqp10_message(encode_sections(values.Described(0x72, mapping), values.Described(0x74, mapping)))
    codec_targets.run_amqp10_message(encode_sections(values.Described(0x73, fields)))


@pytest.mark.slow
@create_settings(150)
@given(st.dictionaries(NAMES, NATIVE_VALUES, max_size=4))
def test_any_native_headers_are_readable(headers):
    codec_targets.check_readable(deliver_message(fields={"headers": headers}))
