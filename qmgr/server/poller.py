"""Watches all of a node's connections with one selector.

A task for each connection would cost two passes through trio's scheduler for each message: to read, and to commit.
"""

import selectors
import socket
from collections.abc import Callable
from contextlib import suppress

import trio


class Poller:
    """Events are masks of `selectors.EVENT_READ` and `selectors.EVENT_WRITE`."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._callbacks: dict[int, Callable[[int], object]] = {}
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._is_waiting = False
        self._is_woken = False
        self.register(self._wakeup_reader.fileno(), lambda events: self._wakeup_reader.recv(4096))

    def register(self, descriptor: int, on_ready: Callable[[int], object]) -> None:
        """Watch `descriptor` for reading. `dispatch_events` calls `on_ready` with the events that have occurred."""
        self._callbacks[descriptor] = on_ready
        self._selector.register(descriptor, selectors.EVENT_READ)

    def set_events(self, descriptor: int, events: int) -> None:
        """Watch `descriptor` for `events`, which may be 0."""
        if descriptor not in self._selector.get_map():
            self._selector.register(descriptor, events)
        elif events:
            self._selector.modify(descriptor, events)
        else:
            self._selector.unregister(descriptor)

    def unregister(self, descriptor: int) -> None:
        del self._callbacks[descriptor]
        with suppress(KeyError):
            self._selector.unregister(descriptor)

    def wake_from_thread(self) -> None:
        """Like `wake`, for any thread."""
        self._wakeup_writer.send(b"\0")

    def wake(self) -> None:
        """End the current `wait_for_events`, or else the next one."""
        self._is_woken = True
        if self._is_waiting:
            self._is_waiting = False
            self._wakeup_writer.send(b"\0")

    async def wait_for_events(self) -> None:
        """Return once a socket is ready or `wake` has been called. It yields to other tasks in either case."""
        if self._is_woken:
            await trio.lowlevel.checkpoint()
        else:
            self._is_waiting = True
            try:
                await trio.lowlevel.wait_readable(self._selector.fileno())
            finally:
                self._is_waiting = False
        self._is_woken = False

    def dispatch_events(self) -> None:
        """Call the callback of each ready descriptor."""
        for key, events in self._selector.select(0):
            # An earlier callback may have unregistered this descriptor.
            on_ready = self._callbacks.get(key.fd)
            if on_ready:
                on_ready(events)

    def close(self) -> None:
        self._selector.close()
        self._wakeup_reader.close()
        self._wakeup_writer.close()
