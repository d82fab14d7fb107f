"""The endpoints that ack, retry and fail leased messages, and that extend their leases."""

from typing import Annotated

import msgspec
from msgspec import Meta

from qmgr.api.limits import DEFAULT_LEASE, MAX_REASON
from qmgr.api.messaging import Extend, Lease, Settle, Settlement, Verdict
from qmgr.api.request import Seconds
from qmgr.protocols.http import limits, receipt_handles
from qmgr.protocols.http.endpoint import NoParams
from qmgr.protocols.http.request_context import RequestContext
from qmgr.server import authorization
from qmgr_channels import bitmap


class AckBody(msgspec.Struct, forbid_unknown_fields=True):
    receipts: Annotated[list[str], Meta(max_length=limits.MAX_BATCH_SIZE)]


class RetryBody(AckBody):
    delay: Seconds = 0.0
    reason: str | None = None


class FailBody(AckBody):
    reason: str


class ExtendBody(AckBody):
    lease: Lease = DEFAULT_LEASE


async def ack_messages(context: RequestContext, params: NoParams, body: AckBody) -> None:
    """Mark the messages as processed."""
    await context.client.call(Settle(build_settlements(context, body, Verdict.ACK)))


async def retry_messages(context: RequestContext, params: NoParams, body: RetryBody) -> None:
    """Release the messages for redelivery after `body.delay` seconds."""
    await context.client.call(Settle(build_settlements(context, body, Verdict.RETRY, body.delay, body.reason)))


async def fail_messages(context: RequestContext, params: NoParams, body: FailBody) -> None:
    """Mark the messages as failed, so that they wait for an operator."""
    await context.client.call(Settle(build_settlements(context, body, Verdict.FAIL, reason=body.reason)))


async def extend_leases(context: RequestContext, params: NoParams, body: ExtendBody) -> None:
    """Renew the leases of the messages for `body.lease` seconds."""
    leases_by_queue: dict[str, list[int]] = {}
    for queue, lease, _ in _group_receipts(context, body):
        leases_by_queue.setdefault(queue, []).append(lease)
    for queue, leases in leases_by_queue.items():
        await context.client.call(Extend(queue, leases, body.lease))


def build_settlements(
    context: RequestContext, body: AckBody, verdict: Verdict, delay: float = 0.0, reason: str | None = None
) -> list[Settlement]:
    """Authorize the receipts of `body`, and return the settlements that apply `verdict` to their messages."""
    return [
        Settlement(queue, lease, batch, bitmap.pack(mask), verdict, delay, reason and reason[:MAX_REASON])
        for (queue, lease, batch), mask in _group_receipts(context, body).items()
    ]


def _group_receipts(context: RequestContext, body: AckBody) -> dict[tuple[str, int, bytes], int]:
    """Authorize the receipts, and return the mask of their messages by queue, lease and batch."""
    masks: dict[tuple[str, int, bytes], int] = {}
    for receipt in map(receipt_handles.decode_receipt, body.receipts):
        key = receipt.queue, receipt.lease, receipt.batch
        if key not in masks:
            authorization.require_consumer(context.identity, context.handler_context, receipt.queue)
        masks[key] = masks.get(key, 0) | 1 << receipt.index
    return masks
