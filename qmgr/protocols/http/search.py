"""The endpoints that search queues and history, and that resend messages."""

from typing import Any, Final

import msgspec
from msgspec.structs import asdict

from qmgr.api.search import ResendMessages, ResendPage, SearchFleet, SearchMessages, SearchPage
from qmgr.protocols.http import admin
from qmgr.protocols.http.endpoint import Endpoint, NoParams
from qmgr.protocols.http.request_context import RequestContext

#: `SearchPage`, with its messages in the form of a listing.
SearchResult: Final[Any] = msgspec.defstruct(
    "SearchResult",
    [
        (field.name, admin.StoredCopies if field.name == "messages" else field.type)
        for field in msgspec.structs.fields(SearchPage)
    ],
)


async def search_messages(context: RequestContext, request: SearchMessages) -> object:
    """Return the matches in one part of a search."""
    page = await context.call(request)
    return SearchResult(**asdict(page) | {"messages": list(map(admin.to_stored_message, page.messages))})


async def resend_messages(context: RequestContext, params: NoParams, request: ResendMessages) -> ResendPage:
    """Run one part of a resend."""
    return await context.call(request)


ENDPOINTS: Final = [
    Endpoint(
        "GET",
        "/v1/search",
        "Search a node's queues and history",
        "read",
        search_messages,
        SearchMessages,
        reply=SearchResult,
        is_forwardable=True,
    ),
    Endpoint("GET", "/v1/nodes/search", "Search every node", "read", search_messages, SearchFleet, reply=SearchResult),
    Endpoint(
        "POST",
        "/v1/resend",
        "Copy stored messages to a queue, under new ids",
        "operate",
        resend_messages,
        body=ResendMessages,
        reply=ResendPage,
        is_forwardable=True,
    ),
]
