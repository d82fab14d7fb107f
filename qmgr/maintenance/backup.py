"""Creates and verifies backups."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from qmgr.errors import Conflict, Corrupt
from qmgr.maintenance import archive
from qmgr.maintenance.findings import Verification
from qmgr.maintenance.last_backup import record_backup
from qmgr.maintenance.store_copy import copy_store
from qmgr.maintenance.verify import verify_file
from qmgr.platform import fsutil
from qmgr.store import snapshot
from qmgr.store.progress import Progress, ignore_progress
from qmgr.version import VERSION


class BackupResult(msgspec.Struct):
    """The result of a backup."""

    node: str
    path: str
    taken_at: datetime
    bytes: int
    verification: Verification


def create_backup(
    node: str, data_directory: Path, directory: Path, *, replace: bool = False, progress: Progress = ignore_progress
) -> BackupResult:
    """Back up the store in `data_directory` to `directory`/NODE.backup. The node may be running.

    A store with damaged messages is backed up to preserve the intact ones, and the result's `verification` lists the
    damage. Raises `Conflict` if the backup exists and `replace` is false, and `Corrupt` if a damaged store would
    replace it.
    """
    snapshot.require_store_file(data_directory)
    fsutil.ensure_directory(directory)
    backup_file = directory / f"{node}{archive.SUFFIX}"
    partial_file = directory / f".{node}.partial"
    with _reserve_partial_file(partial_file):
        if backup_file.exists() and not replace:
            raise Conflict(f"{backup_file} exists. Specify another directory, or use --replace.")
        taken_at = datetime.now(UTC).replace(microsecond=0)
        copy_store(data_directory, partial_file, progress)
        verification = verify_file(partial_file, progress)
        require_store_node(verification.node, node, data_directory)
        if not verification.is_valid and backup_file.exists():
            raise Corrupt(f"The store of {node} is damaged, so {backup_file} was not changed. Run: qmgr verify")
        archive.append_label(partial_file, node, taken_at, VERSION, progress)
        partial_file.rename(backup_file)
        fsutil.sync_directory(directory)
    if verification.is_valid:
        record_backup(data_directory, taken_at)
    return BackupResult(node, str(backup_file), taken_at, backup_file.stat().st_size, verification)


def verify_backup(path: Path, progress: Progress = ignore_progress) -> Verification:
    """Verify the store in the backup at `path`. Raises `Corrupt` if the file does not match its label."""
    content = archive.ContentReader(path, archive.read_label(path), progress)
    deque(content, maxlen=0)
    if not content.is_intact:
        raise Corrupt(
            f"{path} is damaged: it does not match its checksum. Use another backup, "
            "or recover what is intact with qmgr restore --accept-damage or qmgr salvage."
        )
    return verify_file(path, progress)


def require_store_node(actual_node: str | None, node: str, path: Path) -> None:
    """Raise `Conflict` if the store at `path` is known to belong to a node other than `node`."""
    if actual_node not in (None, node):
        raise Conflict(f"{path} holds the store of {actual_node}, not of {node}. Each node needs its own store.")


@contextmanager
def _reserve_partial_file(partial_file: Path) -> Iterator[None]:
    """Lock the directory of `partial_file`, and delete that file on exit.

    The lock serializes backups to one directory, so an existing partial file can only be from an interrupted backup.
    """
    with ExitStack() as cleanup:
        # NFS does not support locks on directories.
        with suppress(OSError):
            cleanup.enter_context(fsutil.hold_directory_lock(partial_file.parent))
        cleanup.callback(partial_file.unlink, missing_ok=True)
        yield
