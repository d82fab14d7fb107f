"""One AMQP 1.0 connection, with no I/O: the handshake, the dispatch of frames to sessions, and the close."""

from enum import Enum, auto
from typing import Final

from qmgr.codecs.values import DecodeError, Symbol
from qmgr.errors import Conflict, QmgrError, Unauthorized
from qmgr.protocols.amqp.gateway import Gateway
from qmgr.protocols.amqp.interfaces import ClientTransport, CloseCause
from qmgr.protocols.amqp10 import sasl
from qmgr.protocols.amqp10.composites import Composite, decode_composite
from qmgr.protocols.amqp10.context import ConnectionContext
from qmgr.protocols.amqp10.delivery_frames import (
    DISPOSITION_PREFIX,
    TRANSFER_PREFIX,
    decode_disposition,
    decode_transfer,
)
from qmgr.protocols.amqp10.errors import AmqpError, Condition, ConnectionFailure, SessionFailure
from qmgr.protocols.amqp10.frames import (
    AMQP_FRAME,
    AMQP_HEADER,
    MIN_FRAME_SIZE,
    PROTOCOL_HEADER,
    SASL_FRAME,
    SASL_HEADER,
    FrameReader,
    encode_frame,
)
from qmgr.protocols.amqp10.heartbeats import IDLE_TIMEOUT, MIN_CLIENT_IDLE_TIMEOUT, HeartbeatMonitor
from qmgr.protocols.amqp10.performatives import (
    PERFORMATIVE,
    SASL_FRAME_BODY,
    Attach,
    Begin,
    Close,
    Detach,
    Disposition,
    End,
    Error,
    Flow,
    Open,
    Transfer,
)
from qmgr.protocols.amqp10.session import Session
from qmgr.protocols.amqp10.transactions import TransactionTable
from qmgr.server.authentication import Identity
from qmgr.server.connection_info import ConnectionInfo
from qmgr.version import VERSION
from qmgr_channels.input_scheduler import Steps

#: Each connection may buffer one incomplete frame, which no quota counts.
MAX_FRAME_SIZE: Final = 128 << 10
MAX_SASL_FRAME_SIZE: Final = 4096
CHANNEL_MAX: Final = 2047
MAX_CONTAINER_ID_LENGTH: Final = 255
#: What an encoded message may have in addition to the largest body, in bytes.
MAX_SECTIONS_SIZE: Final = 1 << 20
SOLE_CONNECTION: Final = "sole-connection-for-container"
CAPABILITIES: Final = ("ANONYMOUS-RELAY", "DELAYED_DELIVERY", "SHARED-SUBS", SOLE_CONNECTION)


class _Phase(Enum):
    """What the connection expects next."""

    SASL_HEADER = auto()
    SASL_FRAME = auto()
    AMQP_HEADER = auto()
    OPEN_FRAME = auto()
    SESSION_FRAMES = auto()
    CLOSED = auto()


class Connection:
    """The `Endpoint` of a transport, and the `SessionListener` of its gateway session."""

    def __init__(self, gateway: Gateway, transport: ClientTransport, connection_info: ConnectionInfo) -> None:
        self._gateway = gateway
        self._transport = transport
        self._connection_info = connection_info
        self._output = gateway.create_output_buffer(transport)
        self.input_backlog = gateway.create_input_backlog()
        self._reader = FrameReader(MAX_SASL_FRAME_SIZE)
        self._phase = _Phase.SASL_HEADER
        self._sasl_server = sasl.SaslServer(gateway)
        self._context: ConnectionContext | None = None
        self._heartbeats: HeartbeatMonitor | None = None
        self._channel_max = CHANNEL_MAX
        self._sessions: dict[int, Session] = {}
        #: The session of the last frames, if they were transfers or dispositions. It may have collected settlements.
        self._unflushed_session: Session | None = None

    def receive_data(self, data: bytes) -> None:
        """Handle each complete frame in `data`, now or in later iterations."""
        if self._heartbeats:
            self._heartbeats.has_received_input = True
        self.input_backlog.submit_steps(self._iter_steps(data), len(data))

    def handle_disconnect(self, reason: str) -> None:
        """End the gateway session, which requeues the unsettled messages. Further calls do nothing."""
        self._close_transport(is_clean=False)

    def close_connection(self, cause: CloseCause, reason: str) -> None:
        condition = Condition.UNAUTHORIZED_ACCESS if cause == "revoked" else Condition.CONNECTION_FORCED
        self._write_close(Error.from_exception(AmqpError(condition, reason)))
        self._close_transport(is_clean=False)

    def set_blocked(self, reason: str | None) -> None:
        """AMQP 1.0 has no such notification. Each message that does not fit is rejected with the reason."""

    def send_keepalive(self) -> None:
        if self._heartbeats:
            self._heartbeats.send_overdue_heartbeat()

    def _iter_steps(self, data: bytes) -> Steps:
        output = self._output
        if output.closed:
            return
        try:
            for frame_type, channel, body in self._reader.feed(data):
                context = self._context
                steps = None
                if context is None:
                    self._handle_handshake_frame(frame_type, body)
                elif frame_type != AMQP_FRAME:
                    raise ConnectionFailure(Condition.FRAMING_ERROR, f"A frame has type={frame_type}; expected 0.")
                else:
                    steps = self._handle_frame(context, channel, body)
                for must_wait in steps or ():
                    yield must_wait
                    if output.closed:
                        return
                yield False
                while context and context.gateway_session.is_waiting and not output.closed:
                    yield True
                if output.closed:
                    return
            self._flush_session()
        except (ConnectionFailure, DecodeError) as error:
            self._fail_connection(error)

    def _handle_frame(self, context: ConnectionContext, channel: int, body: bytes) -> Steps | None:
        """Handle a transfer or a disposition in the usual encoding. For any other frame, return the steps that do."""
        session = self._sessions.get(channel)
        if session is None or session.is_ended:
            return self._handle_control_frame(context, channel, body)
        if session is not self._unflushed_session:
            self._flush_session()
            self._unflushed_session = session
        prefix = body[:3]
        try:
            if prefix == TRANSFER_PREFIX:
                handle, delivery_id, transfer, payload_offset = decode_transfer(body)
                session.handle_transfer(handle, delivery_id, transfer, body[payload_offset:])
            elif prefix == DISPOSITION_PREFIX:
                session.unsettled_deliveries.handle_disposition(*decode_disposition(body))
            else:
                return self._handle_control_frame(context, channel, body)
        except SessionFailure as error:
            return session.end(error, is_clean=False)
        return None

    def _handle_control_frame(self, context: ConnectionContext, channel: int, body: bytes) -> Steps:
        self._flush_session()
        if not body:
            return
        frame, payload_offset = decode_composite(body, 0, PERFORMATIVE)
        session = self._sessions.get(channel)
        if isinstance(frame, Close):
            yield from self._handle_close(frame)
        elif isinstance(frame, Begin):
            self._handle_begin(context, channel, frame)
        elif isinstance(frame, Open):
            raise ConnectionFailure(Condition.ILLEGAL_STATE, "The connection is already open.")
        elif session is None:
            raise ConnectionFailure(
                Condition.ILLEGAL_STATE, f"The {frame.type_name} frame has channel={channel}, which has no session."
            )
        elif isinstance(frame, End):
            yield from session.end(is_clean=frame.error is None)
            del self._sessions[channel]
        elif not session.is_ended:
            try:
                yield from _dispatch_session_frame(session, frame, body[payload_offset:])
            except SessionFailure as error:
                yield from session.end(error, is_clean=False)

    def _handle_begin(self, context: ConnectionContext, channel: int, request: Begin) -> None:
        if channel > self._channel_max:
            raise ConnectionFailure(
                Condition.FRAMING_ERROR, f"channel={channel} exceeds channel-max={self._channel_max}."
            )
        if channel in self._sessions or request.remote_channel is not None:
            raise ConnectionFailure(
                Condition.ILLEGAL_STATE,
                f"Invalid begin: channel={channel}, remote-channel={request.remote_channel}; "
                "expected a free channel and no remote-channel.",
            )
        self._sessions[channel] = Session(context, channel, request)

    def _handle_close(self, request: Close) -> Steps:
        is_clean = request.error is None
        for session in self._sessions.values():
            yield from session.stop_links(is_clean=is_clean)
        self._write_close(None)
        self._close_transport(is_clean=is_clean)

    def _flush_session(self) -> None:
        session, self._unflushed_session = self._unflushed_session, None
        if session:
            session.flush()

    def _handle_handshake_frame(self, frame_type: int, body: bytes) -> None:
        identity = self._sasl_server.identity
        if frame_type == PROTOCOL_HEADER:
            expected_header = AMQP_HEADER if identity else SASL_HEADER
            self._send_handshake(expected_header)
            if body != expected_header:
                raise ConnectionFailure(
                    Condition.FRAMING_ERROR,
                    f"The protocol header is {body!r}; expected {expected_header!r}. Connect with SASL PLAIN.",
                )
            self._phase = _Phase.OPEN_FRAME if identity else _Phase.SASL_FRAME
            if not identity:
                self._send_handshake(encode_frame(0, sasl.MECHANISMS.encode(), SASL_FRAME))
        elif frame_type != (AMQP_FRAME if identity else SASL_FRAME):
            raise ConnectionFailure(
                Condition.FRAMING_ERROR, f"A frame of the handshake has the wrong type={frame_type}."
            )
        elif identity is None:
            self._handle_sasl_frame(decode_composite(body, 0, SASL_FRAME_BODY)[0])
        elif body:
            self._handle_open(identity, decode_composite(body, 0, PERFORMATIVE)[0])

    def _handle_sasl_frame(self, frame: Composite) -> None:
        try:
            reply = self._sasl_server.handle_frame(frame)
        except Unauthorized as error:
            self._fail_connection(error)
            return
        self._send_handshake(encode_frame(0, reply.encode(), SASL_FRAME))
        if self._sasl_server.identity:
            self._phase = _Phase.AMQP_HEADER
            self._reader.expects_protocol_header = True
            self._reader.max_frame_size = MAX_FRAME_SIZE

    def _handle_open(self, identity: Identity, request: Composite) -> None:
        if not isinstance(request, Open):
            raise ConnectionFailure(Condition.ILLEGAL_STATE, f"The first frame is {request.type_name}; expected open.")
        _validate_open(request)
        try:
            gateway_session = self._gateway.open_session(identity, self._connection_info, self._transport, self)
        except QmgrError as error:
            self._fail_connection(error)
            return
        try:
            gateway_session.set_client_name(
                request.container_id, is_unique=SOLE_CONNECTION in request.desired_capabilities
            )
        except Conflict as error:
            gateway_session.close(is_clean=True)
            failure = ConnectionFailure(Condition.INVALID_FIELD, str(error))
            self._fail_connection(failure, info={"invalid-field": Symbol("container-id")})
            return
        self._channel_max = min(request.channel_max, CHANNEL_MAX)
        self._context = ConnectionContext(
            gateway_session,
            self._gateway.log,
            self._output,
            TransactionTable(gateway_session),
            container_id=request.container_id,
            max_frame_size=min(request.max_frame_size, MAX_FRAME_SIZE),
            max_message_size=self._gateway.max_message_size + MAX_SECTIONS_SIZE,
            is_qpid_jms=(request.properties or {}).get("product") == "QpidJMS",
        )
        self._send_open({})
        self._heartbeats = HeartbeatMonitor(
            self._gateway.timers,
            self._transport,
            request.idle_time_out / 1000,
            has_pending_input=lambda: self.input_backlog.is_backlogged or self._transport.has_deferred_input(),
            on_timeout=self._handle_idle_timeout,
        )

    def _send_open(self, extra_properties: dict[str, object]) -> None:
        reply = Open(
            self._gateway.node_name,
            max_frame_size=MAX_FRAME_SIZE,
            channel_max=self._channel_max,
            idle_time_out=int(IDLE_TIMEOUT * 1000 / 2),
            offered_capabilities=CAPABILITIES,
            properties={"product": "qmgr", "version": VERSION} | extra_properties,
        )
        self._send_handshake(encode_frame(0, reply.encode()))
        self._phase = _Phase.SESSION_FRAMES

    def _send_handshake(self, data: bytes) -> None:
        # The handshake reveals nothing of the store. If it waited for a commit, a heartbeat could overtake it.
        self._transport.send([bytearray(data)])

    def _handle_idle_timeout(self) -> None:
        description = f"The client has sent nothing for {IDLE_TIMEOUT:.0f} s."
        self._fail_connection(ConnectionFailure(Condition.RESOURCE_LIMIT_EXCEEDED, description))

    def _fail_connection(self, error: Exception, info: dict[str, object] | None = None) -> None:
        """Report `error` as the current phase allows, and close the connection."""
        identity, address = self._sasl_server.identity, self._connection_info.remote_address
        principal = identity.session.principal if identity else "an AMQP 1.0 client"
        self._gateway.log.log_rate_limited(
            "client refused", principal, who=principal, address=address, reason=str(error)
        )
        if self._phase is _Phase.SASL_FRAME:
            self._send_handshake(encode_frame(0, sasl.FAILURE_OUTCOME.encode(), SASL_FRAME))
        if self._phase is _Phase.OPEN_FRAME:
            self._send_open({"amqp:connection-establishment-failed": True})
        if self._context:
            self._flush_session()
            self._context.gateway_session.flush()
        close_error = Error.from_exception(error)
        close_error.info = info
        self._write_close(close_error)
        self._close_transport(is_clean=False)

    def _write_close(self, error: Error | None) -> None:
        if self._phase is _Phase.SESSION_FRAMES:
            self._output.write(bytearray(encode_frame(0, Close(error).encode())))

    def _close_transport(self, *, is_clean: bool) -> None:
        self._phase = _Phase.CLOSED
        self._output.close()
        self._sessions.clear()
        self._unflushed_session = None
        if self._heartbeats:
            self._heartbeats.stop()
        if self._context:
            self._context.gateway_session.close(is_clean=is_clean)


def create_endpoint(gateway: Gateway, transport: ClientTransport, connection_info: ConnectionInfo) -> Connection:
    """Return the endpoint of a new connection. Its first input is the protocol header."""
    return Connection(gateway, transport, connection_info)


def _dispatch_session_frame(session: Session, frame: Composite, payload: bytes) -> Steps:
    if isinstance(frame, Flow):
        session.handle_flow(frame)
    elif isinstance(frame, Attach):
        yield from session.handle_attach(frame)
    elif isinstance(frame, Detach):
        yield from session.handle_detach(frame)
    elif isinstance(frame, Transfer):
        session.handle_transfer(frame.handle, frame.delivery_id, frame, payload)
    elif isinstance(frame, Disposition):
        session.unsettled_deliveries.handle_disposition(frame.first, frame.last, frame)
    session.flush()


def _validate_open(request: Open) -> None:
    if request.max_frame_size < MIN_FRAME_SIZE:
        problem = f"max-frame-size={request.max_frame_size} is below {MIN_FRAME_SIZE}"
    elif 0 < request.idle_time_out < MIN_CLIENT_IDLE_TIMEOUT * 1000:
        problem = f"idle-time-out={request.idle_time_out} is below {MIN_CLIENT_IDLE_TIMEOUT * 1000:.0f} ms"
    elif len(request.container_id) > MAX_CONTAINER_ID_LENGTH:
        problem = f"the container-id has more than {MAX_CONTAINER_ID_LENGTH} characters"
    else:
        return
    raise ConnectionFailure(Condition.INVALID_FIELD, f"Invalid open: {problem}.")
