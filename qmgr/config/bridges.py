"""What the sections of all bridge families share: `sources` and `destinations`, each a table of named bridges."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from qmgr.api.bridges import Family
from qmgr.config import names, readers
from qmgr.config.model import Bridge
from qmgr.config.readers import Key
from qmgr.config.systems import SystemCatalog

#: Receives a bridge's name, its table, the table's key and the catalog. Raises `InvalidKey`.
BridgeReader = Callable[[str, object, Key, SystemCatalog], Bridge]


class BridgeSection(NamedTuple):
    """Reads the top-level table `family`."""

    family: Family
    read_source: BridgeReader
    read_destination: BridgeReader


def create_source_reader(
    source_type: Callable[..., Bridge], fields: readers.Fields, required_keys: Collection[str]
) -> BridgeReader:
    """Return the reader of a source that publishes one class. It requires `class` in addition to `required_keys`."""

    def read_source(name: str, table: object, key: Key, catalog: SystemCatalog) -> Bridge:
        values = readers.read_table(table, key, fields, (*required_keys, "class"))
        message_class = values.pop("class")
        catalog.resolve_class(message_class, values["system"], key, "system")
        return source_type(name=name, message_class=message_class, **values)

    return read_source


def create_bridge_reader(
    bridge_type: Callable[..., Bridge], fields: readers.Fields, required_keys: Collection[str]
) -> BridgeReader:
    """Return the reader of a bridge whose table has only attributes of `bridge_type`."""

    def read_bridge(name: str, table: object, key: Key, catalog: SystemCatalog) -> Bridge:
        return bridge_type(name=name, **readers.read_table(table, key, fields, required_keys))

    return read_bridge


def read_bridges(
    sections: list[BridgeSection], top_values: Mapping[str, Any], catalog: SystemCatalog
) -> tuple[Bridge, ...]:
    """Return the bridges of all `sections` in the file's top-level table `top_values`. Raises `InvalidKey`."""
    bridges = []
    destinations_by_system: dict[str, Bridge] = {}
    for family, read_source, read_destination in sections:
        bridge_readers = {"sources": read_source, "destinations": read_destination}
        fields = dict.fromkeys(bridge_readers, readers.read_any_table)
        tables = readers.read_table(top_values.get(family, {}), (family,), fields)
        for table_name, read_bridge in bridge_readers.items():
            named_tables = readers.iter_named_tables(tables.get(table_name, {}), (family, table_name), names.check_name)
            for name, raw_table, key in named_tables:
                bridge = read_bridge(name, raw_table, key, catalog)
                catalog.get_companies(bridge.system, (*key, "system"))
                if bridge.direction == "destination":
                    _reserve_inboxes(bridge, key, catalog, destinations_by_system)
                bridges.append(bridge)
    return tuple(bridges)


def _reserve_inboxes(
    destination: Bridge, key: Key, catalog: SystemCatalog, destinations_by_system: dict[str, Bridge]
) -> None:
    for system in catalog.groups.get(destination.system, [destination.system]):
        if (other_destination := destinations_by_system.setdefault(system, destination)) is not destination:
            raise readers.InvalidKey(
                (*key, "system"),
                f"The {other_destination.kind} {other_destination.name} already drains the inbox of {system}, "
                "so each would get only some of its messages. Give each destination a system of its own.",
            )
