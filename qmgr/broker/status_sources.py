"""Collects the states, problems and metrics of the broker's components and of its host."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from qmgr.api.metrics import MetricFamily
from qmgr.api.reports import PartInfo, Problem
from qmgr.broker.audit import AuditLog
from qmgr.broker.clock_monitor import ClockMonitor
from qmgr.broker.context import StatusSource
from qmgr.broker.index_health import get_index_metrics, get_index_problems
from qmgr.broker.objects.health import get_object_metrics, get_object_problems
from qmgr.broker.objects.registry import ObjectRegistry
from qmgr.broker.store_monitor import StoreMonitor
from qmgr.broker.unrouted_publishes import UnroutedPublishes
from qmgr.broker.upload_tracker import UploadTracker
from qmgr.queues.backlog_forecast import get_backlog_metrics, get_backlog_problems
from qmgr.queues.registry import QueueRegistry
from qmgr.queues.rerouting import Rerouter


@dataclass(frozen=True)
class BrokerStatus(StatusSource):
    """Combines every status source. Problems are listed in the order of `get_problems`."""

    queues: QueueRegistry
    rerouter: Rerouter
    clock_monitor: ClockMonitor
    store_monitor: StoreMonitor
    uploads: UploadTracker
    unrouted_publishes: UnroutedPublishes
    objects: ObjectRegistry
    audit: AuditLog
    host: StatusSource

    def get_states(self) -> Iterable[PartInfo]:
        return self.host.get_states()

    def get_problems(self) -> Iterator[Problem]:
        yield from self.clock_monitor.get_problems()
        yield from self.queues.get_problems()
        yield from self.rerouter.get_problems()
        yield from get_backlog_problems(self.queues)
        yield from get_index_problems(self.queues)
        yield from self.store_monitor.get_problems()
        yield from self.uploads.get_problems()
        yield from self.unrouted_publishes.get_problems()
        yield from get_object_problems(self.objects)
        yield from self.audit.get_problems()
        yield from self.host.get_problems()

    def get_metrics(self) -> Iterator[MetricFamily]:
        yield from self.clock_monitor.get_metrics()
        yield from get_backlog_metrics(self.queues)
        yield from get_index_metrics(self.queues)
        yield from self.store_monitor.get_metrics()
        yield from self.uploads.get_metrics()
        yield from get_object_metrics(self.objects)
        yield from self.audit.get_metrics()
        yield from self.host.get_metrics()
