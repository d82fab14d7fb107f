"""`qmgr audit`: shows who changed what, and when."""

from collections.abc import Sequence
from datetime import datetime
from typing import Final

import click

from qmgr.api.audit import AuditPage, AuditRecord, ListAudit
from qmgr.cli import context, parameters
from qmgr.cli.output import format_timestamp, json_option, print_json, print_line
from qmgr.cli.tables import print_table

_PAGE_SIZE: Final = 1000


@click.command("audit")
@click.option("--who", type=parameters.parse_name, metavar="TEXT", help="Only users and tokens with this in the name.")
@click.option("--action", type=parameters.parse_name, metavar="TEXT", help='Only such actions, as "delete" or "token".')
@click.option("--text", type=parameters.parse_name, metavar="TEXT", help="Only records with this text in any column.")
@click.option("--message", type=parameters.parse_name, metavar="ID", help="Only actions that changed this message.")
@click.option("--since", type=parameters.parse_timestamp, metavar="TIME", help='An age such as "2h", or a time.')
@click.option("--until", type=parameters.parse_timestamp, metavar="TIME", help="Only earlier actions.")
@click.option("--before", type=click.IntRange(0, 1 << 62), metavar="NUMBER", help="Continue an earlier listing.")
@click.option("--limit", type=click.IntRange(1), default=50, metavar="N", help="At most this many. Default: 50.")
@json_option
def list_audit(
    who: str | None,
    action: str | None,
    text: str | None,
    message: str | None,
    since: datetime | None,
    until: datetime | None,
    before: int | None,
    limit: int,
    as_json: bool,
) -> None:
    """Show who changed the node's messages, channels, bridges, tokens, certificates and file, newest first."""
    result = AuditPage([], before)
    while len(result.records) < limit:
        page_size = min(limit - len(result.records), _PAGE_SIZE)
        page = context.call_node(ListAudit(who, action, text, message, since, until, result.next, page_size))
        result = AuditPage(result.records + page.records, page.next)
        if page.next is None:
            break
    if as_json:
        print_json(result)
    elif result.records:
        print_records(result.records)
        if result.next is not None:
            print_line(f"There are older records. To see them, add: --before {result.next}")
    else:
        print_line("No audit record matches.")


def print_records(records: Sequence[AuditRecord], indent: str = "") -> None:
    """Print `records` as a table. It names their nodes if they are not all the same."""
    has_several_nodes = len({record.node for record in records}) > 1
    rows = [
        (
            format_timestamp(record.at),
            record.node if has_several_nodes else None,
            record.who,
            f"{record.interface} on {record.from_node}",
            record.action,
            ": ".join(filter(None, [record.detail, record.outcome or "not finished"])),
        )
        for record in records
    ]
    print_table(["AT", "NODE", "WHO", "VIA", "ACTION", "DETAIL"], rows, indent)
