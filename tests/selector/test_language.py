"""The syntax, the types and the three-valued logic of selectors."""

import math
import re
from datetime import date
from decimal import Decimal
from enum import IntEnum, StrEnum

import pytest

from qmgr.api.limits import MAX_LIKE_SEARCH_WIDTH, MAX_SELECTOR_DEPTH, MAX_SELECTOR_LENGTH
from qmgr.errors import BadRequest
from qmgr.selector import compile_selector


class Size(IntEnum):
    LARGE = 3


class Color(StrEnum):
    RED = "red"


VARIABLES = {
    "age": 17,
    "weight": 2.5,
    "country": "UK",
    "quote": "it's",
    "digits": "17",
    "yes": True,
    "no": False,
    "one": 1,
    "null_value": None,
    "content-type": "text/plain",
    'a"b': 1,
    "магазин": "Москва",
    "$price_2": Decimal("9.50"),
    "note": 1,
    "index": 1,
    "order": 1,
    "data": b"UK",
    "items": ["UK"],
    "day": date(2027, 1, 1),
    "nan": math.nan,
    "signaling_nan": Decimal("sNaN"),
    "huge": 10**400,
    "unsigned": (1 << 64) - 1,
    "size": Size.LARGE,
    "color": Color.RED,
    "lines": "a\nb",
}
TRUE_SELECTORS = r"""
    TRUE
    yes
    not no
    yes = true AnD no <> TRUE
    country = 'UK' AND age = 17 AND weight > 2
    age = 17.0 AND weight <> 2 AND age >= 17 AND age <= 17 AND age < 18
    quote = 'it''s'
    "content-type" = 'text/plain' AND "a""b" = 1
    магазин = 'Москва' AND $price_2 = 9.5
    note = index AND order = 1
    age = 0x11 AND age = 021 AND age = 17L AND age = +17 AND -age = -17 AND - -age = 17
    weight = 25e-1 AND weight = .25E1 AND weight = 2.5f AND 7. = 7d AND 7E3 = 7000
    -9223372036854775808 < 9223372036854775807
    1 + 2 * 3 = 7 AND (1 + 2) * 3 = 9 AND 10 - 3 - 2 = 5 AND 24 / 4 / 2 = 3 AND age-1=16
    7 / 2 = 3 AND -7 / 2 = -3 AND 7 / -2 = -3 AND 7 / 2.0 = 3.5
    9223372036854775807 + 1 = -9223372036854775808
    1.0 / 0 > 1e308 AND -1 / 0.0 < -1e308
    age BETWEEN 15 AND 19 AND age BETWEEN 17 AND 17 AND age NOT BETWEEN 18 AND 19
    age BETWEEN one + 1 AND 10 * 2 AND yes
    age NOT BETWEEN missing AND 16
    country IN ('US', 'UK') AND country NOT IN ('uk') AND age IN (-1, 17.0) AND yes IN (TRUE)
    age NOT IN ('17')
    country LIKE 'U_' AND country LIKE '%' AND country LIKE 'UK%%' AND country NOT LIKE 'u%'
    lines LIKE 'a_b' AND lines LIKE 'a%b' AND магазин LIKE '_оскв_'
    '_foo' LIKE '\_%' ESCAPE '\' AND 'bar' NOT LIKE '\_%' ESCAPE '\' AND '5%!' LIKE '5!%!!' ESCAPE '!'
    missing IS NULL AND null_value IS NULL AND Age IS NULL AND age IS NOT NULL AND data IS NOT NULL
    yes OR no AND no
    NOT no AND yes
    NOT age = 1
    missing = 1 OR yes
    (age = 17) = yes
    nan <> nan AND unsigned > 9223372036854775807
    size = 3 AND color = 'red' AND color IN ('red') AND color LIKE 'r%'
"""
FALSE_SELECTORS = """
    FALSE
    country = 'uk'
    digits = 17
    digits <> 17
    digits > 1
    age = '17'
    yes = one
    one = TRUE
    yes > 0
    yes IN (1)
    one IN (TRUE)
    country >= country
    age LIKE '17'
    digits BETWEEN 1 AND 20
    digits NOT BETWEEN 1 AND 2
    data = 'UK' OR items = 'UK' OR items IN ('UK') OR day = day OR day <> data OR day > 0
    nan = nan OR nan < 1 OR signaling_nan < 1 OR huge > 1
    missing = 1 AND no
    age BETWEEN 19 AND 15
    age BETWEEN missing AND 16
    country LIKE 'U' OR country LIKE '.*' OR country LIKE 'UK_' OR country LIKE 'UK%K' OR country LIKE ''
"""
UNKNOWN_SELECTORS = """
    missing
    age
    missing = 1
    missing <> 1
    missing = missing
    null_value = 'a'
    missing + 1 > 0
    -missing < 0
    country + 1 > 0
    yes * 2 = 2
    1 / 0 = 0
    missing IN ('a')
    missing NOT IN ('a')
    missing LIKE '%'
    missing NOT LIKE 'a'
    missing BETWEEN 1 AND 2
    missing NOT BETWEEN 1 AND 2
    missing = 1 AND yes
    missing = 1 OR no
    one AND yes
"""


@pytest.mark.parametrize(
    ("selectors", "expected_results"),
    [(TRUE_SELECTORS, (True, False)), (FALSE_SELECTORS, (False, True)), (UNKNOWN_SELECTORS, (False, False))],
    ids=["true", "false", "unknown"],
)
def test_selector_and_its_negation_match_as_jms_specifies(selectors, expected_results):
    for text in selectors.strip().splitlines():
        results = compile_selector(text).matches(VARIABLES), compile_selector(f"NOT ({text})").matches(VARIABLES)
        assert results == expected_results, text


@pytest.mark.parametrize("text", ["", " \t\n"])
def test_blank_selector_matches_every_message(text):
    assert compile_selector(text).matches({})


def test_selector_lists_its_identifiers():
    assert compile_selector("a = 'b' AND \"c d\" + e > 1").identifiers == {"a", "c d", "e"}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("a =", "unexpected end after 'a ='"),
        ("(a = 1", "unexpected end"),
        ("a = 1 b", "unexpected 'b' at character 7"),
        ("a != 1", "The inequality operator is <>"),
        ("a == 1", "The equality operator is ="),
        ("a = NULL", "IS NULL"),
        ("a = 'b", "no closing quote"),
        ("a = 1 = 2", "unexpected '= 2'"),
        ("a = 09", "unexpected '09'"),
        ("a = 1x", "unexpected '1x'"),
        ("a.b = 1", "unexpected '.b = 1' at character 2"),
        ("like = 1", "unexpected 'like = 1' at character 1"),
        ("a IN ()", "unexpected ')'"),
        ("a LIKE b", "unexpected 'b'"),
        ("a = 9223372036854775808", "does not fit in 64 bits"),
        ("a = " + "9" * 4000, "does not fit in 64 bits"),
        ("a = 1e999", "out of range"),
        ("a + 1", "a selector needs a condition, not a number"),
        ("'a'", "a selector needs a condition, not a string"),
        ("a AND 1", "AND needs a condition, not a number"),
        ("NOT 'a'", "NOT needs a condition, not a string"),
        ("a > 'b'", "> needs a number, not a string"),
        ("a + TRUE = 1", "+ needs a number, not a condition"),
        ("a BETWEEN 'b' AND 'c'", "BETWEEN needs a number, not a string"),
        ("1 = 'a'", "= cannot compare a number with a string"),
        ("a IN ('b', 1)", "IN needs a list of literals of one type"),
        ('a IN ("b")', "A string is in single quotes"),
        ("1 LIKE 'a'", "LIKE needs a string, not a number"),
        ("a LIKE 'b' ESCAPE '!!'", "ESCAPE needs one character, and has 2"),
        ("a LIKE 'b!' ESCAPE '!'", "ends with its escape character '!'"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_selector_is_rejected_with_its_cause(text, expected_message):
    with pytest.raises(BadRequest, match=f"^Invalid selector: .*{re.escape(expected_message)}"):
        compile_selector(text)


def test_length_limit_is_exact():
    text = "a = 1".ljust(MAX_SELECTOR_LENGTH)
    assert compile_selector(text).matches({"a": 1})
    with pytest.raises(BadRequest, match="4,097 characters, and the limit is 4,096"):
        compile_selector(text + " ")


def test_depth_limit_counts_nested_operators_but_not_chains():
    assert compile_selector("NOT " * (MAX_SELECTOR_DEPTH - 1) + "a").matches({"a": False})
    for text in ("NOT " * MAX_SELECTOR_DEPTH + "a", "-" * 1500 + "a = 1", "(a OR " * 500 + "a" + ")" * 500):
        with pytest.raises(BadRequest, match="nested more than 32 levels"):
            compile_selector(text)
    assert compile_selector(" OR ".join(f"a={number}" for number in range(400))).matches({"a": 399})
    assert compile_selector("+".join("a" * 1000) + " = 1000").matches({"a": 1})


def test_like_search_width_is_limited_across_patterns():
    condition = f"a LIKE '%{'_' * (MAX_LIKE_SEARCH_WIDTH // 2)}%'"
    assert compile_selector(f"{condition} AND {condition}").search_width == MAX_LIKE_SEARCH_WIDTH
    with pytest.raises(BadRequest, match="need 257 comparisons for each character"):
        compile_selector(f"{condition} AND {condition} AND a LIKE '%b%'")


def test_like_does_not_backtrack():
    # A backtracking matcher would need more than 60,000 ** 500 steps, so this test would never end.
    selector = compile_selector(f"a LIKE '{'%a_' * 500}%b%'")
    assert not selector.matches({"a": "a" * 60_000})
    assert selector.matches({"a": "a" * 60_000 + "b"})
