"""The handler that traces each copy of a message, from the id index and without scanning a queue."""

from typing import Final

from qmgr.api import ids
from qmgr.api.address import Address
from qmgr.api.operating import Trace
from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.api.reports import CopyInfo, TraceInfo
from qmgr.api.status import Status
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call
from qmgr.errors import NotFound
from qmgr.handlers import audit, selection
from qmgr.handlers.trace_dead_letters import CopyKey, get_status_node, merge_dead_letters
from qmgr.queues.refs import get_base_ref
from qmgr.queues.registry import EntrySelection
from qmgr.store.clock import to_datetime
from qmgr.store.index_records import EntryLocation, Outcome
from qmgr.store.records import Entry, SubqueueKind
from qmgr_channels import bitmap
from qmgr_channels.envelope import SubqueueKey
from qmgr_channels.states import State

#: Of the messages that one settlement published, a trace includes this many and lists only the ids of the rest.
MAX_TRACED_PUBLISHES: Final = 20


def list_key_forms(key: str) -> list[str]:
    """Return the dedupe keys that a trace of `key` looks for: `key`, and `key` without the spaces around it."""
    return list(dict.fromkeys([key, key.strip() or key]))


def trace_message(context: HandlerContext, request: Trace, call: Call) -> list[TraceInfo]:
    """Trace the messages whose id or dedupe key is `request.key`, then those that their settlements published."""
    find_ids = context.store.index.find_ids_by_dedupe_key
    ids_with_key = [ids.from_bytes(id_bytes) for key in list_key_forms(request.key) for id_bytes in find_ids(key)]
    infos = _get_trace_infos(context, [request.key, *ids_with_key])
    if not infos:
        raise NotFound(
            f"{context.name} has no record of a message with the id or dedupe key {request.key!r}. A dedupe key is "
            "known only on the message's origin and destination, and both are retained only for the history period."
        )
    traced_ids = {info.id for info in infos}
    published_ids = [message_id for info in infos for message_id in info.published if message_id not in traced_ids]
    return infos + _get_trace_infos(context, published_ids[:MAX_TRACED_PUBLISHES])


def _get_trace_infos(context: HandlerContext, message_ids: list[str]) -> list[TraceInfo]:
    parsed_ids = dict.fromkeys(filter(None, map(ids.parse_message_id, message_ids)))
    infos = []
    for batch_id, index in parsed_ids:
        if info := get_trace_info(context, batch_id, index):
            info.audit = audit.list_message_records(context, batch_id, index)
            infos.append(info)
    return infos


def get_trace_info(context: HandlerContext, batch_id: bytes, index: int) -> TraceInfo | None:
    """Return the trace of one message, or None if it is not in the id index."""
    record = context.store.index.find_record(batch_id)
    if record is None or index >= record.count:
        return None
    if any(bitmap.unpack(rejection.packed_mask) >> index & 1 for rejection in record.rejections):
        return None
    copies = trace_copies(context, batch_id, index)
    if not copies and record.target_digest is None and record.count > 1:
        # Only other messages of the batch were for this node.
        return None
    part = record.get_part(index)
    outcomes = _get_outcomes(context, batch_id, index)
    local_outcomes = {(outcome.destination, outcome.copy_id): outcome for outcome in outcomes if not outcome.is_remote}
    return TraceInfo(
        id=ids.format_message_id(batch_id, index),
        message_class=part.message_class,
        source=part.source,
        origin=record.origin,
        node=context.name,
        accepted_at=to_datetime(record.accepted_at),
        dedupe_key=record.dedupe_keys[index] if record.dedupe_keys else None,
        copies=merge_dead_letters(copies, outcomes, context.name),
        published=[message_id for outcome in local_outcomes.values() for message_id in outcome.published_ids],
    )


def trace_copies(context: HandlerContext, batch_id: bytes, index: int) -> dict[CopyKey, CopyInfo]:
    """Return the state of each copy of a message that this node holds, has held, or has a receipt for."""
    record = context.store.index.find_record(batch_id)
    if record is None:
        return {}
    message_mask = 1 << index
    waiting_copies = {
        (
            context.queues.get_destination(entry_selection.subqueue),
            entry_selection.entry.envelope.copy_id,
        ): entry_selection
        for entry_selection in selection.find_stored_copies(context, batch_id, message_mask)
    }
    outcomes = _get_outcomes(context, batch_id, index)
    local_outcomes = {(outcome.destination, outcome.copy_id): outcome for outcome in outcomes if not outcome.is_remote}
    addresses, entries = _find_entries(context, record.locations, message_mask)
    local_keys = _drop_replaced_copies([*local_outcomes, *entries, *waiting_copies], local_outcomes)
    receipts = _match_receipts([outcome for outcome in outcomes if outcome.is_remote], local_keys)
    keys = _drop_replaced_copies([*local_keys, *receipts], receipts)
    # An entry that was trimmed from history with no receipt leaves only its address.
    keys_by_address: dict[Address, list[CopyKey]] = {address: [] for address in addresses}
    for key in keys:
        keys_by_address.setdefault(key[0], []).append(key)
    copies = {}
    is_published = record.get_part(index).source is not None
    for address, address_keys in keys_by_address.items():
        system = context.network.systems.get(address.queue)
        is_routed = is_published and system is not None and system.node == address.node
        for key in address_keys or [(address, 0)]:
            copy = copies[key] = CopyInfo(address.queue if is_routed else str(address), address.node, Status.SENT)
            copy.copy = key[1]
            outcome = local_outcomes.get(key)
            if outcome:
                _apply_outcome(copy, outcome)
                copy.status = Status.SENT if outcome.status is Status.AWAITING_SEND else outcome.status
            if address.node == context.name:
                _apply_local_state(context, copy, waiting_copies.get(key))
            else:
                _apply_remote_state(context, copy, address, waiting_copies.get(key), entries.get(key), message_mask)
                receipt = receipts.get(key)
                if receipt:
                    _apply_receipt(copy, receipt, outcome, is_waiting=key in waiting_copies)
            if copy.status is not Status.SENT:
                copy.status_node = context.name
            elif key in receipts:
                copy.status_node = get_status_node(receipts[key], context.name)
            if key in waiting_copies:
                copy.reason = selection.get_withheld_reason(context, waiting_copies[key]) or copy.reason
    return copies


def _get_outcomes(context: HandlerContext, batch_id: bytes, index: int) -> list[Outcome]:
    return [
        outcome
        for outcome in context.store.index.list_outcomes(batch_id)
        if bitmap.unpack(outcome.packed_mask) >> index & 1
    ]


def _find_entries(
    context: HandlerContext, locations: list[EntryLocation], message_mask: int
) -> tuple[list[Address], dict[CopyKey, Entry]]:
    """Return the destinations of a message's `locations`, and those of their entries that are still stored."""
    addresses, entries = [], {}
    for location in locations:
        subqueue = context.store.subqueues.find_subqueue(location.subqueue_number, location.end)
        if subqueue and not bitmap.unpack(location.absent_mask) & message_mask:
            address = context.queues.get_destination(subqueue)
            addresses.append(address)
            entry = subqueue.get_entry(location.end)
            if entry:
                entries[address, entry.envelope.copy_id] = entry
    return addresses, entries


def _drop_replaced_copies(keys: list[CopyKey], outcomes: dict[CopyKey, Outcome]) -> list[CopyKey]:
    """Return the distinct `keys`, without a dead-lettered copy that was resent: the new copy continues its history."""
    replaced_keys = {key for key, outcome in outcomes.items() if outcome.status is Status.AWAITING_SEND}
    continued_addresses = {key[0] for key in keys if key not in replaced_keys}
    return [key for key in dict.fromkeys(keys) if key not in replaced_keys or key[0] not in continued_addresses]


def _match_receipts(receipts: list[Outcome], local_keys: list[CopyKey]) -> dict[CopyKey, Outcome]:
    """Return the latest receipt for each copy.

    A 0.1.0 node reports every copy as copy 0. If this node sent no such copy, the receipt is for the last one sent.
    """
    known_keys, last_copy_ids = set(local_keys), dict(local_keys)
    receipts_by_copy = {}
    for receipt in receipts:
        key = receipt.destination, receipt.copy_id
        if receipt.copy_id == 0 and key not in known_keys:
            key = receipt.destination, last_copy_ids.get(receipt.destination, 0)
        receipts_by_copy[key] = receipt
    return receipts_by_copy


def _apply_outcome(copy: CopyInfo, outcome: Outcome) -> None:
    copy.reason, copy.updated_at = outcome.reason, to_datetime(outcome.occurred_at)


def _apply_receipt(copy: CopyInfo, receipt: Outcome, local_outcome: Outcome | None, *, is_waiting: bool) -> None:
    """Update `copy` from `receipt`, which may precede the confirmation or show that a cancellation was too late."""
    copy.remote_status, copy.updated_at = receipt.status, to_datetime(receipt.occurred_at)
    if is_waiting or (copy.status is Status.ERROR and receipt.status is not Status.PROCESSED):
        return
    too_late_text = None
    if copy.status in (Status.CANCELLED, Status.AWAITING_SEND):
        too_late_text = create_reason(ReasonCode.TOO_LATE, cause="withdrawn").text
    elif local_outcome and local_outcome.reason_code is ReasonCode.TOO_LATE:
        too_late_text = local_outcome.reason
    copy.status, copy.reason = Status.SENT, receipt.reason or too_late_text


def _apply_local_state(context: HandlerContext, copy: CopyInfo, entry_selection: EntrySelection | None) -> None:
    if entry_selection:
        copy.status, _ = selection.get_state(context, entry_selection)
        copy.reason = entry_selection.entry.delivery_state.reason if entry_selection.entry.delivery_state else None
        queue = context.queues.local_queues[entry_selection.subqueue.state.queue]
        if entry_selection.subqueue.state.kind is SubqueueKind.REPLY:
            copy.reason = "the reply is waiting for its requester"
        elif entry_selection.subqueue.state.kind is SubqueueKind.OVERFLOW and queue.get_free_depth() == 0:
            copy.reason = queue.get_rejection_reason()
        elif copy.status is Status.NEW and not context.consumers.count_sessions(queue):
            copy.reason = copy.reason or "no consumer is attached"
        elif context.consumers.is_unmatched(
            queue, get_base_ref(entry_selection.subqueue, entry_selection.entry), entry_selection.mask
        ):
            copy.reason = copy.reason or "it matches the selector of no waiting consumer"
    copy.remote_status = copy.status


def _apply_remote_state(
    context: HandlerContext,
    copy: CopyInfo,
    address: Address,
    entry_selection: EntrySelection | None,
    entry: Entry | None,
    message_mask: int,
) -> None:
    if entry_selection:
        copy.status, copy.reason = Status.AWAITING_SEND, _get_waiting_reason(context, address, entry_selection)
    elif entry:
        if bitmap.unpack(entry.in_doubt_mask) & message_mask:
            copy.status = Status.AWAITING_SEND
            copy.reason = create_reason(ReasonCode.CANCELLATION_IN_DOUBT, cause=entry.cancel_reason).text
        elif entry.sent_at and copy.status is Status.SENT:
            copy.sent_at = to_datetime(entry.sent_at[1])
            copy.reason = copy.reason or selection.describe_schedule(context, entry, message_mask)


def _get_waiting_reason(context: HandlerContext, address: Address, entry_selection: EntrySelection) -> str:
    peer = entry_selection.subqueue.state.queue
    channel = context.channels.initiator.sending_ends.get(peer)
    if channel is None:
        return f"the config has no channel to {peer}"
    reason = channel.blocked_subqueues.get(
        SubqueueKey(address.queue, address.node, entry_selection.subqueue.state.priority)
    )
    if reason:
        return f"held on {channel.spec.name}: {reason}"
    if channel.state is State.RUNNING:
        return f"in transit over {channel.spec.name}"
    return f"{channel.spec.name} is {channel.state}: {channel.reason}"
