"""The standard properties of a message, and their native encoding.

A value of the column `Segment.properties` begins with a tag that names its format. `qmgr.codecs` reads the AMQP ones.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Final

import msgspec

from qmgr.api.limits import MAX_PROPERTY
from qmgr.errors import BadRequest, Corrupt, TooLarge

NATIVE_TAG: Final = 0
AMQP091_TAG: Final = 1
AMQP10_TAG: Final = 2


class Properties(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """The standard properties of a message, which every protocol carries. The node does not interpret or verify them.

    Each is None if it is not set. `timestamp` is a datetime with a time zone, and the others are text.
    """

    #: The MIME type of the body, such as `application/json`.
    content_type: str | None = None
    #: The compression or other encoding that was applied to the body, such as `gzip`.
    content_encoding: str | None = None
    #: The application's own id for the message. It is independent of `Message.id`.
    message_id: str | None = None
    #: The application's name for this kind of message. JMS calls it `JMSType`, and AMQP 1.0 the subject.
    type: str | None = None
    timestamp: datetime | None = None
    app_id: str | None = None
    user_id: str | None = None
    #: The exchange and the routing key that an AMQP 0-9-1 consumer sees. Setting them does not route the message.
    exchange: str | None = None
    routing_key: str | None = None


NO_PROPERTIES: Final = Properties()
PROPERTY_NAMES: Final = Properties.__struct_fields__

_NATIVE_PREFIX: Final = bytes([NATIVE_TAG])
_encode_msgpack: Final = msgspec.msgpack.Encoder().encode
_decode_msgpack: Final = msgspec.msgpack.Decoder(Properties).decode


def select_set_properties(properties: Properties) -> dict[str, Any]:
    """Return the properties that are not None, by name."""
    values = zip(PROPERTY_NAMES, msgspec.structs.astuple(properties), strict=True)
    return {name: value for name, value in values if value is not None}


def encode_properties(properties: Properties | Mapping[str, Any]) -> bytes | None:
    """Return `properties` in the native format, or None if none is set. Raises `BadRequest` and `TooLarge`."""
    if isinstance(properties, Properties):
        properties = select_set_properties(properties)
    elif not isinstance(properties, Mapping):
        raise BadRequest(f"The properties must be a Properties or a mapping, not {type(properties).__name__}.")
    values = {}
    for name, value in properties.items():
        if name not in PROPERTY_NAMES:
            raise BadRequest(f"Unknown property {name!r}. Use a header, or one of: {', '.join(PROPERTY_NAMES)}.")
        if value is not None:
            values[name] = _validate_timestamp(value) if name == "timestamp" else _validate_text(name, value)
    return _NATIVE_PREFIX + _encode_msgpack(values) if values else None


def decode_properties(data: bytes) -> Properties:
    """Return the properties in `data`, which has the native format. Raises `Corrupt`."""
    try:
        return _decode_msgpack(data[1:])
    except (msgspec.DecodeError, ValueError) as error:
        raise Corrupt(f"The message's properties cannot be decoded: {error}.") from None


def _validate_timestamp(value: object) -> datetime:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise BadRequest(f"Invalid property timestamp={value}: it must be a date and time with a time zone.")
    try:
        utc_value = value.astimezone(UTC)
    except OverflowError:
        raise BadRequest(f"Invalid property timestamp={value}: in UTC, its year must be from 1 to 9999.") from None
    # The encoder accepts no subclass of datetime.
    return datetime.combine(utc_value.date(), utc_value.timetz())


def _validate_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise BadRequest(f"Invalid property {name}={value!r}: it must be text.")
    try:
        data = value.encode()
    except UnicodeError:
        raise BadRequest(f"The property {name}={value!r} is not valid Unicode.") from None
    if len(data) > MAX_PROPERTY:
        raise TooLarge(f"The property {name} has {len(data):,} bytes, and the limit is {MAX_PROPERTY}.")
    return data.decode()
