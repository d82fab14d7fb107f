"""One session with a database. A subclass for each kind of database has what SQLAlchemy does not abstract."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Final, NamedTuple

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from qmgr.config.sql import SqlBridge
from qmgr.errors import ConfigError

#: Seconds after which a wait for a lock fails, so that the bridge can report it.
LOCK_TIMEOUT: Final = 5
CONNECT_TIMEOUT: Final = 8
#: Seconds after which the server ends a transaction of a process that hangs, and the process gives up on a server.
SESSION_TIMEOUT: Final = 30

#: Rows to insert, as the values of each column by its key. At least one column has a value that is not None.
Columns = Mapping[str, Sequence[Any]]


class TableLayout(NamedTuple):
    """The standard columns that a table has in the database."""

    column_keys: tuple[str, ...]
    is_body_binary: bool


class Database(ABC):
    """A connection. Its methods raise `ConfigError`, or one of `error_types`."""

    #: The exceptions of SQLAlchemy and of the driver.
    error_types: ClassVar[tuple[type[Exception], ...]]
    #: The default seconds between reads of an empty outbox.
    poll_interval: ClassVar[float] = 0.1
    #: The size in bytes of the largest row that can be inserted.
    max_row_size = 1 << 29

    def __init__(self, url: sa.URL, session_name: str) -> None:
        """Connect to `url`. `session_name` identifies the bridge to the server."""
        self.session_name = session_name
        # Statements contain row ids, so a cache of compiled statements would only grow.
        self._engine = sa.create_engine(
            url, poolclass=sa.NullPool, hide_parameters=True, query_cache_size=0, **self._get_engine_options(url)
        )
        self.connection = self._engine.connect()
        self.dialect = self.connection.dialect
        self.driver_connection: Any = self.connection.connection.driver_connection

    def close(self) -> None:
        """Close the connection, which rolls back any open transaction."""
        with suppress(*self.error_types):
            self.connection.close()

    @contextmanager
    def begin_transaction(self, *, is_write: bool) -> Iterator[sa.Connection]:
        """Yield the connection in a transaction, which commits at the end of the block or rolls back on an error."""
        try:
            self._prepare_transaction(is_write=is_write)
            yield self.connection
            self.connection.commit()
        except BaseException:
            with suppress(*self.error_types):
                self.connection.rollback()
            # After a failed commit, SQLAlchemy does not pass the rollback on, and SQLite's transaction is still open.
            with suppress(*self.error_types):
                self.driver_connection.rollback()
            raise

    def read_layout(self, table: sa.Table, endpoint: SqlBridge, required_keys: Collection[str]) -> TableLayout:
        """Return the columns of `table` that exist, in a transaction.

        Raises `ConfigError` if the table is missing, or a column of `required_keys` or of `endpoint.columns`.
        """
        remedy = f"See: qmgr sql schema {endpoint.name}"
        types = {self._normalize_column_name(name): is_binary for name, is_binary in self._read_columns(table).items()}
        if not types:
            raise ConfigError(f"the table {table.fullname} does not exist. {remedy}")
        types_by_key = {
            column.key: types[name] for column in table.c if (name := self._normalize_column_name(column.name)) in types
        }
        for key in (*required_keys, *endpoint.columns):
            if key not in types_by_key:
                raise ConfigError(f"the table {table.fullname} has no column {table.c[key].name}. {remedy}")
        return TableLayout(tuple(types_by_key), types_by_key["body"])

    def fetch_rows(self, select: sa.Select[*tuple[Any, ...]]) -> Sequence[tuple[Any, ...]]:
        """Return the rows of `select` as the driver returns them, in a transaction."""
        # SQLAlchemy's conversions would fail a whole read because of one value, and its rows cost time.
        with self.connection.execute(select) as result:
            return result.cursor.fetchall()

    def insert_rows(self, table: sa.Table, columns: Columns) -> None:
        """Insert the rows of `columns` in order, in a transaction."""
        self.connection.exec_driver_sql(*self._build_insert(table, columns))

    def delete_rows(self, table: sa.Table, row_ids: Collection[int]) -> None:
        """Delete the rows with these ids, in a transaction."""
        self.connection.execute(table.delete().where(match_ids(table, row_ids)))

    def update_rows(self, table: sa.Table, row_ids: Collection[int], column_key: str, value: str | None) -> None:
        """Set one column of the rows with these ids, in a transaction."""
        self.connection.execute(table.update().where(match_ids(table, row_ids)).values({column_key: value}))

    def wait_for_rows(self, timeout: float, stopping: threading.Event) -> bool:
        """Wait for up to `timeout` seconds. Returns whether the database has notified the session of a new row."""
        stopping.wait(timeout)
        return False

    def listen_for_rows(self) -> None:  # noqa: B027
        """Make `wait_for_rows` return at each insert into an outbox, if the database can notify a session."""

    def end_stale_sessions(self) -> None:  # noqa: B027
        """End the transactions of earlier processes of this bridge, if the server's timeout may not."""

    def build_value_expression(self, column: sa.Column[Any], *, is_binary: bool) -> sa.ColumnElement[Any]:
        """Return an expression for a body or JSON column, which the driver returns as bytes or text."""
        return column

    def build_time_expression(self, column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        """Return an expression for a time column, which the driver returns as a datetime or as text."""
        return column

    @abstractmethod
    def build_size_expression(self, value: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        """Return an expression for the size in bytes of a result of `build_value_expression`."""

    @abstractmethod
    def require_durable_commits(self, tables: Iterable[sa.Table]) -> None:
        """Raise `ConfigError` unless a commit to `tables` is atomic, and synced before it returns."""

    @abstractmethod
    def is_row_error(self, error: Exception) -> bool:
        """Return whether the driver's `error`, from `insert_rows` or its commit, was caused by the values of a row."""

    @staticmethod
    def format_driver_error(error: Exception) -> str:
        """Return the text of the driver's `error`."""
        return str(error)

    @abstractmethod
    def _get_engine_options(self, url: sa.URL) -> dict[str, Any]: ...

    @abstractmethod
    def _prepare_transaction(self, *, is_write: bool) -> None: ...

    @abstractmethod
    def _read_columns(self, table: sa.Table) -> dict[str, bool]:
        """Return by name whether each column holds bytes. A missing table has no columns."""

    def _normalize_column_name(self, name: str) -> str:
        # The method of a name that SQLAlchemy must quote returns it unchanged.
        return str.lower(name)

    def _build_insert(self, table: sa.Table, columns: Columns) -> tuple[str, list[tuple[Any, ...]]]:
        # SQLAlchemy's own insert processes each parameter in Python, which costs more than the database does.
        # sqlite3 searches for an adapter of each None, so a column that has no other value becomes a literal.
        is_sqlite = self.dialect.name == "sqlite"
        null_keys = {key for key, values in columns.items() if is_sqlite and values.count(None) == len(values)}
        placeholders = ", ".join("NULL" if key in null_keys else "?" if is_sqlite else "%s" for key in columns)
        rows = list(zip(*(values for key, values in columns.items() if key not in null_keys), strict=True))
        return f"INSERT INTO {format_columns(self.dialect, table, columns)} VALUES ({placeholders})", rows


def match_ids(table: sa.Table, row_ids: Collection[int]) -> sa.ColumnElement[bool]:
    """Return the condition that a row has one of `row_ids`, which are distinct. No other id matches it."""
    first_id, last_id = min(row_ids), max(row_ids)
    # A backlog's ids are usually consecutive, and a range costs the database far less than a list.
    if last_id - first_id + 1 == len(row_ids):
        return table.c.id.between(first_id, last_id)
    # Unlike parameters, literals have no limit on their number.
    return table.c.id.bool_op("IN")(sa.literal_column(f"({format_ids(row_ids)})"))


def format_ids(row_ids: Iterable[int]) -> str:
    """Return `row_ids`, separated by commas. Raises `TypeError` for any other value than an integer."""
    return ",".join(map(int.__repr__, row_ids))


def format_columns(dialect: sa.Dialect, table: sa.Table, column_keys: Iterable[str]) -> str:
    """Return `table (column, ...)`, with the names quoted for `dialect`."""
    preparer = dialect.identifier_preparer
    return f"{preparer.format_table(table)} ({', '.join(preparer.format_column(table.c[key]) for key in column_keys)})"


def get_driver_error(error: Exception) -> Exception:
    """Return the driver's exception that `error` wraps, which has neither the statement nor its values, or `error`."""
    return error.orig if isinstance(error, DBAPIError) and isinstance(error.orig, Exception) else error


COMMON_ERROR_TYPES: Final = (SQLAlchemyError, OSError)
