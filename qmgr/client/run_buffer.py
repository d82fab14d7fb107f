"""A prefetch buffer that passes the messages of each ordering key to the application one at a time.

The messages with one key in the reply to one get form a *run*, and all but the first are *successors*. A successor is
exposed only once its predecessor is acknowledged, and only while its lease is certainly valid. Any other verdict
releases the rest of the run. The node delivers no further message with that key until the whole run has been settled.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Final

from qmgr.api.limits import MAX_GET_COUNT
from qmgr.client.connection import Connection
from qmgr.client.message import Message
from qmgr.client.prefetch import BUFFER_TIMEOUT, RENEWAL_FRACTION, PrefetchBuffer

#: Seconds for which a check that the node is still connected remains valid. A restart takes far longer.
CONNECTION_CHECK_INTERVAL: Final = 0.01
#: The states of a successor. A parked one was blocked when it reached the front of `messages`, and was removed from it.
_READY, _BLOCKED, _PARKED = range(3)


class RunBuffer(PrefetchBuffer):
    """Any thread may call it. `on_unparked` is called, with the connection's lock, when `messages` gains a message."""

    def __init__(self, connection: Connection, lease: float, on_unparked: Callable[[], None] | None = None) -> None:
        super().__init__(connection, lease)
        self._on_unparked = on_unparked
        #: The successors that are not yet exposed, oldest first. Unless it is empty, only `pop_message` may pop.
        self.successor_states: dict[Message, int] = {}
        #: For each message that is not yet settled: the next message of its run.
        self._successors: dict[Message, Message] = {}
        #: The value for `Get.max_successors`. It shrinks when successors are released, and grows when they are used.
        self.max_successors = MAX_GET_COUNT
        self._exposed_count = 0
        self._run_generation = connection.generation
        self._next_check_at = 0.0

    def add_messages(self, messages: list[Message], requested_at: float) -> None:
        """Append the reply to a get that was sent at the monotonic time `requested_at`. Set `generation` first."""
        # The leases began no earlier than the request. The reply may have been read long after they began.
        deadline = min(time.monotonic() + BUFFER_TIMEOUT, requested_at + self._lease * RENEWAL_FRACTION)
        last_messages: dict[str, Message] = {}
        with self._connection.lock:
            if self._run_generation != self.generation:
                self.release_successors()
                self._run_generation = self.generation
            for message in messages:
                keys = message.received.segment.keys
                if keys and (key := keys[message.index]) is not None:
                    if key in last_messages:
                        self._successors[last_messages[key]] = message
                        self.successor_states[message] = _BLOCKED
                        message.received.run_deadline = deadline
                    last_messages[key] = message
            self.messages += messages

    def pop_message(self) -> Message | None:
        """Remove and return the first message that the application may see now, or return None if there is none."""
        with self._connection.lock:
            states = self.successor_states
            while self.messages:
                message = self.messages[0]
                state = states.get(message)
                if state is None:
                    return self.messages.popleft()
                if state == _BLOCKED:
                    states[self.messages.popleft()] = _PARKED
                elif self._is_lease_valid(message):
                    del states[message]
                    self._exposed_count += 1
                    if self.max_successors < MAX_GET_COUNT:
                        self.max_successors += 1
                    return self.messages.popleft()
                else:
                    self.release_successors()
            return None

    def advance_run(self, message: Message) -> None:
        """Unblock the successor of `message`, whose ack has been queued for sending or confirmed."""
        with self._connection.lock:
            successor = self._successors.pop(message, None)
            if successor is None:
                return
            is_parked = self.successor_states[successor] == _PARKED
            self.successor_states[successor] = _READY
            if is_parked:
                self.messages.appendleft(successor)
                if self._on_unparked:
                    self._on_unparked()

    def end_run(self, message: Message) -> None:
        """Release the messages that follow `message` in its run."""
        with self._connection.lock:
            successors = []
            while message in self._successors:
                message = self._successors.pop(message)
                successors.append(message)
            self._release_successors(successors)

    def release_successors(self) -> None:
        """Release the rest of every run."""
        with self._connection.lock:
            self._successors.clear()
            self._release_successors(list(self.successor_states))

    def release_overdue_successors(self) -> None:
        """Release the rest of every run if a successor can no longer be exposed. Call it periodically."""
        with self._connection.lock:
            oldest_successor = next(iter(self.successor_states), None)
            if oldest_successor is not None and not self._is_lease_valid(oldest_successor):
                self.release_successors()

    def release_messages(self) -> None:
        """Return all buffered messages to their queues without waiting, the parked ones too."""
        with self._connection.lock:
            self.release_successors()
            super().release_messages()

    def _is_lease_valid(self, successor: Message) -> bool:
        now, connection = time.monotonic(), self._connection
        if now >= successor.received.run_deadline or self._run_generation != connection.generation:
            return False
        if now >= self._next_check_at:
            # `generation` changes only when a thread reads the socket, which none does without a pending request.
            if not connection.is_connected():
                return False
            self._next_check_at = now + CONNECTION_CHECK_INTERVAL
        return True

    def _release_successors(self, successors: list[Message]) -> None:
        if not successors:
            return
        # `messages` changes first, since a consumer pops from it without the lock once `successor_states` is empty.
        released_messages = set(successors)
        self.messages = deque(message for message in self.messages if message not in released_messages)
        for successor in successors:
            del self.successor_states[successor]
        self.max_successors, self._exposed_count = min(max(self._exposed_count // 2, 1), MAX_GET_COUNT), 0
        # After a fork, the leases of an earlier generation are still the parent's.
        if self._run_generation == self._connection.generation:
            self._send_release(successors)
