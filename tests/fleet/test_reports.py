"""The managed nodes' status reports, and the manager's list of nodes."""

from qmgr.api.fleet import ListNodes
from qmgr.api.operating import GetStatus, StopChannels
from qmgr.fleet import wire
from qmgr.maintenance.verify import verify_directory
from qmgr.version import VERSION
from tests.fleet.fixtures import NETWORK_FILE, read_stored_entries, run_json_command
from tests.harness import wait_until

MULTI_HOP_FILE = NETWORK_FILE + '[nodes.REGION]\naddress = "<REGION>"\n[nodes.SHOP1]\nvia = "REGION"\n'


def test_node_list_sorts_by_severity_and_survives_manager_restart(start_fleet):
    fleet = start_fleet("SHOP1")
    hq = fleet.hq
    hq.client.put_many("PRICES@SHOP2", [b"x"] * 3)
    never_seen_row, healthy_row = run_json_command(hq, "node", "list")
    assert (
        never_seen_row["name"],
        never_seen_row["last_seen"],
        never_seen_row["to_node"]["count"],
        never_seen_row["failed"],
    ) == (
        "SHOP2",
        None,
        3,
        None,
    )
    assert (healthy_row["connected"], healthy_row["version"], healthy_row["from_node"]["count"]) == (True, VERSION, 0)
    assert [line.split()[:2] for line in hq.run_cli("node", "list", "--behind", "1h").stdout.splitlines()] == [
        ["NODE", "SEEN"],
        ["SHOP2", "never"],
    ]

    fleet["SHOP1"].stop()
    hq.stop()
    hq.start()

    row = fleet.get_row("SHOP1")
    assert (row.connected, row.version) == (False, VERSION)
    assert row.last_seen < hq.get_status().started
    wait_until(lambda: len(hq.client.call(ListNodes(row.behind + 0.05)).nodes) == 2)
    assert verify_directory(hq.data).findings == []


def test_reports_supersede_earlier_ones_while_manager_is_offline(start_fleet):
    fleet = start_fleet("SHOP1")
    managed_node = fleet["SHOP1"]
    fleet.hq.stop()
    managed_node.client.put_many("ORDERS@HQ", [b"x"] * 2)
    for number in range(5):
        managed_node.network.write(f"{NETWORK_FILE}# {number}\n")
        managed_node.reload()
        managed_node.get_status()
    managed_node.stop()

    (report,) = read_stored_entries(managed_node, wire.REPORTS)["HQ"]
    assert report.end > 5


def test_multi_hop_node_is_managed_and_intermediate_backlog_is_counted(start_fleet):
    fleet = start_fleet("REGION", "SHOP1", text=MULTI_HOP_FILE)
    hq, region = fleet.hq, fleet["REGION"]
    fleet.wait_for_row("SHOP1", lambda row: row.connected)
    assert fleet.call_remote("SHOP1", GetStatus()).node == "SHOP1"

    fleet["SHOP1"].stop()
    fleet.wait_for_row("SHOP1", lambda row: not row.connected)
    hq.client.put_many("PRICES@SHOP1", [b"x"] * 4)
    region.wait_for_depth("SHOP1", 4)
    for number in range(3):
        fleet.push_config(f"{MULTI_HOP_FILE}# {number}\n")
        fleet.wait_for_config_state("REGION", "current")

    assert fleet.get_row("SHOP1").to_node.count == 4
    fleet.call_remote("REGION", StopChannels("REGION.TO.SHOP1"))
    region.reload()
    region.get_status()
    region.stop()
    assert len(read_stored_entries(region, wire.PUSHES)["SHOP1"]) == 1
