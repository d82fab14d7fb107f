"""The credit and flow control that consumers and browsers share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from qmgr.api.connections import ConsumerInfo
from qmgr.errors import QmgrError
from qmgr.protocols.amqp.context import ConnectionContext
from qmgr.protocols.amqp.deliveries import DeliveredBatch
from qmgr.protocols.amqp.interfaces import UNLIMITED, DeliverySink
from qmgr.protocols.amqp.limits import MAX_DELIVERY_COUNT, Resource
from qmgr.protocols.amqp.output_window import OutputWindow
from qmgr.protocols.amqp.prefetch import PrefetchLimit as PrefetchLimit


@dataclass(frozen=True, slots=True)
class ConsumerOptions:
    """The arguments of `GatewaySession.open_consumer`."""

    #: The name of the local queue, with any alias resolved.
    queue: str
    name: str
    mode: Literal["manual", "auto", "browse"]
    selector: str | None = None
    is_exclusive: bool = False
    #: The limits that the client has set, and those of its connection and token.
    client_limits: tuple[PrefetchLimit, ...] = ()
    node_limits: tuple[PrefetchLimit, ...] = ()


class Consumer(ABC):
    """A consumer or browser. `GatewaySession.open_consumer` creates it, with no credit.

    A change only schedules `_update_request`, so that the sink is never called from within a method.
    """

    def __init__(
        self, context: ConnectionContext, window: OutputWindow, options: ConsumerOptions, sink: DeliverySink
    ) -> None:
        self._context = context
        self._window = window
        self._options = options
        self._sink = sink
        #: The name of the local queue, with any alias resolved.
        self.queue = options.queue
        #: How many more messages may be delivered.
        self.credit = 0
        #: It has no maximum, and counts this consumer's unsettled messages.
        self._own_limit = PrefetchLimit()
        shared_limits = options.client_limits + options.node_limits if options.mode == "manual" else ()
        self._limits = (self._own_limit, *shared_limits)
        self._delivered_count = 0
        self._on_drained: Callable[[], object] | None = None
        self._is_cancelled = False
        self._update_timer = context.create_timer(self._update_request)
        context.record.acquire_resource(Resource.CONSUMERS)
        context.record.consumers[self] = None

    def set_credit(self, credit: int) -> None:
        """Deliver at most `credit` more messages, which may be 0 or `UNLIMITED`. Prefetch limits apply too."""
        self.credit, self._on_drained = max(credit, 0), None
        self._schedule_update()

    def drain_credit(self, on_drained: Callable[[], object]) -> None:
        """Deliver the messages that are available now, then set the credit to 0 and call `on_drained`.

        `set_credit` ends a drain that is in progress, without the call.
        """
        self._on_drained = on_drained
        self._schedule_update()

    def cancel(self) -> None:
        """Stop the deliveries. The messages that were delivered can still be settled. Further calls do nothing."""
        if self._is_cancelled:
            return
        self._is_cancelled = True
        self._update_timer.cancel()
        self._stop_waiting()
        del self._context.record.consumers[self]
        self._context.record.release_resource(Resource.CONSUMERS)
        self._detach_from_queue()

    def get_info(self) -> ConsumerInfo:
        """Return the consumer as listings show it."""
        options = self._options
        return ConsumerInfo(
            connection=self._context.record.id,
            token=self._context.identity.token.name,
            queue=self.queue,
            name=options.name[:256].encode(errors="replace").decode(),
            mode=options.mode,
            exclusive=options.is_exclusive,
            selector=options.selector,
            prefetch=min((limit.max_count for limit in options.client_limits if limit.max_count), default=None),
            unacked=self._own_limit.unsettled_count,
            delivered=self._delivered_count,
            paused=self._get_pause_reason(),
        )

    @abstractmethod
    def _update_request(self) -> None:
        """Request as many messages as may now be delivered, or end the drain."""

    @abstractmethod
    def _detach_from_queue(self) -> None:
        """Release what the cancelled consumer holds in the broker."""

    def _get_pause_reason(self) -> str | None:
        if self._window.is_full:
            return "the client is not reading its connection"
        if not self.credit:
            return "the client has granted no credit"
        for limit in self._limits:
            if not limit.free_count:
                kind = "prefetch limit" if limit in self._options.client_limits else "limit of its connection or token"
                return f"the {kind} is reached, with {limit.unsettled_count:,} unacked"
        return None

    def _schedule_update(self) -> None:
        if not self._is_cancelled:
            self._update_timer.schedule_no_later_than(-math.inf)

    def _stop_waiting(self) -> None:
        self._window.discard_waiter(self._schedule_update)
        for limit in self._limits:
            limit.discard_waiter(self._schedule_update)

    def _get_free_count(self) -> int:
        """Return how many messages may be delivered now. If a limit allows none, an update follows when it does."""
        if self._window.is_full:
            self._window.add_waiter(self._schedule_update)
            return 0
        free_count = min(self.credit, MAX_DELIVERY_COUNT)
        for limit in self._limits:
            limit_free_count = limit.free_count
            if limit_free_count < free_count:
                free_count = limit_free_count
                limit.add_waiter(self._schedule_update)
        return free_count

    def _deliver_batch(self, batch: DeliveredBatch) -> None:
        """Pass `batch` to the sink. The caller has scheduled an update."""
        if batch.messages:
            if self.credit != UNLIMITED:
                self.credit -= len(batch.messages)
            self._delivered_count += len(batch.messages)
            # The consumers that share a limit take turns: this one will wait behind those that have received nothing.
            self._stop_waiting()
            self._window.add_delivered_bytes(batch.size_bytes)
            self._sink.deliver_messages(batch.messages)
            batch.discard_content()

    def _finish_drain(self) -> None:
        on_drained, self._on_drained = self._on_drained, None
        if on_drained:
            self.credit = 0
            on_drained()

    def _abort(self, error: QmgrError) -> None:
        """Cancel the consumer, and pass `error` to the client."""
        if not self._is_cancelled:
            self.cancel()
            self._sink.handle_cancellation(error)
