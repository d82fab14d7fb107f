"""Inserts each message into an inbox table once."""

import time
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Final, NamedTuple

import sqlalchemy as sa

from qmgr.bridges.sql.applied_ids import AppliedIds
from qmgr.bridges.sql.database import Database, get_driver_error
from qmgr.bridges.sql.inbox_columns import build_columns
from qmgr.bridges.sql.requests import InboxPosition
from qmgr.bridges.sql.tables import define_inbox
from qmgr.client.message import Message
from qmgr.config.sql import SqlBridge
from qmgr.errors import Corrupt, TooLarge
from qmgr_channels import bitmap

POSSIBLE_DUPLICATE: Final = (
    "it was replayed after a restore, and is older than the ids that the database still has, so it may be a duplicate. "
    "If its row is missing, copy it with: qmgr message resend"
)


class Outcome(NamedTuple):
    """The result for some messages. Without an `error`, their rows are committed."""

    messages: list[Message]
    error: str | None = None


class InboxTable:
    """The table of one destination. The constructor fences earlier processes. It raises the errors of `Database`."""

    def __init__(self, database: Database, endpoint: SqlBridge, system: str) -> None:
        self._database = database
        self._table = define_inbox(endpoint, database.dialect.name)
        self._applied_ids = AppliedIds(database, endpoint.schema, system)
        with database.begin_transaction(is_write=True):
            self._layout = database.read_layout(self._table, endpoint, ["body"])
            self._applied_ids.claim_destination()
            #: The last commit that inserted rows.
            self.position = self._applied_ids.lock_destination().position
            database.require_durable_commits([self._table, *self._applied_ids.tables])

    def insert_messages(self, messages: list[Message]) -> Iterator[Outcome]:
        """Insert those of `messages` that have never been inserted, in order, and yield each outcome once it is final.

        If the database refuses a row, the messages are bisected until that one fails alone.
        """
        error_types: tuple[type[Exception], ...] = (UnicodeError, Corrupt, TooLarge, *self._database.error_types)
        try:
            outcomes = self._commit_messages(messages)
        except error_types as error:
            reason = self._describe_row_error(error)
            if reason is None:
                raise
            if len(messages) == 1:
                yield Outcome(messages, reason)
                return
        else:
            yield from (outcome for outcome in outcomes if outcome.messages)
            return
        middle_index = len(messages) // 2
        yield from self.insert_messages(messages[:middle_index])
        yield from self.insert_messages(messages[middle_index:])

    def forget_ids(self, cutoff: float) -> bool:
        """Forget some of the ids from before the Unix time `cutoff`. Returns whether more may remain."""
        with self._database.begin_transaction(is_write=True):
            return self._applied_ids.forget_batches(cutoff)

    def check_connection(self) -> None:
        """Raise if the connection is lost or the table is missing."""
        with self._database.begin_transaction(is_write=False) as connection:
            connection.execute(sa.select(sa.literal(1)).select_from(self._table).where(sa.false())).all()

    def _commit_messages(self, messages: list[Message]) -> list[Outcome]:
        runs = [list(run) for _, run in groupby(messages, attrgetter("received"))]
        batch_ids = [run[0].received.delivery.envelope.id.hex() for run in runs]
        applied_messages: list[Message] = []
        unknown_messages: list[Message] = []
        new_runs = []
        with self._database.begin_transaction(is_write=True):
            forgotten_until, position = self._applied_ids.lock_destination()
            stored_masks = self._applied_ids.read_masks(set(batch_ids))
            new_masks: dict[str, int] = {}
            for batch_id, run in zip(batch_ids, runs, strict=True):
                mask = new_masks.get(batch_id) or stored_masks.get(batch_id, 0)
                new_run = [message for message in run if not mask >> message.index & 1] if mask else run
                if batch_id <= forgotten_until and run[0].replayed:
                    applied_messages += [message for message in run if mask >> message.index & 1]
                    unknown_messages += new_run
                    continue
                applied_messages += run
                if new_run:
                    new_masks[batch_id] = mask | bitmap.from_indexes([message.index for message in new_run])
                    new_runs.append(new_run)
            if new_runs:
                columns = build_columns(new_runs, self._layout, self._database.max_row_size)
                self._database.insert_rows(self._table, columns)
                position = InboxPosition(position.commit_count + 1, int(time.time() * 1000))
                self._applied_ids.write_masks(new_masks, stored_masks, position)
        self.position = position
        return [Outcome(applied_messages), Outcome(unknown_messages, POSSIBLE_DUPLICATE)]

    def _describe_row_error(self, error: Exception) -> str | None:
        """Return the reason for a message's status, or None if `error` is no fault of a row."""
        if isinstance(error, UnicodeError):
            return f"its body is not UTF-8, and the column {self._table.c.body.name} holds text"
        if isinstance(error, (Corrupt, TooLarge)):
            return str(error)
        driver_error = get_driver_error(error)
        if self._database.is_row_error(driver_error):
            return f"the database refused its row: {self._database.format_driver_error(driver_error)}"
        return None
