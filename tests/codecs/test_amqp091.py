"""AMQP 0-9-1 field tables and property lists, checked against pika's and pamqp's independent codecs."""

from decimal import Decimal

import pika
import pytest
from pamqp import decode as pamqp_decode

from qmgr.api import headers
from qmgr.api.limits import MAX_HEADER_DEPTH, MAX_HEADERS
from qmgr.codecs import amqp091_message
from qmgr.codecs.amqp091_message import encode_message, parse_message
from qmgr.codecs.amqp091_properties import encode_property_list, encode_route
from qmgr.codecs.amqp091_tables import decode_table, encode_table
from qmgr.codecs.stored import read_published_headers
from qmgr.codecs.values import Byte, DecodeError, Float32, Long, LongString, Short, Timestamp, UByte, UInt, UShort
from qmgr.errors import BadRequest, TooLarge
from tests.codecs.messages import (
    PROPERTIES,
    PROPERTY_LIST,
    ROUTE,
    TIME,
    TIME_MS,
    deliver_message,
    deliver_parsed,
    parse_amqp091,
    read_as_amqp091,
)

TABLE = {
    "boolean": True,
    "byte": Byte(-1),
    "ubyte": UByte(255),
    "short": Short(-2),
    "ushort": UShort(65535),
    "int": -3,
    "uint": UInt(1 << 31),
    "long": Long(4),
    "float": Float32(1.5),
    "double": 0.1,
    "decimal": Decimal("12.50"),
    "time": Timestamp(TIME_MS),
    "имя%": "текст",
    "long string": LongString(b"\xff"),
    "bytes": b"\x00",
    "array": [1, ["a"]],
    "table": {"void": None},
}
STANDARD_PROPERTIES = {
    name: getattr(PROPERTIES, name)
    for name in ("content_type", "content_encoding", "message_id", "type", "app_id", "user_id")
} | {"timestamp": TIME_MS // 1000, "correlation_id": "request-1", "reply_to": "REPLIES"}


def test_table_keeps_each_type_and_pamqp_reads_it():
    data = encode_table(TABLE)
    table, end = decode_table(b"\xff" + data, 1)
    assert (table, end) == (TABLE, 1 + len(data))
    assert list(map(type, table.values())) == list(map(type, TABLE.values()))
    assert pamqp_decode.field_table(data) == (len(data), TABLE | {"time": TIME})


def test_table_whose_size_ends_inside_a_field_is_rejected():
    fields = encode_table({"name": [1, "text", {"a": Decimal(1)}]})[4:]
    for size in range(1, len(fields)):
        for data in size.to_bytes(4) + fields, size.to_bytes(4) + fields[:size]:
            with pytest.raises(DecodeError):
                decode_table(data)


@pytest.mark.parametrize(
    ("data", "expected_text"),
    [
        (b"\xff\xff\xff\xff", "truncated"),
        (b"\x00\x00\x00\x03\x01a?", "field type 0x3f"),
        (b"\x00\x00\x00\x03\x01\xffV", "utf-8"),
    ],
)
def test_malformed_table_is_rejected(data, expected_text):
    with pytest.raises(DecodeError, match=expected_text):
        decode_table(data)


def test_table_has_the_nesting_limit_of_native_headers():
    table = {"a": 1}
    for _ in range(MAX_HEADER_DEPTH - 1):
        table = {"a": table}
    headers.encode(table)
    assert deliver_parsed(parse_amqp091(headers=table)).headers == table
    assert read_as_amqp091(deliver_message(fields={"headers": table}))["headers"] == table
    with pytest.raises(TooLarge):
        headers.encode({"a": table})
    with pytest.raises(DecodeError, match="nested more than 32"):
        parse_amqp091(headers={"a": table})


def test_python_reads_what_pika_publishes():
    pika_headers = {"n": 1, "price": Decimal("1.5"), "at": TIME, "list": [b"\xff", None]}
    pika_properties = pika.BasicProperties(headers=pika_headers, priority=200, expiration="500", **STANDARD_PROPERTIES)
    parsed_message = parse_message(ROUTE, b"".join(pika_properties.encode()), b"body")
    assert (parsed_message.priority, parsed_message.ttl) == (9, 500)
    assert read_published_headers(parsed_message.fields["properties"]) == pika_headers
    message = deliver_parsed(parsed_message)
    assert (message.body, message.headers, message.properties) == (b"body", pika_headers, PROPERTIES)
    assert (message.correlation_id, message.reply_to) == ("request-1", "REPLIES")


def test_pika_reads_what_python_puts():
    fields = {"headers": {"n": 1}, "properties": PROPERTIES, "correlation_id": "request-1", "reply_to": "REPLIES"}
    route, property_list = encode_message(deliver_message(fields=fields | {"key": "k", "dedupe_key": "d"}, priority=7))
    pika_properties = pika.BasicProperties().decode(property_list)
    expected_headers = {"n": 1, "qmgr_key": "k", "qmgr_dedupe_key": "d"}
    assert route == ROUTE
    assert vars(pika_properties) == vars(
        pika.BasicProperties(headers=expected_headers, delivery_mode=2, priority=7, **STANDARD_PROPERTIES)
    )


def test_delivery_copies_the_published_bytes():
    message = deliver_parsed(parse_message(ROUTE, PROPERTY_LIST, b""), attempt=3)
    assert encode_message(message) == (ROUTE, PROPERTY_LIST)


def test_cached_result_is_not_shared_between_messages():
    parse_amqp091(reply_to="REPLIES").fields["reply_to"] = "CHANGED"
    assert parse_amqp091(reply_to="REPLIES").fields["reply_to"] == "REPLIES"


def test_plain_put_gets_its_queue_id_and_time():
    message = deliver_message()
    properties = read_as_amqp091(message)
    assert encode_message(message)[0] == encode_route("", "ORDERS")
    assert properties["message_id"].decode() == message.id
    assert properties["timestamp"] == int.from_bytes(message.received.delivery.envelope.id[:6]) // 1000


def test_class_and_source_replace_the_publishers_headers():
    published_fields = {"message_class": "price", "source": "erp"}
    source_headers = {"qmgr_class": "price", "qmgr_source": "erp"}
    message = deliver_parsed(parse_amqp091(headers={"qmgr_source": "other", "n": UByte(1)}), **published_fields)
    assert read_as_amqp091(message) == {"headers": {"n": 1} | source_headers}
    assert read_as_amqp091(deliver_message(**published_fields))["headers"] == source_headers
    assert encode_message(deliver_message(**published_fields))[0] == encode_route("price", "ORDERS")


def test_reserved_headers_become_fields():
    parsed_message = parse_amqp091(headers={"qmgr_key": "k", "qmgr_dedupe_key": Long(17), "x-delay": "1500"})
    message = deliver_parsed(parsed_message)
    assert (message.key, message.dedupe_key, message.received.segment.delays) == ("k", "17", [1500])
    assert message.headers == {"x-delay": "1500"}
    assert deliver_parsed(parse_amqp091(headers={"x-delay": -1500})).received.segment.delays is None


def test_expiration_of_zero_is_the_shortest_ttl():
    assert parse_amqp091(expiration="0").ttl == 1
    assert parse_amqp091(expiration="").ttl is None


def test_cc_and_bcc_add_routing_keys_and_bcc_is_not_delivered():
    parsed_message = parse_amqp091(headers={"CC": ["a", 1], "BCC": ["b"]})
    assert parsed_message.extra_routing_keys == ("a", "b")
    assert read_as_amqp091(deliver_parsed(parsed_message))["headers"] == {"CC": ["a", 1]}


def test_direct_reply_to_is_replaced():
    for reply_to, expected_name in (amqp091_message.DIRECT_REPLY_TO, "replacement"), ("REPLIES", "REPLIES"):
        message = deliver_parsed(parse_message(ROUTE, encode_property_list({"reply_to": reply_to}), b"", "replacement"))
        assert message.reply_to == read_as_amqp091(message)["reply_to"].decode() == expected_name


def test_binary_correlation_id_survives_a_python_reply():
    request = deliver_parsed(parse_amqp091(correlation_id=b"\xff\x00"))
    assert request.correlation_id == "qmgr:bytes:ff00"
    reply = deliver_message(fields={"correlation_id": request.correlation_id})
    assert read_as_amqp091(reply)["correlation_id"] == b"\xff\x00"


@pytest.mark.parametrize(
    ("properties", "error_class", "expected_text"),
    [
        ({"expiration": "-1"}, DecodeError, "expiration='-1'"),
        ({"expiration": "9" * 20}, DecodeError, "hundred years"),
        ({"correlation_id": b"\xff" * 255}, TooLarge, "correlation_id"),
        ({"headers": {"qmgr_dedupe_key": 1.5}}, BadRequest, "qmgr_dedupe_key must be text or an integer"),
        ({"headers": {"qmgr_key": ""}}, BadRequest, "qmgr_key"),
        ({"headers": {"qmgr_key": "k" * 401}}, TooLarge, "qmgr_key has 401 bytes"),
        ({"headers": {"x-delay": "soon"}}, BadRequest, "x-delay='soon'"),
        ({"headers": {"x-delay": float("nan")}}, BadRequest, "x-delay=nan"),
        ({"headers": {"CC": "a"}}, BadRequest, "CC must be an array"),
        ({"headers": {"BCC": ["a"] * 257}}, BadRequest, "257 routing keys"),
        ({"headers": {"a": bytes(MAX_HEADERS)}}, TooLarge, "limit is 65,536"),
    ],
)
def test_invalid_property_is_rejected(properties, error_class, expected_text):
    with pytest.raises(error_class, match=expected_text):
        parse_amqp091(**properties)


def test_malformed_property_list_is_rejected():
    truncated_lists = [PROPERTY_LIST[:size] for size in range(len(PROPERTY_LIST))]
    for property_list in *truncated_lists, PROPERTY_LIST + b"\x00", b"\x00\x01":
        with pytest.raises(DecodeError):
            parse_message(ROUTE, property_list, b"")


def test_long_correlation_id_moves_to_a_header():
    properties = read_as_amqp091(deliver_message(fields={"correlation_id": "c" * 256}))
    assert "correlation_id" not in properties
    assert properties["headers"] == {"qmgr_correlation_id": "c" * 256}


def test_largest_headers_are_omitted_to_fit_frame_max():
    table = {"large": "x" * 5000, "medium": "x" * 3000, "small": 1}
    for message in deliver_message(fields={"headers": table}), deliver_parsed(parse_amqp091(headers=table)):
        assert read_as_amqp091(message)["headers"] == table
        assert read_as_amqp091(message, max_size=amqp091_message.MIN_MAX_SIZE)["headers"] == {
            "medium": "x" * 3000,
            "small": 1,
            "qmgr_omitted_headers": 1,
        }
