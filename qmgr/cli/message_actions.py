"""Retries, cancels, deletes or moves messages, and prints the result."""

import sys
from typing import Final

import click

from qmgr.api.operating import ChangeCopies, build_change_request
from qmgr.cli import context
from qmgr.cli.output import escape_text, format_count, print_json, print_line
from qmgr.cli.progress import Progress
from qmgr.errors import QmgrError

yes_option: Final = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation on a terminal.")

_PAST_TENSES: Final = {"retry": "Retried", "cancel": "Cancelled", "delete": "Deleted", "move": "Moved"}


def needs_confirmation(yes: bool) -> bool:
    """Return whether `confirm_action` would ask."""
    return not yes and bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()


def confirm_action(prompt: str, yes: bool) -> None:
    """Ask `prompt` on a terminal, unless `yes` is set. Raises `QmgrError` if the user declines."""
    if not needs_confirmation(yes):
        return
    try:
        is_confirmed = click.confirm(escape_text(prompt), err=True)
    except click.Abort:
        is_confirmed = False
    if not is_confirmed:
        raise QmgrError("Nothing is changed.")


def apply_change(request: ChangeCopies, as_json: bool) -> None:
    """Send `request` and print its result. Exits with 1 if a message named by id is unchanged."""
    try:
        with Progress("Working"):
            result = context.call_node(build_change_request(request))
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("The node may have executed the request, wholly or in part.")
        raise
    is_incomplete = result.too_late or result.conflicts or not (result.count or result.pending)
    has_unchanged_ids = request.ids is not None and is_incomplete
    if as_json:
        print_json(result)
    else:
        print_line(f"{_PAST_TENSES[request.action]} {format_count(result.count)}.")
        if result.pending:
            print_line(
                f"{result.pending:,} more may have been sent already. The next connection to the peer resolves them."
            )
        if result.too_late:
            print_line(
                f"It is too late for {format_count(result.too_late)}: being processed, or sent or settled already."
            )
        elif has_unchanged_ids and not result.conflicts and request.action == "retry":
            print_line("Only a message that has failed, is cancelled or is delayed can be retried.")
        for conflict in result.conflicts:
            print_line(conflict, err=True)
    if has_unchanged_ids:
        click.get_current_context().exit(1)
