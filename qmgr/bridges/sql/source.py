"""Runs a source: publishes the rows of an outbox, and deletes each once the node has synced it.

After a crash between the two, the row is published again, and the node drops it by its dedupe key.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Final

from qmgr.bridges.context import BridgeContext
from qmgr.bridges.publishing import CAPACITY_ERRORS, pause_source
from qmgr.bridges.report import BridgeReport
from qmgr.bridges.sql.database import Database
from qmgr.bridges.sql.outbox_table import OutboxRow, OutboxTable, RowCounts
from qmgr.bridges.sql.publisher import NodeReloaded, RowPublisher
from qmgr.bridges.sql.requests import GetReloadCount, RecordOutboxOwner, RecordOutboxReplay
from qmgr.client.sync import Client
from qmgr.config.sql import SqlSource
from qmgr.errors import ConfigError

REPORT_INTERVAL: Final = 0.5
#: Seconds that a new owner of the table waits for the earlier one to finish its batch.
HANDOVER_TIMEOUT: Final = 30.0
#: Seconds. The process must report in time, and notice a stop.
_MAX_WAIT: Final = 1.0
_MAX_COUNT_INTERVAL: Final = 30.0
#: Counting the rows of a large backlog takes at most this fraction of the time.
_COUNT_TIME_FRACTION: Final = 0.02


class Source:
    """Transfers the rows of one outbox over one connection. The constructor and `run` raise the database's errors."""

    def __init__(self, context: BridgeContext[SqlSource], client: Client, database: Database) -> None:
        assignment = context.assignment
        self._context = context
        self._client = client
        self._database = database
        self._endpoint = assignment.endpoint
        source_name = f"{assignment.system} on {assignment.node}"
        self._outbox = OutboxTable(database, assignment.endpoint, assignment.max_message_size, source_name)
        self._publisher = RowPublisher(assignment.system, context.send_exchange)
        self._is_paused = False
        self._row_counts = RowCounts(0, 0, "")
        self._report_at = self._count_at = 0.0

    def run(self) -> None:
        """Transfer rows until the bridge is stopped."""
        stopping = self._context.stopping
        poll_interval = self._endpoint.poll_interval or self._database.poll_interval
        self._acquire_table()
        self._wait_for_handover()
        self._retry_rows()
        self._database.listen_for_rows()
        with ThreadPoolExecutor(1) as pool:
            while not stopping.is_set():
                rows = self._outbox.read_rows()
                if rows:
                    self._transfer_backlog(pool, rows)
                else:
                    self._wait_for_rows(poll_interval)

    def _acquire_table(self) -> None:
        """Apply an operator's claim. Raises `ConfigError` if another source owns the table."""
        owner = self._read_other_owner()
        if owner is not None and self._record_owner(owner):
            with self._database.begin_transaction(is_write=True):
                self._outbox.ownership.replace_owner(owner)
        self._require_ownership()
        self._record_owner(None)

    def _wait_for_handover(self) -> None:
        """Wait for an earlier owner to finish its batch, and add an incident after `HANDOVER_TIMEOUT`."""
        outbox, deadline = self._outbox, time.monotonic() + HANDOVER_TIMEOUT
        while (publisher := self._read_other_publisher()) is not None and time.monotonic() < deadline:
            reason = f"waiting up to {HANDOVER_TIMEOUT:.0f} seconds for the source of {publisher} to finish its batch"
            self._context.send_report(BridgeReport("starting", reason))
            if self._context.stopping.wait(REPORT_INTERVAL):
                return
        rows = outbox.read_rows()
        if not rows:
            # An empty batch replaces the record of any unfinished one, none of whose rows is left.
            outbox.finish_rows([], has_next=True)
            outbox.finish_rows([])
        elif publisher is not None:
            self._client.call(RecordOutboxReplay(self._context.assignment.name, publisher, rows[0].id))

    def _read_other_publisher(self) -> str | None:
        with self._database.begin_transaction(is_write=False):
            return self._outbox.ownership.read_other_publisher()

    def _require_ownership(self) -> None:
        if (owner := self._read_other_owner()) is not None:
            assignment = self._context.assignment
            self._record_owner(owner)
            raise ConfigError(
                f"the table {self._endpoint.table} belongs to the source of {owner}, and each system needs its own. "
                f"If that source was moved to {assignment.node}, or this database is a copy, run: "
                f"qmgr sql claim {assignment.name}"
            )

    def _read_other_owner(self) -> str | None:
        ownership = self._outbox.ownership
        with self._database.begin_transaction(is_write=False):
            owner = ownership.read_owner()
        if owner is None:
            raise ConfigError(f"the row of {self._endpoint.table} in qmgr_sources was deleted")
        return None if owner == ownership.name else owner

    def _record_owner(self, owner: str | None) -> bool:
        return self._client.call(RecordOutboxOwner(self._context.assignment.name, owner))

    def _retry_rows(self) -> None:
        """Let the rows that an earlier network file refused be read again. Their ids put them before later rows."""
        self._publisher.reload_count = self._client.call(GetReloadCount())
        last_id = None
        while (
            not self._context.stopping.is_set() and (last_id := self._outbox.clear_config_errors(last_id)) is not None
        ):
            self._send_report()

    def _wait_for_rows(self, timeout: float) -> None:
        stopping, deadline = self._context.stopping, time.monotonic() + timeout
        while not stopping.is_set():
            if time.monotonic() >= self._report_at:
                self._require_ownership()
            self._send_report()
            if self._row_counts.rejected and self._client.call(GetReloadCount()) != self._publisher.reload_count:
                self._retry_rows()
                return
            remaining_time = max(deadline - time.monotonic(), 0)
            if self._database.wait_for_rows(min(remaining_time, _MAX_WAIT), stopping) or remaining_time <= _MAX_WAIT:
                return

    def _transfer_backlog(self, pool: ThreadPoolExecutor, rows: list[OutboxRow]) -> None:
        """Transfer `rows` and those that follow. While a batch is published, the next is read and the last deleted."""
        outbox = self._outbox
        if not outbox.finish_rows([], has_next=True):
            self._require_ownership()
            return
        finished_rows: list[OutboxRow] = []
        while rows:
            future = pool.submit(self._publisher.publish_rows, rows)
            next_rows = [] if self._is_paused else outbox.read_rows({row.id for row in finished_rows + rows})
            if (finished_rows or next_rows) and not outbox.finish_rows(finished_rows, has_next=True):
                next_rows = []
            try:
                finished_rows = future.result()
            except NodeReloaded:
                self._retry_rows()
                finished_rows = []
                break
            except CAPACITY_ERRORS as error:
                outbox.finish_rows([])
                self._is_paused = True
                pause_source(self._context, error, self._get_row_counts().lag)
                return
            if len(finished_rows) < len(rows) or self._context.stopping.is_set():
                next_rows = []
            rows = next_rows
            if rows:
                self._send_report()
        outbox.finish_rows(finished_rows)
        self._send_report()

    def _send_report(self) -> None:
        """Report that the source runs, if that is due or it was paused."""
        if self._is_paused or time.monotonic() >= self._report_at:
            self._is_paused, self._report_at = False, time.monotonic() + REPORT_INTERVAL
            reason = f"reading the table {self._endpoint.table}"
            self._context.send_report(BridgeReport("running", reason, *self._get_row_counts()))

    def _get_row_counts(self) -> RowCounts:
        now = time.monotonic()
        if now >= self._count_at:
            self._row_counts = self._outbox.count_rows()
            self._count_at = now + min((time.monotonic() - now) / _COUNT_TIME_FRACTION, _MAX_COUNT_INTERVAL)
        return self._row_counts
