"""The endpoints that lease messages. Messages that the client cannot have received are released at once."""

from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta

from qmgr.api.limits import DEFAULT_LEASE, MAX_INLINE
from qmgr.api.messaging import Delivery, Get, Lease, Settle
from qmgr.broker.session import Call
from qmgr.client.message import Message, build_releases
from qmgr.protocols.http import limits, receipt_handles, schemas
from qmgr.protocols.http.message_fields import build_message_headers
from qmgr.protocols.http.request_context import RequestContext
from qmgr.protocols.http.response import BINARY_MEDIA_TYPE, Response
from qmgr.protocols.http.schemas import DeliveredMessage, DeliveredMessages
from qmgr.server import authorization
from qmgr_channels.envelope import Name


class GetRawParams(msgspec.Struct):
    queue: Name
    wait: Annotated[float, Meta(ge=0, le=limits.MAX_WAIT)] = 0.0
    lease: Lease = DEFAULT_LEASE
    #: Lease only messages that match this condition, in JMS selector syntax.
    selector: str | None = None


class GetParams(GetRawParams):
    max_count: Annotated[int, Meta(ge=1, le=limits.MAX_BATCH_SIZE)] = 1
    #: Return every body as `body_base64`.
    base64: bool = False


async def get_messages(context: RequestContext, params: GetParams) -> Response:
    """Lease up to `params.max_count` messages, and return them as JSON."""
    deliveries = await _lease_messages(context, params, params.max_count)
    with _release_on_error(context, deliveries):
        await context.scheduler.acquire_time_slice()
        is_streamed = any(delivery.envelope.large_size > MAX_INLINE for delivery in deliveries)
        messages = await context.client.decode_deliveries(deliveries, stream=is_streamed)
        body: bytes | BinaryIO
        if is_streamed:
            body = await context.create_spool_file()
            await _write_json(context, messages, body, params.base64)
        else:
            body = msgspec.json.encode(
                DeliveredMessages([_to_delivered_message(message, message.body, params.base64) for message in messages])
            )
    return Response(body, on_send_failure=partial(_release_deliveries, context, deliveries))


async def get_raw_message(context: RequestContext, params: GetRawParams) -> Response:
    """Lease one message, and return its body with its other fields in headers. Return status 204 if there is none."""
    deliveries = await _lease_messages(context, params, 1)
    if not deliveries:
        return Response(status=204)
    with _release_on_error(context, deliveries):
        (message,) = await context.client.decode_deliveries(deliveries, stream=True)
        body: bytes | BinaryIO
        if deliveries[0].envelope.large_size:
            body = await context.create_spool_file()
            await context.client.read_body(message, body.write)
        else:
            body = message.body
        headers = build_message_headers(message)
    return Response(
        body, BINARY_MEDIA_TYPE, headers=headers, on_send_failure=partial(_release_deliveries, context, deliveries)
    )


async def _lease_messages(context: RequestContext, params: GetRawParams, count: int) -> list[Delivery]:
    authorization.require_get(context.identity, context.handler_context, params.queue)
    request = Get(params.queue, count, params.wait, params.lease, accepts_mixed=True, selector=params.selector)
    return await context.connection.run_while_connected(partial(context.client.call, request))


@contextmanager
def _release_on_error(context: RequestContext, deliveries: list[Delivery]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _release_deliveries(context, deliveries)
        raise


def _release_deliveries(context: RequestContext, deliveries: list[Delivery]) -> None:
    """Release `deliveries` without counting an attempt. It does not await, so a cancelled task can call it."""
    if deliveries:
        call = Call(context.identity.session, lambda reply: None)
        request = Settle(build_releases(deliveries))
        context.runtime.driver.submit_input(lambda: context.broker.handle_request(request, call))


def _to_delivered_message(message: Message, body: bytes, base64: bool) -> DeliveredMessage:
    delivered_message = schemas.describe_message(message, receipt_handles.encode_receipt(message))
    delivered_message.body, delivered_message.body_base64 = (None, body) if base64 else schemas.split_body_fields(body)
    return delivered_message


async def _write_json(context: RequestContext, messages: list[Message], file: BinaryIO, base64: bool) -> None:
    """Write the JSON of `DeliveredMessages` to `file`, without holding a whole large body in memory."""
    body_buffer = bytearray()

    def write_base64(chunk: bytes | memoryview) -> None:
        body_buffer.extend(chunk)
        aligned_size = len(body_buffer) - len(body_buffer) % 3
        file.write(b64encode(body_buffer[:aligned_size]))
        del body_buffer[:aligned_size]

    file.write(b'{"messages":[')
    for index, message in enumerate(messages):
        file.write(b"," if index else b"")
        if message.size > MAX_INLINE:
            file.write(msgspec.json.encode(_to_delivered_message(message, b"", base64=True)).removesuffix(b'"}'))
            await context.client.read_body(message, write_base64)
            file.write(b64encode(body_buffer) + b'"}')
        else:
            await context.client.read_body(message, body_buffer.extend)
            file.write(msgspec.json.encode(_to_delivered_message(message, bytes(body_buffer), base64)))
        body_buffer.clear()
    file.write(b"]}")
