"""Keeps the `HashFilter` of a hash index complete, correctly sized, and quick to load.

Three sweeps go through the filter's shards in bounded steps. The filter stays valid between steps, so they need no
second copy of it, and runs may be flushed and merged meanwhile.

- A *rebuild* replaces each shard with the hashes that the runs have in its range. It drops expired hashes, and resizes.
- A *save* writes each shard to the store as a snapshot.
- A *load*, after a start, reads the snapshot and adds the runs that have newer entries.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Final

import msgspec

from qmgr.store.database import UINT64, Database
from qmgr.store.hash_filter import HASHES_PER_WORD, SHARD_COUNT, SHARD_SHIFT, HashFilter, compute_word_count
from qmgr.store.index_records import FilterState, HashRun
from qmgr.store.subqueues import encode_record

FILTER_STATE_PREFIX: Final = b"s"
SHARD_PREFIX: Final = b"f"
_MIN_CAPACITY: Final = 32768
_HASHES_PER_STEP: Final = 32768
_STORED_SHARDS_PER_STEP: Final = 32
#: A snapshot is saved once a load would have to add this many entries, and also one in `_UNSAVED_DIVISOR` of all.
_MIN_UNSAVED_ENTRIES: Final = 1 << 18
_UNSAVED_DIVISOR: Final = 8
#: A range of shards with this many times the expected entries stays saturated, which bounds the cost of a step.
_MAX_SKEW: Final = 4

#: Takes run numbers, the lowest and highest hash, and a maximum count. Returns at least the hashes that those runs
#: have in that range, or None if there are more than the maximum.
HashReader = Callable[[list[int], int, int, int], list[int] | None]


class FilterBuilder:
    """Maintains `filter` for `runs`, which the caller updates in place. Its rows are stored in `tree`."""

    def __init__(self, db: Database, tree: str, runs: dict[int, HashRun], read_hashes: HashReader) -> None:
        self._state_table = db.open_table(tree, FILTER_STATE_PREFIX)
        self._shard_table = db.open_table(tree, SHARD_PREFIX)
        self._runs = runs
        self._read_hashes = read_hashes
        value = self._state_table.get(b"")
        self._state = msgspec.msgpack.decode(value, type=FilterState) if value else FilterState()
        self.filter = HashFilter(is_empty=not runs)
        self._sweep: Iterator[bool] | None = None
        if runs:
            self._sweep = self._load_shards() if self._state.saved_sequence else self._rebuild_shards()

    def add_run_hashes(self, hashes: list[int]) -> int:
        """Add the hashes of a new run to the filter, and return that run's `HashRun.sequence`."""
        if not self._runs:
            self._state.capacity = _MIN_CAPACITY
            self._state.full_sequence = self._state.sequence + _MIN_CAPACITY
            for index in range(SHARD_COUNT):
                self.filter.reset_shard(index, compute_word_count(_MIN_CAPACITY))
        self.filter.add_hashes(hashes)
        self._state.sequence += len(hashes)
        self._save_state()
        return self._state.sequence

    def run_step(self) -> bool:
        """Do one step of the sweep that is due, and return whether there was any."""
        self._sweep = self._sweep or self._start_sweep()
        if self._sweep is None:
            return False
        if not next(self._sweep, False):
            self._sweep = None
        return True

    def _start_sweep(self) -> Iterator[bool] | None:
        state, entry_count = self._state, self._count_entries(self._runs)
        is_oversized = state.capacity > 4 * max(2 * entry_count, _MIN_CAPACITY)
        if state.sequence > state.full_sequence or is_oversized or (state.sequence and not self._runs):
            return self._rebuild_shards()
        unsaved_count = self._count_entries(self._list_unsaved_runs())
        if unsaved_count > max(entry_count // _UNSAVED_DIVISOR, _MIN_UNSAVED_ENTRIES):
            return self._save_shards()
        return None

    def _rebuild_shards(self) -> Iterator[bool]:
        state, entry_count = self._state, self._count_entries(self._runs)
        if not self._runs:
            state.sequence = 0
        state.capacity = max(2 * entry_count, _MIN_CAPACITY)
        word_count = compute_word_count(state.capacity)
        # A filter of the maximum size exceeds its capacity, and is rebuilt only to drop expired hashes.
        free_count = max(word_count * SHARD_COUNT * HASHES_PER_WORD - entry_count, entry_count // 4)
        state.full_sequence, state.saved_sequence = state.sequence + free_count, 0
        self._save_state()
        while keys := [key for key, _ in islice(self._shard_table.iter_items(), _STORED_SHARDS_PER_STEP)]:
            for key in keys:
                self._shard_table.delete(key)
            yield True
        start = 0
        while start < SHARD_COUNT:
            shards = self._select_shards(start, self._runs, SHARD_COUNT)
            for index in shards:
                self.filter.reset_shard(index, word_count)
            self._add_runs(shards, list(self._runs))
            start = shards.stop
            yield start < SHARD_COUNT

    def _load_shards(self) -> Iterator[bool]:
        start = 0
        while start < SHARD_COUNT:
            numbers = self._list_unsaved_runs()
            shards = self._select_shards(start, numbers, _STORED_SHARDS_PER_STEP)
            for index in shards:
                data = self._shard_table.get(UINT64.pack(index))
                if data:
                    self.filter.load_shard(index, data)
                else:
                    self._state.full_sequence = 0
            self._add_runs(shards, numbers)
            start = shards.stop
            yield start < SHARD_COUNT

    def _save_shards(self) -> Iterator[bool]:
        # Each row covers at least the entries up to this sequence number. Until all do, the previous one applies.
        sequence = self._state.sequence
        for index in range(SHARD_COUNT):
            if index and index % _STORED_SHARDS_PER_STEP == 0:
                yield True
            self._shard_table.put(UINT64.pack(index), self.filter.encode_shard(index))
        self._state.saved_sequence = sequence
        self._save_state()

    def _select_shards(self, start: int, numbers: Iterable[int], max_count: int) -> range:
        """Return the shards from `start` on in which the runs `numbers` have about `_HASHES_PER_STEP` entries."""
        count = _HASHES_PER_STEP * SHARD_COUNT // max(self._count_entries(numbers), 1)
        return range(start, min(start + min(max(count, 1), max_count), SHARD_COUNT))

    def _add_runs(self, shards: range, numbers: list[int]) -> None:
        max_count = _MAX_SKEW * max(self._count_entries(numbers) // SHARD_COUNT, _HASHES_PER_STEP)
        hashes = self._read_hashes(numbers, shards.start << SHARD_SHIFT, (shards.stop << SHARD_SHIFT) - 1, max_count)
        if hashes is None:
            for index in shards:
                self.filter.saturate_shard(index)
        else:
            self.filter.add_hashes(hashes)

    def _list_unsaved_runs(self) -> list[int]:
        return [number for number, run in self._runs.items() if run.sequence > self._state.saved_sequence]

    def _count_entries(self, numbers: Iterable[int]) -> int:
        return sum(self._runs[number].entry_count for number in numbers)

    def _save_state(self) -> None:
        if self._state.sequence:
            self._state_table.put(b"", encode_record(self._state))
        else:
            self._state_table.delete(b"")
