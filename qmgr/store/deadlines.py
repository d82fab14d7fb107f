"""Determines when each message of an entry expires.

In most entries all messages expire at `Entry.deadline`. If `Entry.ttl_base` is set, each message expires at that time
plus its value in the segment's column `ttls`. The column is not copied into the entry, which every settlement
rewrites. `Entry.deadline` then only determines when the expiry task examines the entry next.

Use this module for every expiry check. All times are in the entry's message time (see `qmgr.store.clock`).
"""

from bisect import bisect_right
from functools import cached_property, lru_cache
from typing import Final

from qmgr.api import segment
from qmgr.errors import Corrupt
from qmgr.store.blobs import BlobStore
from qmgr.store.clock import Clock
from qmgr.store.records import Entry
from qmgr_channels import bitmap

_MAX_CACHED_COLUMNS: Final = 32


class _TtlColumn:
    """The column `Segment.ttls` of one blob, in milliseconds."""

    def __init__(self, ttls: list[int | None]) -> None:
        self.ttls = ttls
        self.min_ttl = min(filter(None, ttls), default=None)
        #: The previous result of `get_expired_mask`, and its number of messages.
        self._expired_mask = 0
        self._expired_count = 0

    @cached_property
    def _expiry_order(self) -> list[int]:
        """The indexes of the messages that have a TTL, by ascending TTL."""
        return sorted((index for index, ttl in enumerate(self.ttls) if ttl), key=self._get_ttl)

    @cached_property
    def expiring_mask(self) -> int:
        """The mask of the messages that have a TTL."""
        return bitmap.from_indexes(self._expiry_order)

    def get_expired_mask(self, age: int) -> int:
        """Return the mask of the messages whose TTL is at most `age`."""
        if self.min_ttl is None or age < self.min_ttl:
            return 0
        count = bisect_right(self._expiry_order, age, key=self._get_ttl)
        start, end = sorted((count, self._expired_count))
        self._expired_mask ^= bitmap.from_indexes(self._expiry_order[start:end])
        self._expired_count = count
        return self._expired_mask

    def find_min_ttl(self, mask: int) -> int | None:
        """Return the lowest TTL of the messages `mask`, or None if none has one."""
        if mask.bit_count() == len(self.ttls):
            return self.min_ttl
        return min(filter(None, map(self.ttls.__getitem__, bitmap.to_indexes(mask))), default=None)

    def _get_ttl(self, index: int) -> int:
        return self.ttls[index] or 0


class MessageDeadlines:
    """Reads the deadlines of the messages in a store.

    Messages whose column is damaged never expire: their delivery or transfer reports the damage.
    """

    def __init__(self, blobs: BlobStore, clock: Clock) -> None:
        self._blobs = blobs
        self._clock = clock
        self._get_cached_column = lru_cache(maxsize=_MAX_CACHED_COLUMNS)(self._decode_column)

    def get_deadline(self, entry: Entry, index: int) -> int | None:
        """Return when the message at `index` expires, or None if it never does."""
        if entry.ttl_base is None:
            return entry.deadline or None
        ttl = self._read_column(entry).ttls[index]
        return None if ttl is None else entry.ttl_base + ttl

    def find_earliest_deadline(self, entry: Entry, mask: int) -> int:
        """Return when the first of the messages `mask` expires, as a value for `Entry.deadline`: 0 means never."""
        if entry.ttl_base is None:
            return entry.deadline if mask else 0
        ttl = self._read_column(entry).find_min_ttl(mask)
        # A batch can be older than this store, so the sum may not be positive.
        return 0 if ttl is None else max(entry.ttl_base + ttl, 1)

    def get_expired_mask(self, entry: Entry, mask: int) -> int:
        """Return the messages of `mask` whose deadline has certainly passed."""
        if entry.ttl_base is None:
            return mask if entry.deadline and entry.deadline <= self._clock.get_message_time(entry) else 0
        return mask & self._read_column(entry).get_expired_mask(self._clock.get_message_time(entry) - entry.ttl_base)

    def get_pending_mask(self, entry: Entry, mask: int) -> int:
        """Return the messages of `mask` that have a deadline and have not expired."""
        if entry.ttl_base is not None:
            mask &= self._read_column(entry).expiring_mask
        elif not entry.deadline:
            return 0
        return mask & ~self.get_expired_mask(entry, mask)

    def get_withheld_mask(self, entry: Entry, mask: int) -> int:
        """Return the messages of `mask` that must not be delivered or sent, since they may have expired in downtime."""
        return self.get_pending_mask(entry, mask) if self._clock.is_withheld(entry) else 0

    def _read_column(self, entry: Entry) -> _TtlColumn:
        return self._get_cached_column(entry.blob, entry.envelope.segment_size, entry.envelope.count, entry.max_ttl)

    def _decode_column(self, blob: int, segment_size: int, count: int, max_ttl: int) -> _TtlColumn:
        try:
            ttls = segment.decode_ttls(self._blobs.read(blob, 0, segment_size), count)
        except Corrupt:
            return _TtlColumn([None] * count)
        return _TtlColumn([min(ttl or max_ttl, max_ttl) for ttl in ttls] if max_ttl else ttls)
