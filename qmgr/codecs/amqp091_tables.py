"""Encodes and decodes AMQP 0-9-1 field tables, with the type codes that RabbitMQ and its clients use.

Unlike pamqp's codec, it keeps the width of each number, accepts names of up to 255 bytes, and decodes in linear time.
"""

import struct
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, Final

from qmgr.api.limits import MAX_HEADER_DEPTH
from qmgr.codecs.values import Byte, DecodeError, Float32, Long, LongString, Short, Timestamp, UByte, UInt, UShort

MAX_SHORT_STRING: Final = 255

_UINT32: Final = struct.Struct(">I")
_DECIMAL: Final = struct.Struct(">Bi")
_FIXED_FORMATS: Final[dict[str, tuple[str, Callable[[Any], object]]]] = {
    "t": ("B", bool),
    "b": ("b", Byte),
    "B": ("B", UByte),
    "s": ("h", Short),
    "u": ("H", UShort),
    "I": ("i", int),
    "i": ("I", UInt),
    "l": ("q", Long),
    "L": ("q", Long),
    "f": ("f", Float32),
    "d": ("d", float),
    "T": ("q", lambda seconds: Timestamp(seconds * 1000)),
}
_FIXED_DECODERS: Final = {
    ord(code): (struct.Struct(">" + layout).unpack_from, struct.calcsize(">" + layout), create_value)
    for code, (layout, create_value) in _FIXED_FORMATS.items()
}
_STRING, _BYTES, _TABLE, _ARRAY, _VOID, _DECIMAL_CODE = b"SxFAVD"


def decode_table(data: bytes, offset: int = 0) -> tuple[dict[str, Any], int]:
    """Return the table whose 4-byte size is at `offset` of `data`, and the offset after it. Raises `DecodeError`."""
    try:
        return _decode_field(data, offset, _TABLE, 0)
    except (IndexError, struct.error):
        raise DecodeError(f"The field table at offset {offset} is truncated.") from None
    except ValueError as error:
        raise DecodeError(f"The field table at offset {offset} is invalid: {error}.") from None


def _decode_field(data: bytes, offset: int, code: int, depth: int) -> tuple[Any, int]:
    if code in _FIXED_DECODERS:
        unpack, width, create_value = _FIXED_DECODERS[code]
        return create_value(unpack(data, offset)[0]), offset + width
    if code == _VOID:
        return None, offset
    if code == _DECIMAL_CODE:
        scale, coefficient = _DECIMAL.unpack_from(data, offset)
        return Decimal(f"{coefficient}E-{scale}"), offset + _DECIMAL.size
    if code not in (_STRING, _TABLE, _ARRAY, _BYTES):
        raise ValueError(f"the field type 0x{code:02x} is unknown")
    end = offset + 4 + _UINT32.unpack_from(data, offset)[0]
    offset += 4
    if end > len(data):
        raise IndexError
    if code == _STRING:
        try:
            return data[offset:end].decode(), end
        except UnicodeDecodeError:
            return LongString(data[offset:end]), end
    if code == _BYTES:
        return data[offset:end], end
    if depth >= MAX_HEADER_DEPTH and offset < end:
        raise ValueError(f"it is nested more than {MAX_HEADER_DEPTH} levels deep")
    container: Any = {} if code == _TABLE else []
    while offset < end:
        if code == _TABLE:
            name_end = offset + 1 + data[offset]
            name = data[offset + 1 : name_end].decode()
            container[name], offset = _decode_field(data, name_end + 1, data[name_end], depth + 1)
        else:
            item, offset = _decode_field(data, offset + 1, data[offset], depth + 1)
            container.append(item)
    if offset != end:
        raise ValueError(f"a field ends at offset {offset}, after the end of its table or array at {end}")
    return container, end


def encode_table(table: Mapping[str, object]) -> bytes:
    """Return `table` with its 4-byte size.

    Raises `TypeError` for a type that a table cannot hold, and `ValueError` for a name or value that is out of range.
    """
    return _prefix_size(b"".join([encode_short_string(name) + encode_field(value) for name, value in table.items()]))


def encode_field(value: object) -> bytes:
    """Return the type code and the encoding of `value`. It raises as `encode_table` does."""
    encode = _ENCODERS.get(type(value))
    if encode is None:
        raise TypeError(f"An AMQP 0-9-1 field table has no type for a {type(value).__name__}.")
    try:
        return encode(value)
    except (struct.error, OverflowError):
        raise ValueError(f"{value!r} is outside the range of the AMQP 0-9-1 type {type(value).__name__}.") from None


def encode_short_string(text: str | bytes) -> bytes:
    """Return `text` with its 1-byte size. Raises `ValueError` if it has more than `MAX_SHORT_STRING` bytes."""
    data = text.encode() if isinstance(text, str) else text
    if len(data) > MAX_SHORT_STRING:
        raise ValueError(f"A short string has {len(data):,} bytes, and the limit is {MAX_SHORT_STRING}.")
    return bytes((len(data),)) + data


def _prefix_size(data: bytes) -> bytes:
    return _UINT32.pack(len(data)) + data


def _create_fixed_encoder(code: str) -> Callable[[Any], bytes]:
    pack, code_byte = struct.Struct(">B" + _FIXED_FORMATS[code][0]).pack, ord(code)
    return lambda value: pack(code_byte, value)


def _encode_int(value: int) -> bytes:
    return struct.pack(">ci", b"I", value) if -(1 << 31) <= value < 1 << 31 else struct.pack(">cq", b"l", value)


def _encode_decimal(value: Decimal) -> bytes:
    sign, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int) or len(digits) + max(exponent, 0) > 10:
        raise OverflowError
    coefficient = int("".join(map(str, digits))) * 10 ** max(exponent, 0)
    return b"D" + _DECIMAL.pack(max(-exponent, 0), -coefficient if sign else coefficient)


_ENCODERS: Final[dict[type, Callable[[Any], bytes]]] = {
    type(None): lambda value: b"V",
    bool: _create_fixed_encoder("t"),
    int: _encode_int,
    Byte: _create_fixed_encoder("b"),
    UByte: _create_fixed_encoder("B"),
    Short: _create_fixed_encoder("s"),
    UShort: _create_fixed_encoder("u"),
    UInt: _create_fixed_encoder("i"),
    Long: _create_fixed_encoder("l"),
    Float32: _create_fixed_encoder("f"),
    float: _create_fixed_encoder("d"),
    Decimal: _encode_decimal,
    Timestamp: lambda value: struct.pack(">cq", b"T", value // 1000),
    str: lambda value: b"S" + _prefix_size(value.encode()),
    LongString: lambda value: b"S" + _prefix_size(value),
    bytes: lambda value: b"x" + _prefix_size(value),
    list: lambda value: b"A" + _prefix_size(b"".join(map(encode_field, value))),
    dict: lambda value: b"F" + encode_table(value),
}
