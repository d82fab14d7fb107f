"""Logs messages that are dead-lettered or that expire."""

from typing import Any, Protocol

from qmgr.api import ids
from qmgr.api.address import Address, is_reserved
from qmgr.store.records import Entry
from qmgr_channels import bitmap


class RateLimitedLog(Protocol):
    """A function that logs `event` with `fields`, at a limited rate for each `subject`."""

    def __call__(self, event: str, subject: str, /, **fields: Any) -> None: ...


class MessageLog:
    """Writes one log line for a group of messages, with their count and the id of the first."""

    def __init__(self, log: RateLimitedLog) -> None:
        self._log = log

    def log_dead_letters(self, entry: Entry, mask: int, reason_text: str) -> None:
        """Log that the messages `mask` of `entry` were copied to DEAD."""
        first_id = _get_first_id(entry, mask)
        self._log("messages dead", reason_text, first=first_id, count=mask.bit_count(), reason=reason_text)

    def log_expiry(self, entry: Entry, mask: int, destination: Address) -> None:
        """Log that the messages `mask` of `entry` have expired, unless `destination` is a reserved queue."""
        if mask and not is_reserved(destination.queue):
            subject, first_id = str(destination), _get_first_id(entry, mask)
            self._log("messages expired", subject, destination=subject, first=first_id, count=mask.bit_count())


def _get_first_id(entry: Entry, mask: int) -> str:
    return ids.format_message_id(entry.envelope.id, bitmap.to_indexes(mask)[0])
