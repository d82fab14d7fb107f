"""The requests that put, get and settle messages."""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from qmgr.api.limits import DEFAULT_LEASE, DEFAULT_PRIORITY, MAX_GET_COUNT, MAX_REASON
from qmgr.api.request import Request, Seconds
from qmgr.api.segment import Label
from qmgr.errors import DedupeConflict, QmgrError, get_error_classes
from qmgr_channels.envelope import MAX_PARTS, BatchId, Checksum, Count, Envelope, MessageBitmap, Name, Natural, Priority

Lease = Annotated[float, Meta(gt=0, le=1e9)]


class Welcome(msgspec.Struct):
    """The reply to `Hello`: the node's name, and the parts of its config that a client needs."""

    node: str
    max_message_size: int
    #: Queue names that are not an alias on any node. Puts to two of them cannot reach one queue, so may be reordered.
    plain_queues: frozenset[str]
    #: Whether the node accepts a `Put` with `parts`. Release 0.1.0 does not.
    accepts_mixed: bool = False
    #: Each `Feature` of messages that the node supports. Release 0.1.0 has none, and would ignore their columns.
    features: int = 0


class Hello(Request[Welcome]):
    """The first request on a connection. It also serves as a ping."""

    access = "use"


class Target(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The destination of a batch: `queue` if that is set, and otherwise the routes of its class and source."""

    queue: Name | None = None
    message_class: Name | None = None
    source: Name | None = None
    recipients: tuple[Name, ...] = ()
    priority: Priority | None = None
    expiry: Seconds | None = None
    #: A registration: it goes to the source's outbox, and its class is the object's type.
    register: bool = False
    #: A request: the node keeps the first reply that arrives before the expiry.
    awaits: bool = False
    #: For a reply: the batch id of its request.
    answers: BatchId | None = None
    #: The queues that an exchange has selected. Only the node sets this, and then neither `queue` nor a class.
    queues: tuple[Name, ...] = ()
    #: For a reply: the priority of its request, which applies if `priority` is None.
    request_priority: Priority | None = None

    @property
    def priority_or_default(self) -> int:
        """`priority`, or `DEFAULT_PRIORITY` if that is None."""
        return DEFAULT_PRIORITY if self.priority is None else self.priority


class TargetPart(msgspec.Struct, array_like=True, gc=False):
    """The messages of a mixed batch that have one target. All parts of a batch have the same `Target.expiry`."""

    target: Target
    packed_mask: MessageBitmap


class Batch(msgspec.Struct, array_like=True, gc=False):
    """A sealed batch of `count` messages."""

    id: BatchId
    count: Count
    checksum: Checksum
    segment_size: Natural
    #: The segment, then a large body. Empty if they were uploaded.
    content: list[memoryview]
    #: The dedupe keys, as release 0.1.0 sends and expects them. None means those in the segment, if it has any.
    dedupe_keys: list[Label | None] | None = None


class Upload(Request[None]):
    """A chunk of a batch's content, sent before its put. The node discards it if the connection closes."""

    access = "use"
    resend = False
    id: BatchId
    offset: Natural
    data: memoryview


class Duplicate(msgspec.Struct, array_like=True, gc=False):
    """A message that was not stored, since one with its dedupe key already was."""

    batch: int
    index: int
    original: str


class KeyConflict(msgspec.Struct, array_like=True, gc=False):
    """A message that was not stored, since `original` has its dedupe key and another body."""

    batch: int
    index: int
    original: str
    dedupe_key: str

    def to_error(self) -> DedupeConflict:
        """Return the error that reports this conflict to the caller of the put."""
        return DedupeConflict(
            f"The dedupe key {self.dedupe_key!r} belongs to message {self.original}, which has another body, so this "
            "message was not stored. Give each distinct message a dedupe key of its own.",
            self.original,
        )


class Rejection(msgspec.Struct, array_like=True, gc=False):
    """Messages of a mixed batch that were not stored, with the code and text of the error."""

    packed_mask: bytes
    code: str
    text: str

    def to_error(self) -> QmgrError:
        """Return the error that reports this rejection to the caller of the put."""
        return get_error_classes().get(self.code, QmgrError)(self.text)


class Accepted(msgspec.Struct, omit_defaults=True, gc=False):
    """The reply to a `Put`, sent once its messages are durable."""

    duplicates: list[Duplicate] = []
    #: With `Put.skip_conflicts`: the messages whose dedupe key is known with another body. They were not stored.
    conflicts: list[KeyConflict] = []
    #: For a publish that is not mixed: the number of destinations that each new message goes to.
    copies: int = 0
    #: For a mixed put: the messages that were not stored, since their part was rejected.
    rejections: list[Rejection] = []


class Put(Request[Accepted]):
    """Stores `batches` for `target` atomically.

    A mixed put has no `target`, and one batch that `parts` divide. A rejected part is reported in
    `Accepted.rejections` and the others are stored, unless the put is within another request, which then fails.
    """

    access = "use"
    target: Target | None
    batches: list[Batch]
    #: Report dedupe conflicts in `Accepted.conflicts` and store the other messages, instead of raising.
    skip_conflicts: bool = False
    parts: Annotated[list[TargetPart], Meta(max_length=MAX_PARTS)] = msgspec.field(default_factory=list)


class Delivery(msgspec.Struct, array_like=True, gc=False):
    """Messages of one batch, delivered under one lease."""

    lease: int
    queue: str
    envelope: Envelope
    #: The packed mask of the delivered messages.
    members: bytes
    priority: int
    attempt: int
    replayed: bool
    #: A suspected poison message: its previous lease was lost, so it is delivered in isolation.
    alone: bool
    #: Why it was dead-lettered or retried.
    reason: str | None
    segment: memoryview
    #: The chunks of a large body. Empty if the body must be fetched with `ReadBody`.
    large: list[memoryview]


class Get(Request[list[Delivery]]):
    """Leases up to `max_count` messages for `lease` seconds. It waits up to `wait` seconds for the first."""

    access = "use"
    queue: Name
    max_count: Annotated[int, Meta(ge=1, le=MAX_GET_COUNT)] = 1
    wait: Seconds = 0.0
    lease: Lease = DEFAULT_LEASE
    #: A prefetch, made while other messages are in flight. It returns empty at a suspected poison message.
    ahead: bool = False
    #: Skip suspected poison messages, and leave them for another get.
    past_suspects: bool = False
    #: The client reads `Envelope.parts`. If it does not, each delivery has one class and source.
    accepts_mixed: bool = False
    #: Up to this many of the messages may have the ordering key of an earlier one in the reply. The client must pass
    #: each to the application only after the one before is acknowledged, and otherwise release it.
    max_successors: Annotated[int, Meta(ge=0, le=MAX_GET_COUNT)] = 0
    #: Only messages that match this selector are leased. Over a socket, send it with `build_get_request`.
    selector: str | None = None
    #: The waiting gets that set this divide the queue's messages evenly, instead of the first taking all that it can.
    shares_evenly: bool = False
    #: Up to this attempt, a lost lease does not make its messages suspected poison messages.
    unsuspected_attempts: Natural = 0


class GetMatching(Get):
    """A `Get` with a selector. It has a name of its own, which a 0.1.0 node rejects: it would ignore the field."""


def build_get_request(request: Get, selector: str | None) -> Get:
    """Return `request` with `selector`, as the type to send over a socket."""
    if selector is None:
        return request
    return GetMatching(**msgspec.structs.asdict(msgspec.structs.replace(request, selector=selector)))


class GetAnswer(Request[list[Delivery]]):
    """Leases the reply to the request whose batch id is `request`. It waits up to `wait` seconds."""

    access = "use"
    request: BatchId
    wait: Seconds


class ReadBody(Request[list[memoryview]]):
    """Reads a chunk of the body of a leased large message, from `offset`. It renews the lease."""

    access = "use"
    queue: Name
    lease: Natural
    offset: Natural


class Verdict(StrEnum):
    """How a consumer settles a message."""

    ACK = "ack"
    RETRY = "retry"
    FAIL = "fail"
    NO_HANDLER = "no_handler"
    CANCEL = "cancel"
    #: The application has not seen the message, so the delivery does not count as an attempt.
    RELEASE = "release"


class Settlement(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A verdict for the messages of one lease that are in the packed mask `members`."""

    queue: Name
    lease: Natural
    batch: BatchId
    members: MessageBitmap
    verdict: Verdict = Verdict.ACK
    delay: Seconds = 0.0
    reason: Annotated[str, Meta(max_length=MAX_REASON)] | None = None
    #: The ids of the messages that were published for a registration.
    published: list[Name] = msgspec.field(default_factory=list)


class Settle(Request[None]):
    """Applies each settlement that is still valid, and raises `LeaseLost` if any is not. With `puts`, it is atomic."""

    access = "use"
    settlements: list[Settlement]
    puts: list[Put] = msgspec.field(default_factory=list)


class Transaction(Request[list[Accepted]]):
    """Applies all `settlements` and stores all `puts` in one commit, or raises and changes nothing.

    Either list may be empty. The reply has the result of each put. After an error, the leases that had not ended
    continue. A put whose content is not inline must have been uploaded in the same session.
    """

    access = "use"
    settlements: list[Settlement] = msgspec.field(default_factory=list)
    puts: list[Put] = msgspec.field(default_factory=list)
    #: A new batch id, from a client that resends the request after a lost reply. The node then recognizes the resend
    #: whatever has happened to the settled messages since.
    id: BatchId | None = None


class Extend(Request[None]):
    """Renews leases, and raises `LeaseLost` if any has ended."""

    access = "use"
    queue: Name
    leases: list[Natural]
    lease: Lease = DEFAULT_LEASE


class LookUpId(Request[str | None]):
    """Returns the local id that `system` has mapped to `external`, or None."""

    access = "use"
    system: Name
    kind: Label
    external: Label


class MapId(Request[None]):
    """Maps `external` to `local` in the id map of `system`. None removes the entry."""

    access = "use"
    system: Name
    kind: Label
    external: Label
    local: Label | None
