"""The consumers of one channel, and its delivery tags."""

import secrets
import struct
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any, Final

from pamqp.commands import Basic

from qmgr.client.message import Message
from qmgr.codecs.amqp091_message import encode_message
from qmgr.codecs.amqp091_tables import encode_short_string
from qmgr.errors import BadRequest, PreconditionFailed, QmgrError
from qmgr.protocols.amqp.consumer import Consumer, PrefetchLimit
from qmgr.protocols.amqp.interfaces import UNLIMITED, Outcome
from qmgr.protocols.amqp.session import GetResult
from qmgr.protocols.amqp091.context import REPLY_TO_QUEUE, ChannelContext
from qmgr.protocols.amqp091.errors import ProtocolError, ReplyCode
from qmgr.protocols.amqp091.frames import CONTENT_HEADER_OVERHEAD, FRAME_END, METHOD_FRAME, append_content

_REJECT_REASON: Final = "rejected by an AMQP consumer"
#: Consumer arguments that do not affect which messages a consumer gets.
_IGNORED_ARGUMENTS: Final = frozenset(("x-cancel-on-ha-failover",))
#: Celery changes the limit of running consumers with global=false, unless the server calls itself RabbitMQ. Its
#: library therefore gets the specification's meaning of that flag: a limit for the whole channel.
_CHANNEL_PREFETCH_PRODUCT: Final = "py-amqp"
#: The delivery tag and the flags, after the ids of the class and the method.
_ACK_FIELDS: Final = struct.Struct(">4xQB")
_DELIVER_ID: Final = Basic.Deliver.index.to_bytes(4)
_GET_OK_ID: Final = Basic.GetOk.index.to_bytes(4)


class ChannelConsumers:
    """Handles consume, get, the acknowledgements and basic.qos for one channel."""

    def __init__(self, context: ChannelContext, resolve_queue_name: Callable[[str], str]) -> None:
        self._context = context
        self._resolve_queue_name = resolve_queue_name
        self._consumers: dict[str, Consumer] = {}
        #: Whether a basic.get has not been answered yet, and the function that ends its wait.
        self.has_pending_get = False
        self._cancel_get: Callable[[], None] = lambda: None
        self._last_delivery_tag = 0
        #: By delivery tag, in ascending order.
        self._unacked_messages: dict[int, Message] = {}
        #: The messages that the open transaction settles, by delivery tag.
        self._uncommitted_messages: dict[int, Message] = {}
        #: The limit of each consumer that starts from now on, and the limit that all of them share.
        self._consumer_prefetch_count = 0
        self._channel_prefetch_limit: PrefetchLimit | None = None

    def set_prefetch_limit(self, method: Basic.Qos) -> None:
        """Handle basic.qos."""
        if method.prefetch_size:
            reason = f"basic.qos with prefetch_size={method.prefetch_size} is not implemented. Use prefetch_count."
            raise ProtocolError(ReplyCode.NOT_IMPLEMENTED, reason)
        self._context.send_method(Basic.QosOk)
        if method.global_ or self._context.settings.product == _CHANNEL_PREFETCH_PRODUCT:
            self._ensure_channel_limit().set_max_count(method.prefetch_count)
        else:
            self._consumer_prefetch_count = method.prefetch_count

    def _ensure_channel_limit(self) -> PrefetchLimit:
        if self._channel_prefetch_limit is None:
            self._channel_prefetch_limit = PrefetchLimit()
        return self._channel_prefetch_limit

    def start_consumer(self, method: Basic.Consume) -> None:
        """Handle basic.consume."""
        context = self._context
        consumer_tag = method.consumer_tag or f"amq.ctag-{secrets.token_urlsafe(16)}"
        if consumer_tag in self._consumers:
            reason = f"The consumer tag {consumer_tag!r} is in use on channel {context.number}."
            raise ProtocolError(ReplyCode.NOT_ALLOWED, reason)
        if method.no_local:
            raise BadRequest("basic.consume with no_local=true is not implemented. Clear the flag.")
        selector = _parse_consumer_arguments(method.arguments)
        sink = _ConsumerSink(self, consumer_tag, is_auto_ack=method.no_ack)
        if method.queue == REPLY_TO_QUEUE:
            if not method.no_ack or selector is not None:
                raise PreconditionFailed(f"A consumer of {REPLY_TO_QUEUE} must have no_ack=true, and no selector.")
            if context.reply_address:
                raise PreconditionFailed(f"Channel {context.number} already has a consumer of {REPLY_TO_QUEUE}.")
            consumer = context.session.open_reply_consumer(sink, name=consumer_tag)
            context.reply_address = consumer.queue
        else:
            limits = [PrefetchLimit(self._consumer_prefetch_count), self._ensure_channel_limit()]
            consumer = context.session.open_consumer(
                self._resolve_queue_name(method.queue),
                sink,
                name=consumer_tag,
                selector=selector,
                is_exclusive=method.exclusive,
                is_auto_ack=method.no_ack,
                prefetch_limits=() if method.no_ack else limits,
            )
        self._consumers[consumer_tag] = consumer
        context.send_reply(method, Basic.ConsumeOk, consumer_tag=consumer_tag)
        consumer.set_credit(UNLIMITED)

    def cancel_consumer(self, method: Basic.Cancel) -> None:
        """Handle basic.cancel. The consumer's unacked messages stay with the channel."""
        self._remove_consumer(method.consumer_tag or "")
        self._context.send_reply(method, Basic.CancelOk, consumer_tag=method.consumer_tag)

    def report_cancellation(self, consumer_tag: str, error: QmgrError) -> None:
        """Tell the client that the node has cancelled a consumer."""
        self._remove_consumer(consumer_tag)
        if self._context.settings.accepts_cancel:
            self._context.send_method(Basic.Cancel, consumer_tag=consumer_tag, nowait=True)
        else:
            # The client would otherwise wait forever on a consumer that no longer exists.
            self._context.fail_channel(error, Basic.Consume)

    def _remove_consumer(self, consumer_tag: str) -> None:
        consumer = self._consumers.pop(consumer_tag, None)
        if consumer:
            if consumer.queue == self._context.reply_address:
                self._context.reply_address = None
            consumer.cancel()

    def get_message(self, method: Basic.Get) -> None:
        """Handle basic.get."""
        context = self._context

        def handle_result(result: GetResult | QmgrError) -> None:
            self.has_pending_get = False
            if isinstance(result, QmgrError):
                context.fail_channel(result, Basic.Get)
            elif result.message is None:
                context.send_method(Basic.GetEmpty)
            elif not context.is_open:
                context.session.settle_messages([result.message], Outcome.RELEASE)
            else:
                message_count = min(result.remaining_count, (1 << 32) - 1).to_bytes(4)
                self.send_messages([result.message], _GET_OK_ID, message_count, is_auto_ack=method.no_ack)

        queue = self._resolve_queue_name(method.queue)
        self.has_pending_get = True
        self._cancel_get = context.session.get_message(queue, handle_result, is_auto_ack=method.no_ack)

    def send_messages(self, messages: list[Message], prefix: bytes, suffix: bytes, *, is_auto_ack: bool) -> None:
        """Send each message with a new delivery tag.

        basic.deliver and basic.get-ok both consist of `prefix`, the tag, the flag redelivered, the exchange, the
        routing key and `suffix`.
        """
        channel_number, frame_size = self._context.number, self._context.settings.frame_size
        max_properties_size = frame_size - CONTENT_HEADER_OVERHEAD
        pack_method_start = struct.Struct(f">BHI{len(prefix)}sQ?").pack
        fixed_size, method_end = len(prefix) + 9 + len(suffix), suffix + FRAME_END
        delivery_tags = range(self._last_delivery_tag + 1, self._last_delivery_tag + 1 + len(messages))
        parts: list[bytes] = []
        for delivery_tag, message in zip(delivery_tags, messages, strict=True):
            route, property_list = encode_message(message, max_properties_size)
            is_redelivered = message.received.delivery.attempt > 1
            method_size = fixed_size + len(route)
            method_start = pack_method_start(
                METHOD_FRAME, channel_number, method_size, prefix, delivery_tag, is_redelivered
            )
            parts += method_start, route, method_end
            append_content(parts, channel_number, frame_size, property_list, message.body)
        self._last_delivery_tag += len(messages)
        if not is_auto_ack:
            self._unacked_messages.update(zip(delivery_tags, messages, strict=True))
        self._context.send_frames(parts)

    def accept_deliveries(self, payloads: list[bytes]) -> None:
        """Handle the `payloads` of consecutive basic.ack methods."""
        self._settle_deliveries(map(_ACK_FIELDS.unpack, payloads), Outcome.ACCEPT, None)

    def reject_deliveries(self, method: Basic.Nack | Basic.Reject) -> None:
        """Handle basic.nack or basic.reject."""
        is_multiple = isinstance(method, Basic.Nack) and method.multiple
        outcome, reason = (Outcome.REQUEUE, None) if method.requeue else (Outcome.REJECT, _REJECT_REASON)
        self._settle_deliveries([(method.delivery_tag or 0, is_multiple)], outcome, reason)

    def _settle_deliveries(self, selections: Iterable[tuple[int, int]], outcome: Outcome, reason: str | None) -> None:
        """Settle `selections`, each of which is a delivery tag and flags whose lowest bit means multiple.

        Raises `PreconditionFailed` at an unknown tag, after settling the selections before it.
        """
        context, unacked_messages = self._context, self._unacked_messages
        messages: dict[int, Message] = {}
        try:
            for delivery_tag, flags in selections:
                if flags & 1 and (delivery_tag == 0 or delivery_tag in unacked_messages):
                    tags = list(takewhile(delivery_tag.__ge__, unacked_messages) if delivery_tag else unacked_messages)
                    messages.update(zip(tags, map(unacked_messages.pop, tags), strict=True))
                else:
                    messages[delivery_tag] = unacked_messages.pop(delivery_tag)
        except KeyError as error:
            # Clients match on the words "unknown delivery tag".
            raise PreconditionFailed(f"unknown delivery tag {error}: it is settled, or of another channel.") from None
        finally:
            if context.is_transactional:
                self._uncommitted_messages |= messages
                context.ensure_transaction().settle_messages(list(messages.values()), outcome, reason)
            else:
                context.session.settle_messages(list(messages.values()), outcome, reason)

    def recover_deliveries(self, method: Basic.Recover | Basic.RecoverAsync) -> None:
        """Handle basic.recover or basic.recover-async."""
        if not method.requeue:
            raise ProtocolError(ReplyCode.NOT_IMPLEMENTED, "basic.recover with requeue=false is not implemented.")
        self._requeue_unacked_messages()
        if isinstance(method, Basic.Recover):
            self._context.send_method(Basic.RecoverOk)

    def commit_settlements(self) -> None:
        """Discard the delivery tags that the committed transaction has settled."""
        self._uncommitted_messages.clear()

    def roll_back_settlements(self) -> None:
        """Make the delivery tags that the discarded transaction has settled valid again."""
        if self._uncommitted_messages:
            self._unacked_messages = dict(sorted((self._unacked_messages | self._uncommitted_messages).items()))
            self._uncommitted_messages.clear()

    def close(self) -> None:
        """Cancel the consumers and a waiting get, and requeue the unacked messages."""
        self._cancel_get()
        for consumer_tag in list(self._consumers):
            self._remove_consumer(consumer_tag)
        self._requeue_unacked_messages()

    def drop_messages(self) -> None:
        """Free the unacked messages without settling them. The session's end requeues them."""
        self._unacked_messages.clear()
        self._uncommitted_messages.clear()

    def _requeue_unacked_messages(self) -> None:
        if self._unacked_messages:
            messages = list(self._unacked_messages.values())
            self._unacked_messages.clear()
            self._context.session.settle_messages(messages, Outcome.REQUEUE)


class _ConsumerSink:
    """The `DeliverySink` of one consumer."""

    def __init__(self, consumers: ChannelConsumers, consumer_tag: str, *, is_auto_ack: bool) -> None:
        self._consumers = consumers
        self._consumer_tag = consumer_tag
        self._method_prefix = _DELIVER_ID + encode_short_string(consumer_tag)
        self._is_auto_ack = is_auto_ack

    def deliver_messages(self, messages: list[Message]) -> None:
        self._consumers.send_messages(messages, self._method_prefix, b"", is_auto_ack=self._is_auto_ack)

    def handle_cancellation(self, error: QmgrError) -> None:
        self._consumers.report_cancellation(self._consumer_tag, error)


def _parse_consumer_arguments(arguments: dict[str, Any]) -> str | None:
    """Return the selector in the arguments of basic.consume, or None. Raises `BadRequest` for an unsupported one."""
    for name, value in arguments.items():
        if name == "x-selector":
            if not isinstance(value, str):
                raise BadRequest(f"The consumer argument x-selector must be a string, not {type(value).__name__}.")
        elif name.startswith("x-") and name not in _IGNORED_ARGUMENTS and (name, value) != ("x-priority", 0):
            raise BadRequest(f"The consumer argument {name} is not implemented. Remove it.")
    return arguments.get("x-selector")
