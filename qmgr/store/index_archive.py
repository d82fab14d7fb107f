"""Stores the records and outcomes of finished batches in compressed blocks, which expire in time order.

A batch may be in several blocks. Its newest record applies and its outcomes accumulate, so a late receipt adds one
item and rewrites nothing.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress
from typing import Final, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from qmgr.errors import Corrupt
from qmgr.store.database import UINT64, Database
from qmgr.store.hash_index import HashIndex
from qmgr.store.index_records import ArchiveBlock, ArchiveColumns, BatchRecord, decode_batch_record
from qmgr.store.subqueues import encode_record

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_NUMBER_SIZE: Final = 6
#: A block is closed once its items have this many bytes before compression.
BLOCK_BYTES: Final = 96 << 10
#: A block is also closed once it has been open for the retention period divided by this.
_BLOCKS_PER_PERIOD: Final = 64
#: The lowest bit of an id's hash indicates whether the block has its record, or only outcomes.
_HAS_RECORD_BIT: Final = 1

_decode_block: Final = msgspec.msgpack.Decoder(ArchiveBlock).decode
_decode_columns: Final = msgspec.msgpack.Decoder(ArchiveColumns).decode


class ArchiveItem(NamedTuple):
    """The rows of one batch that are archived together."""

    batch_id: bytes
    #: The encoded `BatchRecord`. Empty if the item only adds outcomes.
    record: bytes
    outcomes: list[bytes]

    @property
    def size_bytes(self) -> int:
        """The approximate size of the item before compression."""
        return len(self.batch_id) + len(self.record) + sum(map(len, self.outcomes))


def decompress_columns(block: ArchiveBlock) -> ArchiveColumns:
    """Return the items of `block`. Raises `Corrupt` if they cannot be decoded."""
    try:
        return _decode_columns(zstd.decompress(block.compressed))
    except (zstd.ZstdError, msgspec.DecodeError) as error:
        raise Corrupt(f"A block of the id index cannot be decoded ({error}).") from None


def list_id_hashes(columns: ArchiveColumns) -> list[int]:
    """Return the distinct hashes that must map to a block with these columns."""
    pairs = zip(columns.batches, columns.records, strict=True)
    return list(dict.fromkeys(_hash_id(batch_id, has_record=bool(record)) for batch_id, record in pairs))


def _hash_id(batch_id: bytes, *, has_record: bool) -> int:
    return xxh3_64_intdigest(batch_id) & ~_HAS_RECORD_BIT | has_record


class Archive:
    """The archived part of the id index, with a hash index from batch ids to block numbers."""

    def __init__(self, db: Database) -> None:
        self._blocks = db.open_table("archive")
        self._id_hashes = HashIndex(db, "id_hashes", BLOCK_NUMBER_SIZE)
        #: By contributor: the number of archived records, dedupe keys and locations, as a measure of its space.
        self._usage = db.open_table("notes", b"\0weights\0")
        self._read_columns = lru_cache(maxsize=8)(self._load_columns)
        #: The number of the block that still accepts items, or 0. Each run opens a new one.
        self._open_number = 0

    def find_record(self, batch_id: bytes) -> BatchRecord | None:
        """Return the newest archived record of `batch_id`."""
        numbers = [*self._id_hashes.iter_values(_hash_id(batch_id, has_record=True))]
        if not numbers:
            return None
        records = [item.record for item in self._iter_items(batch_id, numbers) if item.record]
        return decode_batch_record(records[-1]) if records else None

    def select_possible_ids(self, batch_ids: Sequence[bytes]) -> list[bytes]:
        """Return those of `batch_ids` that may have an archived record. This reads nothing from the disk."""
        hashes = [xxh3_64_intdigest(batch_id) | _HAS_RECORD_BIT for batch_id in batch_ids]
        possible_hashes = self._id_hashes.select_possible(hashes)
        return list(compress(batch_ids, map(possible_hashes.__contains__, hashes))) if possible_hashes else []

    def find_outcomes(self, batch_id: bytes) -> list[bytes]:
        """Return the encoded archived outcomes of `batch_id`."""
        hash_value = _hash_id(batch_id, has_record=False)
        numbers = [*self._id_hashes.iter_values(hash_value), *self._id_hashes.iter_values(hash_value | _HAS_RECORD_BIT)]
        return [outcome for item in self._iter_items(batch_id, numbers) for outcome in item.outcomes]

    def append_items(self, items: list[ArchiveItem], new_number: int, now: int, retention_period: int) -> None:
        """Add `items` to the open block, or else to a new one that is numbered `new_number`.

        `now` is the running time, and `retention_period` is in milliseconds.
        """
        value = self._blocks.get(UINT64.pack(self._open_number))
        block = _decode_block(value) if value else None
        if block and block.size_bytes < BLOCK_BYTES and now - block.first_at <= retention_period // _BLOCKS_PER_PERIOD:
            columns = decompress_columns(block)
        else:
            self._open_number = new_number
            block = ArchiveBlock(first_at=now, last_at=now, size_bytes=0, compressed=b"")
            columns = ArchiveColumns([], [], [])
        known_hashes = set(list_id_hashes(columns))
        for item in items:
            columns.batches.append(item.batch_id)
            columns.records.append(item.record)
            columns.outcomes.append(item.outcomes)
        encoded_columns = encode_record(columns)
        block = ArchiveBlock(block.first_at, now, len(encoded_columns), zstd.compress(encoded_columns, 3))
        self._blocks.put(UINT64.pack(self._open_number), encode_record(block))
        self._read_columns.cache_clear()
        new_hashes = [id_hash for id_hash in list_id_hashes(columns) if id_hash not in known_hashes]
        self._add_id_hashes(self._open_number, new_hashes, now)
        self._adjust_usage([decode_batch_record(item.record) for item in items if item.record], 1)

    def drop_oldest_block(self, expired_before: int) -> tuple[int, list[tuple[bytes, BatchRecord]]] | None:
        """Delete the oldest block if it has expired. Returns the running time of its last item, and its records."""
        row = self._blocks.find_first_row(b"")
        if row is None:
            return None
        block = _decode_block(row[1])
        if block.last_at >= expired_before:
            return None
        records = _decode_records(decompress_columns(block))
        self._blocks.delete(row[0])
        self._read_columns.cache_clear()
        self._adjust_usage([record for _, record in records], -1)
        return block.last_at, records

    def maintain_id_hashes(self, now: int, expired_before: int) -> bool:
        """See `HashIndex.run_maintenance_step`. A hash is retained for as long as its block exists."""
        row = self._blocks.find_first_row(b"")
        if row:
            expired_before = min(expired_before, _decode_block(row[1]).first_at)
        return self._id_hashes.run_maintenance_step(now, expired_before)

    def get_usage_fraction(self, contributor: str) -> float:
        """Return the fraction of the archive that the batches of `contributor` take."""
        usage = self.get_usage_by_contributor()
        return usage.get(contributor, 0) / max(sum(usage.values()), 1)

    def get_usage_by_contributor(self) -> dict[str, int]:
        """Return, by contributor, a number that is proportional to the space of its archived batches."""
        return {key.decode(): int.from_bytes(value) for key, value in self._usage.items()}

    def iter_records(self) -> Iterator[tuple[bytes, BatchRecord]]:
        """Yield every archived record with its batch id, the oldest first."""
        for _, value in self._blocks.iter_rows():
            yield from _decode_records(decompress_columns(_decode_block(value)))

    def rebuild_derived_rows(self) -> None:
        """Recompute the id hashes and the contributors' usage from the blocks."""
        self._read_columns.cache_clear()
        self._id_hashes.clear()
        self._usage.clear(b"")
        for key, value in self._blocks.iter_rows():
            block = _decode_block(value)
            columns = decompress_columns(block)
            self._add_id_hashes(int.from_bytes(key), list_id_hashes(columns), block.last_at)
            self._adjust_usage([record for _, record in _decode_records(columns)], 1)

    def _add_id_hashes(self, number: int, hashes: list[int], now: int) -> None:
        if hashes:
            self._id_hashes.add(hashes, [number.to_bytes(BLOCK_NUMBER_SIZE)] * len(hashes), now)

    def _adjust_usage(self, records: list[BatchRecord], sign: int) -> None:
        changes: Counter[str] = Counter()
        for record in records:
            changes[record.contributor] += sign * (1 + len(record.dedupe_keys or ()) + len(record.locations))
        for contributor, change in changes.items():
            key = contributor.encode()
            usage = int.from_bytes(self._usage.get(key) or b"") + change
            if usage > 0:
                self._usage.put(key, UINT64.pack(usage))
            else:
                self._usage.delete(key)

    def _iter_items(self, batch_id: bytes, block_numbers: Iterable[bytes]) -> Iterator[ArchiveItem]:
        for number in sorted(set(block_numbers)):
            columns, index = self._read_columns(int.from_bytes(number)), -1
            for _ in range(columns.batches.count(batch_id)):
                index = columns.batches.index(batch_id, index + 1)
                yield ArchiveItem(batch_id, columns.records[index], columns.outcomes[index])

    def _load_columns(self, number: int) -> ArchiveColumns:
        value = self._blocks.get(UINT64.pack(number))
        return decompress_columns(_decode_block(value)) if value else ArchiveColumns([], [], [])


def _decode_records(columns: ArchiveColumns) -> list[tuple[bytes, BatchRecord]]:
    pairs = zip(columns.batches, columns.records, strict=True)
    return [(batch_id, decode_batch_record(record)) for batch_id, record in pairs if record]
