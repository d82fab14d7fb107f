"""Selects the rows and attributes that a DISPLAY requests, by a generic name, TYPE, WHERE and a list of attributes."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, Final

from qmgr.config import names
from qmgr.errors import BadRequest, NotFound
from qmgr.mqsc import keywords
from qmgr.mqsc.parameters import Parameters
from qmgr.mqsc.report import Row

_IDENTIFYING_ATTRIBUTES: Final = ("QUEUE", "CHANNEL", "QMNAME", "TYPE", "CHLTYPE", "STATUS")


def matches_generic_name(name: str, pattern: str) -> bool:
    """Return whether `name` matches the generic name `pattern`."""
    return name.startswith(pattern[:-1]) if pattern.endswith("*") else name == pattern


_OPERATORS: Final[dict[str, Callable[[Any, Any], bool]]] = {
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "LK": matches_generic_name,
    "NL": lambda name, pattern: not matches_generic_name(name, pattern),
}


def read_generic_name(parameters: Parameters) -> str:
    """Return a name, or a prefix followed by an asterisk. The node reads it as an equivalent glob."""
    name = parameters.read_name()
    if any(character in name.removesuffix("*") for character in "*?[]") or len(name) > 256:
        raise BadRequest("A generic name is the start of a name and one asterisk, as in SHOP*.")
    return name


def select_rows(parameters: Parameters, rows: Iterable[Row], name_attribute: str) -> list[Row]:
    """Return the rows that the command selects. `name_attribute` is the attribute that holds a row's name."""
    name, all_rows = read_generic_name(parameters), sorted(rows, key=lambda row: row[name_attribute])
    selected_rows = [row for row in all_rows if matches_generic_name(str(row[name_attribute]), name)]
    if not selected_rows and not name.endswith("*"):
        raise NotFound(
            names.format_unknown_name(parameters.statement.kind, name, [str(row[name_attribute]) for row in all_rows])
        )
    for parameter in ("TYPE", "CHLTYPE"):
        if (
            parameters.statement.get_value(parameter)
            and (requested_type := (parameters.read_text(parameter) or "").upper()) != "ALL"
        ):
            requested_type = keywords.KIND_SYNONYMS.get(requested_type, requested_type)
            selected_rows = [row for row in selected_rows if row.get("TYPE", row.get("CHLTYPE")) == requested_type]
    if (condition := parameters.read_values("WHERE")) is not None:
        selected_rows = _filter_rows(condition, selected_rows)
    if not selected_rows:
        parameters.add_note("Nothing matches.")
    return select_attributes(parameters, selected_rows)


def select_attributes(parameters: Parameters, rows: list[Row]) -> list[Row]:
    """Return `rows` with only the attributes that the command lists, or with all if it lists none."""
    is_all_requested = parameters.read_flag("ALL")
    parameters.read_flag("CURRENT")
    requested_attributes = [
        attribute
        for attribute in parameters.list_unused_parameters()
        if not rows or any(attribute in row for row in rows)
    ]
    for attribute in requested_attributes:
        parameters.read_values(attribute)
    if is_all_requested or not requested_attributes:
        return rows
    return [
        {
            attribute: value
            for attribute, value in row.items()
            if attribute in _IDENTIFYING_ATTRIBUTES or attribute in requested_attributes
        }
        for row in rows
    ]


def _filter_rows(condition: tuple[str, ...], rows: list[Row]) -> list[Row]:
    if len(condition) != 3 or condition[1] not in _OPERATORS:
        raise BadRequest(f"WHERE is written as in WHERE(CURDEPTH GT 0), with one of {', '.join(_OPERATORS)}.")
    attribute, comparison, text = condition
    rows_with_attribute = [row for row in rows if attribute in row]
    if rows and not rows_with_attribute:
        raise BadRequest(names.format_unknown_name("attribute", attribute, list(rows[0]), " to filter by"))
    value: str | int = text.strip()
    if rows_with_attribute and isinstance(rows_with_attribute[0][attribute], int):
        if not text.isdecimal() or len(text) > 20 or comparison in ("LK", "NL"):
            raise BadRequest(f"{attribute} is a number. Compare it with one, as in WHERE({attribute} GT 0).")
        value = int(text)
    return [row for row in rows_with_attribute if _OPERATORS[comparison](row[attribute], value)]
