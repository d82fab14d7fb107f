"""Finds the stored copies of a batch, and makes further copies for a move, a resend or a reroute."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from qmgr.errors import Corrupt
from qmgr.queues.enqueue import enqueue
from qmgr.queues.sizing import needs_reduced_copy
from qmgr.store.records import DeliveryState, Entry
from qmgr.store.store import Store
from qmgr.store.subqueues import Subqueue


def iter_waiting_entries(store: Store, batch_id: bytes) -> Iterator[tuple[Subqueue, Entry, int]]:
    """Yield the subqueue, entry and mask of each entry with messages of the batch that are not yet sent or settled."""
    record = store.index.find_record(batch_id)
    if record is None:
        return
    outcome_locations = [outcome.location for outcome in store.index.list_outcomes(batch_id) if outcome.location]
    locations = (*record.locations, *outcome_locations)
    # Messages that share an entry may have separate outcomes, so a location can occur more than once.
    for subqueue_number, end in dict.fromkeys((location.subqueue_number, location.end) for location in locations):
        selection = find_waiting_entry(store, subqueue_number, end)
        if selection:
            yield selection


def find_waiting_entry(store: Store, subqueue_number: int, end: int) -> tuple[Subqueue, Entry, int] | None:
    """Return the subqueue, entry and mask of the messages at a location that are not yet sent or settled, or None."""
    subqueue = store.subqueues.by_number[subqueue_number]
    confirmed_seq = subqueue.state.send_state.confirmed.seq if subqueue.state.send_state else 0
    entry = subqueue.get_entry(end) if end > confirmed_seq else None
    mask = entry.get_live_mask_from(confirmed_seq) if entry else 0
    return (subqueue, entry, mask) if entry and mask else None


def enqueue_copy(
    store: Store, entry: Entry, mask: int, subqueue: Subqueue, delivery_state: DeliveryState | None = None
) -> None:
    """Append the messages `mask` of `entry` to `subqueue` with `delivery_state`. `entry` is not changed.

    The copy shares the blob, unless it must omit the batch's other messages: if `needs_reduced_copy` is true, or if
    it is a moved or resent copy for another node.
    """
    source = replace(entry)
    source.delivery_state = delivery_state
    reduced_content = None
    is_redirected = subqueue.state.send_state is not None and entry.envelope.copy_id != 0
    if needs_reduced_copy(entry, mask) or (is_redirected and mask.bit_count() < entry.envelope.count):
        with suppress(Corrupt):
            reduced_content = store.read_segment(entry).select_messages(mask).encode()
    if reduced_content is not None:
        store.write_reduced_copy(source, reduced_content)
        source.envelope = source.envelope.select_parts(mask)
    record = store.index.find_record(entry.envelope.id) or store.index.create_record(entry.envelope)
    record.add_parts(entry.envelope, mask)
    enqueue(store, source, mask, (subqueue,), record, share_blob=reduced_content is None)
