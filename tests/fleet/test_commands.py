"""Remote commands and traces that the manager sends to managed nodes."""

import json
import signal
import urllib.request

import pytest

import qmgr
from qmgr.api.fleet import OnNode, TraceFleet
from qmgr.api.messaging import Get
from qmgr.api.operating import ChangeMessages, GetStatus, ListMessages, StopChannels
from qmgr.errors import Conflict, Forbidden, NotFound, TimedOut, UnknownNode
from qmgr.fleet import wire
from tests.fleet.fixtures import NETWORK_FILE, FleetCluster, run_json_command
from tests.harness import wait_until

HTTP_NETWORK_FILE = NETWORK_FILE.replace("[nodes.HQ]", '[nodes.HQ]\nhttp = "<WEB>"')


@pytest.fixture(scope="module")
def fleet(module_network):
    """A fleet in which HQ and SHOP1 are running, and SHOP2 is not."""
    return FleetCluster(module_network, "SHOP1", text=HTTP_NETWORK_FILE)


def test_manager_lists_and_retries_failed_message_on_managed_node(fleet):
    hq, managed_node = fleet.hq, fleet["SHOP1"]
    message_id = hq.client.put("PRICES@SHOP1", b"apples 3")
    managed_node.client.fail(managed_node.client.get("PRICES", wait=40), "no such product")

    fleet.wait_for_row("SHOP1", lambda row: row.failed == 1)
    assert "no such product" in hq.run_cli("--on", "SHOP1", "message", "list", "PRICES", "--status", "error").stdout
    advice = "See: qmgr --on SHOP1 message list PRICES --status error"
    assert advice in " ".join(hq.run_cli("--on", "SHOP1", "status").stdout.split())
    hq.run_cli("message", "retry", message_id, "--on", "SHOP1")

    assert managed_node.consume_messages("PRICES", 1)[0].id == message_id
    (log_event,) = [
        event for event in managed_node.read_log_events("operator request") if message_id in event["request"]
    ]
    assert log_event["who"].endswith(" on HQ")
    fleet.wait_for_row("SHOP1", lambda row: row.failed == 0)


def test_remote_error_keeps_its_type(fleet):
    with pytest.raises(NotFound, match="on SHOP1"):
        fleet.call_remote("SHOP1", ListMessages("NOPE"))
    with pytest.raises(UnknownNode, match="no node SHOP"):
        fleet.call_remote("SHOP", GetStatus())
    assert fleet.call_remote("HQ", GetStatus()).node == "HQ"


def test_only_operator_requests_run_remotely(fleet):
    for request in (Get("PRICES"), OnNode.from_request("HQ", GetStatus())):
        with pytest.raises(Forbidden, match="cannot be run from another node"):
            fleet.call_remote("SHOP1", request)
    assert "--on does not work with put" in fleet.hq.run_cli("--on", "SHOP1", "put", "ORDERS", "x", status=2).stderr


def test_remote_stop_of_channel_to_manager_is_rejected(fleet):
    with pytest.raises(Conflict, match="Stop its other end, on HQ"):
        fleet.call_remote("SHOP1", StopChannels("*"))


def test_reply_may_exceed_segment_size(fleet):
    managed_node = fleet["SHOP1"]
    managed_node.client.put_many("till1", [bytes(200_000)] * 15)
    page = fleet.call_remote("SHOP1", ListMessages("till1", body_bytes=200_000))
    assert sum(len(message.body) for message in page.messages) == 3_000_000
    assert fleet.call_remote("SHOP1", ChangeMessages("delete", "till1")).count == 15


def test_command_that_timed_out_on_suspended_node_is_never_run(fleet):
    managed_node = fleet["SHOP1"]
    managed_node.client.put("PRICES", b"keep me")
    managed_node.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(TimedOut, match="was not run, and never will be"):
            fleet.call_remote("SHOP1", ChangeMessages("delete", "PRICES"), timeout=0.2)
    finally:
        managed_node.process.send_signal(signal.SIGCONT)
    assert fleet.call_remote("SHOP1", GetStatus()).depth == 1
    managed_node.consume_messages("PRICES", 1)


def test_timeout_error_includes_channel_state(fleet):
    result = fleet.hq.run_cli("status", "--on", "SHOP2", "--timeout", "50ms", status=1)
    assert "SHOP2 did not reply within 50ms (HQ.TO.SHOP2 is inactive" in result.stderr


def test_clients_cannot_use_fleet_queues(fleet):
    for queue in wire.QUEUES:
        with pytest.raises(Forbidden):
            fleet.hq.client.put(f"{queue}@SHOP1", b"x")
        with pytest.raises(Forbidden):
            fleet.hq.client.get(queue)


def test_trace_finds_message_local_to_managed_node_and_lists_unreachable_nodes(fleet):
    message_id = fleet["SHOP1"].client.put("PRICES", b"x", dedupe_key="price-17")

    trace_result = run_json_command(fleet.hq, "trace", "price-17", "--timeout", "30s")

    assert (trace_result["id"], trace_result["node"]) == (message_id, "SHOP1")
    assert [item["node"] for item in trace_result["unasked"]] == ["SHOP2"]
    fleet["SHOP1"].consume_messages("PRICES", 1)
    with pytest.raises(NotFound, match="Could not query SHOP2"):
        fleet.hq.client.call(TraceFleet("no such key", 30))


def test_trace_queries_destination_for_status_that_receipts_omit(fleet):
    hq, managed_node = fleet.hq, fleet["SHOP1"]
    message_id = hq.client.put("PRICES@SHOP1", b"x")
    leased_messages = managed_node.client.get("PRICES", wait=40)
    hq.wait_for_depth("SHOP1", 0)

    trace_result = hq.client.call(TraceFleet(message_id, 30))

    assert ([copy.remote_status for copy in trace_result.traces[0].copies], trace_result.unasked) == (
        ["processing"],
        [],
    )
    assert managed_node.client.call(TraceFleet(message_id)).unasked == [], "a managed node queries no other node"
    managed_node.client.ack(leased_messages)


def test_manager_metrics_and_http_api_cover_all_nodes(fleet):
    token = run_json_command(fleet.hq, "token", "create", "viewer", "--read")["token"]

    def fetch_text(path):
        request = urllib.request.Request(f"http://{fleet.manager_network.get_address('WEB')}{path}")
        request.add_header("Authorization", f"Bearer {token}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.read().decode()

    lines = fetch_text("/metrics").splitlines()
    assert {'qmgr_peer_connected{peer="SHOP1"} 1.0', 'qmgr_peer_connected{peer="SHOP2"} 0.0'} <= set(lines)
    assert [node["name"] for node in json.loads(fetch_text("/v1/nodes?behind=3600"))["nodes"]] == ["SHOP2"]
    assert json.loads(fetch_text("/v1/status?on=SHOP1"))["node"] == "SHOP1"


def test_node_with_full_store_accepts_commands_and_pushes(start_fleet):
    fleet = start_fleet("SHOP1")
    fleet["SHOP1"].client.put_many("PRICES", [bytes(100_000)] * 30)
    fleet.push_config(NETWORK_FILE.replace("[defaults.node]", '[defaults.node]\nmax_bytes = "1MiB"'))
    fleet.wait_for_config_state("SHOP1", "current")
    assert fleet.call_remote("SHOP1", GetStatus(), timeout=10).free_bytes == 0
    fleet.push_config(NETWORK_FILE)
    assert fleet.wait_for_config_state("SHOP1", "current").push == 2


def test_push_or_command_from_managed_node_is_rejected(start_fleet):
    fleet = start_fleet("SHOP1")
    hq, managed_node = fleet.hq, fleet["SHOP1"]
    digest = hq.get_status().config_digest
    hq.client.put("ORDERS", b"keep me")
    for command in (["config", "push"], ["--on", "HQ", "status"], ["node", "add", "X"]):
        assert "Run this on HQ" in managed_node.run_cli(*command, status=1).stderr

    assert "Make this change on HQ" in managed_node.run_cli("route", "add", "order", "tills", "erp", status=1).stderr

    managed_node.network.write(NETWORK_FILE.replace('managed_by = "HQ"', 'managed_by = "SHOP1"'))
    managed_node.run_cli("config", "push", "--wait", "0")
    with pytest.raises(qmgr.QmgrError):
        managed_node.client.call(OnNode.from_request("HQ", ChangeMessages("delete", "ORDERS"), 1))

    wait_until(lambda: len(hq.client.call(ListMessages("DEAD")).messages) == 2)
    dead_letters = hq.client.call(ListMessages("DEAD")).messages
    assert {message.reason for message in dead_letters} == {"SHOP1 may not push to or command HQ: only HQ may"}
    assert (hq.get_status().config_digest, hq.get_queue("ORDERS").depth) == (digest, 1)
