"""`qmgr route`: lists and edits routes."""

from collections.abc import Callable
from pathlib import Path

import click

from qmgr import config
from qmgr.cli import completion, context, parameters
from qmgr.cli.file_edits import run_edit
from qmgr.cli.output import format_count, json_option, print_json, print_line
from qmgr.cli.tables import print_table
from qmgr.config import edit
from qmgr.routing import RouteTable


@click.group()
def route() -> None:
    """List and change the routes between systems."""


@route.command("list")
@json_option
def list_routes(as_json: bool) -> None:
    """Show the network file's routes."""
    network = context.load_active_network()
    rows = RouteTable(network).list_rows()

    def format_end(name: str, member_count: int) -> str:
        return f"{name} ({format_count(member_count, 'system')})" if name in network.groups else name

    if as_json:
        print_json(rows)
    elif rows:
        print_table(
            ["CLASS", "SOURCE", "DESTINATION", "PRIORITY"],
            [
                (
                    row.message_class,
                    format_end(row.source, row.sources),
                    format_end(row.destination, row.destinations),
                    row.priority,
                )
                for row in rows
            ],
        )
    else:
        print_line("There are no routes. Add one with: qmgr route add CLASS SOURCE DESTINATION")


def _add_edit_command(
    name: str, edit_file: Callable[[Path, str, str, str], config.Network], past_tense: str, summary: str
) -> None:
    @route.command(name, help=f"{summary} This edits the network file, and reloads the local nodes.")
    @click.argument(
        "message_class", metavar="CLASS", type=parameters.parse_name, shell_complete=completion.complete_classes
    )
    @click.argument("source", type=parameters.parse_name, shell_complete=completion.complete_systems)
    @click.argument("destination", type=parameters.parse_name, shell_complete=completion.complete_systems)
    @json_option
    def edit_route(message_class: str, source: str, destination: str, as_json: bool) -> None:
        description = f"route of {message_class} from {source} to {destination}"
        run_edit(
            lambda path: edit_file(path, message_class, source, destination),
            action=f"{name} route",
            detail=f"class={message_class} source={source} destination={destination}",
            texts=(f"{past_tense} the {description}.", f"The {description} is already there."),
            as_json=as_json,
        )


_add_edit_command("add", edit.add_route, "Added", "Add a route. Either end may be a group.")
_add_edit_command("remove", edit.remove_route, "Removed", "Remove a route. Stored messages are still delivered.")
