"""Connects to one address of a node and authenticates. It blocks, so a connection runs it in a thread of its own."""

import socket
import ssl
import threading
import time
from contextlib import ExitStack
from typing import Final, NamedTuple

import msgspec

from qmgr.api.remote import MAX_HANDSHAKE_FRAME, PROTOCOL_HEADER, Authenticate, Authenticated
from qmgr.api.request import NO_REPLY, ReplyFrame
from qmgr.client.node_url import NodeAddress
from qmgr.client.tls_session import TlsSession
from qmgr.errors import ConfigError, NodeNotRunning, QmgrError, get_error_classes
from qmgr.platform.keepalive import enable_keepalive
from qmgr.platform.polling import SEND_FLAGS
from qmgr_channels import framing

_READ_SIZE: Final = 16 << 10
_TLS_RECORD_PREFIXES: Final = (b"\x15\x03", b"\x16\x03")
_PLAIN_HINT: Final = "If the node uses TLS, write qmgrs://"
_TLS_HINT: Final = "If the node does not use TLS, as on loopback or with `insecure`, write qmgr://"


class AuthenticatedSocket(NamedTuple):
    """A non-blocking socket on which the node `node` has accepted the token."""

    socket: socket.socket
    tls: TlsSession | None
    #: It holds any part of a frame that arrived after the node's reply.
    frame_reader: framing.FrameReader
    node: str


def dial_address(
    address: NodeAddress,
    tls_context: ssl.SSLContext | None,
    request: Authenticate,
    timeout: float,
    cancelled: threading.Event | None = None,
) -> AuthenticatedSocket:
    """Connect to `address` and send `request`, within `timeout` seconds. It is not sent once `cancelled` is set.

    Raises the node's error if it rejects `request`, `ConfigError` if its certificate cannot be verified, and
    `NodeNotRunning` for any other failure. The text of each starts with the address.
    """
    deadline = time.monotonic() + timeout
    try:
        with ExitStack() as cleanup:
            new_socket = cleanup.enter_context(socket.create_connection((address.host, address.port), timeout))
            new_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            enable_keepalive(new_socket.setsockopt)
            tls = TlsSession(tls_context, address.host) if tls_context else None
            result = _Handshake(new_socket, tls, deadline).authenticate(request, cancelled)
            new_socket.setblocking(False)
            cleanup.pop_all()
            return result
    except QmgrError as error:
        raise type(error)(f"{address}: {error}") from None
    except ssl.SSLCertVerificationError as error:
        raise ConfigError(
            f"{address}: Its certificate is not trusted ({error.verify_message.rstrip('.')}). `ca_file` must be the "
            f"network's ca.crt, and the certificate must name the host: qmgr tls issue NODE --host {address.host}"
        ) from None
    except ssl.SSLError as error:
        reason = (getattr(error, "reason", None) or "error").lower().replace("_", " ")
        raise NodeNotRunning(f"{address}: TLS failed ({reason}). {_TLS_HINT}") from None
    except TimeoutError:
        raise NodeNotRunning(f"{address}: No reply within {timeout:.3g}s.") from None
    except (OSError, ValueError) as error:
        raise NodeNotRunning(f"{address}: {getattr(error, 'strerror', None) or error}.") from None


class _Handshake:
    def __init__(self, connected_socket: socket.socket, tls: TlsSession | None, deadline: float) -> None:
        self._socket = connected_socket
        self._tls = tls
        self._deadline = deadline

    def authenticate(self, request: Authenticate, cancelled: threading.Event | None) -> AuthenticatedSocket:
        tls = self._tls
        data = PROTOCOL_HEADER + framing.encode_frame((NO_REPLY + 1, type(request).__name__, request))
        if tls:
            self._send_data(tls.advance_handshake(b""))
            while not tls.is_established:
                self._send_data(tls.advance_handshake(self._receive_data()))
        # A late request would close the connection that the client has opened to another address of the same process.
        if cancelled and cancelled.is_set():
            raise NodeNotRunning("The attempt was cancelled.")
        self._send_data(tls.encrypt(data) if tls else data)
        frame_reader = framing.FrameReader(MAX_HANDSHAKE_FRAME)
        try:
            reply = self._read_reply(frame_reader)
            if reply.error is not None:
                raise get_error_classes().get(reply.error, QmgrError)(msgspec.msgpack.decode(reply.result, type=str))
            node = msgspec.msgpack.decode(reply.result, type=Authenticated).node
        except (framing.ProtocolError, msgspec.DecodeError):
            raise NodeNotRunning("Its reply is not from a qmgr node. Is this the node's `client_listen`?") from None
        return AuthenticatedSocket(self._socket, tls, frame_reader, node)

    def _read_reply(self, frame_reader: framing.FrameReader) -> ReplyFrame:
        decoder = msgspec.msgpack.Decoder(ReplyFrame)
        while True:
            data = self._receive_data()
            if self._tls:
                data = self._tls.decrypt(data)
            elif data.startswith(_TLS_RECORD_PREFIXES):
                raise NodeNotRunning("The node uses TLS. Write qmgrs://")
            for reply in [framing.decode(decoder, frame) for frame in frame_reader.feed(data)]:
                if reply.number != NO_REPLY:
                    return reply

    def _send_data(self, data: bytes) -> None:
        self._set_timeout()
        self._socket.sendall(data, SEND_FLAGS)

    def _receive_data(self) -> bytes:
        self._set_timeout()
        try:
            data = self._socket.recv(_READ_SIZE)
        except ConnectionResetError:
            data = b""
        if not data:
            hint = _TLS_HINT if self._tls else _PLAIN_HINT
            raise NodeNotRunning(f"It closed the connection during the handshake. {hint}")
        return data

    def _set_timeout(self) -> None:
        remaining_seconds = self._deadline - time.monotonic()
        if remaining_seconds <= 0:
            raise TimeoutError
        self._socket.settimeout(remaining_seconds)
