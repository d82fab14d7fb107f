"""Migrates or repairs the store before the node starts, and reports its progress."""

import logging
import math
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import Final

import trio

from qmgr.broker.log import Log
from qmgr.daemon.systemd import Notifier
from qmgr.errors import StoreFailed
from qmgr.store.clock import to_datetime
from qmgr.store.database import Database
from qmgr.store.environment import Environment
from qmgr.store.errors import ReopenRequired, StorageEngineError
from qmgr.store.progress import Progress
from qmgr.store.store import Store, is_maintenance_due

#: Seconds between two reports to the log and to systemd.
REPORT_INTERVAL: Final = 5.0


class StartupProgress:
    """A `Progress` that also logs, and extends systemd's start timeout."""

    def __init__(self, progress: Progress, notifier: Notifier, log: Log) -> None:
        self._progress = progress
        self._notifier = notifier
        self._log = log
        self._reported_at = -math.inf

    def __call__(self, stage: str, completed_count: int, total: int | None) -> None:
        self._progress(stage, completed_count, total)
        if time.monotonic() - self._reported_at >= REPORT_INTERVAL:
            self._reported_at = time.monotonic()
            self._log.log_event("preparing the store", stage=stage, done=completed_count, total=total)
            trio.run(self._notifier.extend_timeouts, f"{stage}: {completed_count:,} of {total:,}" if total else stage)


async def feed_watchdog_during_write_back(db: Database, notifier: Notifier) -> None:
    """Run until cancelled. A write-back blocks the event loop, and a kill by systemd would lose the only copy."""
    cancel_event = threading.Event()

    def send_pings() -> None:
        while not cancel_event.wait(REPORT_INTERVAL):
            if isinstance(db.failure, ReopenRequired):
                trio.run(notifier.extend_timeouts, "Writing the store back. Do not stop the node.")

    threading.Thread(target=send_pings, daemon=True).start()
    try:
        await trio.sleep_forever()
    finally:
        cancel_event.set()


def maintain_store(directory: Path, node: str, progress: Progress, log: Log) -> None:
    """Finish any migration or repair that is due. It may be killed at any point, and continues at the next start."""
    try:
        with closing(Database(directory)) as db:
            is_due, torn_at = is_maintenance_due(db), db.recovered_journal.torn_at
        if torn_at is not None:
            log.log_event("unconfirmed journal tail discarded", logging.WARNING, written_at=to_datetime(torn_at))
        if is_due:
            Store(directory, node, Environment(), progress).close()
            progress("Done", 1, 1)
    except StorageEngineError as error:
        raise StoreFailed(f"The store of {node} failed ({error}). Check the disk, then run: qmgr verify") from None
