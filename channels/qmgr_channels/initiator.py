"""Owns a node's channels: starts those that are needed, and routes each incoming connection to its channel."""

from collections.abc import Mapping

from msgspec.structs import replace

from qmgr_channels import wire
from qmgr_channels.channel import Channel
from qmgr_channels.connection import PeerConnection
from qmgr_channels.context import ChannelContext
from qmgr_channels.ends import ReceivingEnd, SendingEnd
from qmgr_channels.framing import ProtocolError
from qmgr_channels.reasons import ChannelReason, ChannelReasonCode, create_reason
from qmgr_channels.spec import ChannelSpec
from qmgr_channels.states import State


class Initiator:
    """The channels of one node. It also owns each incoming connection until that has sent its bind."""

    def __init__(self, context: ChannelContext) -> None:
        self.context = context
        #: By channel name.
        self.channels: dict[str, Channel] = {}
        #: By peer name.
        self.sending_ends: dict[str, SendingEnd] = {}
        #: By peer name.
        self.receiving_ends: dict[str, ReceivingEnd] = {}
        self._peer_process_ids: dict[str, int] = {}

    def configure_channels(
        self, specs: Mapping[str, ChannelSpec], stop_texts: Mapping[str, str], slot_limit: int
    ) -> None:
        """Create, replace and remove channels to match `specs`, and allow `slot_limit` active sending ends.

        `stop_texts` maps the name of each channel that an operator has stopped to the stored text of that stop.
        """
        self.context.slots.limit = slot_limit
        self.context.slots.schedule_rebalance()
        previous_channels = dict(self.channels)
        for name, channel in previous_channels.items():
            spec = specs.get(name)
            if spec is None:
                self._remove_channel(channel, create_reason(ChannelReasonCode.DEFINITION_REMOVED))
            elif replace(spec, is_required=False) != replace(channel.spec, is_required=False):
                self._remove_channel(channel, create_reason(ChannelReasonCode.DEFINITION_CHANGED))
        for name, spec in specs.items():
            is_new = name not in self.channels
            channel = self._create_channel(spec, previous_channels.get(name)) if is_new else self.channels[name]
            is_newly_required = spec.is_required and (is_new or not channel.spec.is_required)
            channel.spec = spec
            rejection = channel.connection.get_rejection_reason(spec.peer) if channel.connection else None
            if is_new and name in stop_texts:
                reason = create_reason(ChannelReasonCode.STOPPED_BY_OPERATOR, stored_text=stop_texts[name])
                channel.stop(reason, force=True)
            elif rejection:
                channel.disconnect(rejection)
            elif is_newly_required:
                channel.start(create_reason(ChannelReasonCode.REQUIRED_BY_CONFIG))
            elif channel.state is State.RETRYING:
                channel.start(create_reason(ChannelReasonCode.CONFIG_RELOADED))
            self.wake_sender(spec.peer)

    def set_max_message_size(self, size: int) -> None:
        """Set the limit that binds announce. If it changes, the receiving ends disconnect, so senders bind again."""
        if size != self.context.max_message_size:
            self.context.max_message_size = size
            reason = create_reason(ChannelReasonCode.MAX_MESSAGE_SIZE_CHANGED, node=self.context.node)
            for channel in self.receiving_ends.values():
                channel.disconnect(reason, is_idle_close=True)

    def wake_sender(self, peer: str) -> None:
        """Schedule the sending end to `peer`, if there is one. Call it when its transmission queue has new messages."""
        channel = self.sending_ends.get(peer)
        if channel:
            channel.wake()

    def run_pending_tasks(self) -> None:
        """Run each channel that has been scheduled since the last call. Call it once in every loop iteration."""
        tasks, self.context.pending_tasks = self.context.pending_tasks, {}
        for task in tasks:
            task()

    def announce_time(self) -> None:
        """Send the time, which has just been confirmed, to the peers that are already bound."""
        heartbeat = wire.Heartbeat(time=self.context.host.get_confirmed_time())
        for channel in self.channels.values():
            if channel.connection and channel.peer_bind:
                channel.connection.send(heartbeat)

    def announce_stops(self, peer: str) -> None:
        """Tell `peer`, on each bound connection, which of the channels to and from it are stopped on this node."""
        heartbeat = wire.Heartbeat(stops=self.context.host.list_stops(peer))
        for channel in self.sending_ends.get(peer), self.receiving_ends.get(peer):
            if channel and channel.connection and channel.peer_bind:
                channel.connection.send(heartbeat)

    def accept_connection(self) -> PeerConnection:
        """Return a connection for a socket that the node's listener has accepted."""
        return PeerConnection(self, self.context.timers, self.context.output_buffers, self.context.input_scheduler)

    def shut_down(self) -> None:
        """Stop every channel at once, and send each connected peer a close frame."""
        for channel in self.channels.values():
            channel.stop(create_reason(ChannelReasonCode.SHUTTING_DOWN, node=self.context.node), force=True)

    # Called by incoming connections: see `ConnectionOwner`.

    def on_connected(self, connection: PeerConnection) -> None:
        """Wait for the client's bind."""

    def on_message(self, connection: PeerConnection, message: wire.Input) -> None:
        if isinstance(message, wire.Close):
            connection.abort(create_reason(ChannelReasonCode.CLOSED_BEFORE_BIND, peer_text=message.reason))
            return
        if not isinstance(message, wire.Bind):
            raise ProtocolError(f"{type(message).__name__} where Bind was expected")
        rejection = connection.get_rejection_reason(message.node) or self._route_connection(connection, message)
        if rejection:
            is_stopped = rejection.code is ChannelReasonCode.CHANNEL_STOPPED
            stops = self.context.host.list_stops(message.node) if is_stopped else None
            connection.close(wire.Close(str(rejection)[: wire.MAX_CLOSE_TEXT], stops=stops))
            # A stop is already reported, and binds to hundreds of stopped channels would displace other rejections.
            if not is_stopped:
                self.context.host.record_rejection(message.node, str(rejection))

    def on_connection_lost(self, connection: PeerConnection, reason: ChannelReason) -> None:
        # A client that sent nothing is a port check or a cancelled attempt, which is not a rejection.
        if connection.transport and connection.has_received_data:
            self.context.host.record_rejection(connection.transport.remote, str(reason))

    def _route_connection(self, connection: PeerConnection, bind: wire.Bind) -> ChannelReason | None:
        """Pass `connection` to the channel that `bind` names, or return the reason to reject it."""
        names = {"node": self.context.node, "peer": bind.node, "channel": bind.channel}
        if bind.to != self.context.node:
            return create_reason(ChannelReasonCode.WRONG_NODE, expected_node=bind.to, **names)
        channel = self.channels.get(bind.channel)
        expected_channel = (self.receiving_ends if bind.type.is_sending else self.sending_ends).get(bind.node)
        if channel:
            rejection = self.context.find_bind_mismatch(channel.spec, bind) or channel.accept_connection(
                connection, bind
            )
        elif expected_channel:
            code = ChannelReasonCode.CHANNEL_NAME_MISMATCH
            rejection = create_reason(code, expected_channel=expected_channel.spec.name, **names)
        else:
            rejection = create_reason(ChannelReasonCode.UNKNOWN_CHANNEL, **names)
        affected_channel = channel if channel and channel.spec.peer == bind.node else expected_channel
        if rejection is None and not bind.ping:
            self._detect_peer_restart(bind)
        elif rejection and affected_channel:
            affected_channel.record_rejection(rejection)
        return rejection

    def _detect_peer_restart(self, bind: wire.Bind) -> None:
        """If the peer's process is new, check whether it was restored, and skip the remaining backoff to it."""
        if self._peer_process_ids.get(bind.node) == bind.process:
            return
        self._peer_process_ids[bind.node] = bind.process
        channel = self.sending_ends.get(bind.node)
        if channel:
            channel.request_restore_check()
            if channel.state is State.RETRYING:
                channel.start(create_reason(ChannelReasonCode.PEER_STARTED, peer=bind.node))

    def _create_channel(self, spec: ChannelSpec, predecessor: Channel | None) -> Channel:
        channel: Channel
        if spec.type.is_sending:
            channel = self.sending_ends[spec.peer] = SendingEnd(spec, self.context)
        else:
            channel = self.receiving_ends[spec.peer] = ReceivingEnd(spec, self.context)
        if predecessor:
            channel.stats = predecessor.stats
            channel.transitions = predecessor.transitions
            channel.last_bound_at = predecessor.last_bound_at
        self.channels[spec.name] = channel
        return channel

    def _remove_channel(self, channel: Channel, reason: ChannelReason) -> None:
        channel.stop(reason, force=True)
        del self.channels[channel.spec.name]
        del (self.sending_ends if channel.spec.type.is_sending else self.receiving_ends)[channel.spec.peer]
