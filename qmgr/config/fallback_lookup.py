"""Finds a running node through a network file that is invalid.

The node keeps its old configuration, so an error in the new one must not prevent clients from connecting.
"""

import os
import tomllib
from pathlib import Path
from typing import Any, Final

from qmgr.api import local_socket
from qmgr.config import names
from qmgr.config.loading import BOM, get_error_line, read_text
from qmgr.config.nodes import get_default_data_dir

MAX_INVALID_LINES: Final = 10


def find_running_node(path: Path, name: str | None) -> tuple[str, Path] | None:
    """Return the name and data directory of the node that `choose_node` would select, if it has a socket."""
    document = _parse_without_invalid_lines(names.normalize_nfc(read_text(path).removeprefix(BOM)))
    name = name or os.environ.get("QMGR_NODE")
    candidates = []
    for node in [names.normalize_nfc(name)] if name else _get_table(document, "nodes"):
        data = (_get_table(document, "defaults", "node") | _get_table(document, "nodes", node)).get(
            "data", get_default_data_dir(node)
        )
        if os.path.exists((directory := path.parent / str(data)) / local_socket.NAME):
            candidates.append((node, directory))
    return candidates[0] if len(candidates) == 1 else None


def _parse_without_invalid_lines(text: str) -> dict[str, Any]:
    lines = text.split("\n")
    for _ in range(MAX_INVALID_LINES):
        try:
            return tomllib.loads("\n".join(lines))
        except (ValueError, RecursionError) as error:
            if (index := get_error_line(error)) is None:
                break
            lines[index] = ""
    return {}


def _get_table(table: Any, *path: str) -> dict[str, Any]:
    for key in path:
        if not isinstance(table := table.get(key), dict):
            return {}
    return dict(table)
