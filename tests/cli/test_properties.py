"""The standard properties in `qmgr put`, `get` and `message show`."""

import pytest

from qmgr import Properties
from qmgr.codecs.values import Timestamp
from tests.codecs.messages import TIME, TIME_MS, parse_amqp091


def test_put_sets_properties_and_get_prints_them(qmgr):
    options = ["-P", "content-type=text/plain", "--property", "type=a=b", "-P", "timestamp=2026-03-01T17:00:05+03:00"]
    qmgr("put", "ORDERS", "tea", *options)
    qmgr("put", "ORDERS", "coffee")
    expected_properties = {"content_type": "text/plain", "type": "a=b", "timestamp": "2026-03-01T14:00:05Z"}
    assert [qmgr("get", "ORDERS", "--json").json["properties"] for _ in range(2)] == [expected_properties, {}]


def test_message_show_prints_the_headers_and_properties_of_an_amqp_message(hq, qmgr):
    fields = parse_amqp091(headers={"at": Timestamp(TIME_MS)}, app_id="till", timestamp=TIME_MS // 1000).fields
    message_id = hq.client.put("ORDERS", b"tea", **fields)
    printed_lines = [" ".join(line.split()) for line in qmgr("message", "show", message_id).out.splitlines()]
    assert {
        "timestamp 2026-03-01 14:00:05+00:00",
        "app id till",
        "routing key shop.17",
        'header at = "2026-03-01T14:00:05Z"',
    } <= set(printed_lines)
    (shown_message,) = qmgr("message", "show", message_id, "--json").json
    assert shown_message["headers"] == {"at": "2026-03-01T14:00:05Z"}
    assert shown_message["properties"]["exchange"] == "orders"
    (message,) = hq.consume_messages("ORDERS", 1)
    assert message.properties == Properties(timestamp=TIME, app_id="till", exchange="orders", routing_key="shop.17")


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["-P", "color=red"], "'color' is not a property"),
        (["-P", "timestamp=noon"], "is not a time"),
        (["-P", "type=a", "-P", "type=b"], "A property has one value"),
    ],
)
def test_invalid_property_is_a_usage_error(qmgr, options, expected_text):
    assert expected_text in qmgr("put", "ORDERS", "tea", *options, status=2).err
