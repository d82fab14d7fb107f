"""Encodes and decodes transfer and disposition frames, of which there is one for each message, faster than the table.

Consecutive frames differ only in their leading fields: the handle, the delivery ids and the tag. Those are read here.
The remaining fields are decoded by `composites.py`, and cached by their bytes. An unusual encoding, or an invalid one,
goes to that decoder whole.
"""

import struct
from functools import lru_cache
from typing import Any, Final

from qmgr.codecs.values import DecodeError
from qmgr.protocols.amqp10.composites import decode_composite
from qmgr.protocols.amqp10.frames import AMQP_FRAME, FRAME_HEADER_SIZE
from qmgr.protocols.amqp10.performatives import PERFORMATIVE, Disposition, Transfer

TRANSFER_PREFIX: Final = bytes((0, 0x53, Transfer.code))
DISPOSITION_PREFIX: Final = bytes((0, 0x53, Disposition.code))

_NULL: Final = 0x40
_TRUE: Final = 0x41
_FALSE: Final = 0x42
_UINT0: Final = 0x43
_SMALL_UINT: Final = 0x52
_UINT: Final = 0x70
_BINARY8: Final = 0xA0
_LIST8: Final = 0xC0
_LIST32: Final = 0xD0
#: Longer fields, such as an error's text, are not worth caching.
_MAX_CACHED_SIZE: Final = 96

_unpack_uint: Final = struct.Struct(">I").unpack_from
_unpack_size_and_count: Final = struct.Struct(">II").unpack_from
#: The frame header; the descriptor and list header; the handle, delivery id and tag; the format, settled and more.
_TRANSFER_HEADER: Final = struct.Struct(">IBBH6sBIBIBBIBBB")
TRANSFER_HEADER_SIZE: Final = _TRANSFER_HEADER.size
_TRANSFER_LIST_HEADER: Final = TRANSFER_PREFIX + bytes((_LIST8, TRANSFER_HEADER_SIZE - FRAME_HEADER_SIZE - 5, 6))
#: The frame header; the descriptor and list header; the role, first, last and settled.
_DISPOSITION_HEADER: Final = struct.Struct(">IBBH3sBIIBBIBIB")


def decode_transfer(body: bytes) -> tuple[int, int | None, Transfer, int]:
    """Return the handle and delivery id of a transfer, an object with its fields after the tag, and the payload offset.

    The object is shared, and must not be changed. `body` starts with `TRANSFER_PREFIX`. Raises `DecodeError`.
    """
    try:
        offset, end, field_count = _read_list_header(body)
        handle, offset = _read_uint(body, offset)
        delivery_id, offset = _read_uint(body, offset)
        if handle is not None and body[offset] == _BINARY8:
            offset += 2 + body[offset + 1]
            if 0 <= end - offset <= _MAX_CACHED_SIZE:
                return handle, delivery_id, _decode_transfer_options(field_count, body[offset:end]), end
    except (IndexError, ValueError, struct.error, DecodeError):
        pass
    transfer, end = decode_composite(body, 0, PERFORMATIVE)
    return transfer.handle, transfer.delivery_id, transfer, end


def decode_disposition(body: bytes) -> tuple[int, int | None, Disposition]:
    """Return the first and last delivery id of a disposition, and an object with its other fields.

    The object is shared, and must not be changed. `body` starts with `DISPOSITION_PREFIX`. Raises `DecodeError`.
    """
    try:
        offset, end, field_count = _read_list_header(body)
        if body[offset] == _TRUE:
            first_id, offset = _read_uint(body, offset + 1)
            last_id, offset = _read_uint(body, offset)
            if first_id is not None and 0 <= end - offset <= _MAX_CACHED_SIZE:
                return first_id, last_id, _decode_disposition_options(field_count, body[offset:end])
    except (IndexError, ValueError, struct.error, DecodeError):
        pass
    disposition, _ = decode_composite(body, 0, PERFORMATIVE)
    return disposition.first, disposition.last, disposition


def encode_transfer_header(
    channel: int, handle: int, delivery_id: int, payload_size: int, is_settled: bool, has_more: bool
) -> bytes:
    """Return the bytes of a transfer frame that precede its payload. The delivery id also serves as the tag."""
    return _TRANSFER_HEADER.pack(
        TRANSFER_HEADER_SIZE + payload_size, 2, AMQP_FRAME, channel,
        _TRANSFER_LIST_HEADER,
        _UINT, handle, _UINT, delivery_id, _BINARY8, 4, delivery_id,
        _UINT0, _TRUE if is_settled else _FALSE, _TRUE if has_more else _FALSE,
    )  # fmt: skip


def encode_settlement(channel: int, role: bool, first_id: int, last_id: int, state: bytes) -> bytes:
    """Return a disposition frame that settles the deliveries from `first_id` to `last_id` with the encoded `state`."""
    frame_size = _DISPOSITION_HEADER.size + len(state)
    return _DISPOSITION_HEADER.pack(
        frame_size, 2, AMQP_FRAME, channel,
        DISPOSITION_PREFIX, _LIST32, frame_size - FRAME_HEADER_SIZE - 8, 5,
        _TRUE if role else _FALSE, _UINT, first_id, _UINT, last_id, _TRUE,
    ) + state  # fmt: skip


def _read_list_header(body: bytes) -> tuple[int, int, int]:
    """Return the offset of a performative's first field, the offset after its last, and the number of fields."""
    if body[3] == _LIST8:
        offset, end, field_count = 6, 5 + body[4], body[5]
    elif body[3] == _LIST32:
        size, field_count = _unpack_size_and_count(body, 4)
        offset, end = 12, 8 + size
    else:
        raise ValueError
    if end > len(body) or field_count < 3:
        raise ValueError
    return offset, end, field_count


def _read_uint(body: bytes, offset: int) -> tuple[int | None, int]:
    code = body[offset]
    if code == _UINT:
        return _unpack_uint(body, offset + 1)[0], offset + 5
    if code == _UINT0:
        return 0, offset + 1
    if code == _SMALL_UINT:
        return body[offset + 1], offset + 2
    if code == _NULL:
        return None, offset + 1
    raise ValueError


@lru_cache(maxsize=1024)
def _decode_transfer_options(field_count: int, options: bytes) -> Any:
    return _decode_fields(TRANSFER_PREFIX, field_count, bytes((_UINT0, _NULL, _NULL)) + options)


@lru_cache(maxsize=1024)
def _decode_disposition_options(field_count: int, options: bytes) -> Any:
    return _decode_fields(DISPOSITION_PREFIX, field_count, bytes((_TRUE, _UINT0, _NULL)) + options)


def _decode_fields(prefix: bytes, field_count: int, fields: bytes) -> Any:
    return decode_composite(prefix + bytes((_LIST8, len(fields) + 1, field_count)) + fields, 0, PERFORMATIVE)[0]
