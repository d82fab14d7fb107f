"""The [nodes] and [defaults] sections."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

import msgspec

from qmgr.config import names, readers
from qmgr.config.addresses import get_default_listen, read_peer_addresses
from qmgr.config.certificates import read_certificate_host, read_certificate_lifetime
from qmgr.config.ha import read_ha
from qmgr.config.model import ChannelEntry, Node, System
from qmgr.config.proxy import read_proxy_url
from qmgr.config.queues import QueueDefinitions
from qmgr.config.readers import InvalidKey, Key
from qmgr.config.secrets import read_secret
from qmgr_channels.envelope import MAX_BODY
from qmgr_channels.spec import ChannelSettings, ChannelType


def _check_channel_name(name: str) -> str:
    # A derived name may be as long as two nodes' names.
    origin, separator, destination = name.partition(names.CHANNEL_SEPARATOR)
    for part in (origin, destination) if separator and origin and destination else (name,):
        names.check_name(part)
    return name


SETTING_FIELDS: Final[readers.Fields] = {
    "heartbeat": readers.read_duration,
    "retry_min": readers.read_duration,
    "retry_max": readers.read_duration,
    "retry_limit": readers.create_optional_reader(readers.create_integer_reader(0)),
    "disconnect_after": readers.read_duration,
    "message_retry": readers.read_duration,
    "max_rate": readers.create_optional_reader(readers.read_rate),
    "compression": readers.create_choice_reader("auto", "on", "off"),
}
CHANNEL_FIELDS: Final[readers.Fields] = {
    "type": lambda value: ChannelType(readers.create_choice_reader(*ChannelType)(value)),
    "peer": readers.read_text,
    "address": read_peer_addresses,
    "xmitq": lambda value: names.check_queue_name(readers.read_text(value)),
    "description": readers.read_text,
    **SETTING_FIELDS,
}
NODE_DEFAULT_FIELDS: Final[readers.Fields] = {
    "listen": readers.read_address,
    "http": readers.create_optional_reader(readers.read_address),
    "client_listen": readers.create_optional_reader(readers.read_address),
    "data": readers.read_path,
    "tls_dir": readers.read_path,
    "tls_hosts": readers.create_list_reader(read_certificate_host),
    "certificate_lifetime": read_certificate_lifetime,
    "via": readers.create_optional_reader(readers.read_text),
    "proxy": readers.create_optional_reader(read_proxy_url),
    "proxy_credentials": readers.create_optional_reader(read_secret),
    "no_proxy": readers.create_list_reader(readers.read_text),
    "max_bytes": readers.create_optional_reader(readers.create_size_reader(1 << 20)),
    "max_active_channels": readers.create_integer_reader(1, 1_000_000),
    "max_message_size": readers.create_size_reader(1, MAX_BODY),
    "history": readers.read_duration,
    "history_bytes": readers.create_size_reader(0),
    "rollback_after": readers.read_duration,
    "group": readers.create_optional_reader(readers.read_name),
}
NODE_FIELDS: Final[readers.Fields] = {
    "address": read_peer_addresses,
    **NODE_DEFAULT_FIELDS,
    "queues": readers.read_any_table,
    "channels": readers.read_any_table,
    "ha": readers.read_any_table,
}


def get_default_data_dir(node: str) -> str:
    """Return a node's default data directory, relative to the network file."""
    return f"var/{node}"


def get_default_tls_dir(node: str) -> str:
    """Return a node's default TLS directory, relative to the network file."""
    return f"tls/{node}"


def read_defaults(value: object) -> tuple[dict[str, Any], ChannelSettings]:
    """Return the node defaults and the channel defaults of the [defaults] table `value`."""
    section = readers.read_table(
        value, ("defaults",), {"node": readers.read_any_table, "channel": readers.read_any_table}
    )
    key = ("defaults", "channel")
    channel = _merge_settings(
        ChannelSettings(), readers.read_table(section.get("channel", {}), key, SETTING_FIELDS), key
    )
    return readers.read_table(section.get("node", {}), ("defaults", "node"), NODE_DEFAULT_FIELDS), channel


def read_nodes(
    section: dict[str, Any],
    defaults: dict[str, Any],
    channel_defaults: ChannelSettings,
    systems: Mapping[str, System],
    base_directory: Path,
) -> dict[str, Node]:
    """Return the nodes of the [nodes] table `section`, with defaults applied. Raises `InvalidKey`."""
    node_tables = {
        name: readers.read_table(raw_table, key, NODE_FIELDS)
        for name, raw_table, key in readers.iter_named_tables(section, ("nodes",), names.check_node_name)
    }
    queues = QueueDefinitions({name: values.pop("queues", {}) for name, values in node_tables.items()}, systems)
    _exempt_hub_from_default_via(defaults.get("via"), node_tables)
    nodes = {}
    for name, node_table in node_tables.items():
        values = defaults | node_table
        for peer in values.get("no_proxy", ()):
            table_key = ("nodes", name) if "no_proxy" in node_table else ("defaults", "node")
            readers.require_known("node", peer, node_tables, (*table_key, "no_proxy"))
        if "ha" in values:
            values["ha"], instance_values = read_ha(values["ha"], ("nodes", name, "ha"))
            values |= instance_values
        channels = _read_channels(values.pop("channels", {}), name, channel_defaults)
        addresses = values.pop("address", ())
        nodes[name] = Node(
            name=name,
            addresses=addresses,
            listen=values.pop("listen", None) or get_default_listen(addresses, has_standby="ha" in values),
            data=base_directory / values.pop("data", get_default_data_dir(name)),
            tls_dir=base_directory / values.pop("tls_dir", get_default_tls_dir(name)),
            queues=queues.local[name],
            aliases=queues.aliases[name],
            declared_xmitqs=tuple(queues.transmission[name]),
            channels=channels,
            **values,
        )
    return nodes


def _exempt_hub_from_default_via(hub: str | None, node_tables: dict[str, dict[str, Any]]) -> None:
    """A default `via` applies neither to the hub itself nor to the nodes on the hub's own `via` chain."""
    if hub is not None:
        readers.require_known("node", hub, node_tables, ("defaults", "node", "via"))
    visited_nodes = set()
    while hub in node_tables and hub not in visited_nodes:
        visited_nodes.add(hub)
        hub = node_tables[hub].setdefault("via", None)


def _read_channels(section: dict[str, Any], node: str, defaults: ChannelSettings) -> dict[str, ChannelEntry]:
    entries = {}
    for name, raw_table, key in readers.iter_named_tables(section, ("nodes", node, "channels"), _check_channel_name):
        values = readers.read_table(raw_table, key, CHANNEL_FIELDS)
        changes = {setting: values.pop(setting) for setting in SETTING_FIELDS if setting in values}
        settings = _merge_settings(defaults, changes, key)
        values["addresses"] = values.pop("address", ())
        entries[name] = ChannelEntry(name=name, settings=settings, explicit_settings=frozenset(changes), **values)
    return entries


def _merge_settings(base: ChannelSettings, changes: dict[str, Any], key: Key) -> ChannelSettings:
    retry_min, retry_max = changes.get("retry_min", base.retry_min), changes.get("retry_max", base.retry_max)
    if retry_min > retry_max:
        if "retry_min" in changes and "retry_max" in changes:
            raise InvalidKey(
                (*key, "retry_min"), f"retry_min={retry_min:g}s is longer than retry_max={retry_max:g}s. Swap them."
            )
        # An explicit bound overrides an inherited one.
        changes = changes | dict.fromkeys(
            ("retry_min", "retry_max"), retry_min if "retry_min" in changes else retry_max
        )
    return msgspec.structs.replace(base, **changes)
