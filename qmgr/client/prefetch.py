"""The buffer of prefetched messages, and the renewal and release of leases. `consume` and the worker both use it."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Final

from qmgr.api.messaging import Extend, Settle, Verdict
from qmgr.client.connection import Connection
from qmgr.client.message import Message, build_settlements
from qmgr.client.prepared import PreparedRequest

#: A consumer prefetches about as many messages as it processes in this many seconds, so a slow one holds few.
PREFETCH_SECONDS: Final = 0.1
#: A get requests at most this many times as many messages as the previous one.
MAX_GROWTH_FACTOR: Final = 8
#: A message that has waited this many seconds for a worker's runner, or for its predecessor in a run, is released.
BUFFER_TIMEOUT: Final = 0.3
#: A lease is renewed after this fraction of its duration.
RENEWAL_FRACTION: Final = 0.25


class PrefetchBuffer:
    """Messages that are leased on `connection` for `lease` seconds, and that the application has not yet seen."""

    def __init__(self, connection: Connection, lease: float) -> None:
        self._connection = connection
        self._lease = lease
        self._renewing_queues: set[str] = set()
        #: Consumers append to it and pop from it directly, which avoids a call for each message.
        self.messages: deque[Message] = deque()
        #: The connection generation on which the messages were leased.
        self.generation = connection.generation
        #: The monotonic times at which the leases are due for renewal, and at which they expire.
        self.renew_at = self.expires_at = 0.0

    def schedule_renewal(self, leased_at: float) -> None:
        """Record that the leases began, or were renewed, at the monotonic time `leased_at`."""
        self.renew_at = leased_at + self._lease * RENEWAL_FRACTION
        self.expires_at = leased_at + self._lease

    def renew_leases(self, messages: Iterable[Message]) -> None:
        """Renew the leases of `messages` without waiting, with at most one request in flight for each queue."""
        self.schedule_renewal(time.monotonic())
        leases_by_queue: dict[str, list[int]] = {}
        for decoded_delivery in {message.received for message in messages}:
            leases_by_queue.setdefault(decoded_delivery.delivery.queue, []).append(decoded_delivery.delivery.lease)
        for queue, leases in leases_by_queue.items():
            if queue not in self._renewing_queues:
                self._send_renewal(queue, leases)

    def release_messages(self) -> None:
        """Return the buffered messages to their queues without waiting. This does not count as a delivery attempt."""
        unseen_messages, self.messages = self.messages, deque()
        if unseen_messages:
            self._send_release(unseen_messages)

    def _send_release(self, messages: Iterable[Message]) -> None:
        self._connection.submit_with_callback(PreparedRequest(Settle(build_settlements(messages, Verdict.RELEASE))))

    def _send_renewal(self, queue: str, leases: list[int]) -> None:
        self._renewing_queues.add(queue)
        # `LeaseLost` is ignored: a settlement is still accepted unless another consumer has the message.
        self._connection.submit_with_callback(
            PreparedRequest(Extend(queue, leases, self._lease)), lambda reply: self._renewing_queues.discard(queue)
        )
