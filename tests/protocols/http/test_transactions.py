"""Transactions and scheduled puts through the HTTP API."""

import pytest

from qmgr.api.operating import ListMessages
from tests.protocols.http.fixtures import assert_success, lease_messages, parse_problem

PATH = "/v1/transactions"
FUTURE_TIME = "2100-01-01T08:00:00+03:00"


@pytest.fixture(autouse=True)
def clear_queues(server):
    server.clear_queues()


def lease_receipts(server, count):
    server.node.client.put_many("erp", [b""] * count)
    return [message["receipt"] for message in lease_messages(server.erp, "erp", max_count=count)]


def list_statuses(server, queue):
    return sorted(info.status for info in server.node.client.call(ListMessages(queue)).messages)


def test_transaction_applies_every_kind_of_operation(server):
    acked, retried, failed = lease_receipts(server, 3)
    body = {
        "puts": [
            {"queue": "ORDERS", "body": "now", "priority": 7},
            {"queue": "ORDERS", "body": "later", "delay": 3600},
        ],
        "publishes": [{"class": "stock", "source": "erp", "body_base64": "/w==", "headers": {"n": 1}}],
        "acks": [acked],
        "retries": [{"receipts": [retried], "delay": 3600}],
        "failures": [{"receipts": [failed], "reason": "invalid"}],
    }
    result = assert_success(server.operator.post(PATH, json=body))
    (put,), (published,) = server.node.consume_messages("ORDERS", 1), server.node.consume_messages("web", 1)
    assert (result["puts"][0], put.body, put.priority) == ({"id": put.id, "duplicate": False}, b"now", 7)
    assert result["publishes"] == [{"id": published.id, "duplicate": False, "copies": 1}]
    assert (published.body, published.headers) == (b"\xff", {"n": 1})
    inbox = server.node.get_queue("erp")
    assert (inbox.depth, inbox.processing, inbox.failed, server.node.get_queue("ORDERS").scheduled) == (1, 0, 1, 1)


@pytest.mark.parametrize(
    ("operations", "expected_problem"),
    [
        ({"puts": [{"queue": "DEAD", "body": ""}]}, (403, "forbidden")),
        ({"puts": [{"queue": "web", "body": ""}]}, (403, "forbidden")),
        ({"publishes": [{"class": "order", "source": "web", "body": ""}]}, (403, "forbidden")),
        ({"puts": [{"queue": "MISSING", "body": ""}]}, (404, "unknown_queue")),
        ({"puts": [{"queue": "ORDERS"}]}, (400, "bad_request")),
        ({"failures": [{"receipts": ["x"], "reason": ""}]}, (400, "bad_request")),
        ({"ack": []}, (400, "bad_request")),
        ({"retries": [{"receipts": ["x"] * 10_000}]}, (400, "bad_request")),
    ],
)
def test_one_invalid_operation_prevents_the_others(server, operations, expected_problem):
    body = {"acks": lease_receipts(server, 1), "publishes": [{"class": "stock", "body": ""}]} | operations
    assert parse_problem(server.erp.post(PATH, json=body)) == expected_problem
    assert (list_statuses(server, "erp"), list_statuses(server, "web")) == (["processing"], [])
    assert_success(server.erp.post(PATH, json={"acks": body["acks"]}))


def test_system_cannot_settle_the_messages_of_another(server):
    body = {"acks": lease_receipts(server, 1)}
    assert parse_problem(server.web.post(PATH, json=body)) == (403, "forbidden")
    assert_success(server.erp.post(PATH, json=body))


def test_repeat_stores_nothing_again(server):
    body = {"acks": lease_receipts(server, 1), "publishes": [{"class": "stock", "body": "1"}]}
    headers = {"Idempotency-Key": "transaction-17"}
    first_result, second_result = (assert_success(server.erp.post(PATH, json=body, headers=headers)) for _ in range(2))
    assert second_result["publishes"] == [first_result["publishes"][0] | {"duplicate": True}]
    assert parse_problem(server.erp.post(PATH, json=body))[1] == "lease_lost"
    assert len(list_statuses(server, "web")) == 1


def test_put_batch_and_publish_take_a_delay_or_a_delivery_time(server):
    assert_success(server.web.post("/v1/queues/ORDERS/messages", params={"deliver_at": FUTURE_TIME}))
    batch = {"messages": [{"body": "", "deliver_at": FUTURE_TIME}, {"body": "", "delay": 3600}, {"body": "now"}]}
    assert_success(server.web.post("/v1/queues/ORDERS/batch", json=batch))
    assert_success(server.erp.post("/v1/publish/stock", params={"delay": 3600}))
    assert [message.body for message in server.node.consume_messages("ORDERS", 1)] == [b"now"]
    assert [server.node.get_queue(queue).scheduled for queue in ("ORDERS", "web")] == [3, 1]
    assert server.reader.get("/v1/queues/ORDERS/messages").text.count('"deliver_at":"2100-01-01T05:00:00Z"') == 2


@pytest.mark.parametrize(
    "params",
    [{"delay": -1}, {"deliver_at": "2100-01-01T08:00:00"}, {"deliver_at": 60}, {"delay": 1, "deliver_at": FUTURE_TIME}],
)
def test_invalid_schedule_is_rejected(server, params):
    assert parse_problem(server.web.post("/v1/queues/ORDERS/messages", params=params)) == (400, "bad_request")
