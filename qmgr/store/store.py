"""Opens the store of one node and combines its components. All writes between two commits are atomic."""

from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Final

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_digest

from qmgr.api import segment
from qmgr.api.segment import Segment
from qmgr.errors import InUse
from qmgr.platform import fsutil
from qmgr.store.batch_index import BatchIndex
from qmgr.store.blobs import BlobStore
from qmgr.store.capacity import CapacityTracker
from qmgr.store.checksums import FORMAT_KEY, FORMAT_VALUE, STATE
from qmgr.store.clock import Clock
from qmgr.store.commit_log import LogPosition
from qmgr.store.commits import Commit
from qmgr.store.database import REPAIR_FILE, Database
from qmgr.store.deadlines import MessageDeadlines
from qmgr.store.environment import Environment
from qmgr.store.incidents import IncidentStore
from qmgr.store.meta import Meta
from qmgr.store.migration import add_checksums, finish_migration, is_migration_pending
from qmgr.store.progress import Progress, ignore_progress
from qmgr.store.rebuild import SubqueueRebuild
from qmgr.store.records import Entry
from qmgr.store.recovery import META_KEY, decode_meta, read_mirrored_value
from qmgr.store.repair import LossReport
from qmgr.store.repair_state import REPAIR_STATE_KEY, delete_repair_state, load_repair_state, save_repair_state
from qmgr.store.restores import RestoreDetector
from qmgr.store.row_repair import repair_rows
from qmgr.store.schedule import MessageSchedule
from qmgr.store.subqueues import SubqueueStore, encode_record
from qmgr_channels.envelope import Envelope
from qmgr_channels.wire import Timeline

MAX_RETAINED_RUNS: Final = 200
#: The key, in the tree "notes", of the earlier runs and the last commit of each.
RUNS_KEY: Final = b"\0runs"


def is_maintenance_due(db: Database) -> bool:
    """Return whether opening this store will migrate or repair it, which can take minutes."""
    is_repair_pending = read_mirrored_value(db.get_stored, REPAIR_STATE_KEY) is not None
    return is_migration_pending(db) or _is_damaged(db) or is_repair_pending


def _is_damaged(db: Database) -> bool:
    return (
        bool(db.recovered_journal.lost_commits or db.recovered_journal.corrected_count)
        or db.has_missed_changes
        or (db.directory / REPAIR_FILE).exists()
    )


class Store:
    """The durable state of one node. Its components write to one open transaction, which `commit` makes durable."""

    #: The latest commit that is durable. `meta` has the number of the latest that has begun.
    durable_commit: Commit

    def __init__(
        self, directory: Path, node: str, environment: Environment, progress: Progress = ignore_progress
    ) -> None:
        """Lock and open the store of `node` in `directory`, and create, migrate or repair it if necessary.

        `progress` receives reports during a migration or repair. Raises `InUse` if another process has the directory
        open or if it belongs to another node. After `ReopenRequired`, construct a new `Store`.
        """
        self.environment = environment
        with ExitStack() as cleanup:
            self.db = Database(directory, environment.commit_executor, environment.commit_log)
            cleanup.callback(self.db.close)
            self._prepare_rows(node, progress)
            self._state = self.db.open_table("state")
            self._runs = self.db.open_table("notes", RUNS_KEY)
            self.meta = self._begin_run(node)
            last_commit_at = self.meta.wall_time
            #: The elapsed time of the last commit before this run.
            self.previous_run_ended_at = self.meta.elapsed_time
            self.clock = Clock(self.meta, environment, self.db)
            self.blobs = BlobStore(self.db)
            self.deadlines = MessageDeadlines(self.blobs, self.clock)
            self.schedule = MessageSchedule(self.blobs, self.clock)
            self.subqueues = SubqueueStore(self.db, self.blobs)
            self.index = BatchIndex(self.db, self.meta, self.clock, self.allocate_number)
            self.incidents = IncidentStore(self.db, self.allocate_number, self.clock.get_wall_time)
            self.restores = RestoreDetector(self.db, self.meta, self.clock, self.subqueues, self.incidents)
            self.capacity = CapacityTracker(self.db, environment)
            self._get_cached_segment = lru_cache(maxsize=16)(self.load_segment)
            cleanup.callback(self.capacity.close)
            self.blobs.drop_incomplete_uploads()
            self._finish_repair(last_commit_at, progress)
            self.commit(checkpoint=True)
            (directory / REPAIR_FILE).unlink(missing_ok=True)
            fsutil.sync_directory(directory)
            fsutil.sync_directory(directory.parent)
            cleanup.pop_all()

    def allocate_number(self) -> int:
        """Return a number that this store has not allocated before, for a blob, a row key or a sequence."""
        self.meta.last_number += 1
        return self.meta.last_number

    def allocate_numbers(self, count: int) -> range:
        """Return `count` consecutive results of `allocate_number`."""
        self.meta.last_number += count
        return range(self.meta.last_number - count + 1, self.meta.last_number + 1)

    def create_tag(self) -> int:
        """Return a random 62-bit identifier for an entry, a run or a store."""
        return self.environment.random.getrandbits(62)

    def read_segment_bytes(self, entry: Entry) -> memoryview:
        """Return the entry's encoded segment. Raises `Corrupt` unless its whole content matches its envelope."""
        return self._read_checked_segment(entry.blob, entry.envelope)

    def read_segment(self, entry: Entry) -> Segment:
        """Return the entry's decoded segment. It is cached, so the caller must not modify it. Raises `Corrupt`."""
        return self._get_cached_segment(entry.blob, entry.envelope)

    def write_reduced_copy(self, entry: Entry, content: bytes) -> None:
        """Store `content`, a segment with only some messages, as a new blob, and make `entry` refer to it."""
        checksum = xxh3_64_digest(content)
        entry.blob = self.allocate_number()
        entry.envelope = replace(entry.envelope, segment_size=len(content), reduced_checksum=checksum)
        self.blobs.write(entry.blob, 0, content, checksum)

    def get_commit_number(self) -> int:
        """Return the number of the commit that contains, or will contain, every write so far that needs a sync."""
        return self.meta.commit_number + self.db.needs_sync

    def get_timeline(self) -> Timeline:
        """Return the store's id with the last commit number of each retained run, oldest first."""
        return Timeline(self.meta.store_id, [*self._earlier_runs, (self.meta.run_id, self.get_commit_number())])

    def commit(self, *, checkpoint: bool = False) -> list[Commit]:
        """Block until all writes are durable, and return the commits that this has completed.

        `checkpoint` and the errors are those of `begin_commit` and `complete_commits`.
        """
        commits = self.complete_commits(wait=True)
        self.begin_commit(checkpoint=checkpoint)
        commits += self.complete_commits(wait=True)
        return commits + self.commit() if self.db.needs_sync else commits

    def begin_commit(self, *, checkpoint: bool = False) -> None:
        """Start making all writes durable: in the journal if they are small, and in LMDB if `checkpoint` is set."""
        if self.db.failure:
            raise self.db.failure
        started_at = self.environment.read_monotonic_time()
        self.subqueues.flush()
        self.meta.commit_number += 1
        self.clock.update_meta_times(self.meta)
        self._state.put(META_KEY, encode_record(self.meta))
        commit = self.db.begin_commit(
            self.meta.wall_time,
            checkpoint=checkpoint or self.capacity.is_low_on_space,
            position=LogPosition(self.meta.commit_number, self.meta.run_id),
        )
        commit.number, commit.running_time = self.meta.commit_number, self.meta.running_time
        commit.started_at = started_at

    def complete_commits(self, *, wait: bool = False) -> list[Commit]:
        """Complete the oldest pending commits that are done, or all if `wait` is set, and return the durable ones.

        Raises `StoreFailed`. After that, neither in-memory state nor the page cache is reliable, so the caller must
        stop using this store.
        """
        commits = []
        pending_commits = self.db.pending_commits
        while pending_commits and (wait or pending_commits[0].is_done):
            commit = self.db.complete_commit()
            if commit:
                commits.append(commit)
                self.durable_commit = commit
        return commits

    def close(self) -> None:
        """Close the store and release its lock. Uncommitted writes are discarded."""
        self.capacity.close()
        self.db.close()

    def _read_checked_segment(self, blob: int, envelope: Envelope) -> memoryview:
        if not envelope.large_size:
            content = self.blobs.read_single_chunk(blob, envelope.segment_size, envelope.content_checksum)
            if content is not None:
                return content
        data = self.blobs.read_checked_chunk(blob, envelope, 0, envelope.segment_size)[0]
        is_whole = len(data) >= envelope.segment_size
        return data[: envelope.segment_size] if is_whole else self.blobs.read(blob, 0, envelope.segment_size)

    def load_segment(self, blob: int, envelope: Envelope) -> Segment:
        """As `read_segment`, but without the cache, which a scan would only flush."""
        # Listing a large message must not read its body. Each chunk is still checked against its blob's number.
        if envelope.large_size:
            data = self.blobs.read(blob, 0, envelope.segment_size)
        else:
            data = self._read_checked_segment(blob, envelope)
        return segment.decode(data, envelope.count)

    def _prepare_rows(self, node: str, progress: Progress) -> None:
        if self.db.format == 1:
            # A migration cannot be undone, so it must not start on another node's store.
            self._check_owner(decode_meta(self.db.get_stored("state", META_KEY), self.db.directory), node)
        is_migrating = is_migration_pending(self.db)
        if is_migrating:
            add_checksums(self.db, progress)
        if _is_damaged(self.db):
            repair_rows(self.db, progress)
        if is_migrating:
            finish_migration(self.db, progress)

    def _finish_repair(self, last_commit_at: int, progress: Progress) -> None:
        state = load_repair_state(self.db)
        if state is None:
            return

        def commit_if_overdue() -> None:
            if self.db.is_checkpoint_overdue:
                save_repair_state(self.db, state)
                self.commit(checkpoint=True)

        subqueue_rebuild = SubqueueRebuild(self.db, self.subqueues, self.meta.node, state, commit_if_overdue)
        subqueue_rebuild.rebuild_all((self.clock.get_running_time(), self.clock.get_wall_time()), progress)
        self.meta.last_number = max(self.meta.last_number, subqueue_rebuild.highest_blob)
        loss_report = LossReport(self.subqueues, self.index, self.meta.node, state)
        loss_report.repair_index(progress)
        loss_report.add_incidents(self.incidents, last_commit_at)
        delete_repair_state(self.db)

    def _has_rows(self) -> bool:
        return self._state.find_first_row(b"") is not None

    def _check_owner(self, meta: Meta, node: str) -> None:
        if meta.node != node:
            raise InUse(
                f"The data directory {self.db.directory} belongs to node {meta.node}, not to {node}. "
                f"Give {node} a directory of its own."
            )

    def _begin_run(self, node: str) -> Meta:
        """Load or create `Meta`, append the previous run to the timeline, and assign a new run id."""
        meta = decode_meta(self._state.get(META_KEY), self.db.directory) if self._has_rows() else None
        runs = self._runs.get(b"")
        self._earlier_runs = msgspec.msgpack.decode(runs, type=list[tuple[int, int]]) if runs else []
        if meta is None:
            meta = Meta(node, self.create_tag())
            self.db.write(STATE, FORMAT_KEY, FORMAT_VALUE)
        else:
            self._check_owner(meta, node)
            self._earlier_runs = [*self._earlier_runs[-MAX_RETAINED_RUNS:], (meta.run_id, meta.commit_number)]
            self._runs.put(b"", encode_record(self._earlier_runs))
        meta.run_id = self.create_tag()
        return meta
