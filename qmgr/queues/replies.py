"""Replies to requests. A reply waits in the store for its requester, so a restart in between loses nothing."""

from msgspec.structs import replace

from qmgr.api.address import Address
from qmgr.api.messaging import Target
from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.api.status import Status
from qmgr.queues.dispatch_result import DeliveryCandidate
from qmgr.queues.enqueue import enqueue
from qmgr.queues.registry import QueueRegistry
from qmgr.store.index_records import BatchRecord, EntryLocation
from qmgr.store.records import Entry, SubqueueKind


def inherit_from_request(queues: QueueRegistry, target: Target) -> Target:
    """Return the `target` of an awaited reply with the priority and the remaining time of its request.

    An explicit expiry is kept. If the request has already been settled, `target` is returned unchanged.
    """
    assert target.answers
    for subqueue, entry, _ in queues.find_entries(target.answers):
        if subqueue.state.kind is not SubqueueKind.SEND and subqueue.state.queue == target.source:
            remaining_milliseconds, _ = queues.store.clock.get_ttl_and_age(entry)
            if target.expiry is None and remaining_milliseconds is not None:
                target = replace(target, expiry=remaining_milliseconds / 1000)
            # A client of release 0.1.0 does not send the request's priority.
            return replace(target, request_priority=subqueue.state.priority)
    return target


def store_reply(
    queues: QueueRegistry, entry: Entry, address: Address, record: BatchRecord, *, share_blob: bool = False
) -> None:
    """Store the reply `entry` if it is the first to arrive before its request's deadline. Otherwise discard it.

    `record` is the reply's own index record, and is saved. As in `enqueue`, the caller's reference to the blob is
    consumed unless `share_blob` is true.
    """
    store, request_id = queues.store, entry.envelope.request_batch_id
    assert request_id
    request = store.index.find_record(request_id)
    if (
        request
        and request.source == address.queue
        and not request.reply_location
        and request.reply_deadline > entry.stored_at
    ):
        subqueue = queues.get_local_queue(address.queue).get_subqueue(SubqueueKind.REPLY, 0)
        source = replace(entry, deadline=request.reply_deadline, ttl_base=None)
        stored_entry = enqueue(store, source, entry.live_mask, (subqueue,), record, share_blob=share_blob)
        request.reply_location = EntryLocation(subqueue.number, stored_entry.end)
        store.index.save_record(request_id, request)
        queues.wakeups.wake_requester(request_id)
    else:
        queues.counters.late_answers += entry.live_mask.bit_count()
        reason = create_reason(ReasonCode.UNAWAITED_REPLY)
        queues.outcomes.record_outcome(entry.envelope, entry.live_mask, address, Status.CANCELLED, reason)
        enqueue(store, entry, entry.live_mask, (), record, share_blob=share_blob)


def find_reply(queues: QueueRegistry, request_id: bytes) -> DeliveryCandidate | None:
    """Return the reply to the batch `request_id`, or None if it has not arrived, is leased or has been consumed."""
    record = queues.store.index.find_record(request_id)
    if record is None or record.reply_location is None:
        return None
    subqueue = queues.store.subqueues.by_number[record.reply_location.subqueue_number]
    entry = subqueue.get_entry(record.reply_location.end)
    if entry is None or queues.get_local_queue(subqueue.state.queue).leases.get_leased_mask(subqueue, entry):
        return None
    return DeliveryCandidate(subqueue, entry, entry.live_mask)
