"""The requests that the processes of SQL bridges send to their node."""

import msgspec

from qmgr.api.messaging import Accepted, Put, Target
from qmgr.api.request import Request


class PublishReply(msgspec.Struct):
    """Exactly one of the lists is empty, unless the request had no puts or is stale."""

    #: Each target that cannot be published to, with the reason. If there is one, nothing was stored.
    rejected_targets: list[tuple[Target, str]]
    #: The result of each put.
    put_replies: list[Accepted]
    #: Whether the request's `reload_count` is outdated. If so, nothing was stored.
    is_stale: bool = False


class PublishRows(Request[PublishReply]):
    """Stores `puts` in one commit, unless a target is invalid or has no route. A plain publish would drop those."""

    access = "use"
    puts: list[Put]
    #: The result of `GetReloadCount` from before the source last retried its set-aside rows, which `puts` must follow.
    reload_count: int


class GetReloadCount(Request[int]):
    """Returns the number of times that the node's process has applied a network file."""

    access = "use"


class RecordOutboxOwner(Request[bool]):
    """Records the other source that owns the outbox of the source `bridge`, or None if `bridge` does.

    Returns whether an operator has claimed the outbox from that `owner`.
    """

    access = "use"
    bridge: str
    owner: str | None


class RecordOutboxReplay(Request[None]):
    """Adds an incident: the source `bridge` publishes the rows from `first_id` on, which `publisher` may have sent."""

    access = "use"
    bridge: str
    publisher: str
    first_id: int


class InboxPosition(msgspec.Struct, frozen=True):
    """The number of a destination's commits that inserted rows, and the time of the last in Unix milliseconds."""

    commit_count: int
    committed_at: int


class RecordInboxPosition(Request[None]):
    """Stores the position of the destination `bridge` with the node's next commit, which is that of the acks.

    A position below the stored one means that the database has lost acked rows, and adds an incident.
    """

    access = "use"
    bridge: str
    system: str
    position: InboxPosition
