"""The link on which a client receives the messages of a queue or of a subscription, or browses a queue."""

from collections.abc import Callable
from typing import Final

from qmgr.api.objects import DeleteQueue
from qmgr.client.message import Message
from qmgr.codecs.amqp10_message import encode_message
from qmgr.errors import NotFound, QmgrError, QuotaExceeded
from qmgr.protocols.amqp.consumer import Consumer
from qmgr.protocols.amqp.limits import Resource
from qmgr.protocols.amqp10.context import ConnectionContext, Operation
from qmgr.protocols.amqp10.errors import Condition, LinkFailure
from qmgr.protocols.amqp10.link import Link
from qmgr.protocols.amqp10.outcomes import ACCEPT, RELEASE, REQUEUE, Settlement
from qmgr.protocols.amqp10.performatives import SENDER, Attach, Flow, SenderSettleMode
from qmgr.protocols.amqp10.session_writer import SessionWriter, subtract_serial
from qmgr.protocols.amqp10.sources import ResolvedSource, resolve_source
from qmgr.protocols.amqp10.unsettled import DeliveryOwner, UnsettledDeliveries

_MAX_CONSUMER_NAME_LENGTH: Final = 255


class ConsumerLink(Link):
    """A link on which the node is the sender. It is the `DeliverySink` of its consumer."""

    def __init__(
        self,
        context: ConnectionContext,
        writer: SessionWriter,
        handle: int,
        on_failure: Callable[[Link, Exception], object],
        unsettled_deliveries: UnsettledDeliveries,
    ) -> None:
        super().__init__(context, writer, handle, on_failure)
        self._unsettled_deliveries = unsettled_deliveries
        self._owner = DeliveryOwner()
        self._source: ResolvedSource | None = None
        self._consumer: Consumer | None = None
        self._is_browser = self._sends_settled = False
        self._max_message_size = 0
        self._delivery_count = 0
        self._credit = 0
        self._is_draining = False
        #: The messages that wait for the session's window, and their encodings. The consumer has no credit meanwhile.
        self._unsent_messages: list[Message] = []
        self._unsent_payloads: list[bytes] = []
        self._buffered_size = 0

    def attach(self, request: Attach) -> Operation[Attach]:
        source = self._source = yield from resolve_source(self._context, request)
        try:
            self._consumer = self._context.gateway_session.open_consumer(
                source.queue,
                self,
                name=request.name[:_MAX_CONSUMER_NAME_LENGTH],
                selector=source.selector,
                is_browser=source.is_browser,
            )
        except QmgrError:
            if source.is_subscription and not source.is_durable_subscription:
                # It would be deleted with its last consumer, and may never have had one.
                self._context.gateway_session.call_handler(DeleteQueue(source.queue, if_unused=True), lambda _: None)
            raise
        self._owner = DeliveryOwner(source.source.default_outcome)
        self._is_browser = source.is_browser
        # No limit applies to a browser's unsettled deliveries, and their outcomes would have no effect.
        self._sends_settled = source.is_browser or request.snd_settle_mode == SenderSettleMode.SETTLED
        self._max_message_size = request.max_message_size
        return Attach(
            request.name,
            self.handle,
            SENDER,
            SenderSettleMode.SETTLED if self._sends_settled else SenderSettleMode.UNSETTLED,
            request.rcv_settle_mode,
            source=source.source,
            target=request.target,
            initial_delivery_count=0,
        )

    def start(self) -> None:
        """The link waits for credit."""

    def handle_flow(self, flow: Flow) -> None:
        if flow.properties and "txn-id" in flow.properties:
            raise LinkFailure(Condition.NOT_IMPLEMENTED, "Transactional acquisition is not supported.")
        if flow.link_credit is not None:
            unseen_count = max(subtract_serial(self._delivery_count, flow.delivery_count or 0), 0)
            self._credit = max(flow.link_credit - unseen_count, 0)
        self._is_draining = flow.drain
        self._resume_deliveries()
        if flow.echo and not flow.drain and not self._is_stopped:
            self._writer.write_flow(self.handle, self._delivery_count, self._credit)

    def stop(self, *, is_clean: bool) -> None:
        self._is_stopped = True
        self._writer.discard_link_output(self.handle, self._resume_deliveries)
        if self._consumer:
            self._consumer.cancel()
        # Qpid JMS settles what its application has seen before it closes a link, and leaves its prefetched messages.
        are_unseen = is_clean and self._context.is_qpid_jms
        self._settle_messages(self._unsettled_deliveries.remove_link(self._owner), RELEASE if are_unseen else REQUEUE)
        self._release_unsent_messages()
        self._set_buffered_size(0)
        if self._source and self._source.dynamic_node:
            self._source.dynamic_node.delete()

    def close_terminus(self) -> Operation[None]:
        if self._source and self._source.is_durable_subscription:
            yield from self._context.call_handler(DeleteQueue(self._source.queue, if_unused=True))

    def deliver_messages(self, messages: list[Message]) -> None:
        self._unsent_messages += messages
        self._unsent_payloads += map(encode_message, messages)
        self._send_messages()
        if self._unsent_messages or not self._writer.is_window_open:
            self._resume_deliveries()

    def handle_cancellation(self, error: QmgrError) -> None:
        is_deleted = isinstance(error, NotFound)
        self._on_failure(self, LinkFailure(Condition.RESOURCE_DELETED, str(error)) if is_deleted else error)

    def _resume_deliveries(self) -> None:
        """Send the messages that wait, and give the consumer whatever credit then remains."""
        self._send_messages()
        if self._is_stopped or self._consumer is None:
            return
        if not self._credit and not self._is_browser:
            self._release_unsent_messages()
        partial_size = self._writer.get_partial_delivery_size(self.handle)
        try:
            self._set_buffered_size(partial_size + sum(map(len, self._unsent_payloads)))
        except QuotaExceeded as error:
            self._on_failure(self, error)
            return
        if partial_size or (self._credit and not self._writer.is_window_open):
            self._consumer.set_credit(0)
            self._writer.call_when_window_opens(self._resume_deliveries)
            return
        self._consumer.set_credit(self._credit)
        if self._is_draining:
            self._consumer.drain_credit(self._finish_drain)

    def _finish_drain(self) -> None:
        self._delivery_count += self._credit
        self._credit, self._is_draining = 0, False
        self._writer.write_flow(self.handle, self._delivery_count, 0, is_draining=True)

    def _send_messages(self) -> None:
        payloads, max_size = self._unsent_payloads[: self._credit], self._max_message_size
        if not payloads:
            return
        oversized_index = None
        if max_size and max(map(len, payloads)) > max_size:
            oversized_index = next(index for index, payload in enumerate(payloads) if len(payload) > max_size)
        writer, first_id = self._writer, self._writer.next_delivery_id
        sent_count = writer.write_deliveries(self.handle, payloads[:oversized_index], is_settled=self._sends_settled)
        sent_messages = self._unsent_messages[:sent_count]
        del self._unsent_messages[:sent_count], self._unsent_payloads[:sent_count]
        self._delivery_count += sent_count
        self._credit -= sent_count
        if self._sends_settled:
            self._settle_messages(sent_messages, ACCEPT)
        else:
            self._unsettled_deliveries.add_deliveries(self._owner, first_id, sent_messages)
        if sent_count == oversized_index and not writer.get_partial_delivery_size(self.handle):
            description = (
                f"The message {self._unsent_messages[0].id} has {len(payloads[sent_count]):,} bytes, "
                f"which exceeds the link's max-message-size={max_size:,}."
            )
            self._on_failure(self, LinkFailure(Condition.MESSAGE_SIZE_EXCEEDED, description))

    def _set_buffered_size(self, size_bytes: int) -> None:
        """Charge the output that waits for the session's window to the token. Raises `QuotaExceeded`."""
        gateway_session, growth = self._context.gateway_session, size_bytes - self._buffered_size
        if growth > 0:
            gateway_session.acquire_resource(Resource.BUFFERED_BYTES, growth)
        elif growth < 0:
            gateway_session.release_resource(Resource.BUFFERED_BYTES, -growth)
        self._buffered_size = size_bytes

    def _release_unsent_messages(self) -> None:
        messages, self._unsent_messages, self._unsent_payloads = self._unsent_messages, [], []
        self._settle_messages(messages, RELEASE)

    def _settle_messages(self, messages: list[Message], settlement: Settlement) -> None:
        if messages and not self._is_browser:
            self._context.gateway_session.settle_messages(messages, *settlement)
