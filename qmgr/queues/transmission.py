"""The transmission queue to one peer: its send subqueues, and the interface through which the channel reads them."""

from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Final

from qmgr.api.address import Address, is_reserved
from qmgr.api.reasons import Reason, ReasonCode, create_reason
from qmgr.errors import Corrupt
from qmgr.queues import peer_features, reconciliation, runs
from qmgr.queues.context import QueueContext
from qmgr.queues.send_subqueue import SendSubqueue
from qmgr.queues.sizing import NO_SPACE_DELAY, estimate_change_size
from qmgr.queues.supersede_requests import BacklogKey
from qmgr.store.incidents import Incident
from qmgr.store.records import Entry, SendState, SubqueueKind, SubqueueState
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap
from qmgr_channels.envelope import MAX_BODY, START_POSITION, SUPPORTED_FEATURES, Position, SubqueueKey, TransferHeader
from qmgr_channels.framing import ProtocolError
from qmgr_channels.timers import Timer
from qmgr_channels.wire import Resume, Timeline, Transfer

#: The maximum number of expired or unsendable entries that one search for a transfer removes.
_MAX_SKIPPED_ENTRIES: Final = 128


def get_subqueue_key(subqueue: Subqueue) -> SubqueueKey:
    """Return the key by which a channel identifies the send subqueue `subqueue`."""
    assert subqueue.state.send_state
    return SubqueueKey(*subqueue.state.send_state.destination, subqueue.state.priority)


class TransmissionQueue:
    """The messages that wait for one peer. It implements `qmgr_channels.interfaces.Outbound`."""

    def __init__(
        self,
        context: QueueContext,
        peer: str,
        find_next_hop: Callable[[str], str | None],
        suspended_subqueues: Container[Subqueue],
    ) -> None:
        """`find_next_hop` maps a node to the peer on its route. Nothing is sent from `suspended_subqueues`."""
        self._context = context
        self._store = context.store
        self._find_next_hop = find_next_hop
        self._suspended_subqueues = suspended_subqueues
        self._supersede_requests = context.supersede_requests
        self.peer = peer
        #: The send subqueues, one for each destination and priority.
        self.send_subqueues: dict[SubqueueKey, SendSubqueue] = {}
        #: Subqueues whose next message must go to DEAD and does not fit in the store, with the cause.
        self.blocked_subqueues: dict[SubqueueKey, str] = {}
        self.unsupported_subqueues: dict[SubqueueKey, str] = {}
        #: The subqueues that the channel must read again, as an ordered set.
        self._woken_keys: dict[SubqueueKey, None] = {}
        self._unblock_timer = Timer(context.timers, self._unblock_subqueues)
        self._recheck_timer = Timer(context.timers, self.wake_all_subqueues)
        self._missing_features = 0
        self._peer_store_id = 0
        self._peer_run_id = 0
        self._max_message_size = MAX_BODY
        self._accepts_mixed_batches = True
        #: The entry of the transfer header that was returned last. The channel reads its content next.
        self._current_entry: Entry | None = None
        #: The content of that header, if it is a run of the entry and not the entry's blob.
        self._run_content: bytes | None = None

    @property
    def depth(self) -> int:
        """The number of users' messages that wait. Receipts and fleet messages are not counted."""
        return sum(
            send_subqueue.state.depth for send_subqueue in self.send_subqueues.values() if not send_subqueue.is_reserved
        )

    def get_backlog(self) -> tuple[int, str]:
        """Return the content size of all unconfirmed messages in bytes, and the queue's name for an error message."""
        return sum(
            send_subqueue.state.backlog_bytes for send_subqueue in self.send_subqueues.values()
        ), f"the backlog for {self.peer}"

    def get_oldest_stored_at(self) -> int | None:
        """Return the `Entry.stored_at` of the oldest unconfirmed user message, or None if there is none."""
        first_entries = (
            send_subqueue.subqueue.find_entry(send_subqueue.send_state.confirmed.seq)
            for send_subqueue in self.send_subqueues.values()
            if send_subqueue.state.depth and not send_subqueue.is_reserved
        )
        return min((entry.stored_at for entry in first_entries if entry), default=None)

    def register_subqueue(self, subqueue: Subqueue) -> SendSubqueue:
        """Add a stored or newly created subqueue to the queue, and return its send subqueue."""
        key = get_subqueue_key(subqueue)
        send_subqueue = SendSubqueue(self._context, subqueue, partial(self.wake_subqueue, key))
        self.send_subqueues[key] = send_subqueue
        return send_subqueue

    def get_send_subqueue(self, subqueue: Subqueue) -> SendSubqueue:
        """Return the send subqueue that manages the stored `subqueue`."""
        return self.send_subqueues[get_subqueue_key(subqueue)]

    def get_subqueue(self, key: SubqueueKey) -> Subqueue:
        """Return the stored subqueue for `key`, and create it if necessary."""
        return (self.send_subqueues.get(key) or self._create_subqueue(key)).subqueue

    def wake_subqueue(self, key: SubqueueKey) -> None:
        """Schedule the channel to read the subqueue `key` again."""
        self._woken_keys[key] = None
        self._context.wakeups.wake_peer(self.peer)
        if self._supersede_requests.is_enabled and not is_reserved(key.queue):
            self._supersede_requests.pending_backlogs.setdefault(self._get_backlog_key(key), False)

    def wake_all_subqueues(self) -> None:
        """Schedule the channel to check every subqueue again for messages that were withheld."""
        self._woken_keys.update(dict.fromkeys(self.send_subqueues))
        self._context.wakeups.wake_peer(self.peer)

    # The methods of `Outbound`, which documents them.

    def has_work(self) -> bool:
        return any(send_subqueue.has_work for send_subqueue in self.send_subqueues.values())

    def has_sent_messages(self) -> bool:
        return any(send_subqueue.state.tail for send_subqueue in self.send_subqueues.values())

    def find_lost_commits(self, timeline: Timeline) -> list[tuple[int, int]]:
        return reconciliation.find_lost_commits(
            (send_subqueue.reconciler for send_subqueue in self.send_subqueues.values()), timeline
        )

    def resume_subqueues(
        self,
        report: Resume,
        max_message_size: int,
        *,
        accepts_mixed_batches: bool = True,
        features: int = SUPPORTED_FEATURES,
    ) -> dict[SubqueueKey, Position]:
        timeline = report.timeline
        self._peer_store_id = timeline.store
        self._peer_run_id = timeline.runs[-1][0]
        self._max_message_size = max_message_size
        self._accepts_mixed_batches = accepts_mixed_batches
        self._missing_features = SUPPORTED_FEATURES & ~features
        reports_by_key = {subqueue_report.subqueue_key: subqueue_report for subqueue_report in report.subqueues}
        for key, subqueue_report in reports_by_key.items():
            # A subqueue that a restore removed is created again, empty, to record the divergence.
            if (
                key not in self.send_subqueues
                and subqueue_report.position.seq
                and self._find_next_hop(key.node) == self.peer
            ):
                self._create_subqueue(key)
        reconcilers = {key: send_subqueue.reconciler for key, send_subqueue in self.send_subqueues.items()}
        reconciliation.check_peer_positions(self._store.restores, self.peer, reconcilers, report)
        positions = dict.fromkeys(reports_by_key, START_POSITION)
        for key, send_subqueue in self.send_subqueues.items():
            positions[key] = send_subqueue.resume_sending(reports_by_key.get(key), timeline)
            if self._supersede_requests.is_enabled and send_subqueue.state.depth and not send_subqueue.is_reserved:
                self._supersede_requests.hold_backlog(self._get_backlog_key(key), self._context.timers.now())
        return positions

    def take_appended_keys(self) -> Iterable[SubqueueKey]:
        keys, self._woken_keys = self._woken_keys, {}
        return keys

    def read_transfers(
        self, key: SubqueueKey, position: Position, size_limit: int, max_entry_size: int, max_count: int
    ) -> list[Transfer]:
        send_subqueue = self._get_sendable_subqueue(key)
        if (
            not send_subqueue
            or not send_subqueue.send_state.skip_processed_until <= position.seq < send_subqueue.state.tail
        ):
            return []
        clock, read_content = self._store.clock, self._store.blobs.read_single_chunk
        now, has_credits, may_withhold = clock.get_elapsed_time(), clock.get_credit(0), clock.get_remaining_wait()
        max_entry_size = min(max_entry_size, self._max_message_size)
        replayed_until = send_subqueue.reconciler.replayed_until
        transfers: list[Transfer] = []
        for entry in send_subqueue.subqueue.scan_entries(position.seq):
            envelope, ttl = entry.envelope, None
            size, start_seq = envelope.segment_size + envelope.large_size, entry.end - envelope.count
            is_uniform = not entry.removed_mask and not envelope.parts and entry.ttl_base is None
            if (
                not is_uniform
                or size > max_entry_size
                or start_seq < position.seq
                or envelope.features & self._missing_features
            ):
                break
            if entry.deadline:
                ttl = entry.deadline - now - (has_credits and clock.get_credit(entry.stored_at))
                if ttl <= 0 or (may_withhold and clock.is_withheld(entry)):
                    break
            checksum = envelope.reduced_checksum or envelope.checksum
            content = read_content(entry.blob, size, checksum)
            if content is None:
                break
            is_replayed = entry.is_replayed or start_seq < replayed_until
            schedule_age = clock.get_schedule_age(entry) if entry.schedule else None
            header = TransferHeader(envelope, Position(entry.end, entry.tag), b"", ttl, is_replayed, None, schedule_age)
            transfers.append(Transfer(key, position, header, 0, checksum, content))
            position, size_limit = header.end, size_limit - size
            if size_limit <= 0 or len(transfers) == max_count:
                break
        if transfers:
            self.unsupported_subqueues.pop(key, None)
            send_subqueue.mark_offered(position.seq)
        return transfers

    def find_next_header(self, key: SubqueueKey, start_seq: int, *, will_start: bool = False) -> TransferHeader | None:
        send_subqueue = self._get_sendable_subqueue(key)
        self.unsupported_subqueues.pop(key, None)
        if send_subqueue is None:
            return None
        deadlines = self._store.deadlines
        for skipped_count, entry in enumerate(send_subqueue.subqueue.iter_entries(start_seq)):
            if skipped_count == _MAX_SKIPPED_ENTRIES:
                # They have been deleted, so the next call continues here.
                self.wake_subqueue(key)
                return None
            mask = entry.get_live_mask_from(start_seq)
            if mask and entry.has_expiry:
                expired_mask = deadlines.get_expired_mask(entry, mask)
                if expired_mask:
                    send_subqueue.expire_messages(entry, expired_mask)
                    mask &= ~expired_mask
                if mask and deadlines.get_withheld_mask(entry, mask) and not send_subqueue.is_reserved:
                    return None
            if mask and entry.envelope.size > self._max_message_size and not send_subqueue.is_reserved:
                mask = self._dead_letter_oversized(send_subqueue, entry, mask)
                if key in self.blocked_subqueues:
                    return None
            if mask and entry.start < send_subqueue.send_state.skip_processed_until:
                mask &= ~self._context.outcomes.get_processed_mask(entry.envelope, send_subqueue.send_state.destination)
            if (
                mask
                and entry.envelope.features & self._missing_features
                and self._block_if_unsupported(key, entry, mask)
            ):
                return None
            if not mask:
                if send_subqueue.subqueue.get_entry(entry.end) is None:
                    continue
                send_subqueue.mark_offered(entry.end)
            if mask and will_start and not self._store.blobs.prepare_content_check(entry.blob, entry.envelope):
                self.wake_subqueue(key)
                return None
            self._current_entry, self._run_content = entry, None
            if mask and not self._accepts_mixed_batches and runs.is_mixed(entry):
                header = self._start_run(send_subqueue, entry, start_seq, mask)
                if header or key in self.blocked_subqueues:
                    return header
                if send_subqueue.subqueue.get_entry(entry.end) is None:
                    continue
                send_subqueue.mark_offered(entry.end)
                mask = 0
            skip_mask = bitmap.pack(bitmap.full_mask(entry.envelope.count) & ~mask)
            ttl, age = self._store.clock.get_ttl_and_age(entry)
            is_replayed = send_subqueue.reconciler.may_have_arrived(entry, start_seq)
            end, schedule_age = Position(entry.end, entry.tag), self._store.clock.get_schedule_age(entry)
            return TransferHeader(entry.envelope, end, skip_mask, ttl, is_replayed, age, schedule_age)
        return None

    def read_chunk(
        self, key: SubqueueKey, header: TransferHeader, offset: int, size: int
    ) -> tuple[memoryview, bytes] | None:
        send_subqueue, entry = self.send_subqueues[key], self._current_entry
        assert entry and entry.tag == header.end.tag
        try:
            if self._run_content is None:
                data, checksum = self._store.blobs.read_checked_chunk(entry.blob, entry.envelope, offset, size)
            else:
                data, checksum = runs.read_run_chunk(self._run_content, offset, size)
        except Corrupt as error:
            self._discard_corrupt(send_subqueue, entry, header.live_mask, error)
            return None
        send_subqueue.started_tag = entry.tag
        if offset + len(data) == header.envelope.size:
            send_subqueue.mark_offered(header.next_position.seq)
        return data, checksum

    def confirm_position(self, key: SubqueueKey, position: Position, commit: int, *, final: bool) -> None:
        send_subqueue = self.send_subqueues.get(key)
        if send_subqueue is None:
            return
        if position.seq > max(send_subqueue.offered_seq, send_subqueue.send_state.confirmed.seq):
            raise ProtocolError(f"a confirmation of more than was sent to {send_subqueue.send_state.destination}")
        send_subqueue.confirm_position(position, self._peer_store_id, self._peer_run_id, commit, is_final=final)

    def handle_disconnect(self) -> None:
        self.unsupported_subqueues.clear()
        for send_subqueue in self.send_subqueues.values():
            send_subqueue.clear_peer_position()

    def _get_sendable_subqueue(self, key: SubqueueKey) -> SendSubqueue | None:
        send_subqueue = self.send_subqueues.get(key)
        if send_subqueue is None or send_subqueue.subqueue in self._suspended_subqueues:
            return None
        hold_deadlines = self._supersede_requests.hold_deadlines
        if hold_deadlines and self._get_backlog_key(key) in hold_deadlines:
            return None
        return None if key in self.blocked_subqueues or send_subqueue.is_reconciling else send_subqueue

    def _get_backlog_key(self, key: SubqueueKey) -> BacklogKey:
        return BacklogKey(self.peer, Address(key.queue, key.node))

    def _block_if_unsupported(self, key: SubqueueKey, entry: Entry, mask: int) -> bool:
        """Return whether the peer lacks a feature for the messages `mask`. The subqueue `key` is then blocked."""
        reason = peer_features.find_unsupported_reason(self._store, entry, mask, self.peer, ~self._missing_features)
        if reason:
            self.unsupported_subqueues[key] = reason
            self._recheck_timer.schedule_no_later_than(self._context.timers.now() + peer_features.RECHECK_INTERVAL)
        return reason is not None

    def _unblock_subqueues(self) -> None:
        self.blocked_subqueues.clear()
        self.wake_all_subqueues()

    def _create_subqueue(self, key: SubqueueKey) -> SendSubqueue:
        send_state = SendState(Address(key.queue, key.node), self._store.clock.get_wall_time())
        state = SubqueueState(SubqueueKind.SEND, self.peer, key.priority, send_state=send_state)
        return self.register_subqueue(self._store.subqueues.create_subqueue(state))

    def _start_run(self, send_subqueue: SendSubqueue, entry: Entry, start_seq: int, mask: int) -> TransferHeader | None:
        """Return the header of the next run of `entry`, or None if its content is damaged and `mask` is discarded."""
        is_replayed = send_subqueue.reconciler.may_have_arrived(entry, start_seq)
        try:
            header, self._run_content = runs.build_run(self._store, entry, start_seq, mask, is_replayed=is_replayed)
        except Corrupt as error:
            self._discard_corrupt(send_subqueue, entry, mask, error)
            return None
        if not header.live_mask:
            send_subqueue.mark_offered(header.next_seq)
        return header

    def _dead_letter_oversized(self, send_subqueue: SendSubqueue, entry: Entry, mask: int) -> int:
        """Dead-letter the messages of `mask` that exceed the peer's `max_message_size`, and return the others."""
        try:
            bodies = self._store.read_segment(entry).bodies
        except Corrupt:
            return mask
        max_body_size = self._max_message_size - entry.envelope.large_size
        oversized_mask = mask & bitmap.from_indexes(
            index for index, body in enumerate(bodies) if len(body) > max_body_size
        )
        if oversized_mask:
            reason = create_reason(ReasonCode.TOO_LARGE, peer=self.peer, max_message_size=self._max_message_size)
            self._try_dead_letter(send_subqueue, entry, oversized_mask, reason)
        return mask & ~oversized_mask

    def _discard_corrupt(self, send_subqueue: SendSubqueue, entry: Entry, mask: int, error: Corrupt) -> None:
        destination = send_subqueue.send_state.destination
        if send_subqueue.is_reserved:
            # These are not users' messages, so they are not counted as lost and no operator could use them in DEAD.
            detail = f"Damaged receipts or fleet traffic for {destination.node} could not be sent. Check the disk."
            self._store.incidents.add_incident(Incident("damage", detail=detail))
            send_subqueue.remove_messages(entry, mask)
        elif self._try_dead_letter(send_subqueue, entry, mask, create_reason(ReasonCode.CORRUPT_CONTENT, error=error)):
            self._store.incidents.add_damaged_content(entry, mask, destination)

    def _try_dead_letter(self, send_subqueue: SendSubqueue, entry: Entry, mask: int, reason: Reason) -> bool:
        """Return False if the store has no space for the dead letter. The subqueue is then blocked for a time."""
        cause = self._store.capacity.get_change_rejection_reason(estimate_change_size(entry, mask, reason.text))
        if cause:
            self.blocked_subqueues[get_subqueue_key(send_subqueue.subqueue)] = cause
            self._unblock_timer.schedule_after(NO_SPACE_DELAY)
            return False
        destination, priority = send_subqueue.send_state.destination, send_subqueue.state.priority
        self._context.dead_letters.copy_to_dead_letter(entry, mask, destination, priority, reason)
        send_subqueue.remove_messages(entry, mask)
        return True
