"""An in-memory model of `NodeDatabase`. tests/ha/test_database_model.py compares it with PostgreSQL."""

import math
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from qmgr.ha.database import RECORD_OVERHEAD_BYTES, SUCCESSOR_TIMEOUT
from qmgr.ha.rows import (
    DISCONNECTED_LEASE,
    NO_POSITION,
    REPORT_TIMEOUT,
    InstanceRow,
    NodeRow,
    SnapshotPurpose,
    SnapshotRow,
)
from qmgr.store.commit_log import LogPosition

#: Far fewer than PostgreSQL returns or deletes at once, so that faults interrupt a standby that is catching up.
MAX_RECORDS_PER_STATEMENT = 20


class StoredSnapshot(NamedTuple):
    #: Its checksum is None until the upload is complete.
    row: SnapshotRow
    purpose: SnapshotPurpose
    updated_at: float
    blocks: tuple[bytes, ...] = ()


@dataclass
class Tables:
    """The rows of one node. The values in the dicts are immutable."""

    verified_timeline: str
    renewed_at: float
    store_id: int | None = None
    head: LogPosition = NO_POSITION
    log_bytes: int = 0
    snapshot_id: int | None = None
    holder: str | None = None
    holder_pid: int | None = None
    lease_token: int | None = None
    lease_seconds: float = 0.0
    successor: str | None = None
    successor_until: float = -math.inf
    loss_cause: str | None = None
    #: By number: the record and the time of its append.
    log: dict = field(default_factory=dict)
    #: By name: the report and its time.
    instances: dict = field(default_factory=dict)
    snapshots: dict[int, StoredSnapshot] = field(default_factory=dict)

    def copy(self):
        return Tables(**{name: copy(value) for name, value in vars(self).items()})


class Statements:
    """The statements of the session `pid` at the time `now`. Each has the signature of a method of `NodeDatabase`."""

    def __init__(self, server, pid, instance, lease_seconds, now):
        self._server = server
        self._tables: Tables = server.tables
        self._pid = pid
        self._instance = instance
        self._lease_seconds = lease_seconds
        self._now = now

    def create_node(self):
        """The model always has the node's row."""

    def read_node(self):
        tables = self._tables
        return NodeRow(
            store_id=tables.store_id,
            head=tables.head,
            holder=tables.holder,
            lease_token=tables.lease_token,
            is_lease_free=self._is_lease_free(),
            idle_seconds=self._now - tables.renewed_at,
            successor=self._get_successor(),
            verified_timeline=tables.verified_timeline,
            timeline=self._server.timeline,
            snapshot_id=tables.snapshot_id,
            log_bytes=tables.log_bytes,
            loss_cause=tables.loss_cause,
        )

    def acquire_lease(self, node_row, lease):
        return self._get_successor() in (None, self._instance) and self._take_lease(node_row, lease)

    def replace_log(self, node_row, lease, store_id, snapshot):
        tables = self._tables
        if not (self._is_complete(snapshot) and self._take_lease(node_row, lease)):
            return False
        tables.store_id, tables.head, tables.snapshot_id, tables.log_bytes = store_id, snapshot.position, snapshot.id, 0
        return True

    def renew_lease(self, token, head):
        tables = self._tables
        if (tables.lease_token, tables.head) != (token, head):
            return False
        tables.renewed_at, tables.holder_pid = self._now, self._pid
        return True

    def release_lease(self, token):
        if self._tables.lease_token == token:
            self._tables.lease_token = None

    def request_switchover(self, successor):
        self._tables.successor, self._tables.successor_until = successor, self._now + SUCCESSOR_TIMEOUT

    def verify_timeline(self, token, timeline):
        if self._tables.lease_token == token:
            self._tables.verified_timeline, self._tables.loss_cause = timeline, None

    def append_record(self, token, record):
        tables = self._tables
        if not self.renew_lease(token, record.previous):
            return False
        assert record.position.number not in tables.log, "the primary key of qmgr_log is violated"
        tables.head = record.position
        tables.log_bytes += len(record.payload) + RECORD_OVERHEAD_BYTES
        tables.log[record.position.number] = record, self._now
        return True

    def read_records(self, start_number, end_number):
        return [self._tables.log[number][0] for number in self._list_record_numbers(start_number, end_number)]

    def trim_log(self, end_number):
        numbers = self._list_record_numbers(0, min(end_number, self._get_base_number()))
        for number in numbers:
            del self._tables.log[number]
        return bool(numbers)

    def write_report(self, report):
        self._tables.instances[self._instance] = report, self._now

    def list_instances(self):
        return [
            InstanceRow(report, self._now - reported_at, self._get_lag_seconds(report.position))
            for _, (report, reported_at) in sorted(self._tables.instances.items())
        ]

    def delete_instance(self, name):
        return self._tables.instances.pop(name, None) is not None

    def begin_snapshot(self, snapshot_id, purpose, position):
        row = SnapshotRow(snapshot_id, self._instance, position, None, None)
        self._tables.snapshots[snapshot_id] = StoredSnapshot(row, purpose, self._now)

    def write_block(self, snapshot_id, block_index, content):
        blocks = self._tables.snapshots[snapshot_id].blocks
        assert block_index == len(blocks)
        self._update_snapshot(snapshot_id, blocks=(*blocks, content), updated_at=self._now)

    def finish_snapshot(self, snapshot):
        self._update_snapshot(snapshot.id, row=snapshot)

    def publish_snapshot(self, token, snapshot, covered_bytes):
        tables = self._tables
        is_in_log = self._get_base_number() <= snapshot.position.number <= tables.head.number
        if tables.lease_token == token and is_in_log and self._is_complete(snapshot):
            tables.snapshot_id, tables.log_bytes = snapshot.id, max(tables.log_bytes - covered_bytes, 0)

    def list_snapshots(self, purpose):
        snapshots = sorted(self._tables.snapshots.values(), key=lambda snapshot: snapshot.updated_at)
        return [snapshot.row for snapshot in snapshots if snapshot.purpose is purpose and snapshot.row.checksum]

    def read_block(self, snapshot_id, block_index):
        snapshot = self._tables.snapshots.get(snapshot_id)
        return snapshot.blocks[block_index] if snapshot and block_index < len(snapshot.blocks) else None

    def list_unused_snapshot_ids(self):
        def is_unused(snapshot):
            is_base = snapshot.purpose is SnapshotPurpose.BASE
            is_expired = self._now - snapshot.updated_at > 12 * max(REPORT_TIMEOUT, self._lease_seconds)
            is_replaced = is_base and snapshot.row.position.number < self._get_base_number()
            return is_replaced or (is_expired and (is_base or not snapshot.row.checksum))

        return [
            snapshot_id
            for snapshot_id, snapshot in self._tables.snapshots.items()
            if self._tables.snapshot_id not in (None, snapshot_id) and is_unused(snapshot)
        ]

    def delete_snapshot(self, snapshot_id):
        if snapshot_id != self._tables.snapshot_id:
            self._tables.snapshots.pop(snapshot_id, None)

    def _is_complete(self, snapshot):
        return snapshot.id in self._tables.snapshots and self._tables.snapshots[snapshot.id].row.checksum is not None

    def _is_lease_free(self):
        tables, server = self._tables, self._server
        idle_seconds = self._now - tables.renewed_at
        is_disconnected = tables.renewed_at > server.started_at and tables.holder_pid not in server.session_pids
        return (
            tables.lease_token is None
            or idle_seconds > tables.lease_seconds
            or (idle_seconds > DISCONNECTED_LEASE and is_disconnected)
        )

    def _take_lease(self, node_row, lease):
        tables = self._tables
        if (node_row.head, node_row.timeline) != (tables.head, self._server.timeline) or not self._is_lease_free():
            return False
        tables.holder, tables.lease_token, tables.lease_seconds = self._instance, lease.token, self._lease_seconds
        tables.loss_cause = lease.loss_cause
        tables.renewed_at, tables.holder_pid, tables.successor = self._now, self._pid, None
        return True

    def _get_successor(self):
        return self._tables.successor if self._tables.successor_until > self._now else None

    def _get_base_number(self):
        snapshot = self._tables.snapshots.get(self._tables.snapshot_id)
        return snapshot.row.position.number if snapshot else 0

    def _list_record_numbers(self, start_number, end_number):
        return [number for number in self._tables.log if start_number < number <= end_number][
            :MAX_RECORDS_PER_STATEMENT
        ]

    def _get_lag_seconds(self, position):
        if position is None:
            return None
        numbers = self._list_record_numbers(position.number, math.inf)
        return self._now - self._tables.log[numbers[0]][1] if numbers else 0.0

    def _update_snapshot(self, snapshot_id, **fields):
        snapshots = self._tables.snapshots
        if snapshot_id in snapshots:
            snapshots[snapshot_id] = snapshots[snapshot_id]._replace(**fields)
