"""The fuzz targets of the message codecs and the selector parser. Each takes bytes, and needs no node."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from qmgr.api import headers
from qmgr.api.properties import encode_properties
from qmgr.codecs import amqp091_message, amqp10_message
from qmgr.codecs.amqp10_types import decode_value, encode_value, skip_value
from qmgr.codecs.dead_lettering import build_dead_letter
from qmgr.codecs.selector_variables import build_selector_variables
from qmgr.codecs.stored import convert_to_native_format
from qmgr.codecs.values import DecodeError
from qmgr.errors import BadRequest, Corrupt, TooLarge
from qmgr.selector import compile_selector
from tests.codecs import messages
from tests.fuzz.targets import HEADERS

AMQP10_PAYLOAD = messages.encode_sections(*messages.SECTIONS)
SELECTORS = [
    b"a = 'it''s' AND NOT (b + 1) * -2.5e1 / c >= 0x1FL OR \"d-e\" IS NOT NULL",
    b"a NOT LIKE '%x_!%%y' ESCAPE '!' OR b BETWEEN 1 AND c OR a IN ('x', 'y') OR d <> TRUE",
]


class CodecTarget(NamedTuple):
    valid_inputs: list[bytes]
    run_input: Callable[[bytes], None]


def check_readable(message):
    """Check that every reader can read `message`, and that each AMQP version receives a well-formed encoding."""
    segment = message.received.segment
    headers.encode(message.headers)
    assert "qmgr_error" not in build_selector_variables(segment, 0, message.received.delivery.envelope, 4)
    assert "qmgr_error" not in headers.decode(convert_to_native_format(segment, 0)[0])
    messages.read_as_amqp091(message)
    messages.read_as_amqp10(message, delivery_count=1)
    messages.deliver_message(message.body, build_copy(segment).fields)


def build_copy(segment):
    return build_dead_letter(segment, 0, queue="Q", reason="expired", unix_time=0, exchange="dlx", routing_key=None)


def check_never_fails(message):
    """Check that the node's readers of `message`, whose stored bytes may be corrupt, raise only what they document."""
    segment = message.received.segment
    with suppress(Corrupt):
        _ = message.headers, message.properties
    build_selector_variables(segment, 0, message.received.delivery.envelope, 4)
    convert_to_native_format(segment, 0)
    amqp091_message.encode_message(message, amqp091_message.MIN_MAX_SIZE)
    amqp10_message.encode_message(message)
    with suppress(Corrupt, TooLarge):
        messages.deliver_message(message.body, build_copy(segment).fields)


def run_amqp10_value(data):
    try:
        value, end = decode_value(data)
    except DecodeError:
        with suppress(DecodeError):
            skip_value(data, 0)
        return
    assert skip_value(data, 0) == end
    encoded_value = encode_value(value)
    assert encode_value(decode_value(encoded_value)[0]) == encoded_value


def run_amqp091_properties(data):
    try:
        parsed_message = amqp091_message.parse_message(messages.ROUTE, data, b"body")
    except (BadRequest, TooLarge):
        return
    check_readable(messages.deliver_parsed(parsed_message, message_class="price", source="erp"))


def run_amqp10_message(data):
    try:
        parsed_message = amqp10_message.parse_message(data)
    except (BadRequest, TooLarge):
        return
    message = messages.deliver_parsed(parsed_message, message_class="price", source="erp")
    # The node does not decode a structured body, so the check uses an empty value in its place.
    if message.body[:1] == b"\0":
        message.body = bytes.fromhex("005377 45")
    check_readable(message)


def run_stored_properties(data):
    check_never_fails(messages.deliver_message(b"", {"properties": data}, attempt=2, message_class="c", source="s"))


def run_stored_headers(data):
    message = messages.deliver_message()
    message.received.segment.headers = [data]
    check_never_fails(message)


def run_selector(data):
    try:
        selector = compile_selector(data.decode(errors="replace"))
    except BadRequest:
        return
    for value in (None, True, 0, -(1 << 63), 1e308, float("nan"), "xy%y", b"", [], 10**400):
        assert selector.matches(dict.fromkeys(selector.identifiers, value)) in (True, False)


CODEC_TARGETS = {
    "selectors": CodecTarget(SELECTORS, run_selector),
    "amqp10-values": CodecTarget([encode_value(messages.SECTIONS)], run_amqp10_value),
    "amqp10-messages": CodecTarget([AMQP10_PAYLOAD], run_amqp10_message),
    "amqp091-properties": CodecTarget([messages.PROPERTY_LIST], run_amqp091_properties),
    "stored-properties": CodecTarget(
        [
            encode_properties(messages.PROPERTIES),
            amqp091_message.parse_message(messages.ROUTE, messages.PROPERTY_LIST, b"").fields["properties"],
            amqp10_message.parse_message(AMQP10_PAYLOAD).fields["properties"],
        ],
        run_stored_properties,
    ),
    "stored-headers": CodecTarget([headers.encode(HEADERS)], run_stored_headers),
}
