"""Writes an open store back to its data directory, after its file was deleted, moved or replaced there."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

import lmdb

from qmgr.errors import InUse, StoreFailed
from qmgr.platform import fsutil
from qmgr.store.files import DATA_FILE, READERS_FILE, choose_replaced_directory, lock_directory
from qmgr.store.journal import JOURNAL_FILE

RETRY_INTERVAL: Final = 10.0
_PARTIAL_FILE: Final = "write-back.partial"


def write_back_store(env: lmdb.Environment, directory: Path) -> None:
    """Make the last checkpoint of `env` the store of `directory`. The caller must not hold that directory's lock.

    The open file may be the only copy, and would be gone if the process exited. So this retries until it succeeds.
    Raises `StoreFailed` if another process has started a store there, after saving the copy beside that one.
    """
    while True:
        try:
            fsutil.ensure_directory(directory, parent_mode=0o777)
            _install_copy(_write_copy(env, directory), directory)
        except (lmdb.Error, OSError) as error:
            fields = {"directory": str(directory), "reason": f"{error}. Fix that, and do not stop the node."}
            logging.getLogger("qmgr").error("store not written back", extra={"fields": fields})
            time.sleep(RETRY_INTERVAL)
        else:
            return


def _write_copy(env: lmdb.Environment, directory: Path) -> Path:
    path = directory / _PARTIAL_FILE
    path.unlink(missing_ok=True)
    with open(fsutil.create_for_owner(path), "wb") as file:
        env.copyfd(file.fileno(), compact=True)
        os.fsync(file.fileno())
    return path


def _install_copy(copy_path: Path, directory: Path) -> None:
    replaced_directory = choose_replaced_directory(directory)
    try:
        lock = lock_directory(directory)
    except InUse as error:
        fsutil.ensure_directory(replaced_directory)
        copy_path.rename(replaced_directory / DATA_FILE)
        fsutil.sync_directory(replaced_directory)
        raise StoreFailed(
            f"{error} This node's store is now in {replaced_directory}. Run: qmgr salvage {replaced_directory}"
        ) from None
    try:
        if (directory / DATA_FILE).exists():
            fsutil.ensure_directory(replaced_directory)
            for name in (JOURNAL_FILE, DATA_FILE):
                with suppress(FileNotFoundError):
                    (directory / name).rename(replaced_directory / name)
            fsutil.sync_directory(replaced_directory)
        (directory / READERS_FILE).unlink(missing_ok=True)
        copy_path.rename(directory / DATA_FILE)
        fsutil.sync_directory(directory)
    finally:
        os.close(lock)
