"""The commands that edit the network file: classes, systems, listeners of new nodes, and the edits they take along."""

import pytest

from qmgr import config
from qmgr.config import catalog_edit, edit
from qmgr.config.comparison import compare_files
from qmgr.errors import ConfigError, Conflict, NotFound, UnknownNode
from tests.fleet.fixtures import NETWORK_FILE, run_json_command
from tests.harness import wait_until

LOCAL_FILE = """insecure = true
[nodes.HQ]
address = "hq:1414"
[nodes.SHOP1]
[systems.erp]
node = "HQ"
[systems.till]
node = "SHOP1"
groups = ["tills"]
[classes.order]  # From the tills.
priority = 7
[[routes]]
class = "order"
source = "tills"
destination = "erp"
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "qmgr.toml").write_text(LOCAL_FILE)
    return tmp_path / "qmgr.toml"


def test_adding_and_removing_a_class_and_a_system_restores_the_network(path):
    assert catalog_edit.add_class(path, "acme/цена", {"priority": 2}).classes["acme/цена"].priority == 2
    assert catalog_edit.add_system(path, "a.b", {"node": "SHOP1", "groups": ["tills"]}).groups["tills"] == (
        "till",
        "a.b",
    )
    catalog_edit.remove_entry(path, "class", "acme/цена")
    assert compare_files(LOCAL_FILE, catalog_edit.remove_entry(path, "system", "a.b").text) == []
    assert catalog_edit.add_class(path, "order", {"priority": 7}).text.count("From the tills") == 1


@pytest.mark.parametrize(
    ("edit_file", "arguments", "error", "text"),
    [
        (catalog_edit.add_class, ("order", {"priority": 1}), Conflict, "other settings"),
        (catalog_edit.add_class, ("a/b/c", {}), ConfigError, "company/order"),
        (catalog_edit.add_system, ("erp", {"node": "SHOP1"}), Conflict, "other settings"),
        (catalog_edit.add_system, ("crm", {"node": "SHOP9"}), UnknownNode, "SHOP9"),
        (catalog_edit.add_system, ("tills", {"node": "HQ"}), ConfigError, "group"),
        (catalog_edit.remove_entry, ("class", "order"), Conflict, "order from tills to erp"),
        (catalog_edit.remove_entry, ("class", "ordr"), NotFound, "Did you mean order"),
        (catalog_edit.remove_entry, ("system", "erp"), Conflict, "order from tills to erp"),
        (catalog_edit.remove_entry, ("system", "till"), Conflict, "still needed"),
    ],
)
def test_invalid_edit_is_explained_and_changes_nothing(path, edit_file, arguments, error, text):
    with pytest.raises(error, match=text):
        edit_file(path, *arguments)
    assert path.read_text() == LOCAL_FILE


@pytest.mark.parametrize(
    ("host", "addresses", "expected_host"),
    [
        ("127.0.0.1", (), "127.0.0.1"),
        ("0.0.0.0", ("shop2:1414",), "0.0.0.0"),
        ("SHOP1.example.com", (), "SHOP2.example.com"),
        ("10.0.1.5", ("10.0.2.5:1414",), "10.0.2.5"),
        ("10.0.1.5", (), "127.0.0.1"),
    ],
)
def test_node_copy_gets_the_listeners_of_its_template(path, host, addresses, expected_host):
    path.write_text(
        LOCAL_FILE.replace("[nodes.SHOP1]", f'[nodes.SHOP1]\nhttp = "{host}:80"\nclient_listen = "{host}:5671"')
    )
    node = edit.add_node(path, "SHOP2", "SHOP1", addresses).nodes["SHOP2"]
    assert (node.http, node.client_listen) == (f"{expected_host}:80", f"{expected_host}:5671")


def test_comparison_names_tables_and_ignores_comments():
    new_text = LOCAL_FILE.replace("priority = 7", "priority = 1").replace('source = "tills"', 'source = "till"')
    assert compare_files(LOCAL_FILE, f"# A comment.\n{new_text}[nodes.SHOP1.queues.PRICES]\n") == [
        "added nodes.SHOP1.queues.PRICES",
        "changed classes.order",
        "added route order from till to erp",
        "removed route order from tills to erp",
    ]


@pytest.mark.slow
def test_class_and_system_commands_reach_the_shops(start_fleet):
    fleet = start_fleet("SHOP1")
    hq, shop = fleet.hq, fleet["SHOP1"]
    hq.run_cli("class", "add", "price", "--priority", "8", "--expiry", "2d", "--supersede")
    assert "has pushed" in hq.run_cli("system", "add", "scales", "--node", "SHOP1", "--group", "devices").stdout
    hq.run_cli("route", "add", "price", "erp", "devices")
    hq.client.publish("price", b"1.99", source="erp")
    wait_until(lambda: [system["name"] for system in run_json_command(shop, "system", "list")].count("scales"))
    assert [message.priority for message in shop.consume_messages("scales", 1)] == [8]
    assert "price 8 2d yes 1" in " ".join(shop.run_cli("class", "list").stdout.split())
    assert "Make this change on HQ" in shop.run_cli("class", "add", "sale", status=1).stderr


@pytest.mark.slow
def test_every_edit_command_names_the_other_saved_edits(start_fleet, tmp_path):
    hq = start_fleet().hq
    commands = [
        ("route", "add", "order", "till1", "erp"),
        ("route", "remove", "order", "till1", "erp"),
        ("class", "add", "price"),
        ("class", "remove", "price"),
        ("system", "add", "crm", "--node", "HQ"),
        ("system", "remove", "crm"),
        ("node", "add", "SHOP3", "--like", "SHOP2", "--out", tmp_path / "SHOP3"),
        ("node", "remove", "SHOP3", "--yes"),
        ("mqsc",),
    ]
    for number, command in enumerate(commands):
        with hq.network.path.open("a") as file:
            file.write(f"\n[nodes.SHOP1.queues.DRAFT{number}]\n")
        result = hq.run_cli(*command, input="DEFINE QLOCAL(LATER)")
        verb = "applied" if command == ("mqsc",) else "applied and pushed"
        expected_text = f"also {verb} other edits that were saved in the file: added nodes.SHOP1.queues.DRAFT{number}."
        assert expected_text in result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("has_pushed", [True, False], ids=["after a push", "before the first push"])
def test_route_add_reports_an_existing_route_and_edits_that_were_reloaded_but_not_pushed(start_fleet, has_pushed):
    fleet = start_fleet()
    if has_pushed:
        fleet.push_config()
    fleet.manager_network.write(NETWORK_FILE + "[nodes.SHOP1.queues.DRAFT]\n")
    fleet.hq.reload()
    result = run_json_command(fleet.hq, "route", "add", "order", "till1", "erp")
    assert (result["pushed"], result["other_edits"]) == (True, ["added nodes.SHOP1.queues.DRAFT"])
    output = fleet.hq.run_cli("route", "add", "order", "till1", "erp").stdout
    assert "is already there" in output and "push" not in output and "other edits" not in output
    assert len(config.load_network(fleet.hq.network.path).routes) == 1
