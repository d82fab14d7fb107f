"""Groups the ids of unarchived batches by age, and finds those that have finished without examining them all.

A backlog drains roughly in order, so one batch predicts the state of its bucket. A bucket is examined in full only if a
sampled batch has finished. The cost of a sweep is therefore proportional to the finished batches, not to the backlog.
"""

from collections.abc import Callable, Iterator
from itertools import filterfalse
from typing import Final

import msgspec

from qmgr.store.database import UINT64, Database
from qmgr.store.index_records import IdBucket
from qmgr.store.meta import Meta
from qmgr.store.subqueues import encode_record

BUCKET_SIZE: Final = 32
#: Of the buckets that were sampled before, a sweep samples about this many waiting batches.
SAMPLES_PER_SWEEP: Final = 128
_OLDEST_SAMPLES: Final = 4

_decode_bucket: Final = msgspec.msgpack.Decoder(IdBucket).decode
#: Returns those of its batch ids that have no waiting message.
SelectFinished = Callable[[list[bytes]], list[bytes]]


class IdBuckets:
    """The ID age buckets of a store: closed ones in their own tree, and the open one in `Meta`."""

    def __init__(self, db: Database, meta: Meta, allocate_number: Callable[[], int]) -> None:
        self._db = db
        self._meta = meta
        self._allocate_number = allocate_number
        self._table = db.open_table("cohorts")
        #: The number of buckets that were closed in this run.
        self.closed_count = 0
        #: The key of the first bucket that has never been sampled, and the key at which the rotation continues.
        self._unsampled_key = self._rotation_key = b""
        self._rotation_count = 0

    def add_batches(self, batch_ids: list[bytes], now: int) -> None:
        """Add `batch_ids` to the open bucket, and close it each time that it is full. `now` is the running time."""
        meta, start = self._meta, 0
        meta.open_bucket_at = now
        while start < len(batch_ids):
            end = start + max(BUCKET_SIZE - len(meta.open_bucket), 1)
            meta.open_bucket += batch_ids[start:end]
            if len(meta.open_bucket) >= BUCKET_SIZE:
                self._close_bucket()
            start = end

    def clear(self) -> None:
        """Delete every bucket."""
        self._table.clear(b"")
        self._meta.open_bucket = []

    def iter_finished_batches(self, select_finished: SelectFinished, added_before: int) -> Iterator[list[bytes]]:
        """Yield, for each bucket that is visited, the finished batches that were removed from it.

        Only buckets from before the running time `added_before` are visited. The caller may stop after any item.
        """
        if self._meta.open_bucket and self._meta.open_bucket_at < added_before:
            self._close_bucket()
        rotation_end = self._unsampled_key
        bucket_count = self._db.count_rows("cohorts")
        sample_size = max(SAMPLES_PER_SWEEP // max(bucket_count, 1), 1)
        for key, value in self._table.iter_rows(start=self._unsampled_key):
            bucket = _decode_bucket(value)
            if bucket.last_added_at >= added_before:
                break
            self._unsampled_key = key + b"\0"
            yield self._remove_finished_batches(key, bucket, select_finished, sample_size)
        if bucket_count > SAMPLES_PER_SWEEP:
            for _, finished_ids in self._scan_buckets(
                b"", rotation_end, select_finished, sample_size=1, miss_limit=_OLDEST_SAMPLES
            ):
                yield finished_ids
        rotation = self._scan_buckets(self._rotation_key, rotation_end, select_finished, sample_size, SAMPLES_PER_SWEEP)
        for key, finished_ids in rotation:
            self._rotation_key = key + b"\0"
            yield finished_ids
        next_row = self._table.find_first_row(self._rotation_key)
        if next_row is None or next_row[0] >= rotation_end:
            self._rotation_key = b""
            self._rotation_count += 1

    def _scan_buckets(
        self, start: bytes, end: bytes, select_finished: SelectFinished, sample_size: int, miss_limit: int
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        """Visit the buckets between two keys, until `miss_limit` of them had no finished batch in their sample."""
        for key, value in self._table.iter_rows(start=start):
            if key >= end or not miss_limit:
                return
            finished_ids = self._remove_finished_batches(key, _decode_bucket(value), select_finished, sample_size)
            miss_limit -= not finished_ids
            yield key, finished_ids

    def _remove_finished_batches(
        self, key: bytes, bucket: IdBucket, select_finished: SelectFinished, sample_size: int
    ) -> list[bytes]:
        offset = self._rotation_count * sample_size % len(bucket.ids)
        finished_ids = select_finished((bucket.ids[offset:] + bucket.ids[:offset])[:sample_size])
        if not finished_ids:
            return []
        if sample_size < len(bucket.ids) or offset:
            finished_ids = select_finished(bucket.ids)
        waiting_ids = list(filterfalse(set(finished_ids).__contains__, bucket.ids))
        if waiting_ids:
            self._table.put(key, encode_record(IdBucket(bucket.last_added_at, waiting_ids)))
        else:
            self._table.delete(key)
        return finished_ids

    def _close_bucket(self) -> None:
        self._table.put(
            UINT64.pack(self._allocate_number()),
            encode_record(IdBucket(self._meta.open_bucket_at, self._meta.open_bucket)),
        )
        self._meta.open_bucket = []
        self.closed_count += 1
