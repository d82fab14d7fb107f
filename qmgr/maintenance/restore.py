"""Replaces a stopped node's store with a backup. The replacement is one rename, so it is atomic across a crash."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import msgspec

from qmgr.errors import Corrupt, InUse
from qmgr.maintenance import archive
from qmgr.maintenance.audit import preserve_audit_log
from qmgr.maintenance.backup import require_store_node
from qmgr.maintenance.findings import Finding, Verification
from qmgr.maintenance.replaced import STAGED_FILE, finish_restore, link_replaced_store
from qmgr.maintenance.store_copy import copy_store, write_private_file
from qmgr.maintenance.tokens import preserve_tokens
from qmgr.maintenance.verify import verify_file
from qmgr.platform import fsutil
from qmgr.store import snapshot
from qmgr.store.database import REPAIR_FILE
from qmgr.store.editor import open_editor
from qmgr.store.files import DATA_FILE, LOCK_FILE, READERS_FILE, lock_directory
from qmgr.store.journal import JOURNAL_FILE
from qmgr.store.progress import Progress, ignore_progress
from qmgr.store.recovery import CHECKPOINT_ID_KEY
from qmgr.store.restores import RESTORE_MARKER_KEY


class RestoreResult(msgspec.Struct):
    """The result of a restore."""

    node: str
    source: str
    #: None for a copy of a data directory, which has no label.
    taken_at: datetime | None
    #: The directory that now holds the replaced store, or None if it was not kept.
    kept: str | None
    verification: Verification
    #: The names of the backup's tokens that the replaced store did not have, and that may have been revoked.
    tokens_left_out: list[str]


def restore_store(
    node: str,
    data_directory: Path,
    source: Path,
    *,
    keep: bool = True,
    accept_damage: bool = False,
    backup_tokens: bool = False,
    progress: Progress = ignore_progress,
) -> RestoreResult:
    """Restore the store of `node` from `source`: a backup, its directory, or a copy of a data directory.

    With `keep`, the replaced store is kept in `replaced-TIME/`. `accept_damage` permits a source with damage that the
    node can repair. `backup_tokens` restores the backup's tokens instead of keeping the current ones.

    Raises `InUse` if the node is running, `Conflict` if `source` is another node's, and `Corrupt` if it is unusable.
    """
    label = None
    if (source / f"{node}{archive.SUFFIX}").exists() or not (source / DATA_FILE).exists():
        source = archive.find_backup(source, node)
        label = archive.read_label(source)
        require_store_node(label.node, node, source)
    staged_file = data_directory / STAGED_FILE
    with _lock_stopped_node(node, data_directory):
        finish_restore(data_directory)
        try:
            verification = _stage_store(source, label, staged_file, progress)
            require_store_node(verification.node, node, source)
            _require_usable(verification, source, accept_damage)
            omitted_tokens = [] if backup_tokens else preserve_tokens(node, data_directory, staged_file, progress)
            preserve_audit_log(node, data_directory, staged_file, source, progress)
            _mark_restored(staged_file)
            if not verification.is_valid:
                fsutil.ensure_file(data_directory / REPAIR_FILE)
            replaced_directory = (
                str(link_replaced_store(data_directory)) if keep and (data_directory / DATA_FILE).exists() else None
            )
            # A process that still reads the old store must not share LMDB's reader table with the new one.
            (data_directory / READERS_FILE).unlink(missing_ok=True)
            staged_file.rename(data_directory / DATA_FILE)
            fsutil.sync_directory(data_directory)
            (data_directory / JOURNAL_FILE).unlink(missing_ok=True)
            fsutil.sync_directory(data_directory)
        finally:
            finish_restore(data_directory)
    return RestoreResult(
        node=node,
        source=str(source),
        taken_at=label.taken_at if label else None,
        kept=replaced_directory,
        verification=verification,
        tokens_left_out=omitted_tokens,
    )


@contextmanager
def _lock_stopped_node(node: str, data_directory: Path) -> Iterator[None]:
    fsutil.ensure_directory(data_directory)
    fsutil.ensure_file(data_directory / LOCK_FILE, data_directory)
    try:
        lock = lock_directory(data_directory)
    except InUse as error:
        raise InUse(f"{node} is running, so nothing was restored. Stop it first. {error}") from None
    try:
        yield
    finally:
        os.close(lock)


def _stage_store(source: Path, label: archive.Label | None, staged_file: Path, progress: Progress) -> Verification:
    """Write the store of the backup or data directory `source` to `staged_file`, and verify it."""
    if label is None:
        copy_store(source, staged_file, progress)
        return verify_file(staged_file, progress)
    content = archive.ContentReader(source, label, progress)
    write_private_file(staged_file, content)
    if content.is_intact:
        return verify_file(staged_file, progress)
    text = "The backup does not match its checksum."
    try:
        verification = verify_file(staged_file, progress)
    except Corrupt:
        return Verification(findings=[Finding("file", text)])
    # A record of format 1 has no checksum, so the node could not find the one that has changed.
    is_repairable = not has_file_damage(verification) and _read_format(staged_file) > 1
    verification.findings.insert(0, Finding("record" if is_repairable else "file", text))
    return verification


def _read_format(staged_file: Path) -> int:
    with snapshot.open_file_snapshot(staged_file) as store:
        return store.format


def has_file_damage(verification: Verification) -> bool:
    """Whether the file itself is damaged, so that a node could not repair the store."""
    return any(finding.kind == "file" for finding in verification.findings)


def _require_usable(verification: Verification, source: Path, accept_damage: bool) -> None:
    if verification.is_valid:
        return
    message = f"{source} is damaged, so nothing was restored. {verification.findings[0].text}"
    if has_file_damage(verification):
        raise Corrupt(f"{message} Use another backup. To deliver this one's intact messages: qmgr salvage {source}")
    if not accept_damage:
        raise Corrupt(f"{message} To restore it anyway, use --accept-damage. The node then repairs it.")


def _mark_restored(staged_file: Path) -> None:
    """Write the restore marker into the staged store, so that one rename both restores and marks it."""
    has_checkpoint_id = _read_format(staged_file) > 1
    with open_editor(staged_file) as editor:
        editor.write("notes", RESTORE_MARKER_KEY, b"1")
        # If the restore is killed before it deletes the old journal, that must not be applied to the new store.
        if has_checkpoint_id:
            editor.write("state", CHECKPOINT_ID_KEY, os.urandom(8))
