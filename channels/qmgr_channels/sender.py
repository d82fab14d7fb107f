"""Sends a transmission queue's entries on one connection, with weighted fair queueing among its subqueues."""

import math
from dataclasses import dataclass
from typing import Final

from qmgr_channels import wire
from qmgr_channels.connection import PeerConnection
from qmgr_channels.envelope import START_POSITION, Position, SubqueueKey
from qmgr_channels.flow import FlowController
from qmgr_channels.interfaces import Outbound
from qmgr_channels.linger import LingerPolicy, LoadMonitor
from qmgr_channels.spec import ChannelSettings
from qmgr_channels.stats import ChannelStats

#: Bytes sent in one call of `send_pending`, so that one channel cannot monopolize the event loop.
#: Under large puts there is one call for each checkpoint, so this equals the bytes that a checkpoint stores.
SEND_BUDGET: Final = 8 << 20
#: The entry budget of one call of `send_pending`, and the cost of an entry that needs individual preparation.
ENTRY_BUDGET: Final = 3072
_PREPARED_ENTRY_COST: Final = 16
#: Bytes that a transfer counts for in addition to its content.
TRANSFER_OVERHEAD: Final = 96


@dataclass(slots=True, eq=False)
class _SubqueueCursor:
    key: SubqueueKey
    #: The receiver's position once it has stored everything that was sent.
    position: Position = START_POSITION
    #: The tag of the entry that is partly sent, and the number of its bytes that were sent.
    staged_tag: int = 0
    staged_size: int = 0
    blocked_reason: str | None = None
    probe_at: float = math.inf
    #: Bytes sent, divided by the priority's weight. The subqueue with the lowest value is sent next.
    virtual_time: float = 0.0

    def apply_report(self, report: wire.SubqueueReport) -> None:
        self.position = report.position
        self.staged_tag = report.staged_tag
        self.staged_size = report.staged_size


class Sender:
    """The sending end's state for one bound connection. Each `now` is a monotonic time in seconds."""

    def __init__(
        self,
        connection: PeerConnection,
        queue: Outbound,
        settings: ChannelSettings,
        stats: ChannelStats,
        load: LoadMonitor,
        now: float,
    ) -> None:
        self._connection = connection
        self._queue = queue
        self._settings = settings
        self._stats = stats
        self._flow = FlowController(settings, now)
        self._linger = LingerPolicy(load)
        self._transfer_count = self._entry_budget = 0
        self._cursors: dict[SubqueueKey, _SubqueueCursor] = {}
        self._ready_cursors: dict[_SubqueueCursor, None] = {}
        self._blocked_cursors: dict[_SubqueueCursor, None] = {}
        self._virtual_time = 0.0
        self._is_draining = False
        self._finish_partial_entries = False
        self.last_sent_at = now

    @property
    def is_busy(self) -> bool:
        """Whether a subqueue is ready to send, or a frame is unconfirmed."""
        return bool(self._ready_cursors) or not self._flow.is_idle

    @property
    def blocked_subqueues(self) -> dict[SubqueueKey, str]:
        """The subqueues that the receiver has blocked or lacks a feature for, each with its reason."""
        blocked_reasons = {cursor.key: cursor.blocked_reason or "" for cursor in self._blocked_cursors}
        return self._queue.unsupported_subqueues | blocked_reasons

    def resume_subqueues(self, resume: wire.Resume, peer_bind: wire.Bind) -> None:
        """Reconcile the queue with the receiver's positions. Send `Ready`, and a `Seek` for each one that differs."""
        for report in resume.subqueues:
            self._get_cursor(report.subqueue_key).apply_report(report)
        messages: list[wire.Message] = [wire.Ready(lost_commits=self._queue.find_lost_commits(resume.timeline))]
        positions = self._queue.resume_subqueues(
            resume,
            peer_bind.max_message_size,
            accepts_mixed_batches=peer_bind.accepts_mixed_batches,
            features=peer_bind.features,
        )
        for key, position in positions.items():
            cursor = self._get_cursor(key)
            if cursor.position != position:
                self._append_seek(cursor, position, messages)
            self._mark_ready(cursor)
        self._connection.send(*messages)

    def start_draining(self, *, finish_partial_entries: bool) -> None:
        """Start no new entry. A partly sent one is finished if `finish_partial_entries`, and else resumed later."""
        self._is_draining = True
        self._finish_partial_entries = finish_partial_entries

    def handle_confirm(self, confirm: wire.Confirm, now: float) -> None:
        """Open the window, pass the confirmed positions to the queue, and block or unblock subqueues."""
        self._flow.record_confirm(confirm.mark, now)
        for report in confirm.subqueues:
            cursor = self._get_cursor(report.subqueue_key)
            is_final = report.blocked_reason is not None or cursor.blocked_reason is not None
            self._queue.confirm_position(cursor.key, report.position, confirm.commit, final=is_final)
            if is_final:
                cursor.apply_report(report)
                self._set_blocked_reason(cursor, report.blocked_reason, now)

    def send_pending(self, now: float) -> float:
        """Send as much as the window allows. Returns when to call again if no other event occurs."""
        for key in self._queue.take_appended_keys():
            self._mark_ready(self._get_cursor(key))
            self._linger.record_append(now)
        next_probe_at = self._send_due_probes(now) if self._blocked_cursors and not self._is_draining else math.inf
        if self._ready_cursors and not self._is_draining and self._linger.should_wait(now):
            return min(next_probe_at, self._linger.deadline)
        budget = SEND_BUDGET
        self._transfer_count, self._entry_budget = 0, ENTRY_BUDGET
        while self._ready_cursors:
            if budget <= 0 or self._entry_budget <= 0:
                return now
            size_limit = self._flow.get_frame_size_limit(now)
            if not size_limit:
                throttled_until = self._flow.throttled_until
                return min(next_probe_at, throttled_until) if now < throttled_until else next_probe_at
            budget -= self._send_frame(size_limit, now)
        if self._transfer_count:
            self._linger.record_flush(self._transfer_count, SEND_BUDGET - budget, now)
        return next_probe_at

    def _send_frame(self, size_limit: int, now: float) -> int:
        """Send one frame, and return the size of its content."""
        messages: list[wire.Message] = []
        content_size = 0
        while self._ready_cursors and content_size < size_limit and len(messages) < wire.MAX_TRANSFERS_PER_FRAME:
            if self._entry_budget <= 0:
                break
            cursor = min(self._ready_cursors, key=lambda cursor: (cursor.virtual_time, -cursor.key.priority))
            self._virtual_time = cursor.virtual_time
            # Subqueues that are ready together alternate within a frame.
            quantum = min(size_limit - content_size, size_limit // len(self._ready_cursors) + 1)
            size = self._append_whole_entries(cursor, quantum, size_limit, messages)
            size = size or self._append_next_message(cursor, size_limit, messages)
            cursor.virtual_time += size / (1 << cursor.key.priority)
            content_size += size
        if messages:
            messages.append(wire.Mark(self._flow.next_mark))
            compress = self._flow.should_compress(now)
            frame_size = self._connection.write(messages, compress=compress)
            self._flow.record_frame(content_size, frame_size, now, compressed=compress)
            self._stats.bytes += frame_size
            self.last_sent_at = now
        return content_size

    def _append_whole_entries(
        self, cursor: _SubqueueCursor, quantum: int, size_limit: int, messages: list[wire.Message]
    ) -> int:
        """Append about `quantum` bytes of the subqueue's entries that need no preparation, and return their bytes."""
        if self._is_draining or cursor.staged_size:
            return 0
        max_count = min(wire.MAX_TRANSFERS_PER_FRAME - len(messages), quantum // TRANSFER_OVERHEAD + 1)
        transfers = self._queue.read_transfers(cursor.key, cursor.position, quantum, size_limit, max_count)
        if not transfers:
            return 0
        messages += transfers
        cursor.position = transfers[-1].header.end
        self._transfer_count += len(transfers)
        self._entry_budget -= len(transfers)
        size = 0
        for transfer in transfers:
            self._stats.messages += transfer.header.envelope.count
            size += len(transfer.data)
        return size + TRANSFER_OVERHEAD * len(transfers)

    def _append_next_message(self, cursor: _SubqueueCursor, size_limit: int, messages: list[wire.Message]) -> int:
        """Append the subqueue's next transfer or seek, if it has one, and return the bytes that it counts for."""
        if self._is_draining and not (self._finish_partial_entries and cursor.staged_size):
            del self._ready_cursors[cursor]
            return 0
        self._entry_budget -= _PREPARED_ENTRY_COST
        header = self._queue.find_next_header(cursor.key, cursor.position.seq, will_start=not cursor.staged_size)
        if cursor.staged_size and (header is None or header.end.tag != cursor.staged_tag):
            return self._append_seek(cursor, cursor.position, messages)
        if header is None:
            del self._ready_cursors[cursor]
            return 0
        live_mask = header.live_mask
        if not live_mask:
            return self._append_seek(cursor, header.next_position, messages)
        chunk = self._queue.read_chunk(cursor.key, header, cursor.staged_size, size_limit)
        if chunk is None:
            return TRANSFER_OVERHEAD
        data, checksum = chunk
        messages.append(wire.Transfer(cursor.key, cursor.position, header, cursor.staged_size, checksum, data))
        self._transfer_count += 1
        cursor.staged_tag = header.end.tag
        cursor.staged_size += len(data)
        if cursor.staged_size == header.envelope.size:
            cursor.position = header.end
            cursor.staged_size = 0
            self._stats.messages += live_mask.bit_count()
            if header.next_position != header.end:
                # The receiver commits only between frames, so it never stores the position of the transfer.
                self._append_seek(cursor, header.next_position, messages)
        return len(data) + TRANSFER_OVERHEAD + header.envelope.get_parts_size()

    def _append_seek(self, cursor: _SubqueueCursor, position: Position, messages: list[wire.Message]) -> int:
        last_message = messages[-1] if messages else None
        if isinstance(last_message, wire.Seek) and last_message.subqueue_key == cursor.key:
            last_message.new_position = position
        else:
            messages.append(wire.Seek(cursor.key, cursor.position, position))
        cursor.position = position
        cursor.staged_size = 0
        return TRANSFER_OVERHEAD

    def _send_due_probes(self, now: float) -> float:
        """Probe each blocked subqueue whose retry is due, and return the time of the next probe."""
        for cursor in self._blocked_cursors:
            if cursor.probe_at <= now:
                cursor.probe_at = math.inf
                header = self._queue.find_next_header(cursor.key, cursor.position.seq)
                self._connection.send(wire.Probe(cursor.key, header if header and header.live_mask else None))
        return min(cursor.probe_at for cursor in self._blocked_cursors)

    def _set_blocked_reason(self, cursor: _SubqueueCursor, reason: str | None, now: float) -> None:
        cursor.blocked_reason = reason
        if reason is None:
            del self._blocked_cursors[cursor]
            self._mark_ready(cursor)
        else:
            cursor.probe_at = now + self._settings.message_retry
            self._blocked_cursors[cursor] = None
            self._ready_cursors.pop(cursor, None)

    def _mark_ready(self, cursor: _SubqueueCursor) -> None:
        if cursor.blocked_reason is None:
            # A subqueue accumulates no credit while it has nothing to send.
            cursor.virtual_time = max(cursor.virtual_time, self._virtual_time)
            self._ready_cursors[cursor] = None

    def _get_cursor(self, key: SubqueueKey) -> _SubqueueCursor:
        cursor = self._cursors.get(key)
        if cursor is None:
            cursor = self._cursors[key] = _SubqueueCursor(key)
        return cursor
