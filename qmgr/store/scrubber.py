"""Reads every record in the background, so that damage is found while peers still have the messages in history."""

from typing import Final

from qmgr.store.database import Database
from qmgr.store.trees import TREES
from qmgr_channels.timers import BackgroundTimer, Timers

#: A slice takes about a millisecond, so a pass takes about 2% of one core.
SLICE_ROWS: Final = 500
SLICE_BYTES: Final = 1 << 20
SLICE_INTERVAL: Final = 0.05
PASS_INTERVAL: Final = 86_400.0
#: Content is checked whenever it is read, and reading all of it would evict the page cache.
_SCRUBBED_TREES: Final = [name for name in TREES if name not in ("blobs", "scratch", "quarantine")]


class Scrubber:
    """Checks all rows at each start and then daily. Its timer callback raises `DamagedRecord` on damage."""

    def __init__(self, db: Database, timers: Timers) -> None:
        self._db = db
        self._tree_index = 0
        self._start_key = b""
        self._timer = BackgroundTimer(timers, self._scrub_slice)
        self._timer.schedule_after(0)

    def _scrub_slice(self) -> None:
        row_count = byte_count = 0
        while self._tree_index < len(_SCRUBBED_TREES):
            for key, value in self._db.open_table(_SCRUBBED_TREES[self._tree_index]).iter_items(start=self._start_key):
                row_count, byte_count = row_count + 1, byte_count + len(value)
                if row_count == SLICE_ROWS or byte_count >= SLICE_BYTES:
                    self._start_key = key + b"\0"
                    self._timer.schedule_after(SLICE_INTERVAL)
                    return
            self._tree_index, self._start_key = self._tree_index + 1, b""
        self._tree_index = 0
        self._timer.schedule_after(PASS_INTERVAL)
