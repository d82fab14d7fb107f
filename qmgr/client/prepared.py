"""Turns messages into a put of sealed batches. A sealed batch is resent unchanged, so the node detects a duplicate."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh3_128_hexdigest

from qmgr.api import ids
from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_BATCHED, MAX_INLINE
from qmgr.api.messaging import Accepted, Put, Target, Upload
from qmgr.api.request import Request
from qmgr.client.batch_builder import BatchBuilder, SealedBatch
from qmgr.client.targets import TargetOptions, validate_target
from qmgr.errors import BadRequest, TooLarge

Body = bytes | bytearray | memoryview


class BodyTooLarge(TooLarge):
    """A body exceeds the `max_message_size` that the node last reported. A reload may have raised that since."""


class Outgoing(NamedTuple):
    """A body with its own `fields`, for `put_many`, `publish_many` and `register_many`.

    `fields` is a dict with any of `headers`, `properties`, `key`, `dedupe_key`, `correlation_id`, `reply_to`, `delay`
    and `deliver_at`. They override the options of the call.
    """

    body: Body
    fields: Fields


def validate_body(body: object, limit: int) -> bytes:
    """Return `body` as bytes. Raises `BadRequest` for another type, and `TooLarge` above `limit` bytes."""
    if not isinstance(body, (bytes, bytearray, memoryview)):
        hint = " Encode it first." if isinstance(body, str) else ""
        raise BadRequest(f"The body must be bytes, not {type(body).__name__}.{hint}")
    data = bytes(body)
    _check_body_size(len(data), limit)
    return data


def compute_registration_key(object_type: str, reference: bytes) -> str:
    """Return the default ordering key of a registration, which keeps those of one object in order."""
    return xxh3_128_hexdigest(f"{object_type!r}".encode() + reference)


def snapshot_messages(messages: Iterable[Body | Outgoing]) -> Sequence[Body | Outgoing]:
    """Return `messages` as a sequence that can be iterated twice."""
    if isinstance(messages, (list, tuple)):
        return messages
    # An iterator may reuse one mutable buffer for all its bodies.
    return [message if type(message) is bytes else _copy_mutable_body(message) for message in messages]


def _copy_mutable_body(message: Body | Outgoing) -> Body | Outgoing:
    if isinstance(message, Outgoing):
        body = message.body
        return Outgoing(bytes(body) if isinstance(body, (bytearray, memoryview)) else body, message.fields.copy())
    return bytes(message) if isinstance(message, (bytearray, memoryview)) else message


def _check_body_size(size: int, limit: int) -> None:
    if size > limit:
        raise BodyTooLarge(f"The message has {size:,} bytes, and the node's max_message_size is {limit:,}.")


class PreparedPut:
    """A `Put` request, and any content that must be uploaded before it."""

    def __init__(
        self, target: Target | None, sealed_batches: list[SealedBatch], *, inline: int = MAX_INLINE + MAX_BATCHED
    ) -> None:
        """Content of up to `inline` bytes is sent in the put itself. Larger content is uploaded before it."""
        self.size = sum(sealed_batch.size for sealed_batch in sealed_batches)
        self._sealed_batches = sealed_batches
        self.has_uploads = self.size > inline
        #: Each `Feature` that the node must have.
        self.features = 0
        for sealed_batch in sealed_batches:
            self.features |= sealed_batch.features
            if not self.has_uploads:
                sealed_batch.batch.content = list(sealed_batch.iter_chunks())
        self.request = Put(target, [sealed_batch.batch for sealed_batch in sealed_batches])

    def use_uploads(self) -> None:
        """Upload the content before the put, however small it is. The put must not be mixed."""
        self.has_uploads = True
        for batch in self.request.batches:
            batch.content = []

    def iter_uploads(self) -> Iterator[Upload]:
        """Yield the `Upload` requests that must precede the put."""
        for sealed_batch in self._sealed_batches if self.has_uploads else ():
            offset = 0
            for chunk in sealed_batch.iter_chunks():
                yield Upload(sealed_batch.batch.id, offset, chunk)
                offset += len(chunk)

    def get_message_ids(self, put_reply: Accepted | None = None) -> list[str]:
        """Return the ids of the messages. With `put_reply`, a duplicate has the id of its original."""
        return build_message_ids([(batch.id, batch.count) for batch in self.request.batches], put_reply)


def build_message_ids(batches: list[tuple[bytes, int]], put_reply: Accepted | None) -> list[str]:
    """Return the message ids of `batches`, given as (id, count). A duplicate has the id of its original."""
    ids_by_batch = [
        list(map(ids.format_id_prefix(batch_id).__add__, ids.SUFFIXES[:count])) for batch_id, count in batches
    ]
    for duplicate in put_reply.duplicates if put_reply else ():
        ids_by_batch[duplicate.batch][duplicate.index] = duplicate.original
    return list(chain.from_iterable(ids_by_batch))


@dataclass(slots=True)
class PreparedRequest:
    """A request, with the puts that it contains, whose content may have to be uploaded first."""

    request: Request[Any]
    puts: list[PreparedPut] = field(default_factory=list)

    def iter_uploads(self) -> Iterator[Upload]:
        """Yield the `Upload` requests that must precede the request."""
        for put in self.puts:
            yield from put.iter_uploads()

    def get_message_ids(self, reply: Accepted | list[Accepted] | None = None) -> list[str]:
        """Return the ids of the messages of all puts. With the request's `reply`, a duplicate has its original's id."""
        put_replies = reply if isinstance(reply, list) else [reply] * len(self.puts)
        return [
            message_id
            for put, put_reply in zip(self.puts, put_replies, strict=True)
            for message_id in put.get_message_ids(put_reply)
        ]


def prepare_messages(
    target_options: TargetOptions, messages: Iterable[Body | Outgoing], fields: Fields, limit: int
) -> PreparedPut:
    """Seal `messages` into the batches of one put. `fields` apply to each message that does not override them.

    Raises `TooLarge` if a body exceeds `limit` bytes, and `BadRequest` for an invalid argument.
    """
    target = validate_target(target_options)
    sealed_batches: list[SealedBatch] = []
    builder, count = BatchBuilder(), 0
    for count, message in enumerate(messages, 1):  # noqa: B007
        message_fields = fields
        if isinstance(message, Outgoing):
            message_fields, message = fields | message.fields, message.body
        body = message if type(message) is bytes and len(message) <= limit else validate_body(message, limit)
        if builder.bodies and (builder.is_full or len(body) > MAX_BATCHED):
            sealed_batches.append(builder.seal_batch())
            builder = BatchBuilder()
        if len(body) > MAX_BATCHED:
            sealed_batches.append(builder.seal_single_message(body, message_fields))
            builder = BatchBuilder()
        else:
            builder.add_message(body, message_fields)
    if count > 1 and fields.get("dedupe_key") is not None:
        raise BadRequest("One dedupe key for several messages would drop all but the first. Give each its own.")
    return PreparedPut(target, [*sealed_batches, builder.seal_batch()] if builder.bodies else sealed_batches)


def prepare_file(target_options: TargetOptions, file: BinaryIO, fields: Fields, limit: int) -> PreparedPut:
    """As `prepare_messages`, for one body: the rest of the seekable `file`. A large file is read in chunks."""
    try:
        validate_body(file.read(0), limit)
        start = file.tell()
        size = file.seek(0, os.SEEK_END) - start
        file.seek(start)
    except (OSError, ValueError) as error:
        raise BadRequest(f"A body file must be readable and seekable ({error}). Put its bytes instead.") from None
    _check_body_size(size, limit)
    if size <= MAX_BATCHED:
        return prepare_messages(target_options, [file.read()], fields, limit)
    builder = BatchBuilder()
    builder.add_message(b"", fields)
    return PreparedPut(validate_target(target_options), [builder.seal_batch(file, size)])
