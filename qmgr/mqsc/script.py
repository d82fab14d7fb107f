"""Joins a script's lines into commands. It handles comments, and the + and - that continue a line."""

import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, Final, NamedTuple

from qmgr.config.names import normalize_nfc
from qmgr.config.units import format_size
from qmgr.errors import BadRequest

MAX_SCRIPT_BYTES: Final = 4 << 20
_END: Final = re.compile(r"(END|EXIT|QUIT)\s*;?", re.IGNORECASE)


class CommandText(NamedTuple):
    """One command's text, with its lines joined, and the line on which it starts."""

    line: int
    text: str
    #: The script ended in the middle of the command.
    is_incomplete: bool = False

    @property
    def is_end(self) -> bool:
        return bool(_END.fullmatch(self.text))


def read_lines(file: BinaryIO) -> list[str]:
    """Return the lines of a script. Raises `BadRequest` if it is too large or not UTF-8."""
    content = file.read(MAX_SCRIPT_BYTES + 1)
    if len(content) > MAX_SCRIPT_BYTES:
        raise BadRequest(f"The script is larger than {format_size(MAX_SCRIPT_BYTES)}. Run it in parts.")
    lines = []
    for number, line in enumerate(content.splitlines(), 1):
        try:
            lines.append(line.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise BadRequest(f"Line {number} of the script is not UTF-8 text. Save the script as UTF-8.") from None
    return lines


def iter_commands(lines: Iterable[str]) -> Iterator[CommandText]:
    """Yield each command as soon as its last line has been read, so that `lines` may come from a prompt."""
    parts: list[str] = []
    first_line, keep_indent = 0, False
    for number, raw_line in enumerate(lines, 1):
        line = raw_line.rstrip()
        # Within a command, an indented asterisk may be a generic name.
        if not line or (line if parts else line.lstrip()).startswith("*"):
            continue
        if not parts:
            first_line = number
        if not keep_indent:
            line = line.lstrip()
        keep_indent = line.endswith("-")
        if line.endswith(("+", "-")):
            parts.append(line[:-1])
        else:
            yield CommandText(first_line, normalize_nfc("".join([*parts, line])))
            parts = []
    if parts:
        yield CommandText(first_line, "".join(parts), is_incomplete=True)
