"""The virtual clock, its event queue, and the trace of past events."""

import heapq
from itertools import count
from random import Random


class Violation(AssertionError):
    """A guarantee of the product was violated."""


class Scheduler:
    """Runs callbacks in virtual time. All randomness in a simulation comes from `random`, so a seed replays exactly."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.now = 0.0
        self.trace = []
        self._events = []
        self._sequence = count()

    def call_at(self, scheduled_at, action, *arguments):
        """Schedule `action(*arguments)` for the virtual time `scheduled_at`, or for now if that has passed."""
        heapq.heappush(self._events, (max(scheduled_at, self.now), next(self._sequence), action, arguments))

    def call_later(self, delay, action, *arguments):
        """Schedule `action(*arguments)` to run in `delay` seconds."""
        self.call_at(self.now + delay, action, *arguments)

    def run_for(self, seconds):
        """Advance the clock by `seconds`, and run each callback that becomes due."""
        end_time, events = self.now + seconds, self._events
        while events and events[0][0] <= end_time:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = end_time

    def log_event(self, *words):
        """Append an event to the trace. `words` are formatted only by `format_trace`."""
        self.trace.append((self.now, words))

    def format_trace(self):
        """Return one line for each event in the trace."""
        return [f"{scheduled_at:10.4f}  {' '.join(map(str, words))}" for scheduled_at, words in self.trace]

    def draw_boolean(self, probability):
        """Return True with the given `probability`."""
        return self.random.random() < probability
