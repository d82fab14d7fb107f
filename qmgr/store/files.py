"""Locks a data directory, opens its files, and sizes LMDB's memory map."""

import mmap
import os
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Final

import lmdb

from qmgr.errors import InUse, StoreFailed
from qmgr.platform import fsutil, limits
from qmgr.store.journal import JOURNAL_FILE
from qmgr.store.page_check import find_page_faults
from qmgr.store.trees import TREES

DATA_FILE: Final = "store.mdb"
LOCK_FILE: Final = "qmgr.lock"
#: LMDB's table of readers, which it creates when it is missing.
READERS_FILE: Final = DATA_FILE + "-lock"
#: The name prefix of a subdirectory that preserves a store which another has replaced.
REPLACED_PREFIX: Final = "replaced-"
#: The map is at least this much larger than the file, since it cannot grow within a transaction.
MAP_MARGIN: Final = 256 << 20
#: A repair may copy a tree twice in one transaction, so the first map has space for that.
_REPAIR_GROWTH_FACTOR: Final = 3


def lock_directory(directory: Path, name: str = LOCK_FILE) -> int:
    """Create and lock the data directory, and return a descriptor that holds the lock until it is closed.

    LMDB itself would let several processes write to the store. Raises `InUse` if another process holds the lock.
    """
    try:
        fsutil.ensure_directory(directory, parent_mode=0o777)
        lock = fsutil.open_for_owner(directory / name, os.O_RDWR)
    except OSError as error:
        raise StoreFailed(f"Cannot use the data directory {directory}: {error.strerror}.") from None
    if not fsutil.try_lock_file(lock):
        owner_pid = os.read(lock, 20).decode(errors="replace").strip()
        os.close(lock)
        raise InUse(f"The data directory {directory} is in use by another qmgr (process {owner_pid}).")
    os.ftruncate(lock, 0)
    os.write(lock, b"%d\n" % os.getpid())
    return lock


def get_max_map_size() -> int:
    """Return the largest map that fits under `ulimit -v`, which also has to hold the rest of the process."""
    limit = limits.get_address_space_limit()
    return 1 << 46 if limit is None else max(limit - (2 << 30), limit // 4)


def compute_map_size(file_size: int) -> int:
    """Return the size of map for a file that may reach `file_size` before the map is sized again."""
    size = min(file_size + file_size // 4 + 2 * MAP_MARGIN, get_max_map_size())
    return size - size % mmap.PAGESIZE


def open_lmdb(directory: Path, *, readonly: bool = False) -> lmdb.Environment:
    """Open the store file in `directory`, and create it unless `readonly` is set. Raises `StoreFailed`."""
    path = directory / DATA_FILE
    try:
        if not readonly:
            fsutil.ensure_file(path)
        fsutil.ensure_file(directory / READERS_FILE, like=path)
        return lmdb.open(
            str(path),
            subdir=False,
            readonly=readonly,
            map_size=compute_map_size(_REPAIR_GROWTH_FACTOR * path.stat().st_size),
            max_dbs=2 * len(TREES),
            mode=0o600,
            lib_version=0,
        )
    except (lmdb.Error, OSError) as error:
        raise StoreFailed(f"Cannot open the store in {directory}: {error}.") from None


def open_checked_lmdb(directory: Path, *, has_run: bool) -> lmdb.Environment:
    """Open the store file in `directory` for writing. Raises `StoreFailed` if it is missing or truncated.

    LMDB would treat an emptied file as a new store, and crash with SIGBUS on a truncated one. `has_run` is true if a
    node has used the directory before. If it has not, a missing file is created.
    """
    path = directory / DATA_FILE
    if has_run and not (path.exists() and path.stat().st_size):
        raise StoreFailed(
            f"{path} is missing or empty, though the node has run there. "
            f"Restore a backup or, to start with no messages, delete {directory / JOURNAL_FILE}."
        )
    env = open_lmdb(directory)
    # An intact file may lack free pages at its end, so only a check of its pages can prove a truncation.
    may_be_truncated = path.stat().st_size < get_used_size(env)
    if may_be_truncated and find_page_faults(path):
        env.close()
        raise StoreFailed(f"{path} is truncated. Restore a backup.")
    return env


def open_unlocked_lmdb(path: Path, *, readonly: bool) -> lmdb.Environment:
    """Open the store file at `path` without a reader table. No other process may use the file meanwhile."""
    return lmdb.open(
        str(path),
        map_size=compute_map_size(path.stat().st_size),
        subdir=False,
        readonly=readonly,
        lock=False,
        max_dbs=2 * len(TREES),
        lib_version=0,
    )


def choose_replaced_directory(data_directory: Path) -> Path:
    """Return an unused path `replaced-TIME` in `data_directory`, in which to preserve a store. Nothing is created."""
    name = f"{REPLACED_PREFIX}{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
    candidates = (data_directory / (f"{name}-{number}" if number else name) for number in count())
    return next(path for path in candidates if not path.exists())


def open_journal_file(directory: Path) -> int:
    """Open or create the journal in `directory` for writing, and return its descriptor. Raises `StoreFailed`."""
    try:
        return fsutil.open_for_owner(directory / JOURNAL_FILE, os.O_WRONLY)
    except OSError as error:
        raise StoreFailed(f"Cannot open {directory / JOURNAL_FILE}: {error.strerror}.") from None


def get_used_size(env: lmdb.Environment) -> int:
    """Return the offset at which the last page of the last checkpoint ends."""
    return (env.info()["last_pgno"] + 1) * env.stat()["psize"]


def get_file_identity(path: str) -> tuple[int, int] | None:
    """Return the device and inode number of `path`, or None if it does not exist."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino
