"""The requests that list and clear incidents: a node's durable records of actual or possible data loss."""

from datetime import datetime
from typing import Literal

import msgspec

from qmgr.api.request import Request

IncidentKind = Literal[
    "damage",
    "journal_damage",
    "restored",
    "source_gap",
    "source_offsets",
    "source_replay",
    "inbox_restored",
    "destination_replay",
]


class LostMessageInfo(msgspec.Struct):
    """A copy of a message that is known to be lost."""

    id: str
    #: QUEUE@NODE.
    destination: str


class IncidentInfo(msgspec.Struct):
    """One incident. `number` identifies it to `ClearIncident`."""

    number: int
    kind: IncidentKind
    subject: str
    #: What happened, and what to do.
    text: str
    reported_at: datetime
    #: Messages that are known to be lost, and messages that a peer has since resent.
    lost_count: int
    recovered_count: int
    #: The period in which messages may have been lost.
    since: datetime | None
    until: datetime | None
    #: The lost messages whose ids are known, as far as the reply's limit allows.
    messages: list[LostMessageInfo]


class ListIncidents(Request[list[IncidentInfo]]):
    """Lists the incidents, oldest first."""

    access = "read"


class ClearIncident(Request[None]):
    """Removes an incident that the operator has resolved."""

    resend = False
    number: int
