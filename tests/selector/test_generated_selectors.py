"""Compares seeded random selectors with SQLite, which has the same logic for operands of one type."""

import sqlite3
from contextlib import closing, suppress
from random import Random

import pytest

from qmgr.errors import BadRequest
from qmgr.selector import compile_selector

COLUMNS = ["m", "n", "s", "t", "b"]


def generate_string(random, alphabet="ab%_!'я"):
    return "".join(random.choices(alphabet, k=random.randrange(5)))


def quote_string(text):
    return "'" + text.replace("'", "''") + "'"


def generate_number(random, depth):
    if depth and random.random() < 0.5:
        left, right = generate_number(random, depth - 1), generate_number(random, depth - 1)
        return random.choice([f"{left} + {right}", f"{left} - {right}", f"{left} * {right}", f"- ({left})"])
    # Only integers are divided: a float divided by zero is NULL in SQLite, and infinite in Java.
    return random.choice(["m", "n", "(m / n)", str(random.randint(-3, 3)), "1.5"])


def generate_condition(random, depth):
    if depth and random.random() < 0.7:
        left, right = generate_condition(random, depth - 1), generate_condition(random, depth - 1)
        return random.choice([f"{left} AND {right}", f"{left} OR {right}", f"({left})", f"NOT {left}"])
    first, second, third = (generate_number(random, 2) for _ in range(3))
    negation, literal = random.choice(["", "NOT "]), quote_string(generate_string(random))
    pattern_items = ["a", "b", "я", "%", "%", "_", "!%", "!_", "!!", "'"]
    return random.choice(
        [
            f"{first} {random.choice(['=', '<>', '<', '<=', '>', '>='])} {second}",
            f"{first} {negation}BETWEEN {second} AND {third}",
            f"s {random.choice(['=', '<>'])} {random.choice(['t', literal])}",
            f"s {negation}IN ('', 'a', {literal})",
            f"m {negation}IN (1, -2)",
            f"t {negation}LIKE {quote_string(generate_string(random, pattern_items))} ESCAPE '!'",
            f"{random.choice(COLUMNS)} IS {negation}NULL",
            "b",
        ]
    )


def generate_row(random):
    values = [random.randint(-3, 3), random.randint(-3, 3), generate_string(random), generate_string(random)]
    return [None if random.random() < 0.2 else value for value in (*values, random.random() < 0.5)]


@pytest.mark.parametrize("selector_count", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_selectors_match_the_same_rows_as_sqlite(selector_count):
    random = Random(selector_count)
    rows = [generate_row(random) for _ in range(30)]
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"CREATE TABLE messages ({', '.join(COLUMNS)})")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?, ?)", rows)
        for _ in range(selector_count):
            text = generate_condition(random, 3)
            selector = compile_selector(text)
            matched_rows = [selector.matches(dict(zip(COLUMNS, row, strict=True))) for row in rows]
            expected_rows = [value == 1 for (value,) in database.execute(f"SELECT {text} FROM messages ORDER BY rowid")]
            assert matched_rows == expected_rows, text


@pytest.mark.parametrize("selector_count", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_mutated_selectors_are_rejected_or_evaluate_without_error(selector_count):
    random = Random(selector_count)
    fragments = [*"()'\"-+*/=<>,.%_\0\n\ud800²٣ſ", " NOT ", " NULL ", " IN ", "0x", "e9", "L", "9" * 30, " TRUE "]
    values = [None, True, 0, -(1 << 63), 1e308, float("nan"), "", "a", b"a", [], {}, 10**400]
    accepted_count = 0
    for _ in range(selector_count):
        text = generate_condition(random, 2)
        offset = random.randrange(len(text))
        text = text[:offset] + random.choice(fragments) + text[offset + random.randrange(3) :]
        with suppress(BadRequest):
            assert compile_selector(text).matches({name: random.choice(values) for name in COLUMNS}) in (True, False)
            accepted_count += 1
    assert 0 < accepted_count < selector_count
