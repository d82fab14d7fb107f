"""Parses the text of a selector into a tree, and decodes its literals. The grammar is that of JMS 2.0."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Final

from qmgr.errors import BadRequest

if TYPE_CHECKING:
    from lark import Lark, ParseTree

#: A keyword is a terminal of its own only where it is a whole identifier, so that `NOTE` and `index` are identifiers.
_GRAMMAR: Final = r"""
?disjunction: conjunction (_OR conjunction)*
?conjunction: negation (_AND negation)*
?negation: predicate | _NOT negation -> logical_not
?predicate: sum
    | sum COMPARATOR sum -> comparison
    | sum [negated] _BETWEEN sum _AND sum -> between
    | sum [negated] _IN "(" unary ("," unary)* ")" -> membership
    | sum [negated] _LIKE STRING [_ESCAPE STRING] -> like
    | sum _IS [negated] _NULL -> null_test
negated: _NOT
?sum: product (SIGN product)*
?product: unary (MULTIPLIER unary)*
?unary: SIGN unary -> signed
    | "(" disjunction ")"
    | (IDENTIFIER | QUOTED_IDENTIFIER) -> identifier
    | (STRING | INTEGER | FLOAT | TRUE | FALSE) -> literal

_OR: "or"i
_AND: "and"i
_NOT: "not"i
_BETWEEN: "between"i
_IN: "in"i
_LIKE: "like"i
_ESCAPE: "escape"i
_IS: "is"i
_NULL: "null"i
TRUE: "true"i
FALSE: "false"i
COMPARATOR: /<>|<=|>=|[=<>]/
SIGN: /[-+]/
MULTIPLIER: /[*\/]/
IDENTIFIER: /(?!\d)[\w$]+/
QUOTED_IDENTIFIER: /"(?:[^"]|"")++"/
STRING: /'(?:[^']|'')*+'/
FLOAT.2: /(?:(?:[0-9]++\.[0-9]*+|\.[0-9]++)(?:e[-+]?[0-9]++)?[fd]?|[0-9]++(?:e[-+]?[0-9]++[fd]?|[fd]))(?![\w$.])/i
INTEGER: /(?:0x[0-9a-f]++|0[0-7]*+|[1-9][0-9]*+)l?(?![\w$.])/i
%ignore /\s+/
"""
_EXCERPT_LENGTH: Final = 30
MIN_LONG: Final = -(1 << 63)
MAX_LONG: Final = (1 << 63) - 1


def create_error(problem: str) -> BadRequest:
    """Return the error for a selector that has `problem`, which is a sentence without its full stop."""
    return BadRequest(f"Invalid selector: {problem}.")


def parse_selector(text: str) -> ParseTree:
    """Return the tree of `text`, whose nodes are named for the grammar's rules. Raises `BadRequest`."""
    # Importing lark would lengthen the start of every node, and most never see a selector.
    from lark import UnexpectedInput, UnexpectedToken

    try:
        return _build_parser().parse(text)
    except UnexpectedInput as error:
        if isinstance(error, UnexpectedToken) and error.token.type == "$END":
            raise create_error(f"unexpected end after {text.rstrip()[-_EXCERPT_LENGTH:]!r}") from None
        offset = error.pos_in_stream or 0
        excerpt = text[offset : offset + _EXCERPT_LENGTH]
        raise create_error(f"unexpected {excerpt!r} at character {offset + 1}{_get_hint(text, offset)}") from None


def decode_quoted(text: str) -> str:
    """Return the content of a string literal or a quoted identifier, in which a doubled quote represents one."""
    quote = text[0]
    return text[1:-1].replace(quote * 2, quote)


def decode_integer(text: str, *, is_negative: bool) -> int:
    """Return the value of an integer literal in Java's syntax. Raises `BadRequest` unless it fits in 64 bits."""
    digits = text.lower().removesuffix("l")
    magnitude = int(digits, 16 if digits.startswith("0x") else 8 if digits.startswith("0") else 10)
    value = -magnitude if is_negative else magnitude
    if not MIN_LONG <= value <= MAX_LONG:
        raise create_error(f"the integer {text[:_EXCERPT_LENGTH]} does not fit in 64 bits")
    return value


def decode_float(text: str) -> float:
    """Return the value of a floating-point literal in Java's syntax. Raises `BadRequest` if it overflows."""
    value = float(text.rstrip("fFdD"))
    if math.isinf(value):
        raise create_error(f"the number {text[:_EXCERPT_LENGTH]} is out of range")
    return value


def _get_hint(text: str, offset: int) -> str:
    remainder = text[offset:]
    if remainder.startswith("!="):
        return ". The inequality operator is <>"
    if remainder.startswith("=") and text[:offset].endswith("="):
        return ". The equality operator is ="
    if remainder[:4].upper() == "NULL":
        return ". Test for a missing header with IS NULL"
    if remainder.count("'") % 2:
        return ". A string has no closing quote"
    return ""


def load_parser() -> Iterator[None]:
    """Build the parser unless it exists, and yield after each step. A first `parse_selector` does it in one step."""
    if not _build_parser.cache_info().currsize:
        importlib.import_module("lark")
        yield
        _build_parser()
        yield


@cache
def _build_parser() -> Lark:
    from lark import Lark

    return Lark(_GRAMMAR, start="disjunction", parser="lalr", lexer="basic")
