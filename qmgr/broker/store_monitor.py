"""Monitors the store for corruption, and reports its incidents in `status`, the log and the metrics."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Final, get_args

from qmgr.api.incidents import IncidentInfo, IncidentKind, LostMessageInfo
from qmgr.api.metrics import MetricFamily, build_metric_family
from qmgr.api.reports import Problem
from qmgr.broker.log import Log
from qmgr.errors import NotFound
from qmgr.queues.registry import QueueRegistry
from qmgr.queues.resends import ResendCoordinator
from qmgr.store.clock import to_datetime
from qmgr.store.incidents import Incident, format_period
from qmgr.store.scrubber import Scrubber

#: An idle node checks at most this often, in seconds, that its files are still in the data directory.
FILE_CHECK_INTERVAL: Final = 1.0
#: The maximum number of message ids in one listing, one problem and one log line.
MAX_LISTED_IDS: Final = 50_000
MAX_PROBLEM_IDS: Final = 3
MAX_LOGGED_IDS: Final = 100


class StoreMonitor:
    """Runs the scrubber, logs new incidents, and requests lost messages from peers."""

    def __init__(self, queues: QueueRegistry, log: Log) -> None:
        self._store = queues.store
        self._incidents = queues.store.incidents
        self._now = queues.timers.now
        self._log = log
        self._node = queues.node
        self._resends = ResendCoordinator(queues)
        self._scrubber = Scrubber(self._store.db, queues.timers)
        self._next_file_check = 0.0

    def run_iteration(self) -> None:
        """Process resent messages and new incidents, and check the store's files. Call this before the commit."""
        self._resends.process_arrivals()
        # Requesting a resend can report another incident.
        while incidents := self._incidents.take_unlogged_incidents():
            for incident in incidents:
                self._process_new_incident(incident)
        now = self._now()
        if now >= self._next_file_check:
            self._next_file_check = now + FILE_CHECK_INTERVAL
            if self._store.db.are_files_detached():
                # Force a commit, which writes the files back to the data directory.
                self._store.db.mark_dirty()

    def list_incidents(self) -> list[IncidentInfo]:
        """Return the incidents that have not been cleared, with at most `MAX_LISTED_IDS` message ids in total."""
        infos = []
        id_budget = MAX_LISTED_IDS
        for incident in self._incidents.by_number.values():
            infos.append(_build_info(incident, id_budget))
            id_budget -= len(infos[-1].messages)
        return infos

    def clear_incident(self, number: int) -> None:
        """Delete the incident `number`. Raises `NotFound` if there is none."""
        if number not in self._incidents.by_number:
            raise NotFound(f"{self._node} has no incident {number}. List its incidents with: qmgr incident list")
        self._incidents.remove_incident(number)

    def get_problems(self) -> Iterator[Problem]:
        """Yield a problem for each incident that has not been cleared."""
        for incident in self._incidents.by_number.values():
            info = _build_info(incident, MAX_PROBLEM_IDS)
            sentences = [info.text]
            if info.messages:
                id_list = ", ".join(f"{message.id} for {message.destination}" for message in info.messages)
                is_complete = len(info.messages) == info.lost_count
                if is_complete:
                    sentences.append(f"Lost: {id_list}.")
                else:
                    sentences.append(f"Among them: {id_list}. See: qmgr incident list.")
            sentences.append(f"Once it is resolved: qmgr incident clear {info.number}")
            yield Problem(info.subject, " ".join(sentences))

    def get_metrics(self) -> Iterator[MetricFamily]:
        """Yield the number of incidents and of lost messages, by kind of incident."""
        incidents = self._incidents.by_number.values()
        incidents_by_kind = {
            kind: [incident for incident in incidents if incident.kind == kind] for kind in get_args(IncidentKind)
        }
        counts = (({"kind": kind}, len(kind_incidents)) for kind, kind_incidents in incidents_by_kind.items())
        yield build_metric_family(
            "qmgr_incidents", "Incidents (corruption, restores, gaps) that no operator has cleared.", counts
        )
        losses = (
            ({"kind": kind}, sum(incident.count for incident in kind_incidents))
            for kind, kind_incidents in incidents_by_kind.items()
        )
        yield build_metric_family(
            "qmgr_incident_lost_messages", "Messages that uncleared incidents count as lost.", losses
        )

    def _process_new_incident(self, incident: Incident) -> None:
        self._log_incident(incident)
        stored_incident = self._incidents.by_number.get(incident.number)
        if stored_incident:
            self._incidents.mark_logged(stored_incident)
            self._resends.request_lost_messages(stored_incident)

    def _log_incident(self, incident: Incident) -> None:
        info = _build_info(incident, MAX_LOGGED_IDS)
        self._log.log_rate_limited(
            "incident",
            f"{info.kind} {info.subject}",
            logging.ERROR,
            number=info.number,
            kind=info.kind,
            reason=info.text,
            count=info.lost_count,
            since=info.since,
            until=info.until,
            ids=[message.id for message in info.messages],
        )


def _build_info(incident: Incident, max_ids: int) -> IncidentInfo:
    messages = (
        LostMessageInfo(message_id, str(lost_entry.destination))
        for lost_entry in incident.messages
        for message_id in lost_entry.get_ids()
    )
    return IncidentInfo(
        number=incident.number,
        kind=incident.kind,
        subject=incident.subject,
        text=_format_text(incident),
        reported_at=to_datetime(incident.reported_at),
        lost_count=incident.count,
        recovered_count=incident.recovered_count,
        since=to_datetime(incident.since) if incident.since else None,
        until=to_datetime(incident.until) if incident.until else None,
        messages=list(islice(messages, max_ids)),
    )


def _format_text(incident: Incident) -> str:
    sentences = [incident.detail]
    if incident.since and incident.until:
        sentences.append(f"The period is {format_period(incident.since, incident.until)}.")
    if incident.recovered_count:
        sentences.append(f"Messages that peers have resent: {incident.recovered_count:,}.")
    if incident.kind == "damage" and not incident.count:
        sentences.append("No waiting message is lost.")
    elif incident.kind == "damage":
        sentences.append(f"Messages to put again from their source, unless a peer resends them: {incident.count:,}.")
    elif incident.kind == "journal_damage" and incident.count:
        sentences.append(f"Messages that were missing at the start: {incident.count:,}.")
    return " ".join(sentences)
