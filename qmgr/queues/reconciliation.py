"""Restore reconciliation: where a send subqueue resumes at a bind, if either node may have lost commits.

A node loses commits when its store is restored from a backup, its machine is rolled back to a snapshot, or it is
reinstalled with an empty store. The sender makes every decision. The receiver only reports its state.

Terms
-----
A *position* is a sequence number and a *tag*. A subqueue numbers its messages consecutively, and each entry has a
random tag. The position after a message is the next number, with the tag of that message's entry. Numbers alone are
ambiguous, since a restored sender uses the same numbers again for other messages. Their tags differ.

The receiver commits its position together with the messages. The sender stores two positions: `confirmed`, the
furthest that the peer has ever confirmed, and `trimmed`, before which it has deleted its entries. The entries between
the two are the *history*. A position is *known* if it equals `trimmed`, or lies in a stored entry with the same tag.

A *timeline* is the receiver's store id and, for each of its recent runs, the run id and the last commit number. With
`confirmed`, the sender stores the peer's store id, run id and commit number. The peer is *intact* if its timeline
still includes that commit, and so it has every message that it confirmed.

Cases
-----
1. The position is known and is not before `confirmed`. This is an ordinary reconnect. The sender treats the position
   as a confirmation, and resumes there.
2. The position is known and is before `confirmed`. The peer was restored, or it had begun a replay. The sender
   resumes there, and so resends from its history.
3. The position is unknown and the peer is intact. The sender was restored, and the position comes from commits that
   it has lost. It resumes at `confirmed`, and the peer drops what it already has by message id. Resuming any earlier
   would depend on ids that the peer may no longer retain.
4. The position is unknown and the peer is not intact. Either the peer was restored to a point before `trimmed`, or
   both nodes have lost commits. The sender resumes at `trimmed` and resends its whole history. What it has trimmed
   cannot be resent, so it records a gap, unless it has never had a confirmation.
5. The peer has another store id, so it was reinstalled. Its position is `START`, which is case 2 if nothing has been
   trimmed and case 4 otherwise. The sender also skips messages that receipts show as processed, since the new store
   has no ids by which to drop them. If the position is not `START`, the store is a backup, and nothing is skipped.

Divergence
----------
Once the peer's position has advanced, nothing else shows that a restore happened. So the sender stores what it has
learned as a `Divergence`:

- The range of sequence numbers that this node used in commits that it has lost. If the peer is later restored to a
  position in that range, this is no evidence of a further restore of this node, and the peer is only known to have the
  messages before the range.
- The number before which messages may have reached the destination already. They are sent as `replayed`, so that a
  destination which no longer has their ids dead-letters them as possible duplicates. If one is cancelled, its reason
  says that it may have been delivered.
- Whether the peer is still behind. A machine that is rolled back with its memory stays in the same run, and the
  traffic of other subqueues raises its commit number again. So the peer is not considered intact until it has
  confirmed `confirmed` again.

Gaps
----
A `Gap` records messages that the peer has lost and that history no longer has: their count, and the interval in which
they were sent. The count is at least 1, since it cannot be determined if both nodes have lost commits. The gap also
stores its end, so that a repeated bind does not count the same messages twice. It is reported until it is cleared.

Evidence
--------
A bind also tells each node whether it was itself restored. The sender reports to the receiver the commits that the
receiver's timeline lacks (`find_lost_commits`), and reports to its own store the positions that it has no record of
sending (`check_peer_positions`). `qmgr.store.restores` turns this evidence into incidents.
"""

from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from qmgr.api.address import is_reserved
from qmgr.store.key_value import KeyValueTable
from qmgr.store.records import Entry, Gap
from qmgr.store.restores import Evidence, RestoreDetector
from qmgr.store.store import Store
from qmgr.store.subqueues import Subqueue
from qmgr_channels.envelope import START_POSITION, Position, SubqueueKey
from qmgr_channels.wire import Resume, Timeline


class Divergence(msgspec.Struct, frozen=True, array_like=True):
    """A send subqueue's record of the commits that this node or the peer has lost. It is stored."""

    #: The range of sequence numbers that this node used for other messages, in commits that it has lost.
    start_seq: int = 0
    end_seq: int = 0
    #: Any message before this sequence number may have been delivered in a lost commit.
    replayed_until: int = 0
    #: The peer has lost messages that it confirmed, and has not yet confirmed them again.
    is_peer_behind: bool = False


class Reconciler:
    """Compares the peer's report at a bind with one send subqueue, and stores its divergence and gap."""

    def __init__(self, store: Store, subqueue: Subqueue) -> None:
        assert subqueue.state.send_state
        self._clock = store.clock
        self._subqueue = subqueue
        self._send_state = subqueue.state.send_state
        self._divergence_table = KeyValueTable(store.db, "forks", Divergence)
        self._divergence = self._divergence_table.get(str(subqueue.number)) or Divergence()

    @property
    def replayed_until(self) -> int:
        """The sequence number before which the destination may have had any message, despite its report."""
        return max(self._send_state.confirmed.seq, self._divergence.replayed_until)

    def may_have_arrived(self, entry: Entry, start_seq: int) -> bool:
        """Return whether the destination may have had messages of `entry` from `start_seq` on, despite its report."""
        return entry.is_replayed or max(start_seq, entry.start) < self.replayed_until

    def is_known_position(self, position: Position) -> bool:
        """Return whether `position` is the trimmed position, or lies in a stored entry with the same tag."""
        trimmed_position = self._send_state.trimmed
        if position.seq <= trimmed_position.seq:
            return position == trimmed_position
        entry = self._subqueue.find_entry(position.seq - 1)
        return entry is not None and entry.start < position.seq and entry.tag == position.tag

    def is_lost_position(self, position: Position, timeline: Timeline) -> bool:
        """Return whether the peer's `position` shows that this node has sent messages of which it has no record."""
        if position.seq <= self._send_state.trimmed.seq or position == self._send_state.confirmed:
            return False
        # A restored peer may report a position from a restore of this node that is already known.
        if position.seq <= self._divergence.end_seq and not self._is_peer_intact(timeline):
            return False
        entry = self._subqueue.find_entry(position.seq - 1)
        if entry is None:
            return position.seq > self._subqueue.state.tail
        # An entry with no content may be the placeholder of a damaged one, whose tag is unknown.
        return bool(entry.blob) and entry.start < position.seq and entry.tag != position.tag

    def find_lost_commit(self, timeline: Timeline) -> Evidence | None:
        """Return the run and commit of the peer's last confirmation, if it has the same store and lacks that commit."""
        send_state = self._send_state
        if send_state.peer_run and send_state.peer_store == timeline.store and not self._is_peer_intact(timeline):
            return send_state.peer_run, send_state.peer_commit
        return None

    def get_confirmation_time(self) -> int:
        """Return when the peer last confirmed a message, in Unix milliseconds, or 0."""
        entry = self._subqueue.get_entry(self._send_state.confirmed.seq)
        return entry.sent_at[1] if entry and entry.sent_at else self._send_state.trimmed_at

    def apply_timeline(self, timeline: Timeline, position: Position, offered_seq: int) -> bool:
        """Record a restore or reinstall that the peer's `timeline` shows, and return whether the peer is intact.

        `position` is the peer's position. It may have received any message before `offered_seq`.
        """
        send_state = self._send_state
        is_peer_intact = self._is_peer_intact(timeline)
        if send_state.peer_run and not is_peer_intact:
            self._extend_divergence(replayed_until=offered_seq)
            self._save_divergence(replace(self._divergence, is_peer_behind=True))
        if send_state.peer_store not in (0, timeline.store):
            # A store that has a position is not new: it is a backup, restored after a start with an empty store.
            send_state.skip_processed_until = send_state.confirmed.seq if position == START_POSITION else 0
            send_state.peer_store = timeline.store
            send_state.peer_run = 0
            self._subqueue.mark_dirty()
        return is_peer_intact

    def reconcile_unknown_position(self, position: Position, moved_at: int, *, is_peer_intact: bool) -> Position:
        """Return where to resume if the peer's `position` is unknown (cases 3 and 4), and record any gap.

        `moved_at` is when the peer's position last advanced, in Unix milliseconds, or 0.
        """
        send_state, previous_divergence = self._send_state, self._divergence
        # History would have a position from `trimmed` on, unless it comes from commits that this node has lost.
        is_from_lost_commit = position.seq >= send_state.trimmed.seq
        if is_from_lost_commit or is_peer_intact:
            self._extend_divergence(replayed_until=self._subqueue.state.tail, end_seq=position.seq)
        if is_peer_intact:
            return send_state.confirmed
        if not is_reserved(send_state.destination.queue) and (send_state.trimmed.seq or send_state.peer_run):
            received_seq = 0 if is_from_lost_commit else position.seq
            if position.seq <= previous_divergence.end_seq:
                received_seq = min(received_seq, previous_divergence.start_seq)
            self._record_gap(max(send_state.trimmed.seq - received_seq, 1), moved_at)
        return send_state.trimmed

    def mark_peer_caught_up(self) -> None:
        """Record that the peer has every message that it has ever confirmed."""
        if self._divergence.is_peer_behind:
            self._save_divergence(replace(self._divergence, is_peer_behind=False))

    def _is_peer_intact(self, timeline: Timeline) -> bool:
        if self._divergence.is_peer_behind:
            return False
        send_state = self._send_state
        return any(run == send_state.peer_run and commit >= send_state.peer_commit for run, commit in timeline.runs)

    def _extend_divergence(self, *, replayed_until: int, end_seq: int = 0) -> None:
        previous_divergence, confirmed_seq = self._divergence, self._send_state.confirmed.seq
        extended_divergence = Divergence(
            start_seq=min(previous_divergence.start_seq, confirmed_seq)
            if previous_divergence.end_seq
            else confirmed_seq,
            end_seq=max(previous_divergence.end_seq, end_seq),
            replayed_until=max(previous_divergence.replayed_until, replayed_until),
            is_peer_behind=previous_divergence.is_peer_behind,
        )
        self._save_divergence(extended_divergence)

    def _save_divergence(self, divergence: Divergence) -> None:
        if divergence != self._divergence:
            self._divergence = divergence
            self._divergence_table.put(str(self._subqueue.number), divergence)

    def _record_gap(self, message_count: int, start_time: int) -> None:
        send_state, previous_gap = self._send_state, self._send_state.gap
        end_time = send_state.trimmed_at or self._clock.get_wall_time()
        gap = Gap(message_count, min(start_time or send_state.created_at, end_time), end_time, send_state.trimmed.seq)
        if previous_gap:
            gap.count = max(message_count, previous_gap.count + min(message_count, gap.end - previous_gap.end))
            gap.since = min(gap.since, previous_gap.since)
        send_state.gap = gap
        self._subqueue.mark_dirty()


def find_lost_commits(reconcilers: Iterable[Reconciler], timeline: Timeline) -> list[Evidence]:
    """Return each run and commit in which the peer confirmed messages, and which its `timeline` lacks."""
    lost_commits = (reconciler.find_lost_commit(timeline) for reconciler in reconcilers)
    return sorted({lost_commit for lost_commit in lost_commits if lost_commit})


def check_peer_positions(
    restores: RestoreDetector, peer: str, reconcilers: Mapping[SubqueueKey, Reconciler], resume: Resume
) -> None:
    """Report to `restores` the positions in `resume` that this store has no record of. Call this before resuming."""
    lost_reports = [
        report
        for report in resume.subqueues
        if report.subqueue_key in reconcilers
        and reconcilers[report.subqueue_key].is_lost_position(report.position, resume.timeline)
    ]
    restores.check_lost_positions(
        peer,
        positions=[(report.position.seq, report.position.tag) for report in lost_reports],
        moved_at=max((report.moved_at for report in lost_reports), default=0),
        confirmed_at=max((reconciler.get_confirmation_time() for reconciler in reconcilers.values()), default=0),
    )
