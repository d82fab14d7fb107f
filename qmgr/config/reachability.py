"""Checks across sections: every channel can be dialled, and every route and alias has a path."""

from functools import cache

from qmgr.api.address import Address
from qmgr.config.channel_pairs import ChannelPairs, Direction, get_channel_key, is_dialing_end
from qmgr.config.model import Network, Node
from qmgr.config.queues import get_queue_key
from qmgr.config.readers import InvalidKey
from qmgr_channels.spec import ChannelType


def check_paths(network: Network) -> None:
    """Raise `InvalidKey` for the first channel, `via`, alias or route that cannot work."""
    pairs = ChannelPairs(network)
    _check_entries(pairs)
    directions_by_origin: dict[str, list[Direction]] = {}
    for direction in pairs.entries:
        directions_by_origin.setdefault(direction.origin, []).append(direction)
    for node in network.nodes.values():
        if node.via and not pairs.can_connect(node.name, node.via):
            message = f"Neither {node.name} nor {node.via} has an address, so neither can dial. Give {node.via} one."
            raise InvalidKey(("nodes", node.name, "via"), message)
        _check_xmitqs(pairs, node, directions_by_origin.get(node.name, []))
    for node in network.nodes.values():
        for alias, target in node.aliases.items():
            if not pairs.is_reachable(node.name, target.node):
                raise InvalidKey(
                    (*get_queue_key(Address(alias, node.name)), "target"),
                    format_unreachable(pairs, node.name, target.node),
                )
    _check_routes(network, pairs)


def format_unreachable(pairs: ChannelPairs, origin: str, destination: str) -> str:
    """Return the error message for two nodes that have no path between them."""
    origin_root, destination_root = pairs.hops.get_root(origin), pairs.hops.get_root(destination)
    return (
        f"{origin} cannot reach {destination}: neither {origin_root} nor {destination_root} has an address. "
        "Give one of them an address, or give both a via."
    )


def _check_entries(pairs: ChannelPairs) -> None:
    owners: dict[tuple[str, str], Direction] = {}
    for direction, entries in pairs.entries.items():
        types = pairs.get_end_types(direction)
        for node, channel_type in zip(direction, types, strict=True):
            peer = direction.get_other_end(node)
            owner = node if node in entries else peer
            entry = entries[owner]
            key = get_channel_key(owner, entry.name)
            if owners.setdefault((node, entry.name), direction) != direction:
                raise InvalidKey(key, f"{node} would have two channels of this name. Rename one.")
            if is_dialing_end(channel_type, types[1]) and not pairs.get_dial_addresses(node, peer):
                raise InvalidKey(key, f"The {channel_type} on {node} dials {peer}, which has no address. Give it one.")
            if owner == node and entry.addresses and channel_type is ChannelType.RECEIVER:
                raise InvalidKey(
                    (*key, "address"), "A receiver never dials. Remove the address, or make it a requester."
                )
            if owner == node and entry.xmitq and not channel_type.is_sending:
                raise InvalidKey((*key, "xmitq"), f"A {channel_type} has no transmission queue. Remove this key.")


def _check_xmitqs(pairs: ChannelPairs, node: Node, directions: list[Direction]) -> None:
    def is_default_xmitq(name: str) -> bool:
        is_neighbour = name in pairs.nodes and pairs.are_neighbours(node.name, name)
        return is_neighbour and pairs.get_xmitq(Direction(node.name, name)) == name

    used_names = set()
    for direction in directions:
        entry = pairs.entries[direction].get(node.name)
        if entry and (xmitq := entry.xmitq) and xmitq != direction.destination:
            if xmitq in used_names or xmitq in node.queues or xmitq in node.aliases or is_default_xmitq(xmitq):
                key = (*get_channel_key(node.name, entry.name), "xmitq")
                raise InvalidKey(key, f"{node.name} already has a queue named {xmitq}. Choose another name.")
            used_names.add(xmitq)
    for name in (*node.queues, *node.aliases):
        if is_default_xmitq(name):
            message = f"{name} is also {node.name}'s transmission queue for the node {name}. Rename one of them."
            raise InvalidKey(get_queue_key(Address(name, node.name)), message)


def _check_routes(network: Network, pairs: ChannelPairs) -> None:
    @cache
    def find_nodes_by_addressless_root(endpoint: str, company: str) -> dict[str, str]:
        """Return one node of `endpoint` for each root with no address. Only two such roots can lack a link."""
        nodes = {pairs.hops.get_root(system.node): system.node for system in network.get_members(endpoint, company)}
        return {root: node for root, node in nodes.items() if not network.nodes[root].addresses}

    for index, route in enumerate(network.routes):
        company = network.classes[route.message_class].company
        for destination in find_nodes_by_addressless_root(route.destination, company).values():
            for origin in find_nodes_by_addressless_root(route.source, company).values():
                if not pairs.is_reachable(origin, destination):
                    raise InvalidKey(("routes", index), format_unreachable(pairs, origin, destination))
