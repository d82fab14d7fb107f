"""Builds the operator's view of the fleet: one row for each node, in descending order of severity."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Final

from qmgr.api.fleet import Backlog, FileState, Fleet, NodeInfo
from qmgr.api.health import PeerHealth
from qmgr.api.metrics import MetricFamily
from qmgr.api.reports import ChannelInfo, NodeStatus, Problem
from qmgr.broker.core import Broker
from qmgr.config.names import format_names
from qmgr.fleet import metrics, reporter
from qmgr.fleet.assessment import FleetAssessment
from qmgr.fleet.config_publisher import ConfigPublisher, is_manager
from qmgr.fleet.node_registry import NodeRegistry, ReceivedReport
from qmgr.fleet.reported_health import FILE_PROBLEMS
from qmgr.fleet.wire import BacklogReport, ConfigReport
from qmgr.handlers.channel_reports import get_channel_info, match_channels
from qmgr.handlers.peer_health import assess_neighbours
from qmgr.handlers.status import get_node_status

#: The manager validates a file before it pushes it, so only an older release rejects a key or a list of addresses.
_NEWER_SETTING_ERROR: Final = re.compile(r"(\S+): (?:Unknown key\.|Expected text in quotes, not \[)")


class Overview:
    """Combines the nodes' reports with the manager's own queues."""

    def __init__(self, broker: Broker, registry: NodeRegistry, publisher: ConfigPublisher) -> None:
        self._broker = broker
        self._registry = registry
        self._publisher = publisher

    def get_status(self) -> NodeStatus:
        """Return this node's status. On the manager, its `peers` are the health of every other node."""
        status = get_node_status(self._broker.context)
        if is_manager(self._broker):
            status.peers = [row.health for row in self._build_rows(status.peers) if row.health]
        return status

    def get_metrics(self) -> list[MetricFamily]:
        """Return the metrics of this node's peers and channels and, on the manager, of the nodes' reports."""
        channels = self._list_channels()
        peers = assess_neighbours(self._broker.context, channels)
        if not is_manager(self._broker):
            return metrics.build_health_families(peers, channels)
        rows = self._build_rows(peers)
        peers = [row.health for row in rows if row.health]
        return metrics.build_health_families(peers, channels) + metrics.build_families(rows)

    def build_fleet(self, min_lag: float | None = None) -> Fleet:
        """Return a row for each managed node. With `min_lag`, omit the nodes that are known to lag by fewer seconds."""
        broker, latest_push = self._broker, self._publisher.latest_push
        rows = self._build_rows(assess_neighbours(broker.context, self._list_channels()))
        return Fleet(
            broker.name,
            broker.network.digest,
            latest_push.info if latest_push else None,
            [row for row in rows if min_lag is None or row.behind is None or row.behind >= min_lag],
        )

    def _list_channels(self) -> list[ChannelInfo]:
        context = self._broker.context
        return [get_channel_info(context, channel) for channel in match_channels(context, "*")]

    def _build_rows(self, neighbours: list[PeerHealth]) -> list[NodeInfo]:
        broker, registry = self._broker, self._registry
        now = broker.store.clock.get_elapsed_time()
        inbound_backlogs = defaultdict(Backlog, reporter.compute_backlogs(broker))
        gap_counts = Counter(reporter.count_gaps(broker))
        outbound_backlogs: dict[str, Backlog] = defaultdict(Backlog)
        for name, received_report in registry.reports.items():
            for destination, backlog in received_report.report.waiting.items():
                current_backlog = _extrapolate_backlog(backlog, (now - received_report.at) / 1000)
                inbound_backlogs[destination] += current_backlog
                outbound_backlogs[name] += current_backlog
            for destination, count in received_report.report.gaps.items():
                gap_counts.update({name: count, destination: count})
        rows = {}
        for name in broker.network.nodes.keys() - {broker.name}:
            rows[name] = row = NodeInfo(
                name=name,
                connected=False,
                last_seen=None,
                behind=None,
                to_node=inbound_backlogs[name],
                gaps=gap_counts[name],
                config_state=FileState.PENDING if self._publisher.latest_push else FileState.UNKNOWN,
            )
            if name in registry.reports:
                self._add_report(row, registry.reports[name], outbound_backlogs[name])
        peers = FleetAssessment(broker.context, registry, rows, neighbours).assess_nodes()
        return [rows[peer.name] for peer in peers]

    def _add_report(self, row: NodeInfo, received_report: ReceivedReport, outbound_backlog: Backlog) -> None:
        report = received_report.report
        row.reported_from_node = outbound_backlog
        row.failed = report.failed
        row.dead = report.dead
        row.free_bytes = report.free_bytes
        row.version = report.version
        row.certificate_expires = report.certificate_expires
        row.problems = report.problems
        row.local_oldest_age = report.local_oldest_age
        row.config_digest = report.file.digest
        row.push = report.file.push
        row.config_state = self._get_config_state(report.file)
        row.config_reason = (
            _explain_rejection(report.file.reason, report.version) if row.config_state in FILE_PROBLEMS else ""
        )
        row.reported_at = self._broker.store.clock.elapsed_to_datetime(received_report.at)

    def _get_config_state(self, report: ConfigReport) -> FileState:
        is_same_digest = report.digest == self._broker.network.digest
        if self._publisher.needs_latest_push(report):
            return FileState.PENDING
        if report.state is FileState.TRIAL or (report.state in FILE_PROBLEMS and not is_same_digest):
            return report.state
        return FileState.CURRENT if is_same_digest else FileState.OUTDATED

    def get_problems(self) -> Iterator[Problem]:
        """Yield a problem for each state in which nodes have not applied the last push."""
        if not is_manager(self._broker):
            return
        names_by_state = defaultdict(list)
        for name, received_report in sorted(self._registry.reports.items()):
            names_by_state[self._get_config_state(received_report.report.file)].append(name)
        for state, description in FILE_PROBLEMS.items():
            names = names_by_state[state]
            if names:
                yield Problem("fleet", f"{format_names(names, 5)} {description}. See: qmgr config status")


def _explain_rejection(reason: str, version: str) -> str:
    """Return the `reason` of a node that runs `version`, with the remedy if that release cannot read a setting."""
    if not (match := _NEWER_SETTING_ERROR.search(reason)):
        return reason
    return (
        f"The node runs qmgr {version}, which cannot read {match[1]} as this file has it. "
        f"Upgrade the node, then run: qmgr config push. Its error was: {reason}"
    )


def _extrapolate_backlog(backlog: BacklogReport, report_age: float) -> Backlog:
    """Add `report_age` to a stalled backlog's age. It still exists, because a node reports when one drains."""
    is_stalled = reporter.is_stalled(backlog)
    return Backlog(backlog.count, backlog.oldest_age + (report_age if is_stalled else 0))
