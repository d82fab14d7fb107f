"""Routes the publishes of one connection, and stores them in the node's shared batches."""

from functools import lru_cache
from typing import cast

from qmgr.api.limits import MAX_BATCHED, MAX_INLINE
from qmgr.client.batch_builder import BatchBuilder
from qmgr.client.prepared import PreparedPut, PreparedRequest
from qmgr.client.targets import TargetOptions, validate_target
from qmgr.errors import NoSpace, QmgrError, UnknownQueue
from qmgr.protocols.amqp.context import ConnectionContext
from qmgr.protocols.amqp.interfaces import ParsedMessage, PublishCallback, PublishResult, PublishStatus
from qmgr.protocols.amqp.limits import MAX_PENDING_PUBLISH_BYTES, MAX_PENDING_PUBLISHES
from qmgr.protocols.amqp.routing import MessageRouter
from qmgr.protocols.amqp.space_monitor import SpaceMonitor
from qmgr.server.put_batcher import PutBatcher, PutRun, StoredBatch


class PublishLoad:
    """The publishes of all connections that have no result yet."""

    __slots__ = ("message_count", "size_bytes")

    def __init__(self) -> None:
        self.message_count = self.size_bytes = 0


class PublishPipeline:
    """The state that the publishers of one connection share."""

    def __init__(
        self,
        context: ConnectionContext,
        router: MessageRouter,
        space_monitor: SpaceMonitor,
        batcher: PutBatcher,
        load: PublishLoad,
    ) -> None:
        self.context = context
        self.router = router
        self.space_monitor = space_monitor
        self.batcher = batcher
        self.load = load
        #: The connection's newest run, until it has all its results.
        self.last_run: PutRun | None = None

    def flush_publishes(self) -> None:
        """Store the connection's pending publishes now."""
        if self.last_run:
            self.batcher.store_through(self.last_run)


class _PublishRun(PutRun):
    """Consecutive publishes of one publisher, with the same route and priority."""

    __slots__ = (
        "_publisher",
        "exchange",
        "is_blocking",
        "is_mandatory",
        "routing_key",
        "size_bytes",
        "tags",
        "unroutable_tags",
    )

    def __init__(
        self,
        publisher: "Publisher",
        target_options: TargetOptions,
        exchange: str,
        routing_key: str,
        *,
        is_mandatory: bool,
    ) -> None:
        super().__init__(target_options)
        self._publisher = publisher
        self.exchange = exchange
        self.routing_key = routing_key
        self.is_mandatory = is_mandatory
        self.tags: list[object] = []
        #: The publishes after this run that were unroutable. Their result must follow the run's.
        self.unroutable_tags: list[object] = []
        self.size_bytes = 0
        #: The connection waits for the run's results.
        self.is_blocking = False

    def authorize(self) -> None:
        self._publisher.pipeline.router.reauthorize_target(
            self.exchange, self.routing_key, cast(ParsedMessage, self.messages[0]), self.target_options
        )

    def handle_stored(self, count: int, batch: StoredBatch, start_index: int) -> None:
        if self._publisher.pipeline.router.has_lost_queues(self.target_options):
            self.handle_rejection(count, UnknownQueue("Every queue of the route has been deleted."))
        else:
            self._publisher.complete_run(self, count, PublishStatus.STORED)

    def handle_rejection(self, count: int, error: QmgrError) -> None:
        if isinstance(error, UnknownQueue) and not self.is_mandatory:
            self._publisher.pipeline.router.record_dropped_publishes(self.exchange, self.routing_key, count)
        self._publisher.complete_run(self, count, error)


class Publisher:
    """A stream of publishes whose results go to one callback. `GatewaySession.create_publisher` creates it."""

    def __init__(self, pipeline: PublishPipeline, on_result: PublishCallback) -> None:
        self.pipeline = pipeline
        self._on_result = on_result
        self._route_message = pipeline.router.route_message
        #: The newest run that lacks a result, with its route and priority.
        self._run: _PublishRun | None = None
        self._route: TargetOptions | None = None
        self._priority: int | None = None

    def publish_message(
        self, exchange: str, routing_key: str, message: ParsedMessage, tag: object, *, is_mandatory: bool = False
    ) -> None:
        """Route and store `message`, of any size, and pass `tag` to the callback with the result.

        With the exchange "", `routing_key` is a queue, an alias, QUEUE@NODE or a direct reply address. Raises
        `NotFound` if the exchange does not exist and `Forbidden` if the token may not publish there. The callback is
        then not called for this message. `is_mandatory` means that the caller tells the client if the message is
        unroutable. Otherwise such a message is recorded as dropped.
        """
        route, run, pipeline = self._route_message(exchange, routing_key, message), self._run, self.pipeline
        if route is None:
            if not is_mandatory:
                pipeline.router.record_dropped_publishes(exchange, routing_key)
            if run is None:
                self._on_result([tag], PublishStatus.UNROUTABLE)
            else:
                run.unroutable_tags.append(tag)
                self._route = None
            return
        size_bytes = len(message.body)
        if size_bytes > MAX_BATCHED:
            unreported_route = None if is_mandatory else (exchange, routing_key)
            self._publish_large_message(apply_priority(route, message.priority), message, tag, unreported_route)
            return
        if (
            run is not pipeline.batcher.open_run
            or run is None
            or route is not self._route
            or message.priority != self._priority
            or is_mandatory is not run.is_mandatory
        ):
            self._route, self._priority = route, message.priority
            run = _PublishRun(
                self, apply_priority(route, message.priority), exchange, routing_key, is_mandatory=is_mandatory
            )
            self._run = pipeline.last_run = run
            pipeline.batcher.add_run(run)
        run.messages.append(message)
        run.tags.append(tag)
        run.size_bytes += size_bytes
        load = pipeline.load
        load.message_count += 1
        load.size_bytes += size_bytes
        is_overloaded = load.message_count >= MAX_PENDING_PUBLISHES or load.size_bytes >= MAX_PENDING_PUBLISH_BYTES
        if is_overloaded and not run.is_blocking:
            run.is_blocking = True
            pipeline.context.blocking_count += 1

    def complete_run(self, run: _PublishRun, count: int, result: PublishResult) -> None:
        """Report `result` for the `count` messages of `run` that precede its `result_count`."""
        pipeline, tags = self.pipeline, run.tags
        is_complete = run.result_count == len(tags)
        if is_complete:
            pipeline.load.message_count -= len(tags)
            pipeline.load.size_bytes -= run.size_bytes
            pipeline.context.blocking_count -= run.is_blocking
            if self._run is run:
                self._run = None
            if pipeline.last_run is run:
                pipeline.last_run = None
        self._report_result(tags[run.result_count - count : run.result_count], result, run.target_options)
        if is_complete and run.unroutable_tags:
            self._report_result(run.unroutable_tags, PublishStatus.UNROUTABLE, run.target_options)

    def _report_result(self, tags: list[object], result: PublishResult, target_options: TargetOptions) -> None:
        context = self.pipeline.context
        if context.is_closed:
            return
        if result is PublishStatus.STORED:
            context.record.published_count += len(tags)
        elif isinstance(result, UnknownQueue):
            # The queue was deleted after the message was routed.
            result = PublishStatus.UNROUTABLE
        elif isinstance(result, NoSpace):
            self.pipeline.space_monitor.block_connection(target_options, result)
        self._on_result(tags, result)

    def _publish_large_message(
        self,
        target_options: TargetOptions,
        message: ParsedMessage,
        tag: object,
        unreported_route: tuple[str, str] | None,
    ) -> None:
        """Store `message`. `unreported_route` is its exchange and routing key, or None if it is mandatory."""

        def handle_result(result: object) -> None:
            if unreported_route and isinstance(result, UnknownQueue):
                self.pipeline.router.record_dropped_publishes(*unreported_route)
            self._report_result(
                [tag], result if isinstance(result, QmgrError) else PublishStatus.STORED, target_options
            )

        self.pipeline.flush_publishes()
        try:
            put = prepare_large_message(target_options, message)
        except QmgrError as error:
            handle_result(error)
        else:
            self.pipeline.context.start_blocking_call(PreparedRequest(put.request, [put]), handle_result)


def apply_priority(route: TargetOptions, priority: int | None) -> TargetOptions:
    """Return `route` with `priority`."""
    return route if priority is None else _replace_priority(route, priority)


@lru_cache(maxsize=1024)
def _replace_priority(route: TargetOptions, priority: int) -> TargetOptions:
    return route._replace(priority=priority)


def prepare_large_message(
    target_options: TargetOptions, message: ParsedMessage, inline: int = MAX_INLINE
) -> PreparedPut:
    """Return the put of `message`, which has a batch of its own. Content above `inline` bytes is uploaded."""
    target = validate_target(target_options._replace(expiry=message.ttl and message.ttl / 1000))
    return PreparedPut(target, [BatchBuilder().seal_single_message(message.body, message.fields)], inline=inline)
