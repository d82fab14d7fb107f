"""The simulator's model of `NodeDatabase` returns what PostgreSQL returns, for random sequences of statements.

Time passes only in steps of `TIME_UNIT`, by which the stored timestamps are moved back. The early end of a lease whose
session is gone needs real time, and is not compared here.
"""

from collections import Counter
from contextlib import ExitStack, closing
from random import Random

import pytest

from qmgr.ha import database as database_module
from qmgr.ha.database import NodeDatabase
from qmgr.ha.rows import Activity, InstanceReport, InstanceRow, Lease, LogRecord, NodeRow, SnapshotPurpose, SnapshotRow
from qmgr.store.commit_log import LogPosition
from tests.harness.ha import create_database
from tests.simulation.ha import statements
from tests.simulation.ha.postgres import Server
from tests.simulation.scheduler import Scheduler

pytestmark = pytest.mark.slow

#: In seconds. It is far longer than the test.
TIME_UNIT = 10_000
LEASE_SECONDS = TIME_UNIT / 2
STEP_COUNT = 400
SHIFT_TIMESTAMPS = """
UPDATE qmgr_nodes SET renewed_at = renewed_at - interval '{0}s', successor_until = successor_until - interval '{0}s';
UPDATE qmgr_log SET written_at = written_at - interval '{0}s';
UPDATE qmgr_instances SET reported_at = reported_at - interval '{0}s';
UPDATE qmgr_snapshots SET updated_at = updated_at - interval '{0}s';
"""


def round_times(result):
    """Return `result` with each duration as a whole number of `TIME_UNIT`."""
    if isinstance(result, list):
        return list(map(round_times, result))
    if isinstance(result, NodeRow | InstanceRow):
        return result._make(round(value / TIME_UNIT) if isinstance(value, float) else value for value in result)
    return result


class Comparison:
    """Runs each statement on PostgreSQL and on the model, as one of two instances."""

    def __init__(self, databases):
        self._databases = databases
        self._scheduler = Scheduler(0)
        self._random = Random(0)
        self._server = Server(self._scheduler)
        self._server.timeline = self._server.tables.verified_timeline = databases[0].read_node().timeline
        self._pid = self._server.open_session()
        self._snapshots = []
        #: By statement and the truth value of its result.
        self.result_counts = Counter()

    def compare_statement(self, name, *arguments, database=None):
        database = database or self._random.choice(self._databases)
        # Distinct times keep the order of `list_snapshots`.
        self._scheduler.run_for(1e-3)
        expected = getattr(database, name)(*arguments)
        actual = self._server.run_statement(self._pid, database.instance, LEASE_SECONDS, name, *arguments)
        if name == "list_unused_snapshot_ids":
            expected, actual = sorted(expected), sorted(actual)
        assert round_times(actual) == round_times(expected), (name, arguments)
        self.result_counts[name, bool(expected)] += 1
        return expected

    def run_random_step(self):
        """Run a statement whose arguments are usually current, and then compare everything that can be read."""
        choice, compare = self._random.choice, self.compare_statement
        node_row = compare("read_node")
        token = choice([node_row.lease_token or 0] * 4 + [0])
        head = choice([node_row.head] * 4 + [node_row.head._replace(run=7)])
        next_position = LogPosition(node_row.head.number + choice((1, 3)), choice((1, 2)))
        timeline = choice([node_row.timeline] * 4 + ["other"])
        seen_row = node_row._replace(head=head, timeline=timeline)
        lease = Lease(self._random.getrandbits(62), head, timeline, choice((None, "A loss.")))
        position = LogPosition(max(node_row.head.number + choice((-9, -2, 0, 2)), 1), 1)
        report = InstanceReport(name="", version="1", activity=Activity.FOLLOWING, position=choice((position, None)))
        snapshot = choice(self._snapshots[-3:] or [SnapshotRow(0, "a", position, 0, b"")])
        steps = [
            *[(compare, "append_record", token, LogRecord(head, next_position, b"sum", bytes(choice((0, 9)))))] * 3,
            *[(compare, "publish_snapshot", token, snapshot, choice((0, 3000)))] * 2,
            (compare, "acquire_lease", seen_row, lease),
            (compare, "acquire_lease", seen_row, lease),
            (compare, "renew_lease", token, head),
            (compare, "release_lease", token),
            (compare, "request_switchover", choice("ab")),
            (compare, "verify_timeline", token, timeline),
            (compare, "trim_log", position.number),
            (compare, "write_report", report),
            (compare, "delete_instance", choice("ab")),
            (compare, "delete_snapshot", choice((snapshot.id, node_row.snapshot_id or 0))),
            (self._upload_snapshot, position),
            (self._upload_snapshot, position),
            (self._advance_time, choice((1, 1, 7)) * TIME_UNIT),
        ]
        if snapshot.position.number > node_row.head.number:
            steps += [(compare, "replace_log", seen_row, lease, 5, snapshot)] * 4
        action, *arguments = choice(steps)
        action(*arguments)
        compare("read_records", position.number - 5, position.number + 1)
        compare("read_block", snapshot.id, choice((0, 1, 2)))
        compare("list_instances")
        compare("list_snapshots", choice(list(SnapshotPurpose)))
        compare("list_unused_snapshot_ids")

    def _upload_snapshot(self, position):
        database, purpose = self._random.choice(self._databases), self._random.choice(["base"] * 3 + ["salvage"])
        snapshot = SnapshotRow(len(self._snapshots) + 1, database.instance, position, 2, b"sum")
        self._snapshots.append(snapshot)
        self.compare_statement("begin_snapshot", snapshot.id, SnapshotPurpose(purpose), position, database=database)
        for block_index in range(2):
            self.compare_statement("write_block", snapshot.id, block_index, bytes([block_index]))
        if self._random.random() < 0.8:
            self.compare_statement("finish_snapshot", snapshot)

    def _advance_time(self, seconds):
        self._scheduler.run_for(seconds)
        self._databases[0]._session.execute(SHIFT_TIMESTAMPS.format(seconds))


def test_model_returns_the_results_of_postgres(postgres, monkeypatch):
    for module in (database_module, statements):
        monkeypatch.setattr(module, "SUCCESSOR_TIMEOUT", LEASE_SECONDS)
    monkeypatch.setattr(statements, "MAX_RECORDS_PER_STATEMENT", STEP_COUNT)
    connection_string = postgres.get_connection_string(database=create_database(postgres))
    with ExitStack() as cleanup:
        databases = [
            cleanup.enter_context(closing(NodeDatabase(connection_string, "HQ", name, LEASE_SECONDS))) for name in "ab"
        ]
        databases[0].create_node()
        comparison = Comparison(databases)
        for _ in range(STEP_COUNT):
            comparison.run_random_step()
    for name in ("acquire_lease", "replace_log", "renew_lease", "append_record", "trim_log", "delete_instance"):
        assert comparison.result_counts[name, True]
        assert comparison.result_counts[name, False]
