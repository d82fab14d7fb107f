"""`qmgr node`: lists, adds and removes the nodes of the fleet."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

import click

from qmgr.api.certificates import InviteNode
from qmgr.api.fleet import Backlog, ListNodes, NodeInfo, PushFile
from qmgr.api.operating import ListQueues, Reload
from qmgr.cli import audit_notes, completion, context, parameters
from qmgr.cli.enrolment import invite_node, print_invitation
from qmgr.cli.file_edits import OtherEdits
from qmgr.cli.message_actions import confirm_action, yes_option
from qmgr.cli.output import format_count, format_seconds, format_time_since, json_option, print_json, print_line
from qmgr.cli.tables import Cell, print_table
from qmgr.config import Network, names
from qmgr.config.units import format_size
from qmgr.errors import Forbidden, NodeNotRunning, QmgrError

_HEADINGS: Final = (
    "NODE|SEEN|TO IT|OLDEST|FROM IT|OLDEST|FAILED|DEAD|GAPS|FREE|VERSION|FILE|CERTIFICATE|PROBLEMS|HEALTH"
)
_output_directory_option: Final[Callable[[Any], Any]] = click.option(
    "--out",
    "output_directory",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The directory to write. Default: ./NAME.",
)


@click.group()
def node() -> None:
    """List the fleet from the managing node, and add, invite and remove nodes."""


node.add_command(invite_node)


@node.command("list")
@click.option("--behind", type=parameters.parse_seconds, metavar="TIME", help="Only nodes with at least this lag.")
@json_option
def list_nodes(behind: float | None, as_json: bool) -> None:
    """Show a row for each node, worst first. Its lag is the time since contact, or the age of its oldest message."""
    nodes = context.call_node(ListNodes(behind)).nodes
    if as_json:
        print_json(nodes)
    elif nodes:
        print_table(_HEADINGS.split("|"), map(_build_row, nodes))
    else:
        print_line("There is no other node." if behind is None else f"No node is {format_seconds(behind)} behind.")


def _build_row(info: NodeInfo) -> list[Cell]:
    last_seen_text = (
        "now" if info.connected else f"{format_time_since(info.last_seen)} ago" if info.last_seen else "never"
    )
    return [
        info.name,
        last_seen_text,
        *_build_backlog_cells(info.to_node),
        *(_build_backlog_cells(info.from_node) if info.from_node else ("unknown", None)),
        info.failed,
        info.dead,
        info.gaps,
        None if info.free_bytes is None else format_size(info.free_bytes),
        info.version,
        f"{info.config_digest or ''} {info.config_state}".strip(),
        f"{info.certificate_expires:%Y-%m-%d}" if info.certificate_expires else None,
        names.format_names(dict.fromkeys(problem.subject for problem in info.problems), 3) if info.problems else None,
        ", ".join(info.health.summary) if info.health else None,
    ]


def _build_backlog_cells(backlog: Backlog) -> tuple[Cell, Cell]:
    return backlog.count, format_seconds(backlog.oldest_age)


@node.command("add")
@click.argument("name", type=parameters.parse_name)
@click.option(
    "--like",
    metavar="NODE",
    type=parameters.parse_name,
    shell_complete=completion.complete_nodes,
    help="The node to copy.",
)
@click.option(
    "--address",
    "addresses",
    metavar="HOST:PORT",
    multiple=True,
    help="Where peers dial it; repeat it for several. Default: it only dials out.",
)
@_output_directory_option
@click.option("--invite", is_flag=True, help="Print a code for `qmgr join`, and write no directory.")
@json_option
def add_node(
    name: str, like: str | None, addresses: tuple[str, ...], output_directory: Path | None, invite: bool, as_json: bool
) -> None:
    """Add a node with another's queues, systems and groups, and write its directory or invite it."""
    from qmgr.config import edit
    from qmgr.fleet import provisioning

    if invite and output_directory:
        raise click.UsageError("Specify --invite or --out, but not both.")
    previous_network = _load_network_as_manager()
    path, other_edits = previous_network.path, _fetch_other_edits(previous_network)
    if not invite:
        output_directory = provisioning.check_output_directory(output_directory or Path(names.check_node_name(name)))
    network = edit.add_node(path, name, like, addresses)
    audit_notes.record_command(network, "add node", f"name={name}" + (f" like={like}" if like else ""))
    try:
        has_certificate = output_directory is not None and provisioning.write_node_directory(
            network, name, output_directory
        )
    except (QmgrError, OSError) as error:
        error.add_note(f"{name} is in the file. Write its directory with: qmgr node folder {name}")
        raise
    systems = [system.name for system in network.systems.values() if system.node == name]
    if not as_json:
        print_line(
            f"Added {name} to {path}" + (f", with the systems {names.format_names(systems)}." if systems else ".")
        )
        for key in ("http", "client_listen"):
            if address := getattr(network.nodes[name], key):
                print_line(f"Its {key} is {address}.")
        if output_directory:
            _print_install_instructions(network, name, output_directory, has_certificate)
    is_applied = _apply_network(network, other_edits, as_json)
    try:
        invitation = context.call_node(InviteNode(name)) if invite else None
    except QmgrError as error:
        error.add_note(f"{name} is in the file. Invite it with: qmgr node invite {name}")
        raise
    if invitation and not as_json:
        print_invitation(invitation)
    if as_json:
        print_json(
            {
                "name": name,
                "systems": systems,
                "folder": output_directory and str(output_directory),
                "invitation": invitation,
                "certified": has_certificate,
                "applied": is_applied,
                "other_edits": other_edits.list_edits(is_pushed=network.managed_by is not None),
            }
        )


@node.command("folder")
@click.argument("name", type=parameters.parse_name, shell_complete=completion.complete_nodes)
@_output_directory_option
@json_option
def write_node_directory(name: str, output_directory: Path | None, as_json: bool) -> None:
    """Write an existing node's directory, with a new certificate, to install or reinstall it."""
    from qmgr.fleet import provisioning

    network = context.load_network()
    network.require_node(name, include_path=True)
    output_directory = provisioning.check_output_directory(output_directory or Path(name))
    has_certificate = provisioning.write_node_directory(network, name, output_directory)
    audit_notes.record_command(network, "write node folder", f"name={name} certified={str(has_certificate).lower()}")
    if as_json:
        print_json({"name": name, "folder": str(output_directory), "certified": has_certificate})
    else:
        _print_install_instructions(network, name, output_directory, has_certificate)


@node.command("remove")
@click.argument("name", type=parameters.parse_name, shell_complete=completion.complete_nodes)
@yes_option
@json_option
def remove_node(name: str, yes: bool, as_json: bool) -> None:
    """Remove a node and its systems, and revoke its certificates. Any backlog is shown first."""
    from qmgr.cli import revoking
    from qmgr.config import edit

    previous_network = _load_network_as_manager()
    previous_network.require_node(name, include_path=True)
    backlog_descriptions = _describe_backlogs(previous_network, name)
    print_line(" ".join(backlog_descriptions) or f"Nothing waits for {name}.", err=as_json)
    if backlog_descriptions:
        confirm_action(f"Remove {name} anyway?", yes)
    other_edits = _fetch_other_edits(previous_network)
    network = edit.remove_node(previous_network.path, name)
    audit_notes.record_command(network, "remove node", f"name={name}")
    is_revoked = revoking.try_revoke_node(network, name)
    if not as_json:
        print_line(f"Removed {name} from {network.path}" + (", and revoked its certificates." if is_revoked else "."))
        if not is_revoked and not network.insecure:
            print_line(f"No certificate of {name} was issued here. Revoke it on the CA's machine.", fg="yellow")
    is_applied = _apply_network(network, other_edits, as_json)
    if as_json:
        print_json(
            {
                "name": name,
                "waiting": backlog_descriptions,
                "revoked": is_revoked,
                "applied": is_applied,
                "other_edits": other_edits.list_edits(is_pushed=network.managed_by is not None),
            }
        )


def _load_network_as_manager() -> Network:
    network = context.load_network()
    local_node = context.get_node_name(network)
    if network.managed_by not in (None, local_node):
        raise Forbidden(f"{local_node} may not add or remove nodes. Run this on {network.managed_by}.")
    return network


def _describe_backlogs(network: Network, name: str) -> list[str]:
    def describe_backlog(backlog: Backlog | None, location: str) -> list[str]:
        if not backlog or not backlog.count:
            return []
        oldest_age = format_seconds(backlog.oldest_age or 0)
        return [f"Waiting {location}: {format_count(backlog.count)}, the oldest for {oldest_age}."]

    try:
        if network.managed_by is None:
            queues = [queue for queue in context.call_node(ListQueues()) if queue.target == name]
            return describe_backlog(
                sum((Backlog(queue.depth, queue.oldest_age) for queue in queues), Backlog()), f"for {name}"
            )
        rows = [row for row in context.call_node(ListNodes()).nodes if row.name == name]
    except NodeNotRunning:
        return [f"{context.get_node_name(network)} is not running, so the backlog for {name} is unknown."]
    return [
        line
        for row in rows
        for line in describe_backlog(row.to_node, f"for {name}")
        + describe_backlog(row.reported_from_node, f"on {name}, by its last report")
    ]


def _print_install_instructions(network: Network, name: str, output_directory: Path, has_certificate: bool) -> None:
    print_line(
        f"Wrote {output_directory}. Copy it to {name}'s machine, keeping the modes (scp -rp), and in it run: qmgr run"
    )
    if has_certificate:
        print_line("It contains the node's private key, so delete it here afterwards.")
    elif not network.insecure:
        print_line(
            "There is no CA here, so first put the node's certificate and private key in its TLS directory.",
            fg="yellow",
        )


def _fetch_other_edits(network: Network) -> OtherEdits:
    return OtherEdits.from_nodes(network, [context.get_node_name(network)])


def _apply_network(network: Network, other_edits: OtherEdits, quiet: bool) -> bool:
    local_node, is_managed = context.get_node_name(network), network.managed_by is not None
    try:
        if is_managed:
            context.call_node(PushFile())
        else:
            context.call_node(Reload())
    except NodeNotRunning:
        text, is_applied = f"{local_node} is not running, and loads the file when it starts.", False
    except QmgrError as error:
        error.add_note(f"The file is changed, but {local_node} has not applied it.")
        raise
    else:
        text, is_applied = f"{local_node} has applied the file" + (", and pushed it." if is_managed else "."), True
    if not quiet:
        print_line(text if is_managed else f"{text} Copy it to the other nodes, and reload them.")
        other_edits.print_edits(is_pushed=is_managed)
    return is_applied
