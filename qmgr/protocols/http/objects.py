"""The endpoints that list and delete the declared queues, exchanges and bindings."""

from typing import Final

import msgspec

from qmgr.api.objects import (
    BindingInfo,
    DeclaredQueueInfo,
    ExchangeInfo,
    ListObjects,
    RemoveBindings,
    RemoveExchange,
    RemoveQueue,
)
from qmgr.protocols.http.endpoint import Endpoint, make_endpoint
from qmgr.protocols.http.request_context import RequestContext
from qmgr_channels.envelope import Name


class PatternParams(msgspec.Struct):
    #: A name or a glob. A binding matches by its source or its destination.
    pattern: Name = "*"


async def list_declared_queues(context: RequestContext, params: PatternParams) -> list[DeclaredQueueInfo]:
    """Return the matching declared queues, which include the subscriptions."""
    return (await context.call(ListObjects(params.pattern, "queue"))).queues


async def list_exchanges(context: RequestContext, params: PatternParams) -> list[ExchangeInfo]:
    """Return the matching exchanges."""
    return (await context.call(ListObjects(params.pattern, "exchange"))).exchanges


async def list_bindings(context: RequestContext, params: PatternParams) -> list[BindingInfo]:
    """Return the matching bindings."""
    return (await context.call(ListObjects(params.pattern, "binding"))).bindings


ENDPOINTS: Final = [
    *(
        Endpoint("GET", path, summary, "read", handler, PatternParams, reply=reply, is_forwardable=True)
        for path, summary, handler, reply in (
            ("/v1/declared-queues", "List declared queues", list_declared_queues, list[DeclaredQueueInfo]),
            ("/v1/exchanges", "List exchanges", list_exchanges, list[ExchangeInfo]),
            ("/v1/bindings", "List bindings", list_bindings, list[BindingInfo]),
        )
    ),
    make_endpoint("DELETE", "/v1/declared-queues/{name}", "Delete a declared queue", RemoveQueue),
    make_endpoint("DELETE", "/v1/exchanges/{name}", "Delete a declared exchange", RemoveExchange),
    make_endpoint("DELETE", "/v1/bindings/{source}/{destination}", "Delete bindings", RemoveBindings),
]
