"""Replaces a batch's blob with a reduced copy once only a few retried, failed or scheduled messages need it.

Moving messages to another subqueue copies no content: the new entry shares the blob. Without compaction, one failed
message would keep its whole batch on disk. A request to examine a blob commits with the change that caused it, and
runs after a delay, so that it covers all the settlements of one delivery.
"""

from typing import Final

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from qmgr.errors import Corrupt
from qmgr.queues.copies import iter_waiting_entries
from qmgr.store.key_value import KeyValueTable
from qmgr.store.records import COMPACTED_KINDS, Entry
from qmgr.store.store import Store
from qmgr.store.subqueues import Subqueue
from qmgr_channels.timers import BackgroundTimer, Timers

#: Seconds from a request to its execution, and between attempts while the store is full.
COMPACTION_DELAY: Final = 1.0
#: Seconds of delay for each entry that was examined, which limits compaction to a small part of the CPU time.
_DELAY_PER_ENTRY: Final = 0.0001
#: Entries examined in one loop iteration.
_MAX_ENTRIES_PER_ITERATION: Final = 64


class CompactionRequest(msgspec.Struct, frozen=True, array_like=True):
    """A stored request to examine one blob on behalf of one local queue."""

    queue: str
    batch_id: bytes
    blob: int

    @property
    def row_key(self) -> str:
        """The key under which the request is stored."""
        return f"{self.blob} {xxh3_64_hexdigest(self.queue.encode())}"


class BlobCompactor:
    """The background task that executes compaction requests."""

    def __init__(self, store: Store, timers: Timers) -> None:
        self._store = store
        self._now = timers.now
        self._requests = KeyValueTable(store.db, "compaction", CompactionRequest)
        #: When each request is due, in ascending order.
        self._due_times = dict.fromkeys(self._requests.read_all().values(), self._now())
        self._timer = BackgroundTimer(timers, self._execute_due_requests)
        self._timer.schedule_after(0)

    def request_compaction(self, queue_name: str, entry: Entry) -> None:
        """Schedule compaction of the blob of `entry`, if the entries of `queue_name` need at most half of it."""
        request = CompactionRequest(queue_name, entry.envelope.id, entry.blob)
        if request not in self._due_times:
            self._requests.put(request.row_key, request)
            self._due_times[request] = self._now() + COMPACTION_DELAY
            self._timer.schedule_no_later_than(self._due_times[request])

    def _execute_due_requests(self) -> None:
        now, entry_count = self._now(), 0
        while self._due_times:
            request, due_time = next(iter(self._due_times.items()))
            if due_time > now or entry_count >= _MAX_ENTRIES_PER_ITERATION:
                self._timer.schedule_at(max(due_time, now + entry_count * _DELAY_PER_ENTRY))
                return
            referrers = [
                (subqueue, entry)
                for subqueue, entry, _ in iter_waiting_entries(self._store, request.batch_id)
                if entry.blob == request.blob
                and subqueue.state.queue == request.queue
                and not subqueue.state.send_state
            ]
            entry_count += len(referrers) + 1
            del self._due_times[request]
            with self._store.db.defer_sync():
                if self._compact_blob(referrers):
                    self._requests.delete(request.row_key)
                else:
                    self._due_times[request] = now + COMPACTION_DELAY

    def _compact_blob(self, referrers: list[tuple[Subqueue, Entry]]) -> bool:
        """Return False if the store has no space for the reduced copy yet."""
        # While the original entry exists, it needs the blob. Its removal makes a new request.
        if not referrers or any(subqueue.state.kind not in COMPACTED_KINDS for subqueue, _ in referrers):
            return True
        store, first_entry = self._store, referrers[0][1]
        live_mask = 0
        for _, entry in referrers:
            live_mask |= entry.live_mask
        try:
            content = store.read_segment(first_entry).select_messages(live_mask).encode()
        except Corrupt:
            # Delivery reports the corruption.
            return True
        if 2 * len(content) > first_entry.envelope.segment_size:
            return True
        if not store.capacity.has_file_space(len(content)):
            return False
        reduced_entry = replace(first_entry)
        store.write_reduced_copy(reduced_entry, content)
        store.blobs.adjust_refcount(reduced_entry.blob, len(referrers) - 1)
        checksum = reduced_entry.envelope.reduced_checksum
        for subqueue, entry in referrers:
            subqueue.state.backlog_bytes -= entry.backlog_bytes
            store.blobs.release_reference(entry.blob)
            entry.blob = reduced_entry.blob
            entry.envelope = replace(entry.envelope, segment_size=len(content), reduced_checksum=checksum)
            if len(referrers) == 1:
                entry.shared_bytes = 0
            subqueue.state.backlog_bytes += entry.backlog_bytes
            subqueue.save_entry(entry)
            subqueue.mark_dirty()
        return True
