"""Copies messages that can never be delivered to the dead-letter queue, DEAD."""

from msgspec.structs import replace

from qmgr.api.address import DEAD, Address
from qmgr.api.reasons import Reason, ReasonCode, create_reason
from qmgr.api.status import Status
from qmgr.queues.copies import enqueue_copy
from qmgr.queues.counters import Counters
from qmgr.queues.message_log import MessageLog
from qmgr.queues.outcomes import OutcomeRecorder, SubqueueRouter, create_copy_id
from qmgr.store.records import DeliveryState, Entry
from qmgr.store.store import Store


class DeadLetterWriter:
    """Stores, records, counts and logs dead letters."""

    def __init__(
        self, store: Store, router: SubqueueRouter, outcomes: OutcomeRecorder, counters: Counters, log: MessageLog
    ) -> None:
        self._store = store
        self._router = router
        self._outcomes = outcomes
        self._counters = counters
        self._log = log

    def copy_to_dead_letter(self, entry: Entry, mask: int, destination: Address, priority: int, reason: Reason) -> None:
        """Copy the messages `mask` of `entry` to DEAD, and record them as failed at `destination`.

        The copy never expires. The caller checks for space, and removes the messages from their subqueue.
        """
        node = self._router.topology.node
        subqueue = self._router.get_target_subqueue(Address(DEAD, node), priority)
        dead_envelope = replace(entry.envelope, copy_id=create_copy_id(self._store))
        dead_entry = replace(entry, envelope=dead_envelope, deadline=0, ttl_base=None)
        delivery_state = DeliveryState(reason.text, destination=destination, reason_code=reason.code)
        enqueue_copy(self._store, dead_entry, mask, subqueue, delivery_state)
        dead_reason = create_reason(ReasonCode.DEAD, node=node, cause=reason.text)
        self._outcomes.record_outcome(entry.envelope, mask, destination, Status.ERROR, dead_reason)
        self._counters.dead += mask.bit_count()
        self._log.log_dead_letters(entry, mask, reason.text)
