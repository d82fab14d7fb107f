"""Passes the messages that arrive in a system's inbox to the declared queues that are bound to their class.

Each matching queue gets a copy with the message's id. If one of those queues is durable, the message leaves the inbox,
which would otherwise grow without limit. So the pass needs no stored position: after a restart, the inbox holds only
messages that no durable binding has taken.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Final

from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.api.status import Status
from qmgr.broker.objects.bindings import Binding
from qmgr.broker.objects.catalog import Catalog
from qmgr.broker.objects.routing import Router
from qmgr.broker.objects.stored_message import StoredMessage
from qmgr.broker.objects.topic_trie import TopicTrie
from qmgr.config.model import get_class_key
from qmgr.config.names import format_names, normalize_nfc
from qmgr.errors import Corrupt
from qmgr.queues.local import LocalQueue
from qmgr.queues.policy import QueuePolicy
from qmgr.queues.registry import QueueRegistry
from qmgr.queues.sizing import NO_SPACE_DELAY
from qmgr.store.records import Entry, SubqueueKind
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap
from qmgr_channels.timers import Timer

#: The work of one step. A condition costs 1 for each message, and an entry `_ENTRY_COST` for itself and each copy.
_STEP_BUDGET: Final = 2000
_ENTRY_COST: Final = 5


@dataclass(slots=True)
class _Subscriber:
    binding: Binding
    #: None if the binding's routing key matches every message.
    key_pattern: TopicTrie[None] | None
    #: By priority: the sequence number of the first message that has not been offered to the binding.
    next_seqs: dict[int, int]
    is_usable: bool = False

    @classmethod
    def from_binding(cls, binding: Binding) -> "_Subscriber":
        key_pattern: TopicTrie[None] | None = None
        if binding.record.routing_key not in ("", "#"):
            key_pattern = TopicTrie()
            key_pattern.add_value(binding.record.routing_key, None)
        return cls(binding, key_pattern, dict(binding.record.start_seqs))

    @property
    def has_conditions(self) -> bool:
        return self.key_pattern is not None or self.binding.has_conditions

    def accepts_message(self, message: StoredMessage) -> bool:
        # Most publishers of a class give no routing key, while some AMQP clients cannot bind without one.
        routing_key = message.get_routing_key() if self.key_pattern else ""
        if self.key_pattern and routing_key and not self.key_pattern.find_values(routing_key):
            return False
        return self.binding.accepts_message(message)


class InboxPolicy(QueuePolicy):
    """The policy of the inbox of a system that has, or has had, bindings to message classes."""

    def __init__(self, queues: QueueRegistry, catalog: Catalog, router: Router, inbox: LocalQueue) -> None:
        self._queues = queues
        self._store = queues.store
        self._catalog = catalog
        self._router = router
        self._inbox = inbox
        self._subscribers: dict[Binding, _Subscriber] = {}
        self._catalog_version = -1
        self._retry_timer = Timer(queues.timers, inbox.wake_consumers)

    def prepare_dispatch(self) -> bool:
        subscribers = self._list_usable_subscribers()
        budget = _STEP_BUDGET
        for subqueue in self._inbox.list_subqueues(SubqueueKind.FRESH) if subscribers else ():
            priority = subqueue.state.priority
            first_seq = min(subscriber.next_seqs.get(priority, 0) for subscriber in subscribers)
            for entry in subqueue.iter_entries(first_seq):
                if budget <= 0:
                    self._inbox.wake_consumers()
                    return False
                if self._store.capacity.get_change_rejection_reason(0):
                    # The inbox's own consumers continue, since their acks free space.
                    self._retry_timer.schedule_after(NO_SPACE_DELAY)
                    return True
                pending_subscribers = [
                    subscriber for subscriber in subscribers if subscriber.next_seqs.get(priority, 0) < entry.end
                ]
                budget -= self._distribute_entry(subqueue, entry, pending_subscribers)
                for subscriber in pending_subscribers:
                    subscriber.next_seqs[priority] = entry.end
        return True

    def _list_usable_subscribers(self) -> list[_Subscriber]:
        if self._catalog_version != self._catalog.version:
            self._catalog_version = self._catalog.version
            self._subscribers = {
                binding: self._subscribers.get(binding) or _Subscriber.from_binding(binding)
                for binding in self._catalog.class_bindings.get(self._inbox.name, ())
            }
            for binding, subscriber in self._subscribers.items():
                subscriber.is_usable = self._router.find_binding_problem(binding.record) is None
        return [subscriber for subscriber in self._subscribers.values() if subscriber.is_usable]

    def _distribute_entry(self, subqueue: Subqueue, entry: Entry, subscribers: list[_Subscriber]) -> int:
        """Copy the messages of `entry` to the queues of the matching `subscribers`, and return the cost."""
        masks_by_queue, cost = self._match_messages(subqueue, entry, subscribers)
        taken_mask, durable_names = 0, []
        for name, mask in masks_by_queue.items():
            queue = self._queues.get_local_queue(name)
            kind = SubqueueKind.OVERFLOW if queue.must_overflow(mask.bit_count()) else SubqueueKind.FRESH
            priority = queue.limit_priority(subqueue.state.priority)
            self._queues.copy_messages(entry, mask, queue.get_subqueue(kind, priority))
            queue.wake_consumers()
            if self._catalog.queues[name].is_persistent:
                taken_mask |= mask
                durable_names.append(name)
        if taken_mask:
            reason = create_reason(ReasonCode.PASSED_TO_SUBSCRIPTIONS, queues=format_names(durable_names, 3))
            self._queues.outcomes.record_outcome(
                entry.envelope, taken_mask, self._inbox.address, Status.PROCESSED, reason
            )
            self._inbox.remove_messages(subqueue, entry, taken_mask)
        return cost + _ENTRY_COST * (1 + len(masks_by_queue))

    def _match_messages(
        self, subqueue: Subqueue, entry: Entry, subscribers: list[_Subscriber]
    ) -> tuple[dict[str, int], int]:
        """Return the mask of the messages for each queue that gets any, and the number of evaluated conditions."""
        company = self._queues.topology.network.systems[self._inbox.name].company
        unleased_mask = entry.live_mask & ~self._inbox.leases.get_leased_mask(subqueue, entry)
        masks_by_class: defaultdict[str, int] = defaultdict(int)
        for part in entry.envelope.list_parts():
            if part.message_class is not None:
                masks_by_class[get_class_key(company, normalize_nfc(part.message_class))] |= part.mask & unleased_mask
        get_message = lru_cache(maxsize=None)(partial(self._read_message, subqueue, entry))
        masks_by_queue: dict[str, int] = {}
        evaluation_count = 0
        for subscriber in subscribers:
            record = subscriber.binding.record
            mask = masks_by_class[get_class_key(company, normalize_nfc(record.source))]
            if subscriber.has_conditions:
                indexes, mask = bitmap.to_indexes(mask), 0
                evaluation_count += len(indexes)
                for index in indexes:
                    # A damaged message stays in the inbox, where its delivery reports the damage.
                    with suppress(Corrupt):
                        mask |= subscriber.accepts_message(get_message(index)) << index
            if mask:
                masks_by_queue[record.destination] = masks_by_queue.get(record.destination, 0) | mask
        return masks_by_queue, evaluation_count

    def _read_message(self, subqueue: Subqueue, entry: Entry, index: int) -> StoredMessage:
        return StoredMessage(self._store.read_segment(entry), index, entry.envelope, subqueue.state.priority)
