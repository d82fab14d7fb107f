"""Defers the broker's input while the broker waits for a commit, so that the event loop never has to."""

from collections import deque
from collections.abc import Callable
from typing import Final

#: Sockets are not read while this many bytes of input are deferred. It is enough to fill the next checkpoint.
MAX_DEFERRED_BYTES: Final = 16 << 20


class InputQueue:
    """Runs actions that use the broker, in the order of their submission."""

    def __init__(self, can_accept_input: Callable[[], bool]) -> None:
        self._can_accept_input = can_accept_input
        self._deferred_actions: deque[tuple[Callable[[], object], int]] = deque()
        self._deferred_bytes = 0

    @property
    def is_open(self) -> bool:
        """Whether an action may run now."""
        return not self._deferred_actions and self._can_accept_input()

    @property
    def is_full(self) -> bool:
        """Whether the deferred actions hold `MAX_DEFERRED_BYTES`."""
        return self._deferred_bytes >= MAX_DEFERRED_BYTES

    @property
    def has_runnable_action(self) -> bool:
        """Whether `run_deferred` would run an action."""
        return bool(self._deferred_actions) and self._can_accept_input()

    def defer(self, action: Callable[[], object], size_bytes: int = 0) -> None:
        """Queue `action` for `run_deferred`. It holds `size_bytes` of memory."""
        self._deferred_actions.append((action, size_bytes))
        self._deferred_bytes += size_bytes

    def submit(self, action: Callable[[], object]) -> None:
        """Call `action` now if the queue is open, and otherwise defer it."""
        if self.is_open:
            action()
        else:
            self.defer(action)

    def cancel(self, action: Callable[[], object]) -> bool:
        """Remove `action` if `submit` has deferred it and it has not run. Returns whether it was removed."""
        try:
            self._deferred_actions.remove((action, 0))
        except ValueError:
            return False
        return True

    def run_deferred(self) -> None:
        """Call the deferred actions for as long as the broker accepts input."""
        while self._deferred_actions and self._can_accept_input():
            action, size_bytes = self._deferred_actions.popleft()
            self._deferred_bytes -= size_bytes
            action()
