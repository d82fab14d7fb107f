"""Selects the stored messages that an operator's request refers to, and derives their status."""

from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache

from qmgr.api import ids
from qmgr.api.address import Address, get_outbox_name, is_reserved
from qmgr.api.status import Status
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Session
from qmgr.config.model import get_class_key
from qmgr.config.names import normalize_nfc
from qmgr.errors import BadRequest, NotFound
from qmgr.handlers.gets import resolve_local_queue
from qmgr.handlers.status import get_xmitq_name
from qmgr.queues.local import ACTIVE_KINDS, STATUS_BY_FAILED_KIND, WAITING_KINDS, LocalQueue
from qmgr.queues.registry import EntrySelection
from qmgr.store.clock import to_datetime
from qmgr.store.index_records import Outcome
from qmgr.store.records import Entry, SubqueueKind
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap
from qmgr_channels.envelope import BatchPart


def get_queue_name(context: HandlerContext, subqueue: Subqueue) -> str:
    """Return the name of the local or transmission queue that `subqueue` belongs to."""
    return get_xmitq_name(context, subqueue.state.queue) if subqueue.state.send_state else subqueue.state.queue


def list_subqueues(context: HandlerContext, name: str, session: Session) -> list[Subqueue]:
    """Return the subqueues of the local or transmission queue `name`, in listing order."""
    if name not in context.queues.config.queues:
        for peer in (*context.queues.transmission_queues, *context.channels.initiator.sending_ends):
            if get_xmitq_name(context, peer) == name:
                send_subqueues = context.queues.get_transmission_queue(peer).send_subqueues.values()
                subqueues = [
                    send_subqueue.subqueue for send_subqueue in send_subqueues if not send_subqueue.is_reserved
                ]
                return sorted(subqueues, key=lambda subqueue: -subqueue.state.priority)
    queue = resolve_local_queue(context, name, session)
    return [
        *queue.list_subqueues(*WAITING_KINDS),
        *queue.list_subqueues(SubqueueKind.SCHEDULED),
        *queue.list_subqueues(*STATUS_BY_FAILED_KIND),
    ]


def get_leased_mask(context: HandlerContext, entry_selection: EntrySelection) -> int:
    """Return the mask of the selected messages that are leased to a consumer."""
    if entry_selection.subqueue.state.send_state:
        return 0
    leases = context.queues.local_queues[entry_selection.subqueue.state.queue].leases
    return entry_selection.mask & leases.get_leased_mask(entry_selection.subqueue, entry_selection.entry)


def get_state(context: HandlerContext, entry_selection: EntrySelection) -> tuple[Status, int]:
    """Return the status and the delivery count of the one message in `entry_selection`, as a listing shows them."""
    delivery_state = entry_selection.entry.delivery_state
    attempts = delivery_state.get_attempts(entry_selection.mask.bit_length() - 1) if delivery_state else 0
    if get_leased_mask(context, entry_selection):
        return Status.PROCESSING, attempts or 1
    return _get_unleased_status(context, entry_selection.subqueue), attempts


def get_withheld_reason(context: HandlerContext, entry_selection: EntrySelection) -> str | None:
    """Return why the message is withheld from delivery, or None if it is not."""
    if context.store.deadlines.get_withheld_mask(entry_selection.entry, entry_selection.mask) and not get_leased_mask(
        context, entry_selection
    ):
        return "withheld until the clock is confirmed: it may have expired while the host was powered off"
    if entry_selection.subqueue.state.kind is SubqueueKind.SCHEDULED:
        return describe_schedule(context, entry_selection.entry, entry_selection.mask) or (
            "scheduled: it is due, and enters the queue after earlier messages, once the store has space"
        )
    return None


def get_delivery_time(context: HandlerContext, entry: Entry, mask: int) -> datetime | None:
    """Return when the one message `mask` of `entry` is due, or None if it has no delay or delivery time."""
    unix_time = context.store.schedule.get_delivery_time(entry, mask.bit_length() - 1)
    return None if unix_time is None else to_datetime(unix_time)


def describe_schedule(context: HandlerContext, entry: Entry, mask: int) -> str | None:
    """Return the reason text for the one message `mask` of `entry`, or None unless it is scheduled and not yet due."""
    delivery_time = get_delivery_time(context, entry, mask)
    if delivery_time is None or not context.store.schedule.partition_messages(entry, mask)[1]:
        return None
    return f"scheduled for {delivery_time:%Y-%m-%d %H:%M:%S} UTC"


def get_destination(entry_selection: EntrySelection) -> Address | None:
    """Return the entry's destination if it is in a transmission queue or dead-lettered, and otherwise None."""
    if entry_selection.subqueue.state.send_state:
        return entry_selection.subqueue.state.send_state.destination
    return entry_selection.entry.delivery_state.destination if entry_selection.entry.delivery_state else None


def get_leased_masks(context: HandlerContext, subqueue: Subqueue) -> dict[int, int]:
    """Return the mask of the leased messages of each entry of `subqueue` that has any, by `Entry.end`."""
    if subqueue.state.send_state or not subqueue.state.depth:
        return {}
    return context.queues.local_queues[subqueue.state.queue].leases.get_leased_masks(subqueue)


def require_waiting_status(status: Status | None) -> None:
    """Raise `BadRequest` if no message in a queue can have `status`."""
    if status in (Status.PROCESSED, Status.SENT):
        raise BadRequest(
            f"Messages with status={status} are no longer in a queue. Trace one with: qmgr trace ID, "
            f"or find them with: qmgr message search --status {status}"
        )


def may_have_status(context: HandlerContext, subqueue: Subqueue, status: Status | None) -> bool:
    """Return whether a waiting message of `subqueue` can have `status`. None matches any value."""
    if not subqueue.state.depth:
        return False
    if status is Status.PROCESSING:
        return subqueue.state.kind in ACTIVE_KINDS
    return status in (None, _get_unleased_status(context, subqueue))


def count_waiting_messages(context: HandlerContext, subqueue: Subqueue, status: Status | None) -> int:
    """Return the number of waiting messages of `subqueue` that have `status`. None matches any value."""
    if not may_have_status(context, subqueue, status):
        return 0
    leased_count = sum(map(int.bit_count, get_leased_masks(context, subqueue).values())) if status else 0
    return leased_count if status is Status.PROCESSING else subqueue.state.depth - leased_count


def get_history_mask(entry_selection: EntrySelection) -> int:
    """Return the mask of the selected messages that the next node has confirmed."""
    subqueue, entry, mask = entry_selection
    return mask & ~subqueue.state.get_waiting_mask(entry) if subqueue.state.send_state else 0


def list_latest_receipts(context: HandlerContext, entry_selection: EntrySelection) -> list[tuple[Outcome, int]]:
    """Return each receipt that is the latest for some selected messages in history, with their mask."""
    mask, envelope = get_history_mask(entry_selection), entry_selection.entry.envelope
    if not mask:
        return []
    receipts = []
    outcomes = context.store.index.list_outcomes(envelope.id, context.queues.get_destination(entry_selection.subqueue))
    for outcome in reversed(outcomes):
        # A dead letter that a later node resends has another copy id, and a 0.1.0 node reports none.
        if outcome.is_remote and (0 in (outcome.copy_id, envelope.copy_id) or outcome.copy_id == envelope.copy_id):
            receipt_mask = mask & bitmap.unpack(outcome.packed_mask)
            if receipt_mask:
                receipts.append((outcome, receipt_mask))
                mask &= ~receipt_mask
    return receipts


def get_status_mask(context: HandlerContext, entry_selection: EntrySelection, status: Status | None) -> int:
    """Return the mask of the selected messages that have `status`. In history, that is the latest receipt's."""
    if status is None or not entry_selection.mask:
        return entry_selection.mask
    if entry_selection.subqueue.state.send_state:
        history_mask = get_history_mask(entry_selection)
        mask = entry_selection.mask & ~history_mask if status is Status.AWAITING_SEND else 0
        for receipt, receipt_mask in list_latest_receipts(context, entry_selection):
            history_mask &= ~receipt_mask
            mask |= receipt_mask if receipt.status is status else 0
        return mask | history_mask if status is Status.SENT else mask
    if status is Status.PROCESSING:
        return get_leased_mask(context, entry_selection)
    if status is _get_unleased_status(context, entry_selection.subqueue):
        return entry_selection.mask & ~get_leased_mask(context, entry_selection)
    return 0


def iter_matches(
    context: HandlerContext, subqueue: Subqueue, status: Status | None, message_class: str | None, start_seq: int = 0
) -> Iterator[EntrySelection]:
    """Yield each entry from `start_seq` on, with the mask of its messages that have `status` and `message_class`.

    A mask may be 0, so that the caller can count the entries scanned. The subqueue may change between items.
    """
    require_waiting_status(status)
    if not may_have_status(context, subqueue, status):
        return
    send_state = subqueue.state.send_state

    def get_first_seq() -> int:
        return max(start_seq, send_state.confirmed.seq if send_state else 0)

    if status is Status.PROCESSING:
        end_seqs = sorted(end for end in get_leased_masks(context, subqueue) if end > start_seq)
        entries: Iterator[Entry] = filter(None, map(subqueue.get_entry, end_seqs))
    else:
        entries = subqueue.iter_entries(get_first_seq())
    for entry in entries:
        entry_selection = EntrySelection(subqueue, entry, entry.get_live_mask_from(get_first_seq()))
        yield filter_messages(context, entry_selection, status, message_class)


def filter_messages(
    context: HandlerContext, entry_selection: EntrySelection, status: Status | None, message_class: str | None
) -> EntrySelection:
    """Narrow `entry_selection` to the messages that have `status` and `message_class`. None matches any value."""
    if message_class is not None:
        class_mask = 0
        for part in entry_selection.entry.envelope.list_parts():
            if _has_class(context, part, message_class):
                class_mask |= part.mask
        entry_selection = entry_selection._replace(mask=entry_selection.mask & class_mask)
    if status is None:
        return entry_selection
    return entry_selection._replace(mask=get_status_mask(context, entry_selection, status))


def parse_message_id(context: HandlerContext, text: str) -> tuple[bytes, int]:
    """Return the batch id and the index of a message. Raises `BadRequest` if malformed, `NotFound` if unknown."""
    parsed_id = ids.parse_message_id(text)
    if parsed_id is None:
        raise BadRequest(f"{text!r} is not a message id. Find one by its dedupe key with: qmgr trace KEY")
    batch_id, index = parsed_id
    record = context.store.index.find_record(batch_id)
    if record is None or index >= record.count:
        raise NotFound(f"{context.name} has no record of message {text}. It may be older than the node's history.")
    return batch_id, index


def find_stored_copies(context: HandlerContext, batch_id: bytes, mask: int) -> list[EntrySelection]:
    """Return the entries outside the reserved queues that still hold any of the batch's messages in `mask`."""
    return [
        entry_selection._replace(mask=entry_selection.mask & mask)
        for entry_selection in context.queues.find_entries(batch_id)
        if entry_selection.mask & mask
        and not is_reserved(context.queues.get_destination(entry_selection.subqueue).queue)
    ]


def iter_history_copies(context: HandlerContext, batch_id: bytes, mask: int) -> Iterator[EntrySelection]:
    """Yield the entries outside the reserved queues whose history has any of the batch's messages in `mask`."""
    record = context.store.index.find_record(batch_id)
    for location in record.locations if record else ():
        subqueue = context.store.subqueues.find_subqueue(location.subqueue_number, location.end)
        send_state = subqueue.state.send_state if subqueue else None
        entry = subqueue.get_entry(location.end) if subqueue and send_state else None
        if subqueue and send_state and entry and entry.blob and not is_reserved(send_state.destination.queue):
            history_mask = get_history_mask(EntrySelection(subqueue, entry, mask & entry.live_mask))
            if history_mask:
                yield EntrySelection(subqueue, entry, history_mask)


def find_readable_copies(context: HandlerContext, message_id: str) -> list[EntrySelection]:
    """Return the copies of a message that wait or, if none does, those in history.

    Raises `BadRequest` if `message_id` is malformed, and `NotFound` if it is unknown or its body is gone.
    """
    batch_id, index = parse_message_id(context, message_id)
    copies = find_stored_copies(context, batch_id, 1 << index) or [*iter_history_copies(context, batch_id, 1 << index)]
    if copies:
        return copies
    record = context.store.index.find_record(batch_id)
    text = f"{context.name} no longer holds {message_id}: its body is gone from this node."
    if record and record.origin != context.name:
        text += f" The history of its origin may have it: qmgr message show {message_id} --on {record.origin}."
    raise NotFound(f"{text} See its outcome with: qmgr trace {message_id}")


def _get_unleased_status(context: HandlerContext, subqueue: Subqueue) -> Status:
    if subqueue.state.send_state:
        return Status.AWAITING_SEND
    if subqueue.state.kind in STATUS_BY_FAILED_KIND:
        return STATUS_BY_FAILED_KIND[subqueue.state.kind]
    queue = context.queues.local_queues[subqueue.state.queue]
    if _is_outbox(context, queue) or not context.consumers.has_sessions(queue):
        return Status.NEW
    return Status.AWAITING_PROCESSING


def _has_class(context: HandlerContext, part: BatchPart, message_class: str) -> bool:
    """Return whether `part` has `message_class`. The company prefix is optional, and names are compared in NFC."""
    system = context.network.systems.get(part.source or "")
    return _is_same_class(system.company if system else "", part.message_class, message_class)


@lru_cache(maxsize=256)
def _is_same_class(company: str, stored_class: str | None, requested_class: str) -> bool:
    if stored_class is None:
        return False
    return get_class_key(company, normalize_nfc(stored_class)) == get_class_key(company, normalize_nfc(requested_class))


def _is_outbox(context: HandlerContext, queue: LocalQueue) -> bool:
    system = queue.name.rpartition(".")[0]
    return system in context.network.systems and queue.name == get_outbox_name(system)
