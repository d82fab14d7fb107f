"""A source's offsets, and the requests with which its process reads and writes them in the node's store."""

import msgspec

from qmgr.api.messaging import Put
from qmgr.api.request import Request
from qmgr.store.incidents import Incident


class Position(msgspec.Struct, frozen=True, array_like=True):
    """The read position in one partition."""

    #: The next offset to read.
    offset: int = 0
    #: The leader epoch of the record before `offset`, by which the broker detects a truncated log.
    leader_epoch: int | None = None


class SourceState(msgspec.Struct, frozen=True):
    """The topic to which a source's positions refer."""

    system: str
    #: None if the topic did not exist, or the broker has no topic ids (before Kafka 2.8).
    topic_id: str | None = None
    #: Part of each dedupe key: `topic_id` once the topic has been recreated. Until then it is empty, so that keys
    #: match those of records that release 0.1.0 stored.
    key_suffix: str = ""
    #: By partition, the offset at which this node began to read. An absent partition began at 0.
    first_offsets: dict[int, int] = {}
    #: Whether the system has since been on another node, so that the group's offsets may be ahead of the positions.
    has_moved: bool = False
    #: By partition, the offset below which records may have been stored before, and are marked as replayed.
    replay_end_offsets: dict[int, int] = {}
    #: By partition, how often a truncation of the log has moved the position backwards.
    truncation_counts: dict[int, int] = {}


class SourceHistory(msgspec.Struct, frozen=True):
    """A node's record of the possible origins of the offsets in a source's consumer group."""

    #: The nodes on which the source has been, in the network files that this store has run with.
    source_nodes: list[str]
    #: The nodes of the current network file.
    network_nodes: list[str]
    #: Whether the source was on this node when its store was upgraded from release 0.1.0.
    predates_upgrade: bool


class Checkpoint(msgspec.Struct, frozen=True):
    """A source's stored state and positions."""

    state: SourceState
    #: By partition. An absent partition is read from offset 0.
    positions: dict[int, Position] = {}


class GetCheckpoint(Request[Checkpoint | None]):
    """Returns the checkpoint of the source with this consumer group, or None if it has never started here."""

    access = "use"
    group_id: str


class GetSourceHistory(Request[SourceHistory]):
    """Returns the history of the source with this consumer group."""

    access = "use"
    group_id: str


class ReplaceCheckpoint(Request[bool]):
    """Stores `checkpoint` and `gaps`. Returns False, and stores nothing, if the stored checkpoint is not `expected`."""

    access = "use"
    group_id: str
    expected: Checkpoint | None
    checkpoint: Checkpoint
    gaps: list[Incident]


class CommitRecords(Request[bool]):
    """Stores `puts`, `positions` and `gaps` in one commit.

    Returns False, and stores nothing, if the stored topic id is not `topic_id` or a stored position differs from
    `expected`. That makes a resend safe, and fences a process that has outlived its daemon.
    """

    access = "use"
    group_id: str
    topic_id: str | None
    expected: dict[int, Position]
    positions: dict[int, Position]
    puts: list[Put]
    gaps: list[Incident]
    #: Marks the messages of `puts` as replayed.
    is_replayed: bool = False
