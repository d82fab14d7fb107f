"""Handlers that declare, delete and purge queues."""

from base64 import urlsafe_b64encode
from collections.abc import Generator
from secrets import token_bytes
from typing import Final

from msgspec.structs import replace

from qmgr.api.address import RESERVED_PREFIX, Address
from qmgr.api.objects import DeclareQueue, DeleteQueue, PurgeQueue, QueueDeclared, RemoveQueue
from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.broker.context import HandlerContext
from qmgr.broker.objects import access
from qmgr.broker.objects.arguments import QueueOptions, check_object_name, normalize_arguments, parse_queue_arguments
from qmgr.broker.objects.discarding import PURGED_KINDS, discard_entries, has_messages
from qmgr.broker.objects.queue_limits import MAX_ENTRIES_PER_STEP, count_ready_messages
from qmgr.broker.objects.records import QueueRecord
from qmgr.broker.session import Call, Session
from qmgr.config.names import format_name
from qmgr.errors import Forbidden, PreconditionFailed, ResourceLocked, UnknownQueue
from qmgr.handlers.gets import resolve_local_queue
from qmgr.handlers.targets import require_queue_access

#: Only the node creates queues and exchanges with this prefix.
NODE_PREFIX: Final = "amq."
_REPLY_TO_PREFIX: Final = "amq.rabbitmq.reply-to."


def generate_name(prefix: str) -> str:
    """Return `prefix` followed by 128 random bits, so that the name cannot be guessed."""
    return prefix + urlsafe_b64encode(token_bytes(16)).decode().rstrip("=")


def get_token_name(session: Session) -> str | None:
    """Return the value of `token` for the records that `session` creates."""
    return session.token.name if session.token else None


def wait_for_deletion(context: HandlerContext, name: str, call: Call) -> Generator[None, None, None]:
    """Yield until no deleted queue with this `name` holds messages. Raises `Forbidden` if the session ends first."""
    catalog = context.objects.catalog
    while name in catalog.queues and catalog.queues[name].is_deleted:
        call.is_blocking = True
        yield
        if call.session.is_ended:
            raise Forbidden(f"The connection closed before the queue {format_name(name)} was declared.")


def build_declare_reply(context: HandlerContext, name: str, address: Address | None = None) -> QueueDeclared:
    """Return the reply for the queue `name`, which resolves to `address` if given. A remote queue's counts are 0."""
    if address and address.node != context.name:
        return QueueDeclared(name, 0, 0)
    queue = context.queues.get_local_queue(address.queue if address else name)
    if queue.policy:
        queue.policy.apply_length_limits()
    return QueueDeclared(name, count_ready_messages(queue), context.objects.count_consumers(queue.name))


def adopt_queue(context: HandlerContext, name: str, session: Session) -> None:
    """Make `session`'s token the one of the declared queue `name`, if the previous token has been revoked."""
    catalog = context.objects.catalog
    record = catalog.queues[name]
    if record.token is not None and record.token not in catalog.tokens:
        record = replace(record, token=get_token_name(session))
        catalog.require_capacity(record)
        catalog.save_queue(record)


def declare_queue(context: HandlerContext, request: DeclareQueue, call: Call) -> Generator[None, None, QueueDeclared]:
    """Create the queue, or check that it exists with the request's settings."""
    name, session, objects = request.name, call.session, context.objects
    check_object_name("queue", name)
    yield from wait_for_deletion(context, name, call)
    if name in objects.declared_queues and not request.passive:
        _redeclare_queue(context, request, session)
    elif request.passive or context.queues.is_network_name(name):
        address = context.queues.resolve_target(name)
        require_queue_access(address.queue, session)
        if not objects.access.may_get(session.token, address):
            objects.access.require_put(session.token, address)
        if address.node == context.name and not name.startswith(_REPLY_TO_PREFIX):
            objects.require_unlocked(address.queue, session)
        objects.record_use(name)
        return build_declare_reply(context, name, address)
    else:
        name = _create_queue(context, request, session)
    return build_declare_reply(context, name)


def _create_queue(context: HandlerContext, request: DeclareQueue, session: Session) -> str:
    token = session.token
    if request.name:
        _require_available_name(context, request.name, session)
    elif token and token.system and not token.declare and not request.exclusive:
        raise Forbidden(f"The token {token.name} has no --declare pattern, so its queues must be exclusive.")
    arguments = normalize_arguments(request.arguments)
    _require_dead_letter_rights(context, parse_queue_arguments(arguments), session)
    record = QueueRecord(
        name=request.name or generate_name(request.name_prefix),
        durable=request.durable,
        exclusive=request.exclusive,
        auto_delete=request.auto_delete,
        is_generated=not request.name,
        token=get_token_name(session),
        arguments=arguments,
    )
    context.objects.catalog.require_capacity(record)
    context.objects.create_queue(record, session)
    return record.name


def _require_available_name(context: HandlerContext, name: str, session: Session) -> None:
    if name.startswith((NODE_PREFIX, RESERVED_PREFIX)):
        raise Forbidden(f"Names that start with {NODE_PREFIX} or {RESERVED_PREFIX} are reserved. Choose another.")
    access.require_name(session.token, "queue", name)
    if name in context.network.nodes or name in context.queues.config.declared_xmitqs:
        raise Forbidden(f"{name} is the name of a node or a transmission queue. Choose another.")
    orphaned_queue = context.queues.local_queues.get(name)
    # It may have been the inbox of a system, whose messages a pattern must not give access to.
    if orphaned_queue and has_messages(orphaned_queue) and session.system:
        raise Forbidden(
            f"{format_name(name)} is no longer in the network file, and still holds messages. An operator must move "
            "or delete them before a system's token can declare it."
        )


def _require_dead_letter_rights(context: HandlerContext, options: QueueOptions, session: Session) -> None:
    """Check the rights that are known now. Each dead-lettered message is authorized again when it is routed."""
    exchange, routing_key, token = options.dead_letter_exchange, options.dead_letter_routing_key, session.token
    if exchange and context.objects.access.is_class(session.system, exchange):
        context.objects.access.require_system(token, exchange)
    elif exchange:
        access.require_exchange_use(token, exchange, routing_key or "", is_binding=False)
    elif routing_key is not None:
        if routing_key in context.objects.declared_queues or context.queues.is_network_name(routing_key):
            context.objects.access.require_put(token, context.queues.resolve_target(routing_key))
        else:
            access.require_name(token, "queue", routing_key)


def _redeclare_queue(context: HandlerContext, request: DeclareQueue, session: Session) -> None:
    name, objects = request.name, context.objects
    record, queue = objects.catalog.queues[name], objects.declared_queues[name]
    objects.access.require_get(session.token, queue.local_queue.address)
    objects.require_unlocked(name, session)
    if request.exclusive != record.exclusive:
        raise ResourceLocked(f"The queue {format_name(name)} exists with exclusive={record.exclusive}.")
    options = parse_queue_arguments(normalize_arguments(request.arguments))
    settings = [("durable", record.durable, request.durable), ("auto_delete", record.auto_delete, request.auto_delete)]
    argument_names = (f"x-{field_name.replace('_', '-')}" for field_name in QueueOptions._fields)
    require_equal_settings("queue", name, [*settings, *zip(argument_names, queue.options, options, strict=True)])
    adopt_queue(context, name, session)
    objects.record_use(name)


def require_equal_settings(kind: str, name: str, settings: list[tuple[str, object, object]]) -> None:
    """Raise `PreconditionFailed` unless each of `settings`, a name with its current and requested value, agrees."""
    for setting, current_value, requested_value in settings:
        if current_value != requested_value:
            raise PreconditionFailed(
                f"The {kind} {format_name(name)} exists with {setting}={current_value}, and was declared with "
                f"{setting}={requested_value}. Use the same settings, or delete it first."
            )


def delete_queue(context: HandlerContext, request: DeleteQueue | RemoveQueue, call: Call) -> int:
    """Delete the declared queue if it meets the request's conditions, and return its number of ready messages."""
    name, session, objects = request.name, call.session, context.objects
    check_object_name("queue", name)
    queue = objects.declared_queues.get(name)
    if queue is None:
        if context.queues.is_network_name(name):
            raise Forbidden(f"{format_name(name)} belongs to the network file. Only a declared queue can be deleted.")
        if isinstance(request, RemoveQueue):
            raise UnknownQueue(f"There is no declared queue {format_name(name)} on {context.name}.")
        return 0
    objects.access.require_get(session.token, queue.local_queue.address)
    if isinstance(request, DeleteQueue):
        objects.require_unlocked(name, session)
    reply = build_declare_reply(context, name)
    if request.if_unused and reply.consumer_count:
        raise PreconditionFailed(f"The queue {format_name(name)} is in use: consumer_count={reply.consumer_count:,}.")
    if request.if_empty and has_messages(queue.local_queue):
        raise PreconditionFailed(f"The queue {format_name(name)} is not empty.")
    objects.delete_queue(name, f"{session.principal} deleted it")
    return reply.message_count


def purge_queue(context: HandlerContext, request: PurgeQueue, call: Call) -> Generator[None, None, int]:
    """Discard the queue's waiting messages that are not leased, yielding to other work between steps."""
    queue = resolve_local_queue(context, request.name, call.session)
    context.objects.access.require_get(call.session.token, queue.address)
    context.objects.require_unlocked(queue.name, call.session)
    if queue.policy:
        queue.policy.apply_length_limits()
    reason, total_count = create_reason(ReasonCode.PURGED, operator=call.session.principal), 0
    for entry_count, message_count in enumerate(discard_entries(queue, reason, *PURGED_KINDS), 1):
        total_count += message_count
        if entry_count % MAX_ENTRIES_PER_STEP == 0:
            call.is_blocking = True
            yield
    return total_count
