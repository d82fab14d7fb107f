"""Splits a mixed batch into runs for a peer of release 0.1.0, which allows one class, source and expiry per batch.

A *run* is a range of consecutive messages with equal values of those. It is sent as a reduced copy under the batch's id
and count, so each message keeps its id, and the peer's record of the batch covers all of them.

A run and its content depend only on the entry's blob and on the position from which it is sent, and not on which
messages are still live. So a partly received run can be continued after any cancellation, expiry or restart.
"""

from typing import NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_64_digest

from qmgr.store.records import Entry
from qmgr.store.store import Store
from qmgr_channels import bitmap
from qmgr_channels.envelope import Position, RunHeader


class Run(NamedTuple):
    """The header and content of one run."""

    header: RunHeader
    #: The reduced segment. It is None if the entry's blob is sent, or if no message of the run is live.
    content: bytes | None


def is_mixed(entry: Entry) -> bool:
    """Return whether the messages of `entry` may differ in class, source or expiry."""
    return bool(entry.envelope.parts) or entry.ttl_base is not None


def build_run(store: Store, entry: Entry, start_seq: int, mask: int, *, is_replayed: bool) -> Run:
    """Return the run of `entry` that starts at `start_seq`, or at the entry's start if that is later.

    `mask` has the messages from there on that are to be sent, and must not be 0. Raises `Corrupt`.
    """
    envelope = entry.envelope
    start_index = max(start_seq - entry.start, 0)
    end_index = _find_run_end(store, entry, start_index)
    run_mask = bitmap.full_mask(end_index) & ~bitmap.full_mask(start_index)
    part, deadline = envelope.get_part(start_index), store.deadlines.get_deadline(entry, start_index)
    envelope = replace(
        envelope, message_class=part.message_class, source=part.source, dedupe_scope=None, parts=(), has_ttls=False
    )
    content = None
    if mask & run_mask and run_mask.bit_count() < envelope.count:
        content = replace(store.read_segment(entry), ttls=None).select_messages(run_mask).encode()
        envelope = replace(envelope, segment_size=len(content), reduced_checksum=xxh3_64_digest(content))
    later_mask = mask & ~run_mask
    next_index = (later_mask & -later_mask).bit_length() - 1 if later_mask else envelope.count
    header = RunHeader(
        envelope=envelope,
        end=Position(entry.end, entry.tag),
        skip_mask=bitmap.pack(bitmap.full_mask(envelope.count) & ~(mask & run_mask)),
        ttl=None if deadline is None else max(deadline - store.clock.get_message_time(entry), 0),
        replayed=is_replayed,
        next_seq=entry.start + next_index,
    )
    return Run(header, content)


def read_run_chunk(content: bytes, offset: int, size: int) -> tuple[memoryview, bytes]:
    """Return up to `size` bytes of a run's `content` from `offset` on, and their checksum."""
    data = memoryview(content)[offset : offset + size]
    return data, xxh3_64_digest(data)


def _find_run_end(store: Store, entry: Entry, start_index: int) -> int:
    def get_attributes(index: int) -> tuple[object, ...]:
        part = entry.envelope.get_part(index)
        return part.message_class, part.source, store.deadlines.get_deadline(entry, index)

    attributes, count = get_attributes(start_index), entry.envelope.count
    return next((index for index in range(start_index + 1, count) if get_attributes(index) != attributes), count)
