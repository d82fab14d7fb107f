"""Converts the id index of format 1. Records, outcomes and buckets keep their rows, and are archived later as usual."""

from collections.abc import Iterator
from typing import Final

import msgspec

from qmgr.store.database import Database
from qmgr.store.dedupe_keys import DedupeKeys
from qmgr.store.horizons import Horizons
from qmgr.store.index_records import decode_batch_record
from qmgr.store.meta import Meta
from qmgr.store.recovery import META_KEY
from qmgr.store.subqueues import encode_record

_ROWS_PER_SLICE: Final = 10_000


def migrate_index(db: Database) -> Iterator[None]:
    """Move the dedupe keys to their hash index, and initialize the horizons. Yields after each bounded slice.

    The caller may commit at any yield, and may start again from the beginning after a crash.
    """
    meta = msgspec.msgpack.decode(db.open_table("state").get(META_KEY) or b"", type=Meta)
    records, format_1_keys = db.open_table("ids"), db.open_table("dedupe")
    dedupe_keys, horizons = DedupeKeys(db, get_record=lambda batch_id: None), Horizons(db)
    origins: set[str] = set()
    row_count = 0
    for batch_id, value in records.iter_rows():
        record = decode_batch_record(value)
        if record.received_masks:
            horizons.record_arrival(record.origin, batch_id)
            if record.origin not in origins:
                # Format 1 did not record which ids had expired. They expired oldest first, so they precede this.
                origins.add(record.origin)
                horizons.mark_ids_lost(record.origin, (int.from_bytes(batch_id) - 1).to_bytes(16))
        if record.dedupe_keys and record.target_digest and not record.dedupe_scope:
            record.dedupe_scope = record.target_digest
            dedupe_keys.add_keys(
                [(batch_id, record.dedupe_keys, [record.target_digest] * record.count)], meta.running_time
            )
            records.put(batch_id, encode_record(record))
            row_count += len(record.dedupe_keys)
        row_count += 1
        if row_count >= _ROWS_PER_SLICE:
            row_count = 0
            yield
    for row_count, (key, _) in enumerate(format_1_keys.iter_rows(), 1):
        format_1_keys.delete(key)
        if row_count % _ROWS_PER_SLICE == 0:
            yield
    yield
