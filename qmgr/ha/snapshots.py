"""Copies store files to and from the database."""

import os
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Final, NoReturn

from xxhash import xxh3_64_digest, xxh3_128

from qmgr.errors import Corrupt
from qmgr.ha.database import NodeDatabase
from qmgr.ha.rows import DatabaseUnavailable, SnapshotPurpose, SnapshotRow
from qmgr.platform import fsutil
from qmgr.store.checksums import CHECKSUM_SIZE
from qmgr.store.commit_log import LogPosition
from qmgr.store.content_reload import claim_content_reload
from qmgr.store.database import REPAIR_FILE
from qmgr.store.files import DATA_FILE, open_lmdb
from qmgr.store.progress import Progress
from qmgr.store.snapshot import LmdbSnapshot, open_lmdb_snapshot
from qmgr.store.trees import TREES

BLOCK_SIZE: Final = 1 << 20
_PARTIAL_FILE: Final = "snapshot.partial"


def upload_snapshot(
    database: NodeDatabase, directory: Path, purpose: SnapshotPurpose, snapshot_id: int, progress: Progress
) -> SnapshotRow:
    """Upload the last checkpoint of the store in `directory`, which this process must not have open.

    Raises `Corrupt` if a base snapshot would have a damaged record, since every new instance would inherit it. The
    store is then marked as damaged.
    """
    with open_lmdb(directory, readonly=True) as env, open_lmdb_snapshot(env, directory) as snapshot:
        if purpose is SnapshotPurpose.BASE:
            _require_intact_records(snapshot, directory, progress)
        position = LogPosition(snapshot.meta.commit_number, snapshot.meta.run_id)
        database.begin_snapshot(snapshot_id, purpose, position)
        hasher, size_bytes = xxh3_128(), 0
        with closing(snapshot.iter_compacted_blocks(BLOCK_SIZE, progress)) as blocks:
            for block_index, block in enumerate(blocks):
                database.write_block(snapshot_id, block_index, block)
                hasher.update(block)
                size_bytes += len(block)
    snapshot_row = SnapshotRow(snapshot_id, database.instance, position, size_bytes, hasher.digest())
    database.finish_snapshot(snapshot_row)
    return snapshot_row


def require_intact_content(directory: Path) -> None:
    """Raise `Corrupt` and mark the store in `directory` as damaged, if a reload may restore damaged content in it."""
    with open_lmdb(directory, readonly=True) as env, open_lmdb_snapshot(env, directory) as snapshot:
        is_intact = all(key[-CHECKSUM_SIZE:] == xxh3_64_digest(chunk) for key, chunk in snapshot.iter_rows("blobs"))
    if not is_intact and claim_content_reload(directory):
        _report_damage(directory, "content")


def download_snapshot(database: NodeDatabase, snapshot: SnapshotRow, directory: Path, progress: Progress) -> None:
    """Make `snapshot` the store file in `directory`, which must have no journal. It appears complete or not at all."""
    partial_file, hasher = directory / _PARTIAL_FILE, xxh3_128()
    partial_file.unlink(missing_ok=True)
    try:
        with open(fsutil.create_for_owner(partial_file), "wb") as file:
            for block_index in count():
                progress("Loading the snapshot", file.tell(), snapshot.size_bytes)
                if file.tell() >= snapshot.size_bytes:
                    break
                block = database.read_block(snapshot.id, block_index)
                if not block:
                    raise DatabaseUnavailable("the snapshot was replaced during its download")
                hasher.update(block)
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
        if hasher.digest() != snapshot.checksum:
            raise Corrupt(f"The snapshot of {database.node} in PostgreSQL does not match its checksum.")
        partial_file.rename(directory / DATA_FILE)
        fsutil.sync_directory(directory)
    finally:
        partial_file.unlink(missing_ok=True)


def _require_intact_records(snapshot: LmdbSnapshot, directory: Path, progress: Progress) -> None:
    total_count, row_count = snapshot.count_rows(), 0
    for tree in set(TREES) - {"blobs", "mirror"}:
        for _ in snapshot.iter_rows(tree):
            row_count += 1
            if not row_count % 10_000:
                progress("Checking", row_count, total_count)
    if snapshot.damaged_rows:
        _report_damage(directory, "records")


def _report_damage(directory: Path, subject: str) -> NoReturn:
    fsutil.ensure_file(directory / REPAIR_FILE)
    raise Corrupt(f"The store in {directory} has damaged {subject}, so it cannot serve as the snapshot.")
