"""Downloading a stored message's body, and the header `Qmgr-Deadline`."""

import random
import time

import pytest

from tests.protocols.http.fixtures import assert_success, parse_problem

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shop(server):
    return server.network["SHOP1"].start()


@pytest.mark.parametrize("size", [0, 5, 100_000, (5 << 20) + 1])
@pytest.mark.parametrize("on", [None, "SHOP1"])
def test_body_is_returned_whole_and_in_ranges(server, shop, size, on):
    body = random.Random(size).randbytes(size)
    node, queue = (shop, "PRICES") if on else (server.node, "ORDERS")
    message_id = node.client.put_many(queue, [b"other", body])[1]
    path, params = f"/v1/messages/{message_id}/body", {"on": on} if on else {}
    response = server.reader.get(path, params=params)
    assert (response.status_code, response.content == body, response.headers["Qmgr-Size"]) == (200, True, str(size))
    for offset, length in [(size // 3, 2), (size // 2, 1 << 20), (size, 1)]:
        response = server.reader.get(path, params=params | {"offset": offset, "length": length})
        assert response.content == body[offset : offset + length]
    assert parse_problem(server.reader.get(path, params=params | {"offset": size + 1})) == (400, "bad_request")


@pytest.mark.parametrize(
    ("properties", "extension"),
    [
        ({}, "bin"),
        ({"content_type": "Application/JSON; charset=utf-8"}, "json"),
        ({"content_type": "application/json", "content_encoding": "gzip"}, "bin"),
        ({"content_type": "text/html"}, "bin"),
        ({"content_type": "image/svg+xml"}, "bin"),
        ({"content_type": 'x/y"\r\nSet-Cookie: a'}, "bin"),
    ],
)
def test_producer_chooses_neither_file_name_nor_content_type(server, properties, extension):
    message_id = server.node.client.put("ORDERS", b"<script>", properties=properties)
    headers = server.reader.get(f"/v1/messages/{message_id}/body").headers
    assert headers["Content-Disposition"] == f'attachment; filename="{message_id}.{extension}"'
    assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == ("application/octet-stream", "nosniff")


def test_binary_headers_are_named(server):
    headers = {"text": "/wA=", "raw": b"\xff\x00", "nested": {"list": [1, b"a"]}, "plain": {"list": [1]}}
    message_id = server.node.client.put("ORDERS", b"", headers=headers)
    (stored_copy,) = assert_success(server.reader.get(f"/v1/messages/{message_id}"))
    assert (stored_copy["headers"]["raw"], stored_copy["binary_headers"]) == ("/wA=", ["raw", "nested"])


def test_request_after_its_deadline_is_not_run(server):
    def delete_messages(deadline):
        change = {"action": "delete", "queue": "SMALL"}
        return server.operator.post("/v1/messages", json=change, headers={"Qmgr-Deadline": str(deadline)})

    server.node.client.put("SMALL", b"x")
    node_time = assert_success(server.reader.get("/v1/nodes/self"))["time"]
    assert parse_problem(delete_messages(node_time - 0.001)) == (504, "timed_out")
    for invalid_deadline in ("", "soon", "nan", "inf"):
        assert parse_problem(delete_messages(invalid_deadline)) == (400, "bad_request")
    assert assert_success(delete_messages(time.time() + 3600))["count"] == 1
