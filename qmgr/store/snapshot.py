"""Reads a store of either format as of its last commit, without blocking the daemon that writes to it."""

import heapq
import os
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

import lmdb

from qmgr.errors import Conflict, Corrupt, NotFound, StoreFailed
from qmgr.store import checksums, recovery
from qmgr.store.checksums import BLOBS, CHECKSUM_SIZE, CHUNK_KEY, FORMAT_KEY, MIRRORED_TREES, STATE
from qmgr.store.database import Database, get_live_bytes
from qmgr.store.files import DATA_FILE, open_lmdb, open_unlocked_lmdb
from qmgr.store.journal import read_journal
from qmgr.store.progress import Progress
from qmgr.store.trees import FORMAT_1_TREES, TREES


class RawTrees(Protocol):
    """A checkpoint's rows as they are stored. A tree that is missing is empty."""

    def get(self, tree: str, key: bytes) -> bytes | None:
        """Return the stored value of `key` with its checksum, or None."""

    def iter_rows(self, tree: str, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the whole key and the value of each row whose key starts with `prefix`, in order."""


class Snapshot:
    """A read-only view of a checkpoint with its journal applied. Values are returned without their checksums."""

    def __init__(self, trees: RawTrees, path: Path, journal: bytes) -> None:
        """Apply `journal` to `trees`. `path` is for error messages. Raises `Conflict` during a migration."""
        self._trees = trees
        self.format = recovery.read_format(trees.get, path)
        self.journal = recovery.read_journal_contents(trees.get, journal, path)
        #: The tree and key of each damaged row that was read, and whether its value could be recovered.
        self.damaged_rows: dict[tuple[str, bytes], bool] = {}
        self._changes: dict[str, dict[bytes, bytes | None]] = {name: {} for name in TREES}
        for tree, key, value in self.journal.changes:
            self._changes[TREES[tree]][key] = None if value is None else bytes(value)
        if recovery.read_mirrored_value(self.get_stored, recovery.MIGRATION_KEY):
            raise Conflict(f"The store in {path} is being migrated to a new format. Start its node to finish that.")
        self.meta = recovery.decode_meta(self.get("state", recovery.META_KEY), path)

    def get_stored(self, tree: str, key: bytes) -> bytes | None:
        """Return a row's stored value, with its checksum unchecked, or None."""
        changes = self._changes[tree]
        return changes[key] if key in changes else self._trees.get(tree, key)

    def get(self, tree: str, key: bytes) -> bytes | None:
        """Return a row's value, or None if it is missing or damaged beyond recovery."""
        stored_value = self.get_stored(tree, key)
        if stored_value is None:
            return self._get_mirrored_value(TREES.index(tree), key)
        row = self._check_row(TREES.index(tree), key, stored_value)
        return row[1] if row and row[0] == key else None

    def iter_rows(self, tree: str, prefix: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """Yield rows in order, with `prefix` removed from their keys. Unrecoverable rows are skipped.

        A chunk of content is yielded unchecked, with the plain checksum that it should have in its key.
        """
        changes, tree_index = self._changes[tree], TREES.index(tree)
        unchanged_rows = (row for row in self._trees.iter_rows(tree, prefix) if row[0] not in changes)
        changed_rows = sorted(
            (key, value) for key, value in changes.items() if value is not None and key.startswith(prefix)
        )
        for key, stored_value in heapq.merge(unchanged_rows, changed_rows):
            row = self._check_row(tree_index, key, stored_value)
            if row and row[0].startswith(prefix):
                yield row[0][len(prefix) :], row[1]

    def _check_row(self, tree: int, key: bytes, stored_value: bytes) -> tuple[bytes, bytes] | None:
        """Return the row's key and value, corrected or taken from the mirror if necessary, or None if that fails."""
        if self.format == 1 or ((tree, key) == (STATE, FORMAT_KEY) and stored_value == checksums.FORMAT_VALUE):
            return key, stored_value
        if tree == BLOBS:
            checksum = checksums.get_chunk_checksum(key)
            return (key if checksum is None else key[: CHUNK_KEY.size - CHECKSUM_SIZE] + checksum), stored_value
        if checksums.is_row_intact(tree, key, stored_value):
            return key, stored_value[:-CHECKSUM_SIZE]
        corrected_row = checksums.correct_row(tree, key, stored_value)
        value = corrected_row[1][:-CHECKSUM_SIZE] if corrected_row else self._get_mirrored_value(tree, key)
        self.damaged_rows[TREES[tree], key] = value is not None
        return None if value is None else (corrected_row[0] if corrected_row else key, value)

    def _get_mirrored_value(self, tree: int, key: bytes) -> bytes | None:
        stored_value = (
            self.get_stored("mirror", checksums.get_mirror_key(tree, key)) if tree in MIRRORED_TREES else None
        )
        return checksums.strip_checksum(tree, key, stored_value) if stored_value else None


class _LmdbTrees:
    def __init__(self, env: lmdb.Environment, txn: "lmdb.Transaction[bytes]") -> None:
        self._txn = txn
        names = [name for name in TREES if name in FORMAT_1_TREES or txn.get(name.encode()) is not None]
        self.handles = {name: env.open_db(name.encode(), txn=txn, create=False) for name in names}

    def get(self, tree: str, key: bytes) -> bytes | None:
        return self._txn.get(key, None, self.handles[tree]) if tree in self.handles else None

    def iter_rows(self, tree: str, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        if tree not in self.handles:
            return
        cursor = self._txn.cursor(self.handles[tree])
        for key, stored_value in cursor if cursor.set_range(prefix) else ():
            if not key.startswith(prefix):
                return
            yield key, stored_value


class LmdbSnapshot(Snapshot):
    """A snapshot that is read through LMDB. `txn` is the last checkpoint."""

    def __init__(self, env: lmdb.Environment, txn: "lmdb.Transaction[bytes]", path: Path, journal: bytes) -> None:
        self.env = env
        self.txn = txn
        trees = _LmdbTrees(env, txn)
        self._handles = list(trees.handles.values())
        super().__init__(trees, path, journal)

    def count_rows(self) -> int:
        """Return the number of rows in the checkpoint."""
        return sum(self.txn.stat(tree)["entries"] for tree in self._handles)

    def get_size_bytes(self) -> int:
        """Return the total size of the pages that the checkpoint uses."""
        return get_live_bytes(self.txn, self._handles)

    def iter_compacted_blocks(self, block_size: int, progress: Progress) -> Generator[bytes, None, None]:
        """Yield a compacted store file that holds the checkpoint, without the journal, in blocks of `block_size`.

        Close the generator before the snapshot. Raises `Corrupt` if the checkpoint cannot be copied.
        """
        read_descriptor, write_descriptor = os.pipe()

        def copy_to_pipe() -> None:
            # Only a compacting copy works from a read transaction. A plain one would wait for the daemon's writer.
            with open(write_descriptor, "wb"):
                self.env.copyfd(write_descriptor, compact=True, txn=self.txn)

        copied_bytes, total_bytes = 0, self.get_size_bytes()
        # The pipe closes before the executor waits, which aborts a copy whose consumer has stopped reading.
        with ThreadPoolExecutor(1) as executor, open(read_descriptor, "rb") as pipe:
            future = executor.submit(copy_to_pipe)
            while block := pipe.read(block_size):
                copied_bytes += len(block)
                progress("Copying", min(copied_bytes, total_bytes), total_bytes)
                yield block
        error = future.exception()
        if error:
            raise Corrupt(f"The store cannot be copied ({error}). Stop the node, and run: qmgr verify")


def require_store_file(directory: Path) -> Path:
    """Return the path of the store file in `directory`. Raises `NotFound`, or `StoreFailed` if it is unreadable."""
    path = directory / DATA_FILE
    try:
        path.open("rb").close()
    except FileNotFoundError:
        raise NotFound(f"There is no store in {directory}. A node creates its store when it first runs.") from None
    except OSError as error:
        raise StoreFailed(f"Cannot read {path}: {error.strerror}. Run this as the node's user.") from None
    return path


@contextmanager
def open_lmdb_snapshot(env: lmdb.Environment, path: Path, journal: bytes = b"") -> Iterator[LmdbSnapshot]:
    """Open the last checkpoint of `env` with `journal` applied. An LMDB error in the block becomes `Corrupt`."""
    try:
        with env.begin() as txn:
            yield LmdbSnapshot(env, txn, path, journal)
    except lmdb.Error as error:
        raise Corrupt(f"The store in {path} cannot be read ({error}). Restore a backup.") from None


def open_database_snapshot(db: Database) -> AbstractContextManager[LmdbSnapshot]:
    """Open the last checkpoint of `db`, which this process has open. The journal is not applied."""
    return open_lmdb_snapshot(db.env, db.directory)


@contextmanager
def open_directory_snapshot(directory: Path) -> Iterator[LmdbSnapshot]:
    """Open the store in a data directory. Until the block ends, a running node cannot reuse the pages that it frees."""
    require_store_file(directory)
    with open_lmdb(directory, readonly=True) as env:
        previous_losses = None
        while True:
            with open_lmdb_snapshot(env, directory, read_journal(directory)) as snapshot:
                # A record that a running node was writing during the read looks damaged, but only once.
                if snapshot.journal.lost_commits in ([], previous_losses):
                    yield snapshot
                    return
                previous_losses = snapshot.journal.lost_commits


@contextmanager
def open_file_snapshot(path: Path) -> Iterator[LmdbSnapshot]:
    """Open a store file that no process writes to, without a journal. It may be on a read-only medium."""
    try:
        env = open_unlocked_lmdb(path, readonly=True)
    except (lmdb.Error, OSError) as error:
        raise Corrupt(f"{path} cannot be opened as a store ({error}).") from None
    with env, open_lmdb_snapshot(env, path) as snapshot:
        yield snapshot
