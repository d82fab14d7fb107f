"""Finds and cancels the superseded messages in the backlog of one destination.

Nothing is stored for this: a pass reads the keys of the waiting messages, and keeps the newest of each in memory. A
publish to 300 destinations therefore writes no more than it does without `supersede`.
"""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from qmgr.api import ids
from qmgr.api.reasons import Reason, ReasonCode, create_reason
from qmgr.errors import Corrupt
from qmgr.queues.send_subqueue import SendSubqueue
from qmgr.store.records import Entry, TimeScale
from qmgr.store.store import Store
from qmgr_channels import bitmap

#: The costs that a pass yields, in units of one message's key, which is about a microsecond.
_ENTRY_COST: Final = 15
_OUTCOME_COST: Final = 20
#: The bytes of a segment that are read and checksummed for one unit of cost.
_BYTES_PER_COST: Final = 4096
#: An upper estimate of the bytes that the outcome and the receipt of one superseded message take.
_OUTCOME_BYTES: Final = 400

#: Receives a message's class and source, and returns whether that class has `supersede`.
ClassPredicate = Callable[[str | None, str | None], bool]


@dataclass(slots=True)
class CandidateList:
    """The entries of one send subqueue that have ordering keys and a class with `supersede`."""

    #: The entries before this sequence number have been examined.
    examined_seq: int
    entry_ends: "array[int]" = field(default_factory=partial(array, "Q"))


@dataclass(slots=True, eq=False)
class _Candidate:
    """An entry's location, and its place in its origin's order."""

    send_subqueue: SendSubqueue
    end: int
    batch_id: bytes
    stored_at: int
    store: int
    run: int
    sequence: int


class SupersedePass:
    """One examination of the send subqueues that share a destination. The store may change between its steps."""

    def __init__(self, store: Store, lists: dict[SendSubqueue, CandidateList], has_supersede: ClassPredicate) -> None:
        """`lists` is updated in place."""
        self._store = store
        self._lists = lists
        self._has_supersede = has_supersede
        #: By origin, class and source, and then by ordering key: the newest message's entry and index.
        self._newest_messages: dict[tuple[str, str | None, str | None], dict[str, tuple[_Candidate, int]]] = {}

    def iter_steps(self, *, is_forced: bool) -> Iterator[int]:
        """Run the pass, and yield each step's cost. Unless `is_forced`, it ends early if no candidate is new."""
        for send_subqueue, candidates in self._lists.items():
            known_count = len(candidates.entry_ends)
            for entry in send_subqueue.subqueue.iter_entries(candidates.examined_seq):
                if self._is_candidate(entry):
                    candidates.entry_ends.append(entry.end)
                candidates.examined_seq = entry.end
                yield _ENTRY_COST
            is_forced |= len(candidates.entry_ends) > known_count
        if not is_forced:
            return
        for send_subqueue, candidates in self._lists.items():
            waiting_ends = array("Q")
            for end in candidates.entry_ends:
                # A confirmed entry takes part once more, since it may have overtaken one of a lower priority.
                waiting_entry = send_subqueue.subqueue.get_entry(end)
                if waiting_entry and waiting_entry.live_mask:
                    if end > send_subqueue.send_state.confirmed.seq:
                        waiting_ends.append(end)
                    yield self._examine_entry(send_subqueue, waiting_entry)
                else:
                    yield _ENTRY_COST
            candidates.entry_ends = waiting_ends

    def _is_candidate(self, entry: Entry) -> bool:
        """Replies, copies that an operator made, and batches without their origin's sequence take no part."""
        envelope = entry.envelope
        if not (envelope.has_ordering_keys and envelope.stamp) or envelope.copy_id or envelope.request_batch_id:
            return False
        return any(self._has_supersede(part.message_class, part.source) for part in envelope.parts or (envelope,))

    def _get_eligible_mask(self, entry: Entry | None) -> int:
        """Return the messages of `entry` that are live, due, and neither replayed nor expired.

        One that is not due is not superseded either, since it takes effect after the messages that are put meanwhile.
        """
        if entry is None or entry.is_replayed or not entry.blob:
            return 0
        mask = entry.live_mask & ~self._store.deadlines.get_expired_mask(entry, entry.live_mask)
        return mask & ~self._store.schedule.partition_messages(entry, mask)[1] if entry.schedule else mask

    def _examine_entry(self, send_subqueue: SendSubqueue, entry: Entry) -> int:
        """Compare the messages of `entry` with earlier ones, cancel the older of each pair, and return the cost."""
        envelope, stamp, mask = entry.envelope, entry.envelope.stamp, self._get_eligible_mask(entry)
        try:
            keys = self._store.read_segment(entry).keys if mask else None
        except Corrupt:
            # The transfer reports the damage.
            keys = None
        if not (keys and stamp):
            return _ENTRY_COST
        candidate = _Candidate(
            send_subqueue, entry.end, envelope.id, entry.stored_at, stamp.store, stamp.run, stamp.sequence
        )
        # By the older and the newer entry, and then by the newer message's index: the mask of the older messages.
        matches: dict[tuple[_Candidate, _Candidate], dict[int, int]] = {}
        for part in envelope.list_parts():
            if not self._has_supersede(part.message_class, part.source):
                continue
            newest_by_key = self._newest_messages.setdefault((envelope.origin, part.message_class, part.source), {})
            for index in reversed(bitmap.to_indexes(part.mask & mask)):
                key, message = keys[index], (candidate, index)
                other_message = newest_by_key.setdefault(key, message) if key else message
                if other_message is message:
                    continue
                if _is_older(message, other_message):
                    older_message, newer_message = message, other_message
                else:
                    older_message, newer_message = other_message, message
                    newest_by_key[key or ""] = message
                    if not _is_older(other_message, message):
                        continue
                masks = matches.setdefault((older_message[0], newer_message[0]), {})
                masks[newer_message[1]] = masks.get(newer_message[1], 0) | 1 << older_message[1]
        read_cost = 2 * _ENTRY_COST + envelope.count + envelope.segment_size // _BYTES_PER_COST
        return read_cost + sum(self._cancel_older(*pair, matches[pair]) for pair in matches)

    def _cancel_older(self, older: _Candidate, newer: _Candidate, masks_by_index: dict[int, int]) -> int:
        """Cancel the unsent messages of `older` whose successor in `newer` is still eligible. Return the cost."""
        entry = older.send_subqueue.subqueue.get_entry(older.end)
        unsent_mask = older.send_subqueue.get_unsent_mask(entry) if entry else 0
        if not (entry and unsent_mask):
            return _ENTRY_COST
        if self._store.capacity.get_change_rejection_reason(len(masks_by_index) * _OUTCOME_BYTES):
            return _ENTRY_COST
        newer_entry = newer.send_subqueue.subqueue.get_entry(newer.end)
        newer_mask, cost = self._get_eligible_mask(newer_entry), 4 * _ENTRY_COST
        if entry.schedule and newer_entry and newer_mask:
            masks_by_index = self._exclude_later_due(entry, newer_entry, masks_by_index)
            cost += entry.envelope.count + newer_entry.envelope.count
        cancellations: list[tuple[int, Reason]] = []
        for index, mask in masks_by_index.items():
            if newer_mask >> index & 1 and mask & unsent_mask:
                newer_id = ids.format_message_id(newer.batch_id, index)
                cancellations.append((mask & unsent_mask, create_reason(ReasonCode.SUPERSEDED_BY, newer_id=newer_id)))
        older.send_subqueue.supersede_messages(entry, cancellations)
        return cost + len(cancellations) * _OUTCOME_COST

    def _exclude_later_due(self, older: Entry, newer: Entry, masks_by_index: dict[int, int]) -> dict[int, int]:
        """Return `masks_by_index` without the messages of `older` that became due after their successor in `newer`."""
        schedule = self._store.schedule
        current_times = {scale: schedule.get_current_time(scale) for scale in TimeScale}

        def get_due_ages(entry: Entry, mask: int) -> dict[int, int]:
            """Return the milliseconds for which each scheduled message of `mask` has been due, by index."""
            return {
                index: now - due_time
                for scale, now in current_times.items()
                for due_time, group_mask in schedule.iter_due_times(entry, mask, scale)
                for index in bitmap.to_indexes(group_mask)
            }

        older_ages = get_due_ages(older, sum(masks_by_index.values()))
        newer_ages = get_due_ages(newer, bitmap.from_indexes(masks_by_index))
        put_age = self._store.clock.get_message_time(newer) - newer.stored_at
        if newer.envelope.origin != self._store.meta.node:
            # A hop stored it after the put. The time in its id may be wrong, so it is only used to cancel less.
            put_age = max(put_age, current_times[TimeScale.UNIX] - ids.get_unix_ms(newer.envelope.id))
        remaining_masks = {}
        for newer_index, mask in masks_by_index.items():
            newer_age = min(put_age, newer_ages.get(newer_index, put_age))
            remaining_masks[newer_index] = bitmap.from_indexes(
                index for index in bitmap.to_indexes(mask) if older_ages.get(index, newer_age) >= newer_age
            )
        return remaining_masks


def _is_older(first_message: tuple[_Candidate, int], second_message: tuple[_Candidate, int]) -> bool:
    """Return whether the origin certainly accepted `first_message` before `second_message`."""
    (first, first_index), (second, second_index) = first_message, second_message
    if first.batch_id == second.batch_id:
        return first_index < second_index
    if first.store != second.store or first.sequence >= second.sequence:
        return False
    # A restore rewinds the origin's sequence, so between runs the order of arrival must agree with it.
    if first.run == second.run:
        return True
    return first.end < second.end if first.send_subqueue is second.send_subqueue else first.stored_at < second.stored_at
