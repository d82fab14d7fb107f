"""Provides checksummed access to the rows of one tree.

A damaged key also misleads the B-tree's search, so that intact rows near it seem to be absent. A search is correct if
the rows on both sides of its result are intact and in order. Every search that misses its key checks those rows.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn, Protocol

import lmdb

from qmgr.store.checksums import append_checksum, append_checksums, is_row_intact, strip_checksum
from qmgr.store.trees import TREES


class RowStore(Protocol):
    """The part of `Database` that a `Table` uses."""

    trees: dict[str, "lmdb._Database"]

    @property
    def txn(self) -> "lmdb.Transaction[bytes]":
        """The open write transaction."""

    def write(self, tree: int, key: bytes, stored_value: bytes | memoryview | None) -> None:
        """Set a row to `stored_value`, which already has its checksum, or delete the row if that is None."""

    def write_rows(self, tree: int, keys: Sequence[bytes], stored_values: Sequence[bytes | memoryview]) -> None:
        """Set each row of `keys` to the value at the same index, which already has its checksum."""

    def report_damage(self, tree: str) -> NoReturn:
        """Raise `DamagedRecord` for `tree`."""


class Table:
    """The rows of one tree whose keys start with a prefix.

    Keys are passed and returned without the prefix. Any read may raise `DamagedRecord`.
    """

    __slots__ = ("_db", "_prefix", "_tree", "_tree_index")

    def __init__(self, db: RowStore, tree: str, prefix: bytes) -> None:
        self._db = db
        self._tree = db.trees[tree]
        self._tree_index = TREES.index(tree)
        self._prefix = prefix

    def get(self, key: bytes) -> bytes | None:
        """Return the value of `key`, or None if there is no such row."""
        key = self._prefix + key
        stored_value = self._db.txn.get(key, None, self._tree)
        if stored_value is None:
            self._seek(key)
            return None
        return self._get_value(key, stored_value)

    def put(self, key: bytes, value: bytes | memoryview) -> None:
        """Insert or overwrite the row `key`."""
        key = self._prefix + key
        self._db.write(self._tree_index, key, append_checksum(self._tree_index, key, value))

    def get_many(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the value of each of `keys` that has a row. Missing keys between two rows cost one search together."""
        prefix, values = self._prefix, {}
        sorted_keys, index = sorted(keys), 0
        while index < len(sorted_keys):
            row = self._seek(prefix + sorted_keys[index])
            if row is None or not row[0].startswith(prefix):
                break
            found_key = row[0][len(prefix) :]
            index = bisect_left(sorted_keys, found_key, index)
            if index < len(sorted_keys) and sorted_keys[index] == found_key:
                values[found_key] = row[1]
                index += 1
        return values

    def get_by_prefixes(self, key_prefixes: Iterable[bytes]) -> dict[bytes, list[tuple[bytes, bytes]]]:
        """Return `items` of each of `key_prefixes` that has any. The prefixes must have one length.

        Prefixes whose rows are adjacent cost one search together.
        """
        groups: dict[bytes, list[tuple[bytes, bytes]]] = {}
        rows: Iterator[tuple[bytes, bytes]] = iter(())
        row: tuple[bytes, bytes] | None = b"", b""
        for key_prefix in sorted(set(key_prefixes)):
            if row and row[0] < key_prefix:
                rows = self.iter_items(start=key_prefix)
                row = next(rows, None)
            while row and row[0].startswith(key_prefix):
                groups.setdefault(key_prefix, []).append(row)
                row = next(rows, None)
        return groups

    def put_many(self, keys: Sequence[bytes], values: Iterable[bytes]) -> None:
        """Insert or overwrite each row of `keys` with the value at the same index."""
        if self._prefix:
            keys = [self._prefix + key for key in keys]
        self._db.write_rows(self._tree_index, keys, append_checksums(self._tree_index, keys, values))

    def delete(self, key: bytes) -> None:
        """Delete the row `key` if it exists."""
        self._db.write(self._tree_index, self._prefix + key, None)

    def find_first_row(self, key: bytes, *, check_previous: bool = True) -> tuple[bytes, bytes] | None:
        """Return the key and value of the first row whose key is at least `key`, or None.

        With `check_previous=False`, damage may hide an earlier row, so the caller must be able to validate the result.
        """
        row = self._seek(self._prefix + key, check_previous=check_previous)
        if row is None or not row[0].startswith(self._prefix):
            return None
        return row[0][len(self._prefix) :], row[1]

    def find_previous_row(self, key: bytes) -> tuple[bytes, bytes] | None:
        """Return the key and value of the last row whose key is less than `key`, or None."""
        key = self._prefix + key
        cursor = self._db.txn.cursor(self._tree)
        if not (cursor.prev() if cursor.set_range(key) else cursor.last()):
            return None
        found_key, stored_value = cursor.item()
        if found_key >= key:
            self._db.report_damage(TREES[self._tree_index])
        value = self._get_value(found_key, stored_value)
        return (found_key[len(self._prefix) :], value) if found_key.startswith(self._prefix) else None

    def iter_items(self, key_prefix: bytes = b"", start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """Yield the rows whose keys begin with `key_prefix`, from the key `start` on, through one cursor.

        The caller must neither write nor commit during the iteration. `iter_rows` permits both.
        """
        prefix, prefix_size = self._prefix + key_prefix, len(self._prefix)
        first_row = self._seek(max(prefix, self._prefix + start))
        if first_row is None or not first_row[0].startswith(prefix):
            return
        cursor = self._db.txn.cursor(self._tree)
        cursor.set_range(first_row[0])
        for key, stored_value in cursor:
            value = strip_checksum(self._tree_index, key, stored_value) or self._get_value(key, stored_value)
            if not key.startswith(prefix):
                return
            yield key[prefix_size:], value

    def iter_rows(self, key_prefix: bytes = b"", start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """Yield the same rows as `iter_items`, with one search for each, so that the caller may write and commit."""
        row = self.find_first_row(max(key_prefix, start))
        while row and row[0].startswith(key_prefix):
            yield row
            row = self.find_first_row(row[0] + b"\0")

    def keys(self, key_prefix: bytes = b"") -> list[bytes]:
        """Return the keys that begin with `key_prefix`, in order."""
        return [key for key, _ in self.iter_items(key_prefix)]

    def items(self, key_prefix: bytes = b"") -> list[tuple[bytes, bytes]]:
        """Return the key and value of each row whose key begins with `key_prefix`, in order."""
        return list(self.iter_items(key_prefix))

    def clear(self, key_prefix: bytes) -> None:
        """Delete the rows whose keys begin with `key_prefix`."""
        for key in self.keys(key_prefix):
            self.delete(key)

    def _seek(self, key: bytes, *, check_previous: bool = True) -> tuple[bytes, bytes] | None:
        """Return the first row of the whole tree whose key is at least `key`, after checking the search result."""
        cursor, row = self._db.txn.cursor(self._tree), None
        if cursor.set_range(key):
            found_key, stored_value = cursor.item()
            if found_key < key:
                self._db.report_damage(TREES[self._tree_index])
            row = found_key, self._get_value(found_key, stored_value)
            if found_key == key:
                return row
        if check_previous and (cursor.prev() if row else cursor.last()):
            previous_key, stored_value = cursor.item()
            if previous_key >= key or not is_row_intact(self._tree_index, previous_key, stored_value):
                self._db.report_damage(TREES[self._tree_index])
        return row

    def _get_value(self, key: bytes, stored_value: bytes) -> bytes:
        value = strip_checksum(self._tree_index, key, stored_value)
        if value is not None:
            return value
        if not is_row_intact(self._tree_index, key, stored_value):
            self._db.report_damage(TREES[self._tree_index])
        return stored_value
