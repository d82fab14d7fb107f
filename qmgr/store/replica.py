"""The store of a standby, which applies the log's changes without interpreting them."""

from pathlib import Path
from typing import Final, NamedTuple

import msgspec

from qmgr.errors import Corrupt, StoreFailed
from qmgr.store.commit_log import LogPosition
from qmgr.store.database import Database
from qmgr.store.journal import Change
from qmgr.store.key_value import KeyValueTable
from qmgr.store.migration import is_migration_pending
from qmgr.store.recovery import META_KEY, decode_meta, read_mirrored_value
from qmgr.store.restores import RESTORE_MARKER_KEY
from qmgr.store.snapshot import Snapshot, open_database_snapshot
from qmgr.store.store import RUNS_KEY, is_maintenance_due
from qmgr.store.trees import TREES

#: An empty file in the data directory of a standby, whose store may lack the node's latest commits.
STANDBY_FILE: Final = "standby"


class StoreHistory(NamedTuple):
    """A store's identity, and the commits that it contains."""

    node: str
    store_id: int
    position: LogPosition
    #: The last commit number of each retained run.
    last_commits: dict[int, int]

    def contains(self, position: LogPosition) -> bool:
        """Return whether the store's state is that at `position`, or follows from it."""
        return position.number <= self.last_commits.get(position.run, -1)


def read_history(snapshot: Snapshot) -> StoreHistory:
    """Return the history of the store that `snapshot` reads."""
    meta, earlier_runs = snapshot.meta, snapshot.get("notes", RUNS_KEY)
    last_commits = dict(msgspec.msgpack.decode(earlier_runs, type=list[tuple[int, int]]) if earlier_runs else [])
    position = LogPosition(meta.commit_number, meta.run_id)
    return StoreHistory(meta.node, meta.store_id, position, last_commits | {position.run: position.number})


class Replica:
    """An open store that no broker uses. The constructor locks `directory`, and raises what `Database` raises."""

    def __init__(self, directory: Path) -> None:
        self._db = Database(directory)
        self._history: StoreHistory | None = None

    @property
    def is_empty(self) -> bool:
        """Whether no node has ever committed to the store."""
        return not self._db.count_rows("state")

    @property
    def needs_migration(self) -> bool:
        """Whether the store has an earlier format, or its migration was interrupted."""
        return is_migration_pending(self._db)

    @property
    def needs_repair(self) -> bool:
        """Whether the store is known to be damaged. Repairing it would make it differ from the log."""
        return is_maintenance_due(self._db) and not self.needs_migration

    @property
    def is_restored(self) -> bool:
        """Whether `qmgr restore` wrote the store, and no node has run on it since."""
        return self._db.get_stored("notes", RESTORE_MARKER_KEY) is not None

    def get_position(self) -> LogPosition:
        """Return the position of the last applied commit. Raises `Corrupt` if the store is empty or damaged."""
        meta = decode_meta(read_mirrored_value(self._db.get_stored, META_KEY), self._db.directory)
        return LogPosition(meta.commit_number, meta.run_id)

    def get_history(self) -> StoreHistory:
        """Return the store's history. Raises `Corrupt` if the store is empty or damaged."""
        position = self.get_position()
        if self._history is None or self._history.position.run != position.run:
            self.write_checkpoint()
            with open_database_snapshot(self._db) as snapshot:
                self._history = read_history(snapshot)
        last_commits = self._history.last_commits | {position.run: position.number}
        return self._history._replace(position=position, last_commits=last_commits)

    def get_value(self, namespace: str, name: str) -> bytes | None:
        """Return the bytes that a `KeyValueTable` has stored as `name`. Raises `Corrupt` if they are damaged."""
        return KeyValueTable(self._db, namespace, bytes).get(name)

    def apply_changes(self, changes: list[Change]) -> None:
        """Apply whole commits. They are durable after `sync_changes`, and applying them twice does no harm."""
        if any(tree >= len(TREES) for tree, _, _ in changes):
            raise Corrupt("The log has changes that only a newer release can apply. Upgrade this instance.")
        for change in changes:
            self._db.write(*change)
        if self._db.is_checkpoint_overdue:
            self.write_checkpoint()

    def sync_changes(self) -> None:
        """Make the applied changes durable."""
        while self._db.needs_sync:
            self._db.begin_commit(0, checkpoint=False)
            self._db.complete_commit()

    def write_checkpoint(self) -> None:
        """Make the store file complete without its journal."""
        self._db.commit_checkpoint()

    def close(self) -> None:
        """Close the store and release its lock. Changes that are not synced are discarded."""
        self._db.close()


def reject_standby_store(directory: Path) -> None:
    """Raise `StoreFailed` if `directory` belongs to a standby. A node without `ha` must not run on it."""
    if (directory / STANDBY_FILE).exists():
        raise StoreFailed(
            f"{directory} has the store of a standby, which may lack confirmed messages. Run the node on the store of "
            f"the instance that was active last. If that is lost, delete {directory / STANDBY_FILE} to use this one."
        )
