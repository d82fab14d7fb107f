"""The manager's record of each managed node: its last report, and since when each reported condition has held."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property

import msgspec

from qmgr.api.health import FactCode
from qmgr.api.reports import Problem
from qmgr.broker.core import Broker
from qmgr.fleet import wire
from qmgr.fleet.certificates.supervision import RenewalSupervisor
from qmgr.fleet.config_publisher import ConfigPublisher, is_manager
from qmgr.fleet.messenger import FleetMessenger
from qmgr.store.clock import Clock
from qmgr.store.key_value import KeyValueTable


class ReceivedReport(msgspec.Struct, dict=True):
    """A node's report, and when the manager received it."""

    report: wire.Report
    #: In milliseconds of `Clock.get_elapsed_time`, as are all the times in this module.
    at: int
    #: For each condition of `iter_conditions`: when it began, by the earliest of the consecutive reports that have it.
    start_times: dict[str, int] = {}

    @cached_property
    def facts_by_peer(self) -> dict[str, list[wire.FactReport]]:
        """The reported facts, by the neighbour that they concern."""
        facts = defaultdict(list)
        for fact in self.report.facts or ():
            facts[fact.peer].append(fact)
        return dict(facts)

    def iter_conditions(self) -> Iterator[tuple[str, int]]:
        """Yield the key of each condition whose beginning the manager tracks, and its beginning by this report."""
        report = self.report
        for code, value in (FactCode.FAILED, report.failed), (FactCode.DEAD, report.dead), (FactCode.GAP, report.gaps):
            if value:
                yield str(code), self.at
        yield f"{FactCode.FILE} {report.file.state} {report.file.digest}", self.at
        for problem in report.problems:
            yield f"{FactCode.PROBLEM} {problem.subject}", self.at
        for fact in report.facts or ():
            if fact.code == FactCode.BRIDGE:
                yield f"{fact.code} {fact.subject}", self.at - int(fact.age * 1000)

    def get_since(self, clock: Clock, code: FactCode) -> datetime:
        """Return since when the node has reported failed messages, dead messages, gaps or the state of its file."""
        file = self.report.file
        key = f"{code} {file.state} {file.digest}" if code is FactCode.FILE else code
        return clock.elapsed_to_datetime(self.start_times.get(key, self.at))

    def get_problem_since(self, clock: Clock, problem: Problem) -> datetime:
        """Return since when the node has reported a problem with the subject of `problem`."""
        return clock.elapsed_to_datetime(self.start_times.get(f"{FactCode.PROBLEM} {problem.subject}", self.at))

    def get_fact_since(self, clock: Clock, fact: wire.FactReport) -> datetime:
        """Return since when the reported `fact` has held."""
        reported_start = self.at - int(fact.age * 1000)
        return clock.elapsed_to_datetime(self.start_times.get(f"{fact.code} {fact.subject}", reported_start), self.at)


class NodeRegistry:
    """Consumes the `REPORTS` queue on the manager, and persists the latest report of each node."""

    def __init__(
        self, broker: Broker, messenger: FleetMessenger, publisher: ConfigPublisher, supervisor: RenewalSupervisor
    ) -> None:
        self._supervisor = supervisor
        self._broker = broker
        self._messenger = messenger
        self._publisher = publisher
        self._report_table = KeyValueTable(broker.store.db, "reports", ReceivedReport)
        self._time_table = KeyValueTable(broker.store.db, "seen", dict[str, int])
        self.reports = self._report_table.read_all()
        #: By node: when the manager's config first had it.
        self.added_times = self._time_table.get("added") or {}
        #: By node: when its hop last reported it as connected, if that hop no longer does.
        self._hop_contact_times = self._time_table.get("") or {}
        #: Whether any node ran release 0.1.0 at the last call of `_correct_routing_modes`.
        self._has_legacy_nodes: bool | None = None
        messenger.register_handler(wire.REPORTS, wire.Report, self._handle_report)

    def get_last_reported_contact(self, name: str) -> int | None:
        """Return the last time at which a report shows that the node `name` was connected, or None if none does."""
        times = self._hop_contact_times.get(name), self.reports[name].at if name in self.reports else None
        return max((time for time in times if time is not None), default=None)

    def _handle_report(self, origin: str, report: wire.Report) -> None:
        if not is_manager(self._broker) or origin not in self._broker.network.nodes:
            return
        previous_report, config_report = self.reports.get(origin), report.file
        self.reports[origin] = received_report = ReceivedReport(report, self._broker.store.clock.get_elapsed_time())
        previous_times = previous_report.start_times if previous_report else {}
        received_report.start_times = {
            key: previous_times.get(key, time) for key, time in received_report.iter_conditions()
        }
        if previous_report:
            self._record_hop_contacts(origin, previous_report, report)
        self._report_table.put(origin, received_report)
        self._correct_routing_modes([origin])
        self._supervisor.handle_report(origin, report.certificate)
        if all(item.report.file.digest == self._broker.network.digest for item in self.reports.values()):
            self._publisher.record_shared_file()
        if config_report.push:
            self._publisher.record_reported_number(config_report.push)
        if config_report.probe:
            self._messenger.send_message(wire.ECHOES, [origin], wire.Echo(config_report.probe))
        if previous_report is None or previous_report.report.run != report.run or config_report.signature_error:
            self._publisher.resend_if_missing(origin, config_report)

    def apply_config(self) -> None:
        """Delete the records of nodes that the active config no longer has, and record when nodes are added."""
        nodes = self._broker.network.nodes
        for name in self.reports.keys() - nodes.keys():
            del self.reports[name]
            self._report_table.delete(name)
        if is_manager(self._broker):
            self._correct_routing_modes([])
        if is_manager(self._broker) and self.added_times.keys() != nodes.keys():
            now = self._broker.store.clock.get_elapsed_time()
            self.added_times = {name: self.added_times.get(name, now) for name in nodes}
            self._hop_contact_times = {name: time for name, time in self._hop_contact_times.items() if name in nodes}
            self._time_table.put("added", self.added_times)
            self._time_table.put("", self._hop_contact_times)

    def _correct_routing_modes(self, names: list[str]) -> None:
        """Send the routing mode to each node of `names` that reports another. If it has changed, check every node."""
        modes = {name: received_report.report.keeps_direct_links for name, received_report in self.reports.items()}
        has_legacy_nodes = None in modes.values()
        if has_legacy_nodes != self._has_legacy_nodes:
            self._has_legacy_nodes, names = has_legacy_nodes, list(modes)
        # The mode is idempotent, so it also serves as the signed message that a node awaits.
        outdated_nodes = [
            name
            for name in names
            if modes[name] not in (None, has_legacy_nodes) or self.reports[name].report.is_awaiting_signature
        ]
        self._messenger.send_message(wire.ROUTING, outdated_nodes, wire.RoutingMode(has_legacy_nodes))

    def _record_hop_contacts(self, hop: str, previous_report: ReceivedReport, report: wire.Report) -> None:
        """Record the last contact of the nodes behind `hop` that `report` no longer lists as connected."""
        topology = self._broker.queues.topology
        names = set(previous_report.report.connected).difference(report.connected)
        contact_times = {name: previous_report.at for name in names if topology.get_previous_hop(name) == hop}
        if contact_times:
            self._hop_contact_times |= contact_times
            self._time_table.put("", self._hop_contact_times)
