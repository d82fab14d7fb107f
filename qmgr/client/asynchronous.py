"""The client for trio and asyncio."""

from collections.abc import Generator
from pathlib import Path
from typing import Any, Final, Self

from qmgr.api.fields import Fields
from qmgr.api.limits import DEFAULT_LEASE
from qmgr.client.accumulator import PendingPut
from qmgr.client.connection import Connection
from qmgr.client.discovery import DEFAULT_TIMEOUT, create_connection
from qmgr.client.future import Future
from qmgr.client.message import Message
from qmgr.client.nowait import MAX_UNCONFIRMED, NowaitPuts
from qmgr.client.prepared import Body, validate_body
from qmgr.client.socket_client import SocketClient
from qmgr.client.subscription import DEFAULT_PREFETCH, Subscription
from qmgr.client.targets import Duration, TargetTuple, replace_expiry, to_seconds
from qmgr.client.transaction import AsyncTransaction
from qmgr.errors import QueueFull
from qmgr_channels.envelope import MAX_BODY

#: The async `put_nowait` cannot block, so it has a higher limit than the blocking client's, and then raises.
MAX_ASYNC_UNCONFIRMED: Final = 16 * MAX_UNCONFIRMED


async def _wait_for_reply(connection: Connection, future: Future) -> None:
    watch = connection.begin_watch(future)
    if watch:
        try:
            await future.wait_readable(*watch)
        finally:
            connection.end_watch()
    if not future.done:
        connection.start_background_reader()
        await future.wait_async()


class AsyncPending(PendingPut):
    """A put that the node may not have confirmed yet."""

    async def result(self) -> str:
        """Wait until the node has stored the message durably, and return its id. Raises the error if the put failed."""
        if not self.batch.future.done:
            await _wait_for_reply(self.batch.connection, self.batch.future)
        return self.batch.get_final_id(self.index)


class Consumer:
    """The async iterator that `consume` returns. Dropping it, as `break` does, releases the prefetched messages."""

    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self._buffered_messages = subscription.iter_buffered()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        while (message := next(self._buffered_messages, None)) is None:
            if not await self._subscription.fetch_messages():
                raise StopAsyncIteration
            self._buffered_messages = self._subscription.iter_buffered()
        return message

    def __del__(self) -> None:
        self._subscription.close()


class AsyncClient(SocketClient, NowaitPuts[AsyncPending]):
    """A client for trio or asyncio. Use it with `async with`, or await it and later `close` it.

    Cancelling a put does not undo it.
    """

    _pending_type = AsyncPending

    def __init__(self, connection: Connection, wait: float) -> None:
        super().__init__(connection)
        self._startup_timeout = wait

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if not hasattr(self, "accumulator"):
            await self.perform_handshake(self._startup_timeout)
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def wait_for_reply(self, future: Future) -> None:
        if not future.done:
            await _wait_for_reply(self.connection, future)

    async def wait_for_event(self, future: Future) -> None:
        await future.wait_async()

    def transaction(self) -> AsyncTransaction:
        """Begin a transaction, as `Client.transaction` does. Use it with `async with`."""
        return AsyncTransaction(self.send_request)

    def consume(
        self,
        queue: str,
        *,
        prefetch: int = DEFAULT_PREFETCH,
        lease: Duration = DEFAULT_LEASE,
        idle: Duration | None = None,
        selector: str | None = None,
    ) -> Consumer:
        """Iterate over the messages of `queue` as they arrive, prefetching at most `prefetch`.

        Settle each message within `lease`. The iteration ends when no message has arrived for `idle`, or never if that
        is None. Leaving the loop releases the prefetched messages. A message with an ordering key is yielded only after
        the previous one with that key has been settled. With `selector`, only matching messages are yielded.
        """
        return Consumer(self.create_subscription(queue, prefetch, lease, idle, selector))

    def _put_oversized(
        self, target_options: TargetTuple, expiry: Duration | None, body: Body, fields: Fields
    ) -> AsyncPending:
        # This call cannot wait for the current limit, so the node checks the size. A rejection fails only this batch.
        data = validate_body(body, MAX_BODY)
        self.accumulator.request_welcome()
        target_options = replace_expiry(target_options, expiry)
        return AsyncPending(self.accumulator.send_unbatched(target_options, data, fields, awaited=False), 0)

    def _limit_unconfirmed(self) -> None:
        if self.accumulator.unconfirmed_bytes > MAX_ASYNC_UNCONFIRMED:
            raise QueueFull(
                f"More than {MAX_ASYNC_UNCONFIRMED >> 20:,} MiB of puts are unconfirmed. Await `flush` first."
            )


def connect_async(
    config: str | Path | None = None,
    node: str | None = None,
    *,
    token: str | None = None,
    ca_file: str | Path | None = None,
    timeout: Duration = DEFAULT_TIMEOUT,
    wait: Duration = 0,
) -> AsyncClient:
    """Return a client for trio or asyncio. The parameters are those of `connect`.

    It connects when it is awaited, or entered with `async with`.
    """
    return AsyncClient(create_connection(config, node, timeout, token, ca_file), to_seconds(wait))
