"""The handler with which an operator retries, cancels, deletes or moves stored messages."""

from collections.abc import Generator, Iterator
from typing import Final

from msgspec.structs import asdict, replace

from qmgr.api.address import Address
from qmgr.api.limits import DEFAULT_PRIORITY
from qmgr.api.operating import ChangeCopies, ChangeMessages
from qmgr.api.reasons import Reason, ReasonCode, append_previous_reason, create_reason
from qmgr.api.reports import Changed
from qmgr.api.status import Status
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call
from qmgr.errors import BadRequest, Conflict, Corrupt, QmgrError, StoreFailed
from qmgr.handlers import selection, targets, trace
from qmgr.handlers.copy_selector import CopySelector, join_descriptions
from qmgr.queues.local import STATUS_BY_FAILED_KIND
from qmgr.queues.outcomes import create_copy_id
from qmgr.queues.registry import EntrySelection
from qmgr.store.records import DeliveryState, SubqueueKind
from qmgr_channels import bitmap

#: The number of entries, or of cancelled messages, that are processed before the handler yields to other work.
SLICE_SIZE: Final = 128


def change_messages(context: HandlerContext, request: ChangeMessages, call: Call) -> Generator[None, None, Changed]:
    """Apply `request`, a `ChangeMessages` or a `ChangeCopies`, yielding to other work after each `SLICE_SIZE`."""
    job = _ChangeJob(context, ChangeCopies(**asdict(request)), call)
    work_count = 0
    for entry_selection in job.iter_selections():
        work_count += 1 + (entry_selection.mask.bit_count() if entry_selection and request.action == "cancel" else 0)
        if entry_selection and entry_selection.mask:
            try:
                job.apply_action(entry_selection)
            except (StoreFailed, Corrupt):
                raise
            except QmgrError as error:
                progress = f" {job.result.count:,} were changed before that." if job.result.count else ""
                raise type(error)(f"{error}{progress}") from None
        if work_count >= SLICE_SIZE:
            work_count = 0
            yield
    return job.result


class _ChangeJob:
    """One change request in progress. The constructor validates every field except `ids`."""

    def __init__(self, context: HandlerContext, request: ChangeCopies, call: Call) -> None:
        if request.queue is None and request.ids is None:
            raise BadRequest(f"No messages are selected to {request.action}: give their ids, or a queue.")
        if request.ids is None and (request.copy, request.attempts) != (None, None):
            raise BadRequest("The selectors copy and attempts apply to one message. Give its id as well.")
        self._context = context
        self._request = request
        self._session = call.session
        self._subqueues = (
            None if request.queue is None else selection.list_subqueues(context, request.queue, call.session)
        )
        self._selector = CopySelector(context, request, self._subqueues)
        self._target = None if request.to is None else self._resolve_queue(request.to)
        self.result = Changed()

    def iter_selections(self) -> Iterator[EntrySelection | None]:
        """Yield the entries to change. None, or a mask of 0, marks an id or an entry that was only examined.

        Every id is validated before the first entry is yielded.
        """
        context, request = self._context, self._request
        requested_ids: dict[tuple[bytes, int], None] = {}
        for text in request.ids or ():
            requested_ids[selection.parse_message_id(context, text)] = None
            yield None
        if request.ids is None:
            # Entries that are appended while the job runs, also by the job itself, are excluded.
            initial_tails = [(subqueue, subqueue.state.tail) for subqueue in self._subqueues or ()]
            for subqueue, tail_seq in initial_tails:
                for entry_selection in selection.iter_matches(context, subqueue, request.status, request.message_class):
                    if entry_selection.entry.end <= tail_seq:
                        yield (
                            entry_selection
                            if self._selector.is_selected(entry_selection)
                            else entry_selection._replace(mask=0)
                        )
        for batch_id, index in requested_ids:
            yield from self._select_by_id(batch_id, index)
            yield None
        if requested_ids and len(self.result.conflicts) == len(requested_ids):
            raise Conflict(join_descriptions(self.result.conflicts, " "))

    def _select_by_id(self, batch_id: bytes, index: int) -> Iterator[EntrySelection]:
        try:
            copies = self._selector.find_copies(batch_id, index)
        except Conflict as conflict:
            self.result.conflicts.append(str(conflict))
            return
        if not self._selector.is_conditional:
            self.result.too_late += max(self._count_completed_copies(batch_id, index), not copies)
        for subqueue, stale_entry, message_mask in copies:
            # The node may have done other work since the previous copy.
            entry = subqueue.get_entry(stale_entry.end)
            if not entry or not entry.live_mask & message_mask:
                continue
            entry_selection = EntrySelection(subqueue, entry, message_mask)
            if self._selector.meets_preconditions(entry_selection):
                yield selection.filter_messages(self._context, entry_selection, None, self._request.message_class)

    def _count_completed_copies(self, batch_id: bytes, index: int) -> int:
        """Return how many copies of a message have been sent or processed, if the request selects all its copies."""
        trace_info = trace.get_trace_info(self._context, batch_id, index) if self._subqueues is None else None
        if trace_info is None or self._request.action == "retry":
            return 0
        return sum(copy.status in (Status.SENT, Status.PROCESSED) for copy in trace_info.copies)

    def apply_action(self, entry_selection: EntrySelection) -> None:
        """Change the selected messages. Those that are leased are counted as `too_late`, and not changed."""
        leased_mask = selection.get_leased_mask(self._context, entry_selection)
        self.result.too_late += leased_mask.bit_count()
        entry_selection = entry_selection._replace(mask=entry_selection.mask & ~leased_mask)
        if not entry_selection.mask:
            return
        previous_count = self.result.count + self.result.pending
        self._change_messages(entry_selection)
        if self.result.count + self.result.pending != previous_count:
            self._context.audit.add_messages(entry_selection.entry.envelope.id, entry_selection.mask)

    def _change_messages(self, entry_selection: EntrySelection) -> None:
        if self._request.action == "retry":
            self._retry_messages(entry_selection)
        elif self._request.action == "move":
            self._move_messages(entry_selection)
        elif self._request.action == "delete":
            self._remove_messages(entry_selection, self._create_reason(ReasonCode.DELETED))
        elif entry_selection.subqueue.state.send_state:
            self._remove_messages(entry_selection, self._create_reason(ReasonCode.CANCELLED))
        elif entry_selection.subqueue.state.kind is not SubqueueKind.CANCELLED:
            reason = _append_entry_reason(self._create_reason(ReasonCode.CANCELLED), entry_selection)
            self._move_to_subqueue(entry_selection, SubqueueKind.CANCELLED, reason)

    def _retry_messages(self, entry_selection: EntrySelection) -> None:
        """Requeue failed messages, and make delayed retries due now. Scheduled messages are released only by id."""
        delivery_state, kind = entry_selection.entry.delivery_state, entry_selection.subqueue.state.kind
        now = self._context.store.clock.get_message_time(entry_selection.entry)
        if kind in STATUS_BY_FAILED_KIND:
            self._move_to_subqueue(entry_selection, SubqueueKind.RETRY, self._create_reason(ReasonCode.RETRIED))
        elif kind is SubqueueKind.SCHEDULED and self._request.ids is not None:
            self._context.queues.require_move_space(entry_selection, "")
            self._context.queues.scheduler.release_messages(*entry_selection)
            self.result.count += entry_selection.mask.bit_count()
        elif kind is SubqueueKind.RETRY and delivery_state and delivery_state.due_at > now:
            self._move_to_subqueue(
                entry_selection, SubqueueKind.RETRY, self._create_reason(ReasonCode.RETRIED), due_at=now
            )

    def _move_to_subqueue(
        self, entry_selection: EntrySelection, kind: SubqueueKind, reason: Reason, due_at: int = 0
    ) -> None:
        subqueue, entry, mask = entry_selection
        queue = self._context.queues.local_queues[subqueue.state.queue]
        self._context.queues.require_move_space(entry_selection, reason.text)
        delivery_state = DeliveryState(reason.text, due_at=due_at, reason_code=reason.code)
        if entry.delivery_state and subqueue.state.kind is not SubqueueKind.FRESH:
            delivery_state.attempt_count = entry.delivery_state.attempt_count
            delivery_state.attempt_overrides = entry.delivery_state.attempt_overrides
        else:
            delivery_state.attempt_count = queue.leases.get_attempt_count(subqueue, entry, mask)
        queue.move_to_subqueue(subqueue, entry, mask, kind, delivery_state)
        queue.remove_messages(subqueue, entry, mask)
        self.result.count += mask.bit_count()

    def _remove_messages(self, entry_selection: EntrySelection, reason: Reason) -> None:
        subqueue, entry, mask = entry_selection
        queues = self._context.queues
        if subqueue.state.send_state:
            send_subqueue = queues.transmission_queues[subqueue.state.queue].get_send_subqueue(subqueue)
            cancelled_count, in_doubt_count = send_subqueue.cancel_messages(entry, mask, reason)
            self.result.count += cancelled_count
            self.result.pending += in_doubt_count
        else:
            queues.local_queues[subqueue.state.queue].discard_messages(
                subqueue, entry, mask, _append_entry_reason(reason, entry_selection)
            )
            self.result.count += mask.bit_count()

    def _move_messages(self, entry_selection: EntrySelection) -> None:
        subqueue, entry, mask = entry_selection
        queues = self._context.queues
        original_destination = entry.delivery_state.destination if entry.delivery_state else None
        if self._target is None and original_destination is None:
            raise BadRequest("A move requires a target queue (to). Only dead-lettered messages have a default.")
        target = self._target or self._resolve_queue(str(original_destination))
        if target == queues.get_destination(subqueue):
            raise BadRequest(f"Cannot move to {target}: that is already the messages' queue or destination.")
        resolved_target = targets.ResolvedTarget((target,), DEFAULT_PRIORITY, scope=b"", is_routed=False)
        targets.require_capacity(queues, resolved_target, count=mask.bit_count(), size_bytes=0)
        reason = self._create_reason(ReasonCode.MOVED, destination=target)
        queues.require_move_space(entry_selection, _append_entry_reason(reason, entry_selection).text, is_move=True)
        # A peer accepts messages only from their origin or its hops, so this node becomes the origin of messages that
        # it redirects to another remote destination.
        origin = entry.envelope.origin if target == original_destination or target.node == queues.node else queues.node
        envelope = replace(
            entry.envelope, origin=origin, hop_count=0, copy_id=create_copy_id(queues.store), request_batch_id=None
        )
        queues.copy_messages(
            replace(entry, envelope=envelope), mask, queues.get_target_subqueue(target, subqueue.state.priority)
        )
        if target == original_destination:
            self._record_resend(entry_selection, target)
        self._remove_messages(entry_selection, reason)

    def _record_resend(self, entry_selection: EntrySelection, destination: Address) -> None:
        """Mark the copy that was dead-lettered in transit to `destination` as replaced by the new one."""
        queues, envelope = self._context.queues, entry_selection.entry.envelope
        dead_masks: dict[int, int] = {}
        for outcome in queues.store.index.list_outcomes(envelope.id, destination):
            if not outcome.is_remote:
                mask = bitmap.unpack(outcome.packed_mask)
                dead_mask = dead_masks.get(outcome.copy_id, 0)
                # A consumer's failure has an entry location. A dead-lettered copy has none.
                is_dead = outcome.status is Status.ERROR and outcome.location is None
                dead_masks[outcome.copy_id] = dead_mask | mask if is_dead else dead_mask & ~mask
        remaining_mask = entry_selection.mask
        for copy_id, dead_mask in dead_masks.items():
            mask = dead_mask & remaining_mask
            if mask:
                original_envelope = replace(envelope, copy_id=copy_id)
                reason = self._create_reason(ReasonCode.RESENT)
                queues.outcomes.record_outcome(original_envelope, mask, destination, Status.AWAITING_SEND, reason)
                remaining_mask &= ~mask

    def _create_reason(self, code: ReasonCode, **parameters: object) -> Reason:
        return create_reason(code, operator=self._session.principal, **parameters)

    def _resolve_queue(self, target: str) -> Address:
        address = self._context.queues.resolve_target(target)
        targets.require_queue_access(address.queue, self._session)
        return address


def _append_entry_reason(reason: Reason, entry_selection: EntrySelection) -> Reason:
    """Return `reason`, followed by the entry's own reason, such as a consumer's error text, if it has one."""
    return append_previous_reason(
        reason, entry_selection.entry.delivery_state.reason if entry_selection.entry.delivery_state else None
    )
