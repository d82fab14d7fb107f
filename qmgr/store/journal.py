"""Makes small commits durable with one sequential write and one sync.

An LMDB commit takes two syncs and a dozen scattered pages, however little has changed. So a small commit only
appends its changes here, and LMDB's transaction stays open until a *checkpoint* commits it and starts the journal
again. After a crash, the journal is applied to the last checkpoint.

Each record starts with the id of that checkpoint. So records of an earlier checkpoint, or of another copy of the
store, are ignored, and the record that follows a damaged one can be found. Several records may be syncing
at once, and a crash can keep any of them. So each record counts those that were durable when it was encoded. A record
that fails its checksum is *damaged* if a later one counts it. Otherwise it looks like a *torn* write, and neither it
nor a later record was ever confirmed: only the commit file, outside the data directory, can show that it was synced.
"""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Final, NamedTuple

import msgspec
from xxhash import xxh3_64_digest

from qmgr.platform import fsutil
from qmgr.store.checksums import CHECKSUM_SIZE, iter_bit_flips

JOURNAL_FILE: Final = "journal"
#: The file grows to this size and is then overwritten in place, which syncs faster than appending.
JOURNAL_CAPACITY: Final = 4 << 20
#: Once the records exceed this size, the file grows ahead of them: it is filled with zeros to a multiple of their size.
MIN_PREALLOCATED_SIZE: Final = 64 << 10
_GROWTH_FACTOR: Final = 4

#: A tree index, a key, and the new stored value, or None for a deletion.
Change = tuple[int, bytes, bytes | memoryview | None]

_HEADER_FIELDS: Final = struct.Struct(">8sIIIQ8s")
HEADER_SIZE: Final = _HEADER_FIELDS.size + CHECKSUM_SIZE
_ENCODER: Final = msgspec.msgpack.Encoder()
decode_changes: Final = msgspec.msgpack.Decoder(list[tuple[int, bytes, memoryview | None]]).decode


class _Header(NamedTuple):
    checkpoint_id: bytes
    #: Counts the records since the checkpoint.
    sequence: int
    #: The number of those records that were durable when this one was encoded.
    durable_count: int
    payload_size: int
    #: In Unix milliseconds.
    written_at: int
    payload_checksum: bytes


class _Record(NamedTuple):
    header: _Header
    #: None if it is damaged beyond correction.
    payload: bytes | None
    is_corrected: bool


class LostCommits(NamedTuple):
    """Confirmed commits whose records are damaged beyond correction. Times are Unix milliseconds."""

    commit_count: int
    #: 0 if the only bound is the checkpoint.
    since: int
    until: int
    #: The number of intact changes that precede them.
    change_index: int


@dataclass
class JournalContents:
    """The changes and the damage that a journal holds for one checkpoint."""

    changes: list[Change] = field(default_factory=list)
    lost_commits: list[LostCommits] = field(default_factory=list)
    corrected_count: int = 0
    #: When a record of the discarded tail was written, if there is such a tail.
    torn_at: int | None = None


def read_journal(directory: Path) -> bytes:
    """Return the contents of the journal in `directory`, or no bytes if there is none.

    Call this before opening the checkpoint. If the node writes a new checkpoint in between, that one contains every
    change that was read.
    """
    path = directory / JOURNAL_FILE
    return path.read_bytes() if path.exists() else b""


def parse_journal(checkpoint_id: bytes, journal: bytes) -> JournalContents:
    """Return the changes that `journal` adds to the checkpoint `checkpoint_id`, and the damage that it has."""
    records = list(_iter_records(checkpoint_id, journal))
    durable_count = max((record.header.durable_count for record in records), default=0)
    contents = JournalContents()
    next_sequence = earliest_loss_at = 0
    unreadable_header: _Header | None = None
    for header, payload, is_corrected in records:
        lost_count = min(header.sequence, durable_count) - next_sequence
        if lost_count > 0:
            latest_loss_at = (
                unreadable_header.written_at if unreadable_header and lost_count == 1 else header.written_at
            )
            contents.lost_commits.append(
                LostCommits(lost_count, earliest_loss_at, latest_loss_at, len(contents.changes))
            )
            next_sequence += lost_count
        if header.sequence > next_sequence:
            # The record before it was never durable, so this one was never confirmed.
            unreadable_header = unreadable_header or header
            break
        contents.corrected_count += is_corrected
        earliest_loss_at = header.written_at
        unreadable_header = header if payload is None else None
        next_sequence = header.sequence + (payload is not None)
        if payload:
            contents.changes += decode_changes(payload)
    contents.torn_at = unreadable_header.written_at if unreadable_header else None
    return contents


def _iter_records(checkpoint_id: bytes, journal: bytes) -> Iterator[_Record]:
    offset = 0
    while header_match := _find_header(checkpoint_id, journal, offset):
        offset, header, is_corrected = header_match
        offset += HEADER_SIZE
        stored_bytes = journal[offset : offset + header.payload_size]
        candidates = chain([stored_bytes], iter_bit_flips(stored_bytes))
        payload = next((data for data in candidates if xxh3_64_digest(data) == header.payload_checksum), None)
        offset += header.payload_size
        yield _Record(header, payload, is_corrected or payload not in (None, stored_bytes))


def _find_header(checkpoint_id: bytes, journal: bytes, offset: int) -> tuple[int, _Header, bool] | None:
    """Return the first header from `offset` on: its offset, its fields, and whether a bit had to be corrected."""
    while offset >= 0:
        stored_bytes = journal[offset : offset + HEADER_SIZE]
        for data in chain([stored_bytes], iter_bit_flips(stored_bytes)):
            fields = data[: _HEADER_FIELDS.size]
            if data.startswith(checkpoint_id) and xxh3_64_digest(fields) == data[_HEADER_FIELDS.size :]:
                return offset, _Header(*_HEADER_FIELDS.unpack(fields)), data != stored_bytes
        offset = journal.find(checkpoint_id, offset + 1)
    return None


class Journal:
    """Appends records to the journal file. It accepts none before the first `restart`."""

    def __init__(self, descriptors: list[int]) -> None:
        """Take over `descriptors`: the journal file, opened for writing once for each record that may be pending.

        Linux reports a write error once to each open file. If two syncs shared one, either could miss its own error.
        """
        self._descriptors = descriptors
        self._preallocated_size = max(os.fstat(descriptors[0]).st_size, MIN_PREALLOCATED_SIZE)
        self._end = JOURNAL_CAPACITY
        self._checkpoint_id = b""
        self._sequence = 0

    def restart(self, checkpoint_id: bytes) -> None:
        """Start again at offset 0. The checkpoint `checkpoint_id` must be on disk, and no record may be pending."""
        self._end, self._checkpoint_id, self._sequence = 0, checkpoint_id, 0

    def encode_record(self, changes: list[Change], wall_time: int, pending_count: int) -> Callable[[], bool] | None:
        """Return a function that writes and syncs the next record on any thread, or None if the record does not fit.

        The last `pending_count` records are not yet known to be durable.
        """
        payload = _ENCODER.encode(changes)
        offset, sequence = self._end, self._sequence
        end = offset + HEADER_SIZE + len(payload)
        if end > JOURNAL_CAPACITY:
            return None
        if end > self._preallocated_size:
            self._preallocate_space(end)
        fields = _HEADER_FIELDS.pack(
            self._checkpoint_id,
            sequence,
            sequence - pending_count,
            len(payload),
            max(wall_time, 0),
            xxh3_64_digest(payload),
        )
        self._end, self._sequence = end, sequence + 1
        descriptor = self._descriptors[sequence % len(self._descriptors)]
        return partial(_write_record, descriptor, fields + xxh3_64_digest(fields), payload, offset)

    def close(self) -> None:
        """Close the file. No record may be pending."""
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _preallocate_space(self, offset: int) -> None:
        """Write zeros from `offset` on. `fallocate` would leave each later sync with an extent to convert."""
        self._preallocated_size = min(_GROWTH_FACTOR * offset, JOURNAL_CAPACITY)
        # On a full disk, each record reports for itself whether it fits.
        with suppress(OSError):
            os.pwrite(self._descriptors[0], bytes(self._preallocated_size - offset), offset)


def _write_record(descriptor: int, header: bytes, payload: bytes, offset: int) -> bool:
    """Write and sync a record. Returns False if the disk is full, and raises `OSError` if the sync fails."""
    try:
        if fsutil.write_vectors_at(descriptor, (header, payload), offset) < len(header) + len(payload):
            return False
    except OSError:
        # A checkpoint can still succeed, since the store file is preallocated.
        return False
    fsutil.sync_data(descriptor)
    return True
