"""One connection to a peer: framing, heartbeats and timeouts."""

import math
from collections.abc import Sequence
from typing import Final, Protocol

from qmgr_channels import wire
from qmgr_channels.dial_target import DialTarget
from qmgr_channels.framing import FrameReader, ProtocolError
from qmgr_channels.input_scheduler import InputBacklog, InputScheduler, Steps
from qmgr_channels.interfaces import PeerTransport
from qmgr_channels.output_buffer import OutputBuffer, OutputBuffers
from qmgr_channels.reasons import ChannelReason, ChannelReasonCode, create_reason
from qmgr_channels.timers import Timer, Timers

#: A connection is closed after this many heartbeat intervals with no input.
MAX_MISSED_HEARTBEATS: Final = 3
#: Seconds from dialling or accepting until the peer's bind, including the TLS handshake.
HANDSHAKE_TIMEOUT: Final = 20.0
#: The first bytes of a TLS handshake and of a TLS alert. As a frame length, either would far exceed the limit.
_TLS_RECORD_PREFIXES: Final = (b"\x16\x03", b"\x15\x03")


class ConnectionOwner(Protocol):
    """The receiver of a connection's events: a channel, a ping, or the initiator until the bind arrives."""

    def on_connected(self, connection: "PeerConnection") -> None:
        """Start the protocol on a transport that has just connected."""

    def on_message(self, connection: "PeerConnection", message: wire.Input) -> None:
        """Handle a decoded message. Raising `ProtocolError` closes the connection."""

    def on_connection_lost(self, connection: "PeerConnection", reason: ChannelReason) -> None:
        """Handle the end of the connection. It is not called after the owner's own `close`."""


class PeerConnection:
    """A sans-I/O connection to a peer.

    The driver calls `handle_connect`, `receive_data` and `handle_disconnect`. The owner calls the other methods.
    """

    def __init__(
        self,
        owner: ConnectionOwner,
        timers: Timers,
        output_buffers: OutputBuffers,
        input_scheduler: InputScheduler,
        timeout: float = HANDSHAKE_TIMEOUT,
        target: DialTarget | None = None,
    ) -> None:
        self.owner = owner
        self.transport: PeerTransport | None = None
        #: What an outgoing connection dials.
        self.target = target
        self.input_backlog = InputBacklog(input_scheduler)
        self.closed = False
        self.has_received_data = False
        #: Seconds that the peer has to send its bind, or to reply to a ping.
        self.timeout = timeout
        #: None until the handshake is complete.
        self.heartbeat_interval: float | None = None
        self._get_time = timers.now
        self._output_buffers = output_buffers
        self._output: OutputBuffer | None = None
        self._reader = FrameReader(wire.MAX_FIRST_FRAME)
        self._last_received_at = self._last_sent_at = self._last_keepalive_at = timers.now()
        self._timer = Timer(timers, self._on_timer)
        self._timer.schedule_after(timeout)

    def handle_connect(self, transport: PeerTransport) -> None:
        """Attach `transport`. It is closed if the owner has already closed this connection."""
        self.transport = transport
        self._output = OutputBuffer(self._output_buffers, transport)
        if self.closed:
            self._output.close()
        else:
            self.owner.on_connected(self)

    def receive_data(self, data: bytes) -> None:
        """Pass each complete message in `data` to the owner, now or in later iterations.

        A protocol error closes the connection.
        """
        self.input_backlog.submit_steps(self._iter_steps(data), len(data))

    def _iter_steps(self, data: bytes) -> Steps:
        if self.closed:
            return
        # Any byte resets the heartbeat timeout, so that a slow link is not mistaken for a broken one.
        self._last_received_at = self._get_time()
        is_first_read = not self.has_received_data
        self.has_received_data = True
        try:
            if is_first_read and data.startswith(_TLS_RECORD_PREFIXES):
                raise ProtocolError(
                    "TLS, but this node's config has insecure = true. Give both nodes the same network file"
                )
            for frame in self._reader.feed(data):
                for index, message in enumerate(wire.group_transfers(wire.decode(frame, self._reader.limit))):
                    # No step begins at a seek, which may have to be committed with the transfer before it.
                    if index and isinstance(message, wire.TransferGroup):
                        yield False
                    if self.closed:
                        return
                    if not isinstance(message, wire.Heartbeat) or message.time or message.stops is not None:
                        self.owner.on_message(self, message)
                    elif message.echo is not None:
                        self.send(wire.Echo(message.echo))
                yield False
                if self.closed:
                    return
        except ProtocolError as error:
            self.send(wire.Close(f"it was sent {error}"[:500]))
            self.abort(create_reason(ChannelReasonCode.PROTOCOL_ERROR, error=str(error)))

    def get_silent_seconds(self) -> float:
        """Return the number of seconds since data was last received."""
        return self._get_time() - self._last_received_at

    def handle_disconnect(self, reason: str) -> None:
        """Report that the transport has ended or could not connect. `reason` is the transport's error text."""
        self.abort(create_reason(ChannelReasonCode.TRANSPORT_FAILED, error=reason))

    def abort(self, reason: ChannelReason) -> None:
        """Close the connection and report `reason` to the owner, unless it is already closed."""
        if not self.closed:
            self.close()
            self.owner.on_connection_lost(self, reason)

    def complete_handshake(self, heartbeat_interval: float) -> None:
        """Allow full-size frames and start the heartbeats. Call it once the peer's bind has been accepted."""
        self.heartbeat_interval = heartbeat_interval
        self._reader.limit = wire.MAX_FRAME
        self._schedule_heartbeat(heartbeat_interval)

    def get_last_input_time(self) -> float:
        """Return when input last arrived, or the current time while input is waiting to be processed."""
        if self.input_backlog.is_backlogged or (self.transport and self.transport.has_deferred_input()):
            return self._get_time()
        return self._last_received_at

    def get_rejection_reason(self, node: str) -> ChannelReason | None:
        """Return why the transport does not authenticate the peer as `node`, or None if it does."""
        error = self.transport.get_rejection_reason(node) if self.transport else None
        return create_reason(ChannelReasonCode.AUTHENTICATION_FAILED, error=error) if error else None

    def send(self, *messages: wire.Message) -> None:
        """Buffer `messages` as one uncompressed frame."""
        self.write(messages, compress=False)

    def write(self, messages: Sequence[wire.Message], *, compress: bool) -> int:
        """Buffer `messages` as one frame, and return its size in bytes."""
        frame = wire.encode_compressed(messages) if compress else wire.encode(messages)
        if self._output:
            self._output.write(frame)
            self._last_sent_at = self._get_time()
        return len(frame)

    def send_keepalive(self) -> None:
        """Send a heartbeat ahead of the buffered output, unless this has sent one in the last half interval.

        Call it repeatedly while a slow commit holds the output back. A heartbeat depends on no commit.
        """
        now, interval = self._get_time(), self.heartbeat_interval
        if self.transport and interval and not self.closed and now - self._last_keepalive_at >= interval / 2:
            self._last_keepalive_at = now
            self.transport.send([wire.encode([wire.Heartbeat()])])

    def close(self, final_message: wire.Message | None = None) -> None:
        """Send `final_message`, if there is one, and close the connection. The owner is not notified."""
        if final_message:
            self.send(final_message)
        self.closed = True
        self._timer.cancel()
        # A partial frame references a whole read buffer, and a closed connection stays until garbage collection.
        self._reader = FrameReader(self._reader.limit)
        if self._output:
            self._output.close()

    def _on_timer(self) -> None:
        now = self._get_time()
        interval = self.heartbeat_interval
        self._last_received_at = self.get_last_input_time()
        if interval is None:
            self.abort(create_reason(ChannelReasonCode.HANDSHAKE_TIMEOUT, timeout=self.timeout))
        elif now >= self._last_received_at + MAX_MISSED_HEARTBEATS * interval:
            reason = create_reason(ChannelReasonCode.HEARTBEAT_TIMEOUT, count=MAX_MISSED_HEARTBEATS, interval=interval)
            # The link may have failed in one direction only.
            self.send(wire.Close(str(reason)))
            self.abort(reason)
        else:
            if now - self._last_sent_at >= interval / 2:
                self.send(wire.Heartbeat())
            self._schedule_heartbeat(interval)

    def _schedule_heartbeat(self, interval: float) -> None:
        # Heartbeats are aligned to multiples of the interval, so that an idle hub wakes once for all its connections.
        next_heartbeat_at = (math.floor(self._get_time() / interval + 0.01) + 1) * interval
        self._timer.schedule_at(min(next_heartbeat_at, self._last_received_at + MAX_MISSED_HEARTBEATS * interval))
