"""Converts deliveries for a 0.1.0 client, which reads one class and source from each, and only native headers."""

from collections.abc import Iterator
from itertools import groupby
from typing import Final

from msgspec.structs import replace

from qmgr.api import segment
from qmgr.api.messaging import Delivery, Settlement, Verdict
from qmgr.codecs.stored import convert_to_native_format
from qmgr.errors import Corrupt
from qmgr.queues.leases import LeaseTable
from qmgr_channels import bitmap
from qmgr_channels.envelope import Feature

#: A client expands each run to the length of its batch. After this many runs, a reply takes no further delivery.
MAX_RUNS: Final = 1024
#: The same, for the number of messages whose properties are decoded, and for the bytes of their segments.
MAX_CONVERTED_COUNT: Final = 1024
MAX_CONVERTED_SIZE: Final = 1 << 20


def convert_deliveries(deliveries: list[Delivery], leases: LeaseTable) -> list[Delivery]:
    """Return `deliveries` with native headers, and with each mixed one replaced by its runs.

    Those beyond `MAX_RUNS`, `MAX_CONVERTED_COUNT` or `MAX_CONVERTED_SIZE` are released instead.
    """
    result: list[Delivery] = []
    run_count = converted_count = converted_size = 0
    for delivery in deliveries:
        if run_count >= MAX_RUNS or converted_count >= MAX_CONVERTED_COUNT or converted_size >= MAX_CONVERTED_SIZE:
            batch_id = delivery.envelope.id
            leases.apply_settlement(
                Settlement(delivery.queue, delivery.lease, batch_id, delivery.members, Verdict.RELEASE)
            )
            continue
        if delivery.envelope.features & Feature.PROPERTIES.value:
            converted_count += bitmap.unpack(delivery.members).bit_count()
            converted_size += len(delivery.segment)
            delivery = _convert_headers(delivery)
        if delivery.envelope.parts:
            runs = list(_iter_runs(delivery))
            run_count += len(runs)
            result += runs
        else:
            result.append(delivery)
    return result


def _convert_headers(delivery: Delivery) -> Delivery:
    """Return `delivery` with the headers of its AMQP messages in `Segment.headers`."""
    try:
        decoded_segment = segment.decode(delivery.segment, delivery.envelope.count)
    except Corrupt:
        # The client reports a malformed segment.
        return delivery
    column: list[bytes | None] = [None] * delivery.envelope.count
    for index in bitmap.to_indexes(bitmap.unpack(delivery.members)):
        column[index] = convert_to_native_format(decoded_segment, index)[0]
    decoded_segment.headers = column
    return replace(delivery, segment=memoryview(decoded_segment.encode()))


def _iter_runs(delivery: Delivery) -> Iterator[Delivery]:
    """Yield a delivery, under the same lease, for each sequence of consecutive messages of one part."""
    envelope = delivery.envelope
    try:
        decoded_segment = segment.decode(delivery.segment, envelope.count)
    except Corrupt:
        # The client reports a malformed segment.
        yield delivery
        return
    for part, indexes in groupby(bitmap.to_indexes(bitmap.unpack(delivery.members)), envelope.get_part):
        mask = bitmap.from_indexes(indexes)
        yield replace(
            delivery,
            envelope=replace(envelope, parts=(), message_class=part.message_class, source=part.source),
            members=bitmap.pack(mask),
            segment=memoryview(decoded_segment.select_messages(mask).encode()),
        )
