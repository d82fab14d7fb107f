"""The background task that cancels unsent messages which a newer message of a class with `supersede` replaces."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Final

from qmgr.queues.registry import QueueRegistry
from qmgr.queues.send_subqueue import SendSubqueue
from qmgr.queues.supersede_pass import CandidateList, SupersedePass
from qmgr.queues.supersede_requests import BacklogKey
from qmgr.routing.routes import find_class
from qmgr_channels.envelope import SubqueueKey
from qmgr_channels.timers import BackgroundTimer

#: The cost, in the units of `SupersedePass`, after which a loop iteration continues with other work.
_COST_PER_ITERATION: Final = 5000
#: Seconds of delay for each unit of cost while no backlog is held. It limits passes to about a sixth of a core.
DELAY_PER_COST: Final = 5e-6
_PRIORITIES: Final = range(10)


class SupersedeTask:
    """Runs one pass at a time for the backlogs in `queues.supersede_requests`, and for the held ones first."""

    def __init__(self, queues: QueueRegistry) -> None:
        self._queues = queues
        self._requests = queues.supersede_requests
        self._candidate_lists: dict[SendSubqueue, CandidateList] = {}
        self._steps: Iterator[int] = iter(())
        self._next_step_at = 0.0
        self._timer = BackgroundTimer(queues.timers, self._run_steps)
        self._has_supersede = lru_cache(maxsize=4096)(self._find_supersede_setting)
        self.apply_topology()

    def apply_topology(self) -> None:
        """Examine every backlog again under the classes of `queues.topology`."""
        requests = self._requests
        requests.is_enabled = any(config.supersede for config in self._queues.topology.network.classes.values())
        self._has_supersede.cache_clear()
        self._candidate_lists, self._steps = {}, iter(())
        for peer, queue in self._queues.transmission_queues.items():
            for send_subqueue in queue.send_subqueues.values() if requests.is_enabled else ():
                requests.pending_backlogs[BacklogKey(peer, send_subqueue.send_state.destination)] = True
        if requests.hold_deadlines:
            self._timer.schedule_after(0)

    def run_iteration(self) -> None:
        """Start on new requests. Call this before the channels send, so that a short backlog is examined first."""
        if not self._requests.pending_backlogs:
            return
        start_at = 0.0 if self._requests.hold_deadlines else self._next_step_at
        if start_at <= self._queues.timers.now() < self._timer.deadline:
            self._run_steps()
        else:
            self._timer.schedule_no_later_than(start_at)

    def _run_steps(self) -> None:
        requests, now, total_cost = self._requests, self._queues.timers.now(), 0
        self._timer.cancel()
        for key, deadline in list(requests.hold_deadlines.items()):
            if deadline <= now or not requests.is_enabled:
                self._release_backlog(key)
        while total_cost < _COST_PER_ITERATION:
            cost = next(self._steps, None)
            if cost is not None:
                total_cost += cost
            elif requests.pending_backlogs:
                held_keys = filter(requests.pending_backlogs.__contains__, requests.hold_deadlines)
                self._steps = self._iter_steps(next(held_keys, None) or next(iter(requests.pending_backlogs)))
            else:
                break
        self._next_step_at = now + total_cost * DELAY_PER_COST
        if total_cost >= _COST_PER_ITERATION:
            self._timer.schedule_at(now if requests.hold_deadlines else self._next_step_at)

    def _iter_steps(self, key: BacklogKey) -> Iterator[int]:
        is_forced, send_subqueues = self._requests.pending_backlogs.pop(key), self._find_send_subqueues(key).values()
        lists = {
            send_subqueue: self._candidate_lists.get(send_subqueue)
            or CandidateList(send_subqueue.send_state.confirmed.seq)
            for send_subqueue in send_subqueues
        }
        if not any(send_subqueue.state.depth for send_subqueue in lists):
            lists = {send_subqueue: CandidateList(send_subqueue.state.tail) for send_subqueue in lists}
        self._candidate_lists |= lists
        yield from SupersedePass(self._queues.store, lists, self._has_supersede).iter_steps(is_forced=is_forced)
        if key in self._requests.hold_deadlines and not self._requests.pending_backlogs.get(key):
            self._release_backlog(key)
        yield len(_PRIORITIES)

    def _release_backlog(self, key: BacklogKey) -> None:
        del self._requests.hold_deadlines[key]
        for subqueue_key in self._find_send_subqueues(key):
            self._queues.transmission_queues[key.peer].wake_subqueue(subqueue_key)

    def _find_send_subqueues(self, key: BacklogKey) -> dict[SubqueueKey, SendSubqueue]:
        send_subqueues = self._queues.transmission_queues[key.peer].send_subqueues
        subqueue_keys = (SubqueueKey(*key.destination, priority) for priority in _PRIORITIES)
        return {key: send_subqueues[key] for key in subqueue_keys if key in send_subqueues}

    def _find_supersede_setting(self, message_class: str | None, source: str | None) -> bool:
        config = find_class(self._queues.topology.network, source or "", message_class or "")
        return config is not None and config.supersede
