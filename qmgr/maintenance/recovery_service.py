"""The daemon's service for restore detection, orphaned stores and salvage."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from shlex import quote
from typing import Final

import trio

from qmgr.api.metrics import MetricFamily, build_scalar_metric
from qmgr.api.reports import Problem
from qmgr.api.salvage import BeginSalvage, FinishSalvage, SalvageEntries
from qmgr.broker.context import HandlerContext, HandlerTable
from qmgr.broker.core import Broker
from qmgr.broker.session import Call
from qmgr.config import Network
from qmgr.handlers import salvage
from qmgr.maintenance.commit_file import CommitFile, open_commit_files
from qmgr.maintenance.orphans import OrphanedStore, OrphanFinder, record_salvaged
from qmgr.maintenance.replaced import finish_restore
from qmgr.server.runtime import Runtime
from qmgr.server.service import CommitStep, Service
from qmgr.store.files import DATA_FILE

SCAN_INTERVAL: Final = 30.0
#: The maximum seconds that startup waits for the first scan, so that the first `status` has its result.
FIRST_SCAN_TIMEOUT: Final = 0.25


class RecoveryService(Service):
    """Detects a restored store at startup, maintains the commit file, and handles salvage requests."""

    def __init__(self, runtime: Runtime) -> None:
        self._broker = runtime.broker
        self._nursery = runtime.nursery
        self._monitor = OrphanMonitor(runtime.broker)
        self._commit_file: CommitFile | None = None

    async def start(self) -> None:
        broker = self._broker
        # The leftover files of an interrupted restore only use disk space, so an error must not prevent the start.
        with suppress(OSError):
            finish_restore(broker.queues.config.data)
        commit_files = open_commit_files(broker.store, broker.network)
        if any(commit_file.is_store_older() for commit_file in commit_files):
            broker.store.restores.record_restore_at_start(
                f"The store of {broker.name} lacks its last commits: it was restored from an older copy, "
                "or the end of its journal was damaged or deleted."
            )
        broker.store.restores.finish_start()
        broker.commit()
        for commit_file in commit_files:
            commit_file.start_recording()
            self._nursery.start_soon(_close_at_exit, commit_file)
        self._commit_file = next(iter(commit_files), None)
        self._nursery.start_soon(self._monitor.scan_repeatedly)
        with trio.move_on_after(FIRST_SCAN_TIMEOUT):
            await self._monitor.first_scan_done.wait()

    def reconfigure(self, network: Network) -> CommitStep:
        return self._monitor.request_scan

    def get_handlers(self) -> HandlerTable:
        return {
            BeginSalvage: salvage.begin_salvage,
            SalvageEntries: salvage.store_entries,
            FinishSalvage: self._monitor.finish_salvage,
        }

    def get_problems(self) -> Iterator[Problem]:
        return self._monitor.list_problems()

    def get_metrics(self) -> Iterable[MetricFamily]:
        return self._monitor.list_metrics()

    def record_commit(self, duration: float) -> None:
        if self._commit_file:
            self._commit_file.record_commit()


async def _close_at_exit(commit_file: CommitFile) -> None:
    with closing(commit_file):
        await trio.sleep_forever()


class OrphanMonitor:
    """Maintains the list of orphaned stores. A thread scans them, so that `status` never reads files."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._finder = OrphanFinder(broker.queues.config.data)
        self._orphans: list[OrphanedStore] = []
        self._salvaged_ids: set[str] = set()
        self._scan_requested = trio.Event()
        self.first_scan_done = trio.Event()

    def request_scan(self) -> None:
        """Start the next scan without waiting for `SCAN_INTERVAL`."""
        self._scan_requested.set()

    async def scan_repeatedly(self) -> None:
        """Scan every `SCAN_INTERVAL` seconds until cancelled, and log each new orphan."""
        while True:
            self._scan_requested = trio.Event()
            nodes = self._broker.network.nodes
            directories = {node.data for node in nodes.values()}
            find_orphans = self._finder.find_orphans
            orphans = await trio.to_thread.run_sync(find_orphans, set(nodes), directories, abandon_on_cancel=True)
            for orphan in orphans:
                if orphan not in self._orphans:
                    directory, count = str(orphan.directory), orphan.message_count
                    self._broker.log.log_event("orphaned store", logging.WARNING, directory=directory, messages=count)
            self._orphans = orphans
            self.first_scan_done.set()
            with trio.move_on_after(SCAN_INTERVAL):
                await self._scan_requested.wait()

    def list_orphans(self) -> list[OrphanedStore]:
        """Return the stores of the last scan that have not been salvaged or deleted since."""
        return [
            orphan
            for orphan in self._orphans
            if orphan.source_id not in self._salvaged_ids and os.path.exists(orphan.directory / DATA_FILE)
        ]

    def list_problems(self) -> Iterator[Problem]:
        """Yield a problem for each orphaned store."""
        for orphan in self.list_orphans():
            if orphan.message_count is None:
                contents = "is damaged, and may hold undelivered messages"
            else:
                contents = f"holds {orphan.message_count:,} undelivered message{'s' * (orphan.message_count > 1)}"
            owner = f" of {orphan.node}" if orphan.node else ""
            yield Problem(
                "orphaned store",
                f"The store{owner} in {orphan.directory} is not in use, and {contents}. "
                f"Delete it, or deliver them with: qmgr salvage {quote(str(orphan.directory))}",
            )

    def list_metrics(self) -> Iterator[MetricFamily]:
        """Yield the gauge `qmgr_orphaned_stores`."""
        help_text = "Stores that no node runs on, and that hold undelivered messages."
        yield build_scalar_metric("qmgr_orphaned_stores", help_text, len(self.list_orphans()))

    def finish_salvage(self, context: HandlerContext, request: FinishSalvage, call: Call) -> None:
        """Handle `FinishSalvage`, and stop reporting its source as an orphan."""
        salvage.finish_salvage(context, request, call)
        self._salvaged_ids.add(request.source)
        # If this write fails, the only effect is that `status` reports the store again after a restart.
        with suppress(OSError):
            record_salvaged(context.queues.config.data, request.source)
