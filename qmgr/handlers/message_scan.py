"""Scans subqueues for the messages that match a filter, in steps of bounded cost. Listings and searches use it.

Costs are in the units of `qmgr.selector.matching`.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Final, NamedTuple

from qmgr.api import segment as segments
from qmgr.api.status import Status
from qmgr.broker.context import HandlerContext
from qmgr.errors import BadRequest, Corrupt
from qmgr.handlers import selection
from qmgr.queues.registry import EntrySelection
from qmgr.queues.selector_scan import match_entry
from qmgr.selector import Selector
from qmgr.selector.body_text import TextFinder
from qmgr.selector.header_matching import HeaderMatcher
from qmgr.store.blobs import CHUNK_SIZE
from qmgr.store.records import Entry
from qmgr.store.subqueues import Subqueue
from qmgr_channels import bitmap

#: The number of entries, or work of the same cost, after which a scan yields to other work.
SLICE_SIZE: Final = 1000
ENTRY_COST: Final = 10
#: The cost after which a request replies with the matches so far, so that its client can show progress.
MAX_PAGE_COST: Final = 400_000
RECEIPT_LOOKUP_COST: Final = 60
_SEGMENT_BYTES_PER_UNIT: Final = 2048
_ENTRIES_PER_READ: Final = 128
_END_SEQ: Final = 1 << 62
_POSITION_PATTERN: Final = re.compile(r"([0-9]{1,10})-([0-9]{1,18})")


class ScanPosition(NamedTuple):
    """The point just before the message with the sequence number `seq`."""

    subqueue_number: int
    seq: int

    def __str__(self) -> str:
        return f"{self.subqueue_number}-{self.seq}"


def parse_position(text: str) -> ScanPosition:
    """Return the position whose text form is `text`. Raises `BadRequest`."""
    match = _POSITION_PATTERN.fullmatch(text)
    if not match:
        raise BadRequest(f"Invalid cursor {text!r}. Pass the `next` or `previous` value of a page.")
    return ScanPosition(int(match[1]), int(match[2]))


@dataclass(frozen=True, kw_only=True)
class MessageFilter:
    """The conditions that a message must all meet. None is no condition."""

    status: Status | None = None
    message_class: str | None = None
    selector: Selector | None = None
    text: str | None = None
    #: Bounds on when this node stored the message. `until` is exclusive.
    since: datetime | None = None
    until: datetime | None = None
    excluded_origin: str | None = None
    #: Whether messages that have been sent are included.
    includes_history: bool = False


class MessageScan:
    """One pass through `subqueues`, which begins at `start`. That must be in the first of them, if it is given."""

    def __init__(
        self,
        context: HandlerContext,
        message_filter: MessageFilter,
        subqueues: list[Subqueue],
        start: ScanPosition | None = None,
        *,
        is_backward: bool = False,
        max_cost: int | None = None,
    ) -> None:
        self._context = context
        self._store = context.store
        self._filter = message_filter
        self._subqueues = subqueues
        self._start = start
        self._max_cost = max_cost
        self._header_matcher = HeaderMatcher(message_filter.selector) if message_filter.selector else None
        self._text_finder = TextFinder(message_filter.text) if message_filter.text else None
        self._step_end_cost = SLICE_SIZE * ENTRY_COST
        self._step_count = 0
        #: The messages of the latest match's entry that were added to `scanned_count`.
        self._counted_mask = 0
        self.is_backward = is_backward
        #: The work so far. The caller adds its own for each match.
        self.cost = 0
        self.scanned_count = 0
        #: The messages that could not be compared, since they are damaged or cannot be decompressed.
        self.unreadable_count = 0
        #: Where to continue, if the scan has ended early.
        self.next_position: ScanPosition | None = None

    def iter_matches(self) -> Iterator[EntrySelection | None]:
        """Yield the matching messages of each entry, and None whenever the caller must yield to other work.

        The store may change only then, or after `begin_step`, except that the caller may append entries.
        """
        for subqueue in self._subqueues:
            seq = _END_SEQ if self.is_backward else 0
            if self._start and self._start.subqueue_number == subqueue.number:
                seq = self._start.seq
            yield from self._scan_subqueue(subqueue, seq)
            if self.next_position is not None:
                return

    @property
    def is_step_over(self) -> bool:
        """Whether `cost` has grown so much that a caller in a long operation should yield, and call `begin_step`."""
        return self.cost >= self._step_end_cost

    def begin_step(self) -> None:
        """Record that other work has run, so that the entries that were read ahead are stale."""
        self._step_count += 1
        self._step_end_cost = self.cost + SLICE_SIZE * ENTRY_COST

    def stop_at(self, match: EntrySelection, index: int) -> None:
        """End the scan, so that the message at `index` of the latest `match` is the first of the next one."""
        boundary = index + self.is_backward
        lower_mask = bitmap.full_mask(boundary)
        self.scanned_count -= (self._counted_mask & (lower_mask if self.is_backward else ~lower_mask)).bit_count()
        self.next_position = ScanPosition(match.subqueue.number, match.entry.start + boundary)

    def filter_by_state(self, candidates: EntrySelection) -> int:
        """Return the mask of those `candidates` that meet every condition that does not depend on their content."""
        mask = self._filter_by_envelope(candidates)
        return selection.get_status_mask(self._context, candidates._replace(mask=mask), self._filter.status)

    def _scan_subqueue(self, subqueue: Subqueue, seq: int) -> Iterator[EntrySelection | None]:
        context, conditions, is_backward = self._context, self._filter, self.is_backward
        includes_history = conditions.includes_history and subqueue.state.send_state is not None
        if not (includes_history or selection.may_have_status(context, subqueue, conditions.status)):
            return
        is_leased_only = conditions.status is Status.PROCESSING and not includes_history
        leased_ends = sorted(selection.get_leased_masks(context, subqueue)) if is_leased_only else None
        has_envelope_filter = bool(
            conditions.message_class or conditions.since or conditions.until or conditions.excluded_origin
        )
        header_matcher, read_single_chunk = self._header_matcher, self._store.blobs.read_single_chunk
        while subqueue.state.depth or includes_history:
            first_seq = self._get_first_seq(subqueue)
            if not is_backward:
                seq = first_seq = max(seq, first_seq)
            entries = self._read_entries(subqueue, seq, first_seq, leased_ends)
            if not entries:
                return
            step_count = self._step_count
            for entry in entries:
                envelope = entry.envelope
                is_whole = not entry.removed_mask and first_seq <= entry.end - envelope.count
                mask = (1 << envelope.count) - 1 if is_whole else entry.get_live_mask_from(first_seq)
                if is_backward:
                    mask &= bitmap.full_mask(min(seq, entry.end) - entry.start)
                seq = entry.start if is_backward else entry.end
                self.cost += ENTRY_COST + envelope.segment_size // _SEGMENT_BYTES_PER_UNIT
                if conditions.status and not includes_history:
                    mask = selection.get_status_mask(context, EntrySelection(subqueue, entry, mask), conditions.status)
                self._counted_mask = mask
                self.scanned_count += mask.bit_count()
                if has_envelope_filter:
                    mask = self._filter_by_envelope(EntrySelection(subqueue, entry, mask))
                selector = conditions.selector
                if mask and header_matcher and not envelope.large_size:
                    content = read_single_chunk(entry.blob, envelope.segment_size, envelope.content_checksum)
                    content = content or self._read_chunked_segment(entry)
                    result = content and header_matcher.match_batch(content, mask)
                    if result:
                        mask, selector = result[0], None
                        self.cost += result[1]
                if mask and (selector or self._text_finder):
                    mask = yield from self._match_content(EntrySelection(subqueue, entry, mask), selector)
                match = (
                    self._confirm_match(subqueue, entry, mask, is_stale=step_count != self._step_count)
                    if mask
                    else None
                )
                if match:
                    yield match
                if self.cost >= self._step_end_cost:
                    if self._max_cost is not None and self.cost >= self._max_cost:
                        self.next_position = ScanPosition(subqueue.number, seq)
                        return
                    yield None
                    self.begin_step()
                if step_count != self._step_count:
                    break

    def _get_first_seq(self, subqueue: Subqueue) -> int:
        send_state = subqueue.state.send_state
        if send_state is None:
            return 0
        return send_state.trimmed.seq if self._filter.includes_history else send_state.confirmed.seq

    def _read_entries(self, subqueue: Subqueue, seq: int, first_seq: int, leased_ends: list[int] | None) -> list[Entry]:
        """Return the next few entries from the position `seq`. `leased_ends` limits them, if it is not None."""
        max_count = min(_ENTRIES_PER_READ, SLICE_SIZE)
        entries: Iterator[Entry]
        if leased_ends is not None:
            if self.is_backward:
                ends = leased_ends[: bisect_left(leased_ends, seq) + 1][::-1]
            else:
                ends = leased_ends[bisect_right(leased_ends, seq) :]
            entries = filter(None, map(subqueue.get_entry, ends))
        else:
            entries = subqueue.iter_entries_before(seq) if self.is_backward else subqueue.scan_entries(seq)
        if not self.is_backward:
            return list(islice(entries, max_count))
        return [entry for entry in islice(entries, max_count) if entry.start < seq and entry.end > first_seq]

    def _read_chunked_segment(self, entry: Entry) -> memoryview | None:
        """Return a segment that arrived over a channel in several chunks, or None if it is damaged."""
        try:
            return self._store.read_segment_bytes(entry)
        except Corrupt:
            return None

    def _filter_by_envelope(self, candidates: EntrySelection) -> int:
        conditions = self._filter
        if candidates.entry.envelope.origin == conditions.excluded_origin:
            return 0
        self.cost += ENTRY_COST
        if conditions.since or conditions.until:
            stored_at = self._store.clock.elapsed_to_datetime(candidates.entry.stored_at)
            if (conditions.since and stored_at < conditions.since) or (
                conditions.until and stored_at >= conditions.until
            ):
                return 0
        return selection.filter_messages(self._context, candidates, None, conditions.message_class).mask

    def _confirm_match(self, subqueue: Subqueue, entry: Entry, mask: int, *, is_stale: bool) -> EntrySelection | None:
        """Return those of the messages `mask` that are still stored and have the requested status, or None."""
        if is_stale:
            current_entry = subqueue.get_entry(entry.end)
            if current_entry is None:
                return None
            entry = current_entry
            mask &= entry.get_live_mask_from(self._get_first_seq(subqueue))
        if self._filter.status and (is_stale or self._filter.includes_history):
            self.cost += RECEIPT_LOOKUP_COST
            mask = selection.get_status_mask(self._context, EntrySelection(subqueue, entry, mask), self._filter.status)
        return EntrySelection(subqueue, entry, mask) if mask else None

    def _match_content(self, candidates: EntrySelection, selector: Selector | None) -> Generator[None, None, int]:
        """Return the mask of those `candidates` that match `selector` and have the text."""
        subqueue, entry, mask = candidates
        try:
            segment = self._store.load_segment(entry.blob, entry.envelope)
        except Corrupt:
            self.unreadable_count += mask.bit_count()
            return 0
        if selector:
            mask = yield from self._evaluate_selector(selector, subqueue, entry, segment, mask)
        if mask and self._text_finder:
            mask = yield from self._find_text(self._text_finder, subqueue, entry, segment, mask)
        return mask

    def _evaluate_selector(
        self, selector: Selector, subqueue: Subqueue, entry: Entry, segment: segments.Segment, mask: int
    ) -> Generator[None, None, int]:
        matched_mask = 0
        while True:
            match = match_entry(selector, subqueue, entry, segment, mask, self._step_end_cost - self.cost)
            self.cost += match.cost
            matched_mask |= match.matched_mask
            mask &= ~match.evaluated_mask
            if not mask:
                return matched_mask
            yield
            self.begin_step()

    def _find_text(
        self, finder: TextFinder, subqueue: Subqueue, entry: Entry, segment: segments.Segment, mask: int
    ) -> Generator[None, None, int]:
        is_large, matched_mask = entry.envelope.large_size > 0, 0
        self.cost += finder.estimate_cost(entry.envelope.segment_size) + mask.bit_count() // 2
        for index in [0] if is_large else finder.select_candidates(segment.bodies, bitmap.to_indexes(mask)):
            steps = finder.search_body(
                partial(iter_large_body, self._context, subqueue, entry)
                if is_large
                else (segment.bodies[index],).__iter__
            )
            self.cost += ENTRY_COST
            try:
                while True:
                    if self.cost >= self._step_end_cost:
                        yield
                        self.begin_step()
                    self.cost += next(steps)
            except StopIteration as stop:
                matched_mask |= stop.value << index
            except Corrupt:
                self.unreadable_count += 1
        return matched_mask


def iter_large_body(context: HandlerContext, subqueue: Subqueue, entry: Entry) -> Iterator[bytes]:
    """Yield the large body of `entry` in chunks, between which the store may change.

    Raises `Corrupt` if it is damaged, or if the entry is removed meanwhile.
    """
    offset = entry.envelope.segment_size
    while offset < entry.envelope.size:
        current_entry = subqueue.get_entry(entry.end)
        if current_entry is None or current_entry.blob != entry.blob:
            raise Corrupt("It was removed while it was being read.")
        chunk = bytes(context.store.blobs.read(entry.blob, offset, min(CHUNK_SIZE, entry.envelope.size - offset)))
        offset += len(chunk)
        yield chunk
