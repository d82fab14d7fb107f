"""Handlers that list and show stored messages without leasing them."""

from collections.abc import Generator, Iterator
from typing import Final

import msgspec

from qmgr.api import ids
from qmgr.api.address import Address
from qmgr.api.limits import MAX_GET_BYTES
from qmgr.api.operating import LAST_PAGE, ListMessages, ShowMessage
from qmgr.api.reports import MessageInfo, MessagePage
from qmgr.api.segment import Segment
from qmgr.api.status import Status
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call
from qmgr.codecs.stored import convert_to_native_format
from qmgr.errors import BadRequest, Corrupt, QmgrError
from qmgr.handlers import message_scan, selection
from qmgr.handlers.message_scan import MessageFilter, MessageScan
from qmgr.queues.registry import EntrySelection
from qmgr.selector import compile_selector
from qmgr.selector.syntax import load_parser
from qmgr.store.clock import to_datetime
from qmgr.store.records import DeliveryState, SubqueueKind
from qmgr_channels import bitmap

#: The cost of describing one message, in the units of `qmgr.selector.matching`, and the bytes that cost one more.
_MESSAGE_COST: Final = 30
_METADATA_BYTES_PER_UNIT: Final = 12
_BODY_BYTES_PER_UNIT: Final = 1024
#: The cost of the error for an unknown destination, which compares its name with every known one.
_DESTINATION_ERROR_COST: Final = 1000


class _DestinationChecker:
    """Resolves each destination once for a request, as a move or a resend to it would."""

    def __init__(self, context: HandlerContext) -> None:
        self._queues = context.queues
        self._errors: dict[Address, str | None] = {}
        #: The work so far.
        self.cost = 0

    def find_error(self, destination: Address) -> str | None:
        if destination not in self._errors:
            try:
                self._queues.resolve_target(str(destination))
                self._errors[destination] = None
            except QmgrError as error:
                self._errors[destination] = str(error)
                self.cost += _DESTINATION_ERROR_COST
        return self._errors[destination]


def list_messages(context: HandlerContext, request: ListMessages, call: Call) -> Generator[None, None, MessagePage]:
    """Return one page of the queue's messages, in delivery order and followed by the failed ones."""
    if request.selector is not None:
        yield from load_parser()
    subqueues = selection.list_subqueues(context, request.queue, call.session)
    selection.require_waiting_status(request.status)
    if None not in (request.after, request.before):
        raise BadRequest("Give either after or before, but not both.")
    total = sum(selection.count_waiting_messages(context, subqueue, request.status) for subqueue in subqueues)
    is_backward = request.before is not None
    cursor = None if request.before == LAST_PAGE else request.before if is_backward else request.after
    if is_backward:
        subqueues.reverse()
    start = None if cursor is None else message_scan.parse_position(cursor)
    if start:
        numbers = [subqueue.number for subqueue in subqueues]
        if start.subqueue_number not in numbers:
            raise BadRequest(
                f"Invalid cursor {cursor!r} for {request.queue}. Pass the `next` or `previous` value of a page."
            )
        subqueues = subqueues[numbers.index(start.subqueue_number) :]
    selector = None if request.selector is None else compile_selector(request.selector)
    message_filter = MessageFilter(
        status=request.status, message_class=request.message_class, selector=selector, text=request.contains
    )
    # A client of release 0.1.0 has neither filter, and may take a short page for the last.
    max_cost = message_scan.MAX_PAGE_COST if selector or request.contains else None
    scan = MessageScan(context, message_filter, subqueues, start, is_backward=is_backward, max_cost=max_cost)
    messages = yield from collect_messages(context, scan, request.limit, request.body_bytes)
    end_cursor = None if scan.next_position is None else str(scan.next_position)
    return MessagePage(
        messages[::-1] if is_backward else messages,
        next=cursor if is_backward else end_cursor,
        previous=end_cursor if is_backward else cursor,
        total=total,
        scanned=scan.scanned_count,
        unreadable=scan.unreadable_count,
    )


def show_message(context: HandlerContext, request: ShowMessage, call: Call) -> list[MessageInfo]:
    """Return each stored copy of one message. The copies share one body, so only the first includes it."""
    checker = _DestinationChecker(context)
    return [
        next(_iter_message_infos(context, checker, entry_selection, request.body_bytes if copy_index == 0 else 0))
        for copy_index, entry_selection in enumerate(selection.find_readable_copies(context, request.id))
    ]


def collect_messages(
    context: HandlerContext, scan: MessageScan, max_count: int, max_body_bytes: int
) -> Generator[None, None, list[MessageInfo]]:
    """Return up to `max_count` matches of `scan` in its order. If more may follow, `scan.next_position` is set."""
    messages: list[MessageInfo] = []
    page_bytes = 0
    checker = _DestinationChecker(context)
    for match in scan.iter_matches():
        if match is None:
            yield
            continue
        previous_checker_cost = checker.cost
        infos = _iter_message_infos(context, checker, match, max_body_bytes, is_backward=scan.is_backward)
        for index in bitmap.to_indexes(match.mask)[:: -1 if scan.is_backward else 1]:
            if len(messages) == max_count or page_bytes > MAX_GET_BYTES:
                scan.stop_at(match, index)
                return messages
            info = next(infos)
            messages.append(info)
            metadata_size = len(info.packed_headers or b"") + len(msgspec.msgpack.encode(info.properties))
            page_bytes += len(info.body) + metadata_size
            scan.cost += (
                _MESSAGE_COST + metadata_size // _METADATA_BYTES_PER_UNIT + len(info.body) // _BODY_BYTES_PER_UNIT
            )
        scan.cost += checker.cost - previous_checker_cost
        if match.entry.sent_at:
            scan.cost += message_scan.RECEIPT_LOOKUP_COST
    return messages


def _iter_message_infos(
    context: HandlerContext,
    checker: _DestinationChecker,
    entry_selection: EntrySelection,
    max_body_bytes: int,
    *,
    is_backward: bool = False,
) -> Iterator[MessageInfo]:
    store = context.store
    subqueue, entry, mask = entry_selection
    envelope = entry.envelope
    delivery_state = entry.delivery_state or DeliveryState()
    corruption = None
    try:
        segment = store.read_segment(entry)
        read_size = min(envelope.large_size, max_body_bytes)
        large_body = bytes(store.blobs.read(entry.blob, envelope.segment_size, read_size))
    except Corrupt as error:
        segment, large_body, corruption = Segment([b""] * envelope.count), b"", str(error)
    destination = selection.get_destination(entry_selection)
    elapsed_to_datetime = store.clock.elapsed_to_datetime
    history_mask = selection.get_history_mask(entry_selection)
    can_send_again = history_mask or not subqueue.state.send_state
    destination_error = checker.find_error(destination) if destination and can_send_again else None
    receipts = {
        index: receipt
        for receipt, receipt_mask in selection.list_latest_receipts(context, entry_selection)
        for index in bitmap.to_indexes(receipt_mask)
    }
    for index in bitmap.to_indexes(mask)[:: -1 if is_backward else 1]:
        message = EntrySelection(subqueue, entry, 1 << index)
        status, attempts = selection.get_state(context, message)
        sent_at = None
        if history_mask >> index & 1:
            receipt = receipts.get(index)
            status, reason = (receipt.status, receipt.reason) if receipt else (Status.SENT, None)
            sent_at = to_datetime(entry.sent_at[1]) if entry.sent_at else None
        else:
            reason = selection.get_withheld_reason(context, message) or delivery_state.reason
        is_delayed = (
            subqueue.state.kind is SubqueueKind.RETRY and delivery_state.due_at and status is not Status.PROCESSING
        )
        deadline = store.deadlines.get_deadline(entry, index)
        part = envelope.get_part(index)
        packed_headers, properties = convert_to_native_format(segment, index)
        yield MessageInfo(
            id=ids.format_message_id(envelope.id, index),
            queue=selection.get_queue_name(context, subqueue),
            status=status,
            message_class=part.message_class,
            source=part.source,
            origin=envelope.origin,
            destination=None if destination is None else str(destination),
            priority=subqueue.state.priority,
            size=len(segment.bodies[index]) + envelope.large_size,
            attempts=attempts,
            reason=reason or corruption,
            stored_at=elapsed_to_datetime(entry.stored_at),
            expires_at=None if deadline is None else elapsed_to_datetime(deadline, entry.stored_at),
            deliver_at=selection.get_delivery_time(context, entry, 1 << index),
            retry_at=elapsed_to_datetime(delivery_state.due_at, entry.stored_at) if is_delayed else None,
            replayed=entry.is_replayed,
            key=segment.keys[index] if segment.keys else None,
            correlation_id=segment.correlation_ids[index] if segment.correlation_ids else None,
            reply_to=segment.reply_to[index] if segment.reply_to else None,
            packed_headers=packed_headers,
            properties=properties,
            body=large_body or segment.bodies[index][:max_body_bytes],
            copy=envelope.copy_id,
            dedupe_key=segment.dedupe_keys[index] if segment.dedupe_keys else None,
            sent_at=sent_at,
            node=context.name,
            destination_error=destination_error,
        )
