"""The handler of puts and publishes. `PutPlan` validates the whole request before it writes anything."""

from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse

from msgspec.structs import replace
from xxhash import xxh3_64, xxh3_64_digest

from qmgr.api import ids, segment
from qmgr.api.address import Address
from qmgr.api.limits import MAX_LABEL
from qmgr.api.messaging import Accepted, Batch, Duplicate, KeyConflict, Put, Rejection, Target
from qmgr.api.segment import Segment
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call, Session
from qmgr.errors import BadRequest, Corrupt, IdReused, NoSpace, NotFound, QmgrError, TooLarge, Unreachable
from qmgr.handlers import put_parts, targets
from qmgr.handlers.batch_layout import BatchCopy, plan_layout
from qmgr.handlers.default_expiry import apply_default_expiry
from qmgr.handlers.put_parts import ALL_MESSAGES, ResolvedPart
from qmgr.queues.enqueue import ENTRY_OVERHEAD, create_entry, write_blob
from qmgr.queues.index_quota import get_index_rejection_reason
from qmgr.queues.replies import inherit_from_request, store_reply
from qmgr.store.dedupe_keys import KeyMatch, get_body_hash, hash_bodies, hash_large_body, hash_stored_bodies
from qmgr.store.index_records import SCOPE_SIZE, BatchRecord, format_local_contributor
from qmgr.store.records import Entry, SubqueueKind
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap
from qmgr_channels.envelope import MAX_SEGMENT, BatchPart, Envelope, Feature


def put_messages(context: HandlerContext, request: Put, call: Call) -> Accepted:
    """Store the request's batches in each destination, omitting resent batches and duplicate dedupe keys."""
    try:
        return PutPlan(context, request, call.session, is_atomic=False).execute()
    finally:
        call.session.uploads.discard_for_put(context.store, request)


@dataclass(slots=True)
class PendingPuts:
    """The usage, batch ids and dedupe keys that the plans of one request have validated but not yet stored."""

    usage: targets.RequestUsage = field(default_factory=targets.RequestUsage)
    batch_ids: set[bytes] = field(default_factory=set)
    #: By scope and dedupe key: the batch and index of the first message with that key.
    keys: dict[tuple[bytes, str], tuple["_NewBatch", int]] = field(default_factory=dict)


@dataclass(slots=True)
class _NewBatch:
    batch: Batch
    segment: Segment
    large_size: int
    #: The messages that are neither duplicates nor rejected.
    mask: int
    dedupe_keys: list[str | None] | None
    dedupe_scopes: list[bytes] | None = None
    body_hashes: bytes = b""
    #: The expiry in seconds that all messages have from their class.
    default_expiry: float | None = None
    #: Whether `segment` has expiries that the batch's content lacks, so that it must be encoded again.
    is_modified: bool = False


class PutPlan:
    """A validated put. The constructor raises a `QmgrError` if the put is rejected, and `execute` stores it."""

    def __init__(
        self,
        context: HandlerContext,
        request: Put,
        session: Session,
        pending_puts: PendingPuts | None = None,
        *,
        is_replayed: bool = False,
        is_atomic: bool = True,
        mask: int = ALL_MESSAGES,
    ) -> None:
        """`pending_puts` is shared by the plans of one request. `is_replayed` marks the messages as replayed.

        With `is_atomic=False`, the error of a part of a mixed put is listed in `accepted.rejections` and not raised.
        Only the messages `mask` of each batch are stored.
        """
        self._is_replayed = is_replayed
        self._is_atomic = is_atomic or request.target is not None
        self._context = context
        self._store = context.store
        self._session = session
        self._request = request
        self._new_batches: list[_NewBatch] = []
        self._pending_puts = pending_puts or PendingPuts()
        self._is_only_batch = pending_puts is None and len(request.batches) == 1
        #: The parts that are not rejected.
        self._parts: list[ResolvedPart] = []
        self._rejected_mask = ~mask
        #: The reply, which is valid once `execute` has returned.
        self.accepted = Accepted()
        records = [context.store.index.find_record(batch.id) for batch in request.batches]
        if request.target is None:
            self._resolve_parts(records)
        else:
            self._resolve_target(request.target, records)
        for batch_index, (batch, record) in enumerate(zip(request.batches, records, strict=True)):
            self._validate_batch(batch_index, batch, record)
        if self.accepted.conflicts and not request.skip_conflicts:
            raise self.accepted.conflicts[0].to_error()
        if not self._new_batches:
            return
        if request.target is None:
            self._require_space_for_parts(self._new_batches[0])
        else:
            (part,) = self._parts
            content_bytes = sum(sum(map(len, new_batch.batch.content)) for new_batch in self._new_batches)
            overhead = len(self._new_batches) * len(part.resolved.destinations) * ENTRY_OVERHEAD
            self._require_space(part, content_bytes + overhead, self._pending_puts.usage)

    @property
    def has_new_messages(self) -> bool:
        """Whether any message is neither resent, a duplicate, nor rejected."""
        return any(new_batch.mask for new_batch in self._new_batches)

    def execute(self) -> Accepted:
        """Store the new messages, and return the reply. Call this once, in the iteration that created the plan."""
        counters = self._context.queues.counters
        local_counts: dict[str, int] = {}
        for part in self._parts:
            count = self._count_new_messages(part)
            counters.accepted += count
            if count and part.resolved.is_routed and not part.resolved.destinations:
                self._context.unrouted_publishes.record_publish(part.target, count)
            for address in part.resolved.destinations:
                if count and address.node == self._context.name and not part.target.answers:
                    local_counts[address.queue] = local_counts.get(address.queue, 0) + count
        get_queue = self._context.queues.get_local_queue
        overflow_queues = [name for name, count in local_counts.items() if get_queue(name).must_overflow(count)]
        for new_batch in self._new_batches:
            if new_batch.mask:
                self._store_batch(new_batch, overflow_queues)
                counters.accepted_bytes += new_batch.batch.segment_size + new_batch.large_size
        counters.duplicates += len(self.accepted.duplicates)
        return self.accepted

    def _resolve_target(self, target: Target, records: list[BatchRecord | None]) -> None:
        if self._request.parts:
            raise BadRequest("Invalid put: it has both a target and parts.")
        if target.answers:
            target = inherit_from_request(self._context.queues, target)
        try:
            resolved_target = targets.resolve_target(self._context, target, self._session)
        except (NotFound, Unreachable):
            # A resend of stored batches must succeed, even if its target has since been removed from the config.
            if not records or not all(record and record.target_digest for record in records):
                raise
            scope = (records[0] and records[0].target_digest) or b""
            resolved_target = targets.ResolvedTarget((), priority=0, scope=scope, is_routed=False)
        self._target_digest = resolved_target.scope
        self._parts = [ResolvedPart(target, resolved_target, ALL_MESSAGES, {resolved_target.priority: ALL_MESSAGES})]
        if resolved_target.is_routed:
            self.accepted.copies = len(resolved_target.destinations)

    def _resolve_parts(self, records: list[BatchRecord | None]) -> None:
        put_parts.validate_parts(self._request)
        self._target_digest = put_parts.compute_parts_digest(self._request)
        if records[0]:
            errors = [
                (bitmap.unpack(rejection.packed_mask), rejection.to_error())
                for rejection in put_parts.get_stored_rejections(records[0])
            ]
        else:
            self._parts, errors = put_parts.resolve_parts(self._context, self._request, self._session)
        for mask, error in errors:
            self._reject_messages(mask, error)

    def _reject_messages(self, mask: int, error: QmgrError) -> None:
        """Remove the parts in `mask` from the plan and report `error` for them, or raise it if the put is atomic."""
        if self._is_atomic:
            raise error
        reply = self.accepted
        reply.rejections.append(Rejection(bitmap.pack(mask), error.code, str(error)))
        reply.duplicates = [duplicate for duplicate in reply.duplicates if not mask >> duplicate.index & 1]
        reply.conflicts = [conflict for conflict in reply.conflicts if not mask >> conflict.index & 1]
        self._parts = [part for part in self._parts if not part.mask & mask]
        self._rejected_mask |= mask
        for new_batch in self._new_batches:
            new_batch.mask &= ~mask

    def _count_new_messages(self, part: ResolvedPart) -> int:
        count = 0
        for new_batch in self._new_batches:
            count += (new_batch.mask & part.mask).bit_count()
        return count

    def _measure_new_bodies(self, part: ResolvedPart) -> int:
        return sum(
            len(new_batch.segment.bodies[index]) + new_batch.large_size
            for new_batch in self._new_batches
            for index in bitmap.to_indexes(new_batch.mask & part.mask)
        )

    def _require_space(self, part: ResolvedPart, size_bytes: int, usage: targets.RequestUsage) -> None:
        queues = self._context.queues
        reason = get_index_rejection_reason(queues, format_local_contributor(part.queue_name, part.target.source))
        if reason:
            raise NoSpace(f"{queues.node} rejected the put: {reason}.")
        if queues.declared_names:
            targets.require_body_capacity(queues, part.resolved, partial(self._measure_new_bodies, part), usage)
        targets.require_capacity(queues, part.resolved, self._count_new_messages(part), size_bytes, usage)

    def _require_space_for_parts(self, new_batch: _NewBatch) -> None:
        """Reject the parts that do not fit. Each is charged for the batch's copies in proportion to its messages."""
        parts, batch = self._parts, new_batch.batch
        self._layout = plan_layout(parts, new_batch.segment, batch.segment_size)
        for part in parts:
            if part.mask & new_batch.mask:
                usage = self._pending_puts.usage.copy()
                try:
                    self._require_space(part, self._layout.size_bytes * part.mask.bit_count() // batch.count, usage)
                except QmgrError as error:
                    self._reject_messages(part.mask, error)
                else:
                    self._pending_puts.usage = usage
        if len(self._parts) < len(parts):
            self._layout = plan_layout(self._parts, new_batch.segment, batch.segment_size)

    def _validate_batch(self, batch_index: int, batch: Batch, record: BatchRecord | None) -> None:
        if batch.id[14:] != bytes(2):
            raise BadRequest(f"Invalid batch id {batch.id.hex()}: it must end in two zero bytes.")
        if (record and not self._is_resend(batch, record)) or batch.id in self._pending_puts.batch_ids:
            raise IdReused(
                f"The id {ids.format_message_id(batch.id, 0)} already identifies another message, so this one was not "
                "stored. Was a sealed batch changed, or shared between processes?"
            )
        self._pending_puts.batch_ids.add(batch.id)
        if record and batch.dedupe_keys is None and record.dedupe_scope is None:
            return
        decoded_segment, large_size = self._validate_content(batch)
        if record is None and batch.segment_size + large_size > self._context.queues.config.max_message_size:
            self._reject_oversized_parts(decoded_segment, large_size)
        keys = decoded_segment.dedupe_keys if batch.dedupe_keys is None else batch.dedupe_keys
        new_batch = _NewBatch(
            batch, decoded_segment, large_size, bitmap.full_mask(batch.count) & ~self._rejected_mask, keys
        )
        if keys is not None:
            _require_valid_keys(keys, batch.count)
            new_batch.body_hashes = self._hash_bodies(new_batch)
            if record and self._request.target is None:
                scopes = list(map(record.get_dedupe_scope, range(batch.count)))
            else:
                masked_scopes = [(part.mask, part.resolved.scope) for part in self._parts]
                scopes = bitmap.build_column(batch.count, masked_scopes, bytes(SCOPE_SIZE))
            new_batch.dedupe_scopes = scopes
            self._exclude_known_keys(batch_index, new_batch, bitmap.select_values(keys, new_batch.mask), scopes)
        if record is None and new_batch.mask:
            expiry = apply_default_expiry(self._parts, decoded_segment, batch.segment_size, self._store.clock)
            if expiry:
                new_batch.default_expiry, new_batch.segment = expiry
                new_batch.is_modified = expiry.segment is not decoded_segment
            self._new_batches.append(new_batch)

    def _is_resend(self, batch: Batch, record: BatchRecord) -> bool:
        # A record that a repair or a salvage created has no target.
        is_same_target = (
            record.origin == self._context.name
            if record.target_digest is None
            else record.target_digest == self._target_digest
        )
        return is_same_target and record.checksum == batch.checksum

    def _hash_bodies(self, new_batch: _NewBatch) -> bytes:
        batch, bodies = new_batch.batch, new_batch.segment.bodies
        if not new_batch.large_size:
            return hash_bodies(bodies)
        if batch.content:
            return hash_large_body([batch.content[0][batch.segment_size :], *batch.content[1:]])
        upload = self._session.uploads.require_upload(batch.id)
        if upload.body_offset == batch.segment_size:
            return upload.body_hasher.digest()
        return hash_stored_bodies(self._store.blobs, upload.blob, self._build_envelope(new_batch), bodies)

    def _exclude_known_keys(
        self, batch_index: int, new_batch: _NewBatch, keys: list[str | None], scopes: list[bytes]
    ) -> None:
        """Report the messages whose `keys` are stored or earlier in the request, and remove them from `new_batch`."""
        stored_matches: dict[int, KeyMatch] = {}
        for index, matches in self._store.index.dedupe_keys.find_matches(keys, scopes):
            match = next(matches, None)
            if match:
                stored_matches[index] = match
        if not stored_matches and self._is_only_batch and _are_distinct(keys):
            return
        first_by_key = self._pending_puts.keys
        for index, key in enumerate(keys):
            if key is None:
                continue
            if index in stored_matches:
                original_id = stored_matches[index].message_id
                if original_id == new_batch.batch.id[:14] + index.to_bytes(2):
                    continue
                has_same_body = stored_matches[index].has_body(get_body_hash(new_batch.body_hashes, index))
            else:
                first_batch, first_index = first_by_key.setdefault((scopes[index], key), (new_batch, index))
                if first_index == index and first_batch is new_batch:
                    continue
                original_id = first_batch.batch.id[:14] + first_index.to_bytes(2)
                has_same_body = get_body_hash(first_batch.body_hashes, first_index) == get_body_hash(
                    new_batch.body_hashes, index
                )
            new_batch.mask &= ~(1 << index)
            if has_same_body:
                self.accepted.duplicates.append(Duplicate(batch_index, index, ids.from_bytes(original_id)))
            else:
                self.accepted.conflicts.append(KeyConflict(batch_index, index, ids.from_bytes(original_id), key))

    def _validate_content(self, batch: Batch) -> tuple[Segment, int]:
        """Return the batch's segment, and the size of the large body that follows it."""
        if batch.content:
            size, checksum = sum(map(len, batch.content)), _compute_checksum(batch.content)
        else:
            upload = self._session.uploads.require_upload(batch.id)
            size, checksum = upload.size, upload.hasher.digest()
        large_size = size - batch.segment_size
        if not 0 < batch.segment_size <= min(size, MAX_SEGMENT) or (large_size and batch.count > 1):
            raise BadRequest(
                f"Invalid batch: segment_size={batch.segment_size:,}, content size={size:,}, count={batch.count:,}. "
                f"The segment must have 1 to {MAX_SEGMENT:,} bytes, and be all of the content unless count=1."
            )
        if checksum != batch.checksum:
            raise BadRequest("A batch's content does not match its checksum. Did a file change while it was put?")
        try:
            data = batch.content[0] if batch.content else self._store.blobs.read(upload.blob, 0, batch.segment_size)
            decoded_segment = segment.decode(data[: batch.segment_size], batch.count)
        except Corrupt as error:
            raise BadRequest(str(error)) from None
        if (
            None not in (decoded_segment.dedupe_keys, batch.dedupe_keys)
            and decoded_segment.dedupe_keys != batch.dedupe_keys
        ):
            raise BadRequest("A batch's dedupe_keys differ from those in its segment.")
        target = self._request.target or self._request.parts[0].target
        if (target.awaits or target.answers) and batch.count > 1:
            raise BadRequest(f"A request or a reply must be the only message in its batch, but count={batch.count:,}.")
        if decoded_segment.ttls is not None and (target.expiry is not None or target.awaits or target.answers):
            raise BadRequest(
                "A batch with a column of expiries cannot be a request or a reply, or have a target expiry."
            )
        if target.answers and decoded_segment.get_features() & Feature.SCHEDULE:
            raise BadRequest("A reply that its requester waits for cannot have delay or deliver_at.")
        return decoded_segment, large_size

    def _reject_oversized_parts(self, decoded_segment: Segment, large_size: int) -> None:
        max_size = self._context.queues.config.max_message_size
        for part in self._parts:
            largest_size = large_size + max(
                map(len, filter(None, bitmap.select_values(decoded_segment.bodies, part.mask))), default=0
            )
            if largest_size > max_size:
                text = (
                    f"A message has {largest_size:,} bytes, and max_message_size on {self._context.name} "
                    f"is {max_size:,}."
                )
                self._reject_messages(part.mask, TooLarge(text))

    def _build_envelope(self, new_batch: _NewBatch, mask: int = ALL_MESSAGES) -> Envelope:
        """Return the envelope of the whole content, with a new stamp. It names only the parts in `mask`."""
        batch, decoded_segment = new_batch.batch, new_batch.segment
        parts = [part for part in self._parts if part.mask & mask]
        has_keys = decoded_segment.dedupe_keys is not None
        message_class = source = scope = None
        batch_parts: tuple[BatchPart, ...] = ()
        if len(parts) == 1:
            message_class, source = parts[0].target.message_class, parts[0].target.source
            scope = parts[0].resolved.scope if has_keys else None
        else:
            batch_parts = tuple(
                BatchPart(
                    bitmap.pack(part.mask & mask),
                    part.target.message_class,
                    part.target.source,
                    part.resolved.scope if has_keys else None,
                )
                for part in parts
            )
        return Envelope(
            batch.id,
            batch.count,
            self._context.name,
            batch.checksum,
            batch.segment_size,
            new_batch.large_size,
            message_class,
            source,
            has_ordering_keys=decoded_segment.keys is not None,
            request_batch_id=parts[0].target.answers,
            stamp=self._store.index.create_stamp(),
            dedupe_scope=scope,
            parts=batch_parts,
            has_ttls=decoded_segment.ttls is not None,
            features=decoded_segment.get_features(mask & new_batch.mask),
        )

    def _store_batch(self, new_batch: _NewBatch, overflow_queues: list[str]) -> None:
        """Store the batch's record and entries. `overflow_queues` names the local queues for which it overflows."""
        store, batch = self._store, new_batch.batch
        # The record's space is attributed to the largest part.
        main_part = self._parts[0] if len(self._parts) == 1 else max(self._parts, key=self._count_new_messages)
        envelope = self._build_envelope(new_batch, main_part.mask)
        record = store.index.create_record(envelope)
        record.target_digest, record.queue = self._target_digest, main_part.queue_name
        if new_batch.dedupe_keys is not None and new_batch.dedupe_scopes:
            record.dedupe_keys = bitmap.select_values(new_batch.dedupe_keys, new_batch.mask)
            record.body_hashes = new_batch.body_hashes
            record.set_dedupe_scopes(new_batch.dedupe_scopes)
            store.index.add_dedupe_keys(batch.id, record.dedupe_keys, new_batch.dedupe_scopes)
        if self._request.target is None:
            record.add_parts(self._build_envelope(new_batch), ALL_MESSAGES)
            record.rejections = self.accepted.rejections
            for copy in self._layout.copies:
                if copy.mask & new_batch.mask:
                    self._store_copy(new_batch, copy, record, overflow_queues)
        elif main_part.resolved.destinations:
            self._store_whole_batch(new_batch, envelope, record, overflow_queues)
        # `store_reply` may have saved the record of a reply already.
        store.index.save_records([batch.id], [record], are_new=not main_part.target.answers)

    def _store_whole_batch(
        self, new_batch: _NewBatch, envelope: Envelope, record: BatchRecord, overflow_queues: list[str]
    ) -> None:
        target, resolved_target = self._parts[0].target, self._parts[0].resolved
        entry = self._store_entry(new_batch, envelope, ALL_MESSAGES)
        record.reply_deadline = entry.deadline if target.awaits else 0
        subqueues = []
        for address in resolved_target.destinations:
            if target.answers and address.node == self._context.name:
                store_reply(self._context.queues, entry, address, record, share_blob=True)
            else:
                priority = resolved_target.limit_priority(address, resolved_target.priority)
                subqueues.append(self._select_subqueue(address, priority, overflow_queues))
        self._context.queues.scheduler.enqueue_messages(entry, new_batch.mask, subqueues, record)

    def _store_copy(
        self, new_batch: _NewBatch, copy: BatchCopy, record: BatchRecord, overflow_queues: list[str]
    ) -> None:
        """Enqueue one copy of a mixed batch, and add its locations to `record`, which the caller saves."""
        mask, envelope = copy.mask & new_batch.mask, self._build_envelope(new_batch, copy.mask)
        entry = self._store_entry(new_batch, envelope, copy.mask)
        subqueues = [self._select_subqueue(address, priority, overflow_queues) for address, priority in copy.subqueues]
        self._context.queues.scheduler.enqueue_messages(entry, mask, subqueues, record)

    def _store_entry(self, new_batch: _NewBatch, envelope: Envelope, copy_mask: int) -> Entry:
        """Store the content of the messages `copy_mask`, and return the entry that describes it."""
        if copy_mask.bit_count() >= envelope.count and not new_batch.is_modified:
            blob = self._store_content(new_batch.batch)
        else:
            reduced_segment = new_batch.segment.select_messages(copy_mask & new_batch.mask)
            content = reduced_segment.encode()
            checksum = xxh3_64_digest(content)
            blob = write_blob(self._store, [content], checksum)
            envelope = replace(
                envelope,
                segment_size=len(content),
                reduced_checksum=checksum,
                has_ordering_keys=any(key is not None for key in reduced_segment.keys or ()),
            )
        expiry = new_batch.default_expiry or self._parts[0].target.expiry
        entry = create_entry(self._store, envelope, blob, ttl_seconds=expiry)
        entry.is_replayed = self._is_replayed
        return entry

    def _select_subqueue(self, address: Address, priority: int, overflow_queues: list[str]) -> Subqueue:
        queues = self._context.queues
        if address.node != queues.node:
            return queues.get_target_subqueue(address, priority)
        queue = queues.get_local_queue(address.queue)
        queue.wake_consumers()
        return queue.get_subqueue(
            SubqueueKind.OVERFLOW if queue.name in overflow_queues else SubqueueKind.FRESH, priority
        )

    def _store_content(self, batch: Batch) -> int:
        """Return a blob with the batch's content, and one reference for the caller."""
        if not batch.content:
            return self._session.uploads.take_blob(self._store, batch.id)
        return write_blob(self._store, batch.content, batch.checksum if len(batch.content) == 1 else None)


def _are_distinct(keys: list[str | None]) -> bool:
    """Return whether no key other than None occurs twice."""
    distinct_keys = set(keys)
    return len(distinct_keys) + (keys.count(None) - 1 if None in distinct_keys else 0) == len(keys)


def _require_valid_keys(keys: list[str | None], count: int) -> None:
    if len(keys) != count:
        raise BadRequest(f"Invalid batch: count={count}, but dedupe_keys has {len(keys)} items.")
    if any(len(key.encode()) > MAX_LABEL for key in filterfalse(str.isascii, filter(None, keys))):
        raise TooLarge(f"A dedupe key exceeds the maximum of {MAX_LABEL} bytes in UTF-8.")


def _compute_checksum(content: list[memoryview]) -> bytes:
    if len(content) == 1:
        return xxh3_64_digest(content[0])
    hasher = xxh3_64()
    for chunk in content:
        hasher.update(chunk)
    return hasher.digest()
