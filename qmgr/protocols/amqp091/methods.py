"""Decodes and encodes methods, driven by pamqp's definitions of their fields.

pamqp's own marshalling is not used: it rejects names that RabbitMQ accepts, such as Cyrillic ones, accepts truncated
strings, and decodes a table in quadratic time.
"""

import struct
from typing import Any, Final

from pamqp import commands
from pamqp.base import Frame as Method

from qmgr.codecs.amqp091_tables import decode_table, encode_short_string, encode_table
from qmgr.codecs.values import DecodeError
from qmgr.protocols.amqp091.errors import ProtocolError, ReplyCode
from qmgr.protocols.amqp091.frames import METHOD_FRAME, encode_frame

_INTEGER_SIZES: Final = {"octet": 1, "short": 2, "long": 4, "longlong": 8}
_SIZE_PREFIXES: Final = {"shortstr": 1, "longstr": 4}
_METHOD_CLASSES: Final[dict[bytes, type[Method]]] = {
    index.to_bytes(4): method_class for index, method_class in commands.INDEX_MAPPING.items()
}
_FIELDS: Final = {
    method_class: [(name, method_class.amqp_type(name)) for name in method_class.attributes()]
    for method_class in _METHOD_CLASSES.values()
}


def decode_method(payload: bytes) -> Method:
    """Return the method in the `payload` of a frame. A long string is decoded as bytes. Raises `ProtocolError`."""
    method_class = _METHOD_CLASSES.get(payload[:4])
    if method_class is None:
        class_id, method_id = get_method_ids(payload)
        raise ProtocolError(ReplyCode.COMMAND_INVALID, f"Unknown method: class_id={class_id}, method_id={method_id}.")
    method = method_class.__new__(method_class)
    offset, bit_index = 4, 0
    value: object
    for name, field_type in _FIELDS[method_class]:
        try:
            if field_type == "bit":
                # Consecutive bits share one byte, and no method has more than eight.
                offset += bit_index == 0
                value = bool(payload[offset - 1] >> bit_index & 1)
                bit_index += 1
            else:
                value, offset = _decode_field(payload, offset, field_type)
                bit_index = 0
        except IndexError:
            raise _create_syntax_error(method_class, f"the field {name} is truncated.") from None
        except UnicodeDecodeError:
            raise _create_syntax_error(method_class, f"the field {name} is not UTF-8.") from None
        except DecodeError as error:
            raise _create_syntax_error(method_class, f"{name}: {error}") from None
        setattr(method, name, value)
    if offset != len(payload):
        raise _create_syntax_error(method_class, f"its size is {len(payload):,} bytes; expected {offset:,}.")
    return method


def _decode_field(payload: bytes, offset: int, field_type: str) -> tuple[object, int]:
    if field_type == "table":
        return decode_table(payload, offset)
    integer_end = offset + (_INTEGER_SIZES.get(field_type) or _SIZE_PREFIXES[field_type])
    integer = int.from_bytes(payload[offset:integer_end])
    end = integer_end if field_type in _INTEGER_SIZES else integer_end + integer
    if end > len(payload):
        raise IndexError
    if field_type in _INTEGER_SIZES:
        return integer, end
    return (payload[integer_end:end].decode() if field_type == "shortstr" else payload[integer_end:end]), end


def _create_syntax_error(method_class: type[Method], reason: str) -> ProtocolError:
    return ProtocolError(ReplyCode.SYNTAX_ERROR, f"Invalid {get_method_name(method_class)}: {reason}")


def encode_method(channel_number: int, method_class: type[Method], **fields: Any) -> bytearray:
    """Return the frame of a method. A field that is omitted is zero or empty."""
    payload = bytearray(method_class.index.to_bytes(4))
    bit_index = 0
    for name, field_type in _FIELDS[method_class]:
        value = fields.pop(name, None)
        if field_type == "bit":
            if bit_index == 0:
                payload.append(0)
            payload[-1] |= bool(value) << bit_index
            bit_index += 1
        else:
            payload += _encode_field(value, field_type)
            bit_index = 0
    if fields:
        raise TypeError(f"{method_class.name} has no fields {sorted(fields)}.")
    return encode_frame(METHOD_FRAME, channel_number, bytes(payload))


def _encode_field(value: Any, field_type: str) -> bytes:
    if field_type == "table":
        return encode_table(value or {})
    if field_type == "shortstr":
        return encode_short_string(value or "")
    if field_type == "longstr":
        return struct.pack(">I", len(value or b"")) + (value or b"")
    return int(value or 0).to_bytes(_INTEGER_SIZES[field_type])


def get_method_ids(payload: bytes) -> tuple[int, int]:
    """Return the class id and the method id at the start of the `payload` of a method frame."""
    return int.from_bytes(payload[:2]), int.from_bytes(payload[2:4])


def get_method_name(method_class: type[Method]) -> str:
    """Return the name that the specification gives a method, such as queue.declare-ok."""
    return method_class.name.replace("Ok", "-ok").lower()
