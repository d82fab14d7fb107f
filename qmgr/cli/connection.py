"""`qmgr connection` and `qmgr consumer`: list and close the clients of `client_listen`."""

import click

from qmgr.api.connections import CloseConnections, ListConnections, ListConsumers
from qmgr.cli import context, parameters
from qmgr.cli.output import format_timestamp, json_option, print_json, print_line
from qmgr.cli.tables import Cell, print_table


@click.group()
def connection() -> None:
    """List and close the connections of AMQP clients and of remote Python clients."""


@connection.command("list")
@json_option
def list_connections(as_json: bool) -> None:
    """Show each connection, with its token, its consumers and its unacked messages."""
    connections = context.call_node(ListConnections())
    if as_json:
        print_json(connections)
    elif connections:
        rows: list[list[Cell]] = []
        for info in connections:
            counts = [info.channels, info.consumers, info.unacked, info.published, info.delivered]
            rows.append(
                [
                    *(info.id, info.protocol + "+tls" * info.tls, info.token, info.address, info.client_name),
                    format_timestamp(info.connected_at),
                    *([None] * len(counts) if info.protocol == "qmgr" else counts),
                    info.blocked,
                ]
            )
        count_headings = ["CHANNELS", "CONSUMERS", "UNACKED", "PUBLISHED", "DELIVERED"]
        print_table(["ID", "PROTOCOL", "TOKEN", "ADDRESS", "NAME", "SINCE", *count_headings, "BLOCKED"], rows)
    else:
        print_line("There are no connections to client_listen.")


@connection.command("close")
@click.argument("connection_id", metavar="[ID]", type=click.IntRange(0, 1 << 62), required=False)
@click.option("--token", type=parameters.parse_name, metavar="NAME", help="Close every connection of this token.")
@json_option
def close_connections(connection_id: int | None, token: str | None, as_json: bool) -> None:
    """Close a connection, and requeue its unacked messages. The client may connect again."""
    if (connection_id is None) == (token is None):
        raise click.UsageError("Specify either a connection's ID or --token.")
    connections = context.call_node(CloseConnections(connection_id, token))
    if as_json:
        print_json(connections)
        return
    for info in connections:
        print_line(f"Closed connection {info.id} from {info.address}.")


@click.group()
def consumer() -> None:
    """List the consumers of AMQP clients."""


@consumer.command("list")
@click.argument("pattern", metavar="[QUEUE]", default="*")
@json_option
def list_consumers(pattern: str, as_json: bool) -> None:
    """Show each consumer, and why it is paused if it is. QUEUE may be a glob."""
    consumers = context.call_node(ListConsumers(pattern))
    if as_json:
        print_json(consumers)
    elif consumers:
        rows = [
            (
                *(info.queue, info.connection, info.token, info.name, info.mode + ", exclusive" * info.exclusive),
                *(info.prefetch, info.unacked, info.delivered, info.selector, info.paused),
            )
            for info in consumers
        ]
        print_table(
            ["QUEUE", "CONNECTION", "TOKEN", "NAME", "MODE", "PREFETCH", "UNACKED", "DELIVERED", "SELECTOR", "PAUSED"],
            rows,
        )
    else:
        print_line("There are no AMQP consumers." if pattern == "*" else f"No AMQP consumer reads {pattern}.")
