"""The endpoints for traces, the id map and the client's own token."""

import msgspec

from qmgr.api.operating import Trace
from qmgr.api.reports import TraceInfo
from qmgr.api.tokens import TokenInfo
from qmgr.errors import NotFound
from qmgr.protocols.http.endpoint import NoParams
from qmgr.protocols.http.request_context import RequestContext
from qmgr.protocols.http.schemas import Label
from qmgr.server import authorization
from qmgr_channels.envelope import Name


class ExternalIdParams(msgspec.Struct):
    system: Name
    kind: Label
    external: Label


class LocalId(msgspec.Struct, forbid_unknown_fields=True):
    local: Label


async def get_own_token(context: RequestContext, params: NoParams) -> TokenInfo:
    """Return the description of the token that the request was made with."""
    return context.identity.token


async def trace_message(context: RequestContext, request: Trace) -> list[TraceInfo]:
    """Return the traces of a message id or dedupe key that the token may see."""
    return await authorization.fetch_visible_traces(context.identity, context.handler_context, request, context.call)


async def get_local_id(context: RequestContext, params: ExternalIdParams) -> LocalId:
    """Return the system's own id for an external id, or raise `NotFound`."""
    system = authorization.resolve_system(context.identity, params.system)
    local_id = await context.client.local_id(system, params.kind, params.external)
    if local_id is None:
        raise NotFound(f"{params.system} has recorded no id for the {params.kind!r} {params.external!r}.")
    return LocalId(local_id)


async def set_local_id(context: RequestContext, params: ExternalIdParams, body: LocalId | None = None) -> None:
    """Record the system's own id for an external id, or delete the mapping if there is no `body`."""
    system = authorization.resolve_system(context.identity, params.system)
    await context.client.map_id(system, params.kind, params.external, body.local if body else None)
