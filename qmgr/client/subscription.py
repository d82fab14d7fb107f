"""Implements `consume`: it prefetches messages in proportion to the rate at which the application processes them."""

import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Final

from qmgr.api.limits import MAX_DURATION, MAX_GET_BYTES
from qmgr.api.messaging import Delivery, Get, Settle, build_get_request
from qmgr.client.accumulator import MessageAccumulator
from qmgr.client.future import Future
from qmgr.client.message import Message, build_releases
from qmgr.client.prefetch import MAX_GROWTH_FACTOR, PREFETCH_SECONDS
from qmgr.client.prepared import PreparedRequest
from qmgr.client.run_buffer import RunBuffer

DEFAULT_PREFETCH: Final = 2000


def abandon_get(accumulator: MessageAccumulator, future: Future) -> None:
    """Cancel the get of `future`, whose reply will not be read, and release any messages that it still returns."""

    def release_deliveries(reply: object) -> None:
        if isinstance(reply, list) and reply:
            accumulator.send_acks()
            accumulator.connection.submit_with_callback(PreparedRequest(Settle(build_releases(reply))))

    accumulator.connection.cancel_request(future)
    future.add_callback(release_deliveries)


class Subscription:
    """One consumer's stream of messages from `queue`. Call `fetch_messages` and `iter_buffered` alternately."""

    def __init__(
        self,
        accumulator: MessageAccumulator,
        queue: str,
        *,
        selector: str | None,
        max_prefetch: int,
        lease: float,
        idle_timeout: float | None,
        wait_for_reply: Callable[[Future], Awaitable[None]],
        wait_for_event: Callable[[Future], Awaitable[None]],
        decode_deliveries: Callable[[list[Delivery]], Awaitable[list[Message]]],
    ) -> None:
        self._accumulator = accumulator
        self._connection = accumulator.connection
        self._queue = queue
        self._selector = selector
        self._max_prefetch = max_prefetch
        self._lease = lease
        self._idle_timeout = idle_timeout
        self._wait_for_reply = wait_for_reply
        self._wait_for_event = wait_for_event
        self._decode_deliveries = decode_deliveries
        self._buffer = RunBuffer(self._connection, lease, on_unparked=self._wake_fetcher)
        self._pending_get: Future | None = None
        #: The latest get, and the monotonic time at which it was sent.
        self._request, self._requested_at = Get(queue), 0.0
        #: Set while `fetch_messages` waits for both an ack by another thread or task, and `_pending_get`.
        self._wakeup: Future | None = None
        self._timer_thread: threading.Thread | None = None
        self._max_count = 1
        self._fetched_count = 0
        self._fetched_at = 0.0
        #: The connection generation and the monotonic time at which the latest reply arrived.
        self._last_arrival = (0, 0.0)

    def iter_buffered(self) -> Iterator[Message]:
        """Yield the messages that have already arrived, and renew their leases when that is due."""
        buffer, connection, get_time = self._buffer, self._connection, time.monotonic
        while buffer.messages:
            if get_time() >= buffer.renew_at or buffer.generation != connection.generation:
                self._renew_leases()
            if buffer.successor_states:
                message = buffer.pop_message()
                if message is not None:
                    yield message
            elif buffer.messages:
                yield buffer.messages.popleft()

    async def fetch_messages(self) -> bool:
        """Wait until the buffer may have messages, and return True. Return False after the idle timeout."""
        buffer, started_at = self._buffer, time.monotonic()
        if buffer.successor_states and not await self._wait_for_ack_or_reply(started_at):
            return True
        self._adjust_max_count()
        while True:
            is_prefetch = self._pending_get is not None
            future = self._pending_get or self._send_get(self._compute_wait(started_at), is_prefetch=False)
            self._pending_get = future
            self._accumulator.send_acks()
            await self._wait_for_reply(future)
            self._pending_get = None
            deliveries = future.get_result()
            messages = await self._decode_deliveries(deliveries)
            if messages:
                self._buffer_messages(deliveries, messages)
                return True
            # The next get may return a suspected poison message, which no successor may accompany.
            buffer.release_successors()
            if not deliveries and not is_prefetch and self._idle_timeout is not None:
                return False

    def close(self) -> None:
        """Release the messages that the application has not seen. It does not block."""
        if self._buffer.messages or self._buffer.successor_states:
            self._accumulator.send_acks()
            self._buffer.release_messages()
        self._abandon_pending_get()

    async def _wait_for_ack_or_reply(self, started_at: float) -> bool:
        """Wait until an ack unparks a successor, or a get for other messages has its reply. Return whether it has."""
        future = self._pending_get or self._send_get(self._compute_wait(started_at), is_prefetch=True)
        self._pending_get = future
        with self._connection.lock:
            if future.done or self._buffer.messages:
                return future.done
            wakeup = self._wakeup = Future()
        await self._wait_for_event(wakeup)
        # The thread that completes `future` holds the lock until it is done.
        with self._connection.lock:
            return future.done

    def _buffer_messages(self, deliveries: list[Delivery], messages: list[Message]) -> None:
        """Add the reply to the latest get to the buffer, and prefetch if that is worthwhile."""
        buffer = self._buffer
        buffer.generation, arrived_at = self._last_arrival
        buffer.schedule_renewal(arrived_at)
        has_keys = any(delivery.envelope.has_ordering_keys for delivery in deliveries)
        if has_keys:
            buffer.add_messages(messages, self._requested_at)
        else:
            with self._connection.lock:
                buffer.messages += messages
        self._fetched_count, self._fetched_at = len(messages), time.monotonic()
        if buffer.successor_states:
            for message in messages:
                message.received.run_controller = buffer
            self._start_timer()
            return
        # A single message indicates no backlog, and a prefetch would only delay it. After a short reply with keys, the
        # backlog waits for those keys, and a prefetch would get it without runs.
        if len(messages) > 1 and (not has_keys or self._is_full_reply(deliveries, len(messages))):
            wait = MAX_DURATION if self._idle_timeout is None else self._idle_timeout
            self._pending_get = self._send_get(wait, is_prefetch=True)

    def _is_full_reply(self, deliveries: list[Delivery], message_count: int) -> bool:
        size_bytes = sum(len(delivery.segment) + delivery.envelope.large_size for delivery in deliveries)
        return message_count == self._request.max_count or 2 * size_bytes >= MAX_GET_BYTES

    def _adjust_max_count(self) -> None:
        if self._fetched_count:
            rate = self._fetched_count / max(time.monotonic() - self._fetched_at, 1e-6)
            limit = min(MAX_GROWTH_FACTOR * self._max_count, self._max_prefetch)
            self._max_count = max(min(int(rate * PREFETCH_SECONDS), limit), 1)

    def _compute_wait(self, started_at: float) -> float:
        if self._idle_timeout is None:
            return MAX_DURATION
        return max(started_at + self._idle_timeout - time.monotonic(), 0.0)

    def _send_get(self, wait: float, *, is_prefetch: bool) -> Future:
        self._accumulator.send_all()
        future = Future()
        future.add_callback(self._record_arrival)
        request = Get(self._queue, self._max_count, wait, self._lease, ahead=is_prefetch, accepts_mixed=True)
        # A prefetch's reply is read only when the application iterates, so its successors could not be released in
        # time.
        request.max_successors = 0 if is_prefetch else self._buffer.max_successors
        self._request, self._requested_at = request, time.monotonic()
        prepared = PreparedRequest(build_get_request(request, self._selector))
        return self._connection.submit_request(prepared, future, awaited=not is_prefetch)

    def _record_arrival(self, reply: object) -> None:
        self._last_arrival = self._connection.generation, time.monotonic()
        self._wake_fetcher()

    def _wake_fetcher(self) -> None:
        wakeup, self._wakeup = self._wakeup, None
        if wakeup:
            wakeup.set_outcome(None)

    def _start_timer(self) -> None:
        with self._connection.lock:
            # A forked child inherits the object, but not the thread.
            if self._timer_thread is None or not self._timer_thread.is_alive():
                self._timer_thread = threading.Thread(target=self._run_timer, name="qmgr-runs", daemon=True)
                self._timer_thread.start()

    def _run_timer(self) -> None:
        """Release overdue successors, even while the application does not iterate."""
        while True:
            time.sleep(PREFETCH_SECONDS)
            with self._connection.lock:
                self._buffer.release_overdue_successors()
                if not self._buffer.successor_states:
                    self._timer_thread = None
                    return

    def _renew_leases(self) -> None:
        buffer = self._buffer
        if time.monotonic() >= buffer.expires_at or buffer.generation != self._connection.generation:
            # The leases have ended and the node redelivers these messages, so keeping them would duplicate them.
            self.close()
            self._fetched_count, self._max_count = 0, 1
            return
        self._accumulator.send_acks()
        with self._connection.lock:
            buffer.renew_leases(buffer.messages)
        # The application has slowed down, so the next prefetch is left to other consumers.
        self._abandon_pending_get()

    def _abandon_pending_get(self) -> None:
        future, self._pending_get = self._pending_get, None
        if future:
            abandon_get(self._accumulator, future)
