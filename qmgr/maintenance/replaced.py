"""Keeps the store that a restore replaces, in `replaced-TIME/`.

The old file is hard-linked into a hidden directory, so that it needs no copy and stays at its path until the new store
replaces it. That directory gets its final name only once the link no longer refers to the live store.
"""

import shutil
from pathlib import Path
from typing import Final

from qmgr.maintenance.store_copy import write_private_file
from qmgr.platform import fsutil
from qmgr.store.files import DATA_FILE, REPLACED_PREFIX, choose_replaced_directory
from qmgr.store.journal import JOURNAL_FILE, read_journal

#: The new store, until it is renamed to `DATA_FILE`.
STAGED_FILE: Final = "restoring.partial"


def link_replaced_store(data_directory: Path) -> Path:
    """Link the store in `data_directory` into a hidden directory. Returns the final path of that directory."""
    final_directory = choose_replaced_directory(data_directory)
    hidden_directory = data_directory / f".{final_directory.name}"
    fsutil.ensure_directory(hidden_directory)
    # The journal is copied, because a node that starts after an interrupted restore overwrites it in place.
    write_private_file(hidden_directory / JOURNAL_FILE, [read_journal(data_directory)])
    (hidden_directory / DATA_FILE).hardlink_to(data_directory / DATA_FILE)
    fsutil.sync_directory(hidden_directory)
    return final_directory


def finish_restore(data_directory: Path) -> None:
    """Give the replaced store its final name, or remove the link if the store was not replaced.

    This also cleans up after a restore that was killed at any point. The caller must hold the lock on `data_directory`.
    """
    (data_directory / STAGED_FILE).unlink(missing_ok=True)
    for hidden_directory in data_directory.glob(f".{REPLACED_PREFIX}*"):
        if (hidden_directory / DATA_FILE).exists() and not is_same_store(hidden_directory / DATA_FILE, data_directory):
            hidden_directory.rename(data_directory / hidden_directory.name.removeprefix("."))
        else:
            shutil.rmtree(hidden_directory)
        fsutil.sync_directory(data_directory)


def is_same_store(store_file: Path, data_directory: Path) -> bool:
    """Return whether `store_file` is the store in `data_directory`, or a link to it."""
    return (data_directory / DATA_FILE).exists() and store_file.samefile(data_directory / DATA_FILE)
