"""Tests of the operators' commands: status, channel, queue, message, route and trace."""

import json
import re
import signal
import socket

import pytest

from qmgr.config.units import split_address
from tests.harness import wait_until
from tests.harness.files import TWO_NODES
from tests.harness.terminal import bind_cli, run_on_terminal, spawn_cli


def test_status_explains_backlog_and_ping_fails_while_peer_is_down(shared_network, hq, qmgr):
    if shared_network["SHOP1"].process:
        shared_network["SHOP1"].kill()
    hq.client.put_many("PRICES@SHOP1", [b"x"] * 1204)
    retrying_pattern = r"HQ.TO.SHOP1  retrying for \w+ \(attempt \d+, next in \w+\): \S+ refused the connection"
    text = wait_until(lambda: re.search(retrying_pattern, qmgr("status").out)).string
    assert "1,204 messages wait, the oldest for" in text
    assert "Try: qmgr channel ping HQ.TO.SHOP1" in text
    assert "refused" in qmgr("channel", "ping", "HQ.*", status=1).out


def test_unresponsive_peer_is_listed_after_failed_messages(network):
    two_node_network = network(TWO_NODES)
    (hq,) = two_node_network.start("HQ")
    hq.client.put("PRICES@SHOP1", b"x")
    hq.client.put("ORDERS", b"x")
    hq.client.fail(hq.client.get("ORDERS"), "broken")
    hq.wait_for_state("HQ.TO.SHOP1", "retrying")
    with socket.create_server(split_address(two_node_network.get_address("SHOP1"))) as listener, listener.accept()[0]:
        problems = hq.get_status().problems
    assert [problem.subject for problem in problems] == ["ORDERS", "HQ.TO.SHOP1"]
    assert problems[1].text.startswith("not connected for")


def test_channels_stop_start_and_replay_by_pattern(hq, shop, qmgr):
    (stopped_channel,) = qmgr("channel", "stop", "HQ.TO.*", "--wait", 60, "--json").json
    assert {"name", "type", "peer", "state", "reason", "since", "next_retry", "pending"} <= set(stopped_channel)
    assert stopped_channel["state"] == "stopped"
    assert [item["name"] for item in qmgr("channel", "list", "--state", "stopped", "--json").json] == ["HQ.TO.SHOP1"]
    assert "qmgr channel start HQ.TO.SHOP1" in qmgr("status", "--strict", status=1).out
    qmgr("put", "PRICES@SHOP1", "x")
    assert re.search(r"pending +1 message", qmgr("channel", "show", "HQ.TO.SHOP1").out)

    assert "running" in qmgr("channel", "start", "HQ.TO.*", "--wait", 60).out
    hq.wait_for_depth("SHOP1", 0)
    assert "running" in qmgr("channel", "reset", "HQ.TO.*").out
    assert qmgr("channel", "ping", "HQ.TO.*", "--json").json[0]["round_trip"] > 0
    assert qmgr("channel", "replay", "HQ.TO.*", "--since", "2999-01-01 10:00", "--json").json["count"] == 0
    assert qmgr("channel", "replay", "HQ.TO.*", "--since", "1h", "--json").json["count"] >= 1
    assert "Did you mean HQ.TO.SHOP1?" in qmgr("channel", "start", "HQ.TO.SHOP", status=1).err


def test_browse_pages_through_queue_without_consuming(hq, qmgr):
    ids = hq.client.put_many("ORDERS", [b"%d" % number for number in range(2500)])
    listed_messages = qmgr("queue", "browse", "ORDERS", "--limit", 0, "--json").json
    assert [(item["id"], item["body"]) for item in listed_messages] == [
        (message_id, str(index)) for index, message_id in enumerate(ids)
    ]
    limited_result = qmgr("queue", "browse", "ORDERS")
    assert (len(limited_result.out.splitlines()), "first 100" in limited_result.err) == (101, True)
    assert qmgr("queue", "browse", "SPARE", "--json").json == []
    (queue,) = qmgr("queue", "list", "ORD*", "--json").json
    assert (queue["name"], queue["kind"], queue["depth"]) == ("ORDERS", "local", 2500)


def test_messages_are_moved_and_purged(hq, qmgr):
    first_id, _, _ = hq.client.put_many("ORDERS", [b"a", b"b", b"c"])
    assert qmgr("queue", "move", "ORDERS", "SPARE", "--id", first_id).out == "Moved 1 message.\n"
    assert qmgr("queue", "purge", "ORDERS").out == "Deleted 2 messages.\n"
    assert qmgr("get", "SPARE", "--all").out == "a\n"


def test_failed_message_is_listed_and_retried(hq, qmgr):
    failed_id, waiting_id = hq.client.put_many("ORDERS", [b"a", b"b"])
    hq.client.fail(hq.client.get("ORDERS"), "no such product")
    suggested_command = re.search(r"See: qmgr (message list .*)", qmgr("status").out)[1]
    assert re.fullmatch(rf"ID .*\n{failed_id}  error .*no such product\n", qmgr(*suggested_command.split()).out)
    assert "Only a message that has failed" in qmgr("message", "retry", waiting_id, status=1).out
    assert qmgr("message", "retry", "ORDERS", "--status", "error", "--json").json["count"] == 1
    assert {message.id for message in hq.consume_messages("ORDERS", 2)} == {failed_id, waiting_id}
    assert "too late" in qmgr("message", "cancel", failed_id, status=1).out


@pytest.mark.parametrize(
    "arguments", [[], ["ORDERS"], ["--queue", "ORDERS"], ["--all"], ["ORDERS", "--class", ""], [""]]
)
def test_empty_selector_deletes_nothing(hq, qmgr, arguments):
    hq.client.put("ORDERS", b"a")
    qmgr("message", "delete", *arguments, status=2)
    assert qmgr("message", "delete", "ORDERS", "--all").out == "Deleted 1 message.\n"


def test_purge_on_terminal_asks_for_confirmation(hq):
    hq.client.put("ORDERS", b"a")
    status, output = run_on_terminal(hq, "queue", "purge", "ORDERS", input=b"\n")
    assert (status, "Delete 1 message from ORDERS" in output, hq.get_queue("ORDERS").depth) == (1, True, 1)
    assert run_on_terminal(hq, "queue", "purge", "ORDERS", input=b"y\n")[0] == 0
    assert hq.get_queue("ORDERS").depth == 0


def test_route_applies_immediately_and_removal_restores_file(shared_network, hq, qmgr):
    original_text = shared_network.path.read_text()
    assert "HQ" in qmgr("route", "add", "price", "erp", "crm", "--json").json["reloaded"]
    assert "already there" in qmgr("route", "add", "price", "erp", "crm").out
    assert len(qmgr("route", "list", "--json").json) == 3
    qmgr("publish", "price", "--as", "erp", "--recipient", "crm", "x")
    assert qmgr("get", "crm").out == "x"
    qmgr("route", "remove", "price", "erp", "crm")
    assert "Did you mean crm?" in qmgr("route", "add", "price", "erp", "crn", status=2).err
    assert shared_network.path.read_text().strip() == original_text.strip()
    assert qmgr("reload", "--json").json["config_error"] is None


def test_trace_shows_remote_error(hq, shop):
    message_id = bind_cli(shop)("publish", "order", "--as", "till1", "--dedupe-key", "order-17", "x").out.strip()
    hq.client.fail(hq.client.get("erp", wait=40), "no such product")
    wait_until(lambda: re.search(r"erp +HQ +error .*no such product", bind_cli(shop)("trace", "order-17").out))
    trace = bind_cli(shop)("trace", message_id, "--json").json
    assert (trace["id"], trace["class"], trace["source"]) == (message_id, "order", "till1")
    assert [(copy["destination"], copy["status"], copy["remote_status"]) for copy in trace["copies"]] == [
        ("erp", "sent", "error")
    ]


def test_trace_summarizes_wide_fan_out_worst_first(network):
    system_tables = "".join(f'[systems.till{number}]\nnode = "HQ"\ngroups = ["tills"]\n' for number in range(30))
    routes = 'routes = [{class = "price", source = "till0", destination = "tills"}]\n'
    (hq,) = network(f"insecure = true\n{routes}[nodes.HQ]\n[classes.price]\n{system_tables}").start("HQ")
    message_id = hq.client.publish("price", b"x", source="till0")
    copy_count = len(hq.client.trace(message_id)[0].copies)
    hq.client.fail(hq.client.get("till29"), "broken")
    text = bind_cli(hq)("trace", message_id).out
    assert re.search(rf"{copy_count}: {copy_count - 1} new, 1 error\n\n  TO .*\n  till29 .*broken", text)
    assert f"{copy_count - 10} more copies" in text
    assert bind_cli(hq)("trace", message_id, "--all").out.count(" new ") == copy_count - 1


def test_status_watch_survives_node_restart(hq):
    with spawn_cli(hq, "status", "--watch", "--interval", "100ms", "--json") as process:
        reports = map(json.loads, process.stdout)
        assert next(reports)["pid"] == hq.process.pid
        hq.kill()
        hq.start()
        assert any(report.get("pid") == hq.process.pid for report in reports)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
