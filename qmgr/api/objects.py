"""The requests that declare, delete and list the objects of AMQP clients: queues, exchanges and bindings.

The handlers check the rights of the session's token. They raise `NotFound`, `Forbidden`, `ResourceLocked`,
`PreconditionFailed`, `QuotaExceeded`, `NoSpace`, and `BadRequest` for an invalid name or argument.
"""

from enum import StrEnum
from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import Meta

from qmgr.api.request import Request
from qmgr_channels.envelope import Name

#: For the name of an object and for a binding's routing key, in bytes of UTF-8.
MAX_OBJECT_NAME: Final = 255
#: For the encoded arguments of one object, with its selector.
MAX_ARGUMENT_BYTES: Final = 16 << 10
#: The objects that the clients of one token may have at a time.
MAX_QUEUES_PER_TOKEN: Final = 2000
MAX_EXCHANGES_PER_TOKEN: Final = 1000
MAX_BINDINGS_PER_TOKEN: Final = 10_000
#: For the encoded definitions of all objects of one token.
MAX_OBJECT_BYTES_PER_TOKEN: Final = 8 << 20
#: The exchange that carries the JMS topics that are not named for a class. The topic is the routing key.
TOPIC_EXCHANGE: Final = "amq.topic"

Arguments = dict[str, Any]
Selector = Annotated[str, Meta(max_length=MAX_ARGUMENT_BYTES)]


class ExchangeType(StrEnum):
    """How an exchange matches a message against its bindings."""

    DIRECT = "direct"
    FANOUT = "fanout"
    TOPIC = "topic"
    HEADERS = "headers"


class QueueDeclared(msgspec.Struct):
    """The reply to a declaration: the queue's name, and its numbers of deliverable messages and of consumers."""

    name: str
    message_count: int
    consumer_count: int


class DeclareQueue(Request[QueueDeclared]):
    """Creates a queue, or checks that the existing one has these settings. An empty `name` generates one.

    For a queue or alias of the network file that the token may use, it succeeds and changes nothing.
    """

    access = "use"
    resend = False
    name: Name = ""
    #: Only check that the queue exists. The other fields are ignored.
    passive: bool = False
    durable: bool = False
    #: Only this session may consume from the queue or change it, and it is deleted when the session ends.
    exclusive: bool = False
    #: The queue is deleted when its last consumer is cancelled.
    auto_delete: bool = False
    arguments: Arguments = {}
    #: The start of a generated name.
    name_prefix: Literal["amq.gen-", "amq.rabbitmq.reply-to."] = "amq.gen-"


class DeleteQueue(Request[int]):
    """Deletes a declared queue with its messages and bindings, and returns the number of deliverable messages.

    It returns 0 for an unknown queue.
    """

    access = "use"
    resend = False
    name: Name
    if_unused: bool = False
    if_empty: bool = False


class PurgeQueue(Request[int]):
    """Deletes the deliverable messages of a local queue, and returns their number. Leased messages stay."""

    access = "use"
    resend = False
    name: Name


class DeclareExchange(Request[None]):
    """Creates an exchange, or checks that the existing one has these settings.

    For the name of a message class, it succeeds and changes nothing.
    """

    access = "use"
    name: Name
    type: ExchangeType = ExchangeType.DIRECT
    #: Only check that the exchange exists. The other fields are ignored.
    passive: bool = False
    durable: bool = False
    #: The exchange is deleted with the last binding of which it is the source.
    auto_delete: bool = False
    #: Only other exchanges may route to it.
    internal: bool = False
    arguments: Arguments = {}


class DeleteExchange(Request[None]):
    """Deletes a declared exchange with its bindings, if it exists."""

    access = "use"
    resend = False
    name: Name
    if_unused: bool = False


class Bind(Request[None]):
    """Routes the matching messages of the exchange `source` to `destination`. Repeating it changes nothing."""

    access = "use"
    source: Name
    #: A declared queue, a queue or alias of the network file or, with `to_exchange`, an exchange.
    destination: Name
    routing_key: Name = ""
    arguments: Arguments = {}
    to_exchange: bool = False


class Unbind(Request[None]):
    """Deletes the binding that a `Bind` with the same fields created, if it exists."""

    access = "use"
    source: Name
    destination: Name
    routing_key: Name = ""
    arguments: Arguments = {}
    to_exchange: bool = False


class Subscribe(Request[QueueDeclared]):
    """Creates or resumes a subscription to a JMS topic, and returns the queue to consume from.

    A subscription that is not `durable` is deleted with its last consumer. One that exists with another topic,
    selector or `no_local` is replaced if it has no consumer, and otherwise the request raises `ResourceLocked`. The
    same error is raised if it has a consumer and is not `shared`.
    """

    access = "use"
    resend = False
    #: The name of a message class or of a declared exchange, or else a routing key of `TOPIC_EXCHANGE`.
    topic: Name
    #: Empty for an anonymous subscription, which is exclusive to the session.
    name: Name = ""
    #: Qualifies `name`. Empty for a subscription that all clients of the token's system share.
    client_id: Name = ""
    durable: bool = False
    shared: bool = False
    selector: Selector | None = None
    #: Omit the messages that are published with this `client_id`.
    no_local: bool = False


class SubscriptionInfo(msgspec.Struct, frozen=True):
    """A subscription: the fields of its `Subscribe`, and the name of its queue."""

    queue: str
    topic: str
    name: str
    client_id: str
    durable: bool
    shared: bool
    selector: str | None
    no_local: bool


class FindSubscription(Request[SubscriptionInfo]):
    """Returns the durable subscription with this name, or raises `NotFound`. `DeleteQueue` unsubscribes."""

    access = "use"
    name: Name
    client_id: Name = ""


class DeclaredQueueInfo(msgspec.Struct, kw_only=True):
    """A declared queue, as listings show it."""

    name: str
    durable: bool
    exclusive: bool
    auto_delete: bool
    arguments: Arguments
    #: The name of the token that declared it, or None for a client of the local socket.
    token: str | None
    message_count: int
    consumer_count: int
    subscription: SubscriptionInfo | None


class ExchangeInfo(msgspec.Struct, kw_only=True):
    """An exchange, as listings show it."""

    name: str
    type: ExchangeType
    durable: bool
    auto_delete: bool
    internal: bool
    arguments: Arguments
    token: str | None
    #: The number of bindings of which it is the source.
    binding_count: int
    #: The messages that were published to it since the node started, and those among them that reached no queue.
    published_count: int
    unroutable_count: int


class BindingInfo(msgspec.Struct, kw_only=True):
    """A binding, as listings show it."""

    source: str
    destination: str
    destination_kind: Literal["queue", "exchange"]
    routing_key: str
    arguments: Arguments
    selector: str | None
    token: str | None
    #: If `source` is a message class: the system whose messages the binding receives.
    system: str | None
    #: Why the binding cannot be used now, or None.
    problem: str | None


class ObjectList(msgspec.Struct):
    """The reply to `ListObjects`. Each list is sorted by name."""

    queues: list[DeclaredQueueInfo]
    exchanges: list[ExchangeInfo]
    bindings: list[BindingInfo]


class ListObjects(Request[ObjectList]):
    """Lists the objects whose name matches the glob `pattern`. A binding matches by its source or its destination."""

    access = "read"
    pattern: Name = "*"
    #: List only the objects of this kind.
    kind: Literal["queue", "exchange", "binding"] | None = None


class RemoveQueue(Request[int]):
    """An operator's `DeleteQueue`. It also deletes an exclusive queue, and raises `NotFound` for an unknown one."""

    resend = False
    name: Name
    if_unused: bool = False
    if_empty: bool = False


class RemoveExchange(Request[None]):
    """An operator's `DeleteExchange`. It raises `NotFound` for an unknown exchange."""

    resend = False
    name: Name
    if_unused: bool = False


class RemoveBindings(Request[int]):
    """Deletes the bindings with these fields, whatever their arguments. Returns their number, or raises `NotFound`."""

    resend = False
    source: Name
    destination: Name
    routing_key: Name = ""
    to_exchange: bool = False
