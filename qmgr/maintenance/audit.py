"""Prevents a restore from erasing the audit records that were written after the backup."""

import time
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Final

import msgspec

from qmgr.errors import Corrupt, NotFound, StoreFailed
from qmgr.maintenance.verify import find_page_damage
from qmgr.platform import accounts
from qmgr.store import snapshot
from qmgr.store.audit import ACTION_PREFIX, AUDIT_TREE, StoredAction, build_action_key, get_next_number
from qmgr.store.editor import open_editor
from qmgr.store.progress import Progress

_ROWS_PER_TRANSACTION: Final = 10_000


def preserve_audit_log(node: str, data_directory: Path, staged_file: Path, source: Path, progress: Progress) -> None:
    """Add the audit log of `data_directory`, if it is readable, and a record of the restore to `staged_file`."""
    outcome = "done, without the audit log of a replaced store"
    with suppress(NotFound, Corrupt):
        if _copy_rows(node, data_directory, staged_file, progress):
            outcome = "done"
    with snapshot.open_file_snapshot(staged_file) as staged_store:
        newest_key = next((ACTION_PREFIX + key for key, _ in staged_store.iter_rows(AUDIT_TREE, ACTION_PREFIX)), None)
        running_time = staged_store.meta.running_time
    now = time.time_ns() // 1_000_000
    detail = f"source={source}".encode(errors="backslashreplace").decode()
    action = StoredAction(now, running_time, accounts.get_user_name(), "local", node, "restore", detail, outcome)
    with open_editor(staged_file) as editor:
        editor.write(AUDIT_TREE, build_action_key(get_next_number(newest_key, now)), msgspec.msgpack.encode(action))


def _copy_rows(node: str, data_directory: Path, staged_file: Path, progress: Progress) -> bool:
    """Return False if the current store is another node's or cannot be opened."""
    with ExitStack() as cleanup:
        try:
            if find_page_damage(data_directory, progress):
                return False
            current_store = cleanup.enter_context(snapshot.open_directory_snapshot(data_directory))
        except StoreFailed:
            return False
        if current_store.meta.node != node:
            return False
        rows = current_store.iter_rows(AUDIT_TREE)
        while chunk := list(islice(rows, _ROWS_PER_TRANSACTION)):
            with open_editor(staged_file) as editor:
                for key, value in chunk:
                    editor.write(AUDIT_TREE, key, value)
    return True
