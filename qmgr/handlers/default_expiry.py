"""Applies the `expiry` of a class to the messages that are published without one."""

from collections.abc import Iterable
from typing import Final, NamedTuple

from msgspec.structs import replace

from qmgr.api.limits import MAX_DURATION
from qmgr.api.segment import Segment
from qmgr.errors import TooLarge
from qmgr.handlers.put_parts import ResolvedPart
from qmgr.store.clock import Clock
from qmgr_channels import bitmap
from qmgr_channels.envelope import MAX_SEGMENT

#: An upper bound of the bytes that a column of TTLs adds to a segment, for each message and once.
_TTL_BYTES: Final = 9
_COLUMN_BYTES: Final = 16
_MAX_TTL: Final = int(MAX_DURATION * 1000)


class DefaultExpiry(NamedTuple):
    """The expiries of a batch: `seconds` for all its messages, or else the column `ttls` of `segment`."""

    seconds: float | None
    segment: Segment


def apply_default_expiry(
    parts: Iterable[ResolvedPart], segment: Segment, segment_size: int, clock: Clock
) -> DefaultExpiry | None:
    """Return the batch's expiries, or None if no default applies.

    A default counts from the time at which a message is due, so that none expires before it can be delivered.
    """
    defaults = [(part.mask, part.resolved.default_expiry) for part in parts if part.resolved.default_expiry]
    if not defaults:
        return None
    count, now = len(segment.bodies), clock.get_trusted_time()
    blank_column: list[int | None] = [None] * count
    old_ttls = segment.ttls or blank_column
    default_column = bitmap.build_column(count, defaults, 0.0)
    columns = old_ttls, default_column, segment.delays or blank_column, segment.delivery_times or blank_column
    ttls = [
        min(round(default * 1000) + (delay or max((due_at or 0) - now, 0)), _MAX_TTL) if default and not ttl else ttl
        for ttl, default, delay, due_at in zip(*columns, strict=True)
    ]
    if ttls == old_ttls:
        return None
    if ttls[0] and ttls.count(ttls[0]) == count and (count == 1 or segment.ttls is None):
        return DefaultExpiry(ttls[0] / 1000, segment)
    if segment_size + count * _TTL_BYTES + _COLUMN_BYTES > MAX_SEGMENT:
        raise TooLarge(f"A batch of {segment_size:,} bytes has no space for its classes' expiries. Make it smaller.")
    return DefaultExpiry(None, replace(segment, ttls=ttls))
