"""Handlers for JMS subscriptions. A subscription is a declared queue with one binding, and belongs to a system."""

from collections.abc import Generator
from typing import Final

import msgspec
from xxhash import xxh3_64_hexdigest

from qmgr.api.objects import ExchangeType, FindSubscription, QueueDeclared, Subscribe, SubscriptionInfo
from qmgr.broker.context import HandlerContext
from qmgr.broker.objects.arguments import check_object_name
from qmgr.broker.objects.records import BindingRecord, QueueRecord
from qmgr.broker.session import Call, Session
from qmgr.config.names import format_name
from qmgr.errors import BadRequest, NotFound, ResourceLocked
from qmgr.handlers import declared_queues
from qmgr.handlers.exchanges import prepare_binding

_QUEUE_PREFIX: Final = "amq.sub."
_MAX_READABLE_BYTES: Final = 200
#: The `x-expires` of a named subscription that is not durable, in case no consumer ever attaches to it.
_UNUSED_TIMEOUT: Final = 60_000


def subscribe_to_topic(context: HandlerContext, request: Subscribe, call: Call) -> Generator[None, None, QueueDeclared]:
    """Create, resume or replace the subscription, and return its queue."""
    session, objects = call.session, context.objects
    if not request.name and (request.durable or request.shared):
        raise BadRequest("A durable or shared subscription needs a name.")
    if request.no_local and not request.client_id:
        raise BadRequest("A subscription with no_local needs a client_id.")
    name = _get_queue_name(session, request.client_id, request.name, is_durable=request.durable)
    subscription = SubscriptionInfo(
        queue=name,
        topic=request.topic,
        name=request.name,
        client_id=request.client_id,
        durable=request.durable,
        shared=request.shared,
        selector=request.selector or None,
        no_local=request.no_local,
    )
    while True:
        yield from declared_queues.wait_for_deletion(context, name, call)
        binding = prepare_binding(context, _build_binding_record(context, subscription, session), session)
        record = objects.catalog.queues.get(name)
        if record is None:
            record = _build_queue_record(subscription, session)
            objects.catalog.require_capacity(record)
            objects.create_queue(record, session)
            break
        _require_available(context, record, subscription, session)
        if record.subscription == subscription:
            declared_queues.adopt_queue(context, name, session)
            objects.record_use(name)
            break
        # The new selector must be valid before the old subscription is lost.
        objects.catalog.create_binding(_build_binding_record(context, subscription, session))
        objects.delete_queue(name, "its subscription was replaced by one with another topic or selector")
    if binding:
        objects.save_binding(binding)
    return declared_queues.build_declare_reply(context, name)


def find_subscription(context: HandlerContext, request: FindSubscription, call: Call) -> SubscriptionInfo:
    """Return the durable subscription of the session's system with this client id and name."""
    name = _get_queue_name(call.session, request.client_id, request.name, is_durable=True)
    queue = context.objects.declared_queues.get(name)
    subscription = context.objects.catalog.queues[name].subscription if queue else None
    if queue is None or subscription is None:
        raise NotFound(f"There is no durable subscription {format_name(request.name)} on {context.name}.")
    context.objects.access.require_get(call.session.token, queue.local_queue.address)
    return subscription


def _get_system(session: Session) -> str:
    return session.system or ""


def _get_queue_name(session: Session, client_id: str, name: str, *, is_durable: bool) -> str:
    """Return the name of a subscription's queue. Its digest keeps apart names that the readable part does not."""
    check_object_name("client id", client_id)
    check_object_name("subscription", name)
    if not name:
        return declared_queues.generate_name(_QUEUE_PREFIX)
    name_parts = _get_system(session), client_id, name
    readable_name = ".".join(filter(None, name_parts)).encode()[:_MAX_READABLE_BYTES].decode(errors="ignore")
    return f"{_QUEUE_PREFIX}{readable_name}.{xxh3_64_hexdigest(msgspec.msgpack.encode((*name_parts, is_durable)))}"


def _build_queue_record(subscription: SubscriptionInfo, session: Session) -> QueueRecord:
    return QueueRecord(
        name=subscription.queue,
        durable=subscription.durable,
        exclusive=not subscription.name,
        auto_delete=not subscription.durable,
        system=_get_system(session),
        subscription=subscription,
        token=declared_queues.get_token_name(session),
        arguments={"x-expires": _UNUSED_TIMEOUT} if subscription.name and not subscription.durable else {},
    )


def _build_binding_record(context: HandlerContext, subscription: SubscriptionInfo, session: Session) -> BindingRecord:
    router = context.objects.router
    source, routing_key = router.resolve_topic(subscription.topic, session)
    exchange = router.resolve_exchange(source, session, routing_key)
    if exchange and exchange.record.type is ExchangeType.TOPIC and not routing_key:
        routing_key = "#"
    # The id of a client does not travel with a message of a class, so there no_local omits the whole system.
    local_id = subscription.client_id if exchange else _get_system(session)
    return BindingRecord(
        source=source,
        destination=subscription.queue,
        routing_key=routing_key,
        selector=subscription.selector,
        excluded_client_id=local_id if subscription.no_local else None,
        system=None if exchange else _get_system(session),
        token=declared_queues.get_token_name(session),
    )


def _require_available(
    context: HandlerContext, record: QueueRecord, subscription: SubscriptionInfo, session: Session
) -> None:
    objects = context.objects
    objects.access.require_get(session.token, objects.declared_queues[record.name].local_queue.address)
    if objects.count_consumers(record.name) and not (subscription.shared and record.subscription == subscription):
        raise ResourceLocked(
            f"The subscription {format_name(subscription.name)} has a consumer. Another can attach only if it is "
            "shared, and has the same topic and selector."
        )
