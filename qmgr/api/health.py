"""The health of a peer: the facts that hold for it. The node computes them, and every view only displays them."""

from datetime import datetime
from enum import StrEnum, auto

import msgspec


class Severity(StrEnum):
    """How much attention a peer or a channel needs. The members are in descending order of severity."""

    BAD = auto()
    STOPPED = auto()
    WARN = auto()
    #: It is connecting or disconnecting.
    BUSY = auto()
    #: It has no connection, and none is needed.
    IDLE = auto()
    OK = auto()

    @property
    def rank(self) -> int:
        """0 for the most severe."""
        return _RANKS[self]

    @property
    def needs_attention(self) -> bool:
        """Whether this is the severity of a fact, as opposed to that of a normal state."""
        return self.rank <= _RANKS[Severity.WARN]


_RANKS = {severity: rank for rank, severity in enumerate(Severity)}


class FactCode(StrEnum):
    """The kind of a `HealthFact`. The values appear in JSON, metrics and reports, so they never change."""

    NEVER_SEEN = auto()
    OFFLINE = auto()
    #: A hop between the manager and the node has a fault.
    UNREACHABLE = auto()
    #: One channel has no connection, and needs one.
    DISCONNECTED = auto()
    GAP = auto()
    STOPPED = auto()
    BLOCKED = auto()
    #: The node's last report is missing or stale.
    BACKLOG_UNKNOWN = auto()
    BEHIND = auto()
    BRIDGE = auto()
    FAILED = auto()
    DEAD = auto()
    UNPROCESSED = auto()
    #: The node refused, rolled back or overrode the last push.
    FILE = auto()
    #: The node reports a problem that no other fact describes.
    PROBLEM = auto()

    @property
    def severity(self) -> Severity:
        """The severity of every fact of this kind."""
        if self in ("never_seen", "offline", "unreachable", "disconnected", "gap"):
            return Severity.BAD
        return Severity.STOPPED if self is FactCode.STOPPED else Severity.WARN


class HealthFact(msgspec.Struct, frozen=True, kw_only=True):
    """A condition of a peer or a channel that needs attention."""

    #: A value of `FactCode`. A later release may add others.
    code: str
    #: The node on which the condition holds. For `stopped`, the node whose end of the channel is stopped.
    node: str
    #: The channel, bridge or queue that it concerns, or else the peer.
    subject: str
    since: datetime
    #: A few words, such as "stopped at SHOP1".
    label: str
    #: The cause and the remedy.
    text: str


class PeerHealth(msgspec.Struct, kw_only=True):
    """The health of a neighbour or, on the managing node, of any node."""

    name: str
    #: That of its most severe fact or, if it has none, of its connection.
    severity: Severity
    #: The facts in a few words each, with their durations. If there are none, the state of the connection.
    summary: list[str]
    #: The most severe first.
    facts: list[HealthFact]
    connected: bool
    #: The last contact with it, or None if there has been none.
    last_seen: datetime | None
    #: The number of messages that wait to be sent to it.
    waiting: int
    #: Whether no known fault would keep a command with `--on` from reaching it, or its reply from returning.
    accepts_commands: bool
