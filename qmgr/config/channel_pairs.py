"""The channel between two neighbours: its name, the type of each end, and the dial addresses."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from qmgr.config import names, readers
from qmgr.config.direct_links import DirectLinks
from qmgr.config.hops import HopGraph
from qmgr.config.model import ChannelEntry, Network, Node
from qmgr.config.proxy import get_proxy
from qmgr.config.readers import InvalidKey, Key
from qmgr_channels.spec import ChannelSpec, ChannelType


class Direction(NamedTuple):
    """The nodes at a channel's sending and receiving ends."""

    origin: str
    destination: str

    @property
    def derived_name(self) -> str:
        return f"{self.origin}{names.CHANNEL_SEPARATOR}{self.destination}"

    def get_other_end(self, node: str) -> str:
        """Return the node at the opposite end from `node`."""
        return self.destination if node == self.origin else self.origin


def get_channel_key(node: str, name: str) -> Key:
    """Return the key of a node's channel entry in the file."""
    return ("nodes", node, "channels", name)


class ChannelPairs:
    """Matches the file's channel entries with each other, and derives the ends that it omits.

    With `keeps_direct_links`, any two roots that can connect are neighbours even in a managed network.
    """

    def __init__(self, network: Network, *, keeps_direct_links: bool = False) -> None:
        self._keeps_direct_links = keeps_direct_links
        self.nodes: Mapping[str, Node] = network.nodes
        self.hops = HopGraph(network.nodes)
        #: The entries of each channel that has any, by the node that they are written under.
        self.entries: dict[Direction, dict[str, ChannelEntry]] = {}
        #: (node, name) of each receiving end whose sending end no node defines.
        self.unmatched: list[tuple[str, str]] = []
        self._defaults = network.channel_defaults
        self._base_directory = network.path.parent
        self._addresses: dict[tuple[str, str], tuple[str, ...]] = {}
        all_entries = [(node.name, entry) for node in self.nodes.values() for entry in node.channels.values()]
        directions_by_name: dict[tuple[str, str], Direction] = {}
        # An entry with no peer takes it from the entry that names its node, so those with a peer are matched first.
        for node, entry in sorted(all_entries, key=lambda pair: pair[1].peer is None):
            if direction := self._find_direction(node, entry, directions_by_name.get((node, entry.name))):
                self._add_entry(direction, node, entry)
                directions_by_name[direction.get_other_end(node), entry.name] = direction
            else:
                self.unmatched.append((node, entry.name))
        if network.managed_by in self.nodes:
            self._links = DirectLinks(network, self.hops, self.entries)
            self.hops.set_hub(self.hops.get_root(network.managed_by), self._uses_hub)

    def get_dial_addresses(self, client: str, peer: str) -> tuple[str, ...]:
        """Return the addresses at which the node `client` can dial `peer`, which may be none."""
        return self.nodes[peer].addresses or self._addresses.get((client, peer), ())

    def can_connect(self, first_node: str, second_node: str) -> bool:
        """Return whether either node can dial the other."""
        return bool(
            self.get_dial_addresses(first_node, second_node) or self.get_dial_addresses(second_node, first_node)
        )

    def is_reachable(self, first_node: str, second_node: str) -> bool:
        """Return whether messages have a path between two nodes."""
        # A valid file has an address on every `via` link, so only the step between two roots can be missing.
        first_node, second_node = self.hops.get_root(first_node), self.hops.get_root(second_node)
        return (
            first_node == second_node
            or self.can_connect(first_node, second_node)
            or self.hops.is_relayed(first_node, second_node)
        )

    def are_neighbours(self, first_node: str, second_node: str) -> bool:
        """Return whether two nodes have a direct channel."""
        return self.hops.are_adjacent(first_node, second_node) and self.can_connect(first_node, second_node)

    def iter_directions(self, node: str) -> Iterator[Direction]:
        """Yield the channels of `node`: one in each direction for every neighbour."""
        for other_node in self.nodes:
            if self.are_neighbours(node, other_node):
                yield from (Direction(node, other_node), Direction(other_node, node))

    def get_xmitq(self, direction: Direction) -> str:
        """Return the name of the channel's transmission queue."""
        entry = self.entries.get(direction, {}).get(direction.origin)
        return (entry and entry.xmitq) or direction.destination

    def get_channel_spec(self, direction: Direction, node: str, is_demanded: bool = False) -> ChannelSpec:
        """Return `node`'s end of a channel. `is_demanded` says that a route or an alias sends messages along it."""
        entries = self.entries.get(direction, {})
        peer = direction.get_other_end(node)
        local_entry, remote_entry = entries.get(node), entries.get(peer)
        template = local_entry or remote_entry
        settings = template.settings if template else self._defaults
        # Settings written at one end apply to both, since users cannot be expected to know which end uses each.
        if local_entry and remote_entry:
            settings = replace(
                settings,
                **{
                    key: getattr(remote_entry.settings, key)
                    for key in remote_entry.explicit_settings - local_entry.explicit_settings
                },
            )
        sending_type, receiving_type = self.get_end_types(direction)
        channel_type = sending_type if node == direction.origin else receiving_type
        addresses: tuple[str, ...] = ()
        if is_dialing_end(channel_type, receiving_type):
            addresses = (local_entry.addresses if local_entry else ()) or self.get_dial_addresses(node, peer)
        return ChannelSpec(
            name=template.name if template else direction.derived_name,
            type=channel_type,
            peer=peer,
            addresses=addresses,
            can_fail_over=len(addresses) > 1 or bool(addresses and self.nodes[peer].ha),
            proxy=get_proxy(self.nodes[node], peer, self._base_directory) if addresses else None,
            xmitq=self.get_xmitq(direction) if channel_type.is_sending else None,
            is_required=(is_demanded or bool(entries))
            if channel_type.is_sending
            else channel_type is ChannelType.REQUESTER,
            settings=settings,
        )

    def get_end_types(self, direction: Direction) -> tuple[ChannelType, ChannelType]:
        """Return the types of the channel's sending and receiving ends."""
        origin, destination = direction
        origin_entry, remote_entry = map(self.entries.get(direction, {}).get, direction)
        sending_type, receiving_type = (
            origin_entry.type if origin_entry else None,
            remote_entry.type if remote_entry else None,
        )
        if receiving_type is None:
            if sending_type is ChannelType.SERVER:
                is_requested = not (origin_entry and origin_entry.addresses) and bool(
                    self.get_dial_addresses(destination, origin)
                )
            else:
                is_requested = sending_type is None and bool(
                    (remote_entry and remote_entry.addresses) or not self.get_dial_addresses(origin, destination)
                )
            receiving_type = ChannelType.REQUESTER if is_requested else ChannelType.RECEIVER
        return sending_type or (
            ChannelType.SERVER if receiving_type is ChannelType.REQUESTER else ChannelType.SENDER
        ), receiving_type

    def _uses_hub(self, first_root: str, second_root: str) -> bool:
        """Return whether two roots can both connect to the hub, and either need no direct link or cannot have one."""
        hub = self.hops.hub
        if hub is None or not (self.can_connect(first_root, hub) and self.can_connect(second_root, hub)):
            return False
        if not self.can_connect(first_root, second_root):
            return True
        return not (self._keeps_direct_links or self._links.is_linked(first_root, second_root))

    def _find_direction(self, node: str, entry: ChannelEntry, remote_direction: Direction | None) -> Direction | None:
        key = get_channel_key(node, entry.name)
        if entry.peer is not None:
            readers.require_known("node", entry.peer, self.nodes, (*key, "peer"))
        origin, _, destination = entry.name.partition(names.CHANNEL_SEPARATOR)
        if origin in self.nodes and destination in self.nodes:
            direction = Direction(origin, destination)
            is_consistent = node in direction and entry.peer in (None, direction.get_other_end(node))
            if not is_consistent or (entry.type and entry.type.is_sending != (node == origin)):
                raise InvalidKey(
                    key, f"This is the name of the channel from {origin} to {destination}. Choose another."
                )
            return direction
        if remote_direction and entry.peer in (None, remote_direction.get_other_end(node)):
            if entry.type and entry.type.is_sending != (node == remote_direction.origin):
                verb = "send" if entry.type.is_sending else "receive"
                raise InvalidKey(
                    (*key, "type"), f"Both ends {verb}. Pair a sender or server with a receiver or requester."
                )
            return remote_direction
        other_nodes = (
            [other_node for other_node in self.nodes if other_node != node]
            if entry.type is None or len(self.nodes) == 2
            else []
        )
        if entry.type is None:
            derived_names = [
                candidate.derived_name
                for other_node in other_nodes
                for candidate in (Direction(node, other_node), Direction(other_node, node))
            ]
            hint = names.format_suggestion(entry.name, derived_names)
            raise InvalidKey(key, f"No derived channel has this name, so it needs a type and a peer.{hint}")
        if peer := entry.peer or next(iter(other_nodes), None):
            return Direction(node, peer) if entry.type.is_sending else Direction(peer, node)
        if entry.type.is_sending:
            raise InvalidKey(key, "The key peer is missing. Set it to the remote node.")
        return None

    def _add_entry(self, direction: Direction, node: str, entry: ChannelEntry) -> None:
        key, peer = get_channel_key(node, entry.name), direction.get_other_end(node)
        if peer == node:
            raise InvalidKey(key, f"A channel cannot lead from {node} to itself. Name another node as its peer.")
        if not self.hops.are_adjacent(node, peer):
            hop = self.hops.get_next_hop(node, peer)
            raise InvalidKey(
                key, f"Traffic between {node} and {peer} passes through {hop}. Remove this entry or the via."
            )
        entries = self.entries.setdefault(direction, {})
        for owner, existing_entry in entries.items():
            if existing_entry.name != entry.name:
                raise InvalidKey(
                    key,
                    f"The channel from {direction.origin} to {direction.destination} is already named "
                    f"{existing_entry.name} on {owner}. There is one channel each way, with one name at both ends.",
                )
        entries[node] = entry
        if entry.addresses:
            self._addresses.setdefault((node, peer), entry.addresses)


def is_dialing_end(channel_type: ChannelType, receiving_type: ChannelType) -> bool:
    """Return whether an end of `channel_type` dials, given the type of the channel's receiving end."""
    return (
        receiving_type is ChannelType.RECEIVER
        if channel_type is ChannelType.SERVER
        else channel_type is not ChannelType.RECEIVER
    )
