"""Records the outcomes of messages in the id index, and reports them to the messages' origins in receipts."""

from contextlib import suppress
from typing import Final, Protocol

import msgspec
from xxhash import xxh3_64_digest

from qmgr.api import ids, segment
from qmgr.api.address import RECEIPTS, Address, is_reserved
from qmgr.api.reasons import Reason, ReasonCode, create_reason
from qmgr.api.status import Status
from qmgr.errors import Corrupt
from qmgr.queues.enqueue import create_entry, enqueue, write_blob
from qmgr.routing import Topology
from qmgr.store.database import UINT64
from qmgr.store.incidents import LostMessages
from qmgr.store.index_records import EntryLocation, Outcome, Receipt
from qmgr.store.records import Entry
from qmgr.store.store import Store
from qmgr.store.subqueues import Subqueue, encode_record
from qmgr_channels import bitmap, framing
from qmgr_channels.envelope import Envelope
from qmgr_channels.timers import Timer, Timers

#: Receipts are batched for this many seconds, so that single messages do not each cause a transfer and two commits.
RECEIPT_LINGER_SECONDS: Final = 0.1
#: A settlement's commit within this many seconds of the linger's end enqueues the receipts, which avoids a separate
#: sync.
_EARLY_ENQUEUE_SECONDS: Final = 0.01
RECEIPT_PRIORITY: Final = 8
#: A higher copy id identifies a copy that is resent after damage. A 0.1.0 node stores ids up to twice this.
MAX_MOVED_COPY_ID: Final = 1 << 31
#: A message of receipts is closed at this size, about 125 of them, since the origin applies it in one step.
_RECEIPT_MESSAGE_BYTES: Final = 6 << 10

_RECEIPTS_DECODER: Final = msgspec.msgpack.Decoder(list[Receipt])
_PENDING_ROW_DECODER: Final = msgspec.msgpack.Decoder(dict[str, list[msgspec.Raw]])


class SubqueueRouter(Protocol):
    """Maps an address to the subqueue that takes new messages for it."""

    @property
    def topology(self) -> Topology:
        """The network as the active config describes it."""

    def get_target_subqueue(self, address: Address, priority: int) -> Subqueue:
        """Return the subqueue to append to, and wake its reader. `address` must be reachable."""


def create_copy_id(store: Store, *, is_resend: bool = False) -> int:
    """Return a random `Envelope.copy_id` for a copy that is moved, or that is resent after damage."""
    return store.create_tag() % MAX_MOVED_COPY_ID + 1 + is_resend * MAX_MOVED_COPY_ID


def _to_outcome(receipt: Receipt, sender: str) -> Outcome:
    outcome = Outcome(receipt.destination, receipt.packed_mask, receipt.status, receipt.occurred_at, receipt.reason)
    outcome.is_remote = True
    outcome.copy_id = receipt.copy_id
    if sender != receipt.destination.node:
        outcome.reported_by = sender
    return outcome


class OutcomeRecorder:
    """Records outcomes. A receipt commits with its outcome, and is enqueued after `RECEIPT_LINGER_SECONDS`."""

    def __init__(self, store: Store, timers: Timers, router: SubqueueRouter) -> None:
        self._store = store
        self._timers = timers
        self._router = router
        self._node = router.topology.node
        #: Receipts that are committed and not yet enqueued. Each row maps origins to their receipts.
        self._pending_table = store.db.open_table("state", b"r")
        self._uncommitted_receipts: dict[str, list[Receipt]] = {}
        self._resend_requests: list[Receipt] = []
        self._linger_timer = Timer(timers, self._enqueue_pending_receipts)
        self._linger_timer.schedule_after(0)

    def record_outcome(
        self,
        envelope: Envelope,
        mask: int,
        destination: Address,
        status: Status,
        reason: Reason | None = None,
        *,
        lease_id: int = 0,
        location: EntryLocation | None = None,
        published: list[str] | None = None,
    ) -> None:
        """Record that the messages `mask` have `status` at `destination`, and report that to a remote origin.

        `lease_id` is the lease under which they were settled, `location` is the entry that they were moved to, and
        `published` has the ids of the messages that were published in the same settlement.
        """
        packed_mask, now = bitmap.pack(mask), self._store.clock.get_wall_time()
        outcome = Outcome(
            destination, packed_mask, status, now, lease=lease_id, location=location, copy_id=envelope.copy_id
        )
        if published:
            outcome.published_ids = published
        if reason:
            outcome.reason_code, outcome.reason = reason
        self._store.index.add_outcome(envelope.id, outcome)
        if envelope.origin != self._node and status is not Status.SENT and not is_reserved(destination.queue):
            receipt = Receipt(envelope.id, destination, packed_mask, status, now, outcome.reason, envelope.copy_id)
            self._uncommitted_receipts.setdefault(envelope.origin, []).append(receipt)

    def record_loss(self, lost_messages: LostMessages) -> None:
        """Record damaged messages as failed, and ask the nodes on the route to their origin to resend them."""
        record = self._store.index.find_record(lost_messages.batch_id)
        if record is None:
            return
        now = self._store.clock.get_wall_time()
        reason = create_reason(ReasonCode.DAMAGED, node=self._node)
        outcome = Outcome(
            lost_messages.destination,
            lost_messages.packed_mask,
            Status.ERROR,
            now,
            reason.text,
            copy_id=lost_messages.copy_id,
        )
        outcome.reason_code = reason.code
        self._store.index.add_outcome(lost_messages.batch_id, outcome)
        if record.origin != self._node:
            receipt = Receipt(
                lost_messages.batch_id,
                lost_messages.destination,
                lost_messages.packed_mask,
                Status.ERROR,
                now,
                reason.text,
                lost_messages.copy_id,
            )
            receipt.resend_copy_id = lost_messages.resend_copy_id
            self._uncommitted_receipts.setdefault(record.origin, []).append(receipt)

    def flush_receipts(self) -> None:
        """Write the new receipts. Call this before each commit, so that they commit with their outcomes."""
        if self._uncommitted_receipts:
            self._pending_table.put(
                UINT64.pack(self._store.allocate_number()), encode_record(self._uncommitted_receipts)
            )
            self._uncommitted_receipts = {}
            now = self._timers.now()
            if self._linger_timer.deadline - now < _EARLY_ENQUEUE_SECONDS:
                self._linger_timer.cancel()
                self._enqueue_pending_receipts()
            else:
                self._linger_timer.schedule_no_later_than(now + RECEIPT_LINGER_SECONDS)

    def apply_receipts(self, entry: Entry) -> None:
        """Record the receipts in `entry` as remote outcomes, on their origin or on a hop."""
        index, topology = self._store.index, self._router.topology
        # Receipts are informational, so unreadable ones must not stop the channel that carries them.
        with suppress(Corrupt, framing.ProtocolError):
            bodies = segment.decode(self._store.read_segment_bytes(entry), entry.envelope.count).bodies
            receipts = framing.decode(_RECEIPTS_DECODER, bodies[0])
            nodes = {receipt.destination.node for receipt in receipts}
            allowed_nodes = {
                node for node in nodes if topology.is_forwarding_allowed(entry.envelope.origin, node, node)
            }
            receipts = [receipt for receipt in receipts if receipt.destination.node in allowed_nodes]
            known_ids = index.add_remote_outcomes(
                [(receipt.batch_id, _to_outcome(receipt, entry.envelope.origin)) for receipt in receipts]
            )
            self._resend_requests += [
                receipt for receipt in receipts if receipt.resend_copy_id and receipt.batch_id in known_ids
            ]

    def take_resend_request(self) -> Receipt | None:
        """Return and remove the oldest receipt that requests damaged messages, or None if there is none."""
        return self._resend_requests.pop(0) if self._resend_requests else None

    def get_processed_mask(self, envelope: Envelope, destination: Address, *, in_any_copy: bool = False) -> int:
        """Return the messages that `destination` is known to have processed, in this copy of the batch or in any."""
        mask = 0
        for outcome in self._store.index.list_outcomes(envelope.id, destination):
            if outcome.status is Status.PROCESSED and (in_any_copy or outcome.copy_id == envelope.copy_id):
                mask |= bitmap.unpack(outcome.packed_mask)
        return mask

    def _enqueue_pending_receipts(self) -> None:
        receipts_by_origin: dict[str, list[msgspec.Raw]] = {}
        for key, row in self._pending_table.items():
            self._pending_table.delete(key)
            for origin, receipts in _PENDING_ROW_DECODER.decode(row).items():
                receipts_by_origin.setdefault(origin, []).extend(receipts)
        for origin, receipts in receipts_by_origin.items():
            if self._router.topology.get_next_hop(origin) is None:
                continue
            start = size_bytes = 0
            for end, receipt in enumerate(receipts, 1):
                size_bytes += len(receipt)
                if size_bytes >= _RECEIPT_MESSAGE_BYTES or end == len(receipts):
                    self._enqueue_receipt_message(origin, encode_record(receipts[start:end]))
                    start, size_bytes = end, 0

    def _enqueue_receipt_message(self, origin: str, body: bytes) -> None:
        store = self._store
        content = segment.Segment([body]).encode()
        batch_id = ids.build_batch_id(store.clock.get_wall_time(), store.create_tag())
        envelope = Envelope(batch_id, 1, self._node, xxh3_64_digest(content), len(content))
        entry = create_entry(store, envelope, write_blob(store, (content,), envelope.checksum))
        subqueue = self._router.get_target_subqueue(Address(RECEIPTS, origin), RECEIPT_PRIORITY)
        enqueue(store, entry, entry.live_mask, (subqueue,), record=None, overhead_bytes=0)
