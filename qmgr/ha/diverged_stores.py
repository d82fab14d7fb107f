"""Keeps the stores that a standby cannot continue, until the active instance has a copy to salvage.

Such a store is *set aside* in a subdirectory. Once the standby has caught up, it is deleted if the log contains all of
its commits. Otherwise it is uploaded, and stays on the disk as `replaced-TIME`.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Final

from qmgr.errors import Corrupt, StoreFailed
from qmgr.maintenance.orphans import record_salvaged
from qmgr.maintenance.salvage_source import get_source_id
from qmgr.platform import fsutil
from qmgr.store.database import REPAIR_FILE
from qmgr.store.files import DATA_FILE, READERS_FILE, choose_replaced_directory
from qmgr.store.journal import JOURNAL_FILE
from qmgr.store.replica import Replica, StoreHistory

_SET_ASIDE_PREFIX: Final = "set-aside-"
#: The directory that receives a store's files. It is renamed once it has them all.
_STAGING_DIRECTORY: Final = "setting-aside"


def set_store_aside(data_directory: Path) -> None:
    """Move the closed store out of `data_directory`, whose lock the caller must hold."""
    fsutil.ensure_directory(data_directory / _STAGING_DIRECTORY)
    fsutil.sync_directory(data_directory)
    finish_setting_aside(data_directory)


def finish_setting_aside(data_directory: Path) -> None:
    """Complete a `set_store_aside` that was interrupted, if any. Call it before opening the store."""
    staging_directory = data_directory / _STAGING_DIRECTORY
    if not staging_directory.exists():
        return
    for name in (JOURNAL_FILE, REPAIR_FILE, DATA_FILE):
        with suppress(FileNotFoundError):
            (data_directory / name).rename(staging_directory / name)
    (data_directory / READERS_FILE).unlink(missing_ok=True)
    fsutil.sync_directory(staging_directory)
    numbers = [int(path.name.removeprefix(_SET_ASIDE_PREFIX)) for path in list_set_aside_stores(data_directory)]
    staging_directory.rename(data_directory / f"{_SET_ASIDE_PREFIX}{max(numbers, default=0) + 1}")
    fsutil.sync_directory(data_directory)


def list_set_aside_stores(data_directory: Path) -> list[Path]:
    """Return the directories of the stores that await `settle_set_aside_stores`."""
    return sorted(data_directory.glob(f"{_SET_ASIDE_PREFIX}[0-9]*"))


def settle_set_aside_stores(
    data_directory: Path, history: StoreHistory, upload_store: Callable[[Path], object]
) -> Iterator[tuple[Path, bool]]:
    """Delete the stores that `history` contains, and pass each other one to `upload_store`.

    Yields the final directory of each store that is kept, and whether it was uploaded. One that cannot be opened is
    not, and is reported as an orphaned store.
    """
    for directory in list_set_aside_stores(data_directory):
        is_uploaded = False
        with suppress(Corrupt, StoreFailed):
            with closing(Replica(directory)) as replica:
                is_contained = replica.is_empty or history.contains(replica.get_position())
                if not is_contained:
                    replica.write_checkpoint()
            if is_contained:
                shutil.rmtree(directory)
                continue
            upload_store(directory)
            record_salvaged(data_directory, get_source_id(directory / DATA_FILE))
            is_uploaded = True
        final_directory = directory.rename(choose_replaced_directory(data_directory))
        fsutil.sync_directory(data_directory)
        yield final_directory, is_uploaded
