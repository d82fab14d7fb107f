"""Connects the channel library to the broker: to its queues, its persisted stop reasons and its log."""

import logging
from collections.abc import Callable
from typing import Final

from qmgr.broker.channel_history import ChannelHistory
from qmgr.broker.clock_monitor import ClockMonitor
from qmgr.broker.log import Log
from qmgr.queues.expiry import ExpiryTask
from qmgr.queues.inbound import InboundStores
from qmgr.queues.registry import QueueRegistry
from qmgr.store.key_value import KeyValueTable
from qmgr_channels.channel import Channel
from qmgr_channels.connection import PeerConnection
from qmgr_channels.context import ChannelContext, Transition
from qmgr_channels.initiator import Initiator
from qmgr_channels.interfaces import Inbound, Outbound
from qmgr_channels.output_buffer import OutputBuffers
from qmgr_channels.reasons import ChannelReason, ChannelReasonCode, create_reason
from qmgr_channels.states import State
from qmgr_channels.wire import Bind, StopNotice, TimeInterval

#: The log level of each stable state. Transient states are not logged, but `qmgr channel show` lists them.
_LOG_LEVELS: Final = {
    State.RUNNING: logging.INFO,
    State.INACTIVE: logging.INFO,
    State.STOPPED: logging.INFO,
    State.PAUSED: logging.WARNING,
    State.RETRYING: logging.WARNING,
}
#: The maximum number of peers whose latest rejection is kept for `status`.
MAX_RECENT_REJECTIONS: Final = 10

#: Starts to open a connection, given the peer's name and address.
Dialer = Callable[[PeerConnection, str, str], None]


class Channels:
    """A node's channels. Implements `qmgr_channels.context.Host`, which documents the callbacks."""

    def __init__(
        self,
        queues: QueueRegistry,
        inbound_stores: InboundStores,
        output_buffers: OutputBuffers,
        log: Log,
        expiry: ExpiryTask,
        dial: Dialer,
    ) -> None:
        self._queues = queues
        self._inbound_stores = inbound_stores
        self._log = log
        store = queues.store
        self._dial = dial
        channel_context = ChannelContext(
            queues.node, store.meta.run_id, self, queues.timers, output_buffers, store.environment.random
        )
        self.initiator = Initiator(channel_context)
        self.history = ChannelHistory(queues, self.initiator)
        #: The peers with which a channel has been stopped during this run.
        self._peers_with_stops: set[str] = set()
        self.clock_monitor = ClockMonitor(queues, expiry, log, self.initiator.announce_time)
        #: By channel name: the reason of each stop by an operator, which survives a restart.
        self._stop_reasons = KeyValueTable(store.db, "stopped", str)
        #: By remote name or address: the monotonic time and the reason of the latest rejected connection.
        self.recent_rejections: dict[str, tuple[float, str]] = {}

    def apply_config(self) -> None:
        """Create, update and remove channels to match the queue registry's topology."""
        queues = self._queues
        self.initiator.set_max_message_size(queues.config.max_message_size)
        self.initiator.configure_channels(
            queues.topology.channels, self._stop_reasons.read_all(), queues.config.max_active_channels
        )
        self.history.apply_config()

    def start_channel(self, channel: Channel, operator: str) -> None:
        """Start `channel` on behalf of `operator`, and delete its persisted stop reason."""
        self._stop_reasons.delete(channel.spec.name)
        channel.restart(create_reason(ChannelReasonCode.STARTED_BY_OPERATOR, operator=operator))
        self._announce_stops(channel)

    def stop_channel(self, channel: Channel, reason: str, *, force: bool) -> None:
        """Stop `channel` until `start_channel`, also across restarts. `force` does not wait for transfers in flight."""
        self._stop_reasons.put(channel.spec.name, reason)
        channel.stop(create_reason(ChannelReasonCode.STOPPED_BY_OPERATOR, stored_text=reason), force=force)
        self.history.record_stop(channel)
        self.history.save_changes()
        self._announce_stops(channel)

    def get_outbound(self, peer: str) -> Outbound:
        return self._queues.get_transmission_queue(peer)

    def get_inbound(self, peer: str) -> Inbound:
        return self._inbound_stores.get_peer_store(peer)

    def dial_peer(self, connection: PeerConnection, peer: str, address: str) -> None:
        self._dial(connection, peer, address)

    def record_transition(self, channel: str, transition: Transition) -> None:
        _, state, reason = transition
        end = self.initiator.channels[channel]
        self.history.record_transition(end)
        if state is State.RUNNING:
            self.recent_rejections.pop(end.spec.peer, None)
        elif end.reason_code is ChannelReasonCode.RETRY_LIMIT_REACHED:
            self._announce_stops(end)
        if state in _LOG_LEVELS:
            subject = f"{channel} {state}"
            self._log.log_rate_limited(
                "channel", subject, _LOG_LEVELS[state], channel=channel, state=state, reason=reason
            )

    def record_rejection(self, remote: str, reason: str) -> None:
        self._log.log_rate_limited("caller refused", remote, caller=remote, reason=reason)
        self.recent_rejections.pop(remote, None)
        self.recent_rejections[remote] = self._queues.timers.now(), reason
        if len(self.recent_rejections) > MAX_RECENT_REJECTIONS:
            del self.recent_rejections[next(iter(self.recent_rejections))]

    def record_bind(self, channel: str, bind: Bind) -> None:
        self.history.record_bind(self.initiator.channels[channel], bind)
        if bind.node in self._peers_with_stops:
            # A stop or a start may have followed this node's bind.
            self.initiator.announce_stops(bind.node)

    def record_stopped_bind(self, channel: str, bind: Bind) -> None:
        self.history.record_stopped_bind(self.initiator.channels[channel], bind)

    def record_disconnect(self, channel: str, reason: ChannelReason, *, is_idle_close: bool) -> None:
        self.history.record_disconnect(self.initiator.channels[channel], reason, is_idle_close=is_idle_close)

    def list_stops(self, peer: str) -> list[StopNotice]:
        return self.history.list_stops(peer)

    def accept_peer_stops(self, peer: str, notices: list[StopNotice]) -> None:
        self.history.accept_peer_stops(peer, notices)

    def get_confirmed_time(self) -> TimeInterval | None:
        return self._queues.store.clock.get_confirmed_time()

    def accept_peer_time(self, peer: str, sent_time: TimeInterval, max_delay: float) -> None:
        self.clock_monitor.accept_peer_time(peer, sent_time, max_delay)

    def _announce_stops(self, channel: Channel) -> None:
        self._peers_with_stops.add(channel.spec.peer)
        self.initiator.announce_stops(channel.spec.peer)
