"""Shares each loop iteration among the connections that have input, so that no sender can delay the others for long.

A connection submits what it has read as an iterator of *steps*, each of which handles about one frame. They run at once
while the iteration's time slice lasts. The rest stay in the connection's backlog for later iterations, and its driver
reads no more from it meanwhile.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

from qmgr_channels.timers import Timer, Timers

#: Seconds for which one loop iteration starts steps.
TIME_SLICE: Final = 0.016
#: A read of at most this many bytes does not wait for the connections that have more.
SMALL_READ_SIZE: Final = 4096

#: Each item completes one step. True means that the next step cannot run before the next loop iteration.
Steps = Iterator[bool]
#: Calls its argument, which runs steps, and returns the result. If it handles an exception, it returns False.
StepGuard = Callable[[Callable[[], bool]], bool]


class InputScheduler:
    """The time slice of one node, and its input backlogs that wait to be scheduled."""

    def __init__(self, timers: Timers) -> None:
        self._now = timers.now
        self._timer = Timer(timers, self._finish_iteration)
        self._slice_end: float | None = None
        self._has_run_large_backlog = False
        self._small_backlogs: deque[InputBacklog] = deque()
        self._large_backlogs: deque[InputBacklog] = deque()

    def run_or_defer(self, backlog: "InputBacklog", *, is_small: bool) -> None:
        """Run the steps of `backlog` that fit in this iteration, and schedule the rest."""
        now = self._now()
        if self._slice_end is None:
            self._slice_end = now + TIME_SLICE
            self._timer.schedule_no_later_than(now)
        waiting_backlogs = self._small_backlogs if is_small else self._large_backlogs
        if waiting_backlogs or now >= self._slice_end:
            waiting_backlogs.append(backlog)
        elif not backlog.run_steps(self._now, self._slice_end):
            self._large_backlogs.append(backlog)
            self._has_run_large_backlog = True

    def _finish_iteration(self) -> None:
        if self._small_backlogs or self._large_backlogs:
            slice_end = self._now() + TIME_SLICE if self._slice_end is None else self._slice_end
            # Each kind gets a part of every slice, so that neither can starve the other.
            self._run_backlogs(self._small_backlogs, slice_end)
            if not self._has_run_large_backlog or self._now() < slice_end:
                self._run_backlogs(self._large_backlogs, slice_end)
            if self._large_backlogs or self._small_backlogs:
                self._timer.schedule_after(0)
        self._slice_end, self._has_run_large_backlog = None, False

    def _run_backlogs(self, backlogs: deque["InputBacklog"], slice_end: float) -> None:
        deadline = max(slice_end, self._now() + TIME_SLICE / 4)
        for _ in range(len(backlogs)):
            backlog = backlogs.popleft()
            if not backlog.run_steps(self._now, deadline):
                self._large_backlogs.append(backlog)
            if self._now() >= deadline:
                return


class InputBacklog:
    """The input of one connection that has not been handled yet, in order."""

    def __init__(self, scheduler: InputScheduler) -> None:
        self._scheduler = scheduler
        self._pending_steps: deque[Steps] = deque()
        self._guard: StepGuard | None = None

    def set_guard(self, guard: StepGuard) -> None:
        """Run all later steps through `guard`."""
        self._guard = guard

    @property
    def is_backlogged(self) -> bool:
        """Whether input waits for a later iteration. The driver should then stop reading."""
        return bool(self._pending_steps)

    def submit_steps(self, steps: Steps, size_bytes: int) -> None:
        """Run `steps`, which handle `size_bytes` of input, after those that were submitted earlier."""
        self._pending_steps.append(steps)
        if len(self._pending_steps) == 1:
            self._scheduler.run_or_defer(self, is_small=size_bytes <= SMALL_READ_SIZE)

    def call_when_drained(self, callback: Callable[[], object]) -> None:
        """Call `callback` once the input that was submitted so far has been handled, which may be at once."""

        def iter_steps() -> Steps:
            callback()
            yield from ()

        if self._pending_steps:
            self._pending_steps.append(iter_steps())
        else:
            callback()

    def run_steps(self, get_time: Callable[[], float], deadline: float) -> bool:
        """Run at least one step, and further ones until `deadline`. Return whether none remains."""
        if self._guard:
            return self._guard(lambda: self._run_pending_steps(get_time, deadline))
        return self._run_pending_steps(get_time, deadline)

    def _run_pending_steps(self, get_time: Callable[[], float], deadline: float) -> bool:
        pending_steps = self._pending_steps
        while pending_steps:
            for must_wait in pending_steps[0]:
                if must_wait or get_time() >= deadline:
                    return False
            pending_steps.popleft()
        return True
