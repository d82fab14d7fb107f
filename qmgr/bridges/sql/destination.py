"""Runs a destination: drains a system's inbox into a table. A message is acked only once its row is committed."""

import time
from typing import Final

from qmgr.api.messaging import Verdict
from qmgr.bridges.context import BridgeContext
from qmgr.bridges.inbox import Inbox
from qmgr.bridges.report import BridgeReport
from qmgr.bridges.sql.database import Database
from qmgr.bridges.sql.inbox_table import InboxTable
from qmgr.bridges.sql.requests import RecordInboxPosition
from qmgr.client.message import Message
from qmgr.client.sync import Client
from qmgr.config.sql import SqlDestination

BATCH_SIZE: Final = 4096
REPORT_INTERVAL: Final = 1.0
#: Seconds between checks for ids that can be forgotten.
FORGET_INTERVAL: Final = 600.0
#: Seconds. A lease also ends with the process. A shorter one would count a database that hangs against the messages.
LEASE: Final = 7 * 86400.0


class Destination:
    """Inserts messages over one connection. The constructor and `run` raise the database's errors."""

    def __init__(self, context: BridgeContext[SqlDestination], client: Client, database: Database) -> None:
        self._context = context
        self._endpoint = context.assignment.endpoint
        self._client = client
        self._inbox = Inbox(client, context.assignment.system)
        self._table = InboxTable(database, self._endpoint, context.assignment.system)
        self._report_at = self._forget_at = 0.0
        self._was_drained = False

    def run(self) -> None:
        """Transfer messages until the bridge is stopped, then release the unsettled ones."""
        self._record_position()
        try:
            while not self._context.stopping.is_set():
                messages = self._inbox.fetch_messages(BATCH_SIZE, lease=LEASE, with_successors=True)
                if messages:
                    self._transfer_messages(messages)
                else:
                    self._maintain_tables()
        finally:
            self._inbox.release_messages()

    def _transfer_messages(self, messages: list[Message]) -> None:
        for settled_messages, error in self._table.insert_messages(messages):
            if not error:
                self._record_position()
            self._inbox.settle_messages(settled_messages, Verdict.FAIL if error else Verdict.ACK, error)
            self._send_report()
            if self._context.stopping.is_set():
                return
        self._forget_old_ids()

    def _record_position(self) -> None:
        assignment = self._context.assignment
        self._client.call(RecordInboxPosition(assignment.name, assignment.system, self._table.position))

    def _maintain_tables(self) -> None:
        if time.monotonic() >= self._report_at:
            self._table.check_connection()
            self._send_report()
        self._was_drained = True
        self._forget_old_ids()

    def _forget_old_ids(self) -> None:
        # A message that an earlier session inserted but did not ack may be anywhere in the backlog, and of any age.
        if self._was_drained and time.monotonic() >= self._forget_at:
            has_more = self._table.forget_ids(time.time() - self._endpoint.history)
            self._forget_at = 0.0 if has_more else time.monotonic() + FORGET_INTERVAL

    def _send_report(self) -> None:
        if time.monotonic() >= self._report_at:
            self._report_at = time.monotonic() + REPORT_INTERVAL
            self._context.send_report(BridgeReport("running", f"inserting into the table {self._endpoint.table}"))
