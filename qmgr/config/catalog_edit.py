"""Adds and removes the classes and systems of the network file, as `qmgr.config.edit` does its routes and nodes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from qmgr.config import names
from qmgr.config.document import Document
from qmgr.config.loading import parse_network
from qmgr.config.model import Network
from qmgr.config.writer import edit_file
from qmgr.errors import ConfigError, Conflict, NotFound

EntryKind = Literal["class", "system"]


def add_class(path: Path, name: str, settings: Mapping[str, object]) -> Network:
    """Add the class `name` with the keys `settings`. Raises `Conflict` if it exists with other values for them."""
    return edit_file(path, lambda document, network: _add_table(document, network, "classes", name, settings))


def add_system(path: Path, name: str, settings: Mapping[str, object]) -> Network:
    """As `add_class`, for a system. `settings` must have its `node`."""

    def apply_change(document: Document, network: Network) -> None:
        network.require_node(str(settings["node"]))
        _add_table(document, network, "systems", name, settings)

    return edit_file(path, apply_change)


def remove_entry(path: Path, kind: EntryKind, name: str) -> Network:
    """Remove the class or system `name`. A system's node keeps its inbox for as long as that holds messages.

    Raises `NotFound` if it is unknown, and `Conflict` if a route or a bridge uses it.
    """
    section = "classes" if kind == "class" else "systems"

    def apply_change(document: Document, network: Network) -> None:
        if name not in getattr(network, section):
            raise NotFound(names.format_unknown_name(kind, name, getattr(network, section)))
        _remove_table(document, network, section, name)

    return edit_file(path, apply_change)


def _add_table(document: Document, network: Network, section: str, name: str, settings: Mapping[str, object]) -> None:
    if name not in getattr(network, section):
        document.update_table((section, name), settings)
        return
    updated_document = document.copy()
    updated_document.update_table((section, name), settings)
    if getattr(parse_network(updated_document.text, network.path), section)[name] != getattr(network, section)[name]:
        raise Conflict(f"{name} is already in [{section}], with other settings. To change them, edit {network.path}.")


def _remove_table(document: Document, network: Network, section: str, name: str) -> None:
    routes = [
        f"{route.message_class} from {route.source} to {route.destination}"
        for route in network.routes
        if name in ((route.message_class,) if section == "classes" else (route.source, route.destination))
    ]
    if routes:
        raise Conflict(f"{name} is still used by these routes: {names.format_names(routes, 5)}. Remove them first.")
    document.delete_table((section, name))
    try:
        parse_network(document.text, network.path)
    except ConfigError as error:
        raise Conflict(f"{name} is still needed. Without it, the file would be invalid: {error}") from None
