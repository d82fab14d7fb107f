"""Copies the committed state of a store into one file, while its node may be running."""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import msgspec

from qmgr.errors import Corrupt, StoreFailed
from qmgr.maintenance.archive import BLOCK_SIZE
from qmgr.maintenance.verify import find_page_damage
from qmgr.platform.fsutil import create_for_owner
from qmgr.store import snapshot
from qmgr.store.editor import open_editor
from qmgr.store.progress import Progress
from qmgr.store.repair_state import REPAIR_STATE_KEY, RepairState


def copy_store(directory: Path, target: Path, progress: Progress) -> None:
    """Write a compacted copy of the store in `directory`, with its journal applied, to `target`.

    Raises `Corrupt` if the store's pages are unreadable, and `StoreFailed` if `target` cannot be written.
    """
    findings = [finding for finding in find_page_damage(directory, progress) if finding.kind == "file"]
    if findings:
        raise Corrupt(f"The store in {directory} cannot be copied. {findings[0].text} Restore a backup.")
    with (
        snapshot.open_directory_snapshot(directory) as store_snapshot,
        closing(store_snapshot.iter_compacted_blocks(BLOCK_SIZE, progress)) as blocks,
    ):
        write_private_file(target, blocks)
    with open_editor(target) as editor:
        editor.apply_changes(store_snapshot.journal.changes)
        if store_snapshot.journal.lost_commits:
            # A node that is restored from the copy then rebuilds its counters, and reports the loss.
            lost_commits = [
                (lost_range.commit_count, lost_range.since, lost_range.until)
                for lost_range in store_snapshot.journal.lost_commits
            ]
            editor.write("state", REPAIR_STATE_KEY, msgspec.msgpack.encode(RepairState(lost_commits=lost_commits)))


def write_private_file(target: Path, blocks: Iterable[bytes]) -> None:
    """Write and sync `target`, replacing any existing file. Only the owner of its directory can access it."""
    target.unlink(missing_ok=True)
    try:
        with open(create_for_owner(target, target.parent), "wb") as file:
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise StoreFailed(f"Cannot write the copy in {target.parent}: {error.strerror}.") from None
