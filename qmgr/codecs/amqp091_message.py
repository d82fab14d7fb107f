"""Turns a message that an AMQP 0-9-1 client publishes into a put, and any delivered message into 0-9-1 properties."""

from functools import lru_cache
from typing import Any, Final

from qmgr.api.fields import Fields, validate_label
from qmgr.api.properties import AMQP091_TAG
from qmgr.codecs.amqp091_properties import (
    PERSISTENT,
    STORED_PREFIX,
    decode_property_list,
    decode_text,
    encode_property_list,
    encode_route,
    encode_text,
    parse_expiration,
    split_stored,
    update_stored,
)
from qmgr.codecs.amqp091_tables import MAX_SHORT_STRING, encode_field
from qmgr.codecs.conversion import convert_to_amqp091, truncate_text
from qmgr.codecs.metadata import (
    CACHE_ENTRY_COUNT,
    DEDUPE_KEY_HEADER,
    ENCODED_SOURCE_HEADER,
    KEY_HEADER,
    MAX_CACHED_SIZE,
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
from qmgr.codecs.values import DecodeError
from qmgr.errors import BadRequest

DIRECT_REPLY_TO: Final = "amq.rabbitmq.reply-to"
#: The number of headers that were left out, because the consumer's `frame_max` cannot hold them.
OMITTED_HEADER: Final = "qmgr_omitted_headers"
#: The routing keys in `CC` and `BCC` together.
MAX_EXTRA_ROUTING_KEYS: Final = 256
#: The space for a property list in a content header frame of 128 KiB, and in one of 4 KiB, the smallest `frame_max`.
DEFAULT_MAX_SIZE: Final = (128 << 10) - 20
MIN_MAX_SIZE: Final = (4 << 10) - 20


def parse_message(route: bytes, property_list: bytes, body: bytes, direct_reply_to: str | None = None) -> ParsedMessage:
    """Validate a published message, and extract what the node acts on. Its properties are stored as they are encoded.

    `route` is the exchange and the routing key as two short strings, as in `basic.publish`. `property_list` is the
    content header from its flags on. If the property `reply_to` is `DIRECT_REPLY_TO`, `direct_reply_to` replaces it,
    unless that is None.

    Raises `DecodeError` for a malformed property list or expiration, `BadRequest` for an invalid value of a header
    that the node acts on, and `TooLarge`.
    """
    parse = _parse_cached if len(property_list) <= MAX_CACHED_SIZE else _parse_properties
    fields, priority, ttl, extra_routing_keys = parse(route, property_list, direct_reply_to)
    return ParsedMessage(body, fields.copy(), priority, ttl, extra_routing_keys)


def _parse_properties(
    route: bytes, property_list: bytes, direct_reply_to: str | None
) -> tuple[Fields, int | None, int | None, tuple[str, ...]]:
    check_properties_size(len(property_list))
    values = decode_property_list(property_list)
    fields: Fields = {}
    if direct_reply_to is not None and values.get("reply_to") == DIRECT_REPLY_TO.encode():
        values["reply_to"] = direct_reply_to.encode()
        property_list = encode_property_list(values)
    if values.get("correlation_id"):
        fields["correlation_id"] = _decode_label("correlation_id", values["correlation_id"])
    if values.get("reply_to"):
        fields["reply_to"] = _decode_label("reply_to", values["reply_to"])
    extra_routing_keys: tuple[str, ...] = ()
    headers = values.get("headers")
    if headers:
        _extract_fields(headers, fields)
        if "CC" in headers or "BCC" in headers:
            extra_routing_keys = _get_extra_routing_keys(headers)
        if "BCC" in headers:
            del headers["BCC"]
            property_list = encode_property_list(values)
    fields["properties"] = STORED_PREFIX + route + property_list
    priority = min(values["priority"], MAX_PRIORITY) if "priority" in values else None
    ttl = parse_expiration(values["expiration"]) if "expiration" in values else None
    return fields, priority, 1 if ttl == 0 else ttl, extra_routing_keys


_parse_cached: Final = lru_cache(CACHE_ENTRY_COUNT)(_parse_properties)


def _decode_label(name: str, data: bytes) -> str:
    text = decode_text(data)
    if len(text) > len(data):
        validate_label(name, text)
    return text


def _extract_fields(headers: dict[str, Any], fields: Fields) -> None:
    if headers.get(KEY_HEADER) is not None:
        fields["key"] = convert_key_header(KEY_HEADER, headers[KEY_HEADER])
    if headers.get(DEDUPE_KEY_HEADER) is not None:
        fields["dedupe_key"] = convert_key_header(DEDUPE_KEY_HEADER, headers[DEDUPE_KEY_HEADER])
    if headers.get("x-delay") is not None:
        fields["delay"] = convert_delay_header("x-delay", headers["x-delay"])


def _get_extra_routing_keys(headers: dict[str, Any]) -> tuple[str, ...]:
    routing_keys: list[str] = []
    for name in "CC", "BCC":
        value = headers.get(name, [])
        if not isinstance(value, list):
            raise BadRequest(f"The header {name} must be an array of routing keys, not {type(value).__name__}.")
        routing_keys += [item for item in value if isinstance(item, str)]
    if len(routing_keys) > MAX_EXTRA_ROUTING_KEYS:
        raise BadRequest(
            f"The headers CC and BCC have {len(routing_keys):,} routing keys, "
            f"and the limit is {MAX_EXTRA_ROUTING_KEYS}."
        )
    return tuple(routing_keys)


def encode_message(message: DeliveredMessage, max_size: int = DEFAULT_MAX_SIZE) -> tuple[bytes, bytes]:
    """Return the route and the property list of `message`, in the forms that `parse_message` takes. It never raises.

    The body is always `message.body`. The property list has at most `max_size` bytes, which is the connection's
    `frame_max` minus 20 and at least `MIN_MAX_SIZE`: if necessary, the largest headers are omitted.
    """
    column = message.received.segment.properties
    stored_properties = column and column[message.index]
    try:
        if stored_properties and stored_properties[0] == AMQP091_TAG:
            if message.source is not None:
                stored_properties = update_stored(stored_properties, build_source_headers(message))
            elif stored_properties.find(ENCODED_SOURCE_HEADER) >= 0:
                stored_properties = update_stored(stored_properties, {SOURCE_HEADER: None})
            route, property_list = split_stored(stored_properties)
            if len(property_list) > max_size:
                property_list = _encode_within_size(decode_property_list(property_list), max_size)
            return route, property_list
    except DecodeError:
        pass
    route, values = _convert_message(message)
    return route, _encode_within_size(values, max_size)


def _convert_message(message: DeliveredMessage) -> tuple[bytes, dict[str, Any]]:
    metadata = read_delivered_metadata(message)
    properties, headers = metadata.properties, convert_to_amqp091(metadata.headers)
    assert properties.timestamp
    values: dict[str, Any] = {
        "delivery_mode": PERSISTENT if metadata.is_persistent else 1,
        "priority": message.priority if metadata.priority is None else metadata.priority,
        "expiration": None if metadata.ttl is None else str(metadata.ttl),
    }
    timestamp = convert_to_unix_ms(properties.timestamp) // 1000
    if timestamp >= 0:
        values["timestamp"] = timestamp
    else:
        headers["qmgr_timestamp"] = properties.timestamp.isoformat()
    for name, text in (
        ("content_type", properties.content_type),
        ("content_encoding", properties.content_encoding),
        ("correlation_id", message.correlation_id),
        ("reply_to", message.reply_to),
        ("message_id", properties.message_id),
        ("type", properties.type),
        ("user_id", properties.user_id),
        ("app_id", properties.app_id),
    ):
        if text is not None:
            data = encode_text(text)
            if len(data) <= MAX_SHORT_STRING:
                values[name] = data
            else:
                headers[f"qmgr_{name}"] = text
    for name, key in (KEY_HEADER, message.key), (DEDUPE_KEY_HEADER, message.dedupe_key):
        if key is not None:
            headers[name] = key
    values["headers"] = headers or None
    exchange = (message.message_class or "") if properties.exchange is None else properties.exchange
    routing_key = message.queue if properties.routing_key is None else properties.routing_key
    route = encode_route(truncate_text(exchange, MAX_SHORT_STRING), truncate_text(routing_key, MAX_SHORT_STRING))
    return route, values


def _encode_within_size(values: dict[str, Any], max_size: int) -> bytes:
    """Encode the property list `values`, without as many of its largest headers as keep it above `max_size` bytes."""
    property_list = encode_property_list(values)
    if len(property_list) <= max_size:
        return property_list
    headers = values["headers"]
    sizes = {name: 1 + len(name.encode()) + len(encode_field(value)) for name, value in headers.items()}
    excess_size = len(property_list) + 1 + len(OMITTED_HEADER) + len(encode_field(0)) - max_size
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess_size <= 0:
            break
        excess_size -= sizes[name]
        del headers[name]
    headers[OMITTED_HEADER] = len(sizes) - len(headers)
    return encode_property_list(values)
