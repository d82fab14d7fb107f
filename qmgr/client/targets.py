"""Builds the target of a put from a caller's arguments."""

from collections.abc import Iterable
from datetime import timedelta
from functools import lru_cache
from typing import Any, Final, NamedTuple

import msgspec

from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_DURATION
from qmgr.api.messaging import Target
from qmgr.client.message import Message
from qmgr.errors import BadRequest

Duration = float | timedelta
Recipient = str | Iterable[str] | None
#: The first six fields of a `TargetOptions`, or all of them. A plain tuple is cheaper to build for each message.
TargetTuple = tuple[Any, ...]
_MAX_WHOLE_SECONDS: Final = int(MAX_DURATION)


class Options(Fields, total=False):
    """The keyword options of a put: the fields of the message, and the settings of its batch."""

    #: From 0 to 9. A higher priority is delivered first.
    priority: int | None
    expiry: Duration | None


class TargetOptions(NamedTuple):
    """The fields of a `Target` as the caller passed them, not yet validated."""

    queue: str | None
    message_class: str | None
    source: str | None
    recipients: tuple[str, ...]
    priority: int | None
    expiry: Duration | None
    register: bool = False
    awaits: bool = False
    answers: bytes | None = None
    queues: tuple[str, ...] = ()
    request_priority: int | None = None


def to_seconds(duration: Duration) -> float:
    """Return `duration` in seconds."""
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def normalize_recipients(recipient: Recipient) -> tuple[str, ...]:
    """Return `recipient` as a tuple of names, which is empty for None. Raises `BadRequest` for an empty iterable."""
    if recipient is None or isinstance(recipient, str):
        return () if recipient is None else (recipient,)
    names = tuple(recipient)
    if not names:
        raise BadRequest("The list of recipients is empty. Omit it to reach every routed destination.")
    return names


@lru_cache(maxsize=1024)
def validate_target(target_options: TargetTuple) -> Target:
    """Validate a tuple with the fields of `TargetOptions`, and return the `Target`. Raises `BadRequest`."""
    fields = TargetOptions(*target_options)._asdict()
    fields["expiry"] = None if fields["expiry"] is None else to_seconds(fields["expiry"])
    try:
        target = msgspec.convert(fields, Target)
        # A name that cannot be encoded must fail this call, and not the batch that it shares with others.
        msgspec.msgpack.encode(target)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadRequest(f"The put is not valid: {error}.") from None
    return target


def convert_expiry(expiry: Duration) -> int:
    """Return `expiry` in milliseconds, and at least 1. Raises `BadRequest` if it is not a valid duration."""
    if type(expiry) is int and 0 < expiry <= _MAX_WHOLE_SECONDS:
        return expiry * 1000
    seconds = expiry.total_seconds() if type(expiry) is timedelta else expiry
    if type(seconds) is not float or not 0.0 <= seconds <= MAX_DURATION:
        seconds = validate_target((None, None, None, (), None, expiry)).expiry or 0.0
    return round(seconds * 1000) or 1


def replace_expiry(target_options: TargetTuple, expiry: Duration | None) -> TargetTuple:
    """Return `target_options` with another expiry."""
    return *target_options[:5], expiry, *target_options[6:]


def pop_batch_options(options: Options) -> tuple[int | None, Duration | None]:
    """Remove the priority and the expiry from `options`, and return them. The message's fields remain."""
    return options.pop("priority", None), options.pop("expiry", None)


def build_queue_target(queue: str, options: Options) -> TargetOptions:
    """Return the target options of a put to `queue`. The batch options are removed from `options`."""
    return TargetOptions(queue, None, None, (), *pop_batch_options(options))


def build_route_target(message_class: str, source: str, recipient: Recipient, options: Options) -> TargetOptions:
    """Return the target options of a publish. The batch options are removed from `options`."""
    return TargetOptions(None, message_class, source, normalize_recipients(recipient), *pop_batch_options(options))


def build_reply_target(request: Message, message_class: str, options: Options) -> TargetOptions:
    """Return the target options of a reply to `request`, and set the correlation id in `options`.

    Raises `BadRequest` if `request` has no source.
    """
    if request.source is None:
        raise BadRequest("The message was put, not published, so it has no source. Put the reply to its reply_to.")
    target_options = build_route_target(message_class, request.queue, request.source, options)
    options["correlation_id"] = request.correlation_id or request.id
    is_awaited = request.correlation_id == request.id
    return target_options._replace(
        answers=request.received.delivery.envelope.id if is_awaited else None, request_priority=request.priority
    )
