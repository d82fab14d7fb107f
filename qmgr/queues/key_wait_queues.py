"""For each ordering key of a local queue, the refs of the messages that wait for its key lock.

A wait queue keeps its lowest refs in memory, and spills the rest to the store in pages. The pages are temporary data:
the dispatcher rebuilds the wait queues after a restart, so writing a page never needs a sync.
"""

import heapq
from array import array
from collections.abc import Callable, KeysView
from typing import Final

from xxhash import xxh3_64_digest, xxh3_128_digest

from qmgr.store.database import UINT64, Database

#: The number of refs in a stored page. A wait queue keeps up to about two pages in memory.
REFS_PER_PAGE: Final = 64


class KeyWaitQueues:
    """A priority queue of refs for each key."""

    def __init__(self, db: Database, queue_name: str, is_range_removed: Callable[[int, int], bool]) -> None:
        """`is_range_removed` returns whether every message from one ref to another, inclusive, has left the queue."""
        self._db = db
        self._is_range_removed = is_range_removed
        self._pages = db.open_table("scratch", xxh3_64_digest(queue_name.encode()))
        #: A heap for each key that has waiting messages. It always has the key's lowest ref.
        self._heaps: dict[str, list[int]] = {}
        #: For each key that has stored pages: the lowest ref in them.
        self._first_stored_refs: dict[str, int] = {}
        self.delete_pages()

    def delete_pages(self) -> None:
        """Delete the stored pages, which must no longer be in use."""
        with self._db.defer_sync():
            self._pages.clear(b"")

    def push_ref(self, key: str, ref: int) -> None:
        """Add `ref` to the wait queue of `key`."""
        heap = self._heaps.setdefault(key, [])
        heapq.heappush(heap, ref)
        if len(heap) >= 2 * REFS_PER_PAGE:
            with self._db.defer_sync():
                self._spill_page(key, heap)

    def get_keys(self) -> KeysView[str]:
        """Return the keys for which messages wait."""
        return self._heaps.keys()

    def get_first_ref(self, key: str) -> int | None:
        """Return the lowest ref that waits for `key`, or None if none waits."""
        heap = self._heaps.get(key)
        return heap[0] if heap else None

    def pop_ref(self, key: str) -> int | None:
        """Remove and return the lowest ref that waits for `key`, or None if none waits."""
        heap = self._heaps.get(key)
        if heap is None:
            return None
        ref = heapq.heappop(heap)
        first_stored_ref = self._first_stored_refs.get(key)
        if first_stored_ref is not None and (not heap or first_stored_ref < heap[0]):
            heap += self._read_first_page(key)
            heapq.heapify(heap)
            with self._db.defer_sync():
                self._delete_first_page(key)
        if not heap:
            del self._heaps[key]
        return ref

    def advance_first_key(self, first_refs: list[tuple[int, str]]) -> None:
        """Pop the lowest ref of the key that is first in the heap `first_refs`, and put the key's next ref there."""
        key = first_refs[0][1]
        self.pop_ref(key)
        next_ref = self.get_first_ref(key)
        if next_ref is None:
            heapq.heappop(first_refs)
        else:
            heapq.heapreplace(first_refs, (next_ref, key))

    def _spill_page(self, key: str, heap: list[int]) -> None:
        # Up to two obsolete pages are deleted for each new one, so that a wait queue does not grow while its messages
        # expire behind a key lock that is never released.
        for _ in range(2):
            if key not in self._first_stored_refs:
                break
            first_page = self._read_first_page(key)
            if not self._is_range_removed(first_page[0], first_page[-1]):
                break
            self._delete_first_page(key)
        heap.sort()
        page = array("Q", heap[-REFS_PER_PAGE:])
        del heap[-REFS_PER_PAGE:]
        self._pages.put(_build_row_key(key, page[0]), page.tobytes())
        self._first_stored_refs[key] = min(page[0], self._first_stored_refs.get(key, page[0]))

    def _read_first_page(self, key: str) -> "array[int]":
        return array("Q", self._pages.get(_build_row_key(key, self._first_stored_refs[key])) or b"")

    def _delete_first_page(self, key: str) -> None:
        row_key = _build_row_key(key, self._first_stored_refs.pop(key))
        self._pages.delete(row_key)
        next_row = self._pages.find_first_row(row_key)
        if next_row and next_row[0][: -UINT64.size] == row_key[: -UINT64.size]:
            self._first_stored_refs[key] = int.from_bytes(next_row[0][-UINT64.size :])


def _build_row_key(key: str, first_ref: int) -> bytes:
    return xxh3_128_digest(key.encode()) + UINT64.pack(first_ref)
