"""Finds the outgoing channels of a node that the routes and aliases require."""

from functools import cache

from qmgr.config import Network
from qmgr.config.hops import HopGraph


def find_required_next_hops(network: Network, hops: HopGraph, node: str) -> set[str]:
    """Return the peers to which `node` sends or forwards the messages of any route or alias.

    Each group is reduced to its directions: the next hops from `node` towards its members. A route between two groups
    of 300 therefore does not cost 90,000 paths.
    """

    @cache
    def get_directions(system_or_group: str, company: str) -> frozenset[str]:
        return frozenset(
            hops.get_next_hop(node, system.node) for system in network.get_members(system_or_group, company)
        )

    direction_pairs = set()
    for route in network.routes:
        company = network.classes[route.message_class].company
        direction_pairs.add((get_directions(route.source, company), get_directions(route.destination, company)))
    for owner in network.nodes.values():
        for target in owner.aliases.values():
            direction_pairs.add(
                (frozenset([hops.get_next_hop(node, owner.name)]), frozenset([hops.get_next_hop(node, target.node)]))
            )

    # Two other roots connect to each other directly, not through this node.
    other_roots = {
        other_node for other_node in network.nodes if other_node != node and hops.are_roots(node, other_node)
    }
    required_hops: set[str] = set()
    for source_hops, destination_hops in direction_pairs:
        forwarded_hops = destination_hops - other_roots if source_hops <= other_roots else destination_hops
        # A message whose source and destination are in the same direction never reaches this node.
        required_hops |= forwarded_hops - source_hops if len(source_hops) == 1 else forwarded_hops
    return required_hops - {node}
