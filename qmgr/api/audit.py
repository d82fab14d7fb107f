"""The requests of the audit log, which records who changed what on a node."""

from datetime import datetime
from typing import Annotated, Final

import msgspec
from msgspec import Meta

from qmgr.api.request import Request
from qmgr_channels.envelope import Name, Natural

#: No setting shortens this, since a reload could then erase the log.
RETENTION_DAYS: Final = 400
#: A record's `detail` and `outcome` are truncated to this many characters.
MAX_TEXT_LENGTH: Final = 2000
Timestamp = Annotated[datetime, Meta(tz=True)]


class AuditRecord(msgspec.Struct, frozen=True):
    """One action that changed a node."""

    #: Unique on its node, and higher for each later action.
    number: int
    at: datetime
    #: The node whose log has the record.
    node: str
    #: A user's name, "token NAME", or "qmgr" for the node itself.
    who: str
    #: Where the action entered the network: "local", "http", "python", "signal", "channel" or "daemon". It is
    #: "unknown" for a command from a 0.1.0 node.
    interface: str
    #: The node at which it entered.
    from_node: str
    #: Such as "stop channels" or "delete messages".
    action: str
    #: The action's parameters.
    detail: str
    #: What it changed, or its error. None while it runs, and if the node stopped before it had finished.
    outcome: str | None


class AuditPage(msgspec.Struct):
    """One page of the audit log, newest record first."""

    records: list[AuditRecord]
    #: Pass it as `before` for the next page. None at the end.
    next: int | None


class ListAudit(Request[AuditPage]):
    """Lists the audit records that match every given filter, newest first. Text filters ignore case."""

    access = "read"
    #: Text that `who` must contain.
    who: Name | None = None
    #: Text that `action` must contain.
    action: Name | None = None
    #: Text that any field must contain, such as a queue's name.
    text: Name | None = None
    #: Only the actions that changed the message with this id.
    message: Name | None = None
    since: Timestamp | None = None
    until: Timestamp | None = None
    #: Only records with a lower number.
    before: Natural | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class RecordCommand(Request[None]):
    """Records an action that the client performed itself, such as an edit of the network file."""

    resend = False
    action: Name
    detail: Annotated[str, Meta(max_length=MAX_TEXT_LENGTH)] = ""
