"""Detects that this store was restored from an older copy, and records the consequences.

There are three kinds of evidence: the marker that `qmgr restore` writes to the store, a commit file beside the data
directory that names a commit which the store lacks, and a peer that reports a commit or position which the store lacks.

Every peer reports its own evidence of the same restore, and repeats it until its subqueues are reconciled. Restores are
therefore counted, and each channel records the count and the evidence of its last bind. Evidence indicates a further
restore only if it is new, and if its channel has been bound since the last known restore.

A virtual machine that is rolled back with its memory keeps its run id, and its commit number soon exceeds the one that
a peer has recorded. A peer is therefore sent the last commit that stored *its* messages, which no other traffic
advances.
"""

from typing import Final

import msgspec

from qmgr.store.clock import Clock
from qmgr.store.database import Database
from qmgr.store.incidents import Incident, IncidentStore
from qmgr.store.key_value import KeyValueTable
from qmgr.store.meta import Meta
from qmgr.store.records import Record
from qmgr.store.subqueues import SubqueueStore
from qmgr_channels.wire import Timeline

#: The key, in the tree "notes", that `qmgr restore` sets. The next start removes it.
RESTORE_MARKER_KEY: Final = b"restore marker\0"

#: A run and a commit, or a subqueue position's number and tag.
Evidence = tuple[int, int]


class RestoreHistory(Record):
    """The number of known restores, and the state of their detection at startup."""

    #: When the store was created, in Unix milliseconds. 0 for one that an earlier release created.
    created_at: int = 0
    restore_count: int = 0
    #: Until `finish_start`: the time of the last commit before the start, and whether a restore has been recorded.
    #: They are stored, since a migration or a repair opens the store once before the node does.
    last_commit_at: int = 0
    is_start_recorded: bool = False


class ChannelContact(Record):
    """The last contact with one peer in one direction."""

    restore_count: int
    #: In Unix milliseconds. A restore that this channel reveals later has lost nothing from before it.
    contact_at: int
    evidence: list[Evidence] = msgspec.field(default_factory=list)
    #: Inbound only: the last commit that moved one of the peer's positions, and the run of the last bind.
    run: int = 0
    commit: int = 0
    bound_run: int = 0


class RestoreDetector:
    """Evaluates the evidence of restores. Each one adds an incident and marks waiting local messages as replayed."""

    def __init__(
        self, db: Database, meta: Meta, clock: Clock, subqueues: SubqueueStore, incidents: IncidentStore
    ) -> None:
        """Call this before the first commit of the run, while `meta` still has the time of the last one."""
        self._db = db
        self._meta = meta
        self._clock = clock
        self._subqueues = subqueues
        self._incidents = incidents
        self._history_table = KeyValueTable(db, "restores", RestoreHistory)
        self._inbound_table = KeyValueTable(db, "inbound contacts", ChannelContact)
        self._outbound_table = KeyValueTable(db, "outbound contacts", ChannelContact)
        self._inbound_contacts = self._inbound_table.read_all()
        self._is_first_run = not meta.wall_time
        history = self._history_table.get("")
        self._history = history or RestoreHistory(created_at=clock.get_wall_time() if self._is_first_run else 0)
        self._history.last_commit_at = self._history.last_commit_at or meta.wall_time
        self._history_table.put("", self._history)
        marker = db.open_table("notes", RESTORE_MARKER_KEY)
        if marker.get(b"") is not None:
            marker.delete(b"")
            self._history.is_start_recorded = False
            self.record_restore_at_start(f"{meta.node} was restored with qmgr restore.")

    @property
    def is_upgraded_in_place(self) -> bool:
        """Whether release 0.1.0 created the store, and no restore of it is known."""
        return not (self._history.created_at or self._history.restore_count)

    def record_restore_at_start(self, cause: str) -> None:
        """Record that the store was opened from an older copy. `cause` is a sentence. Only the first call counts."""
        if not self._history.is_start_recorded:
            self._history.is_start_recorded = True
            self._record_restore(cause, since=self._history.last_commit_at)

    def finish_start(self) -> None:
        """Record that the node has checked for a restore, and is about to serve its clients and peers."""
        self._history.last_commit_at, self._history.is_start_recorded = 0, False
        self._history_table.put("", self._history)

    def get_peer_timeline(self, peer: str, timeline: Timeline) -> Timeline:
        """Return the store's `timeline` as it is sent to `peer` at a bind, ending at that peer's last commit."""
        contact = self._get_inbound_contact(peer)
        commits = dict(timeline.runs)
        runs = list(commits)
        earlier_runs = runs[: runs.index(contact.run)] if contact.run in commits else []
        # The runs that the peer has recorded stay in its timeline, however many starts have followed.
        peer_commits = dict.fromkeys([run for run in (contact.run, contact.bound_run) if run not in commits] + runs, 0)
        peer_commits |= {run: commits[run] for run in earlier_runs}
        peer_commits[contact.run] = contact.commit
        if contact.bound_run != self._meta.run_id:
            contact.bound_run = self._meta.run_id
            self._inbound_table.put(peer, contact)
        return Timeline(timeline.store, list(peer_commits.items()))

    def get_peer_commit(self, peer: str) -> int:
        """Return the last commit of this run that moved a position of `peer`, or 0."""
        contact = self._get_inbound_contact(peer)
        return contact.commit if contact.run == self._meta.run_id else 0

    def record_arrival(self, peer: str) -> None:
        """Record that the next commit moves a position of `peer`."""
        contact, meta = self._get_inbound_contact(peer), self._meta
        if contact.commit != meta.commit_number + 1 or contact.run != meta.run_id:
            contact.run, contact.commit, contact.contact_at = (
                meta.run_id,
                meta.commit_number + 1,
                self._clock.get_wall_time(),
            )
            self._inbound_table.put(peer, contact)

    def check_lost_commits(self, peer: str, lost_commits: list[Evidence]) -> None:
        """At a bind, evaluate the commits in which this store confirmed messages to `peer`, and which it now lacks."""
        contact = self._get_inbound_contact(peer)
        self._check_evidence(self._inbound_table, peer, contact, lost_commits)

    def check_lost_positions(self, peer: str, positions: list[Evidence], moved_at: int, confirmed_at: int) -> None:
        """At a bind, evaluate the positions that `peer` holds, and that this store has no record of sending.

        `moved_at` is when the last of them arrived there, and `confirmed_at` when `peer` last confirmed a message.
        """
        contact = self._outbound_table.get(peer)
        if contact is None:
            # After a reinstall, the peer holds positions of the store that this one replaced.
            is_of_earlier_store = self._is_first_run or moved_at < self._history.created_at
            known_positions = positions if is_of_earlier_store else []
            contact = ChannelContact(0, self._history.created_at, known_positions)
        contact.contact_at = max(contact.contact_at, confirmed_at)
        self._check_evidence(self._outbound_table, peer, contact, positions)

    def _get_inbound_contact(self, peer: str) -> ChannelContact:
        contact = self._inbound_contacts.get(peer)
        if contact is None:
            contact = self._inbound_contacts[peer] = ChannelContact(0, self._history.created_at, run=self._meta.run_id)
        return contact

    def _check_evidence(
        self, table: KeyValueTable[ChannelContact], peer: str, contact: ChannelContact, evidence: list[Evidence]
    ) -> None:
        evidence = sorted(set(evidence))
        if contact.restore_count == self._history.restore_count and not set(evidence) <= set(contact.evidence):
            cause = f"{peer} has seen a later state of {self._meta.node}, so its store was restored or rolled back."
            self._record_restore(cause, since=contact.contact_at)
        contact.restore_count, contact.evidence = self._history.restore_count, evidence
        contact.contact_at = self._clock.get_wall_time()
        # If a crash discards this write, the next bind reports the same evidence with the same result.
        with self._db.defer_sync():
            table.put(peer, contact)

    def _record_restore(self, cause: str, since: int) -> None:
        self._history.restore_count += 1
        self._history_table.put("", self._history)
        for subqueue in self._subqueues.by_number.values():
            if subqueue.state.depth and not subqueue.state.send_state:
                subqueue.state.replayed_until = subqueue.state.tail
                subqueue.mark_dirty()
        now = self._clock.get_wall_time()
        detail = (
            f"{cause} Messages that it accepted in this period and had not passed on are lost: publish them again, "
            "or salvage the replaced store. Messages that were waiting in its local queues are marked as replayed."
        )
        self._incidents.add_incident(Incident("restored", detail=detail, since=min(since, now), until=now))
