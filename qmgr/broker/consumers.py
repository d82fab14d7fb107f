"""Serves pending gets, which wait for the messages of a queue or for the reply to a request."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from qmgr.api.limits import DEFAULT_LEASE
from qmgr.api.messaging import Delivery, Get, GetAnswer
from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.broker.delivery_runs import convert_deliveries
from qmgr.broker.session import Call, Session
from qmgr.queues.dispatch import SCAN_LIMIT
from qmgr.queues.local import ACTIVE_KINDS, LocalQueue
from qmgr.queues.registry import QueueRegistry
from qmgr.queues.replies import find_reply
from qmgr.queues.selector_scan import SelectorScan
from qmgr.selector import compile_selector
from qmgr_channels.timers import Timer

#: Once one loop iteration has granted this many leases, the remaining gets wait for the next.
MAX_LEASES_PER_ITERATION: Final = 500
#: Queue policies have a budget of their own, so that a long removal delays no delivery.
MAX_POLICY_COST_PER_ITERATION: Final = 200
#: The scans of selectors share that budget, so that together they cost an iteration about one `SCAN_LIMIT`.
_SCAN_COST_PER_LEASE: Final = SCAN_LIMIT // MAX_LEASES_PER_ITERATION


@dataclass(slots=True, eq=False)
class _PendingGet:
    request: Get
    call: Call
    timer: Timer
    is_timed_out: bool
    scan: SelectorScan | None


class Consumers:
    """The consumers of a node's local queues, and their pending gets."""

    def __init__(self, queues: QueueRegistry) -> None:
        self._queues = queues
        #: The inner dict is an ordered set: gets are served in order of arrival.
        self._pending_gets: dict[LocalQueue, dict[_PendingGet, None]] = {}
        self._attached_sessions: dict[LocalQueue, set[Session]] = {}
        #: By the batch id of a request: the callback that completes its requester's call if the reply is stored.
        self._reply_callbacks: dict[bytes, Callable[[], None]] = {}

    def count_sessions(self, queue: LocalQueue) -> int:
        """Return the number of sessions that are attached to `queue`, have a pending get on it, or own a lease."""
        waiting_sessions = {pending_get.call.session for pending_get in self._pending_gets.get(queue, ())}
        lease_owners = {lease.owner for lease in queue.leases.by_id.values()}
        return len(self._attached_sessions.get(queue, set()) | waiting_sessions | lease_owners)

    def has_sessions(self, queue: LocalQueue) -> bool:
        """Return whether `count_sessions` is above 0, in constant time."""
        return bool(self._attached_sessions.get(queue) or self._pending_gets.get(queue) or queue.leases.by_id)

    def has_pending_gets(self, queue: LocalQueue) -> bool:
        """Return whether a get waits for the messages of `queue`."""
        return bool(self._pending_gets.get(queue))

    def remove_queue(self, queue: LocalQueue) -> None:
        """Complete the pending gets of a deleted queue with no messages, and detach its sessions."""
        while self._pending_gets.get(queue):
            self._complete_get(queue, next(iter(self._pending_gets[queue])), [])
        self._pending_gets.pop(queue, None)
        for session in self._attached_sessions.pop(queue, ()):
            session.queues.discard(queue)

    def is_unmatched(self, queue: LocalQueue, base_ref: int, mask: int) -> bool:
        """Return whether the messages `mask` are deliverable, and match the selector of no pending get."""
        pending_gets = self._pending_gets.get(queue)
        if not pending_gets or not all(get.scan and get.scan.is_exhausted for get in pending_gets):
            return False
        return not mask & ~queue.dispatcher.selective.passed_messages.get_mask(base_ref)

    def wait_for_messages(self, queue: LocalQueue, request: Get, call: Call) -> None:
        """Complete `call` with deliveries from `queue`, or with an empty list after `request.wait` seconds.

        Raises `BadRequest` if `request.selector` is invalid.
        """
        scan = None
        if request.selector:
            selector = compile_selector(request.selector)
            scan = queue.dispatcher.selective.open_scan(selector, skip_suspects=request.past_suspects)

        def handle_timeout() -> None:
            pending_get.is_timed_out = True
            queue.wake_consumers()

        self._attach_session(queue, call.session)
        pending_get = _PendingGet(
            request, call, Timer(self._queues.timers, handle_timeout), is_timed_out=not request.wait, scan=scan
        )
        if request.wait:
            pending_get.timer.schedule_after(request.wait)
        self._pending_gets.setdefault(queue, {})[pending_get] = None
        call.set_cancel_callback(lambda: self._complete_get(queue, pending_get, []))
        queue.wake_consumers()

    def wait_for_reply(self, request: GetAnswer, timeout: float, call: Call) -> None:
        """Complete `call` with the reply to `request.request`, or with an empty list after `timeout` seconds."""

        def complete_call(deliveries: list[Delivery]) -> None:
            timer.cancel()
            if self._reply_callbacks.get(request.request) is deliver_reply:
                del self._reply_callbacks[request.request]
            call.send_reply(deliveries)

        def deliver_reply() -> None:
            delivery = self.lease_reply(request.request, call.session)
            if delivery:
                complete_call([delivery])

        timer = Timer(self._queues.timers, lambda: complete_call([]))
        timer.schedule_after(timeout)
        call.set_cancel_callback(lambda: complete_call([]))
        self._reply_callbacks[request.request] = deliver_reply

    def lease_reply(self, request_id: bytes, session: Session) -> Delivery | None:
        """Lease the reply to the request `request_id` to `session`. Return None if no reply is available."""
        candidate = find_reply(self._queues, request_id)
        if candidate is None:
            return None
        queue = self._queues.local_queues[candidate.subqueue.state.queue]
        session.add_queue(queue)
        return queue.leases.grant_lease(candidate, session, DEFAULT_LEASE)

    def detach_session(self, session: Session) -> None:
        """Remove `session` from every queue that it has consumed from, and end its leases as lost."""
        for queue in session.queues:
            self._attached_sessions.get(queue, set()).discard(session)
            queue.leases.revoke_leases(session, create_reason(ReasonCode.CONSUMER_DISCONNECTED))

    def serve_pending_gets(self) -> None:
        """Complete the gets that can proceed because a reply was stored or a queue was woken."""
        wakeups = self._queues.wakeups
        while (request_id := wakeups.take_request_id()) is not None:
            deliver_reply = self._reply_callbacks.get(request_id)
            if deliver_reply:
                deliver_reply()
        budget, interrupted_queue = MAX_LEASES_PER_ITERATION, None
        policy_budget = MAX_POLICY_COST_PER_ITERATION
        for name in wakeups.take_queue_names():
            queue = self._queues.local_queues.get(name)
            if queue is None:
                continue
            if budget <= 0:
                queue.wake_consumers()
                continue
            queue.drain_overflow()
            if queue.policy and not queue.policy.prepare_dispatch():
                continue
            pending_gets = self._pending_gets.get(queue)
            if pending_gets:
                budget = self._serve_queue(queue, list(pending_gets), budget)
                interrupted_queue = queue if budget <= 0 else None
            if queue.policy and policy_budget > 0:
                policy_budget -= queue.policy.finish_dispatch()
            elif queue.policy:
                queue.wake_consumers()
        if interrupted_queue:
            # It is woken last, so that the queues that were not served go first.
            interrupted_queue.wake_consumers()

    def _serve_queue(self, queue: LocalQueue, pending_gets: list[_PendingGet], budget: int) -> int:
        """Serve `pending_gets` until `budget` leases have been granted. Return what remains of `budget`."""
        # Whether the previous selection has left no deliverable message, or only passed ones.
        is_exhausted = are_all_passed = False
        sharing_count = sum(pending_get.request.shares_evenly for pending_get in pending_gets)
        ready_count = queue.count_messages(*ACTIVE_KINDS) - queue.leases.count_messages() if sharing_count > 1 else 0
        for pending_get in pending_gets:
            if budget <= 0:
                break
            if pending_get not in self._pending_gets.get(queue, ()):
                # The reply to an earlier get has cancelled it.
                continue
            request, session, scan = pending_get.request, pending_get.call.session, pending_get.scan
            if session.is_paused:
                continue
            run_holder = pending_get.call.run_holder
            has_no_candidates = is_exhausted or (are_all_passed and scan and scan.is_exhausted)
            if has_no_candidates and not queue.dispatcher.key_locks.list_first_successors(run_holder):
                if pending_get.is_timed_out:
                    self._complete_get(queue, pending_get, [])
                continue
            max_count = request.max_count
            if request.shares_evenly and sharing_count > 1:
                max_count = min(max_count, max(math.ceil(ready_count / sharing_count), 1))
                sharing_count -= 1
            result = queue.dispatcher.select_messages(
                max_count,
                is_prefetch=request.ahead,
                skip_suspects=request.past_suspects,
                max_successors=request.max_successors,
                run_holder=run_holder,
                scan=scan,
            )
            lease_results = [
                queue.leases.grant_lease(candidate, session, request.lease, request.unsuspected_attempts)
                for candidate in result.candidates
            ]
            budget -= len(lease_results)
            ready_count -= max_count - result.remaining_count
            deliveries = [delivery for delivery in lease_results if delivery]
            if scan and result.scanned_count:
                budget -= math.ceil(result.scanned_count / _SCAN_COST_PER_LEASE)
                # It moves behind the other gets, so that a long scan does not delay them.
                self._pending_gets[queue][pending_get] = self._pending_gets[queue].pop(pending_get)
            if deliveries:
                self._complete_get(queue, pending_get, deliveries)
            elif result.is_incomplete or lease_results:
                # More messages may be available. The dispatcher wakes the queue again, and so does dead-lettering a
                # corrupt entry.
                break
            elif result.has_reached_suspect or pending_get.is_timed_out:
                self._complete_get(queue, pending_get, [])
            has_found_nothing = not (result.candidates or result.has_reached_suspect or request.past_suspects)
            is_exhausted, are_all_passed = has_found_nothing and not scan, has_found_nothing
        return budget

    def _attach_session(self, queue: LocalQueue, session: Session) -> None:
        session.add_queue(queue)
        if not session.is_shared:
            self._attached_sessions.setdefault(queue, set()).add(session)

    def _complete_get(self, queue: LocalQueue, pending_get: _PendingGet, deliveries: list[Delivery]) -> None:
        del self._pending_gets[queue][pending_get]
        pending_get.timer.cancel()
        if pending_get.scan:
            queue.dispatcher.selective.cache_scan(pending_get.scan)
        if not pending_get.request.accepts_mixed:
            deliveries = convert_deliveries(deliveries, queue.leases)
        pending_get.call.send_reply(deliveries)
