"""A future for a node's reply, which threads, trio tasks and asyncio tasks can all wait for."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from qmgr.errors import QmgrError

_Callback = Callable[[], None]
#: Schedules a call on an event loop, from any thread.
_CallSoon = Callable[[_Callback], object]


class Future:
    """The outcome of one request: its reply, or a `QmgrError`."""

    __slots__ = ("_callbacks", "_completion_lock", "_events", "done", "outcome", "request_number")

    def __init__(self) -> None:
        self.request_number = 0
        self.done = False
        self.outcome: Any = None
        self._callbacks: list[Callable[[Any], object]] = []
        self._events: dict[object, Any] = {}
        #: Held until the future is done.
        self._completion_lock = threading.Lock()
        self._completion_lock.acquire()

    def set_outcome(self, outcome: object) -> None:
        """Complete the future, run its callbacks, and wake its waiters."""
        # A thread that sees `done` must see the callbacks' effects too, and a callback may be added concurrently.
        self.outcome = outcome
        self._run_callbacks()
        self.done = True
        self._run_callbacks()
        self._completion_lock.release()

    def add_callback(self, callback: Callable[[Any], object]) -> None:
        """Call `callback` once with the outcome, in this thread or in the one that completes the future."""
        self._callbacks.append(callback)
        if self.done:
            self._run_callbacks()

    def get_result(self) -> Any:
        """Return the reply, or raise the error. The future must be done."""
        if isinstance(self.outcome, QmgrError):
            raise self.outcome.with_traceback(None)
        return self.outcome

    def wait_blocking(self) -> None:
        """Block the calling thread until the future is done."""
        if not self.done:
            with self._completion_lock:
                pass

    async def wait_async(self) -> None:
        """Wait under trio or asyncio, whichever runs the caller. It imports neither."""
        trio = _find_running_trio()
        if trio:
            create_event, call_soon = trio.Event, trio.lowlevel.current_trio_token().run_sync_soon
        else:
            asyncio = sys.modules["asyncio"]
            create_event, call_soon = asyncio.Event, asyncio.get_running_loop().call_soon_threadsafe
        # Waking an event loop from another thread is expensive, so its tasks share one event.
        event = self._events.get(call_soon)
        if event is None:
            event = self._events[call_soon] = create_event()
            self.add_callback(partial(_schedule_call, call_soon, event.set))
        await event.wait()

    async def wait_readable(self, descriptor: int, timeout: float) -> None:
        """Wait, as `wait_async` does, until `descriptor` is readable, the future is done or `timeout` seconds pass."""
        is_waiting = True

        def handle_outcome(call_soon: _CallSoon, wake: _Callback, outcome: object) -> None:
            if is_waiting:
                _schedule_call(call_soon, wake, outcome)

        trio = _find_running_trio()
        if trio:
            with trio.move_on_after(timeout) as scope:
                try:
                    self.add_callback(
                        partial(handle_outcome, trio.lowlevel.current_trio_token().run_sync_soon, scope.cancel)
                    )
                    await trio.lowlevel.wait_readable(descriptor)
                finally:
                    is_waiting = False
            return
        loop = sys.modules["asyncio"].get_running_loop()
        waiter = loop.create_future()

        def wake_waiter() -> None:
            if not waiter.done():
                waiter.set_result(None)

        try:
            loop.add_reader(descriptor, wake_waiter)
        except NotImplementedError:
            # Windows's default event loop cannot watch a descriptor. The caller then waits for the background reader.
            return
        timer = loop.call_later(timeout, wake_waiter)
        try:
            self.add_callback(partial(handle_outcome, loop.call_soon_threadsafe, wake_waiter))
            await waiter
        finally:
            is_waiting = False
            loop.remove_reader(descriptor)
            timer.cancel()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback(self.outcome)


def _find_running_trio() -> Any:
    """Return the module `trio` if it runs the caller, and otherwise None."""
    trio = sys.modules.get("trio")
    return trio if trio and trio.lowlevel.in_trio_task() else None


def _schedule_call(call_soon: _CallSoon, callback: _Callback, outcome: object) -> None:
    # The event loop may have been closed in the meantime.
    with suppress(RuntimeError):
        call_soon(callback)
