"""Output that is buffered until the commit.

A node *seals* its output once a commit has begun that contains every write so far, and *releases* it once that commit
is durable. That single ordering point makes every confirmation durable.
"""

from typing import Final, Protocol

#: The memory that a buffered frame takes in addition to its content, in bytes.
_FRAME_OVERHEAD: Final = 256


class Transport(Protocol):
    """The sending side of a connection."""

    def send(self, frames: list[bytearray]) -> None:
        """Queue `frames` for sending, without blocking."""

    def close(self) -> None:
        """Close the connection once the queued frames have been sent."""


#: The output between two calls of `OutputBuffers.seal`, and its size. Each item has a connection's transport, its
#: frames, and whether to close it after them.
SealedOutput = tuple[list[tuple[Transport, list[bytearray], bool]], int]


class OutputBuffers:
    """The output buffers of a node that have frames or a close pending."""

    def __init__(self) -> None:
        self.pending: dict[OutputBuffer, None] = {}
        #: The memory of the frames that have not been released, and of those among them that are sealed.
        self.held_bytes = self._sealed_bytes = 0

    def seal(self) -> SealedOutput:
        """Remove and return all buffered frames and closes."""
        items = []
        for buffer in self.pending:
            items.append((buffer.transport, buffer.frames, buffer.closed))
            buffer.frames = []
        self.pending = {}
        size, self._sealed_bytes = self.held_bytes - self._sealed_bytes, self.held_bytes
        return items, size

    def release(self, output: SealedOutput) -> None:
        """Pass `output` to its transports. Call it in the order of sealing, and only after the store has synced."""
        items, size = output
        self.held_bytes -= size
        self._sealed_bytes -= size
        for transport, frames, is_closed in items:
            if frames:
                transport.send(frames)
            if is_closed:
                transport.close()


class OutputBuffer:
    """The output of one connection that has not been sealed."""

    __slots__ = ("_buffers", "closed", "frames", "transport")

    def __init__(self, buffers: OutputBuffers, transport: Transport) -> None:
        self._buffers = buffers
        self.transport = transport
        self.frames: list[bytearray] = []
        self.closed = False

    def write(self, frame: bytearray) -> None:
        """Buffer `frame`. It is discarded if the buffer is closed."""
        if not self.closed:
            self.frames.append(frame)
            self._buffers.held_bytes += len(frame) + _FRAME_OVERHEAD
            self._buffers.pending[self] = None

    def close(self) -> None:
        """Close the transport when the buffered frames have been released."""
        if not self.closed:
            self.closed = True
            self._buffers.pending[self] = None
