"""Handlers for leased messages: reading a large body, renewing leases, settling, and transactions."""

from collections.abc import Generator
from typing import Final

from qmgr.api import ids
from qmgr.api.messaging import (
    Accepted,
    Duplicate,
    Extend,
    KeyConflict,
    Put,
    ReadBody,
    Settle,
    Settlement,
    Transaction,
    Verdict,
)
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call, Session
from qmgr.errors import BadRequest, LeaseLost, NoSpace
from qmgr.handlers import puts, targets, transaction_records
from qmgr.handlers.gets import resolve_local_queue
from qmgr.queues.enqueue import ENTRY_OVERHEAD
from qmgr.queues.leases import LeaseTable
from qmgr.queues.local import ACTIVE_KINDS, LocalQueue
from qmgr.queues.registry import QueueRegistry
from qmgr.queues.settlement_space import require_settlement_space
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap

#: The number of settlements that are applied before the handler yields to other work.
SLICE_SIZE: Final = 250


def read_body(context: HandlerContext, request: ReadBody, call: Call) -> list[memoryview]:
    """Return the chunks of a leased large body that start at `request.offset`. Raises `LeaseLost`."""
    leases = _get_lease_queue(context, request.queue, call.session).leases
    return leases.read_body(leases.require_lease(request.lease), request.offset)


def extend_leases(context: HandlerContext, request: Extend, call: Call) -> None:
    """Renew each lease that is still open, then raise `LeaseLost` if any has ended."""
    leases = _get_lease_queue(context, request.queue, call.session).leases
    for lease_id in request.leases:
        lease = leases.by_id.get(lease_id)
        if lease:
            leases.renew_lease(lease, request.lease)
    for lease_id in request.leases:
        leases.require_lease(lease_id)


def settle_messages(
    context: HandlerContext, request: Settle, call: Call, *, is_replayed: bool = False
) -> Generator[None, None, None] | None:
    """Apply the request's settlements and store its puts.

    A request with puts is atomic. In one without, the settlements that can be applied are applied before `LeaseLost`
    is raised for the others, and more than `SLICE_SIZE` of them are left to the returned generator. `is_replayed`
    marks the new messages as replayed.
    """
    if request.puts:
        try:
            _apply_atomically(context, request.settlements, request.puts, call.session, is_replayed=is_replayed)
        finally:
            _discard_uploads(context, request.puts, call.session)
        return None
    if len(request.settlements) <= SLICE_SIZE:
        _raise_if_lost(_apply_settlements(context, request.settlements, call.session))
        return None
    void_ids = call.session.void_lease_ids
    for name in {settlement.queue for settlement in request.settlements if settlement.lease not in void_ids}:
        _get_lease_queue(context, name, call.session)
    call.is_blocking = True
    return _settle_in_slices(context, request.settlements, call.session)


def commit_transaction(context: HandlerContext, request: Transaction, call: Call) -> list[Accepted]:
    """Apply all settlements and store all puts, or raise and change nothing. Return the result of each put."""
    try:
        record = transaction_records.create_record(context, request)
        if record and transaction_records.is_committed(context, request, record):
            # The puts store nothing again, and only repeat their results.
            return _apply_atomically(context, [], request.puts, call.session)
        _require_consistent_verdicts(request.settlements)
        put_replies = _apply_atomically(context, request.settlements, request.puts, call.session, is_strict=True)
    finally:
        _discard_uploads(context, request.puts, call.session)
    if record and request.id:
        context.store.index.save_records([request.id], [record], are_new=True)
    return put_replies


def _apply_atomically(
    context: HandlerContext,
    settlements: list[Settlement],
    put_requests: list[Put],
    session: Session,
    *,
    is_replayed: bool = False,
    is_strict: bool = False,
) -> list[Accepted]:
    """Validate everything, then write it. With `is_strict`, a repeated settlement must come with no new message."""
    pairs = _pair_with_leases(context, settlements, session)
    _raise_if_lost([(settlement, leases.get_lost_mask(settlement)) for leases, settlement in pairs])
    require_settlement_space(context.queues, pairs, is_atomic=True)
    pending_puts = puts.PendingPuts(_compute_freed_usage(context.queues, settlements if put_requests else []))
    plans = [puts.PutPlan(context, put, session, pending_puts, is_replayed=is_replayed) for put in put_requests]
    if is_strict and any(plan.has_new_messages for plan in plans):
        _require_unsettled(pairs)
    put_replies = [plan.execute() for plan in plans]
    _replace_duplicate_ids(settlements, put_requests, put_replies)
    for leases, settlement in pairs:
        leases.apply_settlement(settlement)
    return put_replies


def _discard_uploads(context: HandlerContext, put_requests: list[Put], session: Session) -> None:
    for put in put_requests:
        session.uploads.discard_for_put(context.store, put)


def _require_consistent_verdicts(settlements: list[Settlement]) -> None:
    """Raise `BadRequest` if a message has two verdicts, of which only one could be applied."""
    masks: dict[tuple[str, bytes, int], dict[Verdict, int]] = {}
    for settlement in settlements:
        mask = bitmap.unpack(settlement.members)
        verdict_masks = masks.setdefault((settlement.queue, settlement.batch, settlement.lease), {})
        for verdict, earlier_mask in verdict_masks.items():
            if verdict is not settlement.verdict and earlier_mask & mask:
                raise BadRequest(
                    f"Invalid transaction: it gives {_format_first_id(settlement, earlier_mask & mask)} two verdicts, "
                    f"{verdict} and {settlement.verdict}."
                )
        verdict_masks[settlement.verdict] = verdict_masks.get(settlement.verdict, 0) | mask


def _require_unsettled(pairs: list[tuple[LeaseTable, Settlement]]) -> None:
    """Raise `LeaseLost` if a settlement was applied before. Its puts would then be a second result of one message."""
    for leases, settlement in pairs:
        mask = leases.get_settled_mask(settlement)
        if mask:
            raise LeaseLost(
                f"The transaction was not applied: an earlier request has settled {_format_first_id(settlement, mask)} "
                "under the same lease. If this one repeats that request, its messages are already stored."
            )


def _format_first_id(settlement: Settlement, mask: int) -> str:
    return ids.format_message_id(settlement.batch, bitmap.to_indexes(mask)[0])


def _settle_in_slices(
    context: HandlerContext, settlements: list[Settlement], session: Session
) -> Generator[None, None, None]:
    lost_masks: list[tuple[Settlement, int]] = []
    space_error = None
    for start in range(0, len(settlements), SLICE_SIZE):
        yield
        try:
            lost_masks += _apply_settlements(context, settlements[start : start + SLICE_SIZE], session)
        except NoSpace as error:
            # The acks of the later slices must still free their space.
            space_error = error
    if space_error:
        raise space_error
    _raise_if_lost(lost_masks)


def _apply_settlements(
    context: HandlerContext, settlements: list[Settlement], session: Session
) -> list[tuple[Settlement, int]]:
    """Apply what is still valid of `settlements`. Return each one that has lost messages, with their mask."""
    pairs = _pair_with_leases(context, settlements, session)
    require_settlement_space(context.queues, pairs, is_atomic=False)
    lost_masks = [(settlement, leases.apply_settlement(settlement)) for leases, settlement in pairs]
    return [(settlement, mask) for settlement, mask in lost_masks if mask]


def _pair_with_leases(
    context: HandlerContext, settlements: list[Settlement], session: Session
) -> list[tuple[LeaseTable, Settlement]]:
    """Return each settlement with the leases of its queue, except those whose queue has been deleted."""
    return [
        (_get_lease_queue(context, settlement.queue, session).leases, settlement)
        for settlement in settlements
        if settlement.lease not in session.void_lease_ids
    ]


def _replace_duplicate_ids(settlements: list[Settlement], put_requests: list[Put], put_replies: list[Accepted]) -> None:
    """In each `Settlement.published`, replace the id of a duplicate by its original's."""
    original_ids: dict[str, str] = {}
    for put, put_reply in zip(put_requests, put_replies, strict=True):
        skipped_messages: list[Duplicate | KeyConflict] = [*put_reply.duplicates, *put_reply.conflicts]
        for message in skipped_messages:
            original_ids[ids.format_message_id(put.batches[message.batch].id, message.index)] = message.original
    if original_ids:
        for settlement in settlements:
            settlement.published = [original_ids.get(message_id, message_id) for message_id in settlement.published]


def _compute_freed_usage(queues: QueueRegistry, settlements: list[Settlement]) -> targets.RequestUsage:
    """Return the depth and space that `settlements` free. Messages whose lease has ended are not counted."""
    usage = targets.RequestUsage()
    uncounted_masks: dict[int, int] = {}
    acked_masks: dict[tuple[Subqueue, int], int] = {}
    for settlement in settlements:
        lease = (
            queues.local_queues[settlement.queue].leases.by_id.get(settlement.lease)
            if settlement.queue in queues.local_queues
            else None
        )
        if lease is None or lease.batch_id != settlement.batch:
            continue
        mask = uncounted_masks.setdefault(lease.id, lease.mask) & bitmap.unpack(settlement.members)
        uncounted_masks[lease.id] &= ~mask
        if settlement.verdict not in (Verdict.RETRY, Verdict.RELEASE) and lease.subqueue.state.kind in ACTIVE_KINDS:
            usage.depths[settlement.queue] -= mask.bit_count()
        if settlement.verdict is Verdict.ACK:
            acked_masks[lease.subqueue, lease.entry_end] = acked_masks.get((lease.subqueue, lease.entry_end), 0) | mask
    for (subqueue, end_seq), mask in acked_masks.items():
        entry = subqueue.get_entry(end_seq)
        if not entry or entry.live_mask & ~mask:
            continue
        # Content is freed with an entry's last message, unless a copy in another subqueue shares it.
        record = queues.store.index.find_record(entry.envelope.id)
        if record and len(record.locations) == 1:
            usage.freed_bytes += entry.envelope.size + ENTRY_OVERHEAD
    return usage


def _get_lease_queue(context: HandlerContext, name: str, session: Session) -> LocalQueue:
    """Return the local queue `name`, even if the config has changed since the lease was granted."""
    targets.require_queue_access(name, session)
    return context.queues.local_queues.get(name) or resolve_local_queue(context, name, session)


def _raise_if_lost(lost_masks: list[tuple[Settlement, int]]) -> None:
    lost_count = sum(mask.bit_count() for _, mask in lost_masks)
    if not lost_count:
        return
    first_id = next(_format_first_id(settlement, mask) for settlement, mask in lost_masks if mask)
    raise LeaseLost(
        f"{lost_count:,} of the messages could not be settled, the first being {first_id}: the lease had ended, and "
        "another consumer or an operator has since taken or changed it. Settle sooner, or request a longer lease."
    )
