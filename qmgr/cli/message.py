"""`qmgr message`: lists, searches, shows and changes stored messages."""

from typing import Final, Literal

import click

from qmgr.api import ids
from qmgr.api.fleet import COMMAND_TIMEOUT, OnNode, decode_remote_reply
from qmgr.api.limits import MAX_INLINE
from qmgr.api.operating import ChangeCopies, ListMessages, ShowMessage, Trace
from qmgr.api.reports import MessageInfo
from qmgr.api.status import Status
from qmgr.cli import completion, context, fleet_remote, listing, message_actions, parameters, resend, search
from qmgr.cli.output import escape_text, json_option, print_line
from qmgr.cli.progress import Progress
from qmgr.cli.search_options import class_option, contains_option
from qmgr.cli.selector_option import where_option
from qmgr.errors import NotFound, QmgrError

status_option: Final = click.option("--status", type=parameters.STATUS, help="Only messages with this status.")
destination_option: Final = click.option(
    "--destination",
    type=parameters.parse_name,
    metavar="QUEUE@NODE",
    shell_complete=completion.complete_targets,
    help="Only the copy that is in this queue or addressed to it.",
)
copy_option: Final = click.option(
    "--copy",
    "copy_id",
    type=click.IntRange(0, 1 << 62),
    metavar="N",
    help="With an id: only this copy, as `message show` numbers it.",
)
attempts_option: Final = click.option(
    "--attempts",
    type=click.IntRange(0, 1 << 62),
    metavar="N",
    help="With an id: refuse unless it has had exactly this many attempts.",
)


@click.group()
def message() -> None:
    """List, search, resend, retry, cancel and delete stored messages."""


@message.command("list")
@click.argument("queue", type=parameters.parse_name, shell_complete=completion.complete_queues)
@status_option
@class_option
@where_option
@contains_option
@listing.limit_option
@json_option
def list_messages(
    queue: str,
    status: str | None,
    message_class: str | None,
    selector: str | None,
    contains: str | None,
    limit: int,
    as_json: bool,
) -> None:
    """Show a queue's messages, each with its status and reason."""
    request = ListMessages(
        queue, Status(status) if status else None, message_class, selector=selector, contains=contains
    )
    listing.print_messages(request, limit, as_json, bodies=False)


@message.command("show")
@click.argument("message_id", metavar="ID", type=parameters.parse_name)
@click.option("--no-body", is_flag=True, help="Leave out the body, as a token with --no-bodies must.")
@json_option
def show_message(message_id: str, no_body: bool, as_json: bool) -> None:
    """Show a message in full, and where its copies wait. One that has been sent is shown from history.

    The managing node fetches a message that it has processed from the history of its origin.
    """
    request = ShowMessage(message_id, 0 if no_body else MAX_INLINE if as_json else 4096)
    try:
        copies = context.call_node(request)
    except NotFound as error:
        copies = _fetch_from_origin(request, error)
    listing.print_copies(copies, as_json)


def _fetch_from_origin(request: ShowMessage, local_error: NotFound) -> list[MessageInfo]:
    """Return the copies on the message's origin, or raise `local_error` if that is not another node."""
    if fleet_remote.get_remote_node():
        raise local_error
    try:
        trace = context.call_node(Trace(request.id))[0]
    except NotFound:
        raise local_error from None
    if trace.origin == trace.node:
        raise local_error
    remote_request = OnNode.from_request(trace.origin, request, fleet_remote.get_timeout(COMMAND_TIMEOUT))
    try:
        with Progress(f"Asking {trace.origin}"):
            copies = decode_remote_reply(request, context.call_node(remote_request))
    except QmgrError as error:
        raise NotFound(
            f"{trace.node} no longer holds {trace.id}: its body is gone from this node. It could not be read from the "
            f"history of {trace.origin}, which sent it. {error}"
        ) from None
    print_line(f"{trace.node} no longer holds it. This is from the history of {trace.origin}.", err=True)
    return copies


def _add_change_command(action: Literal["retry", "cancel", "delete"], summary: str) -> None:
    @message.command(
        action,
        help=f"{summary}\n\nSelect messages by id, or specify a QUEUE with --status, --class, --destination or "
        "--all. With ids, a message that no longer has the given --status is refused.",
    )
    @click.argument(
        "names",
        metavar="ID... | QUEUE",
        nargs=-1,
        type=parameters.parse_name,
        shell_complete=completion.complete_queues,
    )
    @click.option(
        "--queue",
        type=parameters.parse_name,
        metavar="QUEUE",
        shell_complete=completion.complete_queues,
        help="With ids: only their copies in this queue.",
    )
    @destination_option
    @copy_option
    @status_option
    @attempts_option
    @class_option
    @click.option("--all", "select_all", is_flag=True, help="Every message in the queue.")
    @message_actions.yes_option
    @json_option
    def change_messages(
        names: tuple[str, ...],
        queue: str | None,
        destination: str | None,
        copy_id: int | None,
        status: str | None,
        attempts: int | None,
        message_class: str | None,
        select_all: bool,
        yes: bool,
        as_json: bool,
    ) -> None:
        is_bulk = bool(message_class or select_all)
        if queue is None and len(names) == 1 and ids.parse_message_id(names[0]) is None:
            queue, names = names[0], ()
            is_bulk = is_bulk or bool(status or destination)
        if names and is_bulk:
            raise click.UsageError("Specify ids, or a queue with --class or --all, but not both.")
        # An empty list of ids from a script must never select the whole queue.
        if not names and not (queue and is_bulk):
            hint = f"{escape_text(queue)} is not a message's id. " if queue else ""
            raise click.UsageError(
                f"{hint}Specify ids, or a QUEUE argument with --status, --class, --destination or --all."
            )
        if is_bulk and action != "retry":
            description = " ".join(
                filter(None, [status, message_class, "message", destination and f"for {destination}"])
            )
            message_actions.confirm_action(f"{action.capitalize()} every {description} in {queue}?", yes)
        request = ChangeCopies(
            action,
            queue,
            ids=list(names) or None,
            status=Status(status) if status else None,
            message_class=message_class,
            destination=destination,
            copy=copy_id,
            attempts=attempts,
        )
        message_actions.apply_change(request, as_json)


message.add_command(search.search_messages)
message.add_command(resend.resend_messages)
_add_change_command("retry", "Redeliver failed or cancelled messages.")
_add_change_command("cancel", "Prevent messages from being sent or processed.")
_add_change_command("delete", "Delete messages permanently.")
