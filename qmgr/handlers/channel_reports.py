"""Handlers that list and show channels."""

from collections.abc import Iterator
from datetime import datetime
from fnmatch import fnmatchcase

from msgspec.structs import asdict

from qmgr.api.operating import ListChannels, ShowChannels
from qmgr.api.reports import ChannelDetail, ChannelInfo, GapInfo, HeldLane, TransitionInfo
from qmgr.broker.channel_history import ChannelRecord
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call
from qmgr.config import names
from qmgr.errors import NotFound
from qmgr.handlers.channel_health import get_channel_severity, iter_channel_facts
from qmgr.queues.send_subqueue import SendSubqueue
from qmgr.store.clock import to_datetime
from qmgr_channels.channel import Channel
from qmgr_channels.states import State


def match_channels(context: HandlerContext, pattern: str) -> list[Channel]:
    """Return the channels whose names equal or match the glob `pattern`, sorted by name.

    Raises `NotFound` if there is none, unless `pattern` is `*`.
    """
    channels = context.channels.initiator.channels
    pattern = names.normalize_nfc(pattern)
    if pattern in channels:
        return [channels[pattern]]
    matches = [channels[name] for name in sorted(channels) if fnmatchcase(name, pattern)]
    if not matches and pattern != "*":
        raise NotFound(names.format_unknown_name("channel", pattern, channels, f" on {context.name}"))
    return matches


def list_send_subqueues(context: HandlerContext, channel: Channel) -> list[SendSubqueue]:
    """Return the subqueues that `channel` sends from. A receiving channel has none."""
    return (
        list(context.queues.transmission_queues[channel.spec.peer].send_subqueues.values())
        if channel.spec.type.is_sending
        else []
    )


def get_channel_info(context: HandlerContext, channel: Channel) -> ChannelInfo:
    """Return the state, backlog and statistics of `channel`."""
    spec, clock = channel.spec, context.store.clock
    queue = context.queues.transmission_queues[spec.peer] if spec.type.is_sending else None
    oldest_stored_at = queue.get_oldest_stored_at() if queue else None
    is_retrying = channel.state is State.RETRYING
    record = context.channels.history.get_channel_record(channel)
    info = ChannelInfo(
        name=spec.name,
        type=spec.type,
        peer=spec.peer,
        state=channel.state,
        reason=channel.reason,
        reason_code=channel.reason_code,
        since=_get_since(context, channel, record),
        next_retry=clock.monotonic_to_datetime(channel.timer.deadline) if is_retrying else None,
        pending=queue.depth if queue else 0,
        oldest_age=None if oldest_stored_at is None else clock.get_age_seconds(oldest_stored_at),
        attempts=0 if channel.failing_since is None else channel.attempts,
        address=channel.dialer.address,
        addresses=list(spec.addresses),
        last_connected=None if channel.last_bound_at is None else clock.monotonic_to_datetime(channel.last_bound_at),
        messages=channel.stats.messages,
        bytes=channel.stats.bytes,
        held=[
            HeldLane(f"{key.queue}@{key.node}", key.priority, reason)
            for key, reason in channel.blocked_subqueues.items()
        ],
        gaps=list(_iter_gaps(context, channel)),
    )
    info.facts = list(iter_channel_facts(context, info, record))
    info.severity = get_channel_severity(info)
    return info


def _get_since(context: HandlerContext, channel: Channel, record: ChannelRecord) -> datetime:
    """Return when the stop or the outage of `channel` began, or else when it entered its state."""
    clock, is_stopped = context.store.clock, channel.state is State.STOPPED
    failing_since = None if is_stopped else channel.failing_since
    is_awaiting_peer = channel.state is State.INACTIVE and not channel.spec.addresses
    if is_stopped and record.stopped_since is not None:
        return clock.elapsed_to_datetime(record.stopped_since)
    if record.down_since is not None and (failing_since is not None or is_awaiting_peer):
        return clock.elapsed_to_datetime(record.down_since)
    return clock.monotonic_to_datetime(channel.state_entered_at if failing_since is None else failing_since)


def _iter_gaps(context: HandlerContext, channel: Channel) -> Iterator[GapInfo]:
    for subqueue in list_send_subqueues(context, channel):
        gap = subqueue.send_state.gap
        if gap:
            yield GapInfo(
                str(subqueue.send_state.destination), gap.count, to_datetime(gap.since), to_datetime(gap.until)
            )


def list_channels(context: HandlerContext, request: ListChannels, call: Call) -> list[ChannelInfo]:
    """Return the state of each matching channel."""
    return [get_channel_info(context, channel) for channel in match_channels(context, request.pattern)]


def show_channels(context: HandlerContext, request: ShowChannels, call: Call) -> list[ChannelDetail]:
    """Return the state, settings and recent transitions of each matching channel."""
    to_datetime = context.store.clock.monotonic_to_datetime
    return [
        ChannelDetail(
            **asdict(get_channel_info(context, channel)),
            xmitq=channel.spec.xmitq,
            settings=channel.spec.settings,
            transitions=[
                TransitionInfo(to_datetime(timestamp), state, reason)
                for timestamp, state, reason in channel.transitions
            ],
        )
        for channel in match_channels(context, request.pattern)
    ]
