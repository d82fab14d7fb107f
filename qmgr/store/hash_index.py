"""A persistent multimap from 64-bit hashes to fixed-size values, which is only ever written sequentially.

It is a log-structured merge tree inside one LMDB tree. An *entry* is a big-endian hash followed by its value.

- New entries are appended to a log, and held in a dictionary until there are enough for a run.
- A *run* is a sorted sequence of entries, stored in chunks of one page. A chunk's key ends with its last entry.
- Runs of one time bucket are merged in steps. A step moves the lowest entries from the inputs to the output, so every
  commit sees each entry in some run, and a merge needs no extra space.
  Several merges may be in progress. The smallest runs first, so that new runs do not accumulate during a long one.
- A run expires as a whole, by the time of its newest entry.
- A `HashFilter` covers the runs. `filter_builder` explains how it is loaded and rebuilt.

A value that a lookup returns is a candidate: the caller compares the record that it refers to.
"""

import operator
import re
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from typing import Final

import msgspec

from qmgr.store.database import UINT64, Database
from qmgr.store.filter_builder import FilterBuilder
from qmgr.store.index_records import HashLogRecord, HashRun
from qmgr.store.subqueues import encode_record

HASH_SIZE: Final = 8
LOG_PREFIX: Final = b"l"
RUN_PREFIX: Final = b"r"
CHUNK_PREFIX: Final = b"c"
#: With LMDB's page header and the row's checksum, a chunk fits one page of 4 KiB.
_CHUNK_BYTES: Final = 4064
#: The log becomes a run at once at either maximum, and in the background from the minimum.
_MAX_LOG_ENTRIES: Final = 16384
_MAX_LOG_ROWS: Final = 2048
_MIN_RUN_ENTRIES: Final = 512
#: The retention period is divided into this many time buckets.
_BUCKET_COUNT: Final = 8
_MERGE_FAN_IN: Final = 8
_CHUNKS_PER_STEP: Final = 48
#: Each entry of an expired run costs a lookup.
_FILTERED_CHUNKS_PER_STEP: Final = 8
#: A merge step grows by `_CHUNKS_PER_STEP` for each this many runs, so that merging keeps up with insertion.
_RUNS_PER_STEP_INCREASE: Final = 24
_MAX_STEP_MULTIPLE: Final = 4

#: Receives entries of an expired run, and returns those that must be retained.
EntryFilter = Callable[[list[bytes]], list[bytes]]


@cache
def _compile_entry_pattern(entry_size: int) -> re.Pattern[bytes]:
    return re.compile(b"(?s).{1,%d}" % entry_size)


def split_entries(data: bytes, entry_size: int) -> list[bytes]:
    """Split `data` into entries of `entry_size` bytes."""
    return _compile_entry_pattern(entry_size).findall(data)


def _sort_distinct(entries: list[bytes]) -> list[bytes]:
    entries.sort()
    # Comparing neighbours costs less than hashing, and duplicates are rare.
    return list(dict.fromkeys(entries)) if any(map(operator.eq, entries, islice(entries, 1, None))) else entries


class HashIndex:
    """The multimap that is stored in `tree`. Each value has exactly `value_size` bytes."""

    def __init__(self, db: Database, tree: str, value_size: int) -> None:
        self._db = db
        self._tree = tree
        self._rows = db.open_table(tree)
        self._log = db.open_table(tree, LOG_PREFIX)
        self._run_table = db.open_table(tree, RUN_PREFIX)
        self._chunks = db.open_table(tree, CHUNK_PREFIX)
        self._entry_size = HASH_SIZE + value_size
        self._entry_format = struct.Struct(f">Q{value_size}x")
        self._chunk_capacity = _CHUNK_BYTES // self._entry_size
        self._runs: dict[int, HashRun] = {}
        #: The log's entries, concatenated by hash, and the running time of each of its rows.
        self._log_entries: dict[int, bytes] = {}
        self._log_times: list[int] = []
        self._filter_builder: FilterBuilder | None = None
        #: `add` has written a run since the last maintenance step, so the filter may be full and a merge due.
        self.needs_maintenance = False

    def add(self, hashes: Sequence[int], values: Sequence[bytes], now: int) -> None:
        """Add an entry for each of `hashes`, with the value at the same index. `now` is the running time."""
        self._ensure_loaded()
        entries = list(map(operator.add, map(UINT64.pack, hashes), values))
        self._log.put(UINT64.pack(len(self._log_times)), encode_record(HashLogRecord(now, b"".join(entries))))
        self._cache_log_entries(hashes, entries, now)
        if len(self._log_entries) >= _MAX_LOG_ENTRIES or len(self._log_times) >= _MAX_LOG_ROWS:
            self._flush_log()
            self.needs_maintenance = True

    def select_possible(self, hashes: Sequence[int]) -> set[int]:
        """Return those of `hashes` that may have an entry. This reads nothing from the disk."""
        hash_filter = self._ensure_loaded().filter
        return {*hash_filter.select_possible(hashes), *filter(self._log_entries.__contains__, hashes)}

    def iter_values(self, hash_value: int) -> Iterator[bytes]:
        """Yield the values of the entries with this hash, in no defined order."""
        hash_filter = self._ensure_loaded().filter
        log_entries = self._log_entries.get(hash_value)
        if log_entries:
            yield from self._find_values(log_entries, UINT64.pack(hash_value))
        if hash_filter.select_possible((hash_value,)):
            yield from self._search_runs(UINT64.pack(hash_value))

    def iter_values_by_prefix(self, prefix: bytes) -> Iterator[bytes]:
        """Yield the values of the entries whose hash begins with `prefix`. This searches every run."""
        self._ensure_loaded()
        yield from self._find_values(b"".join(self._log_entries.values()), prefix)
        yield from self._search_runs(prefix)

    def run_maintenance_step(self, now: int, expired_before: int, retain: EntryFilter | None = None) -> bool:
        """Do a bounded amount of flushing, merging and expiry. Returns whether to call again at once.

        Entries that were added before the running time `expired_before` are deleted, unless `retain` returns them.
        """
        has_filter_work = self._ensure_loaded().run_step()
        self.needs_maintenance = False
        bucket_span = max((now - expired_before) // _BUCKET_COUNT, 1)
        self._start_merge(now, expired_before, bucket_span)
        inputs = self._select_smallest_merge()
        if inputs:
            self._run_merge_step(inputs, now, retain)
            return True
        # The log is flushed last. Under a steady load it is always due, and would otherwise prevent every merge.
        if self._log_times and (len(self._log_entries) >= _MIN_RUN_ENTRIES or self._log_times[0] < now - bucket_span):
            self._flush_log()
            return self._start_merge(now, expired_before, bucket_span) or has_filter_work
        return has_filter_work

    def clear(self) -> None:
        """Delete every entry."""
        self._rows.clear(b"")
        self._filter_builder = None

    def _ensure_loaded(self) -> FilterBuilder:
        """Read the run list and the log at first use, so that a store with damaged rows opens for its repair."""
        if self._filter_builder:
            return self._filter_builder
        rows = self._run_table.items()
        self._runs = {int.from_bytes(key): msgspec.msgpack.decode(value, type=HashRun) for key, value in rows}
        self._log_entries, self._log_times = {}, []
        for _, value in self._log.items():
            record = msgspec.msgpack.decode(value, type=HashLogRecord)
            entries = split_entries(record.entries, self._entry_size)
            self._cache_log_entries(self._extract_hashes(record.entries), entries, record.added_at)
        self._filter_builder = FilterBuilder(self._db, self._tree, self._runs, self._read_hashes)
        return self._filter_builder

    def _cache_log_entries(self, hashes: Sequence[int], entries: list[bytes], now: int) -> None:
        log_entries = self._log_entries
        for hash_value, entry in zip(hashes, entries, strict=True):
            log_entries[hash_value] = log_entries.get(hash_value, b"") + entry
        self._log_times.append(now)

    def _extract_hashes(self, data: bytes) -> list[int]:
        return list(chain.from_iterable(self._entry_format.iter_unpack(data)))

    def _find_values(self, data: bytes, prefix: bytes) -> Iterator[bytes]:
        offset = data.find(prefix)
        while 0 <= offset < len(data):
            if offset % self._entry_size == 0:
                yield data[offset + HASH_SIZE : offset + self._entry_size]
            offset = data.find(prefix, offset + 1)

    def _search_runs(self, prefix: bytes) -> Iterator[bytes]:
        for number in reversed(self._runs):
            start_key = UINT64.pack(number) + prefix
            row = self._chunks.find_first_row(start_key, check_previous=False)
            # If the chunk begins before `prefix`, damage cannot have hidden an earlier match.
            if not (row and row[0].startswith(start_key[: UINT64.size]) and row[1] < prefix):
                row = self._chunks.find_first_row(start_key)
            while row and row[0].startswith(start_key[: UINT64.size]):
                if prefix in row[1]:
                    yield from self._find_values(row[1], prefix)
                row = self._chunks.find_first_row(row[0] + b"\0") if row[0].startswith(start_key) else None

    def _read_hashes(self, numbers: list[int], min_hash: int, max_hash: int, max_count: int) -> list[int] | None:
        """See `filter_builder.HashReader`."""
        chunks: list[bytes] = []
        max_chunk_count = max_count // self._chunk_capacity + 2 * len(numbers)
        for number in numbers:
            run_key = UINT64.pack(number)
            for key, chunk in self._chunks.iter_items(run_key, run_key + UINT64.pack(min_hash)):
                chunks.append(chunk)
                if len(chunks) > max_chunk_count:
                    return None
                if UINT64.unpack_from(key, UINT64.size)[0] > max_hash:
                    break
        return self._extract_hashes(b"".join(chunks))

    def _flush_log(self) -> None:
        entries = list(self._log_entries.values())
        if sum(map(len, entries)) == len(entries) * self._entry_size:
            # No hash has a second entry, so there is nothing to split or to deduplicate.
            entries.sort()
        else:
            entries = _sort_distinct(split_entries(b"".join(entries), self._entry_size))
        sequence = self._ensure_loaded().add_run_hashes(list(self._log_entries))
        self._append_entries(self._create_run(max(self._log_times), sequence), entries)
        for index in range(len(self._log_times)):
            self._log.delete(UINT64.pack(index))
        self._log_entries, self._log_times = {}, []

    def _create_run(self, newest_at: int, sequence: int) -> int:
        number = max(self._runs, default=0) + 1
        self._runs[number] = HashRun(newest_at, sequence=sequence)
        return number

    def _save_run(self, number: int) -> None:
        self._run_table.put(UINT64.pack(number), encode_record(self._runs[number]))

    def _delete_run(self, number: int) -> None:
        del self._runs[number]
        self._run_table.delete(UINT64.pack(number))

    def _append_entries(self, number: int, entries: list[bytes]) -> None:
        for start in range(0, len(entries), self._chunk_capacity):
            chunk = entries[start : start + self._chunk_capacity]
            self._chunks.put(UINT64.pack(number) + chunk[-1], b"".join(chunk))
        self._runs[number].entry_count += len(entries)
        self._save_run(number)

    def _start_merge(self, now: int, expired_before: int, bucket_span: int) -> bool:
        """Start a merge of runs that are in no other merge, and return whether one was due."""
        outputs = {run.merges_into for run in self._runs.values()}
        idle_runs = {number: run for number, run in self._runs.items() if not run.merges_into and number not in outputs}
        expired_numbers = [number for number, run in idle_runs.items() if run.newest_at < expired_before]
        inputs = (expired_numbers or self._select_merge_inputs(idle_runs, now, bucket_span))[: 2 * _MERGE_FAN_IN]
        if not inputs:
            return False
        runs = [self._runs[number] for number in inputs]
        output = self._create_run(max(run.newest_at for run in runs), max(run.sequence for run in runs))
        self._runs[output].is_filtered = bool(expired_numbers)
        self._save_run(output)
        for number in inputs:
            self._runs[number].merges_into = output
            self._save_run(number)
        return True

    def _select_smallest_merge(self) -> list[int]:
        """Return the inputs of the merge that has the fewest entries left, or an empty list if none is in progress."""
        merges: dict[int, list[int]] = {}
        for number, run in self._runs.items():
            if run.merges_into:
                merges.setdefault(run.merges_into, []).append(number)
        return min(
            merges.values(), key=lambda inputs: sum(self._runs[number].entry_count for number in inputs), default=[]
        )

    def _select_merge_inputs(self, runs: dict[int, HashRun], now: int, bucket_span: int) -> list[int]:
        """Return all `runs` of a past time bucket, or enough of similar size in the current one."""
        groups: dict[tuple[int, int], list[int]] = {}
        for number, run in runs.items():
            bucket = run.newest_at // bucket_span
            size_tier = 0 if bucket < now // bucket_span else 1 + run.entry_count.bit_length() // 3
            groups.setdefault((size_tier, bucket), []).append(number)
        for (size_tier, _), numbers in sorted(groups.items()):
            if len(numbers) >= (_MERGE_FAN_IN if size_tier else 2):
                return numbers
        return []

    def _run_merge_step(self, inputs: list[int], now: int, retain: EntryFilter | None) -> None:
        output = self._runs[inputs[0]].merges_into
        run = self._runs[output]
        entries = self._pop_lowest_entries(inputs, _FILTERED_CHUNKS_PER_STEP if run.is_filtered else _CHUNKS_PER_STEP)
        if run.is_filtered:
            entries = retain(entries) if retain else []
            # The more entries are retained, the later they are examined again: by a millisecond each.
            run.newest_at = now + run.entry_count + len(entries)
        self._append_entries(output, entries)
        if not run.entry_count and not any(number in self._runs for number in inputs):
            self._delete_run(output)

    def _pop_lowest_entries(self, inputs: list[int], chunk_count: int) -> list[bytes]:
        """Remove the lowest entries from the runs `inputs`, and return them in order. An emptied run is deleted."""
        step_multiple = min(1 + len(self._runs) // _RUNS_PER_STEP_INCREASE, _MAX_STEP_MULTIPLE)
        row_limit = max(step_multiple * chunk_count // len(inputs), 1)
        rows_by_run = {
            number: list(islice(self._chunks.iter_items(UINT64.pack(number)), row_limit)) for number in inputs
        }
        data = b"".join(chunk for rows in rows_by_run.values() for _, chunk in rows)
        entries = _sort_distinct(split_entries(data, self._entry_size))
        # Beyond the lowest of these, a chunk that was not loaded may hold a lower entry.
        bounds = [rows[-1][0][UINT64.size :] for rows in rows_by_run.values() if len(rows) == row_limit]
        if bounds:
            count = bisect_right(entries, min(bounds))
            del entries[count - count % self._chunk_capacity or count :]
        for number, rows in rows_by_run.items():
            self._remove_entries_up_to(number, rows, entries[-1])
        return entries

    def _remove_entries_up_to(self, number: int, rows: list[tuple[bytes, bytes]], last_entry: bytes) -> None:
        run = self._runs[number]
        for key, chunk in rows:
            if key[UINT64.size :] <= last_entry:
                self._chunks.delete(key)
                run.entry_count -= len(chunk) // self._entry_size
                continue
            count = bisect_right(split_entries(chunk, self._entry_size), last_entry)
            if count:
                self._chunks.put(key, chunk[count * self._entry_size :])
                run.entry_count -= count
            break
        if run.entry_count:
            self._save_run(number)
        else:
            self._delete_run(number)
