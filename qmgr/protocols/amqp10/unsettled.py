"""The deliveries of one session that the client has not settled, and the dispositions that settle them."""

from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, repeat

from qmgr.client.message import Message
from qmgr.protocols.amqp10.context import ConnectionContext
from qmgr.protocols.amqp10.errors import Condition, LinkFailure, SessionFailure
from qmgr.protocols.amqp10.outcomes import REQUEUE, convert_outcome
from qmgr.protocols.amqp10.performatives import (
    MAX_UINT,
    SENDER,
    DeliveryOutcome,
    Disposition,
    TransactionalState,
)
from qmgr.protocols.amqp10.session_writer import SessionWriter
from qmgr.protocols.amqp10.transactions import LocalTransaction


@dataclass(eq=False, slots=True)
class DeliveryOwner:
    """The link on which a delivery was sent."""

    #: Applies to a delivery that the client settles with no outcome.
    default_outcome: DeliveryOutcome | None = None
    is_attached: bool = True
    #: The ids of its unsettled deliveries, apart from those that a transaction holds.
    delivery_ids: set[int] = field(default_factory=set)


#: The id of a delivery, its link and its message.
_Delivery = tuple[int, DeliveryOwner, Message]


class UnsettledDeliveries:
    """Clients send a disposition for each message, so consecutive equal ones are collected and applied by `flush`."""

    def __init__(self, context: ConnectionContext, writer: SessionWriter) -> None:
        self._context = context
        self._writer = writer
        self._deliveries: dict[int, _Delivery] = {}
        self._batch: list[_Delivery] = []
        self._batch_disposition: Disposition | None = None
        self._batch_outcome: DeliveryOutcome | None = None
        self._batch_transaction: LocalTransaction | None = None

    def add_deliveries(self, owner: DeliveryOwner, first_id: int, messages: list[Message]) -> None:
        """Record `messages`, which have been sent with consecutive ids from `first_id`."""
        delivery_ids = [delivery_id & MAX_UINT for delivery_id in range(first_id, first_id + len(messages))]
        owner.delivery_ids.update(delivery_ids)
        self._deliveries.update(zip(delivery_ids, zip(delivery_ids, repeat(owner), messages), strict=True))

    def remove_link(self, owner: DeliveryOwner) -> list[Message]:
        """Remove the deliveries of `owner`, which is being detached, and return their messages."""
        self.flush()
        owner.is_attached = False
        return [self._deliveries.pop(delivery_id)[2] for delivery_id in sorted(owner.delivery_ids)]

    def handle_disposition(self, first_id: int, last_id: int | None, disposition: Disposition) -> None:
        """Collect the deliveries from `first_id` to `last_id`. Unknown ids are ignored. Raises `SessionFailure`."""
        if disposition is not self._batch_disposition and not self._begin_batch(disposition):
            return
        deliveries = self._deliveries
        if last_id is None or last_id == first_id:
            if first_id in deliveries:
                self._batch.append(deliveries.pop(first_id))
            return
        range_size = ((last_id - first_id) & MAX_UINT) + 1
        if range_size > 1 << 31:
            raise SessionFailure(Condition.INVALID_FIELD, f"A disposition has last={last_id} before first={first_id}.")
        if range_size <= len(deliveries):
            range_ids = (delivery_id & MAX_UINT for delivery_id in range(first_id, first_id + range_size))
            delivery_ids = [delivery_id for delivery_id in range_ids if delivery_id in deliveries]
        else:
            delivery_ids = [
                delivery_id for delivery_id in deliveries if (delivery_id - first_id) & MAX_UINT < range_size
            ]
        self._batch += map(deliveries.pop, delivery_ids)

    def flush(self) -> None:
        """Pass the collected settlements to the gateway, or to their transaction."""
        batch, disposition = self._batch, self._batch_disposition
        self._batch, self._batch_disposition = [], None
        if not batch or disposition is None:
            return
        gateway_session, transaction = self._context.gateway_session, self._batch_transaction
        for owner, group in groupby(batch, lambda delivery: delivery[1]):
            deliveries = list(group)
            outcome = owner.default_outcome if self._batch_outcome is None else self._batch_outcome
            owner.delivery_ids.difference_update([delivery[0] for delivery in deliveries])
            messages = [delivery[2] for delivery in deliveries]
            if transaction:
                on_completion = partial(self._complete_transaction, owner, deliveries, outcome, disposition.settled)
                transaction.add_settlement(messages, convert_outcome(outcome), on_completion)
            else:
                gateway_session.settle_messages(messages, *convert_outcome(outcome))
        if not transaction and not disposition.settled:
            gateway_session.flush()
            self._confirm_settlements(batch, self._batch_outcome)

    def _begin_batch(self, disposition: Disposition) -> bool:
        """Make `disposition` that of the next batch. Returns False if it neither has an outcome nor settles."""
        self.flush()
        state: object = disposition.state
        self._batch_transaction = None
        if disposition.role == SENDER:
            # It concerns the client's own deliveries, which the node settles when they are stored.
            return False
        if isinstance(state, TransactionalState):
            try:
                self._batch_transaction = self._context.transactions.get_transaction(state.txn_id)
            except LinkFailure as error:
                raise SessionFailure(error.condition, str(error)) from None
            state = state.outcome
        self._batch_outcome = state if isinstance(state, DeliveryOutcome) else None
        if self._batch_outcome is None and not disposition.settled:
            return False
        self._batch_disposition = disposition
        return True

    def _complete_transaction(
        self,
        owner: DeliveryOwner,
        deliveries: list[_Delivery],
        outcome: DeliveryOutcome | None,
        is_settled: bool,
        is_committed: bool,
    ) -> None:
        is_awaiting_settlement = owner.is_attached and not is_settled
        if is_committed:
            if is_awaiting_settlement:
                self._confirm_settlements(deliveries, outcome)
        elif is_awaiting_settlement:
            self._deliveries.update((delivery[0], delivery) for delivery in deliveries)
            owner.delivery_ids.update(delivery[0] for delivery in deliveries)
        else:
            self._context.gateway_session.settle_messages([delivery[2] for delivery in deliveries], *REQUEUE)

    def _confirm_settlements(self, deliveries: list[_Delivery], outcome: DeliveryOutcome | None) -> None:
        # The outcome is repeated without its fields, whose size the client chose.
        state = b"\x40" if outcome is None else type(outcome)().encode()
        self._writer.write_settlements(SENDER, [delivery[0] for delivery in deliveries], state)
