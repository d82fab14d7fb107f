"""A file that the managing node has pushed, as it applies on one node.

The node's store keeps it. The copy in the data directory is for operators, and for commands that run without the node.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from qmgr.config.loading import parse_network
from qmgr.config.model import Network
from qmgr.errors import ConfigError
from qmgr.platform import fsutil

COPY_FILE: Final = "pushed.toml"
_HEADER: Final = "# A copy of {origin}. Edits here have no effect. It holds while the node's own file is {local}.\n"
_HEADER_PATTERN: Final = re.compile(r"# A copy of (.+)\. Edits here have no effect\. .* is (\w+)\.\n")


def parse_for_node(local_network: Network, name: str, text: str, origin: str) -> Network:
    """Return the pushed `text` as it applies to the node `name`.

    Relative paths are resolved against the node's own file, `local_network`. That file still determines the data and
    TLS directories, since clients find the socket through it.
    """
    try:
        network = parse_network(text, local_network.path)
    except ConfigError as error:
        raise ConfigError(str(error).replace(str(local_network.path), origin, 1)) from None
    if name not in network.nodes:
        raise ConfigError(f"{origin} has no node {name}.")
    local_node = local_network.nodes[name]
    return replace(relocate_node(network, name, local_node.data, local_node.tls_dir), pushed=origin)


def relocate_node(network: Network, name: str, data_directory: Path, tls_dir: Path) -> Network:
    """Return `network` with other data and TLS directories for the node `name`."""
    return replace(
        network, nodes=network.nodes | {name: replace(network.nodes[name], data=data_directory, tls_dir=tls_dir)}
    )


def load_active_network(local_network: Network, name: str) -> Network:
    """Return the configuration that the node runs with, or would if it were started now."""
    with suppress(OSError, UnicodeError, ConfigError):
        text = (local_network.nodes[name].data / COPY_FILE).read_bytes().decode()
        if (header := _HEADER_PATTERN.match(text)) and header[2] == local_network.digest:
            return parse_for_node(local_network, name, text[header.end() :], header[1])
    return local_network


def get_source_path(network: Network, name: str) -> Path:
    """Return the path of the file that has the text of a node's active configuration."""
    return network.nodes[name].data / COPY_FILE if network.pushed else network.path


def write_copy(data_directory: Path, text: str, origin: str, local_digest: str) -> None:
    """Write the pushed file `text` to the data directory, for the command line and clients to read."""
    content = _HEADER.format(origin=origin, local=local_digest) + text
    fsutil.replace_files(data_directory, {COPY_FILE: content.encode()}, lambda name: 0o666)
