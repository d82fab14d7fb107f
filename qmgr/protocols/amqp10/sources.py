"""Finds the queue that the source of a receiver names: a queue, a temporary queue, or a subscription to a topic."""

from typing import Any, Final, NamedTuple

import msgspec

from qmgr.api.objects import FindSubscription, Subscribe
from qmgr.codecs.values import Described
from qmgr.protocols.amqp10.addresses import TOPIC_CAPABILITIES, DestinationType, parse_address
from qmgr.protocols.amqp10.context import ConnectionContext, Operation
from qmgr.protocols.amqp10.dynamic_nodes import DynamicNode, create_dynamic_node
from qmgr.protocols.amqp10.errors import Condition, LinkFailure
from qmgr.protocols.amqp10.performatives import Attach, Source

SELECTOR_FILTER: Final = 0x0000468C00000004
NO_LOCAL_FILTER: Final = 0x0000468C00000003
_SELECTOR_DESCRIPTORS: Final = (SELECTOR_FILTER, "apache.org:selector-filter:string")
_NO_LOCAL_DESCRIPTORS: Final = (NO_LOCAL_FILTER, "apache.org:no-local-filter:list")
#: A JMS client appends this and a suffix to the name of a subscription, to make each link's name unique.
_LINK_NAME_DELIMITER: Final = "|"
#: The value of `durable` for a terminus that keeps its unsettled state.
_FULLY_DURABLE: Final = 2


class ResolvedSource(NamedTuple):
    """What a receiver consumes, and the source that the node reports to it."""

    source: Source
    queue: str
    #: For the consumer. The selector of a subscription applies when a message is published.
    selector: str | None = None
    is_browser: bool = False
    is_subscription: bool = False
    is_durable_subscription: bool = False
    dynamic_node: DynamicNode | None = None


def resolve_source(context: ConnectionContext, request: Attach) -> Operation[ResolvedSource]:
    """Find or create the queue of the source in `request`. Raises `LinkFailure` or `QmgrError`."""
    source = request.source
    if source is None:
        return (yield from _resume_subscription(context, request))
    selector, is_no_local = _parse_filters(source.filter or {})
    if source.distribution_mode not in (None, "move", "copy"):
        raise LinkFailure(
            Condition.NOT_IMPLEMENTED, f"The distribution-mode {source.distribution_mode!r:.64} is not move or copy."
        )
    is_topic = not TOPIC_CAPABILITIES.isdisjoint(source.capabilities)
    destination = parse_address(source.address, is_topic=is_topic) if source.address else None
    if destination:
        is_topic = destination.type is not DestinationType.QUEUE
    if is_no_local and not is_topic:
        raise LinkFailure(Condition.NOT_IMPLEMENTED, "The no-local filter applies only to a topic.")
    dynamic_node = None
    if source.dynamic:
        dynamic_node = yield from create_dynamic_node(context, source, is_topic=is_topic)
        name = dynamic_node.name
        source = msgspec.structs.replace(source, address=name)
    elif destination is None:
        raise LinkFailure(Condition.INVALID_FIELD, "The source has no address, and is not dynamic.")
    elif destination.routing_key is not None:
        raise LinkFailure(
            Condition.NOT_IMPLEMENTED, "A source cannot have a routing key. Bind a queue, and receive from the queue."
        )
    else:
        name = destination.name
        if destination.type is DestinationType.EXCHANGE:
            # A subscription would take the name of a missing exchange for that of a topic.
            context.gateway_session.check_destination(name, "")
    if not is_topic:
        is_browser = source.distribution_mode == "copy"
        return ResolvedSource(source, name, selector, is_browser=is_browser, dynamic_node=dynamic_node)
    is_shared, is_durable = "shared" in source.capabilities, source.durable > 0
    subscription = Subscribe(
        topic=name,
        name=_get_subscription_name(request.name) if is_shared or is_durable else "",
        client_id="" if "global" in source.capabilities else context.container_id,
        durable=is_durable,
        shared=is_shared,
        selector=selector,
        no_local=is_no_local,
    )
    queue = yield from context.call_handler(subscription)
    return ResolvedSource(source, queue.name, is_subscription=True, is_durable_subscription=is_durable)


def _resume_subscription(context: ConnectionContext, request: Attach) -> Operation[ResolvedSource]:
    """Resume the durable subscription that the link's name identifies. A JMS client does so to delete it."""
    is_global = "global" in request.desired_capabilities
    lookup = FindSubscription(_get_subscription_name(request.name), "" if is_global else context.container_id)
    info = yield from context.call_handler(lookup)
    queue = yield from context.call_handler(
        Subscribe(
            topic=info.topic,
            name=info.name,
            client_id=info.client_id,
            durable=True,
            shared=info.shared,
            selector=info.selector,
            no_local=info.no_local,
        )
    )
    filters = {}
    if info.selector:
        filters["jms-selector"] = Described(SELECTOR_FILTER, info.selector)
    if info.no_local:
        filters["no-local"] = Described(NO_LOCAL_FILTER, [])
    source = Source(
        info.topic,
        durable=_FULLY_DURABLE,
        expiry_policy="never",
        distribution_mode="copy",
        filter=filters or None,
        capabilities=("topic", *["shared"] * info.shared, *["global"] * is_global),
    )
    return ResolvedSource(source, queue.name, is_subscription=True, is_durable_subscription=True)


def _get_subscription_name(link_name: str) -> str:
    name = link_name.partition(_LINK_NAME_DELIMITER)[0]
    if not name:
        raise LinkFailure(Condition.INVALID_FIELD, "The link's name must begin with the name of its subscription.")
    return name


def _parse_filters(filters: dict[Any, Any]) -> tuple[str | None, bool]:
    """Return the selector, and whether no-local is set. Any other filter is refused, since it cannot be ignored."""
    selector, is_no_local = None, False
    for name, value in filters.items():
        descriptor = value.descriptor if isinstance(value, Described) else None
        if descriptor in _SELECTOR_DESCRIPTORS and isinstance(value.value, str) and selector is None:
            selector = str(value.value)
        elif descriptor in _NO_LOCAL_DESCRIPTORS:
            is_no_local = True
        elif value is not None:
            raise LinkFailure(
                Condition.NOT_IMPLEMENTED,
                f"The filter {name!r:.64} is not supported. A source may have one JMS selector, and no-local.",
            )
    return selector if selector and selector.strip() else None, is_no_local
