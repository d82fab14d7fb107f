"""Chooses a connection's protocol by the first bytes that the client sends."""

from typing import Final

from qmgr.api.remote import PROTOCOL_HEADER
from qmgr.server.connection_info import ClientProtocol

HEADER_SIZE: Final = 8
_AMQP091_HEADER: Final = b"AMQP\x00\x00\x09\x01"
#: The fifth byte of an AMQP 1.0 header selects a layer, and the last three are the version.
_AMQP10_VERSION: Final = b"\x01\x00\x00"
_TLS_HANDSHAKE_PREFIX: Final = b"\x16\x03"


def detect_protocol(header: bytes) -> ClientProtocol | None:
    """Return the protocol that starts with the `HEADER_SIZE` bytes `header`, or None if none does."""
    if header == _AMQP091_HEADER:
        return "amqp091"
    if header.startswith(b"AMQP") and header.endswith(_AMQP10_VERSION):
        return "amqp10"
    return "qmgr" if header == PROTOCOL_HEADER else None


def get_supported_header(header: bytes) -> bytes:
    """Return the reply to the unsupported `header`. AMQP requires it to be the header of a supported version."""
    return PROTOCOL_HEADER if header.startswith(PROTOCOL_HEADER[:4]) else _AMQP091_HEADER


def describe_unsupported_header(header: bytes) -> str:
    """Return why a connection that starts with `header` is refused, for the log."""
    if header.startswith(_TLS_HANDSHAKE_PREFIX):
        return "it uses TLS, and this listener does not, because it is on loopback or the network is insecure"
    return f"it sent the protocol header {header!r}, which is not that of AMQP 0-9-1, AMQP 1.0 or the qmgr client"
