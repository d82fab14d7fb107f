"""The lifecycle of one end of a channel: connect, bind, disconnect and retry. `ends` adds sending and receiving."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Final

from qmgr_channels import wire
from qmgr_channels.connection import HANDSHAKE_TIMEOUT, PeerConnection
from qmgr_channels.context import ChannelContext, Transition
from qmgr_channels.dialer import ChannelDialer
from qmgr_channels.envelope import SubqueueKey
from qmgr_channels.framing import ProtocolError
from qmgr_channels.reasons import ChannelReason, ChannelReasonCode, create_reason
from qmgr_channels.spec import ChannelSpec, ChannelType
from qmgr_channels.states import TRANSITIONS, Event, State
from qmgr_channels.stats import ChannelStats
from qmgr_channels.timers import Timer

MAX_TRANSITION_HISTORY: Final = 40
#: A connection that runs for this many seconds counts as a success, and resets the backoff.
STABLE_CONNECTION_TIME: Final = 1.0
#: The assumed upper bound, in seconds, of a heartbeat's delay behind transfers on a slow link.
MAX_HEARTBEAT_DELAY: Final = 600.0
#: For a peer that can fail over, the backoff is at most this many seconds, or this fraction of the outage so far.
FAILOVER_BACKOFF: Final = 2.0
FAILOVER_BACKOFF_FRACTION: Final = 0.05
DISCONNECTED_STATES: Final = (State.INACTIVE, State.RETRYING, State.STOPPED)


class Channel(ABC):
    """The state machine that both ends share. Every state change goes through `states.TRANSITIONS`."""

    def __init__(self, spec: ChannelSpec, context: ChannelContext) -> None:
        self.spec = spec
        self.context = context
        self.state = State.INACTIVE
        initial_code = ChannelReasonCode.NOT_NEEDED if spec.addresses else ChannelReasonCode.AWAITING_PEER
        self._reason = self._create_reason(initial_code)
        self.state_entered_at = context.timers.now()
        #: When the current series of failed attempts began.
        self.failing_since: float | None = None
        self._last_failure: ChannelReason | None = None
        self.last_bound_at: float | None = None
        self._stable_at = math.inf
        self.attempts = 0
        self.transitions: deque[Transition] = deque(maxlen=MAX_TRANSITION_HISTORY)
        self.stats = ChannelStats()
        self.connection: PeerConnection | None = None
        self.peer_bind: wire.Bind | None = None
        #: Set from `stop` until `restart`. The channel does not connect in that time.
        self.stop_reason: ChannelReason | None = None
        #: The callback for each outstanding echo number. It gets None on success, and otherwise an error text.
        self.echo_callbacks: dict[int, Callable[[str | None], None]] = {}
        #: Runs until the next retry, or for the timeout of a requester's wait for the callback.
        self.timer = Timer(context.timers, self._on_timer)
        self.dialer = ChannelDialer(spec, context, self._on_peer_moved)
        self._displaced_process_ids: deque[int] = deque(maxlen=8)

    @property
    def reason(self) -> str:
        """The text that explains the current state."""
        return str(self._reason)

    @property
    def reason_code(self) -> ChannelReasonCode:
        """The code of `reason`. During a retry, it is the code of the last failure."""
        return (self._reason.last_failure or self._reason).code

    @property
    @abstractmethod
    def blocked_subqueues(self) -> dict[SubqueueKey, str]:
        """The subqueues that the receiver has blocked, each with the receiver's reason."""

    @abstractmethod
    def _request_slot(self) -> None:
        """Arrange for `on_slot_granted` to be called, now or later."""

    @abstractmethod
    def _on_bound(self, connection: PeerConnection) -> None:
        """Continue after the ends have exchanged binds."""

    @abstractmethod
    def _on_bound_message(self, connection: PeerConnection, message: wire.Input) -> None:
        """Handle a message that follows the bind. Raises `ProtocolError` if it is unexpected."""

    @abstractmethod
    def _close_gracefully(self, reason: ChannelReason) -> None:
        """Disconnect once the batches in flight are confirmed."""

    @abstractmethod
    def _on_disconnected(self) -> None:
        """Discard the state of the connection that has ended."""

    # Called by the initiator and by operators' requests.

    def start(self, reason: ChannelReason) -> None:
        """Dial now, if this end has an address and is inactive or waiting to retry."""
        if self.spec.addresses and self.state in (State.INACTIVE, State.RETRYING):
            self._begin_attempt(Event.NEEDED if self.state is State.INACTIVE else Event.RETRY_DUE, reason)

    def stop(self, reason: ChannelReason, *, force: bool) -> None:
        """Stop the channel until `restart`. Unless `force` is set, the batches in flight are finished first."""
        self.stop_reason = reason
        if self.state in (State.INACTIVE, State.RETRYING):
            self.timer.cancel()
            self._apply_event(Event.STOP, reason)
        elif self.state is State.STOPPED:
            self._reason = reason
        elif force or self.state not in (State.RUNNING, State.PAUSED, State.STOPPING):
            self.disconnect(reason)
        elif self.state is not State.STOPPING:
            self._close_gracefully(reason)

    def restart(self, reason: ChannelReason) -> None:
        """Cancel any stop, reset the backoff, and start."""
        was_stopping = self.state is State.STOPPING and self.stop_reason is not None
        self.stop_reason = None
        if was_stopping:
            self.disconnect(reason, is_idle_close=True)
        self.attempts = 0
        if self.state is State.STOPPED:
            self.failing_since = None
            inactive_reason = reason if self.spec.addresses else self._create_reason(ChannelReasonCode.AWAITING_PEER)
            self._apply_event(Event.START, inactive_reason)
        self.start(reason)

    def disconnect(self, reason: ChannelReason, *, is_idle_close: bool = False, notify_peer: bool = True) -> None:
        """Close the connection now, and become inactive, retrying or stopped.

        `is_idle_close` marks a close that is not a failure, so it resets the backoff. With `notify_peer`, the peer
        gets `reason` in a close frame.
        """
        if self.state in DISCONNECTED_STATES:
            return
        if self.state is not State.STOPPING:
            self._apply_event(Event.CLOSE, reason)
        self.context.host.record_disconnect(self.spec.name, reason, is_idle_close=is_idle_close)
        now = self.context.timers.now()
        retry_limit = self.spec.settings.retry_limit
        if is_idle_close or now >= self._stable_at:
            self.attempts = 0
        self._close_connection(wire.Close(str(reason)[: wire.MAX_CLOSE_TEXT], is_idle_close) if notify_peer else None)
        self.timer.cancel()
        if self.stop_reason is not None:
            self._apply_event(Event.STOP, self.stop_reason)
        elif not self.spec.addresses or (is_idle_close and self.spec.type.is_sending):
            self.failing_since = None
            self._apply_event(Event.CLOSED, reason)
        elif not is_idle_close and retry_limit is not None and self.attempts >= retry_limit:
            limit_reason = create_reason(ChannelReasonCode.RETRY_LIMIT_REACHED, retry_limit=retry_limit, cause=reason)
            self._apply_event(Event.STOP, limit_reason)
        else:
            self._schedule_retry(reason, now)
        self._on_disconnected()

    def accept_connection(self, connection: PeerConnection, bind: wire.Bind) -> ChannelReason | None:
        """Take over an authenticated peer's incoming connection, or return the reason to reject it."""
        if self.stop_reason is not None or self.state is State.STOPPED:
            if not bind.ping:
                self.context.host.record_stopped_bind(self.spec.name, bind)
            return create_reason(
                ChannelReasonCode.CHANNEL_STOPPED,
                channel=self.spec.name,
                node=self.context.node,
                cause=self.stop_reason or self._reason,
            )
        if bind.ping:
            connection.close(self.context.create_bind(self.spec))
            return None
        if self.peer_bind and self.peer_bind.process != bind.process:
            if bind.process in self._displaced_process_ids:
                return self._create_reason(ChannelReasonCode.DUPLICATE_NODE)
            self._displaced_process_ids.append(self.peer_bind.process)
        if self.spec.type is ChannelType.SENDER:
            connection.close(wire.CallBack())
            if self.peer_bind:
                self.disconnect(self._create_reason(ChannelReasonCode.RECONNECT_REQUESTED), is_idle_close=True)
            self.start(self._create_reason(ChannelReasonCode.CALLBACK_REQUESTED))
            return None
        address = connection.transport.remote if connection.transport else "an unknown address"
        reason = self._create_reason(ChannelReasonCode.PEER_CONNECTED, address=address)
        if self.state is State.REQUESTING:
            self._close_connection(None)
            self.timer.cancel()
            self._apply_event(Event.PEER_CONNECTED, reason)
            self.connection = connection
        else:
            self.disconnect(self._create_reason(ChannelReasonCode.REPLACED), is_idle_close=True)
            self.connection = connection
            self._begin_attempt(Event.PEER_CONNECTED, reason)
        connection.owner = self
        connection.send(self.context.create_bind(self.spec))
        self._complete_bind(connection, bind)
        return None

    def record_rejection(self, cause: ChannelReason) -> None:
        """Report, as the reason of an inactive channel, that its peer's bind was rejected for `cause`."""
        if self.state is State.INACTIVE:
            self._reason = self._create_reason(ChannelReasonCode.PEER_REJECTED, cause=cause)

    def on_slot_granted(self) -> None:
        """Continue on the peer's incoming connection if there is one, and otherwise dial."""
        if self.connection:
            self._apply_event(Event.SLOT_GRANTED, self._create_reason(ChannelReasonCode.EXCHANGING_POSITIONS))
        else:
            self.dialer.begin_attempt()
            self._apply_event(Event.SLOT_GRANTED, self._create_step_reason(ChannelReasonCode.CONNECTING))
            self.connection = self.dialer.dial_address(self)

    # Called by the connection: see `ConnectionOwner`.

    def on_connected(self, connection: PeerConnection) -> None:
        rejection = connection.get_rejection_reason(self.spec.peer)
        if rejection:
            self._handle_failure(rejection)
            return
        connection.send(self.context.create_bind(self.spec))
        if self.state is State.REQUESTING:
            self._reason = self._create_step_reason(ChannelReasonCode.AWAITING_BIND)
        elif self.spec.type is ChannelType.REQUESTER:
            self._apply_event(Event.REQUESTED, self._create_step_reason(ChannelReasonCode.AWAITING_BIND))

    def on_message(self, connection: PeerConnection, message: wire.Input) -> None:
        if isinstance(message, (wire.Close, wire.Heartbeat)) and message.stops is not None:
            self.context.host.accept_peer_stops(self.spec.peer, message.stops)
        if isinstance(message, wire.Close):
            code = ChannelReasonCode.CLOSED_BY_PEER if self.peer_bind else ChannelReasonCode.REJECTED_BY_PEER
            self._handle_failure(
                self._create_reason(code, peer_text=message.reason), is_idle_close=message.is_idle, notify_peer=False
            )
        elif self.peer_bind is None:
            self._on_bind_reply(connection, message)
        elif isinstance(message, wire.Heartbeat):
            if message.time:
                self.context.host.accept_peer_time(self.spec.peer, message.time, MAX_HEARTBEAT_DELAY)
        elif isinstance(message, wire.Echo):
            callback = self.echo_callbacks.pop(message.number, None)
            if callback:
                callback(None)
        else:
            self._on_bound_message(connection, message)

    def on_connection_lost(self, connection: PeerConnection, reason: ChannelReason) -> None:
        self._handle_failure(reason, notify_peer=False)

    def _handle_failure(self, reason: ChannelReason, *, is_idle_close: bool = False, notify_peer: bool = True) -> None:
        """Dial the next address if the connection was never bound and one remains. Otherwise disconnect."""
        final_reason = reason if self.peer_bind else self.dialer.skip_address(reason)
        if final_reason:
            self.disconnect(final_reason, is_idle_close=is_idle_close, notify_peer=notify_peer)
        else:
            self._redial(wire.Close(str(reason)[: wire.MAX_CLOSE_TEXT]) if notify_peer else None)

    def _on_peer_moved(self, reason: ChannelReason) -> None:
        if self.peer_bind:
            self.disconnect(reason)
            self.start(reason)
        else:
            self._redial(None)

    def _redial(self, final_message: wire.Message | None) -> None:
        self._close_connection(final_message)
        self._reason = self._create_step_reason(ChannelReasonCode.CONNECTING)
        self.connection = self.dialer.dial_address(self)

    def _on_bind_reply(self, connection: PeerConnection, message: wire.Input) -> None:
        if isinstance(message, wire.CallBack) and self.state is State.REQUESTING:
            self._close_connection(None)
            self._reason = self._create_step_reason(ChannelReasonCode.AWAITING_CALLBACK)
            self.timer.schedule_after(self.context.get_handshake_timeout(self.spec))
            return
        if not isinstance(message, wire.Bind):
            raise ProtocolError(f"{type(message).__name__} where Bind was expected")
        mismatch = self.context.find_bind_mismatch(self.spec, message)
        if mismatch:
            self._handle_failure(mismatch)
        else:
            self._complete_bind(connection, message)

    def _complete_bind(self, connection: PeerConnection, bind: wire.Bind) -> None:
        if bind.time:
            self.context.host.accept_peer_time(self.spec.peer, bind.time, HANDSHAKE_TIMEOUT)
        self.peer_bind = bind
        connection.complete_handshake(min(bind.heartbeat, self.spec.settings.heartbeat))
        self.dialer.monitor_peer(bind)
        self.context.host.record_bind(self.spec.name, bind)
        self._on_bound(connection)

    # State transitions.

    def _begin_attempt(self, event: Event, reason: ChannelReason) -> None:
        self.timer.cancel()
        self._apply_event(event, reason)
        self._apply_event(Event.PREPARED, self._create_step_reason(ChannelReasonCode.AWAITING_SLOT))
        self._request_slot()

    def _enter_running_state(self) -> None:
        self.last_bound_at = self.context.timers.now()
        self._stable_at = self.last_bound_at + STABLE_CONNECTION_TIME
        self.failing_since = None
        self._apply_event(Event.BOUND, self._create_reason(ChannelReasonCode.CONNECTED))

    def _create_reason(self, code: ChannelReasonCode, **parameters: object) -> ChannelReason:
        return create_reason(code, peer=self.spec.peer, **parameters)

    def _create_step_reason(self, code: ChannelReasonCode) -> ChannelReason:
        """Return the reason for a step of an attempt, together with the previous attempt's failure.

        An attempt at an unresponsive address can last as long as the backoff, and must not hide that failure.
        """
        reason = self._create_reason(code, address=self.dialer.address)
        return reason if self.failing_since is None else replace(reason, last_failure=self._last_failure)

    def _schedule_retry(self, reason: ChannelReason, now: float) -> None:
        settings = self.spec.settings
        self.attempts += 1
        if self.failing_since is None:
            self.failing_since = now
        self._last_failure = reason
        self.stats.retries += 1
        backoff = min(settings.retry_min * 2.0 ** min(self.attempts - 1, 40), settings.retry_max)
        # With retry_limit, the backoff determines how long the channel keeps trying, so it is not shortened.
        if self.spec.can_fail_over and settings.retry_limit is None:
            outage = now - self.failing_since
            backoff = min(backoff, max(FAILOVER_BACKOFF, FAILOVER_BACKOFF_FRACTION * outage, settings.retry_min))
        self.timer.schedule_after(backoff * self.context.random.uniform(0.5, 1.0))
        self._apply_event(Event.RETRY, reason)

    def _on_timer(self) -> None:
        if self.state is State.REQUESTING:
            self.disconnect(self._create_reason(ChannelReasonCode.CALLBACK_TIMEOUT))
        else:
            self.start(create_reason(ChannelReasonCode.RETRY_DUE, attempt=self.attempts + 1))

    def _close_connection(self, final_message: wire.Message | None) -> None:
        if self.connection:
            self.connection.close(final_message)
        self.connection = self.peer_bind = None
        self.dialer.forget_connection()
        self._stable_at = math.inf
        while self.echo_callbacks:
            _, callback = self.echo_callbacks.popitem()
            callback(f"the connection ended: {self._reason}")

    def _apply_event(self, event: Event, reason: ChannelReason) -> None:
        self.state = TRANSITIONS[self.state, event]
        self._reason = reason
        self.state_entered_at = self.context.timers.now()
        self.stats.transitions += 1
        transition = Transition(self.state_entered_at, self.state, str(reason))
        self.transitions.append(transition)
        self.context.host.record_transition(self.spec.name, transition)
