"""Decides what an authenticated client may do, for every protocol.

A token's scope decides which kinds of request it may make. A system's token is further limited to that system's inbox
and outbox, the plain queues that were granted to it, and its declared objects (see `qmgr.broker.objects.access`).
Aliases are resolved before each check, so an alias grants no access of its own.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final, Literal

from msgspec.structs import replace

from qmgr.api.address import Address
from qmgr.api.operating import Trace
from qmgr.api.reports import TraceInfo
from qmgr.api.tokens import Scope, TokenInfo
from qmgr.broker.context import HandlerContext
from qmgr.config import names
from qmgr.errors import BadRequest, Forbidden, NotFound
from qmgr.handlers.gets import resolve_local_queue
from qmgr.server.authentication import Identity

#: A value of `Request.access`, or "any" for an operation that is open to every token.
AccessLevel = Literal["use", "read", "operate", "any"]

ALLOWED_SCOPES: Final[dict[AccessLevel, frozenset[Scope]]] = {
    "use": frozenset({Scope.SYSTEM, Scope.OPERATE}),
    "read": frozenset({Scope.READ, Scope.OPERATE}),
    "operate": frozenset({Scope.OPERATE}),
    "any": frozenset(Scope),
}


def require_access(identity: Identity, access: AccessLevel) -> None:
    """Raise `Forbidden` unless the token's scope allows `access`. The other checks assume that this one has passed."""
    token = identity.token
    if token.scope not in ALLOWED_SCOPES[access]:
        required_scopes = " or ".join(sorted(ALLOWED_SCOPES[access]))
        raise Forbidden(f"The token {token.name} has the scope {token.scope}, and this requires {required_scopes}.")


def require_forwarding(identity: Identity) -> None:
    """Raise `Forbidden` unless the token's requests may be forwarded to another node."""
    token = identity.token
    if token.system is not None:
        raise Forbidden(f"The token {token.name} belongs to {token.system}, so it is valid only on its own node.")


def resolve_system(identity: Identity, requested_system: str | None) -> str:
    """Return the system on whose behalf a request is made.

    A system's token acts as that system, and raises `Forbidden` for any other `requested_system`. Any other token acts
    as `requested_system`, and raises `BadRequest` without one.
    """
    token = identity.token
    requested_system = requested_system and names.normalize_nfc(requested_system)
    if token.system is None:
        if not requested_system:
            raise BadRequest(f"The token {token.name} belongs to no system. Name one with the parameter `source`.")
        return requested_system
    if requested_system not in (None, token.system):
        raise Forbidden(f"The token {token.name} belongs to {token.system}, and cannot act as another system.")
    return token.system


def require_put(identity: Identity, context: HandlerContext, queue: str) -> None:
    """Raise `Forbidden` unless the token may put to `queue`, which may be an alias or a remote address."""
    if identity.token.system is not None:
        context.objects.access.require_put(identity.token, context.queues.resolve_target(queue))


def require_get(identity: Identity, context: HandlerContext, queue: str) -> None:
    """Raise `Forbidden` unless the token may get from `queue`, which may be an alias."""
    if identity.token.system is not None:
        require_consumer(identity, context, resolve_local_queue(context, queue, identity.session).name)


def require_consumer(identity: Identity, context: HandlerContext, queue: str) -> None:
    """Raise `Forbidden` unless the token may lease and settle messages in `queue`, a resolved local queue name."""
    context.objects.access.require_get(identity.token, Address(queue, context.name))


def require_reply(identity: Identity, queue: str, source: str | None) -> None:
    """Raise `Forbidden` unless the token may reply to a message that `source` published and that was leased in `queue`.

    The reply is published as the system whose inbox is `queue`.
    """
    if source is not None:
        resolve_system(identity, queue)


async def fetch_visible_traces(
    identity: Identity,
    context: HandlerContext,
    request: Trace,
    call: Callable[[Trace], Awaitable[list[TraceInfo]]],
) -> list[TraceInfo]:
    """Run `request` through `call`, and return the traces that the token may see, or raise `NotFound`.

    A system sees every copy of what it published. Of other messages, it sees only its own copy, and the copies in the
    queues that were granted to its token. It sees no audit records.
    """
    if identity.token.system is None:
        return await call(request)
    traces: list[TraceInfo] = []
    with suppress(NotFound):
        traces = await call(request)
    return select_visible_traces(identity, context, traces)


def select_visible_traces(identity: Identity, context: HandlerContext, traces: list[TraceInfo]) -> list[TraceInfo]:
    """Return those of `traces` that a system's token may see, or raise `NotFound`. See `fetch_visible_traces`."""
    visible_traces = _filter_traces(identity, context, traces)
    if not visible_traces:
        # Hidden and unknown messages get the same error, so that a system cannot learn which dedupe keys others use.
        system = identity.token.system
        raise NotFound(f"{context.name} has no record of a message of {system} with that id or dedupe key.")
    return visible_traces


def _filter_traces(identity: Identity, context: HandlerContext, traces: list[TraceInfo]) -> list[TraceInfo]:
    token = identity.token
    visible_traces = []
    for trace in traces:
        if trace.source == token.system:
            visible_traces.append(replace(trace, audit=[]))
            continue
        copies = [
            copy
            for copy in trace.copies
            if copy.destination == token.system
            or (
                not trace.source and _may_trace(token, context, Address(copy.destination.rpartition("@")[0], copy.node))
            )
        ]
        if copies:
            visible_traces.append(replace(trace, copies=copies, published=[], audit=[]))
    return visible_traces


def _may_trace(token: TokenInfo, context: HandlerContext, address: Address) -> bool:
    access = context.objects.access
    # Every token may put to a queue with a generated name, so only its consumers may trace its messages.
    is_declared = address.node == context.name and address.queue in context.queues.declared_names
    return access.may_get(token, address) or (not is_declared and access.may_put(token, address))
