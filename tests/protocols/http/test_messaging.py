"""Put, publish, get, settle, request and reply, through the HTTP API."""

import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from urllib.parse import quote

import pytest

from tests.harness import wait_until
from tests.protocols.http.fixtures import ESCAPED_QUEUE, assert_success, lease_messages, parse_problem, settle_messages

PUT_PATH, BATCH_PATH = "/v1/queues/ORDERS/messages", "/v1/queues/ORDERS/batch"


@pytest.fixture(autouse=True)
def clear_queues(server):
    server.clear_queues()


def test_put_reaches_python_consumer_with_all_fields(server):
    headers = {"Qmgr-Headers": '{"n": 1, "имя": [true, null]}'.encode()}
    params = {"priority": 7, "key": "null", "correlation_id": "c", "reply_to": "R@HQ"}
    put_result = assert_success(server.web.post(PUT_PATH, content=b"\xff\x00", headers=headers, params=params))
    (received_message,) = server.node.consume_messages("ORDERS", 1)
    assert (received_message.id, received_message.body, received_message.headers) == (
        put_result["id"],
        b"\xff\x00",
        {"n": 1, "имя": [True, None]},
    )
    assert {name: getattr(received_message, name) for name in params} == params


def test_batch_is_returned_in_order_as_text_or_base64(server):
    messages = [{"body": "заказ", "headers": {"a": 1}}, {"body_base64": "/wA="}, {"body": ""}]
    ids = assert_success(
        server.web.post(BATCH_PATH, content=b"\xef\xbb\xbf" + json.dumps({"messages": messages}).encode())
    )["ids"]
    received_messages = lease_messages(server.erp, "ORDERS")
    assert [message["id"] for message in received_messages] == ids
    assert all(
        sent_message.items() <= message.items()
        for sent_message, message in zip(messages, received_messages, strict=True)
    )
    assert_success(settle_messages(server.erp, "ack", received_messages))
    assert_success(settle_messages(server.erp, "ack", received_messages))
    assert server.node.get_queue("ORDERS").depth == 0


def test_non_json_header_types_are_returned_as_strings(server):
    server.node.client.put("ORDERS", b"x", headers={"b": b"\xff", "d": date(2027, 1, 5), "t": timedelta(seconds=90)})
    received_messages = lease_messages(server.erp, "ORDERS", base64="true")
    assert (received_messages[0]["headers"], received_messages[0]["body_base64"]) == (
        {"b": "/w==", "d": "2027-01-05", "t": "PT90S"},
        "eA==",
    )
    assert_success(settle_messages(server.erp, "ack", received_messages))


@pytest.mark.parametrize(
    "invalid_message", [{}, {"body": "x", "body_base64": ""}, {"body": "x", "kee": "k"}, {"body": 1}]
)
def test_invalid_message_rejects_whole_batch(server, invalid_message):
    assert parse_problem(server.web.post(BATCH_PATH, json={"messages": [{"body": "good"}, invalid_message]})) == (
        400,
        "bad_request",
    )
    assert server.node.get_queue("ORDERS").depth == 0


def test_repeated_idempotency_key_stores_nothing(server):
    single_result = [
        assert_success(server.web.post(PUT_PATH, content=b"x", headers={"Idempotency-Key": "a"})) for _ in range(2)
    ]
    batch = {"messages": [{"body": "x"}, {"body": "y"}]}
    batch_result = [
        assert_success(server.web.post(BATCH_PATH, json=batch, headers={"Idempotency-Key": "b"})) for _ in range(2)
    ]
    assert single_result == [
        {"id": single_result[0]["id"], "duplicate": is_duplicate} for is_duplicate in (False, True)
    ]
    assert batch_result == [
        {"ids": batch_result[0]["ids"], "duplicate": [is_duplicate] * 2} for is_duplicate in (False, True)
    ]
    assert server.node.get_queue("ORDERS").depth == 3


def test_idempotency_key_with_another_body_is_rejected_with_original_id(server):
    headers = {"Idempotency-Key": "prices.csv"}
    first_result = assert_success(server.web.post("/v1/publish/order", content=b"monday", headers=headers))
    assert (first_result["duplicate"], first_result["copies"]) == (False, 2)
    response = server.web.post("/v1/publish/order", content=b"tuesday", headers=headers)
    assert (parse_problem(response), response.json()["original_id"]) == ((422, "dedupe_conflict"), first_result["id"])
    received_messages = lease_messages(server.erp, "erp")
    assert [(message["body"], message["dedupe_key"]) for message in received_messages] == [("monday", "prices.csv")]
    assert_success(settle_messages(server.erp, "ack", received_messages))


def test_queue_name_may_contain_slash(server):
    put_result = assert_success(server.web.post(f"/v1/queues/{quote(ESCAPED_QUEUE, safe='')}/messages", content=b"x"))
    assert server.node.consume_messages(ESCAPED_QUEUE, 1)[0].id == put_result["id"]


def test_retry_extend_and_fail(server):
    server.node.client.put("ORDERS", b"x")
    assert_success(settle_messages(server.erp, "retry", lease_messages(server.erp, "ORDERS"), reason="not yet"))
    second_delivery = lease_messages(server.erp, "ORDERS", lease=1000)
    assert (second_delivery[0]["attempt"], second_delivery[0]["reason"]) == (2, "not yet")
    assert_success(settle_messages(server.erp, "extend", second_delivery, lease=0.01))
    third_delivery = lease_messages(server.erp, "ORDERS")
    for verb in ("ack", "extend"):
        assert parse_problem(settle_messages(server.erp, verb, second_delivery)) == (409, "lease_lost")
    assert_success(settle_messages(server.erp, "fail", third_delivery, reason="<b>\n\x1b[2J"))
    (stored_message,) = assert_success(server.reader.get(PUT_PATH, params={"status": "error", "body_bytes": 10}))[
        "messages"
    ]
    assert (stored_message["reason"], stored_message["body"]) == ("<b>\n\x1b[2J", "x")


def test_long_poll_returns_when_message_arrives(server):
    with ThreadPoolExecutor() as pool:
        poll_future = pool.submit(lease_messages, server.crm, "crm")
        wait_until(lambda: server.node.get_queue("crm").consumers)
        sent_id = server.node.client.put("crm", b"x")
        assert [message["id"] for message in poll_future.result()] == [sent_id]
    assert lease_messages(server.crm, "crm", wait=0) == []
    assert server.crm.post("/v1/queues/crm/get/raw").status_code == 204


def test_disconnect_during_long_poll_leases_nothing(server):
    connection = server.open_connection(server.build_request_head("POST /v1/queues/SMALL/get?wait=300"))
    wait_until(lambda: server.node.get_queue("SMALL").consumers)
    connection.close()
    wait_until(lambda: not server.node.get_queue("SMALL").consumers)
    server.node.client.put("SMALL", b"x")
    assert server.node.consume_messages("SMALL", 1)[0].attempt == 1


def test_disconnect_during_response_releases_message(server):
    server.node.client.put("ORDERS", bytes(20 << 20))
    connection = server.open_connection(server.build_request_head("POST /v1/queues/ORDERS/get/raw?lease=1000"))
    assert connection.recv(12) == b"HTTP/1.1 200"
    connection.close()
    assert server.node.consume_messages("ORDERS", 1)[0].size == 20 << 20


@pytest.mark.parametrize("size", [0, 300_000, (5 << 20) + 1])
def test_body_of_any_size_round_trips_as_raw_and_json(server, size):
    body = b"\xff" * bool(size) + random.randbytes(size)
    headers = {"Qmgr-Headers": '{"й\\r\\nX: y": "\\u007f"}'.encode()}
    assert_success(server.web.post(PUT_PATH, content=body, headers=headers))
    raw_response = server.erp.post("/v1/queues/ORDERS/get/raw")
    assert raw_response.content == body and json.loads(raw_response.headers["Qmgr-Message"])["headers"] == {
        "й\r\nX: y": "\x7f"
    }
    assert_success(server.erp.post("/v1/ack", json={"receipts": [raw_response.headers["Qmgr-Receipt"]]}))

    for content in (b"first", iter([body[:7], body[7:]]), b"last"):
        assert_success(server.web.post(PUT_PATH, content=content))
    received_messages = lease_messages(server.erp, "ORDERS", base64="true")
    assert [base64.b64decode(message["body_base64"]) for message in received_messages] == [b"first", body, b"last"]
    assert_success(settle_messages(server.erp, "ack", received_messages))


def test_publish_follows_routes(server):
    single_result = assert_success(server.web.post("/v1/publish/order", content=b"1"))["id"]
    batch_result = assert_success(
        server.web.post("/v1/publish/order/batch?recipient=erp", json={"messages": [{"body": "2"}]})
    )["ids"]
    received_messages = lease_messages(server.erp, "erp")
    assert [(message["id"], message["class"], message["source"]) for message in received_messages] == [
        (message_id, "order", "web") for message_id in (single_result, *batch_result)
    ]
    assert_success(settle_messages(server.erp, "ack", received_messages))
    copies = [
        {copy["destination"] for copy in assert_success(server.web.get(f"/v1/trace/{message_id}"))[0]["copies"]}
        for message_id in (single_result, *batch_result)
    ]
    assert copies == [{"erp", "till"}, {"erp"}]


def test_request_returns_reply_or_times_out(server):
    with ThreadPoolExecutor() as pool:
        request_future = pool.submit(server.web.post, "/v1/request/order?recipient=erp", content=b"how many?")
        (request_message,) = lease_messages(server.erp, "erp")
        assert_success(
            server.erp.post("/v1/reply/stock", params={"receipt": request_message["receipt"]}, content=b"12")
        )
        assert_success(settle_messages(server.erp, "ack", [request_message]))
        reply = assert_success(request_future.result())
    assert (reply["body"], reply["correlation_id"]) == ("12", request_message["id"])
    assert parse_problem(server.web.post("/v1/request/order?timeout=0.01")) == (504, "timed_out")


def test_single_and_batch_registrations_keep_order(server):
    ids = [assert_success(server.web.post("/v1/register/Order", content=b"4711"))["id"]]
    ids += assert_success(server.web.post("/v1/register/Order/batch", json={"messages": [{"body": "4711"}]}))["ids"]
    for expected_id in ids:
        received_messages = lease_messages(server.web, "web.OUTBOX")
        assert [(message["id"], message["class"]) for message in received_messages] == [(expected_id, "Order")]
        assert_success(settle_messages(server.web, "ack", received_messages))


def test_id_mapping_is_stored_and_deleted(server):
    path = "/v1/ids/erp/customer/17%2F3"
    assert_success(server.erp.put(path, json={"local": "C-1"}))
    assert assert_success(server.erp.get(path)) == {"local": "C-1"}
    assert server.node.client.local_id("erp", "customer", "17/3") == "C-1"
    assert_success(server.erp.delete(path))
    assert parse_problem(server.erp.get(path)) == (404, "not_found")


def test_broker_errors_keep_their_codes(server):
    assert_success(server.web.post("/v1/queues/SMALL/messages"))
    assert parse_problem(server.web.post("/v1/queues/SMALL/messages")) == (429, "queue_full")
    assert parse_problem(server.web.post("/v1/queues/ORDRES/messages")) == (404, "unknown_queue")
    assert parse_problem(server.web.post("/v1/publish/nothing")) == (404, "unknown_class")
    assert parse_problem(server.operator.post("/v1/publish/order")) == (400, "bad_request")
    assert parse_problem(server.operator.post("/v1/queues/QMGR.RECEIPTS/messages")) == (403, "forbidden")
