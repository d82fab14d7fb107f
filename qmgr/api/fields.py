"""The fields that a put gives a message."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, TypedDict

from qmgr.api.headers import Headers
from qmgr.api.limits import MAX_LABEL
from qmgr.api.properties import Properties
from qmgr.errors import BadRequest, TooLarge


class Fields(TypedDict, total=False):
    """The fields of a message other than its body."""

    headers: Headers | None
    #: The standard properties, as `Properties` or by name. Bytes are a value of `Segment.properties`, from a codec.
    properties: Properties | Mapping[str, Any] | bytes | None
    #: The ordering key. Messages with the same key are delivered one at a time, in order.
    key: str | None
    #: A second put with this key to the same target stores nothing, and returns the first one's id. If its body
    #: differs, it raises `DedupeConflict`.
    dedupe_key: str | None
    correlation_id: str | None
    reply_to: str | None
    #: The message travels now, and is delivered no earlier than this many seconds after the put.
    delay: float | timedelta | None
    #: As `delay`, but until this time: a datetime with a time zone, or Unix seconds. It excludes `delay`.
    deliver_at: datetime | float | None


def validate_label(name: str, value: object) -> int:
    """Return the size in bytes of `value`, the field `name`. Raises `BadRequest` or `TooLarge`."""
    if not isinstance(value, str) or not value:
        raise BadRequest(f"Invalid {name}={value!r}: it must be text that is not empty.")
    try:
        size = len(value.encode())
    except UnicodeError:
        raise BadRequest(f"The {name} {value!r} is not valid Unicode.") from None
    if size > MAX_LABEL:
        raise TooLarge(f"The {name} has {size:,} bytes, and the limit is {MAX_LABEL}.")
    return size
