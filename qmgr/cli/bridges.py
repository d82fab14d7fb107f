"""`qmgr kafka`, `qmgr files` and `qmgr sql`: list, start and stop the bridges of one family."""

from typing import Final

import click

from qmgr.api.bridges import FAMILY_LABELS, Family, ListBridges, StartBridges, StopBridges
from qmgr.api.reports import PartInfo
from qmgr.cli import context, parameters
from qmgr.cli.output import format_timestamp, json_option, print_json, print_line
from qmgr.cli.tables import print_table


def create_bridge_group(family: Family) -> click.Group:
    """Return the command group `family`, with the subcommands `list`, `start` and `stop`."""
    label = FAMILY_LABELS[family]
    group = click.Group(
        family, help=f"List, start and stop {label} sources and destinations. NAME may be a pattern, such as 'web*'."
    )

    @group.command("list")
    @click.argument("name", type=parameters.parse_name, default="*")
    @json_option
    def list_bridges(name: str, as_json: bool) -> None:
        """Show each bridge's state, reason and lag."""
        _print_bridges(family, _fetch_bridges(family, name), as_json)

    @group.command("start")
    @click.argument("name", type=parameters.parse_name)
    @json_option
    def start_bridges(name: str, as_json: bool) -> None:
        """Start a stopped bridge, or retry a failing one now."""
        _print_bridges(family, _fetch_bridges(family, name) and context.call_node(StartBridges(name, family)), as_json)

    @group.command("stop")
    @click.argument("name", type=parameters.parse_name)
    @json_option
    def stop_bridges(name: str, as_json: bool) -> None:
        """Stop a bridge until it is started again, even across restarts."""
        _print_bridges(family, _fetch_bridges(family, name) and context.call_node(StopBridges(name, family)), as_json)

    return group


def _fetch_bridges(family: Family, pattern: str) -> list[PartInfo]:
    """A node of release 0.1.0 ignores `family`, so nothing is changed there unless this finds a bridge."""
    bridges = context.call_node(ListBridges(pattern, family))
    return [bridge for bridge in bridges if bridge.kind.startswith(FAMILY_LABELS[family])]


def _print_bridges(family: Family, bridges: list[PartInfo], as_json: bool) -> None:
    if as_json:
        print_json(bridges)
    elif bridges:
        rows = [
            (
                bridge.name,
                bridge.kind.split()[-1],
                bridge.state,
                format_timestamp(bridge.since),
                bridge.lag,
                bridge.reason,
            )
            for bridge in bridges
        ]
        print_table(["NAME", "KIND", "STATE", "SINCE", "LAG", "REASON"], rows)
    else:
        print_line(
            f"This node has no {FAMILY_LABELS[family]} bridge. "
            f"Add one to the network file, under [{family}.sources] or [{family}.destinations]."
        )


kafka: Final = create_bridge_group("kafka")
files: Final = create_bridge_group("files")
