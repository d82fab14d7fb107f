"""Finds orphaned stores: unused stores in or beside a data directory that hold undelivered messages."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from qmgr.errors import QmgrError
from qmgr.maintenance.replaced import is_same_store
from qmgr.maintenance.salvage_source import get_source_id, open_source
from qmgr.maintenance.verify import is_daemon_listening
from qmgr.platform import fsutil
from qmgr.store.files import DATA_FILE, REPLACED_PREFIX

#: A file in the data directory with the id of each salvaged source, one per line. Other nodes read it too.
SALVAGED_FILE: Final = "salvaged"


class OrphanedStore(NamedTuple):
    """An unused store that holds undelivered messages, or may hold some."""

    directory: Path
    source_id: str
    #: `node` and `message_count` are None if damage makes them unreadable.
    node: str | None
    message_count: int | None


class OrphanFinder:
    """Scans for orphaned stores, and caches each until its file changes. It blocks, so call it in a thread."""

    def __init__(self, data_directory: Path) -> None:
        self._data_directory = data_directory
        self._inspected_stores: dict[tuple[Path, str], OrphanedStore] = {}

    def find_orphans(self, nodes: Collection[str], data_directories: Collection[Path]) -> list[OrphanedStore]:
        """Return the replaced stores and the stores of nodes other than `nodes`, apart from `data_directories`."""
        parent = self._data_directory.parent
        replaced_directories = [
            path for path in _list_directories(self._data_directory) if path.name.startswith(REPLACED_PREFIX)
        ]
        candidates = replaced_directories + _list_directories(parent, excluded_paths=data_directories)
        previous_stores, self._inspected_stores = self._inspected_stores, {}
        if not candidates:
            return []
        salvaged_ids = {
            source_id
            for directory in {self._data_directory, *_list_directories(parent)}
            for source_id in _read_salvaged_ids(directory)
        }
        for directory in candidates:
            with suppress(OSError):
                store_file = directory / DATA_FILE
                key = directory, get_source_id(store_file)
                is_live = is_same_store(store_file, self._data_directory) or is_daemon_listening(directory)
                if key[1] not in salvaged_ids and not is_live and os.access(store_file, os.R_OK):
                    self._inspected_stores[key] = previous_stores.get(key) or _inspect_store(*key)
        return [
            store
            for store in self._inspected_stores.values()
            if store.message_count != 0 and (store.directory in replaced_directories or store.node not in nodes)
        ]


def record_salvaged(data_directory: Path, source_id: str) -> None:
    """Record in `data_directory` that the source `source_id` has been salvaged. Raises `OSError`."""
    if source_id not in _read_salvaged_ids(data_directory):
        with open(fsutil.open_for_owner(data_directory / SALVAGED_FILE, os.O_WRONLY | os.O_APPEND), "ab") as file:
            file.write(f"{source_id}\n".encode())


def _read_salvaged_ids(data_directory: Path) -> list[str]:
    try:
        return (data_directory / SALVAGED_FILE).read_text(errors="replace").split()
    except OSError:
        return []


def _list_directories(parent: Path, excluded_paths: Collection[Path] = ()) -> list[Path]:
    try:
        return sorted(path for path in parent.iterdir() if path not in excluded_paths and os.path.isdir(path))
    except OSError:
        return []


def _inspect_store(directory: Path, source_id: str) -> OrphanedStore:
    try:
        with open_source(directory / DATA_FILE) as source:
            message_count = source.count_undelivered()
            is_count_unknown = not message_count and source.list_file_damage()
            return OrphanedStore(directory, source_id, source.node, None if is_count_unknown else message_count)
    except QmgrError:
        return OrphanedStore(directory, source_id, None, None)
