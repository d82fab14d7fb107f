"""Converts the `delay` and `deliver_at` of a message to the values of a segment's columns."""

import math
from datetime import datetime, timedelta

from qmgr.api.limits import LATEST_DELIVERY_TIME, MAX_DURATION
from qmgr.errors import BadRequest


def convert_delay(delay: object) -> int | None:
    """Return `delay`, in seconds or as a timedelta, in milliseconds, or None if it is 0. Raises `BadRequest`."""
    seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not 0 <= seconds <= MAX_DURATION:
        raise BadRequest(f"Invalid delay={delay!r}: it must be a timedelta or seconds, from 0 to a hundred years.")
    return _round_up_to_milliseconds(seconds) or None


def convert_delivery_time(deliver_at: object) -> int:
    """Return `deliver_at`, a datetime with a time zone or Unix seconds, in Unix milliseconds. Raises `BadRequest`."""
    if isinstance(deliver_at, datetime) and deliver_at.utcoffset() is None:
        raise BadRequest(
            f"Invalid deliver_at={deliver_at.isoformat()}: it has no time zone. Set tzinfo, or call astimezone() to "
            "use this machine's."
        )
    seconds = deliver_at.timestamp() if isinstance(deliver_at, datetime) else deliver_at
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, (int, float))
        or not 0 <= seconds * 1000 <= LATEST_DELIVERY_TIME
    ):
        raise BadRequest(
            f"Invalid deliver_at={deliver_at!r}: it must be a datetime or Unix seconds, from the year 1970 to 3000."
        )
    return _round_up_to_milliseconds(seconds) or 1


def _round_up_to_milliseconds(seconds: float) -> int:
    # The inner rounding removes the error of a binary fraction, which would add a millisecond.
    return math.ceil(round(seconds * 1000, 2))
