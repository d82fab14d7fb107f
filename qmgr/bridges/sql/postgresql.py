"""A session with PostgreSQL, through psycopg. Its settings last for one transaction, as a pooler requires."""

import select
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Final, cast

import psycopg
import sqlalchemy as sa
from psycopg.adapt import PyFormat
from psycopg.pq import Format
from sqlalchemy.dialects.postgresql.base import PGDialect

from qmgr.bridges.sql.database import (
    COMMON_ERROR_TYPES,
    CONNECT_TIMEOUT,
    LOCK_TIMEOUT,
    SESSION_TIMEOUT,
    Columns,
    Database,
    format_columns,
)
from qmgr.bridges.sql.tables import NOTIFICATION_CHANNEL
from qmgr.errors import ConfigError

_CONNECTION_DEFAULTS: Final = {
    "connect_timeout": CONNECT_TIMEOUT,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": SESSION_TIMEOUT * 1000,
    "target_session_attrs": "read-write",
}
# An outbox is usually empty when it is analyzed, so the planner would sort a whole backlog for each batch.
_SET_TRANSACTION_OPTIONS: Final = f"""
    SELECT set_config('application_name', %s, true),
        set_config('lock_timeout', '{LOCK_TIMEOUT}s', true),
        set_config('idle_in_transaction_session_timeout', '{SESSION_TIMEOUT}s', true),
        set_config('enable_sort', %s, true),
        set_config('jit', 'off', true),
        CASE WHEN current_setting('synchronous_commit') <> 'remote_apply'
            THEN set_config('synchronous_commit', 'on', true) END"""
_END_STALE_SESSIONS: Final = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = %s AND datname = current_database() AND usename = session_user
        AND pid <> pg_backend_pid()"""
_LIST_COLUMNS: Final = """
    SELECT attname, base_type.typname FROM pg_attribute
        JOIN pg_type AS column_type ON column_type.oid = atttypid
        JOIN pg_type AS base_type ON base_type.oid = COALESCE(NULLIF(column_type.typbasetype, 0), atttypid)
    WHERE attrelid = to_regclass(%s) AND attnum > 0"""
_BINARY_COPY_TYPES: Final = frozenset({"bytea", "text", "varchar"})
#: The SQLSTATE classes of faults of the session, the schema or the server. A trigger can raise any other code.
_SESSION_ERROR_CLASSES: Final = frozenset(
    ["08", "0A", "25", "26", "28", "2D", "3D", "3F", "40", "42", "53", "55", "57", "58", "72", "F0", "HV", "XX"]
)
#: psycopg passes a COPY statement on unchanged, so its percent signs must not be doubled.
_COPY_DIALECT: Final = PGDialect(paramstyle="named")  # type: ignore[no-untyped-call]


class PostgresqlDatabase(Database):
    """A connection to PostgreSQL 13 or later."""

    error_types = (*COMMON_ERROR_TYPES, psycopg.Error)
    poll_interval = 1.0

    def __init__(self, url: sa.URL, session_name: str) -> None:
        super().__init__(url, session_name)
        self._is_notified = False
        self._can_copy = self._can_fetch_binary = True
        # COPY would otherwise call the slower dumper of `psycopg.Binary` for each body.
        adapters = self.driver_connection.adapters
        adapters.register_dumper(None, adapters.get_dumper(bytes, PyFormat.BINARY))
        #: By the names of a table and a column, for the tables that `read_layout` has read.
        self._type_names: dict[tuple[str, str], str] = {}

    def fetch_rows(self, select: sa.Select[*tuple[Any, ...]]) -> Sequence[tuple[Any, ...]]:
        # The binary format saves encoding each body as hexadecimal, but has no loader for a type such as an enum.
        if self._can_fetch_binary:
            statement = select.compile(dialect=self.dialect)
            with self.driver_connection.cursor(binary=True) as cursor:
                cursor.execute(str(statement), statement.params)
                get_loader = cursor.adapters.get_loader
                if all(get_loader(column.type_code, Format.BINARY) for column in cursor.description):
                    return cast(list[tuple[Any, ...]], cursor.fetchall())
            self._can_fetch_binary = False
        return super().fetch_rows(select)

    def insert_rows(self, table: sa.Table, columns: Columns) -> None:
        if not self._can_copy:
            super().insert_rows(table, columns)
            return
        # The binary format saves encoding each body as hexadecimal, but converts no value to a column's type.
        type_names = [self._type_names.get((table.fullname, table.c[key].name), "") for key in columns]
        is_binary = _BINARY_COPY_TYPES.issuperset(type_names)
        statement = f"COPY {format_columns(_COPY_DIALECT, table, columns)} FROM STDIN"
        with self.driver_connection.cursor() as cursor, cursor.copy(statement + " (FORMAT binary)" * is_binary) as copy:
            if is_binary:
                copy.set_types(type_names)
            for row in zip(*columns.values(), strict=True):
                copy.write_row(row)

    def listen_for_rows(self) -> None:
        self.driver_connection.add_notify_handler(self._record_notification)
        with self.begin_transaction(is_write=False) as connection:
            connection.exec_driver_sql(f"LISTEN {NOTIFICATION_CHANNEL}")

    def wait_for_rows(self, timeout: float, stopping: threading.Event) -> bool:
        # A notification that arrived during the last read may be for a row which that read did not see.
        is_notified, self._is_notified = self._is_notified, False
        return is_notified or bool(select.select([self.driver_connection.fileno()], [], [], timeout)[0])

    def end_stale_sessions(self) -> None:
        # A session that waits for the rest of a COPY is not idle, so no timeout would release its locks.
        self.connection.exec_driver_sql(_END_STALE_SESSIONS, (self.session_name,))

    def build_value_expression(self, column: sa.Column[Any], *, is_binary: bool) -> sa.ColumnElement[Any]:
        return column if is_binary else sa.cast(column, sa.Text)

    def build_time_expression(self, column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        # psycopg would fail a whole read at `infinity` or the year 10000. JSON has ISO 8601, whatever the DateStyle.
        return sa.func.to_json(column).op("#>>")(sa.literal_column("'{}'"))

    def build_size_expression(self, value: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return sa.func.octet_length(value)

    def require_durable_commits(self, tables: Iterable[sa.Table]) -> None:
        if self.connection.exec_driver_sql("SHOW fsync").scalar() != "on":
            raise ConfigError("the database has fsync = off, so it could lose a committed row. Set fsync = on")
        for table in tables:
            persistence, needs_insert = self.connection.exec_driver_sql(
                "SELECT relpersistence, relrowsecurity OR relhasrules FROM pg_class WHERE oid = %s::regclass",
                (_COPY_DIALECT.identifier_preparer.format_table(table),),
            ).one()
            if persistence != "p":
                raise ConfigError(f"the table {table.fullname} is unlogged, so a crash would empty it. Set it LOGGED")
            # COPY ignores rules, and refuses a table with row-level security.
            self._can_copy &= not needs_insert

    def is_row_error(self, error: Exception) -> bool:
        sqlstate = getattr(error, "sqlstate", None)
        if isinstance(error, psycopg.errors.InvalidBinaryRepresentation):
            # The type of a column has changed during this session.
            return False
        return sqlstate[:2] not in _SESSION_ERROR_CLASSES if sqlstate else isinstance(error, psycopg.DataError)

    @staticmethod
    def format_driver_error(error: Exception) -> str:
        # The other fields repeat the values of a row.
        return (isinstance(error, psycopg.Error) and error.diag.message_primary) or str(error)

    def _record_notification(self, notification: psycopg.Notify) -> None:
        self._is_notified = True

    def _get_engine_options(self, url: sa.URL) -> dict[str, Any]:
        defaults = {name: value for name, value in _CONNECTION_DEFAULTS.items() if name not in url.query}
        return {
            "isolation_level": "READ COMMITTED",
            "connect_args": {**defaults, "client_encoding": "utf8", "prepare_threshold": None},
        }

    def _prepare_transaction(self, *, is_write: bool) -> None:
        self.connection.exec_driver_sql(_SET_TRANSACTION_OPTIONS, (self.session_name, "on" if is_write else "off"))

    def _normalize_column_name(self, name: str) -> str:
        return name

    def _read_columns(self, table: sa.Table) -> dict[str, bool]:
        rows = self.connection.exec_driver_sql(
            _LIST_COLUMNS, (_COPY_DIALECT.identifier_preparer.format_table(table),)
        ).all()
        self._type_names |= {(table.fullname, name): type_name for name, type_name in rows}
        return {name: type_name == "bytea" for name, type_name in rows}
