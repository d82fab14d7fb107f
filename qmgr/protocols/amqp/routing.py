"""Routes and authorizes the publishes of one connection, through the node's exchanges."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from qmgr.api import ids
from qmgr.api.limits import DEFAULT_PRIORITY
from qmgr.api.segment import Segment
from qmgr.broker.objects.routing import NEEDS_MESSAGE
from qmgr.client.targets import TargetOptions
from qmgr.codecs.metadata import ParsedMessage
from qmgr.codecs.selector_variables import build_selector_variables
from qmgr.codecs.stored import read_headers_and_properties
from qmgr.config.names import format_name
from qmgr.errors import UnknownQueue
from qmgr.protocols.amqp.context import ConnectionContext
from qmgr_channels.envelope import Envelope


class _InspectedMessage:
    """A message whose route depends on its content. It is decoded only as far as the bindings require."""

    def __init__(self, message: ParsedMessage, client_id: str | None) -> None:
        self.client_id = client_id
        self._priority = DEFAULT_PRIORITY if message.priority is None else message.priority
        fields: Mapping[str, Any] = message.fields
        self._segment = Segment(
            [b""],
            keys=[fields.get("key")],
            correlation_ids=[fields.get("correlation_id")],
            dedupe_keys=[fields.get("dedupe_key")],
            properties=[fields.get("properties")],
        )

    @cached_property
    def _headers(self) -> dict[str, Any]:
        return read_headers_and_properties(self._segment, 0)[0]

    @cached_property
    def _selector_variables(self) -> dict[str, Any]:
        # The message has no batch yet. This id supplies the current time as its default timestamp.
        envelope = Envelope(ids.generate_batch_id(), 1, "", bytes(8), 1)
        return build_selector_variables(self._segment, 0, envelope, self._priority)

    def get_headers(self) -> dict[str, Any]:
        return self._headers

    def get_selector_variables(self) -> dict[str, Any]:
        return self._selector_variables


class MessageRouter:
    """The node's router, as one connection uses it. Its methods raise `NotFound` and `Forbidden`."""

    def __init__(self, context: ConnectionContext) -> None:
        self._context = context
        self._session = context.session
        self._router = context.broker.context.objects.router

    def route_message(self, exchange: str, routing_key: str, message: ParsedMessage) -> TargetOptions | None:
        """Return the target of `message`, or None if it reaches no queue."""
        if not message.extra_routing_keys:
            route = self._router.route_message(self._session, exchange, routing_key)
            if route is not NEEDS_MESSAGE:
                return route
        inspected_message = _InspectedMessage(message, self._context.record.client_name)
        return self._router.route_with_keys(
            self._session, exchange, routing_key, message.extra_routing_keys, inspected_message
        )

    def reauthorize_target(
        self, exchange: str, routing_key: str, message: ParsedMessage, target: TargetOptions
    ) -> None:
        """Check that `message` may still go to `target`, its route before a reload."""
        inspected_message = _InspectedMessage(message, self._context.record.client_name)
        routing_keys = routing_key, *message.extra_routing_keys
        self._router.reauthorize_target(self._session, exchange, routing_keys, inspected_message, target)

    def has_lost_queues(self, target: TargetOptions) -> bool:
        """Return whether `target` is the route of an exchange, and all its queues have since been deleted."""
        return self._router.has_lost_queues(target)

    def record_dropped_publishes(self, exchange: str, routing_key: str, count: int = 1) -> None:
        """Log and count unroutable messages whose loss the client is not told of."""
        self._router.record_dropped_publishes(self._session, exchange, routing_key, count)

    def require_destination(self, exchange: str, routing_key: str) -> None:
        """Check that the exchange, or for "" the queue, exists, and that the token may publish to it."""
        if exchange:
            self._router.resolve_exchange(exchange, self._session, routing_key)
        elif self._router.route_message(self._session, exchange, routing_key) is None:
            raise UnknownQueue(f"There is no queue {format_name(routing_key)} on {self._context.broker.name}.")

    def resolve_topic(self, topic: str) -> tuple[str, str]:
        """Return the exchange and the routing key of a JMS topic."""
        return self._router.resolve_topic(topic, self._session)
