"""Supplies a worker's runners with messages from its queues, and prefetches in proportion to their throughput.

A suspected poison message must be processed in isolation. Every get is therefore a prefetch (`Get.ahead`), which
returns empty when it reaches such a message. The worker then drains: it waits until no job is in flight, and gets that
one message. If slow handlers make the drain time out, the worker skips suspected messages until those handlers finish.
"""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Final

from qmgr.api.limits import MAX_DURATION
from qmgr.api.messaging import Delivery, Get, Settle, Settlement, Verdict, Welcome, build_get_request
from qmgr.client.connection import Connection
from qmgr.client.future import Future
from qmgr.client.message import DecodedDelivery, Message
from qmgr.client.prefetch import BUFFER_TIMEOUT, MAX_GROWTH_FACTOR, PREFETCH_SECONDS
from qmgr.client.prepared import PreparedRequest
from qmgr.client.run_buffer import RunBuffer
from qmgr.errors import Corrupt, QmgrError
from qmgr.worker.in_flight import InFlightJobs, Job
from qmgr.worker.outcome import Outcome

#: The worker prefetches as many messages as its handlers finish in one tick.
TICK_INTERVAL: Final = PREFETCH_SECONDS
MAX_PREFETCH: Final = 4000
#: Seconds that runners stay idle during a drain. Each further drain for the same message has ten times the timeout.
INITIAL_DRAIN_TIMEOUT: Final = 10.0


@dataclass(slots=True, eq=False)
class _QueueState:
    queue: str
    selector: str | None
    pending_get: Future | None = None
    is_cancelled: bool = False
    #: The queue's next message must be processed in isolation.
    has_suspect: bool = False


class Prefetcher:
    """Any thread may call it. It uses the connection's lock, under which replies are handled."""

    def __init__(
        self,
        connection: Connection,
        queues: list[str],
        concurrency: int,
        lease: float,
        selectors: Mapping[str, str | None] | None = None,
    ) -> None:
        """`selectors` has a selector for each of `queues` that needs one."""
        self._connection = connection
        self._lock = connection.lock
        self._queue_states = [_QueueState(queue, selectors.get(queue) if selectors else None) for queue in queues]
        self._concurrency = concurrency
        self._lease = lease
        self._buffer = RunBuffer(connection, lease)
        self._in_flight = InFlightJobs(connection, self._buffer, on_settled=self._resume_runners)
        self._idle_runners: list[Future] = []
        self._running_count = 0
        #: The numbers of jobs that finished in this tick and in the previous one.
        self._finished_count = self._previous_finished_count = 0
        #: While runs are buffered: when they arrived, and the number of jobs that have finished since.
        self._runs_arrived_at: float | None = None
        self._run_finished_count = 0
        #: The jobs per second during the latest runs. Unlike the counts above, it excludes the waits between runs.
        self._run_rate = 0.0
        self._drain_seconds, self._drain_timeout = 0.0, INITIAL_DRAIN_TIMEOUT
        #: The jobs that were still in flight when a drain timed out.
        self._slow_jobs: set[Job] = set()
        #: A signal handler may set it.
        self.is_stopping = False
        #: The error with which the node rejected a get.
        self.failure: QmgrError | None = None

    def get_next_job(self, finished_job: Job | None = None, outcome: Outcome | None = None) -> Job | Future | None:
        """Settle a runner's `finished_job` with `outcome`, and return its next job.

        If there is none, return a future to wait for before the next call. Return None if the runner must stop.
        """
        with self._lock:
            if finished_job and outcome:
                self._running_count -= 1
                self._finished_count += 1
                self._in_flight.settle_job(finished_job, outcome)
                if self._runs_arrived_at is not None:
                    self._update_run_rate(self._runs_arrived_at)
            if self.is_stopping:
                return None
            self._handle_reconnection()
            buffer = self._buffer
            if buffer.messages and time.monotonic() - buffer.messages[0].received.decoded_at > self._lease:
                # The whole process was suspended, and other consumers may have these messages by now.
                self._release_buffer()
            result: Job | Future
            message = buffer.pop_message()
            if message is not None:
                result = Job(message)
                self._in_flight.jobs.add(result)
                self._running_count += 1
            else:
                result = Future()
                self._idle_runners.append(result)
            self._request_messages()
            return result

    def run_tick(self) -> None:
        """Do the periodic work. Call it every `TICK_INTERVAL`, from a thread that no handler blocks."""
        with self._lock:
            now, buffer = time.monotonic(), self._buffer
            self._handle_reconnection()
            self._previous_finished_count, self._finished_count = self._finished_count, 0
            if self.is_stopping:
                self._cancel_gets()
                buffer.release_successors()
                self._wake_runners(len(self._idle_runners))
            if buffer.messages:
                is_stale = not self._idle_runners and now - buffer.messages[0].received.decoded_at > BUFFER_TIMEOUT
                if self.is_stopping or is_stale:
                    self._release_buffer()
            buffer.release_overdue_successors()
            if now >= buffer.renew_at:
                buffer.renew_leases(job.message for job in self._in_flight.jobs)
            self._check_drain_timeout()
            self._request_messages()
            self._recheck_suspects()

    def set_welcome(self, welcome: Welcome) -> None:
        """Use the features that the node reports in `welcome`."""
        self._in_flight.may_mix = welcome.accepts_mixed

    @property
    def is_settled(self) -> bool:
        """Whether no job is in flight, no message is buffered and no get is pending."""
        with self._lock:
            return not (self._in_flight.jobs or self._buffer.messages or self._has_pending_get())

    def _update_run_rate(self, runs_arrived_at: float) -> None:
        self._run_finished_count += 1
        if not self._buffer.successor_states:
            self._run_rate = self._run_finished_count / max(time.monotonic() - runs_arrived_at, 1e-6)
            self._runs_arrived_at = None

    def _resume_runners(self) -> None:
        self._wake_runners(len(self._buffer.messages))
        self._request_messages()

    def _request_messages(self) -> None:
        prefetch_count = max(self._finished_count, self._previous_finished_count)
        if self._run_rate:
            run_count = min(int(self._run_rate * TICK_INTERVAL), MAX_GROWTH_FACTOR * prefetch_count)
            prefetch_count = max(prefetch_count, run_count)
        prefetch_count = min(prefetch_count, MAX_PREFETCH)
        buffered_count = len(self._buffer.messages)
        if self.is_stopping or buffered_count > prefetch_count // 2:
            return
        for state in self._queue_states:
            if state.has_suspect and not self._slow_jobs:
                if not self._in_flight.jobs and not buffered_count:
                    self._cancel_gets()
                    if not self._has_pending_get():
                        self._send_get(state, Get(state.queue, max_count=1, wait=0.0, lease=self._lease))
                return
        max_count = self._concurrency - self._running_count + prefetch_count - buffered_count
        if max_count:
            for state in self._queue_states:
                if state.pending_get is None:
                    self._send_prefetch(state, max_count)

    def _check_drain_timeout(self) -> None:
        jobs = self._in_flight.jobs
        if self._slow_jobs:
            self._slow_jobs &= jobs
            if not self._slow_jobs:
                self._cancel_gets()
        elif not jobs:
            self._drain_seconds, self._drain_timeout = 0.0, INITIAL_DRAIN_TIMEOUT
        elif self._running_count < self._concurrency and any(state.has_suspect for state in self._queue_states):
            self._drain_seconds += TICK_INTERVAL
            if self._drain_seconds >= self._drain_timeout:
                self._drain_seconds, self._drain_timeout = 0.0, 10 * self._drain_timeout
                self._slow_jobs = set(jobs)
                self._cancel_gets()

    def _recheck_suspects(self) -> None:
        """Poll again during a drain, because another worker may have taken the suspected message."""
        if self.is_stopping or self._slow_jobs or not 0 < self._running_count < self._concurrency:
            return
        if any(job.message.received.delivery.alone for job in self._in_flight.jobs):
            return
        for state in self._queue_states:
            if state.has_suspect and not state.pending_get:
                state.has_suspect = False
                self._send_prefetch(state, max_count=1)

    def _send_prefetch(self, state: _QueueState, max_count: int) -> None:
        skip_suspects = bool(self._slow_jobs)
        request = Get(state.queue, max_count, MAX_DURATION, self._lease, ahead=True, past_suspects=skip_suspects)
        request.max_successors = self._buffer.max_successors
        self._send_get(state, request)

    def _send_get(self, state: _QueueState, request: Get) -> None:
        request.accepts_mixed = True
        state.is_cancelled = False
        future = self._connection.submit_with_callback(
            PreparedRequest(build_get_request(request, state.selector)),
            partial(self._handle_reply, state, request, time.monotonic()),
        )
        state.pending_get = None if future.done else future

    def _cancel_gets(self) -> None:
        for state in self._queue_states:
            if state.pending_get and not state.is_cancelled:
                state.is_cancelled = True
                self._connection.cancel_request(state.pending_get)

    def _has_pending_get(self) -> bool:
        return any(state.pending_get for state in self._queue_states)

    def _handle_reply(
        self, state: _QueueState, request: Get, requested_at: float, reply: list[Delivery] | QmgrError
    ) -> None:
        state.pending_get = None
        if isinstance(reply, QmgrError):
            if not self.is_stopping:
                self.failure = reply
            self.is_stopping = True
            return
        self._handle_reconnection()
        state.has_suspect = reply[0].alone if reply else request.ahead and not state.is_cancelled
        if reply and reply[0].alone:
            self._drain_seconds, self._drain_timeout = 0.0, INITIAL_DRAIN_TIMEOUT
        buffer = self._buffer
        buffer.add_messages(
            [message for delivery in reply for message in self._decode_delivery(delivery)], requested_at
        )
        if self._in_flight.has_orphaned_jobs:
            # A run may contain the message of a job that is still in flight, and the buffer cannot track that job.
            buffer.release_successors()
            buffer.messages = deque(self._in_flight.reattach_jobs(buffer.messages))
        if not buffer.successor_states:
            self._run_rate = 0.0
        elif self._runs_arrived_at is None:
            self._runs_arrived_at, self._run_finished_count = time.monotonic(), 0
        self._resume_runners()

    def _decode_delivery(self, delivery: Delivery) -> list[Message]:
        try:
            # `Message.ack` has no effect in a handler: the outcome is known only when the handler returns.
            return DecodedDelivery(delivery).create_messages()
        except Corrupt as error:
            settlement = Settlement(
                delivery.queue, delivery.lease, delivery.envelope.id, delivery.members, Verdict.FAIL, reason=str(error)
            )
            self._connection.submit_with_callback(PreparedRequest(Settle([settlement])))
            return []

    def _release_buffer(self) -> None:
        # Gets now go to this queue first. Otherwise it could starve with a single idle runner.
        first_queue = self._buffer.messages[0].queue
        self._queue_states.sort(key=lambda state: state.queue != first_queue)
        self._buffer.release_messages()

    def _handle_reconnection(self) -> None:
        if self._buffer.generation != self._connection.generation:
            self._buffer.generation = self._connection.generation
            self._buffer.release_successors()
            self._buffer.messages.clear()
            self._in_flight.mark_leases_lost()

    def _wake_runners(self, count: int) -> None:
        for _ in range(min(count, len(self._idle_runners))):
            self._idle_runners.pop().set_outcome(None)
