"""`qmgr queue`: lists, browses, purges, moves and deletes queues."""

from typing import Final

import click

from qmgr.api.objects import RemoveQueue
from qmgr.api.operating import ChangeCopies, ListMessages, ListQueues
from qmgr.api.reports import QueueInfo
from qmgr.api.status import Status
from qmgr.cli import completion, context, listing, message_actions, objects, parameters
from qmgr.cli.message import attempts_option, copy_option, destination_option, status_option
from qmgr.cli.output import format_count, format_seconds, json_option, print_json, print_line
from qmgr.cli.search_options import class_option
from qmgr.cli.selector_option import where_option
from qmgr.cli.tables import Cell, print_table
from qmgr.config.units import format_size

_queue_argument: Final = click.argument(
    "name", metavar="QUEUE", type=parameters.parse_name, shell_complete=completion.complete_queues
)


@click.group()
def queue() -> None:
    """List, browse, purge, move and delete queues."""


@queue.command("list")
@click.argument("pattern", type=parameters.parse_name, default="*", shell_complete=completion.complete_queues)
@click.option("--declared", is_flag=True, help="Show only the queues that AMQP clients declared, with their settings.")
@json_option
def list_queues(pattern: str, declared: bool, as_json: bool) -> None:
    """Show each queue's depth. PATTERN is a name or a glob."""
    if declared:
        objects.print_declared_queues(pattern, as_json)
        return
    queues = context.call_node(ListQueues(pattern))
    if as_json:
        print_json(queues)
    elif queues:
        headings = [
            "QUEUE",
            "KIND",
            "DEPTH",
            "SIZE",
            "OLDEST",
            "PROCESSING",
            "SCHEDULED",
            "FAILED",
            "CONSUMERS",
            "NOTE",
        ]
        print_table(headings, map(_build_row, queues))
    else:
        print_line(f"No queue matches {pattern}.")


def _build_row(info: QueueInfo) -> list[Cell]:
    notes = [
        info.target and f"to {info.target}",
        info.kind == "transmission" and not info.target and "no channel serves it",
        info.max_depth is not None and f"max_depth {info.max_depth:,}",
        info.put_inhibited and "takes no puts",
        info.declared and "declared",
        info.orphaned and "no longer in the file",
    ]
    return [
        info.name,
        info.kind,
        None if info.kind == "alias" else info.depth,
        format_size(info.bytes) if info.bytes else None,
        format_seconds(info.oldest_age),
        info.processing or None,
        info.scheduled or None,
        info.failed or None,
        info.consumers or None,
        ", ".join(note for note in notes if note),
    ]


@queue.command("browse")
@_queue_argument
@where_option
@listing.limit_option
@json_option
def browse_queue(name: str, selector: str | None, limit: int, as_json: bool) -> None:
    """Show messages with their bodies, without consuming them."""
    listing.print_messages(ListMessages(name, selector=selector), limit, as_json, bodies=True)


@queue.command("purge")
@_queue_argument
@message_actions.yes_option
@json_option
def purge_queue(name: str, yes: bool, as_json: bool) -> None:
    """Delete every message in a queue, except those being processed."""
    if message_count := _count_messages(name):
        message_actions.confirm_action(f"Delete {format_count(message_count)} from {name} permanently?", yes)
    message_actions.apply_change(ChangeCopies("delete", name), as_json)


@queue.command("delete")
@click.argument("name", metavar="QUEUE", type=objects.parse_object_name)
@click.option("--if-empty", is_flag=True, help="Fail if it holds a message.")
@click.option("--if-unused", is_flag=True, help="Fail if it has an AMQP consumer.")
@message_actions.yes_option
def delete_queue(name: str, if_empty: bool, if_unused: bool, yes: bool) -> None:
    """Delete a declared queue or a subscription, with its messages and bindings."""
    message_count = 0 if if_empty else _count_messages(name)
    if message_count:
        message_actions.confirm_action(f"Delete {name} and its {format_count(message_count)} permanently?", yes)
    context.call_node(RemoveQueue(name, if_unused, if_empty))
    print_line(f"Deleted the queue {name}.")


def _count_messages(name: str) -> int:
    infos = context.call_node(ListQueues(name))
    return sum(info.depth + info.failed + info.scheduled for info in infos if info.name == name)


@queue.command("move")
@_queue_argument
@click.argument(
    "to", metavar="[TO[@NODE]]", required=False, type=parameters.parse_name, shell_complete=completion.complete_targets
)
@click.option("--id", "ids", multiple=True, metavar="ID", help="Only this message. Repeatable.")
@destination_option
@copy_option
@status_option
@attempts_option
@class_option
@json_option
def move_messages(
    name: str,
    to: str | None,
    ids: tuple[str, ...],
    destination: str | None,
    copy_id: int | None,
    status: str | None,
    attempts: int | None,
    message_class: str | None,
    as_json: bool,
) -> None:
    """Move messages to another queue. With no TO, dead messages are sent to their destinations."""
    request = ChangeCopies(
        "move",
        name,
        ids=list(ids) or None,
        status=Status(status) if status else None,
        message_class=message_class,
        to=to,
        destination=destination,
        copy=copy_id,
        attempts=attempts,
    )
    message_actions.apply_change(request, as_json)
