"""Searches and resends through the command line and HTTP, across real daemons."""

import shlex
import signal

import httpx
import pytest

from qmgr import Outgoing
from qmgr.api.search import ResendMessages
from qmgr.api.tokens import CreateToken, Scope
from qmgr.cli import context
from qmgr.errors import TimedOut
from tests.harness import wait_until
from tests.harness.terminal import bind_cli, run_on_terminal
from tests.search.hub_network import start_nodes

pytestmark = pytest.mark.slow
ORDER_BODY = "заказ 4711".encode()
WHERE = ("--where", "order_id >= 4711")


@pytest.fixture(scope="module")
def nodes(module_network):
    """HQ and SHOP1, and the ids of two orders from SHOP1 that HQ has processed."""
    hq, shop = start_nodes(module_network, "SHOP1")
    orders = [
        Outgoing(ORDER_BODY, {"headers": {"order_id": 4711}}),
        Outgoing(b"other", {"headers": {"order_id": 4712}}),
    ]
    order_ids = shop.client.put_many("ORDERS@HQ", orders)
    hq.consume_messages("ORDERS", 2)
    wait_until(lambda: all(shop.client.trace(item)[0].copies[0].remote_status == "processed" for item in order_ids))
    return hq, shop, order_ids


def open_api(node, name, scope, **options):
    token = node.client.call(CreateToken(name, scope, **options)).token
    url = f"http://{node.network.get_address('http')}/v1/"
    return httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=60)


def test_manager_finds_processed_order_without_knowing_its_shop(nodes):
    hq, _, order_ids = nodes
    qmgr = bind_cli(hq)
    result = qmgr("message", "search", "--contains", "заказ", "--queue", "ORDERS", status=1)
    assert result.out.splitlines()[1].split()[:5] == [order_ids[0], "SHOP1", "to", "ORDERS@HQ", "processed"]
    assert "on 2 of 5 nodes" in result.err
    assert all(f"Could not search {name}" in result.err for name in ("HUB", "SHOP2", "SHOP3"))

    result = qmgr("message", "search", *WHERE, "--on", "SHOP1", "--limit", 1, "--json")
    assert ([message["id"] for message in result.json], "first 1." in result.err) == (order_ids[:1], True)
    result = qmgr("message", "search", "--contains", "заказ", "--queue", "ORDERS", "--on", "HQ")
    assert "No stored message matches" in result.err
    assert "ORDERS@HQ. Their bodies are gone" in result.err

    assert "Try: n = '1'" in qmgr("message", "search", "--where", "n = 1", "--on", "HQ").err
    assert "Try: n = 1" in qmgr("message", "search", "--where", "n = '1'", "--on", "HQ").err

    result = qmgr("message", "show", order_ids[0])
    assert "заказ 4711" in result.out
    assert "history of SHOP1" in result.err
    assert "Invalid selector" in qmgr("message", "search", "--where", "a =", status=2).err


def test_list_filters_by_body(nodes):
    hq, _, _ = nodes
    message_ids = hq.client.put_many("COPIES", [ORDER_BODY, b"other", ORDER_BODY])
    qmgr = bind_cli(hq)
    listed_messages = qmgr("message", "list", "COPIES", "--contains", "заказ", "--json").json
    assert [message["id"] for message in listed_messages] == message_ids[::2]
    assert "first 1 of 3" in qmgr("message", "list", "COPIES", "--limit", 1).err
    hq.consume_messages("COPIES", 3)


def test_resend_asks_on_terminal_with_count(nodes):
    hq, shop, _ = nodes
    command = ("message", "resend", "--on", "SHOP1", "--queue", "ORDERS", "--to", "PRICES", *WHERE)
    assert bind_cli(hq)(*command, "--dry-run").out == "Would copy 2 messages to PRICES.\n"
    status, output = run_on_terminal(hq, *command, input=b"n\n")
    assert (status, "Copy 2 messages to PRICES" in output, shop.get_queue("PRICES").depth) == (1, True, 0)
    status, output = run_on_terminal(hq, *command, input=b"y\n")
    assert (status, "Copied 2 messages" in output) == (0, True)
    assert [message.body for message in shop.consume_messages("PRICES", 2)] == [ORDER_BODY, b"other"]
    bind_cli(hq)("message", "resend", "--to", "COPIES", status=2)


@pytest.mark.parametrize("failure", ["interrupt", "lost reply"])
def test_stopped_resend_reports_its_work_and_resumes(nodes, monkeypatch, failure):
    _, shop, _ = nodes
    qmgr, call_node = bind_cli(shop), context.call_node
    command = ("message", "resend", "--queue", "ORDERS", "--to", "PRICES", *WHERE, "--since", "1d", "--json")

    def call_and_fail(request):
        page = call_node(request)
        if isinstance(request, ResendMessages) and request.after:
            if failure == "lost reply":
                raise TimedOut("No reply.")
            signal.raise_signal(signal.SIGINT)
            page.next = request.after
        return page

    with monkeypatch.context() as patch:
        patch.setattr(context, "call_node", call_and_fail)
        result = qmgr(*command, status=130 if failure == "interrupt" else TimedOut.exit_status)
    assert (result.json["count"], result.json["in_doubt"]) == ((2, False) if failure == "interrupt" else (0, True))
    assert f"--resume {result.json['next']}" in result.err
    totals = qmgr(*command, *shlex.split(result.err.partition("command with: ")[2].splitlines()[0])).json
    assert (totals["count"], totals["skipped"], shop.get_queue("PRICES").depth) == (0, 2, 2)
    shop.consume_messages("PRICES", 2)


def test_http_searches_shows_and_resends(nodes):
    hq, shop, order_ids = nodes
    with open_api(hq, "operator", Scope.OPERATE) as api:
        query = {"contains": "заказ", "queue": "ORDERS", "body_bytes": 100}
        pages = [api.get("nodes/search", params=query).json()]
        while pages[-1]["next"]:
            pages.append(api.get("nodes/search", params=query | {"after": pages[-1]["next"]}).json())
        (message,) = [message for page in pages for message in page["messages"]]
        assert (message["id"], message["node"], message["body"]) == (order_ids[0], "SHOP1", "заказ 4711")
        assert [item["node"] for page in pages for item in page["unsearched"]] == ["HUB", "SHOP2", "SHOP3"]
        assert api.get("nodes/search", params={"after": "x"}).status_code == 400

        assert "body is gone" in api.get(f"messages/{order_ids[0]}").json()["detail"]
        assert api.get(f"messages/{order_ids[0]}/body?on=SHOP1").content == ORDER_BODY
        assert api.post("resend?on=SHOP1", json={"to": "PRICES", "ids": order_ids[:1]}).json()["count"] == 1
        assert shop.consume_messages("PRICES", 1)[0].body == ORDER_BODY


def test_token_limits_apply_on_every_node(nodes):
    with open_api(nodes[0], "viewer", Scope.READ, no_bodies=True) as api:
        for target in ("search?", "search?on=SHOP1&", "nodes/search?", "queues/ORDERS/messages?"):
            assert api.get(f"{target}selector=a%3D1").status_code == 200
            for parameter in ("contains=a", "body_bytes=1"):
                assert api.get(target + parameter).status_code == 403
        assert api.post("resend", json={"to": "COPIES", "all": True}).status_code == 403


def test_time_that_cannot_be_forwarded_is_refused(nodes):
    query = {"since": "0001-01-01T00:00:00+23:00"}
    with open_api(nodes[0], "archivist", Scope.READ) as api:
        for path, scope in [("search", {"on": "SHOP1"}), ("nodes/search", {})]:
            response = api.get(path, params=query | scope)
            assert (response.status_code, "years 1 to 9999" in response.text) == (400, True)
