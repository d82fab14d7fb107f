"""Tracks the messages that a connection has received and not settled, and sends their settlements in few requests."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Final, cast

from msgspec.structs import replace

from qmgr.api.limits import MAX_REASON
from qmgr.api.messaging import Delivery, ReadBody, Settle, Settlement, Verdict
from qmgr.api.segment import Segment
from qmgr.client.message import DecodedDelivery, Message
from qmgr.errors import Corrupt, LeaseLost, NoSpace, QmgrError
from qmgr.handlers.settlement import SLICE_SIZE
from qmgr.protocols.amqp.context import ConnectionContext
from qmgr.protocols.amqp.interfaces import Outcome
from qmgr.protocols.amqp.prefetch import PrefetchLimit
from qmgr_channels import bitmap
from qmgr_channels.timers import Timer

#: A lease lasts as long as its connection. This is the longest that a get accepts, in seconds.
LEASE_DURATION: Final = 1e9
#: Seconds after which a rejection is tried again, if the store had no space for it.
REJECTION_RETRY_DELAY: Final = 1.0
#: One `Settle` has at most this many settlements, so that its handler completes in one step.
_MAX_SETTLEMENTS: Final = SLICE_SIZE
_VERDICTS: Final = {
    Outcome.ACCEPT: Verdict.ACK,
    Outcome.REQUEUE: Verdict.RETRY,
    Outcome.RELEASE: Verdict.RELEASE,
    Outcome.REJECT: Verdict.FAIL,
}
_DEFAULT_REASONS: Final = {
    Outcome.REQUEUE: "the AMQP consumer requeued it",
    Outcome.REJECT: "the AMQP consumer rejected it",
}
_DISCONNECT_REASON: Final = "the AMQP connection closed before the message was settled"
_EMPTY_SEGMENT: Final = Segment([])
_EMPTY_CONTENT: Final = memoryview(b"")


class TrackedDelivery(DecodedDelivery):
    """A delivery, and the limits that its unsettled messages count against. The first limit is its consumer's own."""

    __slots__ = ("limits", "unsettled_mask")

    def __init__(self, delivery: Delivery) -> None:
        super().__init__(delivery)
        self.limits: tuple[PrefetchLimit, ...] = ()
        self.unsettled_mask = 0

    def build_outcome_settlement(self, mask: int, outcome: Outcome, reason: str | None = None) -> Settlement:
        """Return the settlement that applies `outcome` to the messages in `mask`."""
        settlement = self.build_settlement(mask, _VERDICTS[outcome])
        if outcome in _DEFAULT_REASONS:
            settlement.reason = (reason or _DEFAULT_REASONS[outcome])[:MAX_REASON].encode(errors="replace").decode()
        return settlement


def group_messages(messages: Iterable[Message]) -> dict[TrackedDelivery, int]:
    """Return the mask of `messages` in each of their deliveries."""
    masks: dict[DecodedDelivery, int] = {}
    for message in messages:
        delivery = message.received
        masks[delivery] = masks.get(delivery, 0) | 1 << message.index
    return cast(dict[TrackedDelivery, int], masks)


class DeliveredBatch:
    """The decoded result of one get."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.deliveries: list[TrackedDelivery] = []
        #: The estimated size of the messages, in bytes.
        self.size_bytes = 0

    def add_delivery(self, delivery: TrackedDelivery) -> list[Message]:
        """Add the messages of `delivery`, and return them."""
        messages = delivery.create_messages()
        self.messages += messages
        self.deliveries.append(delivery)
        self.size_bytes += len(delivery.delivery.segment) + delivery.delivery.envelope.large_size
        return messages

    def discard_content(self) -> None:
        """Free the bodies and fields, so that a message that is never settled takes little memory."""
        for message in self.messages:
            message.body = b""
        for delivery in self.deliveries:
            delivery.segment, delivery.delivery.segment, delivery.delivery.large = _EMPTY_SEGMENT, _EMPTY_CONTENT, []


class DeliveryTracker:
    """The unsettled deliveries of one connection, and the settlements that wait for the end of the iteration."""

    def __init__(self, context: ConnectionContext, flush_publishes: Callable[[], None]) -> None:
        """`flush_publishes` is called before settlements are sent, since they may depend on earlier publishes."""
        self._context = context
        self._flush_publishes = flush_publishes
        #: An ordered set.
        self._deliveries: dict[TrackedDelivery, None] = {}
        self._pending_masks: dict[tuple[TrackedDelivery, Outcome, str | None], int] = {}
        self._flush_timer = context.create_timer(self.flush_settlements)

    def track_deliveries(
        self, deliveries: list[Delivery], max_count: int, limits: tuple[PrefetchLimit, ...] | None
    ) -> DeliveredBatch:
        """Decode up to `max_count` messages of `deliveries`, and release the others.

        The messages count against `limits` until they are settled. With None, they are accepted now.
        """
        batch, settlements = DeliveredBatch(), []
        for delivery in deliveries:
            mask = leased_mask = bitmap.unpack(delivery.members)
            remaining_count = max_count - len(batch.messages)
            if mask.bit_count() > remaining_count:
                mask = bitmap.take_lowest(mask, remaining_count) if remaining_count else 0
                delivery.members = bitmap.pack(mask)
                settlements.append(_build_settlement(delivery, leased_mask & ~mask, Verdict.RELEASE))
            if not mask:
                continue
            try:
                tracked_delivery = TrackedDelivery(delivery)
                large_body = self._read_large_body(delivery) if delivery.envelope.large_size else None
            except (Corrupt, LeaseLost) as error:
                # Reading a damaged body dead-letters the message, and this settlement then changes nothing.
                settlements.append(_build_settlement(delivery, mask, Verdict.FAIL, str(error)[:MAX_REASON]))
                continue
            messages = batch.add_delivery(tracked_delivery)
            if large_body is not None:
                messages[0].body = large_body
            if limits is None:
                settlements.append(tracked_delivery.build_settlement(mask))
                continue
            tracked_delivery.limits, tracked_delivery.unsettled_mask = limits, mask
            self._deliveries[tracked_delivery] = None
        for limit in limits or ():
            limit.unsettled_count += len(batch.messages)
        self._context.record.delivered_count += len(batch.messages)
        self._apply_settlements(settlements)
        return batch

    def settle_messages(self, messages: list[Message], outcome: Outcome, reason: str | None) -> None:
        """Settle those of `messages` that are unsettled, in this loop iteration or the next."""
        pending_masks = self._pending_masks
        for delivery, mask in group_messages(messages).items():
            mask &= delivery.unsettled_mask
            if mask:
                if not pending_masks:
                    self._flush_timer.schedule_after(0)
                key = delivery, outcome, reason
                pending_masks[key] = pending_masks.get(key, 0) | mask
                self.mark_settled(delivery, mask)
        if len(pending_masks) > _MAX_SETTLEMENTS:
            # They take several iterations, so the connection must begin to wait before its next operation.
            self.flush_settlements()

    def mark_settled(self, delivery: TrackedDelivery, mask: int) -> None:
        """Stop counting the unsettled messages `mask` against their limits."""
        delivery.unsettled_mask &= ~mask
        if not delivery.unsettled_mask:
            del self._deliveries[delivery]
        count = mask.bit_count()
        for limit in delivery.limits:
            limit.release_messages(count)

    def flush_settlements(self) -> None:
        """Send the pending settlements to the broker."""
        if self._pending_masks:
            self._flush_publishes()
            self._send_settlements(self._take_pending_settlements())

    def requeue_all(self, *, is_clean: bool, on_done: Callable[[], object]) -> None:
        """Send the pending settlements, requeue the unsettled messages, and then call `on_done`.

        Unless `is_clean`, the leases of the messages that may have crashed the client stay open, so that the end of
        the broker session makes them suspected poison messages.
        """
        settlements = self._take_pending_settlements()
        settlements += [
            delivery.build_outcome_settlement(delivery.unsettled_mask, Outcome.REQUEUE, _DISCONNECT_REASON)
            for delivery in self._deliveries
            if is_clean or not _is_suspected(delivery)
        ]
        for delivery in list(self._deliveries):
            self.mark_settled(delivery, delivery.unsettled_mask)
        self._send_settlements(settlements, on_done)

    def _take_pending_settlements(self) -> list[Settlement]:
        pending_masks, self._pending_masks = self._pending_masks, {}
        self._flush_timer.cancel()
        return [
            delivery.build_outcome_settlement(mask, outcome, reason)
            for (delivery, outcome, reason), mask in pending_masks.items()
        ]

    def _send_settlements(self, settlements: list[Settlement], on_done: Callable[[], object] = lambda: None) -> None:
        """Apply `settlements`. If there are many, the connection's later operations wait until they are applied."""
        context = self._context
        self._apply_settlements(settlements[:_MAX_SETTLEMENTS])
        if len(settlements) <= _MAX_SETTLEMENTS:
            on_done()
            return

        def send_remainder() -> None:
            context.blocking_count -= 1
            self._send_settlements(settlements[_MAX_SETTLEMENTS:], on_done)

        context.blocking_count += 1
        Timer(context.broker.timers, send_remainder).schedule_after(0)

    def _apply_settlements(self, settlements: list[Settlement]) -> None:
        for start in range(0, len(settlements), _MAX_SETTLEMENTS):
            request = Settle(settlements[start : start + _MAX_SETTLEMENTS])
            self._context.start_call(request, partial(self._handle_settle_result, request.settlements))

    def _handle_settle_result(self, settlements: list[Settlement], result: QmgrError | None) -> None:
        """Handle a full store. `LeaseLost` needs no handling: an operator has taken or changed those messages."""
        if not isinstance(result, NoSpace):
            return
        # A release needs no space. It differs from a retry only in that the attempt is not counted.
        retries = [settlement for settlement in settlements if settlement.verdict is Verdict.RETRY]
        self._apply_settlements([replace(settlement, verdict=Verdict.RELEASE) for settlement in retries])
        rejections = [settlement for settlement in settlements if settlement.verdict is Verdict.FAIL]
        if rejections:
            retry_timer = self._context.create_timer(partial(self._apply_settlements, rejections))
            retry_timer.schedule_after(REJECTION_RETRY_DELAY)

    def _read_large_body(self, delivery: Delivery) -> bytes:
        chunks = list(delivery.large)
        offset = sum(map(len, chunks))
        while offset < delivery.envelope.large_size:
            new_chunks = self._context.call_immediately(ReadBody(delivery.queue, delivery.lease, offset))
            chunks += new_chunks
            offset += sum(map(len, new_chunks))
        return b"".join(chunks)


def _is_suspected(delivery: TrackedDelivery) -> bool:
    """Return whether the loss of the connection counts against the unsettled messages of `delivery`.

    A first delivery is not suspected, since a failed link is far more likely than a poison message. A message that was
    delivered in isolation is suspected, and gains a failure, only if its consumer holds no other.
    """
    if delivery.delivery.alone:
        return delivery.limits[0].unsettled_count == 1
    return delivery.delivery.attempt > 1


def _build_settlement(delivery: Delivery, mask: int, verdict: Verdict, reason: str | None = None) -> Settlement:
    return Settlement(delivery.queue, delivery.lease, delivery.envelope.id, bitmap.pack(mask), verdict, reason=reason)
