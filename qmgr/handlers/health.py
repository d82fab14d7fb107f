"""Derives the problems that `status` reports, each with its remedy."""

from collections.abc import Iterator
from math import inf
from shlex import quote
from typing import Final

from qmgr.api.address import DEAD
from qmgr.api.health import FactCode
from qmgr.api.reports import ChannelInfo, PartInfo, Problem, QueueInfo
from qmgr.broker.context import HandlerContext
from qmgr.config.units import format_duration, format_size
from qmgr.handlers.channel_health import format_message_count, format_sentence
from qmgr.queues.local import STATUS_BY_FAILED_KIND
from qmgr_channels.states import State

#: Seconds before the certificate's expiry from which it is reported.
CERTIFICATE_WARNING_SECONDS: Final = 30 * 86400
#: Seconds for which a rejected connection is reported.
REJECTION_REPORT_SECONDS: Final = 60.0


def iter_problems(
    context: HandlerContext, channels: list[ChannelInfo], queues: list[QueueInfo], components: list[PartInfo]
) -> Iterator[Problem]:
    """Yield the node's problems, most important first.

    Channels come last, ordered by the age of their backlog: there can be hundreds, and `status` shows only a few.
    """
    yield from _iter_node_problems(context)
    for channel in channels:
        yield from (Problem(fact.subject, fact.text) for fact in channel.facts if fact.code == FactCode.GAP)
    for queue in queues:
        yield from _iter_queue_problems(context, queue)
    for component in components:
        if not component.healthy:
            yield Problem(component.name, f"The {component.kind} is {component.state}: {component.reason}")
        if component.rejected:
            yield Problem(component.name, component.rejection)
    yield from context.status.get_problems()
    for channel in sorted(channels, key=lambda channel: (-(channel.oldest_age or 0), -channel.pending)):
        yield from _iter_channel_problems(channel)


def _iter_node_problems(context: HandlerContext) -> Iterator[Problem]:
    capacity = context.store.capacity
    config_error, expiry = context.host.get_config_error(), context.host.get_certificate_expiry()
    if config_error:
        yield Problem("network file", f"The last reload was refused, so the previous config is active: {config_error}")
    if capacity.free_bytes < capacity.limit_bytes // 4:
        text = f"Only {format_size(capacity.free_bytes)} is left, so the largest backlogs are refused first."
        yield Problem("space", f"{text} See the usage of each queue with: qmgr queue list")
    remaining_seconds = expiry - context.environment.read_wall_time() if expiry else inf
    # A certificate renews with a third of its lifetime left, so one with a short lifetime is reported later.
    if remaining_seconds < min(CERTIFICATE_WARNING_SECONDS, context.queues.config.certificate_lifetime / 6):
        expiry_text = f"expires in {format_duration(remaining_seconds)}" if remaining_seconds > 0 else "has expired"
        yield Problem("certificate", f"It {expiry_text}. Renew it with: qmgr tls issue {quote(context.name)}")
    for remote, (rejected_at, reason) in context.channels.recent_rejections.items():
        age_seconds = context.timers.now() - rejected_at
        if age_seconds < REJECTION_REPORT_SECONDS:
            yield Problem(remote, format_sentence(f"Refused {format_duration(round(age_seconds))} ago: {reason}"))


def _iter_channel_problems(channel: ChannelInfo) -> Iterator[Problem]:
    for fact in channel.facts:
        # An end that only waits for its peer, with nothing to send, shows in that peer's health instead.
        is_passive = fact.code == FactCode.DISCONNECTED and channel.state is State.INACTIVE and not channel.pending
        if fact.code != FactCode.GAP and not is_passive:
            yield Problem(fact.subject, fact.text)


def _iter_queue_problems(context: HandlerContext, queue: QueueInfo) -> Iterator[Problem]:
    name = quote(queue.name)
    message_count = format_message_count(queue.depth + queue.failed + queue.scheduled)
    if queue.orphaned:
        remedy = f"Add it to the config again, or: qmgr queue move {name} QUEUE"
        yield Problem(queue.name, f"It is no longer in the config, and still holds {message_count}. {remedy}")
    elif queue.name == DEAD and (queue.depth or queue.failed):
        yield Problem(DEAD, f"{message_count} could not be delivered. See why with: qmgr queue browse {DEAD}")
    elif queue.failed:
        for kind, status in STATUS_BY_FAILED_KIND.items():
            count = context.queues.local_queues[queue.name].count_messages(kind)
            if count:
                text = f"It keeps {format_message_count(count)} with the status {status}, to be retried or deleted."
                yield Problem(queue.name, f"{text} See: qmgr message list {name} --status {status}")
