"""Changes rows in a copy of a store file that no node has open, such as a backup or a staged restore."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from qmgr.errors import StoreFailed
from qmgr.store import recovery
from qmgr.store.checksums import append_checksum
from qmgr.store.files import open_unlocked_lmdb
from qmgr.store.journal import Change
from qmgr.store.trees import FORMAT_1_TREES, TREES


class StoreEditor:
    """Writes rows to a store file of either format. `open_editor` creates one."""

    def __init__(self, env: lmdb.Environment, txn: "lmdb.Transaction[bytes]", path: Path) -> None:
        self._txn = txn
        self._handles = recovery.open_trees(env, txn)
        self._format = recovery.read_format(self._get_stored, path)

    def write(self, tree: str, key: bytes, value: bytes | None) -> None:
        """Set a row, with its checksum and its mirror row if the format has those. `value=None` deletes the row."""
        tree_index = TREES.index(tree)
        changes: list[Change] = [(tree_index, key, value)]
        # The migration adds checksums only to the trees of format 1.
        if self._format > 1 or tree not in FORMAT_1_TREES:
            changes = [(tree_index, key, None if value is None else append_checksum(tree_index, key, value))]
            changes += recovery.get_mirror_changes(changes)
        self.apply_changes(changes)

    def apply_changes(self, changes: list[Change]) -> None:
        """Apply `changes` as they are. Their values must already have checksums, as those of a journal do."""
        recovery.apply_changes(self._txn, self._handles, changes)

    def _get_stored(self, tree: str, key: bytes) -> bytes | None:
        return self._txn.get(key, None, self._handles[TREES.index(tree)])


@contextmanager
def open_editor(path: Path) -> Iterator[StoreEditor]:
    """Yield an editor for the store file at `path`, and commit and sync its changes when the block ends.

    The changes must not exceed the capacity of a journal. Raises `StoreFailed` if they cannot be written.
    """
    try:
        with open_unlocked_lmdb(path, readonly=False) as env, env.begin(write=True) as txn:
            yield StoreEditor(env, txn, path)
    except lmdb.Error as error:
        raise StoreFailed(f"Cannot finish the copy in {path.parent} ({error}). Is that disk full?") from None
