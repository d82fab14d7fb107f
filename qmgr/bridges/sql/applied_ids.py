"""The record of the messages that a destination has inserted, which it writes in the transaction of their rows.

`qmgr_applied` has one row for each batch, with the mask of its inserted messages. A row is forgotten once both its
insertion and the time in its id are older than the retention. `forgotten_until` is the highest id that was forgotten,
so a message above it is known exactly, whatever any clock says.

`qmgr_destinations` has the token of the process that may insert. A process writes a new token before it gets any
message, and locks and checks that row in each transaction. A process of an `ha` instance that has lost its lease
therefore inserts nothing once its successor has started. The row also counts the commits, which the node compares with
its own record to detect a database that has lost some.
"""

import secrets
from collections.abc import Collection, Mapping
from typing import Final, NamedTuple

import sqlalchemy as sa

from qmgr.api import ids
from qmgr.bridges.sql.database import Columns, Database
from qmgr.bridges.sql.requests import InboxPosition
from qmgr.bridges.sql.tables import define_state_tables
from qmgr.errors import ConfigError

#: The number of batches in one statement. Old versions of SQLite allow 999 parameters.
_CHUNK_SIZE: Final = 900


class DestinationState(NamedTuple):
    """A destination's row of `qmgr_destinations`."""

    forgotten_until: str
    position: InboxPosition


class AppliedIds:
    """The state of the destination of `system`. Batch ids are hexadecimal. Call each method in a write transaction."""

    def __init__(self, database: Database, schema: str | None, system: str) -> None:
        self._database = database
        self._connection = database.connection
        self._system = system
        self._token = secrets.token_hex(16)
        self.tables = self._destinations, self._applied = define_state_tables(schema)
        self._is_own_state = self._destinations.c.system_name == system
        self._is_own_batch = self._applied.c.system_name == system

    def claim_destination(self) -> None:
        """Create the tables if they are missing, and fence every earlier process."""
        self._database.end_stale_sessions()
        for table in self.tables:
            table.create(self._connection, checkfirst=True)
        update = self._destinations.update().where(self._is_own_state).values(token=self._token)
        if not self._connection.execute(update).rowcount:
            values = {"system_name": self._system, "token": self._token, "forgotten_until": ""}
            self._connection.execute(self._destinations.insert().values(values))

    def lock_destination(self) -> DestinationState:
        """Exclude other processes until the commit, and return the state. Raises `ConfigError` if fenced."""
        select = sa.select(self._destinations).where(self._is_own_state).with_for_update()
        row = self._connection.execute(select).one_or_none()
        if row is None or row.token != self._token:
            raise ConfigError(f"another process has started to insert the messages of {self._system}")
        return DestinationState(row.forgotten_until, InboxPosition(row.commit_count, row.committed_at))

    def read_masks(self, batch_ids: Collection[str]) -> dict[str, int]:
        """Return the mask of the inserted messages of each of `batch_ids` that has one."""
        columns = self._applied.c
        return {
            batch_id: int(mask, 16)
            for chunk in _split_chunks(batch_ids)
            for batch_id, mask in self._connection.execute(
                sa.select(columns.batch_id, columns.mask).where(self._is_own_batch, columns.batch_id.in_(chunk))
            )
        }

    def write_masks(self, masks: Mapping[str, int], stored_batch_ids: Collection[str], position: InboxPosition) -> None:
        """Store `masks` and the new `position`. `stored_batch_ids` are the batches that `read_masks` returned."""
        self._delete_batches([batch_id for batch_id in stored_batch_ids if batch_id in masks])
        columns: Columns = {
            "system_name": [self._system] * len(masks),
            "batch_id": list(masks),
            "mask": [f"{mask:x}" for mask in masks.values()],
            "applied_at": [position.committed_at] * len(masks),
        }
        self._database.insert_rows(self._applied, columns)
        update = self._destinations.update().where(self._is_own_state)
        self._connection.execute(update.values(commit_count=position.commit_count, committed_at=position.committed_at))

    def forget_batches(self, cutoff: float) -> bool:
        """Forget some of the batches from before the Unix time `cutoff`. Returns whether more may remain."""
        forgotten_until, columns = self.lock_destination().forgotten_until, self._applied.c
        cutoff_id = ids.build_batch_id(max(int(cutoff * 1000), 0), 0).hex()
        select = sa.select(columns.batch_id).where(
            self._is_own_batch, columns.batch_id < cutoff_id, columns.applied_at < int(cutoff * 1000)
        )
        batch_ids = self._connection.scalars(select.order_by(columns.batch_id).limit(10 * _CHUNK_SIZE)).all()
        if batch_ids:
            self._delete_batches(batch_ids)
            update = self._destinations.update().where(self._is_own_state)
            self._connection.execute(update.values(forgotten_until=max(forgotten_until, *batch_ids)))
        return len(batch_ids) == 10 * _CHUNK_SIZE

    def _delete_batches(self, batch_ids: Collection[str]) -> None:
        for chunk in _split_chunks(batch_ids):
            self._connection.execute(
                self._applied.delete().where(self._is_own_batch, self._applied.c.batch_id.in_(chunk))
            )


def _split_chunks(batch_ids: Collection[str]) -> list[list[str]]:
    values = list(batch_ids)
    return [values[start : start + _CHUNK_SIZE] for start in range(0, len(values), _CHUNK_SIZE)]
