"""Output for commands: text with terminal control characters escaped, and JSON."""

import math
import re
import shutil
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Final

import click
import msgspec

from qmgr.config.units import format_duration

json_option: Final[Callable[[Any], Any]] = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

#: Control characters, line and paragraph separators, bidirectional overrides, and surrogates for undecodable bytes.
_UNSAFE: Final = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_text(text: str) -> str:
    """Return `text` as one line, with control characters replaced by escape sequences."""
    return text if text.isprintable() else _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def print_line(text: str = "", *, err: bool = False, **style: Any) -> None:
    """Print `text` as one escaped line, to stderr if `err` is set. `style` is passed to `click.style`."""
    click.echo(click.style(escape_text(text), **style) if style else escape_text(text), err=err)


def escape_multiline_text(text: str) -> str:
    """Return `text` with control characters escaped, except for line feeds and tabs."""
    return _UNSAFE.sub(lambda match: match[0] if match[0] in "\n\t" else ascii(match[0])[1:-1], text)


def print_wrapped(text: str, prefix: str = "", indent: str = "") -> None:
    """Print `text`, wrapped only between sentences so that a command in it can be copied.

    The first line starts with `prefix`, and the others with `indent`.
    """
    width = shutil.get_terminal_size((120, 0)).columns
    line, *sentences = re.split(r"(?<=[.?]) ", escape_text(text))
    line = prefix + line
    for sentence in sentences:
        if len(click.unstyle(line)) + len(sentence) < width:
            line += " " + sentence
        else:
            click.echo(line)
            line = indent + sentence
    click.echo(line)


def format_json(value: object) -> str:
    """Return `value` as one line of JSON. Times are RFC 3339, and bytes are base64."""
    text = msgspec.json.encode(value).decode()
    return text if text.isprintable() else _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def print_json(value: object) -> None:
    """Print `value` as one line of JSON."""
    write_stdout(format_json(value).encode() + b"\n")


def is_stdout_terminal() -> bool:
    """Return whether stdout is open, and is a terminal."""
    return sys.stdout is not None and sys.stdout.isatty()


def write_stdout(data: bytes | bytearray) -> None:
    """Write all of `data` to stdout, and flush. With PYTHONUNBUFFERED, a single write may be partial."""
    if sys.stdout is not None:
        remaining_data = memoryview(data)
        while remaining_data:
            remaining_data = remaining_data[sys.stdout.buffer.write(remaining_data) or 0 :]
        sys.stdout.buffer.flush()


def format_count(count: int, noun: str = "message", plural: str | None = None) -> str:
    """Return `count` followed by the singular or plural of `noun`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def format_seconds(seconds: float | None) -> str:
    """Return a duration rounded to whole seconds, or "" for None."""
    return "" if seconds is None else format_duration(max(round(seconds), 0))


def format_time_since(timestamp: datetime) -> str:
    """Return the duration from `timestamp` until now."""
    return format_seconds((datetime.now(UTC) - timestamp).total_seconds())


def format_time_until(timestamp: datetime) -> str:
    """Return the duration from now until `timestamp`, rounded up."""
    return format_seconds(math.ceil((timestamp - datetime.now(UTC)).total_seconds()))


def format_timestamp(timestamp: datetime | None) -> str:
    """Return `timestamp` in the local time zone, or "" for None."""
    return "" if timestamp is None else f"{timestamp.astimezone():%Y-%m-%d %H:%M:%S %Z}"
