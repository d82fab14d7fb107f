"""The endpoints that put, publish and register messages, and those for requests and replies."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Final, cast

import msgspec
import trio
from msgspec import Meta

from qmgr.api.properties import Properties
from qmgr.api.request import Seconds
from qmgr.client.prepared import Outgoing, PreparedPut, prepare_file, prepare_messages
from qmgr.client.targets import Options, TargetOptions, build_queue_target, build_route_target
from qmgr.errors import BadRequest
from qmgr.protocols.http import limits, receipt_handles, schemas
from qmgr.protocols.http.request_context import RequestContext, decode_json
from qmgr.protocols.http.schemas import (
    DeliveredMessage,
    Label,
    MessageId,
    MessageIds,
    NewMessage,
    NewMessages,
    Timestamp,
)
from qmgr.server import authorization
from qmgr_channels.envelope import Name, Priority

IDEMPOTENCY_HEADER: Final = "Idempotency-Key"
HEADERS_HEADER: Final = "Qmgr-Headers"
PROPERTIES_HEADER: Final = "Qmgr-Properties"
#: A string of a structured field (RFC 8941), which here may also contain characters outside ASCII.
_QUOTED_STRING: Final = re.compile(r'"((?:[^"\\]|\\["\\])*)"')
#: The request headers that each kind of endpoint reads, with their descriptions for the OpenAPI document.
BATCH_HEADERS: Final = {
    IDEMPOTENCY_HEADER: "A message with no dedupe key gets this one, with `#` and its index after it."
}
REQUEST_HEADERS: Final = {
    HEADERS_HEADER: "The message's headers, as a JSON object.",
    PROPERTIES_HEADER: "The message's standard properties, as a JSON object.",
}
MESSAGE_HEADERS: Final = REQUEST_HEADERS | {
    IDEMPOTENCY_HEADER: "The dedupe key: a repeat stores nothing, and returns the first id."
}


class SendParams(msgspec.Struct, kw_only=True):
    """The options of a put, publish or registration. In a batch, they are the defaults for each message."""

    priority: Priority | None = None
    expiry: Seconds | None = None
    key: Label | None = None
    correlation_id: Label | None = None
    reply_to: Label | None = None
    delay: Seconds | None = None
    deliver_at: Timestamp | None = None

    def build_target(self, context: RequestContext, options: Options) -> TargetOptions:
        """Authorize the request, and return its target options."""
        raise NotImplementedError


class PutParams(SendParams):
    queue: Name

    def build_target(self, context: RequestContext, options: Options) -> TargetOptions:
        authorization.require_put(context.identity, context.handler_context, self.queue)
        return build_queue_target(self.queue, options)


class PublishParams(SendParams):
    message_class: Name = msgspec.field(name="class")
    source: Name | None = None
    recipient: tuple[Name, ...] = ()

    def build_target(self, context: RequestContext, options: Options) -> TargetOptions:
        source = authorization.resolve_system(context.identity, self.source)
        return build_route_target(self.message_class, source, self.recipient or None, options)


class RegisterParams(SendParams):
    type: Name
    source: Name | None = None


class RequestParams(msgspec.Struct):
    message_class: Name = msgspec.field(name="class")
    source: Name | None = None
    recipient: tuple[Name, ...] = ()
    timeout: Annotated[float, Meta(gt=0, le=limits.MAX_WAIT)] = 30.0
    priority: Priority | None = None
    key: Label | None = None


class ReplyParams(msgspec.Struct):
    message_class: Name = msgspec.field(name="class")
    receipt: str
    priority: Priority | None = None
    expiry: Seconds | None = None
    key: Label | None = None


async def store_message(context: RequestContext, params: SendParams) -> MessageId:
    """Put or publish the request's body as one message."""
    options = _parse_options(context, params)
    network = context.broker.network
    target = params.build_target(context, options)
    body = await context.read_message_body()
    authorize = partial(params.build_target, context, {})
    if isinstance(body, bytes):
        context.identity.require_unrevoked()
        if context.broker.network is not network:
            # The config was reloaded while the body arrived.
            authorize()
        message_id, is_duplicate, copy_count = await context.runtime.put_batcher.put_message(
            target, body, options, authorize
        )
        return MessageId(message_id, is_duplicate, msgspec.UNSET if copy_count is None else copy_count)
    max_size = context.broker.queues.config.max_message_size
    put = await trio.to_thread.run_sync(prepare_file, target, body, options, max_size)
    if context.broker.network is not network:
        authorize()
    message_ids = await _store_put(context, put)
    return MessageId(message_ids.ids[0], message_ids.duplicate == [True], message_ids.copies)


async def store_batch(context: RequestContext, params: SendParams, batch: NewMessages) -> MessageIds:
    """Put or publish the messages of `batch` atomically."""
    options, messages = _parse_batch(context, params, batch)
    target = params.build_target(context, options)
    return await _store_put(context, prepare_messages(target, messages, options, context.client.max_message_size))


async def register_object(context: RequestContext, params: RegisterParams) -> MessageId:
    """Register a change to the object whose reference is the request's body."""
    source = authorization.resolve_system(context.identity, params.source)
    options = _parse_options(context, params)
    reference = await context.read_body()
    return MessageId(await context.client.register(params.type, reference, source=source, **options))


async def register_objects(context: RequestContext, params: RegisterParams, batch: NewMessages) -> MessageIds:
    """Register a change to each object in `batch`."""
    source = authorization.resolve_system(context.identity, params.source)
    options, messages = _parse_batch(context, params, batch)
    return MessageIds(await context.client.register_many(params.type, messages, source=source, **options))


async def send_request(context: RequestContext, params: RequestParams) -> DeliveredMessage:
    """Publish the request's body, and return the reply that arrives within `params.timeout` seconds."""
    source = authorization.resolve_system(context.identity, params.source)
    options = _parse_options(context, params)
    if options.get("dedupe_key") is not None:
        raise BadRequest(f"A request takes no {IDEMPOTENCY_HEADER}: each one awaits its own reply.")
    body = await context.read_body()
    recipient = params.recipient or None
    send = partial(context.client.request, params.message_class, body, source=source, recipient=recipient, **options)
    reply_message = await context.connection.run_while_connected(partial(send, timeout=params.timeout))
    context.identity.require_unrevoked()
    delivered_message = schemas.describe_message(reply_message, None)
    delivered_message.body, delivered_message.body_base64 = schemas.split_body_fields(reply_message.body)
    return delivered_message


async def send_reply(context: RequestContext, params: ReplyParams) -> MessageId:
    """Publish the request's body as the reply to the message of `params.receipt`."""
    receipt = receipt_handles.decode_receipt(params.receipt)
    options = _parse_options(context, params)
    authorization.require_reply(context.identity, receipt.queue, receipt.source)
    body = await context.read_body()
    return MessageId(await context.client.reply(receipt.build_message_stub(), params.message_class, body, **options))


def apply_idempotency_key(context: RequestContext, messages: Sequence[NewMessage]) -> None:
    """Give each of `messages` that has no dedupe key the request's idempotency key, if it has one, and its index."""
    key = _read_idempotency_key(context)
    if key == "":
        raise BadRequest(f"The {IDEMPOTENCY_HEADER} is empty.")
    for index, message in enumerate(messages if key else ()):
        message.dedupe_key = message.dedupe_key or f"{key}#{index}"


def _read_idempotency_key(context: RequestContext) -> str | None:
    """Return the request's idempotency key. Its specification puts it in quotes, and many clients do not."""
    key = context.get_header(IDEMPOTENCY_HEADER)
    quoted_match = _QUOTED_STRING.fullmatch(key) if key else None
    return re.sub(r"\\(.)", r"\1", quoted_match[1]) if quoted_match else key


async def _store_put(context: RequestContext, put: PreparedPut) -> MessageIds:
    put_reply = await context.client.send_prepared(put)
    ids = put.get_message_ids(put_reply)
    is_duplicate = [final_id != own_id for final_id, own_id in zip(ids, put.get_message_ids(), strict=True)]
    is_publish = put.request.target is not None and not put.request.target.queue
    return MessageIds(ids, is_duplicate, put_reply.copies if is_publish else msgspec.UNSET)


def _parse_options(context: RequestContext, params: msgspec.Struct) -> Options:
    options = {
        name: value for name in SendParams.__struct_fields__ if (value := getattr(params, name, None)) is not None
    }
    key = _read_idempotency_key(context)
    if key is not None:
        options["dedupe_key"] = key
    headers = context.get_header(HEADERS_HEADER)
    if headers is not None:
        options["headers"] = decode_json(headers.encode(), dict[str, Any], f"The header {HEADERS_HEADER}")
    properties = context.get_header(PROPERTIES_HEADER)
    if properties is not None:
        options["properties"] = decode_json(properties.encode(), Properties, f"The header {PROPERTIES_HEADER}")
    return cast(Options, options)


def _parse_batch(context: RequestContext, params: msgspec.Struct, batch: NewMessages) -> tuple[Options, list[Outgoing]]:
    options = _parse_options(context, params)
    options.pop("dedupe_key", None)
    apply_idempotency_key(context, batch.messages)
    return options, [message.to_outgoing() for message in batch.messages]
