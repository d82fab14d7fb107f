"""Maps the address of a link or of a message to a queue, a JMS topic or an exchange."""

from enum import Enum, auto
from typing import Final, NamedTuple
from urllib.parse import unquote

from qmgr.protocols.amqp10.errors import Condition, LinkFailure

#: The capabilities of a terminus with which a JMS client states the type of its destination.
TOPIC_CAPABILITIES: Final = frozenset({"topic", "temporary-topic"})
MAX_ADDRESS_LENGTH: Final = 1024


class DestinationType(Enum):
    """What an address names."""

    QUEUE = auto()
    TOPIC = auto()
    EXCHANGE = auto()


class Destination(NamedTuple):
    """A parsed address."""

    type: DestinationType
    name: str
    #: For an exchange: the routing key in the address, or None to use each message's subject.
    routing_key: str | None = None


def parse_address(address: str, *, is_topic: bool) -> Destination:
    """Return the destination of `address`. `is_topic` gives the type of an address that has no prefix.

    The prefixes are those of ActiveMQ (`queue://NAME`, `topic://NAME`) and of RabbitMQ (`/queues/NAME` and
    `/exchanges/NAME/KEY`, whose parts are percent-encoded). Raises `LinkFailure`.
    """
    if len(address) > MAX_ADDRESS_LENGTH:
        raise LinkFailure(
            Condition.INVALID_FIELD,
            f"The address has {len(address):,} characters; the limit is {MAX_ADDRESS_LENGTH:,}.",
        )
    if address.startswith("queue://"):
        destination = Destination(DestinationType.QUEUE, address.removeprefix("queue://"))
    elif address.startswith("topic://"):
        destination = Destination(DestinationType.TOPIC, address.removeprefix("topic://"))
    elif address.startswith("/queues/"):
        destination = Destination(DestinationType.QUEUE, unquote(address.removeprefix("/queues/")))
    elif address.startswith("/exchanges/"):
        name, separator, routing_key = address.removeprefix("/exchanges/").partition("/")
        destination = Destination(DestinationType.EXCHANGE, unquote(name), unquote(routing_key) if separator else None)
    else:
        destination = Destination(DestinationType.TOPIC if is_topic else DestinationType.QUEUE, address)
    if not destination.name:
        raise LinkFailure(Condition.INVALID_FIELD, f"The address {address!r} has an empty name.")
    return destination
