"""Accumulates puts and acks into batches. It has no timer: they accumulate only while an earlier batch is in flight."""

from collections import deque
from functools import partial
from typing import Final, TypeVar

import msgspec

from qmgr.api import ids
from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_BATCHED, SEGMENT_TARGET
from qmgr.api.messaging import Accepted, Hello, Target, Welcome
from qmgr.client.connection import Connection
from qmgr.client.future import Future
from qmgr.client.message import DecodedDelivery
from qmgr.client.mixed_batch import MixedBatchBuilder
from qmgr.client.prepared import PreparedPut, PreparedRequest, build_message_ids, prepare_messages, validate_body
from qmgr.client.settlement_batcher import SettlementBatcher
from qmgr.client.targets import Duration, TargetOptions, TargetTuple, convert_expiry, replace_expiry, validate_target
from qmgr.errors import OutcomeUnknown, QmgrError
from qmgr.platform.allocator import raise_allocator_thresholds
from qmgr.platform.forking import register_for_fork
from qmgr_channels import bitmap
from qmgr_channels.envelope import MAX_BATCH_COUNT, SUPPORTED_FEATURES

MAX_OPEN_BATCHES: Final = 1024
_MAX_INDEX: Final = MAX_BATCH_COUNT - 1
#: The kinds of failure, the most severe first.
_PUT_REJECTED, _OUTCOME_UNKNOWN, _KEY_CONFLICT, _ACK_FAILED = range(4)

#: A batch's queue name and priority. The name is empty if an alias or a route selects the queue. None if neither
#: is known, or if the batch's messages differ in them.
SubqueueHint = tuple[str, int] | None


class PendingBatch:
    """A batch, from its first message until the node's reply."""

    __slots__ = (
        "awaited_mask",
        "builder",
        "connection",
        "future",
        "has_nowait_put",
        "id_and_count",
        "ids",
        "subqueue",
    )
    #: Set when the batch is sealed.
    id_and_count: tuple[bytes, int]

    def __init__(self, connection: Connection, subqueue: SubqueueHint) -> None:
        self.connection = connection
        self.subqueue = subqueue
        self.builder = MixedBatchBuilder()
        self.future = Future()
        #: The ids of all its messages, once `get_final_id` has found that none has failed.
        self.ids: list[str] = []
        #: If true, `flush` reports the batch's failure.
        self.has_nowait_put = False
        #: The messages whose callers wait for the reply, and so receive their own dedupe conflicts and rejections.
        self.awaited_mask = 0

    def get_final_id(self, index: int) -> str:
        """Return the id of the message at `index`, or raise the error of its put. The future must be done."""
        if self.ids:
            return self.ids[index]
        put_reply = self.future.get_result()
        if not put_reply.conflicts and not put_reply.rejections:
            self.ids = build_message_ids([self.id_and_count], put_reply)
            return self.ids[index]
        for rejection in put_reply.rejections:
            if bitmap.unpack(rejection.packed_mask) >> index & 1:
                raise rejection.to_error()
        for conflict in put_reply.conflicts:
            if conflict.index == index:
                raise conflict.to_error()
        original_ids = (duplicate.original for duplicate in put_reply.duplicates if duplicate.index == index)
        return next(original_ids, ids.format_message_id(self.id_and_count[0], index))


class PendingPut(msgspec.Struct, eq=False, gc=False):
    """One message of a `PendingBatch`."""

    batch: PendingBatch
    index: int

    def done(self) -> bool:
        """Return whether the put has succeeded or failed, so that `result` will not wait."""
        return self.batch.future.done


P = TypeVar("P", bound=PendingPut)


class MessageAccumulator:
    """The unsent puts and acks of one connection, and the failures of those that no caller waited for."""

    def __init__(self, connection: Connection, welcome: Welcome) -> None:
        self.connection = connection
        self.set_welcome(welcome)
        self._initialize_state()
        register_for_fork(self)
        raise_allocator_thresholds()

    def set_welcome(self, welcome: Welcome) -> None:
        """Use the limits and queue names in `welcome`. No batch may be open."""
        self.welcome = welcome
        self.connection.missing_features = SUPPORTED_FEATURES & ~welcome.features
        self._max_batched_size = min(MAX_BATCHED, welcome.max_message_size)

    def reset_after_fork(self) -> None:
        """Discard the puts and acks of the parent process, which sends them itself."""
        self._initialize_state()

    def _initialize_state(self) -> None:
        self._lock = self.connection.lock
        #: For each target of an open batch: that batch, and its list of the indexes of the target's messages.
        self._parts_by_target: dict[TargetTuple, tuple[PendingBatch, list[int]]] = {}
        self._batches_by_subqueue: dict[SubqueueHint, PendingBatch] = {}
        self.in_flight_puts: deque[Future] = deque()
        self.unconfirmed_bytes = 0
        self._acked_deliveries: list[DecodedDelivery] = []
        self._ack_batcher = SettlementBatcher(self.connection, self.send_acks)
        self._failures: dict[int, list[QmgrError]] = {}

    def add_message(
        self,
        target_options: TargetTuple,
        expiry: Duration | None,
        body: object,
        fields: Fields,
        pending_type: type[P],
        awaited: bool = False,
    ) -> P:
        """Add a message to an open batch. `awaited` means that the caller will wait for the reply.

        The expiry in `target_options` must be None. Raises `BadRequest` or `TooLarge` for an invalid message, which is
        then not added.
        """
        if type(body) is not bytes or len(body) > self._max_batched_size:
            body = validate_body(body, self.welcome.max_message_size)
            if len(body) > MAX_BATCHED:
                target_options = replace_expiry(target_options, expiry)
                return pending_type(self.send_unbatched(target_options, body, fields, awaited=awaited), 0)
        ttl = 0
        if expiry is not None:
            if self.welcome.accepts_mixed:
                ttl = convert_expiry(expiry)
            else:
                target_options = replace_expiry(target_options, expiry)
        with self._lock:
            batch, indexes = self._parts_by_target.get(target_options) or self._open_part(target_options)
            builder = batch.builder
            index = builder.add_message(body, fields)
            indexes.append(index)
            if ttl:
                (builder.ttls or builder.create_ttl_column())[index] = ttl
            if awaited:
                batch.awaited_mask |= 1 << index
            else:
                batch.has_nowait_put = True
            # This is `builder.is_full`, without the cost of a call for each message.
            if not self.in_flight_puts or builder.size >= SEGMENT_TARGET or index == _MAX_INDEX:
                self._seal_batch(batch, awaited)
        return pending_type(batch, index)

    def send_unbatched(
        self, target_options: TargetTuple, body: bytes, fields: Fields, *, awaited: bool
    ) -> PendingBatch:
        """Send a message in a batch of its own, after all open batches. The size of `body` is not checked."""
        put = prepare_messages(TargetOptions(*target_options), [body], fields, len(body))
        batch = PendingBatch(self.connection, None)
        batch.has_nowait_put = not awaited
        with self._lock:
            self._seal_all()
            self._send_batch(batch, put, awaited)
        return batch

    def request_welcome(self) -> Future:
        """Request the node's current limits without waiting. They apply once the returned future is done."""

        def handle_reply(reply: Welcome | QmgrError) -> None:
            if isinstance(reply, Welcome):
                self._seal_all()
                self.set_welcome(reply)

        return self.connection.submit_with_callback(PreparedRequest(Hello()), handle_reply)

    def schedule_acks(self, delivery: DecodedDelivery) -> None:
        """Include the acks of `delivery` in the next batch of acks."""
        with self._lock:
            delivery.acks_scheduled = True
            self._acked_deliveries.append(delivery)
            self._ack_batcher.send_if_idle()

    def send_all(self) -> None:
        """Send all accumulated puts and acks. Call it before any other request, to keep the order of the calls."""
        if self._batches_by_subqueue or self._acked_deliveries:
            with self._lock:
                self._seal_all()
                self.send_acks()

    def send_acks(self) -> None:
        """Send the accumulated acks now, even if earlier ones are in flight."""
        with self._lock:
            deliveries, self._acked_deliveries = self._acked_deliveries, []
            acks = [delivery.build_settlement(mask) for delivery in deliveries if (mask := delivery.pop_acked_mask())]
            if acks:
                self._ack_batcher.send_settlements(acks, partial(self._record_failure, _ACK_FAILED))

    def raise_failure(self) -> None:
        """Raise the most severe recorded failure, if any. The others remain for later calls, so none is hidden."""
        with self._lock:
            if not self._failures:
                return
            errors = self._failures.pop(min(self._failures))
        unknown_outcomes = [error for error in errors if isinstance(error, OutcomeUnknown)]
        if unknown_outcomes:
            # They are merged, so that one `resend` covers them all.
            message_ids = [message_id for error in unknown_outcomes for message_id in error.ids]
            requests = [request for error in unknown_outcomes for request in error.exchanges]
            raise OutcomeUnknown(str(unknown_outcomes[0]), message_ids, requests)
        raise errors[0]

    def _open_part(self, target_options: TargetTuple) -> tuple[PendingBatch, list[int]]:
        """Add a target to the open batch that it must keep its order with, or else to a new batch."""
        subqueue = self._predict_subqueue(validate_target(target_options))
        batch = self._find_dependent_batch(subqueue)
        if batch and not (self.welcome.accepts_mixed and batch.builder.has_space_for(target_options)):
            self._seal_batch(batch, awaited=False)
            batch = None
        if batch is None:
            batch = self._batches_by_subqueue[subqueue] = PendingBatch(self.connection, subqueue)
        elif batch.subqueue != subqueue:
            batch.subqueue = None
            self._batches_by_subqueue = {None: batch}
        part = self._parts_by_target[target_options] = batch, []
        batch.builder.indexes_by_target[target_options] = part[1]
        return part

    def _find_dependent_batch(self, subqueue: SubqueueHint) -> PendingBatch | None:
        """Return the open batch whose messages could reach `subqueue`, if any. If several could, seal all instead."""
        batches = self._batches_by_subqueue
        if not batches:
            return None
        other_subqueue = next(iter(batches))
        is_comparable = subqueue and other_subqueue and bool(subqueue[0]) == bool(other_subqueue[0])
        if is_comparable and len(batches) < MAX_OPEN_BATCHES:
            return batches.get(subqueue)
        if len(batches) == 1:
            return batches[other_subqueue]
        self._seal_all()
        return None

    def _predict_subqueue(self, target: Target) -> SubqueueHint:
        name = (target.queue or "").partition("@")[0]
        if not name and target.priority is None:
            return None
        return name if name in self.welcome.plain_queues else "", target.priority_or_default

    def _seal_all(self) -> None:
        for batch in list(self._batches_by_subqueue.values()):
            self._seal_batch(batch, awaited=False)

    def _seal_batch(self, batch: PendingBatch, awaited: bool) -> None:
        # A send that fails at once runs its callback, which may have sealed this batch already.
        if self._batches_by_subqueue.get(batch.subqueue) is not batch:
            return
        del self._batches_by_subqueue[batch.subqueue]
        for target_options in batch.builder.indexes_by_target:
            del self._parts_by_target[target_options]
        if batch.builder.bodies:
            self._send_batch(batch, batch.builder.seal_put(), awaited)

    def _send_batch(self, batch: PendingBatch, put: PreparedPut, awaited: bool) -> None:
        size = put.size
        (sealed_batch,) = put.request.batches
        batch.id_and_count = sealed_batch.id, sealed_batch.count
        # The batch's messages come from separate calls, so a conflict of one must not fail the others.
        put.request.skip_conflicts = sealed_batch.dedupe_keys is not None or put.request.target is None

        def handle_reply(reply: Accepted | QmgrError) -> None:
            self.in_flight_puts.remove(batch.future)
            self.unconfirmed_bytes -= size
            if batch.has_nowait_put:
                if isinstance(reply, QmgrError):
                    self._record_failure(_PUT_REJECTED, reply)
                else:
                    self._record_message_failures(batch, reply)
            if not self.in_flight_puts:
                self._seal_all()

        self.in_flight_puts.append(batch.future)
        self.unconfirmed_bytes += size
        self.connection.submit_with_callback(
            PreparedRequest(put.request, [put]), handle_reply, batch.future, awaited=awaited
        )

    def _record_message_failures(self, batch: PendingBatch, put_reply: Accepted) -> None:
        for rejection in put_reply.rejections:
            if bitmap.unpack(rejection.packed_mask) & ~batch.awaited_mask:
                self._record_failure(_PUT_REJECTED, rejection.to_error())
        for conflict in put_reply.conflicts:
            if not batch.awaited_mask >> conflict.index & 1:
                self._failures.setdefault(_KEY_CONFLICT, [conflict.to_error()])
                return

    def _record_failure(self, kind: int, error: QmgrError | None) -> None:
        if isinstance(error, OutcomeUnknown):
            self._failures.setdefault(_OUTCOME_UNKNOWN, []).append(error)
        elif error is not None:
            self._failures.setdefault(kind, [error])
