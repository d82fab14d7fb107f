"""The client's side of TLS, with no I/O, so that a connection reads and writes its socket as it does without TLS."""

import ssl
from contextlib import suppress
from pathlib import Path
from typing import Final

from qmgr.errors import ConfigError

_MAX_RECORD_SIZE: Final = 16 << 10
#: OpenSSL's output buffer keeps its peak size, so data is encrypted in chunks.
_MAX_CHUNK_SIZE: Final = 256 << 10


def create_client_context(ca_file: str | Path | None) -> ssl.SSLContext:
    """Return a context that trusts the CAs in `ca_file`, or the system's if that is None. Raises `ConfigError`."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise ConfigError(f"Invalid ca_file={ca_file}: it contains no PEM certificate.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read ca_file={ca_file}: {error.strerror}.") from None
    # As between nodes, the file may hold only the intermediate CA that issues node certificates.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


class TlsSession:
    """One connection's TLS state. The node's certificate must be valid for `host`."""

    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._input_buffer = ssl.MemoryBIO()
        self._output_buffer = ssl.MemoryBIO()
        self._session = context.wrap_bio(self._input_buffer, self._output_buffer, server_hostname=host)
        self.is_established = False

    def advance_handshake(self, data: bytes) -> bytes:
        """Process the received `data`, and return the bytes to send. Raises `ssl.SSLError`."""
        self._input_buffer.write(data)
        with suppress(ssl.SSLWantReadError):
            self._session.do_handshake()
            self.is_established = True
        return self._output_buffer.read()

    def encrypt(self, data: bytes | bytearray) -> bytes:
        """Return the records for `data`. Raises `ssl.SSLError`."""
        remaining_data, records = memoryview(data), []
        while remaining_data:
            remaining_data = remaining_data[self._session.write(remaining_data[:_MAX_CHUNK_SIZE]) :]
            records.append(self._output_buffer.read())
        return b"".join(records)

    def decrypt(self, data: bytes) -> bytes:
        """Return the plaintext of the records that `data` completes. Raises `ssl.SSLError`."""
        self._input_buffer.write(data)
        parts = []
        with suppress(ssl.SSLWantReadError):
            while self._input_buffer.pending and (part := self._session.read(_MAX_RECORD_SIZE)):
                parts.append(part)
        return b"".join(parts)
