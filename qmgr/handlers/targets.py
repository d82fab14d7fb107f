"""Resolves the target of a put to its destinations, and checks that they have capacity for it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from xxhash import xxh3_64_digest

from qmgr.api.address import Address, get_outbox_name, is_reserved
from qmgr.api.limits import DEFAULT_PRIORITY
from qmgr.api.messaging import Target
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Session
from qmgr.config import names
from qmgr.errors import BadRequest, Forbidden, NoSpace, PutInhibited, QueueFull, UnknownSystem, Unreachable
from qmgr.queues.backlog_quota import get_put_rejection_reason
from qmgr.queues.local import LocalQueue
from qmgr.queues.registry import QueueRegistry
from qmgr.store.subqueues import encode_record


@dataclass(slots=True)
class ResolvedTarget:
    """The destinations and priority of a put."""

    destinations: tuple[Address, ...]
    priority: int
    #: A hash of the target, equal for two puts to the same target. A dedupe key is unique within one scope.
    scope: bytes
    #: The put is a routed publish. Its copy for a full queue overflows, whereas a direct put would be rejected.
    is_routed: bool
    #: The `x-max-priority` of each destination that has one.
    max_priorities: dict[Address, int] | None = None
    #: The expiry of a publish's class in seconds, unless the target has one.
    default_expiry: float | None = None

    def limit_priority(self, address: Address, priority: int) -> int:
        """Return the priority with which the destination `address` stores a message of this `priority`."""
        return min(priority, self.max_priorities.get(address, priority)) if self.max_priorities else priority


def require_system(context: HandlerContext, name: str) -> None:
    """Raise `UnknownSystem` unless the system `name` is on this node."""
    system = context.network.systems.get(name)
    if system is None:
        raise UnknownSystem(names.format_unknown_name("system", name, context.network.systems))
    if system.node != context.name:
        raise UnknownSystem(f"The system {name} is on {system.node}, not on {context.name}. Connect to {system.node}.")


def require_queue_access(queue: str, session: Session) -> None:
    """Raise `Forbidden` if `queue` is reserved and `session` is not internal."""
    if is_reserved(queue) and not session.is_internal:
        raise Forbidden(f"The queue {queue} is reserved for traffic between nodes, and is closed to clients.")


def resolve_target(context: HandlerContext, target: Target, session: Session) -> ResolvedTarget:
    """Resolve the queue of `target`, or route its class and source. Raises a `QmgrError` if that is not possible."""
    if session.authorize_target:
        session.authorize_target(target)
    priority = target.priority_or_default
    message_class, source = target.message_class, target.source
    if target.queues:
        if not session.allows_routed_targets or target.queue is not None or message_class or source:
            raise BadRequest("Invalid target: only the node can set `queues`. Publish to an exchange over AMQP.")
        return _resolve_queues(context, target, _list_routed_addresses(context, target.queues), session)
    if target.queue is not None:
        if (message_class or source or target.awaits or target.answers) and not session.is_internal:
            raise BadRequest(
                f"Invalid target: queue={target.queue!r} cannot be combined with a class, source, request or reply."
            )
        return _resolve_queues(context, target, (context.queues.resolve_target(target.queue),), session)
    if not message_class or not source:
        raise BadRequest(f"Invalid target: class={message_class!r}, source={source!r}. Give both, or a queue.")
    require_system(context, source)
    scope = xxh3_64_digest(encode_record((message_class, source, target.recipients, target.register)))
    if target.register:
        return ResolvedTarget((Address(get_outbox_name(source), context.name),), priority, scope, is_routed=False)
    route_match = context.routes.resolve_destinations(source, message_class, target.recipients)
    if target.awaits and not route_match.destinations:
        raise Unreachable(
            f"No route matches class {message_class} from {source}, so the request cannot get a reply. Add one."
        )
    if target.priority is None:
        priority = _inherit_priority(route_match.priority, target.request_priority)
    default_expiry = route_match.default_expiry if target.expiry is None else None
    return ResolvedTarget(route_match.destinations, priority, scope, is_routed=True, default_expiry=default_expiry)


def _inherit_priority(class_priority: int, request_priority: int | None) -> int:
    """Return the higher of the priorities that are not the default, or else the default."""
    if request_priority is None or request_priority == DEFAULT_PRIORITY:
        return class_priority
    return request_priority if class_priority == DEFAULT_PRIORITY else max(class_priority, request_priority)


def _list_routed_addresses(context: HandlerContext, queue_names: tuple[str, ...]) -> tuple[Address, ...]:
    """Return the distinct addresses of `queue_names`, without the declared queues that have since been deleted."""
    queues = context.queues
    existing_names = [name for name in queue_names if name in queues.declared_names or queues.is_network_name(name)]
    return tuple(dict.fromkeys(map(queues.resolve_target, existing_names)))


def _resolve_queues(
    context: HandlerContext, target: Target, addresses: tuple[Address, ...], session: Session
) -> ResolvedTarget:
    scope = xxh3_64_digest(encode_record(addresses[0] if len(addresses) == 1 else addresses))
    resolved_target = ResolvedTarget(addresses, target.priority_or_default, scope, is_routed=False)
    for address in addresses:
        require_queue_access(address.queue, session)
        queue = context.objects.declared_queues.get(address.queue) if address.node == context.name else None
        if queue and queue.options.max_priority is not None:
            resolved_target.max_priorities = resolved_target.max_priorities or {}
            resolved_target.max_priorities[address] = queue.options.max_priority
            resolved_target.priority = target.priority or 0
    return resolved_target


@dataclass(slots=True)
class RequestUsage:
    """The depth and size changes from a request's earlier puts and settlements, so that limits apply to the total."""

    #: By local queue: the net change of its depth.
    depths: defaultdict[str, int] = field(default_factory=partial(defaultdict, int))
    added_bytes: int = 0
    freed_bytes: int = 0
    #: By local queue with `x-max-length-bytes`: the size of the new bodies.
    body_bytes: dict[str, int] = field(default_factory=dict)

    def copy(self) -> "RequestUsage":
        """Return a copy that shares no mutable state."""
        return RequestUsage(self.depths.copy(), self.added_bytes, self.freed_bytes, self.body_bytes.copy())


def require_body_capacity(
    queues: QueueRegistry, resolved_target: ResolvedTarget, measure_bodies: Callable[[], int], usage: RequestUsage
) -> None:
    """Raise `QueueFull` if the new bodies exceed the free bytes of a declared queue, and otherwise add them to `usage`.

    `measure_bodies` returns their size, and is called only for a queue with such a limit.
    """
    for name, node in resolved_target.destinations:
        queue = queues.local_queues.get(name) if node == queues.node else None
        free_bytes = queue.policy.get_free_bytes() if queue and queue.policy else None
        if queue and free_bytes is not None:
            usage.body_bytes[name] = usage.body_bytes.get(name, 0) + measure_bodies()
            if usage.body_bytes[name] > free_bytes:
                raise QueueFull(
                    f"The {queue.get_rejection_reason()}: it has capacity for {free_bytes:,} more bytes, and the put "
                    f"has {usage.body_bytes[name]:,}."
                )


def require_capacity(
    queues: QueueRegistry,
    resolved_target: ResolvedTarget,
    count: int,
    size_bytes: int,
    usage: RequestUsage | None = None,
) -> None:
    """Check that `count` messages fit in addition to `usage`, and add them to it.

    `size_bytes` excludes content that is already stored. Raises `PutInhibited`, `QueueFull` or `NoSpace`.
    """
    if not resolved_target.destinations or not count:
        return
    usage = usage or RequestUsage()
    for address in resolved_target.destinations:
        if address.node == queues.node:
            _reserve_depth(queues.get_local_queue(address.queue), count, usage, is_routed=resolved_target.is_routed)
    usage.added_bytes += size_bytes
    net_bytes = usage.added_bytes - usage.freed_bytes
    reason = None
    if net_bytes > 0 or not usage.freed_bytes:
        reason = get_put_rejection_reason(queues, resolved_target.destinations, net_bytes)
    # The pages that a commit frees cannot hold what it adds, so the file must have space for all of that.
    if not reason and usage.freed_bytes and not queues.store.capacity.has_file_space(usage.added_bytes):
        reason = f"the disk that holds {queues.store.db.directory} is full"
    if reason:
        raise NoSpace(f"{queues.node} rejected the put: {reason}. Retry once messages have drained.")


def _reserve_depth(queue: LocalQueue, count: int, usage: RequestUsage, *, is_routed: bool) -> None:
    if not is_routed and not queue.settings.put:
        raise PutInhibited(f"The {queue.get_rejection_reason()}.")
    free_depth = queue.get_free_depth()
    if free_depth is None:
        return
    free_depth = max(free_depth - usage.depths[queue.name], 0)
    if count <= free_depth:
        usage.depths[queue.name] += count
    elif not is_routed:
        raise QueueFull(
            f"The {queue.get_rejection_reason()}: it has capacity for {free_depth:,} more, and the put has {count:,}."
        )
