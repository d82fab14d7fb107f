"""The requests that search queues and history, and that resend what they find.

Each request does a bounded amount of work. Repeat it with `after` set to the reply's `next`, until that is None.
"""

from datetime import datetime
from typing import Annotated, Final

import msgspec
from msgspec import Meta

from qmgr.api.operating import BodyBytes, SearchText
from qmgr.api.reports import MessageInfo
from qmgr.api.request import R, Request
from qmgr.api.status import Status
from qmgr_channels.envelope import Name

MAX_RESENT_IDS: Final = 1000

AwareDatetime = Annotated[datetime, Meta(tz=True)]


class FilterRequest(Request[R], kw_only=True, forbid_unknown_fields=True):
    """The conditions with which a search and a resend select messages."""

    #: A local or transmission queue, or the queue to which messages are sent. By default all are searched.
    queue: Name | None = None
    #: Only messages for this node.
    destination: Name | None = None
    status: Status | None = None
    message_class: Name | None = None
    selector: str | None = None
    #: A text that the body must have.
    contains: SearchText | None = None
    #: Bounds on when the node stored the message.
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None


FILTER_FIELDS: Final = FilterRequest.__struct_fields__


class GoneBodies(msgspec.Struct):
    """Messages that a search cannot cover, since their node no longer has their headers and bodies."""

    node: str
    #: The local queue that they have left, or the QUEUE@NODE to which they were sent.
    queue: str
    #: For sent messages: history has dropped those that were sent until this time. None for a local queue, which keeps
    #: no message that was processed or deleted.
    until: datetime | None = None


class UnsearchedNode(msgspec.Struct):
    """A node that was not searched, or only in part."""

    node: str
    reason: str


class SearchPage(msgspec.Struct, kw_only=True):
    """The matches in one part of a search. It may have none although `next` is set."""

    #: One item for each matching copy.
    messages: list[MessageInfo]
    #: Pass it as `after` to continue. None at the end.
    next: str | None
    #: The number of copies that this request has examined.
    scanned: int = 0
    #: An estimate of `scanned` for the whole search. In a fleet, it covers the nodes that have replied so far.
    total: int = 0
    #: The number of examined copies that could not be compared, since they are damaged or cannot be decompressed.
    unreadable: int = 0
    #: Each node reports these once, when its search ends, so they cover what history has dropped meanwhile.
    gone: list[GoneBodies] = []
    unsearched: list[UnsearchedNode] = []
    #: The number of nodes that the search covers, and of those that it has not finished.
    node_count: int = 1
    remaining_node_count: int = 0


class SearchMessages(FilterRequest[SearchPage], kw_only=True):
    """Searches one node's queues and history for the messages that meet every given condition."""

    access = "read"
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100
    after: Annotated[str, Meta(max_length=4096)] | None = None
    body_bytes: BodyBytes = 0

    @property
    def reads_bodies(self) -> bool:
        return self.body_bytes > 0 or self.contains is not None


class SearchFleet(SearchMessages, kw_only=True):
    """As `SearchMessages`, but the managing node searches every node, several at a time. `limit` applies to each."""

    #: The seconds to wait for each node's reply.
    timeout: Annotated[float, Meta(gt=0, le=86400)] = 15.0


class ResendPage(msgspec.Struct, kw_only=True):
    """The result of one part of a resend."""

    #: The number of messages that this request has copied or, in a dry run, would have copied.
    count: int = 0
    #: Matches that this resend had copied before: from another copy of the message, or in a request that was repeated.
    skipped: int = 0
    #: Pass it as `after` to continue, also after an `error`. None at the end.
    next: str | None = None
    #: Why the request stopped early, such as a full queue, and that error's code.
    error: str | None = None
    error_code: str | None = None
    #: As in `SearchPage`.
    scanned: int = 0
    total: int = 0
    unreadable: int = 0
    gone: list[GoneBodies] = []


class ResendMessages(FilterRequest[ResendPage]):
    """Copies the messages that a search finds to the queue `to`, under new ids and with no dedupe key, delay or expiry.

    A request with no `after` copies nothing. It returns the `next` that identifies the resend, which covers the
    messages that were stored until then. Each is copied once, even if it has several copies or a request is repeated.
    With `ids`, one request copies those messages.
    """

    resend = False
    #: QUEUE or QUEUE@NODE.
    to: Name
    ids: Annotated[list[Name], Meta(min_length=1, max_length=MAX_RESENT_IDS)] | None = None
    #: It must be set to select every message, with neither `ids` nor a condition.
    all: bool = False
    #: Count the messages, and copy none.
    dry_run: bool = False
    after: Name | None = None

    @property
    def reads_bodies(self) -> bool:
        return True
