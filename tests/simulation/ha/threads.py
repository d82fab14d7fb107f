"""Threads that block in virtual time, so that the real blocking code interleaves in an order that the seed decides.

Each thread is a greenlet. Only the scheduler's callbacks switch to one, and it runs until it waits. An unhandled
exception propagates to `Scheduler.run_for`.
"""

import math
from functools import partial

from greenlet import GreenletExit, getcurrent, greenlet


class Process:
    """The threads of one operating system process."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.is_frozen = False
        #: By thread: the identity of the wait that it is in. A wakeup for an earlier wait is ignored.
        self._waits: dict[greenlet, object] = {}
        self._deferred_wakeups = []

    def start_thread(self, function, *arguments):
        """Start and return a thread that calls `function(*arguments)`."""
        root = getcurrent()
        while root.parent:
            root = root.parent
        thread = greenlet(partial(self._run_thread, function, arguments), root)
        self._waits[thread] = wait = object()
        self.scheduler.call_later(0, self._wake_thread, thread, wait)
        return thread

    def cancel_thread(self, thread):
        """Unwind `thread`, which must be waiting. Any further wait of it raises at once."""
        if self._waits.pop(thread, None):
            thread.parent = getcurrent()
            thread.throw()

    def kill(self):
        """Cancel all threads, newest first."""
        for thread in reversed(list(self._waits)):
            self.cancel_thread(thread)

    def thaw(self):
        self.is_frozen = False
        wakeups, self._deferred_wakeups = self._deferred_wakeups, []
        for wakeup in wakeups:
            self.scheduler.call_later(self.scheduler.random.uniform(0, 0.002), self._wake_thread, *wakeup)

    def sleep(self, seconds):
        self.wait_for_wakeup(seconds, [])

    def wait_for_wakeup(self, timeout, wakeups):
        """Block for `timeout` seconds, or until the function that this appends to `wakeups` is called."""
        thread = getcurrent()
        assert thread.parent, "a scheduler callback cannot block"
        if thread not in self._waits:
            raise GreenletExit
        self._waits[thread] = wait = object()
        wakeups.append(partial(self._wake_thread, thread, wait))
        if timeout < math.inf:
            self.scheduler.call_later(timeout, wakeups[-1])
        thread.parent.switch()

    def _run_thread(self, function, arguments):
        try:
            function(*arguments)
        finally:
            self._waits.pop(getcurrent(), None)

    def _wake_thread(self, thread, wait):
        if self._waits.get(thread) is not wait:
            return
        if self.is_frozen:
            self._deferred_wakeups.append((thread, wait))
        else:
            thread.switch()


class Condition:
    """A condition variable for the threads of `process`."""

    def __init__(self, process: Process):
        self._process = process
        self._wakeups = []

    def wait(self, timeout=math.inf):
        self._process.wait_for_wakeup(timeout, self._wakeups)

    def wait_until(self, predicate, timeout=math.inf):
        """Block until `predicate()` is true or `timeout` seconds have passed, and return whether it is true."""
        scheduler = self._process.scheduler
        deadline = scheduler.now + timeout
        while not predicate() and scheduler.now < deadline:
            self.wait(deadline - scheduler.now + 1e-9)
        return bool(predicate())

    def notify_all(self, delay=0.0):
        wakeups, self._wakeups = self._wakeups, []
        for wakeup in wakeups:
            self._process.scheduler.call_later(delay, wakeup)


class Lock:
    """A substitute for `threading.Lock`."""

    def __init__(self, process: Process):
        self._released = Condition(process)
        self._is_locked = False

    def __enter__(self):
        self._released.wait_until(lambda: not self._is_locked)
        self._is_locked = True

    def __exit__(self, *error):
        self._is_locked = False
        self._released.notify_all()
