"""A session with PostgreSQL that reconnects when necessary, and in which every statement has a timeout."""

import math
import os
import re
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final, LiteralString

import psycopg
from psycopg.conninfo import conninfo_to_dict

from qmgr.errors import ConfigError
from qmgr.ha.rows import DatabaseUnavailable
from qmgr.platform.polling import is_peer_closed

Parameters = Mapping[str, object]

#: A connection string may override these.
_DEFAULT_OPTIONS: Final = {"target_session_attrs": "read-write", "connect_timeout": "2", "application_name": "qmgr"}
#: `remote_apply` is stricter than `on`, and every other value may confirm a commit that a failover loses. The
#: keepalives end a session that a partition has cut in mid-statement, while it holds the lock on the lease's row.
_SESSION_SETTINGS: Final = """
SELECT set_config('lock_timeout', %(lock_timeout)s, false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('client_min_messages', 'warning', false),
    set_config('tcp_keepalives_idle', '4', false),
    set_config('tcp_keepalives_interval', '2', false),
    set_config('tcp_keepalives_count', '3', false),
    set_config('tcp_user_timeout', '10s', false),
    set_config('synchronous_commit',
        CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false)
"""
_WATCHDOG_INTERVAL: Final = 0.2
#: libpq ends a URL's password at the first "@" or "/". The rest becomes the host, which connection errors quote.
_UNESCAPED_URL_PATTERN: Final = re.compile(r"postgres(ql)?://[^@/]*[@/][^?@]*@")


def _parse_connection_string(connection_string: str) -> dict[str, Any]:
    """Return the options in `connection_string`. No error quotes a part of it, since that may be the password."""
    try:
        options = conninfo_to_dict(connection_string)
    except psycopg.Error:
        raise ConfigError("`ha.postgres` is not a valid libpq connection string or postgresql:// URL.") from None
    is_port_numeric = re.fullmatch(r"[\d, ]*", str(options.get("port", "")))
    if _UNESCAPED_URL_PATTERN.match(connection_string) or not is_port_numeric:
        raise ConfigError(
            "`ha.postgres` has an invalid host or port. In the user, password and database name of a URL, "
            "write @ as %40 and / as %2F."
        )
    return options


class PostgresSession:
    """One connection, in which each statement is a transaction. Threads may share it, and then take turns."""

    def __init__(self, connection_string: str, timeout: float) -> None:
        """`timeout` is in seconds. Raises `ConfigError` if `connection_string` is malformed."""
        self._options: dict[str, Any] = _DEFAULT_OPTIONS | _parse_connection_string(connection_string)
        self._timeout = timeout
        self._lock = threading.Lock()
        self._connection: psycopg.Connection[tuple[Any, ...]] | None = None
        #: A duplicate of the connection's socket, which the watchdog can use while libpq closes the original.
        self._socket: socket.socket | None = None
        self._deadline = math.inf
        self._warning: str | None = None
        self._closed_event = threading.Event()
        threading.Thread(target=self._enforce_deadlines, name="postgres watchdog", daemon=True).start()

    def execute(self, statement: LiteralString, parameters: Parameters | None = None) -> list[tuple[Any, ...]]:
        """Run and commit `statement`, and return its rows. Raises `DatabaseUnavailable`.

        A warning counts as a failure, because PostgreSQL only warns when it stops waiting for its synchronous standby.
        """
        with self._lock:
            try:
                return self._run_statement(self._connection or self._connect(), statement, parameters)
            except psycopg.Error as error:
                is_timed_out = time.monotonic() >= self._deadline
                self._disconnect()
                cause = f"no response for {self._timeout:g}s" if is_timed_out else str(error).strip().partition("\n")[0]
                raise DatabaseUnavailable(cause) from None
            finally:
                self._deadline = math.inf

    def discard_closed_connection(self) -> None:
        """If the server has closed the idle connection, make the next statement reconnect instead of failing.

        A session that holds the lease must not call this: that failure is its only sign of a database failover.
        """
        with self._lock:
            if self._socket and is_peer_closed(self._socket):
                self._disconnect()

    def close(self) -> None:
        """Abort the statement in progress, and disconnect. Every later statement fails."""
        self._closed_event.set()
        self._abort_statement()
        with self._lock:
            self._disconnect()

    def _run_statement(
        self, connection: psycopg.Connection[tuple[Any, ...]], statement: LiteralString, parameters: Parameters | None
    ) -> list[tuple[Any, ...]]:
        self._warning, self._deadline = None, time.monotonic() + self._timeout
        cursor = connection.execute(statement, parameters, binary=parameters is not None)
        if self._warning:
            raise psycopg.OperationalError(self._warning)
        return cursor.fetchall() if cursor.description else []

    def _connect(self) -> psycopg.Connection[tuple[Any, ...]]:
        if self._closed_event.is_set():
            raise psycopg.OperationalError("the session is closed")
        connection = self._connection = psycopg.connect(autocommit=True, **self._options)
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        connection.add_notice_handler(self._record_warning)
        self._run_statement(connection, _SESSION_SETTINGS, {"lock_timeout": f"{self._timeout * 500:.0f}ms"})
        return connection

    def _record_warning(self, notice: psycopg.errors.Diagnostic) -> None:
        self._warning = notice.message_primary

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        if self._socket:
            self._socket.close()
        self._connection = self._socket = None

    def _enforce_deadlines(self) -> None:
        while not self._closed_event.wait(_WATCHDOG_INTERVAL):
            if time.monotonic() >= self._deadline:
                self._abort_statement()

    def _abort_statement(self) -> None:
        if connection_socket := self._socket:
            with suppress(OSError):
                connection_socket.shutdown(socket.SHUT_RDWR)
