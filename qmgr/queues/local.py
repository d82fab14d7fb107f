"""A local queue: its subqueues, its limits, and the operations that move or remove its messages."""

from functools import cached_property, partial
from typing import Final

from qmgr.api.address import DEAD, Address
from qmgr.api.reasons import Reason, ReasonCode, create_reason
from qmgr.api.status import Status
from qmgr.config import Queue
from qmgr.errors import Corrupt
from qmgr.queues.compaction import BlobCompactor
from qmgr.queues.context import QueueContext
from qmgr.queues.copies import enqueue_copy
from qmgr.queues.dispatch import Dispatcher
from qmgr.queues.leases import LeaseTable
from qmgr.queues.policy import QueuePolicy
from qmgr.queues.refs import get_base_ref
from qmgr.queues.sizing import NO_SPACE_DELAY, estimate_change_size
from qmgr.queues.subqueue_moves import SubqueueMoveWriter
from qmgr.store.index_records import EntryLocation
from qmgr.store.records import COMPACTED_KINDS, DeliveryState, Entry, SubqueueKind, SubqueueState
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap
from qmgr_channels.timers import Timer

#: The kinds of subqueue from which consumers get messages. They count towards `max_depth`.
ACTIVE_KINDS: Final = (SubqueueKind.RETRY, SubqueueKind.FRESH)
#: The kinds of subqueue whose messages will be delivered with no action by an operator.
WAITING_KINDS: Final = (*ACTIVE_KINDS, SubqueueKind.OVERFLOW)
#: The kinds of subqueue whose messages wait for an operator, and the status of those messages.
STATUS_BY_FAILED_KIND: Final = {
    SubqueueKind.ERROR: Status.ERROR,
    SubqueueKind.NO_HANDLER: Status.NO_HANDLER,
    SubqueueKind.CANCELLED: Status.CANCELLED,
}
_MAX_ENTRIES_PER_ITERATION: Final = 200


class LocalQueue:
    """A queue that consumers on this node get from. It has one subqueue for each kind and priority in use."""

    def __init__(self, context: QueueContext, name: str, settings: Queue, compactor: BlobCompactor) -> None:
        self._context = context
        self._store = context.store
        self._compactor = compactor
        self.name = name
        self.address = Address(name, context.node)
        self.settings = settings
        #: The subqueues by kind and priority.
        self.subqueues: dict[tuple[SubqueueKind, int], Subqueue] = {}
        #: The priorities that have a subqueue, highest first.
        self.priorities: list[int] = []
        self.leases = LeaseTable(context, self)
        self.policy: QueuePolicy | None = None
        #: The queue was declared and has been deleted. It serves no get while its messages are discarded.
        self.is_deleted = False
        self._overflow_subqueues: list[Subqueue] = []
        self._move_writer = SubqueueMoveWriter(context.store)

    @cached_property
    def dispatcher(self) -> Dispatcher:
        """The queue's dispatcher, which is created at its first use."""
        return Dispatcher(self._store, self._context.timers, self)

    def apply_settings(self, settings: Queue) -> None:
        """Use `settings` from now on."""
        self.settings = settings

    def set_policy(self, policy: QueuePolicy | None) -> None:
        """Use `policy` from now on."""
        self.policy = policy
        for subqueue in self.subqueues.values():
            self._apply_policy(subqueue)
        if policy:
            self.wake_consumers()

    def limit_priority(self, priority: int) -> int:
        """Return the priority with which the queue stores a message of this `priority`."""
        max_priority = self.policy.max_priority if self.policy else None
        return priority if max_priority is None else min(priority, max_priority)

    def release_storage(self) -> None:
        """Release the subqueues and temporary rows of a deleted queue, which must be empty."""
        for subqueue in self.subqueues.values():
            self._store.subqueues.release_subqueue(subqueue)
        if self.subqueues:
            self.dispatcher.key_locks.wait_queues.delete_pages()

    def register_subqueue(self, subqueue: Subqueue) -> Subqueue:
        """Add a stored or newly created subqueue to the queue, and return it."""
        state = subqueue.state
        self.subqueues[state.kind, state.priority] = subqueue
        self._apply_policy(subqueue)
        self.priorities = sorted({*self.priorities, state.priority}, reverse=True)
        self._overflow_subqueues = self.list_subqueues(SubqueueKind.OVERFLOW)
        if state.depth and state.kind in (*ACTIVE_KINDS, SubqueueKind.REPLY):
            self._schedule_expiry_check(
                subqueue, 0, state.tail if state.kind is SubqueueKind.RETRY else state.delivered_until
            )
        return subqueue

    def get_subqueue(self, kind: SubqueueKind, priority: int) -> Subqueue:
        """Return the subqueue of this `kind` and `priority`, and create it if necessary."""
        subqueue = self.subqueues.get((kind, priority))
        return subqueue or self.register_subqueue(
            self._store.subqueues.create_subqueue(SubqueueState(kind, self.name, priority))
        )

    def list_subqueues(self, *kinds: SubqueueKind) -> list[Subqueue]:
        """Return the existing subqueues of these `kinds`, by descending priority and then in the order of `kinds`."""
        subqueues = self.subqueues
        return [
            subqueues[kind, priority] for priority in self.priorities for kind in kinds if (kind, priority) in subqueues
        ]

    def count_messages(self, *kinds: SubqueueKind) -> int:
        """Return the number of messages in the subqueues of these `kinds`."""
        return sum(subqueue.state.depth for subqueue in self.list_subqueues(*kinds))

    def get_backlog(self) -> tuple[int, str]:
        """Return the content size of all the queue's messages in bytes, and the queue's name for an error message."""
        return sum(subqueue.state.backlog_bytes for subqueue in self.subqueues.values()), f"queue {self.address}"

    def get_oldest_stored_at(self) -> int | None:
        """Return the `Entry.stored_at` of the oldest waiting message, or None if no message waits."""
        first_entries = (
            subqueue.find_entry(0) for subqueue in self.list_subqueues(*WAITING_KINDS) if subqueue.state.depth
        )
        return min((entry.stored_at for entry in first_entries if entry), default=None)

    def get_free_depth(self) -> int | None:
        """Return how many more messages the queue accepts, or None if it has no limit."""
        settings = self.settings
        if not settings.put:
            return 0
        if settings.max_depth is None:
            return self.policy.get_free_depth() if self.policy else None
        return max(settings.max_depth - self.count_messages(*ACTIVE_KINDS), 0)

    def get_rejection_reason(self) -> str:
        """Return the rejection reason of a queue that has no free depth."""
        if not self.settings.put:
            return f"queue {self.address} is put-inhibited"
        if self.policy and self.settings.max_depth is None:
            return f"queue {self.address} is full ({self.policy.describe_limits()})"
        return f"queue {self.address} is full (max_depth is {self.settings.max_depth:,})"

    def must_overflow(self, message_count: int) -> bool:
        """Return whether `message_count` published messages go to an overflow subqueue.

        They do if they exceed the free depth, or if earlier ones are waiting there.
        """
        free_depth = self.get_free_depth()
        if free_depth is not None and free_depth < message_count:
            return True
        return any(subqueue.state.depth for subqueue in self._overflow_subqueues)

    def drain_overflow(self) -> None:
        """Move messages from the overflow subqueues to the fresh ones, as far as the free depth allows."""
        for subqueue in self._overflow_subqueues:
            for entry_count, entry in enumerate(subqueue.iter_entries()):
                if entry_count == _MAX_ENTRIES_PER_ITERATION:
                    self.wake_consumers()
                    return
                free_depth = self.get_free_depth()
                mask = entry.live_mask if free_depth is None else bitmap.take_lowest(entry.live_mask, free_depth)
                if not mask:
                    return
                enqueue_copy(self._store, entry, mask, self.get_subqueue(SubqueueKind.FRESH, subqueue.state.priority))
                subqueue.remove_messages(entry, mask)

    def wake_consumers(self) -> None:
        """Schedule the queue's pending gets for this loop iteration or the next."""
        self._context.wakeups.wake_queue(self.name)

    def remove_messages(self, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        """Remove the messages `mask`, which must not be leased. The caller records their outcome."""
        # The dispatcher may read the entry's content, which is deleted with its last message.
        if subqueue.state.kind in ACTIVE_KINDS:
            self.dispatcher.untrack_messages(subqueue, entry, mask)
            if self.policy:
                self.policy.track_removal(subqueue, entry, mask)
        subqueue.remove_messages(entry, mask)
        if self._may_leave_sparse_blob(subqueue, entry, mask):
            self._compactor.request_compaction(self.name, entry)
        self.wake_consumers()

    def discard_messages(self, subqueue: Subqueue, entry: Entry, mask: int, reason: Reason) -> None:
        """Remove the messages `mask`, which must not be leased, and record them as cancelled with `reason`."""
        self._context.outcomes.record_outcome(entry.envelope, mask, self.address, Status.CANCELLED, reason)
        self.remove_messages(subqueue, entry, mask)

    def expire_messages(self, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        """Count, log and discard the messages `mask`, whose deadline has passed. They must not be leased."""
        self._context.counters.expired += mask.bit_count()
        self._context.log.log_expiry(entry, mask, self.address)
        if not (self.policy and self.policy.intercept_expiry(subqueue, entry, mask)):
            self.discard_messages(subqueue, entry, mask, create_reason(ReasonCode.EXPIRED))

    def expire_unleased_messages(self, subqueue: Subqueue, entry: Entry, mask: int) -> None:
        """Expire the messages of `mask` that are not leased. The others expire when they are released or retried."""
        mask &= ~self.leases.get_leased_mask(subqueue, entry)
        if mask:
            self.expire_messages(subqueue, entry, mask)

    def dead_letter_corrupt(self, subqueue: Subqueue, entry: Entry, mask: int, error: Corrupt) -> None:
        """Dead-letter the messages `mask`, whose content is damaged. On a full store, try again later instead."""
        reason = create_reason(ReasonCode.CORRUPT_CONTENT, error=error)
        # One get can select from an entry twice, and has then changed the entry since it read it.
        entry = subqueue.get_entry(entry.end) or entry
        if subqueue.state.kind in ACTIVE_KINDS and not self.has_space_to_move(entry, mask, reason.text):
            self.dispatcher.postpone_messages(subqueue, entry, mask, None, NO_SPACE_DELAY)
            return
        if self.name == DEAD:
            self.move_to_subqueue(
                subqueue, entry, mask, SubqueueKind.ERROR, DeliveryState(reason.text, reason_code=reason.code)
            )
        else:
            self._store.incidents.add_damaged_content(entry, mask, self.address)
            self._context.dead_letters.copy_to_dead_letter(entry, mask, self.address, subqueue.state.priority, reason)
        self.remove_messages(subqueue, entry, mask)

    def has_space_to_move(self, entry: Entry, mask: int, reason_text: str) -> bool:
        """Return whether the store has space to move the messages `mask` to another subqueue with `reason_text`."""
        return self._store.capacity.get_change_rejection_reason(estimate_change_size(entry, mask, reason_text)) is None

    def move_to_subqueue(
        self,
        subqueue: Subqueue,
        entry: Entry,
        mask: int,
        kind: SubqueueKind,
        delivery_state: DeliveryState,
        lease_id: int = 0,
    ) -> None:
        """Add the messages `mask` to the subqueue of this `kind` with `delivery_state`, and record their outcome.

        The caller checks for space first, and afterwards removes the messages from `subqueue`. They share one entry
        and the source's blob. A message that is to be retried keeps its key lock.
        """
        target_subqueue = self.get_subqueue(kind, subqueue.state.priority)
        target_entry = self._move_writer.write_messages(subqueue, entry, mask, target_subqueue, delivery_state)
        reason_text = delivery_state.reason
        self._context.outcomes.record_outcome(
            entry.envelope,
            mask,
            self.address,
            STATUS_BY_FAILED_KIND.get(kind, Status.AWAITING_PROCESSING),
            None if reason_text is None else Reason(delivery_state.reason_code, reason_text),
            lease_id=lease_id,
            location=EntryLocation(target_subqueue.number, target_entry.end),
        )
        if kind is SubqueueKind.RETRY:
            self.dispatcher.add_retries(get_base_ref(subqueue, entry), target_subqueue, target_entry, mask)
            if self.policy:
                self.policy.track_move(target_subqueue, target_entry, mask)

    def _apply_policy(self, subqueue: Subqueue) -> None:
        takes_arrivals = subqueue.state.kind in (SubqueueKind.FRESH, SubqueueKind.OVERFLOW)
        subqueue.get_message_ttl = self.policy.get_message_ttl if self.policy and takes_arrivals else None

    def _may_leave_sparse_blob(self, subqueue: Subqueue, entry: Entry, removed_mask: int) -> bool:
        if subqueue.state.kind in COMPACTED_KINDS:
            return bool(entry.shared_bytes or entry.live_mask)
        return (
            removed_mask.bit_count() < entry.envelope.count
            and not entry.live_mask
            and self.count_messages(*COMPACTED_KINDS) > 0
        )

    def _schedule_expiry_check(self, subqueue: Subqueue, start_seq: int, end_seq: int) -> None:
        """Check messages that may have been leased before a restart: the expiry task skipped them for their lease."""
        Timer(self._context.timers, partial(self._check_expiry, subqueue, start_seq, end_seq)).schedule_after(0)

    def _check_expiry(self, subqueue: Subqueue, start_seq: int, end_seq: int) -> None:
        for entry_count, entry in enumerate(subqueue.iter_entries(start_seq)):
            if entry.start >= end_seq:
                return
            if entry_count == _MAX_ENTRIES_PER_ITERATION:
                self._schedule_expiry_check(subqueue, entry.start, end_seq)
                return
            self.expire_unleased_messages(
                subqueue, entry, self._store.deadlines.get_expired_mask(entry, entry.live_mask)
            )
