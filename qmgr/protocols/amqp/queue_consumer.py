"""Pushes the messages of one queue to a client, by keeping one get pending for as many as the client may receive.

The consumer holds a run of each ordering key of its unsettled messages, and so receives that key's later messages.

A suspected poison message is delivered in isolation: once the consumer has settled its other messages, and with none
after it until it is settled too. A consumer that acks in batches would then wait forever. So if it settles nothing
within the isolation timeout, deliveries continue, and a lost connection no longer counts as that message's failure.
"""

from collections.abc import Callable
from typing import Final, cast

from qmgr.api.limits import MAX_DURATION
from qmgr.api.messaging import Delivery, Get
from qmgr.broker.objects.registry import ConsumerRegistration
from qmgr.broker.session import Call
from qmgr.errors import NotFound, QmgrError
from qmgr.protocols.amqp.consumer import Consumer, ConsumerOptions
from qmgr.protocols.amqp.context import ConnectionContext
from qmgr.protocols.amqp.deliveries import LEASE_DURATION, DeliveryTracker
from qmgr.protocols.amqp.interfaces import DeliverySink
from qmgr.protocols.amqp.output_window import OutputWindow
from qmgr.server import authorization

#: In seconds. The timeout doubles with each attempt of the message, so that a slow handler's crash is attributed too.
MIN_ISOLATION_TIMEOUT: Final = 0.5
MAX_ISOLATION_TIMEOUT: Final = 16.0
#: A message is first delivered in isolation at this attempt: after one requeue and one lost lease.
_FIRST_ISOLATED_ATTEMPT: Final = 3


class QueueConsumer(Consumer):
    """A consumer whose messages are leased."""

    def __init__(
        self,
        context: ConnectionContext,
        window: OutputWindow,
        tracker: DeliveryTracker,
        options: ConsumerOptions,
        sink: DeliverySink,
    ) -> None:
        super().__init__(context, window, options, sink)
        self._tracker = tracker
        self._network = context.broker.network
        self._pending_get: tuple[Get, Call] | None = None
        #: While the consumer waits to isolate a suspect: the monotonic time at which that wait ends.
        self._isolation_deadline: float | None = None
        self._isolation_timeout = MIN_ISOLATION_TIMEOUT
        #: An isolation has timed out, and only suspects have been delivered since.
        self._skips_isolation = False
        self._registration: ConsumerRegistration | None = None
        try:
            self._registration = context.broker.context.objects.add_consumer(
                options.queue, context.session, self._handle_queue_deletion, is_exclusive=options.is_exclusive
            )
        except QmgrError:
            self.cancel()
            raise

    def _detach_from_queue(self) -> None:
        self._cancel_get()
        if self._registration:
            # Removing the last consumer may delete the queue, and the earlier settlements must apply first.
            self._tracker.flush_settlements()
            self._registration.remove()

    def _handle_queue_deletion(self) -> None:
        self._registration = None
        self._abort(NotFound(f"The queue {self.queue} has been deleted."))

    def _get_pause_reason(self) -> str | None:
        if self._isolation_deadline is not None:
            return "a suspected poison message must be delivered in isolation"
        return super()._get_pause_reason()

    def _update_request(self) -> None:
        is_draining = self._on_drained is not None
        if is_draining:
            self._isolation_deadline = None
        free_count = 0 if self._is_isolating() else self._get_free_count()
        is_prefetch = bool(self._own_limit.unsettled_count) and not (self._skips_isolation or is_draining)
        if self._pending_get and self._pending_get[0].wait and free_count and not is_draining:
            # The request is changed in place, so that the consumer keeps its position among those that wait.
            request = self._pending_get[0]
            request.max_count, request.ahead = free_count, is_prefetch
            return
        self._cancel_get()
        if free_count:
            wait = 0.0 if is_draining else MAX_DURATION
            request = Get(self.queue, free_count, wait, LEASE_DURATION, ahead=is_prefetch, accepts_mixed=True)
            request.selector, request.shares_evenly = self._options.selector, True
            self._start_get(request)
        elif not (self.credit and self._window.is_full):
            self._finish_drain()

    def _is_isolating(self) -> bool:
        """Return whether deliveries must wait for a settlement. If so, an update follows at that or at the timeout."""
        if self._isolation_deadline is None:
            return False
        if self._own_limit.unsettled_count:
            if self._context.broker.timers.now() < self._isolation_deadline:
                self._own_limit.add_waiter(self._extend_isolation)
                self._update_timer.schedule_no_later_than(self._isolation_deadline)
                return True
            self._skips_isolation = True
        self._isolation_deadline = None
        return False

    def _begin_isolation(self) -> None:
        self._isolation_deadline = self._context.broker.timers.now() + self._isolation_timeout

    def _extend_isolation(self) -> None:
        if self._isolation_deadline is not None:
            self._begin_isolation()
            self._schedule_update()

    def _start_get(self, request: Get) -> None:
        def handle_result(result: list[Delivery] | QmgrError) -> None:
            if self._pending_get is pending_get:
                self._pending_get = None
                self._handle_get_result(request, result)

        call = Call(self._context.session, cast(Callable[[object], None], handle_result))
        call.run_holder = self
        pending_get = self._pending_get = request, call
        self._context.broker.handle_request(request, call)

    def _cancel_get(self) -> None:
        pending_get, self._pending_get = self._pending_get, None
        if pending_get:
            pending_get[1].cancel()

    def _handle_get_result(self, request: Get, result: list[Delivery] | QmgrError) -> None:
        if isinstance(result, QmgrError):
            self._abort(result)
            return
        self._schedule_update()
        if result:
            self._deliver_result(result)
        elif request.ahead:
            self._begin_isolation()
        elif not request.wait:
            self._finish_drain()

    def _deliver_result(self, deliveries: list[Delivery]) -> None:
        error = self._find_authorization_error()
        # Another consumer may have used a shared limit since the get began.
        free_count = 0 if error else self._get_free_count()
        is_auto_ack = self._options.mode == "auto"
        batch = self._tracker.track_deliveries(deliveries, free_count, None if is_auto_ack else self._limits)
        if error:
            self._abort(error)
            return
        last_delivery = deliveries[-1]
        if not last_delivery.alone:
            self._skips_isolation, self._isolation_timeout = False, MIN_ISOLATION_TIMEOUT
        elif batch.messages and not self._skips_isolation:
            exponent = min(max(last_delivery.attempt - _FIRST_ISOLATED_ATTEMPT, 0), 16)
            self._isolation_timeout = min(MIN_ISOLATION_TIMEOUT * 2**exponent, MAX_ISOLATION_TIMEOUT)
            self._begin_isolation()
        self._deliver_batch(batch)

    def _find_authorization_error(self) -> QmgrError | None:
        """Return why the token may no longer consume, which only a reload can cause."""
        context = self._context
        if self._network is not context.broker.network:
            self._network = context.broker.network
            try:
                authorization.require_consumer(context.identity, context.broker.context, self.queue)
            except QmgrError as error:
                return error
        return None
