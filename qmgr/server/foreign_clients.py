"""Recognizes the clients of other protocols that connect to the channel port by mistake."""

import re
from typing import Final, NamedTuple

#: The bytes of a connection that `identify_foreign_client` needs. A TLS ClientHello fits.
PEEK_SIZE: Final = 4096
_HTTP_METHOD: Final = re.compile(rb"(GET|HEAD|POST|PUT|DELETE|OPTIONS|PATCH|CONNECT|PRI) ")
_TLS_HANDSHAKE_PREFIX: Final = b"\x16\x03"
#: The entry for HTTP/1.1 in a ClientHello's list of application protocols.
_HTTP_ALPN_ENTRY: Final = b"\x08http/1.1"
_HTTP_REASON: Final = (
    "It sent an HTTP request to the channel port, `listen`. Use the node's `http` address, which has /healthz, "
    "or a health check that only connects."
)
_HTTP_RESPONSE: Final = (
    f"HTTP/1.1 400 Bad Request\r\nContent-Type: text/plain\r\nContent-Length: {len(_HTTP_REASON) + 1}\r\n"
    f"Connection: close\r\n\r\n{_HTTP_REASON}\n"
).encode()


class ForeignClient(NamedTuple):
    """Why a client is rejected, and what it is sent before the connection closes."""

    reason: str
    response: bytes = b""


def identify_foreign_client(first_bytes: bytes) -> ForeignClient | None:
    """Return the rejection of a connection that starts with `first_bytes`, or None if it may be from a node."""
    if _HTTP_METHOD.match(first_bytes):
        return ForeignClient(_HTTP_REASON, _HTTP_RESPONSE)
    if first_bytes.startswith(_TLS_HANDSHAKE_PREFIX) and _HTTP_ALPN_ENTRY in first_bytes:
        return ForeignClient(_HTTP_REASON)
    if first_bytes.startswith(b"AMQP"):
        return ForeignClient("It is an AMQP client, and this is the channel port, `listen`. Use `client_listen`.")
    if first_bytes.startswith((b"PROXY ", b"\r\n\r\n\0\r\nQUIT\n")):
        return ForeignClient("It sent a PROXY protocol header. Turn that off in the load balancer.")
    # A bind starts with a zero byte, and TLS with a control character.
    if first_bytes[:1].isalpha():
        return ForeignClient("It uses another protocol than qmgr's channels. Check the port that it connects to.")
    return None
