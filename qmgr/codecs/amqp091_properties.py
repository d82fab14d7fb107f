"""The property list of an AMQP 0-9-1 message, and its stored form.

The stored form is `AMQP091_TAG`, the exchange and the routing key as short strings, and the property list as the
publisher encoded it, from its flags on.
"""

import struct
from collections.abc import Mapping
from typing import Any, Final

from qmgr.api.properties import AMQP091_TAG, Properties
from qmgr.codecs.amqp091_tables import decode_table, encode_short_string, encode_table
from qmgr.codecs.conversion import convert_to_amqp091
from qmgr.codecs.metadata import DEDUPE_KEY_HEADER, KEY_HEADER, MAX_DURATION_MS, Metadata, convert_to_datetime
from qmgr.codecs.values import DecodeError

STORED_PREFIX: Final = bytes([AMQP091_TAG])
PERSISTENT: Final = 2
#: Precedes the hexadecimal digits of an id or name that is not UTF-8.
BYTES_PREFIX: Final = "qmgr:bytes:"

_SHORT_STRING, _TABLE, _OCTET, _TIMESTAMP = range(4)
#: In the order of their flags, from the highest bit.
_PROPERTY_TYPES: Final = {
    "content_type": _SHORT_STRING,
    "content_encoding": _SHORT_STRING,
    "headers": _TABLE,
    "delivery_mode": _OCTET,
    "priority": _OCTET,
    "correlation_id": _SHORT_STRING,
    "reply_to": _SHORT_STRING,
    "expiration": _SHORT_STRING,
    "message_id": _SHORT_STRING,
    "timestamp": _TIMESTAMP,
    "type": _SHORT_STRING,
    "user_id": _SHORT_STRING,
    "app_id": _SHORT_STRING,
    "cluster_id": _SHORT_STRING,
}
_FLAGGED_PROPERTIES: Final = [(0x8000 >> index, *item) for index, item in enumerate(_PROPERTY_TYPES.items())]
_UINT64: Final = struct.Struct(">Q")


def decode_property_list(data: bytes) -> dict[str, Any]:
    """Return the properties that are present in `data`, by name, with short strings as bytes. Raises `DecodeError`."""
    values: dict[str, Any] = {}
    try:
        flags, offset = data[0] << 8 | data[1], 2
        if flags & 0b11:
            raise DecodeError(f"The property flags 0x{flags:04x} select a property that the class basic lacks.")
        for flag, name, value_type in _FLAGGED_PROPERTIES:
            if not flags & flag:
                continue
            if value_type == _SHORT_STRING:
                start, offset = offset + 1, offset + 1 + data[offset]
                values[name] = data[start:offset]
            elif value_type == _OCTET:
                values[name], offset = data[offset], offset + 1
            elif value_type == _TABLE:
                values[name], offset = decode_table(data, offset)
            else:
                values[name], offset = _UINT64.unpack_from(data, offset)[0], offset + 8
    except (IndexError, struct.error):
        raise DecodeError(f"The property list of {len(data)} bytes is truncated.") from None
    if offset != len(data):
        raise DecodeError(f"The property list has {len(data)} bytes, but its properties have {offset}.")
    return values


def encode_property_list(values: Mapping[str, Any]) -> bytes:
    """Return the property list with those of `values` that are not None. Raises `ValueError` for one out of range."""
    flags, parts = 0, []
    for flag, name, value_type in _FLAGGED_PROPERTIES:
        value = values.get(name)
        if value is None:
            continue
        flags |= flag
        if value_type == _SHORT_STRING:
            parts.append(encode_short_string(value))
        elif value_type == _OCTET:
            parts.append(bytes((value,)))
        else:
            parts.append(encode_table(value) if value_type == _TABLE else _UINT64.pack(value))
    return flags.to_bytes(2) + b"".join(parts)


def encode_route(exchange: str | bytes, routing_key: str | bytes) -> bytes:
    """Return `exchange` and `routing_key` as two short strings, as `basic.publish` and `basic.deliver` hold them."""
    return encode_short_string(exchange) + encode_short_string(routing_key)


def split_stored(data: bytes) -> tuple[bytes, bytes]:
    """Return the encoded route and the property list of the stored form `data`. Raises `DecodeError`."""
    try:
        key_offset = 2 + data[1]
        route_end = key_offset + 1 + data[key_offset]
    except IndexError:
        route_end = len(data)
    if route_end + 2 > len(data):
        raise DecodeError(f"The stored AMQP 0-9-1 properties of {len(data)} bytes are truncated.")
    return data[1:route_end], data[route_end:]


def decode_metadata(data: bytes) -> Metadata:
    """Decode the stored form `data`. Raises `DecodeError`."""
    route, property_list = split_stored(data)
    values = decode_property_list(property_list)
    headers = values.get("headers", {})
    headers.pop(KEY_HEADER, None)
    headers.pop(DEDUPE_KEY_HEADER, None)
    text_names = "content_type", "content_encoding", "message_id", "type", "app_id", "user_id"
    properties = Properties(
        **{name: decode_text(values[name]) for name in text_names if name in values},
        timestamp=convert_to_datetime(1000 * values["timestamp"]) if "timestamp" in values else None,
        exchange=decode_text(route[1 : 1 + route[0]]),
        routing_key=decode_text(route[2 + route[0] :]),
    )
    ttl = parse_expiration(values["expiration"]) if "expiration" in values else None
    return Metadata(properties, headers, values.get("delivery_mode") == PERSISTENT, values.get("priority"), ttl)


def update_stored(
    data: bytes, headers: Mapping[str, Any], *, route: tuple[str, str] | None = None, clear_ttl: bool = False
) -> bytes:
    """Return the stored form `data` with `headers` set, and with the exchange and routing key `route` if it is given.

    A header whose value is None is removed. Raises `DecodeError`.
    """
    encoded_route, property_list = split_stored(data)
    values = decode_property_list(property_list)
    table = values.setdefault("headers", {})
    for name, value in convert_to_amqp091(headers).items():
        if value is None:
            table.pop(name, None)
        else:
            table[name] = value
    if clear_ttl:
        values.pop("expiration", None)
    if route:
        encoded_route = encode_route(*map(encode_text, route))
    return STORED_PREFIX + encoded_route + encode_property_list(values)


def parse_expiration(expiration: bytes) -> int | None:
    """Return the property `expiration` in milliseconds, or None if it is empty. Raises `DecodeError`."""
    if not expiration:
        return None
    if not expiration.isdigit() or int(expiration) > MAX_DURATION_MS:
        raise DecodeError(
            f"Invalid expiration={decode_text(expiration)!r}: it must be milliseconds, from 0 to a hundred years."
        )
    return int(expiration)


def decode_text(data: bytes) -> str:
    """Return the short string `data` as text. One that is not UTF-8 becomes `BYTES_PREFIX` and hexadecimal digits."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return BYTES_PREFIX + data.hex()


def encode_text(text: str) -> bytes:
    """Return the bytes from which `decode_text` gives `text`."""
    if text.startswith(BYTES_PREFIX):
        try:
            data = bytes.fromhex(text.removeprefix(BYTES_PREFIX))
        except ValueError:
            return text.encode()
        if decode_text(data) == text:
            return data
    return text.encode()
