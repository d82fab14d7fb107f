"""Stores the messages that peers send.

A subqueue's position commits together with its messages. With separate commits, a crash in between would lose
or duplicate messages. A message that takes several transfers is stored chunk by chunk as a partial transfer, for
which the remaining space is reserved. Consecutive transfers that each hold a whole batch are checked, stored and
admitted as one group.
"""

from collections.abc import Callable, Iterable
from typing import Final

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from qmgr.api.address import RECEIPTS, Address, is_reserved
from qmgr.api.reasons import ReasonCode, create_reason
from qmgr.queues.admission import MAX_HOPS, admit_entries, get_received_mask
from qmgr.queues.backlog_quota import get_put_rejection_reason
from qmgr.queues.enqueue import create_received_entry, enqueue, write_blobs
from qmgr.queues.index_quota import get_index_rejection_reason
from qmgr.queues.local import LocalQueue
from qmgr.queues.registry import QueueRegistry
from qmgr.store import blob_digests
from qmgr.store.index_records import PartialTransfer, ReceiveState, format_remote_contributor
from qmgr.store.records import Entry
from qmgr.store.subqueues import encode_record
from qmgr_channels import bitmap
from qmgr_channels.envelope import MAX_SEGMENT, Envelope, Position, SubqueueKey, TransferHeader
from qmgr_channels.framing import ProtocolError
from qmgr_channels.wire import Resume, SubqueueReport, Transfer

#: The largest `Envelope.copy_id` that is stored. It is far below the limit of a stored envelope.
MAX_COPY_ID: Final = 1 << 32
#: The size of the largest fleet message that a full store still accepts.
MAX_QUOTA_EXEMPT_BYTES: Final = 1 << 20
#: An upper estimate of the space that the entry and the index rows of one small batch take.
_BATCH_OVERHEAD_BYTES: Final = 1024


class InboundStores:
    """The inbound store of each peer, and the table in which their receive states are stored."""

    def __init__(self, queues: QueueRegistry) -> None:
        self._queues = queues
        self._table = queues.store.db.open_table("state", b"a")
        self._by_peer: dict[str, InboundStore] = {}
        #: The receive states that have changed since the last commit, by their object id.
        self._dirty_states: dict[int, ReceiveState] = {}
        for _, value in self._table.items():
            state = msgspec.msgpack.decode(value, type=ReceiveState)
            self.get_peer_store(state.peer).register_state(state)

    def get_peer_store(self, peer: str) -> "InboundStore":
        """Return the inbound store of `peer`, and create it if necessary."""
        inbound_store = self._by_peer.get(peer)
        if inbound_store is None:
            inbound_store = self._by_peer[peer] = InboundStore(self._queues, peer, self._mark_dirty)
        return inbound_store

    def discard_stalled_transfers(self, updated_before: int) -> None:
        """Delete the partial transfers that have made no progress since the running time `updated_before`."""
        for inbound_store in self._by_peer.values():
            inbound_store.discard_stalled_transfers(updated_before)

    def flush_states(self) -> None:
        """Write the changed receive states. Call this before each commit."""
        for state in self._dirty_states.values():
            self._table.put(xxh3_128_digest(encode_record((state.peer, state.subqueue_key))), encode_record(state))
        self._dirty_states.clear()

    def _mark_dirty(self, state: ReceiveState) -> None:
        self._dirty_states[id(state)] = state
        self._queues.store.db.mark_dirty()


class InboundStore:
    """Stores the messages of one peer. It implements `qmgr_channels.interfaces.Inbound`."""

    def __init__(self, queues: QueueRegistry, peer: str, mark_dirty: Callable[[ReceiveState], None]) -> None:
        """`mark_dirty` is called with each receive state that has changed."""
        self._queues = queues
        self._store = queues.store
        self._peer = peer
        self._mark_dirty = mark_dirty
        #: The receive state of each of the peer's send subqueues.
        self.receive_states: dict[SubqueueKey, ReceiveState] = {}

    def register_state(self, state: ReceiveState) -> None:
        """Add a stored receive state, and reserve the space that its partial transfer still needs."""
        self.receive_states[state.subqueue_key] = state
        if state.partial_transfer:
            self._store.capacity.reserve_bytes(
                state.partial_transfer.total_bytes - state.partial_transfer.received_bytes
            )

    def discard_stalled_transfers(self, updated_before: int) -> None:
        """Delete the partial transfers that have made no progress since the running time `updated_before`."""
        for state in self.receive_states.values():
            if state.partial_transfer and state.partial_transfer.updated_at < updated_before:
                self._clear_partial_transfer(state, keep_blob=False)

    # The methods of `Inbound`, which documents them.

    def create_resume(self) -> Resume:
        timeline = self._store.restores.get_peer_timeline(self._peer, self._store.get_timeline())
        return Resume(timeline, [self.create_report(key) for key in self.receive_states])

    def check_lost_commits(self, lost_commits: list[tuple[int, int]]) -> None:
        self._store.restores.check_lost_commits(self._peer, lost_commits)

    def create_report(self, key: SubqueueKey) -> SubqueueReport:
        state = self._get_state(key)
        report = SubqueueReport(key, state.position, moved_at=state.advanced_at)
        if state.partial_transfer:
            report.staged_tag = state.partial_transfer.tag
            report.staged_size = state.partial_transfer.received_bytes
        return report

    def get_position(self, key: SubqueueKey) -> Position:
        return self._get_state(key).position

    def get_commit_number(self) -> int:
        return self._store.restores.get_peer_commit(self._peer)

    def set_position(self, key: SubqueueKey, position: Position) -> None:
        state = self._get_state(key)
        self._clear_partial_transfer(state, keep_blob=False)
        self._set_position(state, position, is_repositioned=state.is_repositioned or position.tag != state.position.tag)

    def get_rejection_reason(self, key: SubqueueKey, header: TransferHeader) -> str | None:
        return self._find_rejection_reason(
            self._get_state(key), self._resolve_address(key), header, header.envelope.size
        )

    def accept_transfers(self, transfers: list[Transfer]) -> tuple[int, str | None]:
        key = transfers[0].subqueue_key
        state, address = self._get_state(key), self._resolve_address(key)
        accepted_count, max_count = 0, 1 if is_reserved(address.queue) else len(transfers)
        while accepted_count < len(transfers):
            group = self._select_group(state, address, transfers, accepted_count, max_count)
            if not group:
                rejection_reason = self._accept_chunk(state, address, transfers[accepted_count])
            else:
                self._clear_partial_transfer(state, keep_blob=False)
                rejection_reason = self._find_rejection_reason(state, address, group[0].header, _estimate_size(group))
                if rejection_reason and len(group) > 1:
                    # Some of them may still fit.
                    max_count = 1
                    continue
                rejection_reason = rejection_reason or self._accept_group(state, address, group)
            if rejection_reason:
                return accepted_count, rejection_reason
            accepted_count += len(group) or 1
        return accepted_count, None

    def _find_rejection_reason(
        self, state: ReceiveState, address: Address, header: TransferHeader, size_bytes: int
    ) -> str | None:
        """Return why `size_bytes` of messages that start with the entry `header` cannot be accepted, or None."""
        queues, envelope = self._queues, header.envelope
        if not queues.topology.is_forwarding_allowed(self._peer, envelope.origin, address.node):
            return f"the config of {queues.node} does not make {self._peer} a hop for messages from {envelope.origin}"
        if address.node != queues.node:
            if queues.topology.get_next_hop(address.node) is None:
                return f"the config of {queues.node} has no route to node {address.node}"
        elif address.queue not in queues.config.queues and not is_reserved(address.queue):
            return f"queue {address} does not exist"
        if address.queue == RECEIPTS or self._is_quota_exempt(address, envelope):
            return None
        queue = queues.get_target_queue(address)
        partial_transfer = state.partial_transfer
        if isinstance(queue, LocalQueue) and queue.get_free_depth() == 0 and not envelope.request_batch_id:
            record = self._store.index.find_record(envelope.id)
            if header.live_mask & ~get_received_mask(record, envelope, address.queue):
                return queue.get_rejection_reason()
        if partial_transfer and partial_transfer.tag == header.end.tag:
            # Its space is already reserved.
            return None
        cause = get_put_rejection_reason(queues, (address,), size_bytes)
        cause = cause or get_index_rejection_reason(queues, format_remote_contributor(envelope.origin))
        return cause and f"on {queues.node}, {cause}"

    def _select_group(
        self, state: ReceiveState, address: Address, transfers: list[Transfer], start: int, max_count: int
    ) -> list[Transfer]:
        """Return up to `max_count` transfers from the index `start` on that can be admitted together.

        Each holds the whole, matching content of a batch. The result is empty if the first does not.
        """
        first_header, free_depth = transfers[start].header, None
        if state.position.tag == first_header.end.tag:
            # It may continue a deferred entry.
            max_count = 1
        elif max_count > 1 and address.node == self._queues.node and address.queue in self._queues.local_queues:
            free_depth = self._queues.local_queues[address.queue].get_free_depth()
        origin, message_count = first_header.envelope.origin, 0
        group: list[Transfer] = []
        for index in range(start, min(start + max_count, len(transfers))):
            transfer = transfers[index]
            envelope = transfer.header.envelope
            message_count += envelope.count
            if (
                not len(transfer.data) == envelope.segment_size + envelope.large_size <= MAX_SEGMENT
                or transfer.checksum != (envelope.reduced_checksum or envelope.checksum)
                or envelope.origin != origin
                or (free_depth is not None and message_count > free_depth and group)
            ):
                break
            group.append(transfer)
        return group

    def _accept_group(self, state: ReceiveState, address: Address, group: list[Transfer]) -> str | None:
        """Store a result of `_select_group`. Return the rejection reason if messages were deferred."""
        contents = [transfer.data for transfer in group]
        blobs = write_blobs(self._store, contents, [transfer.checksum for transfer in group])
        entries = self._create_entries(address, group, blobs)
        return self._admit_entries(state, address, entries, group[-1].header, contents)

    def _accept_chunk(self, state: ReceiveState, address: Address, transfer: Transfer) -> str | None:
        """Add `transfer` to the partial transfer, and admit the batch if complete. Return any rejection reason."""
        store, header = self._store, transfer.header
        total_bytes = header.envelope.size
        received_bytes = transfer.offset + len(transfer.data)
        is_first_chunk = transfer.offset == 0
        if is_first_chunk:
            self._clear_partial_transfer(state, keep_blob=False)
        else:
            _require_next_chunk(state.partial_transfer, transfer)
        if is_first_chunk or received_bytes == total_bytes:
            rejection_reason = self._find_rejection_reason(state, address, header, total_bytes)
            if rejection_reason:
                return rejection_reason
        blob = state.partial_transfer.blob if state.partial_transfer else store.allocate_number()
        store.blobs.write(blob, transfer.offset, transfer.data, transfer.checksum)
        if total_bytes > blob_digests.STEP_BYTES:
            # Hashing the content as it arrives avoids a long read at the last chunk.
            body_offset = header.envelope.segment_size if header.envelope.get_part(0).dedupe_scope else None
            store.blobs.digests.hash_step(blob, total_bytes, received_bytes, body_offset)
        self._clear_partial_transfer(state, keep_blob=True)
        if received_bytes < total_bytes:
            state.partial_transfer = PartialTransfer(
                header.end.tag, blob, received_bytes, total_bytes, store.clock.get_running_time()
            )
            store.capacity.reserve_bytes(total_bytes - received_bytes)
            self._mark_dirty(state)
            return None
        return self._admit_if_intact(state, address, transfer, blob)

    def _clear_partial_transfer(self, state: ReceiveState, *, keep_blob: bool) -> None:
        partial_transfer = state.partial_transfer
        if partial_transfer:
            self._store.capacity.release_bytes(partial_transfer.total_bytes - partial_transfer.received_bytes)
            if not keep_blob:
                self._store.blobs.release_reference(partial_transfer.blob)
            state.partial_transfer = None
            self._mark_dirty(state)

    def _is_quota_exempt(self, address: Address, envelope: Envelope) -> bool:
        """Return whether this is a small fleet message. A command or a config push may be needed to free space."""
        guard = self._queues.origin_guards.get(address.queue) if address.node == self._queues.node else None
        return guard is not None and envelope.size <= MAX_QUOTA_EXEMPT_BYTES and guard(envelope.origin) is None

    def _create_entries(self, address: Address, transfers: list[Transfer], blobs: Iterable[int]) -> list[Entry]:
        """Return the entry for each of `transfers`, whose whole content is in the blob at the same index."""
        now, entries = self._store.clock.get_elapsed_time(), []
        # A peer's alias may return a message to its origin, whose queue may have had copy 0 from the put.
        min_copy_id = 1 if transfers[0].header.envelope.origin == address.node == self._queues.node else 0
        for transfer, blob in zip(transfers, blobs, strict=True):
            header = transfer.header
            envelope = replace(header.envelope, hop_count=header.envelope.hop_count + 1)
            if envelope.hop_count > MAX_HOPS or not min_copy_id <= envelope.copy_id <= MAX_COPY_ID:
                copy_id = min(envelope.copy_id or min_copy_id, MAX_COPY_ID)
                envelope = replace(envelope, hop_count=min(envelope.hop_count, MAX_HOPS), copy_id=copy_id)
            entry = create_received_entry(envelope, blob, now, header.ttl, header.age, header.schedule_age)
            entry.is_replayed = header.replayed
            if header.skip_mask:
                entry.remove_mask(bitmap.unpack(header.skip_mask))
            entries.append(entry)
        return entries

    def _admit_if_intact(self, state: ReceiveState, address: Address, last_chunk: Transfer, blob: int) -> str | None:
        """Admit the batch that `last_chunk` has completed, or dead-letter it if `blob` does not match its envelope."""
        blobs = self._store.blobs
        (entry,) = self._create_entries(address, [last_chunk], [blob])
        checksum = None if last_chunk.offset else last_chunk.checksum
        is_intact = blobs.is_content_intact(blob, entry.envelope, checksum)
        if not is_intact:
            entry.envelope = blobs.identify_reduced_copy(blob, entry.envelope)
            is_intact = blobs.is_content_intact(blob, entry.envelope, checksum)
        if is_intact:
            return self._admit_entries(state, address, [entry], last_chunk.header, None)
        if address.queue != RECEIPTS:
            reason, priority = create_reason(ReasonCode.ENVELOPE_MISMATCH), state.subqueue_key.priority
            self._queues.dead_letters.copy_to_dead_letter(entry, entry.live_mask, address, priority, reason)
        if not is_reserved(address.queue) and blobs.has_damaged_chunk(blob, entry.envelope.size):
            # An earlier chunk was damaged in this store, so the peer's copy is intact and the incident requests it.
            self._store.incidents.add_damaged_content(entry, entry.live_mask, address)
        blobs.release_reference(blob)
        self._set_position(state, last_chunk.header.end)
        return None

    def _admit_entries(
        self,
        state: ReceiveState,
        address: Address,
        entries: list[Entry],
        last_header: TransferHeader,
        contents: list[memoryview] | None,
    ) -> str | None:
        """Admit `entries`, whose content is verified, and advance the position. Return any rejection reason."""
        queues, priority, end = self._queues, state.subqueue_key.priority, last_header.end
        start_seq = end.seq - last_header.envelope.count
        deferred_mask = 0
        if address.queue == RECEIPTS:
            for entry in entries:
                self._process_receipts(entry, address, priority)
        else:
            is_within_entry = state.position.tag == end.tag and state.position.seq > start_seq
            is_continuation = len(entries) == 1 and is_within_entry and not state.is_repositioned
            _, deferred_mask = admit_entries(
                queues, entries, address, priority, contents=contents, is_continuation=is_continuation
            )
        if not deferred_mask:
            self._set_position(state, end)
            return None
        first_deferred_index = (deferred_mask & -deferred_mask).bit_length() - 1
        self._set_position(state, Position(start_seq + first_deferred_index, end.tag))
        return queues.get_local_queue(address.queue).get_rejection_reason()

    def _process_receipts(self, entry: Entry, address: Address, priority: int) -> None:
        """Apply the receipts in `entry`, and forward them unless this node is their destination."""
        self._queues.outcomes.apply_receipts(entry)
        if address.node == self._queues.node or entry.envelope.hop_count >= MAX_HOPS:
            self._store.blobs.release_reference(entry.blob)
        else:
            enqueue(
                self._store, entry, entry.live_mask, (self._queues.get_target_subqueue(address, priority),), record=None
            )

    def _resolve_address(self, key: SubqueueKey) -> Address:
        # The origin resolves aliases, but its config may lack those of this node.
        alias = self._queues.config.aliases.get(key.queue) if key.node == self._queues.node else None
        return alias or Address(key.queue, key.node)

    def _get_state(self, key: SubqueueKey) -> ReceiveState:
        state = self.receive_states.get(key)
        if state is None:
            state = self.receive_states[key] = ReceiveState(self._peer, key)
        return state

    def _set_position(self, state: ReceiveState, position: Position, *, is_repositioned: bool = False) -> None:
        state.position = position
        state.is_repositioned = is_repositioned
        state.advanced_at = self._store.clock.get_wall_time()
        self._store.restores.record_arrival(self._peer)
        self._mark_dirty(state)


def _estimate_size(group: list[Transfer]) -> int:
    """Return the space to require for `group`. Several batches get a margin, since no check comes between them."""
    if len(group) == 1:
        return len(group[0].data)
    return 2 * sum([len(transfer.data) for transfer in group]) + _BATCH_OVERHEAD_BYTES * len(group)


def _require_next_chunk(partial_transfer: PartialTransfer | None, transfer: Transfer) -> None:
    """Raise `ProtocolError` unless `transfer` continues `partial_transfer`."""
    actual_chunk = transfer.header.end.tag, transfer.offset, transfer.header.envelope.size
    expected_chunk = partial_transfer and (
        partial_transfer.tag,
        partial_transfer.received_bytes,
        partial_transfer.total_bytes,
    )
    if actual_chunk != expected_chunk:
        raise ProtocolError(
            f"a chunk that does not follow the last one: (tag, offset, size)={actual_chunk}, "
            f"expected {expected_chunk or 'offset=0'}"
        )
