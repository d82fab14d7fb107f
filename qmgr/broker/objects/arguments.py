"""Validates the names and arguments of declared objects.

An argument that starts with "x-" is implemented, known to have no effect on which messages a client gets, or refused.
Other arguments belong to the application, and are only stored.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import msgspec

from qmgr.api.limits import MAX_DURATION
from qmgr.api.objects import MAX_ARGUMENT_BYTES, MAX_OBJECT_NAME, Arguments
from qmgr.config.names import format_name
from qmgr.errors import BadRequest
from qmgr.queues.refs import MAX_PRIORITY

ALTERNATE_EXCHANGE: Final = "alternate-exchange"
#: The values of a binding's `x-match`.
MATCH_MODES: Final = ("all", "any", "all-with-x", "any-with-x")

_MAX_DEPTH: Final = 16
_MAX_MILLISECONDS: Final = int(MAX_DURATION * 1000)
_MAX_INTEGER: Final = (1 << 63) - 1
_INVALID_CHARACTER: Final = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
#: The queue arguments that have an effect, each with its range or its values. None stands for a name.
_QUEUE_ARGUMENTS: Final[dict[str, range | tuple[str, ...] | None]] = {
    "x-message-ttl": range(_MAX_MILLISECONDS + 1),
    "x-expires": range(1, _MAX_MILLISECONDS + 1),
    "x-max-length": range(_MAX_INTEGER),
    "x-max-length-bytes": range(_MAX_INTEGER),
    "x-overflow": ("drop-head", "reject-publish"),
    "x-dead-letter-exchange": None,
    "x-dead-letter-routing-key": None,
    "x-max-priority": range(256),
}
_QUEUE_TYPES: Final = ("classic", "quorum")
#: These tune the storage or replication of RabbitMQ.
_IGNORED_QUEUE_ARGUMENTS: Final = frozenset(
    {
        "x-cancel-on-ha-failover",
        "x-consumer-timeout",
        "x-dead-letter-strategy",
        "x-ha-policy",
        "x-ha-policy-params",
        "x-max-in-memory-bytes",
        "x-max-in-memory-length",
        "x-queue-leader-locator",
        "x-queue-master-locator",
        "x-queue-mode",
        "x-queue-version",
        "x-quorum-initial-group-size",
        "x-quorum-target-group-size",
    }
)


class QueueOptions(NamedTuple):
    """The arguments of a queue that have an effect. Durations are in milliseconds."""

    message_ttl: int | None = None
    expires: int | None = None
    max_length: int | None = None
    max_length_bytes: int | None = None
    overflow: str = "drop-head"
    dead_letter_exchange: str | None = None
    dead_letter_routing_key: str | None = None
    max_priority: int | None = None


def check_object_name(kind: str, name: str) -> None:
    """Raise `BadRequest` unless `name` is valid for an object of this `kind`."""
    if _INVALID_CHARACTER.search(name):
        raise BadRequest(f"Invalid {kind} name {name!r:.120}: it has a control character, or is not valid Unicode.")
    check_size(f"{kind} name", name)


def check_size(field_name: str, text: str) -> None:
    """Raise `BadRequest` unless `text` is Unicode with at most `MAX_OBJECT_NAME` bytes of UTF-8."""
    try:
        size_bytes = len(text.encode())
    except UnicodeError:
        raise BadRequest(f"The {field_name} {text!r:.120} is not valid Unicode.") from None
    if size_bytes > MAX_OBJECT_NAME:
        raise BadRequest(f"The {field_name} has {size_bytes:,} bytes of UTF-8, and the limit is {MAX_OBJECT_NAME}.")


def normalize_value(value: object, depth: int = 0) -> Any:
    """Return an argument or a header as a value that JSON and msgpack can hold. Raises `BadRequest` if it is too deep.

    Clients differ in whether they send text as a string or as bytes, so both become a string.
    """
    if depth > _MAX_DEPTH:
        raise BadRequest(f"An argument is nested more than {_MAX_DEPTH} levels deep.")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and abs(value) <= _MAX_INTEGER:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value).decode(errors="backslashreplace")
    if isinstance(value, Mapping):
        return {str(normalize_value(key, depth + 1)): normalize_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [normalize_value(item, depth + 1) for item in value]
    return str(value).encode(errors="backslashreplace").decode()


def normalize_arguments(arguments: Arguments) -> Arguments:
    """Return `arguments` in the form in which they are stored and compared. Raises `BadRequest` if too large."""
    normalized_arguments: Arguments = normalize_value(arguments)
    size_bytes = len(msgspec.msgpack.encode(normalized_arguments))
    if size_bytes > MAX_ARGUMENT_BYTES:
        raise BadRequest(f"The arguments have {size_bytes:,} bytes, and the limit is {MAX_ARGUMENT_BYTES:,}.")
    return normalized_arguments


def parse_queue_arguments(arguments: Arguments) -> QueueOptions:
    """Return the options that the normalized `arguments` of a queue set. Raises `BadRequest`."""
    values = {}
    for name, value in arguments.items():
        if name in _QUEUE_ARGUMENTS:
            _check_value(name, value, _QUEUE_ARGUMENTS[name])
            values[name.removeprefix("x-").replace("-", "_")] = value
        elif name == "x-queue-type":
            _check_value(name, value, _QUEUE_TYPES)
        elif name not in _IGNORED_QUEUE_ARGUMENTS and (name, value) != ("x-single-active-consumer", False):
            _refuse_extension("queue", name)
    options = QueueOptions(**values)
    if options.dead_letter_routing_key is not None and options.dead_letter_exchange is None:
        raise BadRequest("The argument x-dead-letter-routing-key requires x-dead-letter-exchange.")
    return options._replace(max_priority=options.max_priority and min(options.max_priority, MAX_PRIORITY))


def check_exchange_arguments(arguments: Arguments) -> None:
    """Raise `BadRequest` unless the normalized `arguments` are valid for an exchange."""
    for name, value in arguments.items():
        if name == ALTERNATE_EXCHANGE:
            _check_value(name, value, None)
        else:
            _refuse_extension("exchange", name)


def check_header_arguments(arguments: Arguments) -> None:
    """Raise `BadRequest` unless the normalized `arguments` are valid for a binding that matches headers."""
    _check_value("x-match", arguments.get("x-match", "all"), MATCH_MODES)


def _refuse_extension(kind: str, name: str) -> None:
    if name.startswith("x-"):
        raise BadRequest(f"The {kind} argument {format_name(name)} is not supported. Declare the {kind} without it.")


def _check_value(name: str, value: Any, valid_values: range | tuple[str, ...] | None) -> None:
    if isinstance(valid_values, range):
        if type(value) is not int or value not in valid_values:
            raise BadRequest(
                f"Invalid argument {name}={value!r:.100}: expected an integer from {valid_values.start} to "
                f"{valid_values[-1]:,}."
            )
    elif valid_values is not None:
        if value not in valid_values:
            raise BadRequest(f"Invalid argument {name}={value!r:.100}: expected {' or '.join(valid_values)}.")
    elif isinstance(value, str):
        check_size(f"argument {name}", value)
    else:
        raise BadRequest(f"Invalid argument {name}={value!r:.100}: expected a string.")
