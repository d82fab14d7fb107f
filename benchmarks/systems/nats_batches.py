"""JetStream's two batch publishing protocols, which nats-py lacks. Both are faster than per-message confirmation."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice

from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from benchmarks.errors import BenchmarkError

SUBJECT = "out"

Outgoing = tuple[str, bytes, dict[str, str] | None]
"""A message's subject, body and headers."""


class Confirmations:
    """Counts the messages that the server's replies confirm."""

    def __init__(self, inbox: str) -> None:
        self.inbox = inbox
        self.count = 0
        self._error: object = None
        self._reply_event = asyncio.Event()

    async def handle_reply(self, reply: Msg) -> None:
        """Update `count`, or record an error, from one server reply."""
        match json.loads(reply.data or b"{}"):
            case {"error": error}:
                self._error = error
            case {"type": "ack", "seq": number} | {"batch": "fast", "count": number}:
                self.count = number
            case {"count": number}:
                self.count += number
            case other:
                self._error = other or "no responders"
        self._reply_event.set()

    async def wait_for_count(self, number: int) -> None:
        """Wait until `number` messages are confirmed. Raises `BenchmarkError` if the server rejected one."""
        while self.count < number:
            if self._error:
                raise BenchmarkError(f"NATS rejected a message: {self._error}")
            self._reply_event.clear()
            await self._reply_event.wait()


Publisher = Callable[[Connection, Iterator[Outgoing], int, Confirmations], Awaitable[None]]


async def publish_atomic_batches(
    connection: Connection, messages: Iterator[Outgoing], window: int, confirmations: Confirmations
) -> None:
    """Publish `messages` in atomic batches, the only mode in which one sync covers several messages."""
    sent_count = 0
    while batch := list(islice(messages, window // 4)):
        sent_count += len(batch)
        await confirmations.wait_for_count(sent_count - window)
        for number, (subject, body, message_headers) in enumerate(batch, 1):
            headers = {"Nats-Batch-Id": str(sent_count), "Nats-Batch-Sequence": str(number)}
            if message_headers:
                headers |= message_headers
            if number < len(batch):
                await connection.publish(subject, body, headers=headers)
            else:
                headers["Nats-Batch-Commit"] = "1"
                await connection.publish(subject, body, reply=f"{confirmations.inbox}.batch", headers=headers)
    await confirmations.wait_for_count(sent_count)


async def publish_fast_ingest(
    connection: Connection, messages: Iterator[Outgoing], window: int, confirmations: Confirmations
) -> None:
    """Publish `messages` with cumulative confirmations. The reply subject ends in a number and an operation."""
    start, append, end = 0, 1, 3
    prefix = f"{confirmations.inbox}.fast.{window // 4}.fail"
    sent_count = 0
    for sent_count, (subject, body, headers) in enumerate(messages, 1):
        if sent_count - confirmations.count > window:
            await confirmations.wait_for_count(sent_count - window)
        await connection.publish(
            subject, body, reply=f"{prefix}.{sent_count}.{append if sent_count > 1 else start}.$FI", headers=headers
        )
    await connection.publish(SUBJECT, reply=f"{prefix}.{sent_count + 1}.{end}.$FI")
    await confirmations.wait_for_count(sent_count)
