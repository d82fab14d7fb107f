"""The state of one authenticated AMQP connection, and the operations that it may perform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

from qmgr.api.messaging import Delivery, Get
from qmgr.api.objects import DeclareQueue
from qmgr.api.request import Request
from qmgr.broker.core import Broker
from qmgr.broker.objects.queue_limits import count_ready_messages
from qmgr.client.message import Message
from qmgr.client.prepared import PreparedRequest
from qmgr.errors import Conflict, QmgrError, QuotaExceeded
from qmgr.handlers.gets import resolve_local_queue
from qmgr.protocols.amqp.browser import Browser
from qmgr.protocols.amqp.consumer import Consumer, ConsumerOptions
from qmgr.protocols.amqp.context import ConnectionContext
from qmgr.protocols.amqp.deliveries import LEASE_DURATION, DeliveryTracker
from qmgr.protocols.amqp.interfaces import (
    ClientTransport,
    CloseCause,
    DeliverySink,
    Outcome,
    PublishCallback,
    SessionListener,
)
from qmgr.protocols.amqp.limits import MAX_UNSETTLED_PER_CONNECTION, MAX_UNSETTLED_PER_TOKEN, Resource
from qmgr.protocols.amqp.output_window import OutputWindow
from qmgr.protocols.amqp.prefetch import PrefetchLimit
from qmgr.protocols.amqp.publisher import Publisher, PublishLoad, PublishPipeline
from qmgr.protocols.amqp.queue_consumer import QueueConsumer
from qmgr.protocols.amqp.routing import MessageRouter
from qmgr.protocols.amqp.space_monitor import SpaceMonitor
from qmgr.protocols.amqp.transaction import Transaction
from qmgr.queues.local import LocalQueue
from qmgr.selector import compile_selector
from qmgr.server import authorization
from qmgr.server.authentication import Identity
from qmgr.server.client_registry import ClientRegistry
from qmgr.server.connection_info import ConnectionInfo
from qmgr.server.put_batcher import PutBatcher

R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class SharedState:
    """What the sessions of one node share."""

    broker: Broker
    batcher: PutBatcher
    registry: ClientRegistry
    publish_load: PublishLoad = field(default_factory=PublishLoad)
    #: The limit on the unsettled messages of each token.
    token_limits: WeakKeyDictionary[Identity, PrefetchLimit] = field(default_factory=WeakKeyDictionary)
    #: The listeners of the open sessions, by connection id.
    listeners: dict[int, SessionListener] = field(default_factory=dict)


class GetResult(NamedTuple):
    """The result of `GatewaySession.get_message`."""

    #: None if no message is available.
    message: Message | None
    #: The number of messages that remain ready in the queue.
    remaining_count: int


class GatewaySession:
    """One connection's access to the broker. `Gateway.open_session` creates it."""

    def __init__(
        self,
        shared_state: SharedState,
        identity: Identity,
        connection_info: ConnectionInfo,
        transport: ClientTransport,
        listener: SessionListener,
    ) -> None:
        self.identity = identity
        self._listener = listener
        self._shared_state = shared_state
        self._record = shared_state.registry.register_connection(identity, connection_info, self._close_connection)
        self._context = context = ConnectionContext(shared_state.broker, self._record)
        self._router = MessageRouter(context)
        self._pipeline = PublishPipeline(
            context, self._router, SpaceMonitor(context, listener), shared_state.batcher, shared_state.publish_load
        )
        self._tracker = DeliveryTracker(context, self._pipeline.flush_publishes)
        self._window = OutputWindow(context, transport)
        connection_limit = PrefetchLimit(MAX_UNSETTLED_PER_CONNECTION)
        token_limit = shared_state.token_limits.setdefault(identity, PrefetchLimit(MAX_UNSETTLED_PER_TOKEN))
        self._node_limits = connection_limit, token_limit
        #: Counts the unsettled messages of `get_message`.
        self._get_limit = PrefetchLimit()
        self._record.count_unacked = lambda: connection_limit.unsettled_count
        shared_state.listeners[self._record.id] = listener

    @property
    def is_waiting(self) -> bool:
        """Whether an operation is still in progress, so that the protocol must not handle the next frame yet."""
        return self._context.blocking_count > 0 and not self._context.is_closed

    def set_client_name(self, name: str, *, is_unique: bool = False) -> None:
        """Set the name that the client gives itself, for listings and for subscriptions with `no_local`.

        With `is_unique`, raises `Conflict` if another connection of the token has that name.
        """
        for record in self._shared_state.registry.records.values() if is_unique else ():
            if record.client_name == name and record.identity is self.identity and record is not self._record:
                raise Conflict(f"The client id {name[:200]!r} is in use by {record.info.remote_address}.")
        self._record.client_name = name

    def acquire_resource(self, resource: Resource, amount: int = 1) -> None:
        """Charge `amount` to the token, or raise `QuotaExceeded`. Closing the session releases what remains.

        A protocol charges its `CHANNELS`, and the `BUFFERED_BYTES` of messages that arrive in several frames.
        """
        if not self._context.is_closed:
            self._record.acquire_resource(resource, amount)

    def release_resource(self, resource: Resource, amount: int = 1) -> None:
        """Release `amount`, which `acquire_resource` has charged."""
        self._record.release_resource(resource, amount)

    def create_publisher(self, on_result: PublishCallback) -> Publisher:
        """Return a publisher that passes its results to `on_result`. It needs no closing."""
        return Publisher(self._pipeline, on_result)

    def check_destination(self, exchange: str, routing_key: str) -> None:
        """Raise `NotFound` unless the exchange, or for "" the queue, exists, and `Forbidden` if it is not allowed."""
        self._router.require_destination(exchange, routing_key)

    def resolve_topic(self, topic: str) -> tuple[str, str]:
        """Return the exchange and the routing key that publish to the JMS topic `topic`. Raises `Forbidden`."""
        return self._router.resolve_topic(topic)

    def call_handler(self, request: Request[R], on_result: Callable[[R | QmgrError], object]) -> None:
        """Authorize and run a request of `qmgr.api.objects`, and pass its reply or its error to `on_result`."""
        try:
            authorization.require_access(self.identity, request.access)
        except QmgrError as error:
            on_result(error)
            return
        self.flush()
        self._context.start_blocking_call(PreparedRequest(request), on_result)

    def open_consumer(
        self,
        queue: str,
        sink: DeliverySink,
        *,
        name: str,
        selector: str | None = None,
        is_browser: bool = False,
        is_exclusive: bool = False,
        is_auto_ack: bool = False,
        prefetch_limits: Sequence[PrefetchLimit] = (),
    ) -> Consumer:
        """Return a consumer of `queue`, which has no credit yet. `name` is its tag or link name, for listings.

        The messages of a browser stay in the queue, and need no settlement. With `is_auto_ack`, a message is accepted
        as it is delivered. Raises `NotFound`, `Forbidden` (also for a conflict with an exclusive consumer),
        `QuotaExceeded`, or `BadRequest` for a remote queue or an invalid selector.
        """
        self.flush()
        if selector is not None:
            compile_selector(selector)
        options = ConsumerOptions(
            queue=self._resolve_queue(queue).name,
            name=name,
            mode="browse" if is_browser else "auto" if is_auto_ack else "manual",
            selector=selector,
            is_exclusive=is_exclusive,
            client_limits=tuple(prefetch_limits),
            node_limits=self._node_limits,
        )
        if is_browser:
            return Browser(self._context, self._window, options, sink)
        return QueueConsumer(self._context, self._window, self._tracker, options, sink)

    def open_reply_consumer(self, sink: DeliverySink, *, name: str) -> Consumer:
        """Return an auto-ack consumer for direct reply-to, which has no credit yet.

        Its `queue` is an address "amq.rabbitmq.reply-to.XXX", to which every token may publish until it is cancelled.
        """
        request = DeclareQueue(exclusive=True, auto_delete=True, name_prefix="amq.rabbitmq.reply-to.")
        return self.open_consumer(self._context.call_immediately(request).name, sink, name=name, is_auto_ack=True)

    def get_message(
        self, queue: str, on_result: Callable[[GetResult | QmgrError], object], *, is_auto_ack: bool = False
    ) -> Callable[[], None]:
        """Deliver one message of `queue` if one is available now. Encode it within `on_result`, as for a consumer.

        While the client has too much unread output, the get waits, and later operations overtake it. The returned
        function cancels such a wait.
        """

        def try_get() -> None:
            if self._window.is_full:
                self._window.add_waiter(schedule_get)
            else:
                self._start_get(queue, on_result, is_auto_ack=is_auto_ack)

        def resume_get() -> None:
            # A get that is in progress has not been counted in the window yet.
            if self.is_waiting:
                schedule_get()
            else:
                try_get()

        def cancel_wait() -> None:
            self._window.discard_waiter(schedule_get)
            timer.cancel()

        timer = self._context.create_timer(resume_get)
        schedule_get = partial(timer.schedule_after, 0)
        self.flush()
        try_get()
        return cancel_wait

    def _start_get(
        self, queue: str, on_result: Callable[[GetResult | QmgrError], object], *, is_auto_ack: bool
    ) -> None:
        limits = None if is_auto_ack else (self._get_limit, *self._node_limits)
        try:
            local_queue = self._resolve_queue(queue)
            _require_free_count(limits or ())
        except QmgrError as error:
            on_result(error)
            return

        def handle_result(result: list[Delivery] | QmgrError) -> None:
            if isinstance(result, QmgrError):
                on_result(result)
                return
            batch = self._tracker.track_deliveries(result, 1, limits)
            self._window.add_delivered_bytes(batch.size_bytes)
            on_result(GetResult(batch.messages[0] if batch.messages else None, count_ready_messages(local_queue)))
            batch.discard_content()

        request = Get(local_queue.name, lease=LEASE_DURATION, accepts_mixed=True)
        self._context.start_blocking_call(PreparedRequest(request), handle_result)

    def settle_messages(self, messages: list[Message], outcome: Outcome, reason: str | None = None) -> None:
        """Settle `messages`, which this session has delivered. Those that are already settled are ignored.

        It cannot fail. To reply only once the settlement is durable, call `flush` and then write the reply.
        """
        self._tracker.settle_messages(messages, outcome, reason)

    def begin_transaction(self) -> Transaction:
        """Return a new transaction. Raises `QuotaExceeded`."""
        return Transaction(self._pipeline, self._tracker)

    def flush(self) -> None:
        """Apply the earlier publishes and settlements now, and report their results. Call it before a close reply."""
        self._pipeline.flush_publishes()
        self._tracker.flush_settlements()

    def close(self, *, is_clean: bool) -> None:
        """End the session: requeue its unsettled messages, roll back its transactions and delete its exclusive queues.

        `is_clean` means that the client closed the connection with the protocol's handshake. Otherwise a message may
        have crashed it. No callback is called afterwards, and further calls do nothing.
        """
        context = self._context
        if context.is_closed:
            return
        context.is_closed = True
        del self._shared_state.listeners[self._record.id]
        self.flush()
        for consumer in list(self._record.consumers):
            cast(Consumer, consumer).cancel()
        self._tracker.requeue_all(is_clean=is_clean, on_done=partial(context.broker.end_session, context.session))
        self._record.unregister()

    def _close_connection(self, cause: CloseCause, reason: str) -> None:
        self.flush()
        self.close(is_clean=True)
        self._listener.close_connection(cause, reason)

    def _resolve_queue(self, name: str) -> LocalQueue:
        """Return the local queue that `name` resolves to, if the token may consume from it."""
        handler_context = self._context.broker.context
        queue = resolve_local_queue(handler_context, name, self._context.session)
        authorization.require_consumer(self.identity, handler_context, queue.name)
        return queue


def _require_free_count(limits: Sequence[PrefetchLimit]) -> None:
    for limit in limits:
        if not limit.free_count:
            raise QuotaExceeded(
                f"The connection or its token has reached its limit of {limit.max_count:,} unacked messages. "
                "Settle some of them first."
            )
