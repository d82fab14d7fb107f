"""Handlers that get messages from a queue, or the reply to a request."""

from qmgr.api import ids
from qmgr.api.messaging import Get, GetAnswer
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import DEFERRED, Call, Session
from qmgr.errors import BadRequest, NotFound
from qmgr.handlers import targets
from qmgr.queues.local import LocalQueue


def resolve_local_queue(context: HandlerContext, name: str, session: Session) -> LocalQueue:
    """Return the local queue that `name` resolves to. One that was removed from the config resolves until empty.

    Raises `NotFound` for an unknown name, `Forbidden` for a reserved queue and `BadRequest` for a remote one.
    """
    targets.require_queue_access(name.partition("@")[0], session)
    queue = context.queues.local_queues.get(name)
    if queue and not queue.is_deleted:
        is_defined = name in context.queues.config.queues or name in context.queues.declared_names
        if is_defined or any(subqueue.state.depth for subqueue in queue.subqueues.values()):
            return queue
    address = context.queues.resolve_target(name)
    targets.require_queue_access(address.queue, session)
    if address.node != context.name:
        location = f"is on {address.node}" if name == str(address) else f"resolves to {address}"
        raise BadRequest(f"{name} {location}. Only local queues can be read: connect to {address.node}.")
    return context.queues.get_local_queue(address.queue)


def get_messages(context: HandlerContext, request: Get, call: Call) -> object:
    """Lease messages from a local queue, waiting up to `request.wait` seconds for the first."""
    queue = resolve_local_queue(context, request.queue, call.session)
    context.objects.begin_get(queue.name, call.session)
    context.consumers.wait_for_messages(queue, request, call)
    return DEFERRED


def get_reply(context: HandlerContext, request: GetAnswer, call: Call) -> object:
    """Lease the reply to an earlier request message, waiting up to `request.wait` seconds for it."""
    record = context.store.index.find_record(request.request)
    if record is None:
        raise NotFound(f"{context.name} has no record of request {ids.format_message_id(request.request, 0)}.")
    delivery = context.consumers.lease_reply(request.request, call.session)
    if delivery:
        return [delivery]
    # A requester that calls again after a restart waits only for the remainder of its original timeout.
    remaining_seconds = (record.reply_deadline - context.store.clock.get_elapsed_time()) / 1000
    context.consumers.wait_for_reply(request, min(request.wait, remaining_seconds), call)
    return DEFERRED
