"""`qmgr config`: the network file on every node."""

import time
from collections import Counter
from typing import Final

import click

from qmgr.api.fleet import FileState, Fleet, ListNodes, NodeInfo, PushFile
from qmgr.cli import context, parameters
from qmgr.cli.output import format_timestamp, json_option, print_json, print_line
from qmgr.cli.tables import print_table

_FAILED_STATES: Final = (FileState.REFUSED, FileState.ROLLED_BACK)
_IN_PROGRESS_STATES: Final = (FileState.PENDING, FileState.TRIAL)
_STATES_BY_SEVERITY: Final = [
    *_FAILED_STATES,
    FileState.EDITED,
    FileState.OUTDATED,
    *_IN_PROGRESS_STATES,
    FileState.UNKNOWN,
]
MAX_ROWS: Final = 20
POLL_INTERVAL: Final = 0.2


@click.group()
def config() -> None:
    """Send the network file to every node, and show each node's version."""


@config.command("push")
@click.option(
    "--wait",
    type=parameters.parse_seconds,
    default="15s",
    metavar="TIME",
    help="Time to wait for the nodes. Default: 15s.",
)
@json_option
@click.pass_context
def push_config(ctx: click.Context, wait: float, as_json: bool) -> None:
    """Reload the network file, and send it to every other node. An offline node gets it when it connects.

    It waits for the nodes that are connected, and exits with 1 if one has refused the file or rolled it back.
    """
    fleet = context.call_node(PushFile())
    connected_nodes = {node.name for node in fleet.nodes if node.connected}
    deadline = time.monotonic() + wait
    while time.monotonic() < deadline and any(
        node.name in connected_nodes and node.config_state in _IN_PROGRESS_STATES for node in fleet.nodes
    ):
        time.sleep(POLL_INTERVAL)
        fleet = context.call_node(ListNodes())
    if as_json:
        print_json(fleet)
    else:
        _print_config_states(
            fleet, [node for node in fleet.nodes if node.config_state is not FileState.CURRENT], MAX_ROWS
        )
    if any(node.config_state in _FAILED_STATES for node in fleet.nodes):
        ctx.exit(1)


@config.command("status")
@json_option
def show_config_status(as_json: bool) -> None:
    """Show which network file is active on each node."""
    fleet = context.call_node(ListNodes())
    if as_json:
        print_json(fleet)
        return
    _print_config_states(fleet, fleet.nodes, len(fleet.nodes))
    if (local_network := context.load_network()).digest != fleet.config_digest:
        print_line(f"{local_network.path} has changed since {fleet.manager} read it. To apply it: qmgr config push")


def _print_config_states(fleet: Fleet, nodes: list[NodeInfo], max_rows: int) -> None:
    if last_push := fleet.push:
        pushed_at = format_timestamp(last_push.at)
        print_line(f"Push {last_push.number} ({last_push.digest}) was made on {pushed_at} by {last_push.who}.")
    if not last_push or last_push.digest != fleet.config_digest:
        print_line(f"{fleet.manager} runs {fleet.config_digest}, which has not been pushed.")
    state_counts = Counter(node.config_state for node in fleet.nodes)
    print_line(f"Nodes: {', '.join(f'{count:,} {state}' for state, count in state_counts.most_common()) or 'none'}.")
    if nodes:
        order = [*_STATES_BY_SEVERITY, FileState.CURRENT]
        visible_nodes = sorted(nodes, key=lambda node: (order.index(node.config_state), node.name))[:max_rows]
        print_line()
        rows = [
            (node.name, node.config_state, node.config_digest, node.push, _format_reason(node))
            for node in visible_nodes
        ]
        print_table(["NODE", "STATE", "FILE", "PUSH", "REASON"], rows)
    if len(nodes) > max_rows:
        print_line(f"And {len(nodes) - max_rows:,} more. See them with: qmgr config status")


def _format_reason(node: NodeInfo) -> str:
    if node.config_state is FileState.PENDING and not node.connected:
        return "It is not connected, and receives the push when it connects."
    if node.config_state is FileState.EDITED:
        return "Its own file was changed after the push."
    return node.config_reason
