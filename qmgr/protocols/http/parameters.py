"""Parses a request's path and query string into typed values."""

from collections.abc import Mapping
from functools import cache
from typing import get_origin
from urllib.parse import parse_qs, unquote, urlsplit

import msgspec

from qmgr.config import names
from qmgr.errors import BadRequest

Query = dict[str, list[str]]


def split_target(target: bytes) -> tuple[list[str], Query]:
    """Return the path segments and the query of `target`. Raise `BadRequest` if it is not percent-encoded UTF-8.

    The path is split before it is unquoted, so that a name may contain a slash.
    """
    try:
        text = target.decode()
        path, query = text.partition("?")[::2] if text.startswith("/") else urlsplit(text)[2:4]
        segments = path.split("/")
        if "%" in path:
            segments = [unquote(segment, errors="strict") for segment in segments]
        return segments, parse_qs(query, keep_blank_values=True, errors="strict") if query else {}
    except ValueError:
        raise BadRequest("The URL is not percent-encoded UTF-8.") from None


def parse_params(params_type: type[msgspec.Struct], path_values: Mapping[str, str], query: Query) -> msgspec.Struct:
    """Return an instance of `params_type` with the fields in `path_values` and `query`.

    An invalid, unknown or repeated parameter raises `BadRequest`, because ignoring it could select the wrong messages.
    """
    is_repeatable = _get_repeatable_flags(params_type)
    values: dict[str, object] = dict(path_values)
    for name, query_values in query.items():
        if name not in is_repeatable or name in path_values:
            raise BadRequest(
                names.format_unknown_name(
                    "parameter", name, [known_name for known_name in is_repeatable if known_name not in path_values]
                )
            )
        values[name] = query_values if is_repeatable[name] else get_single_value(name, query_values)
    try:
        params = msgspec.convert(values, params_type, strict=False)
        # Only numbers and booleans need strict=False, which would also accept "null" as no filter and "60" as a date.
        for field in _get_fields(params_type) if query else ():
            if field.encode_name in query and not isinstance(getattr(params, field.name), (int, float, str)):
                msgspec.convert(values[field.encode_name], field.type)
    except msgspec.ValidationError as error:
        raise BadRequest(f"A parameter is not valid: {str(error)[:300]}.") from None
    return params


def get_single_value(name: str, query_values: list[str]) -> str:
    """Return the one value of the query parameter `name`. Raise `BadRequest` if it is repeated."""
    if len(query_values) > 1:
        raise BadRequest(f"The parameter {name} is given {len(query_values)} times. Specify it once.")
    return query_values[0]


_get_fields = cache(msgspec.structs.fields)


@cache
def _get_repeatable_flags(params_type: type[msgspec.Struct]) -> dict[str, bool]:
    return {field.encode_name: get_origin(field.type) in (list, tuple) for field in _get_fields(params_type)}
