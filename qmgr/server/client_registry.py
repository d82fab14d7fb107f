"""The authenticated connections to `client_listen`, of every protocol: their quotas, listings and metrics."""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from itertools import count
from typing import Final, Literal, Protocol, get_args

from qmgr.api.connections import ClientConnectionInfo, CloseConnections, ConsumerInfo, ListConnections, ListConsumers
from qmgr.api.metrics import MetricFamily, build_metric_family, build_scalar_metric
from qmgr.broker.context import HandlerContext, HandlerTable
from qmgr.broker.core import Broker
from qmgr.broker.session import Call
from qmgr.config import names
from qmgr.errors import BadRequest, NotFound, QuotaExceeded
from qmgr.server.authentication import Identity
from qmgr.server.client_quotas import Resource, create_quotas
from qmgr.server.connection_info import ClientProtocol, ConnectionInfo
from qmgr.server.quotas import QuotaMonitor
from qmgr.server.service import Service

CloseCause = Literal["revoked", "operator", "shutdown"]
#: Ends a connection's session, and closes the connection with the reason.
CloseCallback = Callable[[CloseCause, str], object]
#: A longer client name is truncated in listings.
MAX_CLIENT_NAME: Final = 200


class ListedConsumer(Protocol):
    """A consumer that `ListConsumers` reports."""

    queue: str

    def get_info(self) -> ConsumerInfo: ...


class ConnectionRecord:
    """One registered connection. Its protocol keeps the public attributes up to date."""

    def __init__(
        self, registry: "ClientRegistry", identity: Identity, info: ConnectionInfo, close_connection: CloseCallback
    ) -> None:
        self._registry = registry
        self._owner = identity.session.principal
        self._usage = dict.fromkeys(Resource, 0)
        self._connected_at = datetime.now(UTC)
        self.id = next(registry.connection_ids)
        self.identity = identity
        self.info = info
        self.close_connection = close_connection
        self.client_name: str | None = None
        self.blocked_reason: str | None = None
        self.published_count = self.delivered_count = 0
        self.count_unacked: Callable[[], int] = lambda: 0
        #: An ordered set.
        self.consumers: dict[ListedConsumer, None] = {}

    def acquire_resource(self, resource: Resource, amount: int = 1) -> None:
        """Charge `amount` to the connection's token, or raise `QuotaExceeded`."""
        quota = self._registry.quotas[resource]
        if amount and not quota.try_acquire(self._owner, amount):
            raise QuotaExceeded(self._registry.quota_monitor.record_rejection(quota, self._owner))
        self._usage[resource] += amount

    def release_resource(self, resource: Resource, amount: int = 1) -> None:
        """Release `amount`, unless `unregister` has already released everything."""
        amount = min(amount, self._usage[resource])
        if amount:
            self._usage[resource] -= amount
            self._registry.quotas[resource].release(self._owner, amount)

    def unregister(self) -> None:
        """Remove the connection from the registry, and release its resources. Further calls do nothing."""
        for resource, amount in self._usage.items():
            self.release_resource(resource, amount)
        if self._registry.records.pop(self.id, None):
            self.identity.revocation_callbacks.discard(self.handle_revocation)
            self._registry.add_closed_counts(self)

    def handle_revocation(self) -> None:
        """Close the connection, since its token has been revoked or has expired."""
        self.close_connection("revoked", self.identity.rejection_reason or "")

    def get_info(self) -> ClientConnectionInfo:
        """Return the connection as listings show it."""
        return ClientConnectionInfo(
            id=self.id,
            protocol=self.info.protocol,
            token=self.identity.token.name,
            address=self.info.remote_address,
            tls=self.info.is_tls,
            client_name=self.client_name and self.client_name[:MAX_CLIENT_NAME].encode(errors="replace").decode(),
            connected_at=self._connected_at,
            channels=self._usage[Resource.CHANNELS],
            consumers=len(self.consumers),
            unacked=self.count_unacked(),
            transactions=self._usage[Resource.TRANSACTIONS],
            published=self.published_count,
            delivered=self.delivered_count,
            blocked=self.blocked_reason,
        )


class ClientRegistry(Service):
    """The service that holds the record of each connection, and handles the requests of `qmgr.api.connections`."""

    def __init__(self, broker: Broker, quota_monitor: QuotaMonitor) -> None:
        self._broker = broker
        self.quota_monitor = quota_monitor
        self.quotas = create_quotas()
        self.records: dict[int, ConnectionRecord] = {}
        self.connection_ids = count(1)
        #: By protocol: the connections that have closed, and their messages.
        self._closed_counts: Counter[str] = Counter()
        self._published_counts: Counter[str] = Counter()
        self._delivered_counts: Counter[str] = Counter()

    def register_connection(
        self, identity: Identity, info: ConnectionInfo, close_connection: CloseCallback
    ) -> ConnectionRecord:
        """Return the record of a connection that has authenticated. Raises `Unauthorized` or `QuotaExceeded`.

        `close_connection` is called at the token's revocation, for an operator and at shutdown. It must call
        `ConnectionRecord.unregister`, as must every other end of the connection.
        """
        identity.require_unrevoked()
        record = ConnectionRecord(self, identity, info, close_connection)
        record.acquire_resource(Resource.CONNECTIONS)
        self.records[record.id] = record
        identity.revocation_callbacks.add(record.handle_revocation)
        info.mark_authenticated()
        return record

    def add_closed_counts(self, record: ConnectionRecord) -> None:
        """Keep the counts of `record`, whose connection has closed, for the metrics."""
        self._closed_counts[record.info.protocol] += 1
        self._published_counts[record.info.protocol] += record.published_count
        self._delivered_counts[record.info.protocol] += record.delivered_count

    async def stop(self) -> None:
        for record in list(self.records.values()):
            record.close_connection("shutdown", f"The node {self._broker.name} is shutting down.")

    def get_handlers(self) -> HandlerTable:
        return {
            ListConnections: self._list_connections,
            ListConsumers: self._list_consumers,
            CloseConnections: self._close_connections,
        }

    def get_metrics(self) -> Iterator[MetricFamily]:
        if not (self._broker.queues.config.client_listen or self.records):
            return
        records = self.records.values()
        open_counts: Counter[str] = Counter(record.info.protocol for record in records)
        published_counts, delivered_counts = self._published_counts.copy(), self._delivered_counts.copy()
        for record in records:
            published_counts[record.info.protocol] += record.published_count
            delivered_counts[record.info.protocol] += record.delivered_count
        all_protocols, amqp_protocols = get_args(ClientProtocol), ("amqp091", "amqp10")
        for name, description, counts, protocols in (
            ("qmgr_client_connections", "Open connections to client_listen.", open_counts, all_protocols),
            (
                "qmgr_client_connections_opened_total",
                "Connections to client_listen that have authenticated.",
                open_counts + self._closed_counts,
                all_protocols,
            ),
            ("qmgr_amqp_published_total", "Messages stored for AMQP clients.", published_counts, amqp_protocols),
            ("qmgr_amqp_delivered_total", "Messages delivered to AMQP clients.", delivered_counts, amqp_protocols),
        ):
            rows = [({"protocol": protocol}, counts[protocol]) for protocol in protocols]
            yield build_metric_family(name, description, rows)
        for name, description, value in (
            ("qmgr_amqp_channels", "Open AMQP channels, sessions and links.", self.quotas[Resource.CHANNELS].total),
            ("qmgr_amqp_consumers", "AMQP consumers and browsers.", self.quotas[Resource.CONSUMERS].total),
            ("qmgr_amqp_transactions", "Open AMQP transactions.", self.quotas[Resource.TRANSACTIONS].total),
            (
                "qmgr_amqp_unacked_messages",
                "Messages delivered to AMQP clients and not settled.",
                sum(record.count_unacked() for record in records if record.info.protocol in amqp_protocols),
            ),
            (
                "qmgr_amqp_blocked_connections",
                "AMQP connections whose publishes are rejected for lack of space.",
                sum(record.blocked_reason is not None for record in records),
            ),
        ):
            yield build_scalar_metric(name, description, value)

    def _list_connections(
        self, context: HandlerContext, request: ListConnections, call: Call
    ) -> list[ClientConnectionInfo]:
        return [record.get_info() for record in self.records.values()]

    def _list_consumers(self, context: HandlerContext, request: ListConsumers, call: Call) -> list[ConsumerInfo]:
        return [
            consumer.get_info()
            for record in self.records.values()
            for consumer in record.consumers
            if consumer.queue == request.pattern or fnmatchcase(consumer.queue, request.pattern)
        ]

    def _close_connections(
        self, context: HandlerContext, request: CloseConnections, call: Call
    ) -> list[ClientConnectionInfo]:
        if (request.id is None) == (request.token is None):
            raise BadRequest(f"Invalid request: id={request.id}, token={request.token}. Give exactly one of the two.")
        token_name = request.token and names.normalize_nfc(request.token)
        records = [
            record
            for record in self.records.values()
            if record.id == request.id or record.identity.token.name == token_name
        ]
        if not records:
            criterion = f"id={request.id}" if token_name is None else f"token={names.format_name(token_name)}"
            raise NotFound(f"{context.name} has no connection with {criterion}. List them with: qmgr connection list")
        infos = [record.get_info() for record in records]
        for record in records:
            record.close_connection("operator", f"An operator of {context.name} closed the connection.")
        return infos
