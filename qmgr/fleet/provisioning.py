"""Creates the directory in which a new node runs."""

import os
import shutil
from pathlib import Path

from qmgr.config import Network, parse_network
from qmgr.config.loading import SEARCH_PATHS
from qmgr.config.nodes import get_default_data_dir, get_default_tls_dir
from qmgr.config.pushed import relocate_node
from qmgr.config.writer import create_document
from qmgr.errors import Conflict
from qmgr.tls import authority, nodes


def check_output_directory(directory: Path) -> Path:
    """Return the absolute path of the output `directory`. Raises `Conflict` if it already exists."""
    if os.path.lexists(directory):
        raise Conflict(f"{directory} already exists, and was not changed. Specify another directory with --out.")
    return directory.absolute()


def write_node_directory(network: Network, name: str, directory: Path) -> bool:
    """Create `directory` with the config, data directory and certificate of the node `name`.

    Returns whether a certificate was issued. On an error, `directory` is removed.
    """
    path = directory / SEARCH_PATHS[0]
    node_config = build_self_contained_config(network.text, name, path)
    node = node_config.nodes[name]
    directory.mkdir(mode=0o700, parents=True)
    try:
        path.write_bytes(node_config.text.encode())
        # Commands identify the local node by the existence of its data directory.
        node.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        if network.insecure:
            return False
        node.tls_dir.mkdir(parents=True, exist_ok=True)
        has_authority = authority.has_ca(authority.get_ca_directory(network.path))
        if has_authority:
            nodes.issue_node_certificate(relocate_node(network, name, node.data, node.tls_dir), name)
        return has_authority
    except BaseException:
        shutil.rmtree(directory)
        raise


def build_self_contained_config(text: str, name: str, path: Path) -> Network:
    """Return the config `text` with the node's `data` and `tls_dir` beside `path`. Pushes preserve those settings."""
    node_config = parse_network(text, path)
    node, changes = node_config.nodes[name], {}

    def is_outside(directory: Path) -> bool:
        return not Path(os.path.normpath(directory)).is_relative_to(os.path.normpath(path.parent))

    if is_outside(node.data) or sum(other_node.data == node.data for other_node in node_config.nodes.values()) > 1:
        changes["data"] = get_default_data_dir(name)
    if is_outside(node.tls_dir):
        changes["tls_dir"] = get_default_tls_dir(name)
    if not changes:
        return node_config
    document = create_document(node_config)
    document.update_table(("nodes", name), changes)
    return parse_network(document.text, path)
