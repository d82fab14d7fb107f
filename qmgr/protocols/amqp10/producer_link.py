"""The link on which a client sends messages: to one destination, or through the anonymous relay to any."""

from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

import msgspec

from qmgr.codecs.amqp10_templates import MessageParser
from qmgr.codecs.metadata import ParsedMessage
from qmgr.errors import NotFound, QmgrError
from qmgr.protocols.amqp.interfaces import PublishResult, PublishStatus
from qmgr.protocols.amqp10.addresses import TOPIC_CAPABILITIES, DestinationType, parse_address
from qmgr.protocols.amqp10.context import ConnectionContext, Operation
from qmgr.protocols.amqp10.dynamic_nodes import DynamicNode, create_dynamic_node
from qmgr.protocols.amqp10.errors import Condition, LinkFailure
from qmgr.protocols.amqp10.incoming_link import IncomingLink
from qmgr.protocols.amqp10.link import Link
from qmgr.protocols.amqp10.performatives import (
    RECEIVER,
    Accepted,
    Attach,
    DeliveryState,
    Error,
    Rejected,
    Released,
    Target,
    TransactionalState,
)
from qmgr.protocols.amqp10.session_writer import SessionWriter

_ACCEPTED: Final = Accepted().encode()
_RELEASED: Final = Released().encode()
#: The values of the annotation `x-opt-jms-dest` for a topic and for a temporary topic.
_JMS_TOPIC_TYPES: Final = (1, 3)


class _Route(NamedTuple):
    destination_type: DestinationType
    exchange: str
    #: None to use each message's subject.
    routing_key: str | None


class ProducerLink(IncomingLink):
    """A link that publishes. A message is accepted once it is durable, and rejected with the reason if it fails."""

    def __init__(
        self,
        context: ConnectionContext,
        writer: SessionWriter,
        handle: int,
        on_failure: Callable[[Link, Exception], object],
    ) -> None:
        super().__init__(context, writer, handle, on_failure)
        self._parser = MessageParser()
        #: None for the anonymous relay.
        self._route: _Route | None = None
        self._dynamic_node: DynamicNode | None = None
        #: The type decides what an unroutable message means.
        self._publishers = {
            destination_type: context.gateway_session.create_publisher(partial(self._report_results, destination_type))
            for destination_type in DestinationType
        }

    def attach(self, request: Attach) -> Operation[Attach]:
        target = request.target
        if not isinstance(target, Target):
            raise LinkFailure(Condition.INVALID_FIELD, "The attach frame of a sender has no target.")
        is_topic = not TOPIC_CAPABILITIES.isdisjoint(target.capabilities)
        if target.dynamic:
            self._dynamic_node = yield from create_dynamic_node(self._context, target, is_topic=is_topic)
            target = msgspec.structs.replace(target, address=self._dynamic_node.name)
        if target.address:
            route = self._route = self._resolve_address(target.address, is_topic=is_topic)
            self._context.gateway_session.check_destination(route.exchange, route.routing_key or "")
        return self._build_reply(request, target)

    def stop(self, *, is_clean: bool) -> None:
        super().stop(is_clean=is_clean)
        if self._dynamic_node:
            self._dynamic_node.delete()

    def close_terminus(self) -> Operation[None]:
        yield from ()

    def _resolve_address(self, address: str, *, is_topic: bool) -> _Route:
        destination = parse_address(address, is_topic=is_topic)
        if destination.type is DestinationType.TOPIC:
            return _Route(destination.type, *self._context.gateway_session.resolve_topic(destination.name))
        if destination.type is DestinationType.EXCHANGE:
            return _Route(destination.type, destination.name, destination.routing_key)
        return _Route(destination.type, "", destination.name)

    def _resolve_relay_address(self, message: ParsedMessage) -> _Route:
        if not message.address:
            raise LinkFailure(Condition.PRECONDITION_FAILED, "The link has no target address, so `to` must be set.")
        return self._resolve_address(message.address, is_topic=message.jms_destination_type in _JMS_TOPIC_TYPES)

    def _receive_message(self, delivery_id: int, is_settled: bool, state: DeliveryState | None, payload: bytes) -> None:
        transaction = None
        if state is not None and isinstance(state, TransactionalState):
            transaction = self._context.transactions.get_transaction(state.txn_id)
        try:
            message = self._parser.parse_message(payload)
            destination_type, exchange, routing_key = self._route or self._resolve_relay_address(message)
            if routing_key is None:
                routing_key = message.subject or ""
            if transaction is None:
                tag = None if is_settled else delivery_id
                is_mandatory = destination_type is DestinationType.QUEUE or (
                    destination_type is DestinationType.EXCHANGE and not is_settled
                )
                self._publishers[destination_type].publish_message(
                    exchange, routing_key, message, tag, is_mandatory=is_mandatory
                )
                return
            is_routable = transaction.work.publish_message(exchange, routing_key, message)
            if not is_routable and destination_type is not DestinationType.TOPIC:
                raise NotFound(f"No queue receives the message: exchange={exchange!r}, routing_key={routing_key!r}.")
        except (QmgrError, LinkFailure) as error:
            if transaction is None:
                self._report_results(DestinationType.QUEUE, [None if is_settled else delivery_id], error)
                return
            transaction.mark_failed(error)
            reply = TransactionalState(transaction.transaction_id, Rejected(Error.from_exception(error))).encode()
        else:
            reply = transaction.accepted_state
        if not is_settled:
            self._writer.defer_settlement(delivery_id, reply)

    def _report_results(
        self, destination_type: DestinationType, tags: list[int | None], result: PublishResult | LinkFailure
    ) -> None:
        """Settle the deliveries `tags`. A tag is None if the client sent its message settled."""
        if self._is_stopped:
            return
        error = result if isinstance(result, Exception) else None
        if result is PublishStatus.UNROUTABLE and destination_type is DestinationType.QUEUE:
            queue = f" {self._route.routing_key}" if self._route else ""
            error = NotFound(f"The queue{queue} to which the message is addressed does not exist.")
        delivery_ids = [tag for tag in tags if tag is not None]
        if delivery_ids:
            if error:
                self._context.log_error("amqp publish nacked", error)
                state = Rejected(Error.from_exception(error)).encode()
            elif result is PublishStatus.UNROUTABLE and destination_type is DestinationType.EXCHANGE:
                state = _RELEASED
            else:
                state = _ACCEPTED
            self._writer.write_settlements(RECEIVER, delivery_ids, state)
        if error and len(delivery_ids) < len(tags):
            # A settled message has no outcome, so only a detach can tell the client that it was not stored.
            self._on_failure(self, error)
