"""`qmgr get`: consumes messages and writes them to stdout."""

import sys
from typing import Final

import click

from qmgr.api.limits import MAX_DURATION
from qmgr.cli import completion, context, interrupts, parameters
from qmgr.cli.acking_writer import AckingWriter
from qmgr.cli.message_output import MessageWriter
from qmgr.cli.output import format_seconds, json_option, print_line
from qmgr.cli.progress import Progress
from qmgr.cli.selector_option import where_option

EXIT_NO_MESSAGE: Final = 4
MAX_BATCH_SIZE: Final = 4096
#: The reader of a pipe may pause for any time. The lease still ends when this process does.
_LEASE: Final = 365 * 86400.0


@click.command("get")
@click.argument("queue", type=parameters.parse_name, shell_complete=completion.complete_queues)
@click.option("--count", type=click.IntRange(1), metavar="N", help="Get up to N messages. Default: 1.")
@click.option("--all", "select_all", is_flag=True, help="Get messages until the queue is empty.")
@click.option(
    "--wait", type=parameters.parse_seconds, default=0, metavar="TIME", help="Wait this long for each message."
)
@click.option("--follow", is_flag=True, help="Wait for more messages indefinitely.")
@where_option
@json_option
@click.pass_context
def get_messages(
    ctx: click.Context,
    queue: str,
    count: int | None,
    select_all: bool,
    wait: float,
    follow: bool,
    selector: str | None,
    as_json: bool,
) -> None:
    """Get messages from a local queue. Each is acked only after it is written. Exits with 4 if there is none.

    A single body is written exactly as it was put. Several are each followed by a newline. If the reader of a pipe
    exits early, the messages that it has not read stay in the queue.
    """
    if select_all and count:
        raise click.UsageError("Specify --count or --all, but not both.")
    client = context.get_client()
    requested_count = count or (sys.maxsize if select_all or follow else 1)
    writer = AckingWriter(client, MessageWriter(client.read_body, as_json, is_multiple=requested_count > 1))
    timeout = MAX_DURATION if follow else wait
    received_count = 0
    with Progress("Getting", count, hidden=requested_count == 1 or follow or sys.stdout.isatty()) as bar, writer:
        while received_count < requested_count:
            # Batches start small, so that a reader that exits after a few lines discards few acked messages.
            batch_size = min(requested_count - received_count, received_count + 1, MAX_BATCH_SIZE)
            batch_wait = 0 if writer.has_unacked else timeout
            messages = client.get(queue, batch_size, batch_wait, lease=_LEASE, stream=True, selector=selector)
            if not messages and not writer.has_unacked:
                break
            with interrupts.defer_interrupt():
                if messages:
                    writer.write_messages(messages)
                else:
                    # The ack may release further messages with the same ordering keys.
                    writer.ack_remaining()
            received_count += len(messages)
            bar.update(received_count)
    if not received_count:
        noun = "matching message" if selector else "message"
        print_line(
            f"No {noun} came to {queue} within {format_seconds(wait)}." if wait >= 1 else f"{queue} has no {noun}.",
            err=True,
        )
        ctx.exit(EXIT_NO_MESSAGE)
