"""The audit logs of real daemons, through every interface, and the tokens that the manager creates for a shop."""

import signal

import pytest

import qmgr
from qmgr.api.audit import ListAudit, RecordCommand
from qmgr.api.fleet import OnNode
from qmgr.api.operating import StartChannels
from qmgr.api.search import SearchMessages
from qmgr.api.tokens import InstallToken, Scope, hash_secret
from qmgr.errors import Forbidden
from tests.fleet.fixtures import NETWORK_FILE, FleetCluster, run_json_command
from tests.harness import wait_until
from tests.harness.client_listener import create_login
from tests.protocols.http.fixtures import assert_success, create_http_client, parse_problem

pytestmark = pytest.mark.slow
FLEET_FILE = (
    NETWORK_FILE.replace('listen = "<HQ>"', 'listen = "<HQ>"\nhttp = "<http>"\nclient_listen = "<clients>"')
    + '[nodes.SHOP1]\nhttp = "<shop_http>"\n'
)
SINGLE_NODE_FILE = "insecure = true\n[nodes.HQ.queues.ORDERS]\n"


@pytest.fixture(scope="module")
def fleet(module_network):
    return FleetCluster(module_network, "SHOP1", text=FLEET_FILE)


def list_records(node, **filters):
    return node.client.call(ListAudit(**filters)).records


def open_http_client(node, token, address="http"):
    return create_http_client(f"http://{node.network.get_address(address)}", token)


def test_remote_change_is_recorded_on_both_nodes_and_traced(fleet):
    hq, shop = fleet.hq, fleet["SHOP1"]
    message_id = hq.client.put("PRICES@SHOP1", b"confidential")
    wait_until(lambda: shop.get_queue("PRICES").depth)
    with open_http_client(hq, create_login(hq, "night-shift").password) as client:
        assert_success(client.post("/v1/messages?on=SHOP1", json={"action": "cancel", "ids": [message_id]}))
        (record,) = assert_success(client.get("/v1/audit", params={"on": "SHOP1", "message": message_id}))["records"]
    assert record | {"number": 0, "at": 0} == {
        "number": 0,
        "at": 0,
        "node": "SHOP1",
        "who": "token night-shift",
        "interface": "http",
        "from_node": "HQ",
        "action": "cancel messages",
        "detail": f"ids={message_id}",
        "outcome": "1 changed",
    }
    assert run_json_command(hq, "--on", "SHOP1", "audit", "--who", "night")["records"] == [record]
    (forwarded_record,) = list_records(hq, who="night-shift")
    assert (forwarded_record.detail, forwarded_record.outcome) == (f"on=SHOP1 ids={message_id}", "done")
    assert "token night-shift  http on HQ  cancel messages" in hq.run_cli("trace", message_id).stdout


def test_python_client_is_named_and_cannot_write_records(fleet):
    login = create_login(fleet.hq, "script")
    with qmgr.connect(login.qmgr_url, token=login.password) as client:
        client.call(StartChannels("HQ.TO.SHOP2"))
        with pytest.raises(Forbidden):
            client.call(RecordCommand("add route"))
    (record,) = list_records(fleet.hq, who="script")
    assert (record.interface, record.action) == ("python", "start channels")


def test_system_token_sees_no_audit_records(fleet):
    login = create_login(fleet.hq, system="erp", get=("ORDERS",))
    message_id = fleet.hq.client.put("ORDERS", b"order")
    fleet.hq.run_cli("message", "cancel", message_id)
    with open_http_client(fleet.hq, login.password) as client:
        assert parse_problem(client.get("/v1/audit")) == (403, "forbidden")
        assert assert_success(client.get(f"/v1/trace/{message_id}"))[0]["audit"] == []


def test_route_edit_is_recorded_with_its_reload_and_its_push(fleet):
    with open_http_client(fleet.hq, create_login(fleet.hq, "router").password) as client:
        for _ in range(2):
            assert_success(client.put("/v1/routes/order/till1/erp"))
    _, reload_record, edit_record = list_records(fleet.hq, who="router")
    assert (edit_record.action, edit_record.detail) == ("add route", "class=order source=till1 destination=erp")
    assert "added route order from till1 to erp, sent push" in reload_record.outcome
    (push_record,) = wait_until(lambda: list_records(fleet["SHOP1"], text="route order from till1 to erp"))
    assert (push_record.action, push_record.who, push_record.from_node) == ("apply push", "token router", "HQ")


def test_token_for_a_shop_leaves_its_secret_in_no_file(fleet):
    hq, shop = fleet.hq, fleet["SHOP1"]
    secret = hq.run_cli(
        "--on", "SHOP1", "token", "create", "till", "--system", "till1", "--expires", "90d"
    ).stdout.strip()
    (info,) = run_json_command(hq, "token", "list", "--on", "SHOP1")
    with open_http_client(shop, secret, "shop_http") as client, open_http_client(hq, secret) as manager_client:
        assert assert_success(client.get("/v1/token")) == info and info["expires"]
        assert parse_problem(manager_client.get("/v1/token")) == (401, "unauthorized")
        for node in (hq, shop):
            paths = [path for path in node.network.directory.rglob("*") if path.is_file()]
            assert [path for path in paths if secret.encode() in path.read_bytes()] == []
        hq.run_cli("--on", "SHOP1", "token", "revoke", "till")
        assert parse_problem(client.get("/v1/token")) == (401, "unauthorized")
    revocation, creation = list_records(shop, action="token")
    assert (revocation.action, creation.action, creation.from_node) == ("revoke token", "create token", "HQ")
    assert hash_secret(secret.encode()) not in creation.detail


def test_text_that_is_searched_for_in_bodies_is_in_no_log(fleet):
    fleet.hq.client.call(OnNode.from_request("SHOP1", SearchMessages(contains="card 4111")))
    assert fleet["SHOP1"].read_log_events("operator request")[-1]["request"] == "search messages contains=(hidden)"
    assert "card 4111" not in fleet.hq.log_path.read_text()


@pytest.mark.parametrize("node_name", [None, "HQ", "SHOP1"])
def test_token_cannot_create_a_token_on_any_node(fleet, node_name):
    login, request = create_login(fleet.hq), InstallToken("heir", Scope.OPERATE, secret_hash="0" * 64)
    with qmgr.connect(login.qmgr_url, token=login.password) as client, pytest.raises(Forbidden):
        client.call(OnNode.from_request(node_name, request) if node_name else request)


def test_file_changes_are_recorded_after_a_signal_and_after_a_stop(network):
    (node,) = network(SINGLE_NODE_FILE).start("HQ")
    node.network.write(SINGLE_NODE_FILE + 'description = "not for the log"\n')
    node.process.send_signal(signal.SIGHUP)
    (record,) = wait_until(lambda: list_records(node, action="reload"))
    assert record.interface == "signal" and record.outcome.endswith(", changed nodes.HQ.queues.ORDERS")
    node.stop()
    node.run_cli("class", "add", "order")
    node.run_cli("mqsc", input="DEFINE QLOCAL(LATER)")
    node.start()
    load_record, mqsc_record, class_record = list_records(node, limit=3)
    assert (class_record.action, class_record.detail) == ("add class", "name=order")
    assert (mqsc_record.action, mqsc_record.detail) == ("mqsc", "added nodes.HQ.queues.LATER")
    assert load_record.action == "load" and "added classes.order" in load_record.outcome
    assert list(node.data.glob("audit-*")) == []


def test_restore_keeps_the_records_that_followed_the_backup(network, tmp_path):
    (node,) = network(SINGLE_NODE_FILE).start("HQ")
    message_id = node.client.put("ORDERS", b"order")
    node.run_cli("backup", tmp_path / "backups")
    node.run_cli("message", "delete", message_id)
    node.kill()
    node.run_cli("restore", tmp_path / "backups")
    node.start()
    assert [record.action for record in list_records(node, limit=2)] == ["restore", "delete messages"]
    assert len(list_records(node, message=message_id)) == 1
    node.run_cli("verify")


def test_certificate_commands_and_their_loading_are_recorded(network):
    tls_network = network('[nodes.HQ]\naddress = "<HQ>"\n[nodes.SHOP1]\n')
    tls_network.issue_certificates()
    (node,) = tls_network.start("HQ")
    node.run_cli("tls", "issue", "HQ")
    node.run_cli("tls", "revoke", "SHOP1")
    node.reload()
    reload_record, revoke_record, issue_record = list_records(node, limit=3)
    assert (issue_record.action, revoke_record.action) == ("tls issue", "tls revoke")
    assert "loaded certificate" in reload_record.outcome and "loaded revocations (count=1)" in reload_record.outcome
