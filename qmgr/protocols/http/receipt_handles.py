"""Encodes receipt handles, with which a client settles or replies to a message on any connection, even after a restart.

A receipt handle is not a credential: the token decides in which queues a client may settle messages.
"""

from base64 import b64decode, urlsafe_b64encode
from typing import Annotated, Final

import msgspec
from msgspec import Meta

from qmgr.api.limits import DEFAULT_PRIORITY
from qmgr.api.messaging import Delivery
from qmgr.api.segment import Label, Segment
from qmgr.client.message import DecodedDelivery, Message
from qmgr.errors import BadRequest
from qmgr_channels import bitmap, framing
from qmgr_channels.envelope import MAX_BATCH_COUNT, BatchId, Envelope, Name, Natural, Priority


class ReceiptHandle(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """Identifies one leased message, with the fields that a reply to it needs."""

    queue: Name
    lease: Natural
    batch: BatchId
    index: Annotated[int, Meta(ge=0, lt=MAX_BATCH_COUNT)]
    source: Name | None
    correlation_id: Label | None
    priority: Priority = DEFAULT_PRIORITY

    def build_message_stub(self) -> Message:
        """Return a message with no body, which has only the fields that `Operations.reply` reads."""
        count = self.index + 1
        segment = memoryview(Segment([b""] * count, correlation_ids=[self.correlation_id] * count).encode())
        envelope = Envelope(self.batch, count, "", b"", len(segment), source=self.source)
        mask = bitmap.pack(1 << self.index)
        delivery = Delivery(
            lease=self.lease,
            queue=self.queue,
            envelope=envelope,
            members=mask,
            priority=self.priority,
            attempt=0,
            replayed=False,
            alone=False,
            reason=None,
            segment=segment,
            large=[],
        )
        return Message(DecodedDelivery(delivery), self.index, b"")


_ENCODER: Final = msgspec.msgpack.Encoder()
_DECODER: Final = msgspec.msgpack.Decoder(ReceiptHandle)


def encode_receipt(message: Message) -> str:
    """Return the receipt handle of `message` as URL-safe base64."""
    delivery = message.received.delivery
    envelope = delivery.envelope
    fields = delivery.queue, delivery.lease, envelope.id, message.index, message.source, message.correlation_id
    return urlsafe_b64encode(_ENCODER.encode((*fields, delivery.priority))).rstrip(b"=").decode()


def decode_receipt(text: str) -> ReceiptHandle:
    """Decode a string that `encode_receipt` returned. Raise `BadRequest` if it is malformed."""
    try:
        return framing.decode(_DECODER, b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True))
    except (ValueError, framing.ProtocolError):
        raise BadRequest("Invalid receipt. Pass the `receipt` of a message exactly as a get returned it.") from None
