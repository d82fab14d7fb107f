"""One client's HTTP/1.1 connection. h11 parses the requests, and this module enforces the limits on time and size.

An ASGI server would take more CPU time than a put does, and would hide when a client stalls or continues to send.
Responses bypass h11's state machine: each has a known length, so it is a cached header block and the body.
"""

import math
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import formatdate
from functools import lru_cache
from http.client import responses
from typing import Final, TypeVar

import h11
import trio

from qmgr.errors import BadRequest, TooLarge
from qmgr.protocols.http import limits
from qmgr.protocols.http.response import Response, build_problem_response
from qmgr.server.authentication import Identity

T = TypeVar("T")
_CHUNK_SIZE: Final = 64 << 10
_MAX_EMPTY_LINE_BYTES: Final = 256


class ClientDisconnected(Exception):
    """The client closed the connection before it received its response."""


class Connection:
    """Reads requests from `stream` and writes responses to it. A timeout cancels `scope`.

    `transport` is the TCP stream below `stream`, or the same object if there is no TLS.
    """

    def __init__(
        self,
        stream: trio.abc.Stream,
        transport: trio.SocketStream,
        scope: trio.CancelScope,
        on_authenticated: Callable[[Identity], None],
    ) -> None:
        self._stream = stream
        self._transport = transport
        self._scope = scope
        self._h11 = _create_parser()
        #: The router calls it when a request has presented a valid token that is within its quota.
        self.on_authenticated = on_authenticated
        self._request: h11.Request | None = None
        self._remaining_stall_time = limits.STALL_TIMEOUT

    async def read_request(self) -> h11.Request | None:
        """Return the next request's line and headers, or None if the client has closed the connection."""
        pipelined_data = b""
        if self._request:
            pipelined_data = self._h11.trailing_data[0]
            self._h11 = _create_parser()
            self._scope.relative_deadline = limits.IDLE_TIMEOUT
        self._request = None
        self._remaining_stall_time = limits.STALL_TIMEOUT
        data = await self._skip_empty_lines(pipelined_data)
        size = 0 if pipelined_data.strip(b"\r\n") else len(data)
        self._h11.receive_data(data)
        while (event := self._h11.next_event()) is h11.NEED_DATA:
            self._scope.deadline = min(self._scope.deadline, trio.current_time() + limits.HEADER_TIMEOUT)
            size += await self._receive_data(limits.MAX_HEADER_BYTES - size)
        self._scope.deadline = math.inf
        if not isinstance(event, h11.Request):
            return None
        self._request = event
        return event

    async def read_chunk(self) -> bytes:
        """Return the next chunk of the request's body, or empty bytes at its end."""
        if self._h11.they_are_waiting_for_100_continue:
            await self._write_data(self._h11.send(h11.InformationalResponse(status_code=100, headers=[])))
        while self._h11.their_state is h11.SEND_BODY:
            event = self._h11.next_event()
            if isinstance(event, h11.Data) and event.data:
                return bytes(event.data)
            if event is h11.NEED_DATA:
                start_time = self._start_stall_timer()
                self._stop_stall_timer(start_time, await self._receive_data(_CHUNK_SIZE))
        return b""

    async def run_while_connected(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `operation`. If the client disconnects first, cancel it and raise `ClientDisconnected`.

        The request's body must have been read.
        """
        results: list[T] = []
        failure: Exception = ClientDisconnected()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_for_disconnect, nursery.cancel_scope)
            try:
                results.append(await operation())
            except Exception as error:
                failure = error
            nursery.cancel_scope.cancel()
        if not results:
            raise failure
        return results[0]

    def abort(self) -> None:
        """Close the connection without a response."""
        self._scope.cancel()

    @property
    def is_disconnected(self) -> bool:
        return self._h11.trailing_data[1]

    async def send_response(self, response: Response, *, is_last: bool = False) -> bool:
        """Send `response`, and return whether the connection can be reused. `is_last` forces it to close."""
        if self._h11.their_state is h11.SEND_BODY:
            with suppress(h11.RemoteProtocolError):
                while self._h11.their_state is h11.SEND_BODY and self._h11.next_event() is not h11.NEED_DATA:
                    pass
        state = self._h11.their_state
        if state is h11.MIGHT_SWITCH_PROTOCOL and self._request:  # type: ignore[attr-defined]
            # Java's client offers an upgrade with each request. Any ordinary response declines it.
            state = h11.MUST_CLOSE if _is_close_requested(self._request) else h11.DONE
        is_last = is_last or state is not h11.DONE
        await self._write_response(response, is_last)
        if state not in (h11.DONE, h11.MUST_CLOSE):
            await self._drain_input()
        return not is_last

    async def send_protocol_error(self, error: h11.RemoteProtocolError) -> None:
        """Send the error response for a request that h11 could not parse, as the connection's last response."""
        if error.error_status_hint == 431:
            response = build_problem_response(
                TooLarge(f"The request's headers exceed the limit of {limits.MAX_HEADER_BYTES:,} bytes."), 431
            )
        else:
            response = build_problem_response(BadRequest(f"The request is not valid HTTP/1.1 ({str(error)[:100]})."))
        await self.send_response(response, is_last=True)

    async def _write_response(self, response: Response, is_last: bool) -> None:
        body = response.body
        size = len(body) if isinstance(body, bytes) else body.seek(0, os.SEEK_END)
        head = _encode_head(
            response.status, response.content_type, size, tuple(response.headers), int(time.time()), is_last
        )
        if self._request and self._request.method == b"HEAD":
            await self._write_data(head)
        elif isinstance(body, bytes):
            # Many clients may share one body, so it is copied only a chunk at a time.
            await self._write_data(head + body[:_CHUNK_SIZE])
            for offset in range(_CHUNK_SIZE, len(body), _CHUNK_SIZE):
                await self._write_data(body[offset : offset + _CHUNK_SIZE])
        else:
            await self._write_data(head)
            body.seek(0)
            while chunk := await trio.to_thread.run_sync(body.read, 1 << 20):
                await self._write_data(chunk)

    async def _skip_empty_lines(self, data: bytes) -> bytes:
        """Return the first bytes of the next request, from `data` on, or empty bytes if the client has closed.

        RFC 9112 has a server ignore empty lines before a request, since some clients end a body with one.
        """
        skipped_bytes = 0
        while not (request_data := data.lstrip(b"\r\n")):
            skipped_bytes += len(data)
            if skipped_bytes > _MAX_EMPTY_LINE_BYTES:
                raise h11.RemoteProtocolError(f"more than {_MAX_EMPTY_LINE_BYTES} bytes of empty lines")
            if not (data := bytes(await self._stream.receive_some(limits.MAX_HEADER_BYTES))):
                break
        return request_data

    async def _receive_data(self, max_bytes: int) -> int:
        data = bytes(await self._stream.receive_some(max_bytes))
        self._h11.receive_data(data)
        return len(data)

    async def _write_data(self, data: bytes) -> None:
        for offset in range(0, len(data), _CHUNK_SIZE):
            # The kernel reports free buffer space only in large steps, so writes have a timeout but no minimum rate.
            self._scope.relative_deadline = limits.STALL_TIMEOUT
            await self._stream.send_all(data[offset : offset + _CHUNK_SIZE])
        self._scope.deadline = math.inf

    def _start_stall_timer(self) -> float:
        now = trio.current_time()
        self._scope.deadline = now + self._remaining_stall_time
        return now

    def _stop_stall_timer(self, start_time: float, size: int) -> None:
        self._scope.deadline = math.inf
        time_credit = size / limits.MIN_BYTES_PER_SECOND - (trio.current_time() - start_time)
        self._remaining_stall_time = min(self._remaining_stall_time + time_credit, limits.STALL_TIMEOUT)

    async def _watch_for_disconnect(self, wait_scope: trio.CancelScope) -> None:
        with suppress(trio.BrokenResourceError):
            while await self._receive_data(limits.MAX_HEADER_BYTES):
                if len(self._h11.trailing_data[0]) >= limits.MAX_HEADER_BYTES:
                    return
        self._h11.receive_data(b"")
        wait_scope.cancel()

    async def _drain_input(self) -> None:
        self._scope.relative_deadline = limits.LINGER_TIMEOUT
        await self._transport.send_eof()
        while await self._transport.receive_some(_CHUNK_SIZE):
            pass


def _create_parser() -> h11.Connection:
    """Return a parser for one request."""
    return h11.Connection(h11.SERVER, max_incomplete_event_size=limits.MAX_HEADER_BYTES - 1)


def _is_close_requested(request: h11.Request) -> bool:
    connection_values = (value for name, value in request.headers if name == b"connection")
    return request.http_version < b"1.1" or any(b"close" in value.lower() for value in connection_values)


@lru_cache(maxsize=16)
def _encode_head(
    status: int, content_type: str, size: int, extra_headers: tuple[tuple[str, str], ...], unix_time: int, is_last: bool
) -> bytes:
    """Encode the status line and headers. It is cached because h11's validation is slow, and puts get equal headers."""
    headers = [("Date", _format_date(unix_time)), ("Cache-Control", "no-store"), *extra_headers]
    if status != 204:
        headers += ("Content-Type", content_type), ("Content-Length", str(size)), ("X-Content-Type-Options", "nosniff")
    if is_last:
        headers.append(("Connection", "close"))
    validated_headers = h11.Response(status_code=status, headers=headers).headers.raw_items()
    lines = [f"HTTP/1.1 {status} {responses[status]}".encode(), *(b"%s: %s" % header for header in validated_headers)]
    return b"\r\n".join(lines) + b"\r\n\r\n"


@lru_cache(maxsize=1)
def _format_date(unix_time: int) -> str:
    return formatdate(unix_time, usegmt=True)
