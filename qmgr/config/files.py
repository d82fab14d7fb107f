"""The [files] section: directories that feed a system's routes, and directories that drain a system's inbox."""

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Final

from qmgr.config import readers
from qmgr.config.bridges import BridgeSection, create_bridge_reader, create_source_reader
from qmgr.config.model import Bridge, Network
from qmgr.config.readers import InvalidKey
from qmgr.errors import BadRequest

_PLACEHOLDER: Final = re.compile(r"\{(\w*)\}")
#: A list of globs, alternatives in braces, a placeholder, or a regular expression's escaped dot.
_UNSUPPORTED_GLOB_SYNTAX: Final = re.compile(r"\.\w+ *[,;| ] *\*|\{[^}]*,[^}]*\}|\{(node|system)\}|\\\.")


class FileBridge(Bridge, frozen=True, kw_only=True):
    family = "files"
    #: Absolute, or relative to the network file. It may contain {node} and {system}.
    directory: str

    def resolve_directory(self, config_directory: Path, node: str, system: str) -> Path:
        """Return the directory of the bridge that runs for `system` on `node`."""
        return config_directory / fill_placeholders(self.directory, node=node, system=system)


class FileSource(FileBridge, frozen=True, kw_only=True):
    direction = "source"
    message_class: str
    pattern: str = "*"
    settle_time: float = 2.0
    #: The ordering key of each message. It may contain {filename}, {node} and {system}.
    key: str | None = None


class FileDestination(FileBridge, frozen=True, kw_only=True):
    direction = "destination"
    #: The permissions of each file, in octal.
    mode: str = "644"


def fill_placeholders(template: str, **values: str) -> str:
    """Return `template` with each {name} replaced by its value."""
    return _PLACEHOLDER.sub(lambda match: values[match[1]], template)


def _create_template_reader(read_text: Callable[[object], str], *placeholders: str) -> readers.Reader[str]:
    def read_template(value: object) -> str:
        template = read_text(value)
        for name in _PLACEHOLDER.findall(template):
            if name not in placeholders:
                choices = ", ".join(f"{{{placeholder}}}" for placeholder in placeholders)
                raise BadRequest(f"Unknown placeholder {{{name:.60}}}. Use one of {choices}.")
        return template

    return read_template


def _read_key(value: object) -> str:
    if not (key := readers.read_text(value)):
        raise BadRequest('The key is empty. Omit it, or write "{filename}" for the name of each file.')
    if key.strip().lower() in ("filename", "name"):
        raise BadRequest(f'{key!r} would be the key of every file. For each file\'s name, write "{{filename}}".')
    return key


def _read_pattern(value: object) -> str:
    pattern = readers.read_text(value)
    if not pattern.strip() or "/" in pattern or not pattern.isprintable() or len(pattern) > 255:
        raise BadRequest(
            f'Expected a pattern for names, such as "*.xml", not {pattern!r:.60}. A source reads no subdirectories.'
        )
    if _UNSUPPORTED_GLOB_SYNTAX.search(pattern):
        raise BadRequest(
            f"A pattern is one glob with *, ? and [], so the rest of {pattern!r:.60} would be matched literally. "
            "For several patterns, define a source for each."
        )
    return pattern


def _read_mode(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(0o?)?[4-7][0-7]{2}", value):
        raise BadRequest(f'Expected octal permissions in quotes, from "400" to "777", not {value!r:.60}.')
    return value[-3:]


_COMMON_FIELDS: Final[readers.Fields] = {
    "system": readers.read_name,
    "directory": _create_template_reader(readers.read_path, "node", "system"),
}
SOURCE_FIELDS: Final[readers.Fields] = {
    **_COMMON_FIELDS,
    "class": readers.read_name,
    "pattern": _read_pattern,
    "settle_time": readers.read_duration,
    "key": _create_template_reader(_read_key, "filename", "node", "system"),
}
DESTINATION_FIELDS: Final[readers.Fields] = {**_COMMON_FIELDS, "mode": _read_mode}


SECTION: Final = BridgeSection(
    "files",
    create_source_reader(FileSource, SOURCE_FIELDS, _COMMON_FIELDS),
    create_bridge_reader(FileDestination, DESTINATION_FIELDS, _COMMON_FIELDS),
)


def is_overlapping(first_path: Path, second_path: Path) -> bool:
    """Return whether two normalized paths are equal, or one contains the other."""
    return first_path.is_relative_to(second_path) or second_path.is_relative_to(first_path)


def check_directories(network: Network) -> None:
    """Raise `InvalidKey` if a bridge's directory overlaps qmgr's own files, or a source reads another bridge's files.

    Links are not resolved, because the file must be valid or invalid on every machine alike.
    """
    bridges = [bridge for bridge in network.bridges if isinstance(bridge, FileBridge)]
    if not bridges:
        return
    config_directory = _normalize_path(network.path.parent)
    private_directories = {config_directory / "tls": "the directory of the certificate authority"}
    for node in network.nodes.values():
        private_directories[_normalize_path(node.data)] = f"the data directory of {node.name}"
        private_directories[_normalize_path(node.tls_dir)] = f"the tls_dir of {node.name}"
    users_by_directory: dict[tuple[str, Path], list[tuple[FileBridge, str]]] = {}
    for bridge in bridges:
        key = ("files", f"{bridge.direction}s", bridge.name, "directory")
        for system in network.get_bridge_systems(bridge):
            node = network.nodes[system.node]
            directory = _normalize_path(bridge.resolve_directory(config_directory, node.name, system.name))
            if directory == config_directory:
                raise InvalidKey(key, f"{directory} contains the network file. Use a directory of its own.")
            # The directories of other nodes may be on other machines, so containing one of those is no overlap.
            own_paths = [path for path in map(_normalize_path, (node.data, node.tls_dir)) if directory in path.parents]
            for path in (directory, *directory.parents, *own_paths):
                if path in private_directories:
                    raise InvalidKey(
                        key, f"{directory} overlaps {path}, {private_directories[path]}. Use a directory of its own."
                    )
            users = users_by_directory.setdefault((node.name, directory), [])
            for other_bridge, other_system in users:
                if conflict := _describe_conflict(bridge, other_bridge):
                    raise InvalidKey(
                        key,
                        f"The {other_bridge.kind} {other_bridge.name} already uses {directory} for {other_system} on "
                        f"{node.name}, so {conflict}",
                    )
            users.append((bridge, system.name))


def _describe_conflict(bridge: FileBridge, other_bridge: FileBridge) -> str | None:
    """Return why two bridges, or one bridge for two members of a group, cannot share a directory, or None."""
    if bridge.direction != other_bridge.direction:
        return "the source would send the destination's files again. Give each a directory of its own."
    if not isinstance(bridge, FileSource) or not isinstance(other_bridge, FileSource):
        return None
    if bridge is other_bridge:
        return "a file could be sent from either system. Put {system} in the directory."
    if _includes_pattern(bridge.pattern, other_bridge.pattern) or _includes_pattern(
        other_bridge.pattern, bridge.pattern
    ):
        return (
            f"either source could take a file that matches {other_bridge.pattern!r} and {bridge.pattern!r}. "
            "Give each a directory of its own, or patterns that do not overlap."
        )
    return None


def _includes_pattern(pattern: str, other_pattern: str) -> bool:
    """Return whether `pattern` matches the text of `other_pattern`. A character set or a hidden name must be equal."""
    is_comparable = "[" not in other_pattern and pattern.startswith(".") == other_pattern.startswith(".")
    return pattern == other_pattern or (is_comparable and fnmatchcase(other_pattern, pattern))


def _normalize_path(path: Path) -> Path:
    return Path("/", os.path.normpath(path).lstrip("/"))
