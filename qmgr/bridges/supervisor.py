"""Keeps one child process running for each configured bridge that no operator has stopped.

The supervisor is independent of the kind of bridge. A bridge's process must follow this protocol:

1. Read its assignment, which is one line of JSON, from standard input.
2. Write a `BridgeReport` to standard output whenever its state changes, and at least every `REPORT_TIMEOUT` seconds.
3. At the end of standard input, settle its messages and exit. It therefore never outlives the daemon.

A process that exits is restarted with exponential backoff. To give the reason, it reports "retrying" before it exits.
"""

import logging
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import Final, NamedTuple

import msgspec
import trio

from qmgr.api.reports import PartInfo
from qmgr.bridges.report import BridgeReport
from qmgr.broker.context import HandlerContext
from qmgr.queues.local import WAITING_KINDS
from qmgr.store.key_value import KeyValueTable

MIN_BACKOFF: Final = 0.5
MAX_BACKOFF: Final = 30.0
#: Seconds that a process has to settle its messages before it is killed.
STOP_TIMEOUT: Final = 15.0
#: Seconds without a report after which a running process is shown as paused.
REPORT_TIMEOUT: Final = 10.0

_HEALTHY_STATES: Final = ("starting", "running", "stopping")
_STARTING: Final = BridgeReport("starting", "its process is starting")
_UNRESPONSIVE: Final = BridgeReport(
    "paused", "its process has stopped reporting. It may be blocked by a translator, a database or a file system"
)

#: A bridge's name and kind. Its `repr` is the stored key of an operator's stop.
_BridgeKey = tuple[str, str]


class Dependency(NamedTuple):
    """An optional library that a bridge's process imports."""

    module: str
    distribution: str
    #: The extra of qmgr that installs it.
    extra: str


class BridgeSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Describes one bridge. Its process is restarted when any field changes."""

    name: str
    #: Shown in `status` and used as the log event, such as "Kafka source". It is unique together with `name`.
    kind: str
    #: The module that the process runs, as with `python -m`.
    module: str
    #: Sent to the process as JSON.
    assignment: msgspec.Struct
    #: The local queue that the bridge consumes. If it is set, its backlog replaces the lag that the process reports.
    input_queue: str | None = None
    dependency: Dependency | None = None


class BridgeSupervisor:
    """Starts, restarts and stops the bridges of one service, with a task in `nursery` for each."""

    def __init__(self, context: HandlerContext, nursery: trio.Nursery) -> None:
        self._context = context
        self._nursery = nursery
        self._stop_reasons = KeyValueTable(context.store.db, "stopped bridges", str)
        self._bridges: dict[_BridgeKey, _SupervisedBridge] = {}
        self._is_shutting_down = False

    def update_bridges(self, specs: Iterable[BridgeSpec]) -> None:
        """Make `specs` the set of bridges: start new ones, stop removed ones, and restart changed or failing ones."""
        if self._is_shutting_down:
            return
        specs_by_key = {(spec.name, spec.kind): spec for spec in specs}
        for key in self._bridges.keys() - specs_by_key.keys():
            self._bridges.pop(key).mark_removed("it was removed from the network file")
        for key, spec in specs_by_key.items():
            if key in self._bridges:
                self._bridges[key].update_spec(spec)
            else:
                self._bridges[key] = _SupervisedBridge(self._context, spec, self._stop_reasons.get(repr(key)))
                self._nursery.start_soon(self._bridges[key].supervise_process)

    def get_states(self, pattern: str = "*", kind_prefix: str = "") -> list[PartInfo]:
        """Return the state and lag of each bridge whose name matches the glob `pattern`, sorted by name.

        Here and in the other methods, only bridges whose kind starts with `kind_prefix` match, and NAME also matches
        each NAME/SYSTEM of a group.
        """
        return [self._bridges[key].get_state() for key in self._match_keys(pattern, kind_prefix)]

    def stop_bridges(self, pattern: str, reason: str, kind_prefix: str = "") -> None:
        """Stop the bridges that match `pattern`. They stay stopped until `start_bridges`, also after a restart."""
        for key in self._match_keys(pattern, kind_prefix):
            self._stop_reasons.put(repr(key), reason)
            self._bridges[key].set_stop_reason(reason)

    def start_bridges(self, pattern: str, kind_prefix: str = "") -> None:
        """Start the bridges that match `pattern` and are not running, without waiting for their backoff."""
        for key in self._match_keys(pattern, kind_prefix):
            if not self._bridges[key].is_running:
                self._stop_reasons.delete(repr(key))
                self._bridges[key].set_stop_reason(None)

    async def shut_down(self) -> None:
        """Stop every process, and wait until it has settled its messages, so that none is transferred twice."""
        self._is_shutting_down = True
        bridges = list(self._bridges.values())
        for bridge in bridges:
            bridge.mark_removed("the node is stopping")
        for bridge in bridges:
            await bridge.finished_event.wait()

    def _match_keys(self, pattern: str, kind_prefix: str) -> list[_BridgeKey]:
        return [
            (name, kind)
            for name, kind in sorted(self._bridges)
            if (fnmatchcase(name, pattern) or name.startswith(f"{pattern}/")) and kind.startswith(kind_prefix)
        ]


class _SupervisedBridge:
    """One bridge's process and its last reported state."""

    def __init__(self, context: HandlerContext, spec: BridgeSpec, stop_reason: str | None) -> None:
        self._context = context
        self._spec = spec
        self._stop_reason = stop_reason
        self._is_removed = False
        self._report = BridgeReport("stopped", stop_reason) if stop_reason else _STARTING
        self._state_changed_at = context.timers.now()
        #: The last `rejected` and `rejection` that were reported. They outlast a stop or a failure of the process.
        self._rejections: tuple[int | None, str] = None, ""
        #: Ends the current process or backoff, so that `supervise_process` applies a new spec or stop reason.
        self._interrupt_event = trio.Event()
        #: Set once the bridge has been removed and its process has exited.
        self.finished_event = trio.Event()

    @property
    def is_running(self) -> bool:
        return self._report.state == "running"

    def get_state(self) -> PartInfo:
        spec, report = self._spec, self._report
        lag = report.lag
        if spec.input_queue and not self._is_removed:
            lag = self._context.queues.get_local_queue(spec.input_queue).count_messages(*WAITING_KINDS)
        since = self._context.store.clock.monotonic_to_datetime(self._state_changed_at)
        is_healthy = report.state in _HEALTHY_STATES
        return PartInfo(spec.name, spec.kind, report.state, report.reason, since, is_healthy, lag, *self._rejections)

    def update_spec(self, spec: BridgeSpec) -> None:
        # A failing bridge is restarted even with the same spec, because its secret or translator may have changed.
        is_failing = not (self.is_running or self._stop_reason)
        if spec != self._spec or is_failing:
            self._spec = spec
            self.set_stop_reason(self._stop_reason)

    def mark_removed(self, reason: str) -> None:
        self._is_removed = True
        self.set_stop_reason(reason)

    def set_stop_reason(self, stop_reason: str | None) -> None:
        """End the current process. If `stop_reason` is None, start another immediately."""
        self._stop_reason = stop_reason
        if stop_reason is None:
            self._record_report(_STARTING)
        elif self._report.state != "stopped":
            self._record_report(BridgeReport("stopping", stop_reason))
        self._interrupt_event.set()

    async def supervise_process(self) -> None:
        """Run and restart the process until the bridge is removed."""
        backoff = MIN_BACKOFF
        while not self._is_removed:
            self._interrupt_event = trio.Event()
            if self._stop_reason:
                self._record_report(BridgeReport("stopped", self._stop_reason))
                await self._interrupt_event.wait()
                continue
            started_at = trio.current_time()
            exit_reason = await self._run_process(self._spec)
            if not self._interrupt_event.is_set():
                uptime = trio.current_time() - started_at
                backoff = MIN_BACKOFF if uptime > MAX_BACKOFF else min(2 * backoff, MAX_BACKOFF)
                self._record_report(BridgeReport("retrying", exit_reason))
                with trio.move_on_after(backoff):
                    await self._interrupt_event.wait()
        self.finished_event.set()

    async def _run_process(self, spec: BridgeSpec) -> str:
        """Run the process once, and return why it exited or did not start."""
        dependency = spec.dependency
        if dependency and not find_spec(dependency.module):
            return f"{dependency.distribution} is not installed. Install qmgr with its `{dependency.extra}` extra"
        command = [sys.executable, "-P", "-m", spec.module]
        try:
            process = await trio.lowlevel.open_process(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        except OSError as error:
            return f"its process did not start ({error.strerror})"
        assert process.stdin and process.stdout
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._control_process, process, spec.assignment)
                await self._read_reports(process.stdout)
                nursery.cancel_scope.cancel()
        finally:
            with trio.CancelScope(shield=True):
                process.kill()
                await process.wait()
                await process.stdin.aclose()
                await process.stdout.aclose()
        return self._report.reason if self._report.state == "retrying" else "its process ended unexpectedly"

    async def _control_process(self, process: trio.Process, assignment: msgspec.Struct) -> None:
        """Send `assignment`. When interrupted, close the process's input, and kill it after `STOP_TIMEOUT`."""
        assert process.stdin
        with suppress(trio.BrokenResourceError):
            await process.stdin.send_all(msgspec.json.encode(assignment) + b"\n")
        await self._interrupt_event.wait()
        await process.stdin.aclose()
        await trio.sleep(STOP_TIMEOUT)
        process.kill()

    async def _read_reports(self, output: trio.abc.ReceiveStream) -> None:
        partial_line = b""
        while True:
            data: bytes | bytearray | None = None
            with trio.move_on_after(REPORT_TIMEOUT):
                data = await output.receive_some()
            if data is None:
                if self.is_running:
                    self._record_report(_UNRESPONSIVE)
                continue
            if not data:
                return
            *lines, partial_line = (partial_line + data).split(b"\n")
            for line in () if self._interrupt_event.is_set() else lines:
                # A library or `sitecustomize` may print before the process has redirected its standard output.
                with suppress(msgspec.DecodeError, UnicodeError):
                    self._record_report(msgspec.json.decode(line, type=BridgeReport))

    def _record_report(self, report: BridgeReport) -> None:
        if report.state != self._report.state:
            self._state_changed_at = self._context.timers.now()
            name = self._spec.name
            level = logging.INFO if report.state in _HEALTHY_STATES else logging.WARNING
            self._context.log.log_rate_limited(
                self._spec.kind, f"{name} {report.state}", level, bridge=name, state=report.state, reason=report.reason
            )
        self._report = report
        if report.rejected is not None:
            if report.rejected > (self._rejections[0] or 0):
                name = self._spec.name
                self._context.log.log_rate_limited(
                    self._spec.kind, f"{name} rejected", logging.WARNING, bridge=name, reason=report.rejection
                )
            self._rejections = report.rejected, report.rejection
