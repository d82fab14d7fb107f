"""Admits batches that were put elsewhere: those that a peer sends, or that are salvaged from another store.

A hop forwards a batch. Its destination drops each message whose id, or whose dedupe key and body, the queue has
already received, and dead-letters a replayed message if the id index can no longer determine that.

Entries are admitted in *groups*. Each step handles the whole group with one lookup or one write, and removes from an
entry the messages that are not to be stored. The entries of a group must not depend on each other, so a group in
which a batch id or a dedupe key occurs twice is split.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from qmgr.api import ids
from qmgr.api.address import DEAD, Address, is_reserved
from qmgr.api.reasons import Reason, ReasonCode, create_reason
from qmgr.api.status import Status
from qmgr.queues.admission_keys import ArrivingKeys
from qmgr.queues.enqueue import enqueue, enqueue_entries
from qmgr.queues.outcomes import MAX_MOVED_COPY_ID
from qmgr.queues.registry import QueueRegistry
from qmgr.queues.replies import store_reply
from qmgr.store.index_records import BatchRecord
from qmgr.store.records import Entry, SubqueueKind
from qmgr_channels import bitmap
from qmgr_channels.envelope import Envelope

#: A message that has crossed this many channels without reaching its destination is dead-lettered.
MAX_HOPS: Final = 16


class AdmissionResult(NamedTuple):
    """The outcome of a batch's messages. A message in neither mask was a duplicate, or was dead-lettered."""

    stored_mask: int
    #: The first message that exceeded the queue's `max_depth`, and the new ones after it.
    deferred_mask: int


def admit_entries(
    queues: QueueRegistry,
    entries: Sequence[Entry],
    address: Address,
    priority: int,
    kind: SubqueueKind = SubqueueKind.FRESH,
    *,
    contents: Sequence[memoryview] | None = None,
    is_continuation: bool = False,
) -> AdmissionResult:
    """Store the live messages of `entries` for `address`, in order, and return the result of the last entry.

    The entries must have one origin. If there are several, all must fit the free depth. They are modified, and the
    caller's references to their blobs are consumed. `contents` has the verified content of each, if the caller has it.

    `kind` is the kind of subqueue for a local `address`; `max_depth` applies only to `FRESH`. `is_continuation` means
    that the only entry has the messages that the previous admission from the same send subqueue deferred.
    """
    batch_ids = [entry.envelope.id for entry in entries]
    keys = ArrivingKeys(queues, entries, contents) if address.node == queues.node else None
    if len(entries) > 1 and (len(set(batch_ids)) < len(entries) or (keys and keys.has_repeated_key())):
        for half in slice(len(entries) // 2), slice(len(entries) // 2, None):
            result = admit_entries(queues, entries[half], address, priority, kind, contents=contents and contents[half])
        return result
    group = _AdmissionGroup(queues, entries, address, priority, queues.store.index.find_records(batch_ids))
    last_entry = entries[-1]
    offered_mask = last_entry.live_mask
    group.remove_known_messages(is_continuation=is_continuation)
    if keys is None:
        group.store_entries(kind)
        return AdmissionResult(last_entry.live_mask, 0)
    known_mask = offered_mask & ~last_entry.live_mask
    duplicates = list(keys.find_duplicates(address.queue))
    deferred_mask = group.defer_excess_messages(duplicates) if kind is SubqueueKind.FRESH else 0
    # The sender offers every message from the first deferred one again, so it is counted then.
    queues.counters.duplicates -= (known_mask & ~_get_mask_before(deferred_mask)).bit_count()
    group.record_arrivals()
    keys.add_to_index(group.records)
    group.drop_duplicates(duplicates)
    group.store_entries(kind)
    return AdmissionResult(last_entry.live_mask, deferred_mask)


class _AdmissionGroup:
    """The steps of `admit_entries`, for entries with distinct batch ids."""

    def __init__(
        self,
        queues: QueueRegistry,
        entries: Sequence[Entry],
        address: Address,
        priority: int,
        known_records: dict[bytes, BatchRecord],
    ) -> None:
        self._queues = queues
        self._store = queues.store
        self._entries = entries
        self._last_entry = entries[-1]
        self._address = address
        self._priority = priority
        self._known_records = known_records
        #: By batch id: the record of each entry that has new messages.
        self.records: dict[bytes, BatchRecord] = {}

    def remove_known_messages(self, *, is_continuation: bool) -> None:
        """Drop or dead-letter the messages that are undeliverable or may have arrived before, and fill `records`."""
        index, known_records = self._store.index, self._known_records
        if self._needs_screening():
            self._entries = [
                entry for entry in self._entries if self._screen_entry(entry, is_continuation=is_continuation)
            ]
        now = self._store.clock.get_wall_time()
        for entry in self._entries:
            envelope = entry.envelope
            record = known_records.get(envelope.id)
            if record:
                record.add_parts(envelope, entry.live_mask)
            self.records[envelope.id] = record or index.create_record(envelope, now)

    def defer_excess_messages(self, duplicates: list[tuple[Entry, int, bytes]]) -> int:
        """Remove the last entry's messages from the first that exceeds `max_depth`, and return the deferred mask."""
        last_entry = self._last_entry
        if not last_entry.live_mask or last_entry.envelope.request_batch_id:
            return 0
        free_depth = self._queues.get_local_queue(self._address.queue).get_free_depth()
        if free_depth is None:
            return 0
        duplicate_mask = bitmap.from_indexes(index for entry, index, _ in duplicates if entry is last_entry)
        unique_mask = last_entry.live_mask & ~duplicate_mask
        deferred_mask = unique_mask & ~bitmap.take_lowest(unique_mask, free_depth)
        last_entry.remove_mask(~_get_mask_before(deferred_mask))
        return deferred_mask

    def record_arrivals(self) -> None:
        """Record in `records` that the queue has received the live messages of each entry."""
        queue_name, priority = self._address.queue, self._priority
        for entry, record in zip(self._entries, self.records.values(), strict=True):
            _record_received(record, entry, queue_name, priority)
        if self.records:
            self._store.index.horizons.record_arrival(self._last_entry.envelope.origin, max(self.records))

    def drop_duplicates(self, duplicates: list[tuple[Entry, int, bytes]]) -> None:
        """Cancel each of `duplicates`, a result of `ArrivingKeys.find_duplicates`, that has not been deferred."""
        for entry, index, original_id in duplicates:
            if entry.live_mask >> index & 1:
                reason = create_reason(ReasonCode.DUPLICATE, original_id=ids.from_bytes(original_id))
                self._queues.outcomes.record_outcome(
                    entry.envelope, 1 << index, self._address, Status.CANCELLED, reason
                )
                self._queues.counters.duplicates += 1
                entry.remove_mask(1 << index)

    def store_entries(self, kind: SubqueueKind) -> None:
        """Append the entries that have live messages to their subqueue, and save every record."""
        queues, address = self._queues, self._address
        is_local = address.node == queues.node
        entries, records, replies = [], [], []
        for entry, record in zip(self._entries, self.records.values(), strict=True):
            if entry.removed_mask and not entry.live_mask:
                enqueue(self._store, entry, 0, (), record)
            elif is_local and entry.envelope.request_batch_id:
                replies.append((entry, record))
            else:
                entries.append(entry)
                records.append(record)
        if entries:
            subqueue = queues.get_target_subqueue(address, self._priority)
            if is_local and kind is not SubqueueKind.FRESH:
                subqueue = queues.get_local_queue(address.queue).get_subqueue(kind, self._priority)
            if is_local and any(entry.schedule for entry in entries):
                for entry, record in zip(entries, records, strict=True):
                    queues.scheduler.enqueue_messages(entry, entry.live_mask, (subqueue,), record)
                batch_ids = [entry.envelope.id for entry in entries]
                self._store.index.save_records(batch_ids, records, are_new=not self._known_records)
            else:
                enqueue_entries(self._store, entries, subqueue, records, are_records_new=not self._known_records)
        for entry, record in replies:
            store_reply(queues, entry, address, record)

    def _needs_screening(self) -> bool:
        """Return False only if `_screen_entry` would leave every entry as it is."""
        horizons, queue_name = self._store.index.horizons, self._address.queue
        if self._known_records or horizons.are_records_incomplete or is_reserved(queue_name):
            return True
        envelopes = []
        for entry in self._entries:
            if entry.is_replayed or entry.removed_mask or entry.envelope.hop_count >= MAX_HOPS:
                return True
            envelopes.append(entry.envelope)
        return horizons.is_any_sequence_expired(envelopes, queue_name, self._priority)

    def _screen_entry(self, entry: Entry, *, is_continuation: bool) -> bool:
        """Remove the messages that must not be stored. If none remains, release the blob and return False."""
        queues, address, envelope = self._queues, self._address, entry.envelope
        record = self._known_records.get(envelope.id)
        dead_reason = _find_undeliverable_reason(queues, envelope, record, address)
        if dead_reason is None and address.node == queues.node:
            received_mask = get_received_mask(record, envelope, address.queue)
            if self._store.index.horizons.are_records_incomplete or envelope.copy_id > MAX_MOVED_COPY_ID:
                received_mask |= _find_waiting_or_processed_mask(queues, envelope, address)
            queues.counters.duplicates += (entry.live_mask & received_mask).bit_count()
            entry.remove_mask(received_mask)
            is_known_new = is_continuation and not entry.is_replayed and not _has_dead_letters(queues, envelope)
            if (
                entry.live_mask
                and not is_known_new
                and _is_unverifiable(queues, entry, record, address.queue, self._priority)
            ):
                record = record or self._store.index.create_record(envelope)
                _record_received(record, entry, address.queue, self._priority)
                self._store.index.horizons.record_arrival(envelope.origin, envelope.id)
                self._store.index.save_record(envelope.id, record)
                dead_reason = create_reason(ReasonCode.POSSIBLE_DUPLICATE)
        if dead_reason:
            queues.dead_letters.copy_to_dead_letter(entry, entry.live_mask, address, self._priority, dead_reason)
            entry.remove_mask(entry.live_mask)
        if not entry.live_mask:
            self._store.blobs.release_reference(entry.blob)
        return entry.live_mask != 0


def get_received_mask(record: BatchRecord | None, envelope: Envelope, queue_name: str) -> int:
    """Return the mask of the messages of this copy of the batch that the local queue `queue_name` has received."""
    for name, copy_id, packed_mask in record.received_masks if record else ():
        if name == queue_name and copy_id == envelope.copy_id:
            return bitmap.unpack(packed_mask)
    return 0


def find_known_mask(queues: QueueRegistry, envelope: Envelope, address: Address) -> int:
    """Return the mask of the messages that this node has put, admitted or forwarded for `address` within `history`.

    An entry location does not record which copy it had, so any copy in a subqueue for `address` counts.
    """
    record = queues.store.index.find_record(envelope.id)
    if record is None:
        return 0
    known_mask = get_received_mask(record, envelope, address.queue) if address.node == queues.node else 0
    for location in record.locations:
        subqueue = queues.store.subqueues.find_subqueue(location.subqueue_number, location.end)
        if subqueue and queues.get_destination(subqueue) == address:
            known_mask |= bitmap.full_mask(record.count) & ~bitmap.unpack(location.absent_mask)
        elif subqueue is None:
            # The location's queue has been deleted, so only the outcomes still name it.
            for outcome in queues.store.index.list_outcomes(envelope.id, address):
                known_mask |= bitmap.unpack(outcome.packed_mask)
    return known_mask


def _find_waiting_or_processed_mask(queues: QueueRegistry, envelope: Envelope, address: Address) -> int:
    """Return the messages of this copy that are in the local queue `address`, or that its consumers have acked.

    A resent copy only replaces a damaged one, so any copy counts for it. After a restore, both may be replayed intact.
    """
    is_resend = envelope.copy_id > MAX_MOVED_COPY_ID
    mask = queues.outcomes.get_processed_mask(envelope, address, in_any_copy=is_resend)
    for subqueue, entry, live_mask in queues.find_entries(envelope.id):
        if queues.get_destination(subqueue) == address and (is_resend or entry.envelope.copy_id == envelope.copy_id):
            mask |= live_mask
    return mask


def _has_dead_letters(queues: QueueRegistry, envelope: Envelope) -> bool:
    """Return whether messages of the batch are in `DEAD`, as when an earlier run of it was a possible duplicate."""
    return any(selection.subqueue.state.queue == DEAD for selection in queues.find_entries(envelope.id))


def _find_undeliverable_reason(
    queues: QueueRegistry, envelope: Envelope, record: BatchRecord | None, address: Address
) -> Reason | None:
    if address.node != queues.node:
        return create_reason(ReasonCode.TOO_MANY_HOPS, max_hops=MAX_HOPS) if envelope.hop_count >= MAX_HOPS else None
    if record and record.checksum != envelope.checksum:
        return create_reason(ReasonCode.ID_REUSED, origin=record.origin)
    if not is_reserved(address.queue):
        return None
    guard = queues.origin_guards.get(address.queue)
    if guard is None:
        return create_reason(ReasonCode.RESERVED_QUEUE, node=queues.node, queue=address.queue)
    cause = guard(envelope.origin)
    return create_reason(ReasonCode.ORIGIN_REJECTED, cause=cause) if cause else None


def _is_unverifiable(
    queues: QueueRegistry, entry: Entry, record: BatchRecord | None, queue_name: str, priority: int
) -> bool:
    """Return whether the queue may have received the batch before, although the id index has no record of that."""
    envelope = entry.envelope
    # A second reply is dropped by its request's record, and reserved queues are never replayed from history.
    if envelope.request_batch_id or is_reserved(queue_name):
        return False
    horizons = queues.store.index.horizons
    if not entry.is_replayed:
        # A sender that was restored twice may not know that it resends the batch, but the stamp shows it.
        return not envelope.copy_id and horizons.is_any_sequence_expired([envelope], queue_name, priority)
    # The record lists the earlier copies in this queue, so a copy that it does not list is a new one.
    if envelope.copy_id and record and any(name == queue_name for name, _, _ in record.received_masks):
        return False
    return horizons.may_have_expired(envelope, queue_name, priority)


def _get_mask_before(mask: int) -> int:
    """Return the mask of every message before the first one in `mask`. If `mask` is 0, that is all of them."""
    return (mask & -mask) - 1


def _record_received(record: BatchRecord, entry: Entry, queue_name: str, priority: int) -> None:
    """Add the live messages of `entry` to those that `record` shows as received by the queue."""
    envelope, mask = entry.envelope, entry.live_mask
    if record.received_masks:
        mask |= get_received_mask(record, envelope, queue_name)
        copy = queue_name, envelope.copy_id
        record.received_masks = [received_item for received_item in record.received_masks if received_item[:2] != copy]
    record.received_masks.append((queue_name, envelope.copy_id, bitmap.pack(mask)))
    if envelope.stamp and (record.stamp is None or record.stamp.sequence < envelope.stamp.sequence):
        # The copies of a mixed batch have consecutive stamps, and the horizon must pass all that have arrived.
        record.stamp = envelope.stamp
    if (queue_name, priority) not in record.priorities:
        record.priorities.append((queue_name, priority))
