"""Finds the pairs of roots that a route, an alias or a channel entry links. In a managed network, only they connect."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, cached_property

from qmgr.config.hops import HopGraph
from qmgr.config.model import Network


class DirectLinks:
    """The links of `network`. `channels` has the origin and the destination of each channel that has an entry."""

    def __init__(self, network: Network, hops: HopGraph, channels: Iterable[tuple[str, str]]) -> None:
        self._network = network
        self._hops = hops
        self._channels = channels

    def is_linked(self, first_root: str, second_root: str) -> bool:
        """Return whether anything links the two roots' trees, in either direction."""
        return any(second_root in roots for roots in self._linked_roots.get(first_root, ()))

    @cached_property
    def _linked_roots(self) -> dict[str, set[frozenset[str]]]:
        """By root: the sets of roots that it is linked to. A route between groups of 300 is not expanded into pairs."""
        network, get_root = self._network, self._hops.get_root

        @cache
        def get_member_roots(system_or_group: str, company: str) -> frozenset[str]:
            return frozenset(get_root(system.node) for system in network.get_members(system_or_group, company))

        node_pairs = [
            *self._channels,
            *((node.name, target.node) for node in network.nodes.values() for target in node.aliases.values()),
        ]
        links = {(frozenset([get_root(first)]), frozenset([get_root(second)])) for first, second in node_pairs}
        for route in network.routes:
            company = network.classes[route.message_class].company
            links.add((get_member_roots(route.source, company), get_member_roots(route.destination, company)))
        linked_roots = defaultdict(set)
        for link in links:
            for roots, other_roots in link, link[::-1]:
                for root in roots:
                    linked_roots[root].add(other_roots)
        return linked_roots
