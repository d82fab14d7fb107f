"""The connection to a node: it numbers requests, reconnects, and resends those that have no reply.

Any thread may submit a request. A thread that waits for a reply reads the socket itself if no other thread does, which
saves a thread switch, and so does a task whose request is the only one. A background thread reads while only requests
that no thread waits for are in flight.
"""

import itertools
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any, Final, Protocol

import msgspec

from qmgr.api.limits import MAX_REQUEST
from qmgr.api.messaging import Hello, Transaction
from qmgr.api.remote import STALLED
from qmgr.api.request import CANCEL, NO_REPLY, ReplyFrame, Request, get_reply_type
from qmgr.client.future import Future
from qmgr.client.prepared import PreparedRequest
from qmgr.errors import (
    BadRequest,
    DedupeConflict,
    NodeNotRunning,
    OutcomeUnknown,
    QmgrError,
    TooLarge,
    get_error_classes,
)
from qmgr.platform.forking import register_for_fork
from qmgr.platform.polling import SEND_FLAGS, is_peer_closed, poll_descriptors
from qmgr_channels import framing

RECONNECT_INTERVAL: Final = 0.05
#: The size of a read that follows a short one. glibc maps and unmaps a larger buffer with three system calls.
MIN_READ_SIZE: Final = 64 << 10
MAX_READ_SIZE: Final = 1 << 20
MAX_REPLY_SIZE: Final = 1 << 31
_REPLY_FRAME_DECODER: Final = msgspec.msgpack.Decoder(ReplyFrame)


@cache
def _get_reply_decoder(request_type: type[Request[Any]]) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(get_reply_type(request_type))


def _encode_frame(number: int, request: Request[Any]) -> bytearray:
    name = type(request).__name__
    try:
        frame = framing.encode_frame((number, name, request))
    except (TypeError, ValueError, OverflowError) as error:
        raise BadRequest(f"The {name} request is not valid: {error}.") from None
    if len(frame) > MAX_REQUEST:
        raise TooLarge(f"The {name} request has {len(frame):,} bytes, and the limit is {MAX_REQUEST:,}. Split it.")
    return frame


class Cipher(Protocol):
    """Encrypts a socket's data. Both methods raise `OSError` once the session has failed."""

    def encrypt(self, data: bytearray) -> bytes: ...

    def decrypt(self, data: bytes) -> bytes: ...


class _PendingCall:
    """A request that has no reply yet."""

    __slots__ = ("frame", "future", "is_sent", "prepared")

    def __init__(self, prepared: PreparedRequest, frame: bytearray, future: Future) -> None:
        self.prepared = prepared
        self.frame = frame
        self.future = future
        self.is_sent = False


class Connection(ABC):
    """A connection to `node`. Its pending requests fail once the node has not responded for `timeout` seconds.

    A subclass defines how to connect: `LocalConnection` and `RemoteConnection`.
    """

    def __init__(self, node: str, timeout: float) -> None:
        self.node = node
        self._timeout = timeout
        #: The number of connections that were lost. A lease ends with the connection on which it was taken.
        self.generation = 0
        #: Each `Feature` that the node lacks, as it last reported.
        self.missing_features = 0
        self._socket: socket.socket | None = None
        self._closed = False
        self._startup_deadline: float | None = None
        self._initialize_state()
        register_for_fork(self)

    def _initialize_state(self) -> None:
        #: Guards all attributes. The callbacks of futures run with it held.
        self.lock = threading.RLock()
        self._read_lock = threading.Lock()
        self._is_reading_in_background = False
        #: A thread waits on this lock until the background reader releases it, and then owns `_read_lock`.
        self._handover_lock: threading.Lock | None = None
        #: The socket that an event loop watches. It stays open until `end_watch`, so that its number is not reused.
        self._watched_socket: socket.socket | None = None
        self._read_size = MIN_READ_SIZE
        self._request_numbers = itertools.count(NO_REPLY + 1)
        self._calls: dict[int, _PendingCall] = {}
        self._send_queue: deque[Iterator[bytearray]] = deque()
        self._unsent_data: memoryview | None = None
        self._frame_reader = framing.FrameReader(MAX_REPLY_SIZE)
        self._tls: Cipher | None = None
        #: When the last input arrived, and when a request was last submitted while no other was pending.
        self._last_input_at = self._busy_since = time.monotonic()
        self._last_activity_at = self._last_ping_at = self._reconnect_at = self._busy_since
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        #: An item wakes the background reader. An interrupt in `threading.Event.set` could leave its lock held.
        self._reader_wakeups: SimpleQueue[None] = SimpleQueue()
        self._reader_thread: threading.Thread | None = None

    def open(self, startup_timeout: float) -> Future:
        """Connect, send `Hello`, and return its future. The node has `startup_timeout` seconds to start.

        With a `startup_timeout` of zero, a node that is not running causes `NodeNotRunning` without a retry.
        """
        with self.lock:
            if self._socket is None and startup_timeout:
                self._startup_deadline = time.monotonic() + startup_timeout
            return self.submit_request(PreparedRequest(Hello()), awaited=True)

    def submit_request(
        self, prepared: PreparedRequest, future: Future | None = None, *, awaited: bool = False
    ) -> Future:
        """Send a request without blocking, and return its future. `awaited` means that `wait_for_reply` follows.

        Raises `BadRequest` if the connection is closed or the request cannot be encoded, and `TooLarge` if the request
        exceeds `MAX_REQUEST`.
        """
        with self.lock:
            if self._closed:
                raise BadRequest("The client is closed.")
            if self.missing_features and any(put.features & self.missing_features for put in prepared.puts):
                raise BadRequest(
                    f"The release on node {self.node} would ignore delay, deliver_at and properties, so the batch with "
                    f"such a message was not stored. Upgrade {self.node}."
                )
            future = future or Future()
            future.request_number = next(self._request_numbers)
            call = _PendingCall(prepared, _encode_frame(future.request_number, prepared.request), future)
            if not self._calls:
                self._last_activity_at = self._busy_since = time.monotonic()
            try:
                self._calls[future.request_number] = call
                self._enqueue_frames(self._iter_frames(call))
            except BaseException:
                # The node may have the request, so it is repeated only if that is safe.
                call.is_sent = True
                self._abort_sending()
                raise
            if not awaited:
                self.start_background_reader()
        return future

    def submit_with_callback(
        self,
        prepared: PreparedRequest,
        on_reply: Callable[[Any], object] | None = None,
        future: Future | None = None,
        *,
        awaited: bool = False,
    ) -> Future:
        """As `submit_request`, but it raises nothing: `on_reply`, if given, is called with the reply or any error."""
        future = future or Future()
        if on_reply:
            future.add_callback(on_reply)
        try:
            self.submit_request(prepared, future, awaited=awaited)
        except QmgrError as error:
            future.set_outcome(error)
        return future

    def cancel_request(self, future: Future) -> None:
        """Make the node end the wait of the get that `future` belongs to. The node still replies."""
        with self.lock:
            call = self._calls.get(future.request_number)
            if call:
                call.prepared = PreparedRequest(msgspec.structs.replace(call.prepared.request, wait=0.0))
                call.frame = _encode_frame(future.request_number, call.prepared.request)
                try:
                    self._enqueue_frames(iter([framing.encode_frame((future.request_number, CANCEL, None))]))
                except BaseException:
                    self._abort_sending()
                    raise
                self.start_background_reader()

    def is_connected(self) -> bool:
        """Return whether the socket is open at both ends. It neither blocks nor reads."""
        with self.lock:
            return self._socket is not None and not is_peer_closed(self._socket)

    def list_pending_requests(self) -> list[tuple[Request[Any], Future]]:
        """Return the requests that have no reply yet, each with its future."""
        with self.lock:
            return [(call.prepared.request, call.future) for call in self._calls.values()]

    def wait_for_reply(self, future: Future) -> None:
        """Block until `future` is done."""
        if not future.done and (self._read_lock.acquire(blocking=False) or self._take_over_reading(future)):
            try:
                while not future.done:
                    self._poll_socket()
            finally:
                self._read_lock.release()
                if self._calls:
                    self.start_background_reader()
        future.wait_blocking()

    def begin_watch(self, future: Future) -> tuple[int, float] | None:
        """Let an event loop wait for the reply of `future` in place of the background reader.

        Returns the descriptor to watch for reading and the longest wait in seconds, after which the caller must call
        `end_watch`. Returns None unless that request is completely sent, and is the only one in flight.
        """
        with self.lock:
            is_only_call = len(self._calls) == 1 and future.request_number in self._calls
            if (
                not is_only_call
                or not self._socket
                or self._unsent_data
                or self._watched_socket
                or self._read_lock.locked()
            ):
                return None
            self._watched_socket = self._socket
            return self._socket.fileno(), self._get_check_interval()

    def end_watch(self) -> None:
        """Read the replies that have arrived, and leave any requests that remain to the background reader."""
        with self.lock:
            watched_socket, self._watched_socket = self._watched_socket, None
            try:
                if watched_socket and watched_socket is self._socket:
                    self._read_replies(watched_socket)
                elif watched_socket:
                    watched_socket.close()
            except BaseException:
                self._close_socket()
                raise
            finally:
                if not self._reader_wakeups.empty() or self._read_lock.locked():
                    # The background reader may be waiting for a reply or a disconnection that was read here.
                    self._wake_poller()
                if self._calls:
                    self.start_background_reader()

    def start_background_reader(self) -> None:
        """Make the background thread read replies until no request is pending."""
        if self._reader_wakeups.empty():
            self._reader_wakeups.put(None)
        if self._reader_thread is None:
            with self.lock:
                if self._reader_thread is None:
                    self._reader_thread = threading.Thread(target=self._run_background_reader, name="qmgr", daemon=True)
                    self._reader_thread.start()

    def close(self) -> None:
        """Close the socket, and fail all pending requests."""
        with self.lock:
            if self._closed:
                return
            self._closed = True
            self._fail_all_calls("The client was closed before the node replied")
            self._reader_wakeups.put(None)
            self._wake_poller()
        with self._read_lock:
            self._wakeup_reader.close()
            self._wakeup_writer.close()

    def _run_background_reader(self) -> None:
        while not self._closed:
            self._reader_wakeups.get()
            self._read_lock.acquire()
            self._is_reading_in_background = True
            try:
                while self._calls:
                    self._poll_socket()
                    if self._handover_lock:
                        break
            finally:
                with self.lock:
                    self._is_reading_in_background = False
                    handover_lock, self._handover_lock = self._handover_lock, None
                    (handover_lock or self._read_lock).release()

    def _take_over_reading(self, future: Future) -> bool:
        """Wait until the background reader has polled once more, and take `_read_lock` from it.

        Otherwise, one ack would make that thread read every later delivery. Returns False at once if another thread
        has the lock or is next.
        """
        handover_lock = threading.Lock()
        handover_lock.acquire()
        with self.lock:
            if future.done or not self._is_reading_in_background or self._handover_lock:
                return self._read_lock.acquire(blocking=False)
            self._handover_lock = handover_lock
        try:
            return handover_lock.acquire()
        except BaseException:
            with self.lock:
                if self._handover_lock is handover_lock:
                    self._handover_lock = None
                else:
                    self._read_lock.release()
                    self.start_background_reader()
            raise

    def _poll_socket(self) -> None:
        """Wait for the socket once, then read and write. Only the holder of `_read_lock` calls this."""
        with self.lock:
            if not self._calls:
                return
            timeout = self._check_liveness()
            if self._socket is None and self._calls:
                if time.monotonic() >= self._reconnect_at:
                    self._begin_connect()
                if self._socket is None:
                    timeout = RECONNECT_INTERVAL
            polled_socket = self._socket
            wakeup_descriptor = self._wakeup_reader.fileno()
            socket_descriptor = polled_socket.fileno() if polled_socket else None
            write_descriptor = socket_descriptor if self._unsent_data else None
        descriptors = (wakeup_descriptor,) if socket_descriptor is None else (socket_descriptor, wakeup_descriptor)
        readable_descriptors = poll_descriptors(descriptors, write_descriptor, timeout)
        with self.lock:
            try:
                if polled_socket and polled_socket is self._socket:
                    if socket_descriptor in readable_descriptors:
                        self._read_replies(polled_socket)
                    self._write_frames()
                if wakeup_descriptor in readable_descriptors:
                    self._wakeup_reader.recv(4096)
            except BaseException:
                # An interrupt may have left a frame partly read or written.
                self._close_socket()
                raise

    def _check_liveness(self) -> float:
        """Ping an idle node, or fail all calls after the timeout. Return the seconds until the next check.

        A request may wait for longer than the timeout, provided that the node replies to pings.
        """
        now = time.monotonic()
        if self._startup_deadline is not None:
            self._last_activity_at = now
            if now >= self._startup_deadline:
                self._fail_all_calls(f"Node {self.node} did not start within the time given by `wait`")
        elif now - self._last_activity_at >= self._timeout:
            self._fail_all_calls(f"Node {self.node} has not replied for {self._timeout:g}s")
        if self._calls and self._socket:
            self._ping_if_idle(now)
        return self._get_check_interval() if self._calls else 0.0

    def _ping_if_idle(self, now: float) -> None:
        if now - max(self._last_activity_at, self._last_ping_at) >= self._get_ping_interval():
            self._last_ping_at = now
            self._send_ping()

    def _send_ping(self) -> None:
        self._enqueue_frames(iter([_encode_frame(next(self._request_numbers), Hello())]))

    def _get_ping_interval(self) -> float:
        return self._timeout / 3

    def _get_check_interval(self) -> float:
        return min(self._get_ping_interval() / 2, 60.0)

    @abstractmethod
    def _begin_connect(self) -> None:
        """Try to connect without blocking: set `_reconnect_at`, and on success call `_attach_socket`, now or later."""

    def _describe_connect_errors(self) -> str:
        """Return why the latest attempts to connect have failed, as sentences that each follow a space."""
        return ""

    def _attach_socket(self, new_socket: socket.socket) -> None:
        """Use the connected, non-blocking `new_socket`, and send every pending request on it."""
        self._socket, self._startup_deadline = new_socket, None
        self._send_queue = deque(self._iter_frames(call) for call in self._calls.values())
        self._write_frames()

    def _iter_frames(self, call: _PendingCall) -> Iterator[bytearray]:
        # If a file cannot be read, the node finds the content incomplete and rejects the put.
        with suppress(OSError, ValueError):
            for upload in call.prepared.iter_uploads() if call.prepared.puts else ():
                yield _encode_frame(NO_REPLY, upload)
        yield call.frame
        call.is_sent = True

    def _enqueue_frames(self, frames: Iterator[bytearray]) -> None:
        if self._socket:
            self._send_queue.append(frames)
            was_blocked = self._unsent_data is not None
            self._write_frames()
            if self._unsent_data is not None and not was_blocked:
                self._wake_poller()

    def _abort_sending(self) -> None:
        """Reconnect after an interrupt, which may have dropped a frame or lost the count of its sent bytes."""
        self._close_socket()
        self._wake_poller()
        self.start_background_reader()

    def _write_frames(self) -> None:
        while self._socket and (self._unsent_data or self._send_queue):
            if self._unsent_data is None:
                frame = next(self._send_queue[0], None)
                if frame is None:
                    self._send_queue.popleft()
                    continue
                self._unsent_data = memoryview(self._tls.encrypt(frame) if self._tls else frame)
            try:
                sent_bytes = self._socket.send(self._unsent_data, SEND_FLAGS)
            except OSError:
                # The send buffer is full, or the connection is broken. A later read detects that, after any replies.
                return
            if sent_bytes < len(self._unsent_data):
                self._last_activity_at = time.monotonic()
            self._unsent_data = self._unsent_data[sent_bytes:] or None

    def _read_replies(self, polled_socket: socket.socket) -> None:
        try:
            data = polled_socket.recv(self._read_size)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._close_socket()
            return
        self._last_input_at = time.monotonic()
        self._read_size = MIN_READ_SIZE if len(data) < MIN_READ_SIZE else MAX_READ_SIZE
        try:
            frames = self._frame_reader.feed(self._tls.decrypt(data) if self._tls else data)
            replies = [_REPLY_FRAME_DECODER.decode(frame) for frame in frames]
        except (OSError, framing.ProtocolError, msgspec.DecodeError):
            # The data was damaged in transit, so the requests are resent on a new connection.
            self._close_socket()
            return
        if not replies or any(reply.error != STALLED for reply in replies):
            self._last_activity_at = self._last_input_at
        for reply in replies:
            call = self._calls.pop(reply.number, None)
            if call:
                call.future.set_outcome(self._decode_reply(call, reply))

    def _decode_reply(self, call: _PendingCall, reply: ReplyFrame) -> object:
        if reply.error is not None:
            error = get_error_classes().get(reply.error, QmgrError)(msgspec.msgpack.decode(reply.result, type=str))
            if isinstance(error, DedupeConflict):
                error.original_id = reply.original_id
            return error
        try:
            return _get_reply_decoder(type(call.prepared.request)).decode(reply.result)
        except msgspec.DecodeError as error:
            return QmgrError(
                f"The reply of node {self.node} cannot be decoded ({error}). Check that their versions match."
            )

    def _close_socket(self) -> None:
        if self._socket:
            if self._socket is self._watched_socket:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
            else:
                self._socket.close()
            self._socket, self._unsent_data, self._frame_reader = None, None, framing.FrameReader(MAX_REPLY_SIZE)
            self._send_queue.clear()
            self.generation += 1
        for number, call in list(self._calls.items()):
            if call.is_sent and not call.prepared.request.resend:
                self._fail_call(number, f"Node {self.node} disconnected before it replied")

    def _fail_all_calls(self, cause: str, rejection_type: type[QmgrError] | None = None) -> None:
        """`rejection_type` is the error of a failed attempt to connect. A put that was never sent then raises it."""
        self._close_socket()
        for number in list(self._calls):
            self._fail_call(number, cause, rejection_type)

    def _fail_call(self, number: int, cause: str, rejection_type: type[QmgrError] | None = None) -> None:
        call = self._calls.pop(number, None)
        if call is None:
            return
        prepared, details = call.prepared, self._describe_connect_errors()
        is_transaction = isinstance(prepared.request, Transaction)
        if (prepared.puts or is_transaction) and (call.is_sent or not rejection_type):
            doubt = "transaction may or may not be applied" if is_transaction else "put may or may not be stored"
            text = f"{cause}, so the {doubt}. Passing this error to `resend` is safe.{details}"
            call.future.set_outcome(OutcomeUnknown(text, prepared.get_message_ids(), [prepared]))
        elif call.is_sent and not prepared.request.resend:
            call.future.set_outcome(
                OutcomeUnknown(f"{cause}, so the request may have been executed, wholly or in part.{details}")
            )
        else:
            call.future.set_outcome((rejection_type or NodeNotRunning)(f"{cause}.{details}"))

    def _wake_poller(self) -> None:
        """Wake the thread that polls, because the events that it must wait for have changed."""
        with suppress(OSError):
            self._wakeup_writer.send(b"!")

    def reset_after_fork(self) -> None:
        """Leave the socket and the pending requests to the parent. The child connects at its first request."""
        if self._closed:
            return
        for inherited_socket in filter(
            None, (self._socket, self._watched_socket, self._wakeup_reader, self._wakeup_writer)
        ):
            inherited_socket.close()
        self._socket = None
        self.generation += 1
        self._initialize_state()
