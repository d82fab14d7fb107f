"""The messages of a local queue that a selection has passed, and that are deliverable now or after a delay.

Messages that share an entry are tracked as a ref and a mask, so memory grows with the number of entries and keys, not
of messages. A ref stays here after its message has left the queue, until a selection reaches it.
"""

import heapq
from array import array
from typing import Final

from qmgr.queues.refs import MAX_PRIORITY, get_priority
from qmgr.store.clock import Clock
from qmgr_channels.timers import Timer

#: An item of the delay heap is one integer, to save memory: the due time, the base ref, and `_FIRST_MESSAGE_FLAG`.
_DUE_TIME_SHIFT: Final = 65
_REF_MASK: Final = (1 << 64) - 1
#: The item represents only message 0 of its entry, and has no mask in `_delayed_masks`.
_FIRST_MESSAGE_FLAG: Final = 1
#: The milliseconds of due times that share a bucket.
_BUCKET_SPAN: Final = 1024


class ReadyRefs:
    """The ready and the delayed refs of one local queue. `wake_timer` is scheduled for the end of each delay."""

    def __init__(self, clock: Clock, wake_timer: Timer) -> None:
        self._clock = clock
        self._wake_timer = wake_timer
        #: By priority: a heap of the refs that may be delivered.
        self.heaps: list[list[int]] = [[] for _ in range(MAX_PRIORITY + 1)]
        #: The keys of the refs that are ready or delayed. Each of them owned the key's lock when it was added.
        self.keys_by_ref: dict[int, str] = {}
        #: For a ready or skipped ref: later messages of its entry that it represents, as a mask relative to it.
        self._follower_masks: dict[int, int] = {}
        #: A heap of due times with base refs, and for each base ref its due time and its delayed messages.
        self._delay_heap: list[int] = []
        self._delayed_masks: dict[int, tuple[int, int]] = {}
        #: By the start of a span of due times: the items of its single retries, without their due time. They take
        #: 8 bytes each here. The heap has the keys.
        self._buckets: dict[int, array[int]] = {}
        self._bucket_heap: list[int] = []
        #: Items of the delay heap that are due regardless of their due time.
        self._ended_delays: list[int] = []
        #: The buckets up to this start time are also due.
        self._ended_until = 0

    def push_ref(self, ref: int, key: str | None = None) -> None:
        """Make the message `ref` ready. If `key` is given, the message must own its lock."""
        heapq.heappush(self.heaps[get_priority(ref)], ref)
        if key is not None:
            self.keys_by_ref[ref] = key

    def push_mask(self, base_ref: int, mask: int, heap: list[int] | None = None) -> None:
        """Add the messages `mask`, relative to `base_ref`, to `heap` as one item. By default, they become ready."""
        first_index = (mask & -mask).bit_length() - 1
        heapq.heappush(self.heaps[get_priority(base_ref)] if heap is None else heap, base_ref + first_index)
        follower_mask = mask >> first_index & ~1
        if follower_mask:
            self._follower_masks[base_ref + first_index] = follower_mask

    def pop_ref(self, heap: list[int]) -> int:
        """Remove and return the first ref of `heap`. The messages that it represented remain in `heap`."""
        ref = heapq.heappop(heap)
        follower_mask = self._follower_masks.pop(ref, 0)
        if follower_mask:
            self.push_mask(ref, follower_mask, heap)
        return ref

    def pop_mask(self, heap: list[int], base_ref: int, count: int) -> int:
        """Remove the refs of the first entry in `heap`, which has `count` messages, and return them as a mask."""
        mask = 0
        while heap and heap[0] < base_ref + count:
            ref = heapq.heappop(heap)
            mask |= (1 | self._follower_masks.pop(ref, 0)) << ref - base_ref
        return mask

    def delay_first_ref(self, heap: list[int], base_ref: int, due_time: int) -> None:
        """Delay the first ref of `heap`, whose entry has `base_ref`, and the messages that it represents."""
        ref = heapq.heappop(heap)
        self.delay_mask(base_ref, (1 | self._follower_masks.pop(ref, 0)) << ref - base_ref, due_time)

    def delay_mask(self, base_ref: int, mask: int, due_time: int) -> None:
        """Make the messages `mask`, relative to `base_ref`, ready at the elapsed time `due_time`."""
        item = due_time << _DUE_TIME_SHIFT | base_ref << 1
        if mask == 1:
            item |= _FIRST_MESSAGE_FLAG
        else:
            previous_due_time, previous_mask = self._delayed_masks.get(base_ref, (due_time + 1, 0))
            self._delayed_masks[base_ref] = min(due_time, previous_due_time), previous_mask | mask
            if due_time >= previous_due_time:
                return
        heapq.heappush(self._delay_heap, item)
        self._wake_timer.schedule_no_later_than(self._clock.to_monotonic(due_time))

    def delay_retries(self, base_ref: int, mask: int, due_time: int, now: int) -> None:
        """Like `delay_mask`, for an entry that stores `due_time`. They may be ready up to a second early."""
        start_time = due_time - due_time % _BUCKET_SPAN
        if due_time <= now:
            self.push_mask(base_ref, mask)
        elif mask != 1 or start_time <= now:
            self.delay_mask(base_ref, mask, due_time)
        else:
            if start_time not in self._buckets:
                self._buckets[start_time] = array("Q")
                heapq.heappush(self._bucket_heap, start_time)
                self._wake_timer.schedule_no_later_than(self._clock.to_monotonic(start_time))
            self._buckets[start_time].append(base_ref << 1 | _FIRST_MESSAGE_FLAG)

    def end_due_delays(self, now: int, max_count: int) -> int:
        """End up to `max_count` delays that are due at the elapsed time `now`, and return how many were ended."""
        heap, bucket_heap, count = self._delay_heap, self._bucket_heap, 0
        while count < max_count:
            if self._ended_delays:
                self._end_delay(self._ended_delays.pop())
            elif heap and heap[0] >> _DUE_TIME_SHIFT <= now:
                self._end_delay(heapq.heappop(heap))
            elif bucket_heap and bucket_heap[0] <= max(now, self._ended_until):
                self._ended_delays += reversed(self._buckets.pop(heapq.heappop(bucket_heap)))
            else:
                self._ended_until = 0
                break
            count += 1
        if heap:
            self._wake_timer.schedule_no_later_than(self._clock.to_monotonic(heap[0] >> _DUE_TIME_SHIFT))
        if bucket_heap:
            self._wake_timer.schedule_no_later_than(self._clock.to_monotonic(bucket_heap[0]))
        return count

    def end_all_delays(self) -> None:
        """Make every delay due, for `end_due_delays` to end it."""
        self._ended_delays += self._delay_heap
        self._delay_heap = []
        self._ended_until = max(self._bucket_heap, default=0)

    def _end_delay(self, item: int) -> None:
        base_ref = item >> 1 & _REF_MASK
        mask = 1 if item & _FIRST_MESSAGE_FLAG else self._delayed_masks.pop(base_ref, (0, 0))[1]
        if mask:
            self.push_mask(base_ref, mask)
