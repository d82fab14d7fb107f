"""The sections of an AMQP 1.0 message other than its body, and their stored form.

The stored form is `STORED_HEADER`, followed by the header section, the other sections that precede the body, and the
footer, as the publisher encoded them. `STORED_HEADER` holds `AMQP10_TAG`, the `BodyKind`, and the offsets at which the
header section ends and at which the footer begins.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Final

from qmgr.api.properties import AMQP10_TAG, Properties
from qmgr.codecs.amqp10_types import decode_value, encode_described_list, encode_value, skip_value
from qmgr.codecs.conversion import convert_to_amqp10, format_uuid
from qmgr.codecs.metadata import CACHE_ENTRY_COUNT, DEDUPE_KEY_HEADER, MAX_CACHED_SIZE, Metadata, convert_to_datetime
from qmgr.codecs.values import DecodeError, Described, Symbol, ULong, Uuid

HEADER, DELIVERY_ANNOTATIONS, ANNOTATIONS, PROPERTIES, APPLICATION_PROPERTIES = range(0x70, 0x75)
DATA, SEQUENCE, VALUE, FOOTER = range(0x75, 0x79)
STORED_HEADER: Final = struct.Struct(">BBII")
#: The content type, for other protocols, of a body that consists of encoded AMQP 1.0 sections.
ENCODED_BODY_TYPE: Final = "application/x-amqp-1.0-body"
#: The annotation with the headers that are lists or maps, which application properties may not be.
NESTED_HEADERS: Final = "x-opt-qmgr-headers"
#: The annotations with the properties that AMQP 1.0 lacks: those with `x-opt-`, and else those of RabbitMQ.
PROPERTY_ANNOTATIONS: Final = {
    "app_id": ("x-opt-app-id", "x-basic-app-id"),
    "exchange": ("x-opt-exchange", "x-exchange"),
    "routing_key": ("x-opt-routing-key", "x-routing-key"),
    "type": ("x-basic-type",),
}

#: The indexes of the fields of the header section, and of the properties section.
DURABLE, PRIORITY, TTL, FIRST_ACQUIRER, DELIVERY_COUNT = range(5)
MESSAGE_ID, USER_ID, TO, SUBJECT, REPLY_TO, CORRELATION_ID, CONTENT_TYPE, CONTENT_ENCODING = range(8)
ABSOLUTE_EXPIRY_TIME, CREATION_TIME, GROUP_ID, GROUP_SEQUENCE = range(8, 12)

_SECTION_NAMES: Final = {
    HEADER: "header:list",
    DELIVERY_ANNOTATIONS: "delivery-annotations:map",
    ANNOTATIONS: "message-annotations:map",
    PROPERTIES: "properties:list",
    APPLICATION_PROPERTIES: "application-properties:map",
    DATA: "data:binary",
    SEQUENCE: "amqp-sequence:list",
    VALUE: "amqp-value:*",
    FOOTER: "footer:map",
}
_SECTION_CODES: Final[dict[object, int]] = {f"amqp:{name}": code for code, name in _SECTION_NAMES.items()} | {
    code: code for code in _SECTION_NAMES
}
_SHORT_DESCRIPTORS: Final = {bytes((0, 0x53, code)): code for code in _SECTION_NAMES}
_MAX_DESCRIPTOR_SIZE: Final = 64
_ID_TYPES: Final = (str, bytes, int)
_FIELD_TYPES: Final[dict[int, list[type | tuple[type, ...]]]] = {
    HEADER: [bool, int, int, bool, int],
    PROPERTIES: [_ID_TYPES, (bytes, str), str, str, str, _ID_TYPES, str, str, int, int, str, int, str],
}
_PROPERTIES_BY_ANNOTATION: Final = {
    annotation: name for name, annotations in PROPERTY_ANNOTATIONS.items() for annotation in annotations
}
#: The prefixes with which the AMQP JMS mapping writes an id that is not a string.
_UUID_PREFIX, _ULONG_PREFIX, _BINARY_PREFIX, _STRING_PREFIX = _ID_PREFIXES = (
    "ID:AMQP_UUID:",
    "ID:AMQP_ULONG:",
    "ID:AMQP_BINARY:",
    "ID:AMQP_STRING:",
)


class BodyKind:
    """How the publisher encoded the body, and so what the stored body is. An enum is slower to access."""

    #: The content of the data sections.
    DATA: Final = 0
    #: The UTF-8 of a string value.
    TEXT: Final = 1
    #: The content of a binary value.
    BINARY: Final = 2
    #: Empty, for a null value and for a message with no body section.
    NULL: Final = 3
    ABSENT: Final = 4
    #: The encoded sections: sequences, or a value of any other type.
    ENCODED: Final = 5


def get_section_name(code: int) -> str:
    """Return the specification's name for the section with the descriptor `code`."""
    return _SECTION_NAMES[code].partition(":")[0]


def locate_section(data: bytes, offset: int) -> tuple[int, int, int]:
    """Return the descriptor code of the section at `offset`, the offset of its value, and its end offset.

    Raises `DecodeError`.
    """
    descriptor_end = offset + 3
    code = _SHORT_DESCRIPTORS.get(data[offset:descriptor_end])
    if code is not None:
        return code, descriptor_end, skip_value(data, descriptor_end)
    if data[offset] != 0:
        raise DecodeError(f"The message has no section at offset {offset}: the value there is not described.")
    descriptor, size = decode_value(data[offset + 1 : offset + 1 + _MAX_DESCRIPTOR_SIZE])
    value_offset = offset + 1 + size
    if not isinstance(descriptor, (int, str)) or descriptor not in _SECTION_CODES:
        raise DecodeError(f"The section at offset {offset} has the unknown descriptor {descriptor!r}.")
    return _SECTION_CODES[descriptor], value_offset, skip_value(data, value_offset)


def decode_section(code: int, encoded_value: bytes) -> Any:
    """Return the value of a section other than the body: a dict, or a list with every field. Raises `DecodeError`."""
    value: Any = decode_value(encoded_value)[0]
    field_types = _FIELD_TYPES.get(code)
    expected_type: type = dict if field_types is None else list
    if value is None:
        value = expected_type()
    elif type(value) is not expected_type:
        raise DecodeError(
            f"The {get_section_name(code)} section is a {type(value).__name__}, and must be a {expected_type.__name__}."
        )
    if field_types is None:
        return value
    _check_field_types(code, *map(type, value[: len(field_types)]))
    if code == HEADER and len(value) > PRIORITY and not 0 <= (value[PRIORITY] or 0) <= 255:
        raise DecodeError(f"The header section has priority={value[PRIORITY]}, which must be from 0 to 255.")
    return value + [None] * (len(field_types) - len(value))


@lru_cache(CACHE_ENTRY_COUNT)
def _check_field_types(code: int, *value_types: type) -> None:
    for index, (value_type, field_type) in enumerate(zip(value_types, _FIELD_TYPES[code], strict=False)):
        if value_type is not type(None) and not issubclass(value_type, field_type):
            raise DecodeError(
                f"Field {index} of the {get_section_name(code)} section cannot be a {value_type.__name__}."
            )


_decode_cached: Final = lru_cache(CACHE_ENTRY_COUNT)(decode_section)


def decode_shared_section(code: int, encoded_value: bytes) -> Any:
    """As `decode_section`, but the result may come from a cache, and so must not be modified."""
    # The properties section holds the message's id, so it rarely repeats.
    if code == PROPERTIES or len(encoded_value) > MAX_CACHED_SIZE:
        return decode_section(code, encoded_value)
    return _decode_cached(code, encoded_value)


def encode_section(code: int, value: list[Any] | dict[Any, Any]) -> bytes:
    """Return the section with the descriptor `code`, or no bytes if `value` is an empty map."""
    if isinstance(value, list):
        return encode_described_list(code, value)
    return encode_value(Described(code, value)) if value else b""


def build_stored(body_kind: int, header: bytes, leading_sections: bytes, footer: bytes) -> bytes:
    """Return the stored form of these encoded sections."""
    header_end = STORED_HEADER.size + len(header)
    prefix = STORED_HEADER.pack(AMQP10_TAG, body_kind, header_end, header_end + len(leading_sections))
    return b"".join((prefix, header, leading_sections, footer))


def split_stored(data: bytes) -> tuple[int, bytes, bytes, bytes]:
    """Return the arguments from which `build_stored` gives `data`. Raises `DecodeError`."""
    if len(data) >= STORED_HEADER.size:
        _, body_kind, header_end, footer_start = STORED_HEADER.unpack_from(data)
        if body_kind <= BodyKind.ENCODED and STORED_HEADER.size <= header_end <= footer_start <= len(data):
            return body_kind, data[STORED_HEADER.size : header_end], data[header_end:footer_start], data[footer_start:]
    raise DecodeError(f"The stored AMQP 1.0 sections of {len(data)} bytes have an invalid layout.")


def decode_sections(data: bytes) -> dict[int, Any]:
    """Return the sections in `data`, none of which is a body, by code. Absent ones are empty. Raises `DecodeError`.

    Each section is a shallow copy, so the lists and maps in it must not be modified.
    """
    sections: dict[int, Any] = {
        HEADER: [None] * len(_FIELD_TYPES[HEADER]),
        ANNOTATIONS: {},
        PROPERTIES: [None] * len(_FIELD_TYPES[PROPERTIES]),
        APPLICATION_PROPERTIES: {},
    }
    offset = 0
    while offset < len(data):
        code, value_offset, offset = locate_section(data, offset)
        sections[code] = decode_shared_section(code, data[value_offset:offset]).copy()
    return sections


def decode_metadata(data: bytes) -> Metadata:
    """Decode the stored form `data`. Raises `DecodeError`."""
    body_kind, header_section, leading_sections, _ = split_stored(data)
    sections = decode_sections(header_section + leading_sections)
    header, annotations, fields = sections[HEADER], sections[ANNOTATIONS], sections[PROPERTIES]
    headers: dict[Any, Any] = {}
    values: dict[str, Any] = {}
    for name, value in annotations.items():
        if name in _PROPERTIES_BY_ANNOTATION:
            if isinstance(value, str) and (name.startswith("x-opt-") or _PROPERTIES_BY_ANNOTATION[name] not in values):
                values[_PROPERTIES_BY_ANNOTATION[name]] = str(value)
        elif isinstance(name, str) and not name.startswith("x-opt-") and name.startswith("x-"):
            headers[name] = value
    headers |= sections[APPLICATION_PROPERTIES]
    if isinstance(annotations.get(NESTED_HEADERS), dict):
        headers |= annotations[NESTED_HEADERS]
    headers.pop(DEDUPE_KEY_HEADER, None)
    if body_kind in (BodyKind.TEXT, BodyKind.ENCODED):
        values["content_type"] = "text/plain" if body_kind == BodyKind.TEXT else ENCODED_BODY_TYPE
    for name, index in ("content_type", CONTENT_TYPE), ("content_encoding", CONTENT_ENCODING), ("type", SUBJECT):
        if fields[index] is not None:
            values[name] = str(fields[index])
    if fields[MESSAGE_ID] is not None:
        values["message_id"] = format_id(fields[MESSAGE_ID])
    if fields[USER_ID]:
        user_id = fields[USER_ID]
        values["user_id"] = user_id.decode(errors="backslashreplace") if isinstance(user_id, bytes) else str(user_id)
    if fields[CREATION_TIME]:
        values["timestamp"] = convert_to_datetime(fields[CREATION_TIME])
    ttl = header[TTL] if header[TTL] and header[TTL] > 0 else None
    return Metadata(Properties(**values), headers, bool(header[DURABLE]), header[PRIORITY], ttl, fields[GROUP_SEQUENCE])


def add_headers(sections: dict[int, Any], headers: Mapping[Any, Any]) -> None:
    """Set `headers`, which have the types of any format, in the decoded `sections`."""
    annotations = sections[ANNOTATIONS]
    nested_headers = annotations.get(NESTED_HEADERS)
    nested_headers = dict(nested_headers) if isinstance(nested_headers, dict) else {}
    for name, value in convert_to_amqp10(headers).items():
        nested_headers.pop(name, None)
        (nested_headers if isinstance(value, (list, dict)) else sections[APPLICATION_PROPERTIES])[name] = value
    if nested_headers or NESTED_HEADERS in annotations:
        annotations[Symbol(NESTED_HEADERS)] = nested_headers


def encode_leading_sections(sections: Mapping[int, Any]) -> bytes:
    """Return those of the decoded `sections` that lie between the header and the body."""
    codes = ANNOTATIONS, PROPERTIES, APPLICATION_PROPERTIES
    return b"".join([encode_section(code, sections[code]) for code in codes])


def update_stored(
    data: bytes, headers: Mapping[str, Any], *, route: tuple[str, str] | None = None, clear_ttl: bool = False
) -> bytes:
    """Return the stored form `data` with `headers` set, and with the exchange and routing key `route` if it is given.

    A header whose value is None is removed. Raises `DecodeError`.
    """
    body_kind, header_section, leading_sections, footer = split_stored(data)
    sections = decode_sections(header_section + leading_sections)
    add_headers(sections, headers)
    for name, value in headers.items():
        if value is None:
            del sections[APPLICATION_PROPERTIES][name]
    if route:
        for name, value in zip(("exchange", "routing_key"), route, strict=True):
            sections[ANNOTATIONS][Symbol(PROPERTY_ANNOTATIONS[name][0])] = value
    if clear_ttl:
        sections[HEADER][TTL] = sections[PROPERTIES][ABSOLUTE_EXPIRY_TIME] = None
    return build_stored(body_kind, encode_section(HEADER, sections[HEADER]), encode_leading_sections(sections), footer)


def format_id(value: str | bytes | int) -> str:
    """Return a message id or correlation id as text, as the AMQP JMS mapping writes it. `parse_id` reverses it."""
    if isinstance(value, str):
        return _STRING_PREFIX + value if value.startswith(_ID_PREFIXES) else str(value)
    if isinstance(value, Uuid):
        return _UUID_PREFIX + format_uuid(value)
    return _BINARY_PREFIX + value.hex().upper() if isinstance(value, bytes) else f"{_ULONG_PREFIX}{value:d}"


def parse_id(text: str) -> str | bytes | int:
    """Return the id from which `format_id` gives `text`, or else `text` itself."""
    if not text.startswith(_ID_PREFIXES):
        return text
    suffix = text.split(":", 2)[2]
    value: str | bytes | int = suffix
    try:
        if text.startswith(_UUID_PREFIX):
            value = Uuid(bytes.fromhex(suffix.replace("-", "")))
        elif text.startswith(_ULONG_PREFIX):
            value = ULong(suffix)
        elif text.startswith(_BINARY_PREFIX):
            value = bytes.fromhex(suffix)
        encode_value(value)
    except ValueError:
        return text
    return value if format_id(value) == text else text
