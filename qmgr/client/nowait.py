"""The puts that do not wait for their reply, shared by the blocking and the async client."""

from abc import ABC, abstractmethod
from typing import Final, Generic, Unpack

from qmgr.api.fields import Fields
from qmgr.client.accumulator import MessageAccumulator, P
from qmgr.client.prepared import Body, BodyTooLarge
from qmgr.client.targets import Duration, Options, Recipient, TargetTuple, normalize_recipients

#: The limit, in bytes, on the unconfirmed puts that are kept in memory.
MAX_UNCONFIRMED: Final = 64 << 20


class NowaitPuts(ABC, Generic[P]):
    """Adds `put_nowait` and `publish_nowait` to a client. They return a `P`."""

    accumulator: MessageAccumulator
    _pending_type: type[P]

    @abstractmethod
    def _limit_unconfirmed(self) -> None:
        """Block or raise if necessary. It is called when `unconfirmed_bytes` exceeds `MAX_UNCONFIRMED`."""

    @abstractmethod
    def _put_oversized(self, target_options: TargetTuple, expiry: Duration | None, body: Body, fields: Fields) -> P:
        """Put a body that exceeds the last reported `max_message_size`, unless the node's current limit forbids it."""

    def put_nowait(self, queue: str, body: Body, **options: Unpack[Options]) -> P:
        """As `put`, but batch the message with others and return without waiting.

        The message is durable only once `Pending.result` or `flush` has returned.
        """
        accumulator = self.accumulator
        if accumulator.unconfirmed_bytes > MAX_UNCONFIRMED:
            self._limit_unconfirmed()
        priority, expiry = (options.pop("priority", None), options.pop("expiry", None)) if options else (None, None)
        target_options = (queue, None, None, (), priority, None)
        try:
            return accumulator.add_message(target_options, expiry, body, options, self._pending_type)
        except BodyTooLarge:
            pass
        return self._put_oversized(target_options, expiry, body, options)

    def publish_nowait(
        self, message_class: str, body: Body, *, source: str, recipient: Recipient = None, **options: Unpack[Options]
    ) -> P:
        """As `publish`, but batch the message with others and return without waiting, like `put_nowait`."""
        accumulator = self.accumulator
        if accumulator.unconfirmed_bytes > MAX_UNCONFIRMED:
            self._limit_unconfirmed()
        priority, expiry = (options.pop("priority", None), options.pop("expiry", None)) if options else (None, None)
        names = () if recipient is None else normalize_recipients(recipient)
        target_options = (None, message_class, source, names, priority, None)
        try:
            return accumulator.add_message(target_options, expiry, body, options, self._pending_type)
        except BodyTooLarge:
            pass
        return self._put_oversized(target_options, expiry, body, options)
