"""Derives the facts and the severity of one channel."""

from collections.abc import Iterator
from datetime import datetime
from math import ceil
from shlex import quote
from typing import Final

from qmgr.api.health import FactCode, HealthFact, Severity
from qmgr.api.reports import ChannelInfo
from qmgr.broker.channel_history import ChannelRecord
from qmgr.broker.context import HandlerContext
from qmgr.config.units import format_duration
from qmgr.store.clock import to_datetime
from qmgr_channels.reasons import ChannelReasonCode
from qmgr_channels.states import State

#: Seconds for which a channel may wait for a slot before it is reported.
SLOT_WARNING_SECONDS: Final = 60.0
#: Seconds that a first connection attempt may take before it is reported.
CONNECT_WARNING_SECONDS: Final = 5.0
_SEVERITY_BY_STATE: Final = {State.RUNNING: Severity.OK, State.PAUSED: Severity.WARN, State.INACTIVE: Severity.IDLE}


def format_message_count(count: int) -> str:
    """Return `count` followed by "message" or "messages"."""
    return "1 message" if count == 1 else f"{count:,} messages"


def format_sentence(text: str) -> str:
    """Return `text` with exactly one full stop at its end."""
    return text.rstrip(".") + "."


def get_seconds_since(context: HandlerContext, since: datetime) -> float:
    """Return the number of seconds from `since` until now, or 0 if `since` is in the future."""
    return max((to_datetime(context.store.clock.get_wall_time()) - since).total_seconds(), 0)


def format_time_since(context: HandlerContext, since: datetime) -> str:
    """Return the duration from `since` until now, in whole seconds."""
    return format_duration(round(get_seconds_since(context, since)))


def format_advice(node: str, arguments: str, *, accepts_commands: bool) -> str:
    """Return a sentence that advises `qmgr ARGUMENTS` for another node, with `--on` only if that can reach it."""
    if accepts_commands:
        return f"Run: qmgr --on {quote(node)} {arguments}"
    return f"At {node}, run: qmgr {arguments}"


def create_stop_fact(
    context: HandlerContext, node: str, channel: str, since: datetime, reason: str, *, accepts_commands: bool = False
) -> HealthFact:
    """Return the fact that `channel` is stopped on `node`, which is another node."""
    advice = format_advice(node, f"channel start {quote(channel)}", accepts_commands=accepts_commands)
    text = f"stopped at {node} for {format_time_since(context, since)}: {format_sentence(reason)} {advice}"
    return HealthFact(
        code=FactCode.STOPPED, node=node, subject=channel, since=since, label=f"stopped at {node}", text=text
    )


def get_channel_severity(channel: ChannelInfo) -> Severity:
    """Return the severity of the first of `channel.facts` or, if there are none, of the channel's state."""
    if channel.facts:
        return FactCode(channel.facts[0].code).severity
    return _SEVERITY_BY_STATE.get(channel.state, Severity.BUSY)


def iter_channel_facts(context: HandlerContext, channel: ChannelInfo, record: ChannelRecord) -> Iterator[HealthFact]:
    """Yield the facts of `channel`, most severe first."""
    if channel.state is State.RUNNING and not (channel.gaps or channel.held):
        return
    name, clock = quote(channel.name), context.store.clock

    def create_fact(code: FactCode, since: datetime, label: str, text: str) -> HealthFact:
        return HealthFact(code=code, node=context.name, subject=channel.name, since=since, label=label, text=text)

    for gap in channel.gaps:
        text = (
            f"{channel.peer} was restored or reinstalled, and may lack {format_message_count(gap.count)} for "
            f"{gap.destination}, sent between {gap.since:%Y-%m-%d %H:%M:%S} and {gap.until:%Y-%m-%d %H:%M:%S} UTC, "
            f"that history no longer holds. Put them again from their source, then: qmgr channel reset {name}"
        )
        yield create_fact(FactCode.GAP, gap.since, f"{gap.count:,} may be lost", text)
    if channel.state is State.STOPPED:
        text = (
            f"stopped for {format_time_since(context, channel.since)}: {format_sentence(channel.reason)}"
            f"{_format_backlog(channel)} Start it with: qmgr channel start {name}"
        )
        yield create_fact(FactCode.STOPPED, channel.since, f"stopped at {context.name}", text)
    if record.peer_stopped_since is not None:
        reason = format_sentence(record.peer_stop_reason) + _format_backlog(channel)
        since = clock.elapsed_to_datetime(record.peer_stopped_since)
        yield create_stop_fact(context, channel.peer, channel.name, since, reason)
    elif disconnection_text := _describe_disconnection(context, channel, record):
        yield create_fact(FactCode.DISCONNECTED, channel.since, f"{channel.name} down", disconnection_text)
    if channel.held:
        reasons = "; ".join(dict.fromkeys(subqueue.reason for subqueue in channel.held))
        blocked_since = clock.get_elapsed_time() if record.blocked_since is None else record.blocked_since
        text = f"has blocked messages: {format_sentence(reasons)}{_format_backlog(channel)}"
        yield create_fact(FactCode.BLOCKED, clock.elapsed_to_datetime(blocked_since), "blocked", text)


def _format_backlog(channel: ChannelInfo) -> str:
    if not channel.pending:
        return ""
    count_text = "1 message waits," if channel.pending == 1 else f"{channel.pending:,} messages wait, the oldest"
    return f" {count_text} for {format_duration(round(channel.oldest_age or 0))}."


def _describe_disconnection(context: HandlerContext, channel: ChannelInfo, record: ChannelRecord) -> str | None:
    """Return why `channel` lacks a connection that it needs, with the remedy, or None if it lacks none."""
    elapsed_seconds = get_seconds_since(context, channel.since)
    duration = format_duration(round(elapsed_seconds))
    cause = format_sentence(channel.reason) + _format_backlog(channel)
    # If either side rejected the connection, the peer is running, and the reason gives the remedy.
    is_peer_running = channel.reason_code in (ChannelReasonCode.REJECTED_BY_PEER, ChannelReasonCode.PEER_REJECTED)
    peer_hint = "" if is_peer_running else f" Is {channel.peer} running?"
    ping_hint = peer_hint and f"{peer_hint} Try: qmgr channel ping {quote(channel.name)}"
    if channel.next_retry:
        now = to_datetime(context.store.clock.get_wall_time())
        retry_delay = format_duration(max(ceil((channel.next_retry - now).total_seconds()), 0))
        return f"retrying for {duration} (attempt {channel.attempts}, next in {retry_delay}): {cause}{ping_hint}"
    is_dialling = channel.state in (State.BINDING, State.REQUESTING)
    if is_dialling and (channel.attempts or elapsed_seconds > CONNECT_WARNING_SECONDS):
        return f"not connected for {duration} (attempt {channel.attempts + 1}): {cause}{ping_hint}"
    if channel.state is State.STARTING and (channel.attempts or elapsed_seconds > SLOT_WARNING_SECONDS):
        return f"not connected for {duration}: {cause} If that persists, raise the node's max_active_channels."
    if channel.state is State.INACTIVE:
        is_peer_due = not channel.addresses and (record.down_since is not None or is_peer_running)
        # A requester reconnects at once after any close.
        is_requester_late = (
            channel.type.is_sending and not channel.addresses and elapsed_seconds > CONNECT_WARNING_SECONDS
        )
        if channel.pending or is_peer_due or is_requester_late:
            return f"inactive for {duration}: {cause}{peer_hint}"
    return None
