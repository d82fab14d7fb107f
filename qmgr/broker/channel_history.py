"""Records since when each channel has been down, stopped or blocked, and each peer's last contact.

The records survive a restart. They are written only when they change, and together: a heartbeat or a repeated failure
writes nothing, and only the beginning of a fault causes a sync.
"""

import re
from collections.abc import Sequence
from typing import Final

import msgspec

from qmgr.queues.registry import QueueRegistry
from qmgr.store.key_value import KeyValueTable
from qmgr_channels.channel import Channel
from qmgr_channels.initiator import Initiator
from qmgr_channels.reasons import ChannelReason, ChannelReasonCode
from qmgr_channels.spec import ChannelType
from qmgr_channels.states import State
from qmgr_channels.timers import Timer
from qmgr_channels.wire import MAX_STOP_TEXT, Bind, StopNotice

#: Seconds for which changes are collected before they are written.
SAVE_DELAY: Final = 1.0
#: Seconds between checks for blocked subqueues, which cause no change of state while other subqueues move.
BLOCKED_POLL_INTERVAL: Final = 5.0
#: Release 0.1.0 sends no `StopNotice`. It reveals a stop only in the text with which it closes or rejects a connection.
_STOP_TEXT_PATTERN: Final = r"^{peer} (?:closed the connection|requested a close): (stopped by .*)"
_REJECTION_TEXT_PATTERN: Final = r"{peer} refused: {channel} is stopped on {peer} \((.*)\)"
_REJECTION_CODES: Final = (ChannelReasonCode.REJECTED_BY_PEER, ChannelReasonCode.PEER_REJECTED)
_CONNECTED_STATES: Final = (State.RUNNING, State.PAUSED)


class ChannelRecord(msgspec.Struct, omit_defaults=True):
    """The current conditions of one channel. Times are in milliseconds of `Clock.get_elapsed_time`."""

    is_bound: bool = False
    #: When it lost its connection other than by an idle close, or first failed to connect.
    down_since: int | None = None
    stopped_since: int | None = None
    blocked_since: int | None = None
    peer_stopped_since: int | None = None
    peer_stop_reason: str = ""


class PeerRecord(msgspec.Struct, omit_defaults=True):
    """The contact with one neighbour, and the records of the channels to and from it, by name."""

    #: When it became a neighbour.
    added_at: int
    #: It is not updated while a channel stays bound.
    last_contact: int | None = None
    #: A connection or an attempt has failed since the peer last bound or rejected a bind.
    is_lost: bool = False
    channels: dict[str, ChannelRecord] = {}


class ChannelHistory:
    """Keeps a `PeerRecord` for each neighbour."""

    def __init__(self, queues: QueueRegistry, initiator: Initiator) -> None:
        self._queues = queues
        self._initiator = initiator
        self._clock = queues.store.clock
        self._table = KeyValueTable(queues.store.db, "peers", PeerRecord)
        self._records = self._table.read_all()
        self._changed_peers: set[str] = set()
        self._needs_sync = False
        self._is_configured = False
        self._process_ids: dict[str, int] = {}
        self._save_timer = Timer(queues.timers, self.save_changes)
        self._poll_timer = Timer(queues.timers, self._poll_blocked_subqueues)

    def get_peer_record(self, peer: str) -> PeerRecord:
        """Return the record of the neighbour `peer`."""
        if peer not in self._records:
            self._records[peer] = PeerRecord(self._clock.get_elapsed_time())
            self._mark_changed(peer)
        return self._records[peer]

    def get_channel_record(self, channel: Channel) -> ChannelRecord:
        """Return the record of `channel`."""
        records = self.get_peer_record(channel.spec.peer).channels
        return records.get(channel.spec.name) or records.setdefault(channel.spec.name, ChannelRecord())

    def list_channels(self, peer: str) -> list[Channel]:
        """Return this node's ends of the channels to and from `peer`."""
        ends = self._initiator.sending_ends.get(peer), self._initiator.receiving_ends.get(peer)
        return [channel for channel in ends if channel]

    def apply_config(self) -> None:
        """Add and delete records to match the channels. The first call ends the previous run's connections."""
        channels = self._initiator.channels
        for peer, peer_record in list(self._records.items()):
            peer_record.channels = {name: record for name, record in peer_record.channels.items() if name in channels}
            if not self.list_channels(peer):
                del self._records[peer]
                self._mark_changed(peer)
        for channel in channels.values():
            record = self.get_channel_record(channel)
            if channel.state is not State.STOPPED and channel.stop_reason is None:
                record.stopped_since = None
            if record.is_bound and not self._is_configured:
                ended_at = self._queues.store.previous_run_ended_at
                self._record_unbind(channel, ended_at)
                # A sender's own attempts show whether its peer is running.
                if not (channel.spec.type.is_sending and channel.spec.addresses):
                    record.down_since = ended_at
                    self.get_peer_record(channel.spec.peer).is_lost = True
        self._is_configured = True

    def record_transition(self, channel: Channel) -> None:
        """Update the records for the state that `channel` has just entered."""
        state, code, peer = channel.state, channel.reason_code, channel.spec.peer
        if code is ChannelReasonCode.SHUTTING_DOWN:
            self.save_changes()
            return
        record = self.get_channel_record(channel)
        if state in _CONNECTED_STATES:
            self._update_blocked_since(channel)
            self._poll_timer.schedule_no_later_than(self._queues.timers.now() + BLOCKED_POLL_INTERVAL)
        elif state is State.STOPPED:
            self.record_stop(channel)
        elif record.stopped_since is not None and channel.stop_reason is None:
            record.stopped_since = None
            self._mark_changed(peer)

    def record_bind(self, channel: Channel, bind: Bind) -> None:
        """Record that the ends of `channel` have exchanged binds. `bind` is the peer's."""
        peer, process_id = channel.spec.peer, bind.process
        record = self.get_channel_record(channel)
        record.is_bound, record.down_since = True, None
        self._record_contact(peer)
        self._accept_bind_stops(channel, bind)
        if self._process_ids.get(peer, process_id) != process_id and not self._sends_reports(peer):
            # A restarted sender that has no messages does not reconnect.
            receiving_end = self._initiator.receiving_ends.get(peer)
            if receiving_end and receiving_end.spec.type is ChannelType.RECEIVER:
                self.get_channel_record(receiving_end).down_since = None
        self._process_ids[peer] = process_id

    def record_disconnect(self, channel: Channel, reason: ChannelReason, *, is_idle_close: bool) -> None:
        """Record that the connection of `channel`, or its attempt to connect, ends for `reason`."""
        code, peer = reason.code, channel.spec.peer
        if code is ChannelReasonCode.SHUTTING_DOWN:
            return
        peer_record, record = self.get_peer_record(peer), self.get_channel_record(channel)
        was_bound, ended_at = record.is_bound, self._clock.get_elapsed_time()
        if record.peer_stopped_since is None:
            self._detect_stop_in_text(channel, str(reason))
        if was_bound:
            if channel.connection and code is ChannelReasonCode.HEARTBEAT_TIMEOUT:
                ended_at -= int(channel.connection.get_silent_seconds() * 1000)
            self._record_unbind(channel, ended_at)
        if code in _REJECTION_CODES:
            self._record_contact(peer, is_routine=not peer_record.is_lost)
        is_stopped = channel.stop_reason is not None or (was_bound and record.peer_stopped_since is not None)
        if is_idle_close or (channel.stop_reason is not None and not was_bound):
            return
        if record.down_since is None:
            record.down_since = ended_at
            self._mark_changed(peer, needs_sync=True)
        if not (is_stopped or code in _REJECTION_CODES or peer_record.is_lost):
            peer_record.is_lost = True
            self._mark_changed(peer, needs_sync=True)

    def record_stopped_bind(self, channel: Channel, bind: Bind) -> None:
        """Record that the peer is running, and has dialled `channel` while this end is stopped."""
        peer = channel.spec.peer
        record = self.get_channel_record(channel)
        self._record_contact(peer, is_routine=not self.get_peer_record(peer).is_lost)
        self._accept_bind_stops(channel, bind)
        if record.down_since is None:
            record.down_since = self._clock.get_elapsed_time()

    def record_stop(self, channel: Channel) -> None:
        """Record that this end of `channel` is stopped or about to stop, unless it already was."""
        record = self.get_channel_record(channel)
        if record.stopped_since is None:
            record.stopped_since = self._clock.get_elapsed_time()
            self._mark_changed(channel.spec.peer, needs_sync=True)

    def list_stops(self, peer: str) -> list[StopNotice]:
        """Return a notice for each channel to or from `peer` that is stopped on this node."""
        notices = []
        for channel in self.list_channels(peer):
            stopped_since = self.get_channel_record(channel).stopped_since
            if stopped_since is not None:
                age = max(int(self._clock.get_age_seconds(stopped_since) * 1000), 0)
                reason = str(channel.stop_reason or channel.reason)
                notices.append(StopNotice(channel.spec.name, age, reason[:MAX_STOP_TEXT]))
        return notices

    def accept_peer_stops(self, peer: str, notices: Sequence[StopNotice]) -> None:
        """Record that `notices` lists all the channels to and from `peer` that are stopped there."""
        notices_by_channel = {notice.channel: notice for notice in notices}
        for channel in self.list_channels(peer):
            record, notice = self.get_channel_record(channel), notices_by_channel.get(channel.spec.name)
            if notice is None and record.peer_stopped_since is not None:
                record.peer_stopped_since = None
                self._mark_changed(peer)
            elif notice and (record.peer_stopped_since is None or record.peer_stop_reason != notice.reason):
                self._record_peer_stop(channel, self._clock.get_elapsed_time() - notice.age, notice.reason)

    def save_changes(self) -> None:
        """Write the changed records. They cause a commit only if a fault has begun."""
        if self._needs_sync:
            self._write_records()
        else:
            with self._queues.store.db.defer_sync():
                self._write_records()
        self._needs_sync = False

    def _write_records(self) -> None:
        for peer in sorted(self._changed_peers):
            if peer in self._records:
                self._table.put(peer, self._records[peer])
            else:
                self._table.delete(peer)
        self._changed_peers.clear()

    def _mark_changed(self, peer: str, *, needs_sync: bool = False) -> None:
        self._changed_peers.add(peer)
        self._needs_sync |= needs_sync
        self._save_timer.schedule_no_later_than(self._queues.timers.now() + SAVE_DELAY)

    def _record_contact(self, peer: str, *, is_routine: bool = False) -> None:
        """With `is_routine`, the time is not worth a write of its own."""
        peer_record = self.get_peer_record(peer)
        peer_record.last_contact, peer_record.is_lost = self._clock.get_elapsed_time(), False
        if not is_routine:
            self._mark_changed(peer)

    def _record_unbind(self, channel: Channel, ended_at: int) -> None:
        peer_record = self.get_peer_record(channel.spec.peer)
        self.get_channel_record(channel).is_bound = False
        peer_record.last_contact = max(peer_record.last_contact or 0, ended_at)
        self._mark_changed(channel.spec.peer)

    def _record_peer_stop(self, channel: Channel, stopped_since: int, reason: str) -> None:
        record = self.get_channel_record(channel)
        record.peer_stopped_since, record.peer_stop_reason = stopped_since, reason[:MAX_STOP_TEXT]
        self._mark_changed(channel.spec.peer, needs_sync=True)

    def _accept_bind_stops(self, channel: Channel, bind: Bind) -> None:
        if bind.stops is None:
            self.get_channel_record(channel).peer_stopped_since = None
        else:
            self.accept_peer_stops(channel.spec.peer, bind.stops)

    def _detect_stop_in_text(self, channel: Channel, reason: str) -> None:
        if "stopped" in reason:
            names = {"peer": re.escape(channel.spec.peer), "channel": re.escape(channel.spec.name)}
            for pattern in _STOP_TEXT_PATTERN, _REJECTION_TEXT_PATTERN:
                if match := re.search(pattern.format_map(names), reason):
                    self._record_peer_stop(channel, self._clock.get_elapsed_time(), match[1])

    def _sends_reports(self, peer: str) -> bool:
        """Return whether the reports of `peer` pass through this node, so that it always has messages to send."""
        topology = self._queues.topology
        manager = topology.network.managed_by
        return manager is not None and topology.get_next_hop(manager) != peer

    def _update_blocked_since(self, channel: Channel, *, may_clear: bool = False) -> None:
        record = self.get_channel_record(channel)
        if channel.blocked_subqueues:
            if record.blocked_since is None:
                record.blocked_since = self._clock.get_elapsed_time()
                self._mark_changed(channel.spec.peer)
        elif may_clear and record.blocked_since is not None:
            record.blocked_since = None
            self._mark_changed(channel.spec.peer)

    def _poll_blocked_subqueues(self) -> None:
        channels = [channel for channel in self._initiator.channels.values() if channel.state in _CONNECTED_STATES]
        for channel in channels:
            self._update_blocked_since(channel, may_clear=True)
        if channels:
            self._poll_timer.schedule_after(BLOCKED_POLL_INTERVAL)
