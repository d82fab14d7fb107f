"""Carries changes of the network file from one instance to the next, since commands edit only the active one's."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

import msgspec

from qmgr.broker.log import Log
from qmgr.config import Network
from qmgr.config.loading import compute_digest, read_text
from qmgr.errors import ConfigError
from qmgr.platform import fsutil
from qmgr.store.key_value import KeyValueTable
from qmgr.store.records import Record
from qmgr.store.snapshot import open_directory_snapshot
from qmgr.store.store import Store

_NAMESPACE: Final = "ha"
_NAME: Final = "network file"
_MAX_EARLIER_DIGESTS: Final = 1000
#: The suffix of the copy that an instance keeps of the file that it does not run: its own, or the stored one.
REPLACED_SUFFIX: Final = ".replaced"
#: A file in the data directory with the digest of the network file that this instance last had in common with the node.
_OWN_DIGEST_FILE: Final = "network-digest"


class ActiveFile(Record):
    """The network file that the node last ran with."""

    text: str
    #: When it was first applied, in Unix milliseconds.
    applied_at: int
    #: The digests of the files that it has replaced.
    earlier_digests: list[str]


class OutdatedFile(NamedTuple):
    """An instance's own file that could not be replaced."""

    #: None if it is unreadable.
    digest: str | None
    problem_text: str


def record_active_file(store: Store, network: Network) -> None:
    """Store the text of `network`, the node's own file, unless the store has it."""
    table = KeyValueTable(store.db, _NAMESPACE, ActiveFile)
    previous_file = table.get(_NAME)
    earlier_digests = [*previous_file.earlier_digests, compute_digest(previous_file.text)] if previous_file else []
    if earlier_digests[-1:] != [network.digest]:
        table.put(_NAME, ActiveFile(network.text, store.clock.get_wall_time(), earlier_digests[-_MAX_EARLIER_DIGESTS:]))
    _write_own_digest(store.db.directory, network.digest)


def update_own_file(data_directory: Path, path: Path, log: Log) -> OutdatedFile | None:
    """Replace the file at `path` with the one in the closed store, unless an operator has changed it more recently.

    Returns why the file is still outdated, if it is.
    """
    with open_directory_snapshot(data_directory) as snapshot:
        value = snapshot.get("notes", f"{_NAMESPACE}\0{_NAME}".encode())
    if value is None:
        return None
    active_file, target_path = msgspec.msgpack.decode(value, type=ActiveFile), path.resolve()
    active_digest, own_digest = compute_digest(active_file.text), None
    try:
        with fsutil.hold_directory_lock(target_path.parent):
            own_digest, is_newer = compute_digest(read_text(path)), path.stat().st_mtime * 1000 > active_file.applied_at
            # An operator who had the stored file here may also have reverted it to an earlier one.
            if own_digest == active_digest or (is_newer and _read_own_digest(data_directory) == active_digest):
                return None
            if is_newer and own_digest not in active_file.earlier_digests:
                _keep_overridden_file(active_file, target_path, log)
                return None
            shutil.copy2(target_path, _get_replaced_path(target_path))
            fsutil.replace_files(target_path.parent, {target_path.name: active_file.text.encode()})
    except (OSError, ConfigError) as error:
        text = (
            f"{path} is not the file that the node last ran with ({active_digest}), and cannot be replaced: {error}. "
            "Copy that file here, and run: qmgr reload"
        )
        log.log_event("network file not updated", logging.ERROR, reason=text)
        return OutdatedFile(own_digest, text)
    _write_own_digest(data_directory, active_digest)
    log.log_event("network file updated", path=str(path), digest=active_digest)
    return None


def _keep_overridden_file(active_file: ActiveFile, own_path: Path, log: Log) -> None:
    """Save the stored file beside `own_path`, which is a later edit that may lack some of its changes."""
    replaced_path = _get_replaced_path(own_path)
    reason = f"{own_path} is a later edit, and may lack changes that were made on another instance."
    with suppress(OSError):
        # This gives the copy the mode of the network file.
        shutil.copy(own_path, replaced_path)
        replaced_path.write_bytes(active_file.text.encode())
        reason += f" Compare it with {replaced_path}."
    log.log_event("stored network file overridden", logging.WARNING, reason=reason)


def _get_replaced_path(path: Path) -> Path:
    return path.with_name(path.name + REPLACED_SUFFIX)


def _read_own_digest(data_directory: Path) -> str | None:
    with suppress(OSError):
        return (data_directory / _OWN_DIGEST_FILE).read_text(errors="replace")
    return None


def _write_own_digest(data_directory: Path, digest: str) -> None:
    """The write is not synced, since without the digest a revert is only treated as an outdated copy."""
    if _read_own_digest(data_directory) != digest:
        with suppress(OSError):
            (data_directory / _OWN_DIGEST_FILE).write_text(digest)
