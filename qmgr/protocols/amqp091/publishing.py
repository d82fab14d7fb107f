"""Assembles the messages that one channel publishes, and sends their confirms and returns."""

import struct
from typing import Final, cast

from pamqp.commands import Basic

from qmgr.codecs.amqp091_message import parse_message
from qmgr.codecs.amqp091_properties import split_stored
from qmgr.codecs.amqp091_tables import encode_short_string
from qmgr.codecs.metadata import ParsedMessage
from qmgr.errors import NoSpace, PreconditionFailed, PutInhibited, QmgrError, QueueFull, QuotaExceeded, TooLarge
from qmgr.protocols.amqp.interfaces import PublishResult, PublishStatus
from qmgr.protocols.amqp.limits import Resource
from qmgr.protocols.amqp091.context import REPLY_TO_QUEUE, ChannelContext
from qmgr.protocols.amqp091.errors import ProtocolError, ReplyCode
from qmgr.protocols.amqp091.frames import (
    BASIC_CLASS_ID,
    BODY_FRAME,
    HEADER_FRAME,
    METHOD_FRAME,
    append_content,
    encode_frame,
)
from qmgr.protocols.amqp091.methods import decode_method

#: A publish that fails with one of these may succeed later, so it is nacked. Any other error closes the channel.
_TRANSIENT_ERRORS: Final = (NoSpace, QueueFull, QuotaExceeded, PutInhibited)
#: The class, the unused weight and the body size.
_CONTENT_HEADER: Final = struct.Struct(">HHQ")
#: A larger content header counts against the token's quota, and is freed with its message.
_MAX_RETAINED_HEADER_SIZE: Final = 1024
#: The whole frame of basic.ack or basic.nack.
_CONFIRM_FRAME: Final = struct.Struct(">BHIIQ?B")
_RETURN_PREFIX: Final = (
    Basic.Return.index.to_bytes(4) + ReplyCode.NO_ROUTE.to_bytes(2) + encode_short_string(ReplyCode.NO_ROUTE.name)
)


class ChannelPublisher:
    """Handles basic.publish, its content frames, and confirm mode for one channel."""

    def __init__(self, context: ChannelContext) -> None:
        self._context = context
        self._publisher = context.session.create_publisher(self._handle_results)
        #: The type of frame that must come next: a method, unless a message is incomplete.
        self.expected_frame_type = METHOD_FRAME
        # The fields of the last basic.publish. A publisher usually repeats that method, which is then not decoded.
        self._method_payload = self._route = b""
        self._exchange = self._routing_key = ""
        self._is_mandatory = False
        # The same for the last content header, if that is small.
        self._header_payload: bytes | None = None
        self._property_list = b""
        self._body_size = 0
        self._partial_body = bytearray()
        #: The bytes of the incomplete message that count against the token's quota.
        self._buffered_bytes = 0
        self._publish_count = 0
        #: The number of publishes before confirm.select, or None outside confirm mode.
        self._confirm_offset: int | None = None
        #: The mandatory messages that await their result, by sequence number.
        self._mandatory_messages: dict[int, ParsedMessage] = {}
        #: The frames of the returns that are sent if the open transaction commits.
        self._uncommitted_returns = bytearray()

    @property
    def is_confirming(self) -> bool:
        """Whether the channel is in confirm mode."""
        return self._confirm_offset is not None

    def enable_confirms(self) -> None:
        """Confirm each publish from now on."""
        if self._confirm_offset is None:
            self._confirm_offset = self._publish_count

    def begin_message(self, payload: bytes) -> None:
        """Handle the `payload` of basic.publish."""
        if payload != self._method_payload:
            method = cast(Basic.Publish, decode_method(payload))
            if method.immediate:
                raise ProtocolError(ReplyCode.NOT_IMPLEMENTED, "basic.publish with immediate=true is not implemented.")
            self._method_payload, self._route = payload, payload[6:-1]
            self._exchange, self._routing_key, self._is_mandatory = (
                method.exchange,
                method.routing_key,
                method.mandatory,
            )
        self.expected_frame_type = HEADER_FRAME

    def receive_content(self, payload: bytes) -> bool:
        """Handle the expected content header or body frame. If that completes a message, publish it and return True."""
        if self.expected_frame_type == HEADER_FRAME:
            if payload != self._header_payload:
                self._parse_header(payload)
            if self._body_size:
                self.expected_frame_type = BODY_FRAME
                return False
            payload = b""
        elif self._partial_body or len(payload) != self._body_size:
            if not self._append_to_partial_body(payload):
                return False
            payload = bytes(self._partial_body)
        self.expected_frame_type = METHOD_FRAME
        context = self._context
        message = parse_message(self._route, self._property_list, payload, context.reply_address)
        if self._buffered_bytes:
            self.discard_partial_message()
        if message.fields.get("reply_to") == REPLY_TO_QUEUE:
            raise PreconditionFailed(f"reply_to={REPLY_TO_QUEUE} requires a consumer of that name on the same channel.")
        if context.is_transactional:
            self._publish_in_transaction(message)
            return True
        self._publish_count = sequence_number = self._publish_count + 1
        if self._is_mandatory:
            self._mandatory_messages[sequence_number] = message
        self._publisher.publish_message(
            self._exchange, self._routing_key, message, sequence_number, is_mandatory=self._is_mandatory
        )
        return True

    def _parse_header(self, payload: bytes) -> None:
        if len(payload) < _CONTENT_HEADER.size + 2:
            raise ProtocolError(ReplyCode.FRAME_ERROR, f"A content header of {len(payload)} bytes is truncated.")
        class_id, _, body_size = _CONTENT_HEADER.unpack_from(payload)
        if class_id != BASIC_CLASS_ID:
            reason = f"A content header has class_id={class_id}; expected {BASIC_CLASS_ID}."
            raise ProtocolError(ReplyCode.UNEXPECTED_FRAME, reason)
        gateway = self._context.gateway
        if body_size > gateway.max_message_size:
            raise TooLarge(
                f"The body size {body_size:,} exceeds max_message_size={gateway.max_message_size:,} "
                f"on {gateway.node_name}. Split the message."
            )
        if len(payload) > _MAX_RETAINED_HEADER_SIZE:
            self._charge_buffered_bytes(len(payload))
        self._header_payload = payload if len(payload) <= _MAX_RETAINED_HEADER_SIZE else None
        self._property_list, self._body_size = payload[_CONTENT_HEADER.size :], body_size

    def _charge_buffered_bytes(self, size: int) -> None:
        self._context.session.acquire_resource(Resource.BUFFERED_BYTES, size)
        self._buffered_bytes += size

    def _append_to_partial_body(self, payload: bytes) -> bool:
        """Append the `payload` of a body frame, and return whether the body is complete."""
        received_size = len(self._partial_body) + len(payload)
        if received_size > self._body_size:
            reason = (
                f"The body frames have {received_size:,} bytes, but their header has body_size={self._body_size:,}."
            )
            raise ProtocolError(ReplyCode.FRAME_ERROR, reason)
        self._charge_buffered_bytes(len(payload))
        self._partial_body += payload
        return received_size == self._body_size

    def discard_partial_message(self) -> None:
        """Free the content frames that have arrived, and release their quota."""
        if self._buffered_bytes:
            self._context.session.release_resource(Resource.BUFFERED_BYTES, self._buffered_bytes)
        self._buffered_bytes = 0
        self._header_payload, self._property_list, self._partial_body = None, b"", bytearray()

    def drop_messages(self) -> None:
        """Free all messages. The session's end releases their quota."""
        self._property_list, self._partial_body, self._uncommitted_returns = b"", bytearray(), bytearray()
        self._mandatory_messages.clear()

    def _publish_in_transaction(self, message: ParsedMessage) -> None:
        context = self._context
        is_routable = context.ensure_transaction().publish_message(
            self._exchange, self._routing_key, message, is_mandatory=self._is_mandatory
        )
        if self._is_mandatory and not is_routable:
            frames = b"".join(self._encode_return(message))
            context.session.acquire_resource(Resource.BUFFERED_BYTES, len(frames))
            self._uncommitted_returns += frames

    def end_transaction(self, *, is_committed: bool) -> None:
        """Send the transaction's returns if it `is_committed`, or else discard them."""
        if self._uncommitted_returns:
            self._context.session.release_resource(Resource.BUFFERED_BYTES, len(self._uncommitted_returns))
            if is_committed:
                self._context.send_frames([bytes(self._uncommitted_returns)])
            self._uncommitted_returns = bytearray()

    def _handle_results(self, sequence_numbers: list[int], result: PublishResult) -> None:
        context, offset = self._context, self._confirm_offset
        if self._mandatory_messages:
            for sequence_number in sequence_numbers:
                message = self._mandatory_messages.pop(sequence_number, None)
                if message is not None and result is PublishStatus.UNROUTABLE:
                    context.send_frames(self._encode_return(message))
        if isinstance(result, QmgrError):
            if offset is None or sequence_numbers[0] <= offset or not isinstance(result, _TRANSIENT_ERRORS):
                context.fail_channel(result, Basic.Publish)
                return
            # A nack cannot carry the reason.
            context.log_error("amqp publish nacked", result)
        if offset is not None and sequence_numbers[-1] > offset and context.is_open:
            method_id = Basic.Nack.index if isinstance(result, QmgrError) else Basic.Ack.index
            delivery_tag, is_multiple = sequence_numbers[-1] - offset, len(sequence_numbers) > 1
            frame = _CONFIRM_FRAME.pack(METHOD_FRAME, context.number, 13, method_id, delivery_tag, is_multiple, 0xCE)
            context.output.write(bytearray(frame))

    def _encode_return(self, message: ParsedMessage) -> list[bytes]:
        context = self._context
        route, property_list = split_stored(cast(bytes, message.fields["properties"]))
        parts = [bytes(encode_frame(METHOD_FRAME, context.number, _RETURN_PREFIX + route))]
        append_content(parts, context.number, context.settings.frame_size, property_list, message.body)
        return parts
