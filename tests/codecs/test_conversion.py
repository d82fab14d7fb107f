"""The conversions of docs/reference/message-formats.md, the selector's variables, and dead-letter copies."""

from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest
from msgspec.structs import replace

from qmgr.api import headers, segment
from qmgr.api.limits import MAX_HEADERS
from qmgr.api.properties import Properties
from qmgr.client.batch_merge import merge_puts
from qmgr.client.prepared import prepare_messages
from qmgr.client.targets import build_queue_target
from qmgr.codecs import amqp091_message, dead_lettering, values
from qmgr.codecs.amqp091_properties import encode_route
from qmgr.codecs.amqp10_sections import ANNOTATIONS, APPLICATION_PROPERTIES, HEADER, VALUE
from qmgr.codecs.conversion import convert_to_amqp091, convert_to_amqp10, convert_to_native
from qmgr.codecs.selector_variables import build_selector_variables
from qmgr.codecs.stored import read_headers_and_properties
from qmgr.codecs.values import Array, DecimalBits, Described, Long, Short, Timestamp, ULong
from qmgr.errors import BadRequest, Corrupt, TooLarge
from tests.codecs.messages import (
    PROPERTIES,
    SECTIONS,
    TIME,
    TIME_MS,
    deliver_message,
    deliver_parsed,
    forward_over_amqp091,
    forward_over_amqp10,
    parse_amqp091,
    parse_amqp10,
    read_as_amqp091,
    read_as_amqp10,
)

UUID_TEXT = "00000000-0000-0000-0000-000000000000"
FORWARDERS = {"native": lambda message: message, "0-9-1": forward_over_amqp091, "1.0": forward_over_amqp10}
in_each_format = pytest.mark.parametrize("forward", FORWARDERS.values(), ids=FORWARDERS)


@pytest.mark.parametrize(
    ("value", "native_value", "amqp091_value", "amqp10_value"),
    [
        (1, 1, 1, 1),
        (Long(1), 1, Long(1), Long(1)),
        (values.UByte(255), 255, Short(255), Short(255)),
        (values.UShort(1), 1, 1, 1),
        (values.UInt(1), 1, Long(1), Long(1)),
        (ULong(1 << 63), 1 << 63, str(1 << 63), str(1 << 63)),
        (1 << 70, 1 << 70, str(1 << 70), str(1 << 70)),
        (values.Float32(1.5), 1.5, values.Float32(1.5), values.Float32(1.5)),
        (Decimal("-1.50"), Decimal("-1.50"), Decimal("-1.50"), "-1.50"),
        (Decimal("1E+20"), Decimal("1E+20"), "1E+20", "1E+20"),
        (Decimal("Infinity"), Decimal("Infinity"), "Infinity", "Infinity"),
        (DecimalBits.fromhex("b1800096"), Decimal("-1.50"), Decimal("-1.50"), "-1.50"),
        (DecimalBits.fromhex("6cb8967f"), Decimal(9999999), Decimal(9999999), "9999999"),
        (DecimalBits.fromhex("31c0000000000001"), Decimal(1), Decimal(1), "1"),
        (DecimalBits.fromhex("303e" + "00" * 13 + "0f"), Decimal("1.5"), Decimal("1.5"), "1.5"),
        (TIME, TIME, Timestamp(TIME_MS), Timestamp(TIME_MS)),
        (TIME.replace(tzinfo=None), TIME.replace(tzinfo=None), Timestamp(TIME_MS), Timestamp(TIME_MS)),
        (Timestamp(-1000), datetime(1969, 12, 31, 23, 59, 59, 0, UTC), "1969-12-31T23:59:59+00:00", Timestamp(-1000)),
        (Timestamp(1 << 62), 1 << 62, 1 << 62, 1 << 62),
        (date(2026, 3, 1), date(2026, 3, 1), "2026-03-01", "2026-03-01"),
        (time(14, 0), time(14, 0), "14:00:00", "14:00:00"),
        (timedelta(seconds=2), timedelta(seconds=2), Long(2000), Long(2000)),
        (values.Uuid(bytes(16)), UUID_TEXT, UUID_TEXT, UUID_TEXT),
        (values.Symbol("a"), "a", "a", "a"),
        (values.Char("a"), "a", "a", "a"),
        (values.LongString(b"\xff"), b"\xff", b"\xff", b"\xff"),
        (Described(1, Array([1])), [1], [1], [1]),
        ({ULong(1): None}, {"1": None}, {"1": None}, {"1": None}),
    ],
    ids=repr,
)
def test_header_value_is_converted(value, native_value, amqp091_value, amqp10_value):
    for convert, expected_value in (
        (convert_to_native, native_value),
        (convert_to_amqp091, amqp091_value),
        (convert_to_amqp10, amqp10_value),
    ):
        converted_value = convert({"a": value})["a"]
        assert (converted_value, type(converted_value)) == (expected_value, type(expected_value))


def test_long_header_name_is_truncated_for_amqp091():
    assert read_as_amqp091(deliver_message(fields={"headers": {"я" * 200: 1}}))["headers"] == {"я" * 127: 1}


def test_value_nested_too_deeply_becomes_text():
    value = 1
    for _ in range(35):
        value = [value]
    message = deliver_parsed(parse_amqp10(Described(APPLICATION_PROPERTIES, {"a": value})))
    headers.encode(message.headers)
    assert forward_over_amqp091(message).headers == message.headers
    assert "'[[[[1]]]]'" in repr(message.headers)


@pytest.mark.parametrize("second_format", FORWARDERS)
@in_each_format
def test_message_is_intact_after_two_conversions(forward, second_format):
    expected_headers = {"text": "я", "n": -(1 << 40), "x": 0.1, "at": TIME, "none": None, "map": {"a": [b"\xff", True]}}
    labels = {"key": "k", "dedupe_key": "d", "correlation_id": "c", "reply_to": "REPLIES"}
    original_message = deliver_message(
        b"\xff", {"headers": expected_headers, "properties": PROPERTIES} | labels, priority=8
    )
    message = FORWARDERS[second_format](forward(original_message))
    assert (message.body, message.priority) == (b"\xff", 8)
    assert (message.headers, message.properties) == (expected_headers, PROPERTIES)
    assert {name: getattr(message, name) for name in labels} == labels


def test_delivery_mode_and_ttl_pass_between_the_amqp_versions():
    message = deliver_parsed(parse_amqp091(delivery_mode=1, expiration="500", priority=200))
    assert read_as_amqp10(message)[HEADER] == [False, 200, 500]
    properties = read_as_amqp091(forward_over_amqp10(message))
    assert (properties["delivery_mode"], properties["expiration"], properties["priority"]) == (1, b"500", 200)


@pytest.mark.parametrize("stored_properties", [b"\x00\xc1", b"\x01\x05a", b"\x02\x00", b"\x09"])
def test_message_with_corrupt_properties_is_still_delivered(stored_properties):
    message = deliver_message(b"body", {"properties": stored_properties})
    with pytest.raises(Corrupt, match="properties"):
        _ = message.headers
    for forwarded_message in forward_over_amqp091(message), forward_over_amqp10(message):
        assert forwarded_message.body == b"body"
        assert "The message's properties" in forwarded_message.headers["qmgr_error"]
    assert "qmgr_error" in get_variables(message)


def test_native_properties_are_set_by_name_and_timestamps_are_utc():
    local_time = TIME.astimezone(timezone(timedelta(hours=3))) + timedelta(microseconds=1)
    properties = deliver_message(
        fields={"properties": {"type": "a", "timestamp": local_time, "app_id": None}}
    ).properties
    assert properties == Properties(type="a", timestamp=local_time)
    assert properties.timestamp.tzinfo == UTC
    assert not deliver_message(fields={"properties": Properties()}).received.segment.get_features()


@pytest.mark.parametrize(
    ("properties", "error_class", "expected_text"),
    [
        ("text/plain", BadRequest, "must be a Properties or a mapping, not str"),
        ({"color": "red"}, BadRequest, "Unknown property 'color'"),
        ({"type": 1}, BadRequest, "type=1: it must be text"),
        ({"type": "\ud800"}, BadRequest, "not valid Unicode"),
        (Properties(app_id="я" * 128), TooLarge, "app_id has 256 bytes"),
        ({"timestamp": datetime(2026, 1, 1)}, BadRequest, "with a time zone"),
        ({"timestamp": datetime.max.replace(tzinfo=timezone(timedelta(hours=-1)))}, BadRequest, "1 to 9999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_native_properties_are_rejected(properties, error_class, expected_text):
    with pytest.raises(error_class, match=expected_text):
        deliver_message(fields={"properties": properties})


def get_variables(message):
    received = message.received
    return build_selector_variables(received.segment, 0, received.delivery.envelope, message.priority, message.attempt)


@in_each_format
def test_selector_variables_are_the_same_in_each_format(forward):
    fields = {"headers": {"n": 1, "at": TIME}, "properties": PROPERTIES, "key": "k", "correlation_id": "c"}
    assert get_variables(forward(deliver_message(fields=fields | {"dedupe_key": "d"}, priority=8))) == {
        "n": 1,
        "at": TIME_MS,
        "JMSMessageID": "ID:AMQP_NO_PREFIX:order-17",
        "JMSTimestamp": TIME_MS,
        "JMSPriority": 8,
        "JMSDeliveryMode": "PERSISTENT",
        "JMSCorrelationID": "c",
        "JMSType": "Заказ",
        "JMSXDeliveryCount": 1,
        "JMSXGroupID": "k",
        "JMSXUserID": "cashier",
        "JMSXAppID": "till",
        "qmgr_dedupe_key": "d",
    }


def test_selector_sees_the_class_the_source_and_the_default_id():
    message = deliver_message(fields={"headers": {"qmgr_source": "other"}}, message_class="price", source="erp")
    variables = get_variables(message)
    assert (variables["qmgr_class"], variables["qmgr_source"]) == ("price", "erp")
    assert variables["JMSMessageID"] == f"ID:AMQP_NO_PREFIX:{message.id}"


def dead_letter_message(message, queue="WORK", reason="rejected", routing_key=None):
    """Return the `DeadLetter` for `message`, and its copy as it is delivered."""
    dead_letter = dead_lettering.build_dead_letter(
        message.received.segment,
        message.index,
        queue=queue,
        reason=reason,
        unix_time=TIME_MS / 1000,
        exchange="dlx",
        routing_key=routing_key,
    )
    return dead_letter, deliver_message(message.body, dead_letter.fields)


@in_each_format
def test_dead_letter_records_each_queue_and_reason(forward):
    fields = {"headers": {"n": 1, "none": None}, "properties": PROPERTIES, "key": "k", "dedupe_key": "d"}
    _, message = dead_letter_message(forward(deliver_message(fields=fields)))
    _, message = dead_letter_message(message, "WAIT", "expired", "retry")
    dead_letter, message = dead_letter_message(message)
    common_fields = {"time": TIME, "exchange": "dlx"}
    assert message.headers == dead_letter.headers
    assert message.headers == {
        "n": 1,
        "none": None,
        "x-death": [
            {"count": 2, "reason": "rejected", "queue": "WORK", "routing-keys": ["retry"]} | common_fields,
            {"count": 1, "reason": "expired", "queue": "WAIT", "routing-keys": ["shop.17"]} | common_fields,
        ],
        "x-first-death-reason": "rejected",
        "x-first-death-queue": "WORK",
        "x-first-death-exchange": "orders",
        "x-last-death-reason": "rejected",
        "x-last-death-queue": "WORK",
        "x-last-death-exchange": "dlx",
    }
    assert message.properties == replace(PROPERTIES, exchange="dlx", routing_key="retry")
    assert (message.key, message.dedupe_key) == ("k", None)
    amqp091_headers = read_as_amqp091(message)["headers"]
    assert type(amqp091_headers["x-death"][0]["count"]) is Long
    assert "qmgr_dedupe_key" not in amqp091_headers


def test_dead_letter_has_no_expiration_and_keeps_its_body_section():
    _, message = dead_letter_message(deliver_parsed(parse_amqp091(expiration="500")))
    assert "expiration" not in read_as_amqp091(message)
    assert message.headers["x-death"][0]["original-expiration"] == "500"
    sections = read_as_amqp10(dead_letter_message(deliver_parsed(parse_amqp10(*SECTIONS)))[1])
    assert (sections[HEADER], sections[VALUE]) == ([True, 7], "text")
    assert sections[ANNOTATIONS]["x-opt-qmgr-headers"]["x-death"][0]["original-expiration"] == "60000"


def test_dead_letter_keeps_cc_unless_the_queue_sets_a_routing_key():
    message = deliver_parsed(parse_amqp091(headers={"CC": ["copy"]}))
    assert dead_letter_message(message)[0].routing_keys == ["shop.17", "copy"]
    dead_letter, message = dead_letter_message(message, routing_key="failed")
    assert dead_letter.routing_keys == ["failed"]
    assert "CC" not in message.headers


def test_dead_letter_keeps_a_routing_key_that_is_not_utf8():
    routing_key = b"\xff" * 255
    message = deliver_parsed(amqp091_message.parse_message(encode_route("orders", routing_key), bytes(2), b""))
    assert amqp091_message.encode_message(dead_letter_message(message)[1])[0] == encode_route("dlx", routing_key)


def test_only_deaths_since_the_last_rejection_form_a_cycle():
    message = deliver_message()
    for queue, reason, expected_queues in (
        ("A", "expired", {"A"}),
        ("B", "maxlen", {"A", "B"}),
        ("C", "rejected", set()),
        ("A", "expired", {"A"}),
    ):
        dead_letter, message = dead_letter_message(message, queue, reason)
        assert dead_letter.cycle_queues == expected_queues


def test_death_history_is_bounded_and_a_malformed_one_is_replaced():
    deaths = [1, *({"queue": str(index), "count": "many"} for index in range(100))]
    for old_value, expected_count in (deaths, dead_lettering.MAX_DEATH_ENTRIES), ("text", 1):
        _, message = dead_letter_message(deliver_parsed(parse_amqp091(headers={"x-death": old_value})))
        assert len(message.headers["x-death"]) == expected_count


def test_dead_letter_of_the_largest_headers():
    table = {"a": bytes(MAX_HEADERS - 20)}
    assert dead_letter_message(deliver_parsed(parse_amqp091(headers=table)))[1].headers["a"] == table["a"]
    with pytest.raises(TooLarge):
        dead_letter_message(deliver_message(fields={"headers": table}))


def test_merged_puts_keep_their_properties():
    target = build_queue_target("ORDERS", {})
    fields_of_messages = [{"properties": PROPERTIES}, {}, parse_amqp091(headers={"n": 1}).fields]
    puts = [prepare_messages(target, [b""], fields, 0) for fields in fields_of_messages]
    ((batch,),) = (put.request.batches for put in merge_puts(puts, may_mix=True))
    merged_segment = segment.decode(batch.content[0], batch.count)
    assert [read_headers_and_properties(merged_segment, index) for index in range(3)] == [
        ({}, PROPERTIES),
        ({}, Properties()),
        ({"n": 1}, Properties(exchange="orders", routing_key="shop.17")),
    ]
