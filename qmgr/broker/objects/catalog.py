"""The definitions of a node's declared objects, in memory and in the store, with each token's quotas.

An exchange is stored if it is durable, and a binding if both of its ends survive a restart.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Final

import msgspec

from qmgr.api import objects
from qmgr.api.objects import TOPIC_EXCHANGE, ExchangeType
from qmgr.api.tokens import TokenInfo
from qmgr.broker.objects.bindings import Binding, Exchange
from qmgr.broker.objects.records import (
    BindingKey,
    BindingRecord,
    ExchangeRecord,
    ObjectRecord,
    ObjectTable,
    QueueRecord,
)
from qmgr.errors import NoSpace, QuotaExceeded
from qmgr.store.store import Store

PREDECLARED_EXCHANGES: Final = {
    "": ExchangeType.DIRECT,
    "amq.direct": ExchangeType.DIRECT,
    "amq.fanout": ExchangeType.FANOUT,
    "amq.headers": ExchangeType.HEADERS,
    "amq.match": ExchangeType.HEADERS,
    TOPIC_EXCHANGE: ExchangeType.TOPIC,
}


class Catalog:
    """Adds and removes definitions. It checks no right, and does not touch messages."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._table = ObjectTable(store.db)
        self.queues: dict[str, QueueRecord] = {}
        self.exchanges = {
            name: Exchange(ExchangeRecord(name=name, type=exchange_type, durable=True))
            for name, exchange_type in PREDECLARED_EXCHANGES.items()
        }
        self.bindings: dict[BindingKey, Binding] = {}
        #: By system: an ordered set of the bindings to message classes.
        self.class_bindings: dict[str, dict[Binding, None]] = {}
        #: The active tokens, by name.
        self.tokens: dict[str, TokenInfo] = {}
        #: Increases with each change that may affect a route or a right.
        self.version = 0
        #: By `to_exchange` and `destination`: an ordered set of bindings.
        self._inbound_bindings: dict[tuple[bool, str], dict[Binding, None]] = {}
        self._object_counts: Counter[tuple[str | None, type[ObjectRecord]]] = Counter()
        self._object_bytes: Counter[str | None] = Counter()
        self._load_records()

    def apply_tokens(self, tokens: Iterable[TokenInfo]) -> None:
        """Replace the set of active tokens."""
        self.tokens = {token.name: token for token in tokens}
        self.invalidate_routes()

    def invalidate_routes(self) -> None:
        """Record a change that may affect a route or a right."""
        self.version += 1

    def require_capacity(self, *records: ObjectRecord) -> None:
        """Raise `QuotaExceeded` or `NoSpace` unless `records`, of one token and of different kinds, can be added."""
        limits = {
            QueueRecord: ("queues", objects.MAX_QUEUES_PER_TOKEN),
            ExchangeRecord: ("exchanges", objects.MAX_EXCHANGES_PER_TOKEN),
            BindingRecord: ("bindings", objects.MAX_BINDINGS_PER_TOKEN),
        }
        token, size_bytes = records[0].token, sum(map(_get_size, records))
        owner = "The local socket" if token is None else f"The token {token}"
        for record in records:
            kind, limit = limits[type(record)]
            if self._object_counts[token, type(record)] >= limit:
                raise QuotaExceeded(f"{owner} has reached the limit of {limit:,} declared {kind}. Delete unused ones.")
        if self._object_bytes[token] + size_bytes > objects.MAX_OBJECT_BYTES_PER_TOKEN:
            raise QuotaExceeded(
                f"{owner} has reached the limit of {objects.MAX_OBJECT_BYTES_PER_TOKEN:,} bytes for the names and "
                "arguments of its declared objects. Delete unused ones."
            )
        # A consumer must be able to declare its objects on a full store, since its acks are what frees space.
        cause = self._store.capacity.get_change_rejection_reason(0)
        if cause:
            raise NoSpace(f"{self._store.meta.node} cannot store the declaration: {cause}.")

    def save_queue(self, record: QueueRecord) -> None:
        """Add the definition of a queue, or replace it with `record`, which must be another instance."""
        if record.name in self.queues:
            self._count_record(self.queues[record.name], -1)
        self.queues[record.name] = record
        self._count_record(record, 1)
        if record.is_persistent:
            self._table.save_record(record)
        else:
            with self._store.db.defer_sync():
                self._table.save_record(record)

    def remove_queue(self, name: str) -> None:
        """Remove the definition of a queue. Its bindings stay."""
        record = self.queues.pop(name)
        self._count_record(record, -1)
        with self._store.db.defer_sync():
            self._table.delete_record(record)

    def add_exchange(self, record: ExchangeRecord) -> None:
        """Add an exchange whose name is unused."""
        self._index_exchange(record)
        if record.durable:
            self._table.save_record(record)

    def remove_exchange(self, name: str) -> None:
        """Remove an exchange with its bindings, and the auto-delete exchanges that this leaves with no binding."""
        self.remove_bindings(self._detach_exchange(name))

    def save_binding(self, binding: Binding) -> None:
        """Add `binding`, whose ends must exist, in place of any binding with the same key."""
        previous_binding = self.bindings.get(binding.record.key)
        if previous_binding:
            self._unindex_binding(previous_binding)
        self._index_binding(binding)
        if self.is_persistent(binding.record):
            self._table.save_record(binding.record)

    def remove_bindings(self, bindings: Iterable[Binding]) -> None:
        """Remove `bindings`, and each auto-delete exchange that loses its last binding."""
        pending_bindings = list(bindings)
        while pending_bindings:
            binding = pending_bindings.pop()
            record = binding.record
            if record.key not in self.bindings:
                continue
            self._unindex_binding(binding)
            if self.is_persistent(record):
                self._table.delete_record(record)
            source = self.exchanges.get(record.source) if record.system is None else None
            if source and source.record.auto_delete and not source.bindings:
                pending_bindings += self._detach_exchange(record.source)

    def list_inbound_bindings(self, destination: str, *, to_exchange: bool = False) -> list[Binding]:
        """Return the bindings that lead to the queue or exchange `destination`."""
        return list(self._inbound_bindings.get((to_exchange, destination), ()))

    def create_binding(self, record: BindingRecord) -> Binding:
        """Compile `record`, whose source must exist. Raises `BadRequest` for an invalid selector."""
        is_class = record.system is not None
        return Binding(
            record, matches_headers=is_class or self.exchanges[record.source].record.type is ExchangeType.HEADERS
        )

    def is_persistent(self, record: BindingRecord) -> bool:
        """Return False if an end of the binding is a declared object that does not survive a restart."""
        source = self.exchanges.get(record.source) if record.system is None else None
        if source and not source.record.durable:
            return False
        if record.to_exchange:
            return record.destination not in self.exchanges or self.exchanges[record.destination].record.durable
        return record.destination not in self.queues or self.queues[record.destination].is_persistent

    def _load_records(self) -> None:
        records = self._table.read_records()
        for record in records:
            if isinstance(record, QueueRecord):
                self.queues[record.name] = record
                self._count_record(record, 1)
            elif isinstance(record, ExchangeRecord):
                self._index_exchange(record)
        for record in records:
            if isinstance(record, BindingRecord):
                has_source = record.system is not None or record.source in self.exchanges
                if has_source and (not record.to_exchange or record.destination in self.exchanges):
                    self._index_binding(self.create_binding(record))
                else:
                    # The exchange's record was lost to damage, which the repair has reported.
                    self._table.delete_record(record)

    def _detach_exchange(self, name: str) -> list[Binding]:
        """Remove an exchange, and return its bindings, which the caller must remove."""
        exchange = self.exchanges.pop(name)
        self._count_record(exchange.record, -1)
        if exchange.record.durable:
            self._table.delete_record(exchange.record)
        return [*exchange.bindings, *self.list_inbound_bindings(name, to_exchange=True)]

    def _index_exchange(self, record: ExchangeRecord) -> None:
        self.exchanges[record.name] = Exchange(record)
        self._count_record(record, 1)

    def _index_binding(self, binding: Binding) -> None:
        record = binding.record
        self.bindings[record.key] = binding
        self._inbound_bindings.setdefault((record.to_exchange, record.destination), {})[binding] = None
        if record.system is None:
            self.exchanges[record.source].add_binding(binding)
        else:
            self.class_bindings.setdefault(record.system, {})[binding] = None
        self._count_record(record, 1)

    def _unindex_binding(self, binding: Binding) -> None:
        record = binding.record
        del self.bindings[record.key]
        destination_key = record.to_exchange, record.destination
        del self._inbound_bindings[destination_key][binding]
        if not self._inbound_bindings[destination_key]:
            del self._inbound_bindings[destination_key]
        if record.system is not None:
            del self.class_bindings[record.system][binding]
        elif record.source in self.exchanges:
            self.exchanges[record.source].remove_binding(binding)
        self._count_record(record, -1)

    def _count_record(self, record: ObjectRecord, change: int) -> None:
        self._object_counts[record.token, type(record)] += change
        self._object_bytes[record.token] += change * _get_size(record)
        self.invalidate_routes()


def _get_size(record: ObjectRecord) -> int:
    return len(msgspec.msgpack.encode(record))
