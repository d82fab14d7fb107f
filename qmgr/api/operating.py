"""The requests that operators make. A `pattern` is a name, or a glob such as 'HQ.TO.*'."""

from datetime import datetime
from typing import Annotated, Final, Literal

from msgspec import Meta
from msgspec.structs import asdict

from qmgr.api.limits import MAX_INLINE, MAX_SEARCH_TEXT
from qmgr.api.reports import (
    Changed,
    ChannelDetail,
    ChannelInfo,
    MessageInfo,
    MessagePage,
    NodeStatus,
    PingResult,
    QueueInfo,
    TraceInfo,
)
from qmgr.api.request import Request
from qmgr.api.segment import Label
from qmgr.api.status import Status
from qmgr_channels.envelope import Name, Natural

BodyBytes = Annotated[int, Meta(ge=0, le=MAX_INLINE)]
SearchText = Annotated[str, Meta(min_length=1, max_length=MAX_SEARCH_TEXT)]
#: The value of `ListMessages.before` that selects the last page.
LAST_PAGE: Final = "end"


class GetStatus(Request[NodeStatus]):
    """Returns the node's status and its problems."""

    access = "read"


class Reload(Request[NodeStatus]):
    """Applies the config file. If that is invalid, it raises `ConfigError`, and the active config is unchanged."""


class ListChannels(Request[list[ChannelInfo]]):
    """Lists the matching channels."""

    access = "read"
    pattern: Name = "*"


class ShowChannels(Request[list[ChannelDetail]]):
    """Returns the details of the matching channels."""

    access = "read"
    pattern: Name


class StartChannels(Request[list[ChannelInfo]]):
    """Starts the matching channels."""

    pattern: Name


class StopChannels(Request[list[ChannelInfo]]):
    """Stops the matching channels. Without `force`, one is `stopping` until its in-flight batch is confirmed."""

    pattern: Name
    force: bool = False


class ResetChannels(Request[list[ChannelInfo]]):
    """Clears the backoff and any reported gap of the matching channels."""

    pattern: Name


class PingChannels(Request[list[PingResult]]):
    """Pings the peers of the matching channels."""

    is_audited = False
    pattern: Name


class ReplayChannels(Request[Changed]):
    """Resends the history from `since` on. The destination discards duplicates."""

    pattern: Name
    since: Annotated[datetime, Meta(tz=True)]


class ListQueues(Request[list[QueueInfo]]):
    """Lists the matching queues."""

    access = "read"
    pattern: Name = "*"


class ListMessages(Request[MessagePage]):
    """Lists the messages of `queue` in delivery order, then those that wait for an operator. It takes no lease."""

    access = "read"
    queue: Name
    status: Status | None = None
    message_class: Name | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100
    after: Name | None = None
    body_bytes: BodyBytes = 0
    #: Only messages that match this selector, and whose body has this text, are listed. With either, a request scans
    #: for a limited time, so a page that is not the last may be short or empty.
    selector: str | None = None
    contains: SearchText | None = None
    #: Instead of `after`: list the page that ends at this cursor, which is a `MessagePage.previous` or "end".
    before: Name | None = None

    @property
    def reads_bodies(self) -> bool:
        return self.body_bytes > 0 or self.contains is not None


class ListMatchingMessages(ListMessages):
    """A listing with `selector`, `contains` or `before`. A 0.1.0 node rejects its name, and would ignore the fields."""


def build_list_request(request: ListMessages) -> ListMessages:
    """Return `request` as the type to send over a socket."""
    is_released = (request.selector, request.contains, request.before) == (None, None, None)
    return request if is_released else ListMatchingMessages(**asdict(request))


class ShowMessage(Request[list[MessageInfo]]):
    """Returns the waiting copies of the message `id`, or else those in history, with up to `body_bytes` of the body."""

    access = "read"
    id: Name
    body_bytes: BodyBytes = 64 << 10

    @property
    def reads_bodies(self) -> bool:
        return self.body_bytes > 0


class ChangeMessages(Request[Changed], forbid_unknown_fields=True):
    """Acts on the messages with these ids or, with none, on all in `queue` that match.

    A purge is a delete of a whole queue. A move with no `to` sends dead letters to their original destination.

    With `ids`, `status` is a precondition. A message that has another status is left unchanged, and is described in
    `Changed.conflicts`. If that holds for every id, the request raises `Conflict`.
    """

    resend = False
    action: Literal["retry", "cancel", "delete", "move"]
    queue: Name | None = None
    ids: list[Name] | None = None
    status: Status | None = None
    message_class: Name | None = None
    to: Name | None = None


class ChangeCopies(ChangeMessages):
    """As `ChangeMessages`, with selectors that limit the change to one copy of each message in `ids`.

    It has a request name of its own because a 0.1.0 node ignores unknown fields, and would change every copy. That
    node rejects an unknown name. Build either request with `build_change_request`.
    """

    #: QUEUE@NODE: the queue that holds the copy, or its destination. Without `ids`, it filters `queue`.
    destination: Name | None = None
    #: `MessageInfo.copy`, which distinguishes the copies of one message that have one destination.
    copy: Natural | None = None
    #: A precondition on `MessageInfo.attempts`. It detects a copy that was retried and has failed again.
    attempts: Natural | None = None

    @property
    def selects_one_copy(self) -> bool:
        """Whether any of `destination`, `copy` and `attempts` is set."""
        return (self.destination, self.copy, self.attempts) != (None, None, None)


def build_change_request(change: ChangeCopies) -> ChangeMessages:
    """Return `change`, as a plain `ChangeMessages` if it sets no copy selector, so that a 0.1.0 node accepts it."""
    request_type = ChangeCopies if change.selects_one_copy else ChangeMessages
    return request_type(**{name: getattr(change, name) for name in request_type.__struct_fields__})


class Trace(Request[list[TraceInfo]]):
    """Traces by message id or dedupe key. A dedupe key matches one message for each queue or class that used it."""

    access = "read"
    key: Label
