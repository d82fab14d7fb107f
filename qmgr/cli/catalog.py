"""`qmgr class` and `qmgr system`: list and edit the classes and systems that routes connect."""

from collections import Counter
from collections.abc import Mapping

import click
from msgspec.structs import asdict

from qmgr.cli import completion, context, parameters
from qmgr.cli.file_edits import run_edit
from qmgr.cli.output import format_seconds, json_option, print_json, print_line
from qmgr.cli.tables import print_table
from qmgr.config import catalog_edit


@click.group("class")
def message_class() -> None:
    """List, add and remove message classes."""


@message_class.command("list")
@json_option
def list_classes(as_json: bool) -> None:
    """Show the network file's classes, with their settings and their number of routes."""
    network = context.load_active_network()
    route_counts = Counter(route.message_class for route in network.routes)
    if as_json:
        print_json(
            [
                asdict(settings) | {"name": name, "routes": route_counts[name]}
                for name, settings in network.classes.items()
            ]
        )
    elif network.classes:
        rows = [
            (
                name,
                settings.priority,
                format_seconds(settings.expiry),
                "yes" if settings.supersede else None,
                route_counts[name],
            )
            for name, settings in network.classes.items()
        ]
        print_table(["CLASS", "PRIORITY", "EXPIRY", "SUPERSEDE", "ROUTES"], rows)
    else:
        print_line("There are no classes. Add one with: qmgr class add NAME")


@message_class.command("add")
@click.argument("name", type=parameters.parse_name)
@click.option("--priority", type=click.IntRange(0, 9), metavar="N", help="Its messages' priority, from 0 to 9.")
@click.option("--expiry", type=parameters.parse_seconds, metavar="TIME", help="Its messages' default expiry.")
@click.option("--supersede", is_flag=True, help="A newer message cancels unsent ones with the same key.")
@json_option
def add_class(name: str, priority: int | None, expiry: float | None, supersede: bool, as_json: bool) -> None:
    """Add a class, as NAME or COMPANY/NAME. This edits the network file, and reloads the local nodes."""
    settings = _omit_unset(
        {"priority": priority, "expiry": None if expiry is None else f"{expiry:.15g}s", "supersede": supersede or None}
    )
    texts = f"Added the class {name}.", f"The class {name} is already there."
    run_edit(
        lambda path: catalog_edit.add_class(path, name, settings),
        "add class",
        _describe(name, settings),
        texts,
        as_json,
    )


@message_class.command("remove")
@click.argument("name", type=parameters.parse_name, shell_complete=completion.complete_classes)
@json_option
def remove_class(name: str, as_json: bool) -> None:
    """Remove a class that no route uses. Stored messages are still delivered."""
    _remove_entry("class", name, as_json)


@click.group()
def system() -> None:
    """List, add and remove systems."""


@system.command("list")
@json_option
def list_systems(as_json: bool) -> None:
    """Show the network file's systems, with their nodes and groups."""
    systems = list(context.load_active_network().systems.values())
    if as_json:
        print_json(systems)
    elif systems:
        rows = [(info.name, info.node, info.company, ", ".join(info.groups)) for info in systems]
        print_table(["SYSTEM", "NODE", "COMPANY", "GROUPS"], rows)
    else:
        print_line("There are no systems. Add one with: qmgr system add NAME --node NODE")


@system.command("add")
@click.argument("name", type=parameters.parse_name)
@click.option(
    "--node",
    required=True,
    type=parameters.parse_name,
    metavar="NODE",
    shell_complete=completion.complete_nodes,
    help="The node that has its inbox.",
)
@click.option(
    "--group",
    "groups",
    type=parameters.parse_name,
    multiple=True,
    metavar="GROUP",
    help="A group that it joins; repeat it for several.",
)
@click.option("--company", type=parameters.parse_name, metavar="NAME", help="Its company, if not the default one.")
@json_option
def add_system(name: str, node: str, groups: tuple[str, ...], company: str | None, as_json: bool) -> None:
    """Add a system. This edits the network file, and reloads the local nodes."""
    settings = _omit_unset({"node": node, "company": company, "groups": list(dict.fromkeys(groups)) or None})
    texts = f"Added the system {name} on {node}.", f"The system {name} is already there."
    run_edit(
        lambda path: catalog_edit.add_system(path, name, settings),
        "add system",
        _describe(name, settings),
        texts,
        as_json,
    )


@system.command("remove")
@click.argument("name", type=parameters.parse_name, shell_complete=completion.complete_systems)
@json_option
def remove_system(name: str, as_json: bool) -> None:
    """Remove a system that no route names. Its node keeps its inbox while that holds messages."""
    _remove_entry("system", name, as_json)


def _remove_entry(kind: catalog_edit.EntryKind, name: str, as_json: bool) -> None:
    texts = f"Removed the {kind} {name}.", ""
    run_edit(lambda path: catalog_edit.remove_entry(path, kind, name), f"remove {kind}", f"name={name}", texts, as_json)


def _omit_unset(settings: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in settings.items() if value is not None}


def _describe(name: str, settings: Mapping[str, object]) -> str:
    values = {key: ",".join(value) if isinstance(value, list) else value for key, value in settings.items()}
    return " ".join(f"{key}={value}" for key, value in ({"name": name} | values).items())
