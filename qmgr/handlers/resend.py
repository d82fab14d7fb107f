"""The handler that copies stored messages to a queue as new messages.

The node keeps no state for a resend. Its cursor has a `ResendRun`, from which the id of each new batch is derived, so
the id index shows which messages of a batch the run has copied. A new batch has the indexes of its original.
"""

import re
from collections.abc import Generator, Iterator
from itertools import count
from typing import Final, NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_64, xxh3_64_intdigest

from qmgr.api import ids
from qmgr.api.address import Address
from qmgr.api.messaging import Batch, Put, Target, Upload
from qmgr.api.search import FILTER_FIELDS, ResendMessages, ResendPage
from qmgr.broker.context import HandlerContext
from qmgr.broker.session import Call, Session
from qmgr.errors import BadRequest, Corrupt, QmgrError, StoreFailed
from qmgr.handlers import message_scan, search, selection, targets, uploads
from qmgr.handlers.message_scan import MessageScan, ScanPosition
from qmgr.handlers.puts import PutPlan
from qmgr.queues.registry import EntrySelection
from qmgr.selector.syntax import load_parser
from qmgr.store.records import Entry
from qmgr.store.subqueues import Subqueue, encode_record
from qmgr_channels import bitmap

#: In the units of `qmgr.selector.matching`: the costs of a put, of each of its messages and of reading the id index.
_PUT_COST: Final = 150
_MESSAGE_COST: Final = 1
_LOOKUP_COST: Final = 20
_COPIED_BYTES_PER_UNIT: Final = 128
_CURSOR_PATTERN: Final = re.compile(r"([0-9a-f]{1,12})\.([0-9a-f]{1,15})\.([0-9a-f]{1,15})\.([0-9a-f]{1,8})\.(.*)")


class ResendRun(NamedTuple):
    """Identifies one resend, and the messages that were stored before it began."""

    #: In Unix milliseconds, and in the store's elapsed time.
    wall_time: int
    elapsed_time: int
    #: A number that the store allocated. Each later batch of this node has a higher `Stamp.sequence`.
    number: int
    #: A hash of the node, the target and the conditions, which a cursor must not be separated from.
    request_hash: int

    def format_cursor(self, position: ScanPosition) -> str:
        """Return the cursor with which the run continues at `position`."""
        return "".join(f"{value:x}." for value in self) + str(position)


def resend_messages(context: HandlerContext, request: ResendMessages, call: Call) -> Generator[None, None, ResendPage]:
    """Copy one page of the selected messages, or with no `after` and no `ids` only return the first cursor."""
    if request.selector is not None:
        yield from load_parser()
    has_conditions = any(getattr(request, name) is not None for name in FILTER_FIELDS)
    if request.ids and (has_conditions or request.all or request.after):
        raise BadRequest("Give ids, or conditions such as queue and selector, but not both.")
    if not (request.ids or has_conditions or request.all):
        raise BadRequest("No messages are selected to resend: give their ids, a condition, or all=true.")
    target = context.queues.resolve_target(request.to)
    targets.require_queue_access(target.queue, call.session)
    subqueues = search.list_searched_subqueues(context, request)
    run, start = _parse_cursor(context, request) if request.after else (_begin_run(context, request), None)
    scan = search.create_scan(context, request, subqueues, start)
    job = _ResendJob(context, request, call, target, run, scan, subqueues)
    if request.ids:
        yield from job.copy_by_id(request.ids)
        return job.page
    job.page.total = search.estimate_total(context, subqueues, request.status)
    if start is None:
        job.page.next = run.format_cursor(ScanPosition(0, 0))
    else:
        yield from job.copy_matches()
        if job.page.next is None:
            job.page.gone = search.list_gone_bodies(context, subqueues)
    return job.page


def _hash_request(context: HandlerContext, request: ResendMessages) -> int:
    values = [context.name, request.to, *(getattr(request, name) for name in FILTER_FIELDS)]
    return xxh3_64_intdigest(encode_record(values)) & 0xFFFF_FFFF


def _begin_run(context: HandlerContext, request: ResendMessages) -> ResendRun:
    store = context.store
    # The commit makes the number durable, so that no batch after a crash gets a lower one.
    store.db.mark_dirty()
    return ResendRun(
        store.clock.get_wall_time(),
        store.clock.get_elapsed_time(),
        store.allocate_number(),
        _hash_request(context, request),
    )


def _parse_cursor(context: HandlerContext, request: ResendMessages) -> tuple[ResendRun, ScanPosition]:
    match = _CURSOR_PATTERN.fullmatch(request.after or "")
    if not match:
        raise BadRequest(f"Invalid cursor after={request.after!r}. Pass the `next` value of the previous reply.")
    run = ResendRun(*(int(digits, 16) for digits in match.groups()[:4]))
    if run.request_hash != _hash_request(context, request):
        raise BadRequest(
            f"The cursor {request.after} belongs to a resend with another node, target or conditions. "
            "Repeat those of its first request."
        )
    return run, message_scan.parse_position(match[5])


class _ResendJob:
    """One request of a resend."""

    def __init__(
        self,
        context: HandlerContext,
        request: ResendMessages,
        call: Call,
        target: Address,
        run: ResendRun,
        scan: MessageScan,
        subqueues: list[Subqueue],
    ) -> None:
        self._context = context
        self._store = context.store
        self._request = request
        self._target = target
        self._run = run
        self._scan = scan
        self._subqueue_numbers = {subqueue.number for subqueue in subqueues}
        # Only an internal session may give a class and a source to a put to a queue.
        self._put_call = Call(Session(call.session.principal, is_internal=True), lambda reply: None)
        self.page = ResendPage()

    def copy_matches(self) -> Generator[None, None, None]:
        """Copy the matches of the scan until it ends or a put is rejected, and complete `page`."""
        scan, page = self._scan, self.page
        for match in scan.iter_matches():
            if match is None:
                yield
            elif not self._is_later_than_run(match.entry):
                yield from self._copy_selection(match)
                if page.error:
                    scan.stop_at(match, bitmap.to_indexes(match.mask)[0])
                    break
        page.next = None if scan.next_position is None else self._run.format_cursor(scan.next_position)
        page.scanned = scan.scanned_count
        page.unreadable += scan.unreadable_count

    def copy_by_id(self, message_ids: list[str]) -> Generator[None, None, None]:
        """Copy the messages `message_ids` in order. Raises `NotFound` before any copy if one's body is gone."""
        for message_id in message_ids:
            selection.find_readable_copies(self._context, message_id)
            yield
        self.page.total = len(message_ids)
        for message_id in message_ids:
            try:
                stored_copy = selection.find_readable_copies(self._context, message_id)[0]
            except QmgrError as error:
                self._record_error(error)
            else:
                yield from self._copy_selection(stored_copy)
            if self.page.error:
                return
            self.page.scanned += 1
            yield

    def _is_later_than_run(self, entry: Entry) -> bool:
        """Return whether `entry` was stored after the run began, as each of its copies is."""
        envelope, store_id = entry.envelope, self._store.meta.store_id & 0xFFFF_FFFF
        if envelope.stamp and envelope.origin == self._context.name and envelope.stamp.store == store_id:
            # A salvaged batch may have a higher number from before a restore, but not the run's time in its id.
            is_run_time = ids.get_unix_ms(envelope.id) == self._run.wall_time
            if is_run_time and envelope.stamp.sequence > self._run.number:
                return True
        return entry.stored_at > self._run.elapsed_time

    def _copy_selection(self, match: EntrySelection) -> Generator[None, None, None]:
        """Copy the messages of `match` that the run has not copied, or record why that has failed."""
        if self._request.dry_run:
            mask = match.mask if self._request.ids else match.mask & ~self._get_earlier_mask(match)
            self.page.count += mask.bit_count()
            self.page.skipped += (match.mask & ~mask).bit_count()
            return
        remaining_mask = match.mask
        try:
            for batch_id in self._iter_batch_ids(match.entry):
                record = self._store.index.find_record(batch_id)
                if record:
                    self._scan.cost += _LOOKUP_COST
                    mask = remaining_mask & ~bitmap.unpack(record.locations[0].absent_mask)
                    self.page.skipped += mask.bit_count()
                else:
                    mask = yield from self._put_copy(match._replace(mask=remaining_mask), batch_id)
                remaining_mask &= ~mask
                if not remaining_mask:
                    return
        except Corrupt:
            self.page.unreadable += remaining_mask.bit_count()
        except QmgrError as error:
            self._record_error(error)

    def _record_error(self, error: QmgrError) -> None:
        if isinstance(error, StoreFailed):
            raise error
        self.page.error, self.page.error_code = str(error), error.code

    def _iter_batch_ids(self, entry: Entry) -> Iterator[bytes]:
        """Yield the ids that the run gives to its first and later copies of messages of the batch of `entry`."""
        for copy_index in count():
            name = encode_record((self._run, entry.envelope.id, entry.envelope.checksum, copy_index))
            yield ids.build_batch_id(self._run.wall_time, xxh3_64_intdigest(name))

    def _get_earlier_mask(self, match: EntrySelection) -> int:
        """Return the messages of `match` of which the scan has passed another matching copy, as of a publish."""
        record = self._store.index.find_record(match.entry.envelope.id)
        locations = record.locations if record else []
        self._scan.cost += _LOOKUP_COST + len(locations)
        mask = 0
        for location in locations:
            if mask == match.mask:
                break
            number = location.subqueue_number
            if number in self._subqueue_numbers and (number, location.end) < (match.subqueue.number, match.entry.end):
                subqueue = self._store.subqueues.by_number[number]
                entry = subqueue.get_entry(location.end)
                self._scan.cost += message_scan.RECEIPT_LOOKUP_COST
                if entry:
                    mask |= self._scan.filter_by_state(EntrySelection(subqueue, entry, entry.live_mask & match.mask))
        return mask

    def _put_copy(self, match: EntrySelection, batch_id: bytes) -> Generator[None, None, int]:
        """Store the first messages of `match` that can share the batch `batch_id`, and return their mask."""
        context, session = self._context, self._put_call.session
        subqueue, entry, mask = match
        envelope = entry.envelope
        part = next(part for part in envelope.list_parts() if part.mask & mask & -mask)
        mask &= part.mask
        if self._target.node == context.name:
            # With no free depth, the put's error gives the reason.
            mask = bitmap.take_lowest(
                mask, context.queues.get_local_queue(self._target.queue).get_free_depth() or envelope.count
            )
        segment = replace(
            self._store.read_segment(entry), dedupe_keys=None, ttls=None, delays=None, delivery_times=None
        )
        content = (segment if mask.bit_count() == envelope.count else segment.select_messages(mask)).encode()
        self._scan.cost += _PUT_COST + _MESSAGE_COST * envelope.count + envelope.segment_size // _COPIED_BYTES_PER_UNIT
        hasher = xxh3_64(content)
        try:
            if envelope.large_size:
                yield from self._upload_content(match, batch_id, content, hasher)
                if self._store.index.find_record(batch_id):
                    # A repetition of this request has stored it meanwhile.
                    self.page.skipped += 1
                    return mask
            chunks = [] if envelope.large_size else [memoryview(content)]
            target = Target(self._request.to, part.message_class, part.source, priority=subqueue.state.priority)
            put = Put(target, [Batch(batch_id, envelope.count, hasher.digest(), len(content), chunks)])
            PutPlan(context, put, session, mask=mask).execute()
        finally:
            session.uploads.discard_all(self._store)
        context.audit.add_messages(envelope.id, mask)
        self.page.count += mask.bit_count()
        return mask

    def _upload_content(
        self, match: EntrySelection, batch_id: bytes, segment_bytes: bytes, hasher: xxh3_64
    ) -> Generator[None, None, None]:
        """Upload `segment_bytes` and the large body of `match` as a client would, and add the body to `hasher`."""
        uploads.upload_chunk(self._context, Upload(batch_id, 0, memoryview(segment_bytes)), self._put_call)
        offset = len(segment_bytes)
        for chunk in message_scan.iter_large_body(self._context, match.subqueue, match.entry):
            uploads.upload_chunk(self._context, Upload(batch_id, offset, memoryview(chunk)), self._put_call)
            hasher.update(chunk)
            offset += len(chunk)
            self._scan.cost += len(chunk) // _COPIED_BYTES_PER_UNIT
            if self._scan.is_step_over:
                yield
                self._scan.begin_step()
