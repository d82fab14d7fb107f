"""Target resolution, next hops and derived channels."""

from itertools import pairwise, permutations
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qmgr.api.address import RECEIPTS, Address
from qmgr.config import list_warnings, parse_network
from qmgr.errors import UnknownNode, UnknownQueue, Unreachable
from qmgr.routing import Topology

TREE_CONFIG = """
[nodes]
HQ = {address = "hq:1", queues = {ORDERS = {}, IN = {target = "ORDERS"}}}
HUB = {address = "hub:1", via = "HQ"}
NEAR = {via = "HUB", queues = {UP = {target = "IN@HQ"}}}
FAR = {via = "HUB"}
LONE = {}
OTHER = {}
"""


def create_topology(text, node):
    return Topology(parse_network(text, Path("qmgr.toml")), node)


def get_channel_ends(text, node):
    return {
        name: (end.type, ",".join(end.addresses) or None) for name, end in create_topology(text, node).channels.items()
    }


def test_targets_resolve_through_local_and_remote_aliases():
    near_topology = create_topology(TREE_CONFIG, "NEAR")
    assert (
        near_topology.resolve_target("UP")
        == near_topology.resolve_target("IN@HQ")
        == near_topology.resolve_target("ORDERS@HQ")
        == Address("ORDERS", "HQ")
    )
    assert near_topology.resolve_target("DEAD") == Address("DEAD", "NEAR")
    assert near_topology.resolve_target(f"{RECEIPTS}@LONE") == Address(RECEIPTS, "LONE")


@pytest.mark.parametrize(
    ("target", "error_type", "expected_text"),
    [
        ("ORDER@HQ", UnknownQueue, "Did you mean ORDERS"),
        ("ORDERS", UnknownQueue, "Did you mean ORDERS@HQ"),
        ("HQ", UnknownQueue, "QUEUE@HQ"),
        ("ORDERS@hq", UnknownNode, "Did you mean HQ"),
        ("ORDERS@", UnknownNode, "no node ''"),
        ("\x1b[2J", UnknownQueue, r"'\\x1b\[2J'"),
        ("DEAD@OTHER", Unreachable, "neither LONE nor OTHER has an address"),
    ],
)
def test_invalid_target_error_suggests_correction(target, error_type, expected_text):
    with pytest.raises(error_type, match=expected_text):
        create_topology(TREE_CONFIG, "LONE").resolve_target(target)


def test_next_hop_goes_through_lowest_common_hub():
    assert [create_topology(TREE_CONFIG, node).get_next_hop("FAR") for node in ("LONE", "HQ", "HUB", "NEAR")] == [
        "HQ",
        "HUB",
        "FAR",
        "HUB",
    ]
    assert [create_topology(TREE_CONFIG, "LONE").get_next_hop(node) for node in ("OTHER", "NOWHERE", "LONE")] == [
        None
    ] * 3


def test_only_intermediate_node_may_forward_another_origin():
    hq = create_topology(TREE_CONFIG, "HQ")
    assert hq.is_forwarding_allowed("LONE", "LONE", "HQ")
    assert hq.is_forwarding_allowed("HUB", "NEAR", "HQ")
    assert not hq.is_forwarding_allowed("LONE", "OTHER", "HQ")
    assert not hq.is_forwarding_allowed("LONE", "NOWHERE", "NOWHERE")


def test_node_without_address_dials_for_both_directions():
    assert get_channel_ends(TREE_CONFIG, "NEAR") == {
        "NEAR.TO.HUB": ("sender", "hub:1"),
        "HUB.TO.NEAR": ("requester", "hub:1"),
    }
    assert get_channel_ends(TREE_CONFIG, "HUB")["HUB.TO.NEAR"] == ("server", None)
    assert get_channel_ends(TREE_CONFIG, "HUB")["NEAR.TO.HUB"] == ("receiver", None)


@pytest.mark.parametrize(
    ("entry_on_a", "entry_on_b", "expected_sending", "expected_receiving"),
    [
        ('type = "sender"', None, ("sender", "b:1"), ("receiver", None)),
        ('type = "sender", address = "c:2"', None, ("sender", "c:2"), ("receiver", None)),
        ('type = "server"', None, ("server", None), ("requester", "a:1")),
        ('type = "server", address = "c:2"', None, ("server", "c:2"), ("receiver", None)),
        (None, 'type = "receiver"', ("sender", "b:1"), ("receiver", None)),
        (None, 'type = "requester"', ("server", None), ("requester", "a:1")),
        ('type = "server"', 'type = "receiver"', ("server", "b:1"), ("receiver", None)),
        ('type = "sender"', 'type = "requester"', ("sender", "b:1"), ("requester", "a:1")),
    ],
)
def test_channel_entry_replaces_derived_channel_at_both_ends(
    entry_on_a, entry_on_b, expected_sending, expected_receiving
):
    text = '[nodes]\nA.address = "a:1"\nB.address = "b:1"\n'
    for node, peer, entry in (("A", "B", entry_on_a), ("B", "A", entry_on_b)):
        text += f'{node}.channels.C = {{peer = "{peer}", heartbeat = "1s", {entry}}}\n' if entry else ""
    assert get_channel_ends(text, "A") == {"C": expected_sending, "B.TO.A": ("receiver", None)}
    assert get_channel_ends(text, "B") == {"C": expected_receiving, "B.TO.A": ("sender", "a:1")}
    spec_a, spec_b = (create_topology(text, node).channels["C"] for node in "AB")
    assert (spec_a.is_required, spec_a.xmitq, spec_b.xmitq) == (True, "B", None)
    assert spec_a.settings.heartbeat == spec_b.settings.heartbeat == 1


def test_channel_entry_address_connects_nodes_without_addresses():
    text = '[nodes]\nA.channels."A.TO.B".address = "b:1"\nB.listen = "0.0.0.0:1"'
    assert get_channel_ends(text, "A") == {"A.TO.B": ("sender", "b:1"), "B.TO.A": ("requester", "b:1")}
    assert create_topology(text, "B").get_next_hop("A") == "A"


def test_receiver_without_peer_is_omitted_until_sender_is_defined():
    text = '[nodes]\nA = {address = "a:1", channels.C.type = "receiver"}\nB.address = "b:1"\nX.address = "x:1"\n'
    assert "C" not in get_channel_ends(text, "A")
    assert "has no peer" in list_warnings(create_topology(text, "A").network)[0]
    assert create_topology(text + 'X.channels.C = {type = "sender", peer = "A"}', "A").channels["C"].peer == "X"


@settings(deadline=None, max_examples=80, derandomize=True)
@given(st.data())
def test_any_forest_routes_all_messages_and_requires_exactly_the_used_channels(data):
    nodes = [f"N{number}" for number in range(6)]
    sources, destinations = (data.draw(st.sets(st.sampled_from(nodes), min_size=1)) for _ in range(2))
    text = 'classes.c = {}\nroutes = [{class = "c", source = "from", destination = "to"}]\n'
    for number, node in enumerate(nodes):
        via = data.draw(st.sampled_from(["none", *nodes[:number]]))
        groups = ["from"] * (node in sources) + ["to"] * (node in destinations)
        text += f'nodes.{node} = {{address = "{node}:1", via = "{via}"}}\n'
        text += f'systems.s{node} = {{node = "{node}", groups = {groups}}}\n'
    network = parse_network(text, Path("qmgr.toml"))
    topologies = {node: Topology(network, node) for node in nodes}
    used_hops = set()
    for origin, destination in permutations(nodes, 2):
        path = [origin]
        while path[-1] != destination:
            path.append(topologies[path[-1]].get_next_hop(destination))
            assert len(path) <= len(nodes)
            assert topologies[path[-1]].is_forwarding_allowed(path[-2], origin, destination)
        if origin in sources and destination in destinations:
            used_hops |= set(pairwise(path))
    assert used_hops == {
        (node, end.peer) for node in nodes for end in topologies[node].channels.values() if end.is_required
    }
