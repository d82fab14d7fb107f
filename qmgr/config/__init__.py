"""Finds, reads and validates the network file. `qmgr.config.edit` changes it."""

from qmgr.config.lint import list_warnings
from qmgr.config.loading import choose_node, find_config_file, load_network, parse_network
from qmgr.config.model import ChannelEntry, MessageClass, Network, Node, Queue, Route, System

__all__ = [
    "ChannelEntry",
    "MessageClass",
    "Network",
    "Node",
    "Queue",
    "Route",
    "System",
    "choose_node",
    "find_config_file",
    "list_warnings",
    "load_network",
    "parse_network",
]
