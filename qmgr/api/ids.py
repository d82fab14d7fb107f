"""A message's id is its batch's id, a UUIDv7, with the message's index in the low 16 bits."""

import os
import re
import time
from typing import Final

from qmgr_channels.envelope import MAX_BATCH_COUNT

SUFFIXES: Final = [f"{index:04x}" for index in range(MAX_BATCH_COUNT)]
_ID_PATTERN: Final = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


def build_batch_id(unix_ms: int, random: int) -> bytes:
    """Return the batch id for the time `unix_ms`, with the low 58 bits of `random`."""
    high_bits, low_bits = random >> 46 & 0xFFF, random & (1 << 46) - 1
    return (unix_ms << 80 | 7 << 76 | high_bits << 64 | 2 << 62 | low_bits << 16).to_bytes(16)


def generate_batch_id() -> bytes:
    """Return a random batch id for the current time."""
    # It uses `os.urandom`, because a forked child would inherit the state of a pseudo-random generator.
    return build_batch_id(time.time_ns() // 1_000_000, int.from_bytes(os.urandom(8)))


def get_unix_ms(batch: bytes) -> int:
    """Return the time in the id of `batch`, which is from the clock of the client that created the id."""
    return int.from_bytes(batch[:6])


def format_id_prefix(batch: bytes) -> str:
    """Return the prefix that the ids of all messages of `batch` share."""
    digits = batch.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:28]}"


def format_message_id(batch: bytes, index: int) -> str:
    """Return the id of the message at `index` in `batch`."""
    return format_id_prefix(batch) + SUFFIXES[index]


def parse_message_id(text: str) -> tuple[bytes, int] | None:
    """Return the batch id and the index of the message id `text`, or None if `text` is not an id."""
    text = text.strip()
    if not _ID_PATTERN.fullmatch(text):
        return None
    id_bytes = bytes.fromhex(text.replace("-", ""))
    return id_bytes[:14] + bytes(2), int.from_bytes(id_bytes[14:])


def from_bytes(id_bytes: bytes) -> str:
    """Return the text form of the 16-byte message id `id_bytes`."""
    return format_message_id(id_bytes, int.from_bytes(id_bytes[14:]))
