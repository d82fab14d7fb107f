"""Runs the real `HaService` and its tasks on simulated threads, in place of trio and child processes."""

import shutil
from contextlib import closing, suppress
from types import SimpleNamespace

from qmgr.api.salvage import BeginSalvage, FinishSalvage, SalvageEntries
from qmgr.ha import service, tasks
from qmgr.ha.rows import DatabaseUnavailable, SnapshotPurpose
from qmgr.ha.snapshots import download_snapshot
from qmgr.handlers import salvage
from qmgr.maintenance.salvage import salvage_store
from qmgr.store.files import DATA_FILE
from qmgr.store.progress import ignore_progress
from tests.simulation.scheduler import Violation

SALVAGE_HANDLERS = {
    BeginSalvage: salvage.begin_salvage,
    SalvageEntries: salvage.store_entries,
    FinishSalvage: salvage.finish_salvage,
}


async def call_inline(function):
    """A substitute for `service._call_in_thread`."""
    return function()


def run_coroutine(coroutine):
    """Run `coroutine`, whose awaits all block the calling thread."""
    with suppress(StopIteration):
        coroutine.send(None)
        raise AssertionError(f"{coroutine} awaits trio, which the simulation does not run")


class SimulatedService(service.HaService):
    """The service of `instance`, which holds `lease`. It is also its own driver."""

    def __init__(self, instance, broker, lease, log_writer):
        self._instance = instance
        nursery = SimpleNamespace(start_soon=lambda function: None)
        runtime = SimpleNamespace(broker=broker, driver=self, nursery=nursery)
        settings = SimpleNamespace(create_database=instance.create_database)
        super().__init__(runtime, settings, lease, log_writer, None, instance.stop_node)
        self._threads = []

    def start_threads(self):
        self._threads = [
            self._instance.process.start_thread(self._repeat_blocking_step, step, interval)
            for step, interval in (
                (self._monitor_lease, service.MONITOR_INTERVAL),
                (self._shorten_log, service.MAINTENANCE_INTERVAL),
                (self._salvage_stores, service.MAINTENANCE_INTERVAL),
            )
        ]

    def close(self):
        for thread in self._threads:
            self._instance.process.cancel_thread(thread)
        self._database.close()

    async def call_when_ready(self, function):
        return self._instance.call_in_loop(function)

    async def wait_for_commit(self):
        self._instance.wait_for_callback(self._broker.call_after_commit)

    def _repeat_blocking_step(self, step, interval):
        while True:
            with suppress(DatabaseUnavailable):
                run_coroutine(step())
            self._instance.process.sleep(interval)

    async def _run_child_process(self, name):
        instance = self._instance
        directory = instance.directory.with_name(f"{instance.label}-{name}")
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        instance.scheduler.log_event(instance.label, "starts the task", name)
        instance.process.sleep(instance.scheduler.random.uniform(0.01, 0.3))
        with closing(instance.create_database()) as database:
            (self._publish_snapshot if name == "snapshot" else self._salvage_snapshots)(database, directory)
        instance.scheduler.log_event(instance.label, "ends the task", name)
        return []

    def _publish_snapshot(self, database, directory):
        # LMDB cannot open one file twice in a process, so the task reads a copy.
        (directory / DATA_FILE).write_bytes(self._instance.back_up().content)
        settings = SimpleNamespace(data_directory=directory)
        tasks.publish_snapshot(database, tasks.Task("snapshot", settings, self._lease.token))

    def _salvage_snapshots(self, database, directory):
        for snapshot in database.list_snapshots(SnapshotPurpose.SALVAGE):
            download_snapshot(database, snapshot, directory, ignore_progress)
            result = salvage_store(self._instance.create_blocking_client(), directory)
            self._instance.scheduler.log_event(self._instance.label, "salvages", result.salvaged, "messages")
            if result.unreadable:
                raise Violation(f"the store of {snapshot.instance} is damaged: {result.findings}")
            if not result.unplaced:
                database.delete_snapshot(snapshot.id)
