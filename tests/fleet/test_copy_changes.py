"""The copy selectors in the command line and HTTP, on the local node and through remote commands."""

import msgspec
import pytest

from qmgr.api.operating import ChangeCopies, ChangeMessages, ListMessages, build_change_request
from qmgr.api.tokens import CreateToken, Scope
from qmgr.errors import BadRequest
from qmgr.fleet.command_executor import decode_remote_request
from tests.harness.in_process import InProcessNode
from tests.harness.terminal import bind_cli
from tests.protocols.http.console.files import FLEET, put_failed_messages
from tests.protocols.http.fixtures import assert_success, create_http_client, parse_problem

#: SHOP2, which never runs, has two systems that get each price.
NETWORK = FLEET + '[systems.scale2]\nnode = "SHOP2"\ngroups = ["tills"]\n'
INBOXES = {"HQ": "erp", "SHOP1": "till1"}


@pytest.fixture(scope="module")
def running_fleet(module_network):
    fleet = module_network(NETWORK)
    hq, _ = fleet.start("HQ", "SHOP1")
    hq.wait_for_state("HQ.TO.SHOP1", "running")
    return fleet


@pytest.fixture
def fleet(running_fleet):
    running_fleet["HQ"].wait_for_depth("SHOP1", 0)
    for name, queue in [*INBOXES.items(), ("HQ", "SHOP2"), ("HQ", "ORDERS")]:
        running_fleet[name].client.call(ChangeMessages("delete", queue))
    return running_fleet


def list_messages(node, queue):
    return node.client.call(ListMessages(queue)).messages


@pytest.mark.parametrize("command", [["message", "cancel"], ["queue", "move", "SHOP2", "ORDERS", "--id"]])
def test_cli_changes_one_of_two_copies_for_one_node(fleet, command):
    hq = fleet["HQ"]
    message_id = hq.client.publish("price", b"2.40", source="erp")
    result = bind_cli(hq)(*command, message_id, "--destination", "till2@SHOP2", "--status", "awaiting_send", "--json")
    assert result.json["count"] + result.json["pending"] == 1
    assert [row.destination for row in list_messages(hq, "SHOP2")] == ["scale2@SHOP2"]


@pytest.mark.parametrize("node_name", INBOXES)
def test_cli_rejects_changed_status_or_attempt_count(fleet, node_name):
    node, queue, run_command = fleet[node_name], INBOXES[node_name], bind_cli(fleet["HQ"])
    (message_id,) = put_failed_messages(node, queue, 1)
    selectors = [message_id, "--destination", f"{queue}@{node_name}", "--status", "error", "--on", node_name]
    assert run_command("message", "retry", *selectors).out == "Retried 1 message.\n"
    assert "now has status=awaiting_processing" in run_command("message", "delete", *selectors, status=1).err
    node.client.fail(node.client.get(queue), "out of stock")
    assert "attempts=2 (out of stock)" in run_command("message", "delete", *selectors, "--attempts", 1, status=1).err
    assert run_command("message", "delete", *selectors, "--attempts", 2).out == "Deleted 1 message.\n"


def test_cli_names_each_id_that_it_left_unchanged(fleet):
    hq = fleet["HQ"]
    (failed_id,), waiting_id = put_failed_messages(hq, "erp", 1), hq.client.put("erp", b"")
    result = bind_cli(hq)("message", "delete", failed_id, waiting_id, "--status", "error", status=1)
    assert (result.out, waiting_id in result.err) == ("Deleted 1 message.\n", True)


@pytest.mark.parametrize("selector", [["--status", "error"], ["--destination", "erp@HQ"], ["--copy", "0"]])
def test_cli_rejects_copy_selector_without_message_id(fleet, selector):
    put_failed_messages(fleet["HQ"], "erp", 1)
    bind_cli(fleet["HQ"])("message", "delete", "--queue", "erp", *selector, status=2)
    assert len(list_messages(fleet["HQ"], "erp")) == 1


def test_cli_shows_and_selects_two_copies_in_one_queue_of_another_node(fleet):
    hq, managed_node, run_command = fleet["HQ"], fleet["SHOP1"], bind_cli(fleet["HQ"])
    message_id = hq.client.publish("price", b"2.40", source="erp")
    run_command("queue", "move", "SHOP2", "till1@SHOP1", "--id", message_id, "--destination", "till2@SHOP2")
    managed_node.wait_for_depth("till1", 2)
    for reason in ("first error", "second error"):
        managed_node.client.fail(managed_node.client.get("till1", 1), reason)
    _, second_row = list_messages(managed_node, "till1")
    assert str(second_row.copy) in run_command("message", "show", message_id, "--on", "SHOP1").out
    traced_copies = [
        copy for copy in run_command("trace", message_id, "--json").json["copies"] if copy["destination"] == "till1"
    ]
    assert {copy["copy"]: copy["reason"] for copy in traced_copies} == {
        0: "first error",
        second_row.copy: "second error",
    }

    run_command("message", "delete", message_id, "--copy", second_row.copy, "--on", "SHOP1")
    assert [row.reason for row in list_messages(managed_node, "till1")] == ["first error"]


@pytest.mark.parametrize("node_name", INBOXES)
def test_http_applies_a_listed_row_once(fleet, node_name):
    token = fleet["HQ"].client.call(CreateToken(f"operator_{node_name}", Scope.OPERATE)).token
    put_failed_messages(fleet[node_name], INBOXES[node_name], 1)
    with create_http_client(f"http://{fleet.get_address('http')}", token) as http:
        (row,) = assert_success(http.get(f"/v1/queues/{INBOXES[node_name]}/messages", params={"on": node_name}))[
            "messages"
        ]
        body = {name: row[name] for name in ("queue", "destination", "copy", "status", "attempts")}
        body["ids"] = [row["id"]]
        assert (
            assert_success(http.post("/v1/messages", params={"on": node_name}, json=body | {"action": "retry"}))[
                "count"
            ]
            == 1
        )
        response = http.post("/v1/messages", params={"on": node_name}, json=body | {"action": "delete"})
    assert parse_problem(response) == (409, "conflict")
    assert [row.status for row in list_messages(fleet[node_name], INBOXES[node_name])] == ["awaiting_processing"]


@pytest.mark.parametrize("selector", [{"destination": "A@HQ"}, {"copy": 0}, {"attempts": 0}])
def test_copy_selector_is_never_sent_under_the_released_request_name(selector):
    assert type(build_change_request(ChangeCopies("delete", "A", **selector))) is ChangeCopies
    assert type(build_change_request(ChangeCopies("delete", "A", status="error"))) is ChangeMessages


def test_node_rejects_unknown_selector(tmp_path):
    node = InProcessNode(tmp_path, "insecure = true\n[nodes.HQ]\n")
    request = msgspec.msgpack.encode({"action": "delete", "queue": "DEAD", "older_than": 60})
    with pytest.raises(BadRequest, match="older_than"):
        decode_remote_request(node.broker, "ChangeCopies", request)
    node.close()
