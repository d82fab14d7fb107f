"""Converts header values between the native format and both AMQP versions. No conversion fails.

A value that the target format cannot express becomes text. docs/reference/message-formats.md has the table.
"""

import reprlib
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Final

from qmgr.api.limits import MAX_HEADER_DEPTH
from qmgr.codecs.amqp091_tables import MAX_SHORT_STRING, encode_field
from qmgr.codecs.metadata import convert_to_datetime, convert_to_unix_ms
from qmgr.codecs.values import (
    Byte,
    DecimalBits,
    Described,
    Float32,
    Long,
    Short,
    Timestamp,
    UByte,
    UInt,
    ULong,
    UShort,
    Uuid,
)

DEATH_HEADER: Final = "x-death"

_COMMON_TYPES: Final = frozenset({str, bytes, float, bool, type(None)})
_BASE_TYPES: Final[tuple[type, ...]] = (int, float, str, bytes)
_SIGNED_TYPES: Final = frozenset({Byte, Short, Long, Float32})
#: Several AMQP 0-9-1 clients read no unsigned field, and JMS has no unsigned property.
_WIDER_SIGNED_TYPES: Final[dict[type, type]] = {UByte: Short, UShort: int, UInt: Long, ULong: Long}
#: By the size in bytes of an IEEE 754 decimal: the bits of its exponent, the exponent's bias, and its digits.
_DECIMAL_FORMATS: Final = {4: (8, 101, 7), 8: (10, 398, 16), 16: (14, 6176, 34)}


def convert_to_native(headers: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `headers` with only the types that a Python put accepts."""
    return _convert_map(headers, _convert_scalar_to_native, _format_name, 1)


def convert_to_amqp091(headers: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `headers` with only the names and types that an AMQP 0-9-1 field table can hold."""
    return _widen_death_counts(_convert_map(headers, _convert_scalar_to_amqp091, _format_short_name, 1))


def convert_to_amqp10(headers: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `headers` with only the types of AMQP 1.0."""
    return _widen_death_counts(_convert_map(headers, _convert_scalar_to_amqp, _format_name, 1))


def format_uuid(value: bytes) -> str:
    """Return the canonical text of the 16-byte UUID `value`."""
    digits = value.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def truncate_text(text: str, max_size: int) -> str:
    """Return the longest prefix of `text` that has at most `max_size` bytes of UTF-8."""
    return text.encode()[:max_size].decode(errors="ignore")


def _convert_map(
    mapping: Mapping[Any, Any], convert_scalar: Callable[[Any], object], format_name: Callable[[Any], str], depth: int
) -> dict[str, Any]:
    def convert_value(value: object, value_depth: int) -> object:
        if type(value) in _COMMON_TYPES:
            return value
        while isinstance(value, Described):
            value = value.value
        if not isinstance(value, (dict, list)):
            return convert_scalar(value)
        if value and value_depth >= MAX_HEADER_DEPTH:
            return reprlib.repr(value)
        if isinstance(value, dict):
            return _convert_map(value, convert_scalar, format_name, value_depth + 1)
        return [convert_value(item, value_depth + 1) for item in value]

    return {format_name(name): convert_value(value, depth) for name, value in mapping.items()}


def _format_name(name: object) -> str:
    return name if type(name) is str else str(_convert_scalar_to_native(name))


def _format_short_name(name: object) -> str:
    text = _format_name(name)
    return text if 4 * len(text) <= MAX_SHORT_STRING else truncate_text(text, MAX_SHORT_STRING)


def _convert_scalar_to_native(value: object) -> object:
    if type(value) in _COMMON_TYPES:
        return value
    if isinstance(value, Timestamp):
        return convert_to_datetime(value) or int(value)
    if isinstance(value, Uuid):
        return format_uuid(value)
    if isinstance(value, DecimalBits):
        return _decode_decimal(value)
    for base_type in _BASE_TYPES:
        if isinstance(value, base_type):
            return base_type(value)
    return value if isinstance(value, (Decimal, date, time, timedelta)) else str(value)


def _convert_scalar_to_amqp(value: Any) -> object:
    """Return `value` in a type that both AMQP versions have."""
    value_type = type(value)
    if value_type in _COMMON_TYPES or value_type in _SIGNED_TYPES:
        return value
    if value_type is int or value_type in _WIDER_SIGNED_TYPES:
        return _WIDER_SIGNED_TYPES.get(value_type, int)(value) if -(1 << 63) <= value < 1 << 63 else str(value)
    value = _convert_scalar_to_native(value)
    if isinstance(value, datetime):
        return Timestamp(convert_to_unix_ms(value))
    if isinstance(value, (date, time)):
        return value.isoformat()
    if isinstance(value, timedelta):
        return Long(value // timedelta(milliseconds=1))
    if isinstance(value, int):
        return _convert_scalar_to_amqp(value)
    return value if type(value) in _COMMON_TYPES else str(value)


def _convert_scalar_to_amqp091(value: object) -> object:
    if isinstance(value, (Decimal, DecimalBits)):
        value = _convert_scalar_to_native(value)
        try:
            encode_field(value)
        except ValueError:
            return str(value)
        return value
    value = _convert_scalar_to_amqp(value)
    if isinstance(value, Timestamp) and value < 0:
        # A timestamp is unsigned in AMQP 0-9-1.
        utc_time = convert_to_datetime(value)
        return utc_time.isoformat() if utc_time else Long(value)
    return value


def _widen_death_counts(headers: dict[str, Any]) -> dict[str, Any]:
    """Give each count in `x-death` 64 bits, since Java applications cast it to `Long`."""
    deaths = headers.get(DEATH_HEADER)
    for death in deaths if isinstance(deaths, list) else ():
        if isinstance(death, dict) and type(death.get("count")) is int:
            death["count"] = Long(death["count"])
    return headers


def _decode_decimal(data: bytes) -> Decimal:
    exponent_width, bias, digit_count = _DECIMAL_FORMATS[len(data)]
    bits, sign_shift = int.from_bytes(data), 8 * len(data) - 1
    sign = "-" if bits >> sign_shift else ""
    combination = bits >> sign_shift - 5 & 0b11111
    if combination >= 0b11110:
        return Decimal("NaN" if combination & 1 else f"{sign}Infinity")
    # If the two bits after the sign are set, the exponent follows them, and the coefficient has the prefix 0b100.
    has_prefix = combination >= 0b11000
    coefficient_width = sign_shift - exponent_width - 2 * has_prefix
    exponent = bits >> coefficient_width & (1 << exponent_width) - 1
    coefficient = bits & (1 << coefficient_width) - 1 | 4 * has_prefix << coefficient_width
    return Decimal(f"{sign}{coefficient if coefficient < 10**digit_count else 0}E{exponent - bias}")
