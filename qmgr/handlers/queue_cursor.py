"""Reads the deliverable messages of a local queue in steps, without leasing them."""

from typing import Final

from qmgr.api.limits import MAX_INLINE
from qmgr.api.messaging import Delivery
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Session
from qmgr.errors import Corrupt
from qmgr.handlers.gets import resolve_local_queue
from qmgr.queues.local import ACTIVE_KINDS, LocalQueue
from qmgr.queues.selector_scan import match_entry
from qmgr.selector import compile_selector
from qmgr.store.records import Entry
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap

#: The cost of one step, and of reading one entry, in the units of `qmgr.selector.matching`.
MAX_STEP_COST: Final = 10_000
_ENTRY_COST: Final = 20


class QueueCursor:
    """A position in a queue. It passes each message once, in delivery order, and skips those that are leased."""

    def __init__(self, context: HandlerContext, queue: str, session: Session, selector: str | None) -> None:
        """Raises `BadRequest` if `selector` is invalid."""
        self._context = context
        self._queue_name = queue
        self._session = session
        self._selector = None if selector is None else compile_selector(selector)
        #: By subqueue number: the sequence number of the first message that has not been passed.
        self._next_seqs: dict[int, int] = {}

    def read_messages(self, max_count: int) -> tuple[list[Delivery], bool]:
        """Return up to `max_count` further messages with their whole bodies, and whether none remains after them.

        The deliveries have no lease. Raises `NotFound` if the queue has been deleted.
        """
        queue = resolve_local_queue(self._context, self._queue_name, self._session)
        deliveries: list[Delivery] = []
        cost = size_bytes = 0
        for subqueue in queue.list_subqueues(*ACTIVE_KINDS):
            for entry in subqueue.iter_entries(self._next_seqs.get(subqueue.number, 0)):
                if not max_count or cost >= MAX_STEP_COST or size_bytes >= MAX_INLINE:
                    return deliveries, False
                live_mask = entry.get_live_mask_from(self._next_seqs.get(subqueue.number, 0))
                live_mask &= ~queue.leases.get_leased_mask(subqueue, entry)
                if entry.has_expiry:
                    live_mask &= ~self._context.store.deadlines.get_expired_mask(entry, live_mask)
                try:
                    passed_mask, mask, match_cost = self._select_messages(subqueue, entry, live_mask, max_count)
                    if mask:
                        deliveries.append(self._build_delivery(queue, subqueue, entry, mask))
                        size_bytes += len(deliveries[-1].segment) + entry.envelope.large_size
                except Corrupt:
                    # A consumer's get dead-letters it.
                    passed_mask, mask, match_cost = live_mask, 0, 0
                cost += _ENTRY_COST + match_cost
                max_count -= mask.bit_count()
                if passed_mask != live_mask:
                    self._next_seqs[subqueue.number] = entry.start + passed_mask.bit_length()
                    return deliveries, False
                self._next_seqs[subqueue.number] = entry.end
        return deliveries, True

    def _select_messages(self, subqueue: Subqueue, entry: Entry, mask: int, max_count: int) -> tuple[int, int, int]:
        """Return the messages of `mask` that the cursor passes, those of them that match, and the cost."""
        passed_mask, matched_mask, cost = mask, mask, 0
        if self._selector and mask:
            segment = self._context.store.read_segment(entry)
            passed_mask, matched_mask, cost = match_entry(self._selector, subqueue, entry, segment, mask, MAX_STEP_COST)
        if matched_mask.bit_count() > max_count:
            matched_mask = bitmap.take_lowest(matched_mask, max_count)
            passed_mask &= bitmap.full_mask(matched_mask.bit_length())
        return passed_mask, matched_mask, cost

    def _build_delivery(self, queue: LocalQueue, subqueue: Subqueue, entry: Entry, mask: int) -> Delivery:
        store, envelope = self._context.store, entry.envelope
        return Delivery(
            lease=0,
            queue=queue.name,
            envelope=envelope,
            members=bitmap.pack(mask),
            priority=subqueue.state.priority,
            attempt=queue.leases.get_attempt_count(subqueue, entry, mask) + 1,
            replayed=entry.is_replayed,
            alone=False,
            reason=entry.delivery_state.reason if entry.delivery_state else None,
            segment=memoryview(store.read_segment(entry).select_messages(mask).encode()),
            large=store.blobs.read_chunks(entry.blob, envelope.segment_size, envelope.large_size),
        )
