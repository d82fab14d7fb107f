"""Stores subqueues: append-only logs of entries, each with its counters.

The expiry table is ordered by deadline, so each of its rows may cost a commit a page of its own. Most messages leave
long before they expire. An entry with a distant deadline therefore gets no row at first: its subqueue records only the
earliest such deadline, and `index_deadlines` adds the rows of the entries that still wait shortly before that time.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Final

import msgspec
from msgspec.structs import replace

from qmgr.store.blobs import BlobStore
from qmgr.store.database import UINT64, Database
from qmgr.store.records import Entry, Schedule, SubqueueKind, SubqueueState, TimeScale

#: The key of an entry: the subqueue number and `Entry.end`.
ENTRY_KEY: Final = struct.Struct(">IQ")
#: The key of a row of the tree "expiry": the deadline, followed by the entry's key.
EXPIRY_KEY: Final = struct.Struct(">QIQ")
#: The key of a row of the tree "schedule": the `TimeScale` and the time, followed by the entry's key.
SCHEDULE_KEY: Final = struct.Struct(">BQIQ")

#: The key prefix, in the tree "state", of the `SubqueueState` rows.
SUBQUEUE_STATE_PREFIX: Final = b"l"
#: The queue name of an empty subqueue that waits to be reused. Subqueue numbers have no gaps, so none is deleted.
UNUSED_QUEUE: Final = "QMGR.UNUSED"

#: An entry gets its expiry row at once if its deadline is less than this many milliseconds after its arrival.
MIN_UNINDEXED_TTL: Final = 120_000

encode_record: Final = msgspec.msgpack.Encoder().encode
decode_entry: Final = msgspec.msgpack.Decoder(Entry).decode


def list_schedule_keys(subqueue_number: int, entry: Entry) -> list[bytes]:
    """Return the keys of the rows that `entry` has in the schedule table."""
    row_times = entry.schedule.row_times if entry.schedule else ()
    return [SCHEDULE_KEY.pack(scale, time, subqueue_number, entry.end) for scale, time in enumerate(row_times) if time]


class SubqueueStore:
    """All subqueues of a store, with the tables of entries and deadlines that they share."""

    def __init__(self, db: Database, blobs: BlobStore) -> None:
        self.db = db
        self.blobs = blobs
        self.entries = db.open_table("entries")
        self.expiry = db.open_table("expiry")
        self.schedule = db.open_table("schedule")
        #: The subqueues whose state `flush` must write, as an ordered set.
        self.dirty_subqueues: dict[Subqueue, None] = {}
        #: The earliest deadline that was added since the last `pop_next_deadline`.
        self.next_deadline: int | None = None
        #: The earliest `SubqueueState.unindexed_deadline` that was set since the last `pop_unindexed_deadline`.
        self.unindexed_deadline: int | None = None
        #: The moved and resent copies that were appended since the node last checked for requested resends.
        self.appended_copies: list[Entry] = []
        self._states = db.open_table("state", SUBQUEUE_STATE_PREFIX)
        self.by_number: dict[int, Subqueue] = {}
        for key, value in self._states.items():
            number = int.from_bytes(key)
            self.by_number[number] = Subqueue(self, number, msgspec.msgpack.decode(value, type=SubqueueState))
        self._unused_numbers = [
            number for number, subqueue in self.by_number.items() if subqueue.state.queue == UNUSED_QUEUE
        ]

    def create_subqueue(self, state: SubqueueState, number: int | None = None) -> "Subqueue":
        """Add a subqueue with `state`. `number` defaults to an unused one."""
        while number is None and self._unused_numbers and state.send_state is None:
            unused_subqueue = self.by_number[self._unused_numbers.pop()]
            if not unused_subqueue.state.depth:
                number, state.tail = unused_subqueue.number, unused_subqueue.state.tail
                state.reused_at = state.tail
        number = number or len(self.by_number) + 1
        subqueue = self.by_number[number] = Subqueue(self, number, state)
        subqueue.mark_dirty()
        return subqueue

    def release_subqueue(self, subqueue: "Subqueue") -> None:
        """Make the number of an empty local subqueue available for reuse. The instance `subqueue` stays empty."""
        tail = subqueue.state.tail
        self.create_subqueue(SubqueueState(SubqueueKind.FRESH, UNUSED_QUEUE, 0, tail, reused_at=tail), subqueue.number)
        self._unused_numbers.append(subqueue.number)

    def find_subqueue(self, number: int, end: int) -> "Subqueue | None":
        """Return the subqueue of an entry's location, or None if that is unknown or its queue has been deleted."""
        subqueue = self.by_number.get(number)
        return subqueue if subqueue and end > subqueue.state.reused_at else None

    def find_earliest_deadline(self) -> tuple[int, "Subqueue", int] | None:
        """Return the earliest deadline with the subqueue and `end` of its entry, or None if no entry expires."""
        row = self.expiry.find_first_row(b"")
        if row is None:
            return None
        deadline, number, end = EXPIRY_KEY.unpack(row[0])
        return deadline, self.by_number[number], end

    def pop_next_deadline(self) -> int | None:
        """Return the earliest deadline that was added since the previous call, or None if there is none."""
        deadline, self.next_deadline = self.next_deadline, None
        return deadline

    def pop_unindexed_deadline(self) -> int | None:
        """Return the earliest deadline without a row that was added since the previous call, or None."""
        deadline, self.unindexed_deadline = self.unindexed_deadline, None
        return deadline

    def flush(self) -> None:
        """Write the state of every dirty subqueue to the open transaction."""
        for subqueue in self.dirty_subqueues:
            # A released instance may be dirty, and must not overwrite the state of its successor.
            self._states.put(UINT64.pack(subqueue.number), encode_record(self.by_number[subqueue.number].state))
        self.dirty_subqueues.clear()


class Subqueue:
    """One log of entries, keyed by `Entry.end`. Reads return copies, so a modified entry needs `save_entry`."""

    __slots__ = ("_store", "get_message_ttl", "number", "state")

    def __init__(self, store: SubqueueStore, number: int, state: SubqueueState) -> None:
        self._store = store
        self.number = number
        self.state = state
        #: If set, it returns the milliseconds after which a message that is appended now expires at the latest.
        self.get_message_ttl: Callable[[], int | None] | None = None

    def mark_dirty(self) -> None:
        """Record that `state` has changed, so that the next commit writes it."""
        self._store.dirty_subqueues[self] = None
        self._store.db.mark_dirty()

    def append_entries(self, entries: Sequence[Entry]) -> None:
        """Assign the next sequence numbers to `entries` and store them. Each takes over one reference to its blob."""
        state, store = self.state, self._store
        if not state.depth:
            state.unindexed_deadline = state.unindexed_from = 0
        keys = []
        for entry in entries:
            envelope, deadline = entry.envelope, entry.deadline
            entry.end = state.tail = state.tail + envelope.count
            state.depth += entry.live_mask.bit_count() if entry.removed_mask else envelope.count
            state.backlog_bytes += entry.shared_bytes or envelope.segment_size + envelope.large_size
            keys.append(ENTRY_KEY.pack(self.number, entry.end))
            if envelope.copy_id and entry.is_replayed:
                store.appended_copies.append(replace(entry))
            if entry.schedule:
                self.add_schedule_rows(entry)
            if not deadline:
                continue
            if deadline - entry.stored_at < MIN_UNINDEXED_TTL:
                self._add_expiry_row(entry)
            elif not 0 < state.unindexed_deadline <= deadline:
                self._defer_expiry_row(entry)
        store.dirty_subqueues[self] = None
        store.entries.put_many(keys, map(encode_record, entries))

    def get_entry(self, end: int) -> Entry | None:
        """Return the entry that ends at the sequence number `end`, or None."""
        value = self._store.entries.get(ENTRY_KEY.pack(self.number, end))
        return self._decode_entry(value) if value else None

    def find_entry(self, seq: int) -> Entry | None:
        """Return the entry that contains the sequence number `seq`, or else the next entry, or None."""
        if seq >= self.state.tail:
            return None
        key = ENTRY_KEY.pack(self.number, seq + 1)
        # If the result contains `seq`, damage cannot have hidden an earlier match, so the previous row needs no check.
        entry = self._seek_entry(key, check_previous=False)
        return entry if entry and entry.start <= seq else self._seek_entry(key, check_previous=True)

    def iter_entries(self, seq: int = 0) -> Iterator[Entry]:
        """Yield the entries from `seq` to the current tail. Each is read on demand, so the caller may modify them."""
        tail = self.state.tail
        while seq < tail:
            entry = self.find_entry(seq)
            if entry is None or entry.end > tail:
                return
            seq = entry.end
            yield entry

    def iter_entries_before(self, seq: int) -> Iterator[Entry]:
        """Yield the entries that start before `seq`, the last first. Each is read on demand."""
        seq = min(seq, self.state.tail)
        entry = self.find_entry(seq)
        if entry and entry.start < seq:
            yield entry
        while True:
            key = ENTRY_KEY.pack(self.number, seq + 1)
            row = self._store.entries.find_previous_row(key)
            if row is None or row[0][:4] != key[:4]:
                return
            entry = self._decode_entry(row[1])
            seq = entry.start
            yield entry

    def scan_entries(self, seq: int) -> Iterator[Entry]:
        """Yield the same entries as `iter_entries` through one cursor. The caller must not write meanwhile."""
        state = self.state
        if seq >= state.tail:
            return
        start_key = ENTRY_KEY.pack(self.number, seq + 1)
        for _, value in self._store.entries.iter_items(start_key[:4], start_key):
            entry = decode_entry(value)
            if entry.end <= state.replayed_until:
                entry.is_replayed = True
            yield entry
            if entry.end >= state.tail:
                return

    def save_entries(self, entries: Sequence[Entry]) -> None:
        """Write each of `entries` as `save_entry` does."""
        keys = [ENTRY_KEY.pack(self.number, entry.end) for entry in entries]
        self._store.entries.put_many(keys, map(encode_record, entries))

    def save_entry(self, entry: Entry) -> None:
        """Write `entry` under its `end`. This does not update the counters."""
        self._store.entries.put(ENTRY_KEY.pack(self.number, entry.end), encode_record(entry))

    def remove_messages(self, entry: Entry, mask: int) -> None:
        """Remove the live messages in `mask` from `entry` of a local queue, and delete the entry if none remains."""
        self.state.depth -= mask.bit_count()
        self.mark_dirty()
        entry.remove_mask(mask)
        if entry.live_mask:
            self.save_entry(entry)
        else:
            self.state.backlog_bytes -= entry.backlog_bytes
            self.delete_entry(entry)

    def delete_entry(self, entry: Entry) -> None:
        """Delete `entry` and its expiry and schedule rows, and release its blob. This does not update the counters."""
        self._store.entries.delete(ENTRY_KEY.pack(self.number, entry.end))
        self._store.blobs.release_reference(entry.blob)
        self.clear_deadline(entry.deadline, entry.end)
        if entry.schedule:
            for key in list_schedule_keys(self.number, entry):
                self._store.schedule.delete(key)

    def add_schedule_rows(self, entry: Entry) -> None:
        """Write the rows that `entry.schedule` names."""
        for key in list_schedule_keys(self.number, entry):
            self._store.schedule.put(key, b"")

    def set_schedule_row(self, entry: Entry, scale: TimeScale, time: int) -> None:
        """Give `entry` a row at `time` on `scale`, or none if that is 0, and save it. Delete the previous row first."""
        assert entry.schedule
        elapsed_time, unix_time = entry.schedule.row_times
        row_times = (elapsed_time, time) if scale is TimeScale.UNIX else (time, unix_time)
        entry.schedule = Schedule(entry.schedule.put_at, row_times)
        self.save_entry(entry)
        self.add_schedule_rows(entry)

    def set_deadline(self, entry: Entry, deadline: int) -> None:
        """Move the expiry row of `entry` to `deadline`, or delete it if that is 0, and save the entry."""
        self.clear_deadline(entry.deadline, entry.end)
        entry.deadline = deadline
        self.save_entry(entry)
        if deadline:
            self._add_expiry_row(entry)

    def clear_deadline(self, deadline: int, end: int) -> None:
        """Delete the expiry row of the entry that ends at `end`. A `deadline` of 0 has no row."""
        if deadline:
            self._store.expiry.delete(EXPIRY_KEY.pack(deadline, self.number, end))

    def clear_deadlines(self, entries: Sequence[Entry]) -> None:
        """Delete the expiry row of each of `entries` that has one."""
        if entries and self._store.db.count_rows("expiry"):
            for entry in entries:
                self.clear_deadline(entry.deadline, entry.end)

    def index_deadlines(self, max_entries: int) -> int:
        """Add the missing expiry rows of up to `max_entries` entries, and return the number of entries examined."""
        state, entry_count = self.state, 0
        self.mark_dirty()
        for entry in self.iter_entries(
            max(state.unindexed_from, state.send_state.confirmed.seq if state.send_state else 0)
        ):
            if entry_count == max_entries:
                return entry_count
            if entry.deadline and entry.live_mask:
                self._add_expiry_row(entry)
            state.unindexed_from = entry.end
            entry_count += 1
        state.unindexed_deadline = state.unindexed_from = 0
        return entry_count

    def _defer_expiry_row(self, entry: Entry) -> None:
        """Lower `unindexed_deadline` to the deadline of `entry`, which gets no row yet."""
        state, store = self.state, self._store
        if not state.unindexed_deadline:
            state.unindexed_from = entry.start
        state.unindexed_deadline = entry.deadline
        store.unindexed_deadline = min(entry.deadline, store.unindexed_deadline or entry.deadline)

    def _add_expiry_row(self, entry: Entry) -> None:
        store = self._store
        store.expiry.put(EXPIRY_KEY.pack(entry.deadline, self.number, entry.end), b"")
        store.next_deadline = min(entry.deadline, store.next_deadline or entry.deadline)

    def _seek_entry(self, key: bytes, *, check_previous: bool) -> Entry | None:
        row = self._store.entries.find_first_row(key, check_previous=check_previous)
        return self._decode_entry(row[1]) if row and row[0][:4] == key[:4] else None

    def _decode_entry(self, value: bytes) -> Entry:
        entry = decode_entry(value)
        if entry.end <= self.state.replayed_until:
            entry.is_replayed = True
        return entry
