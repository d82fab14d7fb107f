"""Migrates a store from format 1 in place, in slices that are each committed together with the migration's position.

Format 1 has no checksums on its records. Each row is checked as far as its type allows, and then given one. The
first slice already sets the new format, so an earlier release never opens a partially migrated store.
"""

import shutil
from collections.abc import Iterator
from typing import Any, Final

import msgspec

from qmgr.errors import StoreFailed
from qmgr.store.blobs import BlobStore
from qmgr.store.checksums import BLOBS, CHUNK_KEY, FORMAT_KEY, FORMAT_VALUE, STATE, toggle_chunk_seed
from qmgr.store.database import MAX_TRANSACTION_BYTES, Database
from qmgr.store.files import DATA_FILE
from qmgr.store.index_migration import migrate_index
from qmgr.store.index_records import BatchRecord, Outcome, Receipt, ReceiveState
from qmgr.store.progress import Progress
from qmgr.store.records import DECODE_ERRORS, Entry, Record, SubqueueState
from qmgr.store.recovery import MIGRATION_KEY, RECEIVE_STATE_PREFIX, read_mirrored_value
from qmgr.store.repair_state import QuarantinedRow, RepairState, quarantine_row, save_repair_state
from qmgr.store.routing_mode import save_keeps_direct_links
from qmgr.store.row_repair import ensure_searchable
from qmgr.store.subqueues import ENTRY_KEY, EXPIRY_KEY, encode_record
from qmgr.store.trees import FORMAT_1_TREES, TREES
from qmgr_channels.envelope import MAX_SEGMENT

_SLICE_ROWS: Final = 10_000
#: LMDB reuses the pages that a slice frees only after the next slices have been written.
_MAX_UNRECLAIMED_BYTES: Final = 4 * MAX_TRANSACTION_BYTES
#: In format 1, the tree "notes" also held reference counts and scratch rows. Neither needs to be kept.
_DERIVED_KEY_PREFIXES: Final = (b"\0shares\0", b"\0lines\0")
_STATE_TYPES: Final[dict[bytes, Any]] = {b"l": SubqueueState, b"a": ReceiveState, b"r": dict[str, list[Receipt]]}
_TREE_TYPES: Final[dict[str, Any]] = {"ids": BatchRecord, "outcomes": Outcome, "cohorts": Any, "notes": Any}


class MigrationState(Record):
    """The position of a migration, from which it resumes after a crash."""

    subqueue_count: int
    repair: RepairState
    #: The index of the tree and the key with which the next slice starts. All trees are done at `len(FORMAT_1_TREES)`.
    tree: int = 0
    key: bytes = b""
    migrated_count: int = 0


def is_migration_pending(db: Database) -> bool:
    """Return whether `db` has format 1 or an unfinished migration."""
    return db.format == 1 or read_mirrored_value(db.get_stored, MIGRATION_KEY) is not None


def add_checksums(db: Database, progress: Progress) -> None:
    """Give every row of format 1 a checksum, and leave a `RepairState`, so that counters are derived again."""
    row_count = db.count_rows(*FORMAT_1_TREES)
    if db.format == 1:
        _check_disk_space(db)
        for tree in range(len(FORMAT_1_TREES)):
            progress("Checking keys", tree, len(FORMAT_1_TREES))
            ensure_searchable(db, tree)
        subqueue_count = sum(key.startswith(b"l") for key in db.txn.cursor(db.trees["state"]).iternext(values=False))
        state = MigrationState(subqueue_count, RepairState())
    else:
        state = msgspec.msgpack.decode(read_mirrored_value(db.get_stored, MIGRATION_KEY) or b"", type=MigrationState)
    blobs = BlobStore(db)
    while state.tree < len(FORMAT_1_TREES):
        progress("Migrating records", min(state.migrated_count, row_count), row_count)
        rows = list(_read_slice(db, state))
        for key, value in rows:
            _migrate_row(db, blobs, state, key, value)
        state.migrated_count += len(rows)
        if rows and state.tree != STATE:
            # A chunk's new key differs from its old one in the checksum, and must not be visited again.
            state.key = (rows[-1][0][:12] + b"\xff" * 8 if state.tree == BLOBS else rows[-1][0]) + b"\0"
        else:
            state.tree, state.key = state.tree + 1, b""
        if state.tree == len(FORMAT_1_TREES):
            save_repair_state(db, state.repair)
        db.write(STATE, FORMAT_KEY, FORMAT_VALUE)
        db.open_table("state").put(MIGRATION_KEY, encode_record(state))
        db.commit_checkpoint()


def finish_migration(db: Database, progress: Progress) -> None:
    """Convert the id index. Every row must have its checksum."""
    for slice_count, _ in enumerate(migrate_index(db)):
        progress("Migrating the id index", slice_count, None)
        db.commit_checkpoint()
    save_keeps_direct_links(db, True)
    db.open_table("state").delete(MIGRATION_KEY)
    db.commit_checkpoint()


def _check_disk_space(db: Database) -> None:
    """Raise `StoreFailed` unless the migration fits: no release can run a partially migrated store."""
    live_bytes, content_bytes = db.get_tree_bytes(*FORMAT_1_TREES), db.get_tree_bytes("blobs")
    # A checksum can split each full page of records in two.
    required_bytes = live_bytes - content_bytes + min(live_bytes, _MAX_UNRECLAIMED_BYTES)
    unused_bytes = (db.directory / DATA_FILE).stat().st_size - live_bytes
    missing_bytes = required_bytes - unused_bytes - shutil.disk_usage(db.directory).free
    if missing_bytes > 0:
        raise StoreFailed(
            f"Migrating the store in {db.directory} needs {missing_bytes // 2**20 + 1:,} MiB more free disk space. "
            "The store is unchanged. Free that space, or drain its queues with the previous release."
        )


def _read_slice(db: Database, state: MigrationState) -> Iterator[tuple[bytes, bytes]]:
    """Yield the rows of the next slice. The tree "state" is one slice, since it must be migrated atomically."""
    cursor, size = db.txn.cursor(db.trees[TREES[state.tree]]), 0
    for row_count, (key, value) in enumerate(cursor if cursor.set_range(state.key) else (), 1):
        yield key, value
        size += len(value)
        if state.tree != STATE and (row_count == _SLICE_ROWS or size > MAX_TRANSACTION_BYTES):
            return


def _migrate_row(db: Database, blobs: BlobStore, state: MigrationState, key: bytes, value: bytes) -> None:
    tree = TREES[state.tree]
    if tree == "notes" and key.startswith(_DERIVED_KEY_PREFIXES):
        db.write(state.tree, key, None)
    elif not _is_valid(state, key, value):
        db.write(state.tree, key, None)
        quarantine_row(db, state.repair, QuarantinedRow(tree, key, value))
    elif tree == "blobs":
        blob, end, checksum = CHUNK_KEY.unpack(key)
        db.write(BLOBS, key, None)
        db.write(BLOBS, CHUNK_KEY.pack(blob, end, toggle_chunk_seed(blob, end, checksum)), value)
    elif tree == "state" and key.startswith(RECEIVE_STATE_PREFIX):
        db.open_table(tree).put(key, _drop_partial_run(value))
    else:
        db.open_table(tree).put(key, _add_reduced_checksum(blobs, value) if tree == "entries" else value)


def _is_valid(state: MigrationState, key: bytes, value: bytes) -> bool:
    tree = TREES[state.tree]
    if tree in ("blobs", "expiry"):
        return len(key) == (CHUNK_KEY if tree == "blobs" else EXPIRY_KEY).size
    try:
        if tree == "entries":
            entry, subqueue_number = msgspec.msgpack.decode(value, type=Entry), int.from_bytes(key[:4])
            return (
                0 < subqueue_number <= state.subqueue_count
                and entry.start >= 0
                and key == ENTRY_KEY.pack(subqueue_number, entry.end)
            )
        record_type = _STATE_TYPES.get(key[:1]) if tree == "state" else _TREE_TYPES.get(tree)
        if record_type is not None:
            msgspec.msgpack.decode(value, type=record_type)
    except DECODE_ERRORS:
        return False
    return record_type is not SubqueueState or 0 < int.from_bytes(key[1:]) <= state.subqueue_count


def _drop_partial_run(value: bytes) -> bytes:
    """Discard a partial transfer that may be a run of a mixed batch, since the peer will now send the whole batch."""
    state = msgspec.msgpack.decode(value, type=ReceiveState)
    if state.partial_transfer is None or state.partial_transfer.total_bytes > MAX_SEGMENT:
        return value
    state.partial_transfer = None
    return encode_record(state)


def _add_reduced_checksum(blobs: BlobStore, value: bytes) -> bytes:
    entry = msgspec.msgpack.decode(value, type=Entry)
    # A later release sends reduced copies of a mixed batch, whose other messages are in `removed_mask`.
    may_be_reduced = entry.delivery_state or entry.envelope.copy_id or entry.removed_mask
    if not may_be_reduced or not blobs.has_last_chunk(entry.blob, entry.envelope.size):
        return value
    entry.envelope = blobs.identify_reduced_copy(entry.blob, entry.envelope)
    return encode_record(entry)
