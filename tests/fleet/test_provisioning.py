"""Adding and removing nodes, and the directory that is created for a new one."""

import subprocess
import threading

import pytest

from qmgr import config
from qmgr.fleet import provisioning
from qmgr.tls.revocation import read_revocations
from tests.fleet.fixtures import NETWORK_FILE, run_json_command
from tests.harness import wait_until
from tests.harness.nodes import QMGR

ROUTED_NETWORK_FILE = NETWORK_FILE + '[[routes]]\nclass = "order"\nsource = "tills"\ndestination = "erp"\n'


@pytest.mark.slow
def test_node_is_added_under_load_and_rejected_after_removal(start_fleet, tmp_path):
    fleet = start_fleet("SHOP1", text=ROUTED_NETWORK_FILE, tls=True)
    hq, existing_node, directory = fleet.hq, fleet["SHOP1"], tmp_path / "for shop 3"
    sent_ids, stop_event = [], threading.Event()

    def publish_orders():
        while not stop_event.wait(0.005):
            sent_ids.append(existing_node.client.publish("order", b"x", source="till1"))

    def run_in_directory(*arguments):
        return subprocess.run([*QMGR, *arguments], cwd=directory, capture_output=True, text=True, check=True).stdout

    producer = threading.Thread(target=publish_orders)
    producer.start()
    try:
        wait_until(lambda: sent_ids)
        connected_since = hq.get_channel("SHOP1.TO.HQ").last_connected
        add_result = run_json_command(hq, "node", "add", "SHOP3", "--like", "SHOP1", "--out", directory)
    finally:
        stop_event.set()
        producer.join()
    assert add_result["systems"] == ["till3"]
    assert not list(directory.rglob("ca.key"))
    assert [message.id for message in hq.consume_messages("erp", len(sent_ids))] == sent_ids
    assert abs(hq.get_channel("SHOP1.TO.HQ").last_connected - connected_since).total_seconds() < 0.02

    new_process = subprocess.Popen([*QMGR, "run"], cwd=directory, stderr=subprocess.DEVNULL)
    try:
        assert fleet.wait_for_config_state("SHOP3", "current").certificate_expires
        order_id = run_in_directory("publish", "order", "x", "--as", "till3").strip()
        assert hq.consume_messages("erp", 1)[0].id == order_id
    finally:
        new_process.kill()
        new_process.wait()

    fleet.wait_for_row("SHOP3", lambda row: not row.connected)
    hq.client.put_many("PRICES@SHOP3", [b"x"] * 2)
    output = hq.run_cli("node", "remove", "SHOP3").stdout
    assert output.startswith("Waiting for SHOP3: 2 messages")
    assert "revoked" in output
    removed_process = subprocess.Popen([*QMGR, "run"], cwd=directory, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: any("revoked" in event["reason"] for event in hq.read_log_events("caller refused")))
    finally:
        removed_process.kill()
        removed_process.wait()
    fleet.wait_for_config_state("SHOP1", "current")
    assert (
        read_revocations(existing_node.network.directory / "tls/SHOP1")
        == read_revocations(fleet.manager_network.directory / "tls")
        != b""
    )


def test_existing_output_directory_is_not_overwritten(network, tmp_path):
    net = network(NETWORK_FILE)
    assert "already exists" in net["HQ"].run_cli("node", "add", "SHOP3", "--out", tmp_path, status=1).stderr
    assert "SHOP3" not in config.load_network(net.path).nodes


def test_node_directory_is_self_contained_when_config_has_absolute_paths(network, tmp_path):
    default_settings = f'[defaults.node]\ndata = "{tmp_path}/data"\ntls_dir = "{tmp_path}/keys"'
    net = network(NETWORK_FILE.replace("[defaults.node]", default_settings))

    provisioning.write_node_directory(config.load_network(net.path), "SHOP2", tmp_path / "out")

    node_config = config.load_network(tmp_path / "out/qmgr.toml")
    assert config.choose_node(node_config) == "SHOP2"
    assert node_config.nodes["SHOP2"].tls_dir == tmp_path / "out/tls/SHOP2"
