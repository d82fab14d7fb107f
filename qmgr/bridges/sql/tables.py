"""The definitions of the outbox, the inbox and the bridges' own tables, and their DDL.

A column's `key` is its standard name, and its `name` is the one in the database, which `columns` may change.
"""

from collections.abc import Iterator
from typing import Any, Final

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.schema import CreateIndex, CreateTable
from sqlalchemy.types import TypeEngine
from xxhash import xxh32_hexdigest

from qmgr.api.limits import MAX_LABEL
from qmgr.config.sql import SqlBridge

NOTIFICATION_CHANNEL: Final = "qmgr_outbox"
MAX_ERROR_LENGTH: Final = 500

_ROW_ID: Final = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_NAME: Final = sa.String(256)
_LABEL: Final = sa.String(MAX_LABEL)
_BODY: Final = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")
_JSON: Final = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql")
_TIME: Final = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), "mysql")
_MYSQL_OPTIONS: Final[dict[str, Any]] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_collate": "utf8mb4_bin",
}
_RANDOM_KEYS: Final = {"postgresql": "gen_random_uuid()", "mysql": "(uuid())", "sqlite": "(lower(hex(randomblob(16))))"}
_CURRENT_TIMES: Final = {"postgresql": "now()", "mysql": "(utc_timestamp(6))", "sqlite": "CURRENT_TIMESTAMP"}

_NOTIFY_FUNCTION: Final = """CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql
AS 'BEGIN NOTIFY {channel}; RETURN NULL; END'"""
_NOTIFY_TRIGGER: Final = """CREATE TRIGGER qmgr_notify AFTER INSERT ON {table}
FOR EACH STATEMENT EXECUTE FUNCTION {function}()"""


def define_outbox(endpoint: SqlBridge, dialect_name: str) -> sa.Table:
    """Return the outbox table of the source `endpoint`."""
    table = _define_table(
        endpoint,
        _define_column(endpoint, "id", _ROW_ID, primary_key=True),
        _define_column(endpoint, "message_class", _NAME, nullable=False),
        _define_column(endpoint, "body", _BODY, nullable=False),
        _define_column(endpoint, "is_registration", sa.Boolean(), nullable=False, server_default=sa.false()),
        _define_column(endpoint, "recipient", _NAME),
        _define_column(endpoint, "ordering_key", _LABEL),
        _define_column(endpoint, "headers", _JSON),
        _define_column(endpoint, "properties", _JSON),
        _define_column(endpoint, "correlation_id", _LABEL),
        _define_column(endpoint, "reply_to", _LABEL),
        _define_column(endpoint, "priority", sa.SmallInteger()),
        _define_column(endpoint, "expiry", sa.Integer()),
        _define_column(endpoint, "deliver_at", _TIME),
        _define_column(
            endpoint, "dedupe_key", _LABEL, nullable=False, server_default=sa.text(_RANDOM_KEYS[dialect_name])
        ),
        _define_column(endpoint, "error", sa.String(MAX_ERROR_LENGTH)),
    )
    # The indexes keep rows that are set aside out of each read. The table's own name may be too long for a prefix.
    prefix, error = f"qmgr_{xxh32_hexdigest(endpoint.table.encode())}", table.c.error
    if dialect_name == "mysql":
        sa.Index(f"{prefix}_error", error, table.c.id)
    else:
        for suffix, condition in (("pending", error.is_(None)), ("error", error.is_not(None))):
            sa.Index(f"{prefix}_{suffix}", table.c.id, postgresql_where=condition, sqlite_where=condition)
    return table


def define_inbox(endpoint: SqlBridge, dialect_name: str) -> sa.Table:
    """Return the inbox table of the destination `endpoint`."""
    current_time = sa.text(_CURRENT_TIMES[dialect_name])
    return _define_table(
        endpoint,
        _define_column(endpoint, "id", _ROW_ID, primary_key=True),
        _define_column(endpoint, "message_id", sa.String(36), nullable=False),
        _define_column(endpoint, "message_class", _NAME),
        _define_column(endpoint, "source", _NAME),
        _define_column(endpoint, "destination", _NAME),
        _define_column(endpoint, "ordering_key", _LABEL),
        _define_column(endpoint, "dedupe_key", _LABEL),
        _define_column(endpoint, "correlation_id", _LABEL),
        _define_column(endpoint, "reply_to", _LABEL),
        _define_column(endpoint, "headers", _JSON),
        _define_column(endpoint, "properties", _JSON),
        _define_column(endpoint, "body", _BODY, nullable=False),
        _define_column(endpoint, "received_at", _TIME, nullable=False, server_default=current_time),
    )


def define_sources(schema: str | None) -> sa.Table:
    """Return `qmgr_sources`, which all sources in `schema` share. See `Ownership`."""
    return sa.Table(
        "qmgr_sources",
        sa.MetaData(schema=schema),
        sa.Column("table_name", _NAME, primary_key=True),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("publisher", sa.Text(), nullable=False),
        sa.Column("batch_count", sa.BigInteger(), nullable=False, server_default="0"),
        **_MYSQL_OPTIONS,
    )


def define_state_tables(schema: str | None) -> tuple[sa.Table, sa.Table]:
    """Return `qmgr_destinations` and `qmgr_applied`, which all destinations in `schema` share. See `AppliedIds`."""
    metadata = sa.MetaData(schema=schema)
    destinations = sa.Table(
        "qmgr_destinations",
        metadata,
        sa.Column("system_name", _NAME, primary_key=True),
        sa.Column("token", sa.String(32), nullable=False),
        sa.Column("forgotten_until", sa.String(32), nullable=False),
        sa.Column("commit_count", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("committed_at", sa.BigInteger(), nullable=False, server_default="0"),
        **_MYSQL_OPTIONS,
    )
    applied = sa.Table(
        "qmgr_applied",
        metadata,
        sa.Column("system_name", _NAME, primary_key=True),
        sa.Column("batch_id", sa.String(32), primary_key=True),
        sa.Column("mask", sa.String(256), nullable=False),
        sa.Column("applied_at", sa.BigInteger(), nullable=False),
        **_MYSQL_OPTIONS,
    )
    return destinations, applied


def iter_ddl(endpoint: SqlBridge, dialect_name: str) -> Iterator[str]:
    """Yield the statements that create the tables of `endpoint`. `dialect_name` is postgresql, mysql or sqlite."""
    # With another parameter style, a percent sign in a name would be doubled for the driver.
    dialect = sa.make_url(f"{dialect_name}://").get_dialect()(paramstyle="named")  # type: ignore[call-arg]
    is_source = endpoint.direction == "source"
    table = (define_outbox if is_source else define_inbox)(endpoint, dialect_name)
    statements: list[sa.schema.ExecutableDDLElement] = [CreateTable(table)]
    statements += map(CreateIndex, sorted(table.indexes, key=lambda index: str(index.name)))
    shared_tables = [define_sources(endpoint.schema)] if is_source else define_state_tables(endpoint.schema)
    statements += [CreateTable(other, if_not_exists=True) for other in shared_tables]
    for statement in statements:
        yield str(statement.compile(dialect=dialect)).strip().replace(", \n", ",\n")
    if is_source and dialect_name == "postgresql":
        format_table = dialect.identifier_preparer.format_table
        function = format_table(sa.table("qmgr_notify", schema=endpoint.schema))
        yield _NOTIFY_FUNCTION.format(function=function, channel=NOTIFICATION_CHANNEL)
        yield _NOTIFY_TRIGGER.format(function=function, table=format_table(table))


def _define_table(endpoint: SqlBridge, *columns: sa.Column[Any]) -> sa.Table:
    metadata = sa.MetaData(schema=endpoint.schema)
    return sa.Table(endpoint.table, metadata, *columns, quote=True, sqlite_autoincrement=True, **_MYSQL_OPTIONS)


def _define_column(endpoint: SqlBridge, key: str, column_type: TypeEngine[Any], **options: Any) -> sa.Column[Any]:
    name = endpoint.columns.get(key, key)
    return sa.Column(name, column_type, key=key, quote=key in endpoint.columns or None, **options)
