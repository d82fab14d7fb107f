"""Builds delivered messages without a node, and the well-formed inputs that the codec tests and the fuzzers share."""

from datetime import UTC, datetime
from decimal import Decimal

from qmgr.api.messaging import Delivery
from qmgr.api.properties import Properties
from qmgr.client.batch_builder import BatchBuilder
from qmgr.client.message import DecodedDelivery
from qmgr.codecs import amqp091_message, amqp10_message
from qmgr.codecs.amqp091_properties import decode_property_list, encode_property_list, encode_route
from qmgr.codecs.amqp10_types import decode_value, encode_value
from qmgr.codecs.values import Array, Described, Long, Symbol, Timestamp, UByte, UInt, Uuid
from qmgr_channels.envelope import Envelope

TIME = datetime(2026, 3, 1, 14, 0, 5, tzinfo=UTC)
TIME_MS = 1_772_373_605_000
PROPERTIES = Properties(
    content_type="application/json",
    content_encoding="gzip",
    message_id="order-17",
    type="Заказ",
    timestamp=TIME,
    app_id="till",
    user_id="cashier",
    exchange="orders",
    routing_key="shop.17",
)
ROUTE = encode_route("orders", "shop.17")
PROPERTY_LIST = encode_property_list(
    {
        "content_type": "text/plain",
        "headers": {"n": Long(1), "nested": [{"price": Decimal("1.50")}, None], "qmgr_key": "k", "CC": ["other"]},
        "delivery_mode": 2,
        "priority": 7,
        "correlation_id": "c",
        "reply_to": "REPLIES",
        "expiration": "60000",
        "message_id": "m",
        "timestamp": TIME_MS // 1000,
    }
)
SECTIONS = [
    Described(0x70, [True, UByte(7), UInt(60_000)]),
    Described(0x72, {Symbol("x-opt-jms-dest"): 0, Symbol("x-list"): Array([Symbol("a"), Symbol("b")])}),
    Described(
        0x73,
        [Uuid(bytes(16)), b"u", "Q", "s", "REPLIES", "c", Symbol("text/plain"), None, None, Timestamp(TIME_MS), "k"],
    ),
    Described(0x74, {"n": Long(1), "qmgr_dedupe_key": "once"}),
    Described(0x77, "text"),
    Described(0x78, {Symbol("x-checksum"): b"\x01"}),
]


def deliver_message(body=b"body", fields=None, *, priority=4, attempt=1, **envelope_fields):
    """Return the `Message` that a get from the queue ORDERS gives for a put with `body` and `fields`."""
    builder = BatchBuilder()
    builder.add_message(body, fields or {})
    sealed_batch = builder.seal_batch()
    content = next(sealed_batch.iter_chunks())
    envelope = Envelope(builder.id, 1, "HQ", sealed_batch.batch.checksum, len(content), **envelope_fields)
    delivery = Delivery(1, "ORDERS", envelope, b"\x01", priority, attempt, False, False, None, content, [])
    return DecodedDelivery(delivery).create_messages()[0]


def deliver_parsed(parsed_message, **options):
    priority = 4 if parsed_message.priority is None else parsed_message.priority
    return deliver_message(parsed_message.body, parsed_message.fields, priority=priority, **options)


def parse_amqp091(**properties):
    return amqp091_message.parse_message(ROUTE, encode_property_list(properties), b"body")


def encode_sections(*sections):
    return b"".join(map(encode_value, sections))


def parse_amqp10(*sections):
    return amqp10_message.parse_message(encode_sections(*sections))


def read_as_amqp091(message, **options):
    """Return the properties that an AMQP 0-9-1 consumer receives."""
    return decode_property_list(amqp091_message.encode_message(message, **options)[1])


def read_as_amqp10(message, **options):
    """Return the sections that an AMQP 1.0 consumer receives, by descriptor."""
    payload, offset, sections = amqp10_message.encode_message(message, **options), 0, {}
    while offset < len(payload):
        section, offset = decode_value(payload, offset)
        sections[section.descriptor] = section.value
    return sections


def forward_over_amqp091(message):
    """Return `message` after an AMQP 0-9-1 client has received it and published it unchanged."""
    return deliver_parsed(amqp091_message.parse_message(*amqp091_message.encode_message(message), message.body))


def forward_over_amqp10(message):
    """Return `message` after an AMQP 1.0 client has received it and sent it unchanged."""
    return deliver_parsed(amqp10_message.parse_message(amqp10_message.encode_message(message)))
