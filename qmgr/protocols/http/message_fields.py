"""A raw message's fields in response headers, and the endpoint that returns those that do not fit there."""

import json
from typing import Any, Final
from urllib.parse import quote

import msgspec

from qmgr.api import headers
from qmgr.api.operating import ShowMessage
from qmgr.api.properties import NO_PROPERTIES, Properties
from qmgr.client.message import Message
from qmgr.errors import NotFound
from qmgr.handlers.gets import resolve_local_queue
from qmgr.protocols.http import receipt_handles, schemas
from qmgr.protocols.http.endpoint import Endpoint
from qmgr.protocols.http.request_context import RequestContext
from qmgr.server import authorization
from qmgr_channels.envelope import Name

#: nginx by default fails a response whose headers exceed 4 KiB. This leaves space for the standard ones.
MAX_MESSAGE_HEADER_BYTES: Final = 3584
_PATH: Final = "/v1/queues/{queue}/messages/{id}/fields"


class FieldsParams(msgspec.Struct):
    queue: Name
    id: Name


class MessageFields(msgspec.Struct, omit_defaults=True):
    """The fields of a message that `Qmgr-Message` may omit for their size. Unset fields are omitted."""

    headers: dict[str, Any]
    properties: Properties | None = None
    key: str | None = None
    dedupe_key: str | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    reason: str | None = None


def build_message_headers(message: Message) -> list[tuple[str, str]]:
    """Return the response headers that describe `message`, in at most `MAX_MESSAGE_HEADER_BYTES`.

    The largest fields are omitted until the rest fit. Two further headers then name them, and their path.
    """
    fields = json.loads(msgspec.json.encode(schemas.describe_message(message, None)))
    identity_headers = [("Qmgr-Id", message.id), ("Qmgr-Receipt", receipt_handles.encode_receipt(message))]
    omitted_names: list[str] = []
    while True:
        # Only ASCII is safe in a header, and msgspec writes UTF-8.
        response_headers = [*identity_headers, ("Qmgr-Message", json.dumps(fields))]
        if omitted_names:
            path = _PATH.format(queue=quote(message.queue, safe=""), id=message.id)
            response_headers += ("Qmgr-Omitted", ", ".join(omitted_names)), ("Qmgr-Fields", path)
        size_bytes = sum(len(name) + len(value) + len(": \r\n") for name, value in response_headers)
        candidates = [name for name in MessageFields.__struct_fields__ if name in fields]
        if size_bytes <= MAX_MESSAGE_HEADER_BYTES or not candidates:
            return response_headers
        omitted_names.append(max(candidates, key=lambda name: len(json.dumps(fields[name]))))
        del fields[omitted_names[-1]]


async def get_message_fields(context: RequestContext, params: FieldsParams) -> MessageFields:
    """Return the fields of a message that is still in the queue. The token must be allowed to get from that queue."""
    authorization.require_get(context.identity, context.handler_context, params.queue)
    queue_name = resolve_local_queue(context.handler_context, params.queue, context.identity.session).name
    for copy in await context.client.call(ShowMessage(params.id, body_bytes=0)):
        if copy.queue == queue_name:
            return MessageFields(
                headers=headers.decode(copy.packed_headers),
                properties=None if copy.properties == NO_PROPERTIES else copy.properties,
                key=copy.key,
                dedupe_key=copy.dedupe_key,
                correlation_id=copy.correlation_id,
                reply_to=copy.reply_to,
                reason=copy.reason,
            )
    raise NotFound(f"The queue {params.queue} does not hold {params.id}. Read a message's fields before its ack.")


ENDPOINTS: Final = [
    Endpoint(
        "GET",
        _PATH,
        "Read the fields that a raw get omitted",
        "use",
        get_message_fields,
        FieldsParams,
        reply=MessageFields,
    )
]
