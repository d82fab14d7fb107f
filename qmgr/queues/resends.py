"""Requests a resend of damaged messages from the nodes that still have them in history.

The request is a receipt, so it travels to the messages' origin through any hops, and waits while they are offline.
It names a new copy id. Each node on the route that has the messages sends them under that id, and the destination
admits that copy once. If the requester is a hop, it forwards them under the id of the copy that it lost.
"""

from msgspec.structs import replace

from qmgr.api.address import DEAD
from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.queues.outcomes import create_copy_id
from qmgr.queues.registry import QueueRegistry
from qmgr.store.incidents import Incident, LostMessages
from qmgr.store.index_records import Receipt
from qmgr.store.records import Entry
from qmgr_channels import bitmap


class ResendCoordinator:
    """Requests the messages that this node has lost, and serves the requests of other nodes."""

    def __init__(self, queues: QueueRegistry) -> None:
        self._queues = queues
        self._store = queues.store
        #: By batch and copy id: the messages that this node has requested and not yet received.
        self._pending_requests: dict[tuple[bytes, int], tuple[Incident, LostMessages]] = {}
        for incident in self._store.incidents.by_number.values():
            self.request_lost_messages(incident)

    def request_lost_messages(self, incident: Incident) -> None:
        """Record each of the incident's messages as failed, and request a resend, unless already requested."""
        new_losses = [lost_messages for lost_messages in incident.messages if not lost_messages.resend_copy_id]
        for lost_messages in new_losses:
            lost_messages.resend_copy_id = create_copy_id(self._store, is_resend=True)
            self._queues.outcomes.record_loss(lost_messages)
        if new_losses:
            self._store.incidents.save_incident(incident)
        self._pending_requests |= {
            (lost_messages.batch_id, lost_messages.resend_copy_id): (incident, lost_messages)
            for lost_messages in incident.messages
        }

    def process_arrivals(self) -> None:
        """Serve the requests, and record the resent messages, that have arrived since the last call."""
        while request := self._queues.outcomes.take_resend_request():
            self._resend_messages(request)
        copies = self._store.subqueues.appended_copies
        changed_incidents: dict[int, Incident] = {}
        while copies:
            incident = self._record_recovery(copies.pop())
            if incident:
                changed_incidents[incident.number] = incident
        # An incident can name thousands of batches, so it is written once for all of them.
        for incident in changed_incidents.values():
            incident.messages = [lost_messages for lost_messages in incident.messages if lost_messages.packed_mask]
            self._store.incidents.save_incident(incident)

    def _resend_messages(self, request: Receipt) -> None:
        queues, record = self._queues, self._store.index.find_record(request.batch_id)
        if record is None or queues.topology.get_next_hop(request.destination.node) is None:
            return
        sent_entries = []
        for location in record.locations:
            subqueue = self._store.subqueues.by_number[location.subqueue_number]
            entry = (
                subqueue.get_entry(location.end) if queues.get_destination(subqueue) == request.destination else None
            )
            if entry:
                sent_entries.append((subqueue, entry))
        missing_mask = bitmap.unpack(request.packed_mask)
        for _, entry in sent_entries:
            if entry.envelope.copy_id == request.resend_copy_id:
                missing_mask &= ~entry.live_mask
        for subqueue, entry in sent_entries:
            mask = missing_mask & entry.live_mask
            if mask:
                resent_entry = replace(
                    entry, envelope=replace(entry.envelope, copy_id=request.resend_copy_id), is_replayed=True
                )
                queues.copy_messages(
                    resent_entry, mask, queues.get_target_subqueue(request.destination, subqueue.state.priority)
                )
                missing_mask &= ~mask

    def _record_recovery(self, entry: Entry) -> Incident | None:
        """Return the incident that `entry` has changed, if any. The caller saves it."""
        pending_request = self._pending_requests.get((entry.envelope.id, entry.envelope.copy_id))
        if pending_request is None or pending_request[0].number not in self._store.incidents.by_number:
            return None
        incident, lost_messages = pending_request
        recovered_mask = bitmap.unpack(lost_messages.packed_mask) & entry.live_mask
        lost_messages.packed_mask = bitmap.pack(bitmap.unpack(lost_messages.packed_mask) & ~recovered_mask)
        incident.count -= recovered_mask.bit_count()
        incident.recovered_count += recovered_mask.bit_count()
        self._drop_dead_copies(lost_messages, recovered_mask)
        if lost_messages.destination.node != self._queues.node:
            self._restore_copy_id(lost_messages)
        return incident

    def _restore_copy_id(self, lost_messages: LostMessages) -> None:
        """Restore the original copy id, so that the destination drops the copy if this hop already forwarded it."""
        for subqueue, entry, _ in self._queues.find_entries(lost_messages.batch_id):
            if entry.envelope.copy_id == lost_messages.resend_copy_id:
                entry.envelope = replace(entry.envelope, copy_id=lost_messages.copy_id)
                subqueue.save_entry(entry)

    def _drop_dead_copies(self, lost_messages: LostMessages, recovered_mask: int) -> None:
        dead_queue = self._queues.get_local_queue(DEAD)
        for subqueue, entry, live_mask in list(self._queues.find_entries(lost_messages.batch_id)):
            is_damaged_copy = entry.delivery_state and entry.delivery_state.destination == lost_messages.destination
            if is_damaged_copy and self._queues.get_destination(subqueue) == dead_queue.address:
                mask = live_mask & recovered_mask & ~dead_queue.leases.get_leased_mask(subqueue, entry)
                if mask:
                    dead_queue.discard_messages(subqueue, entry, mask, create_reason(ReasonCode.REPLACED))
