"""Table layout for terminals. The tables of rich are too slow for a fleet's number of rows."""

from collections.abc import Iterable, Sequence
from typing import Final

import click

from qmgr.cli.output import escape_text

#: Text, a number (which is right-aligned), or None for an empty cell.
Cell = str | int | None

_COLUMN_SEPARATOR: Final = "  "
#: The colours of the cells in a column of states or statuses.
_COLOURS: Final = {
    **dict.fromkeys(("running", "processed", "sent", "ok"), "green"),
    **dict.fromkeys(("retrying", "paused", "awaiting_send", "cancelled"), "yellow"),
    **dict.fromkeys(("stopped", "error", "no_handler", "failed"), "red"),
}
_COLOURED_HEADINGS: Final = frozenset({"STATE", "STATUS", "THERE"})


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], indent: str = "") -> None:
    """Print the lines of `format_table`, each prefixed with `indent`."""
    click.echo("\n".join(indent + line for line in format_table(headings, rows)))


def format_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> list[str]:
    """Return the lines of a table. Cells are escaped and never truncated, and empty columns are omitted."""
    columns = [
        _format_column(heading, cells)
        for heading, *cells in zip(headings, *rows, strict=True)
        if not cells or any(cell not in (None, "") for cell in cells)
    ]
    heading, *lines = (_COLUMN_SEPARATOR.join(row).rstrip() for row in zip(*columns, strict=True))
    return [click.style(heading, bold=True), *lines]


def print_fields(fields: Iterable[tuple[str, Cell]], indent: str = "  ") -> None:
    """Print an aligned name and value on each line. Fields with no value are omitted."""
    if rows := [(escape_text(name), _format_cell(value)) for name, value in fields if value not in (None, "")]:
        width = max(_get_display_width(name) for name, _ in rows)
        click.echo(
            "\n".join(
                f"{indent}{name}{' ' * (width - _get_display_width(name))}{_COLUMN_SEPARATOR}{value}"
                for name, value in rows
            )
        )


def style_state(state: str) -> str:
    """Return `state` styled with its colour, if it has one."""
    return click.style(state, fg=_COLOURS[state]) if state in _COLOURS else state


def _format_column(heading: Cell, cells: list[Cell]) -> list[str]:
    texts = [_format_cell(cell) for cell in (heading, *cells)]
    widths = [_get_display_width(text) for text in texts]
    column_width = max(widths)
    if heading in _COLOURED_HEADINGS:
        texts = [style_state(text) for text in texts]
    if any(isinstance(cell, int) for cell in cells):
        return [" " * (column_width - width) + text for text, width in zip(texts, widths, strict=True)]
    return [text + " " * (column_width - width) for text, width in zip(texts, widths, strict=True)]


def _format_cell(cell: Cell) -> str:
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else escape_text(str(cell))


def _get_display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
