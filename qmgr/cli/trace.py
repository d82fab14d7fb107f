"""`qmgr trace`: shows the location and status of each copy of a message."""

from collections import Counter
from itertools import repeat
from typing import Final

import click
import msgspec

from qmgr.api.fleet import TRACE_TIMEOUT, FleetTrace, TraceFleet
from qmgr.api.operating import Trace
from qmgr.api.reports import CopyInfo, TraceInfo
from qmgr.api.status import Status
from qmgr.cli import audit, context, fleet_remote
from qmgr.cli.listing import format_copy_ids
from qmgr.cli.output import format_count, format_time_since, format_timestamp, json_option, print_json, print_line
from qmgr.cli.tables import print_fields, print_table
from qmgr.config.names import format_names

#: Above this number, copies are summarized, and only this many unprocessed ones are listed.
MAX_COPIES: Final = 10
_STATUSES_BY_SEVERITY: Final = [Status.ERROR, Status.NO_HANDLER, Status.CANCELLED, Status.AWAITING_SEND]


@click.command("trace")
@click.argument("key", metavar="ID|DEDUPE_KEY")
@click.option("--all", "select_all", is_flag=True, help="List every copy of a wide fan-out.")
@json_option
def trace_message(key: str, select_all: bool, as_json: bool) -> None:
    """Show each copy of a message: where it waits and why, or when it was processed, or its error.

    A dedupe key can name one message for each queue or class that it was used with. JSON has a line for each.
    """
    if fleet_remote.get_remote_node():
        result = FleetTrace(context.call_node(Trace(key)), [])
    else:
        result = context.call_node(TraceFleet(key, fleet_remote.get_timeout(TRACE_TIMEOUT)))
    for index, trace in enumerate(result.traces):
        if as_json:
            print_json(msgspec.to_builtins(trace) | {"unasked": result.unasked})
            continue
        if index:
            print_line()
        _print_trace(trace, select_all)
        if trace.audit:
            print_line()
            audit.print_records(trace.audit, "  ")
    if result.unasked and not as_json:
        print_line()
        if len(result.unasked) > MAX_COPIES and not select_all:
            print_line(f"Could not query {format_names([unreached_node.node for unreached_node in result.unasked])}.")
            return
        for unreached_node in result.unasked:
            print_line(f"Could not query {unreached_node.node}: {unreached_node.reason.rstrip('.')}.")


def _print_trace(trace: TraceInfo, select_all: bool) -> None:
    print_line(trace.id, bold=True)
    status_counts = Counter(_get_latest_status(copy) for copy in trace.copies)
    summary = ", ".join(f"{count:,} {status}" for status, count in status_counts.most_common())
    published_ids = trace.published if select_all else trace.published[:MAX_COPIES]
    omitted_count = len(trace.published) - len(published_ids)
    print_fields(
        [
            ("class", trace.message_class),
            ("from", f"{trace.source} on {trace.origin}" if trace.source else trace.origin),
            ("dedupe key", trace.dedupe_key),
            ("accepted", f"{format_timestamp(trace.accepted_at)}, {format_time_since(trace.accepted_at)} ago"),
            *(("became", published_id) for published_id in published_ids),
            ("and", f"{omitted_count:,} more, which --all lists" if omitted_count else None),
            ("copies", f"{len(trace.copies):,}: {summary}" if len(trace.copies) > 1 else None),
        ]
    )
    if not trace.copies:
        print_line("No route carried it, so it has no destination. See: qmgr route list")
        return
    visible_copies = sorted(trace.copies, key=_get_sort_rank)
    if len(visible_copies) > MAX_COPIES and not select_all:
        visible_copies = [copy for copy in visible_copies if _get_latest_status(copy) is not Status.PROCESSED][
            :MAX_COPIES
        ]
    if visible_copies:
        print_line()
        rows = map(
            _build_row, visible_copies, format_copy_ids([copy.copy for copy in visible_copies]), repeat(trace.origin)
        )
        print_table(["TO", "NODE", "COPY", "STATUS", "ON", "AT", "REASON"], rows, "  ")
    if hidden_count := len(trace.copies) - len(visible_copies):
        print_line()
        print_line(f"See {format_count(hidden_count, 'more copy', 'more copies')} with: qmgr trace --all {trace.id}")


def _get_latest_status(copy: CopyInfo) -> Status:
    """Return the remote status of a copy that has been sent, and otherwise its local status."""
    return copy.remote_status if copy.remote_status and copy.status is Status.SENT else copy.status


def _get_sort_rank(copy: CopyInfo) -> int:
    status = _get_latest_status(copy)
    return (
        _STATUSES_BY_SEVERITY.index(status)
        if status in _STATUSES_BY_SEVERITY
        else len(_STATUSES_BY_SEVERITY) + (status is Status.PROCESSED)
    )


def _build_row(copy: CopyInfo, copy_id: str | None, origin: str) -> list[str | None]:
    """Return the row of `copy`. It names the node that the status applies to only if that is a hop."""
    status = _get_latest_status(copy)
    reason = copy.reason or (
        "the next node has it, and no receipt has come back yet" if status is Status.SENT else None
    )
    hop = None if copy.status_node in (copy.node, origin) else copy.status_node
    return [
        copy.destination,
        copy.node,
        copy_id,
        status,
        hop,
        format_timestamp(copy.updated_at or copy.sent_at),
        reason,
    ]
