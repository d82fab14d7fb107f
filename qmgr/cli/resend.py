"""`qmgr message resend`: copies stored messages to a queue as new messages."""

import shlex
from dataclasses import dataclass, field
from typing import Any

import click
from msgspec.structs import replace

from qmgr.api.search import MAX_RESENT_IDS, GoneBodies, ResendMessages
from qmgr.cli import completion, context, fleet_remote, listing, message_actions, parameters
from qmgr.cli.interrupts import defer_interrupt
from qmgr.cli.output import format_count, json_option, print_json, print_line
from qmgr.cli.progress import Progress
from qmgr.cli.search import print_gone_notes
from qmgr.cli.search_options import add_search_options
from qmgr.errors import OutcomeUnknown, QmgrError, TimedOut, get_error_classes


@dataclass
class _Totals:
    """The sum of the replies so far."""

    count: int = 0
    skipped: int = 0
    scanned: int = 0
    unreadable: int = 0
    #: The cursor with which to continue, or None after the last page.
    next: str | None = None
    #: A request was sent and not answered, so more messages than `count` may have been copied.
    in_doubt: bool = False
    gone: list[GoneBodies] = field(default_factory=list)


@click.command("resend")
@click.argument("message_ids", metavar="[ID]...", nargs=-1, type=parameters.parse_name)
@click.option(
    "--to",
    required=True,
    type=parameters.parse_name,
    metavar="QUEUE[@NODE]",
    shell_complete=completion.complete_targets,
    help="The queue that receives the copies.",
)
@add_search_options
@click.option("--all", "select_all", is_flag=True, help="Every message in the node's queues and history.")
@click.option("--dry-run", is_flag=True, help="Count the messages, and copy none.")
@click.option("--resume", type=parameters.parse_name, metavar="CURSOR", help="Continue a resend that has stopped.")
@message_actions.yes_option
@json_option
def resend_messages(
    message_ids: tuple[str, ...],
    to: str,
    select_all: bool,
    dry_run: bool,
    resume: str | None,
    yes: bool,
    as_json: bool,
    **conditions: Any,
) -> None:
    """Copy messages from one node's queues and history, under new ids and with no dedupe key.

    Select them by id, or as for `message search`. Each is copied once, and the originals are unchanged.
    """
    has_conditions = select_all or any(value is not None for value in conditions.values())
    # An empty list of ids from a script must never select every message.
    if has_conditions == bool(message_ids) or (message_ids and resume):
        raise click.UsageError("Specify either ids, or conditions such as --where, --contains and --queue, or --all.")
    if len(message_ids) > MAX_RESENT_IDS:
        raise click.UsageError(f"Specify at most {MAX_RESENT_IDS:,} ids, not {len(message_ids):,}.")
    request = ResendMessages(to, list(message_ids) or None, **conditions, all=select_all, dry_run=dry_run, after=resume)
    if not (message_ids or resume):
        request.after = context.call_node(replace(request, dry_run=True)).next
    totals = _Totals()
    if not (dry_run or message_ids) and message_actions.needs_confirmation(yes):
        _run_pages(replace(request, dry_run=True), totals)
        if totals.count:
            message_actions.confirm_action(f"Copy {format_count(totals.count)} to {to}, as new messages?", yes)
            totals = _Totals()
        else:
            request.after = None
    try:
        if request.after or message_ids:
            _run_pages(request, totals)
    except (QmgrError, KeyboardInterrupt):
        if not dry_run:
            _print_result(request, totals, as_json)
            _print_resume_note(request, totals)
        raise
    _print_result(request, totals, as_json)
    print_gone_notes(totals.gone, is_brief=totals.count > 0)
    if not (totals.count or totals.skipped) and not fleet_remote.get_remote_node():
        print_line(
            "This resend covered one node. For a message that `message search` finds on another, add --on NODE.",
            err=True,
        )
    if totals.unreadable:
        click.get_current_context().exit(1)


def _run_pages(request: ResendMessages, totals: _Totals) -> None:
    """Send `request` for each page, and add the replies to `totals`. The first Ctrl-C waits for a pending reply."""
    totals.next = request.after
    with Progress("Counting" if request.dry_run else "Resending") as progress:
        while True:
            with defer_interrupt():
                totals.in_doubt = True
                try:
                    page = context.call_node(replace(request, after=totals.next))
                except QmgrError as error:
                    totals.in_doubt = isinstance(error, OutcomeUnknown | TimedOut) or type(error) is QmgrError
                    raise
                totals.in_doubt = False
                totals.count += page.count
                totals.skipped += page.skipped
                totals.scanned += page.scanned
                totals.unreadable += page.unreadable
                totals.gone += page.gone
                totals.next = page.next
            if page.error:
                raise get_error_classes().get(page.error_code or "", QmgrError)(page.error)
            if page.next is None:
                return
            progress.update(totals.scanned, max(page.total, totals.scanned))


def _print_result(request: ResendMessages, totals: _Totals, as_json: bool) -> None:
    if as_json:
        print_json(totals)
    else:
        print_line(f"{'Would copy' if request.dry_run else 'Copied'} {format_count(totals.count)} to {request.to}.")
        if totals.skipped:
            print_line(f"Skipped {format_count(totals.skipped, 'match', 'matches')}: each message is copied once.")
    listing.print_unreadable_note(totals.unreadable)


def _print_resume_note(request: ResendMessages, totals: _Totals) -> None:
    if totals.in_doubt:
        print_line("The last request was not answered, and may have copied more.", err=True)
    if totals.next:
        # A time such as "2h" would have another value in the next command.
        times = [("--since", request.since), ("--until", request.until)]
        options = [f"{name}={time.isoformat()}" for name, time in times if time] + ["--resume", totals.next]
        print_line(
            f"The resend is not finished. To copy the rest, and nothing twice, repeat the command with: "
            f"{shlex.join(options)}",
            err=True,
        )
