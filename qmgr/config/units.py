"""Parses and formats durations, sizes, rates and addresses. Invalid text raises `BadRequest`."""

import re
from typing import Final

from qmgr.api.limits import MAX_DURATION
from qmgr.errors import BadRequest

#: Hosts that make a listener accept on every interface.
WILDCARD_HOSTS: Final = ("0.0.0.0", "::")

_SECONDS: Final = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES: Final = {
    "": 1,
    "b": 1,
    **{f"{letter}b": 1000**power for power, letter in enumerate("kmgtp", 1)},
    **{f"{letter}ib": 1024**power for power, letter in enumerate("kmgtp", 1)},
}
_BITS: Final = {f"{letter}bit": 1000**power / 8 for power, letter in enumerate("kmg", 1)}
_MAX_SIZE: Final = 2**62

_NUMBER: Final = r"([0-9]{1,19}(?:\.[0-9]{1,9})?)\s*"
# Lower case only: "1M" could be a month.
_DURATION_PART: Final = re.compile(_NUMBER + r"(ms|[smhdw])\s*")
_AMOUNT: Final = re.compile(_NUMBER + r"([A-Za-z]*)")
_ADDRESS: Final = re.compile(r"(?:\[([0-9A-Fa-f.]*:[0-9A-Fa-f:.]*(?:%[\w.-]+)?)\]|([\w.-]{1,253})):([0-9]{1,5})")


def parse_duration(text: str) -> float:
    """Return seconds, from "500ms", "30s", "1h30m" or "7d"."""
    stripped_text = text.strip()
    if not stripped_text or _DURATION_PART.sub("", stripped_text):
        raise BadRequest(f'{text!r:.60} is not a duration. Specify a number and a unit, as in "500ms", "30s" or "7d".')
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(stripped_text))
    if seconds > MAX_DURATION:
        raise BadRequest(f"{text!r:.60} exceeds the maximum duration of a hundred years.")
    return seconds


def parse_size(text: str) -> int:
    """Return bytes, from "512", "64MiB" or "1.5GB"."""
    size = _parse_amount(text, _BYTES)
    if size is None:
        raise BadRequest(f'{text!r:.60} is not a size. Specify a number and a unit, as in "512KiB", "64MiB" or "50GB".')
    return size


def parse_rate(text: str) -> int:
    """Return bytes a second, from "200KiB/s" or "2Mbit/s"."""
    amount, _, period = text.partition("/")
    # "Mb/s" is ambiguous between bits and bytes.
    is_ambiguous = amount.rstrip().endswith("b") and not amount.rstrip().endswith("ib")
    rate = _parse_amount(amount, _BYTES | _BITS)
    if not rate or is_ambiguous or period.strip() != "s":
        raise BadRequest(f'{text!r:.60} is not a rate. Write it as in "200KiB/s", "1MB/s" or "2Mbit/s".')
    return rate


def _parse_amount(text: str, units: dict[str, float]) -> int | None:
    match = _AMOUNT.fullmatch(text.strip())
    if not match or match[2].lower() not in units:
        return None
    amount = round(float(match[1]) * units[match[2].lower()])
    return amount if amount <= _MAX_SIZE else None


def format_duration(seconds: float) -> str:
    """Return at most two units, as in "250ms", "4m" or "2h5m"."""
    if seconds < 1:
        return f"{int(seconds * 1000)}ms" if seconds > 0 else "0s"
    for major_unit, minor_unit in ("dh", "hm", "ms"):
        count, remainder = divmod(int(seconds), int(_SECONDS[major_unit]))
        if count:
            remainder //= int(_SECONDS[minor_unit])
            return f"{count}{major_unit}{remainder}{minor_unit}" if remainder else f"{count}{major_unit}"
    return f"{round(seconds, 1):g}s" if seconds < 10 else f"{int(seconds)}s"


def format_size(size: float) -> str:
    """Return a size such as "512B", "1.5KiB", "64MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(round(size, 1)) < 1024:
            return f"{round(size, 1):g}{unit}"
        size /= 1024
    return f"{round(size, 1):g}PiB"


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of "host:1414" or "[::1]:1414"."""
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[3]) < 65536:
        raise BadRequest(f'{address!r:.80} is not an address. Write "host:port", as in "hq:1414" or "[::1]:1414".')
    return match[1] or match[2], int(match[3])
