"""The [sql] section: outbox tables that feed a system's routes, and inbox tables that drain a system's inbox."""

import re
from typing import Any, Final

from qmgr.config import names, readers
from qmgr.config.bridges import BridgeSection, create_bridge_reader
from qmgr.config.model import Bridge, Network, Secret
from qmgr.config.readers import InvalidKey
from qmgr.config.secrets import read_secret
from qmgr.errors import BadRequest

#: In the database name or path of a URL, it stands for the system that the bridge runs for.
SYSTEM_PLACEHOLDER: Final = "{system}"
#: By the scheme of a URL: the name of its SQLAlchemy dialect.
DIALECT_NAMES: Final = {
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mariadb": "mysql",
    "mysql": "mysql",
    "sqlite": "sqlite",
}
SQLITE_URL_FORMS: Final = "sqlite:///FILE for a relative path, or sqlite:////DIRECTORY/FILE for an absolute one"
_SHARED_COLUMNS: Final = (
    *("id", "message_class", "body", "ordering_key", "dedupe_key"),
    *("headers", "properties", "correlation_id", "reply_to"),
)
OUTBOX_COLUMNS: Final = (*_SHARED_COLUMNS, "is_registration", "recipient", "priority", "expiry", "deliver_at", "error")
INBOX_COLUMNS: Final = (*_SHARED_COLUMNS, "message_id", "source", "destination", "received_at")
#: MariaDB's limit in characters. PostgreSQL's is 63 bytes.
_MAX_IDENTIFIER_LENGTH: Final = 64
_PASSWORD_PARAMETER: Final = re.compile(r"[?&]\w*passw(or)?d=", re.IGNORECASE)


class SqlBridge(Bridge, frozen=True, kw_only=True):
    family = "sql"
    #: A SQLAlchemy URL. Text has no password.
    url: str | Secret
    table: str
    schema: str | None = None
    #: By a column's standard name: its name in the table, if that differs.
    columns: dict[str, str] = {}


class SqlSource(SqlBridge, frozen=True, kw_only=True):
    direction = "source"
    table: str = "qmgr_outbox"
    poll_interval: float | None = None


class SqlDestination(SqlBridge, frozen=True, kw_only=True):
    direction = "destination"
    table: str = "qmgr_inbox"
    #: How long the database keeps the id of an inserted message.
    history: float = 90 * 86400.0


def _read_url(value: object) -> str | Secret:
    """No error repeats `value`, which may have a password."""
    if not isinstance(value, str):
        return read_secret(value)
    credentials = "" if value.startswith("sqlite") else value.partition("://")[2].rpartition("@")[0]
    if ":" in credentials or _PASSWORD_PARAMETER.search(value):
        raise BadRequest(
            'This file is sent to every node, so specify a URL with a password as { file = "..." } or { env = "..." }.'
        )
    scheme = re.match(r"(\w+)(\+\w+)?://", value)
    if not scheme or scheme[1].lower() not in DIALECT_NAMES:
        raise BadRequest("Expected a URL that begins with postgresql://, mariadb://, mysql:// or sqlite:///.")
    if scheme[1].lower() == "sqlite" and not re.match(r"/(?!:memory:)[^?]", value[scheme.end() :]):
        raise BadRequest(f"Expected {SQLITE_URL_FORMS}.")
    return value


def _read_identifier(value: object) -> str:
    name = readers.read_text(value)
    if not 0 < len(name) <= _MAX_IDENTIFIER_LENGTH or not name.isprintable():
        raise BadRequest(f"Invalid name {name!r:.80}: use 1 to {_MAX_IDENTIFIER_LENGTH} printable characters.")
    return name


def _create_columns_reader(standard_names: tuple[str, ...]) -> readers.Reader[dict[str, str]]:
    def read_columns(value: object) -> dict[str, str]:
        columns = {key: _read_identifier(name) for key, name in readers.read_any_table(value).items()}
        for key in columns:
            if key not in standard_names:
                raise BadRequest(names.format_unknown_name("column", key, standard_names))
        keys_by_name: dict[str, str] = {}
        for key in standard_names:
            name = columns.get(key, key)
            if (other_key := keys_by_name.setdefault(name.lower(), key)) != key:
                raise BadRequest(f"The columns {other_key} and {key} would both be named {name!r}. Rename one.")
        return columns

    return read_columns


_SHARED_FIELDS: Final[readers.Fields] = {
    "system": readers.read_name,
    "url": _read_url,
    "table": _read_identifier,
    "schema": _read_identifier,
}
SOURCE_FIELDS: Final[readers.Fields] = {
    **_SHARED_FIELDS,
    "columns": _create_columns_reader(OUTBOX_COLUMNS),
    "poll_interval": readers.read_duration,
}
DESTINATION_FIELDS: Final[readers.Fields] = {
    **_SHARED_FIELDS,
    "columns": _create_columns_reader(INBOX_COLUMNS),
    "history": readers.read_duration,
}
_REQUIRED_KEYS: Final = ("system", "url")


def check_tables(network: Network) -> None:
    """Raise `InvalidKey` if a source shares its table with another bridge on its node. Each would send its rows."""
    owners: dict[tuple[Any, ...], tuple[SqlBridge, str]] = {}
    for bridge in network.bridges:
        if not isinstance(bridge, SqlBridge):
            continue
        for system in network.get_bridge_systems(bridge):
            # A secret may have the placeholder, so each source of a group checks that when it starts.
            url = bridge.url.replace(SYSTEM_PLACEHOLDER, system.name) if isinstance(bridge.url, str) else bridge.url
            other_bridge, other_system = owners.setdefault(
                (system.node, url, bridge.schema, bridge.table), (bridge, system.name)
            )
            is_distinct = other_bridge is not bridge or (other_system != system.name and isinstance(url, str))
            if is_distinct and "source" in (bridge.direction, other_bridge.direction):
                raise InvalidKey(
                    ("sql", f"{bridge.direction}s", bridge.name, "table"),
                    f"The {other_bridge.kind} {other_bridge.name} already uses the table {bridge.table} for "
                    f"{other_system}. Give each system an outbox of its own, as with {SYSTEM_PLACEHOLDER} in the url.",
                )


SECTION: Final = BridgeSection(
    "sql",
    create_bridge_reader(SqlSource, SOURCE_FIELDS, _REQUIRED_KEYS),
    create_bridge_reader(SqlDestination, DESTINATION_FIELDS, _REQUIRED_KEYS),
)
