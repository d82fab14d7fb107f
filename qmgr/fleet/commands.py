"""Sends an operator's request from the manager to a managed node, and waits for the reply.

Message expiry alone cannot prevent late execution, because it does not count time spent in a stalled connection or a
suspended process. Before a request that changes state, the manager therefore reads the node's clocks, and expresses
the deadline relative to that reading. The reading predates its arrival, so the deadline precedes the client's timeout.

A node behind a hop asks for a deadline on every request, because that limits how long it must remember a command to
detect a replay.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from qmgr.api.request import Request
from qmgr.broker.core import Broker
from qmgr.config.units import format_duration
from qmgr.errors import QmgrError, TimedOut, Unreachable, get_error_classes
from qmgr.fleet import wire
from qmgr.fleet.messenger import FleetMessenger
from qmgr_channels.states import State
from qmgr_channels.timers import Timer

#: Receives the encoded reply, or the error.
ReplyCallback = Callable[[bytes | QmgrError], None]


@dataclass(eq=False)
class PendingCommand:
    """A remote request that has neither received its reply nor timed out."""

    node: str
    request: Request[Any]
    operator: str
    timeout: float
    on_reply: ReplyCallback
    timer: Timer
    #: The number of the command message whose reply is awaited.
    number: int = 0
    #: False while the preceding clock query is in flight.
    is_request_sent: bool = False
    #: Whether the last command message had a deadline.
    has_deadline: bool = False
    #: `AuditRecord.interface`.
    interface: str = "unknown"


class CommandDispatcher:
    """Tracks the manager's pending commands, and matches replies to them."""

    def __init__(self, broker: Broker, messenger: FleetMessenger) -> None:
        self._broker = broker
        self._messenger = messenger
        self._pending_commands: dict[int, PendingCommand] = {}
        messenger.register_handler(wire.REPLIES, wire.CommandReply, self._handle_reply)

    def send_request(
        self,
        node: str,
        request: Request[Any],
        operator: str,
        timeout: float,
        on_reply: ReplyCallback,
        interface: str = "unknown",
    ) -> PendingCommand:
        """Run `request` on `node` on behalf of `operator`, who uses `interface`.

        `on_reply` is called once, with the encoded reply or an error, which is `TimedOut` after `timeout` seconds.
        Raises `UnknownNode` or `Unreachable` if the config has no such node or no route to it.
        """
        broker = self._broker
        broker.network.require_node(node)
        if broker.queues.topology.get_next_hop(node) is None:
            raise Unreachable(f"The network file has no route from {broker.name} to {node}. See: qmgr check")
        timer = Timer(
            broker.timers, lambda: self.complete_command(pending_command, self._build_timeout_error(pending_command))
        )
        pending_command = PendingCommand(
            node,
            request,
            operator,
            timeout,
            on_reply,
            timer,
            is_request_sent=request.access == "read",
            interface=interface,
        )
        timer.schedule_after(timeout)
        self._send_command(pending_command, None)
        return pending_command

    def complete_command(self, pending_command: PendingCommand, result: bytes | QmgrError) -> None:
        """Stop tracking `pending_command`, and pass `result` to its callback."""
        pending_command.timer.cancel()
        del self._pending_commands[pending_command.number]
        pending_command.on_reply(result)

    def get_unreachable_reason(self, node: str) -> str | None:
        """Return why a command cannot reach `node` now, or its reply cannot return. None if no reason is known."""
        next_hop = self._broker.queues.topology.get_next_hop(node)
        channel = self._broker.channels.initiator.sending_ends.get(next_hop or "")
        if channel is None:
            return f"the network file has no route to {node}"
        history = self._broker.channels.history
        for end in history.list_channels(channel.spec.peer):
            record = history.get_channel_record(end)
            if end.state is State.STOPPED:
                return f"{end.spec.name} is {end.state}: {end.reason.rstrip('.')}"
            if record.peer_stopped_since is not None:
                return f"{end.spec.name} is stopped at {end.spec.peer}: {record.peer_stop_reason.rstrip('.')}"
        if channel.state is State.RETRYING or not (channel.connection or channel.spec.addresses):
            return f"{channel.spec.name} is {channel.state}: {channel.reason.rstrip('.')}"
        return None

    def _send_command(self, pending_command: PendingCommand, clock_reading: wire.ClockReading | None) -> None:
        remaining_time = max(pending_command.timer.deadline - self._broker.timers.now(), 0)
        pending_command.number = self._broker.store.create_tag()
        self._pending_commands[pending_command.number] = pending_command
        command = wire.Command(pending_command.number, pending_command.operator, "", b"", remaining_time)
        command.interface = pending_command.interface
        if pending_command.is_request_sent:
            command.name = type(pending_command.request).__name__
            command.request = msgspec.msgpack.encode(pending_command.request)
            command.deadline = clock_reading and wire.ClockReading(
                clock_reading.run, clock_reading.monotonic + remaining_time, clock_reading.wall + remaining_time
            )
        pending_command.has_deadline = command.deadline is not None
        self._messenger.send_message(wire.COMMANDS, [pending_command.node], command, remaining_time)

    def _handle_reply(self, origin: str, reply: wire.CommandReply) -> None:
        pending_command = self._pending_commands.get(reply.number)
        if pending_command is None or pending_command.node != origin:
            return
        # A hop can forge a reply, so a request that has had a deadline is never sent again.
        is_retry_due = reply.needs_deadline and not pending_command.has_deadline
        if reply.error and not is_retry_due:
            code, text = reply.error
            self.complete_command(pending_command, get_error_classes().get(code, QmgrError)(text))
        elif pending_command.is_request_sent and not is_retry_due:
            self.complete_command(pending_command, reply.result)
        else:
            del self._pending_commands[pending_command.number]
            pending_command.is_request_sent = True
            self._send_command(pending_command, reply.at)

    def _build_timeout_error(self, pending_command: PendingCommand) -> TimedOut:
        timeout = format_duration(math.ceil(pending_command.timeout * 1000) / 1000)
        reason = self.get_unreachable_reason(pending_command.node)
        text = f"{pending_command.node} did not reply within {timeout}" + (f" ({reason})." if reason else ".")
        if pending_command.request.access == "read":
            return TimedOut(f"{text} For its last report, see: qmgr node list")
        if pending_command.is_request_sent:
            return TimedOut(f"{text} The command may have been run. If not, it never will be.")
        return TimedOut(f"{text} The command was not run, and never will be.")
