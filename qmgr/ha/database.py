"""The statements on one node's rows. Each is atomic, and raises `DatabaseUnavailable`."""

from typing import Any, Final, LiteralString

import msgspec

from qmgr.ha.rows import (
    DISCONNECTED_LEASE,
    REPORT_TIMEOUT,
    InstanceReport,
    InstanceRow,
    Lease,
    LogRecord,
    NodeRow,
    SnapshotPurpose,
    SnapshotRow,
)
from qmgr.ha.schema import CREATE_TABLES
from qmgr.ha.session import PostgresSession
from qmgr.store.commit_log import LogPosition

#: Seconds for which only the successor of a switchover may take the lease.
SUCCESSOR_TIMEOUT: Final = 10.0
#: What a record adds to `NodeRow.log_bytes` besides its payload. It also covers the time to apply it.
RECORD_OVERHEAD_BYTES: Final = 1024
_MAX_READ_RECORDS: Final = 1000
_MAX_READ_BYTES: Final = 8 << 20
_MAX_TRIMMED_RECORDS: Final = 200

#: The name of a WAL file starts with its timeline. A restore of a dump has another system identifier.
_TIMELINE: Final = (
    "(SELECT system_identifier || '/' || left(pg_walfile_name(pg_current_wal_lsn()), 8) FROM pg_control_system())"
)
_IDLE_SECONDS: Final = "extract(epoch FROM clock_timestamp() - renewed_at)::float8"
#: A restart of PostgreSQL ends every session, so the holder then gets the time to reconnect.
_IS_LEASE_FREE: Final = f"""(lease_token IS NULL OR {_IDLE_SECONDS} > lease_seconds OR (
    {_IDLE_SECONDS} > %(disconnected_lease)s AND renewed_at > pg_postmaster_start_time()
    AND NOT EXISTS (SELECT FROM pg_stat_get_activity(holder_pid))))"""
_SUCCESSOR: Final = "CASE WHEN successor_until > clock_timestamp() THEN successor END"
_RENEW_LEASE: Final = "renewed_at = clock_timestamp(), holder_pid = pg_backend_pid()"
_TAKE_LEASE: Final = f"""holder = %(instance)s, lease_token = %(token)s, lease_seconds = %(lease)s, {_RENEW_LEASE},
    successor = NULL, loss_cause = %(loss_cause)s"""
_IS_SNAPSHOT_COMPLETE: Final = "EXISTS (SELECT FROM qmgr_snapshots WHERE id = %(snapshot_id)s AND checksum IS NOT NULL)"
_IS_AT_HEAD: Final = "node = %(node)s AND head_number = %(head_number)s AND head_run = %(head_run)s"
_MAY_TAKE_LEASE: Final = f"{_IS_AT_HEAD} AND {_IS_LEASE_FREE} AND {_TIMELINE} = %(timeline)s"
_SNAPSHOT_COLUMNS: Final = "id, instance, number, run, size_bytes, checksum"


class NodeDatabase:
    """The rows of `node`, as its instance `instance` reads and changes them."""

    def __init__(self, connection_string: str, node: str, instance: str, lease_seconds: float) -> None:
        """No connection is made yet. A statement fails after `lease_seconds`."""
        self.node = node
        self.instance = instance
        self.lease_seconds = lease_seconds
        self._session = PostgresSession(connection_string, lease_seconds)
        self._common_parameters = {
            "node": node,
            "instance": instance,
            "lease": lease_seconds,
            "disconnected_lease": DISCONNECTED_LEASE,
        }

    def close(self) -> None:
        """End the session, and fail the statement in progress."""
        self._session.close()

    def discard_closed_connection(self) -> None:
        """See `PostgresSession.discard_closed_connection`."""
        self._session.discard_closed_connection()

    def create_node(self) -> None:
        """Create the tables and the node's row, unless they exist."""
        self._session.execute(CREATE_TABLES)
        self._execute(
            f"INSERT INTO qmgr_nodes (node, verified_timeline) SELECT %(node)s::text, {_TIMELINE} "
            "WHERE NOT EXISTS (SELECT FROM qmgr_nodes WHERE node = %(node)s) ON CONFLICT DO NOTHING"
        )

    def read_node(self) -> NodeRow | None:
        """Return the node's row, or None if it has been deleted."""
        rows = self._execute(
            f"SELECT store_id, head_number, head_run, holder, lease_token, {_IS_LEASE_FREE}, {_IDLE_SECONDS}, "
            f"{_SUCCESSOR}, verified_timeline, {_TIMELINE}, snapshot_id, log_bytes, loss_cause "
            "FROM qmgr_nodes WHERE node = %(node)s"
        )
        return next((NodeRow(store_id, LogPosition(number, run), *rest) for store_id, number, run, *rest in rows), None)

    # The lease.

    def acquire_lease(self, node_row: NodeRow, lease: Lease) -> bool:
        """Take the lease if it is free and the head and timeline are still those of `node_row`. Return whether so."""
        return bool(
            self._execute(
                f"UPDATE qmgr_nodes SET {_TAKE_LEASE} "
                f"WHERE {_MAY_TAKE_LEASE} AND coalesce({_SUCCESSOR}, %(instance)s) = %(instance)s RETURNING 1",
                token=lease.token,
                loss_cause=lease.loss_cause,
                timeline=node_row.timeline,
                **_get_head_parameters(node_row.head),
            )
        )

    def replace_log(self, node_row: NodeRow, lease: Lease, store_id: int, snapshot: SnapshotRow) -> bool:
        """As `acquire_lease`, but also make `snapshot` the head of the log.

        The old records stay until they are trimmed. They all precede `snapshot`, and none leads to it.
        """
        return bool(
            self._execute(
                f"UPDATE qmgr_nodes SET {_TAKE_LEASE}, store_id = %(store_id)s, log_bytes = 0, "
                "head_number = %(number)s, head_run = %(run)s, snapshot_id = %(snapshot_id)s "
                f"WHERE {_MAY_TAKE_LEASE} AND {_IS_SNAPSHOT_COMPLETE} RETURNING 1",
                token=lease.token,
                loss_cause=lease.loss_cause,
                timeline=node_row.timeline,
                store_id=store_id,
                snapshot_id=snapshot.id,
                **snapshot.position._asdict(),
                **_get_head_parameters(node_row.head),
            )
        )

    def renew_lease(self, token: int, head: LogPosition) -> bool:
        """Renew the lease `token` if the log ends at `head`, and return whether it does."""
        statement = f"UPDATE qmgr_nodes SET {_RENEW_LEASE} WHERE {_IS_AT_HEAD} AND lease_token = %(token)s RETURNING 1"
        return bool(self._execute(statement, token=token, **_get_head_parameters(head)))

    def release_lease(self, token: int) -> None:
        """End the lease `token`. Its holder must have stopped all output."""
        self._execute(
            "UPDATE qmgr_nodes SET lease_token = NULL WHERE node = %(node)s AND lease_token = %(token)s", token=token
        )

    def request_switchover(self, successor: str) -> None:
        """Ask the active instance to release its lease to `successor`."""
        self._execute(
            "UPDATE qmgr_nodes SET successor = %(successor)s, "
            "successor_until = clock_timestamp() + make_interval(secs => %(timeout)s) WHERE node = %(node)s",
            successor=successor,
            timeout=SUCCESSOR_TIMEOUT,
        )

    def verify_timeline(self, token: int, timeline: str) -> None:
        """Record that the holder of `token` has continued the log on `timeline`, and has reported any loss."""
        self._execute(
            "UPDATE qmgr_nodes SET verified_timeline = %(timeline)s, loss_cause = NULL "
            "WHERE node = %(node)s AND lease_token = %(token)s",
            token=token,
            timeline=timeline,
        )

    # The log.

    def append_record(self, token: int, record: LogRecord) -> bool:
        """Append `record` and renew the lease, if that is `token` and the log ends where `record` starts."""
        return bool(
            self._execute(
                f"""WITH lease AS (
                    UPDATE qmgr_nodes SET {_RENEW_LEASE}, head_number = %(number)s, head_run = %(run)s,
                        log_bytes = log_bytes + %(size_bytes)s
                    WHERE {_IS_AT_HEAD} AND lease_token = %(token)s RETURNING node)
                INSERT INTO qmgr_log (node, number, run, previous_number, previous_run, checksum, payload)
                SELECT node, %(number)s, %(run)s, %(head_number)s, %(head_run)s, %(checksum)b, %(payload)b FROM lease
                RETURNING 1""",
                token=token,
                size_bytes=len(record.payload) + RECORD_OVERHEAD_BYTES,
                checksum=record.checksum,
                payload=record.payload,
                **record.position._asdict(),
                **_get_head_parameters(record.previous),
            )
        )

    def read_records(self, start_number: int, end_number: int) -> list[LogRecord]:
        """Return the first few records whose last commit is after `start_number` and at most `end_number`."""
        rows = self._execute(
            """SELECT previous_number, previous_run, number, run, checksum, payload FROM (
                SELECT *, sum(length(payload)) OVER (ORDER BY number) - length(payload) AS offset_bytes FROM (
                    SELECT * FROM qmgr_log WHERE node = %(node)s AND number > %(start)s AND number <= %(end)s
                    ORDER BY number LIMIT %(max_count)s) AS first_records
            ) AS sized_records WHERE offset_bytes < %(max_bytes)s ORDER BY number""",
            start=start_number,
            end=end_number,
            max_count=_MAX_READ_RECORDS,
            max_bytes=_MAX_READ_BYTES,
        )
        return [LogRecord(LogPosition(*row[:2]), LogPosition(*row[2:4]), *row[4:]) for row in rows]

    def trim_log(self, end_number: int) -> bool:
        """Delete some records up to `end_number` that the snapshot contains, and return whether there were any."""
        return bool(
            self._execute(
                """DELETE FROM qmgr_log WHERE node = %(node)s AND number IN (
                    SELECT number FROM qmgr_log WHERE node = %(node)s AND number <= least(%(end)s, (
                        SELECT coalesce(max(number), 0) FROM qmgr_snapshots
                        WHERE id = (SELECT snapshot_id FROM qmgr_nodes WHERE node = %(node)s)))
                    ORDER BY number LIMIT %(max_count)s) RETURNING 1""",
                end=end_number,
                max_count=_MAX_TRIMMED_RECORDS,
            )
        )

    # Instances.

    def write_report(self, report: InstanceReport) -> None:
        """Replace this instance's report."""
        self._execute(
            """INSERT INTO qmgr_instances (node, name, report, number, reported_at)
            VALUES (%(node)s, %(instance)s, %(report)s::jsonb, %(number)s, clock_timestamp())
            ON CONFLICT (node, name) DO UPDATE SET report = excluded.report, number = excluded.number,
                reported_at = excluded.reported_at""",
            report=msgspec.json.encode(report).decode(),
            number=report.position and report.position.number,
        )

    def list_instances(self) -> list[InstanceRow]:
        """Return every instance that has reported, by name."""
        rows = self._execute(
            """SELECT report::text, extract(epoch FROM clock_timestamp() - reported_at)::float8,
                CASE WHEN number IS NOT NULL THEN coalesce((
                    SELECT extract(epoch FROM clock_timestamp() - written_at)::float8 FROM qmgr_log
                    WHERE node = %(node)s AND number > instance.number ORDER BY number LIMIT 1), 0) END
            FROM qmgr_instances AS instance WHERE node = %(node)s ORDER BY name"""
        )
        return [InstanceRow(msgspec.json.decode(report, type=InstanceReport), *rest) for report, *rest in rows]

    def delete_instance(self, name: str) -> bool:
        """Delete the report of the instance `name`, and return whether it had one."""
        statement = "DELETE FROM qmgr_instances WHERE node = %(node)s AND name = %(name)s RETURNING 1"
        return bool(self._execute(statement, name=name))

    # Snapshots.

    def begin_snapshot(self, snapshot_id: int, purpose: SnapshotPurpose, position: LogPosition) -> None:
        """Create a snapshot that has no blocks yet."""
        self._execute(
            "INSERT INTO qmgr_snapshots (id, node, instance, purpose, number, run) "
            "VALUES (%(id)s, %(node)s, %(instance)s, %(purpose)s, %(number)s, %(run)s)",
            id=snapshot_id,
            purpose=str(purpose),
            **position._asdict(),
        )

    def write_block(self, snapshot_id: int, block_index: int, content: bytes) -> None:
        """Add a block to a snapshot."""
        self._execute(
            "WITH snapshot AS (UPDATE qmgr_snapshots SET updated_at = clock_timestamp() WHERE id = %(id)s) "
            "INSERT INTO qmgr_snapshot_blocks VALUES (%(id)s, %(index)s, %(content)b)",
            id=snapshot_id,
            index=block_index,
            content=content,
        )

    def finish_snapshot(self, snapshot: SnapshotRow) -> None:
        """Record that `snapshot` has all its blocks."""
        self._execute(
            "UPDATE qmgr_snapshots SET size_bytes = %(size_bytes)s, checksum = %(checksum)b WHERE id = %(id)s",
            id=snapshot.id,
            size_bytes=snapshot.size_bytes,
            checksum=snapshot.checksum,
        )

    def publish_snapshot(self, token: int, snapshot: SnapshotRow, covered_bytes: int) -> None:
        """Make the log start from `snapshot`, if the lease is `token`. It replaces `covered_bytes` of the log.

        Nothing changes if `snapshot` is older than the current one, or has commits that the log has lost.
        """
        self._execute(
            "UPDATE qmgr_nodes SET snapshot_id = %(snapshot_id)s, "
            "log_bytes = greatest(log_bytes - %(covered_bytes)s, 0) "
            "WHERE node = %(node)s AND lease_token = %(token)s AND head_number >= %(number)s "
            f"AND {_IS_SNAPSHOT_COMPLETE} "
            "AND NOT EXISTS (SELECT FROM qmgr_snapshots WHERE id = snapshot_id AND number > %(number)s)",
            token=token,
            snapshot_id=snapshot.id,
            number=snapshot.position.number,
            covered_bytes=covered_bytes,
        )

    def list_snapshots(self, purpose: SnapshotPurpose) -> list[SnapshotRow]:
        """Return the complete snapshots that have `purpose`, oldest first."""
        rows = self._execute(
            f"SELECT {_SNAPSHOT_COLUMNS} FROM qmgr_snapshots "
            "WHERE node = %(node)s AND purpose = %(purpose)s AND checksum IS NOT NULL ORDER BY updated_at",
            purpose=str(purpose),
        )
        return [SnapshotRow(*row[:2], LogPosition(*row[2:4]), *row[4:]) for row in rows]  # type: ignore[call-arg]

    def read_block(self, snapshot_id: int, block_index: int) -> bytes | None:
        """Return a block of a snapshot, or None if there is no such block."""
        statement = "SELECT content FROM qmgr_snapshot_blocks WHERE snapshot_id = %(id)s AND block_index = %(index)s"
        return next((content for (content,) in self._execute(statement, id=snapshot_id, index=block_index)), None)

    def list_unused_snapshot_ids(self) -> list[int]:
        """Return the ids of abandoned uploads, and of the base snapshots that a later one has replaced."""
        rows = self._execute(
            """SELECT id FROM qmgr_snapshots AS snapshot JOIN qmgr_nodes USING (node)
            WHERE node = %(node)s AND id <> snapshot_id AND (purpose = 'base' OR checksum IS NULL) AND (
                extract(epoch FROM clock_timestamp() - updated_at) > %(timeout)s
                OR purpose = 'base' AND number < (SELECT number FROM qmgr_snapshots WHERE id = snapshot_id))""",
            timeout=12 * max(REPORT_TIMEOUT, self.lease_seconds),
        )
        return [snapshot_id for (snapshot_id,) in rows]

    def delete_snapshot(self, snapshot_id: int) -> None:
        """Delete a snapshot, in statements that are short however large it is, unless the log starts from it."""
        # The database may fail over between any two statements, to a state in which the snapshot is in use again.
        is_unused: Final = "NOT EXISTS (SELECT FROM qmgr_nodes WHERE snapshot_id = %(id)s)"
        self._execute(f"UPDATE qmgr_snapshots SET checksum = NULL WHERE id = %(id)s AND {is_unused}", id=snapshot_id)
        while self._execute(
            f"DELETE FROM qmgr_snapshot_blocks WHERE snapshot_id = %(id)s AND {is_unused} AND block_index IN "
            "(SELECT block_index FROM qmgr_snapshot_blocks WHERE snapshot_id = %(id)s LIMIT 32) RETURNING 1",
            id=snapshot_id,
        ):
            pass
        self._execute(f"DELETE FROM qmgr_snapshots WHERE id = %(id)s AND {is_unused}", id=snapshot_id)

    def _execute(self, statement: LiteralString, **parameters: object) -> list[tuple[Any, ...]]:
        return self._session.execute(statement, self._common_parameters | parameters)


def _get_head_parameters(head: LogPosition) -> dict[str, int]:
    return {"head_number": head.number, "head_run": head.run}
