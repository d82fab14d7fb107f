"""Timers with no I/O. The owner supplies the clock, and decides when the due callbacks run."""

import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import ClassVar, Final

#: Seconds for which one call of `Timers.run_due_timers` starts further background steps.
BACKGROUND_TIME_SLICE: Final = 0.008


class Timers:
    """A heap of timers. `clock` returns a monotonic time in seconds."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.now = clock
        #: Deadline, schedule id and timer. An item is stale if its timer now has another schedule id.
        self._heap: list[tuple[float, int, Timer]] = []
        self._schedule_ids = count()
        self._compaction_threshold = 1024

    @property
    def next_deadline(self) -> float:
        """The earliest deadline, or infinity if no timer is scheduled."""
        while self._heap and self._heap[0][2].schedule_id != self._heap[0][1]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def run_due_timers(self) -> None:
        """Run the callbacks that are due. A timer that one of them schedules waits for the next call.

        After `BACKGROUND_TIME_SLICE`, every `BackgroundTimer` but the earliest also waits, and stays due.
        """
        now = self.now()
        due_items = []
        has_run_background_step = False
        while self._heap and self._heap[0][0] <= now:
            due_items.append(heapq.heappop(self._heap))
        for item in due_items:
            _, schedule_id, timer = item
            if timer.schedule_id != schedule_id:
                continue
            if timer.is_background:
                if has_run_background_step and self.now() - now > BACKGROUND_TIME_SLICE:
                    heapq.heappush(self._heap, item)
                    continue
                has_run_background_step = True
            timer.cancel()
            timer.callback()

    def add_timer(self, timer: "Timer", deadline: float) -> int:
        """Add `timer` to the heap, and return its new schedule id."""
        if len(self._heap) > self._compaction_threshold:
            self._heap = [item for item in self._heap if item[2].schedule_id == item[1]]
            heapq.heapify(self._heap)
            self._compaction_threshold = 1024 + 2 * len(self._heap)
        schedule_id = next(self._schedule_ids)
        heapq.heappush(self._heap, (deadline, schedule_id, timer))
        return schedule_id


class Timer:
    """A callback with one deadline, which can be rescheduled or cancelled."""

    __slots__ = ("_timers", "callback", "deadline", "schedule_id")
    is_background: ClassVar[bool] = False

    def __init__(self, timers: Timers, callback: Callable[[], object]) -> None:
        self._timers = timers
        self.callback = callback
        self.deadline = math.inf
        self.schedule_id = -1

    def schedule_at(self, deadline: float) -> None:
        """Run the callback at `deadline`, replacing any previous deadline."""
        self.deadline = deadline
        self.schedule_id = self._timers.add_timer(self, deadline)

    def schedule_after(self, delay: float) -> None:
        """Run the callback in `delay` seconds, replacing any previous deadline."""
        self.schedule_at(self._timers.now() + delay)

    def schedule_no_later_than(self, deadline: float) -> None:
        """Run the callback at `deadline`, unless it is already scheduled earlier."""
        if deadline < self.deadline:
            self.schedule_at(deadline)

    def cancel(self) -> None:
        """Clear the deadline."""
        self.deadline = math.inf
        self.schedule_id = -1


class BackgroundTimer(Timer):
    """A timer for one step of long work. Those that are due together take turns, so that their steps do not add up."""

    __slots__ = ()
    is_background = True
