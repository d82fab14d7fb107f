"""Derives the facts that the manager learns from reports: about a node itself, and about its link to its hop."""

from collections.abc import Collection, Iterator
from datetime import datetime
from shlex import quote
from typing import Final

from qmgr.api.address import DEAD
from qmgr.api.fleet import FileState, NodeInfo
from qmgr.api.health import FactCode, HealthFact, PeerHealth
from qmgr.api.reports import Problem
from qmgr.broker.context import HandlerContext
from qmgr.fleet.node_registry import ReceivedReport
from qmgr.fleet.reporter import IDLE_INTERVAL
from qmgr.handlers.channel_health import (
    create_stop_fact,
    format_advice,
    format_message_count,
    format_sentence,
    format_time_since,
)
from qmgr.handlers.peer_health import LINK_CODES, OUTAGE_CODES, create_outage_fact

#: The age in seconds from which a report is stale, even if no fault is known on its path.
MAX_REPORT_AGE: Final = IDLE_INTERVAL + 60
#: The age in seconds from which a message in a node's local queue is a fact.
UNPROCESSED_SECONDS: Final = 3600.0
FILE_PROBLEMS: Final = {
    FileState.REFUSED: "refused the last push",
    FileState.ROLLED_BACK: "rolled back the last push",
    FileState.EDITED: "had the local file changed after the last push",
}


def get_earliest_link_fact(facts: Collection[HealthFact], channel: str | None = None) -> HealthFact | None:
    """Return the oldest of `facts` that keeps messages from passing on `channel`, or by default on any channel."""
    link_facts = (
        fact
        for fact in facts
        if fact.code in OUTAGE_CODES or (fact.code in LINK_CODES and channel in (None, fact.subject))
    )
    return min(link_facts, key=lambda fact: fact.since, default=None)


def iter_hop_facts(
    context: HandlerContext, name: str, hop: PeerHealth, hop_report: ReceivedReport | None
) -> Iterator[HealthFact]:
    """Yield the facts about the path to the node `name`, whose neighbour towards the manager is `hop`."""
    if cause := get_earliest_link_fact(hop.facts):
        text = f"Its traffic passes through {hop.name}, which has a fault: {cause.label}. See: qmgr status"
        label = f"no path through {hop.name}"
        yield HealthFact(
            code=FactCode.UNREACHABLE, node=hop.name, subject=name, since=cause.since, label=label, text=text
        )
    if hop_report is None:
        return
    for fact in hop_report.facts_by_peer.get(name, ()):
        since = hop_report.get_fact_since(context.store.clock, fact)
        if fact.code == FactCode.OFFLINE:
            yield create_outage_fact(context, name, since, was_seen=True)
        elif fact.code == FactCode.STOPPED:
            accepts_commands = fact.node == hop.name and hop.accepts_commands
            yield create_stop_fact(
                context, fact.node, fact.subject, since, fact.reason, accepts_commands=accepts_commands
            )
        elif fact.code in (FactCode.DISCONNECTED, FactCode.BLOCKED):
            label = "blocked" if fact.code == FactCode.BLOCKED else f"{fact.subject} down"
            advice = format_advice(
                hop.name, f"channel show {quote(fact.subject)}", accepts_commands=hop.accepts_commands
            )
            text = f"{label} on {hop.name} for {format_time_since(context, since)}: {format_sentence(fact.reason)}"
            yield HealthFact(
                code=fact.code, node=hop.name, subject=fact.subject, since=since, label=label, text=f"{text} {advice}"
            )


def iter_legacy_stop_facts(
    context: HandlerContext, node: str, received_report: ReceivedReport, channel: str, *, accepts_commands: bool
) -> Iterator[HealthFact]:
    """Yield the fact that `channel` is stopped on `node`, if that runs release 0.1.0 and reports it as a problem."""
    for problem in received_report.report.problems:
        if problem.subject == channel and problem.text.startswith("stopped for "):
            since = received_report.get_problem_since(context.store.clock, problem)
            reason = problem.text.partition(": ")[2].partition(" To go on: ")[0]
            yield create_stop_fact(context, node, channel, since, reason, accepts_commands=accepts_commands)


def create_unknown_backlog_fact(
    context: HandlerContext, row: NodeInfo, since: datetime, *, needs_advice: bool
) -> HealthFact:
    """Return the fact that the last report of the node `row` cannot be relied on from `since` on.

    Pass `needs_advice` if no other fact explains that.
    """
    if row.reported_at is None:
        cause = "It has not reported yet."
    else:
        cause = f"Its last report is {format_time_since(context, row.reported_at)} old."
    text = f"The messages that wait on it are unknown. {cause}"
    advice = f" {format_advice(row.name, 'status', accepts_commands=False)}" if needs_advice else ""
    return HealthFact(
        code=FactCode.BACKLOG_UNKNOWN,
        node=row.name,
        subject=row.name,
        since=since,
        label="backlog unknown",
        text=text + advice,
    )


def iter_node_facts(
    context: HandlerContext, row: NodeInfo, received_report: ReceivedReport, *, accepts_commands: bool
) -> Iterator[HealthFact]:
    """Yield the facts about the bridges, messages and config of the node `row`, as of its last report."""
    clock, name = context.store.clock, row.name

    def create_fact(code: FactCode, subject: str, since: datetime, label: str, cause: str, command: str) -> HealthFact:
        text = f"{cause} {format_advice(name, command, accepts_commands=accepts_commands)}"
        return HealthFact(code=code, node=name, subject=subject, since=since, label=label, text=text)

    for fact in received_report.report.facts or ():
        if fact.code == FactCode.BRIDGE:
            since = received_report.get_fact_since(clock, fact)
            cause = f"not running for {format_time_since(context, since)}: {format_sentence(fact.reason)}"
            yield create_fact(FactCode.BRIDGE, fact.subject, since, f"{fact.subject} not running", cause, "status")
    if row.failed:
        since = received_report.get_since(clock, FactCode.FAILED)
        cause = f"It keeps {format_message_count(row.failed)} to be retried or deleted."
        yield create_fact(FactCode.FAILED, name, since, f"{row.failed:,} failed", cause, "status")
    if row.dead:
        since = received_report.get_since(clock, FactCode.DEAD)
        cause = f"{format_message_count(row.dead)} could not be delivered."
        yield create_fact(FactCode.DEAD, DEAD, since, f"{row.dead:,} dead", cause, f"queue browse {DEAD}")
    if row.from_node is not None and (row.local_oldest_age or 0) > UNPROCESSED_SECONDS:
        since = clock.elapsed_to_datetime(received_report.at - int(received_report.report.local_oldest_age * 1000))
        cause = f"A message has waited for a consumer for {format_time_since(context, since)}."
        yield create_fact(FactCode.UNPROCESSED, name, since, "unprocessed", cause, "queue list")
    if row.config_state in FILE_PROBLEMS:
        yield HealthFact(
            code=FactCode.FILE,
            node=name,
            subject="network file",
            since=received_report.get_since(clock, FactCode.FILE),
            label=f"file {row.config_state.replace('_', ' ')}",
            text=f"It {FILE_PROBLEMS[row.config_state]}. See: qmgr config status",
        )


def iter_problem_facts(
    context: HandlerContext,
    name: str,
    received_report: ReceivedReport,
    known_subjects: Collection[str],
    *,
    accepts_commands: bool,
) -> Iterator[HealthFact]:
    """Yield a fact for the subject of each problem that the node `name` reports, except for `known_subjects`."""
    problems: dict[str, Problem] = {}
    for problem in received_report.report.problems:
        is_about_failed_messages = " See: qmgr message list " in problem.text
        if problem.subject not in known_subjects and not (is_about_failed_messages and received_report.report.failed):
            problems.setdefault(problem.subject, problem)
    label = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
    for subject, problem in problems.items():
        since = received_report.get_problem_since(context.store.clock, problem)
        advice = format_advice(name, "status", accepts_commands=accepts_commands)
        text = f"{name} has reported a problem with this for {format_time_since(context, since)}. {advice}"
        yield HealthFact(code=FactCode.PROBLEM, node=name, subject=subject, since=since, label=label, text=text)
