"""Tracks the free capacity of the store, and decides whether new data fits.

Usage counts live pages, not the file size: the file never shrinks, but LMDB reuses its free pages. The *tail* of the
file, after the last page in use, is preallocated. The node can therefore still commit acks and drain its queues when
another program fills the disk.

Free pages may be too fragmented for a new message. LMDB then allocates from the tail, and the commit fails if the tail
is too short, so a message is accepted only if the tail could hold it. The part of the tail that is reserved for acks
shrinks as pages are freed. Otherwise a node that has once filled its disk would never accept messages again.
"""

import os
import re
from collections import deque
from typing import Final

from qmgr.api.limits import MAX_INLINE
from qmgr.platform import fsutil, limits
from qmgr.store.database import Database
from qmgr.store.environment import Environment
from qmgr.store.files import DATA_FILE, get_used_size
from qmgr.store.trees import TREES

#: The bytes that are preallocated after the last page in use. The last third is not available to new messages.
HEADROOM: Final = 24 << 20
#: LMDB reuses a page after this many checkpoints, including the one that freed it.
_REUSE_LAG: Final = 3
#: The approximate size of the id index's rows for the batch of one entry.
_INDEX_BYTES_PER_ENTRY: Final = 300
#: A small write can split a page in each tree that it touches.
_PAGE_SPLIT_MARGIN: Final = 64 << 10
#: A measurement is repeated after this many seconds, or after this many written bytes.
_MEASUREMENT_TTL: Final = 0.05
_MAX_UNMEASURED_BYTES: Final = 4 << 20
#: `refresh_usage` repeats a measurement within this many seconds of its end.
_REFRESH_WINDOW: Final = 0.01
#: Matches a line of LMDB's reader table that has an open transaction.
_ACTIVE_READER: Final = re.compile(r"^ *\d+ +\w+ +\d+$", re.MULTILINE)


class CapacityTracker:
    """Measures the store's usage against `max_bytes`, the disk and the process limits, and preallocates its file."""

    def __init__(self, db: Database, environment: Environment) -> None:
        self._db = db
        self._environment = environment
        self._descriptor = os.open(db.directory / DATA_FILE, os.O_RDWR)
        self.max_bytes: int | None = None
        #: The bytes that are reserved for partially received large messages.
        self.reserved_bytes = 0
        self.used_bytes = self.limit_bytes = 0
        #: The file is close to its maximum size. Each commit should then be a checkpoint, which frees pages.
        self.is_low_on_space = False
        #: The disk is full, and freed pages become reusable only after further checkpoints.
        self.needs_checkpoints = False
        self._tail_bytes = self._tail_reserve_bytes = self._reusable_bytes = 0
        #: For each recent checkpoint: its transaction id, and the peak of `used_bytes` that followed it.
        self._recent_peaks: deque[tuple[int, int]] = deque(maxlen=_REUSE_LAG)
        self._is_address_limited = False
        self._written_at_measurement = 0
        self._stale_at = 0.0

    @property
    def free_bytes(self) -> int:
        """The capacity that is neither used nor reserved, estimated from the last measurement and later writes."""
        return max(
            self.limit_bytes
            - self.used_bytes
            - self.reserved_bytes
            - (self._db.written_bytes - self._written_at_measurement),
            0,
        )

    def set_max_bytes(self, max_bytes: int | None) -> None:
        """Set the configured size limit, or None for no limit but the disk. It applies from the next measurement."""
        self.max_bytes = max_bytes

    def reserve_bytes(self, size_bytes: int) -> None:
        """Subtract `size_bytes` from the free capacity until `release_bytes`. This does not check that they fit."""
        self.reserved_bytes += size_bytes

    def release_bytes(self, size_bytes: int) -> None:
        """Return `size_bytes` of earlier reservations to the free capacity."""
        self.reserved_bytes -= size_bytes

    def get_rejection_reason(self, size: int) -> str | None:
        """Return why `size` bytes of new data do not fit in the store, or None if they do."""
        is_current = (
            self._environment.read_monotonic_time() < self._stale_at
            and self._db.written_bytes - self._written_at_measurement < _MAX_UNMEASURED_BYTES
        )
        if is_current and 2 * size < self._get_free_tail() and self.used_bytes + size < self.free_bytes - size:
            return None
        self.measure_usage(size)
        remaining_bytes = self.free_bytes - size
        # A large message is written over many commits, so the tail has to hold only one part of it at a time.
        contiguous_bytes = min(size, MAX_INLINE) if 4 * size < self._reusable_bytes else size
        if contiguous_bytes > self._get_free_tail():
            return self._describe_file_state("is full")
        if remaining_bytes < 0:
            return self.describe_state("is full")
        return None

    def get_change_rejection_reason(self, size_bytes: int) -> str | None:
        """Return why a change to stored messages that adds `size_bytes` cannot be stored, or None if it can.

        Unlike new data, the change may use half of the reserve at the end of the file. A change with
        `size_bytes=0` is accepted even above the limit, provided that the file has space for the pages it rewrites.
        """
        # Pages are partly empty, so a write takes up to twice its own size.
        margin = 2 * (self._db.written_bytes - self._written_at_measurement + size_bytes)
        if self._environment.read_monotonic_time() < self._stale_at and margin < min(
            self.free_bytes, self._get_free_tail()
        ):
            return None
        if not self.has_file_space(size_bytes):
            return self._describe_file_state("is full")
        if size_bytes and self.free_bytes < size_bytes + min(_PAGE_SPLIT_MARGIN, self.limit_bytes // 16):
            return self.describe_state("is full")
        return None

    def has_file_space(self, size_bytes: int) -> bool:
        """Return whether the file has space for `size_bytes` plus half of its reserve, ignoring `max_bytes`."""
        self.measure_usage(size_bytes)
        return size_bytes <= self._get_free_tail() + self._tail_reserve_bytes // 2

    def estimate_entry_storage(self) -> int:
        """Return the total size of all entries, including their content and their records in the id index."""
        entry_count = self._db.count_rows("entries")
        return self._db.get_tree_bytes("blobs", "entries", "expiry", "schedule") + entry_count * _INDEX_BYTES_PER_ENTRY

    def refresh_usage(self) -> None:
        """Repeat the last measurement if it is about to become stale, so that the next put need not wait for that."""
        if 0 < self._stale_at - self._environment.read_monotonic_time() < _REFRESH_WINDOW:
            self.measure_usage()

    def measure_usage(self, requested_bytes: int = 0) -> None:
        """Update `used_bytes` and `limit_bytes`, and preallocate the headroom plus `requested_bytes` if possible."""
        db = self._db
        tail_offset = get_used_size(db.env)
        pending_bytes = db.written_bytes - db.checkpointed_bytes
        max_reserve = self._get_headroom() // 3
        allocated_bytes, growable_bytes = self._grow_file(
            tail_offset + self._get_headroom() + pending_bytes + requested_bytes
        )
        self.used_bytes = db.get_tree_bytes(*TREES)
        self.limit_bytes = allocated_bytes + growable_bytes - max_reserve
        if self.max_bytes is not None:
            self.limit_bytes = min(self.limit_bytes, self.max_bytes)
        occupied_bytes = self._update_occupied_bytes(db.env.info()["last_txnid"])
        must_reuse_pages = not growable_bytes and not _ACTIVE_READER.search(db.env.readers())
        self._reusable_bytes = max(tail_offset - occupied_bytes, 0) if must_reuse_pages else 0
        self.needs_checkpoints = must_reuse_pages and occupied_bytes - self.used_bytes > tail_offset // 64
        self._tail_reserve_bytes = max(
            max_reserve - max_reserve * self._reusable_bytes // tail_offset, max_reserve // 16
        )
        self._tail_bytes = allocated_bytes - tail_offset - pending_bytes - self._tail_reserve_bytes
        self.is_low_on_space = not growable_bytes and allocated_bytes - tail_offset < self._get_headroom()
        self._written_at_measurement = db.written_bytes
        self._stale_at = self._environment.read_monotonic_time() + _MEASUREMENT_TTL

    def close(self) -> None:
        """Close the descriptor that is used for preallocation."""
        os.close(self._descriptor)

    def _grow_file(self, size: int) -> tuple[int, int]:
        """Grow the file to at least `size` if possible. Return its size, and the bytes by which it could still grow."""
        allocated_bytes = os.fstat(self._descriptor).st_size
        growable_bytes = self._environment.read_free_disk_bytes(self._db.directory)
        max_file_size = limits.get_file_size_limit()
        if max_file_size is not None:
            growable_bytes = max(min(growable_bytes, max_file_size - allocated_bytes), 0)
        addressable_bytes = self._db.reserve_map(size)
        self._is_address_limited = addressable_bytes < allocated_bytes + growable_bytes
        growable_bytes = max(min(growable_bytes, addressable_bytes - allocated_bytes), 0)
        growth = min(size - allocated_bytes + self._get_headroom() // 3, growable_bytes)
        if size > allocated_bytes and growth:
            try:
                fsutil.allocate_space(self._descriptor, allocated_bytes, growth)
                growable_bytes -= growth
            except OSError:
                # A disk quota is exhausted, which the file system's free space does not show.
                growable_bytes = 0
        return min(os.fstat(self._descriptor).st_size, addressable_bytes), growable_bytes

    def _update_occupied_bytes(self, checkpoint: int) -> int:
        """Record the usage after `checkpoint`. Return the bytes that are in use or not yet reusable."""
        peaks = self._recent_peaks
        peak_bytes = peaks.pop()[1] if peaks and peaks[-1][0] == checkpoint else 0
        peaks.append((checkpoint, max(peak_bytes, self.used_bytes)))
        return max(used_bytes for _, used_bytes in peaks)

    def _get_headroom(self) -> int:
        return HEADROOM if self.max_bytes is None else min(HEADROOM, self.max_bytes // 2)

    def _get_free_tail(self) -> int:
        return self._tail_bytes - (self._db.written_bytes - self._written_at_measurement)

    def describe_state(self, state: str) -> str:
        """Return a clause that names what limits the store, with `state` as its predicate, such as "is full"."""
        if self.limit_bytes == self.max_bytes:
            used_mib, limit_mib = self.used_bytes / 2**20, self.limit_bytes / 2**20
            return f"the store {state} ({used_mib:,.1f} MiB used, max_bytes is {limit_mib:,.1f} MiB)"
        return self._describe_file_state(state)

    def _describe_file_state(self, state: str) -> str:
        if self._is_address_limited:
            return f"the address space that ulimit -v leaves for the store in {self._db.directory} {state}"
        return f"the disk that holds {self._db.directory} {state}"
