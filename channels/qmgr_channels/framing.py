"""Length-prefixed msgpack frames, which both channels and clients use."""

import struct
from collections.abc import Iterator
from typing import Final, TypeVar

import msgspec

T = TypeVar("T")

_LENGTH_PREFIX: Final = struct.Struct(">I")
#: Buffered parts are joined above this count, so that a frame that arrives byte by byte uses bounded memory.
_MAX_PARTS: Final = 1000
_ENCODER: Final = msgspec.msgpack.Encoder()


class ProtocolError(Exception):
    """The remote side violated the protocol, so the connection must close.

    `description` is a noun phrase for what was received, such as "a malformed frame".
    """

    def __init__(self, description: str, detail: str = "") -> None:
        super().__init__(f"{description} ({detail})" if detail else description)
        self.detail = detail


def encode_frame(value: object) -> bytearray:
    """Return `value` as msgpack, after a four-byte big-endian length."""
    buffer = bytearray(_LENGTH_PREFIX.size)
    _ENCODER.encode_into(value, buffer, _LENGTH_PREFIX.size)
    _LENGTH_PREFIX.pack_into(buffer, 0, len(buffer) - _LENGTH_PREFIX.size)
    return buffer


def decode(decoder: msgspec.msgpack.Decoder[T], data: bytes | memoryview | msgspec.Raw) -> T:
    """Decode a frame's payload. Raises `ProtocolError` if it is malformed."""
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError) as error:
        raise ProtocolError("a malformed frame", str(error)[:300]) from None


class FrameReader:
    """Splits a byte stream into frames. A frame longer than `limit` is rejected at its header, before buffering."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        #: The parts of an incomplete frame, their total size, and the size at which parsing can continue.
        self._parts: list[memoryview] = []
        self._buffered_size = self._required_size = 0

    @property
    def incomplete_size(self) -> int:
        """The size that the partly received frame will have, or 0 if there is none."""
        return self._required_size if self._parts else 0

    def feed(self, data: bytes) -> Iterator[memoryview]:
        """Yield the payload of each frame that `data` completes. Raises `ProtocolError` for one over `limit`."""
        view = memoryview(data)
        while self._parts:
            # Only a frame that spans reads is copied, and only once.
            missing_size = self._required_size - self._buffered_size
            part, view = view[:missing_size], view[missing_size:]
            self._parts.append(part)
            self._buffered_size += len(part)
            if self._buffered_size < self._required_size:
                if len(self._parts) > _MAX_PARTS:
                    self._parts = [memoryview(b"".join(self._parts))]
                return
            joined_parts, self._parts = b"".join(self._parts), []
            yield from self._split_frames(memoryview(joined_parts))
        yield from self._split_frames(view)

    def _split_frames(self, view: memoryview) -> Iterator[memoryview]:
        offset, size = 0, len(view)
        self._required_size = _LENGTH_PREFIX.size
        while size - offset >= _LENGTH_PREFIX.size:
            (length,) = _LENGTH_PREFIX.unpack_from(view, offset)
            if length > self.limit:
                raise ProtocolError(f"a frame of {length:,} bytes, where the limit is {self.limit:,}")
            end = offset + _LENGTH_PREFIX.size + length
            if end > size:
                self._required_size = end - offset
                break
            yield view[offset + _LENGTH_PREFIX.size : end]
            offset = end
        if offset < size:
            self._parts, self._buffered_size = [view[offset:]], size - offset
