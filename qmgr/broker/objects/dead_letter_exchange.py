"""Publishes the failed messages of a queue to its dead-letter exchange.

A message that is rejected, expires or exceeds a length limit first gets the status `error`, in the commit of that
event. A later step publishes a copy with a new id, and removes the original in the same commit. A message whose copy
cannot be routed or stored keeps the status `error`, and is tried again.
"""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Final, NamedTuple

from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_INLINE
from qmgr.api.messaging import Put
from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.api.status import Status
from qmgr.broker.objects.access import AccessRules
from qmgr.broker.objects.arguments import QueueOptions
from qmgr.broker.objects.catalog import Catalog
from qmgr.broker.objects.routing import Router
from qmgr.broker.objects.stored_message import StoredMessage
from qmgr.broker.session import Session
from qmgr.client.batch_builder import BatchBuilder
from qmgr.client.prepared import PreparedPut
from qmgr.client.targets import TargetOptions, validate_target
from qmgr.errors import QmgrError, StoreFailed, Unreachable
from qmgr.queues.local import LocalQueue
from qmgr.queues.registry import EntrySelection, QueueRegistry
from qmgr.store.records import Entry, SubqueueKind
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap
from qmgr_channels.timers import Timer

#: The minimum seconds before the messages that could not be dead-lettered are tried again.
RETRY_DELAY: Final = 1.0
#: Seconds of delay for each such message, which limits the attempts to a small part of the CPU time.
_DELAY_PER_MESSAGE: Final = 0.005
_MAX_MESSAGES_PER_STEP: Final = 100
_DEATH_REASONS: Final = {
    ReasonCode.EXPIRED: "expired",
    ReasonCode.QUEUE_OVERFLOW: "maxlen",
    ReasonCode.MAX_ATTEMPTS: "delivery_limit",
}


class DeadLetterContext(NamedTuple):
    """The collaborators that all forwarders of a node share."""

    queues: QueueRegistry
    catalog: Catalog
    access: AccessRules
    router: Router
    #: Stores a put of a session, or raises its `QmgrError`.
    store_put: Callable[[Put, Session], object]


class _Copy(NamedTuple):
    message_index: int
    #: None if every destination would repeat a cycle.
    target: TargetOptions | None
    fields: Fields


class DeadLetterForwarder:
    """The dead-lettering of one declared queue, which uses the rights of the token that declared it."""

    def __init__(self, context: DeadLetterContext, queue: LocalQueue, options: QueueOptions) -> None:
        assert options.dead_letter_exchange is not None
        self._context = context
        self._store = context.queues.store
        self._queue = queue
        self._exchange = options.dead_letter_exchange
        self._routing_key = options.dead_letter_routing_key
        #: By subqueue: the sequence number of the first message that has not been tried.
        self._next_seqs: dict[Subqueue, int] = {}
        self._skipped_count = 0
        #: The targets that have rejected a copy in this pass. Later copies for them wait too, which keeps their order.
        self._target_errors: dict[TargetOptions, QmgrError] = {}
        #: The catalog's version when the first message was skipped. None if another attempt needs no change to it.
        self._blocked_version: int | None = None
        self._retry_timer = Timer(context.queues.timers, self._retry_skipped_messages)
        #: Why the last skipped message could not be dead-lettered. None if the latest pass has skipped none.
        self.problem: str | None = None

    def forward_messages(self) -> int:
        """Do one step of publishing the failed messages, and wake the queue if more remain.

        Returns the cost of the step, which is 0 only if no message was left to try.
        """
        budget = _MAX_MESSAGES_PER_STEP
        for subqueue in self._queue.list_subqueues(SubqueueKind.ERROR):
            next_seq = self._next_seqs.get(subqueue, 0)
            for entry in subqueue.iter_entries(next_seq) if subqueue.state.depth else ():
                mask = bitmap.take_lowest(entry.get_live_mask_from(next_seq), budget)
                if not mask:
                    continue
                # Further messages may be merged into the entry, so the position is that of a message.
                self._next_seqs[subqueue] = entry.start + mask.bit_length()
                self._forward_entry(EntrySelection(subqueue, entry, mask))
                budget -= mask.bit_count() + _MAX_MESSAGES_PER_STEP * entry.envelope.large_size // MAX_INLINE
                if budget <= 0:
                    self._queue.wake_consumers()
                    return _MAX_MESSAGES_PER_STEP - budget
        if not self._skipped_count:
            self.problem = None
        elif self._retry_timer.deadline == math.inf:
            self._retry_timer.schedule_after(max(RETRY_DELAY, self._skipped_count * _DELAY_PER_MESSAGE))
        return _MAX_MESSAGES_PER_STEP - budget

    def stop(self) -> None:
        """Cancel the next attempt."""
        self._retry_timer.cancel()

    def _retry_skipped_messages(self) -> None:
        if self._blocked_version == self._context.catalog.version and self._queue.count_messages(SubqueueKind.ERROR):
            self._retry_timer.schedule_after(RETRY_DELAY)
            return
        self._next_seqs.clear()
        self._target_errors.clear()
        self._skipped_count = 0
        self._queue.wake_consumers()

    def _skip_messages(self, count: int, error: QmgrError, *, needs_new_route: bool) -> None:
        if isinstance(error, StoreFailed):
            raise error
        if not needs_new_route:
            self._blocked_version = None
        elif not self._skipped_count:
            self._blocked_version = self._context.catalog.version
        self._skipped_count += count
        self.problem = str(error)

    def _forward_entry(self, selection: EntrySelection) -> None:
        subqueue, entry, mask = selection
        try:
            token = self._context.access.get_active_token(self._context.catalog.queues[self._queue.name].token)
        except QmgrError as error:
            self._skip_messages(mask.bit_count(), error, needs_new_route=True)
            return
        session = Session(f"the queue {self._queue.name}", token=token, allows_routed_targets=True)
        copies = []
        for index in bitmap.to_indexes(mask):
            try:
                copies.append(self._build_copy(session, subqueue, entry, index))
            except QmgrError as error:
                self._skip_messages(1, error, needs_new_route=True)
        for target, group in groupby(copies, key=lambda copy: copy.target):
            self._forward_run(session, target, selection, list(group))

    def _forward_run(
        self, session: Session, target: TargetOptions | None, selection: EntrySelection, copies: list[_Copy]
    ) -> None:
        """Store the longest prefix of `copies` that `target` accepts, and skip the others."""
        if target is not None and target in self._target_errors:
            self._skip_messages(len(copies), self._target_errors[target], needs_new_route=False)
            return
        try:
            new_ids = self._store_copies(session, target, selection, copies) if target else None
        except StoreFailed:
            raise
        except QmgrError as error:
            if target and len(copies) == 1:
                self._target_errors[target] = error.with_traceback(None)
            for half in copies[: len(copies) // 2], copies[len(copies) // 2 :]:
                if half:
                    self._forward_run(session, target, selection, half)
        else:
            self._remove_originals(selection, [copy.message_index for copy in copies], new_ids)

    def _build_copy(self, session: Session, subqueue: Subqueue, entry: Entry, index: int) -> _Copy:
        from qmgr.codecs.dead_lettering import build_dead_letter

        assert entry.delivery_state
        segment = self._store.read_segment(entry)
        dead_letter = build_dead_letter(
            segment,
            index,
            queue=self._queue.name,
            reason=_DEATH_REASONS.get(entry.delivery_state.reason_code, "rejected"),  # type: ignore[arg-type]
            unix_time=self._store.clock.get_wall_time() / 1000,
            exchange=self._exchange,
            routing_key=self._routing_key,
        )
        message = StoredMessage(segment, index, entry.envelope, subqueue.state.priority, dead_letter.headers)
        routing_key, *extra_keys = dead_letter.routing_keys
        target = self._context.router.route_with_keys(session, self._exchange, routing_key, extra_keys, message)
        if target is None:
            raise Unreachable(f"The exchange {self._exchange!r} routes the key {routing_key!r} to no queue.")
        if target.message_class is None:
            queue_names = tuple(name for name in target.queues if name not in dead_letter.cycle_queues)
            target = target._replace(queues=queue_names) if queue_names else None
        return _Copy(index, target, dead_letter.fields)

    def _store_copies(
        self, session: Session, target: TargetOptions, selection: EntrySelection, copies: list[_Copy]
    ) -> list[str]:
        """Put `copies` to `target` atomically, and return their ids."""
        subqueue, entry, _ = selection
        envelope, builder, sealed_batches = entry.envelope, BatchBuilder(), []
        if envelope.large_size:
            chunks = self._store.blobs.read_chunks(entry.blob, envelope.segment_size, envelope.large_size)
            sealed_batches.append(builder.seal_single_message(b"".join(chunks), copies[0].fields))
        else:
            bodies = self._store.read_segment(entry).bodies
            for copy in copies:
                if builder.is_full:
                    sealed_batches.append(builder.seal_batch())
                    builder = BatchBuilder()
                builder.add_message(bodies[copy.message_index], copy.fields)
            sealed_batches.append(builder.seal_batch())
        put = PreparedPut(
            validate_target(target._replace(priority=subqueue.state.priority)),
            sealed_batches,
            inline=sum(sealed_batch.size for sealed_batch in sealed_batches),
        )
        self._context.store_put(put.request, session)
        return put.get_message_ids()

    def _remove_originals(self, selection: EntrySelection, indexes: list[int], new_ids: list[str] | None) -> None:
        """Remove messages that were published under `new_ids`, or that are dropped for a cycle if that is None."""
        subqueue, entry, _ = selection
        assert entry.delivery_state
        queues, mask = self._context.queues, bitmap.from_indexes(indexes)
        cause = entry.delivery_state.reason or "rejected"
        if new_ids is None:
            reason = create_reason(ReasonCode.DEAD_LETTER_CYCLE, cause=cause, exchange=self._exchange)
            self._queue.discard_messages(subqueue, entry, mask, reason)
            return
        reason = create_reason(ReasonCode.DEAD_LETTERED, cause=cause, exchange=self._exchange)
        for index, new_id in zip(indexes, new_ids, strict=True):
            queues.outcomes.record_outcome(
                entry.envelope, 1 << index, self._queue.address, Status.CANCELLED, reason, published=[new_id]
            )
        queues.counters.dead_lettered += len(indexes)
        self._queue.remove_messages(subqueue, entry, mask)
