"""Verifies the id index: it must locate every pending message, and have no invalid location."""

from collections import Counter
from collections.abc import Iterator

from qmgr.api import ids
from qmgr.api.address import RECEIPTS
from qmgr.errors import Corrupt
from qmgr.maintenance.check_context import CheckContext
from qmgr.store.database import UINT64
from qmgr.store.dedupe_keys import MESSAGE_ID_SIZE
from qmgr.store.filter_builder import FILTER_STATE_PREFIX, SHARD_PREFIX
from qmgr.store.hash_filter import HashFilter
from qmgr.store.hash_index import CHUNK_PREFIX, HASH_SIZE, LOG_PREFIX, RUN_PREFIX, split_entries
from qmgr.store.index_archive import BLOCK_NUMBER_SIZE, decompress_columns, list_id_hashes
from qmgr.store.index_records import (
    ArchiveBlock,
    BatchRecord,
    EntryLocation,
    FilterState,
    HashLogRecord,
    HashRun,
    IdBucket,
    Outcome,
)
from qmgr.store.records import Entry, SubqueueState


class IndexCheck:
    """Call `add_entry` for every entry, and then `check_index`."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        #: The subqueue number and end of each pending entry that has not yet been found in the index.
        self._unindexed_entries: set[tuple[int, int]] = set()

    def add_entry(self, number: int, subqueue: SubqueueState, entry: Entry) -> None:
        """Record that the index must locate `entry`, unless it is settled or a receipt."""
        if subqueue.get_waiting_mask(entry) and not (
            subqueue.send_state and subqueue.send_state.destination.queue == RECEIPTS
        ):
            self._unindexed_entries.add((number, entry.end))

    def check_index(self) -> None:
        """Add a finding for each inconsistency between the index and the entries, or within the index."""
        context = self._context
        for batch_id, location in self._iter_locations():
            subqueue = context.subqueues.get(location.subqueue_number)
            entry = (
                context.read_entry(location.subqueue_number, location.end)
                if subqueue and 0 < location.end <= subqueue.tail
                else None
            )
            if entry and entry.envelope.id == batch_id:
                self._unindexed_entries.discard((location.subqueue_number, location.end))
            elif entry or not subqueue or not 0 < location.end <= subqueue.tail:
                context.add_finding(
                    "index", f"The index has an invalid location for {_format_batch(batch_id)}.", subqueue
                )
        for number, end in sorted(self._unindexed_entries):
            entry = context.read_entry(number, end)
            context.add_finding("index", "They are missing from the id index.", context.subqueues[number], entry)
        self._check_archive()
        for _ in self._iter_hash_entries("key_hashes", MESSAGE_ID_SIZE):
            pass

    def _check_archive(self) -> None:
        """For each archive block, compare the sum of its id hashes with that of the hash entries that refer to it."""
        context = self._context
        differences: dict[int, int] = {}
        for key, block in context.iter_records("archive", b"", ArchiveBlock):
            try:
                differences[int.from_bytes(key)] = sum(list_id_hashes(decompress_columns(block)))
            except Corrupt:
                context.add_finding("record", f"The record {key.hex()} in archive cannot be decoded.")
        for entry in self._iter_hash_entries("id_hashes", BLOCK_NUMBER_SIZE):
            number = int.from_bytes(entry[HASH_SIZE:])
            if number in differences:
                differences[number] -= int.from_bytes(entry[:HASH_SIZE])
        for number, difference in differences.items():
            if difference:
                context.add_finding("index", f"The id hashes do not match the batches in archive block {number}.")

    def _iter_hash_entries(self, tree: str, value_size: int) -> Iterator[bytes]:
        """Yield the entries of a hash index, and report a run that is out of order or has the wrong size."""
        context, entry_size = self._context, HASH_SIZE + value_size
        for _, record in context.iter_records(tree, LOG_PREFIX, HashLogRecord):
            yield from split_entries(record.entries, entry_size)
        runs = dict(context.iter_records(tree, RUN_PREFIX, HashRun))
        missing_counts = Counter({key: run.entry_count for key, run in runs.items()})
        saved_sequence, saved_filter = self._read_filter(tree)
        for key, chunk in context.iter_rows(tree, CHUNK_PREFIX):
            entries = split_entries(chunk, entry_size)
            if entries != sorted(entries) or entries[-1:] != [key[UINT64.size :]]:
                context.add_finding("index", f"The chunk {key.hex()} in {tree} is out of order.")
            run = runs.get(key[: UINT64.size])
            if saved_sequence and run and run.sequence <= saved_sequence:
                hashes = [int.from_bytes(entry[:HASH_SIZE]) for entry in entries]
                if saved_filter.select_possible(hashes) != hashes:
                    context.add_finding("index", f"The Bloom filter in {tree} lacks hashes of the chunk {key.hex()}.")
            missing_counts[key[: UINT64.size]] -= len(entries)
            yield from entries
        for key, missing_count in missing_counts.items():
            if missing_count:
                context.add_finding(
                    "index", f"Run {int.from_bytes(key)} in {tree} does not match its stored entry count."
                )

    def _read_filter(self, tree: str) -> tuple[int, HashFilter]:
        """Return the `FilterState.saved_sequence` of a hash index, and its stored filter."""
        saved_filter = HashFilter()
        for key, data in self._context.iter_rows(tree, SHARD_PREFIX):
            saved_filter.load_shard(int.from_bytes(key), data)
        states = self._context.iter_records(tree, FILTER_STATE_PREFIX, FilterState)
        return max((state.saved_sequence for _, state in states), default=0), saved_filter

    def _iter_locations(self) -> Iterator[tuple[bytes, EntryLocation]]:
        context = self._context
        bucketed_ids = set(context.snapshot.meta.open_bucket)
        for _, bucket in context.iter_records("cohorts", b"", IdBucket):
            bucketed_ids.update(bucket.ids)
        for batch_id, record in context.iter_records("ids", b"", BatchRecord):
            if batch_id not in bucketed_ids:
                context.add_finding(
                    "index", f"The record of {_format_batch(batch_id)} is in no age bucket, so it would never expire."
                )
            yield from ((batch_id, location) for location in record.locations)
        for key, outcome in context.iter_records("outcomes", b"", Outcome):
            if outcome.location and context.snapshot.get("ids", key[:16]) is not None:
                yield key[:16], outcome.location


def _format_batch(batch_id: bytes) -> str:
    return f"the batch {ids.format_message_id(batch_id, 0)}"
