"""Translates the methods of the classes exchange and queue to the requests of `qmgr.api.objects`."""

from collections.abc import Callable
from typing import Any, Final

from pamqp.base import Frame as Method
from pamqp.commands import Exchange, Queue

from qmgr.api import objects
from qmgr.api.request import Request
from qmgr.errors import NotFound, QmgrError
from qmgr.protocols.amqp091.context import REPLY_TO_QUEUE, ChannelContext
from qmgr.protocols.amqp091.errors import ProtocolError, ReplyCode

_MAX_COUNT: Final = (1 << 32) - 1


class Declarations:
    """Declares, binds and deletes for one channel."""

    def __init__(self, context: ChannelContext) -> None:
        self._context = context
        self._last_declared_queue = ""

    def resolve_queue_name(self, name: str) -> str:
        """Return `name` or, if that is empty, the queue that the channel declared last. Raises `NotFound`."""
        if not (name or self._last_declared_queue):
            raise NotFound("The queue name is empty, and this channel has not declared a queue.")
        return name or self._last_declared_queue

    def declare_exchange(self, method: Exchange.Declare) -> None:
        """Handle exchange.declare."""
        request = objects.DeclareExchange(
            name=method.exchange,
            type=objects.ExchangeType.DIRECT if method.passive else _parse_exchange_type(method.exchange_type),
            passive=method.passive,
            durable=method.durable,
            auto_delete=method.auto_delete,
            internal=method.internal,
            arguments=method.arguments,
        )
        self._call_handler(method, request, Exchange.DeclareOk)

    def delete_exchange(self, method: Exchange.Delete) -> None:
        """Handle exchange.delete."""
        self._call_handler(method, objects.DeleteExchange(method.exchange, method.if_unused), Exchange.DeleteOk)

    def change_exchange_binding(self, method: Exchange.Bind | Exchange.Unbind) -> None:
        """Handle exchange.bind or exchange.unbind."""
        is_bind = isinstance(method, Exchange.Bind)
        request_class = objects.Bind if is_bind else objects.Unbind
        request = request_class(
            method.source, method.destination, method.routing_key, method.arguments, to_exchange=True
        )
        self._call_handler(method, request, Exchange.BindOk if is_bind else Exchange.UnbindOk)

    def declare_queue(self, method: Queue.Declare) -> None:
        """Handle queue.declare."""
        if method.queue == REPLY_TO_QUEUE:
            self._context.send_reply(method, Queue.DeclareOk, queue=REPLY_TO_QUEUE, consumer_count=1)
            return

        def record_declaration(reply: objects.QueueDeclared) -> dict[str, Any]:
            self._last_declared_queue = method.queue or reply.name
            return {
                "queue": self._last_declared_queue,
                "consumer_count": reply.consumer_count,
            } | _build_count_field(reply.message_count)

        request = objects.DeclareQueue(
            name=self.resolve_queue_name(method.queue) if method.passive else method.queue,
            passive=method.passive,
            durable=method.durable,
            exclusive=method.exclusive,
            auto_delete=method.auto_delete,
            arguments=method.arguments,
        )
        self._call_handler(method, request, Queue.DeclareOk, record_declaration)

    def delete_queue(self, method: Queue.Delete) -> None:
        """Handle queue.delete."""
        request = objects.DeleteQueue(self.resolve_queue_name(method.queue), method.if_unused, method.if_empty)
        self._call_handler(method, request, Queue.DeleteOk, _build_count_field)

    def purge_queue(self, method: Queue.Purge) -> None:
        """Handle queue.purge."""
        request = objects.PurgeQueue(self.resolve_queue_name(method.queue))
        self._call_handler(method, request, Queue.PurgeOk, _build_count_field)

    def change_queue_binding(self, method: Queue.Bind | Queue.Unbind) -> None:
        """Handle queue.bind or queue.unbind."""
        is_bind = isinstance(method, Queue.Bind)
        queue = self.resolve_queue_name(method.queue)
        routing_key = method.routing_key if method.queue or method.routing_key else queue
        request = (objects.Bind if is_bind else objects.Unbind)(method.exchange, queue, routing_key, method.arguments)
        self._call_handler(method, request, Queue.BindOk if is_bind else Queue.UnbindOk)

    def _call_handler(
        self,
        method: Method,
        request: Request[Any],
        reply_class: type[Method],
        build_fields: Callable[[Any], dict[str, Any]] = lambda result: {},
    ) -> None:
        def handle_result(result: object) -> None:
            if isinstance(result, QmgrError):
                self._context.fail_channel(result, type(method))
            else:
                self._context.send_reply(method, reply_class, **build_fields(result))

        self._context.session.call_handler(request, handle_result)


def _build_count_field(message_count: int) -> dict[str, Any]:
    return {"message_count": min(message_count, _MAX_COUNT)}


def _parse_exchange_type(name: str) -> objects.ExchangeType:
    try:
        return objects.ExchangeType(name)
    except ValueError:
        reason = f"Unknown exchange type {name!r}. The types are {', '.join(objects.ExchangeType)}."
        raise ProtocolError(ReplyCode.COMMAND_INVALID, reason) from None
