"""A parser with a template must agree with `parse_message` on every input."""

import pytest

from qmgr.codecs import amqp10_templates
from qmgr.codecs.amqp10_message import parse_message
from qmgr.codecs.amqp10_sections import (
    ANNOTATIONS,
    APPLICATION_PROPERTIES,
    DATA,
    DELIVERY_ANNOTATIONS,
    HEADER,
    PROPERTIES,
)
from qmgr.codecs.amqp10_templates import MISSES_PER_TEMPLATE, MessageParser
from qmgr.codecs.amqp10_types import encode_value
from qmgr.codecs.values import Byte, Described, Symbol, Timestamp, UByte, UInt, ULong, Uuid
from qmgr.errors import QmgrError

YEAR_2100 = 4_102_444_800_000


def encode_payload(message_id, ttl=5000, created_at=1):
    properties = [message_id, None, "ORDERS", "order", "REPLIES", "r1", None, None]
    sections = {
        HEADER: [True, UByte(7), ttl and UInt(ttl), None, UInt(2)],
        DELIVERY_ANNOTATIONS: {Symbol("x-opt-hop"): 1},
        ANNOTATIONS: {Symbol("x-opt-jms-dest"): Byte(0)},
        PROPERTIES: [*properties, Timestamp(YEAR_2100 + created_at), Timestamp(created_at), "group", UInt(9)],
        APPLICATION_PROPERTIES: {"qmgr_dedupe_key": f"key{created_at}"},
        DATA: b"body",
    }
    return b"".join(encode_value(Described(code, value)) for code, value in sections.items())


def create_trained_parser(payload):
    parser = MessageParser()
    for _ in range(MISSES_PER_TEMPLATE):
        parser.parse_message(payload)
    return parser


def get_result(parse, payload):
    try:
        return parse(payload)
    except QmgrError as error:
        return type(error), str(error)


@pytest.mark.parametrize("message_id", ["ID:1", "заказ", b"id", ULong(300), Uuid(bytes(16)), None])
def test_result_is_the_same_after_any_change_of_one_byte(monkeypatch, message_id):
    payload = encode_payload(message_id)
    parser = create_trained_parser(payload)
    monkeypatch.setattr(amqp10_templates, "MISSES_PER_TEMPLATE", -1)
    monkeypatch.setattr("time.time_ns", lambda: 0)
    for index in range(len(payload)):
        changed_payloads = [payload[:index] + bytes([payload[index] ^ bit]) + payload[index + 1 :] for bit in (1, 0x80)]
        for changed_payload in *changed_payloads, payload[:index], payload[index:]:
            assert get_result(parser.parse_message, changed_payload) == get_result(parse_message, changed_payload)


def test_messages_that_differ_in_id_and_times_use_the_template(monkeypatch):
    parser = create_trained_parser(encode_payload("ID:0"))
    payloads = [encode_payload(f"ID:{index}", created_at=index) for index in range(10)]
    monkeypatch.setattr(amqp10_templates, "parse_message", None)
    assert list(map(parser.parse_message, payloads)) == list(map(parse_message, payloads))


def test_ttl_that_depends_on_the_clock_is_computed_for_each_message(monkeypatch):
    payload = encode_payload("ID:1", ttl=None)
    parser = create_trained_parser(payload)
    monkeypatch.setattr("time.time_ns", lambda: (YEAR_2100 - 999) * 1_000_000)
    assert parser.parse_message(payload).ttl == 1000
