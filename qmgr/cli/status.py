"""`qmgr status`: prints the node's health."""

import shutil
import sys
import time
from contextlib import suppress
from typing import Final

import click

from qmgr.api.health import PeerHealth
from qmgr.api.operating import GetStatus
from qmgr.api.reports import NodeStatus, Problem
from qmgr.cli import context, parameters
from qmgr.cli.fleet_remote import add_on_option_to_advice
from qmgr.cli.output import (
    escape_text,
    format_count,
    format_time_since,
    format_timestamp,
    is_stdout_terminal,
    json_option,
    print_json,
    print_line,
    print_wrapped,
)
from qmgr.cli.tables import print_fields, print_table
from qmgr.config.units import format_size
from qmgr.errors import NodeNotRunning

MAX_PROBLEMS: Final = 10
_SUMMARY_LINES: Final = 10
_PROBLEM_LINES: Final = 5
_CLEAR_SCREEN: Final = "\x1b[H\x1b[J"


@click.command("status")
@click.option("--wait", type=parameters.parse_seconds, default=0, metavar="TIME", help="Wait this long for the node.")
@click.option("--watch", is_flag=True, help="Refresh until Ctrl-C.")
@click.option(
    "--interval", type=parameters.parse_seconds, default="1s", metavar="TIME", help="For --watch. Default: 1s."
)
@click.option("--all", "select_all", is_flag=True, help=f"Show every problem, not only the first {MAX_PROBLEMS}.")
@click.option("--strict", is_flag=True, help="Exit with 1 if there is a problem or an unhealthy peer.")
@json_option
@click.pass_context
def show_status(
    ctx: click.Context, wait: float, watch: bool, interval: float, select_all: bool, strict: bool, as_json: bool
) -> None:
    """Show the node's health, and each problem with its remedy."""
    if wait:
        context.get_client(wait)
    max_problems = sys.maxsize if select_all else MAX_PROBLEMS
    if watch:
        if is_stdout_terminal() and not select_all:
            # More problems would scroll the summary off the screen.
            max_problems = max((shutil.get_terminal_size().lines - _SUMMARY_LINES) // _PROBLEM_LINES, 1)
        with suppress(KeyboardInterrupt):
            _watch_status(max(interval, 0.1), max_problems, as_json)
        return
    report = context.call_node(GetStatus())
    _print_status(report, max_problems, as_json)
    if strict and (report.problems or _list_unhealthy_peers(report)):
        ctx.exit(1)


def _watch_status(interval: float, max_problems: int, as_json: bool) -> None:
    while True:
        report: NodeStatus | NodeNotRunning
        try:
            report = context.call_node(GetStatus())
        except NodeNotRunning as error:
            report = error
        # Reconnect each time, since an open client would block while the node is stopped.
        context.disconnect()
        if not as_json:
            click.echo(_CLEAR_SCREEN if is_stdout_terminal() else "\n", nl=False)
        if isinstance(report, NodeStatus):
            _print_status(report, max_problems, as_json)
        elif as_json:
            print_json({"error": {"code": report.code, "message": escape_text(str(report))}})
        else:
            print_line(str(report), fg="red")
        time.sleep(interval)


def _list_unhealthy_peers(report: NodeStatus) -> list[PeerHealth]:
    return [peer for peer in report.peers if peer.severity.needs_attention]


def _print_status(report: NodeStatus, max_problems: int, as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    unhealthy_peers = _list_unhealthy_peers(report)
    counts_text = [
        format_count(len(items), noun)
        for items, noun in ((report.problems, "problem"), (unhealthy_peers, "unhealthy peer"))
        if items
    ]
    summary = ", ".join(counts_text) or "all is well"
    print_line(f"{report.node} is running: {summary}.", bold=True, fg="yellow" if counts_text else "green")
    messages = [f"{report.waiting:,} to send", f"{report.depth:,} to process"]
    counts = ("scheduled", report.scheduled), ("failed", report.failed), ("dead", report.dead)
    messages += [f"{count:,} {label}" for label, count in counts if count]
    listeners = [f"{address} ({setting})" for setting, addresses in report.listeners.items() for address in addresses]
    used_size, history_size, free_size = map(format_size, (report.used_bytes, report.history_bytes, report.free_bytes))
    print_fields(
        [
            ("channels", ", ".join(f"{count:,} {state}" for state, count in sorted(report.channels.items())) or "none"),
            ("messages", ", ".join(messages)),
            ("space", f"{used_size} used ({history_size} of it history), {free_size} free"),
            (
                "certificate",
                f"expires {format_timestamp(report.certificate_expires)}" if report.certificate_expires else None,
            ),
            ("bound to", ", ".join(listeners) or None),
            ("file", f"{report.config_path} ({report.config_digest})"),
            ("process", f"{report.pid}, qmgr {report.version}, up for {format_time_since(report.started)}"),
        ]
    )
    if report.parts:
        print_line()
        rows = [
            (
                component.name,
                component.kind,
                component.state,
                format_time_since(component.since),
                component.lag,
                component.reason,
            )
            for component in report.parts
        ]
        print_table(["PART", "KIND", "STATE", "FOR", "LAG", "REASON"], rows)
    if unhealthy_peers:
        print_line()
        print_table(
            ["PEER", "HEALTH"], [(peer.name, ", ".join(peer.summary)) for peer in unhealthy_peers[:max_problems]]
        )
        if len(unhealthy_peers) > max_problems:
            print_line(f"And {len(unhealthy_peers) - max_problems:,} more.")
    # A fact about one of the node's own channels is among its problems already.
    listed_problems = {(problem.subject, problem.text) for problem in report.problems}
    problems = report.problems + [
        Problem(peer.name if fact.subject == peer.name else f"{peer.name}: {fact.subject}", fact.text)
        for peer in unhealthy_peers
        for fact in peer.facts
        if (fact.subject, fact.text) not in listed_problems
    ]
    visible_problems = problems[:max_problems]
    for problem in visible_problems:
        print_line()
        print_wrapped(
            add_on_option_to_advice(problem.text), click.style(escape_text(problem.subject), bold=True) + "  "
        )
    if hidden_count := len(problems) - len(visible_problems):
        print_line()
        print_line(add_on_option_to_advice(f"And {hidden_count:,} more. See them with: qmgr status --all"))
