"""One subqueue of a transmission queue: confirmations, cancellations and history.

The sequence numbers divide its messages into three ranges. Those before `confirmed` are history, which is kept for
resending until it is trimmed. Those from there to the offered number may be in flight. The rest have never been sent.

Cancelling a message that may be in flight leaves it *in doubt*. It is not sent again, and the peer's next position
decides its outcome: `sent` if the peer has it, and `cancelled` once a final position shows that it does not.

A confirmation of many entries is applied over several loop iterations. Until then, the rest of them count as in flight.

`qmgr.queues.reconciliation` explains where sending resumes after a bind.
"""

from collections.abc import Callable, Generator
from typing import Final

from qmgr.api.address import is_reserved
from qmgr.api.reasons import Reason, ReasonCode, create_reason
from qmgr.api.status import Status
from qmgr.queues.context import QueueContext
from qmgr.queues.enqueue import ENTRY_OVERHEAD
from qmgr.queues.reconciliation import Reconciler
from qmgr.store.records import Entry
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap
from qmgr_channels.envelope import START_POSITION, Position
from qmgr_channels.timers import Timer
from qmgr_channels.wire import SubqueueReport, Timeline

#: The entries that one step of a confirmation rewrites, and that one step of any other scan reads.
_CONFIRMED_ENTRIES_PER_STEP: Final = 2048
MAX_ENTRIES_PER_STEP: Final = 1024
#: The budget cost of an entry with in-doubt messages, since their outcome is recorded.
_IN_DOUBT_COST: Final = 6


class SendSubqueue:
    """The messages for one destination and priority that go through one peer."""

    def __init__(self, context: QueueContext, subqueue: Subqueue, wake_channel: Callable[[], None]) -> None:
        """`wake_channel` schedules the channel to read the subqueue again."""
        send_state = subqueue.state.send_state
        assert send_state
        self._context = context
        self._store = context.store
        self._wake_channel = wake_channel
        self.subqueue = subqueue
        self.state = subqueue.state
        self.send_state = send_state
        self.is_reserved = is_reserved(send_state.destination.queue)
        self.reconciler = Reconciler(context.store, subqueue)
        #: The peer may have any message before this sequence number. After a restart, that is all until the next bind.
        self.offered_seq = subqueue.state.tail
        if send_state.reroute_peer is not None:
            # The subqueue has been suspended since this number was stored.
            self.offered_seq = max(send_state.reroute_offered, send_state.confirmed.seq)
        #: The tag of the entry of which the peer may have a part.
        self.started_tag = 0
        #: The sequence number of the peer's position while it is connected. History from there on is not trimmed.
        self.peer_seq: int | None = None
        #: Its value when the peer last disconnected.
        self._last_peer_seq: int | None = None
        #: A position that the peer has confirmed, and that `confirmed` has not reached yet.
        self._pending_position: Position | None = None
        #: While a final position is applied: the sequence number from which in-doubt messages remain to be cancelled.
        self._cancellation_seq: int | None = None
        self._confirmation_timer = Timer(context.timers, self._continue_confirmation)
        context.history.size_bytes += send_state.history_bytes

    @property
    def is_reconciling(self) -> bool:
        """Whether a final position is still being applied. Nothing may be sent until it has been."""
        return self._cancellation_seq is not None

    @property
    def has_work(self) -> bool:
        """Whether the subqueue needs a connection: for unconfirmed or in-doubt messages, or to resend history."""
        send_state = self.send_state
        peer_seq = self._last_peer_seq if self.peer_seq is None else self.peer_seq
        is_resending = peer_seq is not None and peer_seq < send_state.confirmed.seq
        return bool(self.state.depth or send_state.in_doubt_until or send_state.replay_from or is_resending)

    def resume_sending(self, report: SubqueueReport | None, timeline: Timeline) -> Position:
        """Apply the peer's `report` from a bind, and return the position from which to send.

        `report` is None if the peer has no position for this subqueue.
        """
        send_state, reconciler = self.send_state, self.reconciler
        position = report.position if report else START_POSITION
        replay_from = send_state.replay_from
        self.started_tag = report.staged_tag if report else 0
        # The unapplied part of an earlier confirmation may be stale.
        self._pending_position = self._cancellation_seq = None
        is_peer_intact = reconciler.apply_timeline(timeline, position, self.offered_seq)
        if reconciler.is_known_position(position):
            run_id, commit = timeline.runs[-1]
            self.confirm_position(position, timeline.store, run_id, commit, is_final=True)
        else:
            moved_at = report.moved_at if report else 0
            position = reconciler.reconcile_unknown_position(position, moved_at, is_peer_intact=is_peer_intact)
            self._apply_final_position()
        if replay_from and max(replay_from.seq, send_state.trimmed.seq) < position.seq:
            send_state.replay_from = replay_from
            position = replay_from if replay_from.seq > send_state.trimmed.seq else send_state.trimmed
        elif send_state.replay_from:
            send_state.replay_from = None
            self.subqueue.mark_dirty()
        self.peer_seq = position.seq
        return position

    def mark_offered(self, end_seq: int) -> None:
        """Record that the peer may have every message before the sequence number `end_seq`."""
        self.offered_seq = max(self.offered_seq, end_seq)

    def set_reroute_peer(self, peer: str | None) -> None:
        """Store that the waiting messages are being rerouted to `peer`, or with None that they no longer are."""
        self.send_state.reroute_peer = peer
        self.send_state.reroute_offered = 0 if peer is None else self.offered_seq
        self.subqueue.mark_dirty()

    def clear_peer_position(self) -> None:
        """Record that the peer has disconnected, so that its position no longer prevents trimming."""
        if self.peer_seq is not None:
            self._last_peer_seq, self.peer_seq = self.peer_seq, None

    def clear_gap(self) -> None:
        """Stop reporting the subqueue's gap, if it has one."""
        if self.send_state.gap:
            self.send_state.gap = None
            self.subqueue.mark_dirty()

    def confirm_position(self, position: Position, store_id: int, run_id: int, commit: int, *, is_final: bool) -> None:
        """Record that the peer has every message before `position`, as of this `commit` of its store and run.

        `is_final` means that the peer has no later message and will accept none that is in flight.
        """
        send_state = self.send_state
        # These writes need no sync: if a crash discards them, the peer reports its position again at the next bind.
        with self._store.db.defer_sync():
            if position.seq > (self._pending_position or send_state.confirmed).seq:
                self._pending_position = position
            if position.seq == (self._pending_position or send_state.confirmed).seq:
                send_state.peer_store = store_id
                send_state.peer_run = run_id
                send_state.peer_commit = commit
                self.reconciler.mark_peer_caught_up()
            if self.peer_seq is not None:
                send_state.replay_from = None
            self.subqueue.mark_dirty()
        self.peer_seq = position.seq
        if is_final:
            self._apply_final_position()
        else:
            self._apply_confirmation_step()

    def cancel_messages(self, entry: Entry, mask: int, reason: Reason) -> tuple[int, int]:
        """Cancel the unconfirmed messages of `mask`. Return how many were cancelled, and how many are in doubt."""
        mask &= entry.get_live_mask_from(self.send_state.confirmed.seq)
        unsent_mask = mask & entry.get_live_mask_from(self.offered_seq)
        in_doubt_mask = mask & ~unsent_mask
        if in_doubt_mask:
            entry.in_doubt_mask = bitmap.pack(bitmap.unpack(entry.in_doubt_mask) | in_doubt_mask)
            entry.cancel_reason_code, entry.cancel_reason = reason
            self.send_state.in_doubt_until = max(self.send_state.in_doubt_until, entry.end)
        self._record_cancellation(entry, unsent_mask, reason)
        self.remove_messages(entry, mask)
        return unsent_mask.bit_count(), in_doubt_mask.bit_count()

    def get_unsent_mask(self, entry: Entry) -> int:
        """Return the live messages of `entry` of which the destination certainly has nothing.

        A transfer that has started counts as sent. Otherwise a slow link might never complete one of a series.
        """
        start_seq = max(self.offered_seq, self.send_state.confirmed.seq)
        if entry.tag == self.started_tag or self.reconciler.may_have_arrived(entry, start_seq):
            return 0
        return entry.get_live_mask_from(start_seq)

    def supersede_messages(self, entry: Entry, cancellations: list[tuple[int, Reason]]) -> None:
        """Cancel the messages of each mask with its reason. The masks must be disjoint, and within the unsent mask."""
        for mask, reason in cancellations:
            self._record_outcome(entry, mask, Status.CANCELLED, reason)
        total_mask = sum(mask for mask, _ in cancellations)
        if total_mask:
            self._context.counters.superseded += total_mask.bit_count()
            self.remove_messages(entry, total_mask)

    def expire_messages(self, entry: Entry, mask: int) -> None:
        """Log and cancel the unconfirmed messages of `mask`, whose deadline has passed."""
        unconfirmed_mask = mask & entry.get_live_mask_from(self.send_state.confirmed.seq)
        self._context.log.log_expiry(entry, unconfirmed_mask, self.send_state.destination)
        self.cancel_messages(entry, mask, create_reason(ReasonCode.EXPIRED))

    def remove_messages(self, entry: Entry, mask: int) -> None:
        """Remove the messages `mask`, so that they are never sent again. The caller records their outcome."""
        confirmed_seq = self.send_state.confirmed.seq
        self.state.depth -= (mask & entry.get_live_mask_from(confirmed_seq)).bit_count()
        entry.removed_mask = bitmap.pack(bitmap.unpack(entry.removed_mask) | mask)
        if not entry.live_mask and entry.blob and entry.end > confirmed_seq:
            self.state.backlog_bytes -= entry.envelope.size
            self._store.blobs.release_reference(entry.blob)
            entry.blob = 0
            entry.history_size = ENTRY_OVERHEAD
        self._save_or_delete(entry)

    def schedule_replay(self, start_time: int) -> Generator[None, None, int]:
        """Schedule a replay of history from `start_time` (Unix ms) for the next bind. Return its message count.

        This yields to other work while it reads the history.
        """
        send_state = self.send_state
        start_position = send_state.trimmed
        message_count = 0
        for entry_count, entry in enumerate(self.subqueue.iter_entries(send_state.trimmed.seq), 1):
            if entry.sent_at is None:
                break
            if message_count or entry.sent_at[1] >= start_time:
                message_count += (entry.live_mask & ~entry.get_live_mask_from(send_state.confirmed.seq)).bit_count()
            else:
                start_position = Position(entry.end, entry.tag)
            if entry_count % MAX_ENTRIES_PER_STEP == 0:
                yield
        if message_count:
            send_state.replay_from = start_position
            send_state.skip_processed_until = min(send_state.skip_processed_until, start_position.seq)
            self.subqueue.mark_dirty()
        return message_count

    def trim_history(self, size_bytes: int, sent_before: int, max_entries: int) -> int:
        """Delete the oldest history, and return the number of deleted entries, which is at most `max_entries`.

        It deletes at least `size_bytes`, and every entry that was confirmed before the running time `sent_before`.
        """
        send_state = self.send_state
        end_seq = send_state.confirmed.seq if self.peer_seq is None else min(send_state.confirmed.seq, self.peer_seq)
        deleted_count = 0
        for entry in self.subqueue.iter_entries(send_state.trimmed.seq):
            if entry.end > end_seq or not entry.sent_at or deleted_count == max_entries:
                break
            running_time, wall_time = entry.sent_at
            if size_bytes <= 0 and running_time >= sent_before:
                break
            self.subqueue.delete_entry(entry)
            self.subqueue.mark_dirty()
            self._adjust_history_size(-entry.history_size)
            send_state.trimmed = Position(entry.end, entry.tag)
            send_state.trimmed_at = wall_time
            size_bytes -= entry.history_size
            deleted_count += 1
        return deleted_count

    def _apply_final_position(self) -> None:
        """Start to cancel the in-doubt messages, given that the peer has nothing after its confirmed position."""
        self.offered_seq = self._cancellation_seq = (self._pending_position or self.send_state.confirmed).seq
        self._apply_confirmation_step()

    def _continue_confirmation(self) -> None:
        self._apply_confirmation_step()
        if not self.is_reconciling:
            self._wake_channel()

    def _apply_confirmation_step(self) -> None:
        """Apply a bounded part of the pending confirmation and cancellations, and schedule the rest."""
        send_state = self.send_state
        if self._pending_position:
            with self._store.db.defer_sync():
                self._advance_confirmed_position(self._pending_position)
                self.subqueue.mark_dirty()
            if send_state.confirmed == self._pending_position:
                self._pending_position = None
        if not self._pending_position and self._cancellation_seq is not None:
            self._cancellation_seq = self._complete_cancellations(self._cancellation_seq)
        if send_state.in_doubt_until <= send_state.confirmed.seq:
            send_state.in_doubt_until = 0
        if self._pending_position or self.is_reconciling:
            self._confirmation_timer.schedule_after(0)

    def _advance_confirmed_position(self, position: Position) -> None:
        """Move up to one step of the messages between the confirmed position and `position` into history."""
        entries, budget = [], _CONFIRMED_ENTRIES_PER_STEP
        for entry in self.subqueue.scan_entries(self.send_state.confirmed.seq):
            if entry.end - entry.envelope.count < position.seq:
                entries.append(entry)
            if entry.end >= position.seq:
                break
            budget -= _IN_DOUBT_COST if entry.in_doubt_mask else 1
            if budget <= 0:
                position = Position(entry.end, entry.tag)
                break
        self._move_to_history(entries, position.seq)
        self.send_state.confirmed = position

    def _move_to_history(self, entries: list[Entry], end_seq: int) -> None:
        """Record that the peer has the messages of `entries` from the confirmed position up to `end_seq`."""
        confirmed_seq, clock = self.send_state.confirmed.seq, self._store.clock
        sent_times = clock.get_running_time(), clock.get_wall_time()
        message_count = backlog_bytes = history_bytes = 0
        expiring_entries = []
        for entry in entries:
            envelope = entry.envelope
            entry.sent_at = sent_times
            if entry.removed_mask or entry.end - envelope.count < confirmed_seq or entry.end > end_seq:
                message_count += (
                    entry.get_live_mask_from(confirmed_seq) & ~entry.get_live_mask_from(end_seq)
                ).bit_count()
            else:
                message_count += envelope.count
            if entry.in_doubt_mask:
                in_doubt_mask = bitmap.unpack(entry.in_doubt_mask)
                received_mask = in_doubt_mask & bitmap.full_mask(min(end_seq, entry.end) - entry.start)
                entry.in_doubt_mask = bitmap.pack(in_doubt_mask & ~received_mask)
                reason = create_reason(ReasonCode.TOO_LATE, cause=entry.cancel_reason)
                self._record_outcome(entry, received_mask, Status.SENT, reason)
            if entry.end <= end_seq:
                backlog_bytes += envelope.segment_size + envelope.large_size if entry.blob else 0
                history_bytes += entry.history_size
                if entry.deadline:
                    expiring_entries.append(entry)
        self.state.depth -= message_count
        self.state.backlog_bytes -= backlog_bytes
        self._adjust_history_size(history_bytes)
        self.subqueue.clear_deadlines(expiring_entries)
        self.subqueue.save_entries(entries)

    def _complete_cancellations(self, start_seq: int) -> int | None:
        """Record one step of the in-doubt messages from `start_seq` on as cancelled. Return where to continue."""
        send_state, budget = self.send_state, MAX_ENTRIES_PER_STEP
        if not send_state.in_doubt_until:
            return None
        for entry in self.subqueue.iter_entries(start_seq):
            if entry.start >= send_state.in_doubt_until:
                break
            if budget <= 0:
                return entry.start
            budget -= _IN_DOUBT_COST if entry.in_doubt_mask else 1
            if entry.in_doubt_mask:
                reason = Reason(entry.cancel_reason_code, entry.cancel_reason or "")
                self._record_cancellation(entry, bitmap.unpack(entry.in_doubt_mask), reason)
                entry.in_doubt_mask = b""
                self._save_or_delete(entry)
        send_state.in_doubt_until = 0
        self.subqueue.mark_dirty()
        return None

    def _save_or_delete(self, entry: Entry) -> None:
        # An empty entry that the peer may have received stays, so that its position remains known.
        if entry.live_mask or entry.in_doubt_mask or entry.start < max(self.offered_seq, self.send_state.confirmed.seq):
            self.subqueue.save_entry(entry)
        else:
            self.subqueue.delete_entry(entry)
        self.subqueue.mark_dirty()

    def _record_cancellation(self, entry: Entry, mask: int, reason: Reason) -> None:
        if reason.code is ReasonCode.EXPIRED and not self.is_reserved:
            self._context.counters.expired += mask.bit_count()
        if self.reconciler.may_have_arrived(entry, self.send_state.confirmed.seq):
            reason = create_reason(ReasonCode.MAY_HAVE_ARRIVED, cause=reason.text)
        self._record_outcome(entry, mask, Status.CANCELLED, reason)

    def _record_outcome(self, entry: Entry, mask: int, status: Status, reason: Reason) -> None:
        if mask and not self.is_reserved:
            self._context.outcomes.record_outcome(entry.envelope, mask, self.send_state.destination, status, reason)

    def _adjust_history_size(self, delta_bytes: int) -> None:
        self.send_state.history_bytes += delta_bytes
        self._context.history.size_bytes += delta_bytes
