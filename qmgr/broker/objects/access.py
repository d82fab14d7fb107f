"""Decides which queues, exchanges and topics a token may use.

Only a system's token is limited here: to its inbox and outbox, the plain queues that were granted to it, and the
declared objects whose names match its `declare` patterns. A pattern never applies to a queue of the network file. A
token of None stands for the local socket.
"""

from fnmatch import fnmatchcase
from typing import Final

from qmgr.api.address import DEAD, Address, get_outbox_name
from qmgr.api.objects import TOPIC_EXCHANGE
from qmgr.api.tokens import TokenInfo
from qmgr.broker.objects.catalog import Catalog
from qmgr.broker.objects.records import QueueRecord
from qmgr.config import Network
from qmgr.config.model import get_class_key
from qmgr.config.names import format_name, normalize_nfc
from qmgr.errors import Forbidden
from qmgr.queues.registry import QueueRegistry

#: Every token may use a topic with this prefix. The random rest of the name is its secret.
TEMPORARY_TOPIC_PREFIX: Final = "amq.topic.gen-"


def is_plain_queue(network: Network, address: Address) -> bool:
    """Return whether `network` defines `address` as a queue that is no system's inbox or outbox.

    An undefined queue is not plain, because it may be the inbox of a system that was removed from the config.
    """
    node = network.nodes.get(address.node)
    queue = address.queue
    if node is None or queue == DEAD or queue not in node.queues:
        return False
    owners = (network.systems.get(name) for name in (queue, queue.removesuffix(get_outbox_name(""))))
    return not any(owner and owner.node == address.node for owner in owners)


def may_use_name(token: TokenInfo | None, name: str) -> bool:
    """Return whether `token` may declare and use an object with this `name`."""
    return token is None or token.system is None or any(fnmatchcase(name, pattern) for pattern in token.declare)


def require_name(token: TokenInfo | None, kind: str, name: str) -> None:
    """Raise `Forbidden` unless `may_use_name` is true for the object of this `kind`."""
    if token and not may_use_name(token, name):
        raise Forbidden(
            f"The token {token.name} has no --declare pattern that matches the {kind} {format_name(name)}. "
            "Create a token with such a pattern."
        )


def require_exchange_use(token: TokenInfo | None, exchange: str, routing_key: str, *, is_binding: bool) -> None:
    """Raise `Forbidden` unless `token` may publish or bind to `exchange` with `routing_key`.

    In `TOPIC_EXCHANGE`, the right to a topic is enough, provided that a binding has no wildcard.
    """
    has_wildcard = is_binding and not {"*", "#"}.isdisjoint(routing_key.split("."))
    if exchange != TOPIC_EXCHANGE or not routing_key or has_wildcard or may_use_name(token, exchange):
        require_name(token, "exchange", exchange)
    elif not routing_key.startswith(TEMPORARY_TOPIC_PREFIX):
        require_name(token, "topic", routing_key)


class AccessRules:
    """The checks that depend on the active config and on the declared queues."""

    def __init__(self, queues: QueueRegistry, catalog: Catalog) -> None:
        self._queues = queues
        self._catalog = catalog

    def is_class(self, system: str | None, name: str) -> bool:
        """Return whether `name` is a message class of the company of `system`, or of the default company for None."""
        network = self._queues.topology.network
        company = network.systems[system].company if system in network.systems else ""
        message_class = network.classes.get(get_class_key(company, normalize_nfc(name)))
        return message_class is not None and message_class.company == company

    def require_system(self, token: TokenInfo | None, message_class: str) -> str:
        """Return the system as which `token` uses `message_class`. Raises `Forbidden` if it has none on this node."""
        system = self._queues.topology.network.systems.get((token and token.system) or "")
        if system is None or system.node != self._queues.node:
            raise Forbidden(
                f"{format_name(message_class)} is a message class, so using it requires the token of a system on "
                f"{self._queues.node}. Create one with: qmgr token create NAME --system SYSTEM"
            )
        return system.name

    def may_put(self, token: TokenInfo | None, address: Address) -> bool:
        """Return whether `token` may put to the queue at the resolved `address`."""
        if token is None or token.system is None:
            return True
        record = self._find_record(address)
        if record is None:
            return self._is_granted(address, token.put)
        return record.subscription is None and (record.is_generated or may_use_name(token, record.name))

    def may_get(self, token: TokenInfo | None, address: Address) -> bool:
        """Return whether `token` may consume from the queue at the resolved `address`, and change it if declared."""
        if token is None or token.system is None:
            return True
        record = self._find_record(address)
        if record is None:
            is_own_queue = address.queue in (token.system, get_outbox_name(token.system))
            return (is_own_queue and address.node == self._queues.node) or self._is_granted(address, token.get)
        if record.system not in (None, token.system):
            return False
        if record.token == token.name and record.is_generated:
            return True
        if record.subscription is None:
            return may_use_name(token, record.name)
        topic = record.subscription.topic
        is_open_topic = topic.startswith(TEMPORARY_TOPIC_PREFIX) or self.is_class(token.system, topic)
        has_exchange_right = topic not in self._catalog.exchanges and may_use_name(token, TOPIC_EXCHANGE)
        return is_open_topic or has_exchange_right or may_use_name(token, topic)

    def require_put(self, token: TokenInfo | None, address: Address) -> None:
        """Raise `Forbidden` unless `may_put` is true."""
        if token and not self.may_put(token, address):
            raise self._build_error(token, "put", address)

    def require_get(self, token: TokenInfo | None, address: Address) -> None:
        """Raise `Forbidden` unless `may_get` is true."""
        if token and not self.may_get(token, address):
            raise self._build_error(token, "get", address)

    def get_active_token(self, name: str | None) -> TokenInfo | None:
        """Return the token that an object's record names. Raises `Forbidden` if it has been revoked."""
        if name is not None and name not in self._catalog.tokens:
            raise Forbidden(f"The token {name}, which declared it, has been revoked.")
        return None if name is None else self._catalog.tokens[name]

    def _find_record(self, address: Address) -> QueueRecord | None:
        return self._catalog.queues.get(address.queue) if address.node == self._queues.node else None

    def _is_granted(self, address: Address, grants: tuple[str, ...]) -> bool:
        return str(address) in grants and is_plain_queue(self._queues.topology.network, address)

    def _build_error(self, token: TokenInfo, option: str, address: Address) -> Forbidden:
        record = self._find_record(address)
        if record:
            name = format_name(record.name)
            if record.subscription or record.system not in (None, token.system):
                return Forbidden(f"The token {token.name} has no {option} right to the subscription {name}.")
            return Forbidden(
                f"The token {token.name} has no --declare pattern that matches the queue {name}. "
                "Create a token with such a pattern."
            )
        if is_plain_queue(self._queues.topology.network, address):
            return Forbidden(
                f"The token {token.name} was created without --{option} {address}. Create one with that option."
            )
        return Forbidden(
            f"The token {token.name} belongs to {token.system}, which has no access to {format_name(str(address))}. "
            "To send to a system, use publish."
        )
