"""`qmgr incident`: lists and clears incidents."""

import click

from qmgr.api.incidents import ClearIncident, ListIncidents
from qmgr.cli import context
from qmgr.cli.fleet_remote import add_on_option_to_advice
from qmgr.cli.output import escape_text, format_timestamp, json_option, print_json, print_line, print_wrapped


@click.group()
def incident() -> None:
    """List and clear the node's notices of damage, restores and gaps. Each stays in `status` until it is cleared."""


@incident.command("list")
@json_option
def list_incidents(as_json: bool) -> None:
    """Show each incident, with the ids of the messages that were lost."""
    incidents = context.call_node(ListIncidents())
    if as_json:
        print_json(incidents)
        return
    for info in incidents:
        print_wrapped(
            add_on_option_to_advice(info.text),
            click.style(escape_text(f"{info.number}  {format_timestamp(info.reported_at)}  {info.subject}"), bold=True)
            + "  ",
        )
        for message in info.messages:
            print_line(f"  {message.id}  {message.destination}")
    if not incidents:
        print_line("There are no incidents.")


@incident.command("clear")
@click.argument("numbers", metavar="NUMBER...", type=click.IntRange(0, 1 << 62), nargs=-1, required=True)
@json_option
def clear_incidents(numbers: tuple[int, ...], as_json: bool) -> None:
    """Remove incidents that are resolved. Clearing the last one about damage empties the quarantine."""
    for number in dict.fromkeys(numbers):
        context.call_node(ClearIncident(number))
        if not as_json:
            print_line(f"Cleared incident {number}.")
    if as_json:
        print_json({"cleared": list(dict.fromkeys(numbers))})
