"""`qmgr put`, `publish`, `request` and `register`."""

import os
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, BinaryIO, Final

import click

from qmgr.cli import completion, context, message_input, parameters
from qmgr.cli.message_output import MessageWriter
from qmgr.cli.output import json_option, print_line
from qmgr.client.targets import Options, TargetOptions, build_queue_target, build_route_target
from qmgr.config.names import format_names

Command = Callable[..., None]

_MESSAGE_OPTIONS: Final = [
    click.argument("body", required=False),
    click.option("-f", "--file", type=click.File("rb"), metavar="FILE", help="Read the body from this file."),
    click.option(
        "-H",
        "--header",
        "headers",
        type=parameters.parse_header,
        multiple=True,
        metavar="NAME=VALUE",
        help="Repeatable.",
    ),
    click.option(
        "-P",
        "--property",
        "properties",
        type=parameters.parse_property,
        multiple=True,
        metavar="NAME=VALUE",
        help="A standard property, such as content_type. Repeatable.",
    ),
    click.option("--key", help="The ordering key. Messages that share one are delivered one at a time."),
    click.option("--priority", type=click.IntRange(0, 9), metavar="0-9", help="A higher priority is delivered first."),
]
_STORING_OPTIONS: Final = [
    click.option(
        "--expiry",
        type=parameters.parse_seconds,
        metavar="TIME",
        help="Drop the message if it is unread after this time.",
    ),
    click.option(
        "--delay", type=parameters.parse_seconds, metavar="TIME", help="Send it now, and deliver it after this time."
    ),
    click.option(
        "--deliver-at",
        type=parameters.parse_delivery_time,
        metavar="WHEN",
        help='Send it now, and deliver it from this time on, such as "08:00" or "2026-03-01 08:00".',
    ),
    click.option(
        "--dedupe-key",
        metavar="KEY",
        help="Store the message only once. With --lines, line N has the dedupe key KEY:N.",
    ),
    click.option("--correlation-id", metavar="ID", help="The id of the message that this one replies to."),
    click.option("--reply-to", metavar="QUEUE", help="The queue for replies."),
    click.option("--lines", is_flag=True, help="Each line that is not blank is a message."),
    click.option("--atomic", is_flag=True, help="With --lines: read the whole input, then store all lines or none."),
]
_class_argument: Final = click.argument(
    "message_class", metavar="CLASS", type=parameters.parse_name, shell_complete=completion.complete_classes
)
_source_option: Final = click.option(
    "--as",
    "source",
    required=True,
    type=parameters.parse_name,
    metavar="SYSTEM",
    shell_complete=completion.complete_systems,
    help="The system that sends it.",
)
_recipient_option: Final = click.option(
    "--recipient",
    "recipients",
    multiple=True,
    type=parameters.parse_name,
    metavar="SYSTEM",
    shell_complete=completion.complete_systems,
    help="Only this one of the routed systems or groups. Repeatable.",
)


def _collect_values(kind: str, pairs: Sequence[tuple[str, Any]]) -> dict[str, Any] | None:
    """Return the headers or properties `pairs` by name, or None if there are none."""
    names = [name for name, _ in pairs]
    if duplicate_names := {name for name in names if names.count(name) > 1}:
        raise click.UsageError(f"A {kind} has one value, but {format_names(duplicate_names)!r} is given twice.")
    return dict(pairs) or None


def _add_message_options(*extra_options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Add the options that describe a message. The command receives them as `file` and `options`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def collect_options(
            body: str | None,
            file: BinaryIO | None,
            headers: Sequence[tuple[str, str]],
            properties: Sequence[tuple[str, Any]],
            **arguments: Any,
        ) -> None:
            metadata = {
                "headers": _collect_values("header", headers),
                "properties": _collect_values("property", properties),
            }
            options = {name: arguments.pop(name) for name in Options.__annotations__ if name in arguments}
            # Connect first, to fail before a long or interactive input is read.
            context.get_client()
            command(
                file=message_input.open_body(body, file),
                options=options | metadata,
                **arguments,
            )

        decorated_command: Command = collect_options
        for option in reversed([*_MESSAGE_OPTIONS, *extra_options, json_option]):
            decorated_command = option(decorated_command)
        return decorated_command

    return decorate


def _send_input(
    target: TargetOptions, file: BinaryIO, options: Options, lines: bool, atomic: bool, as_json: bool
) -> str | None:
    if options.get("delay") is not None and options.get("deliver_at") is not None:
        raise click.UsageError("Specify --delay or --deliver-at, but not both.")
    if lines and atomic:
        return message_input.send_lines_atomically(target, file, options, as_json)
    return (message_input.send_lines if lines else message_input.send_body)(target, file, options, as_json)


@click.command("put")
@click.argument("queue", metavar="QUEUE[@NODE]", type=parameters.parse_name, shell_complete=completion.complete_targets)
@_add_message_options(*_STORING_OPTIONS)
def put_messages(queue: str, file: BinaryIO, options: Options, lines: bool, atomic: bool, as_json: bool) -> None:
    """Put a message on a queue, and print its id once it is on disk. The body is BODY, --file or stdin."""
    _send_input(build_queue_target(queue, options), file, options, lines, atomic, as_json)


@click.command("publish")
@_class_argument
@_source_option
@_recipient_option
@_add_message_options(*_STORING_OPTIONS)
def publish_messages(
    message_class: str,
    source: str,
    recipients: Sequence[str],
    file: BinaryIO,
    options: Options,
    lines: bool,
    atomic: bool,
    as_json: bool,
) -> None:
    """Send a message to each system that the routes name, and print its id. The body is BODY, --file or stdin."""
    last_id = _send_input(
        build_route_target(message_class, source, recipients or None, options), file, options, lines, atomic, as_json
    )
    if last_id and not context.get_client().trace(last_id)[0].copies:
        recipient_text = f" to {format_names(recipients)}" if recipients else ""
        text = (
            f"No route carries {message_class} from {source}{recipient_text}, so it has no destination. "
            "See: qmgr route list"
        )
        print_line(f"Warning: {text}", err=True, fg="yellow")


@click.command("request")
@_class_argument
@_source_option
@_recipient_option
@click.option("--timeout", type=parameters.parse_seconds, default="30s", metavar="TIME", help="Default: 30s.")
@_add_message_options()
def send_request(
    message_class: str,
    source: str,
    recipients: Sequence[str],
    timeout: float,
    file: BinaryIO,
    options: Options,
    as_json: bool,
) -> None:
    """Publish a message, and print the first reply. The request expires at the timeout."""
    client = context.get_client()
    with message_input.make_seekable(file) as body:
        data = body.read(message_input.get_size_limit() + 1)
    reply = client.request(message_class, data, source=source, timeout=timeout, recipient=recipients or None, **options)
    MessageWriter(lambda message, write: write(message.body), as_json, is_multiple=False).write([reply])


@click.command("register")
@click.argument("object_type", metavar="TYPE", type=parameters.parse_name)
@click.argument("reference")
@_source_option
@json_option
def register_object(object_type: str, reference: str, source: str, as_json: bool) -> None:
    """Record that an object changed. The system's outgoing handler for TYPE builds the message later."""
    message_input.print_ids(
        [context.get_client().register(object_type, os.fsencode(reference), source=source)], as_json
    )
