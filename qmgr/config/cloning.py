"""Adds a node with the queues, systems, groups, routes and channel settings of an existing one."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from qmgr.api.address import get_outbox_name
from qmgr.config.channel_pairs import ChannelPairs, Direction
from qmgr.config.document import Document
from qmgr.config.model import Network, Route
from qmgr.config.nodes import NODE_DEFAULT_FIELDS, SETTING_FIELDS


def build_route_table(route: Route) -> dict[str, str]:
    """Return the TOML table that defines `route`."""
    return {"class": route.message_class, "source": route.source, "destination": route.destination}


def clone_node(document: Document, network: Network, template: str, name: str, addresses: Sequence[str]) -> None:
    """Add the node `name` to `document` as a copy of the node `template`.

    `network` is the document as parsed, and `addresses` are those of the new node.
    """
    used_names = {*network.systems, *network.groups}
    systems: dict[str, str] = {}
    for system in network.systems.values():
        if system.node == template:
            systems[system.name] = _derive_system_name(system.name, template, name, used_names)
            used_names.add(systems[system.name])
    document.update_table(("nodes", name), _clone_node_settings(document, network, template, name, addresses))
    _clone_queues(
        document,
        template,
        name,
        systems | {get_outbox_name(old_name): get_outbox_name(new_name) for old_name, new_name in systems.items()},
    )
    _clone_channel_settings(document, network, template, name)
    for old_name, new_name in systems.items():
        document.update_table(("systems", new_name), (document.get_table(("systems", old_name)) or {}) | {"node": name})
    for route in dict.fromkeys(network.routes):
        endpoints = systems.get(route.source, route.source), systems.get(route.destination, route.destination)
        if endpoints != (route.source, route.destination):
            document.append_table("routes", build_route_table(Route(route.message_class, *endpoints)))


def _replace_name_part(text: str, old_name: str, new_name: str) -> str:
    """Replace `old_name` by `new_name` where it is not part of a longer number, so that SHOP1 does not match SHOP10."""
    return re.sub(rf"(?<![0-9]){re.escape(old_name)}(?![0-9])", lambda _: new_name, text)


def _derive_system_name(system: str, template: str, name: str, used_names: Collection[str]) -> str:
    """For SHOP7 cloned from SHOP1, shop1-pos becomes shop7-pos, till1 becomes till7, and scales scales-SHOP7."""
    replacements = [(template, name), (template.lower(), name.lower())]
    old_numbers, new_numbers = re.findall("[0-9]+", template), re.findall("[0-9]+", name)
    if old_numbers and new_numbers:
        replacements.append((old_numbers[-1], new_numbers[-1]))
    candidates = (_replace_name_part(system, old_name, new_name) for old_name, new_name in replacements)
    return next((candidate for candidate in candidates if candidate not in used_names), f"{system}-{name}")


def _clone_node_settings(
    document: Document, network: Network, template: str, name: str, addresses: Sequence[str]
) -> dict[str, Any]:
    table = document.get_table(("nodes", template)) or {}
    settings = {key: value for key, value in table.items() if key in NODE_DEFAULT_FIELDS and key != "listen"}
    for key in settings.keys() & {"data", "tls_dir", "http", "client_listen"}:
        if not isinstance(settings[key], str):
            continue
        # These are machine-specific, unless they contain the node's name or several nodes already share them.
        renamed_value = _replace_name_part(settings[key], template, name)
        sharing_count = sum(
            getattr(node, key) == getattr(network.nodes[template], key) for node in network.nodes.values()
        )
        if renamed_value != settings[key] or sharing_count > 1:
            settings[key] = renamed_value
        elif key in ("http", "client_listen"):
            settings[key] = _derive_listener_address(settings[key], addresses)
        else:
            settings[key] = None
    return settings


def _derive_listener_address(address: str, new_addresses: Sequence[str]) -> str:
    """Return `address` if every machine can bind it. Otherwise, its port on the new node's host or on loopback."""
    host, _, port = address.rpartition(":")
    if host in ("0.0.0.0", "[::]", "localhost", "[::1]") or host.startswith("127."):
        return address
    return f"{new_addresses[0].rpartition(':')[0] if new_addresses else '127.0.0.1'}:{port}"


def _clone_queues(document: Document, template: str, name: str, new_queue_names: dict[str, str]) -> None:
    for queue, table in document.get_tables(("nodes", template, "queues")).items():
        values = dict(table)
        target, _, node = values.get("target", "").partition("@")
        if target and node in ("", template):
            values["target"] = new_queue_names.get(target, target)
        if not values.get("transmission"):
            document.update_table(("nodes", name, "queues", new_queue_names.get(queue, queue)), values)


def _clone_channel_settings(document: Document, network: Network, template: str, name: str) -> None:
    """Copy settings only. Names, types and addresses are derived, since the new node has no address."""
    for direction, entries in ChannelPairs(network).entries.items():
        if template in direction and network.nodes[direction.get_other_end(template)].via != template:
            channel = Direction(*(name if endpoint == template else endpoint for endpoint in direction)).derived_name
            for owner, entry in entries.items():
                table = document.get_table(("nodes", owner, "channels", entry.name)) or {}
                if settings := {key: value for key, value in table.items() if key in SETTING_FIELDS}:
                    document.update_table(
                        ("nodes", name if owner == template else owner, "channels", channel), settings
                    )
