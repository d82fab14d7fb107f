"""The requests with which `qmgr salvage` gives a node the undelivered messages of another store."""

from typing import Annotated, Final

import msgspec
from msgspec import Meta

from qmgr.api.address import Address
from qmgr.api.limits import MAX_DURATION
from qmgr.api.request import Request
from qmgr_channels.envelope import Envelope, MessageBitmap, Name, Natural, Priority
from qmgr_channels.wire import TimeInterval

MAX_SALVAGE_ENTRIES: Final = 500

Milliseconds = Annotated[int, Meta(ge=0, le=int(MAX_DURATION * 1000))]
#: Identifies one state of one store file.
SourceId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class SalvageState(msgspec.Struct):
    """The reply to `BeginSalvage`: the receiving node, and the progress of any earlier salvage of the source."""

    node: str
    data_directory: str
    #: The current time, if the node's clock is confirmed.
    confirmed_time: TimeInterval | None
    #: An earlier salvage of this source has stored every readable message.
    is_complete: bool
    #: For each subqueue of the source: the sequence number of the first message that no earlier salvage has processed.
    positions: dict[int, int]


class BeginSalvage(Request[SalvageState]):
    """Starts or resumes the salvage of `source`."""

    source: SourceId


class SalvagedEntry(msgspec.Struct, array_like=True, gc=False):
    """The undelivered messages of one batch."""

    envelope: Envelope
    members: MessageBitmap
    #: The sequence number after its last message in the source's subqueue.
    end: Natural
    #: The time left until it expires.
    ttl: Milliseconds | None = None
    #: The encoded `DeliveryState` of a failed, dead-lettered or retried message, with `due` counted from now.
    note: bytes | None = None
    #: None until the node requests it. Empty if it was uploaded.
    content: list[memoryview] | None = None
    #: Instead of `ttl`, if each message has its own: the elapsed time, to subtract from the segment's TTLs.
    age: Milliseconds | None = None
    #: As `TransferHeader.schedule_age`.
    schedule_age: Milliseconds | None = None


class SalvageReply(msgspec.Struct):
    """The reply to `SalvageEntries`."""

    #: How many of the request's entries were processed, from the first on.
    entry_count: int = 0
    #: Messages that were stored, that the node already had, and that had expired.
    salvaged: int = 0
    duplicates: int = 0
    expired: int = 0
    #: Messages that went to DEAD, since the node cannot determine whether they are duplicates.
    dead: int = 0
    #: The indexes of the remaining entries whose content the node needs.
    missing_content: list[int] = []
    #: Why the remaining entries cannot be stored now.
    refusal: str | None = None


class SalvageEntries(Request[SalvageReply]):
    """Stores consecutive entries of one of the source's subqueues, in order, up to the first that it cannot store."""

    #: The audit log has the start and the end of a salvage.
    is_audited = False
    source: SourceId
    source_node: Name
    lane: Natural
    destination: Address
    priority: Priority
    #: The `SubqueueKind` of the source's subqueue.
    kind: Natural
    entries: Annotated[list[SalvagedEntry], Meta(min_length=1, max_length=MAX_SALVAGE_ENTRIES)]
    #: If a client declared the source's queue: its stored definition. The node declares the queue if it is missing.
    declaration: bytes | None = None

    def __repr__(self) -> str:
        # The node logs each operator's request, and a failed message's reason is its user's text.
        return f"SalvageEntries(source={self.source!r}, destination='{self.destination}', entries={len(self.entries)})"


class FinishSalvage(Request[None]):
    """Records that every readable message of the source has been stored."""

    source: SourceId
