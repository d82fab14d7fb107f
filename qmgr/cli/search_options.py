"""The options with which `qmgr message` selects messages."""

from collections.abc import Callable
from typing import Any, Final, TypeVar

import click

from qmgr.api.limits import MAX_SEARCH_TEXT
from qmgr.api.status import Status
from qmgr.cli import completion, parameters
from qmgr.cli.selector_option import parse_utf8_text, where_option

F = TypeVar("F", bound=Callable[..., Any])


def _parse_search_text(value: str) -> str:
    if not 0 < len(value) <= MAX_SEARCH_TEXT:
        raise ValueError(f"The text must have 1 to {MAX_SEARCH_TEXT:,} characters, but it has {len(value):,}.")
    return parse_utf8_text(value)


class_option: Final = click.option(
    "--class",
    "message_class",
    type=parameters.parse_name,
    metavar="CLASS",
    shell_complete=completion.complete_classes,
    help="Only messages of this class.",
)
contains_option: Final = click.option(
    "--contains", type=_parse_search_text, metavar="TEXT", help="Only messages whose body has this text, in this case."
)
_SEARCH_OPTIONS: Final = (
    where_option,
    contains_option,
    click.option(
        "--queue",
        type=parameters.parse_name,
        metavar="QUEUE",
        shell_complete=completion.complete_queues,
        help="Only messages that are in this queue, or are sent to a queue of this name.",
    ),
    click.option(
        "--destination",
        type=parameters.parse_name,
        metavar="NODE",
        shell_complete=completion.complete_nodes,
        help="Only messages for this node.",
    ),
    class_option,
    click.option(
        "--status",
        type=click.Choice([status.value for status in Status]),
        callback=lambda ctx, option, value: value and Status(value),
        help="Only messages with this status.",
    ),
    click.option(
        "--since",
        type=parameters.parse_timestamp,
        metavar="TIME",
        help='Only messages stored since then: "2h" ago, or "2026-03-01 14:00".',
    ),
    click.option("--until", type=parameters.parse_timestamp, metavar="TIME", help="Only messages stored before then."),
)


def add_search_options(command: F) -> F:
    """Give `command` one option for each of `FILTER_FIELDS`, under that name."""
    for add_option in reversed(_SEARCH_OPTIONS):
        command = add_option(command)
    return command
