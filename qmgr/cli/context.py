"""Access to the network file and the node that the root options select."""

import os
from typing import Any, Final, TypeVar

import click

from qmgr import config
from qmgr.api.request import Request
from qmgr.cli import fleet_remote
from qmgr.client.discovery import ConnectionFactory, create_remote_factory
from qmgr.client.sync import Client, connect
from qmgr.config.loading import find_node_url

R = TypeVar("R")
_CLIENT_KEY: Final = "qmgr.client"


def _get_root_option(name: str) -> Any:
    return click.get_current_context().find_root().params[name]


def load_network() -> config.Network:
    """Load the local network file."""
    return config.load_network(config.find_config_file(_get_root_option("config")))


def load_active_network() -> config.Network:
    """Load the network file that is active on the selected node: a pushed one if it has one, or else the local one."""
    local_network = load_network()
    # It needs Unix modules, and a command that connects to a URL runs without them.
    from qmgr.config import pushed

    node_names = [name] if (name := get_explicit_node(local_network)) else list_local_nodes(local_network)
    return pushed.load_active_network(local_network, node_names[0]) if len(node_names) == 1 else local_network


def get_node_name(network: config.Network) -> str:
    """Return the node that the command acts as. Raises `QmgrError` if it is unknown or ambiguous."""
    return config.choose_node(network, _get_root_option("node"))


def get_explicit_node(network: config.Network) -> str | None:
    """Return the node named by `--node` or `QMGR_NODE`, or None if neither is set."""
    return get_node_name(network) if _get_root_option("node") or os.environ.get("QMGR_NODE") else None


def list_local_nodes(network: config.Network) -> list[str]:
    """Return the names of the nodes that have a data directory on this machine."""
    return [node.name for node in network.nodes.values() if os.path.isdir(node.data)]


def find_remote_factory() -> ConnectionFactory | None:
    """Return a factory of connections to the URL in `--config` or `QMGR_CONFIG`, or None if that is no URL."""
    url = find_node_url(_get_root_option("config"))
    return create_remote_factory(url, _get_root_option("node")) if url else None


def get_client(wait: float = 0.0) -> Client:
    """Return the command's connection to the node. The first call waits up to `wait` seconds for it to start."""
    root = click.get_current_context().find_root()
    if _CLIENT_KEY not in root.meta:
        root.call_on_close(disconnect)
    client: Client = root.meta.get(_CLIENT_KEY) or connect(
        _get_root_option("config"), _get_root_option("node"), wait=wait
    )
    root.meta[_CLIENT_KEY] = client
    return client


def disconnect() -> None:
    """Close the connection without flushing. Each command waits for the confirmations that it needs."""
    meta = click.get_current_context().meta
    if client := meta.get(_CLIENT_KEY):
        meta[_CLIENT_KEY] = None
        client.disconnect()


def call_node(request: Request[R]) -> R:
    """Send an operator's request to the local node, or to the node given by `--on`, and return the reply."""
    return fleet_remote.send_request(get_client(), request)
