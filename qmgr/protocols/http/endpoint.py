"""The types of the rows in `routes`. Routing, authorization, validation and the OpenAPI document derive from them."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from mimetypes import guess_type
from pathlib import Path
from typing import Any, Final

import msgspec
import trio

from qmgr.api.request import Request, get_reply_type
from qmgr.protocols.http.request_context import RequestContext
from qmgr.protocols.http.response import JSON_MEDIA_TYPE, Response
from qmgr.server.authorization import AccessLevel

_CONTENT_SECURITY_POLICY: Final = "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"


class NoParams(msgspec.Struct):
    """The parameters of an endpoint that takes none."""


@dataclass(frozen=True, eq=False)
class Endpoint:
    """One method and path, with its handler and the types of its parameters, body and reply."""

    method: str
    #: Each `{name}` matches one path segment, and is a field of `params`.
    path: str
    summary: str
    #: The access that the token must have, or None if no token is required.
    access: AccessLevel | None
    #: Called with the context, the parameters and, if `body` is JSON, the body. Returns a `reply` or a `Response`.
    handler: Callable[..., Awaitable[Any]]
    #: Its fields come from the path and the query.
    params: type[msgspec.Struct] = NoParams
    #: The type of the request's JSON body, or `bytes` for a raw body, which the handler reads.
    body: Any = None
    #: The type of the response's JSON body, or `bytes`. None means status 204.
    reply: Any = None
    media_type: str = JSON_MEDIA_TYPE
    #: The request headers that the handler reads, with their descriptions.
    headers: Mapping[str, str] = field(default_factory=dict)
    #: Whether the handler uses only `RequestContext.call`, so that its request can be forwarded to another node.
    is_forwardable: bool = False
    #: Whether the OpenAPI document lists the endpoint.
    is_documented: bool = True


@dataclass(frozen=True)
class Forwarder:
    """A query parameter of every forwardable endpoint, which sends the endpoint's request to another node."""

    name: str
    description: str
    #: Called with the context, the parameter's value and the request. Returns the reply.
    call: Callable[[RequestContext, str, Request[Any]], Awaitable[Any]]


def make_endpoint(method: str, path: str, summary: str, request: type[Request[Any]]) -> Endpoint:
    """Return an endpoint that sends one `request` to the broker, with its fields from the path and the query."""
    return Endpoint(
        method,
        path,
        summary,
        access=request.access,
        handler=RequestContext.call,
        params=request,
        reply=get_reply_type(request),
        is_forwardable=True,
    )


def make_static_endpoint(path: str, file: Path) -> Endpoint:
    """Return an endpoint that serves `file` with no token. Its policy forbids other origins and inline code."""
    media_type = guess_type(file)[0] or "application/octet-stream"
    content_type = f"{media_type}; charset=utf-8" if media_type.startswith("text/") else media_type

    async def serve_file(context: RequestContext, params: NoParams) -> Response:
        content = await trio.Path(file).read_bytes()
        return Response(content, content_type, headers=[("Content-Security-Policy", _CONTENT_SECURITY_POLICY)])

    return Endpoint("GET", path, summary=file.name, access=None, handler=serve_file, is_documented=False)
