"""Handlers for a client's handshake, the node's status and the queue listing."""

import os
import re
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from fnmatch import translate

from qmgr.api.address import DEAD, is_reserved
from qmgr.api.ha import GetHaStatus, HaStatus
from qmgr.api.messaging import Hello, Welcome
from qmgr.api.operating import GetStatus, ListQueues
from qmgr.api.reports import NodeStatus, QueueInfo
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call
from qmgr.config import pushed
from qmgr.errors import NotFound
from qmgr.handlers.channel_reports import get_channel_info, match_channels
from qmgr.handlers.health import iter_problems
from qmgr.handlers.peer_health import assess_neighbours
from qmgr.queues.local import STATUS_BY_FAILED_KIND, WAITING_KINDS, LocalQueue
from qmgr.queues.transmission import TransmissionQueue
from qmgr.store.records import SubqueueKind
from qmgr.version import VERSION
from qmgr_channels.envelope import SUPPORTED_FEATURES


def get_welcome(context: HandlerContext, request: Hello, call: Call) -> Welcome:
    """Return the node's name and message size limit, and the queue names that are not an alias on any node."""
    nodes = context.network.nodes.values()
    unaliased_names = frozenset().union(*(node.queues for node in nodes)).difference(*(node.aliases for node in nodes))
    return Welcome(
        context.name,
        context.queues.config.max_message_size,
        unaliased_names,
        accepts_mixed=True,
        features=SUPPORTED_FEATURES,
    )


def reject_ha_status(context: HandlerContext, request: GetHaStatus, call: Call) -> HaStatus:
    """Raise `NotFound`. On a highly available node, the active instance's service replaces this handler."""
    raise NotFound(f"{context.name} is not highly available: the network file has no table `ha` for it.")


def get_status(context: HandlerContext, request: GetStatus, call: Call) -> NodeStatus:
    """Return the node's status."""
    return get_node_status(context)


def get_node_status(context: HandlerContext) -> NodeStatus:
    """Measure the store, and return the node's totals, component states and problems."""
    capacity = context.store.capacity
    certificate_expiry = context.host.get_certificate_expiry()
    capacity.measure_usage()
    channels = [get_channel_info(context, channel) for channel in match_channels(context, "*")]
    queues = list_queue_infos(context)
    local_infos = [queue for queue in queues if queue.kind == "local"]
    components = list(context.status.get_states())
    return NodeStatus(
        node=context.name,
        version=VERSION,
        pid=os.getpid(),
        started=context.store.clock.monotonic_to_datetime(context.started_at),
        config_path=str(pushed.get_source_path(context.network, context.name)),
        config_digest=context.network.digest,
        config_error=context.host.get_config_error(),
        used_bytes=capacity.used_bytes,
        free_bytes=capacity.free_bytes,
        history_bytes=context.queues.history_bytes,
        certificate_expires=None if certificate_expiry is None else datetime.fromtimestamp(certificate_expiry, UTC),
        channels=dict(Counter(str(channel.state) for channel in channels)),
        waiting=sum(queue.depth for queue in queues if queue.kind == "transmission"),
        depth=sum(queue.depth for queue in local_infos if queue.name != DEAD),
        failed=sum(queue.failed for queue in local_infos if queue.name != DEAD),
        dead=sum(queue.depth + queue.failed for queue in local_infos if queue.name == DEAD),
        gaps=sum(gap.count for channel in channels for gap in channel.gaps),
        parts=components,
        problems=list(iter_problems(context, channels, queues, components)),
        scheduled=sum(queue.scheduled for queue in local_infos),
        listeners=context.host.get_bound_addresses(),
        highly_available=context.network.nodes[context.name].ha is not None,
        peers=assess_neighbours(context, channels),
    )


def list_queues(context: HandlerContext, request: ListQueues, call: Call) -> list[QueueInfo]:
    """Return the state of each matching queue."""
    return list_queue_infos(context, request.pattern)


def list_queue_infos(context: HandlerContext, pattern: str = "*") -> list[QueueInfo]:
    """Return the local queues, transmission queues and aliases that match the glob `pattern`.

    Reserved queues are omitted, and so are empty queues that are not in the config.
    """
    queues = context.queues
    is_match = compile_pattern(pattern)
    local_names = sorted(name for name in queues.local_queues if is_match(name) and not is_reserved(name))
    local_queues = (queues.local_queues[name] for name in local_names)
    local_infos = [_get_local_queue_info(context, queue) for queue in local_queues if not queue.is_deleted]
    peers = sorted(peer for peer in queues.transmission_queues if is_match(get_xmitq_name(context, peer)))
    transmission_infos = [_get_transmission_queue_info(context, queues.transmission_queues[peer]) for peer in peers]
    served_names = {info.name for info in transmission_infos if not info.orphaned or info.depth}
    transmission_infos += [
        QueueInfo(name, "transmission")
        for name in sorted(filter(is_match, queues.config.declared_xmitqs))
        if name not in served_names
    ]
    alias_targets = queues.config.aliases
    alias_infos = [
        QueueInfo(name, "alias", target=str(alias_targets[name])) for name in sorted(filter(is_match, alias_targets))
    ]
    return [
        queue
        for queue in (*local_infos, *transmission_infos, *alias_infos)
        if not queue.orphaned or queue.depth or queue.failed or queue.scheduled
    ]


def compile_pattern(pattern: str) -> Callable[[str], object]:
    """Return a predicate for the names that match the glob `pattern` or, like some declared names, are equal to it."""
    return re.compile(rf"{re.escape(pattern)}\Z|{translate(pattern)}").match


def get_xmitq_name(context: HandlerContext, peer: str) -> str:
    """Return the name of the transmission queue to `peer`: its channel's `xmitq`, or else the peer's name."""
    channel = context.channels.initiator.sending_ends.get(peer)
    return (channel and channel.spec.xmitq) or peer


def _get_age_seconds(context: HandlerContext, stored_at: int | None) -> float | None:
    return None if stored_at is None else context.store.clock.get_age_seconds(stored_at)


def _get_local_queue_info(context: HandlerContext, queue: LocalQueue) -> QueueInfo:
    return QueueInfo(
        queue.name,
        "local",
        depth=queue.count_messages(*WAITING_KINDS),
        bytes=queue.get_backlog()[0],
        oldest_age=_get_age_seconds(context, queue.get_oldest_stored_at()),
        scheduled=queue.count_messages(SubqueueKind.SCHEDULED),
        processing=queue.leases.count_messages(),
        failed=queue.count_messages(*STATUS_BY_FAILED_KIND),
        consumers=context.consumers.count_sessions(queue),
        max_depth=queue.settings.max_depth,
        put_inhibited=not queue.settings.put,
        declared=queue.name in context.queues.declared_names,
        orphaned=queue.name not in context.queues.config.queues and queue.name not in context.queues.declared_names,
    )


def _get_transmission_queue_info(context: HandlerContext, queue: TransmissionQueue) -> QueueInfo:
    has_channel = queue.peer in context.channels.initiator.sending_ends
    # Messages that are being moved to their new next hop need no channel to the old one.
    is_rerouting = queue.depth > 0 and all(
        subqueue.send_state.reroute_peer is not None
        for subqueue in queue.send_subqueues.values()
        if subqueue.state.depth
    )
    return QueueInfo(
        get_xmitq_name(context, queue.peer),
        "transmission",
        depth=queue.depth,
        bytes=queue.get_backlog()[0],
        oldest_age=_get_age_seconds(context, queue.get_oldest_stored_at()),
        target=queue.peer,
        orphaned=not has_channel and not is_rerouting,
    )
