"""Describes any request and its reply for the audit log and the node's log, without secrets and bodies."""

import re
from datetime import datetime
from functools import cache
from typing import Any, Final

import msgspec

from qmgr.api.audit import MAX_TEXT_LENGTH, RecordCommand
from qmgr.api.certificates import RevokeNode
from qmgr.api.operating import ChangeMessages
from qmgr.api.reports import Changed
from qmgr.api.request import Request
from qmgr.api.search import ResendPage
from qmgr.api.tokens import CreateToken
from qmgr.config.names import format_names
from qmgr.errors import QmgrError

#: The value of a field with such a name is never recorded. Nor is any value but text, a number or a time.
_HIDDEN_FIELD_PATTERN: Final = re.compile("secret|password|code|hash|body|contains")
#: The action has a column of its own, and a cursor or a hash tells a reader nothing.
_OMITTED_FIELDS: Final = ("action", "after", "secret_hash")
_MAX_LISTED_VALUES: Final = 20
_MAX_LOGGED_LENGTH: Final = 500


def describe_request(request: Request[Any]) -> str:
    """Return the action and the parameters of `request`, for the node's log."""
    return f"{describe_action(request)} {describe_parameters(request)}".rstrip()[:_MAX_LOGGED_LENGTH]


def describe_action(request: Request[Any]) -> str:
    """Return the name of the action that `request` performs, such as "stop channels" for `StopChannels`."""
    if isinstance(request, RecordCommand):
        return request.action
    if isinstance(request, ChangeMessages):
        return f"{request.action} messages"
    if isinstance(request, CreateToken):
        return "create token"
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", type(request).__name__).lower()


def describe_parameters(request: Request[Any]) -> str:
    """Return NAME=VALUE for each field of `request` that differs from its default."""
    if isinstance(request, RecordCommand):
        return request.detail
    parameters = []
    for field in _get_fields(type(request)):
        value = getattr(request, field.name)
        is_default = value == field.default or (field.default_factory is not msgspec.NODEFAULT and not value)
        if not is_default and field.name not in _OMITTED_FIELDS:
            text = "(hidden)" if _HIDDEN_FIELD_PATTERN.search(field.name) else _format_value(value)
            parameters.append(f"{field.name}={text}")
    return " ".join(parameters)


def describe_outcome(request: Request[Any] | None, result: object) -> str:
    """Return a summary of `result`, which is the reply to `request` or a `QmgrError`."""
    if isinstance(result, QmgrError):
        return f"failed: {result}"
    if isinstance(result, Changed):
        counts = {"in doubt": result.pending, "too late": result.too_late, "refused": len(result.conflicts)}
        return ", ".join([f"{result.count:,} changed", *(f"{count:,} {key}" for key, count in counts.items() if count)])
    if isinstance(result, ResendPage):
        return f"{result.count:,} copied" + (f", then failed: {result.error}" if result.error else "")
    if isinstance(result, int):
        return f"{result:,} changed"
    if isinstance(result, list) and not isinstance(request, RevokeNode):
        # The reply to `RevokeNode` lists only some of the certificates that it revokes.
        names = [str(item.name) for item in result if hasattr(item, "name")]
        return f"changed {format_names(names, _MAX_LISTED_VALUES)}" if names else f"{len(result):,} changed"
    return "done"


def truncate_text(text: str) -> str:
    """Return `text`, shortened to at most `MAX_TEXT_LENGTH` characters."""
    return text if len(text) <= MAX_TEXT_LENGTH else text[: MAX_TEXT_LENGTH - 3] + "..."


@cache
def _get_fields(request_type: type[Request[Any]]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(request_type)


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        omitted_count = len(value) - _MAX_LISTED_VALUES
        text = ",".join(map(_format_value, value[:_MAX_LISTED_VALUES]))
        return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"
    return str(value) if isinstance(value, str | int) else "(hidden)"
