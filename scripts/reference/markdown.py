"""Markdown formatting for the generated pages."""

import inspect
import re
from collections.abc import Iterable, Sequence


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, with each cell on one line."""

    def format_row(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([format_row(headings), "|" + "---|" * len(headings), *map(format_row, rows)])


def format_prose(text: str | None) -> str:
    """Return a docstring or help text as Markdown. A paragraph that click marks with a backspace is preformatted."""
    paragraphs = inspect.cleandoc(text or "").split("\n\n")
    return "\n\n".join(
        f"```text{paragraph[1:]}\n```" if paragraph.startswith("\b") else _escape_markdown(paragraph)
        for paragraph in paragraphs
    )


def _escape_markdown(text: str) -> str:
    """Escape the characters that start emphasis or a tag, except in inline code."""
    return re.sub(r"(`[^`]*`)|([*<])", lambda match: match[1] or "\\" + match[2], text)
