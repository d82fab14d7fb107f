"""The endpoint that puts, publishes and settles messages in one commit."""

import msgspec

from qmgr.api.messaging import Verdict
from qmgr.api.request import Seconds
from qmgr.client.targets import TargetOptions, validate_target
from qmgr.client.transaction import TransactionBuilder
from qmgr.errors import BadRequest
from qmgr.handlers.targets import resolve_target
from qmgr.protocols.http.endpoint import NoParams
from qmgr.protocols.http.limits import MAX_BATCH_SIZE
from qmgr.protocols.http.produce import apply_idempotency_key
from qmgr.protocols.http.request_context import RequestContext
from qmgr.protocols.http.schemas import MessageId, NewMessage
from qmgr.protocols.http.settlement import AckBody, FailBody, RetryBody, build_settlements
from qmgr.server import authorization
from qmgr_channels.envelope import Name, Priority


class NewPut(NewMessage, kw_only=True, forbid_unknown_fields=True, gc=False):
    """A message for `queue`, which is a name or QUEUE@NODE."""

    queue: Name
    priority: Priority | None = None
    expiry: Seconds | None = None


class NewPublish(NewMessage, kw_only=True, forbid_unknown_fields=True, gc=False):
    """A message for the routes of its class and source."""

    message_class: Name = msgspec.field(name="class")
    source: Name | None = None
    recipient: tuple[Name, ...] = ()
    priority: Priority | None = None
    expiry: Seconds | None = None


class TransactionBody(msgspec.Struct, forbid_unknown_fields=True):
    """The operations of a transaction. The puts are stored before the publishes, and `acks` has receipts.

    All lists together may have at most 10,000 messages and receipts.
    """

    puts: list[NewPut] = []
    publishes: list[NewPublish] = []
    acks: list[str] = []
    retries: list[RetryBody] = []
    failures: list[FailBody] = []


class TransactionResult(msgspec.Struct):
    """The result of each put and of each publish, in order."""

    puts: list[MessageId]
    publishes: list[MessageId]


async def commit_transaction(context: RequestContext, params: NoParams, body: TransactionBody) -> TransactionResult:
    """Apply every operation of `body`, or none."""
    messages: list[NewPut | NewPublish] = [*body.puts, *body.publishes]
    receipt_count = len(body.acks) + sum(len(item.receipts) for item in (*body.retries, *body.failures))
    if len(messages) + receipt_count > MAX_BATCH_SIZE:
        raise BadRequest(
            f"The transaction has {len(messages) + receipt_count:,} messages and receipts, and the limit is "
            f"{MAX_BATCH_SIZE:,}."
        )
    apply_idempotency_key(context, messages)
    settlements = build_settlements(context, AckBody(body.acks), Verdict.ACK)
    for retry in body.retries:
        settlements += build_settlements(context, retry, Verdict.RETRY, retry.delay, retry.reason)
    for failure in body.failures:
        settlements += build_settlements(context, failure, Verdict.FAIL, reason=failure.reason)
    builder = TransactionBuilder()
    targets = [_authorize_target(context, message) for message in messages]
    own_ids = [
        builder.add_message(target, *message.to_outgoing()) for target, message in zip(targets, messages, strict=True)
    ]
    copy_counts = {target: _count_copies(context, target) for target in dict.fromkeys(targets)}
    prepared = builder.prepare_request(settlements)
    final_ids = prepared.get_message_ids(await context.client.send_request(prepared))
    results = [
        MessageId(final_id, final_id != own_id, copy_counts[target])
        for final_id, own_id, target in zip(final_ids, own_ids, targets, strict=True)
    ]
    return TransactionResult(results[: len(body.puts)], results[len(body.puts) :])


def _authorize_target(context: RequestContext, message: NewPut | NewPublish) -> TargetOptions:
    if isinstance(message, NewPut):
        authorization.require_put(context.identity, context.handler_context, message.queue)
        return TargetOptions(message.queue, None, None, (), message.priority, message.expiry)
    source = authorization.resolve_system(context.identity, message.source)
    return TargetOptions(None, message.message_class, source, message.recipient, message.priority, message.expiry)


def _count_copies(context: RequestContext, target: TargetOptions) -> int | msgspec.UnsetType:
    if target.queue is not None:
        return msgspec.UNSET
    return len(resolve_target(context.handler_context, validate_target(target), context.identity.session).destinations)
