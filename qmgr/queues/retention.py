"""Keeps history within its age and size limits, and archives and expires the records of the id index."""

import math
from typing import Final

from qmgr.queues.copies import find_waiting_entry
from qmgr.queues.inbound import InboundStores
from qmgr.queues.registry import QueueRegistry
from qmgr.queues.send_subqueue import SendSubqueue
from qmgr.store.index_records import EntryLocation
from qmgr_channels.timers import BackgroundTimer

#: The maximum time between two sweeps, in seconds.
SWEEP_INTERVAL: Final = 5.0
#: A finished batch is archived once it is this many milliseconds old, by when most of its receipts have arrived.
ARCHIVE_DELAY: Final = 5_000
_MAX_ENTRIES_PER_ITERATION: Final = 500
#: A store that is half full does not wait for the next sweep once this many id age buckets have been closed.
_BUCKETS_PER_EARLY_SWEEP: Final = 8
#: While the backlog to send shrinks by this many messages between two steps, archiving waits this many seconds.
_MIN_DRAINED_COUNT: Final = 256
_DRAINING_STEP_DELAY: Final = 0.25
#: The minimum time that a partial transfer is kept, in milliseconds. One chunk on a slow link can outlast `history`.
_MIN_PARTIAL_TRANSFER_TIMEOUT: Final = 3_600_000


class RetentionTask:
    """The background task that deletes what `history` and `history_bytes` no longer cover. Its writes need no sync."""

    def __init__(self, queues: QueueRegistry, inbound_stores: InboundStores) -> None:
        self._queues = queues
        self._store = queues.store
        self._inbound_stores = inbound_stores
        self._sweep_timer = BackgroundTimer(queues.timers, self._run_sweep)
        self._index_timer = BackgroundTimer(queues.timers, self._drop_expired_ids)
        #: The number of closed buckets, and the value of `history`, at the last sweep.
        self._swept_bucket_count = 0
        self._swept_history = queues.config.history
        #: The number of messages that waited to be sent at the last sweep.
        self._swept_depth = self._count_unsent_messages()
        self._sweep_timer.schedule_after(0)

    def run_iteration(self) -> None:
        """Trim history to its budget, and schedule the work that is due. Call this in each loop iteration."""
        db, capacity, index = self._store.db, self._store.capacity, self._store.index
        new_bucket_count = index.id_buckets.closed_count - self._swept_bucket_count
        has_history_changed = self._queues.config.history != self._swept_history
        if has_history_changed or (new_bucket_count >= _BUCKETS_PER_EARLY_SWEEP and self._is_half_full()):
            self._sweep_timer.schedule_after(0)
        if index.dedupe_keys.needs_maintenance:
            self._index_timer.schedule_no_later_than(self._queues.timers.now())
        budget_bytes = self._get_history_budget()
        if self._queues.history_bytes > budget_bytes:
            with db.defer_sync():
                self._trim_history(budget_bytes - budget_bytes // 64)
        if capacity.needs_checkpoints and db.written_bytes == db.checkpointed_bytes:
            # Freed pages become reusable only after further checkpoints, so an idle node must cause them.
            capacity.measure_usage()
            with db.defer_sync():
                db.mark_dirty()

    def _run_sweep(self) -> None:
        store, history_seconds = self._store, self._queues.config.history
        self._swept_history = history_seconds
        now = store.clock.get_running_time()
        cutoff = now - int(history_seconds * 1000)
        # A killed backup leaves its slot in LMDB's reader table, and no page of its snapshot would be reused.
        store.db.clear_stale_readers()
        store.capacity.measure_usage()
        with store.db.defer_sync():
            trimmed_count = 0
            for send_subqueue in self._list_subqueues_with_history():
                max_entries = max(_MAX_ENTRIES_PER_ITERATION - trimmed_count, 0)
                trimmed_count += send_subqueue.trim_history(0, cutoff, max_entries)
            has_more_batches = self._archive_batches(now, now - cutoff)
            self._inbound_stores.discard_stalled_transfers(min(cutoff, now - _MIN_PARTIAL_TRANSFER_TIMEOUT))
        if has_more_batches or trimmed_count:
            self._index_timer.schedule_no_later_than(self._queues.timers.now())
        elif self._index_timer.deadline == math.inf:
            # An idle node does not wake a second time for this.
            self._drop_expired_ids()
        interval = min(SWEEP_INTERVAL, max(history_seconds / 4, 0.1))
        previous_depth, self._swept_depth = self._swept_depth, self._count_unsent_messages()
        if has_more_batches or trimmed_count >= _MAX_ENTRIES_PER_ITERATION:
            # Archiving a batch costs more than sending it, and would halve the speed at which a backlog drains.
            is_draining = previous_depth - self._swept_depth >= _MIN_DRAINED_COUNT
            interval = min(_DRAINING_STEP_DELAY, interval) if is_draining and not self._is_half_full() else 0
        self._sweep_timer.schedule_after(interval)

    def _count_unsent_messages(self) -> int:
        return sum(queue.depth for queue in self._queues.transmission_queues.values())

    def _archive_batches(self, now: int, history_ms: int) -> bool:
        """Do one step of archiving, and return whether there may be more to do."""
        index = self._store.index
        self._swept_bucket_count = index.id_buckets.closed_count
        delay = 0 if self._is_half_full() else min(ARCHIVE_DELAY, history_ms // 8)
        return index.archive_finished_batches(self._has_waiting_messages, now + 1 - delay, history_ms)

    def _drop_expired_ids(self) -> None:
        """Do one step of the index's expiry and merging, and schedule the next if there may be more to do."""
        with self._store.db.defer_sync():
            if self._store.index.drop_expired_batches(int(self._queues.config.history * 1000)):
                self._index_timer.schedule_after(0)
        self._store.capacity.measure_usage()

    def _has_waiting_messages(self, locations: list[EntryLocation]) -> bool:
        return any(find_waiting_entry(self._store, location.subqueue_number, location.end) for location in locations)

    def _is_half_full(self) -> bool:
        return self._store.capacity.free_bytes < self._store.capacity.used_bytes

    def _get_history_budget(self) -> int:
        """Return the bytes that history may take: at most a third of the space that other data leaves."""
        return min(
            self._queues.config.history_bytes, (self._store.capacity.free_bytes + self._queues.history_bytes) // 3
        )

    def _trim_history(self, target_bytes: int) -> None:
        """Trim the total towards `target_bytes`, beginning with the subqueue that has the most history."""
        send_subqueues = self._list_subqueues_with_history()
        send_subqueues.sort(key=lambda send_subqueue: -send_subqueue.send_state.history_bytes)
        trimmed_count = 0
        for send_subqueue in send_subqueues:
            excess_bytes = self._queues.history_bytes - target_bytes
            if excess_bytes <= 0 or trimmed_count >= _MAX_ENTRIES_PER_ITERATION:
                break
            trimmed_count += send_subqueue.trim_history(excess_bytes, 0, _MAX_ENTRIES_PER_ITERATION - trimmed_count)
        self._store.capacity.measure_usage()

    def _list_subqueues_with_history(self) -> list[SendSubqueue]:
        return [
            send_subqueue
            for queue in self._queues.transmission_queues.values()
            for send_subqueue in queue.send_subqueues.values()
            if send_subqueue.send_state.trimmed != send_subqueue.send_state.confirmed
        ]
