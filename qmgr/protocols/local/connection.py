"""One client's connection to the local socket. It decodes request frames for the broker, and encodes its replies."""

from typing import Any, Final

import msgspec

from qmgr.api.limits import MAX_REQUEST
from qmgr.api.request import CANCEL, NO_REPLY, Request, RequestFrame, build_reply_frame
from qmgr.broker.core import Broker
from qmgr.broker.session import Call, Session
from qmgr.errors import BadRequest
from qmgr_channels import framing
from qmgr_channels.input_scheduler import InputBacklog, Steps
from qmgr_channels.output_buffer import OutputBuffer, Transport

_FRAME_DECODER: Final = msgspec.msgpack.Decoder(RequestFrame)
#: The maximum number of requests of one connection that await their reply.
MAX_PENDING_REQUESTS: Final = 4096


class ClientConnection:
    """The sans-I/O endpoint of one local client, which owns one session."""

    def __init__(self, broker: Broker, transport: Transport, principal: str, process: str | None = None) -> None:
        """`principal` names the client's user in logs, and `process` names its process, if that is known."""
        self._broker = broker
        self._output = OutputBuffer(broker.output_buffers, transport)
        self.input_backlog = InputBacklog(broker.channels.initiator.context.input_scheduler)
        self._reader = framing.FrameReader(MAX_REQUEST)
        self._session = Session(principal, process_name=process)
        self._calls: dict[int, Call] = {}

    def receive_data(self, data: bytes) -> None:
        """Handle each complete frame in `data`, now or in later iterations. A protocol error closes the connection."""
        self.input_backlog.submit_steps(self._iter_steps(data), len(data))

    def handle_disconnect(self, reason: str) -> None:
        """Close the connection and end its session. Further calls do nothing."""
        if not self._output.closed:
            self._output.close()
            self._broker.end_session(self._session)

    def _iter_steps(self, data: bytes) -> Steps:
        if self._output.closed:
            return
        try:
            for frame in self._reader.feed(data):
                call = self._handle_frame(framing.decode(_FRAME_DECODER, frame))
                while call and call.is_blocking:
                    yield True
                yield False
                if self._output.closed:
                    return
        except framing.ProtocolError as error:
            self._broker.log.log_rate_limited(
                "client refused", "", who=self._session.principal, reason=f"it sent {error}"
            )
            self.handle_disconnect("")

    def _handle_frame(self, frame: RequestFrame) -> Call | None:
        request_number = frame.number
        if frame.name == CANCEL:
            pending_call = self._calls.get(request_number)
            if pending_call:
                pending_call.cancel()
            return None

        def send_reply(result: object) -> None:
            self._calls.pop(request_number, None)
            if request_number != NO_REPLY:
                self._write_reply(request_number, result)

        call = self._calls[request_number] = Call(self._session, send_reply)
        try:
            if len(self._session.pending_calls) >= MAX_PENDING_REQUESTS:
                raise BadRequest(
                    f"Too many pending requests: the limit is {MAX_PENDING_REQUESTS:,} for one connection."
                )
            request = self._broker.decode_request(frame.name, frame.request)
        except BadRequest as error:
            call.send_reply(error)
        else:
            self._dispatch_request(request, call)
        return call

    def _dispatch_request(self, request: Request[Any], call: Call) -> None:
        self._broker.handle_request(request, call)

    def _write_reply(self, request_number: int, result: object) -> int:
        """Buffer the reply `result`, and return its size in bytes."""
        frame = framing.encode_frame(build_reply_frame(request_number, result))
        self._output.write(frame)
        return len(frame)
