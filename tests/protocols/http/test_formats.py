"""The variants that real clients send, and the limits of real reverse proxies."""

import base64
import json

import pytest

from tests.harness.proxies import run_nginx
from tests.protocols.http.fixtures import (
    ESCAPED_QUEUE,
    assert_success,
    create_http_client,
    parse_problem,
)

PUT_PATH, BATCH_PATH = "/v1/queues/ORDERS/messages", "/v1/queues/ORDERS/batch"
BODY = bytes(range(256))

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def clear_queues(server):
    server.clear_queues()


def test_base64_may_have_line_breaks_the_url_safe_alphabet_and_no_padding(server):
    wrapped_text = base64.encodebytes(BODY).decode()
    texts = [wrapped_text, wrapped_text.replace("\n", "\r\n"), base64.urlsafe_b64encode(BODY).decode().rstrip("=")]
    assert_success(server.web.post(BATCH_PATH, json={"messages": [{"body_base64": text} for text in texts]}))
    assert_success(server.web.post("/v1/transactions", json={"puts": [{"queue": "ORDERS", "body_base64": texts[1]}]}))
    assert [message.body for message in server.node.consume_messages("ORDERS", 4)] == [BODY] * 4


@pytest.mark.parametrize("text", ["A", "QQ==QQ==", "QUJD!", "данные", "\ud800"])
def test_invalid_base64_is_rejected(server, text):
    response = server.web.post(BATCH_PATH, content=json.dumps({"messages": [{"body_base64": text}]}))
    assert parse_problem(response) == (400, "bad_request")


@pytest.mark.parametrize(("quoted_key", "key"), [('"k"', "k"), (r'"a\"b\\c"', 'a"b\\c')])
def test_quoted_idempotency_key_equals_the_unquoted_one(server, quoted_key, key):
    for path, arguments in (PUT_PATH, {"content": b"1"}), (BATCH_PATH, {"json": {"messages": [{"body": "1"}]}}):
        for value in quoted_key, key:
            assert_success(server.web.post(path, headers={"Idempotency-Key": value}, **arguments))
    assert [message.dedupe_key for message in server.node.consume_messages("ORDERS", 2)] == [key, f"{key}#0"]
    assert server.node.get_queue("ORDERS").depth == 0


def test_quoted_empty_idempotency_key_is_rejected(server):
    assert parse_problem(server.web.post(PUT_PATH, headers={"Idempotency-Key": '""'})) == (400, "bad_request")


def test_empty_lines_before_a_request_are_ignored(server):
    put_request = server.build_request_head(f"POST {PUT_PATH}", "Content-Length: 1") + b"1"
    last_request = server.build_request_head("GET /healthz", "Connection: close")
    connection = server.open_connection(b"\r\n" + put_request + b"\r\n" + put_request + b"\r")
    server.node.wait_for_depth("ORDERS", 2)
    connection.sendall(b"\n\n" + last_request)
    assert connection.makefile("rb").read().count(b"HTTP/1.1 200 OK") == 3


def test_endless_empty_lines_are_rejected(server):
    assert server.open_connection(b"\r\n" * 1000).makefile("rb").readline() == b"HTTP/1.1 400 Bad Request\r\n"


@pytest.mark.parametrize(
    ("options", "expected_omitted"),
    [
        ({"headers": {"note": "short"}}, None),
        ({"headers": {"note": "я" * 700}, "key": "k"}, "headers"),
        ({"headers": {"note": "x" * 60_000}, "key": "я" * 200}, "headers"),
        (dict.fromkeys(["key", "dedupe_key", "correlation_id"], "\x01" * 400), "key, dedupe_key"),
    ],
)
def test_raw_get_passes_nginx_and_says_where_the_omitted_fields_are(server, tmp_path, options, expected_omitted):
    message_id = server.node.client.put(ESCAPED_QUEUE, BODY, **options)
    token = server.web.headers["Authorization"].removeprefix("Bearer ")
    with run_nginx(tmp_path, server.network.get_address("http")) as url, create_http_client(url, token) as client:
        response = client.post("/v1/queues/a%2Fb%20%22%3Ci%20x%3E%5C%20%D0%B9/get/raw")
        assert (response.status_code, response.content, response.headers["Qmgr-Id"]) == (200, BODY, message_id)
        assert response.headers.get("Qmgr-Omitted") == expected_omitted
        fields = json.loads(response.headers["Qmgr-Message"])
        if expected_omitted:
            assert not fields.keys() & set(expected_omitted.split(", "))
            fields |= assert_success(client.get(response.headers["Qmgr-Fields"]))
        assert {name: fields[name] for name in options} == options
        assert_success(client.post("/v1/ack", json={"receipts": [response.headers["Qmgr-Receipt"]]}))


def test_fields_need_the_right_to_get_from_the_queue_that_holds_the_message(server):
    message_id = server.node.client.put("erp", b"1", headers={"n": 1})
    assert assert_success(server.erp.get(f"/v1/queues/erp/messages/{message_id}/fields")) == {"headers": {"n": 1}}
    assert parse_problem(server.web.get(f"/v1/queues/erp/messages/{message_id}/fields")) == (403, "forbidden")
    assert parse_problem(server.web.get(f"/v1/queues/web/messages/{message_id}/fields")) == (404, "not_found")
    for path in (
        "ORDERS/messages/0",
        "ORDERS/messages/%00",
        f"%00/messages/{message_id}",
        f"TO_TILL/messages/{message_id}",
    ):
        assert parse_problem(server.operator.get(f"/v1/queues/{path}/fields"))[0] in (400, 404)
