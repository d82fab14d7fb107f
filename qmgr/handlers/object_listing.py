"""The handler that lists declared queues, exchanges and bindings."""

from collections.abc import Generator
from typing import Final

from qmgr.api.objects import BindingInfo, DeclaredQueueInfo, ExchangeInfo, ListObjects, ObjectList
from qmgr.broker.context import HandlerContext
from qmgr.broker.objects.bindings import Exchange
from qmgr.broker.objects.queue_limits import count_ready_messages
from qmgr.broker.objects.records import BindingRecord
from qmgr.broker.session import Call
from qmgr.handlers.status import compile_pattern

#: The number of bindings that are listed before the handler yields to other work.
SLICE_SIZE: Final = 5000


def list_objects(context: HandlerContext, request: ListObjects, call: Call) -> Generator[None, None, ObjectList]:
    """Return the objects that match the request's pattern and kind."""
    objects, result = context.objects, ObjectList([], [], [])
    is_match = compile_pattern(request.pattern)
    if request.kind in (None, "queue"):
        result.queues = [_get_queue_info(context, name) for name in sorted(filter(is_match, objects.declared_queues))]
    if request.kind in (None, "exchange"):
        exchanges = objects.catalog.exchanges
        result.exchanges = [_get_exchange_info(exchanges[name]) for name in sorted(filter(is_match, exchanges))]
    if request.kind in (None, "binding"):
        for count, binding in enumerate(list(objects.catalog.bindings.values()), 1):
            if is_match(binding.record.source) or is_match(binding.record.destination):
                result.bindings.append(_get_binding_info(context, binding.record))
            if count % SLICE_SIZE == 0:
                yield
        result.bindings.sort(key=lambda info: (info.source, info.destination, info.routing_key))
    return result


def _get_queue_info(context: HandlerContext, name: str) -> DeclaredQueueInfo:
    objects = context.objects
    record = objects.catalog.queues[name]
    return DeclaredQueueInfo(
        name=name,
        durable=record.durable,
        exclusive=record.exclusive,
        auto_delete=record.auto_delete,
        arguments=record.arguments,
        token=record.token,
        message_count=count_ready_messages(objects.declared_queues[name].local_queue),
        consumer_count=objects.count_consumers(name),
        subscription=record.subscription,
    )


def _get_exchange_info(exchange: Exchange) -> ExchangeInfo:
    record = exchange.record
    return ExchangeInfo(
        name=record.name,
        type=record.type,
        durable=record.durable,
        auto_delete=record.auto_delete,
        internal=record.internal,
        arguments=record.arguments,
        token=record.token,
        binding_count=len(exchange.bindings),
        published_count=exchange.published_count,
        unroutable_count=exchange.unroutable_count,
    )


def _get_binding_info(context: HandlerContext, record: BindingRecord) -> BindingInfo:
    return BindingInfo(
        source=record.source,
        destination=record.destination,
        destination_kind="exchange" if record.to_exchange else "queue",
        routing_key=record.routing_key,
        arguments=record.arguments,
        selector=record.selector,
        token=record.token,
        system=record.system,
        problem=context.objects.router.find_binding_problem(record),
    )
