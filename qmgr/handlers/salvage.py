"""Stores the messages that `qmgr salvage` reads from another store.

Two records prevent duplicates. The id index covers the messages that this node has stored, from any source. A position
for each of the source's subqueues covers the entries that an earlier salvage has processed, also beyond `history`.
"""

from typing import Final

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_digest

from qmgr.api.address import DEAD, Address, is_reserved
from qmgr.api.salvage import BeginSalvage, FinishSalvage, SalvagedEntry, SalvageEntries, SalvageReply, SalvageState
from qmgr.broker.context import HandlerContext
from qmgr.broker.objects.arguments import check_object_name, parse_queue_arguments
from qmgr.broker.objects.records import QueueRecord
from qmgr.broker.session import Call, Session
from qmgr.errors import BadRequest, NotFound, QuotaExceeded, ResourceLocked, Unreachable
from qmgr.queues.admission import admit_entries, find_known_mask, get_received_mask
from qmgr.queues.backlog_quota import get_put_rejection_reason
from qmgr.queues.enqueue import ENTRY_OVERHEAD, create_received_entry, write_blob
from qmgr.queues.local import STATUS_BY_FAILED_KIND
from qmgr.queues.registry import QueueRegistry
from qmgr.store.database import UINT64
from qmgr.store.records import DECODE_ERRORS, DeliveryState, Entry, SubqueueKind
from qmgr.store.store import Store
from qmgr.store.table import Table
from qmgr_channels import bitmap
from qmgr_channels.envelope import Envelope

#: Replaces the positions of a source whose salvage is complete. No subqueue has the number 0.
_COMPLETE_KEY: Final = UINT64.pack(0)
_KINDS_WITH_DELIVERY_STATE: Final = (SubqueueKind.RETRY, *STATUS_BY_FAILED_KIND)


def begin_salvage(context: HandlerContext, request: BeginSalvage, call: Call) -> SalvageState:
    """Return the node's identity, and the position that earlier salvages reached in each of the source's subqueues."""
    rows = dict(_get_positions(context.store, request.source).items())
    return SalvageState(
        node=context.name,
        data_directory=str(context.store.db.directory.absolute()),
        confirmed_time=context.store.clock.get_confirmed_time(),
        is_complete=_COMPLETE_KEY in rows,
        positions={int.from_bytes(key): int.from_bytes(value) for key, value in rows.items()},
    )


def finish_salvage(context: HandlerContext, request: FinishSalvage, call: Call) -> None:
    """Record that the salvage of `request.source` is complete."""
    positions = _get_positions(context.store, request.source)
    positions.clear(b"")
    positions.put(_COMPLETE_KEY, b"")


def store_entries(context: HandlerContext, request: SalvageEntries, call: Call) -> SalvageReply:
    """Store entries of one source subqueue in order, up to the first that is rejected or lacks its content."""
    try:
        salvage = _SubqueueSalvage(context.queues, request, call.session)
        if request.declaration and salvage.has_new_messages():
            _restore_declaration(context, request.declaration)
        return salvage.execute()
    except (NotFound, Unreachable, QuotaExceeded, ResourceLocked) as error:
        return SalvageReply(refusal=str(error))
    finally:
        for salvaged_entry in request.entries:
            call.session.uploads.discard_upload(context.store, salvaged_entry.envelope.id)


def _restore_declaration(context: HandlerContext, declaration: bytes) -> None:
    """Declare the queue that `declaration` defines, unless the node has a queue of that name."""
    try:
        record = msgspec.msgpack.decode(declaration, type=QueueRecord)
    except DECODE_ERRORS as error:
        raise BadRequest(f"Invalid declaration in a SalvageEntries request: {error}.") from None
    objects = context.objects
    if record.name in objects.declared_queues or context.queues.is_network_name(record.name):
        return
    if record.name in objects.catalog.queues:
        raise ResourceLocked(f"The queue {record.name} is being deleted. Run qmgr salvage again afterwards.")
    check_object_name("queue", record.name)
    parse_queue_arguments(record.arguments)
    objects.catalog.require_capacity(record)
    objects.create_queue(record, session=None)


def _get_positions(store: Store, source: str) -> Table:
    return store.db.open_table("notes", b"\0salvaged\0" + bytes.fromhex(source))


def _find_known_copy_mask(queues: QueueRegistry, envelope: Envelope, address: Address) -> int:
    """Return the mask of a moved copy's messages that the node has stored for `address`, ignoring other copies."""
    index = queues.store.index
    known_mask = (
        get_received_mask(index.find_record(envelope.id), envelope, address.queue) if address.node == queues.node else 0
    )
    for outcome in index.list_outcomes(envelope.id, address):
        if outcome.copy_id == envelope.copy_id:
            known_mask |= bitmap.unpack(outcome.packed_mask)
    for subqueue, entry, mask in queues.find_entries(envelope.id):
        if entry.envelope.copy_id == envelope.copy_id and queues.get_destination(subqueue) == address:
            known_mask |= mask
    return known_mask


class _SubqueueSalvage:
    """One `SalvageEntries` request."""

    def __init__(self, queues: QueueRegistry, request: SalvageEntries, session: Session) -> None:
        """Validate the whole request. Nothing is written until `execute`."""
        self._queues = queues
        self._store = queues.store
        self._request = request
        self._session = session
        self._reply = SalvageReply()
        #: By batch and copy id, for a copy that replaces a lost one: the mask of the messages that were not lost.
        self._intact_masks: dict[tuple[bytes, int], int] = {}
        if is_reserved(request.destination.queue):
            raise BadRequest(f"Cannot salvage into {request.destination}: it is reserved for traffic between nodes.")
        try:
            kind = SubqueueKind(request.kind)
            self._delivery_states = [
                salvaged_entry.note and msgspec.msgpack.decode(salvaged_entry.note, type=DeliveryState)
                for salvaged_entry in request.entries
            ]
        except (ValueError, msgspec.DecodeError) as error:
            raise BadRequest(f"Invalid kind or note in a SalvageEntries request: {error}.") from None
        self._destination = self._rename_source(request.destination)
        if request.declaration:
            # No channel leads to a declared queue, so its messages stay on this node.
            self._destination = Address(request.destination.queue, queues.node)
        is_local = self._destination.node == queues.node
        if self._destination.queue == DEAD and kind is not SubqueueKind.SEND:
            self._address = Address(DEAD, queues.node)
        elif kind in STATUS_BY_FAILED_KIND and not is_local:
            # A channel carries no status, so the message is dead-lettered here for an operator to forward.
            self._address, kind = Address(DEAD, queues.node), SubqueueKind.FRESH
        elif request.declaration and not queues.is_network_name(self._destination.queue):
            self._address = self._destination
        else:
            self._address = self._destination = queues.topology.resolve_target(str(self._destination))
        keeps_kind = self._address.node == queues.node and kind in (SubqueueKind.OVERFLOW, *_KINDS_WITH_DELIVERY_STATE)
        self._kind = kind if keeps_kind else SubqueueKind.FRESH
        for salvaged_entry, delivery_state in zip(request.entries, self._delivery_states, strict=True):
            self._validate_entry(salvaged_entry, has_delivery_state=bool(delivery_state))

    def has_new_messages(self) -> bool:
        """Return whether an entry has messages that have not expired, and that the node has not stored before."""
        return any(entry.ttl != 0 and self._find_new_mask(entry) for entry in self._request.entries)

    def execute(self) -> SalvageReply:
        """Store the entries, and advance the subqueue's position past those that were processed."""
        reply, entries = self._reply, self._request.entries
        self._replace_lost_copies()
        for salvaged_entry, delivery_state in zip(entries, self._delivery_states, strict=True):
            if not self._store_entry(salvaged_entry, delivery_state or None):
                break
            reply.entry_count += 1
        if reply.entry_count:
            position = UINT64.pack(entries[reply.entry_count - 1].end)
            _get_positions(self._store, self._request.source).put(UINT64.pack(self._request.lane), position)
        if not reply.refusal:
            remaining_indexes = range(reply.entry_count, len(entries))
            reply.missing_content = [index for index in remaining_indexes if self._needs_content(entries[index])]
        return reply

    def _replace_lost_copies(self) -> None:
        """Give messages that this node has lost to corruption the copy id under which it has requested a resend."""
        resend_copies = {
            (lost_messages.batch_id, lost_messages.copy_id): lost_messages
            for incident in self._store.incidents.by_number.values()
            for lost_messages in incident.messages
            if lost_messages.destination == self._address and lost_messages.resend_copy_id
        }
        for salvaged_entry in self._request.entries:
            lost_messages = resend_copies.get((salvaged_entry.envelope.id, salvaged_entry.envelope.copy_id))
            if lost_messages and not self._find_new_mask(salvaged_entry):
                salvaged_entry.envelope = replace(salvaged_entry.envelope, copy_id=lost_messages.resend_copy_id)
                self._intact_masks[lost_messages.batch_id, lost_messages.resend_copy_id] = ~bitmap.unpack(
                    lost_messages.packed_mask
                )

    def _rename_source(self, address: Address) -> Address:
        """Map the queues of a source node that is no longer in the config to this node."""
        source_node = self._request.source_node
        is_renamed = address.node == source_node and source_node not in self._queues.topology.network.nodes
        return Address(address.queue, self._queues.node) if is_renamed else address

    def _validate_entry(self, salvaged_entry: SalvagedEntry, *, has_delivery_state: bool) -> None:
        envelope, mask = salvaged_entry.envelope, bitmap.unpack(salvaged_entry.members)
        if not 0 < mask <= bitmap.full_mask(envelope.count) or (
            self._kind in _KINDS_WITH_DELIVERY_STATE and not has_delivery_state
        ):
            raise BadRequest(f"A salvaged entry of count={envelope.count} has invalid members, or lacks its note.")
        if salvaged_entry.content is None:
            return
        if salvaged_entry.content:
            content = b"".join(salvaged_entry.content)
            size, checksum = len(content), xxh3_64_digest(content)
        else:
            upload = self._session.uploads.get(envelope.id)
            if upload is None:
                raise BadRequest("The upload of a salvaged message was interrupted. Run qmgr salvage again.")
            size, checksum = upload.size, upload.hasher.digest()
        if (size, checksum) != (envelope.size, envelope.content_checksum):
            raise BadRequest(f"Salvaged content of {size:,} bytes does not match its envelope.")

    def _store_entry(self, salvaged_entry: SalvagedEntry, delivery_state: DeliveryState | None) -> bool:
        """Return whether the entry has been processed completely."""
        queues, reply = self._queues, self._reply
        mask = bitmap.unpack(salvaged_entry.members)
        new_mask = self._find_new_mask(salvaged_entry)
        if not new_mask or salvaged_entry.ttl == 0:
            reply.expired += new_mask.bit_count()
            reply.duplicates += (mask & ~new_mask).bit_count()
            return True
        shared_blob = self._find_shared_blob(salvaged_entry.envelope)
        if not shared_blob and salvaged_entry.content is None:
            return False
        inline_size = 0 if shared_blob or not salvaged_entry.content else salvaged_entry.envelope.size
        reason = get_put_rejection_reason(queues, (self._address,), inline_size + ENTRY_OVERHEAD)
        if reason:
            reply.refusal = f"{queues.node} has no space for them: {reason}."
            return False
        entry = self._build_entry(salvaged_entry, delivery_state, self._acquire_blob(salvaged_entry, shared_blob))
        expired_mask = self._store.deadlines.get_expired_mask(entry, new_mask)
        reply.expired += expired_mask.bit_count()
        mask &= ~expired_mask
        new_mask &= ~expired_mask
        if not new_mask:
            reply.duplicates += mask.bit_count()
            self._store.blobs.release_reference(entry.blob)
            return True
        dead_count_before = queues.counters.dead
        entry.remove_mask(~new_mask)
        stored_mask, deferred_mask = admit_entries(queues, [entry], self._address, self._request.priority, self._kind)
        dead_count = queues.counters.dead - dead_count_before
        reply.salvaged += stored_mask.bit_count()
        reply.dead += dead_count
        reply.duplicates += (mask & ~stored_mask & ~deferred_mask).bit_count() - dead_count
        if deferred_mask:
            reply.refusal = f"The {queues.get_local_queue(self._address.queue).get_rejection_reason()}."
        return not deferred_mask

    def _needs_content(self, salvaged_entry: SalvagedEntry) -> bool:
        if salvaged_entry.content is not None or salvaged_entry.ttl == 0:
            return False
        return bool(self._find_new_mask(salvaged_entry)) and not self._find_shared_blob(salvaged_entry.envelope)

    def _find_new_mask(self, salvaged_entry: SalvagedEntry) -> int:
        envelope = salvaged_entry.envelope
        find_mask = _find_known_copy_mask if envelope.copy_id else find_known_mask
        known_mask = find_mask(self._queues, envelope, self._address)
        known_mask |= self._intact_masks.get((envelope.id, envelope.copy_id), 0)
        return bitmap.unpack(salvaged_entry.members) & ~known_mask

    def _find_shared_blob(self, envelope: Envelope) -> int:
        """Return the blob of another stored copy with the same content, or 0."""
        for _, entry, _ in self._queues.find_entries(envelope.id):
            if (entry.envelope.size, entry.envelope.content_checksum) == (envelope.size, envelope.content_checksum):
                return entry.blob if self._store.blobs.is_content_intact(entry.blob, entry.envelope) else 0
        return 0

    def _acquire_blob(self, salvaged_entry: SalvagedEntry, shared_blob: int) -> int:
        """Return a blob with the entry's content, and one reference for the caller."""
        store = self._store
        if shared_blob:
            store.blobs.adjust_refcount(shared_blob, 1)
            return shared_blob
        if not salvaged_entry.content:
            return self._session.uploads.take_blob(store, salvaged_entry.envelope.id)
        return write_blob(store, salvaged_entry.content)

    def _build_entry(self, salvaged_entry: SalvagedEntry, delivery_state: DeliveryState | None, blob: int) -> Entry:
        envelope = replace(
            salvaged_entry.envelope, origin=self._choose_origin(salvaged_entry.envelope.origin), hop_count=0
        )
        now = self._store.clock.get_elapsed_time()
        entry = create_received_entry(
            envelope, blob, now, salvaged_entry.ttl, salvaged_entry.age, salvaged_entry.schedule_age
        )
        # The source cannot determine whether the message was delivered after its last commit, or from another copy.
        entry.is_replayed = True
        if delivery_state and self._address.node == self._queues.node:
            original_destination = delivery_state.destination and self._rename_source(delivery_state.destination)
            if self._address != self._destination and self._destination.queue != DEAD:
                original_destination = self._destination
            entry.delivery_state = replace(
                delivery_state,
                due_at=delivery_state.due_at and now + delivery_state.due_at,
                destination=original_destination,
            )
        return entry

    def _choose_origin(self, origin: str) -> str:
        """Keep `origin` if this node is one of its hops, as a peer requires. Otherwise this node becomes the origin."""
        topology, node = self._queues.topology, self._queues.node
        if origin not in topology.network.nodes:
            return node
        return (
            origin
            if self._address.node == node or topology.is_forwarding_allowed(node, origin, self._address.node)
            else node
        )
