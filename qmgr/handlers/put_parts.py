"""Resolves the parts of a put. A part is accepted or rejected as a whole, independently of the others."""

from dataclasses import dataclass, field
from typing import Final

from xxhash import xxh3_64_digest

from qmgr.api.messaging import Put, Rejection, Target
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Session
from qmgr.errors import BadRequest, QmgrError
from qmgr.handlers.targets import ResolvedTarget, resolve_target
from qmgr.store.index_records import BatchRecord
from qmgr.store.subqueues import encode_record
from qmgr_channels import bitmap
from qmgr_channels.envelope import MAX_BATCH_COUNT

#: The mask of the only part of a put that is not mixed. It applies to each of the put's batches.
ALL_MESSAGES: Final = bitmap.full_mask(MAX_BATCH_COUNT)


@dataclass(slots=True, eq=False)
class ResolvedPart:
    """The messages of a put that have one dedupe scope, and therefore the same destinations.

    Targets that differ only in priority or alias form one part. Otherwise a message could be dropped as the duplicate
    of one that is then rejected.
    """

    target: Target
    resolved: ResolvedTarget
    mask: int
    masks_by_priority: dict[int, int]
    #: For a put to a queue: that queue's address. For a put to several: that of the first.
    queue_name: str | None = field(init=False)

    def __post_init__(self) -> None:
        destinations = self.resolved.destinations
        self.queue_name = str(destinations[0]) if (self.target.queue or self.target.queues) and destinations else None


def validate_parts(request: Put) -> None:
    """Raise `BadRequest` unless `request` is a well-formed mixed put."""
    if len(request.batches) != 1 or len(request.batches[0].content) != 1:
        raise BadRequest("Invalid put: without a target, it must have one batch, with its content in one chunk.")
    count, masks = request.batches[0].count, [bitmap.unpack(part.packed_mask) for part in request.parts]
    if not all(masks) or sum(masks) != bitmap.full_mask(count) or sum(map(int.bit_count, masks)) != count:
        raise BadRequest(f"Invalid put: each of the count={count:,} messages must be in exactly one non-empty part.")
    for part in request.parts:
        target = part.target
        if target.awaits or target.answers or (target.queue is not None and (target.message_class or target.source)):
            raise BadRequest("Invalid put: a part cannot be a request or a reply, or have a queue and also a class.")
        if target.expiry != request.parts[0].target.expiry:
            raise BadRequest("Invalid put: the parts differ in expiry. Give the segment a column of expiries instead.")


def compute_parts_digest(request: Put) -> bytes:
    """Return the `BatchRecord.target_digest` of a mixed put."""
    return xxh3_64_digest(encode_record(request.parts))


def resolve_parts(
    context: HandlerContext, request: Put, session: Session
) -> tuple[list[ResolvedPart], list[tuple[int, QmgrError]]]:
    """Return the parts of a mixed put, and the mask and error of each target that cannot be resolved."""
    parts_by_scope: dict[bytes, ResolvedPart] = {}
    errors: list[tuple[int, QmgrError]] = []
    for requested_part in request.parts:
        mask = bitmap.unpack(requested_part.packed_mask)
        try:
            resolved_target = resolve_target(context, requested_part.target, session)
        except QmgrError as error:
            errors.append((mask, error))
            continue
        part = parts_by_scope.setdefault(
            resolved_target.scope, ResolvedPart(requested_part.target, resolved_target, 0, {})
        )
        part.mask |= mask
        part.masks_by_priority[resolved_target.priority] = (
            part.masks_by_priority.get(resolved_target.priority, 0) | mask
        )
    return list(parts_by_scope.values()), errors


def get_stored_rejections(record: BatchRecord) -> list[Rejection]:
    """Return the rejections for the reply to a resent mixed put, whose batch has `record`."""
    if record.target_digest is not None:
        return record.rejections
    # A repair or a salvage created the record from the batch's entries.
    unknown_mask = bitmap.full_mask(record.count)
    for location in record.locations:
        unknown_mask &= bitmap.unpack(location.absent_mask)
    text = "The node's id index was repaired after this put, and does not show whether the message was stored."
    return [Rejection(bitmap.pack(unknown_mask), QmgrError.code, text)] if unknown_mask else []
