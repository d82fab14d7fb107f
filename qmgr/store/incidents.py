"""Stores incidents: records of actual or possible data loss. Each remains until an operator clears it."""

from collections.abc import Callable
from typing import Final

import msgspec

from qmgr.api import ids
from qmgr.api.address import Address
from qmgr.api.incidents import IncidentKind
from qmgr.store.clock import to_datetime
from qmgr.store.content_reload import claim_content_reload
from qmgr.store.database import Database
from qmgr.store.key_value import KeyValueTable
from qmgr.store.records import Entry, Record
from qmgr_channels import bitmap

#: With this many stored, a new incident is merged into the latest one of its kind.
MAX_INCIDENTS: Final = 1000
#: An incident lists the messages of at most this many batches, and counts the rest.
MAX_NAMED_BATCHES: Final = 10_000
INCIDENTS_NAMESPACE: Final = "incidents"
DAMAGE_KINDS: Final = ("damage", "journal_damage")


class LostMessages(Record):
    """Messages of one batch that were lost on their way to `destination`."""

    batch_id: bytes
    packed_mask: bytes
    destination: Address
    #: The copy id of the lost copy, and that of the copy which peers were asked to resend, or 0 before the request.
    copy_id: int = 0
    resend_copy_id: int = 0

    def get_ids(self) -> list[str]:
        """Return the ids of the lost messages."""
        return [
            ids.format_message_id(self.batch_id, index) for index in bitmap.to_indexes(bitmap.unpack(self.packed_mask))
        ]


class Incident(Record):
    """One record of damage, a restore or another possible loss of messages."""

    kind: IncidentKind
    #: The affected object, such as a queue or a bridge.
    subject: str = "store"
    #: Full sentences: what happened, and what to do.
    detail: str = ""
    #: Messages that are known to be lost, including those in `messages`.
    count: int = 0
    #: The period in which messages may have been lost, in Unix milliseconds, or 0.
    since: int = 0
    until: int = 0
    messages: list[LostMessages] = msgspec.field(default_factory=list)
    #: `IncidentStore.add_incident` sets these two.
    number: int = 0
    reported_at: int = 0
    #: Messages that a peer has resent. They are no longer in `count` or `messages`.
    recovered_count: int = 0
    is_logged: bool = False


class IncidentStore:
    """The uncleared incidents of a store."""

    def __init__(self, db: Database, allocate_number: Callable[[], int], get_wall_time: Callable[[], int]) -> None:
        self._db = db
        self._quarantine = db.open_table("quarantine")
        self._table = KeyValueTable(db, INCIDENTS_NAMESPACE, Incident)
        self._allocate_number = allocate_number
        self._get_wall_time = get_wall_time
        stored_incidents = sorted(self._table.read_all().values(), key=lambda incident: incident.number)
        #: The incidents by number, oldest first.
        self.by_number = {incident.number: incident for incident in stored_incidents}
        #: The incidents that the node has yet to log. A repair adds some before the node has started.
        self.unlogged_incidents = [incident for incident in stored_incidents if not incident.is_logged]

    def add_incident(self, incident: Incident) -> None:
        """Assign a number and a time to `incident`, and store it with the next commit."""
        incident.number, incident.reported_at = self._allocate_number(), self._get_wall_time()
        self.unlogged_incidents.append(incident)
        is_full = len(self.by_number) >= MAX_INCIDENTS
        similar_incidents = (
            [stored_incident for stored_incident in self.by_number.values() if stored_incident.kind == incident.kind]
            if is_full
            else []
        )
        self.save_incident(_merge_into(similar_incidents[-1], incident) if similar_incidents else incident)

    def add_damaged_content(self, entry: Entry, mask: int, destination: Address) -> None:
        """Add the incident for messages of `entry` whose content does not match its checksum.

        With `ha`, it first raises `DamagedRecord` instead, so that the instance loads an intact store from the log.
        """
        if self._db.commit_log and claim_content_reload(self._db.directory):
            self._db.report_damage("blobs")
        lost_messages = LostMessages(entry.envelope.id, bitmap.pack(mask), destination, copy_id=entry.envelope.copy_id)
        detail = "Stored content was damaged, and its messages were moved to DEAD. Check the disk."
        self.add_incident(Incident("damage", detail=detail, count=mask.bit_count(), messages=[lost_messages]))

    def save_incident(self, incident: Incident) -> None:
        """Store a change to an incident that was added before."""
        self.by_number[incident.number] = incident
        self._table.put(str(incident.number), incident)

    def take_unlogged_incidents(self) -> list[Incident]:
        """Return the incidents that the node has yet to log, oldest first, and clear that list."""
        incidents, self.unlogged_incidents = self.unlogged_incidents, []
        return incidents

    def mark_logged(self, incident: Incident) -> None:
        """Store that `incident` was logged, so that the next run does not log it again."""
        incident.is_logged = True
        self.save_incident(incident)

    def remove_incident(self, number: int) -> None:
        """Delete the incident `number`. Deleting the last damage incident also deletes the quarantined rows."""
        del self.by_number[number]
        self._table.delete(str(number))
        if not any(incident.kind in DAMAGE_KINDS for incident in self.by_number.values()):
            self._quarantine.clear(b"")


def format_period(since: int, until: int) -> str:
    """Return the period between two times in Unix milliseconds, widened to whole seconds."""
    return f"from {to_datetime(since):%Y-%m-%d %H:%M:%S} to {to_datetime(until + 999):%Y-%m-%d %H:%M:%S} UTC"


def _merge_into(stored_incident: Incident, new_incident: Incident) -> Incident:
    new_incident.number = stored_incident.number
    stored_incident.count += new_incident.count
    stored_incident.messages = [*stored_incident.messages, *new_incident.messages][:MAX_NAMED_BATCHES]
    stored_incident.since = min(filter(None, (stored_incident.since, new_incident.since)), default=0)
    stored_incident.until = max(stored_incident.until, new_incident.until)
    return stored_incident
