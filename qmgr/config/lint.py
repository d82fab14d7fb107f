"""Warns of settings that are valid, but probably not what the file's author intended."""

from collections import Counter
from collections.abc import Iterator

from qmgr.config.channel_pairs import ChannelPairs
from qmgr.config.model import Network
from qmgr.config.names import format_names


def list_warnings(network: Network) -> list[str]:
    """Return a sentence for each probable mistake in `network`."""
    pairs = ChannelPairs(network)
    return [*_lint_nodes(network, pairs), *_lint_channels(pairs), *_lint_routes(network)]


def _lint_nodes(network: Network, pairs: ChannelPairs) -> Iterator[str]:
    if network.insecure:
        yield "insecure = true: channels use plain TCP, and any host that can reach a node can impersonate another."
    addressless_nodes = [node.name for node in network.nodes.values() if not node.addresses and not node.via]
    if isolated_nodes := [
        name for name in addressless_nodes if not all(pairs.is_reachable(name, other) for other in addressless_nodes)
    ]:
        yield (
            f"{format_names(isolated_nodes, 4)} have no address and no via, so they cannot reach each other. "
            "If they need to, give them a via."
        )
    for address, count in Counter(address for node in network.nodes.values() for address in node.addresses).items():
        if count > 1:
            node_names = [node.name for node in network.nodes.values() if address in node.addresses]
            yield f"{format_names(node_names, 4)} have the same address, {address}. Only one of them can listen there."


def _lint_channels(pairs: ChannelPairs) -> Iterator[str]:
    for node, name in pairs.unmatched:
        yield f"The channel {name} on {node} has no peer, and stays unused until a node defines its sending end."
    for node_config in pairs.nodes.values():
        if node_config.declared_xmitqs:
            used_xmitqs = {
                pairs.get_channel_spec(direction, node_config.name).xmitq
                for direction in pairs.iter_directions(node_config.name)
            }
            for name in node_config.declared_xmitqs:
                if name not in used_xmitqs:
                    yield f"No channel serves the transmission queue {name} on {node_config.name}."


def _lint_routes(network: Network) -> Iterator[str]:
    routed_classes = {route.message_class for route in network.routes}
    if unrouted_classes := [name for name in network.classes if name not in routed_classes]:
        class_names = format_names(unrouted_classes, 4)
        yield f"No route carries {class_names}: such messages are accepted but have no destination."
    for route, count in Counter(network.routes).items():
        if count > 1:
            yield f"The route of {route.message_class} from {route.source} to {route.destination} is defined twice."
