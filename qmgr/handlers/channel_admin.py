"""Handlers that start, stop, reset, ping and replay channels."""

from collections.abc import Generator
from datetime import UTC, datetime
from functools import partial

from qmgr.api.operating import PingChannels, ReplayChannels, ResetChannels, StartChannels, StopChannels
from qmgr.api.reports import Changed, ChannelInfo, PingResult
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import DEFERRED, Call
from qmgr.errors import BadRequest
from qmgr.handlers.channel_reports import get_channel_info, list_send_subqueues, match_channels
from qmgr_channels.ping import Ping
from qmgr_channels.reasons import ChannelReasonCode, create_reason
from qmgr_channels.states import State


def start_channels(context: HandlerContext, request: StartChannels, call: Call) -> list[ChannelInfo]:
    """Start the matching channels, and return their new state."""
    channels = match_channels(context, request.pattern)
    for channel in channels:
        context.channels.start_channel(channel, operator=call.session.principal)
    return [get_channel_info(context, channel) for channel in channels]


def stop_channels(context: HandlerContext, request: StopChannels, call: Call) -> list[ChannelInfo]:
    """Stop the matching channels until an operator starts them, and return their new state."""
    now = datetime.fromtimestamp(context.environment.read_wall_time(), UTC)
    reason = f"stopped by {call.session.principal} on {now:%Y-%m-%d at %H:%M} UTC"
    channels = match_channels(context, request.pattern)
    for channel in channels:
        context.channels.stop_channel(channel, reason, force=request.force)
    return [get_channel_info(context, channel) for channel in channels]


def reset_channels(context: HandlerContext, request: ResetChannels, call: Call) -> list[ChannelInfo]:
    """Clear the matching channels' gaps, and restart those that have failed, unless an operator stopped them."""
    channels = match_channels(context, request.pattern)
    for channel in channels:
        for subqueue in list_send_subqueues(context, channel):
            subqueue.clear_gap()
        if channel.stop_reason is None and channel.state in (State.RETRYING, State.STOPPED):
            channel.restart(create_reason(ChannelReasonCode.RESET_BY_OPERATOR, operator=call.session.principal))
    return [get_channel_info(context, channel) for channel in channels]


def ping_channels(context: HandlerContext, request: PingChannels, call: Call) -> object:
    """Ping the matching channels concurrently, and reply with a `PingResult` for each once all have finished."""
    channels = match_channels(context, request.pattern)
    results: dict[str, PingResult] = {}

    def get_reply() -> object:
        if len(results) < len(channels):
            return DEFERRED
        return [results[channel.spec.name] for channel in channels]

    def record_result(name: str, result: float | str) -> None:
        results[name] = PingResult(name, None, result) if isinstance(result, str) else PingResult(name, result, None)
        reply = get_reply()
        # A ping can fail before the handler returns. The call is then not pending, and the return value is its reply.
        if reply is not DEFERRED and call in call.session.pending_calls:
            call.send_reply(reply)

    for channel in channels:
        Ping(channel, partial(record_result, channel.spec.name))
    return get_reply()


def replay_channels(context: HandlerContext, request: ReplayChannels, call: Call) -> Generator[None, None, Changed]:
    """Resend the history of the matching sending channels from `request.since`, and return the message count."""
    channels = [channel for channel in match_channels(context, request.pattern) if channel.spec.type.is_sending]
    if not channels:
        raise BadRequest(
            f"{request.pattern} matches no sending channel on {context.name}. Run the replay on the sending node."
        )
    since_ms = int(request.since.timestamp() * 1000)
    total_count = 0
    for channel in channels:
        count = 0
        for subqueue in list_send_subqueues(context, channel):
            if not subqueue.is_reserved:
                count += yield from subqueue.schedule_replay(since_ms)
        if count:
            total_count += count
            # A replay starts at a bind, so the channel must reconnect.
            channel.disconnect(
                create_reason(ChannelReasonCode.REPLAY_REQUESTED, operator=call.session.principal), is_idle_close=True
            )
            context.channels.initiator.wake_sender(channel.spec.peer)
    return Changed(total_count)
