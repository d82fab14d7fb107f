"""The stored records of the id index, of receipts, and of inbound channels. Append new fields, with defaults."""

from collections.abc import Sequence
from typing import Annotated, Final

import msgspec

from qmgr.api.address import Address
from qmgr.api.messaging import Rejection
from qmgr.api.reasons import ReasonCode
from qmgr.api.status import Status
from qmgr.store.records import Record
from qmgr_channels import bitmap
from qmgr_channels.envelope import (
    START_POSITION,
    BatchId,
    BatchPart,
    Envelope,
    MessageBitmap,
    Natural,
    Position,
    Stamp,
    SubqueueKey,
    find_part,
)

SCOPE_SIZE: Final = 8


class EntryLocation(Record):
    """Identifies an entry by its subqueue and its `Entry.end`."""

    subqueue_number: int
    end: int
    #: The messages of the batch that the entry has never contained.
    absent_mask: bytes = b""


class BatchRecord(Record):
    """The id index's record of one batch."""

    checksum: bytes
    count: int
    origin: str
    accepted_at: int
    locations: list[EntryLocation]
    message_class: str | None = None
    source: str | None = None
    #: A digest of the put's target. It is set only on the node that accepted the put.
    target_digest: bytes | None = None
    #: For each queue and copy id: the mask of the messages that were received over a channel.
    received_masks: list[tuple[str, int, bytes]] = []
    dedupe_keys: list[str | None] | None = None
    #: For a request: the elapsed time until which a reply is accepted, and the entry that holds the reply.
    reply_deadline: int = 0
    reply_location: EntryLocation | None = None
    #: The scope in which `dedupe_keys` are unique, or the concatenated scopes of the messages if those differ.
    dedupe_scope: bytes | None = None
    #: The concatenated hashes of the messages' bodies.
    body_hashes: bytes = b""
    #: For a put to a queue, on the node that accepted it: that queue.
    queue: str | None = None
    #: For the horizons: the origin's stamp, and the priority at which the batch arrived in each queue.
    stamp: Stamp | None = None
    priorities: list[tuple[str, int]] = []
    #: The messages whose class and source are not `message_class` and `source`. The masks are disjoint.
    parts: list[BatchPart] = []
    #: On the node that accepted a mixed batch: the messages that it rejected, so that a resend gets the same reply.
    rejections: list[Rejection] = []

    def get_part(self, index: int) -> "BatchPart | BatchRecord":
        """Return the object whose `message_class` and `source` apply to the message at `index`."""
        return find_part(self.parts, index) or self

    def add_parts(self, envelope: Envelope, mask: int) -> None:
        """Record the class and source of the messages `mask`. Each copy of a mixed batch names only its own."""
        default_names = self.message_class, self.source
        if not envelope.parts and (envelope.message_class, envelope.source) == default_names:
            return
        if envelope.checksum != self.checksum:
            # It is another batch with the same id.
            return
        masks = {(part.message_class, part.source): part.mask for part in self.parts}
        mask &= ~sum(masks.values())
        for part in envelope.list_parts():
            names = part.message_class, part.source
            if part.mask & mask and names != default_names:
                masks[names] = masks.get(names, 0) | part.mask & mask
                mask &= ~part.mask
        self.parts = [BatchPart(bitmap.pack(part_mask), *names) for names, part_mask in masks.items()]

    def get_dedupe_scope(self, index: int) -> bytes:
        """Return the scope of the dedupe key of the message at `index`."""
        scopes = self.dedupe_scope or b""
        return scopes if len(scopes) <= SCOPE_SIZE else scopes[index * SCOPE_SIZE : (index + 1) * SCOPE_SIZE]

    def set_dedupe_scopes(self, scopes: Sequence[bytes]) -> None:
        """Set the scope of each message's dedupe key."""
        self.dedupe_scope = scopes[0] if scopes.count(scopes[0]) == len(scopes) else b"".join(scopes)

    @property
    def contributor(self) -> str:
        """The node, queue or system to which the record's space in the index is attributed."""
        if self.target_digest is None:
            return format_remote_contributor(self.origin)
        return format_local_contributor(self.queue, self.source)


def format_remote_contributor(origin: str) -> str:
    """Return the `BatchRecord.contributor` of a batch that came over a channel from the node `origin`."""
    return f"node {origin}"


def format_local_contributor(queue: str | None, source: str | None) -> str:
    """Return the `BatchRecord.contributor` of a put to `queue`, or else of a publish from `source`."""
    if queue and queue.startswith("amq."):
        # These names are generated without limit, and each contributor has a row.
        return "temporary queues and subscriptions"
    if queue:
        return f"queue {queue}"
    return f"system {source}" if source else "earlier puts"


decode_batch_record: Final = msgspec.msgpack.Decoder(BatchRecord).decode


class Outcome(Record):
    """A change of status of some messages of a batch at one destination."""

    destination: Address
    packed_mask: bytes
    status: Status
    occurred_at: int
    reason: str | None = None
    #: Of two outcomes for one message, the one with the higher `order` applies.
    order: int = 0
    lease: int = 0
    #: Whether the outcome was reported by a receipt.
    is_remote: bool = False
    #: The entry that the messages were moved to, if any.
    location: EntryLocation | None = None
    published_ids: list[str] = []
    #: The move count in the copy's envelope. It distinguishes copies of one message in one queue.
    copy_id: int = 0
    #: The code of `reason`. Receipts and records of format 1 have only the text.
    reason_code: ReasonCode = ReasonCode.FREE_TEXT
    #: For a receipt: the node that sent it, if that is a hop and not the destination's node.
    reported_by: str | None = None


class Receipt(Record):
    """An outcome as it is sent to the origin node."""

    batch_id: BatchId
    destination: Address
    packed_mask: MessageBitmap
    status: Status
    occurred_at: Annotated[int, msgspec.Meta(ge=0, le=1 << 47)]
    reason: str | None = None
    #: See `Outcome.copy_id`.
    copy_id: Natural = 0
    #: If not 0, the messages were damaged. A node that has them in history resends them with this copy id.
    resend_copy_id: Natural = 0


class IdBucket(Record):
    """The ids of batches of similar age, and the running time at which the last was added."""

    last_added_at: int
    ids: list[bytes]


class ArchiveColumns(Record):
    """The items of an archive block: batch ids, encoded records (empty for late outcomes) and encoded outcomes."""

    batches: list[bytes]
    records: list[bytes]
    outcomes: list[list[bytes]]


class ArchiveBlock(Record):
    """One row of the tree "archive"."""

    #: The running times at which its first and last items were archived.
    first_at: int
    last_at: int
    #: The size of the encoded `ArchiveColumns`, and those bytes compressed with zstd.
    size_bytes: int
    compressed: bytes


class HashLogRecord(Record):
    """Entries of a hash index that are not yet in a run, and the running time at which they were added."""

    added_at: int
    entries: bytes


class HashRun(Record):
    """A sorted run of a hash index."""

    #: The running time by which it expires.
    newest_at: int
    entry_count: int = 0
    #: The run that its entries are being moved to, or 0.
    merges_into: int = 0
    #: It receives only the entries of expired runs that must be retained.
    is_filtered: bool = False
    #: The `FilterState.sequence` at which its newest entry was flushed.
    sequence: int = 0


class FilterState(Record):
    """The state of a hash index's Bloom filter."""

    #: The number of hashes that have been flushed to runs since the index was last empty.
    sequence: int = 0
    #: The stored shards cover the hashes up to this `sequence`. If it is 0, they are not used.
    saved_sequence: int = 0
    #: The number of hashes that the filter was sized for, and the `sequence` after which it must be rebuilt.
    capacity: int = 0
    full_sequence: int = 0


class Horizon(Record):
    """The upper bounds of the expired batches of one origin, queue and priority."""

    #: By the origin's store and run: the highest sequence number.
    runs: dict[tuple[int, int], int] = {}
    #: By the origin's store: the highest sequence number of the runs that are no longer listed.
    stores: dict[int, int] = {}
    max_id: bytes = b""
    max_unstamped_id: bytes = b""


class OriginIdBounds(Record):
    """Upper bounds of one origin's batch ids: those that have arrived, and those whose records may have been lost."""

    max_received_id: bytes = b""
    max_lost_id: bytes = b""


class PartialTransfer(Record):
    """The part of a large entry's content that has been received so far."""

    tag: int
    blob: int
    received_bytes: int
    total_bytes: int
    updated_at: int


class ReceiveState(Record):
    """The position up to which one subqueue of a peer has been received."""

    peer: str
    subqueue_key: SubqueueKey
    position: Position = START_POSITION
    advanced_at: int = 0
    partial_transfer: PartialTransfer | None = None
    #: A seek has moved `position` into another entry, so that entry's next transfer is not a continuation.
    is_repositioned: bool = False
