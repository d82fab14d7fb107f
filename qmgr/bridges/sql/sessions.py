"""Keeps a bridge connected to its database, and reports why it is not."""

import importlib
import time
from collections.abc import Callable
from contextlib import closing
from typing import Final

import sqlalchemy as sa
from xxhash import xxh32_hexdigest

from qmgr.bridges.context import RETRY_DELAY, BridgeContext
from qmgr.bridges.report import BridgeReport
from qmgr.bridges.sql.database import Database, get_driver_error
from qmgr.bridges.sql.urls import redact_passwords, resolve_url
from qmgr.config.sql import SYSTEM_PLACEHOLDER, SqlBridge
from qmgr.errors import ConfigError

MIN_BACKOFF: Final = RETRY_DELAY / 4
MAX_BACKOFF: Final = 5.0


def open_database(url: sa.URL, endpoint: SqlBridge, system: str) -> Database:
    """Connect to `url` for the bridge of `system`. Raises `ConfigError` with the reason."""
    database_type = _import_database_type(url.get_backend_name())
    # A server truncates the name and replaces other characters than ASCII, so it has a hash of the system.
    session_name = f"qmgr {endpoint.direction} {xxh32_hexdigest(repr((endpoint.schema, system)).encode())}"
    # A driver raises the first two for an invalid parameter in the URL.
    error_types: tuple[type[Exception], ...] = (TypeError, ValueError, *database_type.error_types)
    try:
        return database_type(url, session_name)
    except error_types as error:
        raise ConfigError(f"it cannot connect: {_describe_error(database_type, error, url)}") from None


def run_sessions(context: BridgeContext[SqlBridge], transfer_rows: Callable[[Database], None]) -> None:
    """Call `transfer_rows` with a connection until the bridge is stopped. After an error, reconnect with backoff."""
    assignment = context.assignment
    backoff = MIN_BACKOFF
    while not context.stopping.is_set():
        started_at = time.monotonic()
        try:
            # The secret may have been replaced since the last attempt.
            url = resolve_url(assignment.endpoint, assignment.system)
            # The network file's check cannot read a secret.
            if assignment.has_siblings and url == resolve_url(assignment.endpoint, SYSTEM_PLACEHOLDER):
                raise ConfigError(
                    f"each member of {assignment.endpoint.system} on this node would send the rows of one table. "
                    f"Put {SYSTEM_PLACEHOLDER} in the url's database name"
                )
            with closing(open_database(url, assignment.endpoint, assignment.system)) as database:
                try:
                    transfer_rows(database)
                except database.error_types as error:
                    raise ConfigError(f"the database failed: {_describe_error(type(database), error, url)}") from None
        except ConfigError as error:
            context.send_report(BridgeReport("retrying", str(error)))
            has_run = time.monotonic() - started_at > MAX_BACKOFF
            backoff = MIN_BACKOFF if has_run else min(2 * backoff, MAX_BACKOFF)
            context.stopping.wait(backoff)


def _import_database_type(dialect_name: str) -> type[Database]:
    try:
        module = importlib.import_module(f"qmgr.bridges.sql.{dialect_name}")
    except ImportError as error:
        raise ConfigError(f"{error.name or 'its driver'} is not installed. Install qmgr with its `sql` extra") from None
    database_type: type[Database] = getattr(module, f"{dialect_name.capitalize()}Database")
    return database_type


def _describe_error(database_type: type[Database], error: Exception, url: sa.URL) -> str:
    return " ".join(redact_passwords(database_type.format_driver_error(get_driver_error(error)), url).split())
