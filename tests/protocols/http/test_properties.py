"""The standard properties in the HTTP API."""

import json

import pytest

from tests.codecs.messages import parse_amqp091
from tests.protocols.http.fixtures import assert_success, lease_messages, parse_problem, settle_messages

PUT_PATH, BATCH_PATH = "/v1/queues/ORDERS/messages", "/v1/queues/ORDERS/batch"
PROPERTIES = {"content_type": "application/json", "type": "заказ", "timestamp": "2026-03-01T14:00:05.250000Z"}


@pytest.fixture(autouse=True)
def clear_queues(server):
    server.clear_queues()


def test_get_returns_the_properties_of_single_and_batch_puts(server):
    assert_success(server.web.post(PUT_PATH, content=b"{}", headers={"Qmgr-Properties": json.dumps(PROPERTIES)}))
    batch = {"messages": [{"body": "{}", "properties": PROPERTIES}, {"body": "{}"}]}
    assert_success(server.web.post(BATCH_PATH, json=batch))
    messages = lease_messages(server.erp, "ORDERS")
    assert [message.get("properties") for message in messages] == [PROPERTIES, PROPERTIES, None]
    assert_success(settle_messages(server.erp, "ack", messages))


def test_operator_sees_the_headers_and_properties_of_an_amqp_message(server):
    message_id = server.node.client.put("ORDERS", b"", **parse_amqp091(headers={"n": 1}, type="sale").fields)
    (message,) = assert_success(server.operator.get(f"/v1/messages/{message_id}"))
    assert message["headers"] == {"n": 1}
    assert message["properties"] == {"type": "sale", "exchange": "orders", "routing_key": "shop.17"}


@pytest.mark.parametrize(
    ("properties", "expected_problem"),
    [
        ({"color": "red"}, (400, "bad_request")),
        ({"timestamp": "2026-03-01T14:00:05"}, (400, "bad_request")),
        ({"type": "x" * 256}, (413, "too_large")),
    ],
)
def test_invalid_properties_are_rejected(server, properties, expected_problem):
    single_response = server.web.post(PUT_PATH, content=b"", headers={"Qmgr-Properties": json.dumps(properties)})
    batch_response = server.web.post(BATCH_PATH, json={"messages": [{"body": "", "properties": properties}]})
    assert parse_problem(single_response) == parse_problem(batch_response) == expected_problem
    assert server.node.get_queue("ORDERS").depth == 0
