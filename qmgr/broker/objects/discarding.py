"""Discards the messages of a local queue in steps, for a purge or a deletion."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from qmgr.api.messaging import Settlement, Verdict
from qmgr.api.reasons import Reason
from qmgr.broker.objects.dead_letter_exchange import DeadLetterForwarder
from qmgr.broker.objects.queue_limits import MAX_ENTRIES_PER_STEP
from qmgr.broker.session import Session
from qmgr.queues.local import WAITING_KINDS, LocalQueue
from qmgr.store.records import SubqueueKind
from qmgr_channels import bitmap
from qmgr_channels.timers import Timer, Timers

#: A purge leaves the messages that wait for an operator.
PURGED_KINDS: Final = (*WAITING_KINDS, SubqueueKind.SCHEDULED)


def discard_entries(queue: LocalQueue, reason: Reason, *kinds: SubqueueKind) -> Iterator[int]:
    """Discard the unleased messages that are now in the subqueues of these `kinds`, and yield each entry's count.

    The queue may change between two items.
    """
    for subqueue, tail_seq in [(subqueue, subqueue.state.tail) for subqueue in queue.list_subqueues(*kinds)]:
        for entry in subqueue.iter_entries():
            if entry.end > tail_seq:
                break
            mask = entry.live_mask & ~queue.leases.get_leased_mask(subqueue, entry)
            if mask:
                queue.discard_messages(subqueue, entry, mask, reason)
            yield mask.bit_count()


def has_messages(queue: LocalQueue) -> bool:
    """Return whether `queue` holds a message with any status."""
    return any(subqueue.state.depth for subqueue in queue.subqueues.values())


class _DeletionJob(NamedTuple):
    queue: LocalQueue
    reason: Reason
    #: Does the work, and yields the cost of each part against `MAX_ENTRIES_PER_STEP`.
    costs: Iterator[int]


class QueueDeleter:
    """The background task that empties deleted queues, one after the other."""

    def __init__(self, timers: Timers, on_empty: Callable[[LocalQueue], None]) -> None:
        """`on_empty` is called once for each queue, when it holds no message and no lease."""
        self._on_empty = on_empty
        self._jobs: deque[_DeletionJob] = deque()
        self._timer = Timer(timers, self._run_step)

    def add_queue(self, queue: LocalQueue, reason: Reason, forwarder: DeadLetterForwarder | None) -> None:
        """Start to discard every message of `queue` with `reason`. Settlements of its leases are ignored from now.

        `forwarder` first publishes the messages that had already failed to the dead-letter exchange.
        """
        for lease in queue.leases.by_id.values():
            assert isinstance(lease.owner, Session)
            lease.owner.void_lease(lease.id)
        if has_messages(queue):
            self._jobs.append(_DeletionJob(queue, reason, _empty_queue(queue, reason, forwarder)))
            self._timer.schedule_after(0)
        else:
            self._on_empty(queue)

    def finish_queue(self, queue: LocalQueue) -> None:
        """Discard the remaining messages of `queue` now, however long that takes."""
        job = next(job for job in self._jobs if job.queue is queue)
        self._jobs.remove(job)
        deque(_empty_queue(queue, job.reason, None), maxlen=0)
        self._on_empty(queue)

    def _run_step(self) -> None:
        budget = MAX_ENTRIES_PER_STEP
        while self._jobs and budget > 0:
            cost = next(self._jobs[0].costs, None)
            if cost is None:
                self._on_empty(self._jobs.popleft().queue)
            budget -= cost or 1
        if self._jobs:
            self._timer.schedule_after(0)


def _empty_queue(queue: LocalQueue, reason: Reason, forwarder: DeadLetterForwarder | None) -> Iterator[int]:
    if forwarder:
        yield from iter(forwarder.forward_messages, 0)
        forwarder.stop()
    for lease in list(queue.leases.by_id.values()):
        release = Settlement(queue.name, lease.id, lease.batch_id, bitmap.pack(lease.mask), Verdict.RELEASE)
        queue.leases.apply_settlement(release)
        yield 1
    # A scheduled message may move to a subqueue that a pass has finished.
    while has_messages(queue):
        yield from (1 for _ in discard_entries(queue, reason, *SubqueueKind))
        yield 1
