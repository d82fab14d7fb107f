"""The replies to operators' requests: the state of a node, and of its channels, queues and messages."""

from datetime import datetime
from typing import Literal

import msgspec

from qmgr.api.audit import AuditRecord
from qmgr.api.health import HealthFact, PeerHealth, Severity
from qmgr.api.properties import NO_PROPERTIES, Properties
from qmgr.api.status import Status
from qmgr_channels.spec import ChannelSettings, ChannelType
from qmgr_channels.states import State


class GapInfo(msgspec.Struct):
    """Messages that a restored peer may lack, and that are no longer in this node's history."""

    destination: str
    count: int
    since: datetime
    until: datetime


class HeldLane(msgspec.Struct):
    """A transmission subqueue that the receiver has blocked, with the reason."""

    destination: str
    priority: int
    reason: str


class TransitionInfo(msgspec.Struct):
    """A channel's change to `state`."""

    at: datetime
    state: State
    reason: str


class ChannelInfo(msgspec.Struct):
    """The state, backlog and counters of one end of a channel."""

    name: str
    type: ChannelType
    peer: str
    state: State
    reason: str
    #: When the state was entered or, for a channel that is down or stopped, when that began, even before a restart.
    since: datetime
    next_retry: datetime | None
    #: The number of user messages that the peer has not confirmed. Zero on a receiving end.
    pending: int
    oldest_age: float | None
    attempts: int
    #: The one of `addresses` that is in use, or is dialled next.
    address: str | None
    last_connected: datetime | None
    messages: int
    bytes: int
    held: list[HeldLane]
    gaps: list[GapInfo]
    #: The kind of `reason`, or during a retry of the last failure. None from a 0.1.0 node.
    reason_code: str | None = None
    #: Every address that this end dials. Empty from a 0.1.0 node.
    addresses: list[str] = []
    #: None from a 0.1.0 node.
    severity: Severity | None = None
    #: The conditions that need attention, most severe first.
    facts: list[HealthFact] = []


class ChannelDetail(ChannelInfo, kw_only=True):
    """A `ChannelInfo` with the channel's settings and its most recent transitions, oldest first."""

    xmitq: str | None
    settings: ChannelSettings
    transitions: list[TransitionInfo]


class PingResult(msgspec.Struct):
    """The result of pinging one channel: a round-trip time or an error."""

    name: str
    #: In seconds. None if the ping failed.
    round_trip: float | None
    error: str | None


class QueueInfo(msgspec.Struct):
    """The depth and settings of a queue."""

    name: str
    kind: Literal["local", "transmission", "alias"]
    #: The number of messages that are pending, being processed or scheduled for a retry.
    depth: int = 0
    bytes: int = 0
    oldest_age: float | None = None
    processing: int = 0
    #: The number of messages that need an operator: `error`, `no_handler` and `cancelled`.
    failed: int = 0
    consumers: int = 0
    max_depth: int | None = None
    put_inhibited: bool = False
    #: The target queue of an alias, or the peer of a transmission queue.
    target: str | None = None
    #: The queue was removed from the network file, and is kept because it contains messages.
    orphaned: bool = False
    #: The number of messages whose delay or delivery time has not passed. They are not in `depth` or `oldest_age`.
    scheduled: int = 0
    #: A client declared the queue, and the network file does not define it.
    declared: bool = False


class PartInfo(msgspec.Struct):
    """The state of a component other than a channel, such as a Kafka source."""

    name: str
    kind: str
    state: str
    reason: str
    since: datetime
    healthy: bool
    lag: int | None = None
    #: For a source: the number of files or rows that it has rejected, and that wait for an operator.
    rejected: int | None = None
    #: If `rejected` is positive: which inputs, why, and the remedy.
    rejection: str = ""


class Problem(msgspec.Struct):
    """A condition that needs an operator's attention."""

    subject: str
    #: The cause and the remedy.
    text: str


class NodeStatus(msgspec.Struct):
    """A summary of one node, as `qmgr status` shows it."""

    node: str
    version: str
    pid: int
    started: datetime
    config_path: str
    config_digest: str
    #: Why the last reload was rejected.
    config_error: str | None
    used_bytes: int
    free_bytes: int
    history_bytes: int
    certificate_expires: datetime | None
    #: The number of channels in each state.
    channels: dict[str, int]
    waiting: int
    depth: int
    failed: int
    dead: int
    gaps: int
    parts: list[PartInfo]
    problems: list[Problem]
    #: As `QueueInfo.scheduled`, in all local queues.
    scheduled: int = 0
    #: Whether the node has `ha`, and so serves `GetHaStatus`.
    highly_available: bool = False
    #: The health of each neighbour or, on the managing node, of every other node. The most severe is first.
    peers: list[PeerHealth] = []
    #: The "ip:port" of each listening socket, by its setting: `listen`, `http` or `client_listen`.
    listeners: dict[str, list[str]] = {}


class MessageInfo(msgspec.Struct):
    """A stored message and its delivery state."""

    id: str
    queue: str
    status: Status
    message_class: str | None = msgspec.field(name="class")
    source: str | None
    origin: str
    #: Set if the message is in a transmission queue or in the dead-letter queue.
    destination: str | None
    priority: int
    size: int
    #: The number of deliveries so far.
    attempts: int
    reason: str | None
    stored_at: datetime
    expires_at: datetime | None
    retry_at: datetime | None
    replayed: bool
    key: str | None
    correlation_id: str | None
    reply_to: str | None
    #: The encoded headers. `qmgr.api.headers` decodes them.
    packed_headers: bytes | None
    #: Truncated to the requested number of bytes.
    body: bytes
    #: Distinguishes the copies of one message that have one destination. None from a 0.1.0 node.
    copy: int | None = None
    dedupe_key: str | None = None
    properties: Properties = NO_PROPERTIES
    #: For a message with a delay or a delivery time that has not entered its queue: when it is due.
    deliver_at: datetime | None = None
    #: For a copy in history: when the next node confirmed it. `status` is then `sent`, or that of the latest receipt.
    sent_at: datetime | None = None
    #: The node that holds the copy. None from a 0.1.0 node.
    node: str | None = None
    #: For a dead letter or a copy in history: the error, if `destination` is now unknown or has no route.
    destination_error: str | None = None


class MessagePage(msgspec.Struct):
    """One page of a message listing."""

    messages: list[MessageInfo]
    #: Pass it as `after` for the next page. None at the end.
    next: str | None
    #: Pass it as `before` for the previous page. None at the start, and from a 0.1.0 node.
    previous: str | None = None
    #: The number of the queue's messages that have the requested status, whatever the other filters, and how many of
    #: them this request has examined. None from a 0.1.0 node.
    total: int | None = None
    scanned: int | None = None
    #: The number of examined messages that could not be compared, since they are damaged or cannot be decompressed.
    unreadable: int = 0


class Changed(msgspec.Struct):
    """The result of a purge, move, retry, cancel or delete."""

    count: int = 0
    #: Messages that are in doubt: they may have been sent, and the next confirmation or bind resolves that.
    pending: int = 0
    #: Messages that were not changed because they are being processed, or have been sent or settled.
    too_late: int = 0
    #: For each id that did not meet the request's preconditions: its current state.
    conflicts: list[str] = []


class CopyInfo(msgspec.Struct):
    """The delivery state of one destination's copy of a traced message."""

    #: A system, for a routed message. Otherwise QUEUE@NODE.
    destination: str
    node: str
    #: The status on the queried node.
    status: Status
    #: The status at the destination, according to the latest receipt.
    remote_status: Status | None = None
    reason: str | None = None
    sent_at: datetime | None = None
    #: When the latest status was set.
    updated_at: datetime | None = None
    #: As `MessageInfo.copy`.
    copy: int | None = None
    #: The node on which the copy has its latest status, which may be a hop. None if no receipt has arrived.
    status_node: str | None = None
    #: The values of `copy` that it had before it was resent from DEAD.
    replaces: list[int] = []


class TraceInfo(msgspec.Struct):
    """What one node has recorded about a message and its copies."""

    id: str
    message_class: str | None = msgspec.field(name="class")
    source: str | None
    origin: str
    #: The queried node.
    node: str
    accepted_at: datetime
    dedupe_key: str | None
    #: Empty if no route matched.
    copies: list[CopyInfo]
    #: The ids of the messages that were published from a registration.
    published: list[str]
    #: The latest actions of operators that changed the message, oldest first.
    audit: list[AuditRecord] = []
