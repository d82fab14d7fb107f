"""Splits input into frames, and encodes the frames that carry messages."""

import struct
from collections.abc import Iterator
from typing import Final

from qmgr.protocols.amqp091.errors import ProtocolError, ReplyCode

PROTOCOL_HEADER: Final = b"AMQP\x00\x00\x09\x01"
METHOD_FRAME: Final = 1
HEADER_FRAME: Final = 2
BODY_FRAME: Final = 3
HEARTBEAT_FRAME: Final = 8
BASIC_CLASS_ID: Final = 60
FRAME_END: Final = b"\xce"
#: The bytes of a frame that are not its payload.
FRAME_OVERHEAD: Final = 8
#: The bytes of a content header frame that are not its property list.
CONTENT_HEADER_OVERHEAD: Final = 20
#: The frame size that the node proposes, and the smallest that a client may choose, in bytes.
MAX_FRAME_SIZE: Final = 128 << 10
MIN_FRAME_SIZE: Final = 4096
#: The limit until the client has authenticated and negotiated another.
MAX_HANDSHAKE_FRAME_SIZE: Final = 8192
#: The input that `FrameReader.feed` splits at a time, in bytes.
_STEP_SIZE: Final = 32 << 10

_FRAME_HEADER: Final = struct.Struct(">BHI")
#: A frame header, the class, the unused weight and the body size.
_CONTENT_HEADER: Final = struct.Struct(">BHIHHQ")

#: The type, the channel number and the payload.
Frame = tuple[int, int, bytes]


class FrameReader:
    """Splits a byte stream into frames, and holds at most one incomplete frame."""

    def __init__(self) -> None:
        #: It applies to the payload alone, because some clients do not count the overhead in the frame size.
        self.max_payload_size = MAX_HANDSHAKE_FRAME_SIZE
        self._partial_frame = bytearray()
        self._partial_frame_size = 0

    def feed(self, data: bytes) -> Iterator[list[Frame]]:
        """Yield the frames that `data` completes, in short lists.

        Raises `ProtocolError` at a malformed or oversized frame, after yielding the frames that precede it.
        """
        if self._partial_frame:
            if len(self._partial_frame) + len(data) < self._partial_frame_size:
                self._partial_frame += data
                return
            data = b"".join((self._partial_frame, data))
            self._partial_frame.clear()
        offset = 0
        while len(data) - offset >= FRAME_OVERHEAD:
            frames, offset = self._split_frames(data, offset)
            if not frames:
                self._partial_frame_size = self._check_frame(data, offset)
                break
            yield frames
        else:
            self._partial_frame_size = FRAME_OVERHEAD
        self._partial_frame += data[offset:]

    def _split_frames(self, data: bytes, offset: int) -> tuple[list[Frame], int]:
        """Return the complete and valid frames of one step from `offset`, and the offset after them."""
        frames = []
        data_size, max_payload_size, unpack_header = len(data), self.max_payload_size, _FRAME_HEADER.unpack_from
        last_offset = min(offset + _STEP_SIZE, data_size - FRAME_OVERHEAD)
        while offset <= last_offset:
            frame_type, channel_number, payload_size = unpack_header(data, offset)
            payload_end = offset + 7 + payload_size
            if payload_end >= data_size or data[payload_end] != 0xCE or payload_size > max_payload_size:
                break
            frames.append((frame_type, channel_number, data[offset + 7 : payload_end]))
            offset = payload_end + 1
        return frames, offset

    def _check_frame(self, data: bytes, offset: int) -> int:
        """Return the size of the frame at `offset` if it is only incomplete. Otherwise raise `ProtocolError`."""
        payload_size: int = _FRAME_HEADER.unpack_from(data, offset)[2]
        frame_size = payload_size + FRAME_OVERHEAD
        if payload_size > self.max_payload_size:
            reason = f"A frame of {frame_size:,} bytes exceeds frame_max={self.max_payload_size:,}."
            raise ProtocolError(ReplyCode.FRAME_ERROR, reason)
        if offset + frame_size <= len(data):
            reason = f"A frame ends with the byte 0x{data[offset + frame_size - 1]:02x}; expected 0xce."
            raise ProtocolError(ReplyCode.FRAME_ERROR, reason)
        return frame_size


def encode_frame(frame_type: int, channel_number: int, payload: bytes) -> bytearray:
    """Return one frame."""
    return bytearray().join((_FRAME_HEADER.pack(frame_type, channel_number, len(payload)), payload, FRAME_END))


def append_content(parts: list[bytes], channel_number: int, frame_size: int, properties: bytes, body: bytes) -> None:
    """Append the header frame and the body frames of a message to `parts`. `properties` starts with its flags."""
    body_size, max_payload_size = len(body), frame_size - FRAME_OVERHEAD
    header = _CONTENT_HEADER.pack(HEADER_FRAME, channel_number, 12 + len(properties), BASIC_CLASS_ID, 0, body_size)
    if 0 < body_size <= max_payload_size:
        parts += (
            header,
            properties,
            FRAME_END,
            _FRAME_HEADER.pack(BODY_FRAME, channel_number, body_size),
            body,
            FRAME_END,
        )
        return
    parts += header, properties, FRAME_END
    for offset in range(0, body_size, max_payload_size):
        payload = body[offset : offset + max_payload_size]
        parts += _FRAME_HEADER.pack(BODY_FRAME, channel_number, len(payload)), payload, FRAME_END
