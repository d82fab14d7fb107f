"""The operations of selectors, on the values of JMS: booleans, 64-bit integers, floats, strings and NULL.

None represents both NULL and the truth value *unknown*. No operation raises, whatever a header contains.
"""

import math
import operator
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from typing import Any, Final, TypeAlias

from qmgr.selector.syntax import MAX_LONG, MIN_LONG


class ValueType(Enum):
    """A set of values that can be compared with each other. Each member's value describes it in an error."""

    BOOLEAN = "a condition"
    NUMBER = "a number"
    STRING = "a string"


class Opaque:
    """A value that JMS has no type for, such as bytes or a list. It is not NULL, and no comparison holds for it."""


Value: TypeAlias = bool | int | float | str | Opaque | None
Number: TypeAlias = int | float

_OPAQUE: Final = Opaque()
VALUE_TYPES: Final[dict[type, ValueType]] = {
    bool: ValueType.BOOLEAN,
    int: ValueType.NUMBER,
    float: ValueType.NUMBER,
    str: ValueType.STRING,
}
_NUMBER_CLASSES: Final = frozenset({int, float})
EQUALITY_OPERATORS: Final[dict[str, Callable[[Any, Any], bool]]] = {"=": operator.eq, "<>": operator.ne}
COMPARISON_OPERATORS: Final[dict[str, Callable[[Any, Any], bool]]] = {
    **EQUALITY_OPERATORS,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def convert_value(value: object) -> Value:
    """Return the value that a selector sees for the header `value`."""
    if value is None or type(value) is str or type(value) is bool:
        return value
    if isinstance(value, int) and MIN_LONG <= value <= MAX_LONG:
        return int(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, (int, float, Decimal)):
        try:
            return float(value)
        except (OverflowError, ValueError):
            return _OPAQUE
    return _OPAQUE


def compare_values(symbol: str, left: Value, right: Value) -> bool | None:
    """Return the result of the comparison `symbol`: unknown if an operand is NULL, and false if their types differ."""
    if left is None or right is None:
        return None
    left_class, right_class = type(left), type(right)
    if left_class in _NUMBER_CLASSES and right_class in _NUMBER_CLASSES:
        return COMPARISON_OPERATORS[symbol](left, right)
    compare = EQUALITY_OPERATORS.get(symbol)
    return compare is not None and left_class is right_class and left is not _OPAQUE and compare(left, right)


def calculate_value(symbol: str, left: Value, right: Value) -> Number | None:
    """Return the result of the arithmetic operator `symbol` as Java computes it, or NULL if Java has none."""
    if not (type(left) is int or type(left) is float) or not (type(right) is int or type(right) is float):
        return None
    result = _ARITHMETIC_OPERATORS[symbol](left, right)
    return (result - MIN_LONG) % (1 << 64) + MIN_LONG if type(result) is int else result


def _divide_numbers(dividend: Number, divisor: Number) -> Number | None:
    if type(dividend) is int and type(divisor) is int:
        if not divisor:
            return None
        quotient = abs(dividend) // abs(divisor)
        return quotient if (dividend < 0) == (divisor < 0) else -quotient
    return dividend / divisor if divisor else dividend * math.copysign(math.inf, divisor)


_ARITHMETIC_OPERATORS: Final[dict[str, Callable[[Number, Number], Number | None]]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide_numbers,
}
