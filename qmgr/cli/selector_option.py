"""The option `--where` of the commands that get or list messages."""

from typing import Final

import click


def parse_utf8_text(value: str) -> str:
    """Return the argument `value`. Raises `ValueError` if it had bytes that are not UTF-8."""
    try:
        value.encode()
    except UnicodeError:
        raise ValueError("The value is not UTF-8 text.") from None
    return value


where_option: Final = click.option(
    "--where",
    "selector",
    type=parse_utf8_text,
    metavar="SELECTOR",
    help="Only messages whose headers match this JMS selector, such as \"region = 'north'\".",
)
