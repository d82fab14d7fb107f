"""Handlers that declare and delete exchanges and bindings."""

from msgspec.structs import replace

from qmgr.api.objects import Bind, DeclareExchange, DeleteExchange, ExchangeType, RemoveBindings, RemoveExchange, Unbind
from qmgr.broker.context import HandlerContext
from qmgr.broker.objects import access, arguments
from qmgr.broker.objects.bindings import Binding
from qmgr.broker.objects.catalog import PREDECLARED_EXCHANGES
from qmgr.broker.objects.records import BindingRecord, ExchangeRecord
from qmgr.broker.session import Call, Session
from qmgr.config.names import format_name
from qmgr.errors import BadRequest, Forbidden, NotFound, PreconditionFailed
from qmgr.handlers.declared_queues import NODE_PREFIX, get_token_name, require_equal_settings
from qmgr.handlers.targets import require_queue_access
from qmgr.store.records import SubqueueKind


def _is_class(context: HandlerContext, name: str, session: Session) -> bool:
    return context.objects.access.is_class(session.system, name)


def declare_exchange(context: HandlerContext, request: DeclareExchange, call: Call) -> None:
    """Create the exchange, or check that it exists with the request's settings."""
    name, session, catalog = request.name, call.session, context.objects.catalog
    arguments.check_object_name("exchange", name)
    if _is_class(context, name, session) or (request.passive and name in PREDECLARED_EXCHANGES):
        return
    access.require_name(session.token, "exchange", name)
    if request.passive:
        context.objects.router.require_exchange(name)
        return
    exchange = catalog.exchanges.get(name)
    if not name or (exchange is None and name.startswith(NODE_PREFIX)):
        raise Forbidden(f"The default exchange and names that start with {NODE_PREFIX} are reserved. Choose another.")
    record = ExchangeRecord(
        name=name,
        type=request.type,
        durable=request.durable,
        auto_delete=request.auto_delete,
        internal=request.internal,
        token=get_token_name(session),
        arguments=arguments.normalize_arguments(request.arguments),
    )
    arguments.check_exchange_arguments(record.arguments)
    alternate_name = record.arguments.get(arguments.ALTERNATE_EXCHANGE)
    if exchange:
        settings = [
            (setting, getattr(exchange.record, setting), getattr(record, setting))
            for setting in ("type", "durable", "auto_delete", "internal")
        ]
        current_alternate = exchange.record.arguments.get(arguments.ALTERNATE_EXCHANGE)
        require_equal_settings(
            "exchange", name, [*settings, (arguments.ALTERNATE_EXCHANGE, current_alternate, alternate_name)]
        )
        return
    if alternate_name is not None:
        _require_destination_exchange(context, alternate_name, session)
    catalog.require_capacity(record)
    catalog.add_exchange(record)


def delete_exchange(context: HandlerContext, request: DeleteExchange | RemoveExchange, call: Call) -> None:
    """Delete the declared exchange with its bindings, if it meets the request's condition."""
    name, session, catalog = request.name, call.session, context.objects.catalog
    arguments.check_object_name("exchange", name)
    if name in PREDECLARED_EXCHANGES or (name not in catalog.exchanges and _is_class(context, name, session)):
        raise Forbidden(f"{name!r} is a predeclared exchange or a message class, and cannot be deleted.")
    access.require_name(session.token, "exchange", name)
    if name in catalog.exchanges or isinstance(request, RemoveExchange):
        binding_count = len(context.objects.router.require_exchange(name).bindings)
        if request.if_unused and binding_count:
            raise PreconditionFailed(f"The exchange {format_name(name)} is in use: binding_count={binding_count:,}.")
        catalog.remove_exchange(name)


def create_binding(context: HandlerContext, request: Bind, call: Call) -> None:
    """Add the binding. If it exists, it uses the rights of the session's token from now on."""
    session = call.session
    record = _build_record(request, session)
    if record.to_exchange:
        _require_destination_exchange(context, record.destination, session)
        context.objects.router.require_exchange(record.destination)
    else:
        record.destination = _resolve_destination_queue(context, record.destination, session)
    if _is_class(context, record.source, session) and (
        record.to_exchange or record.destination not in context.objects.declared_queues
    ):
        raise BadRequest(
            f"{record.source} is a message class, and only a declared queue can be bound to it. The routes of the "
            "network file determine which systems receive it."
        )
    binding = prepare_binding(context, record, session)
    if binding:
        context.objects.save_binding(binding)


def prepare_binding(context: HandlerContext, record: BindingRecord, session: Session) -> Binding | None:
    """Check the source of `record`, and return the binding to save, or None if that would change nothing."""
    objects = context.objects
    if _is_class(context, record.source, session):
        system = objects.access.require_system(session.token, record.source)
        fresh_subqueues = context.queues.get_local_queue(system).list_subqueues(SubqueueKind.FRESH)
        start_seqs = {subqueue.state.priority: subqueue.state.tail for subqueue in fresh_subqueues}
        record = replace(record, system=system, start_seqs=start_seqs)
        arguments.check_header_arguments(record.arguments)
    else:
        _require_source_exchange(record, session)
        if objects.router.require_exchange(record.source).record.type is ExchangeType.HEADERS:
            arguments.check_header_arguments(record.arguments)
    existing_binding = objects.catalog.bindings.get(record.key)
    if existing_binding:
        if objects.router.find_binding_problem(existing_binding.record) is None:
            return None
        # It continues with the messages that arrived in the inbox while it was unusable.
        if objects.catalog.is_persistent(record):
            record = replace(record, start_seqs=existing_binding.record.start_seqs)
    objects.catalog.require_capacity(record)
    return objects.catalog.create_binding(record)


def delete_binding(context: HandlerContext, request: Unbind, call: Call) -> None:
    """Delete the binding, if it exists. A token may always delete one that it created to a queue of the config."""
    session, objects = call.session, context.objects
    record = _build_record(request, session)
    if _is_class(context, record.source, session):
        record.system = objects.access.require_system(session.token, record.source)
    else:
        _require_source_exchange(record, session)
    binding = objects.catalog.bindings.get(record.key)
    if binding is None:
        return
    if record.to_exchange:
        access.require_name(session.token, "exchange", record.destination)
    elif binding.record.token != record.token or record.destination in objects.declared_queues:
        _resolve_destination_queue(context, record.destination, session)
    objects.catalog.remove_bindings([binding])


def remove_bindings(context: HandlerContext, request: RemoveBindings, call: Call) -> int:
    """Delete the bindings with the request's source, destination and routing key, and return their number."""
    catalog = context.objects.catalog
    bindings = [
        binding
        for binding in catalog.list_inbound_bindings(request.destination, to_exchange=request.to_exchange)
        if (binding.record.source, binding.record.routing_key) == (request.source, request.routing_key)
    ]
    if not bindings:
        raise NotFound(
            f"There is no binding from {format_name(request.source)} to the "
            f"{'exchange' if request.to_exchange else 'queue'} {format_name(request.destination)} with "
            f"routing_key={request.routing_key!r}."
        )
    catalog.remove_bindings(bindings)
    return len(bindings)


def _build_record(request: Bind | Unbind, session: Session) -> BindingRecord:
    arguments.check_object_name("exchange", request.source)
    arguments.check_object_name("destination", request.destination)
    arguments.check_size("routing key", request.routing_key)
    return BindingRecord(
        source=request.source,
        destination=request.destination,
        to_exchange=request.to_exchange,
        routing_key=request.routing_key,
        token=get_token_name(session),
        arguments=arguments.normalize_arguments(request.arguments),
    )


def _require_source_exchange(record: BindingRecord, session: Session) -> None:
    if not record.source:
        raise Forbidden("The default exchange routes by the name of a queue, and has no bindings.")
    access.require_exchange_use(session.token, record.source, record.routing_key, is_binding=True)


def _require_destination_exchange(context: HandlerContext, name: str, session: Session) -> None:
    if not name:
        raise Forbidden("No exchange can route to the default exchange.")
    if _is_class(context, name, session):
        raise BadRequest(f"{name} is a message class, and no exchange can route to it. Publish to it directly.")
    access.require_name(session.token, "exchange", name)


def _resolve_destination_queue(context: HandlerContext, name: str, session: Session) -> str:
    """Return the name under which a binding stores the queue `name`. Raises unless the session may bind it."""
    objects, address = context.objects, context.queues.resolve_target(name)
    require_queue_access(address.queue, session)
    if address.node == context.name and address.queue in objects.declared_queues:
        objects.access.require_get(session.token, address)
        objects.require_unlocked(address.queue, session)
        return address.queue
    objects.access.require_put(session.token, address)
    return name
