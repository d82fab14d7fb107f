"""The configs of the simulated networks. Each node X has a system with the inbox `atX`, and a queue SMALL."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from qmgr import config
from qmgr.config.model import Network

SMALL = "SMALL"
HEARTBEAT = 2.0
RETRY_MAX = 2.0
DISCONNECT_AFTER = 3.0
LONG_HISTORY = 86400


class Topology(NamedTuple):
    """The nodes of a network, one letter each, and how they connect."""

    #: The names of the nodes that have an address, and of those that have none.
    reachable: str
    unreachable: str = ""
    hub: str | None = None
    #: The types of the two ends of A.TO.B, where they are not the derived ones.
    channel_types: tuple[str, str] | None = None


TOPOLOGIES = {
    "sender-receiver": Topology("AB"),
    "server-requester": Topology("A", "B"),
    "server-receiver": Topology("B", "A", channel_types=("server", "receiver")),
    "sender-requester": Topology("AB", channel_types=("sender", "requester")),
    "hop": Topology("ABH", hub="H"),
    "hop-behind-nat": Topology("H", "AB", hub="H"),
}


class ConfigOptions(NamedTuple):
    """The parameters from which `create_config` generates a config."""

    topology: str = "sender-receiver"
    #: In seconds.
    history: int = LONG_HISTORY
    history_bytes: int = 1 << 30
    max_bytes: int = 4 << 20
    max_depth: int = 3

    def get_route(self, origin, destination):
        """Return the nodes on the route from `origin` to `destination`, including both."""
        hub = TOPOLOGIES[self.topology].hub
        return list(dict.fromkeys([origin, hub or origin, destination]))


def get_inbox_name(node):
    return f"at{node}"


def get_address(node):
    return f"{node.lower()}.invalid:1414"


@cache
def create_config(config_options) -> Network:
    """Generate and parse the config that `config_options` describes."""
    topology = TOPOLOGIES[config_options.topology]
    text = f"""
        insecure = true
        [defaults.channel]
        heartbeat = "{HEARTBEAT:g}s"
        retry_max = "{RETRY_MAX:g}s"
        disconnect_after = "{DISCONNECT_AFTER:g}s"
        message_retry = "500ms"
        [defaults.node]
        history = "{config_options.history}s"
        history_bytes = {config_options.history_bytes}
        max_bytes = {config_options.max_bytes}
        via = "{topology.hub or "none"}"
        [classes.news]
        [[routes]]
        class = "news"
        source = "atA"
        destination = "everyone"
        [classes.price]
        [systems.tillA]
        node = "A"
        [[routes]]
        class = "price"
        source = "atA"
        destination = "atB"
        [[routes]]
        class = "price"
        source = "tillA"
        destination = "atB"
    """
    for node in sorted(topology.reachable + topology.unreachable):
        text += f"""
            [nodes.{node}]
            {f'address = "{get_address(node)}"' if node in topology.reachable else ""}
            queues.{get_inbox_name(node)} = {{ max_attempts = 1000 }}
            queues.{SMALL} = {{ max_attempts = 1000, max_depth = {config_options.max_depth} }}
            [systems.{get_inbox_name(node)}]
            node = "{node}"
            groups = ["everyone"]
        """
    for node, channel_type in zip("AB", topology.channel_types or (), strict=False):
        text += f'[nodes.{node}.channels."A.TO.B"]\ntype = "{channel_type}"\n'
    return config.parse_network(text, Path("/simulated/qmgr.toml"))
