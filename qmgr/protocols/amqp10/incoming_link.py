"""The base class of the links on which a client sends: it grants credit, and joins the frames of each message."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Final

from qmgr.errors import QuotaExceeded
from qmgr.protocols.amqp.limits import Resource
from qmgr.protocols.amqp10.context import ConnectionContext
from qmgr.protocols.amqp10.errors import Condition, LinkFailure
from qmgr.protocols.amqp10.link import Link
from qmgr.protocols.amqp10.performatives import (
    RECEIVER,
    Attach,
    Coordinator,
    DeliveryState,
    Flow,
    Target,
    Transfer,
)
from qmgr.protocols.amqp10.session_writer import SessionWriter, subtract_serial

#: The credit of a sender, which is renewed when it has used half.
LINK_CREDIT: Final = 4096
#: The memory that a buffered frame takes in addition to its payload, in bytes.
_FRAME_OVERHEAD: Final = 64


class _PartialDelivery:
    """A delivery whose last frame has not arrived."""

    def __init__(self, delivery_id: int) -> None:
        self.delivery_id = delivery_id
        self.is_settled = False
        self.state: DeliveryState | None = None
        self.chunks: list[bytes] = []
        self.size = 0
        self.charged_bytes = 0


class IncomingLink(Link):
    """A link on which the node is the receiver. It settles first, whichever mode the client requests."""

    def __init__(
        self,
        context: ConnectionContext,
        writer: SessionWriter,
        handle: int,
        on_failure: Callable[[Link, Exception], object],
    ) -> None:
        super().__init__(context, writer, handle, on_failure)
        self._delivery_count = 0
        #: The delivery count at which the credit is renewed.
        self._renewal_count = 0
        self._partial_delivery: _PartialDelivery | None = None

    def start(self) -> None:
        self._grant_credit()

    def handle_flow(self, flow: Flow) -> None:
        if flow.delivery_count is not None:
            self._delivery_count += max(subtract_serial(flow.delivery_count, self._delivery_count), 0)
        if flow.echo or self._delivery_count >= self._renewal_count:
            self._grant_credit()

    def stop(self, *, is_clean: bool) -> None:
        self._is_stopped = True
        self._discard_partial_delivery()

    def receive_transfer(self, delivery_id: int | None, transfer: Transfer, payload: bytes) -> None:
        """Handle one frame. Only the fields of `transfer` after the tag are used. Raises `LinkFailure`."""
        partial_delivery = self._partial_delivery
        if partial_delivery is None:
            if delivery_id is None:
                raise LinkFailure(Condition.INVALID_FIELD, "The first transfer of a delivery has no delivery-id.")
            if transfer.message_format or transfer.resume:
                raise LinkFailure(
                    Condition.NOT_IMPLEMENTED,
                    f"Unsupported transfer: message-format={transfer.message_format}, resume={transfer.resume}; "
                    "expected the format 0 and no resumption.",
                )
            if not transfer.more and not transfer.aborted:
                self._receive_message(delivery_id, bool(transfer.settled), transfer.state, payload)
                self._count_delivery()
                return
            partial_delivery = self._partial_delivery = _PartialDelivery(delivery_id)
        elif delivery_id not in (None, partial_delivery.delivery_id):
            raise LinkFailure(
                Condition.INVALID_FIELD,
                f"A transfer has delivery-id={delivery_id}, but delivery {partial_delivery.delivery_id} is incomplete.",
            )
        self._continue_delivery(partial_delivery, transfer, payload)

    @abstractmethod
    def _receive_message(self, delivery_id: int, is_settled: bool, state: DeliveryState | None, payload: bytes) -> None:
        """Handle a complete message. Raises `LinkFailure`."""

    def _build_reply(self, request: Attach, target: Target | Coordinator) -> Attach:
        self._delivery_count = request.initial_delivery_count or 0
        return Attach(
            request.name,
            self.handle,
            RECEIVER,
            request.snd_settle_mode,
            source=request.source,
            target=target,
            max_message_size=self._context.max_message_size,
        )

    def _continue_delivery(self, delivery: _PartialDelivery, transfer: Transfer, payload: bytes) -> None:
        if transfer.aborted:
            self._discard_partial_delivery()
            self._count_delivery()
            return
        delivery.size += len(payload)
        if delivery.size > self._context.max_message_size:
            raise LinkFailure(
                Condition.MESSAGE_SIZE_EXCEEDED,
                f"The message exceeds max-message-size={self._context.max_message_size:,}. Split the message.",
            )
        try:
            self._context.gateway_session.acquire_resource(Resource.BUFFERED_BYTES, len(payload) + _FRAME_OVERHEAD)
        except QuotaExceeded as error:
            raise LinkFailure(Condition.RESOURCE_LIMIT_EXCEEDED, str(error)) from None
        delivery.charged_bytes += len(payload) + _FRAME_OVERHEAD
        delivery.chunks.append(payload)
        delivery.is_settled |= bool(transfer.settled)
        if transfer.state is not None:
            delivery.state = transfer.state
        if not transfer.more:
            message = b"".join(delivery.chunks)
            self._discard_partial_delivery()
            self._receive_message(delivery.delivery_id, delivery.is_settled, delivery.state, message)
            self._count_delivery()

    def _discard_partial_delivery(self) -> None:
        delivery, self._partial_delivery = self._partial_delivery, None
        if delivery:
            delivery.chunks.clear()
            self._context.gateway_session.release_resource(Resource.BUFFERED_BYTES, delivery.charged_bytes)

    def _count_delivery(self) -> None:
        self._delivery_count += 1
        if self._delivery_count >= self._renewal_count and not self._is_stopped:
            self._grant_credit()

    def _grant_credit(self) -> None:
        # The frame waits in the output buffer for the commit, so a sender cannot get far ahead of the disk.
        self._renewal_count = self._delivery_count + LINK_CREDIT // 2
        self._writer.write_flow(self.handle, self._delivery_count, LINK_CREDIT)
