"""Reads and deletes the rows of an outbox table.

Transactions commit out of id order, so no position in the table is remembered. Each read takes the visible rows with
the lowest ids, and a row is deleted only by its own id.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any, Final, NamedTuple

import msgspec
import sqlalchemy as sa

from qmgr.bridges.context import escape_surrogates
from qmgr.bridges.sql.database import Database, match_ids
from qmgr.bridges.sql.ownership import Ownership
from qmgr.bridges.sql.tables import MAX_ERROR_LENGTH, define_outbox
from qmgr.config.sql import SqlBridge
from qmgr.errors import ConfigError

MAX_BATCH_ROWS: Final = 4096
MAX_BATCH_BYTES: Final = 4 << 20
#: Larger JSON in `headers` and `properties` is not read. It could not be encoded within the limit of headers.
MAX_JSON_SIZE: Final = 1 << 20
#: Begins the `error` of a row whose target another network file may allow. An oversized row is not retried, because
#: later rows with its target and key have been sent, and it would replace them.
CONFIG_ERROR_PREFIX: Final = "[config] "
_REQUIRED_KEYS: Final = ("id", "message_class", "body", "dedupe_key", "error")
_JSON_KEYS: Final = ("headers", "properties")


class OutboxRow(msgspec.Struct, gc=False):
    """The values of a row as the driver returns them. SQLite allows any type in any column."""

    id: int
    dedupe_key: Any
    message_class: Any = None
    body: Any = None
    is_registration: Any = None
    recipient: Any = None
    ordering_key: Any = None
    headers: Any = None
    properties: Any = None
    correlation_id: Any = None
    reply_to: Any = None
    priority: Any = None
    expiry: Any = None
    deliver_at: Any = None
    #: Why the row cannot be published, once that is known.
    error: str | None = None


class RowCounts(NamedTuple):
    """The fields of a `BridgeReport` that describe an outbox."""

    lag: int
    rejected: int
    rejection: str


class OutboxTable:
    """The table of the source `source_name`, which owns it unless another does. It raises the errors of `Database`."""

    def __init__(self, database: Database, endpoint: SqlBridge, max_message_size: int, source_name: str) -> None:
        self._database = database
        self._endpoint = endpoint
        self._max_message_size = max_message_size
        self._table = define_outbox(endpoint, database.dialect.name)
        self.ownership = Ownership(database, endpoint, source_name)
        with database.begin_transaction(is_write=True):
            self._load_layout()
            self.ownership.create_row()

    def read_rows(self, excluded_ids: Collection[int] = ()) -> list[OutboxRow]:
        """Return the first rows that are neither set aside nor in `excluded_ids`, in id order."""
        table, fetch_rows = self._table, self._database.fetch_rows
        with self._database.begin_transaction(is_write=False):
            select = self._select_sizes.where(~match_ids(table, excluded_ids)) if excluded_ids else self._select_sizes
            row_ids, oversized_reasons = self._choose_rows(fetch_rows(select.limit(MAX_BATCH_ROWS)))
            if oversized_reasons:
                keys = fetch_rows(self._select_keys.where(match_ids(table, oversized_reasons)))
                return [OutboxRow(row_id, key, error=oversized_reasons[row_id]) for row_id, key in keys]
            if not row_ids:
                return []
            # A column that was added meanwhile, such as `recipient`, must not be ignored.
            if self._read_column_names() != self._column_names:
                self._load_layout()
            values = fetch_rows(self._select_rows.where(match_ids(table, row_ids)))
        return sorted(starmap(OutboxRow, values), key=attrgetter("id"))

    def finish_rows(self, finished_rows: list[OutboxRow], *, has_next: bool = False) -> bool:
        """Delete `finished_rows`, except that those with an `error` are set aside.

        Returns whether the rows that were read since may be published: if `has_next`, and this source is the owner.
        Without `has_next`, it records that no batch is being published.

        MariaDB shows a row before its commit is synced, as PostgreSQL does with `synchronous_commit = off`, so a crash
        can still roll it back. A write syncs every earlier commit, and so all rows that were read.
        """
        table = self._table
        with self._database.begin_transaction(is_write=True):
            ids_by_error: defaultdict[str | None, list[int]] = defaultdict(list)
            if finished_rows:
                # An id may belong to another row by now, if the table reuses ids and the row was deleted.
                condition = match_ids(table, [row.id for row in finished_rows])
                keys: dict[int, Any] = dict(self._database.fetch_rows(self._select_keys.where(condition)))
                for row in finished_rows:
                    if row.id in keys and keys[row.id] == row.dedupe_key:
                        ids_by_error[row.error].append(row.id)
            for error, row_ids in ids_by_error.items():
                if error is None:
                    self._database.delete_rows(table, row_ids)
                else:
                    self._set_error(row_ids, escape_surrogates(error).replace("\0", "\\0")[:MAX_ERROR_LENGTH])
            if has_next:
                return self.ownership.begin_batch()
            self.ownership.end_batch()
            return False

    def clear_config_errors(self, after_id: int | None) -> int | None:
        """Let one batch of the rows with `CONFIG_ERROR_PREFIX` be read again, of those with an id above `after_id`.

        Returns the last id, or None if there was no such row.
        """
        columns = self._table.c
        select = _select_untyped(columns.id).where(
            columns.error.is_not(None), columns.error.like(f"{CONFIG_ERROR_PREFIX}%")
        )
        if after_id is not None:
            select = select.where(columns.id > after_id)
        with self._database.begin_transaction(is_write=True):
            rows = self._database.fetch_rows(select.order_by(columns.id).limit(MAX_BATCH_ROWS))
            row_ids: list[int] = [row_id for (row_id,) in rows]
            if row_ids:
                self._set_error(row_ids, None)
        return max(row_ids, default=None)

    def count_rows(self) -> RowCounts:
        """Return the numbers of rows that wait and that are set aside."""
        table = self._table
        count, is_rejected = sa.select(sa.func.count()).select_from(table), table.c.error.is_not(None)
        with self._database.begin_transaction(is_write=False) as connection:
            pending_count = connection.execute(count.where(table.c.error.is_(None))).scalar_one()
            rejected_count = connection.execute(count.where(is_rejected)).scalar_one()
            row = connection.execute(sa.select(table.c.id, table.c.error).where(is_rejected).limit(1)).first()
        if row is None:
            return RowCounts(pending_count, 0, "")
        reason = str(row[1]).rstrip(".") or f"its column {table.c.error.name} is empty text, and not NULL"
        others = f" (and {rejected_count - 1:,} more)" if rejected_count > 1 else ""
        remedy = f"Correct each such row and set its column {table.c.error.name} to NULL, or delete it."
        if reason.startswith(CONFIG_ERROR_PREFIX):
            reason = reason.removeprefix(CONFIG_ERROR_PREFIX)
            remedy = (
                "It is tried again whenever the network file changes. If the row itself is wrong, correct it and set "
                f"its column {table.c.error.name} to NULL, or delete it."
            )
        rejection = (
            f"The row of {table.fullname} with {table.c.id.name} {row[0]}{others} was set aside: "
            f"{reason}{'' if reason.endswith('?') else '.'} {remedy}"
        )
        return RowCounts(pending_count, rejected_count, escape_surrogates(rejection))

    def _load_layout(self) -> None:
        database, table = self._database, self._table
        layout = database.read_layout(table, self._endpoint, _REQUIRED_KEYS)
        self._column_names = self._read_column_names()
        values: dict[str, sa.ColumnElement[Any]] = {key: table.c[key] for key in layout.column_keys}
        for key in values.keys() & {"body", *_JSON_KEYS}:
            values[key] = database.build_value_expression(
                table.c[key], is_binary=key == "body" and layout.is_body_binary
            )
        if "deliver_at" in values:
            values["deliver_at"] = database.build_time_expression(table.c.deliver_at)
        sizes = {
            key: sa.func.coalesce(database.build_size_expression(values[key]), 0) if key in values else sa.literal(0)
            for key in ("body", *_JSON_KEYS)
        }
        pending = table.c.error.is_(None)
        self._select_sizes = (
            _select_untyped(table.c.id, sizes["body"], sizes["headers"] + sizes["properties"])
            .where(pending)
            .order_by(table.c.id)
        )
        self._select_keys = _select_untyped(table.c.id, table.c.dedupe_key)
        self._select_rows = _select_untyped(*(values.get(key, sa.null()) for key in OutboxRow.__struct_fields__[:-1]))

    def _read_column_names(self) -> list[str]:
        statement = sa.select(sa.text("*")).select_from(self._table).where(sa.false())
        with self._database.connection.execute(statement) as result:
            return list(result.keys())

    def _choose_rows(self, sizes: Iterable[Sequence[Any]]) -> tuple[list[int], dict[int, str]]:
        """Return the ids of one batch, and the reason for each row that is too large to be read."""
        row_ids: list[int] = []
        oversized_reasons = {}
        batch_size = 0
        for row_id, body_size, json_size in sizes:
            if type(row_id) is not int:
                raise ConfigError(
                    f"the column {self._table.c.id.name} of {self._table.fullname} must be an integer that increases"
                )
            if body_size > self._max_message_size:
                oversized_reasons[row_id] = (
                    f"The body has {body_size:,} bytes, and the node's max_message_size is {self._max_message_size:,}."
                )
            elif json_size > MAX_JSON_SIZE:
                oversized_reasons[row_id] = f"The headers and properties have {json_size:,} bytes. Use the body."
            else:
                batch_size += body_size + json_size
                if row_ids and batch_size > MAX_BATCH_BYTES:
                    break
                row_ids.append(row_id)
        return row_ids, oversized_reasons

    def _set_error(self, row_ids: list[int], error: str | None) -> None:
        self._database.update_rows(self._table, row_ids, "error", error)


def _select_untyped(*values: sa.ColumnElement[Any]) -> sa.Select[*tuple[Any, ...]]:
    """Select `values` without SQLAlchemy's conversions, which would fail a whole read because of one value."""
    return sa.select(
        *(sa.type_coerce(value, sa.types.NullType()).label(f"c{index}") for index, value in enumerate(values))
    )
