"""Defines the context that request handlers receive, and the interface of the process that hosts the broker."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from qmgr.api.metrics import MetricFamily
from qmgr.api.reports import PartInfo, Problem
from qmgr.api.request import Request
from qmgr.broker.audit import AuditLog
from qmgr.broker.channels import Channels
from qmgr.broker.consumers import Consumers
from qmgr.broker.log import Log
from qmgr.broker.objects.registry import ObjectRegistry
from qmgr.broker.session import Call
from qmgr.broker.store_monitor import StoreMonitor
from qmgr.broker.unrouted_publishes import UnroutedPublishes
from qmgr.broker.upload_tracker import UploadTracker
from qmgr.config import Network
from qmgr.queues.registry import QueueRegistry
from qmgr.routing import RouteTable
from qmgr.store.environment import Environment
from qmgr.store.store import Store
from qmgr_channels.timers import Timers


class StatusSource(Protocol):
    """A component that contributes to `status` and to the metrics. No method may block."""

    def get_states(self) -> Iterable[PartInfo]:
        """Return the state of each component that runs beside the channels, such as a bridge."""
        return ()

    def get_problems(self) -> Iterable[Problem]:
        """Return the conditions that need an operator's attention."""
        return ()

    def get_metrics(self) -> Iterable[MetricFamily]:
        """Return metric families that share no mutable state with the node, so that a thread can render them."""
        return ()


class BrokerHost(StatusSource, Protocol):
    """The process that runs the broker. Its status includes that of its services."""

    def get_config_error(self) -> str | None:
        """Return why the last reload was rejected, or None if it was applied."""
        return None

    def get_certificate_expiry(self) -> float | None:
        """Return the Unix time at which the node's certificate expires, or None without TLS."""
        return None

    def get_bound_addresses(self) -> dict[str, list[str]]:
        """Return the "ip:port" of each listening TCP socket, by the setting that it serves."""
        return {}

    def record_commit(self, duration: float) -> None:
        """Record that a commit has become durable after `duration` seconds. No output has been released yet."""
        return


class StandaloneHost(BrokerHost):
    """The host of a broker that runs with no server and no services, as in a simulation."""


@dataclass(frozen=True, slots=True)
class HandlerContext:
    """The node's state, as handlers read and change it. A handler cannot commit, reconfigure or do I/O through it."""

    #: The node's name.
    name: str
    environment: Environment
    #: The monotonic time at which the broker started.
    started_at: float
    timers: Timers
    log: Log
    audit: AuditLog
    store: Store
    queues: QueueRegistry
    consumers: Consumers
    objects: ObjectRegistry
    channels: Channels
    uploads: UploadTracker
    unrouted_publishes: UnroutedPublishes
    store_monitor: StoreMonitor
    #: The combined states, problems and metrics of the broker and its host.
    status: StatusSource
    host: BrokerHost

    @property
    def network(self) -> Network:
        """The active config."""
        return self.queues.topology.network

    @property
    def routes(self) -> RouteTable:
        """The routes of the active config."""
        return self.queues.topology.routes


#: Returns the reply; or `DEFERRED`, if it will call `Call.send_reply` later; or a generator that yields between time
#: slices and returns the reply.
Handler = Callable[[HandlerContext, Any, Call], object]
#: The handler of each type of request.
HandlerTable = dict[type[Request[Any]], Handler]
