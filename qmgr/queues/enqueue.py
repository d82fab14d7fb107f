"""Adds entries to subqueues. Every producer of entries uses this module.

A producer stores the content with `write_blob`, describes it with `create_entry`, and passes that to `enqueue`, which
builds the stored entries, sets the blob's refcount and records the entry locations in the id index. `enqueue` adds one
batch to several subqueues, and `enqueue_entries` adds several batches to one. A producer whose entry has a `schedule`
asks `qmgr.queues.scheduler` for the subqueues first.
"""

from collections.abc import Iterable, Sequence
from typing import Final

from msgspec.structs import replace

from qmgr.api.limits import MAX_DURATION
from qmgr.store.index_records import BatchRecord, EntryLocation
from qmgr.store.records import Entry, Schedule, SubqueueKind, TimeScale
from qmgr.store.store import Store
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap
from qmgr_channels.envelope import Envelope, Feature

#: The bytes that an entry takes on disk besides its content.
ENTRY_OVERHEAD: Final = 160
_MAX_MILLISECONDS: Final = int(MAX_DURATION * 1000)


def write_blobs(store: Store, contents: Sequence[memoryview], checksums: Sequence[bytes]) -> range:
    """Store each of `contents` as a new blob with one reference, and return their numbers. See `write_many`."""
    blobs = store.allocate_numbers(len(contents))
    store.blobs.write_many(blobs.start, contents, checksums)
    return blobs


def write_blob(store: Store, chunks: Iterable[bytes | memoryview], checksum: bytes | None = None) -> int:
    """Store `chunks` as a new blob with one reference, and return its number.

    Pass `checksum`, the xxh3 digest of the content, only with a single chunk. It saves hashing that chunk again.
    """
    blob, offset = store.allocate_number(), 0
    for chunk in chunks:
        if chunk:
            store.blobs.write(blob, offset, chunk, checksum)
            offset += len(chunk)
    return blob


def create_entry(store: Store, envelope: Envelope, blob: int, *, ttl_seconds: float | None = None) -> Entry:
    """Return the `source` for `enqueue` of a batch that is put now.

    Its messages expire after `ttl_seconds` if given, and otherwise after their own TTLs if `envelope.has_ttls`.
    """
    entry = Entry(envelope, blob, store.clock.get_elapsed_time())
    if ttl_seconds is not None:
        entry.deadline = entry.stored_at + max(round(ttl_seconds * 1000), 1)
    elif envelope.has_ttls:
        entry.ttl_base = entry.stored_at
    if envelope.features & Feature.SCHEDULE.value:
        entry.schedule = Schedule(entry.stored_at)
    return entry


def create_received_entry(
    envelope: Envelope, blob: int, now: int, ttl: int | None, age: int | None, schedule_age: int | None
) -> Entry:
    """Return the `source` for `enqueue` of a batch that arrives now from another store.

    `now` is the elapsed time. `ttl` and the ages are in milliseconds, and are defined as in `TransferHeader`.
    """
    entry = Entry(envelope, blob, now)
    if ttl is not None:
        entry.deadline = entry.stored_at + min(ttl, _MAX_MILLISECONDS)
    elif age is not None:
        entry.ttl_base = entry.stored_at - min(age, _MAX_MILLISECONDS)
    if schedule_age is not None:
        entry.schedule = Schedule(entry.stored_at - min(schedule_age, _MAX_MILLISECONDS))
    return entry


def enqueue(
    store: Store,
    source: Entry,
    mask: int,
    subqueues: Sequence[Subqueue],
    record: BatchRecord | None,
    *,
    share_blob: bool = False,
    shared_bytes: int = 0,
    overhead_bytes: int = ENTRY_OVERHEAD,
    saves_record: bool = True,
) -> Entry:
    """Append an entry with the messages `mask` of `source` to each of `subqueues`, and return the last one.

    The entries have the envelope, blob, times, `replayed` flag and delivery state of `source`, which is not changed.
    Their locations are added to `record`, which is then saved if `saves_record`. With `record=None` the id index is
    not changed.

    The caller's reference to the blob is consumed, even if `subqueues` is empty, unless `share_blob` is true.
    `shared_bytes` becomes `Entry.shared_bytes`. Once an entry has been sent, it counts towards `history_bytes` with
    its part of the content plus `overhead_bytes`.
    """
    envelope = source.envelope
    absent_mask = bitmap.pack(bitmap.full_mask(envelope.count) & ~mask)
    entry = Entry(envelope, source.blob, source.stored_at, removed_mask=absent_mask, deadline=source.deadline)
    if source.ttl_base is not None and subqueues:
        entry.ttl_base, entry.max_ttl = source.ttl_base, source.max_ttl
        _set_earliest_deadline(store, entry)
    entry.is_replayed = source.is_replayed
    entry.delivery_state = source.delivery_state
    entry.shared_bytes = shared_bytes
    store.blobs.adjust_refcount(entry.blob, len(subqueues) if share_blob else len(subqueues) - 1)
    for subqueue in subqueues:
        # Only send subqueues have positions and history.
        if subqueue.state.send_state and not entry.history_size:
            entry.tag = store.create_tag()
            entry.history_size = envelope.size // len(subqueues) + overhead_bytes
        if source.schedule:
            entry.schedule = _create_schedule(store, source, mask, subqueue)
        if subqueue.get_message_ttl:
            limited_entry = _limit_ttl(store, entry, subqueue.get_message_ttl())
            subqueue.append_entries((limited_entry,))
            entry.end = limited_entry.end
        else:
            subqueue.append_entries((entry,))
        if record is not None:
            record.locations.append(EntryLocation(subqueue.number, entry.end, absent_mask))
    if record is not None and saves_record:
        store.index.save_record(envelope.id, record)
    return entry


def enqueue_entries(
    store: Store, entries: Sequence[Entry], subqueue: Subqueue, records: Sequence[BatchRecord], *, are_records_new: bool
) -> None:
    """Append `entries` themselves to `subqueue`, and save each of `records` with the location of the same index.

    The entries must be new, and of distinct batches. Each takes over the caller's reference to its blob.
    `are_records_new` means that the id index has none of the batches.
    """
    is_sent = subqueue.state.send_state is not None
    for entry in entries:
        if entry.ttl_base is not None:
            _set_earliest_deadline(store, entry)
        if is_sent:
            entry.tag = store.create_tag()
            entry.history_size = entry.envelope.size + ENTRY_OVERHEAD
    if subqueue.get_message_ttl:
        entries = [_limit_ttl(store, entry, subqueue.get_message_ttl()) for entry in entries]
    subqueue.append_entries(entries)
    batch_ids = []
    for entry, record in zip(entries, records, strict=True):
        record.locations.append(EntryLocation(subqueue.number, entry.end, entry.removed_mask))
        batch_ids.append(entry.envelope.id)
    store.index.save_records(batch_ids, records, are_new=are_records_new)


def _limit_ttl(store: Store, entry: Entry, ttl: int | None) -> Entry:
    """Return `entry`, or a copy in which no message expires later than `ttl` milliseconds from now."""
    if ttl is None:
        return entry
    deadline = max(store.clock.get_message_time(entry) + ttl, 1)
    if entry.ttl_base is None:
        return replace(entry, deadline=min(entry.deadline or deadline, deadline))
    max_ttl = max(deadline - entry.ttl_base, 1)
    limited_entry = replace(entry, max_ttl=min(entry.max_ttl or max_ttl, max_ttl))
    _set_earliest_deadline(store, limited_entry)
    return limited_entry


def _create_schedule(store: Store, source: Entry, mask: int, subqueue: Subqueue) -> Schedule:
    """Return the schedule of a copy of the messages `mask` in `subqueue`. Only a scheduled subqueue has rows."""
    assert source.schedule
    if subqueue.state.kind is not SubqueueKind.SCHEDULED:
        return Schedule(source.schedule.put_at)
    elapsed_time, unix_time = (store.schedule.find_earliest_time(source, mask, scale) for scale in TimeScale)
    return Schedule(source.schedule.put_at, (elapsed_time, unix_time))


def _set_earliest_deadline(store: Store, entry: Entry) -> None:
    """Set the deadline of an entry with a TTL column to that of its first live message to expire."""
    entry.deadline = store.deadlines.find_earliest_deadline(entry, entry.live_mask)
    if not entry.deadline:
        entry.ttl_base = None
