"""Reads the trees of an LMDB 0.9 file without LMDB, which trusts its file and may crash on a damaged page.

The file is only read: no lock file is created and nothing is mapped. A page that is missing or malformed is skipped
together with its subtree, and is listed in `damaged_pages`.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Final, NamedTuple

from qmgr.errors import Corrupt

#: The page's number, its flags, and the end of its array of node offsets.
_PAGE_HEADER: Final = struct.Struct("<Q2xHH2x")
#: The size of the value, or the low half of a child's page number; flags, or its high half; the size of the key.
_NODE_HEADER: Final = struct.Struct("<IHH")
#: After a meta page's header: the magic number, the page size, the main tree's root, and the transaction's number.
_META: Final = struct.Struct("<16xI20xI44x40xQ8xQ")
#: A named tree's record in the main tree ends with its root.
_TREE_RECORD: Final = struct.Struct("<40xQ")
_MAGIC: Final = 0xBEEFC0DE
_PAGE_SIZES: Final = (4096, 8192, 16384, 32768)
_EMPTY_TREE: Final = (1 << 64) - 1
_BRANCH_PAGE: Final = 0x01
_LEAF_PAGE: Final = 0x02
_OVERFLOW_NODE: Final = 0x01
_MAX_DEPTH: Final = 32
#: No value in a store is larger, so a larger size is damage.
_MAX_VALUE_SIZE: Final = 64 << 20


class _OverflowValue(NamedTuple):
    page_number: int
    size: int


class _Page(NamedTuple):
    keys: list[bytes]
    #: A branch has children, and a leaf has values.
    children: list[int]
    values: list[bytes | _OverflowValue]
    is_sorted: bool = True


class PageReader:
    """Reads the raw rows of the file at `path`, as of its last checkpoint. Raises `Corrupt` without a valid header."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        self._file_size = os.fstat(self._descriptor).st_size
        #: The numbers of the pages that could not be read so far, by tree. The list of trees is under "".
        self.damaged_pages: dict[str, set[int]] = {}
        self._load_page = lru_cache(maxsize=256)(self._parse_page)
        try:
            self._page_size, main_root = self._read_header(path)
            self._roots = {
                key.decode(errors="replace"): _TREE_RECORD.unpack(value)[0]
                for key, value in self._iter_subtree("", main_root, b"", ())
                if len(value) == _TREE_RECORD.size
            }
        except BaseException:
            self.close()
            raise

    def get(self, tree: str, key: bytes) -> bytes | None:
        """Return the value of `key`, or None if it is missing or unreadable."""
        return next((value for row_key, value in self.iter_rows(tree, key) if row_key == key), None)

    def iter_rows(self, tree: str, prefix: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """Yield each readable key that starts with `prefix`, whole and in order, with its value."""
        return self._iter_subtree(tree, self._roots.get(tree, _EMPTY_TREE), prefix, ())

    def close(self) -> None:
        """Close the file."""
        os.close(self._descriptor)

    def _read_header(self, path: Path) -> tuple[int, int]:
        """Return the page size and the main tree's root, from the later of the two meta pages."""
        candidates = []
        for offset in (0, *_PAGE_SIZES):
            data = self._read(offset, _META.size)
            if len(data) == _META.size:
                magic, page_size, main_root, transaction = _META.unpack(data)
                if magic == _MAGIC and page_size in _PAGE_SIZES and offset in (0, page_size):
                    candidates.append((transaction, page_size, main_root))
        if not candidates:
            raise Corrupt(f"{path} is not a store, or both of its header pages are damaged.")
        if len(candidates) == 1:
            # The damaged meta page may have been the more recent one.
            self.damaged_pages[""] = {0}
        return max(candidates)[1:]

    def _iter_subtree(
        self, tree: str, number: int, prefix: bytes, ancestors: tuple[int, ...]
    ) -> Iterator[tuple[bytes, bytes]]:
        """Yield the rows below page `number` whose keys start with `prefix`."""
        if number == _EMPTY_TREE:
            return
        page = None if number in ancestors or len(ancestors) > _MAX_DEPTH else self._load_page(number)
        if page is None:
            self.damaged_pages.setdefault(tree, set()).add(number)
            return
        for index in _find_nodes(page, prefix):
            if page.children:
                yield from self._iter_subtree(tree, page.children[index], prefix, (*ancestors, number))
                continue
            value = self._read_value(page.values[index])
            if value is None:
                self.damaged_pages.setdefault(tree, set()).add(number)
            else:
                yield page.keys[index], value

    def _parse_page(self, number: int) -> _Page | None:
        data = self._read(number * self._page_size, self._page_size)
        page = _Page([], [], [])
        try:
            stored_number, flags, offsets_end = _PAGE_HEADER.unpack_from(data)
            if stored_number != number or not flags & (_BRANCH_PAGE | _LEAF_PAGE) or offsets_end <= _PAGE_HEADER.size:
                return None
            offsets = struct.unpack_from(f"<{(offsets_end - _PAGE_HEADER.size) // 2}H", data, _PAGE_HEADER.size)
            for offset in offsets:
                size, node_flags, key_size = _NODE_HEADER.unpack_from(data, offset)
                key_end = offset + _NODE_HEADER.size + key_size
                page.keys.append(data[key_end - key_size : key_end])
                if flags & _BRANCH_PAGE:
                    page.children.append(node_flags << 32 | size)
                elif node_flags & _OVERFLOW_NODE:
                    page.values.append(_OverflowValue(int.from_bytes(data[key_end : key_end + 8], "little"), size))
                else:
                    page.values.append(data[key_end : key_end + size])
        except struct.error:
            return None
        # The first key of a branch covers every key before its second.
        compared_keys = page.keys[1:] if page.children else page.keys
        return page._replace(is_sorted=compared_keys == sorted(compared_keys)) if page.keys else None

    def _read_value(self, value: bytes | _OverflowValue) -> bytes | None:
        if isinstance(value, bytes):
            return value
        if value.size > _MAX_VALUE_SIZE:
            return None
        data = self._read(value.page_number * self._page_size + _PAGE_HEADER.size, value.size)
        return data if len(data) == value.size else None

    def _read(self, offset: int, size: int) -> bytes:
        """Return fewer bytes than `size` at the end of the file, or at a sector that the disk cannot read."""
        try:
            return os.pread(self._descriptor, size, offset) if offset < self._file_size else b""
        except OSError:
            return b""


def _find_nodes(page: _Page, prefix: bytes) -> Sequence[int]:
    """Return the indexes of the nodes that have a key with `prefix`, or that may lead to one."""
    keys = page.keys
    if not page.is_sorted:
        # A damaged key must not hide its neighbors.
        return [index for index, key in enumerate(keys) if page.children or key.startswith(prefix)]
    if page.children:
        first_index = bisect_right(keys, prefix, 1) - 1
        return range(first_index, bisect_right(keys, prefix, first_index + 1, key=lambda key: key[: len(prefix)]))
    first_index = bisect_left(keys, prefix)
    return range(first_index, bisect_right(keys, prefix, first_index, key=lambda key: key[: len(prefix)]))
