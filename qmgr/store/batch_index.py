"""The id index, which records for each batch the locations of its entries, its outcomes and its dedupe keys.

A batch has rows of its own in the trees "ids" and "outcomes" while any of its messages waits, and for a few seconds
more. It then moves to the `Archive`, which retains it for `history`. Callers see no difference between the two.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Final

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_digest

from qmgr.store.clock import Clock
from qmgr.store.database import UINT64, Database
from qmgr.store.dedupe_keys import DedupeKeys
from qmgr.store.horizons import Horizons
from qmgr.store.id_buckets import IdBuckets
from qmgr.store.index_archive import BLOCK_BYTES, Archive, ArchiveItem
from qmgr.store.index_records import BatchRecord, EntryLocation, Outcome, decode_batch_record
from qmgr.store.index_repair import iter_indexed_entries
from qmgr.store.meta import Meta
from qmgr.store.outcome_folding import fold_outcomes
from qmgr.store.subqueues import encode_record
from qmgr_channels import bitmap
from qmgr_channels.envelope import Envelope, Stamp

#: The trees that a lower `history` shrinks.
ARCHIVE_TREES: Final = ("archive", "id_hashes", "key_hashes")
INDEX_TREES: Final = ("ids", "outcomes", "cohorts", *ARCHIVE_TREES)
#: One step of archiving visits at most this many buckets, and one step of expiry drops at most this many blocks.
_BUCKETS_PER_STEP: Final = 512
_BLOCKS_PER_STEP: Final = 4
_RECENT_BATCHES: Final = 64
_RECENT_OUTCOMES: Final = 4

#: A batch's encoded record, which is empty if it has none, and the keys and values of its outcomes.
_BatchRows = tuple[bytes, list[tuple[bytes, bytes]]]

_decode_outcome: Final = msgspec.msgpack.Decoder(Outcome).decode


class BatchIndex:
    """Looks up and updates the records and outcomes of batches, by batch id."""

    def __init__(self, db: Database, meta: Meta, clock: Clock, allocate_number: Callable[[], int]) -> None:
        self._db = db
        self._meta = meta
        self._clock = clock
        self._allocate_number = allocate_number
        self._records = db.open_table("ids")
        self._outcomes = db.open_table("outcomes")
        #: The running time up to which ids have been dropped or lost.
        self._expired_until = db.open_table("notes", b"\0forgotten")
        #: By batch: the latest local outcomes that another may be merged with.
        self._recent_outcomes: dict[bytes, list[Outcome]] = {}
        self.id_buckets = IdBuckets(db, meta, allocate_number)
        self.archive = Archive(db)
        self.dedupe_keys = DedupeKeys(db, self.find_record)
        self.horizons = Horizons(db)

    def find_record(self, batch_id: bytes) -> BatchRecord | None:
        """Return the record of `batch_id`, whether or not it is archived."""
        value = self._records.get(batch_id)
        return decode_batch_record(value) if value else self.archive.find_record(batch_id)

    def find_records(self, batch_ids: Sequence[bytes]) -> dict[bytes, BatchRecord]:
        """Return the record of each of `batch_ids` that has one. An unknown id costs far less than in `find_record`."""
        values = self._records.get_many(batch_ids)
        records = {batch_id: decode_batch_record(value) for batch_id, value in values.items()} if values else {}
        for batch_id in self.archive.select_possible_ids(batch_ids):
            record = None if batch_id in records else self.archive.find_record(batch_id)
            if record:
                records[batch_id] = record
        return records

    def create_record(self, envelope: Envelope, accepted_at: int | None = None) -> BatchRecord:
        """Return a new record for the batch of `envelope`. It is not stored until `save_record`.

        `accepted_at` is in Unix milliseconds, and defaults to now.
        """
        if accepted_at is None:
            accepted_at = self._clock.get_wall_time()
        record = BatchRecord(
            envelope.checksum, envelope.count, envelope.origin, accepted_at, [], envelope.message_class, envelope.source
        )
        if envelope.parts:
            record.add_parts(envelope, bitmap.full_mask(envelope.count))
        return record

    def save_record(self, batch_id: bytes, record: BatchRecord) -> None:
        """Store `record`. It takes precedence over an archived one, and is retained for at least `history`."""
        self.save_records([batch_id], [record])

    def save_records(self, batch_ids: list[bytes], records: Sequence[BatchRecord], *, are_new: bool = False) -> None:
        """Store each of `records` under the id at the same index, as `save_record` describes. The ids must differ.

        `are_new` means that the caller has found no record for any of them, which saves a lookup.
        """
        unarchived_rows = None if are_new else self._records.get_many(batch_ids)
        new_ids = (
            [batch_id for batch_id in batch_ids if batch_id not in unarchived_rows] if unarchived_rows else batch_ids
        )
        if new_ids:
            self.id_buckets.add_batches(new_ids, self._clock.get_running_time())
        self._records.put_many(batch_ids, map(encode_record, records))

    def create_stamp(self) -> Stamp:
        """Return the stamp for a batch that this node accepts now."""
        return Stamp(self._meta.store_id & 0xFFFF_FFFF, self._meta.run_id & 0xFFFF_FFFF, self._allocate_number())

    def add_outcome(self, batch_id: bytes, outcome: Outcome) -> None:
        """Store `outcome` and set its `order`. Identical settlements under one lease are merged into one row."""
        outcome.order = self._allocate_number()
        if not self._is_unarchived(batch_id):
            self._track_late_outcome(batch_id)
        if not outcome.is_remote:
            outcome = self._merge_with_recent(batch_id, outcome)
        self._outcomes.put(_build_outcome_key(batch_id, outcome), encode_record(outcome))

    def add_remote_outcomes(self, outcomes: list[tuple[bytes, Outcome]]) -> set[bytes]:
        """Store each outcome from a receipt if its batch id has a record, and return those batch ids."""
        batch_ids = list(dict.fromkeys(batch_id for batch_id, _ in outcomes))
        known_ids = set(self._records.get_by_prefixes(batch_ids))
        for batch_id in batch_ids:
            if batch_id not in known_ids and self.archive.find_record(batch_id):
                known_ids.add(batch_id)
                self._track_late_outcome(batch_id)
        keys, values = [], []
        for batch_id, outcome in outcomes:
            if batch_id in known_ids:
                outcome.order = self._allocate_number()
                keys.append(_build_outcome_key(batch_id, outcome))
                values.append(encode_record(outcome))
        if keys:
            self._outcomes.put_many(keys, values)
        return known_ids

    def fold_outcomes(self, batch_id: bytes) -> None:
        """Combine the unarchived outcome rows of `batch_id`, as `outcome_folding` describes."""
        obsolete_outcomes, folded_outcomes = fold_outcomes(
            [_decode_outcome(value) for _, value in self._outcomes.items(batch_id)]
        )
        self._recent_outcomes.pop(batch_id, None)
        for outcome in obsolete_outcomes:
            self._outcomes.delete(_build_outcome_key(batch_id, outcome))
        for outcome in folded_outcomes:
            self._outcomes.put(_build_outcome_key(batch_id, outcome), encode_record(outcome))

    def list_outcomes(self, batch_id: bytes, destination: tuple[str, str] | None = None) -> list[Outcome]:
        """Return the outcomes of `batch_id`, oldest first: all of them, or only those at `destination`."""
        rows = self._outcomes.items(_build_destination_prefix(batch_id, destination) if destination else batch_id)
        outcomes = [_decode_outcome(value) for _, value in rows]
        archived_rows = self.archive.find_outcomes(batch_id)
        if archived_rows and destination:
            # A wide fan-out has too many rows to decode them all for each destination.
            encoded_destination = encode_record(destination)
            archived_rows = [row for row in archived_rows if encoded_destination in row]
        if archived_rows:
            # A later outcome replaces an archived one that had the same row.
            outcomes_by_key = {
                _build_outcome_key(batch_id, row): row for row in (*map(_decode_outcome, archived_rows), *outcomes)
            }
            outcomes = [outcome for outcome in outcomes_by_key.values() if destination in (None, outcome.destination)]
        return sorted(outcomes, key=lambda outcome: outcome.order)

    def add_dedupe_keys(self, batch_id: bytes, keys: list[str | None], scopes: list[bytes]) -> None:
        """Index `keys`, each in the scope at its index. The caller also saves both in the record of `batch_id`."""
        self.dedupe_keys.add_keys([(batch_id, keys, scopes)], self._clock.get_running_time())

    def find_ids_by_dedupe_key(self, key: str) -> list[bytes]:
        """Return the 16-byte ids of the messages with the dedupe key `key`: those put here, then those received."""
        is_received = {
            match.message_id: not match.record.target_digest for match in self.dedupe_keys.find_in_any_scope(key)
        }
        return sorted(is_received, key=lambda message_id: (is_received[message_id], message_id))

    def iter_unarchived_batches(self) -> Iterator[tuple[bytes, BatchRecord]]:
        """Yield each unarchived batch with its record. That includes every batch that has a waiting entry."""
        for batch_id, value in self._records.iter_rows():
            yield batch_id, decode_batch_record(value)

    def delete_batch(self, batch_id: bytes) -> None:
        """Delete an unarchived batch without archiving it, so that a second copy of it would be admitted."""
        self._outcomes.clear(batch_id)
        self._records.delete(batch_id)

    def archive_finished_batches(
        self, is_waiting: Callable[[list[EntryLocation]], bool], saved_before: int, retention_period: int
    ) -> bool:
        """Archive a bounded number of finished batches, and return whether there may be more.

        Only batches that were saved before the running time `saved_before` are considered. `is_waiting` returns whether
        any entry at the given locations has a waiting message. `retention_period` is `history` in milliseconds.
        """
        items: list[ArchiveItem] = []
        size_bytes, has_more = 0, False
        finished_rows: dict[bytes, _BatchRows] = {}

        def select_finished(batch_ids: list[bytes]) -> list[bytes]:
            finished_rows.clear()
            finished_rows.update(self._read_finished_rows(batch_ids, is_waiting))
            return list(finished_rows)

        for visit_count, finished_ids in enumerate(
            self.id_buckets.iter_finished_batches(select_finished, saved_before), 1
        ):
            for item in filter(
                None, (self._remove_rows(batch_id, *finished_rows[batch_id]) for batch_id in finished_ids)
            ):
                items.append(item)
                size_bytes += item.size_bytes
                if size_bytes >= BLOCK_BYTES:
                    self.archive.append_items(
                        items, self._allocate_number(), self._clock.get_running_time(), retention_period
                    )
                    items, size_bytes, has_more = [], 0, True
            has_more |= visit_count >= _BUCKETS_PER_STEP
            if has_more:
                break
        if items:
            self.archive.append_items(items, self._allocate_number(), self._clock.get_running_time(), retention_period)
        return has_more

    def drop_expired_batches(self, retention_period: int) -> bool:
        """Do one bounded step of expiry and merging, and return whether there may be more to do.

        A batch expires `retention_period` milliseconds after it was archived.
        """
        now = self._clock.get_running_time()
        for _ in range(_BLOCKS_PER_STEP):
            dropped_block = self.archive.drop_oldest_block(now - retention_period)
            if dropped_block is None:
                has_more = self.archive.maintain_id_hashes(now, now - retention_period)
                return (
                    self.dedupe_keys.run_maintenance_step(now, now - retention_period, self._is_unarchived) or has_more
                )
            self._advance_expired_until(dropped_block[0])
            self.horizons.advance_past(dropped_block[1])
        return True

    def get_dedupe_window(self, retention_period: int) -> int:
        """Return the milliseconds for which every id and dedupe key is retained, at most `retention_period`."""
        value = self._expired_until.get(b"")
        return (
            min(retention_period, self._clock.get_running_time() - int.from_bytes(value)) if value else retention_period
        )

    def repair_trees(self, damaged_trees: set[str]) -> bool:
        """Make the index consistent after rows of `damaged_trees` were deleted. Repair the subqueues first.

        Returns True if ids or dedupe keys may have been lost. A replay of an unknown id that had arrived before the
        loss is then dead-lettered.
        """
        if damaged_trees & {"ids", "outcomes"}:
            self._restore_locations()
        if damaged_trees & {"ids", "outcomes", "cohorts"}:
            self._rebuild_id_buckets()
        if damaged_trees & {"archive", "id_hashes"}:
            self.archive.rebuild_derived_rows()
        if "key_hashes" in damaged_trees:
            self._rebuild_key_hashes()
        if not damaged_trees & {"ids", "archive"}:
            return False
        self.horizons.mark_all_ids_lost()
        self._advance_expired_until(self._clock.get_running_time())
        return True

    def _is_unarchived(self, batch_id: bytes) -> bool:
        return self._records.get(batch_id) is not None

    def _track_late_outcome(self, batch_id: bytes) -> None:
        """Schedule the archiving of an outcome that is about to be added to an archived batch."""
        if not next(self._outcomes.iter_rows(batch_id), None):
            self.id_buckets.add_batches([batch_id], self._clock.get_running_time())

    def _merge_with_recent(self, batch_id: bytes, outcome: Outcome) -> Outcome:
        """Return `outcome`, extended by the messages of a recent one with the same cause, whose row is deleted."""
        mask = bitmap.unpack(outcome.packed_mask)
        is_mergeable = bool(outcome.lease) and not outcome.published_ids
        recent_outcomes = []
        for earlier_outcome in self._recent_outcomes.pop(batch_id, ()):
            earlier_mask = bitmap.unpack(earlier_outcome.packed_mask)
            if earlier_mask & mask:
                # `outcome` supersedes it for some messages, so it must not be merged into a row with a later order.
                continue
            if is_mergeable and _have_same_cause(earlier_outcome, outcome):
                self._outcomes.delete(_build_outcome_key(batch_id, earlier_outcome))
                outcome = replace(outcome, packed_mask=bitmap.pack(earlier_mask | mask))
            else:
                recent_outcomes.append(earlier_outcome)
        if is_mergeable:
            self._recent_outcomes[batch_id] = [*recent_outcomes[-_RECENT_OUTCOMES:], outcome]
            if len(self._recent_outcomes) > _RECENT_BATCHES:
                del self._recent_outcomes[next(iter(self._recent_outcomes))]
        return outcome

    def _read_finished_rows(
        self, batch_ids: list[bytes], is_waiting: Callable[[list[EntryLocation]], bool]
    ) -> Iterator[tuple[bytes, _BatchRows]]:
        """Yield each of `batch_ids` that has no waiting message, with its unarchived rows."""
        record_rows, outcome_rows = self._records.get_by_prefixes(batch_ids), self._outcomes.get_by_prefixes(batch_ids)
        for batch_id in batch_ids:
            rows, record = outcome_rows.get(batch_id, []), b""
            if batch_id in record_rows:
                record = record_rows[batch_id][0][1]
                # An archived outcome needs no check: its entry had finished when it was archived.
                locations = decode_batch_record(record).locations
                for _, value in rows:
                    location = _decode_outcome(value).location
                    if location:
                        locations.append(location)
                if is_waiting(locations):
                    continue
            yield batch_id, (record, rows)

    def _remove_rows(self, batch_id: bytes, record: bytes, rows: list[tuple[bytes, bytes]]) -> ArchiveItem | None:
        self._records.delete(batch_id)
        self._recent_outcomes.pop(batch_id, None)
        for key, _ in rows:
            self._outcomes.delete(key)
        return ArchiveItem(batch_id, record, [value for _, value in rows]) if record or rows else None

    def _advance_expired_until(self, running_time: int) -> None:
        previous_time = int.from_bytes(self._expired_until.get(b"") or b"")
        self._expired_until.put(b"", UINT64.pack(max(previous_time, running_time)))

    def _restore_locations(self) -> None:
        for envelope, location in iter_indexed_entries(self._db):
            record = self.find_record(envelope.id) or self.create_record(envelope)
            record.add_parts(envelope, bitmap.full_mask(envelope.count) & ~bitmap.unpack(location.absent_mask))
            locations = [
                *record.locations,
                *(outcome.location for outcome in self.list_outcomes(envelope.id) if outcome.location),
            ]
            if not any(
                (known_location.subqueue_number, known_location.end) == (location.subqueue_number, location.end)
                for known_location in locations
            ):
                record.locations.append(location)
            self._records.put(envelope.id, encode_record(record))

    def _rebuild_id_buckets(self) -> None:
        self.id_buckets.clear()
        now, previous_id = self._clock.get_running_time(), b""
        for batch_id, _ in self._records.iter_rows():
            self.id_buckets.add_batches([batch_id], now)
        for key, _ in self._outcomes.iter_rows():
            batch_id = key[:16]
            # An outcome whose record was lost must not expire: it is the only evidence against a peer's later resend.
            if batch_id != previous_id and not self._is_unarchived(batch_id) and self.archive.find_record(batch_id):
                self.id_buckets.add_batches([batch_id], now)
            previous_id = batch_id

    def _rebuild_key_hashes(self) -> None:
        self.dedupe_keys.clear()
        for records in (self.archive.iter_records(), self.iter_unarchived_batches()):
            for batch_id, record in records:
                if record.dedupe_keys and record.dedupe_scope:
                    scopes = list(map(record.get_dedupe_scope, range(record.count)))
                    self.add_dedupe_keys(batch_id, record.dedupe_keys, scopes)


def _build_destination_prefix(batch_id: bytes, destination: tuple[str, str]) -> bytes:
    return batch_id + xxh3_64_digest("@".join(destination).encode())


def _build_outcome_key(batch_id: bytes, outcome: Outcome) -> bytes:
    """Return the row key of `outcome`. It omits the status, so repeated retries of a message overwrite one row."""
    mask = bitmap.unpack(outcome.packed_mask)
    row = b"m" + mask.bit_length().to_bytes(2) if mask.bit_count() == 1 else b"g" + xxh3_64_digest(outcome.packed_mask)
    copy_suffix = UINT64.pack(outcome.copy_id) if outcome.copy_id else b""
    return _build_destination_prefix(batch_id, outcome.destination) + bytes([outcome.is_remote]) + row + copy_suffix


def _have_same_cause(first_outcome: Outcome, second_outcome: Outcome) -> bool:
    """Return whether two outcomes differ only in their messages and time."""
    first_key, second_key = (
        (row.destination, row.copy_id, row.status, row.reason, row.reason_code, row.lease, row.location)
        for row in (first_outcome, second_outcome)
    )
    return first_key == second_key
