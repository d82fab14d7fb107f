"""Turns a message that an AMQP 1.0 client sends into a put, and any delivered message into AMQP 1.0 sections."""

import time
from typing import Any, Final

from qmgr.api.fields import validate_label
from qmgr.api.limits import DEFAULT_PRIORITY, LATEST_DELIVERY_TIME
from qmgr.api.properties import AMQP10_TAG
from qmgr.codecs import amqp10_sections as layout
from qmgr.codecs.amqp10_sections import (
    ANNOTATIONS,
    APPLICATION_PROPERTIES,
    DATA,
    DELIVERY_ANNOTATIONS,
    FOOTER,
    HEADER,
    PROPERTIES,
    SEQUENCE,
    VALUE,
    BodyKind,
    decode_shared_section,
    encode_section,
    locate_section,
)
from qmgr.codecs.amqp10_types import encode_size_prefix
from qmgr.codecs.metadata import (
    DEDUPE_KEY_HEADER,
    ENCODED_SOURCE_HEADER,
    MAX_DURATION_MS,
    MAX_PRIORITY,
    SOURCE_HEADER,
    DeliveredMessage,
    ParsedMessage,
    build_source_headers,
    check_properties_size,
    convert_delay_header,
    convert_key_header,
    convert_to_unix_ms,
)
from qmgr.codecs.stored import read_delivered_metadata
from qmgr.codecs.values import DecodeError, Symbol, Timestamp, UByte, UInt
from qmgr.errors import BadRequest

MAX_BODY_SECTIONS: Final = 10_000

_MAX_UINT: Final = 0xFFFFFFFF
_DATA_DESCRIPTOR: Final = bytes((0, 0x53, DATA))
_VALUE_DESCRIPTOR: Final = bytes((0, 0x53, VALUE))
#: By the kind of a body that is one binary or string: the descriptor of its section, and its short format code.
_BODY_ENCODINGS: Final[dict[int, tuple[bytes, int]]] = {
    BodyKind.DATA: (_DATA_DESCRIPTOR, 0xA0),
    BodyKind.TEXT: (_VALUE_DESCRIPTOR, 0xA1),
    BodyKind.BINARY: (_VALUE_DESCRIPTOR, 0xA0),
}


def parse_message(payload: bytes) -> ParsedMessage:
    """Validate the sections in the `payload` of a transfer, and extract the body and what the node acts on.

    The other sections are stored as they are encoded, except the delivery annotations, which end at this hop. Raises
    `DecodeError` for a malformed message, `BadRequest` for an invalid value that the node acts on, and `TooLarge`.
    """
    if not payload:
        raise DecodeError("The message has no sections.")
    return parse_remaining_sections(payload, ParsedMessage(b"", {}), 0, b"", 0)


def parse_remaining_sections(
    payload: bytes, message: ParsedMessage, offset: int, header: bytes, leading_start: int
) -> ParsedMessage:
    """Continue `parse_message` at `offset`, which is 0 or the end of the properties section, and return `message`.

    `message` has what the earlier sections gave. `header` is the header section to store, and `leading_start` is the
    offset of the first other section to store.
    """
    fields, footer, body_kind = message.fields, b"", BodyKind.ABSENT
    previous_code = PROPERTIES if offset else 0
    leading_end = metadata_size = offset
    while offset < len(payload):
        code, value_offset, end = locate_section(payload, offset)
        if code <= previous_code or (footer and code == FOOTER):
            raise DecodeError(
                f"The {layout.get_section_name(code)} section at offset {offset} is repeated or out of order."
            )
        if DATA <= code <= VALUE:
            body_kind, message.body, offset = _read_body(payload, offset, code, value_offset, end)
            previous_code = VALUE
            continue
        metadata_size += end - offset
        check_properties_size(metadata_size)
        value = decode_shared_section(code, payload[value_offset:end])
        if code == HEADER:
            header = _read_header(value, message) or payload[offset:end]
        elif code == ANNOTATIONS:
            _read_annotations(value, message)
        elif code == PROPERTIES:
            _read_properties(value, message)
        elif code == FOOTER:
            footer = payload[offset:end]
        elif code == APPLICATION_PROPERTIES and value.get(DEDUPE_KEY_HEADER) is not None:
            fields["dedupe_key"] = convert_key_header(DEDUPE_KEY_HEADER, value[DEDUPE_KEY_HEADER])
        if code <= DELIVERY_ANNOTATIONS:
            leading_start = end
        if code != FOOTER:
            leading_end = end
        # The client rhea sends its footer before the body.
        previous_code, offset = code if code != FOOTER else max(previous_code, APPLICATION_PROPERTIES), end
    fields["properties"] = layout.build_stored(body_kind, header, payload[leading_start:leading_end], footer)
    return message


def _read_header(header: list[Any], message: ParsedMessage) -> bytes | None:
    """Return a new header section if this one describes earlier deliveries, which were not made by this node."""
    priority, ttl = header[layout.PRIORITY], header[layout.TTL]
    if priority is not None:
        message.priority = min(int(priority), MAX_PRIORITY)
    if ttl is not None and ttl > 0:
        message.ttl = min(int(ttl), MAX_DURATION_MS)
    if header[layout.FIRST_ACQUIRER] or header[layout.DELIVERY_COUNT]:
        return encode_section(HEADER, header[: layout.FIRST_ACQUIRER])
    return None


def _read_annotations(annotations: dict[Any, Any], message: ParsedMessage) -> None:
    destination_type = annotations.get("x-opt-jms-dest")
    if isinstance(destination_type, int):
        message.jms_destination_type = destination_type
    delivery_time, delay = annotations.get("x-opt-delivery-time"), annotations.get("x-opt-delivery-delay")
    if delivery_time is not None:
        is_number = isinstance(delivery_time, (int, float)) and not isinstance(delivery_time, bool)
        if not is_number or not 0 <= delivery_time <= LATEST_DELIVERY_TIME:
            raise BadRequest(
                f"Invalid x-opt-delivery-time={delivery_time!r:.100}: "
                "it must be Unix milliseconds, from the year 1970 to 3000."
            )
        message.fields["deliver_at"] = delivery_time / 1000 or None
    elif delay is not None:
        message.fields["delay"] = convert_delay_header("x-opt-delivery-delay", delay)


def _read_properties(properties: list[Any], message: ParsedMessage) -> None:
    message.address, message.subject = properties[layout.TO], properties[layout.SUBJECT]
    fields = message.fields
    if properties[layout.REPLY_TO]:
        fields["reply_to"] = _convert_label("reply-to", properties[layout.REPLY_TO])
    if properties[layout.CORRELATION_ID] not in (None, ""):
        fields["correlation_id"] = _convert_label("correlation-id", layout.format_id(properties[layout.CORRELATION_ID]))
    if properties[layout.GROUP_ID]:
        fields["key"] = _convert_label("group-id", properties[layout.GROUP_ID])
    expiry_time = properties[layout.ABSOLUTE_EXPIRY_TIME]
    # The header's TTL takes precedence, since it does not depend on the publisher's clock.
    if expiry_time and message.ttl is None:
        message.ttl = min(max(expiry_time - time.time_ns() // 1_000_000, 1), MAX_DURATION_MS)


def _convert_label(name: str, text: str) -> str:
    validate_label(name, text)
    return str(text)


def _read_body(payload: bytes, start: int, code: int, value_offset: int, end: int) -> tuple[int, bytes, int]:
    """Return the kind, the stored bytes and the end offset of the body whose first section is at `start`."""
    if code == VALUE:
        format_code = payload[value_offset]
        if format_code == 0x40:
            return BodyKind.NULL, b"", end
        if format_code not in (0xA0, 0xA1, 0xB0, 0xB1):
            return BodyKind.ENCODED, payload[start:end], end
        content = payload[value_offset + (5 if format_code & 0x10 else 2) : end]
        if not format_code & 1:
            return BodyKind.BINARY, content, end
        if not content.isascii():
            try:
                content.decode()
            except UnicodeDecodeError as error:
                raise DecodeError(f"The body is a string that is not UTF-8 at byte {error.start}.") from None
        return BodyKind.TEXT, content, end
    if code == DATA and end == len(payload) and payload[value_offset] == 0xB0:
        return BodyKind.DATA, payload[value_offset + 5 :], end
    contents = []
    for _ in range(MAX_BODY_SECTIONS):
        format_code = payload[value_offset]
        if format_code not in ((0xA0, 0xB0) if code == DATA else (0x45, 0xC0, 0xD0)):
            # Some clients send an empty body as a section that holds null.
            if format_code != 0x40:
                name = layout.get_section_name(code)
                raise DecodeError(f"The {name} section has a value with the format code 0x{format_code:02x}.")
        elif code == DATA:
            contents.append(payload[value_offset + (5 if format_code & 0x10 else 2) : end])
        next_section = locate_section(payload, end) if end < len(payload) else None
        if next_section is None or next_section[0] != code:
            if code == SEQUENCE:
                return BodyKind.ENCODED, payload[start:end], end
            return BodyKind.DATA, b"".join(contents), end
        _, value_offset, end = next_section
    raise DecodeError(f"The body has more than {MAX_BODY_SECTIONS:,} sections.")


def encode_message(message: DeliveredMessage, delivery_count: int | None = None) -> bytes:
    """Return the sections of `message`, as the payload of a transfer. It never raises.

    `delivery_count` is the number of earlier unsuccessful deliveries. The default is `message.attempt` minus 1.
    """
    if delivery_count is None:
        delivery_count = message.attempt - 1
    column = message.received.segment.properties
    stored_properties = column and column[message.index]
    try:
        if stored_properties and stored_properties[0] == AMQP10_TAG:
            if message.source is not None:
                stored_properties = layout.update_stored(stored_properties, build_source_headers(message))
            elif stored_properties.find(ENCODED_SOURCE_HEADER) >= 0:
                stored_properties = layout.update_stored(stored_properties, {SOURCE_HEADER: None})
            body_kind, header, leading_sections, footer = layout.split_stored(stored_properties)
            if delivery_count:
                header = _encode_header(layout.decode_sections(header)[HEADER], delivery_count)
            body = message.body
            return b"".join((header, leading_sections, _encode_body_prefix(body_kind, len(body)), body, footer))
    except DecodeError:
        pass
    return _convert_message(message, delivery_count)


def _encode_header(header: list[Any], delivery_count: int) -> bytes:
    count_field = UInt(min(delivery_count, _MAX_UINT)) if delivery_count else None
    return encode_section(HEADER, [*header[: layout.FIRST_ACQUIRER], None, count_field])


def _encode_body_prefix(body_kind: int, size: int) -> bytes:
    if body_kind in _BODY_ENCODINGS:
        descriptor, short_code = _BODY_ENCODINGS[body_kind]
        return descriptor + encode_size_prefix(short_code, size)
    return _VALUE_DESCRIPTOR + b"\x40" if body_kind == BodyKind.NULL else b""


def _convert_message(message: DeliveredMessage, delivery_count: int) -> bytes:
    metadata, body = read_delivered_metadata(message), message.body
    properties, headers = metadata.properties, metadata.headers
    assert properties.message_id is not None and properties.timestamp
    is_encoded = properties.content_type == layout.ENCODED_BODY_TYPE and _is_encoded_body(body)
    symbols: list[Symbol | None] = []
    content_type = None if is_encoded else properties.content_type
    for name, text in ("content_type", content_type), ("content_encoding", properties.content_encoding):
        if text and not text.isascii():
            headers[f"qmgr_{name}"] = text
        symbols.append(Symbol(text) if text and text.isascii() else None)
    if message.dedupe_key is not None:
        headers[DEDUPE_KEY_HEADER] = message.dedupe_key
    correlation_id = message.correlation_id
    annotations = {
        Symbol(layout.PROPERTY_ANNOTATIONS[name][0]): getattr(properties, name)
        for name in ("app_id", "exchange", "routing_key")
        if getattr(properties, name) is not None
    }
    sections: dict[int, Any] = {
        ANNOTATIONS: annotations,
        PROPERTIES: [
            layout.parse_id(properties.message_id),
            None if properties.user_id is None else properties.user_id.encode(),
            None,
            properties.type,
            message.reply_to,
            None if correlation_id is None else layout.parse_id(correlation_id),
            *symbols,
            None,
            Timestamp(convert_to_unix_ms(properties.timestamp)),
            message.key,
        ],
        APPLICATION_PROPERTIES: {},
    }
    if headers:
        layout.add_headers(sections, headers)
    priority = message.priority if metadata.priority is None else metadata.priority
    header = [
        metadata.is_persistent,
        None if priority == DEFAULT_PRIORITY else UByte(priority),
        UInt(metadata.ttl) if metadata.ttl and metadata.ttl <= _MAX_UINT else None,
    ]
    body_prefix = _encode_body_prefix(BodyKind.ENCODED if is_encoded else BodyKind.DATA, len(body))
    return b"".join(
        (_encode_header(header, delivery_count), layout.encode_leading_sections(sections), body_prefix, body)
    )


def _is_encoded_body(body: bytes) -> bool:
    """Return whether `body` consists of the sections that `parse_message` stores for `BodyKind.ENCODED`."""
    if not body:
        return False
    try:
        code, value_offset, end = locate_section(body, 0)
        if code not in (SEQUENCE, VALUE):
            return False
        body_kind, _, end = _read_body(body, 0, code, value_offset, end)
    except DecodeError:
        return False
    return body_kind == BodyKind.ENCODED and end == len(body)
