"""Applies a store's journal to its last checkpoint, in either format."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Final

import lmdb
import msgspec

from qmgr.errors import Corrupt, StoreFailed
from qmgr.store.checksums import (
    BLOBS,
    FORMAT_KEY,
    FORMAT_VALUE,
    MIRROR,
    MIRRORED_TREES,
    STATE,
    get_mirror_key,
    is_row_intact,
    iter_bit_flips,
    strip_checksum,
)
from qmgr.store.format_1 import parse_format_1_journal
from qmgr.store.journal import Change, JournalContents, parse_journal
from qmgr.store.meta import FORMAT, Meta
from qmgr.store.records import DECODE_ERRORS
from qmgr.store.trees import TREES

#: Keys in the tree "state".
META_KEY: Final = b"meta"
CHECKPOINT_ID_KEY: Final = b"checkpoint"
MIGRATION_KEY: Final = b"migration"
#: The key prefix of the `ReceiveState` rows.
RECEIVE_STATE_PREFIX: Final = b"a"

#: Returns the stored value of a key in a tree, with its checksum unchecked.
StoredGetter = Callable[[str, bytes], bytes | None]


def read_format(get_stored: StoredGetter, path: Path) -> int:
    """Return the store's format. Raises `StoreFailed` if it is newer than this release."""
    stored_value = get_stored("state", FORMAT_KEY) or b""
    if not stored_value.isdigit() or FORMAT_VALUE in iter_bit_flips(stored_value):
        return FORMAT
    if int(stored_value) > FORMAT:
        raise StoreFailed(
            f"The store in {path} has format {int(stored_value)}, and this release supports formats up to {FORMAT}. "
            "Run it with the newer qmgr that wrote it."
        )
    return int(stored_value)


def read_mirrored_value(get_stored: StoredGetter, key: bytes) -> bytes | None:
    """Return a value of the tree "state" from whichever of its two rows is intact."""
    for stored_value in (get_stored("state", key), get_stored("mirror", get_mirror_key(STATE, key))):
        value = strip_checksum(STATE, key, stored_value or b"")
        if value is not None:
            return value
    return None


def decode_meta(value: bytes | None, path: Path) -> Meta:
    """Decode the `Meta` of the store at `path`. Raises `Corrupt` if `value` is None or cannot be decoded."""
    try:
        return msgspec.msgpack.decode(value or b"", type=Meta)
    except DECODE_ERRORS:
        raise Corrupt(
            f"The store in {path} has no readable metadata record, so its node is unknown. Restore a backup."
        ) from None


def read_journal_contents(get_stored: StoredGetter, journal: bytes, path: Path) -> JournalContents:
    """Return what `journal` adds to the checkpoint that `get_stored` reads, including the changes to the mirror."""
    if read_format(get_stored, path) == 1:
        return parse_format_1_journal(get_stored("state", META_KEY) or b"", journal)
    checkpoint_id = read_mirrored_value(get_stored, CHECKPOINT_ID_KEY)
    if checkpoint_id is None:
        if get_stored("state", FORMAT_KEY) or get_stored("state", META_KEY):
            raise StoreFailed(
                f"Both copies of the checkpoint id in {path} are damaged. Move that directory away, "
                "start the node, and run: qmgr salvage DIR"
            )
        return JournalContents()
    contents = parse_journal(checkpoint_id, journal)
    if contents.lost_commits:
        # Positions stay as they were before the loss, so that peers resend what the lost commits had received.
        first_loss = contents.lost_commits[0].change_index
        contents.changes[first_loss:] = [
            change for change in contents.changes[first_loss:] if not _is_receive_state(change)
        ]
    contents.changes += get_mirror_changes(contents.changes)
    return contents


def get_mirror_changes(changes: Iterable[Change]) -> list[Change]:
    """Return the changes that keep the mirror equal to the mirrored trees after `changes`."""
    return [
        (MIRROR, get_mirror_key(tree, key), stored_value)
        for tree, key, stored_value in changes
        if tree in MIRRORED_TREES
    ]


def open_trees(env: lmdb.Environment, txn: "lmdb.Transaction[bytes]") -> list["lmdb._Database"]:
    """Return the handle of each of `TREES`, creating those that are missing. `txn` must be a write transaction."""
    return [env.open_db(name.encode(), txn=txn) for name in TREES]


def may_miss_rows(txn: "lmdb.Transaction[bytes]", trees: list["lmdb._Database"], changes: list[Change]) -> bool:
    """Return whether one of `changes` may refer to a row whose key is damaged. Call this before applying them.

    Such a row must be repaired while the journal still exists, or the repair would restore its outdated value. A search
    for the original key ends beside it. Chunks of content are not checked, since no entry refers to an outdated one.
    """
    cursors = [txn.cursor(tree) for tree in trees]
    for tree, key in {(tree, key) for tree, key, _ in changes if tree != BLOBS}:
        cursor = cursors[tree]
        has_next = cursor.set_range(key)
        if has_next and cursor.key() == key:
            continue
        if has_next and not is_row_intact(tree, *cursor.item()):
            return True
        if (cursor.prev() if has_next else cursor.last()) and not is_row_intact(tree, *cursor.item()):
            return True
    return False


def apply_changes(txn: "lmdb.Transaction[bytes]", trees: list["lmdb._Database"], changes: list[Change]) -> None:
    """Write `changes` to `txn` as they are. `trees` is the result of `open_trees`."""
    for tree, key, stored_value in changes:
        if stored_value is None:
            txn.delete(key, db=trees[tree])
        else:
            txn.put(key, stored_value, db=trees[tree])


def _is_receive_state(change: Change) -> bool:
    return change[0] == STATE and change[1].startswith(RECEIVE_STATE_PREFIX)
