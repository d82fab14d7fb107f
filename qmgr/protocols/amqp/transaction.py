"""Collects publishes and settlements, and applies them in one atomic request."""

from collections.abc import Callable
from typing import Final

from qmgr.api import messaging
from qmgr.api.limits import MAX_BATCHED, MAX_INLINE
from qmgr.client.message import Message
from qmgr.client.mixed_batch import MixedBatchBuilder
from qmgr.client.prepared import PreparedPut, PreparedRequest
from qmgr.client.targets import TargetOptions
from qmgr.errors import BadRequest, NoSpace, QmgrError, TooLarge
from qmgr.protocols.amqp.deliveries import DeliveryTracker, TrackedDelivery, group_messages
from qmgr.protocols.amqp.interfaces import Outcome, ParsedMessage
from qmgr.protocols.amqp.limits import MAX_TRANSACTION_BATCHES, MAX_TRANSACTION_MESSAGES, Resource
from qmgr.protocols.amqp.publisher import PublishPipeline, apply_priority, prepare_large_message

#: Memory is charged to the token in units of this many bytes, so that most publishes need no charge.
_CHARGE_UNIT: Final = 32 << 10
#: The memory of one message in a transaction apart from its content, in bytes.
_MESSAGE_OVERHEAD: Final = 128
#: The memory that records the dropped publishes of one exchange, in bytes.
_DROPPED_ENTRY_SIZE: Final = 1024


class Transaction:
    """An open transaction. It ends with `commit` or `roll_back`, or with its session."""

    def __init__(self, pipeline: PublishPipeline, tracker: DeliveryTracker) -> None:
        self._pipeline = pipeline
        self._context = pipeline.context
        self._tracker = tracker
        self._context.record.acquire_resource(Resource.TRANSACTIONS)
        self._is_open = True
        self._network = self._context.broker.network
        self._puts: list[PreparedPut] = []
        self._builder: MixedBatchBuilder | None = None
        #: By target, exchange and routing key: a message with which that route is authorized again after a reload.
        self._routes: dict[tuple[TargetOptions, str, str], ParsedMessage] = {}
        #: By exchange: the last routing key and the count of the publishes that the commit drops.
        self._dropped_publishes: dict[str, tuple[str, int]] = {}
        self._message_count = self._size_bytes = self._charged_bytes = 0
        self._settlements: list[tuple[TrackedDelivery, int, Outcome, str | None]] = []
        #: By delivery: the messages that are in `_settlements`.
        self._settled_masks: dict[TrackedDelivery, int] = {}

    def publish_message(
        self, exchange: str, routing_key: str, message: ParsedMessage, *, is_mandatory: bool = False
    ) -> bool:
        """Add a publish, and return whether it is routable. An unroutable message is not added.

        Raises as `Publisher.publish_message` does, and `TooLarge` or `QuotaExceeded` at a limit. After an error, the
        caller must roll the transaction back. `is_mandatory` is as in that method.
        """
        self._require_open()
        route = self._pipeline.router.route_message(exchange, routing_key, message)
        if route is None:
            if not is_mandatory:
                _, count = self._dropped_publishes.get(exchange, ("", 0))
                if not count:
                    self._context.record.acquire_resource(Resource.BUFFERED_BYTES, _DROPPED_ENTRY_SIZE)
                    self._charged_bytes += _DROPPED_ENTRY_SIZE
                    self._size_bytes += _DROPPED_ENTRY_SIZE
                self._dropped_publishes[exchange] = routing_key, count + 1
            return False
        if self._message_count == MAX_TRANSACTION_MESSAGES or len(self._puts) == MAX_TRANSACTION_BATCHES:
            raise TooLarge(
                f"The transaction has {self._message_count:,} messages in {len(self._puts):,} batches, and the limits "
                f"are {MAX_TRANSACTION_MESSAGES:,} and {MAX_TRANSACTION_BATCHES:,}. Commit more often."
            )
        target_options, builder = apply_priority(route, message.priority), self._builder
        self._routes[target_options, exchange, routing_key] = message
        if len(message.body) > MAX_BATCHED:
            self._seal_builder()
            self._puts.append(prepare_large_message(target_options, message, inline=0))
            self._size_bytes += self._puts[-1].size
        else:
            if builder is None or not builder.has_space_for(target_options):
                self._seal_builder()
                builder = self._builder = MixedBatchBuilder()
            initial_size = builder.size
            builder.add_targeted_message(target_options, message.ttl, message.body, message.fields)
            self._size_bytes += builder.size - initial_size + _MESSAGE_OVERHEAD
        self._message_count += 1
        if self._size_bytes > self._charged_bytes:
            amount = self._size_bytes - self._charged_bytes + _CHARGE_UNIT
            self._context.record.acquire_resource(Resource.BUFFERED_BYTES, amount)
            self._charged_bytes += amount
        return True

    def settle_messages(self, messages: list[Message], outcome: Outcome, reason: str | None = None) -> None:
        """Add a settlement. The messages stay unsettled, and count against prefetch limits, until the commit.

        Only the first settlement of a message applies.
        """
        self._require_open()
        settlements, settled_masks = self._settlements, self._settled_masks
        for delivery, mask in group_messages(messages).items():
            settled_mask = settled_masks.get(delivery, 0)
            mask &= delivery.unsettled_mask & ~settled_mask
            if not mask:
                continue
            settled_masks[delivery] = settled_mask | mask
            if settlements and settlements[-1][0] is delivery and settlements[-1][2:] == (outcome, reason):
                mask |= settlements.pop()[1]
            settlements.append((delivery, mask, outcome, reason))

    def commit(self, on_result: Callable[[QmgrError | None], object]) -> None:
        """Apply everything and pass None to `on_result`, or apply nothing and pass the error.

        After an error, the messages of the settlements are still unsettled.
        """

        def handle_result(result: object) -> None:
            if isinstance(result, NoSpace) and self._routes:
                self._pipeline.space_monitor.block_connection(next(iter(self._routes))[0], result)
            if not isinstance(result, QmgrError):
                self._context.record.published_count += self._message_count
                for exchange, (routing_key, count) in self._dropped_publishes.items():
                    self._pipeline.router.record_dropped_publishes(exchange, routing_key, count)
                for delivery, mask in self._settled_masks.items():
                    if mask & delivery.unsettled_mask:
                        self._tracker.mark_settled(delivery, mask & delivery.unsettled_mask)
            self._release_resources()
            on_result(result if isinstance(result, QmgrError) else None)

        self._require_open()
        self._is_open = False
        self._pipeline.flush_publishes()
        self._tracker.flush_settlements()
        try:
            prepared = self._prepare_request()
        except QmgrError as error:
            handle_result(error)
        else:
            self._context.start_blocking_call(prepared, handle_result)

    def roll_back(self) -> None:
        """Discard everything. The messages of the settlements are still unsettled. It does nothing after the end."""
        if self._is_open:
            self._is_open = False
            self._release_resources()

    def _require_open(self) -> None:
        if not self._is_open:
            raise BadRequest("The transaction has already been committed or rolled back.")

    def _seal_builder(self) -> None:
        builder, self._builder = self._builder, None
        if builder and builder.bodies:
            # The rest of a large transaction is uploaded over several iterations, which keeps its commit short.
            self._puts.append(builder.seal_put(inline=MAX_INLINE if self._size_bytes <= MAX_INLINE else 0))

    def _prepare_request(self) -> PreparedRequest:
        if self._network is not self._context.broker.network:
            for (target_options, exchange, routing_key), message in self._routes.items():
                self._pipeline.router.reauthorize_target(exchange, routing_key, message, target_options)
        self._seal_builder()
        settlements = [
            delivery.build_outcome_settlement(mask & delivery.unsettled_mask, outcome, reason)
            for delivery, mask, outcome, reason in self._settlements
            if mask & delivery.unsettled_mask
        ]
        return PreparedRequest(messaging.Transaction(settlements, [put.request for put in self._puts]), self._puts)

    def _release_resources(self) -> None:
        self._context.record.release_resource(Resource.TRANSACTIONS)
        self._context.record.release_resource(Resource.BUFFERED_BYTES, self._charged_bytes)
        self._puts, self._builder, self._routes, self._settlements, self._settled_masks = [], None, {}, [], {}
        self._dropped_publishes = {}
