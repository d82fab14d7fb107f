"""Converts headers between Kafka, where values are bytes, and qmgr, where they are typed."""

from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from typing import Any, Final

import msgspec

from qmgr.api.properties import NO_PROPERTIES, Properties, select_set_properties

RECIPIENT: Final = "RecipientCode"
KEY: Final = "Kafka.Key"
TOMBSTONE: Final = "Kafka.Tombstone"
MESSAGE_ID: Final = "qmgr-id"

_MILLISECOND: Final = timedelta(milliseconds=1)
_JSON: Final = msgspec.json.Encoder(decimal_format="number")


def decode_headers(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return Kafka's header `pairs` as a dict. Values stay bytes, except `RECIPIENT`. A repeated name gives a list.

    `TOMBSTONE` is omitted, because only a null record value may set it.
    """
    headers: dict[str, Any] = {}
    for name, value in pairs:
        if name == TOMBSTONE:
            continue
        if name == RECIPIENT and value is not None:
            value = value.decode(errors="backslashreplace")
        if name not in headers:
            headers[name] = value
        elif isinstance(headers[name], list):
            headers[name].append(value)
        else:
            headers[name] = [headers[name], value]
    return headers


def encode_headers(headers: Mapping[str, Any]) -> list[tuple[str, str | bytes | None]]:
    """Return `headers` as Kafka's pairs, without `TOMBSTONE` and values of None.

    Raises `UnicodeEncodeError` for a name with a surrogate, on which the producer would crash the process.
    """
    "".join(map(str, headers)).encode()
    return [(name, encode_value(value)) for name, value in headers.items() if value is not None and name != TOMBSTONE]


def build_property_headers(properties: Properties) -> dict[str, Any]:
    """Return a header, such as `qmgr-content-type`, for each of `properties` that is set and not empty."""
    if properties is NO_PROPERTIES:
        return {}
    values = select_set_properties(properties)
    return {f"qmgr-{name.replace('_', '-')}": value for name, value in values.items() if value}


def get_record_value(headers: Mapping[str, Any], body: bytes) -> bytes | None:
    """Return `body`, or None for a tombstone. Raises `ValueError` if `TOMBSTONE` is invalid or contradicts `body`."""
    flag = headers.get(TOMBSTONE)
    if flag is None:
        return body
    text = encode_value(flag).lower()
    if text in (b"0", b"false"):
        return body
    if text not in (b"1", b"true"):
        raise ValueError(f"{TOMBSTONE} must be true or false, not {flag!r}")
    if body:
        raise ValueError(f"{TOMBSTONE} is true, but the body has {len(body):,} bytes. Remove the header or the body")
    return None


def encode_value(value: object) -> bytes:
    """Encode a header value or key: scalars as text, booleans as 1 or 0, and lists and maps as JSON."""
    if type(value) is str:
        return value.encode()
    if type(value) is int:
        return b"%d" % value
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, bool):
        return b"1" if value else b"0"
    json_value = _to_json_compatible(value)
    return _JSON.encode(json_value) if isinstance(json_value, (list, dict)) else str(json_value).encode()


def _to_json_compatible(value: object) -> object:
    if isinstance(value, timedelta):
        return value // _MILLISECOND
    if isinstance(value, (date, time)):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {name: _to_json_compatible(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_json_compatible(item) for item in value]
    return value
