"""Selectors through the Python clients, handlers, the CLI and HTTP, against one daemon."""

import json
import subprocess

import pytest

import qmgr
from tests.harness import wait_until
from tests.harness.nodes import QMGR
from tests.protocols.http.fixtures import HTTP_NETWORK, HttpNode, assert_success, parse_problem

pytestmark = pytest.mark.slow

ODD = "n IN (1, 3, 5)"
HANDLERS = """
import qmgr

app = qmgr.App("erp", selector="n IN (1, 3, 5) AND qmgr_class = 'order'")


@app.incoming("order")
def handle_order(message):
    app.client.put("SMALL" if message.headers["n"] % 2 == 0 else "ORDERS", message.body)
"""


@pytest.fixture(scope="module")
def server(module_network):
    with HttpNode(module_network(HTTP_NETWORK)) as http_node:
        yield http_node


@pytest.fixture
def node(server):
    """The node, with the bodies and headers n from 0 to 5 in ORDERS."""
    server.clear_queues()
    server.node.client.put_many("ORDERS", build_messages())
    return server.node


def build_messages():
    return [qmgr.Outgoing(b"%d" % number, {"headers": {"n": number}}) for number in range(6)]


def consume_all(node, queue):
    return b"".join(message.body for message in node.consume_messages(queue, node.get_queue(queue).depth))


def test_get_and_consume_leave_other_messages_in_order(node):
    (message,) = node.client.get("ORDERS", selector=ODD)
    node.client.ack(message)
    bodies = message.body
    for message in node.client.consume("ORDERS", idle=0, selector=ODD):
        bodies += message.body
        node.client.ack(message)
    assert (bodies, consume_all(node, "ORDERS")) == (b"135", b"024")


async def test_async_client_accepts_a_selector(node):
    bodies = b""
    async with qmgr.connect_async(node.network.path, "HQ") as client:
        async for message in client.consume("ORDERS", idle=0, selector="n > 3"):
            bodies += message.body
            await client.ack(message)
    assert (bodies, consume_all(node, "ORDERS")) == (b"45", b"0123")


def test_invalid_selector_raises_bad_request(node):
    for selector in ("n ==", "\ud800", 5):
        with pytest.raises(qmgr.BadRequest):
            node.client.get("ORDERS", selector=selector)
    with pytest.raises(qmgr.BadRequest, match="Invalid selector"):
        next(node.client.consume("ORDERS", selector="n =="))
    assert consume_all(node, "ORDERS") == b"012345"


def test_large_message_matches_by_its_headers(node):
    body = bytes(range(256)) * 80_000
    for number in (6, 7):
        node.client.put("ORDERS", body, headers={"n": number})
    (message,) = node.client.get("ORDERS", 10, selector="n = 7")
    node.client.ack(message)
    assert (message.headers, message.body == body) == ({"n": 7}, True)


def test_worker_handles_only_matching_messages(server, node, tmp_path):
    server.clear_queues()
    node.client.publish_many("order", build_messages(), source="web")
    (tmp_path / "handlers.py").write_text(HANDLERS)
    command = [*QMGR, "-c", node.network.path, "work", f"{tmp_path / 'handlers.py'}:app"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as worker:
        try:
            wait_until(lambda: node.get_queue("ORDERS").depth == node.get_queue("erp").depth == 3)
        finally:
            worker.kill()
    assert [consume_all(node, queue) for queue in ("ORDERS", "erp", "SMALL")] == [b"135", b"024", b""]


def test_cli_gets_lists_and_browses_with_where(node):
    for command in (("message", "list"), ("queue", "browse")):
        listed_messages = json.loads(node.run_cli(*command, "ORDERS", "--where", ODD, "--json").stdout)
        assert [message["headers"]["n"] for message in listed_messages] == [1, 3, 5]
    assert node.run_cli("get", "ORDERS", "--all", "--where", ODD).stdout == "1\n3\n5\n"
    assert "ORDERS has no matching message" in node.run_cli("get", "ORDERS", "--where", ODD, status=4).stderr
    assert "The inequality operator is <>" in node.run_cli("get", "ORDERS", "--where", "n != 1", status=2).stderr


def test_http_gets_and_lists_with_selector(server, node):
    page = assert_success(server.reader.get("/v1/queues/ORDERS/messages", params={"selector": ODD}))
    assert [message["headers"]["n"] for message in page["messages"]] == [1, 3, 5]
    reply = assert_success(server.erp.post("/v1/queues/ORDERS/get", params={"selector": ODD, "max_count": 10}))
    assert [message["body"] for message in reply["messages"]] == ["1", "3", "5"]
    assert parse_problem(server.erp.post("/v1/queues/ORDERS/get", params={"selector": "n ="})) == (400, "bad_request")
