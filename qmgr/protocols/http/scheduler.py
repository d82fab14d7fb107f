"""Limits the time that HTTP requests take in each event loop iteration, so that they cannot starve the node."""

import time

import trio

from qmgr.protocols.http import limits


class RequestScheduler:
    """trio runs every ready task before it polls sockets and timers again, and thousands of requests may be ready."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._slice_deadline: float | None = None
        self._waiters = trio.lowlevel.ParkingLot()

    async def acquire_time_slice(self) -> None:
        """Wait until HTTP has time left in the current event loop iteration. Call it before CPU-bound work."""
        while self._slice_deadline is not None and time.monotonic() > self._slice_deadline:
            await self._waiters.park()
        if self._slice_deadline is None:
            self._slice_deadline = time.monotonic() + limits.TIME_SLICE
            self._nursery.start_soon(self._start_next_iteration)

    async def _start_next_iteration(self) -> None:
        self._slice_deadline = None
        # The first resumed task starts a new time slice, which schedules this method again for the remaining waiters.
        self._waiters.unpark(count=limits.WAKEUPS_PER_ITERATION)
