"""The requests that list and close the connections to `client_listen`, and list their consumers."""

from datetime import datetime

import msgspec

from qmgr.api.request import Request
from qmgr_channels.envelope import Name, Natural


class ClientConnectionInfo(msgspec.Struct):
    """An authenticated connection to `client_listen`."""

    #: Unique until the node restarts.
    id: int
    #: "amqp091", "amqp10" or "qmgr".
    protocol: str
    token: str
    #: The client's address, as HOST:PORT.
    address: str
    tls: bool
    #: The name that the client gives itself.
    client_name: str | None
    connected_at: datetime
    #: The channels of AMQP 0-9-1, or the sessions and links of AMQP 1.0.
    channels: int
    consumers: int
    #: The messages that were delivered to it and are not settled.
    unacked: int
    transactions: int
    #: The messages that it has stored, and that were delivered to it.
    published: int
    delivered: int
    #: Why its publishes are rejected, while the node has no space for them.
    blocked: str | None


class ConsumerInfo(msgspec.Struct):
    """An AMQP consumer or browser."""

    #: The `id` of its connection.
    connection: int
    token: str
    queue: str
    #: Its consumer tag or link name.
    name: str
    #: "manual" if it settles its messages, "auto" if they are accepted on delivery, or "browse".
    mode: str
    exclusive: bool
    selector: str | None
    #: The lowest of its prefetch limits, or None without one.
    prefetch: int | None
    unacked: int
    delivered: int
    #: Why it receives no messages even if the queue has some, or None.
    paused: str | None


class ListConnections(Request[list[ClientConnectionInfo]]):
    """Lists the connections to `client_listen`, oldest first."""

    access = "read"


class ListConsumers(Request[list[ConsumerInfo]]):
    """Lists the AMQP consumers of the queues that match `pattern`, which is a name or a glob."""

    access = "read"
    pattern: Name = "*"


class CloseConnections(Request[list[ClientConnectionInfo]]):
    """Closes the connection `id`, or all those of `token`, and returns them. Their unsettled messages are requeued."""

    resend = False
    id: Natural | None = None
    token: Name | None = None
