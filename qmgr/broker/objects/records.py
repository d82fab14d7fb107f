"""The definitions of declared objects, and the table that stores them. Their field names are stored."""

from typing import Final, NamedTuple

import msgspec
from xxhash import xxh3_128_hexdigest

from qmgr.api.objects import Arguments, ExchangeType, SubscriptionInfo
from qmgr.store.database import Database
from qmgr.store.key_value import KeyValueTable

#: The namespace of the records in the tree "notes".
OBJECTS_NAMESPACE: Final = "objects"


class _Record(msgspec.Struct, tag_field="kind", kw_only=True, omit_defaults=True):
    #: The name of the token whose rights and limits apply to the object. None for the local socket and for the node.
    token: str | None = None
    arguments: Arguments = {}


class QueueRecord(_Record, tag="queue", kw_only=True):
    """A declared queue. A transient one is stored too, so that its messages are discarded after a restart."""

    name: str
    durable: bool = False
    exclusive: bool = False
    auto_delete: bool = False
    #: The node chose the name, and whoever knows it may put to the queue.
    is_generated: bool = False
    #: If set, the only system whose tokens may read the queue: it is that system's subscription, or has been bound to
    #: a message class. It is empty for the subscription of a token that has no system.
    system: str | None = None
    subscription: SubscriptionInfo | None = None
    #: The queue has been deleted, and its messages are being discarded.
    is_deleted: bool = False

    @property
    def is_persistent(self) -> bool:
        """Whether the queue survives a restart of the node."""
        return self.durable and not self.exclusive


class ExchangeRecord(_Record, tag="exchange", kw_only=True):
    """A declared or predeclared exchange."""

    name: str
    type: ExchangeType
    durable: bool = False
    auto_delete: bool = False
    internal: bool = False


class BindingKey(NamedTuple):
    """The fields that identify a binding."""

    source: str
    system: str | None
    destination: str
    to_exchange: bool
    routing_key: str
    encoded_arguments: bytes


class BindingRecord(_Record, tag="binding", kw_only=True):
    """A binding from an exchange or a message class to a queue or an exchange."""

    source: str
    destination: str
    to_exchange: bool = False
    routing_key: str = ""
    selector: str | None = None
    #: If set, the binding omits the messages of the client with this id.
    excluded_client_id: str | None = None
    #: If `source` is a message class: the system from whose inbox the binding takes messages.
    system: str | None = None
    #: With `system`, by priority: the sequence number of the inbox's first message that arrived after the binding.
    start_seqs: dict[int, int] = {}

    @property
    def key(self) -> BindingKey:
        """The identity of the binding."""
        encoded_arguments = msgspec.msgpack.encode(self.arguments, order="sorted")
        return BindingKey(
            self.source, self.system, self.destination, self.to_exchange, self.routing_key, encoded_arguments
        )


ObjectRecord = QueueRecord | ExchangeRecord | BindingRecord


class ObjectTable:
    """The stored records. A change is durable after the next commit."""

    def __init__(self, db: Database) -> None:
        self._table: KeyValueTable[ObjectRecord] = KeyValueTable(db, OBJECTS_NAMESPACE, ObjectRecord)  # type: ignore[arg-type]

    def read_records(self) -> list[ObjectRecord]:
        """Return every stored record."""
        return list(self._table.read_all().values())

    def save_record(self, record: ObjectRecord) -> None:
        """Store `record`, replacing an earlier one of the same object."""
        self._table.put(_build_row_key(record), record)

    def delete_record(self, record: ObjectRecord) -> None:
        """Delete the stored record of this object, if there is one."""
        self._table.delete(_build_row_key(record))


def _build_row_key(record: ObjectRecord) -> str:
    if isinstance(record, BindingRecord):
        return f"binding {xxh3_128_hexdigest(msgspec.msgpack.encode(record.key))}"
    return f"{'queue' if isinstance(record, QueueRecord) else 'exchange'} {record.name}"
