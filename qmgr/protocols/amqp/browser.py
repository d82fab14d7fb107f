"""Sends copies of a queue's messages to a client, and leaves them in the queue."""

from typing import Final

from qmgr.errors import QmgrError
from qmgr.handlers.queue_cursor import QueueCursor
from qmgr.protocols.amqp.consumer import Consumer, ConsumerOptions
from qmgr.protocols.amqp.context import ConnectionContext
from qmgr.protocols.amqp.deliveries import DeliveredBatch, TrackedDelivery
from qmgr.protocols.amqp.interfaces import DeliverySink
from qmgr.protocols.amqp.output_window import OutputWindow
from qmgr.server import authorization

#: Seconds after which a browser that has reached the end of its queue checks for new messages.
POLL_INTERVAL: Final = 0.25


class Browser(Consumer):
    """A consumer that takes no leases."""

    def __init__(
        self, context: ConnectionContext, window: OutputWindow, options: ConsumerOptions, sink: DeliverySink
    ) -> None:
        self._cursor = QueueCursor(context.broker.context, options.queue, context.session, options.selector)
        super().__init__(context, window, options, sink)

    def _detach_from_queue(self) -> None:
        return

    def _update_request(self) -> None:
        context, free_count = self._context, self._get_free_count()
        if not free_count:
            if not self.credit:
                self._finish_drain()
            return
        try:
            authorization.require_consumer(context.identity, context.broker.context, self.queue)
            deliveries, has_reached_end = self._cursor.read_messages(free_count)
        except QmgrError as error:
            self._abort(error)
            return
        batch = DeliveredBatch()
        for delivery in deliveries:
            messages = batch.add_delivery(TrackedDelivery(delivery))
            if delivery.large:
                messages[0].body = b"".join(delivery.large)
        context.record.delivered_count += len(batch.messages)
        self._update_timer.schedule_no_later_than(context.broker.timers.now() + POLL_INTERVAL * has_reached_end)
        self._deliver_batch(batch)
        if has_reached_end and not self._is_cancelled:
            self._finish_drain()
