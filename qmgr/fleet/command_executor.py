"""Executes the manager's remote commands on a managed node."""

from typing import Any, Final

import msgspec

from qmgr.api.fleet import REMOTE_REQUESTS
from qmgr.api.operating import StopChannels
from qmgr.api.request import Request
from qmgr.broker.audit_text import describe_request
from qmgr.broker.core import Broker
from qmgr.broker.session import Call, Session
from qmgr.client.message import Message
from qmgr.config.units import format_size
from qmgr.errors import BadRequest, Conflict, Forbidden, QmgrError, TimedOut, TooLarge
from qmgr.fleet import wire
from qmgr.fleet.authentication import ManagerAuthentication
from qmgr.fleet.messenger import FleetMessenger
from qmgr.handlers.channel_reports import match_channels

MAX_REPLY_BYTES: Final = 16 << 20
#: The requests that a manager of release 0.1.0, which signs nothing, can send.
_LEGACY_REQUEST_NAMES: Final = frozenset(
    {
        *("GetStatus", "Reload", "Trace", "ListQueues", "ListMessages", "ShowMessage", "ChangeMessages"),
        *(f"{verb}Channels" for verb in ("List", "Show", "Start", "Stop", "Reset", "Ping", "Replay")),
        *(f"{verb}Bridges" for verb in ("List", "Start", "Stop")),
    }
)


def decode_remote_request(broker: Broker, name: str, data: bytes) -> Request[Any]:
    """Decode the request of type `name`. Raises `Forbidden` if that type is not in `REMOTE_REQUESTS`."""
    request = broker.decode_request(name, data)
    if type(request) not in REMOTE_REQUESTS:
        raise Forbidden(f"{name} cannot be run from another node. Run it on that node itself.")
    return request


class CommandExecutor:
    """Consumes the `COMMANDS` queue, and sends one reply for each command."""

    def __init__(self, broker: Broker, messenger: FleetMessenger, authentication: ManagerAuthentication) -> None:
        self._broker = broker
        self._messenger = messenger
        self._authentication = authentication
        #: By command number, the monotonic deadline of each verified command. A restart invalidates every deadline.
        self._accepted_deadlines: dict[int, float] = {}
        messenger.register_message_handler(wire.COMMANDS, wire.Command, self._handle_command)

    def _handle_command(self, message: Message, command: wire.Command) -> None:
        broker, origin = self._broker, message.origin
        operator = f"{command.who} on {origin}"

        def send_reply(result: object, *, needs_deadline: bool = False) -> None:
            reply = self._build_reply(command, result)
            reply.needs_deadline = needs_deadline
            self._messenger.send_message(wire.REPLIES, [origin], reply, command.timeout)

        def refuse_command(error: QmgrError, *, needs_deadline: bool = False) -> None:
            broker.log.log_event("command refused", who=operator, request=command.name, reason=str(error))
            send_reply(error, needs_deadline=needs_deadline)

        if not command.name:
            send_reply(None)
            return
        try:
            is_verified = self._authentication.verify_message(message, is_legacy=command.name in _LEGACY_REQUEST_NAMES)
        except Forbidden as error:
            # The certificate may have expired while the command was queued, so the manager signs it again.
            refuse_command(error, needs_deadline=True)
            return
        if is_verified and command.deadline is None:
            send_reply(
                BadRequest(f"{broker.name} is behind a hop, so a command needs a deadline."), needs_deadline=True
            )
            return
        try:
            request = decode_remote_request(broker, command.name, command.request)
            if is_verified or request.access != "read":
                deadline = self._check_deadline(command.deadline)
                self._check_manager_route(request, origin)
                if is_verified and not self._record_command(command.number, deadline):
                    broker.log.log_rate_limited("command replayed", origin, who=operator, request=command.name)
                    return
        except QmgrError as error:
            refuse_command(error)
            return
        if request.access == "read":
            # The broker logs requests of the other access levels.
            broker.log.log_event("operator request", who=operator, request=describe_request(request))
        broker.handle_request(request, Call(Session(operator, command.interface, from_node=origin), send_reply))

    def _build_reply(self, command: wire.Command, result: object) -> wire.CommandReply:
        if not isinstance(result, QmgrError):
            data = msgspec.msgpack.encode(result)
            if len(data) <= MAX_REPLY_BYTES:
                return wire.CommandReply(command.number, self._read_clocks(), data)
            result = TooLarge(
                f"The reply of {len(data):,} bytes exceeds the limit of {format_size(MAX_REPLY_BYTES)}. "
                "Request fewer messages."
            )
        return wire.CommandReply(command.number, self._read_clocks(), error=(result.code, str(result)))

    def _read_clocks(self) -> wire.ClockReading:
        return wire.ClockReading(
            self._broker.store.meta.run_id,
            self._broker.environment.read_monotonic_time(),
            self._broker.environment.read_wall_time(),
        )

    def _record_command(self, number: int, deadline: wire.ClockReading) -> bool:
        """Remember the command `number` until `deadline`. Returns False if it has been recorded before."""
        if number in self._accepted_deadlines:
            return False
        now = self._broker.environment.read_monotonic_time()
        self._accepted_deadlines = {key: time for key, time in self._accepted_deadlines.items() if time > now}
        self._accepted_deadlines[number] = deadline.monotonic
        return True

    def _check_deadline(self, deadline: wire.ClockReading | None) -> wire.ClockReading:
        """Return `deadline`. Raises `QmgrError` if it is missing, is of another run, or has passed."""
        name, now = self._broker.name, self._read_clocks()
        if deadline is None:
            raise BadRequest(f"{name} rejected the command: a request that changes state requires a deadline.")
        if deadline.run != now.run:
            raise Conflict(f"{name} restarted while the command was in flight. Check whether it is still needed.")
        if now.monotonic >= deadline.monotonic or now.wall >= deadline.wall:
            raise TimedOut(f"The command reached {name} after its timeout, and was not run.")
        return deadline

    def _check_manager_route(self, request: Request[Any], manager: str) -> None:
        """Raise `Conflict` if `request` would stop a channel on the route to `manager`."""
        if isinstance(request, StopChannels):
            next_hop = self._broker.queues.topology.get_next_hop(manager)
            for channel in match_channels(self._broker.context, request.pattern):
                if channel.spec.peer == next_hop:
                    raise Conflict(
                        f"With {channel.spec.name} stopped on {self._broker.name}, {manager} could not start it again. "
                        f"Stop its other end, on {next_hop}."
                    )
