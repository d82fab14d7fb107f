"""The second stage of a repair: it derives counters and indexes from the entries again, and finds what was lost."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Final

import msgspec

from qmgr.api.address import is_reserved
from qmgr.store.database import UINT64, Database
from qmgr.store.incidents import LostMessages
from qmgr.store.index_records import ReceiveState
from qmgr.store.progress import Progress
from qmgr.store.records import Entry, SendState, SubqueueKind, SubqueueState
from qmgr.store.recovery import RECEIVE_STATE_PREFIX
from qmgr.store.repair_state import RepairState
from qmgr.store.subqueues import ENTRY_KEY, EXPIRY_KEY, Subqueue, SubqueueStore, decode_entry, encode_record
from qmgr.store.table import Table
from qmgr_channels import bitmap
from qmgr_channels.envelope import Position

_ENTRIES_PER_REPORT: Final = 1000
_REFCOUNTS_PER_ARRAY: Final = 256


class SubqueueRebuild:
    """Makes subqueue counters, expiry rows and reference counts agree with the entries. It is idempotent."""

    def __init__(
        self,
        db: Database,
        subqueues: SubqueueStore,
        node: str,
        state: RepairState,
        commit_if_overdue: Callable[[], None],
    ) -> None:
        """`commit_if_overdue` bounds the size of the transaction. Its checkpoint must include `state`."""
        self._subqueues = subqueues
        self._node = node
        self._db = db
        self._blobs = subqueues.blobs
        self._state = state
        self._commit_if_overdue = commit_if_overdue
        #: By blob number, in arrays: a dictionary of a million numbers would take a hundred megabytes.
        self._refcounts: defaultdict[int, array[int]] = defaultdict(lambda: array("I", bytes(4 * _REFCOUNTS_PER_ARRAY)))
        self.highest_blob = 0

    def rebuild_all(self, sent_at: tuple[int, int], progress: Progress) -> None:
        """Rebuild all derived data. `sent_at` is the value for history entries whose own `Entry.sent_at` was lost."""
        self._create_missing_subqueues()
        self._db.txn.drop(self._db.trees["schedule"], delete=False)
        entry_count, checked_count = self._db.count_rows("entries"), 0
        for subqueue in self._subqueues.by_number.values():
            counters = _SubqueueCounters(subqueue.state.send_state)
            for entry in self._iter_entries(subqueue):
                if checked_count % _ENTRIES_PER_REPORT == 0:
                    progress("Counting messages", checked_count, entry_count)
                checked_count += 1
                self._check_entry(subqueue, entry, counters, sent_at)
            self._apply_counters(subqueue, counters)
        for key, _ in self._iter_and_commit(self._subqueues.expiry):
            if self._subqueues.entries.get(key[UINT64.size :]) is None:
                self._subqueues.expiry.delete(key)
        self._count_partial_transfers()
        self._store_refcounts()

    def _create_missing_subqueues(self) -> None:
        """Create a queue `RECOVERED.N` for each lost subqueue. `status` shows it as absent from the config."""
        cursor = self._db.txn.cursor(self._db.trees["entries"])
        last_number = ENTRY_KEY.unpack(cursor.key())[0] if cursor.last() else 0
        for number in range(1, max([last_number, *self._subqueues.by_number]) + 1):
            if number not in self._subqueues.by_number:
                self._subqueues.create_subqueue(SubqueueState(SubqueueKind.FRESH, f"RECOVERED.{number}", 0), number)

    def _check_entry(
        self, subqueue: Subqueue, entry: Entry, counters: "_SubqueueCounters", sent_at: tuple[int, int]
    ) -> None:
        send_state, waiting_mask = subqueue.state.send_state, subqueue.state.get_waiting_mask(entry)
        counters.record_position(entry)
        if entry.blob and not self._blobs.has_last_chunk(entry.blob, entry.envelope.size):
            self._discard_content(subqueue, entry, counters)
            waiting_mask = 0
        is_obsolete = entry.end <= send_state.trimmed.seq if send_state else not entry.live_mask
        if is_obsolete:
            self._subqueues.entries.delete(ENTRY_KEY.pack(subqueue.number, entry.end))
            subqueue.clear_deadline(entry.deadline, entry.end)
            return
        if entry.blob:
            self._count_reference(entry.blob, 1)
        counters.depth += waiting_mask.bit_count()
        if send_state and entry.end <= send_state.confirmed.seq:
            counters.history_bytes += entry.history_size
            if entry.sent_at is None:
                entry.sent_at = sent_at
                subqueue.save_entry(entry)
        elif entry.blob:
            counters.backlog_bytes += entry.backlog_bytes
        subqueue.add_schedule_rows(entry)
        expiry_key = EXPIRY_KEY.pack(entry.deadline, subqueue.number, entry.end)
        if entry.deadline and waiting_mask and self._subqueues.expiry.get(expiry_key) is None:
            self._subqueues.expiry.put(expiry_key, b"")

    def _discard_content(self, subqueue: Subqueue, entry: Entry, counters: "_SubqueueCounters") -> None:
        """Remove all messages from `entry`. A transmission queue keeps the entry, to validate a peer's position."""
        waiting_mask, destination = subqueue.state.get_waiting_mask(entry), subqueue.state.get_destination(self._node)
        if waiting_mask and not is_reserved(destination.queue):
            lost_messages = LostMessages(
                entry.envelope.id, bitmap.pack(waiting_mask), destination, copy_id=entry.envelope.copy_id
            )
            self._state.lost_messages.append(lost_messages)
        if waiting_mask != entry.live_mask:
            counters.mark_history_lost(Position(entry.end, entry.tag))
        entry.blob, entry.removed_mask = 0, bitmap.pack(bitmap.full_mask(entry.envelope.count))
        subqueue.save_entry(entry)

    def _apply_counters(self, subqueue: Subqueue, counters: "_SubqueueCounters") -> None:
        state, send_state = subqueue.state, subqueue.state.send_state
        if not is_reserved(subqueue.state.get_destination(self._node).queue):
            self._state.missing_count += max(state.depth - counters.depth, 0)
        state.tail, state.depth, state.backlog_bytes = (
            max(state.tail, counters.tail),
            counters.depth,
            counters.backlog_bytes,
        )
        if send_state:
            state.tail = max(state.tail, send_state.confirmed.seq)
            if counters.history_bytes < send_state.history_bytes:
                counters.mark_history_lost(counters.get_last_hole_end())
            if not counters.has_confirmed_entry:
                # An entry that is confirmed in part is not yet counted in `history_bytes`.
                counters.mark_history_lost(send_state.confirmed)
            send_state.history_bytes = counters.history_bytes
            self._trim_history(subqueue, send_state, counters.lost_history_end)
        subqueue.mark_dirty()

    def _trim_history(self, subqueue: Subqueue, send_state: SendState, end: Position) -> None:
        """Delete history up to `end`. It must be contiguous, since only a gap before `trimmed` can be reported."""
        if end.seq <= send_state.trimmed.seq:
            return
        for entry in self._iter_entries(subqueue):
            if entry.end > end.seq:
                break
            self._subqueues.entries.delete(ENTRY_KEY.pack(subqueue.number, entry.end))
            if entry.blob:
                self._count_reference(entry.blob, -1)
            send_state.history_bytes -= entry.history_size
        send_state.trimmed, send_state.trimmed_at = end, 0

    def _count_reference(self, blob: int, change: int) -> None:
        self._refcounts[blob // _REFCOUNTS_PER_ARRAY][blob % _REFCOUNTS_PER_ARRAY] += change

    def _count_partial_transfers(self) -> None:
        """Count the references of intact partial transfers, and discard the others. The peer resends their content."""
        table = self._db.open_table("state", RECEIVE_STATE_PREFIX)
        for key, value in table.items():
            receive_state = msgspec.msgpack.decode(value, type=ReceiveState)
            transfer = receive_state.partial_transfer
            # After a lost commit, the blob may have later chunks. Those that the peer resends could overlap them.
            if (
                transfer
                and self._blobs.has_last_chunk(transfer.blob, transfer.received_bytes)
                and not self._blobs.has_chunk_after(transfer.blob, transfer.received_bytes)
            ):
                self._count_reference(transfer.blob, 1)
            elif transfer:
                receive_state.partial_transfer = None
                table.put(key, encode_record(receive_state))

    def _store_refcounts(self) -> None:
        self._db.txn.drop(self._db.trees["refcounts"], delete=False)
        blob = self._blobs.find_blob_from(0)
        while blob is not None:
            refcounts = self._refcounts.get(blob // _REFCOUNTS_PER_ARRAY)
            self._blobs.adjust_refcount(blob, (refcounts[blob % _REFCOUNTS_PER_ARRAY] if refcounts else 0) - 1)
            self.highest_blob = blob
            self._commit_if_overdue()
            blob = self._blobs.find_blob_from(blob + 1)

    def _iter_entries(self, subqueue: Subqueue) -> Iterator[Entry]:
        """Yield every entry of `subqueue`. Unlike `Subqueue.iter_entries`, this does not rely on its `tail`."""
        return (
            decode_entry(value)
            for _, value in self._iter_and_commit(self._subqueues.entries, UINT64.pack(subqueue.number)[4:])
        )

    def _iter_and_commit(self, table: Table, prefix: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        for row in table.iter_rows(prefix):
            yield row
            self._commit_if_overdue()


class _SubqueueCounters:
    """Accumulates the counters of one subqueue from its entries, in order."""

    def __init__(self, send_state: SendState | None) -> None:
        self._confirmed_position = send_state.confirmed if send_state else Position()
        self.tail = send_state.trimmed.seq if send_state else 0
        self.depth = self.backlog_bytes = self.history_bytes = 0
        #: Whether an entry holds the last message that the peer has confirmed.
        self.has_confirmed_entry = False
        self.lost_history_end = self._last_hole_end = self._last_history_position = Position()

    def record_position(self, entry: Entry) -> None:
        """Advance `tail` past `entry`, and detect missing history entries before it."""
        self.has_confirmed_entry |= entry.start < self._confirmed_position.seq <= entry.end
        if entry.end <= self._confirmed_position.seq:
            self._last_history_position = Position(entry.end, entry.tag)
            if entry.start > self.tail:
                self._last_hole_end = self._last_history_position
        self.tail = max(self.tail, entry.end)

    def get_last_hole_end(self) -> Position:
        """Return a known position that follows the last range of numbers for which history has no entry."""
        return (
            self._last_hole_end if self._last_history_position == self._confirmed_position else self._confirmed_position
        )

    def mark_history_lost(self, position: Position) -> None:
        """Extend `lost_history_end` to `position`, but not beyond the confirmed position."""
        if self.lost_history_end.seq < position.seq:
            self.lost_history_end = (
                position if position.seq <= self._confirmed_position.seq else self._confirmed_position
            )
