"""Determines when each scheduled message of an entry is due.

A message is *scheduled* if it has a value in one of two columns of its segment, which count on different time scales:

- `delays` count from `Schedule.put_at`, in the entry's message time, so that a wrong wall clock has no effect.
- `delivery_times` are Unix times, and are compared with `Clock.get_trusted_time`.

The schedule table has a row for each scale that an entry of a `SCHEDULED` subqueue uses. Its time is never later than
the due time of the entry's first message on that scale. A row that is too early is only examined and moved.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Final

from qmgr.api import segment
from qmgr.errors import Corrupt
from qmgr.store.blobs import BlobStore
from qmgr.store.clock import Clock
from qmgr.store.records import Entry, TimeScale

_MAX_CACHED_COLUMNS: Final = 64


class _TimeColumn:
    """The messages that have a value in one column, grouped by value."""

    def __init__(self, values: list[int | None] | None) -> None:
        self.values = values or []
        self._is_uniform = bool(values and values[0] and values.count(values[0]) == len(values))
        self._order = [] if self._is_uniform else [index for index, value in enumerate(self.values) if value]
        self._order.sort(key=self.values.__getitem__)  # type: ignore[arg-type]

    def iter_groups(self, mask: int) -> Iterator[tuple[int, int]]:
        """Yield each value that one of the messages `mask` has, in ascending order, with the mask of its messages."""
        group_value, group_mask = (self.values[0] or 0, mask) if self._is_uniform else (0, 0)
        for index in self._order:
            if mask >> index & 1:
                value = self.values[index] or 0
                if value != group_value and group_mask:
                    yield group_value, group_mask
                    group_mask = 0
                group_value = value
                group_mask |= 1 << index
        if group_mask:
            yield group_value, group_mask


class MessageSchedule:
    """Reads the due times of the messages in a store.

    Messages whose columns are damaged count as not scheduled: their delivery or transfer reports the damage.
    """

    def __init__(self, blobs: BlobStore, clock: Clock) -> None:
        self._blobs = blobs
        self._clock = clock
        self._get_cached_columns = lru_cache(maxsize=_MAX_CACHED_COLUMNS)(self._decode_columns)

    def get_current_time(self, scale: TimeScale) -> int:
        """Return the current time on `scale`, in milliseconds."""
        if scale is TimeScale.UNIX:
            return self._clock.get_trusted_time()
        return self._clock.get_elapsed_time() + self._clock.get_credit(0)

    def iter_due_times(self, entry: Entry, mask: int, scale: TimeScale) -> Iterator[tuple[int, int]]:
        """Yield each due time on `scale` of the messages `mask`, in ascending order, with the mask of its messages."""
        if entry.schedule is None:
            return
        offset = 0
        if scale is TimeScale.ELAPSED:
            offset = entry.schedule.put_at + self._clock.get_credit(0) - self._clock.get_credit(entry.stored_at)
        columns = self._get_cached_columns(entry.blob, entry.envelope.segment_size, entry.envelope.count)
        for value, group_mask in columns[scale].iter_groups(mask):
            # A batch can be older than this store, so the sum may not be positive.
            yield max(value + offset, 1), group_mask

    def find_earliest_time(self, entry: Entry, mask: int, scale: TimeScale) -> int:
        """Return the first due time on `scale` of the messages `mask`, or 0 if none of them uses that scale."""
        return next(self.iter_due_times(entry, mask, scale), (0, 0))[0]

    def partition_messages(self, entry: Entry, mask: int) -> tuple[int, int]:
        """Return the scheduled messages of `mask` that are due, and those that are not due yet."""
        due_mask = pending_mask = 0
        for scale in TimeScale:
            now = self.get_current_time(scale)
            for due_time, group_mask in self.iter_due_times(entry, mask, scale):
                if due_time > now:
                    pending_mask |= group_mask
                else:
                    due_mask |= group_mask
        return due_mask & ~pending_mask, pending_mask

    def get_delivery_time(self, entry: Entry, index: int) -> int | None:
        """Return the Unix time in milliseconds at which the message at `index` is due, for display, or None."""
        if entry.schedule is None or not entry.blob:
            return None
        delays, times = self._get_cached_columns(entry.blob, entry.envelope.segment_size, entry.envelope.count)
        delay = delays.values[index] if delays.values else None
        if delay:
            due_at = self._clock.elapsed_to_datetime(entry.schedule.put_at + delay, entry.stored_at)
            return round(due_at.timestamp() * 1000)
        return times.values[index] if times.values else None

    def _decode_columns(self, blob: int, segment_size: int, count: int) -> tuple[_TimeColumn, _TimeColumn]:
        """Return the columns in the order of `TimeScale`."""
        try:
            delays, delivery_times = segment.decode_schedule(self._blobs.read(blob, 0, segment_size), count)
        except Corrupt:
            delays = delivery_times = None
        return _TimeColumn(delays), _TimeColumn(delivery_times)
