"""The stored records of subqueues and entries. Add fields only at the end, so that older stores still open.

A *mask* has one bit for each message of a batch. Records store masks as bytes, in the encoding of `bitmap`.
"""

from enum import IntEnum
from typing import Final

import msgspec

from qmgr.api.address import Address
from qmgr.api.reasons import ReasonCode
from qmgr_channels import bitmap
from qmgr_channels.envelope import START_POSITION, Envelope, Position

#: The exceptions that msgspec raises for bytes that are not a record of the expected type.
DECODE_ERRORS: Final = (msgspec.DecodeError, ValueError, OverflowError, RecursionError)


class Record(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """The base of every stored record: a msgpack array of its fields."""


class SubqueueKind(IntEnum):
    """The role of a subqueue. Message listings are sorted by these values."""

    RETRY = 0
    #: Messages in arrival order that have not been retried or moved.
    FRESH = 1
    #: Published copies that wait for free depth in a local queue.
    OVERFLOW = 2
    ERROR = 3
    NO_HANDLER = 4
    CANCELLED = 5
    #: Replies that their requesters have not fetched yet.
    REPLY = 6
    SEND = 7
    #: Messages of a local queue whose delay or delivery time has not passed.
    SCHEDULED = 8


class TimeScale(IntEnum):
    """The clock against which a scheduled message becomes due."""

    #: For a delay: elapsed time plus all measured downtime.
    ELAPSED = 0
    #: For a delivery time.
    UNIX = 1


#: The subqueues in which a few messages of a batch may wait long after the others have left. Their entries may share a
#: blob with other entries of the same batch.
COMPACTED_KINDS: Final = frozenset(
    {SubqueueKind.RETRY, SubqueueKind.ERROR, SubqueueKind.NO_HANDLER, SubqueueKind.CANCELLED, SubqueueKind.SCHEDULED}
)


class Gap(Record):
    """Messages that a peer has lost and that history no longer holds, with the period in which they were sent."""

    count: int
    since: int
    until: int
    #: The sequence number at which the gap ends, so that it is not counted twice.
    end: int


class SendState(Record):
    """The additional state of a subqueue of a transmission queue."""

    destination: Address
    created_at: int
    #: The highest position that the peer has ever confirmed. The entries before it are history.
    confirmed: Position = START_POSITION
    #: The end of the last entry that was trimmed from history, and when it was sent.
    trimmed: Position = START_POSITION
    trimmed_at: int = 0
    history_bytes: int = 0
    #: The peer's store id, run id and commit number that contained all messages up to `confirmed`.
    peer_store: int = 0
    peer_run: int = 0
    peer_commit: int = 0
    #: After the peer was reinstalled: messages before this sequence number are not resent if a receipt shows them as
    #: processed.
    skip_processed_until: int = 0
    #: The start of a replay that an operator has requested and that has not begun.
    replay_from: Position | None = None
    gap: Gap | None = None
    #: No entry after this sequence number has an in-doubt cancellation.
    in_doubt_until: int = 0
    #: While the subqueue is being rerouted: the peer whose subqueue receives its entries, and the number of the first
    #: message that was never offered to this subqueue's own peer.
    reroute_peer: str | None = None
    reroute_offered: int = 0


class SubqueueState(Record):
    """The identity and counters of a subqueue."""

    kind: SubqueueKind
    #: The name of the local queue, or of the peer for a transmission queue.
    queue: str
    priority: int
    #: The sequence number of the next message to be appended.
    tail: int = 0
    depth: int = 0
    backlog_bytes: int = 0
    #: Messages before this sequence number may have been delivered to a consumer.
    delivered_until: int = 0
    send_state: SendState | None = None
    #: Entries with `end` up to this number were waiting at a restore, and are read with `is_replayed` set.
    replayed_until: int = 0
    #: If not 0: entries after the sequence number `unindexed_from` may lack their row in the expiry table, and none of
    #: those has an earlier deadline than this.
    unindexed_deadline: int = 0
    unindexed_from: int = 0
    #: The subqueue of a deleted queue is reused. Entries with `end` up to this number belonged to an earlier queue.
    reused_at: int = 0

    def get_destination(self, node: str) -> Address:
        """Return the destination of the subqueue's messages. `node` is the name of the node that stores it."""
        return self.send_state.destination if self.send_state else Address(self.queue, node)

    def get_waiting_mask(self, entry: "Entry") -> int:
        """Return the mask of the messages of `entry` that the peer has not confirmed, or that are not settled."""
        return entry.get_live_mask_from(self.send_state.confirmed.seq) if self.send_state else entry.live_mask


class DeliveryState(Record):
    """The delivery history of the messages of an entry that was moved to a secondary subqueue or dead-lettered."""

    reason: str | None = None
    attempt_count: int = 0
    due_at: int = 0
    #: The ordering key, if the entry was stored with one live message. Otherwise the segment has the keys.
    key: str | None = None
    #: A lease on the message was lost, so its next delivery is isolated.
    is_suspected_poison: bool = False
    #: The number of leases that were lost during isolated deliveries.
    failure_count: int = 0
    destination: Address | None = None
    #: For messages whose attempt count differs from `attempt_count`: each count, with the mask of its messages.
    attempt_overrides: list[tuple[int, bytes]] = []
    #: The code of `reason`.
    reason_code: ReasonCode = ReasonCode.FREE_TEXT

    def get_attempts(self, index: int) -> int:
        """Return the attempt count of the message at `index` in the batch."""
        for attempts, packed_mask in self.attempt_overrides:
            if bitmap.unpack(packed_mask) >> index & 1:
                return attempts
        return self.attempt_count

    def group_by_attempts(self, mask: int) -> dict[int, int]:
        """Split `mask` into one mask for each attempt count."""
        groups = {}
        for attempts, packed_mask in self.attempt_overrides:
            override_mask = mask & bitmap.unpack(packed_mask)
            if override_mask:
                groups[attempts] = override_mask
                mask &= ~override_mask
        if mask:
            groups[self.attempt_count] = mask
        return groups

    def set_attempts(self, mask: int, attempts: int, live_mask: int) -> None:
        """Set the attempt count of the messages in `mask`. `live_mask` is that of the entry."""
        groups = self.group_by_attempts(live_mask & ~mask)
        groups[attempts] = groups.get(attempts, 0) | mask
        if self.attempt_count not in groups:
            self.attempt_count = attempts
        del groups[self.attempt_count]
        self.attempt_overrides = [(count, bitmap.pack(group)) for count, group in groups.items()]


class Schedule(Record):
    """Marks an entry whose messages may have a delay or a delivery time. See `qmgr.store.schedule`."""

    #: The message time from which the delays count.
    put_at: int
    #: In a `SCHEDULED` subqueue, by `TimeScale`: the time of the entry's row in the schedule table, or 0.
    row_times: tuple[int, int] = (0, 0)


class Entry(Record):
    """A batch in a subqueue. Its messages have the sequence numbers from `start` up to, but excluding, `end`."""

    envelope: Envelope
    #: The blob that holds the content, or 0 once every message has been cancelled.
    blob: int
    stored_at: int
    end: int = 0
    tag: int = 0
    #: The part of the blob's size that this entry adds to `SendState.history_bytes`.
    history_size: int = 0
    #: The messages that were settled, cancelled or moved to another entry.
    removed_mask: bytes = b""
    #: The time of the entry's row in the expiry table, or 0. See `qmgr.store.deadlines` for when a message expires.
    deadline: int = 0
    is_replayed: bool = False
    #: The running time and the wall time at which the peer confirmed the entry.
    sent_at: tuple[int, int] | None = None
    delivery_state: DeliveryState | None = None
    #: The messages that were cancelled when the peer may already have received them, and the reason.
    in_doubt_mask: bytes = b""
    cancel_reason: str | None = None
    #: For an entry that was split off another and shares its blob: the part of the blob's size that it accounts for.
    shared_bytes: int = 0
    #: The code of `cancel_reason`.
    cancel_reason_code: ReasonCode = ReasonCode.FREE_TEXT
    #: If each message has its own expiry: the time from which the TTLs in the segment count.
    ttl_base: int | None = None
    schedule: Schedule | None = None
    #: With `ttl_base`: if not 0, the TTL of each message that has none or a longer one.
    max_ttl: int = 0

    @property
    def has_expiry(self) -> bool:
        """Whether any of the messages may expire."""
        return self.deadline != 0 or self.ttl_base is not None

    @property
    def backlog_bytes(self) -> int:
        """The size that the entry adds to `SubqueueState.backlog_bytes`."""
        return self.shared_bytes or self.envelope.size

    @property
    def start(self) -> int:
        """The sequence number of the first message."""
        return self.end - self.envelope.count

    @property
    def live_mask(self) -> int:
        """The mask of the messages that are not in `removed_mask`."""
        full_mask = bitmap.full_mask(self.envelope.count)
        return full_mask & ~bitmap.unpack(self.removed_mask) if self.removed_mask else full_mask

    def remove_mask(self, mask: int) -> None:
        """Add the messages `mask` to `removed_mask`. Bits beyond the batch's messages are ignored."""
        self.removed_mask = bitmap.pack(
            (bitmap.unpack(self.removed_mask) | mask) & bitmap.full_mask(self.envelope.count)
        )

    def get_live_mask_from(self, seq: int) -> int:
        """Return the mask of the live messages whose sequence numbers are at least `seq`."""
        skipped_count = seq - self.start
        return self.live_mask >> skipped_count << skipped_count if skipped_count > 0 else self.live_mask
