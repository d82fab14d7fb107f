"""Generates the page of error codes from the error classes."""

from collections.abc import Iterator

from qmgr.errors import QmgrError, get_error_classes
from scripts.reference.markdown import format_prose, format_table


def iter_paragraphs() -> Iterator[str]:
    """Yield the page's paragraphs as Markdown."""
    yield "# Errors"
    yield (
        "A code is stable, and is the same in Python (`error.code`), in a command's `--json` and over HTTP. "
        "The classes are in `qmgr.errors`, and all are subclasses of `QmgrError`."
    )
    yield format_table(
        ["Code", "Class", "Exit status", "HTTP", "Meaning"], map(_build_row, sorted(get_error_classes().items()))
    )


def _build_row(entry: tuple[str, type[QmgrError]]) -> list[str]:
    code, error = entry
    parent = error.__mro__[1]
    class_text = f"`{error.__name__}`" + ("" if parent in (QmgrError, Exception) else f", a `{parent.__name__}`")
    meaning = "Any other failure." if error is QmgrError else format_prose(error.__doc__)
    return [f"`{code}`", class_text, str(error.exit_status), str(error.http_status), meaning]
