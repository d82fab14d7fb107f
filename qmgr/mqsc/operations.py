"""The commands that read or act on the node."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Final, TypeVar

from qmgr.api import operating
from qmgr.api.reports import ChannelInfo, QueueInfo
from qmgr.api.request import Request
from qmgr.client.discovery import DEFAULT_TIMEOUT
from qmgr.client.local_connection import LocalConnection
from qmgr.client.sync import Client
from qmgr.config import Network, names
from qmgr.config.units import format_duration
from qmgr.errors import NodeNotRunning, NotFound, UnknownQueue, Unreachable
from qmgr.mqsc import keywords, rows, selection
from qmgr.mqsc.parameters import Parameters
from qmgr.mqsc.report import Row, Status

R = TypeVar("R")


@dataclass(frozen=True)
class TargetNode:
    """The node, and the network with the script's changes so far."""

    network: Network
    node: str

    def call_node(self, request: Request[R]) -> R:
        """Send `request` to the running node, and return its reply. Raises `NodeNotRunning`."""
        # Not `qmgr.connect`, which would read and check the whole file again for each command.
        with Client(LocalConnection(self.network.nodes[self.node].data, self.node, DEFAULT_TIMEOUT), wait=0) as client:
            return client.call(request)

    @cached_property
    def queue_rows(self) -> list[Row]:
        return list(rows.iter_queue_rows(self.network, self.node))

    @cached_property
    def channel_rows(self) -> list[Row]:
        return list(rows.iter_channel_rows(self.network, self.node))

    def list_queues(self, pattern: str) -> list[QueueInfo]:
        """Return the queues that match `pattern`, or all if none does, so that an error can suggest the closest."""
        return self.call_node(operating.ListQueues(pattern)) or self.call_node(operating.ListQueues())

    def find_queue(self, name: str) -> QueueInfo | None:
        """Return the queue `name`, or None if the node has none."""
        return next((info for info in self.call_node(operating.ListQueues(name)) if info.name == name), None)

    def purge_queue(self, queue: str, parameters: Parameters) -> None:
        """Delete all messages of `queue`, and note their count in the command's result."""
        change_result = self.call_node(operating.ChangeMessages(action="delete", queue=queue))
        remaining_count = change_result.pending + change_result.too_late
        parameters.add_note(
            f"Messages deleted: {change_result.count:,}."
            + (f" Being sent or processed: {remaining_count:,}." if remaining_count else "")
        )


def _display_node(target: TargetNode, parameters: Parameters) -> None:
    parameters.result.rows = selection.select_attributes(parameters, [rows.build_node_row(target.network, target.node)])


def _display_channels(target: TargetNode, parameters: Parameters) -> None:
    parameters.result.rows = selection.select_rows(parameters, target.channel_rows, "CHANNEL")


def _display_queues(target: TargetNode, parameters: Parameters) -> None:
    kind, depths = parameters.statement.kind, {}
    if kind in ("QUEUE", "QLOCAL"):
        try:
            depths = {info.name: info.depth for info in target.list_queues(selection.read_generic_name(parameters))}
        except NodeNotRunning:
            if "CURDEPTH" in (*parameters.list_unused_parameters(), *parameters.statement.parameters.get("WHERE", ())):
                raise
            parameters.add_note(f"{target.node} is not running, so CURDEPTH is omitted.")
    candidate_rows = (rows.add_depth(row, depths) for row in target.queue_rows if kind in ("QUEUE", row["TYPE"]))
    parameters.result.rows = selection.select_rows(parameters, candidate_rows, "QUEUE")


def _display_channel_status(target: TargetNode, parameters: Parameters) -> None:
    candidate_rows = map(rows.build_channel_status_row, target.call_node(operating.ListChannels()))
    parameters.result.rows = selection.select_rows(parameters, candidate_rows, "CHANNEL")


def _display_queue_status(target: TargetNode, parameters: Parameters) -> None:
    parameters.read_choice("TYPE", "QUEUE")
    queues = target.list_queues(selection.read_generic_name(parameters))
    candidate_rows = (rows.build_queue_status_row(info) for info in queues if info.kind != "alias")
    parameters.result.rows = selection.select_rows(parameters, candidate_rows, "QUEUE")


def _require_channel_pattern(target: TargetNode, parameters: Parameters) -> str:
    """Return the command's name or generic name. Raises `NotFound` if it matches no channel."""
    parameters.require_known(keywords.CHANNEL_PARAMETERS)
    name = selection.read_generic_name(parameters)
    known_names = [str(row["CHANNEL"]) for row in target.channel_rows]
    if not any(selection.matches_generic_name(channel, name) for channel in known_names):
        raise NotFound(names.format_unknown_name("channel", name, known_names, f" on {target.node}"))
    return name


def _report_states(parameters: Parameters, channels: list[ChannelInfo]) -> None:
    for info in channels:
        parameters.add_note(f"{info.name} is {info.state}" + (f": {info.reason}" if info.reason else "."))


def _start_channels(target: TargetNode, parameters: Parameters) -> None:
    try:
        _report_states(
            parameters, target.call_node(operating.StartChannels(_require_channel_pattern(target, parameters)))
        )
    except NodeNotRunning:
        # Set-up scripts end with START CHANNEL, and are often run before the node is.
        reason = (
            f"{target.node} is not running. Once it is, the channel starts automatically unless it has been stopped."
        )
        parameters.result.set_status(Status.SKIPPED, reason)


def _stop_channels(target: TargetNode, parameters: Parameters) -> None:
    force = parameters.read_choice("MODE", "QUIESCE", "FORCE", "TERMINATE") in ("FORCE", "TERMINATE")
    if parameters.read_choice("STATUS", "STOPPED", "INACTIVE") == "INACTIVE":
        parameters.add_note("STATUS(INACTIVE) is ignored: the channel stays stopped until START CHANNEL.")
    _report_states(
        parameters, target.call_node(operating.StopChannels(_require_channel_pattern(target, parameters), force))
    )


def _reset_channels(target: TargetNode, parameters: Parameters) -> None:
    _report_states(parameters, target.call_node(operating.ResetChannels(_require_channel_pattern(target, parameters))))


def _ping_channels(target: TargetNode, parameters: Parameters) -> None:
    results = target.call_node(operating.PingChannels(_require_channel_pattern(target, parameters)))
    if failures := [f"{result.name}: {result.error}" for result in results if result.round_trip is None]:
        raise Unreachable(names.format_names(failures))
    for result in results:
        parameters.add_note(f"{result.name} replied in {format_duration(max(result.round_trip or 0, 0.001))}.")


def _clear_queue(target: TargetNode, parameters: Parameters) -> None:
    parameters.require_known(keywords.QUEUE_PARAMETERS)
    info = target.find_queue(name := names.check_name(parameters.read_name()))
    if info is None or info.kind == "alias":
        known_names = target.network.nodes[target.node].queues
        raise UnknownQueue(names.format_unknown_name("local queue", name, known_names, f" on {target.node}"))
    target.purge_queue(name, parameters)


OPERATIONS: Final[Mapping[tuple[str, str], Callable[[TargetNode, Parameters], None]]] = {
    **{("DISPLAY", kind): _display_queues for kind in ("QUEUE", "QLOCAL", "QALIAS", "QREMOTE")},
    ("DISPLAY", "QMGR"): _display_node,
    ("DISPLAY", "CHANNEL"): _display_channels,
    ("DISPLAY", "CHSTATUS"): _display_channel_status,
    ("DISPLAY", "QSTATUS"): _display_queue_status,
    ("START", "CHANNEL"): _start_channels,
    ("STOP", "CHANNEL"): _stop_channels,
    ("RESET", "CHANNEL"): _reset_channels,
    ("PING", "CHANNEL"): _ping_channels,
    ("CLEAR", "QLOCAL"): _clear_queue,
}
