"""The route table: which systems receive a copy of the messages that a system publishes."""

from functools import lru_cache

import msgspec

from qmgr.api.address import Address
from qmgr.config import Network, Route, System, names
from qmgr.config.model import MessageClass, get_class_key
from qmgr.errors import UnknownClass, UnknownSystem


class RoutingResult(msgspec.Struct, frozen=True):
    """The result of routing one message: its priority and its destinations."""

    priority: int
    #: The destination systems' inbox queues. Empty when no route applies, which is not an error.
    destinations: tuple[Address, ...]
    #: The class's expiry in seconds.
    default_expiry: float | None = None


class RouteRow(msgspec.Struct, frozen=True, kw_only=True):
    """One route, as listings show it."""

    message_class: str = msgspec.field(name="class")
    source: str
    destination: str
    company: str
    priority: int
    #: The number of systems that `source` and `destination` each expand to.
    sources: int
    destinations: int


def find_class(network: Network, source: str, message_class: str) -> MessageClass | None:
    """Return the class that the system `source` calls `message_class`, or None if either is unknown."""
    sender = network.systems.get(source)
    config = sender and network.classes.get(get_class_key(sender.company, names.normalize_nfc(message_class)))
    return config if sender and config and config.company == sender.company else None


class RouteTable:
    """The routes of `network`, indexed by class and source."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._routes: dict[tuple[str, str], list[Route]] = {}
        for route in network.routes:
            self._routes.setdefault((route.message_class, route.source), []).append(route)
        self._resolve_cached = lru_cache(maxsize=4096)(self._resolve_uncached)

    def resolve_destinations(self, source: str, message_class: str, recipients: tuple[str, ...] = ()) -> RoutingResult:
        """Return the destinations of a `message_class` message that the system `source` publishes.

        `recipients` names systems or groups. It filters the routed destinations, and never adds any. Raises
        `UnknownSystem` or `UnknownClass` for a name that the network does not define.
        """
        return self._resolve_cached(source, message_class, recipients)

    def list_rows(self) -> list[RouteRow]:
        """Return the distinct routes, in the order of the network file."""
        network = self._network
        rows = []
        for route in dict.fromkeys(network.routes):
            class_config = network.classes[route.message_class]
            row = RouteRow(
                message_class=route.message_class,
                source=route.source,
                destination=route.destination,
                company=class_config.company,
                priority=class_config.priority,
                sources=len(network.get_members(route.source, class_config.company)),
                destinations=len(network.get_members(route.destination, class_config.company)),
            )
            rows.append(row)
        return rows

    def has_route(self, source: str, message_class: str) -> bool:
        """Return whether a route of `message_class` starts at the system `source` or at one of its groups."""
        sender = self._network.systems.get(source)
        if sender is None:
            return False
        key = get_class_key(sender.company, names.normalize_nfc(message_class))
        return any((key, system_or_group) in self._routes for system_or_group in (sender.name, *sender.groups))

    def _resolve_uncached(self, source: str, message_class: str, recipients: tuple[str, ...]) -> RoutingResult:
        network = self._network
        if source not in network.systems:
            raise UnknownSystem(names.format_unknown_name("system", source, network.systems))
        sender = network.systems[source]
        class_config = find_class(network, source, message_class)
        if class_config is None:
            known_names = [
                other_class.name for other_class in network.classes.values() if other_class.company == sender.company
            ]
            scope = f" in the company {sender.company}" if sender.company else ""
            raise UnknownClass(names.format_unknown_name("class", message_class, known_names, scope))
        receivers = self._find_receivers(sender, get_class_key(sender.company, class_config.name))
        if recipients:
            requested_names = {
                system.name for name in recipients for system in self._expand_recipient(name, sender.company)
            }
            receivers = [system for system in receivers if system.name in requested_names]
        destinations = tuple(dict.fromkeys(Address(system.name, system.node) for system in receivers))
        return RoutingResult(class_config.priority, destinations, class_config.expiry)

    def _find_receivers(self, sender: System, message_class: str) -> list[System]:
        return [
            system
            for system_or_group in (sender.name, *sender.groups)
            for route in self._routes.get((message_class, system_or_group), ())
            for system in self._network.get_members(route.destination, sender.company)
            # A system receives its own message only if a route names it as both source and destination.
            if system is not sender or route.source == route.destination == sender.name
        ]

    def _expand_recipient(self, name: str, company: str) -> list[System]:
        network = self._network
        if name not in network.systems and name not in network.groups:
            known_names = [
                system_or_group
                for system_or_group in (*network.systems, *network.groups)
                if network.get_members(system_or_group, company)
            ]
            raise UnknownSystem(names.format_unknown_name("system or group", name, known_names))
        return network.get_members(name, company)
