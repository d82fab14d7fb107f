"""Writes to a pipe, and tracks how much of the output its reader has read."""

import errno
import os
import time
from typing import Final

from qmgr.platform import pipes

#: Seconds without a read after which the reader counts as stalled. It may be waiting for this process to exit.
STALL_TIMEOUT: Final = 2.0
#: No event signals that a pipe is empty, so it is polled, with exponential backoff between these intervals in seconds.
_MIN_POLL_INTERVAL: Final = 0.00005
_MAX_POLL_INTERVAL: Final = 0.01


class PipeOutput:
    """The write end of a pipe. Offsets count the bytes that this object has written."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._write_offset = 0
        # It is negative while the pipe has earlier output of another process.
        self._read_offset = -pipes.get_unread_size(descriptor)
        self._stall_deadline = 0.0

    def write(self, data: bytes | bytearray) -> None:
        """Write all of `data`, blocking while the pipe is full. Raises `BrokenPipeError` if it has no reader."""
        is_reader_idle = self._write_offset == 0 or self.get_read_offset() == self._write_offset
        remaining_data = memoryview(data)
        while remaining_data:
            written_size = os.write(self._descriptor, remaining_data)
            self._write_offset += written_size
            remaining_data = remaining_data[written_size:]
        if is_reader_idle:
            self._stall_deadline = time.monotonic() + STALL_TIMEOUT

    def get_read_offset(self) -> int:
        """Return the offset up to which the output has been read. With other writers, it is a lower bound."""
        read_offset = self._write_offset - pipes.get_unread_size(self._descriptor)
        if read_offset > self._read_offset:
            self._read_offset = read_offset
            self._stall_deadline = time.monotonic() + STALL_TIMEOUT
        return self._read_offset

    def wait_for_reader(self) -> None:
        """Wait until all output has been read, or nothing has been read for `STALL_TIMEOUT`.

        Raises `BrokenPipeError` if the reader closes the pipe and leaves output unread.
        """
        interval = _MIN_POLL_INTERVAL
        while True:
            # This is checked first, because a reader may read the rest and close between the two calls.
            has_reader = pipes.has_reader(self._descriptor)
            if self.get_read_offset() == self._write_offset:
                return
            if not has_reader:
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
            if time.monotonic() >= self._stall_deadline:
                return
            time.sleep(interval)
            interval = min(interval * 2, _MAX_POLL_INTERVAL)
