"""Serves the Python client on `client_listen`: the local socket's protocol, with a token, heartbeats and limits."""

from collections import deque
from functools import partial
from typing import Any, Final, cast

import msgspec

from qmgr.api.limits import MAX_REQUEST
from qmgr.api.messaging import Delivery, Put, ReadBody, Settle, Transaction
from qmgr.api.operating import Trace
from qmgr.api.remote import MAX_HANDSHAKE_FRAME, PROTOCOL_HEADER, STALLED, Authenticate, Authenticated
from qmgr.api.reports import TraceInfo
from qmgr.api.request import NO_REPLY, Request, RequestFrame
from qmgr.broker.core import Broker
from qmgr.broker.session import Call, Session
from qmgr.errors import BadRequest, NotFound, QmgrError, QuotaExceeded, StoreFailed, Unauthorized, UnknownNode
from qmgr.protocols.local.connection import ClientConnection
from qmgr.protocols.network.request_authorization import authorize_request, authorize_target
from qmgr.server import authorization
from qmgr.server.authentication import Identity, TokenService
from qmgr.server.client_quotas import Resource
from qmgr.server.client_registry import ClientRegistry, CloseCause, ConnectionRecord
from qmgr.server.connection_info import ConnectionInfo
from qmgr.server.transport import SocketTransport
from qmgr_channels import bitmap, framing
from qmgr_channels.input_scheduler import Steps

#: While a connection has more output than this that its socket has not taken, its gets and other reads wait.
MAX_UNSENT_BYTES: Final = 4 << 20
_AUTHENTICATE_DECODER: Final = msgspec.msgpack.Decoder(Authenticate)
_HEARTBEAT_FRAME: Final = framing.encode_frame((NO_REPLY, None, None))
_STALLED_FRAME: Final = framing.encode_frame((NO_REPLY, STALLED, None))


class PythonClients:
    """The state that the Python clients of one node share."""

    def __init__(self, broker: Broker, tokens: TokenService, registry: ClientRegistry) -> None:
        self.broker = broker
        self.tokens = tokens
        self.registry = registry
        #: The authenticated connections, by token and `Authenticate.client_id`.
        self.connections: dict[tuple[Identity, bytes], RemoteClientConnection] = {}

    def send_heartbeats(self) -> None:
        """Call this every `HEARTBEAT_INTERVAL`. It does not use the broker, so it may run during a slow commit."""
        for connection in self.connections.values():
            connection.send_heartbeat_if_due()


class RemoteClientConnection(ClientConnection):
    """The endpoint of one Python client. Its first input is `PROTOCOL_HEADER`.

    It is also the transport of its own output buffer, so that it knows how much of its output has not left.
    """

    def __init__(self, clients: PythonClients, transport: SocketTransport, connection_info: ConnectionInfo) -> None:
        super().__init__(clients.broker, self, connection_info.remote_host)
        self._clients = clients
        self._transport = transport
        self._connection_info = connection_info
        self._reader.limit = MAX_HANDSHAKE_FRAME
        self._unread_header_bytes = len(PROTOCOL_HEADER)
        #: Both are set by authentication.
        self._record: ConnectionRecord | None = None
        self._client_id = b""
        #: The size of the partly received frame, which is charged to the token.
        self._charged_bytes = 0
        #: The size of the replies that wait for a commit.
        self._held_bytes = 0
        self._has_unanswered_input = False
        #: The requests with large replies that wait for the client to read.
        self._paused_reads: deque[tuple[Request[Any], Call]] = deque()

    def receive_data(self, data: bytes) -> None:
        self._has_unanswered_input = True
        if self._unread_header_bytes:
            header, data = data[: self._unread_header_bytes], data[self._unread_header_bytes :]
            self._unread_header_bytes -= len(header)
        super().receive_data(data)

    def handle_disconnect(self, reason: str) -> None:
        self._unregister()
        super().handle_disconnect(reason)

    def send(self, frames: list[bytearray]) -> None:
        """Pass the replies that a commit has released to the socket."""
        self._held_bytes -= sum(map(len, frames))
        self._has_unanswered_input = False
        if self._session.is_paused:
            self._transport.call_when_writable(MAX_UNSENT_BYTES // 2, self._resume_reads)
        self._transport.send(frames)

    def close(self) -> None:
        """Close the socket once it has sent the replies."""
        self._transport.close()

    def send_heartbeat_if_due(self) -> None:
        """Show the client that its input arrives, if no output has. A heartbeat reveals nothing, so needs no commit."""
        transport = self._transport
        has_deferred_input = transport.has_deferred_input()
        if (self._has_unanswered_input or has_deferred_input) and not transport.unsent_bytes:
            self._has_unanswered_input = False
            transport.send([_STALLED_FRAME if self._held_bytes or has_deferred_input else _HEARTBEAT_FRAME])

    def _iter_steps(self, data: bytes) -> Steps:
        yield from super()._iter_steps(data)
        if self._reader.incomplete_size:
            # On a slow link, one chunk of an upload takes longer than the upload's timeout.
            self._session.uploads.record_progress(len(data))
        if self._record and self._charged_bytes != self._reader.incomplete_size:
            self._record.release_resource(Resource.BUFFERED_BYTES, self._charged_bytes)
            self._charged_bytes = self._reader.incomplete_size
            try:
                self._record.acquire_resource(Resource.BUFFERED_BYTES, self._charged_bytes)
            except QuotaExceeded as error:
                # The client reconnects with a backoff, and resends.
                self.handle_disconnect(str(error))

    def _handle_frame(self, frame: RequestFrame) -> Call | None:
        if self._record:
            return super()._handle_frame(frame)
        try:
            self._authenticate_client(frame)
        except QmgrError as error:
            host = self._connection_info.remote_host
            self._broker.log.log_rate_limited("client refused", host, remote=host, reason=str(error))
            self._write_reply(frame.number, error)
            self.handle_disconnect(str(error))
        else:
            self._write_reply(frame.number, Authenticated(self._broker.name))
        return None

    def _authenticate_client(self, frame: RequestFrame) -> None:
        if frame.name != Authenticate.__name__:
            raise Unauthorized(f"The first request must be Authenticate, not {frame.name[:100]!r}.")
        try:
            request = framing.decode(_AUTHENTICATE_DECODER, frame.request)
        except framing.ProtocolError as error:
            raise BadRequest(f"The Authenticate request is not valid: {error.detail}.") from None
        if request.node not in (None, self._broker.name):
            raise UnknownNode(f"This address belongs to another node than {request.node}.")
        clients = self._clients
        identity = clients.tokens.authenticate(request.token.encode())
        previous_connection = clients.connections.get((identity, request.client_id))
        if previous_connection:
            previous_connection.handle_disconnect("the client has reconnected")
        record = clients.registry.register_connection(identity, self._connection_info, self._close_connection)
        record.client_name = request.client_name or None
        record.count_unacked = self._count_leased_messages
        clients.connections[identity, request.client_id] = self
        self._record, self._client_id = record, request.client_id
        self._reader.limit = MAX_REQUEST
        self._session = Session(
            identity.session.principal,
            interface="python",
            token=identity.token,
            authorize_target=partial(authorize_target, identity, self._broker.context),
        )

    def _dispatch_request(self, request: Request[Any], call: Call) -> None:
        record = self._record
        assert record
        if self._session.is_paused and (request.access == "read" or isinstance(request, ReadBody)):
            self._session.add_pending_call(call)
            self._paused_reads.append((request, call))
            return
        try:
            authorize_request(record.identity, self._broker.context, request)
        except StoreFailed:
            raise
        except QmgrError as error:
            for put in _list_puts(request):
                self._session.uploads.discard_for_put(self._broker.store, put)
            call.send_reply(error)
            return
        if isinstance(request, Trace):
            call = Call(self._session, partial(self._send_visible_traces, record.identity, call))
        counters = self._broker.queues.counters
        previous_count = counters.accepted
        self._broker.handle_request(request, call)
        record.published_count += counters.accepted - previous_count

    def _count_leased_messages(self) -> int:
        leases = (lease for queue in self._session.queues for lease in queue.leases.by_id.values())
        return sum(lease.mask.bit_count() for lease in leases if lease.owner is self._session)

    def _send_visible_traces(self, identity: Identity, call: Call, result: object) -> None:
        if isinstance(result, list | NotFound) and identity.token.system is not None:
            traces = [] if isinstance(result, NotFound) else cast(list[TraceInfo], result)
            try:
                result = authorization.select_visible_traces(identity, self._broker.context, traces)
            except NotFound as error:
                result = error
        call.send_reply(result)

    def _write_reply(self, request_number: int, result: object) -> int:
        size_bytes = super()._write_reply(request_number, result)
        self._held_bytes += size_bytes
        if self._record and isinstance(result, list) and result and isinstance(result[0], Delivery):
            self._record.delivered_count += sum(bitmap.unpack(delivery.members).bit_count() for delivery in result)
        if self._held_bytes + self._transport.unsent_bytes > MAX_UNSENT_BYTES:
            self._session.is_paused = True
        return size_bytes

    def _resume_reads(self) -> None:
        # While replies wait for a commit, `send` will register this callback again.
        if self._output.closed or self._held_bytes + self._transport.unsent_bytes > MAX_UNSENT_BYTES:
            return
        self._session.is_paused = False
        for queue in self._session.queues:
            queue.wake_consumers()
        self.input_backlog.submit_steps(self._iter_paused_reads(), 0)

    def _iter_paused_reads(self) -> Steps:
        while self._paused_reads and not self._session.is_paused:
            request, call = self._paused_reads.popleft()
            self._dispatch_request(request, call)
            yield False

    def _close_connection(self, cause: CloseCause, reason: str) -> None:
        if cause != "shutdown":
            self.handle_disconnect(reason)
            return
        # As for local clients, the leases do not count as lost, since no consumer has failed.
        self._unregister()
        self._output.close()
        for call in list(self._session.pending_calls):
            call.cancel()

    def _unregister(self) -> None:
        record, self._record = self._record, None
        self._paused_reads.clear()
        if record:
            del self._clients.connections[record.identity, self._client_id]
            record.unregister()


def _list_puts(request: Request[Any]) -> list[Put]:
    return request.puts if isinstance(request, Settle | Transaction) else []
