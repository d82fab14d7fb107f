"""The problems and metrics of declared objects."""

from collections.abc import Iterator
from shlex import join
from typing import Final

from qmgr.api.metrics import MetricFamily, build_metric_family
from qmgr.api.objects import ExchangeType
from qmgr.api.reports import Problem
from qmgr.broker.objects.registry import ObjectRegistry
from qmgr.config.names import format_name
from qmgr.config.units import format_duration

#: The maximum number of exchanges that are reported for dropped publishes.
MAX_REPORTED_EXCHANGES: Final = 100


def get_object_problems(objects: ObjectRegistry) -> Iterator[Problem]:
    """Yield the problems of dropped publishes, unusable bindings and messages that cannot be dead-lettered."""
    yield from _get_dropped_publish_problems(objects)
    for binding in objects.catalog.bindings.values():
        record = binding.record
        cause = objects.router.find_binding_problem(record)
        if cause:
            arguments = join([record.source, record.destination, "--routing-key", record.routing_key])
            yield Problem(
                record.source,
                f"The binding to {format_name(record.destination)} cannot be used. {cause} Bind it again with a "
                f"valid token, or: qmgr binding delete {arguments}",
            )
    for name, queue in objects.declared_queues.items():
        if queue.forwarder and queue.forwarder.problem:
            yield Problem(
                name,
                f"Its failed messages cannot be published to its dead-letter exchange. {queue.forwarder.problem} "
                "They keep the status error, and are tried again.",
            )


def _get_dropped_publish_problems(objects: ObjectRegistry) -> Iterator[Problem]:
    """Yield a problem for each exchange that has recently dropped a publish, latest first.

    Having no subscriber is normal for an exchange that is not direct. It is therefore reported only if it has a
    binding to a destination that outlives its consumers, other than a JMS subscription.
    """
    catalog, now = objects.catalog, objects.get_monotonic_time()
    exchanges = [exchange for exchange in catalog.exchanges.values() if exchange.dropped_publishes.is_recent(now)]
    if not exchanges:
        return
    bound_names = set()
    for binding in catalog.bindings.values():
        record = binding.record
        queue = None if record.to_exchange else catalog.queues.get(record.destination)
        if queue is None or (queue.is_persistent and not queue.auto_delete and not queue.subscription):
            bound_names.add(record.source)
    exchanges = [
        item for item in exchanges if item.record.type == ExchangeType.DIRECT or item.record.name in bound_names
    ]
    exchanges.sort(key=lambda exchange: exchange.dropped_publishes.dropped_at, reverse=True)
    for exchange in exchanges[:MAX_REPORTED_EXCHANGES]:
        name, dropped = exchange.record.name, exchange.dropped_publishes
        messages = "1 message," if dropped.recent_count == 1 else f"{dropped.recent_count:,} messages, the last"
        remedy = (
            "Bind a queue, and publish again."
            if name
            else "Declare the queue, and publish again. A reply to another node needs reply_to=QUEUE@NODE."
        )
        yield Problem(
            name or "default exchange",
            f"No queue matched, so nobody received {messages} published "
            f"{format_duration(round(now - dropped.dropped_at))} ago. "
            f"Latest routing keys: {', '.join(map(repr, dropped.routing_keys))}. {remedy}",
        )


def get_object_metrics(objects: ObjectRegistry) -> Iterator[MetricFamily]:
    """Yield the number of objects of each kind, and the counters of each exchange that has been published to."""
    catalog = objects.catalog
    counts = {
        "queue": len(objects.declared_queues),
        "exchange": len(catalog.exchanges),
        "binding": len(catalog.bindings),
    }
    yield build_metric_family(
        "qmgr_declared_objects",
        "Declared queues, exchanges and bindings.",
        [({"kind": kind}, count) for kind, count in counts.items()],
    )
    used_exchanges = [({"exchange": name}, item) for name, item in catalog.exchanges.items() if item.published_count]
    yield build_metric_family(
        "qmgr_exchange_published_total",
        "Messages published to the exchange.",
        [(labels, exchange.published_count) for labels, exchange in used_exchanges],
    )
    yield build_metric_family(
        "qmgr_exchange_unroutable_total",
        "Messages published to the exchange that reached no queue.",
        [(labels, exchange.unroutable_count) for labels, exchange in used_exchanges],
    )
    yield build_metric_family(
        "qmgr_exchange_dropped_total",
        "Messages published to the exchange that reached no queue, and were neither returned nor rejected.",
        [(labels, exchange.dropped_publishes.total_count) for labels, exchange in used_exchanges],
    )
