"""`qmgr exchange`, `qmgr binding` and `qmgr queue list --declared`: the objects that AMQP clients have declared."""

import json
import re

import click

from qmgr.api.objects import Arguments, DeclaredQueueInfo, ExchangeInfo, ListObjects, RemoveBindings, RemoveExchange
from qmgr.cli import context
from qmgr.cli.output import json_option, print_json, print_line
from qmgr.cli.tables import Cell, print_table


def parse_object_name(text: str) -> str:
    """Return a declared name, a pattern or a routing key. Unlike a name of the network file, it is not normalized."""
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("The value is not UTF-8 text.")
    return text


def print_declared_queues(pattern: str, as_json: bool) -> None:
    """Print the settings of the declared queues that match the glob `pattern`."""
    queues = context.call_node(ListObjects(pattern, "queue")).queues
    if as_json:
        print_json(queues)
    elif queues:
        headings = ["QUEUE", "READY", "CONSUMERS", "FLAGS", "TOKEN", "ARGUMENTS", "TOPIC", "SELECTOR"]
        print_table(headings, map(_build_queue_row, queues))
    else:
        print_line(f"No declared queue matches {pattern}.")


def _build_queue_row(info: DeclaredQueueInfo) -> list[Cell]:
    subscription = info.subscription
    flags = _format_flags(
        durable=info.durable,
        exclusive=info.exclusive,
        auto_delete=info.auto_delete,
        shared=subscription is not None and subscription.shared,
    )
    return [
        *(info.name, info.message_count, info.consumer_count, flags, info.token, _format_arguments(info.arguments)),
        *((subscription.topic, subscription.selector) if subscription else (None, None)),
    ]


def _format_flags(**flags: bool) -> str:
    return ", ".join(name.replace("_", "-") for name, is_set in flags.items() if is_set)


def _format_arguments(arguments: Arguments) -> str:
    return ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items())


@click.group()
def exchange() -> None:
    """List and delete the exchanges of AMQP clients."""


@exchange.command("list")
@click.argument("pattern", type=parse_object_name, default="*")
@json_option
def list_exchanges(pattern: str, as_json: bool) -> None:
    """Show each exchange, with its messages since the node started. PATTERN is a name or a glob."""
    exchanges = context.call_node(ListObjects(pattern, "exchange")).exchanges
    if as_json:
        print_json(exchanges)
    elif exchanges:
        headings = ["EXCHANGE", "TYPE", "BINDINGS", "PUBLISHED", "UNROUTABLE", "FLAGS", "TOKEN", "ARGUMENTS"]
        print_table(headings, map(_build_exchange_row, exchanges))
    else:
        print_line(f"No exchange matches {pattern}.")


def _build_exchange_row(info: ExchangeInfo) -> list[Cell]:
    return [
        info.name or "(default)",
        str(info.type),
        info.binding_count,
        info.published_count,
        info.unroutable_count,
        _format_flags(durable=info.durable, auto_delete=info.auto_delete, internal=info.internal),
        info.token,
        _format_arguments(info.arguments),
    ]


@exchange.command("delete")
@click.argument("name", metavar="EXCHANGE", type=parse_object_name)
@click.option("--if-unused", is_flag=True, help="Fail if it is the source of a binding.")
def delete_exchange(name: str, if_unused: bool) -> None:
    """Delete an exchange with its bindings. Its queues keep their messages."""
    context.call_node(RemoveExchange(name, if_unused))
    print_line(f"Deleted the exchange {name}.")


@click.group()
def binding() -> None:
    """List and delete the bindings of AMQP clients."""


@binding.command("list")
@click.argument("pattern", type=parse_object_name, default="*")
@json_option
def list_bindings(pattern: str, as_json: bool) -> None:
    """Show each binding whose source or destination matches PATTERN, and why it is unusable if it is."""
    bindings = context.call_node(ListObjects(pattern, "binding")).bindings
    if as_json:
        print_json(bindings)
    elif bindings:
        rows = [
            (
                *(info.source, info.destination, info.destination_kind, info.routing_key),
                *(_format_arguments(info.arguments), info.selector, info.system, info.token, info.problem),
            )
            for info in bindings
        ]
        print_table(
            ["SOURCE", "DESTINATION", "KIND", "ROUTING KEY", "ARGUMENTS", "SELECTOR", "SYSTEM", "TOKEN", "PROBLEM"],
            rows,
        )
    else:
        print_line(f"No binding matches {pattern}.")


@binding.command("delete")
@click.argument("source", type=parse_object_name)
@click.argument("destination", type=parse_object_name)
@click.option("--routing-key", type=parse_object_name, default="", metavar="KEY", help="Default: the empty key.")
@click.option("--to-exchange", is_flag=True, help="DESTINATION is an exchange, not a queue.")
def delete_bindings(source: str, destination: str, routing_key: str, to_exchange: bool) -> None:
    """Delete the bindings from SOURCE to DESTINATION that have this routing key, whatever their arguments."""
    count = context.call_node(RemoveBindings(source, destination, routing_key, to_exchange))
    print_line(f"Deleted {count:,} {'binding' if count == 1 else 'bindings'}.")
