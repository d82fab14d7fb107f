"""The client operations, shared by the blocking client, the async client and the daemon's protocol front ends."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar, Unpack, cast

from xxhash import xxh3_64

from qmgr.api import ids
from qmgr.api.fields import Fields
from qmgr.api.limits import DEFAULT_LEASE
from qmgr.api.messaging import (
    Accepted,
    Delivery,
    Extend,
    Get,
    GetAnswer,
    LookUpId,
    MapId,
    ReadBody,
    Settle,
    Verdict,
    build_get_request,
)
from qmgr.api.operating import Trace
from qmgr.api.reports import TraceInfo
from qmgr.api.request import Request
from qmgr.client.batch_builder import BatchBuilder
from qmgr.client.message import DecodedDelivery, Message, build_settlements, list_messages
from qmgr.client.prepared import (
    Body,
    BodyTooLarge,
    Outgoing,
    PreparedPut,
    PreparedRequest,
    compute_registration_key,
    prepare_file,
    prepare_messages,
    snapshot_messages,
    validate_body,
)
from qmgr.client.targets import (
    Duration,
    Options,
    Recipient,
    TargetOptions,
    build_queue_target,
    build_reply_target,
    build_route_target,
    to_seconds,
    validate_target,
)
from qmgr.errors import BadRequest, Corrupt, LeaseLost, TimedOut

R = TypeVar("R")
Messages = Message | Iterable[Message]


class Operations(ABC):
    """Every method returns once the node has synced its effect to disk. Durations are seconds or `timedelta`s."""

    @property
    @abstractmethod
    def max_message_size(self) -> int:
        """The size in bytes of the largest body that the node accepts."""

    @abstractmethod
    async def send_request(self, prepared: PreparedRequest) -> Any:
        """Send `prepared` with its uploads, and return the reply or raise its error."""

    async def refresh_limits(self) -> None:  # noqa: B027
        """Update `max_message_size` from the node. A client in the node's own process has nothing to update."""

    async def call(self, request: Request[R]) -> R:
        """Send any request of `qmgr.api`, such as `ListChannels`, and return its reply."""
        return cast(R, await self.send_request(PreparedRequest(request)))

    # Putting.

    async def put(self, queue: str, body: Body | BinaryIO, **options: Unpack[Options]) -> str:
        """Put a message on `queue`, which is a name or QUEUE@NODE, and return its id.

        A `body` that is a seekable binary file is streamed from its current position.
        """
        return await self._put_one(build_queue_target(queue, options), body, options)

    async def put_many(self, queue: str, bodies: Iterable[Body | Outgoing], **options: Unpack[Options]) -> list[str]:
        """Put several messages on `queue` atomically, and return their ids in order."""
        return await self._put_many(build_queue_target(queue, options), bodies, options)

    async def publish(
        self,
        message_class: str,
        body: Body | BinaryIO,
        *,
        source: str,
        recipient: Recipient = None,
        **options: Unpack[Options],
    ) -> str:
        """Publish a message of `message_class` from the system `source`, and return its id.

        Each destination of the matching routes gets a copy. `recipient` limits that to the destinations that it names.
        """
        return await self._put_one(build_route_target(message_class, source, recipient, options), body, options)

    async def publish_many(
        self,
        message_class: str,
        bodies: Iterable[Body | Outgoing],
        *,
        source: str,
        recipient: Recipient = None,
        **options: Unpack[Options],
    ) -> list[str]:
        """As `publish`, for several messages atomically. Returns their ids in order."""
        target_options = build_route_target(message_class, source, recipient, options)
        return await self._put_many(target_options, bodies, options)

    async def register(self, object_type: str, reference: Body, *, source: str, **options: Unpack[Options]) -> str:
        """Record that the object `reference` of the system `source` has changed, and return the registration's id.

        The outgoing handler for `object_type` builds the message later. The registrations of one object are processed
        in order.

        The handler may run at once, so call this only after the change has been committed. A crash between the two
        loses the registration. To make them atomic, insert the registration into the outbox table of a SQL source.
        """
        target_options = build_route_target(object_type, source, None, options)._replace(register=True)
        return await self._put_one(target_options, *self._build_registration(object_type, reference, options))

    async def register_many(
        self, object_type: str, references: Iterable[Body | Outgoing], *, source: str, **options: Unpack[Options]
    ) -> list[str]:
        """As `register`, for several objects atomically. Returns the ids in order."""
        target_options = build_route_target(object_type, source, None, options)._replace(register=True)
        outgoing_messages = (
            reference if isinstance(reference, Outgoing) else Outgoing(reference, {}) for reference in references
        )
        registrations = (
            self._build_registration(object_type, body, {"key": options.get("key"), **fields})
            for body, fields in outgoing_messages
        )
        return await self._put_many(target_options, registrations, options)

    async def send(self, put: PreparedPut) -> list[str]:
        """Store `put`, and return the ids of its messages."""
        return put.get_message_ids(await self.send_prepared(put))

    async def send_prepared(self, put: PreparedPut) -> Accepted:
        """Store `put`, and return the node's reply, which lists its duplicates and any skipped conflicts."""
        return cast(Accepted, await self.send_request(PreparedRequest(put.request, [put])))

    # Request and reply.

    async def request(
        self,
        message_class: str,
        body: Body,
        *,
        source: str,
        timeout: Duration = 30.0,
        recipient: Recipient = None,
        **options: Unpack[Options],
    ) -> Message:
        """Publish a request as `publish` does, and return the first reply, already acknowledged.

        After `timeout`, the request expires and `TimedOut` is raised.
        """
        target_options = build_route_target(message_class, source, recipient, options)._replace(
            expiry=timeout, awaits=True
        )
        data = await self._apply_size_limit(partial(validate_body, body))
        builder = BatchBuilder()
        options.update({"correlation_id": ids.format_message_id(builder.id, 0), "reply_to": source, "dedupe_key": None})
        (request_id,) = await self.send(
            PreparedPut(validate_target(target_options), [builder.seal_single_message(data, options)])
        )
        deliveries = await self.call(GetAnswer(builder.id, to_seconds(timeout)))
        replies = await self.decode_deliveries(deliveries)
        if not replies:
            raise TimedOut(
                f"No reply to {message_class} arrived within {to_seconds(timeout):g}s. See: qmgr trace {request_id}"
            )
        with suppress(LeaseLost):
            await self.ack(replies)
        return replies[0]

    async def reply(self, request: Message, message_class: str, body: Body, **options: Unpack[Options]) -> str:
        """Publish a reply to the source of `request`, and return its id. `message_class` needs a route of its own.

        By default, it has the request's priority. If the requester waits for it, it expires with the request.
        """
        target_options = build_reply_target(request, message_class, options)
        return (await self._put_many(target_options, [body], options))[0]

    # Consuming.

    async def get(
        self,
        queue: str,
        max_count: int = 1,
        wait: Duration = 0.0,
        *,
        lease: Duration = DEFAULT_LEASE,
        stream: bool = False,
        selector: str | None = None,
    ) -> list[Message]:
        """Lease up to `max_count` messages from `queue`. It returns as soon as there is one, or `[]` after `wait`.

        A message that is not settled within `lease` is redelivered. With `stream`, large bodies are not fetched: read
        each body with `read_body`, not from `message.body`. With `selector`, a condition in JMS syntax such as
        `region = 'north'`, only matching messages are leased.
        """
        request = Get(queue, max_count, to_seconds(wait), to_seconds(lease), accepts_mixed=True)
        deliveries = await self.call(build_get_request(request, selector))
        return await self.decode_deliveries(deliveries, stream=stream)

    async def read_body(self, message: Message, write: Callable[[bytes | memoryview], object]) -> None:
        """Pass the body of `message` to `write`, in chunks. Raises `Corrupt` if it does not match its checksum."""
        delivery = message.received.delivery
        envelope, offset, chunks = delivery.envelope, 0, delivery.large
        if not envelope.large_size:
            write(message.body)
            return
        hasher = xxh3_64(delivery.segment)
        while offset < envelope.large_size:
            for chunk in chunks or await self.call(ReadBody(delivery.queue, delivery.lease, offset)):
                hasher.update(chunk)
                write(chunk)
                offset += len(chunk)
        if hasher.digest() != envelope.checksum:
            await self.fail(message, "its body does not match the checksum that it was put with")
            raise Corrupt(f"The body of {message.id} does not match the checksum that it was put with.")

    async def decode_deliveries(self, deliveries: list[Delivery], *, stream: bool = False) -> list[Message]:
        """Return the messages of `deliveries`, with their large bodies fetched unless `stream` is set."""
        decoded_messages: list[Message] = []
        for delivery in deliveries:
            messages = DecodedDelivery(delivery, self._schedule_acks).create_messages()
            if delivery.envelope.large_size and stream:
                del messages[0].body
            elif delivery.envelope.large_size:
                chunks: list[bytes | memoryview] = []
                try:
                    await self.read_body(messages[0], chunks.append)
                except (Corrupt, LeaseLost):
                    # The message has been failed as corrupt, or the node will redeliver it.
                    continue
                messages[0].body = b"".join(chunks)
            decoded_messages += messages
        return decoded_messages

    async def ack(self, messages: Messages) -> None:
        """Acknowledge one message or several as processed, which removes them from the queue.

        Raises `LeaseLost` if a lease has ended and another consumer has received the message.
        """
        await self.settle(messages, Verdict.ACK)

    async def retry(self, messages: Messages, delay: Duration = 0.0, reason: str | None = None) -> None:
        """Have `messages` redelivered after `delay`. Until then, each blocks only the messages with its key."""
        await self.settle(messages, Verdict.RETRY, delay=delay, reason=reason)

    async def fail(self, messages: Messages, reason: str) -> None:
        """Give `messages` the status `error`, with `reason`. They stay in the queue until an operator acts."""
        await self.settle(messages, Verdict.FAIL, reason=reason)

    async def settle(
        self,
        messages: Messages,
        verdict: Verdict,
        *,
        delay: Duration = 0.0,
        reason: str | None = None,
        publishing: Sequence[PreparedPut] = (),
    ) -> None:
        """Apply `verdict` to `messages`. The puts in `publishing` are stored atomically with it."""
        messages = list_messages(messages)
        settlements = build_settlements(messages, verdict, to_seconds(delay), reason)
        for settlement in settlements:
            settlement.published = [message_id for put in publishing for message_id in put.get_message_ids()]
        runs = [(controller, message) for message in messages if (controller := message.received.run_controller)]
        if verdict is not Verdict.ACK:
            for controller, message in runs:
                controller.end_run(message)
        if settlements:
            await self.send_request(
                PreparedRequest(Settle(settlements, [put.request for put in publishing]), list(publishing))
            )
        for controller, message in runs:
            controller.advance_run(message)

    async def extend(self, messages: Messages, lease: Duration = DEFAULT_LEASE) -> None:
        """Renew the leases of `messages`, to end `lease` from now. Raises `LeaseLost` if one has already ended."""
        messages = list_messages(messages)
        leases_by_queue: dict[str, list[int]] = {}
        for settlement in build_settlements(messages, Verdict.ACK):
            leases_by_queue.setdefault(settlement.queue, []).append(settlement.lease)
        for message in messages:
            # Successors may share its lease, which this call can shorten.
            if message.received.run_controller:
                message.received.run_controller.release_successors()
        for queue, leases in leases_by_queue.items():
            await self.call(Extend(queue, leases, to_seconds(lease)))

    # Lookups.

    async def trace(self, id_or_dedupe_key: str) -> list[TraceInfo]:
        """Return what this node knows of a message and of each of its copies."""
        return await self.call(Trace(id_or_dedupe_key))

    async def local_id(self, system: str, kind: str, external: str) -> str | None:
        """Return the id that `system` has mapped to the id `external` of an object of `kind`, or None."""
        return await self.call(LookUpId(system, kind, external))

    async def map_id(self, system: str, kind: str, external: str, local: str | None) -> None:
        """Durably map the id `external` to the id `local`, for `system` and `kind`. None removes the mapping."""
        await self.call(MapId(system, kind, external, local))

    def _build_registration(self, object_type: str, reference: Body, fields: Fields) -> Outgoing:
        # The put checks the size.
        body = validate_body(reference, sys.maxsize)
        fields["key"] = fields.get("key") or compute_registration_key(object_type, body)
        return Outgoing(body, fields)

    async def _put_one(self, target_options: TargetOptions, body: Body | BinaryIO, fields: Fields) -> str:
        if not hasattr(body, "seek"):
            return (await self._put_many(target_options, [body], fields))[0]
        put = await self._apply_size_limit(partial(prepare_file, target_options, cast(BinaryIO, body), fields))
        return (await self.send(put))[0]

    async def _put_many(
        self, target_options: TargetOptions, messages: Iterable[Body | Outgoing], fields: Fields
    ) -> list[str]:
        put = await self._apply_size_limit(
            partial(prepare_messages, target_options, snapshot_messages(messages), fields)
        )
        return await self.send(put)

    async def _apply_size_limit(self, build: Callable[[int], R]) -> R:
        """Return `build(max_message_size)`. If it finds a body too large, call it again with the current limit."""
        with suppress(BodyTooLarge):
            return build(self.max_message_size)
        await self.refresh_limits()
        return build(self.max_message_size)

    def _schedule_acks(self, delivery: DecodedDelivery) -> None:
        raise BadRequest("This client does not batch acks. Await `client.ack(message)` instead.")
