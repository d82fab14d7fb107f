"""TLS over a trio socket.

`trio.SSLStream` is unsuitable. It discards the alert when a handshake fails, so the rejected side sees only a closed
connection. It also returns one 16 KiB record for each read, with a scheduler round trip for each.
"""

import operator
import ssl
import sys
from contextlib import suppress
from typing import Final

import trio

from qmgr.tls.errors import CLOSED_DURING_HANDSHAKE, TlsHandshakeError, describe_tls_error

MAX_RECORD_SIZE: Final = 16 * 1024
# Each of OpenSSL's buffers keeps its peak size until the connection ends, so data is passed in chunks.
MAX_CHUNK_SIZE: Final = 256 * 1024
ALERT_TIMEOUT: Final = 2.0


class TlsStream(trio.abc.Stream):
    """A TLS stream that owns its socket. One task may send while another receives.

    Cancelling a receive loses no data. After a cancelled send, every later send fails. The end of the connection reads
    as b"" with or without TLS's close_notify alert, and that alert is never sent, because frames have length prefixes.
    """

    def __init__(self, transport: trio.SocketStream, context: ssl.SSLContext) -> None:
        self.transport = transport
        self._input_buffer = ssl.MemoryBIO()
        self._output_buffer = ssl.MemoryBIO()
        server_side = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self.session = context.wrap_bio(self._input_buffer, self._output_buffer, server_side=server_side)
        self._failure: ssl.SSLError | None = None
        self._is_sending = False
        self._is_send_incomplete = False
        self._is_closed = False

    async def handshake(self) -> None:
        """Perform the handshake, or close the socket and raise `TlsHandshakeError`. The caller sets the timeout."""
        try:
            await self._exchange_handshake_records()
        except BaseException:
            await trio.aclose_forcefully(self)
            raise

    async def _exchange_handshake_records(self) -> None:
        try:
            while not advance_handshake(self.session):
                await self._send_ciphertext()
                if not await self._receive_ciphertext(MAX_RECORD_SIZE):
                    raise TlsHandshakeError(CLOSED_DURING_HANDSHAKE)
            await self._send_ciphertext()
        except trio.BrokenResourceError as error:
            raise TlsHandshakeError(CLOSED_DURING_HANDSHAKE) from error
        except ssl.SSLError as error:
            await self._send_alert()
            raise TlsHandshakeError(describe_tls_error(error)) from error

    async def _send_alert(self) -> None:
        if not self._output_buffer.pending:
            return
        with trio.move_on_after(ALERT_TIMEOUT), suppress(trio.BrokenResourceError):
            await self._send_ciphertext()
            await self.transport.send_eof()
            # Closing with data unread resets the connection, and the peer would see that instead of the alert.
            drain_budget = MAX_CHUNK_SIZE
            while drain_budget > 0 and (data := await self.transport.receive_some(MAX_RECORD_SIZE)):
                drain_budget -= len(data)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if self._is_sending:
            raise trio.BusyResourceError("another task is sending on this stream")
        self._check_usable()
        if self._is_send_incomplete:
            raise trio.BrokenResourceError("an earlier send was interrupted")
        if not data:
            await trio.lowlevel.checkpoint()
        self._is_sending = self._is_send_incomplete = True
        try:
            remaining_data = memoryview(data).cast("B")
            while remaining_data:
                self._check_usable()
                remaining_data = remaining_data[self.session.write(remaining_data[:MAX_CHUNK_SIZE]) :]
                await self._send_ciphertext()
            self._is_send_incomplete = False
        except ssl.SSLError as error:
            raise trio.BrokenResourceError from error
        finally:
            self._is_sending = False

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        limit = MAX_CHUNK_SIZE if max_bytes is None else operator.index(max_bytes)
        if limit < 1:
            raise ValueError("max_bytes must be at least 1")
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_usable()
        if data := self._read_plaintext(limit):
            await trio.lowlevel.cancel_shielded_checkpoint()
            return data
        while data is None:
            self._check_usable()
            if not await self._receive_ciphertext(MAX_CHUNK_SIZE):
                break
            data = self._read_plaintext(limit)
        return data or b""

    def encrypt(self, frames: list[bytearray]) -> list[bytes]:
        """Return the TLS records for `frames`. It is for a caller that does its own socket I/O after the handshake."""
        records = []
        # A failed session raises on write, and `decrypt` has already reported the failure.
        with suppress(ssl.SSLError):
            for frame in frames:
                remaining_data = memoryview(frame)
                while remaining_data:
                    remaining_data = remaining_data[self.session.write(remaining_data[:MAX_CHUNK_SIZE]) :]
                    records.append(self._output_buffer.read())
        return records

    def decrypt(self, data: bytes) -> tuple[bytes, ssl.SSLError | None]:
        """Return the plaintext of the records that `data` completes, and the session's error, if it has failed."""
        view, parts = memoryview(data), []
        for offset in range(0, len(view) or 1, MAX_CHUNK_SIZE):
            self._input_buffer.write(view[offset : offset + MAX_CHUNK_SIZE])
            parts += self._read_records(sys.maxsize)
        return b"".join(parts), self._failure

    def _read_plaintext(self, limit: int) -> bytes | None:
        """Return up to `limit` bytes from complete records, b"" after the peer's close_notify, or else None."""
        parts = self._read_records(limit)
        return b"".join(parts) if parts else None

    def _read_records(self, limit: int) -> list[bytes]:
        parts = []
        try:
            while limit and not self._failure and (self._input_buffer.pending or self.session.pending()):
                part = self.session.read(min(limit, MAX_RECORD_SIZE))
                parts.append(part)
                if not part:
                    break
                limit -= len(part)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            # The records before the invalid one are valid, so they are returned first.
            self._failure = error
        return parts

    async def wait_send_all_might_not_block(self) -> None:
        await self.transport.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        self._is_closed = True
        await self.transport.aclose()

    def _check_usable(self) -> None:
        if self._is_closed:
            raise trio.ClosedResourceError("this stream is closed")
        if self._failure:
            raise trio.BrokenResourceError(describe_tls_error(self._failure)) from self._failure

    async def _send_ciphertext(self) -> None:
        if self._output_buffer.pending:
            await self.transport.send_all(self._output_buffer.read())

    async def _receive_ciphertext(self, size: int) -> int:
        return self._input_buffer.write(await self.transport.receive_some(size))


def advance_handshake(session: ssl.SSLObject) -> bool:
    """Advance the handshake with the input that is buffered. Returns whether it is complete."""
    try:
        session.do_handshake()
    except ssl.SSLWantReadError:
        return False
    return True
