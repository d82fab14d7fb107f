"""Encodes and decodes the values of the AMQP 1.0 type system. `qmgr.codecs.values` has the types that Python lacks.

Decoding takes time and memory in proportion to the size of its input, which the caller must limit.
"""

import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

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

#: For lists, maps, arrays and described values. It exceeds `MAX_HEADER_DEPTH`, since a section encloses a header.
MAX_DEPTH: Final = 40
#: The total number of array elements that occupy no bytes, such as nulls, in one decoded value.
MAX_ZERO_WIDTH_ELEMENTS: Final = 1024

_UINT32: Final = struct.Struct(">I")
_SIZE_AND_COUNT: Final = struct.Struct(">II")
_CONSTANTS: Final[dict[int, object]] = {0x40: None, 0x41: True, 0x42: False, 0x43: UInt(0), 0x44: ULong(0)}
_EMPTY_LIST: Final = 0x45
#: The width in bytes of a fixed-width value, by the high four bits of its format code.
_FIXED_WIDTHS: Final = {0x4: 0, 0x5: 1, 0x6: 2, 0x7: 4, 0x8: 8, 0x9: 16}


def _create_char(code_point: int) -> Char:
    if code_point > 0x10FFFF or 0xD800 <= code_point <= 0xDFFF:
        raise ValueError(f"char 0x{code_point:x} is not a Unicode scalar value")
    return Char(chr(code_point))


_FIXED_FORMATS: Final[dict[int, tuple[str, Callable[[Any], object]]]] = {
    0x50: ("B", UByte),
    0x51: ("b", Byte),
    0x52: ("B", UInt),
    0x53: ("B", ULong),
    0x54: ("b", int),
    0x55: ("b", Long),
    0x56: ("B", bool),
    0x60: ("H", UShort),
    0x61: ("h", Short),
    0x70: ("I", UInt),
    0x71: ("i", int),
    0x72: ("f", Float32),
    0x73: ("I", _create_char),
    0x74: ("4s", DecimalBits),
    0x80: ("Q", ULong),
    0x81: ("q", Long),
    0x82: ("d", float),
    0x83: ("q", Timestamp),
    0x84: ("8s", DecimalBits),
    0x94: ("16s", DecimalBits),
    0x98: ("16s", Uuid),
}
_FIXED_DECODERS: Final = {
    code: (struct.Struct(">" + layout).unpack_from, struct.calcsize(">" + layout), create_value)
    for code, (layout, create_value) in _FIXED_FORMATS.items()
}
_VARIABLE_CODES: Final = frozenset({0xA0, 0xA1, 0xA3, 0xB0, 0xB1, 0xB3})
_COMPOUND_CODES: Final = frozenset({0xC0, 0xC1, 0xD0, 0xD1, 0xE0, 0xF0})
_SIZED_CODES: Final = _VARIABLE_CODES | _COMPOUND_CODES


def decode_value(data: bytes, offset: int = 0) -> tuple[Any, int]:
    """Return the value that starts at `offset` of `data`, and the offset after it. Raises `DecodeError`."""
    try:
        return _decode_payload(data, offset + 1, data[offset], 0, [MAX_ZERO_WIDTH_ELEMENTS])
    except (IndexError, struct.error):
        raise DecodeError(f"The AMQP 1.0 value at offset {offset} is truncated.") from None
    except ValueError as error:
        raise DecodeError(f"The AMQP 1.0 value at offset {offset} is invalid: {error}.") from None


def skip_value(data: bytes, offset: int) -> int:
    """Return the offset after the value that starts at `offset`, without validating its content.

    Raises `DecodeError` if it is truncated or has no valid format code.
    """
    try:
        code = data[offset]
        end: int
        if code in _SIZED_CODES:
            end = offset + (5 + _UINT32.unpack_from(data, offset + 1)[0] if code & 0x10 else 2 + data[offset + 1])
        elif code in _FIXED_DECODERS or code in _CONSTANTS or code == _EMPTY_LIST:
            end = offset + 1 + _FIXED_WIDTHS[code >> 4]
        elif code == 0:
            return _skip_described(data, offset)
        else:
            raise DecodeError(f"The AMQP 1.0 value at offset {offset} has the unknown format code 0x{code:02x}.")
        if end > len(data):
            raise IndexError
    except (IndexError, struct.error):
        raise DecodeError(f"The AMQP 1.0 value at offset {offset} is truncated.") from None
    return end


def _skip_described(data: bytes, offset: int) -> int:
    value_offset = offset
    for _ in range(MAX_DEPTH):
        if data[value_offset + 1] == 0:
            raise DecodeError(f"The AMQP 1.0 value at offset {offset} has a descriptor that is itself described.")
        value_offset = skip_value(data, value_offset + 1)
        if data[value_offset] != 0:
            return skip_value(data, value_offset)
    raise DecodeError(f"The AMQP 1.0 value at offset {offset} is nested more than {MAX_DEPTH} levels deep.")


def _decode_payload(data: bytes, offset: int, code: int, depth: int, element_budget: list[int]) -> tuple[Any, int]:
    """Decode the bytes that follow the format code `code`. `element_budget` holds the zero-width elements left."""
    if code in _CONSTANTS:
        return _CONSTANTS[code], offset
    if code in _VARIABLE_CODES:
        if code < 0xB0:
            start = offset + 1
            end = start + data[offset]
        else:
            start = offset + 4
            end = start + _UINT32.unpack_from(data, offset)[0]
        if end > len(data):
            raise IndexError
        subtype = code & 0x0F
        if subtype == 0:
            return data[start:end], end
        text = data[start:end].decode()
        return text if subtype == 1 else Symbol(text), end
    if code in _FIXED_DECODERS:
        unpack, width, create_value = _FIXED_DECODERS[code]
        return create_value(unpack(data, offset)[0]), offset + width
    if code == _EMPTY_LIST:
        return [], offset
    if depth >= MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if code == 0:
        descriptor, offset = _decode_descriptor(data, offset)
        value, offset = _decode_payload(data, offset + 1, data[offset], depth + 1, element_budget)
        return Described(descriptor, value), offset
    if code in _COMPOUND_CODES:
        return _decode_compound(data, offset, code, depth + 1, element_budget)
    raise ValueError(f"the format code 0x{code:02x} is unknown")


def _decode_descriptor(data: bytes, offset: int) -> tuple[int | str, int]:
    code = data[offset]
    if code not in (0x53, 0x80, 0x44, 0xA3, 0xB3):
        raise ValueError(f"a descriptor has the format code 0x{code:02x}, and must be a ulong or a symbol")
    return _decode_payload(data, offset + 1, code, 0, [])


def _decode_compound(data: bytes, offset: int, code: int, depth: int, element_budget: list[int]) -> tuple[Any, int]:
    if code & 0x10:
        size, count = _SIZE_AND_COUNT.unpack_from(data, offset)
        end, offset = offset + 4 + size, offset + 8
    else:
        size, count = data[offset], data[offset + 1]
        end, offset = offset + 1 + size, offset + 2
    if end > len(data):
        raise IndexError
    items: list[Any]
    if code >= 0xE0:
        items, offset = _decode_elements(data, offset, count, depth, element_budget)
    else:
        items = []
        for _ in range(count):
            item_code = data[offset]
            # Most fields of a composite value are null, so constants are decoded without a call.
            if item_code in _CONSTANTS:
                item, offset = _CONSTANTS[item_code], offset + 1
            else:
                item, offset = _decode_payload(data, offset + 1, item_code, depth, element_budget)
            items.append(item)
    if offset != end:
        raise ValueError(f"a compound value has size={size}, which is not the size of its {count} elements")
    if not code & 1:
        return items, end
    keys = items[::2]
    if count % 2:
        raise ValueError(f"a map has count={count}, which must be even")
    for key in keys:
        if isinstance(key, (list, dict, Described)):
            raise ValueError("a key of a map is a compound or described value")
    return dict(zip(keys, items[1::2], strict=True)), end


def _decode_elements(data: bytes, offset: int, count: int, depth: int, element_budget: list[int]) -> tuple[Array, int]:
    descriptor = None
    if data[offset] == 0:
        descriptor, offset = _decode_descriptor(data, offset + 1)
    code = data[offset]
    offset += 1
    if code == 0:
        raise ValueError("the elements of an array have more than one descriptor")
    if code >> 4 == 0x4:
        element_budget[0] -= count
        if element_budget[0] < 0:
            raise ValueError(f"its arrays have more than {MAX_ZERO_WIDTH_ELEMENTS} elements of zero width")
    elements = Array()
    for _ in range(count):
        element, offset = _decode_payload(data, offset, code, depth, element_budget)
        elements.append(element if descriptor is None else Described(descriptor, element))
    return elements, offset


def encode_value(value: object) -> bytes:
    """Return the shortest encoding of `value`.

    Raises `TypeError` for a type that AMQP 1.0 lacks, and `ValueError` for a value outside the range of its type.
    """
    encode = _ENCODERS.get(type(value))
    if encode is None:
        raise TypeError(f"AMQP 1.0 has no type for a {type(value).__name__}.")
    try:
        return encode(value)
    except (struct.error, OverflowError):
        raise ValueError(f"{value!r} is outside the range of the AMQP 1.0 type {type(value).__name__}.") from None


def encode_described_list(descriptor: int, fields: Iterable[object]) -> bytes:
    """Return a composite value, such as a performative, without its trailing null `fields`. `descriptor` is < 256."""
    items = list(fields)
    while items and items[-1] is None:
        items.pop()
    return bytes((0, 0x53, descriptor)) + _encode_list(items)


def encode_size_prefix(short_code: int, size: int) -> bytes:
    """Return the format code and the size of a binary (0xA0), string (0xA1) or symbol (0xA3) of `size` bytes."""
    return bytes((short_code, size)) if size < 256 else bytes((short_code | 0x10,)) + _UINT32.pack(size)


def _encode_text(short_code: int, text: str) -> bytes:
    data = text.encode()
    return encode_size_prefix(short_code, len(data)) + data


def _encode_compound(short_code: int, count: int, payload: bytes) -> bytes:
    if len(payload) < 255 and count < 256:
        return bytes((short_code, len(payload) + 1, count)) + payload
    return bytes((short_code | 0x10,)) + _SIZE_AND_COUNT.pack(len(payload) + 4, count) + payload


def _encode_list(items: list[object]) -> bytes:
    return _encode_compound(0xC0, len(items), b"".join(map(encode_value, items))) if items else b"\x45"


def _encode_map(mapping: Mapping[object, object]) -> bytes:
    payload = b"".join([encode_value(key) + encode_value(value) for key, value in mapping.items()])
    return _encode_compound(0xC1, 2 * len(mapping), payload)


def _encode_descriptor(descriptor: int | str) -> bytes:
    return b"\x00" + encode_value(Symbol(descriptor) if isinstance(descriptor, str) else ULong(descriptor))


def _encode_array(elements: Array) -> bytes:
    encoded_elements = [_encode_element(element) for element in elements]
    constructors = {constructor for constructor, _ in encoded_elements} or {b"\xb3"}
    if len(constructors) > 1:
        raise TypeError("The elements of an AMQP 1.0 array must have one type.")
    payload = constructors.pop() + b"".join([payload for _, payload in encoded_elements])
    return _encode_compound(0xE0, len(elements), payload)


def _encode_element(value: object) -> tuple[bytes, bytes]:
    """Return the constructor and the payload of the widest encoding of `value`, which all values of its type share."""
    if isinstance(value, Described):
        constructor, payload = _encode_element(value.value)
        return _encode_descriptor(value.descriptor) + constructor, payload
    data = encode_value(value)
    code = data[0]
    if code in _WIDE_CODES:
        wide_code = _WIDE_CODES[code]
        return bytes((wide_code,)), struct.pack(">" + _FIXED_FORMATS[wide_code][0], value)
    if code == _EMPTY_LIST:
        return b"\xd0", _SIZE_AND_COUNT.pack(4, 0)
    if code in (0xA0, 0xA1, 0xA3):
        return bytes((code | 0x10,)), _UINT32.pack(data[1]) + data[2:]
    if code in (0xC0, 0xC1, 0xE0):
        return bytes((code | 0x10,)), _SIZE_AND_COUNT.pack(data[1] + 3, data[2]) + data[3:]
    return data[:1], data[1:]


def _create_fixed_encoder(code: int) -> Callable[[Any], bytes]:
    pack = struct.Struct(">B" + _FIXED_FORMATS[code][0]).pack
    return lambda value: pack(code, value)


def _create_unsigned_encoder(zero: bytes, short_code: int, wide_code: int) -> Callable[[int], bytes]:
    short_encodings = [zero] + [bytes((short_code, value)) for value in range(1, 256)]
    encode_wide = _create_fixed_encoder(wide_code)
    return lambda value: short_encodings[value] if 0 <= value < 256 else encode_wide(value)


def _encode_int(value: int) -> bytes:
    if -128 <= value < 128:
        return bytes((0x54, value & 0xFF))
    return struct.pack(">Bi", 0x71, value) if -(1 << 31) <= value < 1 << 31 else _encode_long(value)


def _encode_long(value: int) -> bytes:
    return bytes((0x55, value & 0xFF)) if -128 <= value < 128 else struct.pack(">Bq", 0x81, value)


def _encode_sized_bytes(codes_by_size: Mapping[int, bytes], value: bytes) -> bytes:
    if len(value) not in codes_by_size:
        raise OverflowError
    return codes_by_size[len(value)] + value


#: The widest format code of a type, by each of its shorter ones.
_WIDE_CODES: Final = {0x41: 0x56, 0x42: 0x56, 0x43: 0x70, 0x52: 0x70, 0x44: 0x80, 0x53: 0x80, 0x54: 0x71, 0x55: 0x81}
_ENCODERS: Final[dict[type, Callable[[Any], bytes]]] = {
    type(None): lambda value: b"\x40",
    bool: lambda value: b"\x41" if value else b"\x42",
    int: _encode_int,
    Byte: _create_fixed_encoder(0x51),
    Short: _create_fixed_encoder(0x61),
    Long: _encode_long,
    UByte: _create_fixed_encoder(0x50),
    UShort: _create_fixed_encoder(0x60),
    UInt: _create_unsigned_encoder(b"\x43", 0x52, 0x70),
    ULong: _create_unsigned_encoder(b"\x44", 0x53, 0x80),
    Timestamp: _create_fixed_encoder(0x83),
    Float32: _create_fixed_encoder(0x72),
    float: _create_fixed_encoder(0x82),
    DecimalBits: lambda value: _encode_sized_bytes({4: b"\x74", 8: b"\x84", 16: b"\x94"}, value),
    Uuid: lambda value: _encode_sized_bytes({16: b"\x98"}, value),
    Char: lambda value: b"\x73" + _UINT32.pack(ord(value)),
    bytes: lambda value: encode_size_prefix(0xA0, len(value)) + value,
    str: lambda value: _encode_text(0xA1, value),
    Symbol: lambda value: _encode_text(0xA3, value),
    list: _encode_list,
    tuple: _encode_list,
    dict: _encode_map,
    Array: _encode_array,
    Described: lambda value: _encode_descriptor(value.descriptor) + encode_value(value.value),
}
