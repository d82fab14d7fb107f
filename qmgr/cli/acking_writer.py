"""Writes messages to stdout, and acks each once it has been written or, for a pipe, read.

The reader of a pipe may wait for this process to exit before it reads, so waiting for it without a timeout could
deadlock. While the reader is stalled, later messages are written and stay unacked. They are acked unread only when
there is nothing more to write and the pipe is still open.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Self

from qmgr.cli import interrupts
from qmgr.cli.message_output import MessageWriter
from qmgr.cli.output import format_count
from qmgr.client.message import Message
from qmgr.client.sync import Client
from qmgr.errors import QmgrError


class AckingWriter:
    """Settles the messages that it writes. As a context manager, it calls `ack_remaining` on exit.

    After an `OSError` or a `KeyboardInterrupt` in one of its methods, the unread messages are back in their queue.
    """

    def __init__(self, client: Client, writer: MessageWriter) -> None:
        self._client = client
        self._writer = writer
        self._unacked_messages: list[Message] = []
        #: The output offset at which each of `_unacked_messages` ends. During a write, it lacks the later ones.
        self._end_offsets: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        # After any other error, output may be unflushed, so the messages are left to be redelivered.
        if self._unacked_messages and error_type in (None, KeyboardInterrupt):
            with interrupts.defer_interrupt():
                self.ack_remaining()

    @property
    def has_unacked(self) -> bool:
        """Whether messages are in the pipe that its stalled reader has not read."""
        return bool(self._unacked_messages)

    def write_messages(self, messages: Sequence[Message]) -> None:
        """Write `messages`, and ack them. For a pipe, wait for its reader, and ack only what that has read."""
        self._unacked_messages += messages
        with self._retry_unread_on_error():
            self._writer.write(messages, self._end_offsets)
            if self._writer.pipe:
                self._writer.pipe.wait_for_reader()
        self._ack_oldest_messages(self._count_read_messages() if self._writer.pipe else len(messages))

    def ack_remaining(self) -> None:
        """Wait until the pipe's reader has read everything or has stalled, and then ack all that is written."""
        with self._retry_unread_on_error():
            if self._writer.pipe:
                self._writer.pipe.wait_for_reader()
        self._ack_oldest_messages(len(self._unacked_messages))

    def _count_read_messages(self) -> int:
        pipe = self._writer.pipe
        return bisect_right(self._end_offsets, pipe.get_read_offset()) if pipe else 0

    @contextmanager
    def _retry_unread_on_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyboardInterrupt) as error:
            read_count = self._count_read_messages()
            unread_messages = self._unacked_messages[read_count:]
            del self._unacked_messages[read_count:], self._end_offsets[read_count:]
            # Without a retry, the lost lease would count as a consumer crash towards `max_attempts`.
            with suppress(QmgrError):
                self._client.retry(unread_messages, reason="qmgr get could not write it out")
            error.add_note(
                f"The queue keeps the {format_count(len(unread_messages))} that could not be written out in full."
            )
            self._ack_oldest_messages(read_count)
            raise

    def _ack_oldest_messages(self, count: int) -> None:
        if not count:
            return
        messages = self._unacked_messages[:count]
        del self._unacked_messages[:count], self._end_offsets[:count]
        try:
            self._client.ack(messages)
        except QmgrError as error:
            error.add_note(
                f"The last {format_count(count + len(self._unacked_messages))} written out may be delivered again."
            )
            raise
