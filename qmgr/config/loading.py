"""Reads a network file, and validates it into a `Network`."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any, Final

import xxhash

from qmgr.config import files, kafka, names, readers, sql, units
from qmgr.config.bridges import read_bridges
from qmgr.config.model import Network
from qmgr.config.nodes import read_defaults, read_nodes
from qmgr.config.reachability import check_paths
from qmgr.config.readers import InvalidKey
from qmgr.config.systems import SystemCatalog
from qmgr.errors import ConfigError

MAX_FILE_BYTES: Final = 4 << 20
BOM: Final = "\ufeff"
SEARCH_PATHS: Final = (Path("qmgr.toml"), Path("/etc/qmgr/qmgr.toml"))

_BRIDGE_SECTIONS: Final = [kafka.SECTION, files.SECTION, sql.SECTION]
TOP_FIELDS: Final[readers.Fields] = {
    "insecure": readers.read_boolean,
    "managed_by": readers.read_text,
    "nodes": readers.read_any_table,
    "systems": readers.read_any_table,
    "classes": readers.read_any_table,
    "routes": readers.read_array,
    "defaults": readers.read_any_table,
    **{section.family: readers.read_any_table for section in _BRIDGE_SECTIONS},
}


def find_node_url(config: str | Path | None = None) -> str | None:
    """Return `config`, or else QMGR_CONFIG, if that is the URL of a node and not the path of a network file."""
    location = config or os.environ.get("QMGR_CONFIG")
    return location if isinstance(location, str) and "://" in location else None


def find_config_file(path: str | Path | None = None) -> Path:
    """Return `path`, else the file that QMGR_CONFIG names, else the first of `SEARCH_PATHS` that exists."""
    if find_node_url(path):
        raise ConfigError(
            "This command needs the network file, and -c or QMGR_CONFIG is a URL. Run it on the node's machine."
        )
    if selected_path := path or os.environ.get("QMGR_CONFIG") or next(filter(os.path.exists, SEARCH_PATHS), None):
        return Path(selected_path).absolute()
    raise ConfigError(
        f"There is no network file at ./{SEARCH_PATHS[0]} or {SEARCH_PATHS[1]}. "
        "Specify one with -c, or create one: qmgr init"
    )


def load_network(path: str | Path) -> Network:
    """Read and validate the file at `path`. Raises `ConfigError`."""
    return parse_network(read_text(Path(path)), Path(path))


def read_text(path: Path) -> str:
    """Return the file's exact text, with its byte order mark and line endings. Raises `ConfigError`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        _check_size(len(content), path)
        return content.decode()
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist. Specify another file with -c, or create one: qmgr init") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def parse_network(text: str, path: Path) -> Network:
    """Validate `text` completely. Relative paths are resolved against the directory of `path`. Raises `ConfigError`."""
    _check_size(len(text.encode(errors="replace")), path)
    text = text.removeprefix(BOM)
    try:
        return _build_network(tomllib.loads(names.normalize_nfc(text)), text, path.absolute())
    except InvalidKey as error:
        raise ConfigError(f"{path}: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: values are nested too deeply for a network file.") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.{_format_error_line(error, text)}") from None


def get_error_line(error: Exception) -> int | None:
    """Return the zero-based line that a tomllib error refers to, if it names one."""
    position = re.search(r"\(at line (\d+), column \d+\)$", str(error))
    return int(position[1]) - 1 if position else None


def _format_error_line(error: ValueError, text: str) -> str:
    """Show the line with escapes, since the cause is often a look-alike character such as a no-break space."""
    if (index := get_error_line(error)) is None:
        return ""
    line = text.split("\n")[index].removesuffix("\r")
    # A URL may contain a password, and this text is logged.
    line = re.sub(r"://.*@", "://...@", line[:10_000], count=1)
    return f" The line is {line[:120]!r}."


def compute_digest(text: str) -> str:
    """Return a short hash of `text` that ignores its byte order mark and line endings."""
    return xxhash.xxh3_64_hexdigest(text.removeprefix(BOM).replace("\r\n", "\n").encode())[:12]


def _check_size(size: int, path: Path) -> None:
    if size > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than {units.format_size(MAX_FILE_BYTES)}, the limit for a network file.")


def _build_network(document: dict[str, Any], text: str, path: Path) -> Network:
    values = readers.read_table(document, (), TOP_FIELDS)
    if not values.get("nodes"):
        raise InvalidKey((), "The file has no nodes. Add one, as in [nodes.HQ].")
    if "managed_by" in values:
        readers.require_known("node", values["managed_by"], values["nodes"], ("managed_by",))
    node_defaults, channel_defaults = read_defaults(values.get("defaults", {}))
    catalog = SystemCatalog(values.get("systems", {}), values.get("classes", {}), values["nodes"])
    network = Network(
        path=path,
        text=text,
        digest=compute_digest(text),
        insecure=values.get("insecure", False),
        managed_by=values.get("managed_by"),
        nodes=read_nodes(values["nodes"], node_defaults, channel_defaults, catalog.systems, path.parent),
        systems=catalog.systems,
        groups={group: tuple(members) for group, members in catalog.groups.items()},
        classes=catalog.classes,
        routes=catalog.read_routes(values.get("routes", [])),
        channel_defaults=channel_defaults,
        bridges=read_bridges(_BRIDGE_SECTIONS, values, catalog),
    )
    check_paths(network)
    sql.check_tables(network)
    files.check_directories(network)
    return network


def choose_node(network: Network, name: str | None = None) -> str:
    """Return `name`, else QMGR_NODE, else the only node, or the only one whose data directory exists.

    Raises `ConfigError` if that is unknown or ambiguous.
    """
    if name := name or os.environ.get("QMGR_NODE"):
        if (name := names.normalize_nfc(name)) not in network.nodes:
            raise ConfigError(names.format_unknown_name("node", name, network.nodes, f" in {network.path}"))
        return name
    local_nodes = [node.name for node in network.nodes.values() if len(network.nodes) == 1 or os.path.isdir(node.data)]
    if len(local_nodes) != 1:
        choices = names.format_names(local_nodes or network.nodes)
        raise ConfigError(f"{network.path} has several nodes: {choices}. Choose one with -n NODE or QMGR_NODE.")
    return local_nodes[0]
