"""A connected socket, with or without TLS, as the broker's transport."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from selectors import EVENT_READ, EVENT_WRITE
from typing import Final, Protocol

import trio

from qmgr.server.input_queue import InputQueue
from qmgr.server.poller import Poller
from qmgr.tls.errors import describe_tls_error
from qmgr.tls.stream import TlsStream
from qmgr_channels.input_scheduler import InputBacklog

READ_SIZE: Final = 2 << 20
#: A peer that does not read its replies is not read from, once this many bytes are queued for it.
MAX_BACKLOG: Final = 32 << 20
#: A connection is not read while this many of its bytes wait for the broker.
MAX_DEFERRED_PER_CONNECTION: Final = 8 << 20
#: The memory that a deferred read takes in addition to its data, in bytes.
_DEFERRED_READ_OVERHEAD: Final = 512
#: Seconds for which a closing connection may still send its close frame.
CLOSE_TIMEOUT: Final = 2.0
_MAX_VECTORS: Final = 512


class Endpoint(Protocol):
    """The protocol state machine that a transport feeds."""

    #: The input that it has received and not yet handled.
    input_backlog: InputBacklog

    def receive_data(self, data: bytes) -> None: ...

    def handle_disconnect(self, reason: str) -> None: ...


class SocketTransport:
    """A socket that the poller reads. `run` owns it, and closes it when it returns or is cancelled."""

    def __init__(self, socket: trio.SocketStream, tls: TlsStream | None = None) -> None:
        self._socket = socket
        self._descriptor = socket.socket.fileno()
        self._tls = tls
        self._unsent_buffers: deque[bytes | bytearray | memoryview] = deque()
        self._unsent_bytes = 0
        self._is_closing = False
        self._cancel_scope = trio.CancelScope()
        self._poller: Poller | None = None
        self._events = EVENT_READ
        self._deferred_bytes = 0
        self._is_reading_paused = False
        #: The limit and the callback of `call_when_writable`.
        self._writable_waiter: tuple[int, Callable[[], object]] | None = None

    @property
    def unsent_bytes(self) -> int:
        """The size of the queued frames that the socket has not taken yet."""
        return self._unsent_bytes

    def call_when_writable(self, max_unsent_bytes: int, callback: Callable[[], object]) -> None:
        """Call `callback` once, when `unsent_bytes` next falls to `max_unsent_bytes`. It replaces an earlier one."""
        self._writable_waiter = max_unsent_bytes, callback

    def send(self, frames: list[bytearray]) -> None:
        """Queue `frames`, and write as much as the socket takes without blocking."""
        buffers = self._tls.encrypt(frames) if self._tls else frames
        self._unsent_buffers += buffers
        self._unsent_bytes += sum(map(len, buffers))
        if not self._events & EVENT_WRITE:
            self._flush()

    def close(self) -> None:
        """Close the connection once the queued frames are written, or after `CLOSE_TIMEOUT`."""
        if not self._is_closing:
            self._is_closing = True
            self._cancel_scope.deadline = trio.current_time() + CLOSE_TIMEOUT
            self._flush()

    def has_deferred_input(self) -> bool:
        """Return whether input has arrived that the endpoint has not been given yet."""
        return self._deferred_bytes > 0 or self._is_reading_paused

    async def run(self, endpoint: Endpoint, poller: Poller, input_queue: InputQueue) -> None:
        """Feed `endpoint` through `input_queue` until the connection ends."""
        self._endpoint, self._poller, self._input_queue = endpoint, poller, input_queue
        poller.register(self._descriptor, self._on_ready)
        try:
            with self._cancel_scope:
                self._flush()
                if self._tls:
                    # The first frames may have come with the handshake.
                    self._deliver_input(b"")
                    poller.wake()
                await trio.sleep_forever()
            self._end_connection("the connection was closed")
        finally:
            self._unregister()
            # It is in a reference cycle with its endpoint, and hundreds of those may await the garbage collector.
            self._tls = None
            self._unsent_buffers.clear()
            await trio.aclose_forcefully(self._socket)

    def _on_ready(self, events: int) -> None:
        if events & EVENT_WRITE:
            self._flush()
        if events & EVENT_READ:
            if self._deferred_bytes >= MAX_DEFERRED_PER_CONNECTION or self._input_queue.is_full:
                self._set_reading_paused(True)
                self._input_queue.defer(partial(self._set_reading_paused, False))
                return
            if self._endpoint.input_backlog.is_backlogged:
                self._set_reading_paused(True)
                self._endpoint.input_backlog.call_when_drained(partial(self._set_reading_paused, False))
                return
            try:
                data = os.read(self._descriptor, READ_SIZE)
            except BlockingIOError:
                return
            except OSError as error:
                self._end_connection(f"the connection failed ({error.strerror})")
                return
            if data:
                self._deliver_input(data)
            else:
                self._end_connection("the peer closed the connection")

    def _deliver_input(self, data: bytes) -> None:
        plaintext, failure = self._tls.decrypt(data) if self._tls else (data, None)
        if plaintext and self._input_queue.is_open:
            self._endpoint.receive_data(plaintext)
        elif plaintext:
            size = len(plaintext) + _DEFERRED_READ_OVERHEAD
            self._deferred_bytes += size
            self._input_queue.defer(partial(self._deliver_deferred_input, plaintext, size), size)
        if failure:
            self._end_connection(describe_tls_error(failure))

    def _deliver_deferred_input(self, data: bytes, size: int) -> None:
        self._deferred_bytes -= size
        self._endpoint.receive_data(data)

    def _set_reading_paused(self, is_paused: bool) -> None:
        self._is_reading_paused = is_paused
        if self._poller:
            self._update_events(self._poller)

    def _flush(self) -> None:
        if self._poller is None:
            return
        try:
            self._write_available()
            if self._is_closing and not self._unsent_buffers:
                # Closing with input unread would reset the connection, and the close frame could be lost with it.
                self._socket.socket.shutdown(trio.socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            # The next read reports the disconnect, and may still receive the peer's close frame.
            self._unsent_buffers.clear()
            self._unsent_bytes = 0
        self._update_events(self._poller)
        if self._writable_waiter and self._unsent_bytes <= self._writable_waiter[0]:
            (_, callback), self._writable_waiter = self._writable_waiter, None
            self._input_queue.defer(callback)
            self._poller.wake()

    def _update_events(self, poller: Poller) -> None:
        is_reading = self._unsent_bytes <= MAX_BACKLOG and not self._is_reading_paused
        events = (EVENT_READ if is_reading else 0) | (EVENT_WRITE if self._unsent_buffers else 0)
        if events != self._events:
            self._events = events
            poller.set_events(self._descriptor, events)

    def _write_available(self) -> None:
        unsent_buffers = self._unsent_buffers
        written_bytes = os.writev(self._descriptor, list(islice(unsent_buffers, _MAX_VECTORS))) if unsent_buffers else 0
        self._unsent_bytes -= written_bytes
        while written_bytes:
            if written_bytes < len(unsent_buffers[0]):
                unsent_buffers[0] = memoryview(unsent_buffers[0])[written_bytes:]
                return
            written_bytes -= len(unsent_buffers.popleft())

    def _end_connection(self, reason: str) -> None:
        poller = self._poller
        if poller:
            self._unregister()
            report_disconnect = partial(self._report_disconnect, reason)
            self._input_queue.submit(partial(self._endpoint.input_backlog.call_when_drained, report_disconnect))
            poller.wake()

    def _report_disconnect(self, reason: str) -> None:
        self._cancel_scope.cancel()
        self._endpoint.handle_disconnect(reason)

    def _unregister(self) -> None:
        """Stop using the descriptor, whose number may be reused for another socket."""
        if self._poller:
            self._poller.unregister(self._descriptor)
            self._poller = None
