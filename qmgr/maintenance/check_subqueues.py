"""Verifies each subqueue's counters against its entries, and the entries against the expiry and schedule tables."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from qmgr.api.address import is_reserved
from qmgr.maintenance.check_context import CheckContext, try_decode
from qmgr.store.records import Entry, SubqueueKind, SubqueueState
from qmgr.store.subqueues import ENTRY_KEY, EXPIRY_KEY, SCHEDULE_KEY, list_schedule_keys


@dataclass(slots=True)
class _Totals:
    depth: int = 0
    bytes: int = 0
    history_bytes: int = 0
    end: int = 0


def check_subqueues(context: CheckContext) -> Iterator[tuple[int, SubqueueState, Entry]]:
    """Check every subqueue. Yields each readable entry, with its subqueue's number and state, for other checks."""
    context.subqueues.update(
        (int.from_bytes(key), subqueue) for key, subqueue in context.iter_records("state", b"l", SubqueueState)
    )
    totals_by_number: dict[int, _Totals] = defaultdict(_Totals)
    for key, value in context.iter_rows("entries", key_size=ENTRY_KEY.size):
        subqueue_number, end = ENTRY_KEY.unpack(key)
        subqueue, entry = context.subqueues.get(subqueue_number), try_decode(value, Entry)
        if entry is None:
            context.add_finding(
                "record", f"The entry that ends at {end} in subqueue {subqueue_number} cannot be decoded.", subqueue
            )
        elif subqueue is None:
            context.add_finding(
                "lane", f"An entry is in subqueue {subqueue_number}, which does not exist.", None, entry
            )
        else:
            if entry.end != end or entry.start < totals_by_number[subqueue_number].end or end > subqueue.tail:
                text = f"The entry at {end} in subqueue {subqueue_number} has an invalid sequence range."
                context.add_finding("lane", text, subqueue, entry)
            _add_to_totals(context, totals_by_number[subqueue_number], subqueue, entry)
            _check_deadline(context, subqueue_number, subqueue, entry)
            _check_schedule_rows(context, subqueue_number, subqueue, entry)
            yield subqueue_number, subqueue, entry
    for subqueue_number, subqueue in context.subqueues.items():
        _check_counters(context, subqueue_number, subqueue, totals_by_number[subqueue_number])


def check_expiry(context: CheckContext) -> None:
    """Add a finding for each row of the expiry table that matches no entry's deadline."""
    for key, _ in context.iter_rows("expiry", key_size=EXPIRY_KEY.size):
        deadline, subqueue_number, end = EXPIRY_KEY.unpack(key)
        entry = context.read_entry(subqueue_number, end)
        if entry is None or entry.deadline != deadline:
            text = f"The expiry row with deadline={deadline}, end={end} in subqueue {subqueue_number} matches no entry."
            context.add_finding("expiry", text, context.subqueues.get(subqueue_number), entry)


def check_schedule(context: CheckContext) -> None:
    """Add a finding for each row of the schedule table that no entry names."""
    for key, _ in context.iter_rows("schedule", key_size=SCHEDULE_KEY.size):
        _, time, subqueue_number, end = SCHEDULE_KEY.unpack(key)
        entry = context.read_entry(subqueue_number, end)
        if entry is None or key not in list_schedule_keys(subqueue_number, entry):
            text = f"The schedule row with time={time}, end={end} in subqueue {subqueue_number} matches no entry."
            context.add_finding("expiry", text, context.subqueues.get(subqueue_number), entry)


def _check_schedule_rows(context: CheckContext, subqueue_number: int, subqueue: SubqueueState, entry: Entry) -> None:
    if subqueue.kind is SubqueueKind.SCHEDULED:
        keys = list_schedule_keys(subqueue_number, entry)
        if not keys or any(context.snapshot.get("schedule", key) is None for key in keys):
            context.add_finding("expiry", f"The schedule table lacks a row for end={entry.end}.", subqueue, entry)


def _add_to_totals(context: CheckContext, totals: _Totals, subqueue: SubqueueState, entry: Entry) -> None:
    count = subqueue.get_waiting_mask(entry).bit_count()
    # As in `status`, the totals exclude receipts and fleet messages, so that they match what users have put.
    if not is_reserved(subqueue.send_state.destination.queue if subqueue.send_state else subqueue.queue):
        context.result.messages += count
        context.result.history += entry.live_mask.bit_count() - count
    totals.depth += count
    totals.end = entry.end
    if subqueue.send_state and entry.end <= subqueue.send_state.confirmed.seq:
        totals.history_bytes += entry.history_size
    elif entry.blob:
        totals.bytes += entry.backlog_bytes
    if not subqueue.send_state and not count:
        context.add_finding("lane", f"The entry that ends at {entry.end} is settled, but still stored.", subqueue)


def _check_deadline(context: CheckContext, subqueue_number: int, subqueue: SubqueueState, entry: Entry) -> None:
    if 0 < subqueue.unindexed_deadline <= entry.deadline and entry.end > subqueue.unindexed_from:
        return
    # The row is deleted at the deadline, although a consumer may lease the message for longer.
    if entry.deadline > context.snapshot.meta.elapsed_time and subqueue.get_waiting_mask(entry):
        row = context.snapshot.get("expiry", EXPIRY_KEY.pack(entry.deadline, subqueue_number, entry.end))
        if row is None:
            text = f"The expiry table has no row for deadline={entry.deadline}, end={entry.end}."
            context.add_finding("expiry", text, subqueue, entry)


def _check_counters(context: CheckContext, subqueue_number: int, subqueue: SubqueueState, totals: _Totals) -> None:
    send_state = subqueue.send_state
    for counter, stored_value, actual_value in (
        ("messages", subqueue.depth, totals.depth),
        ("bytes", subqueue.backlog_bytes, totals.bytes),
        ("bytes of history", send_state.history_bytes if send_state else 0, totals.history_bytes),
    ):
        if stored_value != actual_value:
            text = (
                f"Subqueue {subqueue_number} counts {stored_value:,} {counter}, and its entries hold {actual_value:,}."
            )
            context.add_finding("lane", text, subqueue)
    is_ordered = not send_state or send_state.trimmed.seq <= send_state.confirmed.seq <= subqueue.tail
    if not is_ordered or (subqueue.kind is SubqueueKind.SEND) != bool(send_state):
        positions = send_state and f"trimmed={send_state.trimmed.seq}, confirmed={send_state.confirmed.seq}"
        text = (
            f"Subqueue {subqueue_number} has an invalid send state ({positions or 'none'}) for "
            f"kind={subqueue.kind.name}, tail={subqueue.tail}."
        )
        context.add_finding("lane", text, subqueue)
