"""Splits an input into lines, for `--lines`."""

import codecs
from collections.abc import Iterator
from io import BufferedIOBase
from typing import Final, NamedTuple

from qmgr.errors import BadRequest, TooLarge

READ_SIZE: Final = 256 << 10
MAX_BATCH_LINES: Final = 16_384


class LineBatch(NamedTuple):
    """Consecutive lines of the input."""

    #: The number of the first line, counted from 1.
    first: int
    #: The lines without their endings. Blank lines are included, to preserve the numbering.
    lines: list[bytes]
    #: Bytes of input read so far.
    position: int

    @property
    def last(self) -> int:
        """The number of the last line."""
        return self.first + len(self.lines) - 1


def read_lines(file: BufferedIOBase, limit: int) -> Iterator[LineBatch]:
    """Yield batches of complete lines as soon as they arrive, so that a slow pipe's lines are not delayed.

    Raises `TooLarge` at a line of over `limit` bytes, after yielding the lines before it, and `BadRequest` for UTF-16.
    """
    line_number, position, partial_line, is_after_cr = 1, 0, bytearray(), False
    while True:
        chunk = file.read1(READ_SIZE)
        is_eof, position = not chunk, position + len(chunk)
        if is_after_cr:
            chunk = chunk.removeprefix(b"\n")
        is_after_cr = chunk.endswith(b"\r")
        split_index = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        lines: list[bytes] = []
        if split_index or is_eof:
            complete_lines = b"".join((partial_line, chunk[:split_index]))
            lines = (_strip_byte_order_mark(complete_lines) if line_number == 1 else complete_lines).splitlines()
            partial_line.clear()
        partial_line += chunk[split_index:]
        is_too_long = len(partial_line) > limit
        if max(map(len, lines), default=0) > limit:
            del lines[next(index for index, line in enumerate(lines) if len(line) > limit) :]
            is_too_long = True
        for start in range(0, len(lines), MAX_BATCH_LINES):
            yield LineBatch(line_number + start, lines[start : start + MAX_BATCH_LINES], position)
        line_number += len(lines)
        if is_too_long:
            raise TooLarge(f"Line {line_number:,} is longer than the node's max_message_size of {limit:,} bytes.")
        if is_eof:
            return


def _strip_byte_order_mark(data: bytes) -> bytes:
    # Splitting UTF-16 at single bytes would produce undecodable messages.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise BadRequest("The input is UTF-16, which --lines cannot split into lines. Save it as UTF-8.")
    return data.removeprefix(codecs.BOM_UTF8)
