"""Generates the page of settings. Names and defaults come from the parser, and descriptions from keys.toml."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

import msgspec

from qmgr.config import files, ha, kafka, loading, model, nodes, queues, sql, systems, units
from qmgr.config.readers import Fields, Reader
from qmgr.errors import BadRequest
from qmgr_channels.spec import ChannelSettings
from scripts.reference.markdown import format_table


class _Table(NamedTuple):
    title: str
    fields: Fields
    struct: type[msgspec.Struct]


def _omit_fields(fields: Fields, *names: str) -> Fields:
    return {name: reader for name, reader in fields.items() if name not in names}


_SECTIONS: Final = ("nodes", "systems", "classes", "routes", "defaults", "kafka", "files", "sql")
_TABLES: Final = {
    "top": _Table("Top level", _omit_fields(loading.TOP_FIELDS, *_SECTIONS), model.Network),
    "node": _Table("`[nodes.NAME]`", _omit_fields(nodes.NODE_FIELDS, "queues", "channels", "ha"), model.Node),
    "ha": _Table("`[nodes.NAME.ha]`", _omit_fields(ha.HA_FIELDS, "instances"), model.HighAvailability),
    "instance": _Table("`[nodes.NODE.ha.instances.NAME]`", ha.INSTANCE_FIELDS, model.Node),
    "queue": _Table("`[nodes.NODE.queues.NAME]`", queues.QUEUE_FIELDS, model.Queue),
    "channel": _Table(
        "`[nodes.NODE.channels.NAME]`", _omit_fields(nodes.CHANNEL_FIELDS, *nodes.SETTING_FIELDS), model.ChannelEntry
    ),
    "settings": _Table("`[defaults.channel]`", nodes.SETTING_FIELDS, ChannelSettings),
    "system": _Table("`[systems.NAME]`", systems.SYSTEM_FIELDS, model.System),
    "class": _Table("`[classes.NAME]`", systems.CLASS_FIELDS, model.MessageClass),
    "route": _Table("`[[routes]]`", systems.ROUTE_FIELDS, model.Route),
    "file_source": _Table("`[files.sources.NAME]`", files.SOURCE_FIELDS, files.FileSource),
    "file_destination": _Table("`[files.destinations.NAME]`", files.DESTINATION_FIELDS, files.FileDestination),
    "sql_source": _Table("`[sql.sources.NAME]`", sql.SOURCE_FIELDS, sql.SqlSource),
    "sql_destination": _Table("`[sql.destinations.NAME]`", sql.DESTINATION_FIELDS, sql.SqlDestination),
    "destination": _Table("`[kafka.destinations.NAME]`", kafka.DESTINATION_FIELDS, model.KafkaDestination),
    "source": _Table(
        "`[kafka.sources.NAME]`", _omit_fields(kafka.SOURCE_FIELDS, *kafka.DESTINATION_FIELDS), model.KafkaSource
    ),
}


def iter_paragraphs() -> Iterator[str]:
    """Yield the page's paragraphs as Markdown."""
    descriptions = tomllib.loads(Path(__file__).with_name("keys.toml").read_text(encoding="utf-8"))
    yield "# The network file's settings"
    yield "[The network file](../concepts/network-file.md) explains the value formats and how the tables relate."
    for name, (title, fields, struct) in _TABLES.items():
        key_descriptions, derived_defaults = descriptions[name]["keys"], descriptions[name].get("defaults", {})
        if mismatched_keys := key_descriptions.keys() ^ fields.keys():
            raise LookupError(
                f"[{name}.keys] in keys.toml and the parser disagree about {', '.join(sorted(mismatched_keys))}."
            )
        yield f"## {title}"
        if note := descriptions[name].get("note"):
            yield note
        defaults = {field.name: field for field in msgspec.structs.fields(struct) if not field.required}
        rows = []
        for key, reader in fields.items():
            default = _format_default(defaults[key].default, reader) if key in defaults else "required"
            rows.append([f"`{key}`", derived_defaults.get(key, default), key_descriptions[key]])
        yield format_table(["Setting", "Default", "Meaning"], rows)


def _format_default(value: Any, reader: Reader[Any]) -> str:
    """Return `value` in TOML syntax, with a unit if `reader` parses that to the same value."""
    if value in (None, "", (), msgspec.NODEFAULT):
        return "none"
    if type(value) in (int, float):
        for formatted_value in (units.format_duration(value), units.format_size(value)):
            with suppress(BadRequest):
                if reader(formatted_value) == value:
                    return f'`"{formatted_value}"`'
    return f"`{json.dumps(value)}`"
