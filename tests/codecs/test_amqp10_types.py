"""The AMQP 1.0 type system. The expected bytes follow part 1 of the specification."""

import pytest

from qmgr.codecs import amqp10_types
from qmgr.codecs.amqp10_types import decode_value, encode_described_list, encode_value, skip_value
from qmgr.codecs.values import (
    Array,
    Byte,
    Char,
    DecimalBits,
    DecodeError,
    Described,
    Float32,
    Long,
    Short,
    Symbol,
    Timestamp,
    UByte,
    UInt,
    ULong,
    UShort,
    Uuid,
)

SHORTEST_ENCODINGS = [
    (None, "40"),
    (True, "41"),
    (False, "42"),
    (UByte(255), "50 ff"),
    (UShort(258), "60 0102"),
    (UInt(0), "43"),
    (UInt(255), "52 ff"),
    (UInt(256), "70 00000100"),
    (ULong(0), "44"),
    (ULong(16), "53 10"),
    (ULong((1 << 64) - 1), "80 ffffffffffffffff"),
    (Byte(-1), "51 ff"),
    (Short(-2), "61 fffe"),
    (-128, "54 80"),
    (128, "71 00000080"),
    (Long(-1), "55 ff"),
    (Long(128), "81 0000000000000080"),
    (Float32(1.5), "72 3fc00000"),
    (1.5, "82 3ff8000000000000"),
    (DecimalBits(b"\x32\x80\x00\x01"), "74 32800001"),
    (Char("я"), "73 0000044f"),
    (Timestamp(1311704463521), "83 0000013167adb8a1"),
    (Uuid(bytes(range(16))), "98 000102030405060708090a0b0c0d0e0f"),
    (b"\x00", "a0 01 00"),
    (bytes(256), "b0 00000100" + "00" * 256),
    ("я", "a1 02 d18f"),
    (Symbol("ab"), "a3 02 6162"),
    ([], "45"),
    ([None, True], "c0 03 02 40 41"),
    ([None] * 255, "d0 00000103 000000ff" + "40" * 255),
    ({}, "c1 01 00"),
    ({"a": 1}, "c1 06 02 a10161 5401"),
    (Array([UInt(0), UInt(256)]), "e0 0a 02 70 00000000 00000100"),
    (Array([True, False]), "e0 04 02 56 01 00"),
    (Array([Symbol("a")]), "e0 07 01 b3 00000001 61"),
    (Array([Described(1, [])]), "e0 0d 01 005301 d0 00000004 00000000"),
    (Described(0x24, []), "00 5324 45"),
    (Described("URL", "a"), "00 a303 55524c a10161"),
]


@pytest.mark.parametrize(("value", "digits"), SHORTEST_ENCODINGS, ids=lambda value: repr(value)[:30])
def test_value_has_its_specified_encoding_and_keeps_its_type(value, digits):
    data = bytes.fromhex(digits)
    assert encode_value(value) == data
    decoded_value, end = decode_value(b"\xff" + data + b"\xff", 1)
    assert (decoded_value, type(decoded_value), end) == (value, type(value), 1 + len(data))
    assert skip_value(b"\xff" + data + b"\xff", 1) == end


def test_every_truncation_is_rejected():
    for _, digits in SHORTEST_ENCODINGS:
        data = bytes.fromhex(digits)
        for size in range(len(data)):
            for read_value in decode_value, skip_value:
                with pytest.raises(DecodeError, match="truncated"):
                    read_value(data[:size], 0)


@pytest.mark.parametrize(
    ("digits", "expected_value"),
    [
        ("56 01", True),
        ("b1 00000001 61", "a"),
        ("d1 00000006 00000002 40 40", {None: None}),
        ("e0 02 03 41", [True, True, True]),
        ("f0 00000009 00000002 a3 0161 0162", ["a", "b"]),
    ],
)
def test_longer_encodings_are_decoded(digits, expected_value):
    assert decode_value(bytes.fromhex(digits))[0] == expected_value


@pytest.mark.parametrize(
    ("digits", "expected_text"),
    [
        ("ff", "format code 0xff"),
        ("a1 01 ff", "utf-8"),
        ("73 0000d800", "not a Unicode scalar"),
        ("c0 03 01 40 40", "size=3"),
        ("c0 02 02 40 40", "size=2"),
        ("d0 00000005 ffffffff 40", "truncated"),
        ("c1 02 01 40", "must be even"),
        ("c1 03 02 45 40", "key of a map"),
        ("00 40 40", "ulong or a symbol"),
        ("f0 00000005 ffffffff 40", "zero width"),
        ("e0 11 05 e0" + "02ff40" * 5, "zero width"),
        ("005301" * 1000 + "40", "nested more than"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_value_is_rejected(digits, expected_text):
    with pytest.raises(DecodeError, match=expected_text):
        decode_value(bytes.fromhex(digits))


def test_nesting_is_limited():
    value = None
    for _ in range(amqp10_types.MAX_DEPTH):
        value = [value]
    assert decode_value(encode_value(value))[0] == value
    with pytest.raises(DecodeError, match="nested more than 40"):
        decode_value(encode_value([value]))
    with pytest.raises(DecodeError, match="nested more than 40"):
        skip_value(bytes.fromhex("005301" * 1000), 0)
    with pytest.raises(DecodeError, match="itself described"):
        skip_value(bytes(1000), 0)


@pytest.mark.parametrize("value", [UInt(-1), UInt(1 << 32), 1 << 63, UByte(256), Float32(1e300), Uuid(b"short")])
def test_value_out_of_range_is_not_encoded(value):
    with pytest.raises(ValueError, match="outside the range"):
        encode_value(value)


@pytest.mark.parametrize("value", [{1, 2}, Array([1, "a"])])
def test_unsupported_type_is_not_encoded(value):
    with pytest.raises(TypeError):
        encode_value(value)


def test_described_list_omits_trailing_nulls():
    assert encode_described_list(0x10, [None, True, None, None]) == bytes.fromhex("005310 c0 03 02 40 41")
