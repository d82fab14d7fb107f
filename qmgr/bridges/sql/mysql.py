"""A session with MariaDB or MySQL, through PyMySQL."""

from collections.abc import Collection, Iterable
from typing import Any, Final

import pymysql
import sqlalchemy as sa

from qmgr.bridges.sql.database import (
    COMMON_ERROR_TYPES,
    CONNECT_TIMEOUT,
    LOCK_TIMEOUT,
    SESSION_TIMEOUT,
    Database,
    TableLayout,
    format_ids,
)
from qmgr.config.sql import SqlBridge
from qmgr.errors import ConfigError

_CONNECTION_DEFAULTS: Final = {
    "connect_timeout": CONNECT_TIMEOUT,
    "read_timeout": SESSION_TIMEOUT,
    "write_timeout": SESSION_TIMEOUT,
}
# Without strict mode, a value that is too long is truncated. Only MariaDB runs the comment, whose second setting keeps
# a long IN list from becoming a join, which may read the whole table.
_SET_SESSION_OPTIONS: Final = f"""
    SET SESSION sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES'),
        innodb_lock_wait_timeout = {LOCK_TIMEOUT}, lock_wait_timeout = {LOCK_TIMEOUT}
        /*M! , idle_transaction_timeout = {SESSION_TIMEOUT}, in_predicate_conversion_threshold = 0 */"""
_GET_ENGINE: Final = """
    SELECT engine FROM information_schema.tables WHERE table_schema = COALESCE(%s, DATABASE()) AND table_name = %s"""
_LIST_COLUMNS: Final = """
    SELECT column_name, data_type LIKE '%%blob' OR data_type LIKE '%%binary' FROM information_schema.columns
    WHERE table_schema = COALESCE(%s, DATABASE()) AND table_name = %s"""
#: The SQLSTATE classes of invalid data, a violated constraint, a truncation, a check option, and a trigger's SIGNAL.
_ROW_ERROR_CLASSES: Final = ("22", "23", "01", "44", "45")
#: Errors of a row that have a general SQLSTATE: a value without a partition, an invalid value, a SIGNAL, and a CHECK.
_ROW_ERROR_CODES: Final = frozenset({1526, 1300, 1366, 1644, 3819})


class MysqlDatabase(Database):
    """A connection to MariaDB 10.6 or later, or to MySQL 8."""

    error_types = (*COMMON_ERROR_TYPES, pymysql.MySQLError)

    def __init__(self, url: sa.URL, session_name: str) -> None:
        super().__init__(url, session_name)
        # The server drops the connection at a larger statement. Escaping can double a body, and headers add to it.
        packet_size = self.connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()
        self.max_row_size = max(packet_size // 2 - (1 << 19), packet_size // 8)

    def read_layout(self, table: sa.Table, endpoint: SqlBridge, required_keys: Collection[str]) -> TableLayout:
        layout = super().read_layout(table, endpoint, required_keys)
        self._require_innodb(table)
        return layout

    def delete_rows(self, table: sa.Table, row_ids: Collection[int]) -> None:
        table_name = self.dialect.identifier_preparer.format_table(table)
        self.connection.exec_driver_sql(f"DELETE {table_name} FROM {self._format_id_join(table, row_ids)}")

    def update_rows(self, table: sa.Table, row_ids: Collection[int], column_key: str, value: str | None) -> None:
        column_name = self._format_column(table, column_key)
        statement = f"UPDATE {self._format_id_join(table, row_ids)} SET {column_name} = %s"
        self.connection.exec_driver_sql(statement, (value,))

    def build_size_expression(self, value: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return sa.func.length(value)

    def require_durable_commits(self, tables: Iterable[sa.Table]) -> None:
        flush_mode = self.connection.exec_driver_sql("SELECT @@innodb_flush_log_at_trx_commit").scalar()
        if flush_mode in (0, 2):
            raise ConfigError(
                f"the database has innodb_flush_log_at_trx_commit = {flush_mode}, so it could lose a committed row. "
                "Set it to 1"
            )
        for table in tables:
            self._require_innodb(table)

    def is_row_error(self, error: Exception) -> bool:
        if not isinstance(error, pymysql.MySQLError) or not error.args:
            return False
        return error.args[0] in _ROW_ERROR_CODES or (getattr(error, "sqlstate", None) or "")[:2] in _ROW_ERROR_CLASSES

    @staticmethod
    def format_driver_error(error: Exception) -> str:
        has_code = isinstance(error, pymysql.MySQLError) and len(error.args) == 2
        return f"{error.args[1]} (error {error.args[0]})" if has_code else str(error)

    def _read_columns(self, table: sa.Table) -> dict[str, bool]:
        # SQLAlchemy parses SHOW CREATE TABLE, and misreads a name with a backtick.
        rows = self.connection.exec_driver_sql(_LIST_COLUMNS, (table.schema, table.name))
        return {name: bool(is_binary) for name, is_binary in rows}

    def _require_innodb(self, table: sa.Table) -> None:
        engine = self.connection.exec_driver_sql(_GET_ENGINE, (table.schema, table.name)).scalar()
        if engine != "InnoDB":
            raise ConfigError(f"the table {table.fullname} has the engine {engine}. Transactions need InnoDB")

    def _format_id_join(self, table: sa.Table, row_ids: Collection[int]) -> str:
        """Return a join that looks up each id. An IN list may be run as a scan, which waits for uncommitted inserts."""
        return (
            f"JSON_TABLE('[{format_ids(row_ids)}]', '$[*]' COLUMNS (row_id BIGINT PATH '$')) AS qmgr_ids "
            f"STRAIGHT_JOIN {self.dialect.identifier_preparer.format_table(table)} FORCE INDEX (PRIMARY) "
            f"ON {self._format_column(table, 'id')} = qmgr_ids.row_id"
        )

    def _format_column(self, table: sa.Table, column_key: str) -> str:
        return self.dialect.identifier_preparer.format_column(table.c[column_key], use_table=True, use_schema=True)

    def _get_engine_options(self, url: sa.URL) -> dict[str, Any]:
        defaults = {name: value for name, value in _CONNECTION_DEFAULTS.items() if name not in url.query}
        return {
            # REPEATABLE READ takes gap locks, which would block the application's inserts.
            "isolation_level": "READ COMMITTED",
            "connect_args": {**defaults, "charset": "utf8mb4", "init_command": _SET_SESSION_OPTIONS},
        }

    def _prepare_transaction(self, *, is_write: bool) -> None:
        """A transaction begins with its first statement."""
