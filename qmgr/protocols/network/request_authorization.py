"""Checks each request of a Python client against its token.

Such a client can send any request that the node has a handler for. A request that uses queues is therefore refused
unless it or a base class is listed here, so that a new one is closed until it has a check.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Final

from qmgr.api import ids, messaging, objects
from qmgr.api.audit import RecordCommand
from qmgr.api.certificates import InviteNode
from qmgr.api.operating import Trace
from qmgr.api.request import Request
from qmgr.api.salvage import BeginSalvage, FinishSalvage, SalvageEntries
from qmgr.api.tokens import CreateToken, InstallToken
from qmgr.broker.context import HandlerContext
from qmgr.errors import Forbidden, NotFound
from qmgr.server import authorization
from qmgr.server.authentication import Identity

#: A token must not obtain a token or a certificate that outlives its revocation, store messages in the name of another
#: node, or write audit records of its own choosing.
_LOCAL_REQUESTS: Final = frozenset(
    {CreateToken, InviteNode, InstallToken, BeginSalvage, SalvageEntries, FinishSalvage, RecordCommand}
)
#: Every token may make these. The reply to `Trace` is filtered.
_OPEN_REQUESTS: Final = frozenset({messaging.Hello, Trace})


def authorize_request(identity: Identity, context: HandlerContext, request: Request[Any]) -> None:
    """Raise `Forbidden` unless the token may make `request`. The handlers call `authorize_target` for its puts."""
    request_type = _find_listed_type(type(request))
    if request_type in _OPEN_REQUESTS:
        return
    if request_type in _LOCAL_REQUESTS or (request.access == "use" and request_type not in _CHECKS):
        raise Forbidden(f"The request {request_type.__name__} is allowed only on the node's local socket.")
    authorization.require_access(identity, request.access)
    check = _CHECKS.get(request_type)
    if check:
        check(identity, context, request)


def authorize_target(identity: Identity, context: HandlerContext, target: messaging.Target) -> None:
    """Raise `Forbidden` unless the token may put to `target`, or publish as its source."""
    if target.queue is not None:
        authorization.require_put(identity, context, target.queue)
    elif target.source:
        authorization.resolve_system(identity, target.source)


@cache
def _find_listed_type(request_type: type[Request[Any]]) -> type[Request[Any]]:
    return next((base for base in request_type.__mro__ if base in _CHECKS), request_type)


def _check_get(identity: Identity, context: HandlerContext, request: messaging.Get) -> None:
    authorization.require_get(identity, context, request.queue)


def _check_get_answer(identity: Identity, context: HandlerContext, request: messaging.GetAnswer) -> None:
    system = identity.token.system
    record = context.store.index.find_record(request.request)
    if system is not None and (record is None or record.source != system):
        request_id = ids.format_message_id(request.request, 0)
        raise NotFound(f"{context.name} has no record of a request {request_id} from {system}.")


def _check_lease_queue(
    identity: Identity, context: HandlerContext, request: messaging.ReadBody | messaging.Extend
) -> None:
    authorization.require_consumer(identity, context, request.queue)


def _check_settlements(
    identity: Identity, context: HandlerContext, request: messaging.Settle | messaging.Transaction
) -> None:
    for queue in {settlement.queue for settlement in request.settlements}:
        authorization.require_consumer(identity, context, queue)


def _check_id_map(identity: Identity, context: HandlerContext, request: messaging.LookUpId | messaging.MapId) -> None:
    authorization.resolve_system(identity, request.system)


#: The check of each request that uses queues. None means that its handler checks it, by the session's token.
_CHECKS: Final[dict[type[Request[Any]], Callable[[Identity, HandlerContext, Any], None] | None]] = {
    messaging.Upload: None,
    messaging.Put: None,
    messaging.Get: _check_get,
    messaging.GetAnswer: _check_get_answer,
    messaging.ReadBody: _check_lease_queue,
    messaging.Extend: _check_lease_queue,
    messaging.Settle: _check_settlements,
    messaging.Transaction: _check_settlements,
    messaging.LookUpId: _check_id_map,
    messaging.MapId: _check_id_map,
    objects.DeclareQueue: None,
    objects.DeleteQueue: None,
    objects.PurgeQueue: None,
    objects.DeclareExchange: None,
    objects.DeleteExchange: None,
    objects.Bind: None,
    objects.Unbind: None,
    objects.Subscribe: None,
    objects.FindSubscription: None,
}
