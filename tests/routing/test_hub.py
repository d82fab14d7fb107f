"""In a managed network, two roots have channels only if something links them. Otherwise the manager forwards."""

from pathlib import Path

import pytest

from qmgr.config import parse_network
from qmgr.routing import Topology

NETWORK_FILE = """insecure = true
managed_by = "HQ"
classes = { order = {} }
systems = { erp = { node = "HQ" }, till1 = { node = "SHOP1" }, till2 = { node = "SHOP2" }, till3 = { node = "KIOSK" } }
[nodes.HQ]
address = "hq.invalid:1414"
[nodes.SHOP1]
[nodes.SHOP2]
address = "shop2.invalid:1414"
[nodes.KIOSK]
via = "SHOP2"
[nodes.SHOP3]
[[routes]]
class = "order"
source = "till1"
destination = "erp"
"""
ROUTE = '[[routes]]\nclass = "order"\nsource = "{}"\ndestination = "{}"\n'


def create_topology(node, text=NETWORK_FILE):
    return Topology(parse_network(text, Path("qmgr.toml")), node)


def list_peers(topology):
    return sorted({spec.peer for spec in topology.channels.values()})


def test_unlinked_shops_have_no_channel_and_use_the_manager():
    shop1, shop2 = create_topology("SHOP1"), create_topology("SHOP2")
    assert (list_peers(shop1), list_peers(shop2)) == (["HQ"], ["HQ", "KIOSK"])
    assert shop1.get_path_to("KIOSK") == ["HQ", "SHOP2", "KIOSK"]
    assert shop1.get_path_to("SHOP3") == ["HQ", "SHOP3"]
    assert shop2.is_forwarding_allowed("HQ", "SHOP1", "SHOP2")
    assert not create_topology("HQ").is_forwarding_allowed("SHOP2", "SHOP1", "HQ")


@pytest.mark.parametrize(
    "link",
    [
        ROUTE.format("till1", "till2"),
        ROUTE.format("till3", "till1"),
        '[nodes.SHOP1.queues.STOCK]\ntarget = "till2@SHOP2"\n',
        '[nodes.SHOP2.channels."SHOP2.TO.SHOP1"]\nheartbeat = "5s"\n',
    ],
    ids=["route", "route from a node behind it", "alias", "channel entry"],
)
def test_linked_shops_connect_directly_in_both_directions(link):
    assert create_topology("SHOP1", NETWORK_FILE + link).get_path_to("SHOP2") == ["SHOP2"]
    assert list_peers(create_topology("SHOP2", NETWORK_FILE + link)) == ["HQ", "KIOSK", "SHOP1"]


def test_shops_connect_directly_without_a_manager():
    assert list_peers(create_topology("SHOP1", NETWORK_FILE.replace('managed_by = "HQ"', ""))) == ["HQ", "SHOP2"]
