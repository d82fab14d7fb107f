"""Collects the metrics that every node has: those of the store, commits, channels, queues and components."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Final

from qmgr.api.metrics import MetricFamily, build_metric_family, build_scalar_metric, to_unix_time
from qmgr.api.reports import ChannelInfo, QueueInfo
from qmgr.broker.context import HandlerContext
from qmgr.handlers.channel_reports import get_channel_info, match_channels
from qmgr.handlers.status import list_queue_infos
from qmgr.server.service import Service
from qmgr.version import VERSION
from qmgr_channels.states import State
from qmgr_channels.stats import ChannelStats

COMMIT_BUCKETS: Final = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)

#: Computed once, because iterating over an enum for each channel is slow.
_STATE_NAMES: Final = tuple((state, str(state)) for state in State)
#: The name and help text of the metric for each field of `Counters`.
_COUNTER_METRICS: Final = {
    "accepted": ("qmgr_messages_accepted_total", "Messages that clients put or published here."),
    "accepted_bytes": ("qmgr_accepted_bytes_total", "Bytes that clients put or published here."),
    "delivered": ("qmgr_messages_delivered_total", "Messages delivered to consumers, each attempt counted."),
    "processed": ("qmgr_messages_processed_total", "Messages that consumers acked."),
    "retried": ("qmgr_messages_retried_total", "Messages scheduled for redelivery."),
    "failed": ("qmgr_messages_failed_total", "Messages marked as failed, for an operator to resolve."),
    "duplicates": ("qmgr_messages_duplicate_total", "Messages dropped for an id or dedupe key already known."),
    "unrouted": ("qmgr_messages_unrouted_total", "Published messages that no route matched."),
    "dead": ("qmgr_messages_dead_total", "Messages moved to DEAD."),
    "expired": ("qmgr_messages_expired_total", "Messages dropped at their expiry."),
    "superseded": ("qmgr_messages_superseded_total", "Unsent messages cancelled by a newer one with their key."),
    "overflowed": ("qmgr_messages_overflowed_total", "Messages removed from a declared queue at its length limit."),
    "dead_lettered": ("qmgr_messages_dead_lettered_total", "Messages published to a dead-letter exchange."),
    "late_answers": ("qmgr_late_answers_total", "Replies dropped because no requester awaited them."),
}
#: By the suffix of the metric's name: its help text, and the function that returns its value.
_CHANNEL_METRICS: Final[dict[str, tuple[str, Callable[[ChannelInfo, ChannelStats], float | None]]]] = {
    "state_since_timestamp_seconds": (
        "When the state, or the series of failures, began.",
        lambda info, _: to_unix_time(info.since),
    ),
    "last_connected_timestamp_seconds": (
        "When the channel last bound.",
        lambda info, _: to_unix_time(info.last_connected),
    ),
    "pending_messages": ("Messages that the peer has not confirmed.", lambda info, _: info.pending),
    "oldest_message_age_seconds": ("Age of the oldest pending message, or 0.", lambda info, _: info.oldest_age or 0),
    "held_lanes": ("Subqueues that the peer currently blocks.", lambda info, _: len(info.held)),
    "gap_messages": ("Messages that a restored peer may lack.", lambda info, _: sum(gap.count for gap in info.gaps)),
    "messages_total": ("Messages sent or received.", lambda _, stats: stats.messages),
    "bytes_total": ("Bytes sent or received.", lambda _, stats: stats.bytes),
    "transitions_total": ("Changes of state.", lambda _, stats: stats.transitions),
    "retries_total": ("Attempts to connect that failed.", lambda _, stats: stats.retries),
}
_QUEUE_METRICS: Final[dict[str, tuple[str, Callable[[QueueInfo], float | None]]]] = {
    "depth": ("Messages that wait, are being processed or are to be retried.", lambda info: info.depth),
    "max_depth": ("The queue's max_depth, if it has one.", lambda info: info.max_depth),
    "bytes": ("Bytes of the messages that wait.", lambda info: info.bytes),
    "oldest_message_age_seconds": ("Age of the oldest message that waits, or 0.", lambda info: info.oldest_age or 0),
    "processing_messages": ("Messages under a lease.", lambda info: info.processing),
    "failed_messages": ("Messages that wait for an operator.", lambda info: info.failed),
    "scheduled_messages": ("Messages whose delay or delivery time has not passed.", lambda info: info.scheduled),
    "consumers": ("Consumers attached.", lambda info: info.consumers),
}


class NodeMetrics(Service):
    """The service that records commit durations, and takes a snapshot of the node's metrics for each scrape."""

    def __init__(self, context: HandlerContext) -> None:
        self._context = context
        self._commit_counts = [0] * (len(COMMIT_BUCKETS) + 1)
        self._commit_seconds = 0.0
        # Computed once: an alert counts each change as a restart, and a recomputed value would follow the wall clock.
        self._start_timestamp = context.store.clock.monotonic_to_datetime(context.started_at).timestamp()

    def record_commit(self, duration: float) -> None:
        self._commit_counts[bisect_left(COMMIT_BUCKETS, duration)] += 1
        self._commit_seconds += duration

    def get_metrics(self) -> list[MetricFamily]:
        context = self._context
        start_metric = build_scalar_metric(
            "qmgr_start_timestamp_seconds", "When the daemon started.", self._start_timestamp
        )
        return [
            start_metric,
            *_collect_node_metrics(context),
            self._build_commit_histogram(),
            *_collect_channel_metrics(context),
            *_collect_queue_metrics(context),
            *_collect_component_metrics(context),
        ]

    def _build_commit_histogram(self) -> MetricFamily:
        # Imported here so that only a node that is scraped loads prometheus-client.
        from prometheus_client.core import HistogramMetricFamily

        upper_bounds = [*map(str, COMMIT_BUCKETS), "+Inf"]
        return HistogramMetricFamily(
            "qmgr_commit_duration_seconds",
            "Time that a commit took, with its fsync.",
            buckets=list(zip(upper_bounds, accumulate(self._commit_counts), strict=True)),
            sum_value=self._commit_seconds,
        )


def _collect_node_metrics(context: HandlerContext) -> Iterator[MetricFamily]:
    capacity = context.store.capacity
    capacity.measure_usage()
    labels = {"node": context.name, "version": VERSION, "config_digest": context.network.digest}
    yield build_metric_family("qmgr_node_info", "The node's name, version and network file.", [(labels, 1)])
    yield build_scalar_metric(
        "qmgr_config_error", "1 if the last reload was refused.", context.host.get_config_error() is not None
    )
    yield build_scalar_metric("qmgr_store_used_bytes", "Live pages of the store.", capacity.used_bytes)
    yield build_scalar_metric("qmgr_store_free_bytes", "Free capacity of the store.", capacity.free_bytes)
    yield build_scalar_metric("qmgr_store_history_bytes", "Sent bodies kept as history.", context.queues.history_bytes)
    certificate_expiry = context.host.get_certificate_expiry()
    yield build_scalar_metric(
        "qmgr_certificate_expiry_timestamp_seconds", "When the node's certificate expires.", certificate_expiry
    )
    for field_name, (name, description) in _COUNTER_METRICS.items():
        yield build_scalar_metric(name, description, getattr(context.queues.counters, field_name))


def _collect_channel_metrics(context: HandlerContext) -> Iterator[MetricFamily]:
    rows = [
        ({"channel": channel.spec.name}, get_channel_info(context, channel), channel.stats)
        for channel in match_channels(context, "*")
    ]
    info_rows = ((labels | {"type": str(info.type), "peer": info.peer}, 1) for labels, info, _ in rows)
    yield build_metric_family("qmgr_channel_info", "The channel's type and peer.", info_rows)
    state_rows = (
        ({"channel": info.name, "state": state_name}, info.state is state)
        for _, info, _ in rows
        for state, state_name in _STATE_NAMES
    )
    yield build_metric_family("qmgr_channel_state", "1 for the channel's state, and 0 for the others.", state_rows)
    for name, (description, get_value) in _CHANNEL_METRICS.items():
        yield build_metric_family(
            f"qmgr_channel_{name}", description, ((labels, get_value(info, stats)) for labels, info, stats in rows)
        )


def _collect_queue_metrics(context: HandlerContext) -> Iterator[MetricFamily]:
    # A transmission queue has its peer's name, which a local queue may also have. The label `kind` distinguishes them.
    # An exclusive queue is omitted: each connection may have its own, so their series would be unbounded.
    exclusive_names = {name for name, record in context.objects.catalog.queues.items() if record.exclusive}
    rows = [
        ({"queue": queue.name, "kind": queue.kind}, queue)
        for queue in list_queue_infos(context)
        if queue.kind != "alias" and not (queue.declared and queue.name in exclusive_names)
    ]
    for name, (description, get_value) in _QUEUE_METRICS.items():
        yield build_metric_family(
            f"qmgr_queue_{name}", description, ((labels, get_value(queue)) for labels, queue in rows)
        )


def _collect_component_metrics(context: HandlerContext) -> Iterator[MetricFamily]:
    rows = [({"part": component.name, "kind": component.kind}, component) for component in context.status.get_states()]
    state_rows = ((labels | {"state": component.state}, 1) for labels, component in rows)
    yield build_metric_family("qmgr_part_state", "1, labelled with the state of the component.", state_rows)
    yield build_metric_family(
        "qmgr_part_healthy",
        "0 if the component is unhealthy.",
        ((labels, component.healthy) for labels, component in rows),
    )
    yield build_metric_family(
        "qmgr_part_lag_messages",
        "Messages that the component has not yet transferred.",
        ((labels, component.lag) for labels, component in rows),
    )
    yield build_metric_family(
        "qmgr_part_rejected_inputs",
        "Files or rows that the source has rejected, and that wait for an operator.",
        ((labels, component.rejected) for labels, component in rows),
    )
