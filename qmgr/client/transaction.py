"""Collects puts, publishes and settlements in the client, and commits them as one request."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Final, Self, Unpack

from qmgr.api import ids, messaging
from qmgr.api.fields import Fields
from qmgr.api.limits import MAX_BATCHED, MAX_REQUEST
from qmgr.api.messaging import Accepted, Settlement, Verdict
from qmgr.client.message import Message, build_settlements, list_messages
from qmgr.client.mixed_batch import MixedBatchBuilder
from qmgr.client.prepared import Body, Outgoing, PreparedPut, PreparedRequest, prepare_messages, validate_body
from qmgr.client.targets import (
    Duration,
    Options,
    Recipient,
    TargetOptions,
    TargetTuple,
    build_queue_target,
    build_reply_target,
    build_route_target,
    convert_expiry,
    replace_expiry,
    to_seconds,
    validate_target,
)
from qmgr.errors import BadRequest
from qmgr_channels.envelope import MAX_BODY

#: Content beyond this many bytes is uploaded before the request, which must fit `MAX_REQUEST`.
MAX_INLINE_CONTENT: Final = MAX_REQUEST // 2
#: A trace links an acked message to at most this many of the messages that were put with it.
_MAX_LINKED_IDS: Final = 1000


class TransactionBuilder:
    """The operations of a transaction. None of them sends anything or waits, so none is awaited.

    Each raises `BadRequest` or `TooLarge` for an invalid argument, and then leaves the transaction unchanged. The node
    checks everything else at the commit. A transaction is for one thread or task, and for one commit.
    """

    def __init__(self) -> None:
        self._puts: list[PreparedPut] = []
        self._inline_bytes = 0
        self._builder = MixedBatchBuilder()
        self._id_prefix = ids.format_id_prefix(self._builder.id)
        self._last_options: TargetOptions | None = None
        self._last_target: tuple[TargetTuple, int | None] | None = None
        self._messages_by_verdict: dict[tuple[Verdict, float, str | None], list[Message]] = {}
        self._has_ended = False
        #: After the commit: the id of each message, in the order of the calls. A duplicate has its original's.
        self.ids: list[str] = []

    def put(self, queue: str, body: Body, **options: Unpack[Options]) -> str:
        """Add a put to `queue`, and return the id that the message has unless its dedupe key is known."""
        return self.add_message(build_queue_target(queue, options), body, options)

    def put_many(self, queue: str, bodies: Iterable[Body | Outgoing], **options: Unpack[Options]) -> list[str]:
        """As `put`, for several messages."""
        return self._add_messages(build_queue_target(queue, options), bodies, options)

    def publish(
        self, message_class: str, body: Body, *, source: str, recipient: Recipient = None, **options: Unpack[Options]
    ) -> str:
        """Add a publish, with the parameters of `Client.publish`. Returns the id as `put` does."""
        return self.add_message(build_route_target(message_class, source, recipient, options), body, options)

    def publish_many(
        self,
        message_class: str,
        bodies: Iterable[Body | Outgoing],
        *,
        source: str,
        recipient: Recipient = None,
        **options: Unpack[Options],
    ) -> list[str]:
        """As `publish`, for several messages."""
        return self._add_messages(build_route_target(message_class, source, recipient, options), bodies, options)

    def reply(self, request: Message, message_class: str, body: Body, **options: Unpack[Options]) -> str:
        """Add a reply to `request`, with the parameters of `Client.reply`. Returns the id as `put` does."""
        return self._add_messages(build_reply_target(request, message_class, options), [body], options)[0]

    def ack(self, messages: Message | Iterable[Message]) -> None:
        """Acknowledge one message or several at the commit."""
        self._add_verdict(messages, Verdict.ACK)

    def retry(self, messages: Message | Iterable[Message], delay: Duration = 0.0, reason: str | None = None) -> None:
        """Have `messages` redelivered `delay` after the commit."""
        self._add_verdict(messages, Verdict.RETRY, to_seconds(delay), reason)

    def fail(self, messages: Message | Iterable[Message], reason: str) -> None:
        """Give `messages` the status `error` at the commit, with `reason`."""
        self._add_verdict(messages, Verdict.FAIL, reason=reason)

    def rollback(self) -> None:
        """End the transaction with no effect. Its messages stay leased, and can still be settled."""
        self._has_ended = True

    def add_message(self, target_options: TargetOptions, body: Body, fields: Fields) -> str:
        """Add one message that is neither a request nor a reply. Small ones share batches, whatever their targets."""
        self._require_open()
        # The node checks max_message_size, which a reload can change.
        data = body if type(body) is bytes and len(body) <= MAX_BATCHED else validate_body(body, MAX_BODY)
        if len(data) > MAX_BATCHED:
            return self._add_messages(target_options, [data], fields)[0]
        if target_options is self._last_options and self._last_target:
            target, ttl = self._last_target
        else:
            target = replace_expiry(target_options, None)
            validate_target(target)
            ttl = None if target_options.expiry is None else convert_expiry(target_options.expiry)
        # A mixed batch cannot be uploaded.
        must_be_uniform = self._inline_bytes > MAX_INLINE_CONTENT and (target, ttl) != self._last_target
        if must_be_uniform or not self._builder.has_space_for(target):
            self._seal_batch()
        index = self._builder.add_targeted_message(target, ttl, data, fields)
        self._last_options, self._last_target = target_options, (target, ttl)
        return self._id_prefix + ids.SUFFIXES[index]

    def prepare_request(self, settlements: list[Settlement]) -> PreparedRequest:
        """End the transaction, and return the request for its puts and `settlements`."""
        self._require_open()
        self._has_ended = True
        self._seal_batch()
        request = messaging.Transaction(settlements, [put.request for put in self._puts], ids.generate_batch_id())
        prepared = PreparedRequest(request, self._puts)
        if len(settlements) == 1 and settlements[0].verdict is Verdict.ACK:
            settlements[0].published = prepared.get_message_ids()[:_MAX_LINKED_IDS]
        return prepared

    async def send_commit(self, send_request: Callable[[PreparedRequest], Awaitable[list[Accepted]]]) -> list[str]:
        """Commit through `send_request`, and return `ids`."""
        settlements, run_messages = [], []
        for (verdict, delay, reason), messages in self._messages_by_verdict.items():
            settlements += build_settlements(messages, verdict, delay, reason)
            run_messages += [
                (controller, message, verdict)
                for message in messages
                if (controller := message.received.run_controller)
            ]
        prepared = self.prepare_request(settlements)
        for controller, message, verdict in run_messages:
            if verdict is not Verdict.ACK:
                controller.end_run(message)
        if settlements or prepared.puts:
            self.ids = prepared.get_message_ids(await send_request(prepared))
        for controller, message, _ in run_messages:
            controller.advance_run(message)
        return self.ids

    def _require_open(self) -> None:
        if self._has_ended:
            raise BadRequest("The transaction has ended. Begin another with `client.transaction()`.")

    def _add_verdict(
        self, messages: Message | Iterable[Message], verdict: Verdict, delay: float = 0.0, reason: str | None = None
    ) -> None:
        self._require_open()
        listed_messages = list_messages(messages)
        # This validates the messages now, so that the error is raised by the call that caused it.
        build_settlements(listed_messages, verdict)
        self._messages_by_verdict.setdefault((verdict, delay, reason), []).extend(listed_messages)

    def _add_messages(
        self, target_options: TargetOptions, bodies: Iterable[Body | Outgoing], fields: Fields
    ) -> list[str]:
        self._require_open()
        put = prepare_messages(target_options, bodies, fields, MAX_BODY)
        self._seal_batch()
        self._append_put(put)
        return put.get_message_ids()

    def _seal_batch(self) -> None:
        if self._builder.bodies:
            self._append_put(self._builder.seal_put())
            self._builder = MixedBatchBuilder()
            self._id_prefix = ids.format_id_prefix(self._builder.id)

    def _append_put(self, put: PreparedPut) -> None:
        if self._inline_bytes > MAX_INLINE_CONTENT and put.request.target:
            put.use_uploads()
        if not put.has_uploads:
            self._inline_bytes += put.size
        self._puts.append(put)


class Transaction(TransactionBuilder):
    """The result of `Client.transaction`. Leaving its `with` block commits it, or rolls it back after an exception."""

    def __init__(self, run_commit: Callable[[TransactionBuilder], list[str]]) -> None:
        super().__init__()
        self._run_commit = run_commit

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: Any) -> None:
        if error_type or self._has_ended:
            self.rollback()
        else:
            self.commit()

    def commit(self) -> list[str]:
        """Apply every operation in one synced commit, and return `ids`.

        After any error except `OutcomeUnknown`, none was applied. That error can be passed to `Client.resend`.
        """
        return self._run_commit(self)


class AsyncTransaction(TransactionBuilder):
    """The result of `AsyncClient.transaction`, for `async with`. Only its `commit` is awaited."""

    def __init__(self, send_request: Callable[[PreparedRequest], Awaitable[list[Accepted]]]) -> None:
        super().__init__()
        self._send_request = send_request

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *error: Any) -> None:
        if error_type or self._has_ended:
            self.rollback()
        else:
            await self.commit()

    async def commit(self) -> list[str]:
        """As `Transaction.commit`. Cancelling it does not undo it."""
        return await self.send_commit(self._send_request)
