"""Finds a request's endpoint, authorizes the request, and converts the handler's result or error to a response."""

import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

import h11
import trio

from qmgr.errors import BadRequest, NoSpace, NotFound, QmgrError, Unauthorized
from qmgr.protocols.http import parameters, routes
from qmgr.protocols.http.connection import ClientDisconnected, Connection
from qmgr.protocols.http.deadline import DEADLINE_HEADER, check_deadline
from qmgr.protocols.http.endpoint import Endpoint
from qmgr.protocols.http.request_context import RequestContext, decode_json
from qmgr.protocols.http.response import Response, build_json_response, build_problem_response
from qmgr.protocols.http.scheduler import RequestScheduler
from qmgr.protocols.http.token_quotas import TokenQuotas
from qmgr.server import authorization
from qmgr.server.authentication import TokenService
from qmgr.server.runtime import Runtime


class _PathNode:
    """A node of the path trie. A literal segment takes precedence over a parameter, whose key is None."""

    def __init__(self) -> None:
        self.children: dict[str | None, _PathNode] = {}
        #: By method: the endpoint, and the index of each of its parameters among the path segments.
        self.endpoints: dict[str, tuple[Endpoint, dict[str, int]]] = {}

    def add_endpoint(self, endpoint: Endpoint) -> None:
        node = self
        parameter_indexes = {}
        for index, segment in enumerate(endpoint.path.split("/")):
            is_parameter = segment.startswith("{")
            if is_parameter:
                parameter_indexes[segment[1:-1]] = index
            node = node.children.setdefault(None if is_parameter else segment, _PathNode())
        for method in ("GET", "HEAD") if endpoint.method == "GET" else (endpoint.method,):
            node.endpoints[method] = endpoint, parameter_indexes

    def find_endpoints(self, segments: list[str]) -> dict[str, tuple[Endpoint, dict[str, int]]]:
        node = self
        for segment in segments:
            child = node.children.get(segment) or (node.children.get(None) if segment else None)
            if child is None:
                return {}
            node = child
        return node.endpoints


class Router:
    """Dispatches the requests of one HTTP server to the endpoints in `routes`."""

    def __init__(self, runtime: Runtime, tokens: TokenService) -> None:
        self._runtime = runtime
        self._tokens = tokens
        self._quotas = TokenQuotas(runtime.quota_monitor)
        self._scheduler = RequestScheduler(runtime.nursery)
        self._root = _PathNode()
        for endpoint in routes.build_endpoints():
            self._root.add_endpoint(endpoint)

    async def handle_request(self, connection: Connection, request: h11.Request, cleanup: ExitStack) -> Response:
        """Return the response to `request`. Unwind `cleanup` once it has been sent.

        Only errors that end the connection are raised. Every other error becomes a problem document.
        """
        broker = self._runtime.broker
        headers: dict[bytes, bytes] = {}
        for raw_name, value in request.headers.raw_items():
            name = raw_name.lower()
            headers[name] = headers[name] + b", " + value if name in headers else value
        context = RequestContext(self._runtime, connection, headers, cleanup, self._quotas, self._scheduler)
        try:
            return await self._dispatch_request(context, request)
        except QmgrError as error:
            return build_problem_response(error)
        except (trio.BrokenResourceError, h11.RemoteProtocolError, ClientDisconnected):
            raise
        except OSError as error:
            return build_problem_response(
                NoSpace(f"{broker.name} cannot write the body to its disk: {error.strerror}.")
            )
        except Exception as error:
            broker.log.log_rate_limited("http request failed", type(error).__name__, logging.CRITICAL)
            return build_problem_response(QmgrError(f"{broker.name} had an internal error. See its log."))

    async def _dispatch_request(self, context: RequestContext, request: h11.Request) -> Response:
        if b"transfer-encoding" in context.headers and b"content-length" in context.headers:
            # A reverse proxy might use the other header to find the body's end, so the connection must be closed.
            raise h11.RemoteProtocolError("both Transfer-Encoding and Content-Length")
        segments, query = parameters.split_target(request.target)
        endpoints_by_method = self._root.find_endpoints(segments)
        if not endpoints_by_method:
            raise NotFound("There is no endpoint at this path. /openapi.json lists the endpoints.")
        endpoint_match = endpoints_by_method.get(request.method.decode())
        if endpoint_match is None:
            allowed_methods = ", ".join(endpoints_by_method)
            return build_problem_response(
                BadRequest(f"This path allows only {allowed_methods}."), 405, [("Allow", allowed_methods)]
            )
        endpoint, parameter_indexes = endpoint_match
        if endpoint.access is None:
            query = {}
        else:
            self._authorize_request(context, endpoint.access)
        for forwarder in routes.FORWARDERS if endpoint.is_forwardable else ():
            values = query.pop(forwarder.name, None)
            if values:
                context.forwarder = partial(
                    forwarder.call, context, parameters.get_single_value(forwarder.name, values)
                )
        params = parameters.parse_params(
            endpoint.params, {name: segments[index] for name, index in parameter_indexes.items()}, query
        )
        with self._track_long_poll(context, params):
            body_arguments = await _read_json_body(context, endpoint)
            if DEADLINE_HEADER in context.headers:
                broker = context.broker
                check_deadline(context.headers[DEADLINE_HEADER], broker.environment.read_wall_time(), broker.name)
            result = await endpoint.handler(context, params, *body_arguments)
        return result if isinstance(result, Response) else build_json_response(result)

    def _track_long_poll(self, context: RequestContext, params: object) -> AbstractContextManager[None]:
        """Charge a get with `wait`, or a request with `timeout`, as a long poll that a revocation cancels."""
        if context.optional_identity is None or not (getattr(params, "wait", 0) or getattr(params, "timeout", 0)):
            return nullcontext()
        self._quotas.acquire_permit(self._quotas.long_polls, context.identity, context.cleanup)
        return context.identity.cancel_on_revocation()

    def _authorize_request(self, context: RequestContext, access: authorization.AccessLevel) -> None:
        identity = self._tokens.authenticate(_parse_bearer_secret(context.headers.get(b"authorization", b"")))
        context.optional_identity = identity
        self._quotas.acquire_permit(self._quotas.requests, identity, context.cleanup)
        context.connection.on_authenticated(identity)
        authorization.require_access(identity, access)


def _parse_bearer_secret(header: bytes) -> bytes:
    scheme, _, secret = header.partition(b" ")
    if scheme.lower() != b"bearer":
        raise Unauthorized("Send the header `Authorization: Bearer TOKEN`. Create a token with: qmgr token create")
    return secret.strip()


async def _read_json_body(context: RequestContext, endpoint: Endpoint) -> list[object]:
    """Return the handler's extra arguments: the decoded body if the endpoint takes JSON, and otherwise none."""
    if context.headers.get(b"content-encoding", b"identity").lower() != b"identity":
        raise BadRequest("The header Content-Encoding is not supported. Send the body uncompressed.")
    if endpoint.body is bytes or endpoint.access is None:
        return []
    data = await context.read_body()
    if endpoint.body is not None:
        return [decode_json(data, endpoint.body, "The JSON body")]
    if data.strip() not in (b"", b"{}"):
        raise BadRequest("This endpoint takes no body. Pass its parameters in the query.")
    return []
