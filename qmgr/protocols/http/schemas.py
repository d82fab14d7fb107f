"""The JSON representations of messages in requests and responses."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Final

import msgspec
from msgspec import UNSET, Meta, UnsetType

from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_LABEL
from qmgr.api.properties import NO_PROPERTIES, Properties
from qmgr.api.request import Seconds
from qmgr.client.message import Message
from qmgr.client.prepared import Outgoing
from qmgr.errors import BadRequest
from qmgr.protocols.http.limits import MAX_BATCH_SIZE

Label = Annotated[str, Meta(min_length=1, max_length=MAX_LABEL)]
#: An RFC 3339 time with its offset from UTC.
Timestamp = Annotated[datetime, Meta(tz=True)]
Base64Text = Annotated[str, Meta(extra_json_schema={"contentEncoding": "base64"})]
#: Removes ASCII whitespace, and replaces the URL-safe alphabet's two characters.
_BASE64_NORMALIZATION: Final = str.maketrans("-_", "+/", " \t\r\n")


class NewMessage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A message to store. It has either `body`, which is stored as UTF-8, or `body_base64`."""

    body: str | None = None
    body_base64: Base64Text | None = None
    headers: dict[str, Any] | None = None
    properties: Properties | None = None
    key: Label | None = None
    dedupe_key: Label | None = None
    correlation_id: Label | None = None
    reply_to: Label | None = None
    delay: Seconds | None = None
    deliver_at: Timestamp | None = None

    def to_outgoing(self) -> Outgoing:
        """Convert to the client's type. Raise `BadRequest` unless exactly one of the two body fields is set."""
        if (self.body is None) == (self.body_base64 is None):
            raise BadRequest("Each message must have exactly one of `body` and `body_base64`.")
        fields: Any = {name: value for name in _FIELD_NAMES if (value := getattr(self, name)) is not None}
        return Outgoing(_decode_base64(self.body_base64) if self.body_base64 else (self.body or "").encode(), fields)


def _decode_base64(text: str) -> bytes:
    """Decode `text`, which may have line breaks, use the URL-safe alphabet, or omit its padding."""
    with suppress(msgspec.ValidationError, UnicodeError):
        return msgspec.convert(text, bytes)
    if text.isascii():
        normalized_text = text.translate(_BASE64_NORMALIZATION)
        with suppress(msgspec.ValidationError):
            return msgspec.convert(normalized_text + "=" * (-len(normalized_text) % 4), bytes)
    raise BadRequest(f"`body_base64` is not valid base64. It starts with {text[:20]!a}.")


_FIELD_NAMES: Final = tuple(name for name in NewMessage.__struct_fields__ if name in Fields.__annotations__)


class NewMessages(msgspec.Struct, forbid_unknown_fields=True):
    """A batch of messages, which is stored atomically."""

    messages: Annotated[list[NewMessage], Meta(max_length=MAX_BATCH_SIZE)]


class MessageId(msgspec.Struct):
    """The id of a stored message.

    A put or publish sets `duplicate`. If it is true, the dedupe key was known, nothing was stored, and `id` is that of
    the first message. A publish sets `copies`, the number of destinations that its routes select.
    """

    id: str
    duplicate: bool | UnsetType = UNSET
    copies: int | UnsetType = UNSET


class MessageIds(msgspec.Struct):
    """The ids of a batch.

    A put or publish sets `duplicate` for each of `ids`. A publish sets `copies`, which applies to each message.
    """

    ids: list[str]
    duplicate: list[bool] | UnsetType = UNSET
    copies: int | UnsetType = UNSET


class DeliveredMessage(msgspec.Struct, omit_defaults=True, gc=False):
    """A message has `body` if its body is UTF-8, and otherwise `body_base64`. Unset fields are omitted."""

    id: str
    size: int
    priority: int
    attempt: int
    replayed: bool
    origin: str
    headers: dict[str, Any]
    message_class: str | None = msgspec.field(name="class", default=None)
    source: str | None = None
    key: str | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    reason: str | None = None
    receipt: str | None = None
    dedupe_key: str | None = None
    properties: Properties | None = None
    body: str | None = None
    body_base64: bytes | None = None


class DeliveredMessages(msgspec.Struct):
    """The messages that a get leased."""

    messages: list[DeliveredMessage]


def describe_message(message: Message, receipt: str | None) -> DeliveredMessage:
    """Return the JSON representation of `message`, without its body."""
    return DeliveredMessage(
        id=message.id,
        size=message.size,
        priority=message.priority,
        attempt=message.attempt,
        replayed=message.replayed,
        origin=message.origin,
        headers=message.headers,
        message_class=message.message_class,
        source=message.source,
        key=message.key,
        correlation_id=message.correlation_id,
        reply_to=message.reply_to,
        reason=message.reason,
        receipt=receipt,
        dedupe_key=message.dedupe_key,
        properties=None if message.properties == NO_PROPERTIES else message.properties,
    )


def split_body_fields(body: bytes) -> tuple[str | None, bytes | None]:
    """Return the values of the fields `body` and `body_base64`: the first if `body` is UTF-8, and else the second."""
    try:
        return body.decode(), None
    except UnicodeError:
        return None, body
