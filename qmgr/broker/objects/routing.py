"""Routes a message that is published to an exchange, and so determines the target of its put."""

import logging
from collections import deque
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import Final, Literal, NamedTuple, overload

from qmgr.api.address import Address
from qmgr.api.messaging import Target
from qmgr.api.objects import TOPIC_EXCHANGE, ExchangeType
from qmgr.api.tokens import TokenInfo
from qmgr.broker.log import Log
from qmgr.broker.objects.access import AccessRules, require_exchange_use
from qmgr.broker.objects.arguments import ALTERNATE_EXCHANGE, check_size
from qmgr.broker.objects.bindings import Exchange, RoutedMessage
from qmgr.broker.objects.catalog import Catalog
from qmgr.broker.objects.records import BindingRecord
from qmgr.broker.session import Session
from qmgr.broker.unrouted_publishes import UnroutedPublishes
from qmgr.client.targets import TargetOptions
from qmgr.config.names import format_name
from qmgr.errors import Forbidden, NotFound, QmgrError
from qmgr.queues.registry import QueueRegistry

_MAX_CACHED_ROUTES: Final = 16_384


class _Sentinel(Enum):
    NEEDS_MESSAGE = 0


#: The result of `Router.route_message` without a message, if the route depends on more than the routing key.
NEEDS_MESSAGE: Final = _Sentinel.NEEDS_MESSAGE
RouteResult = TargetOptions | Literal[_Sentinel.NEEDS_MESSAGE] | None


class _Route(NamedTuple):
    #: None for a message class.
    exchange: Exchange | None
    result: RouteResult


@lru_cache(maxsize=64)
def _build_target(queue_names: frozenset[str]) -> TargetOptions:
    """Return the target of `queue_names`. The cache lets the routes of many keys share one large target."""
    return TargetOptions(None, None, None, (), None, None, queues=tuple(sorted(queue_names)))


class Router:
    """Authorizes and routes publishes. It caches each route that depends only on the routing key."""

    def __init__(
        self,
        queues: QueueRegistry,
        catalog: Catalog,
        access: AccessRules,
        unrouted_publishes: UnroutedPublishes,
        log: Log,
    ) -> None:
        self._queues = queues
        self._catalog = catalog
        self._access = access
        self._unrouted_publishes = unrouted_publishes
        self._log = log
        #: By token name, exchange and routing key. It is valid for the catalog's `_cached_version`.
        self._routes: dict[tuple[str | None, str, str], _Route] = {}
        self._cached_version = catalog.version

    def resolve_exchange(self, name: str, session: Session, routing_key: str = "") -> Exchange | None:
        """Return the exchange `name`, or None for a message class.

        Raises `NotFound`, or `Forbidden` unless the session may publish to it with `routing_key`.
        """
        token = session.token
        if name and self._access.is_class(session.system, name):
            self._access.require_system(token, name)
            return None
        if name:
            require_exchange_use(token, name, routing_key, is_binding=False)
        return self.require_exchange(name)

    def require_exchange(self, name: str) -> Exchange:
        """Return the exchange `name`, or raise `NotFound`."""
        exchange = self._catalog.exchanges.get(name)
        if exchange is None:
            raise NotFound(f"There is no exchange {format_name(name)} on {self._queues.node}. Declare it first.")
        return exchange

    def resolve_topic(self, topic: str, session: Session) -> tuple[str, str]:
        """Return the exchange and the routing key of a JMS topic. Raises `Forbidden` unless the session may use it."""
        check_size("topic", topic)
        if not topic:
            raise NotFound("A topic's name cannot be empty.")
        is_exchange = topic in self._catalog.exchanges or self._access.is_class(session.system, topic)
        exchange, routing_key = (topic, "") if is_exchange else (TOPIC_EXCHANGE, topic)
        self.resolve_exchange(exchange, session, routing_key)
        return exchange, routing_key

    @overload
    def route_message(
        self, session: Session, exchange: str, routing_key: str, message: RoutedMessage
    ) -> TargetOptions | None: ...

    @overload
    def route_message(self, session: Session, exchange: str, routing_key: str, message: None = None) -> RouteResult: ...

    def route_message(
        self, session: Session, exchange: str, routing_key: str, message: RoutedMessage | None = None
    ) -> RouteResult:
        """Return the target of one message, with no priority or expiry, or None if it reaches no queue.

        In the exchange "", `routing_key` names a queue. Without `message` the result may be `NEEDS_MESSAGE`, and the
        caller must then call again with it. Raises `NotFound` for an unknown exchange, `Forbidden` if the session may
        not publish or a matching binding is unusable, and `Unreachable`.
        """
        source, result = self._get_route(session, exchange, routing_key, message)
        if result is None:
            self._record_unroutable(session, source, exchange)
        elif source and result is not NEEDS_MESSAGE:
            source.published_count += 1
        return result

    def route_with_keys(
        self, session: Session, exchange: str, routing_key: str, extra_keys: Sequence[str], message: RoutedMessage
    ) -> TargetOptions | None:
        """As `route_message`, for a message that also has the routing keys `extra_keys`, from its `CC` and `BCC`."""
        routes = [self._get_route(session, exchange, key, message) for key in dict.fromkeys((routing_key, *extra_keys))]
        source = routes[0].exchange
        targets = [route.result for route in routes if isinstance(route.result, TargetOptions)]
        if not targets:
            self._record_unroutable(session, source, exchange)
            return None
        if source is None:
            return targets[0]
        source.published_count += 1
        return _build_target(
            frozenset(name for target in targets for name in ([target.queue] if target.queue else target.queues))
        )

    def reauthorize_target(
        self,
        session: Session,
        exchange: str,
        routing_keys: Sequence[str],
        message: RoutedMessage,
        target: TargetOptions,
    ) -> None:
        """Raise as `route_message` does unless `message` may still go to `target`, its route under an earlier config.

        A queue of the network file to which no binding leads any more needs the publisher's own right to put.
        """
        routed_names: set[str | None] = set()
        for routing_key in routing_keys:
            result = self._get_route(session, exchange, routing_key, message).result
            if isinstance(result, TargetOptions):
                routed_names.update(result.queues or (result.queue,))
        for name in target.queues:
            if name not in routed_names and self._queues.is_network_name(name):
                self._access.require_put(session.token, self._queues.resolve_target(name))

    def has_lost_queues(self, target: TargetOptions) -> bool:
        """Return whether `target` is the route of an exchange, and all its queues have since been deleted."""
        queues = self._queues
        return bool(target.queues) and not any(
            name in queues.declared_names or queues.is_network_name(name) for name in target.queues
        )

    def record_dropped_publishes(self, session: Session, name: str, routing_key: str, count: int) -> None:
        """Log and count `count` unroutable messages for the exchange `name`, whose publisher is not told of the loss.

        It does nothing for a message class, since routing has recorded those.
        """
        if name and self._access.is_class(session.system, name):
            return
        exchange = self._catalog.exchanges.get(name)
        if exchange:
            exchange.dropped_publishes.record_publishes(routing_key, count, self._queues.timers.now())
        level = logging.WARNING if exchange and exchange.record.type == ExchangeType.DIRECT else logging.INFO
        fields = {"exchange": name, "routing_key": routing_key, "count": count, "who": session.principal}
        self._log.log_rate_limited("publish dropped", name, level, **fields)

    def _get_route(self, session: Session, exchange: str, routing_key: str, message: RoutedMessage | None) -> _Route:
        if self._cached_version != self._catalog.version:
            self._routes.clear()
            self._cached_version = self._catalog.version
        token = session.token
        route_key = token.name if token else None, exchange, routing_key
        route = self._routes.get(route_key)
        if route is None:
            route = self._compute_route(session, exchange, routing_key)
            if len(self._routes) >= _MAX_CACHED_ROUTES:
                self._routes.clear()
            self._routes[route_key] = route
        if message is not None and route.exchange and route.result is NEEDS_MESSAGE:
            return _Route(route.exchange, self._follow_bindings(token, route.exchange, routing_key, message))
        return route

    def _record_unroutable(self, session: Session, source: Exchange | None, name: str) -> None:
        if source is None:
            self._unrouted_publishes.record_publish(Target(None, name, session.system), 1)
            return
        source.published_count += 1
        source.unroutable_count += 1

    def find_binding_problem(self, record: BindingRecord, publisher: TokenInfo | None = None) -> str | None:
        """Return why the binding cannot be used now, or None.

        A binding to a queue of the network file needs the right to put there: that of the token which created it, or
        that of `publisher` if given.
        """
        try:
            if record.system is not None:
                token = self._access.get_active_token(record.token)
                if self._access.require_system(token, record.source) != record.system:
                    return f"The token {record.token} no longer belongs to {record.system}."
                if not self._access.is_class(record.system, record.source):
                    return f"The network file no longer has the class {format_name(record.source)}."
                if record.destination not in self._catalog.queues:
                    return f"{format_name(record.destination)} is no longer a declared queue."
            elif not record.to_exchange and record.destination not in self._catalog.queues:
                address = self._queues.resolve_target(record.destination)
                if publisher is None or not self._access.may_put(publisher, address):
                    self._access.require_put(self._access.get_active_token(record.token), address)
        except QmgrError as error:
            return str(error)
        return None

    def _compute_route(self, session: Session, name: str, routing_key: str) -> _Route:
        token = session.token
        check_size("routing key", routing_key)
        exchange = self.resolve_exchange(name, session, routing_key)
        if exchange is None:
            system = self._access.require_system(token, name)
            is_routed = self._queues.topology.routes.resolve_destinations(system, name).destinations
            return _Route(None, TargetOptions(None, name, system, (), None, None) if is_routed else None)
        if exchange.record.internal:
            raise Forbidden(f"The exchange {format_name(name)} is internal, so only other exchanges can route to it.")
        if name:
            return _Route(exchange, self._follow_bindings(token, exchange, routing_key, None))
        address = self._find_queue(routing_key)
        if address:
            self._access.require_put(token, address)
        return _Route(exchange, address and TargetOptions(routing_key, None, None, (), None, None))

    def _find_queue(self, name: str) -> Address | None:
        if name not in self._queues.declared_names and not self._queues.is_network_name(name):
            return None
        try:
            return self._queues.resolve_target(name)
        except NotFound:
            return None

    def _follow_bindings(
        self, token: TokenInfo | None, exchange: Exchange, routing_key: str, message: RoutedMessage | None
    ) -> RouteResult:
        """Return the target with each queue that is reached from `exchange`. Every exchange is visited at most once."""
        queue_names: set[str] = set()
        visited_names, pending_exchanges = {exchange.record.name}, deque([exchange])
        while pending_exchanges:
            source = pending_exchanges.popleft()
            exchange_names, has_match = [], False
            for binding in source.find_bindings(routing_key):
                if binding.has_conditions:
                    if message is None:
                        return NEEDS_MESSAGE
                    if not binding.accepts_message(message):
                        continue
                has_match, record = True, binding.record
                if record.to_exchange:
                    exchange_names.append(record.destination)
                else:
                    self._require_usable_binding(record, token)
                    queue_names.add(record.destination)
            if not has_match and source.record.arguments.get(ALTERNATE_EXCHANGE):
                exchange_names.append(source.record.arguments[ALTERNATE_EXCHANGE])
            for name in exchange_names:
                if name not in visited_names and name in self._catalog.exchanges:
                    visited_names.add(name)
                    pending_exchanges.append(self._catalog.exchanges[name])
        return _build_target(frozenset(queue_names)) if queue_names else None

    def _require_usable_binding(self, record: BindingRecord, publisher: TokenInfo | None) -> None:
        # Skipping the binding would confirm a message that one of its destinations never receives.
        problem = None if record.destination in self._catalog.queues else self.find_binding_problem(record, publisher)
        if problem:
            raise Forbidden(
                f"The message was not stored, since the binding from {format_name(record.source)} to "
                f"{format_name(record.destination)} cannot be used. {problem} Bind it again, or delete the binding."
            )
