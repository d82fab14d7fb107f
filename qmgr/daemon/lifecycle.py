"""`qmgr run`: runs a node and its services until a signal stops it."""

import faulthandler
import gc
import logging
import os
import signal
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import closing, nullcontext, suppress
from types import FrameType
from typing import TYPE_CHECKING, Final

import trio

from qmgr import config
from qmgr.broker.log import Log, log_to_stderr
from qmgr.broker.log_writer import flush_log
from qmgr.config import Network
from qmgr.daemon.services import start_services
from qmgr.daemon.startup import StartupProgress, feed_watchdog_during_write_back, maintain_store
from qmgr.daemon.systemd import Notifier
from qmgr.errors import ConfigError, QmgrError, StoreFailed
from qmgr.platform import limits, malloc_tuning
from qmgr.server.runtime import Runtime, open_runtime
from qmgr.store.errors import ReopenRequired, StorageEngineError
from qmgr.store.progress import Progress, ignore_progress
from qmgr.store.replica import reject_standby_store
from qmgr.version import VERSION

if TYPE_CHECKING:
    from qmgr.daemon.instance import ActiveRole, Instance

#: The daemon exits if it has had to reopen its store this many times within this many seconds.
MAX_REOPENINGS: Final = 5
REOPENING_WINDOW: Final = 60.0
#: The objects of one frame or one get should be freed before a collection scans them. The smaller factors keep full
#: collections about as frequent as by default.
GC_THRESHOLDS: Final = (10_000, 3, 3)
_STDERR_DESCRIPTOR: Final = 2
_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


async def serve_node(
    network: Network,
    name: str,
    stop_event: trio.Event,
    role: "ActiveRole | None" = None,
    task_status: trio.TaskStatus[Runtime] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run one node until `stop_event` is set. Several can share a process. A node with `ha` needs its `role`."""
    async with open_runtime(network, name, role.log_writer if role else None) as runtime:
        if role:
            # It may record a restore, which must precede the end of the recovery service's start.
            await runtime.start_service(role.create_service(runtime, stop_event.set))
        await start_services(runtime)
        runtime.start()
        runtime.broker.log.log_event("started", version=VERSION, config=str(network.path), digest=network.digest)
        task_status.started(runtime)
        await stop_event.wait()
    runtime.broker.log.log_event("stopped")


def run_daemon(network: Network, name: str, progress: Progress = ignore_progress) -> None:
    """Run one node until SIGTERM or SIGINT. `progress` reports a migration or repair of its store."""
    log_to_stderr()
    # Otherwise a fault in native code, such as a read error in the store's memory map, would leave no trace.
    faulthandler.enable(_STDERR_DESCRIPTOR)
    limits.raise_open_file_limit()
    try:
        _Daemon(network, name, progress).run_until_stopped()
    finally:
        flush_log()


class _StopRequested(Exception):
    """A stop signal interrupts a migration or repair, which the next start continues."""


class _Daemon:
    """The process's state that is kept while the store is closed and opened again."""

    def __init__(self, network: Network, name: str, progress: Progress) -> None:
        #: The node's own file, as it was last active.
        self._network = network
        self._runtime: Runtime | None = None
        self._name = name
        self._progress = progress
        self._notifier = Notifier.from_environment(os.environ, name)
        self._log = Log(name, time.monotonic)
        self._is_stop_requested = False
        self._is_reload_due = False

    def run_until_stopped(self) -> None:
        for signal_number in _SIGNALS:
            signal.signal(signal_number, self._record_signal)
        try:
            with closing(self._create_instance()) if self._network.nodes[self._name].ha else nullcontext() as instance:
                self._serve_and_reopen(instance)
        except _StopRequested:
            self._log.log_event("stopped")
        except QmgrError as error:
            trio.run(self._notifier.notify_failed, str(error))
            raise

    def _serve_and_reopen(self, instance: "Instance | None") -> None:
        reopen_times: deque[float] = deque(maxlen=MAX_REOPENINGS)
        while True:
            try:
                progress = StartupProgress(self._report_progress, self._notifier, self._log)
                if instance is None:
                    self._serve_alone(progress)
                    return
                with instance.hold_lease(self._network, progress, self._raise_if_stop_requested) as role:
                    self._is_reload_due = True
                    self._reload_if_due()
                    trio.run(self._serve_and_unwrap_errors, role)
                    if self._is_stop_requested:
                        return
            except ReopenRequired as error:
                if len(reopen_times) == MAX_REOPENINGS and time.monotonic() - reopen_times[0] < REOPENING_WINDOW:
                    raise StoreFailed(f"{error} The failure recurs. Check the disk and the memory.") from None
                reopen_times.append(time.monotonic())
                self._log.log_event("reopening the store", logging.ERROR, reason=str(error))
            self._raise_if_stop_requested()
            self._is_reload_due = True
            if self._runtime:
                self._network, self._runtime = self._runtime.local_network, None
            # The next start freezes every object that is left, so the previous broker must be collected first.
            gc.unfreeze()
            gc.collect()

    def _serve_alone(self, progress: Progress) -> None:
        data_directory = self._network.nodes[self._name].data
        reject_standby_store(data_directory)
        maintain_store(data_directory, self._name, progress, self._log)
        self._raise_if_stop_requested()
        self._reload_if_due()
        trio.run(self._serve_and_unwrap_errors, None)

    def _create_instance(self) -> "Instance":
        try:
            from qmgr.daemon.instance import Instance
        except ImportError as error:
            raise ConfigError(
                f"{self._name} has `ha`, which needs the extra `ha` ({error}). In the source directory, run: "
                'pip install ".[ha]"'
            ) from None
        return Instance(self._network, self._name, self._notifier, self._log)

    def _record_signal(self, signal_number: int, frame: FrameType | None = None) -> None:
        if signal_number == signal.SIGHUP:
            self._is_reload_due = True
        else:
            self._is_stop_requested = True

    def _raise_if_stop_requested(self) -> None:
        if self._is_stop_requested:
            raise _StopRequested

    def _report_progress(self, stage: str, completed_count: int, total: int | None) -> None:
        self._raise_if_stop_requested()
        self._progress(stage, completed_count, total)

    def _reload_if_due(self) -> None:
        """Start from the file on disk, as after a restart, unless it is invalid or selects another store."""
        if not self._is_reload_due:
            return
        self._is_reload_due = False
        with suppress(ConfigError):
            reloaded_network = config.load_network(self._network.path)
            node = reloaded_network.nodes.get(self._name)
            active_node = self._network.nodes[self._name]
            if node and node.data == active_node.data and bool(node.ha) == bool(active_node.ha):
                self._network = reloaded_network
                return
        # A reload in the running node rejects the file too, and shows why in `status`.
        self._is_reload_due = True

    async def _serve_and_unwrap_errors(self, role: "ActiveRole | None") -> None:
        try:
            await self._serve_until_signalled(role)
        except BaseExceptionGroup as group:
            # Other tasks may fail on the closed transaction before the one that raised `ReopenRequired` has ended.
            cause: BaseException = group.subgroup(ReopenRequired) or group
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            if isinstance(cause, StorageEngineError):
                cause = StoreFailed(
                    f"The store of {self._name} failed ({cause}). Check the disk, then run: qmgr verify"
                )
            if not isinstance(cause, QmgrError):
                raise
            raise cause from None

    async def _serve_until_signalled(self, role: "ActiveRole | None") -> None:
        stop_event, notifier = trio.Event(), self._notifier
        with trio.open_signal_receiver(*_SIGNALS) as signals:
            async with trio.open_nursery() as nursery:
                runtime: Runtime = await nursery.start(serve_node, self._network, self._name, stop_event, role)
                self._runtime = runtime
                # Objects created at start-up are long-lived, so the garbage collector need not scan them again.
                gc.freeze()
                gc.set_threshold(*GC_THRESHOLDS)
                runtime.nursery.start_soon(malloc_tuning.trim_heap_periodically)
                runtime.nursery.start_soon(feed_watchdog_during_write_back, runtime.broker.store.db, notifier)
                await notifier.notify_ready(runtime)
                runtime.nursery.start_soon(notifier.notify_periodically, runtime)
                runtime.nursery.start_soon(self._handle_signals, signals, runtime, stop_event)

    async def _handle_signals(self, signals: AsyncIterator[int], runtime: Runtime, stop_event: trio.Event) -> None:
        notifier = self._notifier
        while not self._is_stop_requested:
            if self._is_reload_due:
                self._is_reload_due = False
                await notifier.notify_reloading()
                with suppress(QmgrError):
                    await runtime.driver.call_when_ready(runtime.reload_on_signal)
                await notifier.notify_ready(runtime)
            self._record_signal(await anext(signals))
        await notifier.notify_stopping()
        stop_event.set()
