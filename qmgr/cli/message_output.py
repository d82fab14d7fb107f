"""Writes messages to stdout: raw, as escaped text for a terminal, or as JSON Lines."""

import base64
import codecs
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from tempfile import TemporaryFile
from typing import Any, Final

from qmgr.cli.output import escape_multiline_text, format_json, write_stdout
from qmgr.cli.pipe_output import PipeOutput
from qmgr.cli.progress import Progress
from qmgr.client.message import Message
from qmgr.errors import BadRequest

ReadBody = Callable[[Message, Callable[[bytes | memoryview], object]], object]

#: This is a multiple of three, so that the base64 of consecutive chunks can be concatenated.
_CHUNK_SIZE: Final = 3 << 18
_Decoder: Final = codecs.getincrementaldecoder("utf-8")


def build_body_field(body: bytes) -> dict[str, str]:
    """Return the JSON field `body` if `body` is UTF-8, and otherwise `body_base64`."""
    try:
        return {"body": body.decode()}
    except UnicodeDecodeError:
        return {"body_base64": base64.b64encode(body).decode()}


class MessageWriter:
    """Writes messages to stdout, and streams large bodies through `read_body`."""

    def __init__(self, read_body: ReadBody, as_json: bool, *, is_multiple: bool) -> None:
        """A raw body is followed by a newline only if `is_multiple` is set, so a single body is exact."""
        if sys.stdout is None:
            raise BadRequest("Standard output is closed, so messages cannot be written.")
        self._read_body = read_body
        descriptor = sys.stdout.fileno()
        #: None unless stdout is a pipe.
        self.pipe = PipeOutput(descriptor) if stat.S_ISFIFO(os.fstat(descriptor).st_mode) else None
        self._write_output = self.pipe.write if self.pipe else write_stdout
        self._offset = 0
        self._buffer = bytearray()
        self._is_multiple = is_multiple
        self._is_terminal = sys.stdout.isatty()
        self._write_message = (
            self._write_json if as_json else self._write_text if self._is_terminal else self._write_raw
        )

    def write(self, messages: Sequence[Message], end_offsets: list[int] | None = None) -> None:
        """Write `messages` and flush. If stdout is a regular file, also sync it.

        The offset in the output at which each message ends is appended to `end_offsets`, also before an error.
        """
        for message in messages:
            self._write_message(message)
            if end_offsets is not None:
                end_offsets.append(self._offset + len(self._buffer))
        self._flush()
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
            os.fsync(sys.stdout.fileno())

    def _append(self, data: bytes | memoryview) -> None:
        self._buffer += data
        if len(self._buffer) >= _CHUNK_SIZE:
            self._flush()

    def _flush(self) -> None:
        data, self._buffer = self._buffer, bytearray()
        self._offset += len(data)
        self._write_output(data)

    def _stream_body(self, message: Message, write: Callable[[bytes | memoryview], object]) -> None:
        if not _is_large(message):
            write(message.body)
            return
        with Progress("Fetching", message.size, "bytes", hidden=self._is_multiple or self._is_terminal) as bar:

            def write_chunk(chunk: bytes | memoryview) -> None:
                write(chunk)
                bar.advance(len(chunk))

            self._read_body(message, write_chunk)

    def _write_raw(self, message: Message) -> None:
        self._stream_body(message, self._append)
        if self._is_multiple:
            self._append(b"\n")

    def _write_text(self, message: Message) -> None:
        decoder = _Decoder("backslashreplace")
        self._stream_body(message, lambda chunk: self._append(escape_multiline_text(decoder.decode(chunk)).encode()))
        self._append(decoder.decode(b"", final=True).encode() + b"\n")

    def _write_json(self, message: Message) -> None:
        if not _is_large(message):
            self._append(format_json(_build_json_fields(message) | build_body_field(message.body)).encode() + b"\n")
            return
        # Only the whole body shows whether it is UTF-8, which selects the JSON field.
        with TemporaryFile() as spool:
            self._stream_body(message, spool.write)

            def iter_chunks() -> Iterator[bytes]:
                spool.seek(0)
                return iter(lambda: spool.read(_CHUNK_SIZE), b"")

            try:
                for _ in codecs.iterdecode(iter_chunks(), "utf-8"):
                    pass
                name, texts = (
                    "body",
                    (format_json(text)[1:-1].encode() for text in codecs.iterdecode(iter_chunks(), "utf-8")),
                )
            except UnicodeDecodeError:
                name, texts = "body_base64", (base64.b64encode(chunk) for chunk in iter_chunks())
            self._append(f'{format_json(_build_json_fields(message))[:-1]},"{name}":"'.encode())
            for text in texts:
                self._append(text)
            self._append(b'"}\n')


def _is_large(message: Message) -> bool:
    return bool(message.received.delivery.envelope.large_size)


def _build_json_fields(message: Message) -> dict[str, Any]:
    return {
        "id": message.id,
        "headers": message.headers,
        "properties": message.properties,
        "class": message.message_class,
        "source": message.source,
        "origin": message.origin,
        "key": message.key,
        "dedupe_key": message.dedupe_key,
        "priority": message.priority,
        "attempt": message.attempt,
        "replayed": message.replayed,
        "correlation_id": message.correlation_id,
        "reply_to": message.reply_to,
        "reason": message.reason,
    }
