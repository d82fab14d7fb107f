"""One node's view of the network: target addresses, next hops and channels."""

from functools import cached_property
from typing import Final

from qmgr.api.address import Address, is_reserved
from qmgr.config import Network, names
from qmgr.config.channel_pairs import ChannelPairs, Direction
from qmgr.config.queues import split_target
from qmgr.config.reachability import format_unreachable
from qmgr.errors import UnknownQueue, Unreachable
from qmgr.routing.demand import find_required_next_hops
from qmgr.routing.routes import RouteTable
from qmgr_channels.spec import ChannelSpec

_MAX_CACHED_TARGETS: Final = 65536


class Topology:
    """The routing decisions of `node` in `network`. Raises `UnknownNode` if the network has no such node.

    `keeps_direct_links` selects the routing of release 0.1.0 between roots: see `ChannelPairs`.
    """

    def __init__(self, network: Network, node: str, *, keeps_direct_links: bool = False) -> None:
        self.keeps_direct_links = keeps_direct_links
        self.network = network
        self.node = node
        network.require_node(node)
        self._channel_pairs = ChannelPairs(network, keeps_direct_links=keeps_direct_links)
        self._address_cache: dict[str, Address] = {}
        self._next_hops = {
            other_node: self._channel_pairs.hops.get_next_hop(node, other_node)
            for other_node in network.nodes
            if other_node != node and self._channel_pairs.is_reachable(node, other_node)
        }

    def resolve_target(self, target: str) -> Address:
        """Return the address of the queue that `target`, "QUEUE" or "QUEUE@NODE", refers to, following any alias.

        Raises `UnknownNode`, `UnknownQueue` or `Unreachable`.
        """
        address = self._address_cache.get(target)
        if address is None:
            address = self._resolve_uncached(target)
            if len(self._address_cache) < _MAX_CACHED_TARGETS:
                self._address_cache[target] = address
        return address

    @cached_property
    def routes(self) -> RouteTable:
        """The network's route table."""
        return RouteTable(self.network)

    def get_next_hop(self, node: str) -> str | None:
        """Return the peer that receives messages for `node`. None if `node` is this node, unknown or unreachable."""
        return self._next_hops.get(node)

    def get_path_to(self, node: str) -> list[str]:
        """Return every node that a message for `node` enters, in order. `node` must be reachable."""
        path = [self.node]
        while path[-1] != node:
            path.append(self._channel_pairs.hops.get_next_hop(path[-1], node))
        return path[1:]

    def get_previous_hop(self, node: str) -> str | None:
        """Return the node from which this node's messages enter `node`. None if `get_next_hop` is None."""
        return self._channel_pairs.hops.get_next_hop(node, self.node) if node in self._next_hops else None

    def get_channel_name(self, origin: str, destination: str) -> str:
        """Return the name of the channel from `origin` to its neighbour `destination`."""
        direction = Direction(origin, destination)
        entries = self._channel_pairs.entries.get(direction)
        return next(iter(entries.values())).name if entries else direction.derived_name

    def is_forwarding_allowed(self, peer: str, origin: str, destination_node: str) -> bool:
        """Return whether `peer` is allowed to send this node a message from `origin` for `destination_node`."""
        hops = self._channel_pairs.hops
        if peer in (origin, hops.hub):
            return True
        return any(peer in hops.chains.get(name, ())[1:] for name in (origin, self.node, destination_node))

    @cached_property
    def channels(self) -> dict[str, ChannelSpec]:
        """This node's end of each of its channels, by channel name."""
        required_peers = find_required_next_hops(self.network, self._channel_pairs.hops, self.node)
        specs = (
            self._channel_pairs.get_channel_spec(direction, self.node, direction.destination in required_peers)
            for direction in self._channel_pairs.iter_directions(self.node)
        )
        return {spec.name: spec for spec in specs}

    def _resolve_uncached(self, target: str) -> Address:
        address = split_target(names.normalize_nfc(target), self.node)
        self.network.require_node(address.node)
        node = self.network.nodes[address.node]
        if address.queue in node.aliases:
            address = node.aliases[address.queue]
        elif address.queue not in node.queues and not is_reserved(address.queue):
            raise UnknownQueue(self._format_unknown_queue(address))
        if address.node != self.node and address.node not in self._next_hops:
            raise Unreachable(format_unreachable(self._channel_pairs, self.node, address.node))
        return address

    def _format_unknown_queue(self, address: Address) -> str:
        queue, node = address.queue, self.network.nodes[address.node]
        if queue in self.network.nodes:
            return f"{queue} is a node, not a local queue. Specify a queue on it, as in QUEUE@{queue}."
        candidates = [
            f"{queue}@{other_node.name}" for other_node in self.network.nodes.values() if queue in other_node.queues
        ]
        if candidates:
            return f"There is no queue {queue} on {node.name}. Did you mean {names.format_names(candidates, 3)}?"
        return names.format_unknown_name("queue", queue, [*node.queues, *node.aliases], f" on {node.name}")
