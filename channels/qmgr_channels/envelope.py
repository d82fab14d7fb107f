"""The metadata that stores and channels keep about a batch. They never decode its content."""

from collections.abc import Iterable
from enum import IntFlag
from typing import Annotated, Final

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from qmgr_channels import bitmap

MAX_BATCH_COUNT: Final = 1024
#: The number of distinct targets that may share a batch.
MAX_PARTS: Final = 32
MAX_BODY: Final = 128 << 20
#: A segment is closed at 512 KiB. The message that crosses that size still fits, with its headers.
MAX_SEGMENT: Final = 896 << 10
#: The queue to which a node sends receipts. Each of its messages holds many of them.
RECEIPTS: Final = "QMGR.RECEIPTS"

BatchId = Annotated[bytes, Meta(min_length=16, max_length=16)]
Name = Annotated[str, Meta(max_length=256)]
Natural = Annotated[int, Meta(ge=0, le=1 << 62)]
Checksum = Annotated[bytes, Meta(min_length=8, max_length=8)]
Priority = Annotated[int, Meta(ge=0, le=9)]
Count = Annotated[int, Meta(ge=1, le=MAX_BATCH_COUNT)]
MessageBitmap = Annotated[bytes, Meta(max_length=MAX_BATCH_COUNT // 8)]


class Feature(IntFlag):
    """A capability that a message may require of each node on its path. The values are stored and sent as integers."""

    #: The message has a delay or a delivery time.
    SCHEDULE = 1
    #: The message has properties that are not in its headers.
    PROPERTIES = 2


#: The features of this release.
SUPPORTED_FEATURES: Final = int(~Feature(0))


class Stamp(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The order in which an origin accepted a batch: 32 bits each of its store's and run's ids, and a counter."""

    store: Natural
    run: Natural
    sequence: Natural


class BatchPart(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The messages of a batch that have one class, source and dedupe scope. The fields are those of `Envelope`."""

    packed_mask: MessageBitmap
    message_class: Name | None = None
    source: Name | None = None
    dedupe_scope: Checksum | None = None

    @property
    def mask(self) -> int:
        """The mask of the part's messages."""
        return bitmap.unpack(self.packed_mask)


BatchParts = Annotated[tuple[BatchPart, ...], Meta(max_length=MAX_PARTS)]


def find_part(parts: Iterable[BatchPart], index: int) -> BatchPart | None:
    """Return the first of `parts` that has the message at `index`, or None."""
    offset, bit = index >> 3, 1 << (index & 7)
    for part in parts:
        if offset < len(part.packed_mask) and part.packed_mask[offset] & bit:
            return part
    return None


class Envelope(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The metadata of a batch. The content is its segment, followed by the body if the batch is one large message."""

    id: BatchId
    count: Count
    origin: Name
    #: The checksum of the content as the client encoded it. With the id, it identifies the batch.
    checksum: Checksum
    segment_size: Annotated[int, Meta(ge=1, le=MAX_SEGMENT)]
    large_size: Annotated[int, Meta(ge=0, le=MAX_BODY)] = 0
    message_class: Name | None = None
    source: Name | None = None
    #: Whether any message has an ordering key.
    has_ordering_keys: bool = False
    hop_count: Natural = 0
    #: If the batch is a reply: the id of the request's batch.
    request_batch_id: BatchId | None = None
    #: The id of this copy: 0, or a random number after a move or resend. A queue admits each copy once.
    copy_id: Natural = 0
    #: The checksum of the content, if that was reduced to a subset of the messages and so differs from `checksum`.
    reduced_checksum: Checksum | None = None
    #: None if the origin or a hop runs release 0.1.0, and for the nodes' internal messages.
    stamp: Stamp | None = None
    #: If the segment has dedupe keys: a digest of the put's target, within which each key is unique.
    dedupe_scope: Checksum | None = None
    #: For a mixed batch: its parts, which replace `message_class`, `source` and `dedupe_scope`. Read those three
    #: through `get_part` or `list_parts`.
    parts: BatchParts = ()
    #: Whether the segment has the column `ttls`, which gives each message an expiry of its own.
    has_ttls: bool = False
    #: Each `Feature` that some message in the content requires.
    features: Natural = 0

    def get_part(self, index: int) -> "BatchPart | Envelope":
        """Return the object whose `message_class`, `source` and `dedupe_scope` apply to the message at `index`."""
        return (self.parts and find_part(self.parts, index)) or self

    def list_parts(self) -> tuple[BatchPart, ...]:
        """Return `parts`, or one part with all messages if the batch is not mixed."""
        if self.parts:
            return self.parts
        packed_mask = bitmap.pack(bitmap.full_mask(self.count))
        return (BatchPart(packed_mask, self.message_class, self.source, self.dedupe_scope),)

    def get_parts_size(self) -> int:
        """Return the encoded size of `parts` in bytes. It can far exceed that of a small batch's content."""
        return len(msgspec.msgpack.encode(self.parts)) if self.parts else 0

    def select_parts(self, mask: int) -> "Envelope":
        """Return the envelope of a copy that holds only the messages `mask`. It names no other class or source."""
        if not self.parts:
            return self
        parts = [replace(part, packed_mask=bitmap.pack(part.mask & mask)) for part in self.parts if part.mask & mask]
        if len(parts) != 1:
            return replace(self, parts=tuple(parts))
        (part,) = parts
        return replace(
            self, parts=(), message_class=part.message_class, source=part.source, dedupe_scope=part.dedupe_scope
        )

    @property
    def size(self) -> int:
        """The size of the content in bytes."""
        return self.segment_size + self.large_size

    @property
    def content_checksum(self) -> bytes:
        """The checksum of the content as it is stored and sent."""
        return self.reduced_checksum or self.checksum


class SubqueueKey(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Identifies a transmission subqueue by the destination queue, that queue's node, and the priority."""

    queue: Name
    node: Name
    priority: Priority


class Position(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A point in a subqueue: the number of messages before it, and the random tag of the entry that ends there."""

    seq: Natural = 0
    tag: Natural = 0


START_POSITION: Final = Position()


class TransferHeader(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Describes a subqueue's entry on the wire."""

    envelope: Envelope
    #: The subqueue's position after this entry.
    end: Position
    #: The messages that the receiver must not store.
    skip_mask: MessageBitmap = b""
    #: Milliseconds until it expires. The nodes' clocks differ, so no absolute deadline is sent.
    ttl: Natural | None = None
    replayed: bool = False
    #: Instead of `ttl`, if each message has its own: the elapsed milliseconds, to subtract from the segment's TTLs.
    age: Natural | None = None
    #: If any message has a delay or a delivery time: the milliseconds since the put, to subtract from the delays.
    schedule_age: Natural | None = None

    @property
    def live_mask(self) -> int:
        """The mask of the messages that the receiver is to store."""
        return bitmap.full_mask(self.envelope.count) & ~bitmap.unpack(self.skip_mask)

    @property
    def next_position(self) -> Position:
        """The position from which the sender continues after this entry."""
        return self.end


class RunHeader(TransferHeader, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Describes some consecutive messages of an entry, for a peer that accepts no mixed batches.

    The transfer moves the peer to `end`, so a `Seek` to `next_position` must follow it in the same frame.
    """

    #: The sequence number of the entry's next message that is to be sent, or `end.seq`. The peer ignores it.
    next_seq: Natural = 0

    @property
    def next_position(self) -> Position:
        """The position from which the sender continues after this run."""
        return Position(self.next_seq, self.end.tag)
