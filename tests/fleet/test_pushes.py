"""Config pushes: delivery, persistence, rejection and ordering."""

import shutil

import pytest

import qmgr
from qmgr import config
from qmgr.config import pushed
from qmgr.fleet import wire
from qmgr.maintenance.verify import verify_directory
from tests.fleet.fixtures import NETWORK_FILE, read_push_states, read_stored_entries, run_json_command
from tests.harness import wait_until

STOCK_NETWORK_FILE = NETWORK_FILE + "[nodes.SHOP1.queues.STOCK]\n"


def test_route_added_on_manager_is_pushed_to_all_nodes(start_fleet):
    fleet = start_fleet("SHOP1")
    assert "pushed the file" in fleet.hq.run_cli("route", "add", "order", "tills", "erp").stdout
    assert fleet.get_row("SHOP2").config_state == "pending"
    fleet["SHOP2"].start()

    for name, system in (("SHOP1", "till1"), ("SHOP2", "till2")):
        assert fleet.wait_for_config_state(name, "current").push == 1
        sent_id = fleet[name].client.publish("order", b"two apples", source=system)
        assert [message.id for message in fleet.hq.consume_messages("erp", 1)] == [sent_id]
    assert read_push_states(fleet["SHOP1"]) == ["current"], "a route needs no trial"


def test_group_membership_change_triggers_automatic_push(start_fleet):
    routed_text = NETWORK_FILE + '[[routes]]\nclass = "order"\nsource = "tills"\ndestination = "erp"\n'
    fleet = start_fleet("SHOP1", text=routed_text.replace('groups = ["tills"]', "", 1))
    fleet.manager_network.write(routed_text)
    fleet.hq.reload()
    assert fleet.wait_for_config_state("SHOP1", "current").push == 1
    sent_id = fleet["SHOP1"].client.publish("order", b"", source="till1")
    assert fleet.hq.consume_messages("erp", 1)[0].id == sent_id


def test_pushed_config_survives_crash_until_local_file_is_edited(start_fleet):
    fleet = start_fleet("SHOP1")
    managed_node = fleet["SHOP1"]
    relocated_text = (
        STOCK_NETWORK_FILE.replace("[defaults.node]", '[defaults.node]\ntls_dir = "keys"')
        + '[nodes.SHOP1]\ndata = "x"\n'
    )
    digest = fleet.push_config(relocated_text).digest
    fleet.wait_for_config_state("SHOP1", "current")
    managed_node.kill()
    managed_node.start()

    status = managed_node.reload()
    assert (status.config_digest, status.config_path) == (digest, str(managed_node.data / pushed.COPY_FILE))
    assert managed_node.get_queue("STOCK").kind == "local"
    assert not (managed_node.network.directory / "x").exists()
    assert "It is push 1 from HQ" in managed_node.run_cli("check").stdout
    assert "Make this change on HQ" in managed_node.run_cli("route", "add", "order", "tills", "erp", status=1).stderr

    managed_node.network.write(NETWORK_FILE + "# mine\n")
    local_config = config.load_network(managed_node.network.path)
    assert managed_node.reload().config_digest == local_config.digest
    assert pushed.load_active_network(local_config, "SHOP1") is local_config
    fleet.wait_for_config_state("SHOP1", "edited")
    assert any("SHOP1 had the local file changed" in problem.text for problem in fleet.hq.get_status().problems)

    managed_node.network.write(NETWORK_FILE)
    assert managed_node.reload().config_digest == digest
    managed_node.network.write(NETWORK_FILE + "# mine again\n")
    managed_node.reload()
    fleet.push_config()
    assert fleet.wait_for_config_state("SHOP1", "current").push == 2
    assert managed_node.reload().config_digest == digest


def test_node_keeps_config_when_pushed_one_is_unusable(start_fleet):
    fleet = start_fleet("SHOP1")
    original_digest = fleet["SHOP1"].get_status().config_digest
    fleet.manager_network.write(NETWORK_FILE + '[nodes.SHOP1]\nlisten = "<HQ>"\n')

    (row,) = [row for row in run_json_command(fleet.hq, "config", "push", status=1)["nodes"] if row["name"] == "SHOP1"]

    assert (row["config_state"], row["config_digest"]) == ("refused", original_digest)
    assert fleet.manager_network.get_address("HQ") in row["config_reason"]
    assert row["config_reason"] in fleet.hq.run_cli("config", "status").stdout
    fleet.manager_network.write(NETWORK_FILE.replace('managed_by = "HQ"', ""))
    with pytest.raises(qmgr.QmgrError, match="no managed_by"):
        fleet.push_config()


def test_pushes_for_offline_nodes_share_one_blob_and_supersede_earlier_ones(start_fleet):
    fleet = start_fleet()
    for number in range(5):
        fleet.push_config(f"{NETWORK_FILE}# {number}\n" + "# padding\n" * 40_000)
    assert fleet.hq.get_status().waiting == 0
    fleet.hq.stop()

    entries_by_node = read_stored_entries(fleet.hq, wire.PUSHES)
    assert {node: len(entries) for node, entries in entries_by_node.items()} == {"SHOP1": 1, "SHOP2": 1}
    assert entries_by_node["SHOP1"][0].blob == entries_by_node["SHOP2"][0].blob
    assert verify_directory(fleet.hq.data).findings == []
    fleet.manager_network.start("HQ")
    fleet["SHOP1"].start()
    fleet.wait_for_config_state("SHOP1", "current")
    assert [event["number"] for event in fleet["SHOP1"].read_log_events("push received")] == [5]


def test_reinstalled_node_receives_only_latest_push(start_fleet):
    fleet = start_fleet("SHOP1")
    managed_node = fleet["SHOP1"]
    for text in (NETWORK_FILE + "# one\n", STOCK_NETWORK_FILE):
        digest = fleet.push_config(text).digest
        fleet.wait_for_config_state("SHOP1", "current")
    managed_node.kill()
    shutil.rmtree(managed_node.data)
    managed_node.start()

    wait_until(lambda: managed_node.get_status().config_digest == digest)
    assert [event["number"] for event in managed_node.read_log_events("push received")] == [1, 2, 2]


@pytest.mark.slow
def test_restored_manager_does_not_revert_later_push_but_can_push_again(start_fleet, tmp_path):
    fleet = start_fleet()
    hq, managed_node = fleet.hq, fleet["SHOP1"]
    fleet.push_config(NETWORK_FILE + "# old\n")
    hq.stop()
    shutil.copytree(hq.data, tmp_path / "backup")
    fleet.manager_network.start("HQ")
    later_push = fleet.push_config(STOCK_NETWORK_FILE)
    managed_node.start()
    fleet.wait_for_config_state("SHOP1", "current")
    hq.stop()
    shutil.rmtree(hq.data)
    shutil.copytree(tmp_path / "backup", hq.data)
    fleet.manager_network.write(NETWORK_FILE + "# old\n")
    hq.start()

    wait_until(lambda: managed_node.read_log_events("push passed over"))
    assert fleet.wait_for_config_state("SHOP1", "outdated").config_digest == later_push.digest
    repeated_push = fleet.push_config()
    assert fleet.wait_for_config_state("SHOP1", "current").push == repeated_push.number == 3

    hq.stop()
    managed_node.stop()
    shutil.rmtree(hq.data)
    hq.start()
    assert fleet.push_config(STOCK_NETWORK_FILE).number == 1
    managed_node.start()
    assert fleet.wait_for_config_state("SHOP1", "current").config_digest == later_push.digest


def test_lineage_orders_pushes_across_runs_of_the_manager():
    def build_next_push(push, run):
        return wire.Push(run, push.number + 1, wire.Lineage().with_push(push), "", "")

    first_push = wire.Push(7, 1, wire.Lineage(), "", "")
    backed_up_push = build_next_push(first_push, 7)
    lost_push = build_next_push(build_next_push(backed_up_push, 7), 8)
    lineage = wire.Lineage().with_push(lost_push)

    assert all(lineage.includes_push(push) for push in (first_push, backed_up_push, lost_push))
    assert not lineage.includes_push(build_next_push(backed_up_push, 9))
    assert lineage.with_push(build_next_push(backed_up_push, 9)).includes_push(lost_push)
