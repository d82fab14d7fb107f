"""Computes the health of every managed node, from the manager's own channels and from the nodes' reports."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from qmgr.api.fleet import Backlog, NodeInfo
from qmgr.api.health import FactCode, HealthFact, PeerHealth
from qmgr.broker.context import HandlerContext
from qmgr.fleet import reported_health
from qmgr.fleet.node_registry import NodeRegistry
from qmgr.fleet.reported_health import MAX_REPORT_AGE, get_earliest_link_fact
from qmgr.handlers.channel_health import format_message_count, get_seconds_since
from qmgr.handlers.peer_health import (
    LINK_CODES,
    OUTAGE_CODES,
    assess_peer,
    create_outage_fact,
    find_behind_fact,
    get_sort_key,
)


class _Link(NamedTuple):
    """What is known of the path to a node."""

    is_connected: bool
    last_seen: datetime | None
    facts: list[HealthFact]


class FleetAssessment:
    """One evaluation of the fleet. `neighbours` has the health of the manager's neighbours by its channels alone."""

    def __init__(
        self, context: HandlerContext, registry: NodeRegistry, rows: dict[str, NodeInfo], neighbours: list[PeerHealth]
    ) -> None:
        self._context = context
        self._clock = context.store.clock
        self._topology = context.queues.topology
        self._registry = registry
        self._rows = rows
        self._neighbours = {peer.name: peer for peer in neighbours}
        #: For each assessed node whose report is missing or stale: since when.
        self._stale_times: dict[str, datetime] = {}

    def assess_nodes(self) -> list[PeerHealth]:
        """Return the health of each row, most severe first, and set the row's fields that depend on it."""
        return sorted(map(self._assess_node, self._rows), key=get_sort_key)

    def _assess_node(self, name: str) -> PeerHealth:
        context, row, received_report = self._context, self._rows[name], self._registry.reports.get(name)
        if row.health:
            return row.health
        hop = self._topology.get_previous_hop(name) or context.name
        link = self._get_direct_link(name) if hop == context.name else self._get_indirect_link(row, hop)
        facts = link.facts
        facts += list(self._iter_legacy_stop_facts(name, hop, facts))
        accepts_commands = not any(fact.code in LINK_CODES for fact in facts)
        row.connected, row.last_seen = link.is_connected, link.last_seen
        if stale_since := self._find_stale_time(row, hop, link):
            self._stale_times[name] = stale_since
            if link.last_seen:
                facts.append(
                    reported_health.create_unknown_backlog_fact(
                        context, row, stale_since, needs_advice=accepts_commands
                    )
                )
            accepts_commands = False
        elif link.is_connected:
            row.from_node = row.reported_from_node
        oldest_age = (row.to_node + (row.reported_from_node or Backlog())).oldest_age
        if link.last_seen:
            row.behind = max(0 if link.is_connected else get_seconds_since(context, link.last_seen), oldest_age or 0)
        if behind_fact := find_behind_fact(context, name, oldest_age):
            facts.append(behind_fact)
        if row.gaps and not any(fact.code == FactCode.GAP for fact in facts):
            facts.append(self._create_gap_fact(row))
        if received_report:
            facts += reported_health.iter_node_facts(context, row, received_report, accepts_commands=accepts_commands)
        if received_report and not stale_since:
            known_subjects = {fact.subject for fact in facts}
            if not self._is_legacy_node(hop):
                # The other end of these channels has more recent knowledge of them than the report.
                known_subjects.update(self._list_channel_names(name, hop))
            facts += reported_health.iter_problem_facts(
                context, name, received_report, known_subjects, accepts_commands=accepts_commands
            )
        row.health = assess_peer(
            context, name, facts, connected=link.is_connected, last_seen=link.last_seen, waiting=row.to_node.count
        )
        return row.health

    def _get_direct_link(self, name: str) -> _Link:
        peer = self._neighbours.get(name)
        facts = [fact for fact in peer.facts if fact.code != FactCode.BEHIND] if peer else []
        if peer and peer.last_seen:
            return _Link(peer.connected, peer.last_seen, facts)
        # It may have been seen before it became a neighbour, or before an upgrade of the manager.
        last_seen = self._get_last_reported_contact(name)
        facts = [fact for fact in facts if fact.code not in OUTAGE_CODES]
        return _Link(False, last_seen, [*facts, self._create_outage_fact(name, last_seen)])

    def _get_indirect_link(self, row: NodeInfo, hop: str) -> _Link:
        name, hop_health, hop_report = row.name, self._assess_node(hop), self._registry.reports.get(hop)
        facts = list(reported_health.iter_hop_facts(self._context, name, hop_health, hop_report))
        last_seen = self._get_last_reported_contact(name)
        if hop_report and name in hop_report.report.connected:
            if hop_health.connected and hop not in self._stale_times:
                return _Link(True, hop_health.last_seen, facts)
            return _Link(False, self._stale_times.get(hop, hop_health.last_seen), facts)
        if offline_fact := next((fact for fact in facts if fact.code == FactCode.OFFLINE), None):
            return _Link(False, offline_fact.since, facts)
        # A 0.1.0 hop reports only its connections. A node with no address keeps one open whenever it can.
        is_legacy_outage = self._is_legacy_node(hop) and not self._context.network.nodes[name].addresses
        if last_seen is None or is_legacy_outage:
            facts.append(self._create_outage_fact(name, last_seen))
        return _Link(False, last_seen, facts)

    def _iter_legacy_stop_facts(self, name: str, hop: str, facts: list[HealthFact]) -> Iterator[HealthFact]:
        """Yield the stops on the link between `name` and `hop` that only the problems of a 0.1.0 node reveal."""
        for node in name, hop:
            if not self._is_legacy_node(node):
                continue
            for channel in self._list_channel_names(name, hop):
                local_end = self._context.channels.initiator.channels.get(channel)
                is_known = any(
                    (fact.code, fact.node, fact.subject) == (FactCode.STOPPED, node, channel) for fact in facts
                )
                if not is_known and not (local_end and local_end.peer_bind):
                    accepts_commands = node == hop and self._assess_node(hop).accepts_commands
                    yield from reported_health.iter_legacy_stop_facts(
                        self._context, node, self._registry.reports[node], channel, accepts_commands=accepts_commands
                    )

    def _is_legacy_node(self, name: str) -> bool:
        """Return whether the last report of the node `name` is from release 0.1.0."""
        return name in self._registry.reports and self._registry.reports[name].report.facts is None

    def _list_channel_names(self, name: str, hop: str) -> list[str]:
        return [self._topology.get_channel_name(name, hop), self._topology.get_channel_name(hop, name)]

    def _find_stale_time(self, row: NodeInfo, hop: str, link: _Link) -> datetime | None:
        """Return since when the report of the node `row` has been missing or stale, or None if it is current."""
        times = [self._stale_times.get(hop)]
        if link.facts and (fact := get_earliest_link_fact(link.facts, self._topology.get_channel_name(row.name, hop))):
            times.append(fact.since)
        if row.reported_at is None:
            times.append(self._get_added_time(row.name))
        elif get_seconds_since(self._context, row.reported_at) > MAX_REPORT_AGE:
            times.append(row.reported_at + timedelta(seconds=MAX_REPORT_AGE))
        return min(filter(None, times), default=None)

    def _create_gap_fact(self, row: NodeInfo) -> HealthFact:
        sources = [
            (received_report.get_since(self._clock, FactCode.GAP), name)
            for name, received_report in self._registry.reports.items()
            if row.name in received_report.report.gaps or (name == row.name and received_report.report.gaps)
        ]
        # The manager's own gaps for a node behind a hop are facts of the channel to that hop.
        next_hop = self._neighbours.get(self._topology.get_next_hop(row.name) or "")
        sources += [
            (fact.since, fact.node) for fact in (next_hop.facts if next_hop else ()) if fact.code == FactCode.GAP
        ]
        since, node = min(sources, default=(self._get_added_time(row.name), self._context.name))
        text = f"A restore may have lost {format_message_count(row.gaps)} to or from it. At {node}, run: qmgr status"
        label = f"{row.gaps:,} may be lost"
        return HealthFact(code=FactCode.GAP, node=node, subject=row.name, since=since, label=label, text=text)

    def _create_outage_fact(self, name: str, last_seen: datetime | None) -> HealthFact:
        since = last_seen or self._get_added_time(name)
        return create_outage_fact(self._context, name, since, was_seen=last_seen is not None)

    def _get_last_reported_contact(self, name: str) -> datetime | None:
        contact_time = self._registry.get_last_reported_contact(name)
        return None if contact_time is None else self._clock.elapsed_to_datetime(contact_time)

    def _get_added_time(self, name: str) -> datetime:
        return self._clock.elapsed_to_datetime(self._registry.added_times.get(name, self._clock.get_elapsed_time()))
