"""Leases and settles the messages of the inbox that a destination drains."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from qmgr.api.limits import DEFAULT_LEASE
from qmgr.api.messaging import Get, Verdict
from qmgr.client.message import Message
from qmgr.client.sync import Client
from qmgr.errors import LeaseLost

#: Seconds that a get waits for a message, after which the destination can report or stop.
POLL_TIMEOUT: Final = 0.2
#: A kill is far more likely than a poison message, and isolating a batch costs a transaction for each message.
UNSUSPECTED_ATTEMPTS: Final = 5


class Inbox:
    """Holds one batch of leased messages of the local queue `queue` at a time."""

    def __init__(self, client: Client, queue: str) -> None:
        self._client = client
        self._queue = queue
        self._unsettled_messages: dict[Message, None] = {}
        self._renew_at = 0.0

    def fetch_messages(
        self, max_count: int, *, stream: bool = False, lease: float = DEFAULT_LEASE, with_successors: bool = False
    ) -> list[Message]:
        """Release the unsettled messages, and lease up to `max_count`. Returns `[]` after `POLL_TIMEOUT`.

        No two of the messages have the same ordering key, unless `with_successors` is set. The caller must then write
        them in order. `stream` and `lease` are as for `Client.get`.
        """
        self.release_messages()
        request = Get(
            self._queue, max_count, POLL_TIMEOUT, lease, accepts_mixed=True, unsuspected_attempts=UNSUSPECTED_ATTEMPTS
        )
        request.max_successors = max_count if with_successors else 0
        messages = self._client.decode_deliveries(self._client.call(request), stream=stream)
        self._unsettled_messages = dict.fromkeys(messages)
        self._renew_at = time.monotonic() + DEFAULT_LEASE / 3
        return messages

    def is_unsettled(self, message: Message) -> bool:
        """Return whether `message` is of the current batch, and has been neither settled nor released."""
        return message in self._unsettled_messages

    def renew_leases(self) -> None:
        """Renew the leases of the unsettled messages if that is due. Call it often during a long write."""
        if time.monotonic() > self._renew_at:
            self.confirm_leases()

    def confirm_leases(self) -> bool:
        """Renew the leases now, and return whether they all still held. If not, another process may have a message."""
        self._renew_at = time.monotonic() + DEFAULT_LEASE / 3
        try:
            self._client.extend(list(self._unsettled_messages))
        except LeaseLost:
            return False
        return True

    def settle_messages(self, messages: Iterable[Message], verdict: Verdict, reason: str | None = None) -> bool:
        """Apply `verdict`, and wait for the node's sync. Returns False if a lease was lost, and its message with it."""
        messages = list(messages)
        for message in messages:
            self._unsettled_messages.pop(message, None)
        with suppress(LeaseLost):
            self._client.settle(messages, verdict, reason=reason)
            return True
        return False

    def release_messages(self) -> None:
        """Return the unsettled messages to the queue, without counting an attempt. Call it before the process ends."""
        self.settle_messages(self._unsettled_messages, Verdict.RELEASE)
