"""Appends the active instance's commits to the log. Commits that wait together share one record."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final

import msgspec
from xxhash import xxh3_64_digest

from qmgr.ha.database import NodeDatabase
from qmgr.ha.rows import OUTPUT_WINDOW, RENEWAL_INTERVAL, DatabaseUnavailable, Lease, LogRecord
from qmgr.store.commit_log import CommitLog, LeaseEnded, LogPosition
from qmgr.store.journal import Change

RETRY_INTERVAL: Final = 0.05
_ENCODER: Final = msgspec.msgpack.Encoder()
decode_commits: Final = msgspec.msgpack.Decoder(list[list[tuple[int, bytes, memoryview | None]]]).decode


class LogWriter(CommitLog):
    """The log of one lease. After its first failure, it appends nothing more."""

    renewal_interval = RENEWAL_INTERVAL

    def __init__(
        self,
        database: NodeDatabase,
        lease: Lease,
        read_boot_time: Callable[[], float],
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        """`read_boot_time` returns seconds that include suspends. No other writer may use `database`."""
        self._database = database
        self._token = lease.token
        self._timeline = lease.timeline
        self._read_boot_time = read_boot_time
        self._sleep = sleep
        self._lock = threading.Lock()
        self._queued_commits: deque[tuple[LogPosition, msgspec.Raw]] = deque()
        self._output_deadline = 0.0
        self._failure: LeaseEnded | None = None
        #: The last commit that is known to be in the log.
        self.head = lease.head

    def submit_commit(self, position: LogPosition, changes: list[Change]) -> Callable[[], None]:
        self._queued_commits.append((position, msgspec.Raw(_ENCODER.encode(changes))))
        return partial(self._append_through, position.number)

    def is_output_allowed(self) -> bool:
        return self._read_boot_time() < self._output_deadline

    def _append_through(self, number: int) -> None:
        with self._lock:
            if number <= self.head.number:
                return
            if self._failure is None:
                commits = [self._queued_commits.popleft() for _ in range(len(self._queued_commits))]
                payload = _ENCODER.encode([changes for _, changes in commits])
                self._failure = self._append_record(
                    LogRecord(self.head, commits[-1][0], xxh3_64_digest(payload), payload)
                )
            if self._failure:
                self._output_deadline = 0.0
                raise self._failure

    def _append_record(self, record: LogRecord) -> LeaseEnded | None:
        """Append `record`, and retry for the length of the lease. Return the failure if that does not succeed."""
        database, is_in_doubt = self._database, False
        deadline = self._read_boot_time() + database.lease_seconds
        while True:
            started_at = self._read_boot_time()
            try:
                # A failover of the database ends the session, so no statement reaches a new timeline before an error.
                if is_in_doubt and (node_row := database.read_node()) and node_row.timeline != self._timeline:
                    return LeaseEnded("PostgreSQL has failed over, so the instances must compare their stores.")
                # A failed attempt may have committed without reaching a synchronous standby. A later write waits.
                is_appended = database.append_record(self._token, record) or (
                    is_in_doubt and database.renew_lease(self._token, record.position)
                )
            except DatabaseUnavailable as error:
                if self._read_boot_time() >= deadline:
                    return LeaseEnded(f"PostgreSQL is unavailable: {error}.")
                is_in_doubt = True
                self._sleep(RETRY_INTERVAL)
                continue
            if not is_appended:
                return LeaseEnded("Another instance has taken the lease, or PostgreSQL has lost the end of the log.")
            self.head, self._output_deadline = record.position, started_at + OUTPUT_WINDOW
            return None
