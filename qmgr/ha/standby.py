"""A standby: it keeps its store equal to the log, and takes the lease when that is free."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Final

from xxhash import xxh3_64_digest

from qmgr.broker.log import Log
from qmgr.errors import Conflict, Corrupt, StoreFailed
from qmgr.ha import diverged_stores, election
from qmgr.ha.database import NodeDatabase
from qmgr.ha.log_writer import decode_commits
from qmgr.ha.rows import Activity, DatabaseUnavailable, InstanceReport, Lease, NodeRow, SnapshotPurpose, SnapshotRow
from qmgr.ha.snapshots import download_snapshot, upload_snapshot
from qmgr.platform import fsutil
from qmgr.store.commit_log import LogPosition
from qmgr.store.database import REPAIR_FILE
from qmgr.store.environment import Environment
from qmgr.store.errors import StorageEngineError
from qmgr.store.files import lock_directory
from qmgr.store.journal import JOURNAL_FILE
from qmgr.store.progress import Progress
from qmgr.store.replica import STANDBY_FILE, Replica
from qmgr.store.store import Store
from qmgr.version import VERSION

#: Seconds between two steps of a standby that has nothing to do, and of one that cannot reach the database.
POLL_INTERVAL: Final = 0.05
RETRY_INTERVAL: Final = 0.25
#: Seconds between two reports, unless they differ in more than the position. The store is synced before each.
REPORT_INTERVAL: Final = 0.5
#: An empty file. It exists from the download of a snapshot until the store has caught up with a log that is verified.
RELOADING_FILE: Final = "reloading"
#: The lease of this instance's own previous run has at most two heads: its last append may still have been in progress.
_DUPLICATE_NAME_HEAD_COUNT: Final = 3


def require_no_store(database: NodeDatabase) -> None:
    """Raise `Conflict` if the database or any known instance has a store of the node."""
    node_row = database.read_node()
    if (node_row and node_row.store_id is not None) or any(row.report.position for row in database.list_instances()):
        raise Conflict(f"{database.node} already has a store, which its instances load by themselves.")


class Standby:
    """The state of an instance that does not hold the lease. All methods block, and one thread must call them all."""

    def __init__(
        self,
        database: NodeDatabase,
        directory: Path,
        listed_instances: tuple[str, ...],
        environment: Environment,
        log: Log,
        progress: Progress,
        on_divergence: Callable[[], None] = lambda: None,
    ) -> None:
        """`listed_instances` are those in the network file. `progress` may raise, to interrupt a long step.

        `on_divergence` is called once a store with commits that the log lacks has been uploaded for salvage.
        """
        self._on_divergence = on_divergence
        self._has_replaced_unreadable_store = False
        self._database = database
        self._directory = directory
        self._listed_instances = listed_instances
        self._environment = environment
        self._now = environment.read_monotonic_time
        self._log = log
        self._progress = progress
        self._replica: Replica | None = None
        self._node_row: NodeRow | None = None
        self._reported_at = -math.inf
        self._lease_free_since = math.inf
        #: The heads that the log has had while another process held the lease under this instance's name.
        self._heads_under_own_name: set[LogPosition] = set()
        #: The id of the last upload, until that is complete.
        self._incomplete_upload_id: int | None = None
        #: What the instance is doing. Any thread may read it.
        self.report = InstanceReport(
            name=database.instance, version=VERSION, activity=Activity.LOADING, reason="It is starting."
        )
        #: Why the last step could not reach the database, or None if it could.
        self.database_error: str | None = None
        #: Seconds to wait before the next step.
        self.step_delay = 0.0

    def run_step(self) -> Lease | None:
        """Do a bounded amount of work, or copy one snapshot. Return the lease if it was taken, with the store closed.

        Raises a `QmgrError` if the store cannot be used, or belongs to another log.
        """
        self.step_delay = POLL_INTERVAL
        try:
            if self._node_row is None:
                self._database.create_node()
            node_row = self._node_row = self._database.read_node()
            self.database_error = None
            self._detect_duplicate_name(node_row)
            return node_row and self._synchronize_store(node_row)
        except DatabaseUnavailable as error:
            self._log.log_rate_limited("database unavailable", "", logging.ERROR, reason=str(error))
            self.database_error, self.step_delay = str(error), RETRY_INTERVAL
            self._node_row, self._lease_free_since = None, math.inf
            return None

    def describe_state(self) -> str:
        """Return why this instance serves no clients, in words for callers without a token. Any thread may call it."""
        node_row, text = self._node_row, f"The instance {self.report.name} of {self._database.node} is a standby."
        if self.database_error:
            return f"{text} PostgreSQL is unavailable. See why with: qmgr ha status"
        if node_row and not node_row.is_lease_free:
            text += f" The active one is {node_row.holder}."
        return f"{text} {self.report.reason}".strip()

    def get_stored_value(self, namespace: str, name: str) -> bytes | None:
        """Return a value of the store's `KeyValueTable`, or None if the store is closed. Call it between steps."""
        return self._replica.get_value(namespace, name) if self._replica else None

    def close(self) -> None:
        """Close the store, if it is open. A later step opens it again."""
        replica, self._replica = self._replica, None
        if replica:
            try:
                replica.sync_changes()
            finally:
                replica.close()

    @property
    def _has_duplicate_name(self) -> bool:
        return len(self._heads_under_own_name) >= _DUPLICATE_NAME_HEAD_COUNT

    def _detect_duplicate_name(self, node_row: NodeRow | None) -> None:
        if node_row is None or node_row.is_lease_free or node_row.holder != self._database.instance:
            self._heads_under_own_name.clear()
        elif not self._has_duplicate_name:
            self._heads_under_own_name.add(node_row.head)
            if self._has_duplicate_name:
                reason = (
                    f"The active instance is also named {node_row.holder}, so this one is not listed, and no "
                    "switchover can select it. Restart it with another --instance or QMGR_INSTANCE."
                )
                self._log.log_event("duplicate instance name", logging.ERROR, reason=reason)

    def _synchronize_store(self, node_row: NodeRow) -> Lease | None:
        self._lease_free_since = min(self._lease_free_since, self._now()) if node_row.is_lease_free else math.inf
        replica = self._replica or self._open_replica(node_row)
        if replica is None:
            return None
        if replica.is_empty:
            self._load_store(node_row)
            return None
        history = replica.get_history()
        if node_row.store_id not in (None, history.store_id) or history.node != self._database.node:
            raise Conflict(
                f"The store in {self._directory} is not the one whose log PostgreSQL has for {self._database.node}. "
                "Check `ha.postgres`. To join that log, move the directory away, start the instance, "
                "and run on the active one: qmgr salvage DIR"
            )
        if node_row.store_id is None or (history.position != node_row.head and history.contains(node_row.head)):
            return self._offer_store(node_row, history.store_id, history.position)
        if replica.is_restored:
            self._set_store_aside("It was restored from a backup, and the log is newer.")
            return None
        if history.position != node_row.head and self._apply_records(node_row, replica) != node_row.head:
            self.step_delay = 0
            return None
        if node_row.timeline == node_row.verified_timeline and (self._directory / RELOADING_FILE).exists():
            replica.sync_changes()
            (self._directory / RELOADING_FILE).unlink()
        for directory, is_uploaded in diverged_stores.settle_set_aside_stores(
            self._directory, replica.get_history(), self._upload_diverged_store
        ):
            self._log.log_event("diverged store kept", logging.WARNING, path=str(directory), uploaded=is_uploaded)
        return self._try_takeover(node_row)

    def _open_replica(self, node_row: NodeRow) -> Replica | None:
        """Open the store and return it, or prepare it for the next step and return None."""
        with self._lock_directory():
            diverged_stores.finish_setting_aside(self._directory)
        try:
            replica = self._replica = Replica(self._directory)
            if not (replica.is_empty or replica.needs_repair or replica.needs_migration):
                replica.get_history()
        except (Corrupt, StoreFailed, StorageEngineError) as error:
            # If the snapshot fails in the same way, the cause is the disk or the release, and not the store.
            if node_row.store_id is None or self._has_replaced_unreadable_store:
                raise
            self._has_replaced_unreadable_store = True
            self._set_store_aside(f"It cannot be opened: {error}")
            return None
        if replica.needs_repair and node_row.store_id is not None:
            self._set_store_aside("It is damaged.")
        elif replica.needs_repair or replica.needs_migration:
            self.close()
            Store(self._directory, self._database.node, self._environment, self._progress).close()
        return self._replica

    def _load_store(self, node_row: NodeRow) -> None:
        """Fill the empty store from the snapshot, or create the node's first store."""
        if node_row.store_id is None:
            self._initialize_if_new()
            return
        self._update_report(Activity.LOADING, "It is loading the snapshot.", None)
        for snapshot in self._database.list_snapshots(SnapshotPurpose.BASE):
            if snapshot.id == node_row.snapshot_id:
                self.close()
                with self._lock_directory():
                    self._create_marker(STANDBY_FILE)
                    self._create_marker(RELOADING_FILE)
                    (self._directory / JOURNAL_FILE).unlink(missing_ok=True)
                    download_snapshot(self._database, snapshot, self._directory, self._report_progress)
                self._log.log_event("snapshot loaded", commit=snapshot.position.number, bytes=snapshot.size_bytes)
                self.step_delay = 0

    def _initialize_if_new(self) -> None:
        """An empty store may start the log only if no instance has a store, and only the file can name them all."""
        reason = (
            "Neither this instance nor PostgreSQL has a store. Start the instance that has the node's store. "
            "If the node is new, list its instances in the network file and start them all, or run: qmgr ha init"
        )
        self._update_report(Activity.LOADING, reason, None)
        reports = [instance.report for instance in self._database.list_instances() if instance.is_alive]
        names = self._listed_instances
        if names[:1] == (self._database.instance,) and set(names) <= {report.name for report in reports}:
            with suppress(Conflict):
                self.create_store()

    def create_store(self) -> None:
        """Create the node's first store, which the next step uploads. Raises `Conflict` if the node has one."""
        require_no_store(self._database)
        self.close()
        Store(self._directory, self._database.node, self._environment).close()

    def _apply_records(self, node_row: NodeRow, replica: Replica) -> LogPosition:
        """Apply the next records and return the new position. Set the store aside if the log does not continue it."""
        position = replica.get_position()
        records = self._database.read_records(position.number, node_row.head.number)
        if not (records and records[0].continues(position)):
            # The database may have failed over between the two reads, and then this store may be the only complete one.
            current_row = self._database.read_node()
            if current_row and current_row.timeline == node_row.timeline and current_row.head >= node_row.head:
                self._set_store_aside("The log does not continue it.")
            return position
        self._create_marker(STANDBY_FILE)
        for record in records:
            if not record.continues(position):
                break
            if xxh3_64_digest(record.payload) != record.checksum:
                raise Corrupt(f"Record {record.position.number} of the log in PostgreSQL does not match its checksum.")
            replica.apply_changes(list(chain.from_iterable(decode_commits(record.payload))))
            position = record.position
        self._update_report(Activity.FOLLOWING, "", position)
        return position

    def _try_takeover(self, node_row: NodeRow) -> Lease | None:
        if not node_row.is_lease_free:
            self._update_report(Activity.FOLLOWING, "", node_row.head)
            return None
        decision = self._decide_takeover(node_row, Activity.FOLLOWING, node_row.head)
        if decision.wait_reason:
            return None
        lease = Lease(self._create_id(), node_row.head, node_row.timeline, decision.loss_cause)
        return self._begin_lease(lease) if self._database.acquire_lease(node_row, lease) else None

    def _offer_store(self, node_row: NodeRow, store_id: int, position: LogPosition) -> Lease | None:
        """Replace the log with this store, which has commits that the log lacks, unless another store has more."""
        if not node_row.is_lease_free:
            self._update_report(Activity.AHEAD, "Its store has commits that PostgreSQL lacks.", position)
            return None
        decision = self._decide_takeover(node_row, Activity.AHEAD, position)
        if decision.wait_reason:
            return None
        assert self._replica
        self._replica.write_checkpoint()
        is_restored = self._replica.is_restored
        self.close()
        if is_restored:
            # This records the restore and removes its marker. A standby would set aside a snapshot that had the marker.
            Store(self._directory, self._database.node, self._environment, self._progress).close()
        self._update_report(Activity.AHEAD, "It is copying its store to PostgreSQL.", position)
        try:
            snapshot = self._upload_store(self._directory, SnapshotPurpose.BASE)
        except Corrupt:
            if not (self._directory / REPAIR_FILE).exists():
                raise
            # The next step repairs the store or sets it aside.
            return None
        lease = Lease(self._create_id(), snapshot.position, node_row.timeline, decision.loss_cause)
        if not self._database.replace_log(node_row, lease, store_id, snapshot):
            return None
        self._log.log_event(
            "log started from the store", commit=lease.head.number, previous_commit=node_row.head.number
        )
        return self._begin_lease(lease)

    def _decide_takeover(self, node_row: NodeRow, activity: Activity, position: LogPosition) -> election.Decision:
        self._update_report(activity, self.report.reason if activity is self.report.activity else "", position)
        waited_seconds = self._now() - self._lease_free_since
        assert self._replica
        history, instances = self._replica.get_history(), self._database.list_instances()
        decision = election.decide_takeover(node_row, self.report, history, instances, waited_seconds)
        if node_row.store_id is None and not election.may_start_log(self.report, instances):
            decision = election.Decision(
                "PostgreSQL has no log, and the instance that was active last may be using another database. Check "
                f"`ha.postgres`, and start that instance. If it is lost, delete {self._directory / STANDBY_FILE}."
            )
        self._update_report(activity, decision.wait_reason or "", position)
        return decision

    def _begin_lease(self, lease: Lease) -> Lease:
        self.close()
        for name in (STANDBY_FILE, RELOADING_FILE):
            (self._directory / name).unlink(missing_ok=True)
        return lease

    def _set_store_aside(self, reason: str) -> None:
        self._log.log_event("store set aside", logging.WARNING, reason=reason)
        self.close()
        with self._lock_directory():
            diverged_stores.set_store_aside(self._directory)
        self.step_delay = 0

    def _upload_store(self, directory: Path, purpose: SnapshotPurpose) -> SnapshotRow:
        # Otherwise only an active instance deletes abandoned uploads, and there may be none until this one succeeds.
        if self._incomplete_upload_id is not None:
            self._database.delete_snapshot(self._incomplete_upload_id)
        snapshot_id = self._incomplete_upload_id = self._create_id()
        snapshot = upload_snapshot(self._database, directory, purpose, snapshot_id, self._report_progress)
        self._incomplete_upload_id = None
        return snapshot

    def _upload_diverged_store(self, directory: Path) -> None:
        self._upload_store(directory, SnapshotPurpose.SALVAGE)
        self._on_divergence()

    def _create_marker(self, name: str) -> None:
        if not (self._directory / name).exists():
            fsutil.ensure_file(self._directory / name)
            fsutil.sync_directory(self._directory)

    def _update_report(self, activity: Activity, reason: str, position: LogPosition | None) -> None:
        assert self._node_row
        previous_report = self.report
        report = InstanceReport(
            name=self._database.instance,
            version=VERSION,
            activity=activity,
            reason=reason,
            position=position,
            timeline=self._node_row.timeline,
            is_reloading=position is None or (self._directory / RELOADING_FILE).exists(),
            has_standby_store=(self._directory / STANDBY_FILE).exists(),
        )
        has_changed = (activity, reason) != (previous_report.activity, previous_report.reason)
        if has_changed:
            self._log.log_event("standby", activity=str(activity), reason=reason)
        if has_changed or (report.timeline, report.is_reloading) != (
            previous_report.timeline,
            previous_report.is_reloading,
        ):
            self._reported_at = -math.inf
        self.report = report
        if self._now() - self._reported_at >= REPORT_INTERVAL:
            if self._replica:
                self._replica.sync_changes()
            if not self._has_duplicate_name:
                self._database.write_report(report)
            self._reported_at = self._now()

    def _report_progress(self, stage: str, completed_count: int, total: int | None) -> None:
        self._progress(stage, completed_count, total)
        self._update_report(self.report.activity, self.report.reason, self.report.position)

    def _create_id(self) -> int:
        return self._environment.random.getrandbits(62)

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        lock = lock_directory(self._directory)
        try:
            yield
        finally:
            os.close(lock)
