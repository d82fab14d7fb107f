"""A delivered message, and the settlements that are built from messages."""

import time
from collections.abc import Callable, Iterable
from functools import cache
from itertools import repeat
from typing import Any, Protocol

import msgspec

from qmgr.api import headers, ids, segment
from qmgr.api.limits import MAX_REASON
from qmgr.api.messaging import Delivery, Settlement, Verdict
from qmgr.api.properties import NO_PROPERTIES, Properties
from qmgr.errors import BadRequest
from qmgr_channels import bitmap
from qmgr_channels.envelope import BatchPart, Envelope


class RunController(Protocol):
    """Holds the successors of messages that `consume` has yielded. `RunBuffer` documents the methods."""

    def advance_run(self, message: "Message") -> None: ...

    def end_run(self, message: "Message") -> None: ...

    def release_successors(self) -> None: ...


class DecodedDelivery:
    """A decoded `Delivery`: the state that its messages share. The constructor raises `Corrupt` for a bad segment."""

    __slots__ = (
        "acked_indexes",
        "acks_scheduled",
        "decoded_at",
        "delivery",
        "id_prefix",
        "parts",
        "run_controller",
        "run_deadline",
        "schedule_acks",
        "segment",
    )

    def __init__(
        self, delivery: Delivery, schedule_acks: Callable[["DecodedDelivery"], None] = lambda delivery: None
    ) -> None:
        self.delivery = delivery
        self.decoded_at = time.monotonic()
        self.segment = segment.decode(delivery.segment, delivery.envelope.count)
        self.id_prefix = ids.format_id_prefix(delivery.envelope.id)
        #: For a mixed batch: the part of each message, from the first use of a class or source.
        self.parts: list[BatchPart | Envelope] | None = None
        #: The messages whose acks are not yet sent, and whether `schedule_acks` has been called for them.
        self.acked_indexes: list[int] = []
        self.acks_scheduled = False
        self.schedule_acks = schedule_acks
        #: If set, it must be notified when one of the messages is settled.
        self.run_controller: RunController | None = None
        #: The monotonic time until which the successors among the messages may be exposed.
        self.run_deadline = 0.0

    def create_messages(self) -> list["Message"]:
        """Return a `Message` for each delivered message of the batch."""
        indexes = bitmap.to_indexes(bitmap.unpack(self.delivery.members))
        return list(map(Message, repeat(self), indexes, map(self.segment.bodies.__getitem__, indexes)))

    def list_parts(self) -> list[BatchPart | Envelope]:
        """Return the object that has each message's class and source, and keep the list in `parts`."""
        envelope = self.delivery.envelope
        masked_parts = [(part.mask, part) for part in reversed(envelope.parts)]
        self.parts = bitmap.build_column(envelope.count, masked_parts, envelope)
        return self.parts

    def pop_acked_mask(self) -> int:
        """Remove the unsent acks, and return them as a mask.

        Another thread may be acking without a lock. `acks_scheduled` is cleared first, so an ack that is missed here is
        scheduled again.
        """
        self.acks_scheduled = False
        popped_indexes = self.acked_indexes[:]
        del self.acked_indexes[: len(popped_indexes)]
        return bitmap.from_indexes(popped_indexes)

    def build_settlement(self, mask: int, verdict: Verdict = Verdict.ACK) -> Settlement:
        """Return the settlement that applies `verdict` to the messages in `mask`."""
        delivery = self.delivery
        return Settlement(delivery.queue, delivery.lease, delivery.envelope.id, bitmap.pack(mask), verdict)


# A struct is constructed without a Python-level call, which would be most of the cost of a small message.
class Message(msgspec.Struct, eq=False, gc=False):
    """A message that `get` or `consume` returned, or that a handler receives. `body` is its content, as bytes."""

    received: DecodedDelivery
    index: int
    body: bytes
    _headers: dict[str, Any] | None = None
    _properties: Properties = NO_PROPERTIES

    def __repr__(self) -> str:
        return f"<Message {self.id} from {self.queue}, {self.size:,} bytes>"

    def ack(self) -> None:
        """Acknowledge the message without waiting. Acks are sent in batches.

        `flush` and `close` wait for them, and raise if one failed.
        """
        decoded_delivery = self.received
        decoded_delivery.acked_indexes.append(self.index)
        if not decoded_delivery.acks_scheduled:
            decoded_delivery.schedule_acks(decoded_delivery)
        if decoded_delivery.run_controller:
            decoded_delivery.run_controller.advance_run(self)

    @property
    def id(self) -> str:
        """The id that the put returned. It is the same on every node and in every delivery."""
        return self.received.id_prefix + ids.SUFFIXES[self.index]

    @property
    def size(self) -> int:
        """The size of the body in bytes."""
        return len(self.received.segment.bodies[self.index]) + self.received.delivery.envelope.large_size

    @property
    def headers(self) -> dict[str, Any]:
        """The headers that it was put with, or an empty dict."""
        if self._headers is None:
            self._headers = self._decode_metadata()
        return self._headers

    @property
    def properties(self) -> Properties:
        """The standard properties that it was put with, through any protocol."""
        if self._headers is None:
            self._headers = self._decode_metadata()
        return self._properties

    def _decode_metadata(self) -> dict[str, Any]:
        """Set `_properties`, and return the headers. Raises `Corrupt`."""
        decoded_segment = self.received.segment
        if not decoded_segment.properties:
            return headers.decode(decoded_segment.headers[self.index] if decoded_segment.headers else None)
        decoded_headers, self._properties = _import_metadata_reader()(decoded_segment, self.index)
        return decoded_headers

    @property
    def key(self) -> str | None:
        """The ordering key. Messages with the same key are delivered one at a time, in order."""
        column = self.received.segment.keys
        return column[self.index] if column else None

    @property
    def dedupe_key(self) -> str | None:
        """The dedupe key that it was put with."""
        column = self.received.segment.dedupe_keys
        return column[self.index] if column else None

    @property
    def correlation_id(self) -> str | None:
        """The correlation id that it was put with. In a reply, it identifies the request."""
        column = self.received.segment.correlation_ids
        return column[self.index] if column else None

    @property
    def reply_to(self) -> str | None:
        """The name to which the sender expects a reply."""
        column = self.received.segment.reply_to
        return column[self.index] if column else None

    @property
    def queue(self) -> str:
        """The queue from which it was delivered."""
        return self.received.delivery.queue

    @property
    def priority(self) -> int:
        """From 0 to 9. A higher priority is delivered first."""
        return self.received.delivery.priority

    @property
    def attempt(self) -> int:
        """The number of this delivery attempt. It is 1 only if no consumer can have seen the message before."""
        return self.received.delivery.attempt

    @property
    def replayed(self) -> bool:
        """Whether it was resent from history, so that the application may have processed it before a restore."""
        return self.received.delivery.replayed

    @property
    def reason(self) -> str | None:
        """Why it was dead-lettered, or why it is being redelivered."""
        return self.received.delivery.reason

    @property
    def origin(self) -> str:
        """The node that accepted the put."""
        return self.received.delivery.envelope.origin

    @property
    def message_class(self) -> str | None:
        """The class that it was published with, or the object type of a registration. None for a plain put."""
        decoded_delivery = self.received
        envelope = decoded_delivery.delivery.envelope
        return (
            (decoded_delivery.parts or decoded_delivery.list_parts())[self.index] if envelope.parts else envelope
        ).message_class

    @property
    def source(self) -> str | None:
        """The system that published or registered it. None for a plain put."""
        decoded_delivery = self.received
        envelope = decoded_delivery.delivery.envelope
        return (
            (decoded_delivery.parts or decoded_delivery.list_parts())[self.index] if envelope.parts else envelope
        ).source


@cache
def _import_metadata_reader() -> Callable[[segment.Segment, int], tuple[dict[str, Any], Properties]]:
    """Import the codecs at their first use, so that a program that reads no properties starts without them."""
    from qmgr.codecs.stored import read_headers_and_properties

    return read_headers_and_properties


def list_messages(messages: Message | Iterable[Message]) -> list[Message]:
    """Return one message or several as a list."""
    return [messages] if isinstance(messages, Message) else list(messages)


def build_settlements(
    messages: Message | Iterable[Message], verdict: Verdict, delay: float = 0.0, reason: str | None = None
) -> list[Settlement]:
    """Return one settlement for each delivery that `messages` came in. `reason` is truncated to `MAX_REASON`."""
    masks: dict[DecodedDelivery, int] = {}
    for message in [messages] if isinstance(messages, Message) else messages:
        if not isinstance(message, Message):
            raise BadRequest(f"`messages` must be messages that a get returned, not {type(message).__name__}.")
        masks[message.received] = masks.get(message.received, 0) | 1 << message.index
    result = [decoded_delivery.build_settlement(mask, verdict) for decoded_delivery, mask in masks.items()]
    for settlement in result:
        settlement.delay = delay
        settlement.reason = reason and reason[:MAX_REASON].encode(errors="replace").decode()
    return result


def build_releases(deliveries: Iterable[Delivery]) -> list[Settlement]:
    """Return the settlements that release `deliveries`, which the application has not seen."""
    return [
        Settlement(delivery.queue, delivery.lease, delivery.envelope.id, delivery.members, Verdict.RELEASE)
        for delivery in deliveries
    ]
