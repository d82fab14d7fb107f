"""The assignment that the daemon sends to a bridge's process."""

from typing import Generic, TypeVar

import msgspec

from qmgr.config import Network
from qmgr.config.model import Bridge

E_co = TypeVar("E_co", bound=Bridge, covariant=True)


class Assignment(msgspec.Struct, Generic[E_co], frozen=True):
    """One bridge: an endpoint of the network file, for one system. A change of any field restarts the process."""

    name: str
    system: str
    node: str
    data_directory: str
    tls_directory: str
    #: The network file's directory, which is the process's working directory.
    config_directory: str
    #: The names of the network's systems, excluding groups. It is empty for a destination.
    systems: frozenset[str]
    max_message_size: int
    endpoint: E_co
    #: Whether this is a source that also runs for another member of its group on this node.
    has_siblings: bool = False


def list_assignments(network: Network, node: str) -> list[Assignment[Bridge]]:
    """Return the bridges that run on `node`. An endpoint that is bound to a group has one for each member."""
    assignments = []
    for endpoint in network.bridges:
        local_systems = [system for system in network.get_bridge_systems(endpoint) if system.node == node]
        is_source = endpoint.direction == "source"
        assignments += [
            Assignment(
                name=f"{endpoint.name}/{system.name}" if endpoint.system in network.groups else endpoint.name,
                system=system.name,
                node=node,
                data_directory=str(network.nodes[node].data),
                tls_directory=str(network.nodes[node].tls_dir),
                config_directory=str(network.path.parent),
                systems=frozenset(network.systems if is_source else ()),
                max_message_size=network.nodes[node].max_message_size,
                endpoint=endpoint,
                has_siblings=is_source and len(local_systems) > 1,
            )
            for system in local_systems
        ]
    return assignments
