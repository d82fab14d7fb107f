"""The HTTP server rejects malformed and oversized requests, and continues to serve others."""

import gzip
import json
import random
import resource
import socket
from http.client import HTTPResponse

import pytest

from qmgr.protocols.http import limits
from tests.harness.links import read_anonymous_memory
from tests.protocols.http.fixtures import assert_success, parse_problem

PUT_LINE = "POST /v1/queues/ORDERS/messages"


def read_status_and_code(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read()).get("code")


def test_unknown_path_or_method_returns_problem_document(server):
    assert parse_problem(server.anonymous.get("/v1/nothing")) == (404, "not_found")
    assert parse_problem(response := server.anonymous.delete("/v1/status")) == (405, "bad_request")
    assert response.headers["Allow"] == "GET, HEAD"
    assert server.anonymous.head("/metrics").status_code == 200


@pytest.mark.parametrize(
    "query",
    ["wiat=1", "wait=1&wait=2", "wait=nan", "wait=-1", "wait=1e9", "lease=inf", "max_count=0", "queue=x", "a=%ff"],
)
def test_invalid_parameter_is_rejected(server, query):
    assert parse_problem(server.operator.post(f"/v1/queues/ORDERS/get?{query}")) == (400, "bad_request")


def test_null_status_and_numeric_date_are_rejected(server):
    assert parse_problem(server.operator.post("/v1/channels/*/replay?since=3600")) == (400, "bad_request")
    assert parse_problem(server.reader.get("/v1/queues/ORDERS/messages?status=null")) == (400, "bad_request")


def test_parameters_in_body_are_rejected(server):
    assert parse_problem(server.operator.post("/v1/queues/ORDERS/get", json={"wait": 5})) == (400, "bad_request")


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        (b"", 400),
        (b'{"messages": [{"body": "\xff"}]}', 400),
        (b'{"messages": [{"body": "\\ud800"}]}', 400),
        (b'{"messages": [{"body": "", "headers": {"a": ' + b"[" * 1_000_000, 400),
        (b'{"messages": [{"body": "", "headers": {"a": ' + b"[" * 40 + b"]" * 40 + b"}}]}", 413),
        (b'{"messages": [' + b'{"body": ""},' * limits.MAX_BATCH_SIZE + b'{"body": ""}]}', 400),
        (b" " * (limits.MAX_JSON_BYTES + 1), 413),
    ],
    ids=["empty", "not UTF-8", "surrogate", "unterminated", "deep", "too many", "too long"],
)
def test_invalid_json_stores_nothing(server, body, expected_status):
    assert parse_problem(server.operator.post("/v1/queues/ORDERS/batch", content=body))[0] == expected_status
    assert server.node.get_queue("ORDERS").depth == 0


@pytest.mark.parametrize("receipt", ["", "й", "AAAA", "kZGR" * 100_000, "3f____8"], ids=range(5))
def test_malformed_receipt_is_rejected(server, receipt):
    assert parse_problem(server.operator.post("/v1/ack", json={"receipts": [receipt]})) == (400, "bad_request")


def test_compressed_body_is_rejected(server):
    request_options = {"content": gzip.compress(bytes(1 << 20)), "headers": {"Content-Encoding": "gzip"}}
    assert parse_problem(server.operator.post("/v1/queues/ORDERS/batch", **request_options)) == (400, "bad_request")


def test_malformed_http_is_rejected(server):
    assert read_status_and_code(server.open_connection(random.Random(1).randbytes(5000) + b"\r\n\r\n")) == (
        400,
        "bad_request",
    )
    assert read_status_and_code(
        server.open_connection(server.build_request_head("GET /healthz", "X: " + "x" * limits.MAX_HEADER_BYTES))
    ) == (431, "too_large")
    assert read_status_and_code(
        server.open_connection(server.build_request_head(PUT_LINE, "Transfer-Encoding: chunked") + b"zz\r\n")
    ) == (400, "bad_request")
    ambiguous_request = (
        server.build_request_head(PUT_LINE, "Transfer-Encoding: chunked", "Content-Length: 5") + b"0\r\n\r\n"
    )
    assert read_status_and_code(server.open_connection(ambiguous_request)) == (400, "bad_request")


def test_oversized_content_length_is_rejected_before_body(server):
    connection = server.open_connection(
        server.build_request_head(PUT_LINE, f"Content-Length: {1 << 40}", "Expect: 100-continue")
    )
    assert connection.recv(12) == b"HTTP/1.1 413"


def test_truncated_body_is_not_stored(server):
    connection = server.open_connection(server.build_request_head(PUT_LINE, "Content-Length: 400000") + bytes(399_999))
    connection.shutdown(socket.SHUT_WR)
    assert read_status_and_code(connection) == (400, "bad_request")
    assert server.node.get_queue("ORDERS").depth == 0


def test_unbounded_body_is_rejected_in_bounded_memory(server):
    initial_memory, connection = (
        read_anonymous_memory(server.node),
        server.open_connection(server.build_request_head(PUT_LINE, "Transfer-Encoding: chunked")),
    )
    for _ in range(40):
        connection.sendall(b"100000\r\n" + bytes(1 << 20) + b"\r\n")
    assert read_anonymous_memory(server.node) - initial_memory < 16
    connection.sendall(b"1\r\nx\r\n")
    assert read_status_and_code(connection) == (413, "too_large")


def test_pipelined_requests_get_responses_in_order(server):
    connection = server.open_connection(
        server.build_request_head("POST /v1/queues/ORDERS/get")
        + server.build_request_head("GET /nothing", "Connection: close")
    )
    text = connection.makefile("rb").read()
    assert 0 < text.index(b'{"messages":[]}') < text.index(b"HTTP/1.1 404")


def test_upgrade_header_is_ignored_and_connection_is_reused(server):
    upgrade_request = (
        server.build_request_head("POST /v1/ack", "Connection: Upgrade", "Upgrade: h2c", "Content-Length: 15")
        + b'{"receipts":[]}'
    )
    connection = server.open_connection(
        upgrade_request + upgrade_request.replace(b"Connection: Upgrade", b"Connection: Upgrade, close")
    )
    first_response, second_response = connection.makefile("rb").read().split(b"HTTP/1.1 204")[1:]
    assert b"Connection: close" not in first_response and b"Connection: close" in second_response


def test_http_1_0_connection_closes_after_response(server):
    head, _, body = (
        server.open_connection(b"GET /healthz HTTP/1.0\r\n\r\n").makefile("rb").read().partition(b"\r\n\r\n")
    )
    assert b"Connection: close" in head and json.loads(body)["status"] == "ok"


def test_markup_and_control_characters_are_escaped_in_errors_and_logs(server):
    response = server.operator.post("/v1/channels/%3Cscript%3E%0A%1B%5B2J/stop")
    assert parse_problem(response) == (404, "not_found") and response.headers["X-Content-Type-Options"] == "nosniff"
    assert response.json()["detail"].isprintable()
    assert "<script>" in server.node.read_log_events("operator request")[-1]["request"]
    assert "\x1b" not in server.node.log_path.read_text()


def test_idle_connections_do_not_block_new_clients(server):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    idle_connections = [server.open_connection() for _ in range(limits.MAX_CONNECTIONS + 10)]
    assert read_status_and_code(server.open_connection(server.build_request_head("GET /healthz"))) == (200, None)
    assert sum(_is_closed(connection) for connection in idle_connections) >= 10
    assert_success(server.operator.get("/v1/status"))


def _is_closed(connection):
    with connection:
        connection.setblocking(False)
        try:
            return connection.recv(1) == b""
        except BlockingIOError:
            return False
