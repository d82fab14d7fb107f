"""`qmgr message search`: finds messages in the queues and history of one node or of the fleet."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Final

import click
from msgspec.structs import replace

from qmgr.api.fleet import COMMAND_TIMEOUT
from qmgr.api.reports import MessageInfo
from qmgr.api.search import GoneBodies, SearchFleet, SearchMessages, UnsearchedNode
from qmgr.cli import context, fleet_remote, listing
from qmgr.cli.output import format_count, format_time_since, format_timestamp, json_option, print_line
from qmgr.cli.progress import Progress
from qmgr.cli.search_options import add_search_options
from qmgr.cli.tables import Cell, print_table
from qmgr.config.names import format_names
from qmgr.config.units import format_size

#: Above this number, the notes on nodes and queues are summarized.
MAX_NOTES: Final = 5
#: The matches that one request asks of a node. Their reply must cross a slow link within the request's timeout.
_PAGE_SIZE: Final = 200
_NUMBER_COMPARISON: Final = re.compile(r"([^\W\d]\w*) *= *('?)(\d+)\b\2")
_HEADINGS: Final = ["ID", "NODE", "QUEUE", "STATUS", "AGE", "SIZE", "CLASS", "FROM", "DEDUPE KEY", "REASON"]


@dataclass
class _Coverage:
    """What a search has covered so far."""

    scanned_count: int = 0
    unreadable_count: int = 0
    node_count: int = 1
    gone: list[GoneBodies] = field(default_factory=list)
    unsearched_nodes: list[UnsearchedNode] = field(default_factory=list)
    is_limited: bool = False


@click.command("search")
@add_search_options
@listing.limit_option
@json_option
def search_messages(limit: int, as_json: bool, **conditions: Any) -> None:
    """Find messages in queues and in history. On the managing node, it searches every node unless --on names one.

    What could not be searched is reported on stderr. The exit status is 1 if a node could not be.
    """
    if fleet_remote.get_remote_node():
        request = SearchMessages(**conditions)
    else:
        request = SearchFleet(**conditions, timeout=fleet_remote.get_timeout(COMMAND_TIMEOUT))
    coverage = _Coverage()
    match_count = listing.print_pages(_iter_pages(request, limit or sys.maxsize, coverage), _print_rows, as_json)
    scope = f"{coverage.scanned_count:,} searched"
    if coverage.node_count > 1 and not coverage.is_limited:
        unsearched_count = len(coverage.unsearched_nodes)
        scope += f" on {coverage.node_count - unsearched_count:,} of {coverage.node_count:,} nodes"
    if coverage.is_limited:
        listing.print_limit_note(limit)
    elif match_count:
        print_line(f"{format_count(match_count, 'match', 'matches')}, of {scope}.", err=True)
    else:
        print_line(f"No stored message matches, of {scope}.", err=True)
        if comparison := _NUMBER_COMPARISON.search(request.selector or ""):
            name, quote, digits = comparison.groups()
            literal = digits if quote else f"'{digits}'"
            print_line(f"A text header never equals a number. Try: {name} = {literal}", err=True)
    listing.print_unreadable_note(coverage.unreadable_count)
    if not coverage.is_limited:
        print_gone_notes(coverage.gone, is_brief=match_count > 0)
    _print_unsearched_nodes(coverage.unsearched_nodes)
    if coverage.unsearched_nodes:
        click.get_current_context().exit(1)


def print_gone_notes(gone: list[GoneBodies], *, is_brief: bool = False) -> None:
    """Print on stderr which messages could not be searched, because their bodies are gone."""
    local_queues = [f"{item.queue}@{item.node}" for item in gone if item.until is None]
    trim_times: dict[str, datetime] = {}
    for item in gone:
        if item.until:
            trim_times[item.node] = max(trim_times.get(item.node, item.until), item.until)
    if local_queues:
        print_line(
            f"Not searched: the messages that have left {format_names(local_queues)}. Their bodies are gone from "
            "there, and only a node that sent them has them in its history.",
            err=True,
        )
    if len(trim_times) > MAX_NOTES:
        trim_times = {format_names(sorted(trim_times)): max(trim_times.values())}
    for node, until in trim_times.items():
        print_line(
            f"Not searched: what {node} sent until {format_timestamp(until)}. Those bodies are gone from its history.",
            err=True,
        )
    if gone and not is_brief:
        print_line("A message whose body is gone can still be found by its id or dedupe key: qmgr trace KEY", err=True)


def _iter_pages(request: SearchMessages, limit: int, coverage: _Coverage) -> Iterator[list[MessageInfo]]:
    """Yield the pages that have matches. No progress bar is visible while the caller prints one."""
    remaining_count, is_finished = limit, False
    while not is_finished:
        messages: list[MessageInfo] = []
        with Progress("Searching") as progress:
            while not is_finished and len(messages) < listing.PAGE_SIZE and not (messages and progress.is_visible):
                page = context.call_node(replace(request, limit=min(remaining_count, _PAGE_SIZE)))
                messages += page.messages[:remaining_count]
                coverage.is_limited = len(page.messages) > remaining_count or (
                    len(page.messages) == remaining_count and page.next is not None
                )
                remaining_count = max(remaining_count - len(page.messages), 0)
                coverage.scanned_count += page.scanned
                coverage.unreadable_count += page.unreadable
                coverage.node_count = page.node_count
                coverage.gone += page.gone
                coverage.unsearched_nodes += page.unsearched
                if page.node_count > 1:
                    progress.set_title(
                        f"Searching, {page.node_count - page.remaining_node_count} of {page.node_count} nodes done"
                    )
                progress.update(coverage.scanned_count, max(page.total, coverage.scanned_count))
                request = replace(request, after=page.next)
                is_finished = page.next is None or coverage.is_limited
        if messages:
            yield messages


def _print_rows(messages: list[MessageInfo]) -> None:
    print_table(_HEADINGS, map(_build_row, messages))


def _build_row(message: MessageInfo) -> list[Cell]:
    is_outgoing = message.destination and (message.sent_at or message.status == "awaiting_send")
    return [
        message.id,
        message.node,
        f"to {message.destination}" if is_outgoing else message.queue,
        message.status,
        format_time_since(message.stored_at),
        format_size(message.size),
        message.message_class,
        message.source or message.origin,
        message.dedupe_key,
        message.reason,
    ]


def _print_unsearched_nodes(nodes: list[UnsearchedNode]) -> None:
    for node in nodes[:MAX_NOTES]:
        print_line(f"Could not search {node.node}: {node.reason.rstrip('.')}.", err=True)
    if nodes[MAX_NOTES:]:
        print_line(f"Could not search {', '.join(node.node for node in nodes[MAX_NOTES:])} either.", err=True)
