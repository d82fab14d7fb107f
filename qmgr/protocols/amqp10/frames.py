"""The protocol headers, and the frames that follow them."""

import struct
from collections.abc import Iterator
from typing import Final

from qmgr.protocols.amqp10.errors import Condition, ConnectionFailure

AMQP_HEADER: Final = b"AMQP\x00\x01\x00\x00"
SASL_HEADER: Final = b"AMQP\x03\x01\x00\x00"

AMQP_FRAME: Final = 0
SASL_FRAME: Final = 1
#: Marks a protocol header among the results of `FrameReader.feed`. No frame has this type.
PROTOCOL_HEADER: Final = -1

#: The frame size that every peer must accept.
MIN_FRAME_SIZE: Final = 512
#: The size, the data offset in units of 4 bytes, the type and the channel.
FRAME_HEADER: Final = struct.Struct(">IBBH")
FRAME_HEADER_SIZE: Final = FRAME_HEADER.size


def encode_frame(channel: int, body: bytes, frame_type: int = AMQP_FRAME) -> bytes:
    """Return a frame with `body`. An empty body makes a heartbeat."""
    return FRAME_HEADER.pack(FRAME_HEADER_SIZE + len(body), 2, frame_type, channel) + body


class FrameReader:
    """Splits a byte stream into protocol headers and frames."""

    def __init__(self, max_frame_size: int) -> None:
        #: Both may be changed between the items of `feed`, and apply from the next item.
        self.max_frame_size = max_frame_size
        self.expects_protocol_header = True
        self._incomplete = bytearray()
        self._required_size = 0

    def feed(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        """Yield the type, channel and body of each frame that `data` completes. Consume the iterator to its end.

        Raises `ConnectionFailure` for an invalid frame header, before the frame's body is buffered.
        """
        if self._incomplete:
            self._incomplete += data
            if len(self._incomplete) < self._required_size:
                return
            data = bytes(self._incomplete)
        offset, data_size, frame_size = 0, len(data), 0
        unpack_header = FRAME_HEADER.unpack_from
        while data_size - offset >= FRAME_HEADER_SIZE:
            if self.expects_protocol_header:
                self.expects_protocol_header = False
                offset += len(AMQP_HEADER)
                yield PROTOCOL_HEADER, 0, data[offset - len(AMQP_HEADER) : offset]
                continue
            frame_size, data_offset, frame_type, channel = unpack_header(data, offset)
            if not FRAME_HEADER_SIZE <= data_offset * 4 <= frame_size <= self.max_frame_size:
                raise ConnectionFailure(
                    Condition.FRAMING_ERROR,
                    f"Invalid frame header: size={frame_size:,}, doff={data_offset}; "
                    f"expected 8 <= 4 * doff <= size <= {self.max_frame_size:,}.",
                )
            end = offset + frame_size
            if end > data_size:
                break
            yield frame_type, channel, data[offset + data_offset * 4 : end]
            offset, frame_size = end, 0
        self._incomplete = bytearray(memoryview(data)[offset:])
        self._required_size = frame_size
