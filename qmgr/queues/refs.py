"""Identifies a message of a local queue by a *ref*: an integer that sorts in the order of delivery.

A ref consists of the subqueue's kind, the inverted priority and the sequence number. An entry's *base ref* is the ref
of its message 0.
"""

from collections.abc import Mapping
from typing import Final

from qmgr.store.records import Entry, SubqueueKind
from qmgr.store.subqueues import Subqueue

MAX_PRIORITY: Final = 9
_PRIORITY_SHIFT: Final = 56
_KIND_SHIFT: Final = 60
_SEQ_MASK: Final = (1 << _PRIORITY_SHIFT) - 1

#: The subqueues of one local queue, by kind and priority.
SubqueueMap = Mapping[tuple[SubqueueKind, int], Subqueue]


def get_base_ref(subqueue: Subqueue, entry: Entry) -> int:
    """Return the ref of message 0 of `entry`."""
    state = subqueue.state
    return state.kind << _KIND_SHIFT | (MAX_PRIORITY - state.priority) << _PRIORITY_SHIFT | entry.start


def get_priority(ref: int) -> int:
    """Return the priority of the message `ref`."""
    return MAX_PRIORITY - (ref >> _PRIORITY_SHIFT & 0xF)


def get_subqueue(subqueues: SubqueueMap, ref: int) -> Subqueue:
    """Return the subqueue of the message `ref`."""
    return subqueues[SubqueueKind(ref >> _KIND_SHIFT), get_priority(ref)]


def find_entry(subqueue: Subqueue, base_ref: int) -> Entry | None:
    """Return the entry whose base ref is `base_ref`, or None if it has left `subqueue`."""
    entry = subqueue.find_entry(base_ref & _SEQ_MASK)
    return entry if entry and entry.start == base_ref & _SEQ_MASK else None


def find_live_entry(subqueue: Subqueue, ref: int) -> Entry | None:
    """Return the entry of the message `ref`, or None if that message has left `subqueue`."""
    seq = ref & _SEQ_MASK
    entry = subqueue.find_entry(seq)
    return entry if entry and entry.start <= seq and entry.live_mask >> seq - entry.start & 1 else None


def is_range_removed(subqueues: SubqueueMap, first_ref: int, last_ref: int) -> bool:
    """Return whether the refs are in one subqueue, and no entry remains from `first_ref` to `last_ref`, inclusive."""
    if first_ref & ~_SEQ_MASK != last_ref & ~_SEQ_MASK:
        return False
    entry = get_subqueue(subqueues, first_ref).find_entry(first_ref & _SEQ_MASK)
    return entry is None or entry.start > last_ref & _SEQ_MASK
