"""The state that the checks of one store share: row access, progress and findings."""

from collections.abc import Iterator
from typing import Final, TypeVar

import msgspec

from qmgr.api import ids
from qmgr.maintenance.findings import Finding, FindingKind, Verification
from qmgr.store.progress import Progress
from qmgr.store.records import DECODE_ERRORS, Entry, SubqueueState
from qmgr.store.snapshot import LmdbSnapshot
from qmgr.store.subqueues import ENTRY_KEY
from qmgr_channels import bitmap

T = TypeVar("T")
_ROWS_PER_PROGRESS_UPDATE: Final = 128


def try_decode(value: bytes | None, record_type: type[T]) -> T | None:
    """Decode the MessagePack `value` as `record_type`. Returns None if it is missing or invalid."""
    try:
        return msgspec.msgpack.decode(value or b"", type=record_type)
    except DECODE_ERRORS:
        return None


class CheckContext:
    """Reads the rows of `snapshot`, and collects the findings in `result`."""

    def __init__(self, snapshot: LmdbSnapshot, progress: Progress) -> None:
        self.snapshot = snapshot
        self.result = Verification(snapshot.meta.node)
        self.subqueues: dict[int, SubqueueState] = {}
        self._progress = progress
        self._read_count = 0
        self._total_count = snapshot.count_rows()

    def iter_rows(self, tree: str, prefix: bytes = b"", key_size: int | None = None) -> Iterator[tuple[bytes, bytes]]:
        """Yield the rows under `prefix`, without it. A key whose length is not `key_size` is a finding instead."""
        for key, value in self.snapshot.iter_rows(tree, prefix):
            if self._read_count % _ROWS_PER_PROGRESS_UPDATE == 0:
                self._progress("Checking records", min(self._read_count, self._total_count - 1), self._total_count)
            self._read_count += 1
            if key_size in (None, len(key)):
                yield key, value
            else:
                self.add_finding("record", f"The key {(prefix + key).hex()} in {tree} is malformed.")

    def iter_records(self, tree: str, prefix: bytes, record_type: type[T]) -> Iterator[tuple[bytes, T]]:
        """Yield the decoded rows under `prefix`. A row that cannot be decoded is a finding instead."""
        for key, value in self.iter_rows(tree, prefix):
            record = try_decode(value, record_type)
            if record is None:
                self.add_finding("record", f"The record {(prefix + key).hex()} in {tree} cannot be decoded.")
            else:
                yield key, record

    def read_entry(self, subqueue_number: int, end: int) -> Entry | None:
        """Return the entry that ends at sequence number `end`, or None if it is missing or invalid."""
        return try_decode(self.snapshot.get("entries", ENTRY_KEY.pack(subqueue_number, end)), Entry)

    def add_finding(
        self, finding_kind: FindingKind, text: str, subqueue: SubqueueState | None = None, entry: Entry | None = None
    ) -> None:
        """Add a finding that names the queue of `subqueue` and the live messages of `entry`."""
        message_ids = (
            [ids.format_message_id(entry.envelope.id, index) for index in bitmap.to_indexes(entry.live_mask)]
            if entry
            else []
        )
        self.result.add_finding(Finding(finding_kind, text, subqueue.queue if subqueue else None, message_ids))

    def finish_checks(self) -> Verification:
        """Complete the progress report, and return the result."""
        self._progress("Checking records", self._total_count, self._total_count)
        return self.result
