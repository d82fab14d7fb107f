"""The requests that operate a fleet from its manager, and their replies."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Final, Self, TypeVar

import msgspec
from msgspec import Meta

from qmgr.api import audit, bridges, connections, ha, incidents, objects, operating, tokens
from qmgr.api.health import PeerHealth
from qmgr.api.message_body import ReadMessageBody
from qmgr.api.reports import Problem, TraceInfo
from qmgr.api.request import Request, Seconds, get_reply_type
from qmgr.api.search import ResendMessages, SearchMessages
from qmgr.api.segment import Label
from qmgr.errors import BadRequest, QmgrError
from qmgr_channels.envelope import Name

R = TypeVar("R")
MAX_TIMEOUT: Final = 86400.0
COMMAND_TIMEOUT: Final = 15.0
TRACE_TIMEOUT: Final = 3.0
Timeout = Annotated[float, Meta(gt=0, le=MAX_TIMEOUT)]

#: The requests that one node may send to another. None leases a message, carries a body, or names a path or secret.
REMOTE_REQUESTS: Final[frozenset[type[Request[Any]]]] = frozenset(
    {
        operating.GetStatus,
        operating.Reload,
        operating.ListChannels,
        operating.ShowChannels,
        operating.StartChannels,
        operating.StopChannels,
        operating.ResetChannels,
        operating.PingChannels,
        operating.ReplayChannels,
        operating.ListQueues,
        operating.ListMessages,
        operating.ListMatchingMessages,
        operating.ShowMessage,
        ReadMessageBody,
        operating.ChangeMessages,
        operating.ChangeCopies,
        operating.Trace,
        SearchMessages,
        ResendMessages,
        audit.ListAudit,
        tokens.InstallToken,
        tokens.ListTokens,
        tokens.RevokeToken,
        incidents.ListIncidents,
        incidents.ClearIncident,
        connections.ListConnections,
        connections.ListConsumers,
        connections.CloseConnections,
        objects.ListObjects,
        objects.RemoveQueue,
        objects.RemoveExchange,
        objects.RemoveBindings,
        ha.GetHaStatus,
        bridges.ListBridges,
        bridges.StartBridges,
        bridges.StopBridges,
        bridges.ClaimOutbox,
    }
)


class FileState(StrEnum):
    """How a node's config compares with the manager's."""

    CURRENT = "current"
    #: The latest push is in transit, or waits for the node to connect.
    PENDING = "pending"
    #: The push is active provisionally, until the node knows whether it still reaches its manager.
    TRIAL = "trial"
    REFUSED = "refused"
    ROLLED_BACK = "rolled_back"
    #: The node's own file was changed after the push, and is now the active config.
    EDITED = "edited"
    #: It differs, and no push is in flight.
    OUTDATED = "outdated"
    #: The node has never reported.
    UNKNOWN = "unknown"


class Backlog(msgspec.Struct, frozen=True):
    """A number of waiting messages, and the age in seconds of the oldest."""

    count: int = 0
    oldest_age: float | None = None

    def __add__(self, other: "Backlog") -> "Backlog":
        ages = [age for age in (self.oldest_age, other.oldest_age) if age is not None]
        return Backlog(self.count + other.count, max(ages, default=None))


class NodeInfo(msgspec.Struct, kw_only=True):
    """The state of a managed node. Fields that come from the node's report are None until it has reported."""

    name: str
    connected: bool
    last_seen: datetime | None
    #: The maximum, in seconds, of the time since `last_seen` and the ages of both backlogs. None if it was never seen.
    behind: float | None
    #: The messages that wait on any node to be sent to this one.
    to_node: Backlog
    #: The messages that wait on this node to be sent to others. None while its report is missing or stale.
    from_node: Backlog | None = None
    #: The same by its last report, however old that is.
    reported_from_node: Backlog | None = None
    #: The age of the oldest message in its local queues other than DEAD, at its last report.
    local_oldest_age: float | None = None
    failed: int | None = None
    dead: int | None = None
    #: Messages that a restore may have lost, in either direction.
    gaps: int = 0
    free_bytes: int | None = None
    version: str | None = None
    config_digest: str | None = None
    config_state: FileState = FileState.UNKNOWN
    config_reason: str = ""
    #: The number of the push that is active.
    push: int | None = None
    certificate_expires: datetime | None = None
    reported_at: datetime | None = None
    problems: list[Problem] = []
    #: None from a 0.1.0 manager.
    health: PeerHealth | None = None


class PushInfo(msgspec.Struct):
    """A push of the config. `who` identifies the operator who made it."""

    number: int
    digest: str
    at: datetime
    who: str


class Fleet(msgspec.Struct):
    """The state of all managed nodes."""

    manager: str
    #: The digest of the active config on the managing node.
    config_digest: str
    push: PushInfo | None
    #: Sorted with the least healthy node first.
    nodes: list[NodeInfo]


class Unasked(msgspec.Struct):
    """A node that a fleet trace could not query, and the reason."""

    node: str
    reason: str


class FleetTrace(msgspec.Struct):
    """A trace that combines the records of several nodes."""

    traces: list[TraceInfo]
    #: The nodes that could not be queried, and that may have more information.
    unasked: list[Unasked]


class ListNodes(Request[Fleet]):
    """Lists the managed nodes. With `behind`, only those that lag by at least that long, or were never seen."""

    access = "read"
    behind: Seconds | None = None


class PushFile(Request[Fleet]):
    """Reloads the config, and sends it to every other node. It returns once the push is stored."""


class OnNode(Request[bytes]):
    """Runs an operator's request on another node. See `from_request` and `decode_remote_reply`."""

    resend = False
    #: The audit log has the request that it carries.
    is_audited = False
    node: Name
    name: Name
    request: bytes
    timeout: Timeout = COMMAND_TIMEOUT

    @classmethod
    def from_request(cls, node: str, request: Request[Any], timeout: float = COMMAND_TIMEOUT) -> Self:
        """Return the request that runs `request` on `node`, and waits `timeout` seconds for its reply."""
        return cls(node, type(request).__name__, encode_remote_request(request), timeout)


class TraceFleet(Request[FleetTrace]):
    """As `Trace`, but the manager also queries the nodes that hold copies."""

    access = "read"
    key: Label
    timeout: Timeout = TRACE_TIMEOUT


def encode_remote_request(request: Request[Any]) -> bytes:
    """Encode `request` for another node. Raises `BadRequest` if it has a value that only JSON or a URL can hold."""
    try:
        return msgspec.msgpack.encode(request)
    except OverflowError as error:
        raise BadRequest(
            f"The request cannot be sent to another node: {error}. A time must be in the years 1 to 9999 in UTC."
        ) from None


def decode_remote_reply(request: Request[R], data: bytes) -> R:
    """Decode `data`, the result of an `OnNode`, as the reply to `request`. Raises `QmgrError` if that fails."""
    try:
        reply: R = msgspec.msgpack.decode(data, type=get_reply_type(type(request)))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError) as error:
        raise QmgrError(
            f"The node's reply cannot be decoded ({error}). Compare versions with: qmgr node list"
        ) from None
    return reply
