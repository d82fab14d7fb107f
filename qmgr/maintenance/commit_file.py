"""Records a node's last commit outside its data directory, so that an older copy of that directory is detected.

The file is written after each commit is durable, and is never synced. It can therefore only lag behind the store, so a
crash, a moved data directory or a failover causes no false positive. It has records for several stores, because a node
may be started empty before its copy is restored.

A backup of the data directory's parent includes that file. A second file beside the network file, which is written
only when the node starts, detects the restore of such a backup if the node has started since it was taken.
"""

import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from xxhash import xxh3_64_digest

from qmgr.config import Network
from qmgr.maintenance.check_context import try_decode
from qmgr.maintenance.findings import Finding
from qmgr.platform import fsutil
from qmgr.store import snapshot
from qmgr.store.clock import to_datetime
from qmgr.store.meta import Meta
from qmgr.store.replica import STANDBY_FILE
from qmgr.store.restores import RESTORE_MARKER_KEY
from qmgr.store.store import MAX_RETAINED_RUNS, RUNS_KEY, Store

_FIELDS: Final = struct.Struct(">QQQQ")
_RECORD_SIZE: Final = _FIELDS.size + 8
_MAX_STORES: Final = 8


class _LastCommit(NamedTuple):
    store: int
    run: int
    commit: int
    running_time: int


def _encode_record(*values: int) -> bytes:
    """Encode the fields of a `_LastCommit`."""
    fields = _FIELDS.pack(*values)
    return fields + xxh3_64_digest(fields)


class CommitFile:
    """An open commit file, with the records that it had when it was opened."""

    def __init__(self, store: Store, descriptor: int) -> None:
        self._store = store
        self._descriptor = descriptor
        self._records = _read_records(descriptor)

    def is_store_older(self) -> bool:
        """Whether the store lacks the commit that the file named when it was opened."""
        return _lacks_last_commit(self._records, self._store.meta, self._store.get_timeline().runs)

    def start_recording(self) -> None:
        """Make this store's record the first in the file. Call it after committing the result of `is_store_older`."""
        other_records = [record for record in self._records if record.store != self._store.meta.store_id]
        self.record_commit(b"".join(_encode_record(*record) for record in other_records[: _MAX_STORES - 1]))

    def record_commit(self, other_records: bytes = b"") -> None:
        """Record the commit that has just become durable, and write the encoded `other_records` after it."""
        meta, commit = self._store.meta, self._store.durable_commit
        record = _encode_record(meta.store_id, meta.run_id, commit.number, commit.running_time)
        try:
            os.pwrite(self._descriptor, record + other_records, 0)
        except OSError:
            # A stale file only weakens the detection, so a full disk must not stop the node.
            return

    def close(self) -> None:
        os.close(self._descriptor)
        # The node commits once more as it stops, and that write must not reach a reused descriptor.
        self._descriptor = -1


def open_commit_files(store: Store, network: Network) -> list[CommitFile]:
    """Open the node's commit file at each of its paths that is writable. Record every commit in the first."""
    commit_files = []
    for path in _list_paths(network, store.meta.node):
        with suppress(OSError):
            commit_files.append(CommitFile(store, fsutil.open_for_owner(path, os.O_RDWR)))
    return commit_files


def delete_commit_files(network: Network, node: str) -> None:
    """Delete the commit files of `node`, where they are writable."""
    for path in _list_paths(network, node):
        with suppress(OSError):
            path.unlink()


def check_last_commit(network: Network, node: str) -> Finding | None:
    """Return a finding if the store of `node` lacks the last commit in its commit file, and no restore explains it."""
    if (network.nodes[node].data / STANDBY_FILE).exists():
        # A standby lags behind the active instance, with which it may share the file.
        return None
    records = []
    # The file is read before the store, so that a running node's commits cannot put it ahead.
    for path in _list_paths(network, node):
        with suppress(OSError), path.open("rb") as file:
            records += _read_records(file.fileno())
    with snapshot.open_directory_snapshot(network.nodes[node].data) as store_snapshot:
        meta = store_snapshot.meta
        runs = [
            *(try_decode(store_snapshot.get("notes", RUNS_KEY), list[tuple[int, int]]) or []),
            (meta.run_id, meta.commit_number),
        ]
        if store_snapshot.get("notes", RESTORE_MARKER_KEY) is not None or not _lacks_last_commit(records, meta, runs):
            return None
    return Finding(
        "journal",
        f"The store lacks commits that were confirmed after {to_datetime(meta.wall_time):%Y-%m-%d %H:%M:%S} UTC. "
        "It is an older copy, or the end of its journal was damaged or deleted.",
    )


def _list_paths(network: Network, node: str) -> list[Path]:
    directories = dict.fromkeys((network.nodes[node].data.parent, network.path.parent))
    return [directory / f".{node}.last-commit" for directory in directories]


def _read_records(descriptor: int) -> list[_LastCommit]:
    content, records = os.pread(descriptor, _MAX_STORES * _RECORD_SIZE, 0), []
    for offset in range(0, len(content) - _RECORD_SIZE + 1, _RECORD_SIZE):
        record = _LastCommit(*_FIELDS.unpack_from(content, offset))
        if _encode_record(*record) == content[offset : offset + _RECORD_SIZE]:
            records.append(record)
    return records


def _lacks_last_commit(records: list[_LastCommit], meta: Meta, runs: list[tuple[int, int]]) -> bool:
    """Return whether `records` has a later commit than the store. `runs` has its runs, each with its last commit."""
    record = next((record for record in records if record.store == meta.store_id), None)
    if record is None:
        return False
    commits = dict(runs)
    if record.run in commits:
        return record.commit > commits[record.run]
    # A store that has started many times on another machine no longer lists the run.
    return len(commits) <= MAX_RETAINED_RUNS or record.running_time > meta.running_time
