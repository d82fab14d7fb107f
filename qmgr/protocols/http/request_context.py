"""The state of one HTTP request, as its handler uses it."""

import tempfile
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO, TypeVar

import msgspec
import trio

from qmgr.api.request import Request
from qmgr.broker.context import HandlerContext
from qmgr.broker.core import Broker
from qmgr.broker.upload_tracker import PendingUpload
from qmgr.client.operations import Operations
from qmgr.errors import BadRequest, TooLarge
from qmgr.protocols.http import limits
from qmgr.protocols.http.connection import Connection
from qmgr.protocols.http.scheduler import RequestScheduler
from qmgr.protocols.http.token_quotas import TokenQuotas
from qmgr.server import authorization
from qmgr.server.authentication import Identity
from qmgr.server.runtime import Runtime

T = TypeVar("T")


@dataclass(slots=True)
class RequestContext:
    """Gives a handler the request's headers, body and identity, and a client of the broker."""

    runtime: Runtime
    connection: Connection
    #: The request's headers, by lower-case name.
    headers: dict[bytes, bytes]
    #: Unwound once the response has been sent.
    cleanup: ExitStack
    quotas: TokenQuotas
    scheduler: RequestScheduler
    #: None if the endpoint requires no token.
    optional_identity: Identity | None = None
    #: Sends a request to another node, if the client named one.
    forwarder: Callable[[Request[Any]], Awaitable[Any]] | None = None
    _has_large_body_permit: bool = False
    _buffered_bytes: int = 0

    @property
    def broker(self) -> Broker:
        return self.runtime.broker

    @property
    def handler_context(self) -> HandlerContext:
        return self.runtime.broker.context

    @property
    def identity(self) -> Identity:
        """The authenticated client. Only an endpoint that requires a token may read it."""
        assert self.optional_identity, "an endpoint that requires no token has no identity"
        return self.optional_identity

    @property
    def client(self) -> Operations:
        """A client on the token's session. Raises `Unauthorized` if the token was revoked while the body arrived."""
        self.identity.require_unrevoked()
        return self.runtime.driver.create_client(self.identity.session)

    async def call(self, request: Request[T]) -> T:
        """Send `request` to the broker, or to the node that the client named, and return the reply."""
        self.identity.require_unrevoked()
        if self.forwarder:
            authorization.require_forwarding(self.identity)
        result: T = await (self.forwarder or self.client.call)(request)
        return result

    def get_header(self, name: str) -> str | None:
        """Return the header `name`, or None if it is absent. Raise `BadRequest` if it is not UTF-8."""
        value = self.headers.get(name.lower().encode())
        try:
            return None if value is None else value.decode()
        except UnicodeError:
            raise BadRequest(f"The header {name} is not UTF-8.") from None

    async def read_body(self, max_size: int = limits.MAX_JSON_BYTES) -> bytes:
        """Read the whole body into memory. Raise `TooLarge` if it exceeds `max_size` bytes."""
        chunks: list[bytes] = []
        size = 0
        self._check_content_length(max_size)
        while chunk := await self.connection.read_chunk():
            chunks.append(chunk)
            size = _check_body_size(size + len(chunk), max_size)
            self._charge_buffer(size)
            if size > limits.LARGE_BODY_THRESHOLD:
                await self.acquire_large_body_permit()
        await self.scheduler.acquire_time_slice()
        return b"".join(chunks)

    async def read_message_body(self) -> bytes | BinaryIO:
        """Read a body of up to `max_message_size`. Above `LARGE_BODY_THRESHOLD`, return it as a temporary file."""
        max_size = self.broker.queues.config.max_message_size
        buffer = bytearray()
        self._check_content_length(max_size)
        while len(buffer) <= limits.LARGE_BODY_THRESHOLD and (chunk := await self.connection.read_chunk()):
            buffer += chunk
            self._charge_buffer(_check_body_size(len(buffer), max_size))
        body = bytes(buffer) if len(buffer) <= limits.LARGE_BODY_THRESHOLD else await self._spool_body(buffer, max_size)
        await self.scheduler.acquire_time_slice()
        return body

    async def _spool_body(self, buffer: bytearray, max_size: int) -> BinaryIO:
        """Write `buffer` and the rest of the body to a file, reserving capacity in the store until it is complete."""
        file = await self.create_spool_file()
        tracker = self.broker.uploads
        upload = PendingUpload(tracker, self.identity.session.principal, self.connection.abort)
        # The upload's timer is new, and the broker computes its next deadline only when it runs.
        self.runtime.driver.wake()
        spooled_bytes = 0
        is_complete = False

        def reserve_buffer() -> None:
            nonlocal spooled_bytes
            tracker.require_capacity(upload.client, len(buffer))
            upload.adjust_size(len(buffer))
            tracker.capacity.reserve_bytes(len(buffer))
            spooled_bytes += len(buffer)

        try:
            while buffer:
                await self.runtime.driver.call_when_ready(reserve_buffer)
                await trio.to_thread.run_sync(file.write, buffer)
                buffer.clear()
                while len(buffer) <= limits.LARGE_BODY_THRESHOLD and not is_complete:
                    chunk = await self.connection.read_chunk()
                    is_complete = not chunk
                    buffer += chunk
                    _check_body_size(spooled_bytes + len(buffer), max_size)
                    upload.record_progress(len(chunk))
        finally:
            tracker.capacity.release_bytes(spooled_bytes)
            upload.close()
        file.seek(0)
        return file

    async def create_spool_file(self) -> BinaryIO:
        """Return an unlinked file that lasts for the request. It is in the data directory, since /tmp may be tmpfs."""
        await self.acquire_large_body_permit()
        return self.cleanup.enter_context(tempfile.TemporaryFile(dir=self.broker.queues.config.data))

    async def acquire_large_body_permit(self) -> None:
        """Wait for a permit to transfer a large body, unless the request already holds one."""
        if not self._has_large_body_permit:
            await self.quotas.acquire_large_body_permit(self.identity, self.cleanup)
            self._has_large_body_permit = True

    def _charge_buffer(self, size_bytes: int) -> None:
        """Raise this request's charge for memory to `size_bytes`, or raise `QuotaExceeded`."""
        quota = self.quotas.buffered_bytes
        self.quotas.acquire(quota, self.identity, size_bytes - self._buffered_bytes)
        if not self._buffered_bytes:
            self.cleanup.callback(lambda: quota.release(self.identity.session.principal, self._buffered_bytes))
        self._buffered_bytes = size_bytes

    def _check_content_length(self, max_size: int) -> None:
        _check_body_size(int(self.headers.get(b"content-length", 0)), max_size)


def decode_json(data: bytes, value_type: type[T], description: str) -> T:
    """Decode `data` as `value_type`, or raise `BadRequest` with a message that starts with `description`."""
    try:
        result: T = _get_decoder(value_type).decode(data.removeprefix(BOM_UTF8))  # type: ignore[arg-type]
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadRequest(f"{description} is not valid: {str(error)[:300]}.") from None
    except RecursionError:
        raise BadRequest(f"{description} is nested too deeply.") from None
    return result


@cache
def _get_decoder(value_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(value_type)


def _check_body_size(size: int, max_size: int) -> int:
    if size > max_size:
        raise TooLarge(f"The request's body has {size:,} bytes or more, and this endpoint's limit is {max_size:,}.")
    return size
