"""Sends and receives fleet messages, and cancels those that have been superseded."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Final, TypeVar

import msgspec

from qmgr.api.address import Address
from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.broker.session import Session
from qmgr.client.batch_builder import BatchBuilder
from qmgr.client.message import Message
from qmgr.errors import LeaseLost
from qmgr.fleet import wire
from qmgr.queues.enqueue import create_entry, enqueue, write_blob
from qmgr.queues.send_subqueue import SendSubqueue
from qmgr.server.runtime import Runtime
from qmgr.server.service import OriginGuard
from qmgr_channels import framing
from qmgr_channels.envelope import Envelope
from qmgr_channels.timers import Timer

T = TypeVar("T")
#: Receives a message's origin and decoded body. Changes after its last `await` commit together with the ack.
Handler = Callable[[str, T], Awaitable[None] | None]
#: As `Handler`, but it receives the whole message instead of its origin.
MessageHandler = Callable[[Message, T], Awaitable[None] | None]
#: Returns the headers for a queue, a destination node and an encoded body.
HeaderFactory = Callable[[str, str, bytes], Mapping[str, bytes]]

PRIORITY: Final = 9
SWEEP_INTERVAL: Final = 5.0
_RECEIVE_BATCH_SIZE: Final = 100
_UNLIMITED: Final = 1 << 62


class FleetMessenger:
    """The fleet's transport over the reserved queues."""

    def __init__(self, runtime: Runtime, create_headers: HeaderFactory = lambda *_: {}) -> None:
        self._create_headers = create_headers
        self._runtime = runtime
        self._broker = broker = runtime.broker
        self._client = runtime.driver.create_client(Session("the fleet", is_internal=True))
        self._sweep_timer = Timer(broker.timers, self._sweep_subqueues)
        #: The guard of each queue that has a handler.
        self.origin_guards: dict[str, OriginGuard] = {}

    def schedule_sweep(self) -> None:
        """Prune the fleet's send subqueues in the next loop iteration, and then periodically."""
        self._sweep_timer.schedule_after(0)

    def send_message(self, queue: str, nodes: Iterable[str], value: object, expiry: float | None = None) -> None:
        """Send `value` to `queue` on each of `nodes` that has a route. It expires after `expiry` seconds.

        All the nodes share one stored copy. As for receipts, the limits on users' messages do not apply, so that a node
        with a full store can still report. Only a queue in `wire.BROADCAST` may have several `nodes`.
        """
        queues, store = self._broker.queues, self._broker.store
        reachable_nodes = [node for node in nodes if queues.topology.get_next_hop(node)]
        if not reachable_nodes:
            return
        body = msgspec.msgpack.encode(value)
        headers = self._create_headers(queue, reachable_nodes[0], body)
        sealed_batch = BatchBuilder().seal_single_message(body, {"headers": headers} if headers else {})
        batch = sealed_batch.batch
        large_size = sealed_batch.size - batch.segment_size
        envelope = Envelope(batch.id, 1, self._broker.name, batch.checksum, batch.segment_size, large_size)
        entry = create_entry(store, envelope, write_blob(store, sealed_batch.iter_chunks()), ttl_seconds=expiry)
        subqueues = [queues.get_target_subqueue(Address(queue, node), PRIORITY) for node in reachable_nodes]
        enqueue(store, entry, entry.live_mask, subqueues, store.index.create_record(envelope))
        for subqueue in subqueues:
            self._prune_subqueue(queues.transmission_queues[subqueue.state.queue].get_send_subqueue(subqueue))

    def register_handler(self, queue: str, message_type: type[T], handler: Handler[T]) -> None:
        """Consume `queue` in a background task, and call `handler` with each body, decoded as `message_type`."""
        self.register_message_handler(queue, message_type, lambda message, value: handler(message.origin, value))

    def register_message_handler(self, queue: str, message_type: type[T], handler: MessageHandler[T]) -> None:
        """As `register_handler`, for a handler that needs the message's headers."""
        self.origin_guards[queue] = partial(self._get_rejection_reason, queue)
        self._runtime.nursery.start_soon(self._consume_queue, queue, msgspec.msgpack.Decoder(message_type), handler)

    def _get_rejection_reason(self, queue: str, origin: str) -> str | None:
        name, manager = self._broker.name, self._broker.network.managed_by
        if queue not in wire.FROM_MANAGER or origin == manager:
            return None
        rule = f"only {manager} may" if manager else "its file has no managed_by"
        return f"{origin} may not push to or command {name}: {rule}"

    async def _consume_queue(
        self, queue: str, decoder: "msgspec.msgpack.Decoder[T]", handler: MessageHandler[T]
    ) -> None:
        while True:
            messages = await self._client.get(queue, _RECEIVE_BATCH_SIZE, wait=86400)
            for message in messages:
                await self._dispatch_message(message, decoder, handler)
            with suppress(LeaseLost):
                await self._client.ack(messages)
            if queue == wire.REPORTS:
                await self._runtime.driver.call_when_ready(partial(self._delete_report_ids, messages))

    def _delete_report_ids(self, messages: list[Message]) -> None:
        # A duplicate report is harmless, and a week of report ids would consume the capacity for users' ids.
        store = self._broker.store
        with store.db.defer_sync():
            for batch_id in {message.received.delivery.envelope.id for message in messages}:
                if not next(self._broker.queues.find_entries(batch_id), None):
                    store.index.delete_batch(batch_id)

    async def _dispatch_message(
        self, message: Message, decoder: "msgspec.msgpack.Decoder[T]", handler: MessageHandler[T]
    ) -> None:
        # Repeat the origin check, because the config may have changed while the message was queued.
        reason = self._get_rejection_reason(message.queue, message.origin)
        if reason is None:
            try:
                value = framing.decode(decoder, message.body)
            except framing.ProtocolError as error:
                reason = f"it is {error}"
            else:
                awaitable = await self._runtime.driver.call_when_ready(partial(handler, message, value))
                if awaitable:
                    await awaitable
                return
        self._broker.log.log_rate_limited("fleet message dropped", message.origin, origin=message.origin, reason=reason)

    def _sweep_subqueues(self) -> None:
        """Prune what `send_message` does not: forwarded messages, and those confirmed since they were sent."""
        with self._broker.store.db.defer_sync():
            for queue in self._broker.queues.transmission_queues.values():
                for key, subqueue in queue.send_subqueues.items():
                    if key.queue in wire.QUEUES:
                        self._prune_subqueue(subqueue)
        if self._broker.network.managed_by:
            self._sweep_timer.schedule_after(SWEEP_INTERVAL)

    def _prune_subqueue(self, subqueue: SendSubqueue) -> None:
        """Cancel the messages that are superseded or whose node was removed, and trim the confirmed ones."""
        send_state = subqueue.send_state
        queue, node = send_state.destination
        is_node_removed = node not in self._broker.network.nodes
        if subqueue.state.depth > (0 if is_node_removed else 1) and (is_node_removed or queue in wire.LATEST_ONLY):
            waiting_entries = [
                entry for entry in subqueue.subqueue.iter_entries(send_state.confirmed.seq) if entry.live_mask
            ]
            latest_entries = {} if is_node_removed else {entry.envelope.origin: entry for entry in waiting_entries}
            for entry in waiting_entries:
                if latest_entries.get(entry.envelope.origin) is not entry:
                    subqueue.cancel_messages(entry, entry.live_mask, create_reason(ReasonCode.SUPERSEDED))
        # Keep no history, or a reinstalled node would receive every config that was ever pushed to it.
        if send_state.trimmed != send_state.confirmed:
            subqueue.trim_history(_UNLIMITED, 0, _UNLIMITED)
