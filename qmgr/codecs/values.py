"""The value types of both AMQP versions that Python lacks, so that a decoded value is encoded again with its type.

Most are subclasses of a built-in type, and compare equal to its values. A plain `int` is a signed 32-bit integer, or
a 64-bit one if it needs that range. A plain `float` has 64 bits.
"""

import msgspec

from qmgr.errors import BadRequest


class DecodeError(BadRequest):
    """Encoded data is malformed, truncated or nested too deeply."""


class Byte(int):
    """A signed 8-bit integer."""

    __slots__ = ()


class Short(int):
    """A signed 16-bit integer."""

    __slots__ = ()


class Long(int):
    """A signed 64-bit integer."""

    __slots__ = ()


class UByte(int):
    """An unsigned 8-bit integer."""

    __slots__ = ()


class UShort(int):
    """An unsigned 16-bit integer."""

    __slots__ = ()


class UInt(int):
    """An unsigned 32-bit integer."""

    __slots__ = ()


class ULong(int):
    """An unsigned 64-bit integer."""

    __slots__ = ()


class Timestamp(int):
    """A time in milliseconds since the Unix epoch."""

    __slots__ = ()


class Float32(float):
    """A 32-bit floating-point number."""

    __slots__ = ()


class Char(str):
    """One Unicode code point."""

    __slots__ = ()


class Symbol(str):
    """A name from a constrained domain, such as a capability or an annotation's key."""

    __slots__ = ()


class Uuid(bytes):
    """The 16 bytes of a UUID."""

    __slots__ = ()


class DecimalBits(bytes):
    """An IEEE 754 decimal number of 4, 8 or 16 bytes, in the binary integer decimal encoding."""

    __slots__ = ()


class LongString(bytes):
    """An AMQP 0-9-1 long string that is not valid UTF-8."""

    __slots__ = ()


class Array(list[object]):
    """An AMQP 1.0 array, whose elements have one type. An empty one is encoded as an array of symbols."""

    __slots__ = ()


class Described(msgspec.Struct, frozen=True):
    """An AMQP 1.0 described value. A `descriptor` that is a plain `int` or `str` is encoded as a ulong or a symbol."""

    descriptor: int | str
    value: object
