"""Encodes and decodes message headers. Every type that a put accepts is decoded as the same type."""

from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Final, TypeAlias

import msgpack
import msgspec

from qmgr.api.limits import MAX_HEADER_DEPTH, MAX_HEADERS
from qmgr.errors import BadRequest, Corrupt, TooLarge

Headers = Mapping[str, Any]

_SCALAR_TYPES: Final = frozenset({str, bytes, int, float, bool, type(None)})
_CONTAINER_TYPES: Final = frozenset({dict, list, tuple})
_Scalar: TypeAlias = str | int | float | bool | None
#: msgspec is several times faster than msgpack, and has the same encoding, for headers that need no extension type.
_encode_plain: Final = msgspec.msgpack.Encoder().encode
_decode_plain: Final = msgspec.msgpack.Decoder(dict[str, _Scalar | list[_Scalar] | dict[str, _Scalar]]).decode
_MICROSECOND: Final = timedelta(microseconds=1)
#: Indexed by msgpack extension code: the type, its formatter and its parser. datetime precedes date, its base class.
_EXTENSIONS: Final[list[tuple[type, Callable[[Any], str], Callable[[str], object]]]] = [
    (datetime, datetime.isoformat, datetime.fromisoformat),
    (date, date.isoformat, date.fromisoformat),
    (time, time.isoformat, time.fromisoformat),
    (timedelta, lambda value: str(value // _MICROSECOND), lambda text: int(text) * _MICROSECOND),
    (Decimal, str, Decimal),
    (int, str, int),
]


def encode(headers: Headers) -> bytes:
    """Return `headers` as msgpack. Raises `BadRequest` for an unsupported name or value, and `TooLarge`."""
    is_plain = type(headers) is dict
    if not is_plain and not isinstance(headers, Mapping):
        raise BadRequest(f"Headers must be a mapping of names to values, not {type(headers).__name__}.")
    for name, value in headers.items():
        if type(name) is not str or type(value) not in _SCALAR_TYPES:
            is_plain &= _validate_value(value, 1) if type(name) is str else _validate_value({name: value}, 0)
    try:
        try:
            data = _encode_plain(headers) if is_plain else _encode_extended(headers)
        except OverflowError:
            data = _encode_extended(headers)
    except ValueError as error:
        raise BadRequest(f"A header cannot be stored: {error}.") from None
    if len(data) > MAX_HEADERS:
        raise TooLarge(f"The headers have {len(data):,} bytes, and the limit is {MAX_HEADERS:,}. Use the body.")
    return data


def decode(data: bytes | None) -> dict[str, Any]:
    """Return the headers in `data`, or an empty dict for None. Raises `Corrupt`."""
    if data is None:
        return {}
    try:
        plain_headers: dict[str, Any] = _decode_plain(data)
        return plain_headers
    except (msgspec.DecodeError, ValueError):
        pass
    try:
        headers = msgpack.unpackb(data, ext_hook=lambda code, text: _EXTENSIONS[code][2](text.decode()))
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise Corrupt(f"The message's headers cannot be decoded: {error}.") from None
    if not isinstance(headers, dict):
        raise Corrupt("The message's headers are not a map.")
    return headers


def _validate_value(value: object, depth: int) -> bool:
    """Raise if `value` cannot be a header. Return whether it consists only of scalars, dicts, lists and tuples."""
    if depth > MAX_HEADER_DEPTH:
        raise TooLarge(f"A header is nested more than {MAX_HEADER_DEPTH} levels deep.")
    is_plain = type(value) in _CONTAINER_TYPES
    items: Iterable[object]
    if isinstance(value, (list, tuple)):
        items = value
    elif type(value) is dict or isinstance(value, Mapping):
        items = value.values()
        for name in value:
            if not isinstance(name, str):
                raise BadRequest(f"Names of headers, and keys of maps in them, must be text, not {name!r}.")
            is_plain &= type(name) is str
    else:
        return type(value) in _SCALAR_TYPES
    for item in items:
        if type(item) not in _SCALAR_TYPES or depth == MAX_HEADER_DEPTH:
            is_plain &= _validate_value(item, depth + 1)
    return is_plain


def _encode_extended(headers: Headers) -> bytes:
    data: bytes = msgpack.Packer(default=_encode_extension, buf_size=512).pack(headers)
    return data


def _encode_extension(value: object) -> object:
    for code, (value_type, format_value, _) in enumerate(_EXTENSIONS):
        if isinstance(value, value_type):
            return msgpack.ExtType(code, format_value(value).encode())
    if isinstance(value, Mapping):
        return dict(value)
    raise BadRequest(
        f"A header cannot hold a {type(value).__name__}. "
        "Use text, bytes, a number, a boolean, a time, a duration, a list, a map or None."
    )
