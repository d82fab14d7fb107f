"""Sends a managed node's status to its manager: immediately after a significant change, otherwise periodically."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import chain, islice
from typing import Final

from msgspec.structs import replace

from qmgr.api.address import DEAD
from qmgr.api.fleet import Backlog
from qmgr.api.health import FactCode
from qmgr.api.reports import NodeStatus, PartInfo, Problem
from qmgr.broker.core import Broker
from qmgr.fleet import wire
from qmgr.fleet.messenger import FleetMessenger
from qmgr.handlers.channel_health import get_seconds_since
from qmgr.handlers.status import get_node_status, list_queue_infos
from qmgr_channels.timers import Timer

CHECK_INTERVAL: Final = 1.0
#: Added to `CHECK_INTERVAL` for each channel, so that the CPU share of the checks does not grow with the channel count.
CHECK_INTERVAL_PER_CHANNEL: Final = 0.02
#: Seconds between reports while only backlog sizes change, and while nothing changes.
BUSY_INTERVAL: Final = 60.0
IDLE_INTERVAL: Final = 300.0
#: The token bucket that limits immediate reports: its capacity, and the seconds to add one token.
MAX_TOKENS: Final = 10
TOKEN_REFILL_INTERVAL: Final = 10.0
#: The age in seconds from which a backlog counts as stalled rather than in transit.
STALLED_AGE: Final = 5.0
#: If a backlog begins with more cancelled entries than this, the last one read gives an upper bound of its age.
MAX_SCANNED_ENTRIES: Final = 1000
MAX_PROBLEMS: Final = 10
MAX_PROBLEM_LENGTH: Final = 500
_REPORTED_CODES: Final = frozenset({FactCode.OFFLINE, FactCode.DISCONNECTED, FactCode.STOPPED, FactCode.BLOCKED})


def compute_backlogs(broker: Broker) -> dict[str, Backlog]:
    """Return the backlog of users' messages on this node, by destination node."""
    totals: dict[str, Backlog] = defaultdict(Backlog)
    clock = broker.store.clock
    for queue in broker.queues.transmission_queues.values():
        for key, subqueue in queue.send_subqueues.items():
            if subqueue.state.depth and not subqueue.is_reserved:
                oldest_entry = None
                entries = subqueue.subqueue.scan_entries(subqueue.send_state.confirmed.seq)
                for oldest_entry in islice(entries, MAX_SCANNED_ENTRIES):
                    if oldest_entry.live_mask:
                        break
                totals[key.node] += Backlog(
                    subqueue.state.depth, clock.get_age_seconds(oldest_entry.stored_at) if oldest_entry else None
                )
    return dict(totals)


def count_gaps(broker: Broker) -> dict[str, int]:
    """Return the number of messages in sequence gaps, by destination node."""
    totals: Counter[str] = Counter()
    for queue in broker.queues.transmission_queues.values():
        for key, subqueue in queue.send_subqueues.items():
            if subqueue.send_state.gap:
                totals[key.node] += subqueue.send_state.gap.count
    return dict(totals)


def get_connected_peers(broker: Broker) -> set[str]:
    """Return the names of the peers with which this node has a bound channel."""
    return {channel.spec.peer for channel in broker.channels.initiator.channels.values() if channel.peer_bind}


def is_stalled(backlog: wire.BacklogReport) -> bool:
    """Return whether the oldest message of `backlog` has reached `STALLED_AGE`."""
    return backlog.oldest_age >= STALLED_AGE


class Reporter:
    """Checks the node's status periodically, and sends a report when one is due."""

    def __init__(
        self,
        broker: Broker,
        messenger: FleetMessenger,
        get_config_report: Callable[[], wire.ConfigReport],
        get_certificate_report: Callable[[], wire.CertificateReport | None],
        is_awaiting_signature: Callable[[], bool] = lambda: False,
    ) -> None:
        self._is_awaiting_signature = is_awaiting_signature
        self._broker = broker
        self._messenger = messenger
        self._get_config_report = get_config_report
        self._get_certificate_report = get_certificate_report
        self._timer = Timer(broker.timers, self._check_status)
        self._last_report: wire.Report | None = None
        self._sent_at = self._idle_until = -math.inf
        self._tokens = float(MAX_TOKENS)
        #: By name: the last unhealthy state of each bridge that has not run since.
        self._bridge_faults: dict[str, PartInfo] = {}

    def schedule_check(self) -> None:
        """Check in the next loop iteration whether a report is due."""
        self._timer.schedule_after(0)

    def _check_status(self) -> None:
        broker, manager = self._broker, self._broker.network.managed_by
        if manager is None or manager == broker.name:
            self._last_report = None
            return
        now, report = broker.timers.now(), self._build_report(manager)
        tokens = min(self._tokens + (now - self._sent_at) / TOKEN_REFILL_INTERVAL, MAX_TOKENS)
        if self._is_due(report, now, tokens):
            self._messenger.send_message(wire.REPORTS, [manager], report)
            self._last_report = report
            self._sent_at = now
            self._tokens = max(tokens - 1, 0)
            self._idle_until = now + IDLE_INTERVAL * broker.environment.random.uniform(0.7, 1.0)
        self._timer.schedule_after(
            CHECK_INTERVAL + CHECK_INTERVAL_PER_CHANNEL * len(broker.channels.initiator.channels)
        )

    def _is_due(self, report: wire.Report, now: float, tokens: float) -> bool:
        last_report = self._last_report
        if last_report is None or report.file != last_report.file or now >= self._idle_until:
            return True
        if report.certificate != last_report.certificate:
            return True
        if _get_significant_fields(report) != _get_significant_fields(last_report):
            return tokens >= 1
        return now >= self._sent_at + BUSY_INTERVAL and _get_backlog_counts(report) != _get_backlog_counts(last_report)

    def _build_report(self, manager: str) -> wire.Report:
        broker, status = self._broker, get_node_status(self._broker.context)
        return wire.Report(
            run=broker.store.meta.run_id,
            version=status.version,
            file=self._get_config_report(),
            waiting={
                node: wire.BacklogReport(backlog.count, max(backlog.oldest_age or 0, 0))
                for node, backlog in compute_backlogs(broker).items()
            },
            gaps=count_gaps(broker),
            connected=sorted(get_connected_peers(broker) - {broker.queues.topology.get_next_hop(manager)}),
            failed=status.failed,
            dead=status.dead,
            free_bytes=status.free_bytes,
            local_oldest_age=_get_local_oldest_age(broker),
            certificate_expires=status.certificate_expires,
            certificate=self._get_certificate_report(),
            keeps_direct_links=broker.queues.topology.keeps_direct_links,
            is_awaiting_signature=self._is_awaiting_signature(),
            problems=[
                Problem(problem.subject, problem.text[:MAX_PROBLEM_LENGTH])
                for problem in status.problems[:MAX_PROBLEMS]
            ],
            facts=list(
                islice(chain(self._iter_bridge_facts(status), self._iter_link_facts(status, manager)), wire.MAX_FACTS)
            ),
        )

    def _iter_bridge_facts(self, status: NodeStatus) -> Iterator[wire.FactReport]:
        # A failing bridge counts as healthy whenever it restarts, so its fault lasts until it runs.
        faults = {part.name: self._bridge_faults.get(part.name) for part in status.parts if part.state != "running"}
        for part in status.parts:
            if not part.healthy:
                faults[part.name] = replace(part, since=(faults.get(part.name) or part).since)
        self._bridge_faults = {name: part for name, part in faults.items() if part}
        for name, part in self._bridge_faults.items():
            reason = f"the {part.kind} is {part.state}: {part.reason}"
            yield self._create_fact_report(FactCode.BRIDGE, status.node, status.node, name, part.since, reason)

    def _iter_link_facts(self, status: NodeStatus, manager: str) -> Iterator[wire.FactReport]:
        channels = self._broker.channels
        next_hop = self._broker.queues.topology.get_next_hop(manager)
        for peer in status.peers:
            for fact in peer.facts:
                if peer.name == next_hop or fact.code not in _REPORTED_CODES:
                    continue
                channel, reason = channels.initiator.channels.get(fact.subject), ""
                if channel and fact.node == peer.name:
                    reason = channels.history.get_channel_record(channel).peer_stop_reason
                elif channel:
                    reason = "; ".join(dict.fromkeys(channel.blocked_subqueues.values())) or channel.reason
                yield self._create_fact_report(fact.code, peer.name, fact.node, fact.subject, fact.since, reason)

    def _create_fact_report(
        self, code: str, peer: str, node: str, subject: str, since: datetime, reason: str
    ) -> wire.FactReport:
        age = min(get_seconds_since(self._broker.context, since), wire.MAX_FACT_AGE)
        return wire.FactReport(code, peer, node, subject[: wire.MAX_FACT_TEXT], age, reason[: wire.MAX_FACT_TEXT])


def _get_local_oldest_age(broker: Broker) -> float:
    local_queues = (queue for queue in list_queue_infos(broker.context) if queue.kind == "local" and queue.name != DEAD)
    return max([0.0, *(queue.oldest_age or 0 for queue in local_queues)])


def _get_significant_fields(report: wire.Report) -> object:
    stalled_nodes = {node for node, backlog in report.waiting.items() if is_stalled(backlog)}
    subjects = {problem.subject for problem in report.problems}
    return (
        stalled_nodes,
        subjects,
        {(fact.code, fact.node, fact.subject) for fact in report.facts or ()},
        report.gaps,
        report.connected,
        report.failed,
        report.dead,
        report.certificate_expires,
        report.keeps_direct_links,
    )


def _get_backlog_counts(report: wire.Report) -> dict[str, int]:
    return {node: backlog.count for node, backlog in report.waiting.items()}
