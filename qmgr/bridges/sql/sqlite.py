"""A session with a SQLite file."""

import os
import sqlite3
from collections.abc import Iterable
from operator import methodcaller
from typing import Any

import sqlalchemy as sa

from qmgr.bridges.sql.database import COMMON_ERROR_TYPES, LOCK_TIMEOUT, Columns, Database, get_driver_error
from qmgr.errors import ConfigError


class SqliteDatabase(Database):
    """A connection to an existing file. It never creates one, which would belong to the daemon's user."""

    error_types = (*COMMON_ERROR_TYPES, sqlite3.Error)

    def __init__(self, url: sa.URL, session_name: str) -> None:
        self._path = os.path.abspath(url.database or ":memory:")
        self._file_status = self._read_file_status()
        super().__init__(url, session_name)
        # SQLite stores any bytes as text. An invalid value must fail its own row, and not each read.
        self.driver_connection.text_factory = methodcaller("decode", "utf-8", "surrogateescape")
        # With a rollback journal, FULL does not sync the deletion that commits.
        # The cache holds two batches, which are each read several times. Zeroing freed pages would write them twice.
        for setting in ("synchronous = EXTRA", "foreign_keys = ON", "cache_size = -16384", "secure_delete = FAST"):
            self.driver_connection.execute(f"PRAGMA {setting}")

    def insert_rows(self, table: sa.Table, columns: Columns) -> None:
        try:
            super().insert_rows(table, columns)
        except sa.exc.OperationalError as error:
            if getattr(get_driver_error(error), "sqlite_errorcode", None) != sqlite3.SQLITE_ERROR:
                raise
            # This code stands for an invalid statement, and also for a function that fails in a CHECK or a trigger.
            # EXPLAIN compiles the statement again, and raises in the first case.
            statement, rows = self._build_insert(table, columns)
            self.connection.exec_driver_sql(f"EXPLAIN {statement}", rows[0]).all()
            raise sqlite3.DataError(str(error.orig)) from None

    def build_value_expression(self, column: sa.Column[Any], *, is_binary: bool) -> sa.ColumnElement[Any]:
        value = sa.cast(column, sa.LargeBinary)
        if self.connection.exec_driver_sql("PRAGMA encoding").scalar() == "UTF-8":
            return value
        # The cast would return UTF-16.
        return sa.case((sa.func.typeof(column) == "blob", value), else_=sa.cast(column, sa.Text))

    def build_size_expression(self, value: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        # The length of text is in characters.
        return sa.func.length(sa.cast(value, sa.LargeBinary))

    def require_durable_commits(self, tables: Iterable[sa.Table]) -> None:
        """The settings that matter belong to the connection."""

    def is_row_error(self, error: Exception) -> bool:
        return isinstance(error, (sqlite3.IntegrityError, sqlite3.DataError))

    def _get_engine_options(self, url: sa.URL) -> dict[str, Any]:
        # The default parameter style makes SQLAlchemy rewrite a name such as "%(x)s".
        return {"paramstyle": "named", "connect_args": {"isolation_level": None, "timeout": LOCK_TIMEOUT}}

    def _prepare_transaction(self, *, is_write: bool) -> None:
        if not os.path.samestat(self._file_status, self._read_file_status()):
            raise ConfigError(f"the file {self._path} was replaced")
        self.connection.exec_driver_sql("BEGIN IMMEDIATE" if is_write else "BEGIN")

    def _read_columns(self, table: sa.Table) -> dict[str, bool]:
        statement = "SELECT name, upper(type) FROM pragma_table_xinfo(?, ?)"
        rows = self.connection.exec_driver_sql(statement, (table.name, table.schema or "main"))
        return {
            name: not any(word in type_name for word in ("CHAR", "CLOB", "TEXT", "JSON")) for name, type_name in rows
        }

    def _read_file_status(self) -> os.stat_result:
        try:
            return os.stat(self._path)
        except OSError as error:
            raise ConfigError(f"the file {self._path} cannot be opened ({error.strerror})") from None
