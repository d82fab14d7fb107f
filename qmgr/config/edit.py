"""Edits of the network file.

Each keeps the comments, is validated before it is written, and returns the new network.
"""

from collections.abc import Sequence
from pathlib import Path

from qmgr.config import names
from qmgr.config.addresses import build_address_value
from qmgr.config.channel_pairs import ChannelPairs
from qmgr.config.cloning import build_route_table, clone_node
from qmgr.config.document import Document
from qmgr.config.model import Network, Route, get_class_key
from qmgr.config.writer import edit_file
from qmgr.errors import Conflict, NotFound


def add_route(path: Path, message_class: str, source: str, destination: str) -> Network:
    """Add a route to the file at `path`. Adding an existing route changes nothing."""

    def apply_change(document: Document, network: Network) -> None:
        route = _resolve_route(network, message_class, source, destination)
        if route not in network.routes:
            document.append_table("routes", build_route_table(route))

    return edit_file(path, apply_change)


def remove_route(path: Path, message_class: str, source: str, destination: str) -> Network:
    """Remove a route from the file at `path`. Raises `NotFound` if it has none."""

    def apply_change(document: Document, network: Network) -> None:
        route = _resolve_route(network, message_class, source, destination)
        if route not in network.routes:
            description = "{} from {} to {}".format(*map(names.format_name, (message_class, source, destination)))
            raise NotFound(f"There is no route of {description}. See: qmgr route list")
        _remove_routes(document, network, {route})

    return edit_file(path, apply_change)


def add_node(path: Path, name: str, like: str | None = None, addresses: Sequence[str] = ()) -> Network:
    """Add the node `name`, as a copy of the node `like` if that is given. Raises `Conflict` if it exists."""

    def apply_change(document: Document, network: Network) -> None:
        if names.check_node_name(name) in network.nodes:
            raise Conflict(f"There is already a node {name}. Choose another name.")
        if like is not None:
            network.require_node(like)
            clone_node(document, network, like, name, addresses)
        document.update_table(("nodes", name), {"address": build_address_value(addresses)})

    return edit_file(path, apply_change)


def remove_node(path: Path, name: str) -> Network:
    """Remove a node with its systems, the routes that lose an endpoint, and other nodes' channels to it.

    Raises `Conflict` if a `via`, an alias, a bridge or `managed_by` depends on it.
    """

    def apply_change(document: Document, network: Network) -> None:
        network.require_node(name)
        if dependents := _find_dependents(network, name):
            raise Conflict(f"{name} is still needed by {names.format_names(dependents, 5)}. Change that first.")
        for direction, entries in ChannelPairs(network).entries.items():
            if name in direction:
                for owner, entry in entries.items():
                    document.delete_table(("nodes", owner, "channels", entry.name))
        document.delete_table(("nodes", name))
        for system in network.systems.values():
            if system.node == name:
                document.delete_table(("systems", system.name))
        _remove_routes(
            document, network, {route for route in network.routes if _has_endpoint_only_on(network, route, name)}
        )

    return edit_file(path, apply_change)


def _resolve_route(network: Network, message_class: str, source: str, destination: str) -> Route:
    """Return the route. A class name with no company is looked up in the company of the source."""
    members = network.groups.get(source, (source,))
    companies = {network.systems[member].company for member in members if member in network.systems}
    return Route(get_class_key(companies.pop() if len(companies) == 1 else "", message_class), source, destination)


def _remove_routes(document: Document, network: Network, routes: set[Route]) -> None:
    for index, route in reversed(list(enumerate(network.routes))):
        if route in routes:
            document.remove_table("routes", index)


def _has_endpoint_only_on(network: Network, route: Route, node: str) -> bool:
    company = network.classes[route.message_class].company
    endpoints = (network.get_members(endpoint, company) for endpoint in (route.source, route.destination))
    return any(all(system.node == node for system in members) for members in endpoints)


def _find_dependents(network: Network, name: str) -> list[str]:
    dependents = ["managed_by"] if network.managed_by == name else []
    for node in network.nodes.values():
        if node.via == name:
            dependents.append(f"the via of {node.name}")
        if node.name != name:
            dependents += [
                f"the alias {alias}@{node.name}" for alias, endpoint in node.aliases.items() if endpoint.node == name
            ]
    for bridge in network.bridges:
        if all(system.node == name for system in network.get_bridge_systems(bridge)):
            dependents.append(f"the {bridge.kind} {bridge.name}")
    return dependents
