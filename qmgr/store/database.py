"""Wraps LMDB with one write transaction that stays open between checkpoints, and a journal for small commits."""

import math
import os
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import Final, NoReturn

import lmdb
from xxhash import xxh3_64_digest

from qmgr.errors import StoreFailed
from qmgr.platform import fsutil
from qmgr.store import files, recovery
from qmgr.store.checksums import MIRRORED_TREES
from qmgr.store.commit_log import CommitLog, LeaseEnded, LogPosition
from qmgr.store.commits import INLINE_EXECUTOR, MAX_PENDING_COMMITS, Commit, CommitExecutor
from qmgr.store.errors import DamagedRecord, ReopenRequired
from qmgr.store.journal import JOURNAL_CAPACITY, JOURNAL_FILE, Change, Journal, read_journal
from qmgr.store.meta import FORMAT
from qmgr.store.table import Table
from qmgr.store.trees import TREES
from qmgr.store.write_back import write_back_store

UINT64: Final = struct.Struct(">Q")
#: An empty file. While it exists, opening the store repairs it.
REPAIR_FILE: Final = "repair-needed"
#: A larger commit is written directly to LMDB, since writing it twice would cost more than the journal saves.
MAX_JOURNALED_BYTES: Final = 128 << 10
#: Each change raises that threshold by this many bytes, since it may dirty a page that later commits would rewrite.
JOURNAL_ALLOWANCE_PER_CHANGE: Final = 2 << 10
#: LMDB holds a transaction's dirty pages in memory, so a checkpoint is due after this many written bytes.
MAX_TRANSACTION_BYTES: Final = 8 << 20
#: The estimated size of a row's key and LMDB node header.
_ROW_OVERHEAD_BYTES: Final = 48


def get_live_bytes(txn: "lmdb.Transaction[bytes]", trees: Iterable["lmdb._Database"]) -> int:
    """Return the total size of the pages that `trees` use."""
    return sum(
        (stats["branch_pages"] + stats["leaf_pages"] + stats["overflow_pages"]) * stats["psize"]
        for stats in map(txn.stat, trees)
    )


def _write_after_append(append_to_log: Callable[[], None], write_locally: Callable[[], bool]) -> bool:
    append_to_log()
    return write_locally()


class Database:
    """The open LMDB file and journal of a data directory. Reads see uncommitted writes."""

    def __init__(
        self, directory: Path, executor: CommitExecutor = INLINE_EXECUTOR, commit_log: CommitLog | None = None
    ) -> None:
        """Lock and open the store in `directory`, and apply its journal. Nothing is written before the first commit."""
        self.directory = directory
        self._executor = executor
        self.commit_log = commit_log
        #: The commits that have begun and are not complete, oldest first. Only the last can be a checkpoint.
        self.pending_commits: deque[Commit] = deque()
        #: The error that every commit raises. It is never cleared, so a task that catches it cannot resume committing.
        self.failure: StoreFailed | None = None
        with ExitStack() as cleanup:
            self._lock = cleanup.enter_context(open(files.lock_directory(directory), "rb"))
            journal = read_journal(directory)
            self._env = cleanup.enter_context(files.open_checked_lmdb(directory, has_run=bool(journal)))
            self._txn = executor.call_on_writer_thread(partial(self._env.begin, write=True))
            cleanup.callback(self._abort_transaction)
            self._handles = recovery.open_trees(self.env, self.txn)
            self.trees = dict(zip(TREES, self._handles, strict=True))
            #: The format that the store had when it was opened.
            self.format = recovery.read_format(self.get_stored, directory)
            self._checkpoint_id = recovery.read_mirrored_value(self.get_stored, recovery.CHECKPOINT_ID_KEY) or b""
            #: The damage that the journal had when the store was opened. Its `changes` are cleared once applied.
            self.recovered_journal = recovery.read_journal_contents(self.get_stored, journal, directory)
            changes = self.recovered_journal.changes
            #: Whether a change in the journal may have missed its row, so that the store must be repaired at once.
            self.has_missed_changes = self.format == FORMAT and recovery.may_miss_rows(self.txn, self._handles, changes)
            recovery.apply_changes(self.txn, self._handles, changes)
            self.recovered_journal.changes = []
            descriptors = []
            for _ in range(MAX_PENDING_COMMITS):
                descriptors.append(files.open_journal_file(directory))
                cleanup.callback(os.close, descriptors[-1])
            self._journal = Journal(descriptors)
            cleanup.pop_all()
        self._paths = [str(directory / name) for name in (files.DATA_FILE, JOURNAL_FILE, files.LOCK_FILE)]
        self._file_identities = list(map(files.get_file_identity, self._paths))
        self._reserved_map_size = 0
        #: The changes since the last commit. Recording stops once they exceed `_max_recorded_bytes`.
        self._changes: list[Change] = []
        self._max_recorded_bytes = math.inf if commit_log else JOURNAL_CAPACITY
        #: The rows of `MIRRORED_TREES` that have changed since the last checkpoint.
        self._unmirrored_rows: dict[tuple[int, bytes], bytes | memoryview | None] = {}
        #: The value of `written_bytes` when the last commit began.
        self._committed_bytes = 0
        #: A journal commit was not written, or not to the file that a restart would read. A checkpoint must follow.
        self._is_journal_broken = False
        #: Whether a write must be committed before the node sends any further output.
        self.needs_sync = False
        #: The bytes written since the store was opened, and the value of that count at the last checkpoint.
        self.written_bytes = self.checkpointed_bytes = 0

    @cached_property
    def txn(self) -> "lmdb.Transaction[bytes]":
        """The open transaction. While a checkpoint is pending there is none, and this blocks until there is."""
        if self.pending_commits and self.pending_commits[-1].is_checkpoint:
            self._wait_for_commit(self.pending_commits[-1])
        return self._txn

    @property
    def env(self) -> lmdb.Environment:
        """The LMDB environment. Like `txn`, it waits for a pending checkpoint, which may replace its memory map."""
        _ = self.txn
        return self._env

    @property
    def is_checkpoint_overdue(self) -> bool:
        """Whether the open transaction has exceeded `MAX_TRANSACTION_BYTES`."""
        return self.written_bytes - self.checkpointed_bytes > MAX_TRANSACTION_BYTES

    def open_table(self, tree: str, prefix: bytes = b"") -> Table:
        """Return checksummed access to the rows of `tree` whose keys start with `prefix`."""
        return Table(self, tree, prefix)

    def get_stored(self, tree: str, key: bytes) -> bytes | None:
        """Return a row's stored value, with its checksum unchecked."""
        return self.txn.get(key, None, self.trees[tree])

    def mark_dirty(self) -> None:
        """Request a commit for in-memory state that the commit itself will write."""
        self.needs_sync = True
        self.written_bytes += 1

    def write(self, tree: int, key: bytes, stored_value: bytes | memoryview | None) -> None:
        """Set a row to `stored_value`, which already has its checksum, or delete the row if that is None."""
        if stored_value is not None:
            self.txn.put(key, stored_value, True, True, False, self._handles[tree])
            self.written_bytes += len(stored_value)
        elif not self.txn.delete(key, b"", self._handles[tree]):
            return
        self.needs_sync = True
        self.written_bytes += _ROW_OVERHEAD_BYTES
        if tree in MIRRORED_TREES:
            self._unmirrored_rows[tree, key] = stored_value
        if self.written_bytes - self._committed_bytes <= self._max_recorded_bytes:
            self._changes.append((tree, key, stored_value))

    def write_rows(
        self, tree: int, keys: Sequence[bytes], stored_values: Sequence[bytes | memoryview], *, append: bool = False
    ) -> None:
        """Set each row of `keys` to the value at the same index, which already has its checksum.

        `append` is a hint that `keys` ascend and follow every key of the tree. LMDB then fills its pages completely.
        """
        cursor, rows = self.txn.cursor(self._handles[tree]), list(zip(keys, stored_values, strict=True))
        if not append or cursor.putmulti(rows, append=True)[1] < len(rows):
            cursor.putmulti(rows)
        self.needs_sync = True
        self.written_bytes += sum(map(len, stored_values)) + _ROW_OVERHEAD_BYTES * len(rows)
        if tree in MIRRORED_TREES:
            self._unmirrored_rows.update(((tree, key), stored_value) for key, stored_value in rows)
        if self.written_bytes - self._committed_bytes <= self._max_recorded_bytes:
            self._changes += zip(repeat(tree), keys, stored_values)

    @contextmanager
    def defer_sync(self) -> Iterator[None]:
        """Do not set `needs_sync` for writes in this block.

        The next commit persists them, and a crash before it discards them.
        """
        previous_needs_sync = self.needs_sync
        yield
        self.needs_sync = previous_needs_sync

    def begin_commit(self, wall_time: int, *, checkpoint: bool, position: LogPosition | None = None) -> Commit:
        """Start making all writes durable, in LMDB if `checkpoint` is set or if they are too large for the journal.

        `wall_time`, in Unix milliseconds, is the timestamp of the journal record. No checkpoint may be pending.
        With a `commit_log`, the commit is first appended to that, at `position`.
        """
        if self.failure:
            raise self.failure
        pending_commits = self.pending_commits
        assert not (pending_commits and pending_commits[-1].is_checkpoint)
        is_small = self.written_bytes - self._committed_bytes <= min(
            MAX_JOURNALED_BYTES + JOURNAL_ALLOWANCE_PER_CHANGE * len(self._changes), JOURNAL_CAPACITY // 2
        )
        append_to_log = None
        if self.commit_log:
            if position is None:
                raise ReopenRequired(f"The store in {self.directory} needs a repair, which cannot be replicated.")
            append_to_log = self.commit_log.submit_commit(position, self._changes)
        write_record = None
        if is_small and not checkpoint and not self._is_journal_broken and len(pending_commits) < MAX_PENDING_COMMITS:
            write_record = self._journal.encode_record(self._changes, wall_time, len(pending_commits))
        commit = Commit(write_record, is_checkpoint=False) if write_record else self._prepare_checkpoint()
        if append_to_log:
            commit.write = partial(_write_after_append, append_to_log, commit.write)
        self.needs_sync = False
        self._changes = []
        self._committed_bytes = self.written_bytes
        pending_commits.append(commit)
        self._executor.start_commit(commit)
        return commit

    def complete_commit(self) -> Commit | None:
        """Wait for the oldest pending commit, and return it if it is durable. If not, a later checkpoint includes it.

        Raises `StoreFailed` if the write failed, and `ReopenRequired` if the store's files were deleted or replaced.
        """
        commit = self.pending_commits[0]
        self._wait_for_commit(commit)
        self.pending_commits.popleft()
        try:
            is_detached = self.are_files_detached()
        except OSError as error:
            self._raise_write_error(error)
        if commit.is_checkpoint:
            if is_detached:
                self._restore_files()
            self._journal.restart(self._checkpoint_id)
            self._is_journal_broken = False
        elif is_detached or not commit.is_written:
            self._is_journal_broken = self.needs_sync = True
        return None if self._is_journal_broken else commit

    def commit_checkpoint(self) -> None:
        """Commit all writes to LMDB, and restart the journal. No commit may be pending."""
        self.begin_commit(0, checkpoint=True)
        self.complete_commit()

    def are_files_detached(self) -> bool:
        """Return whether a restart would not find the files that this process has open."""
        return list(map(files.get_file_identity, self._paths)) != self._file_identities

    def report_damage(self, tree: str) -> NoReturn:
        """Raise `DamagedRecord` for `tree`, fail all further commits, and mark the store for repair."""
        reason = f"A record of the tree {tree!r} in {self.directory} is damaged."
        try:
            fsutil.ensure_file(self.directory / REPAIR_FILE)
            self.failure = DamagedRecord(reason)
        except OSError as error:
            self.failure = StoreFailed(
                f"{reason} Its repair cannot start, since {REPAIR_FILE} cannot be created there ({error.strerror}). "
                "Check the disk, then start the node again."
            )
        raise self.failure

    def reserve_map(self, size_bytes: int) -> int:
        """Make the next checkpoint size the map for a file of `size_bytes`. Returns the largest possible file size."""
        self._reserved_map_size = size_bytes
        max_map_size = files.get_max_map_size()
        return max_map_size - min(files.MAP_MARGIN, max_map_size // 4)

    def get_tree_bytes(self, *trees: str) -> int:
        """Return the total size of the pages that `trees` use."""
        return get_live_bytes(self.txn, (self.trees[name] for name in trees))

    def count_rows(self, *trees: str) -> int:
        """Return the total number of rows in `trees`, including uncommitted ones."""
        return sum(self.txn.stat(self.trees[name])["entries"] for name in trees)

    def clear_stale_readers(self) -> None:
        """Free the reader slots of dead processes, such as a killed backup. Each one prevents the reuse of pages."""
        self.env.reader_check()

    def mark_failed(self, failure: StoreFailed) -> None:
        """Make every later commit raise `failure`, because the open transaction is inconsistent."""
        self.failure = failure

    def close(self) -> None:
        """Close the files and release the directory lock. Uncommitted writes are discarded, as in a crash."""
        for commit in self.pending_commits:
            self._executor.wait_for_commit(commit)
        self._abort_transaction()
        self._env.close()
        self._journal.close()
        self._lock.close()

    def _wait_for_commit(self, commit: Commit) -> None:
        if not commit.is_done:
            self._executor.wait_for_commit(commit)
        if self.failure:
            raise self.failure
        if isinstance(commit.error, LeaseEnded):
            self.failure = commit.error
            raise self.failure
        if commit.error:
            self._raise_write_error(commit.error)

    def _raise_write_error(self, error: Exception) -> NoReturn:
        self.failure = StoreFailed(
            f"The store in {self.directory} could not be written to disk ({error}). "
            "Nothing unsynced was confirmed. Check the disk, then start the node again."
        )
        raise self.failure from None

    def _abort_transaction(self) -> None:
        self._executor.call_on_writer_thread(self._txn.abort)

    def _prepare_checkpoint(self) -> Commit:
        """Write the checkpoint's own rows, and release the transaction until the returned commit is done."""
        # `Meta` has the random id of the run, so two copies of a store never continue with the same id.
        meta = self.get_stored("state", recovery.META_KEY) or b""
        self._checkpoint_id = xxh3_64_digest(self._checkpoint_id + meta)
        self.open_table("state").put(recovery.CHECKPOINT_ID_KEY, self._checkpoint_id)
        mirror_changes = recovery.get_mirror_changes(
            (tree, key, stored_value) for (tree, key), stored_value in self._unmirrored_rows.items()
        )
        recovery.apply_changes(self.txn, self._handles, mirror_changes)
        self._unmirrored_rows.clear()
        self.checkpointed_bytes = self.written_bytes
        del self.txn
        return Commit(partial(self._write_checkpoint, self._reserved_map_size), is_checkpoint=True)

    def _write_checkpoint(self, reserved_map_size: int) -> bool:
        """Commit the transaction and begin the next. It runs on the writer thread."""
        self._txn.commit()
        file_size = max(files.get_used_size(self._env), reserved_map_size)
        if self._env.info()["map_size"] < min(file_size + files.MAP_MARGIN, files.compute_map_size(file_size)):
            self._env.set_mapsize(files.compute_map_size(file_size))
        self._txn = self._env.begin(write=True)
        return True

    def _restore_files(self) -> NoReturn:
        """Write the last checkpoint back to its directory, and raise `ReopenRequired`."""
        self._abort_transaction()
        self.failure = ReopenRequired(
            f"Files in {self.directory} were deleted, moved or replaced while the node was running. "
            "It has written back the store that it had open, and lost nothing."
        )
        if files.get_file_identity(self._paths[0]) != self._file_identities[0]:
            self._lock.close()
            write_back_store(self._env, self.directory)
        raise self.failure
