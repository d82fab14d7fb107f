from concurrent.futures import ThreadPoolExecutor

import pytest

from qmgr.api.address import Address
from qmgr.config import Route, load_network
from qmgr.config.edit import add_node, add_route, remove_node, remove_route
from qmgr.config.template import render_template
from qmgr.errors import BadRequest, ConfigError, Conflict, NotFound, UnknownNode
from qmgr.routing import RouteTable, Topology

NETWORK_FILE = (
    render_template().replace(
        "[nodes.SHOP1]\n", '[nodes.SHOP1]\ndata = "/srv/SHOP1"\nhttp = "127.0.0.1:1"\nhistory = "1d"\n'
    )
    + """
[nodes.SHOP1.queues]
till1.max_depth = 9
UP.target = "ORDERS@HQ"
IN.target = "till1@SHOP1"

[nodes.HQ.channels."HQ.TO.SHOP1"]
max_rate = "1KiB/s"

[systems.scales]
node = "SHOP1"

[systems.shop1-pos]
node = "SHOP1"

[[routes]]
class = "order"
source = "erp"
destination = "scales"
"""
)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "qmgr.toml").write_text(NETWORK_FILE)
    return tmp_path / "qmgr.toml"


def test_add_then_remove_route_preserves_windows_file_bytes(path):
    original_bytes = NETWORK_FILE.replace("\n", "\r\n").encode("utf-8-sig")
    path.write_bytes(original_bytes)
    path.chmod(0o640)
    link = path.with_name("link.toml")
    link.symlink_to(path)
    network = add_route(link, "order", "erp", "tills")
    assert network.routes[-1] == Route("order", "erp", "tills")
    assert path.read_bytes().startswith(original_bytes)
    assert path.read_bytes().count(b"\n") == path.read_bytes().count(b"\r\n")
    assert add_route(link, "order", "erp", "tills").digest == network.digest
    remove_route(link, "order", "erp", "tills")
    assert (path.read_bytes(), path.stat().st_mode & 0o777, link.is_symlink()) == (original_bytes, 0o640, True)


@pytest.mark.parametrize(
    ("change", "arguments", "error", "expected_error"),
    [
        (add_route, ("order", "erp", "tils"), ConfigError, "Did you mean tills"),
        (add_route, ("order", "erp", "\udcff"), ConfigError, "qmgr.toml"),
        (remove_route, ("order", "erp", "tills"), NotFound, "no route of order from erp to tills"),
        (add_node, ("SHOP1", "SHOP1"), Conflict, "already a node"),
        (add_node, ("../X", "SHOP1"), BadRequest, "directory"),
        (add_node, ("X", "SHOP"), UnknownNode, "Did you mean SHOP1"),
        (remove_node, ("HQ",), Conflict, "managed_by, the alias UP@SHOP1"),
    ],
)
def test_rejected_edit_leaves_directory_unchanged(path, change, arguments, error, expected_error):
    with pytest.raises(error, match=expected_error):
        change(path, *arguments)
    assert path.read_text() == NETWORK_FILE
    assert list(path.parent.iterdir()) == [path]


def test_concurrent_edits_are_all_applied(path):
    shops = [f"N{number}" for number in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: add_node(path, name), shops))
    assert set(load_network(path).nodes) == {"HQ", "SHOP1", *shops}


def test_cloned_node_is_added_and_removed_completely(path):
    network = add_node(path, "SHOP301", "SHOP1")
    shop = network.nodes["SHOP301"]
    systems = [system.name for system in network.systems.values() if system.node == "SHOP301"]
    assert systems == ["till301", "scales-SHOP301", "shop301-pos"]
    assert (str(shop.data), shop.http, shop.history) == ("/srv/SHOP301", "127.0.0.1:1", 86400)
    assert shop.queues["till301"].max_depth == 9
    assert shop.aliases == {"UP": Address("ORDERS", "HQ"), "IN": Address("till301", "SHOP301")}
    assert Topology(network, "HQ").channels["HQ.TO.SHOP301"].settings.max_rate == 1024
    routes = RouteTable(network)
    assert routes.resolve_destinations("till301", "order").destinations == (Address("erp", "HQ"),)
    assert Address("scales-SHOP301", "SHOP301") in routes.resolve_destinations("erp", "order").destinations
    remove_node(path, "SHOP301")
    assert path.read_text() == NETWORK_FILE


def test_removing_last_group_member_removes_group_routes(path):
    network = remove_node(path, "SHOP1")
    assert (list(network.nodes), list(network.systems), network.routes) == (["HQ"], ["erp"], ())
