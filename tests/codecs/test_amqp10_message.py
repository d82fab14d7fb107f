"""The sections of an AMQP 1.0 message."""

import time

import pytest
from msgspec.structs import replace

from qmgr.api.limits import MAX_HEADERS
from qmgr.codecs.amqp10_message import MAX_BODY_SECTIONS, encode_message, parse_message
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
)
from qmgr.codecs.values import DecodeError, Described, Symbol, Timestamp, UByte, UInt, ULong, Uuid
from qmgr.errors import BadRequest, TooLarge
from tests.codecs import messages
from tests.codecs.messages import (
    SECTIONS,
    TIME,
    TIME_MS,
    deliver_message,
    deliver_parsed,
    encode_sections,
    forward_over_amqp091,
    parse_amqp10,
    read_as_amqp10,
)

BODY = Described(DATA, b"body")


def test_fields_are_extracted_and_python_reads_the_rest():
    parsed_message = parse_amqp10(*SECTIONS)
    assert (parsed_message.priority, parsed_message.ttl) == (7, 60_000)
    assert (parsed_message.address, parsed_message.subject, parsed_message.jms_destination_type) == ("Q", "s", 0)
    message = deliver_parsed(parsed_message)
    assert (message.body, message.key, message.dedupe_key) == (b"text", "k", "once")
    assert (message.correlation_id, message.reply_to) == ("c", "REPLIES")
    assert message.headers == {"n": 1, "x-list": ["a", "b"]}
    assert message.properties == messages.Properties(
        content_type="text/plain",
        message_id="ID:AMQP_UUID:00000000-0000-0000-0000-000000000000",
        type="s",
        timestamp=TIME,
        user_id="u",
    )


def test_delivery_copies_the_sent_bytes_except_delivery_annotations():
    parsed_message = parse_amqp10(SECTIONS[0], Described(DELIVERY_ANNOTATIONS, {Symbol("x-opt-a"): 1}), *SECTIONS[1:])
    assert encode_message(deliver_parsed(parsed_message)) == encode_sections(*SECTIONS)


def test_symbolic_descriptors_are_accepted():
    message = deliver_parsed(
        parse_amqp10(Described("amqp:application-properties:map", {"n": 1}), Described("amqp:data:binary", b"body"))
    )
    assert (message.body, message.headers) == (b"body", {"n": 1})


def test_delivery_count_is_that_of_this_node():
    parsed_message = parse_amqp10(Described(HEADER, [True, UByte(7), None, True, UInt(5)]), BODY)
    assert read_as_amqp10(deliver_parsed(parsed_message))[HEADER] == [True, 7]
    assert read_as_amqp10(deliver_parsed(parsed_message, attempt=3))[HEADER] == [True, 7, None, None, 2]
    assert read_as_amqp10(deliver_parsed(parse_amqp10(BODY)), delivery_count=1)[HEADER] == [None] * 4 + [1]
    assert read_as_amqp10(deliver_message(attempt=2))[HEADER] == [True, None, None, None, 1]


@pytest.mark.parametrize(
    ("sections", "expected_body", "content_type"),
    [
        ([Described(DATA, b"\xff" * 300)], b"\xff" * 300, None),
        ([Described(DATA, b"")], b"", None),
        ([Described(VALUE, "текст")], "текст".encode(), "text/plain"),
        ([Described(VALUE, "x" * 300)], b"x" * 300, "text/plain"),
        ([Described(VALUE, b"\xff")], b"\xff", None),
        ([Described(VALUE, None)], b"", None),
        ([Described(APPLICATION_PROPERTIES, {}), Described(FOOTER, {})], b"", None),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_body_is_its_content_and_keeps_its_section(sections, expected_body, content_type):
    message = deliver_parsed(parse_amqp10(*sections))
    assert (message.body, message.properties.content_type) == (expected_body, content_type)
    assert encode_message(message) == encode_sections(*sections)


def test_data_sections_are_joined():
    message = deliver_parsed(parse_amqp10(Described(DATA, b"a"), Described(DATA, None), Described(DATA, b"b")))
    assert read_as_amqp10(message) == {DATA: b"ab"}


@pytest.mark.parametrize(
    "sections", [[Described(VALUE, {"price": 1.5})], [Described(SEQUENCE, [1]), Described(SEQUENCE, ["a"])]]
)
def test_structured_body_stays_encoded_through_other_protocols(sections):
    message = deliver_parsed(parse_amqp10(*sections))
    assert encode_message(message) == message.body == encode_sections(*sections)
    assert message.properties.content_type == "application/x-amqp-1.0-body"
    forwarded_message = forward_over_amqp091(message)
    assert encode_message(forwarded_message).endswith(message.body)
    assert DATA not in read_as_amqp10(forwarded_message)


@pytest.mark.parametrize("body", [b"", b"text", encode_sections(Described(VALUE, [1]), Described(FOOTER, {}))])
def test_other_body_with_the_encoded_content_type_is_data(body):
    message = deliver_message(body, {"properties": {"content_type": "application/x-amqp-1.0-body"}})
    assert read_as_amqp10(message)[DATA] == body


def test_python_put_is_converted():
    fields = {
        "headers": {"n": 1, "list": [1]},
        "properties": replace(messages.PROPERTIES, content_encoding="не ASCII"),
        "correlation_id": "c",
        "reply_to": "REPLIES",
        "key": "k",
        "dedupe_key": "d",
    }
    assert read_as_amqp10(deliver_message(b"{}", fields, priority=7)) == {
        HEADER: [True, 7],
        ANNOTATIONS: {
            "x-opt-app-id": "till",
            "x-opt-exchange": "orders",
            "x-opt-routing-key": "shop.17",
            "x-opt-qmgr-headers": {"list": [1]},
        },
        PROPERTIES: [
            "order-17",
            b"cashier",
            None,
            "Заказ",
            "REPLIES",
            "c",
            "application/json",
            None,
            None,
            TIME_MS,
            "k",
        ],
        APPLICATION_PROPERTIES: {"n": 1, "qmgr_dedupe_key": "d", "qmgr_content_encoding": "не ASCII"},
        DATA: b"{}",
    }


def test_class_and_source_replace_the_senders_properties():
    parsed_message = parse_amqp10(Described(APPLICATION_PROPERTIES, {"qmgr_source": "other"}), Described(VALUE, "a"))
    sections = read_as_amqp10(deliver_parsed(parsed_message, message_class="price", source="erp"))
    assert sections[APPLICATION_PROPERTIES] == {"qmgr_class": "price", "qmgr_source": "erp"}
    assert sections[VALUE] == "a"


@pytest.mark.parametrize(
    ("correlation_id", "expected_text"),
    [
        ("ID:plain", "ID:plain"),
        (ULong(0), "ID:AMQP_ULONG:0"),
        (b"\xab\x00", "ID:AMQP_BINARY:AB00"),
        (Uuid(b"\xab" * 16), "ID:AMQP_UUID:abababab-abab-abab-abab-abababababab"),
        ("ID:AMQP_ULONG:1", "ID:AMQP_STRING:ID:AMQP_ULONG:1"),
    ],
)
def test_typed_id_survives_a_python_reply(correlation_id, expected_text):
    request = deliver_parsed(parse_amqp10(Described(PROPERTIES, [None] * 5 + [correlation_id]), BODY))
    assert request.correlation_id == expected_text
    received_id = read_as_amqp10(deliver_message(fields={"correlation_id": expected_text}))[PROPERTIES][5]
    assert (received_id, type(received_id)) == (correlation_id, type(correlation_id))


@pytest.mark.parametrize("text", ["ID:AMQP_ULONG:-1", "ID:AMQP_UUID:ab", "ID:AMQP_BINARY:xyz", "ID:AMQP_STRING:a"])
def test_invalid_typed_id_stays_text(text):
    assert read_as_amqp10(deliver_message(fields={"correlation_id": text}))[PROPERTIES][5] == text


def test_absolute_expiry_time_applies_only_without_a_ttl(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: TIME_MS * 1_000_000)
    future_expiry, past_expiry = (
        Described(PROPERTIES, [None] * 8 + [Timestamp(TIME_MS + offset)]) for offset in (5000, -5000)
    )
    assert parse_amqp10(future_expiry, BODY).ttl == 5000
    assert parse_amqp10(past_expiry, BODY).ttl == 1
    assert parse_amqp10(Described(HEADER, [None, None, UInt(70)]), past_expiry, BODY).ttl == 70


def test_delivery_time_and_delay_are_extracted():
    scheduled_message, delayed_message = (
        deliver_parsed(parse_amqp10(Described(ANNOTATIONS, {Symbol(name): value}), BODY))
        for name, value in (("x-opt-delivery-time", TIME_MS + 1), ("x-opt-delivery-delay", 1500))
    )
    assert scheduled_message.received.segment.delivery_times == [TIME_MS + 1]
    assert delayed_message.received.segment.delays == [1500]


@pytest.mark.parametrize(
    ("sections", "error_class", "expected_text"),
    [
        ([], DecodeError, "no sections"),
        (["text"], DecodeError, "not described"),
        ([Described(0x10, [])], DecodeError, "unknown descriptor 16"),
        ([BODY, Described(HEADER, [])], DecodeError, "header section .* out of order"),
        ([Described(VALUE, 1), Described(VALUE, 2)], DecodeError, "amqp-value section .* repeated"),
        ([BODY, Described(SEQUENCE, [])], DecodeError, "amqp-sequence section .* out of order"),
        ([Described(FOOTER, {}), BODY, Described(FOOTER, {})], DecodeError, "footer section .* repeated"),
        ([BODY, Described(FOOTER, {}), BODY], DecodeError, "data section .* repeated"),
        ([Described(DATA, "text")], DecodeError, "data section has a value with the format code 0xa1"),
        ([Described(DATA, b"")] * (MAX_BODY_SECTIONS + 1), DecodeError, "more than 10,000 sections"),
        ([Described(HEADER, {})], DecodeError, "must be a list"),
        ([Described(HEADER, [None, "high"])], DecodeError, "Field 1 of the header section"),
        ([Described(HEADER, [None, -1])], DecodeError, "priority=-1"),
        ([Described(APPLICATION_PROPERTIES, [])], DecodeError, "must be a dict"),
        ([Described(APPLICATION_PROPERTIES, {"qmgr_dedupe_key": b"a"})], BadRequest, "qmgr_dedupe_key"),
        ([Described(APPLICATION_PROPERTIES, {"a": bytes(MAX_HEADERS)})], TooLarge, "limit is 65,536"),
        ([Described(PROPERTIES, [None] * 10 + ["k" * 401])], TooLarge, "group-id has 401 bytes"),
        ([Described(ANNOTATIONS, {Symbol("x-opt-delivery-time"): "soon"})], BadRequest, "x-opt-delivery-time='soon'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_message_is_rejected(sections, error_class, expected_text):
    with pytest.raises(error_class, match=expected_text):
        parse_amqp10(*sections)


def test_footer_may_precede_the_body():
    footer = Described(FOOTER, {Symbol("x-opt-signature"): "abc"})
    assert parse_amqp10(footer, BODY) == parse_amqp10(BODY, footer)


def test_text_body_must_be_utf8():
    with pytest.raises(DecodeError, match="not UTF-8 at byte 1"):
        parse_message(bytes.fromhex("005377 a102 61ff"))
