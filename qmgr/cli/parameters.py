"""Parsers for shared argument types. Each raises `ValueError` for invalid input, which click reports."""

import re
from datetime import UTC, datetime, time, timedelta
from typing import Any, Final

import click

from qmgr.api.properties import PROPERTY_NAMES
from qmgr.api.status import Status
from qmgr.config.names import normalize_nfc
from qmgr.config.units import parse_duration
from qmgr.errors import BadRequest

#: The statuses of messages that are still in a queue.
STATUS: Final = click.Choice([status.value for status in Status if status not in (Status.SENT, Status.PROCESSED)])


def parse_name(text: str) -> str:
    """Return a name or pattern, normalized to NFC like the names in the network file."""
    if not text:
        raise ValueError("The value is empty.")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("The value is not UTF-8 text.")
    return normalize_nfc(text)


def parse_seconds(text: Any) -> float:
    """Return the seconds in a duration such as "30s" or "1h30m", or in a bare number."""
    stripped_text = str(text).strip()
    try:
        return parse_duration(stripped_text + "s" if re.fullmatch(r"[0-9.]+", stripped_text) else stripped_text)
    except BadRequest as error:
        raise ValueError(str(error)) from None


def parse_timestamp(text: str) -> datetime:
    """Parse an age such as "2h", or an ISO 8601 time. A time with no offset is in the local time zone."""
    try:
        return datetime.now(UTC) - timedelta(seconds=parse_duration(text))
    except BadRequest:
        pass
    try:
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise ValueError(f'{text!r:.60} is not a time. Write "2h" for two hours ago, or "2026-03-01 14:00".') from None


def parse_delivery_time(text: str) -> datetime:
    """Parse an ISO 8601 time, or a time of day for its next occurrence. With no offset, it is in the local zone."""
    try:
        if not re.match(r"\s*[0-9]{2}:", text):
            return datetime.fromisoformat(text.strip()).astimezone()
        time_of_day = time.fromisoformat(text.strip())
        now = datetime.now(time_of_day.tzinfo)
        today = datetime.combine(now.date(), time_of_day)
        return (today if today > now else today + timedelta(days=1)).astimezone()
    except (ValueError, OverflowError):
        raise ValueError(
            f'{text!r:.60} is not a time. Write "08:00", "2026-03-01 08:00" or "2026-03-01T08:00+03:00".'
        ) from None


def parse_property(text: str) -> tuple[str, str | datetime]:
    """Split NAME=VALUE, where NAME is a standard property. The value of `timestamp` is parsed by `parse_timestamp`."""
    name, value = parse_header(text)
    name = name.replace("-", "_")
    if name not in PROPERTY_NAMES:
        raise ValueError(f"{name!r:.60} is not a property. Use --header, or one of: {', '.join(PROPERTY_NAMES)}.")
    return name, parse_timestamp(value) if name == "timestamp" else value


def parse_header(text: str) -> tuple[str, str]:
    """Split NAME=VALUE at its first equals sign."""
    name, separator, value = text.partition("=")
    if not name or not separator:
        raise ValueError(f"{text!r:.60} is not NAME=VALUE.")
    return name, value
