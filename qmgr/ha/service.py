"""The active instance's service: it reports to the database, keeps the log short, and hands over when asked."""

import logging
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Final, TypeVar

import msgspec
import trio
from msgspec.structs import replace

from qmgr.api.ha import GetHaStatus
from qmgr.api.metrics import MetricFamily
from qmgr.api.reports import Problem
from qmgr.broker.context import HandlerTable
from qmgr.config import Network
from qmgr.ha.log_writer import LogWriter
from qmgr.ha.network_file import OutdatedFile, record_active_file
from qmgr.ha.rows import (
    Activity,
    DatabaseUnavailable,
    InstanceReport,
    InstanceRow,
    Lease,
    NodeRow,
    SnapshotPurpose,
    SnapshotRow,
)
from qmgr.ha.settings import InstanceSettings
from qmgr.ha.status import PROBLEM_SUBJECT, build_status, iter_metrics, iter_problems
from qmgr.ha.tasks import Task, TaskName
from qmgr.maintenance.salvage import SalvageResult
from qmgr.server.runtime import Runtime
from qmgr.server.service import CommitStep, Service
from qmgr.store.database import REPAIR_FILE
from qmgr.store.errors import DamagedRecord
from qmgr.store.incidents import Incident
from qmgr.version import VERSION

R = TypeVar("R")

MONITOR_INTERVAL: Final = 0.25
MAINTENANCE_INTERVAL: Final = 1.0
#: Seconds before a task that has failed runs again.
TASK_RETRY_INTERVAL: Final = 30.0
#: A snapshot is due once the log is larger than both the last snapshot and this many bytes.
MIN_LOG_BYTES: Final = 64 << 20
#: A snapshot waits for an instance that is loading the previous one, until the log has this multiple of that size.
MAX_LOG_MULTIPLE: Final = 4


class HaService(Service):
    """The duties of the instance that holds `lease`. `stop_node` ends them, for a switchover."""

    def __init__(
        self,
        runtime: Runtime,
        settings: InstanceSettings,
        lease: Lease,
        log_writer: LogWriter,
        outdated_file: OutdatedFile | None,
        stop_node: Callable[[], None],
    ) -> None:
        self._runtime = runtime
        self._broker = runtime.broker
        self._settings = settings
        self._lease = lease
        self._log_writer = log_writer
        self._outdated_file = outdated_file
        self._stop_node = stop_node
        self._database = settings.create_database()
        self._task_errors: dict[TaskName, str] = {}
        #: The rows as they were last read.
        self._node_row: NodeRow | None = None
        self._instances: list[InstanceRow] = []
        self._status = build_status(self._database, "active", None, [])

    async def start(self) -> None:
        if self._lease.loss_cause:
            self._broker.store.restores.record_restore_at_start(self._lease.loss_cause)
        self._runtime.nursery.start_soon(self._run_tasks)

    def reconfigure(self, network: Network) -> CommitStep | None:
        is_outdated = self._outdated_file is not None and self._outdated_file.digest == network.digest
        return None if network.pushed or is_outdated else partial(self._record_file, network)

    def get_handlers(self) -> HandlerTable:
        return {GetHaStatus: lambda context, request, call: self._status}

    def get_metrics(self) -> Iterator[MetricFamily]:
        return iter_metrics(self._status)

    def get_problems(self) -> Iterator[Problem]:
        yield from iter_problems(self._status)
        if self._outdated_file:
            yield Problem(PROBLEM_SUBJECT, self._outdated_file.problem_text)
        for name, error in self._task_errors.items():
            yield Problem(PROBLEM_SUBJECT, f"The {name} task has failed, and will be retried: {error}")

    def _record_file(self, network: Network) -> None:
        record_active_file(self._broker.store, network)
        self._outdated_file = None

    def _record_divergence(self, instance: str) -> None:
        """Add an incident for the diverged store of `instance`, unless the takeover's own is still uncleared."""
        incidents = self._broker.store.incidents
        if not any(incident.kind == "restored" for incident in incidents.by_number.values()):
            detail = (
                f"The store of the instance {instance} has commits that the log lacks. Its undelivered messages are "
                "salvaged, and arrive after later ones. Messages that it had delivered may be delivered again. "
                "Repeat any other change that it had confirmed, such as a revoked token or a stopped channel."
            )
            incidents.add_incident(Incident("restored", detail=detail))

    def _raise_damage(self) -> None:
        error = DamagedRecord(f"The store in {self._settings.data_directory} is damaged.")
        self._broker.store.db.mark_failed(error)
        raise error

    async def _run_tasks(self) -> None:
        with closing(self._database):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._repeat_step, self._monitor_lease, MONITOR_INTERVAL)
                nursery.start_soon(self._repeat_step, self._shorten_log, MAINTENANCE_INTERVAL)
                nursery.start_soon(self._repeat_step, self._salvage_stores, MAINTENANCE_INTERVAL)

    async def _repeat_step(self, step: Callable[[], Awaitable[None]], interval: float) -> None:
        while True:
            try:
                await step()
            except DatabaseUnavailable as error:
                self._broker.log.log_rate_limited("database unavailable", "", logging.ERROR, reason=str(error))
                self._status = replace(self._status, database_error=str(error), instances=[], log_bytes=None)
            await trio.sleep(interval)

    async def _monitor_lease(self) -> None:
        database, token = self._database, self._lease.token
        node_row = self._node_row = await _call_in_thread(database.read_node)
        if node_row is None or node_row.lease_token != token:
            # The next commit ends the lease.
            return
        report = InstanceReport(
            name=database.instance,
            version=VERSION,
            activity=Activity.ACTIVE,
            position=self._log_writer.head,
            timeline=node_row.timeline,
        )
        await _call_in_thread(partial(database.write_report, report))
        self._instances = await _call_in_thread(database.list_instances)
        self._status = build_status(database, "active", node_row, self._instances)
        if node_row.successor not in (None, database.instance):
            self._broker.log.log_event("switching over", successor=node_row.successor)
            self._stop_node()
        elif self._lease.timeline != node_row.verified_timeline or node_row.loss_cause:
            # Any incident of the takeover is in the log once a commit has succeeded.
            await self._runtime.driver.call_when_ready(self._broker.store.db.mark_dirty)
            await self._runtime.driver.wait_for_commit()
            await _call_in_thread(partial(database.verify_timeline, token, self._lease.timeline))

    async def _shorten_log(self) -> None:
        database, node_row = self._database, self._node_row
        if node_row is None or node_row.lease_token != self._lease.token:
            return
        for snapshot_id in await _call_in_thread(database.list_unused_snapshot_ids):
            await _call_in_thread(partial(database.delete_snapshot, snapshot_id))
        snapshots = await _call_in_thread(partial(database.list_snapshots, SnapshotPurpose.BASE))
        max_log_bytes = max([MIN_LOG_BYTES, *(row.size_bytes for row in snapshots if row.id == node_row.snapshot_id)])
        reports = [instance.report for instance in self._instances if instance.is_alive]
        if node_row.log_bytes > MAX_LOG_MULTIPLE * max_log_bytes:
            reports = []
        end_number = min(
            (report.position.number for report in reports if report.position), default=node_row.head.number
        )
        while await _call_in_thread(partial(database.trim_log, end_number)):
            pass
        is_awaited = any(
            report.position is None or report.position.number < _get_base_number(snapshots) for report in reports
        )
        if node_row.log_bytes > max_log_bytes and not is_awaited:
            await self._run_child_process("snapshot")

    async def _salvage_stores(self) -> None:
        if snapshots := await _call_in_thread(partial(self._database.list_snapshots, SnapshotPurpose.SALVAGE)):
            await self._runtime.driver.call_when_ready(partial(self._record_divergence, snapshots[0].instance))
            for result in await self._run_child_process("salvage"):
                self._broker.log.log_event(
                    "diverged store salvaged", logging.WARNING, instance=result.source, messages=result.salvaged
                )

    async def _run_child_process(self, name: TaskName) -> list[SalvageResult]:
        """Run the task `name`. After a failure, record it as a problem and wait before returning."""
        process = await trio.lowlevel.open_process(
            [sys.executable, "-P", "-m", Task.__module__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        try:
            async with process.stdin, process.stdout:
                with suppress(trio.BrokenResourceError):
                    await process.stdin.send_all(
                        msgspec.json.encode(Task(name, self._settings, self._lease.token)) + b"\n"
                    )
                output = b"".join([chunk async for chunk in process.stdout])
                await process.wait()
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
        if process.returncode == 0:
            self._task_errors.pop(name, None)
            return msgspec.json.decode(output, type=list[SalvageResult])
        self._task_errors[name] = output.decode(errors="replace").strip() or f"exit status {process.returncode}"
        self._broker.log.log_event("ha task failed", logging.ERROR, task=name, reason=self._task_errors[name])
        if (self._settings.data_directory / REPAIR_FILE).exists():
            # The instance becomes a standby, which replaces the store while the last snapshot is still intact.
            await self._runtime.driver.call_when_ready(self._raise_damage)
        await trio.sleep(TASK_RETRY_INTERVAL)
        return []


def _get_base_number(snapshots: list[SnapshotRow]) -> int:
    return min((snapshot.position.number for snapshot in snapshots), default=0)


async def _call_in_thread(function: Callable[[], R]) -> R:
    return await trio.to_thread.run_sync(function, abandon_on_cancel=True)
