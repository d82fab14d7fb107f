"""One AMQP 0-9-1 connection: reads frames, opens and closes channels, and passes the other frames to them."""

from typing import Final

from pamqp.base import Frame as Method
from pamqp.commands import Channel, Connection

from qmgr.errors import QmgrError, QuotaExceeded
from qmgr.protocols.amqp.gateway import Gateway
from qmgr.protocols.amqp.interfaces import ClientTransport, CloseCause
from qmgr.protocols.amqp.limits import Resource
from qmgr.protocols.amqp.session import GatewaySession
from qmgr.protocols.amqp091 import frames
from qmgr.protocols.amqp091.channel import AmqpChannel
from qmgr.protocols.amqp091.errors import ProtocolError, ReplyCode, format_reply_text, truncate_text
from qmgr.protocols.amqp091.frames import BODY_FRAME, HEADER_FRAME, HEARTBEAT_FRAME, METHOD_FRAME
from qmgr.protocols.amqp091.handshake import Handshake
from qmgr.protocols.amqp091.heartbeats import MAX_MISSED_HEARTBEATS, HeartbeatMonitor
from qmgr.protocols.amqp091.methods import decode_method, encode_method, get_method_ids, get_method_name
from qmgr.server.connection_info import ConnectionInfo
from qmgr_channels.input_scheduler import Steps

_OPEN_ID: Final = Channel.Open.index.to_bytes(4)
_CLOSE_OK_ID: Final = Channel.CloseOk.index.to_bytes(4)
_LIFECYCLE_IDS: Final = frozenset((_OPEN_ID, Channel.Close.index.to_bytes(4), _CLOSE_OK_ID))
_FRAME_NAMES: Final = {
    METHOD_FRAME: "method",
    HEADER_FRAME: "content header",
    BODY_FRAME: "body",
    HEARTBEAT_FRAME: "heartbeat",
}


class AmqpConnection:
    """The sans-I/O endpoint of one connection. It is also the `SessionListener` of its session."""

    def __init__(self, gateway: Gateway, transport: ClientTransport, connection_info: ConnectionInfo) -> None:
        self.input_backlog = gateway.create_input_backlog()
        self._gateway = gateway
        self._transport = transport
        self._connection_info = connection_info
        self._output = gateway.create_output_buffer(transport)
        self._reader = frames.FrameReader()
        self._handshake = Handshake(gateway, self._output)
        self._settings = self._handshake.settings
        self._heartbeats = HeartbeatMonitor(gateway.timers, transport, self._has_pending_input, self._on_timeout)
        self._has_received_header = False
        #: None until connection.open.
        self._session: GatewaySession | None = None
        self._channels: dict[int, AmqpChannel] = {}
        #: The reason of a connection.blocked that was due before connection.open-ok.
        self._blocked_reason: str | None = None

    def receive_data(self, data: bytes) -> None:
        """Handle the frames in `data`, now or in later iterations. The first call passes the protocol header."""
        self._heartbeats.has_received_data = True
        if self._has_received_header:
            self.input_backlog.submit_steps(self._iter_steps(data), len(data))
        else:
            self._has_received_header = True
            self._handshake.send_start()

    def handle_disconnect(self, reason: str) -> None:
        """End the session of a connection that was lost. Further calls do nothing."""
        self._end_connection(is_clean=False)

    def close_connection(self, cause: CloseCause, reason: str) -> None:
        """Send connection.close for a session that the node has ended."""
        self._send_close(ReplyCode.CONNECTION_FORCED, reason)
        self._end_connection(is_clean=True)

    def set_blocked(self, reason: str | None) -> None:
        """Send connection.blocked, or connection.unblocked for None, if the client understands them."""
        self._blocked_reason = reason
        if self._session and self._settings.accepts_blocked:
            if reason is None:
                self._output.write(encode_method(0, Connection.Unblocked))
            else:
                self._output.write(encode_method(0, Connection.Blocked, reason=truncate_text(reason)))

    def send_keepalive(self) -> None:
        """Send a heartbeat if one is due."""
        self._heartbeats.send_if_due()

    def _iter_steps(self, data: bytes) -> Steps:
        output = self._output
        if output.closed:
            return
        try:
            for frame_list in self._reader.feed(data):
                index = 0
                while index < len(frame_list) and not output.closed:
                    channel = self._channels.get(frame_list[index][1])
                    end_index = channel.handle_message_frames(frame_list, index) if channel else index
                    if end_index == index:
                        yield from self._handle_frame(*frame_list[index])
                        end_index += 1
                    index = end_index
                    while self._is_waiting:
                        yield True
                    yield False
                if output.closed:
                    return
        except ProtocolError as error:
            self._fail_connection(error)

    @property
    def _is_waiting(self) -> bool:
        return self._session is not None and self._session.is_waiting and not self._output.closed

    def _handle_frame(self, frame_type: int, channel_number: int, payload: bytes) -> Steps:
        """Handle a frame that `AmqpChannel.handle_message_frames` does not."""
        channel = self._channels.get(channel_number)
        try:
            if channel is None or (frame_type == METHOD_FRAME and payload[:4] in _LIFECYCLE_IDS):
                yield from self._handle_control_frame(frame_type, channel_number, payload)
            elif not channel.context.is_open:
                return
            elif frame_type == channel.publisher.expected_frame_type:
                channel.handle_method(decode_method(payload))
            else:
                raise _create_frame_type_error(frame_type, channel_number, channel.publisher.expected_frame_type)
        except ProtocolError as error:
            self._fail_connection(error, payload if frame_type == METHOD_FRAME else b"")

    def _handle_control_frame(self, frame_type: int, channel_number: int, payload: bytes) -> Steps:
        """Handle a frame of channel 0 or of a channel that is not open, or one that opens or closes a channel."""
        if channel_number == 0:
            if frame_type == METHOD_FRAME:
                yield from self._handle_connection_method(decode_method(payload))
            elif frame_type != HEARTBEAT_FRAME:
                raise _create_frame_type_error(frame_type, channel_number, METHOD_FRAME)
        elif self._session is None:
            raise ProtocolError(
                ReplyCode.COMMAND_INVALID, f"A frame on channel {channel_number} precedes connection.open."
            )
        elif frame_type != METHOD_FRAME or payload[:4] not in _LIFECYCLE_IDS:
            raise ProtocolError(
                ReplyCode.CHANNEL_ERROR, f"Channel {channel_number} is not open; expected channel.open."
            )
        else:
            method = decode_method(payload)
            if isinstance(method, Channel.Open):
                self._open_channel(self._session, channel_number)
            else:
                yield from self._close_channel(self._session, channel_number, method)

    def _handle_connection_method(self, method: Method) -> Steps:
        if isinstance(method, Connection.Close):
            if self._session:
                yield from self._flush_session(self._session)
            self._output.write(encode_method(0, Connection.CloseOk))
            self._end_connection(is_clean=True)
        elif self._session is None:
            self._continue_handshake(method)
        elif isinstance(method, Connection.UpdateSecret):
            reason = "connection.update-secret is not implemented. Open a connection with the new token."
            raise ProtocolError(ReplyCode.NOT_IMPLEMENTED, reason)
        else:
            reason = f"A client may not send {get_method_name(type(method))} on channel 0 of an open connection."
            raise ProtocolError(ReplyCode.COMMAND_INVALID, reason)

    def _continue_handshake(self, method: Method) -> None:
        try:
            if not self._handshake.handle_method(method):
                return
            session = self._gateway.open_session(self._handshake.identity, self._connection_info, self._transport, self)
        except QuotaExceeded as error:
            raise ProtocolError(ReplyCode.NOT_ALLOWED, str(error)) from None
        except QmgrError as error:
            raise ProtocolError(ReplyCode.ACCESS_REFUSED, str(error)) from None
        settings = self._settings
        self._session = session
        session.set_client_name(settings.connection_name or settings.product)
        self._reader.max_payload_size = settings.frame_size
        self._heartbeats.start(settings.heartbeat_interval)
        self._output.write(encode_method(0, Connection.OpenOk))
        if self._blocked_reason is not None:
            self.set_blocked(self._blocked_reason)

    def _open_channel(self, session: GatewaySession, number: int) -> None:
        if number in self._channels:
            raise ProtocolError(ReplyCode.CHANNEL_ERROR, f"Channel {number} is already open.")
        if number > self._settings.channel_max:
            raise ProtocolError(
                ReplyCode.NOT_ALLOWED, f"Channel {number} exceeds channel_max={self._settings.channel_max}."
            )
        try:
            session.acquire_resource(Resource.CHANNELS)
        except QuotaExceeded as error:
            raise ProtocolError(ReplyCode.NOT_ALLOWED, str(error)) from None
        self._channels[number] = AmqpChannel(number, self._gateway, session, self._settings, self._output)
        self._output.write(encode_method(number, Channel.OpenOk))

    def _close_channel(self, session: GatewaySession, number: int, method: Method) -> Steps:
        """Handle channel.close or channel.close-ok. If both sides close at once, both arrive, in either order."""
        channel = self._channels.get(number)
        is_request = isinstance(method, Channel.Close)
        if channel and channel.context.is_open:
            if not is_request:
                raise ProtocolError(
                    ReplyCode.COMMAND_INVALID, f"channel.close-ok on channel {number} answers no close."
                )
            yield from self._flush_session(session)
            channel.release_resources()
            yield from self._flush_session(session)
        if self._channels.pop(number, None):
            session.release_resource(Resource.CHANNELS)
        if is_request:
            self._output.write(encode_method(number, Channel.CloseOk))

    def _flush_session(self, session: GatewaySession) -> Steps:
        if not self._output.closed:
            session.flush()
        while self._is_waiting:
            yield True

    def _has_pending_input(self) -> bool:
        return self.input_backlog.is_backlogged or self._transport.has_deferred_input()

    def _on_timeout(self) -> None:
        interval = self._settings.heartbeat_interval
        reason = f"No frame arrived for {MAX_MISSED_HEARTBEATS} heartbeat intervals of {interval} s."
        self._fail_connection(ProtocolError(ReplyCode.CONNECTION_FORCED, reason))

    def _fail_connection(self, error: ProtocolError, method_payload: bytes = b"") -> None:
        """Close the connection with `error`, which the method in `method_payload` caused unless that is empty."""
        if self._output.closed:
            return
        if self._session:
            self._session.flush()
        address = self._connection_info.remote_address
        principal = self._session.identity.session.principal if self._session else self._connection_info.remote_host
        self._gateway.log.log_rate_limited(
            "client refused", principal, who=principal, address=address, reason=str(error)
        )
        self._send_close(error.reply_code, str(error), method_payload)
        self._end_connection(is_clean=False)

    def _send_close(self, reply_code: ReplyCode, reason: str, method_payload: bytes = b"") -> None:
        # The transport reads and discards until the client closes, so connection.close-ok need not be awaited here.
        class_id, method_id = get_method_ids(method_payload)
        reply_text = format_reply_text(reply_code, reason)
        fields = {"reply_code": reply_code, "reply_text": reply_text, "class_id": class_id, "method_id": method_id}
        self._output.write(encode_method(0, Connection.Close, **fields))

    def _end_connection(self, *, is_clean: bool) -> None:
        if self._output.closed:
            return
        self._output.close()
        self._heartbeats.stop()
        # A closed connection is in reference cycles, and would hold its messages until the next garbage collection.
        for channel in self._channels.values():
            channel.drop_messages()
        self._channels.clear()
        self._reader = frames.FrameReader()
        if self._session:
            self._session.close(is_clean=is_clean)


def _create_frame_type_error(frame_type: int, channel_number: int, expected_type: int) -> ProtocolError:
    if frame_type in _FRAME_NAMES:
        received_name, expected_name = _FRAME_NAMES[frame_type], _FRAME_NAMES[expected_type]
        reason = f"Received a {received_name} frame on channel {channel_number}; expected a {expected_name} frame."
        return ProtocolError(ReplyCode.UNEXPECTED_FRAME, reason)
    return ProtocolError(ReplyCode.FRAME_ERROR, f"Unknown frame type {frame_type}.")


def create_endpoint(gateway: Gateway, transport: ClientTransport, connection_info: ConnectionInfo) -> AmqpConnection:
    """Return the endpoint of a client that has sent the protocol header of AMQP 0-9-1."""
    return AmqpConnection(gateway, transport, connection_info)
