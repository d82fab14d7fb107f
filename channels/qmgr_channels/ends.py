"""The sending end and the receiving end of a channel. The four channel types differ only in which end dials."""

import math
from typing import Final

from qmgr_channels import wire
from qmgr_channels.channel import Channel
from qmgr_channels.connection import PeerConnection
from qmgr_channels.context import ChannelContext
from qmgr_channels.envelope import SubqueueKey
from qmgr_channels.framing import ProtocolError
from qmgr_channels.reasons import ChannelReason, ChannelReasonCode
from qmgr_channels.receiver import Receiver
from qmgr_channels.sender import Sender
from qmgr_channels.spec import ChannelSpec, ChannelType
from qmgr_channels.states import Event, State
from qmgr_channels.timers import Timer

#: An idle channel that has sent messages binds again after this multiple of `disconnect_after`, to detect whether
#: its peer was restored.
RESTORE_CHECK_FACTOR: Final = 3


class SendingEnd(Channel):
    """A sender or server: it transfers a transmission queue to the peer, while it holds an active-channel slot."""

    def __init__(self, spec: ChannelSpec, context: ChannelContext) -> None:
        super().__init__(spec, context)
        self.queue = context.host.get_outbound(spec.peer)
        self._sender: Sender | None = None
        self._peer_resume: wire.Resume | None = None
        self._is_idle_close = False
        self._wake_timer = Timer(context.timers, self.wake)
        self._restore_check_timer = Timer(context.timers, self.request_restore_check)
        #: The peer may have been restored since it last reported its positions.
        self._needs_restore_check = True

    @property
    def blocked_subqueues(self) -> dict[SubqueueKey, str]:
        return self._sender.blocked_subqueues if self._sender else {}

    def has_work(self) -> bool:
        """Return whether the channel needs a connection, for pending messages or for a restore check."""
        return self.queue.has_work() or (self._needs_restore_check and self.queue.has_sent_messages())

    def request_restore_check(self) -> None:
        """Bind soon, even with nothing to send, if the peer could lack messages that it was sent."""
        self._needs_restore_check = self._sender is None
        self.wake()

    def wake(self) -> None:
        """Schedule this end to run in the current loop iteration."""
        self.context.pending_tasks[self._send_pending] = None

    def on_slot_granted(self) -> None:
        super().on_slot_granted()
        self._start_sender_if_ready()

    def yield_slot(self, *, even_if_busy: bool) -> bool:
        """See `SlotUser.yield_slot`."""
        # A paused channel also gets a full time slice, or two of them would swap a slot as fast as they can connect.
        if self.state in (State.RUNNING, State.PAUSED) and (even_if_busy or not self.has_work()):
            self._close_gracefully(self._create_reason(ChannelReasonCode.SLOT_YIELDED), is_idle_close=True)
        return self.state is State.STOPPING

    def _request_slot(self) -> None:
        self.context.slots.request_slot(self)

    def _on_bound(self, connection: PeerConnection) -> None:
        """Wait for the receiving end's `Resume`."""

    def _on_bound_message(self, connection: PeerConnection, message: wire.Input) -> None:
        if isinstance(message, wire.Confirm) and self._sender:
            self._sender.handle_confirm(message, self.context.timers.now())
            self.attempts = 0
            self.wake()
        elif isinstance(message, wire.Resume) and not self._sender:
            self._peer_resume = message
            self._start_sender_if_ready()
        elif isinstance(message, wire.Quiesce) and self._sender:
            if self.state is not State.STOPPING:
                self._close_gracefully(self._create_reason(ChannelReasonCode.CLOSE_REQUESTED, peer_text=message.reason))
        else:
            raise ProtocolError(f"{type(message).__name__} to a sending end that is {self.state}")

    def _start_sender_if_ready(self) -> None:
        if self.state is State.BINDING and self._peer_resume and self.connection and self.peer_bind:
            self._sender = Sender(
                self.connection,
                self.queue,
                self.spec.settings,
                self.stats,
                self.context.load,
                self.context.timers.now(),
            )
            self._sender.resume_subqueues(self._peer_resume, self.peer_bind)
            self._needs_restore_check = False
            self._restore_check_timer.cancel()
            self._enter_running_state()
            self.context.slots.schedule_rebalance()
            self.wake()

    def _close_gracefully(self, reason: ChannelReason, *, is_idle_close: bool = False) -> None:
        assert self._sender
        self._is_idle_close = is_idle_close
        self._apply_event(Event.CLOSE, reason)
        self._sender.start_draining(finish_partial_entries=not is_idle_close)
        self.wake()

    def _send_pending(self) -> None:
        sender = self._sender
        if sender is None:
            self._start_if_needed()
            return
        now = self.context.timers.now()
        self._wake_timer.schedule_no_later_than(sender.send_pending(now))
        blocked_subqueues = sender.blocked_subqueues
        if self.state is State.STOPPING:
            if not sender.is_busy:
                self.disconnect(self._reason, is_idle_close=self._is_idle_close)
        elif blocked_subqueues and not sender.is_busy:
            distinct_texts = list(dict.fromkeys(blocked_subqueues.values()))
            reason = self._create_reason(ChannelReasonCode.SUBQUEUES_BLOCKED, peer_text="; ".join(distinct_texts[:3]))
            if self.state is State.RUNNING:
                self._apply_event(Event.ALL_SUBQUEUES_BLOCKED, reason)
            self._reason = reason
        else:
            if self.state is State.PAUSED:
                self._apply_event(Event.SUBQUEUE_UNBLOCKED, self._create_reason(ChannelReasonCode.CONNECTED))
            if not sender.is_busy:
                self._disconnect_if_idle(sender, now)

    def _start_if_needed(self) -> None:
        if self.state is State.INACTIVE and self.has_work():
            code = ChannelReasonCode.MESSAGES_PENDING if self.queue.has_work() else ChannelReasonCode.RESTORE_CHECK
            self.start(self._create_reason(code))
        elif self.state is State.STARTING:
            self.context.slots.schedule_rebalance()

    def _disconnect_if_idle(self, sender: Sender, now: float) -> None:
        idle_timeout = self.spec.settings.disconnect_after
        # A disconnected requester cannot learn that messages are pending, so its connection stays open.
        if self.peer_bind and self.peer_bind.type is not ChannelType.REQUESTER and idle_timeout < math.inf:
            deadline = sender.last_sent_at + idle_timeout
            if now >= deadline:
                self.disconnect(
                    self._create_reason(ChannelReasonCode.IDLE, idle_timeout=idle_timeout), is_idle_close=True
                )
            else:
                self._wake_timer.schedule_no_later_than(deadline)

    def _on_disconnected(self) -> None:
        self._sender = self._peer_resume = None
        self._wake_timer.cancel()
        self.queue.handle_disconnect()
        self.context.slots.release_slot(self)
        if self.state is State.INACTIVE and self.spec.addresses:
            self._restore_check_timer.schedule_after(RESTORE_CHECK_FACTOR * self.spec.settings.disconnect_after)
            self.wake()


class ReceivingEnd(Channel):
    """A receiver or requester: it stores and confirms the peer's transfers. It needs no slot."""

    def __init__(self, spec: ChannelSpec, context: ChannelContext) -> None:
        super().__init__(spec, context)
        self._store = context.host.get_inbound(spec.peer)
        self._receiver: Receiver | None = None

    @property
    def blocked_subqueues(self) -> dict[SubqueueKey, str]:
        return self._receiver.blocked_subqueues if self._receiver else {}

    def _request_slot(self) -> None:
        self.on_slot_granted()

    def _on_bound(self, connection: PeerConnection) -> None:
        connection.send(self._store.create_resume())
        if self.state is State.REQUESTING:
            self.failing_since = None
            self._reason = self._create_reason(ChannelReasonCode.AWAITING_PEER_SLOT)

    def _on_bound_message(self, connection: PeerConnection, message: wire.Input) -> None:
        if self._receiver and isinstance(message, (wire.TransferGroup, wire.Mark, wire.Seek, wire.Probe)):
            self._receiver.handle_message(message)
            self.attempts = 0
            self.context.pending_tasks[self._send_confirm] = None
        elif isinstance(message, wire.Ready) and not self._receiver:
            self._store.check_lost_commits(message.lost_commits)
            self._receiver = Receiver(connection, self._store, self.stats)
            self._enter_running_state()
        else:
            raise ProtocolError(f"{type(message).__name__} to a receiving end that is {self.state}")

    def _send_confirm(self) -> None:
        if self._receiver:
            self._receiver.send_confirm()

    def _close_gracefully(self, reason: ChannelReason) -> None:
        assert self.connection
        self._apply_event(Event.CLOSE, reason)
        self.connection.send(wire.Quiesce(str(reason)))

    def _on_disconnected(self) -> None:
        self._receiver = None
