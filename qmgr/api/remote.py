"""The start of a Python client's connection to `client_listen`. The frames of the local socket follow it."""

from typing import Annotated, Final

import msgspec
from msgspec import Meta

from qmgr.api.request import Request
from qmgr_channels.envelope import Name

#: The first bytes that the client sends. The last one is the protocol's version.
PROTOCOL_HEADER: Final = b"QMGR\x00\x00\x00\x01"
#: The limit on a frame in either direction until the client has authenticated, in bytes.
MAX_HANDSHAKE_FRAME: Final = 8 << 10
MAX_CLIENT_NAME: Final = 200
#: Seconds between a node's checks for input that it has not answered. It then sends a frame numbered `NO_REPLY`, so
#: that the client does not mistake a slow link or a slow disk for a broken connection.
HEARTBEAT_INTERVAL: Final = 1.0
#: The error code of a heartbeat from a node that waits for its disk. It shows that the link works, but is no progress,
#: so the client's `timeout` keeps running.
STALLED: Final = "stalled"


class Authenticated(msgspec.Struct):
    """The reply to `Authenticate`."""

    node: str


class Authenticate(Request[Authenticated]):
    """The first request on a connection. The client waits for its reply, and an error closes the connection."""

    token: str
    #: Random, and the same on each reconnection. The node closes the token's earlier connection with this id, which
    #: releases its leases and discards its late requests.
    client_id: Annotated[bytes, Meta(min_length=16, max_length=16)]
    #: Identifies the client's process in listings.
    client_name: Annotated[str, Meta(max_length=MAX_CLIENT_NAME)] = ""
    #: If set, a node with another name raises `UnknownNode`. A resend is recognized only by the node that it went to.
    node: Name | None = None
