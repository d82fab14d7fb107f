"""What the client listener knows about a connection, for the protocol that serves it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

#: AMQP 0-9-1, AMQP 1.0, or the protocol of the Python client.
ClientProtocol = Literal["amqp091", "amqp10", "qmgr"]


@dataclass(frozen=True, slots=True)
class ConnectionInfo:
    """One connection to `client_listen`."""

    protocol: ClientProtocol
    remote_host: str
    remote_port: int
    is_tls: bool = False
    #: Call it once the client has presented a valid token. Until then, the listener closes the connection at the
    #: handshake timeout, or to admit a newer one.
    mark_authenticated: Callable[[], None] = lambda: None

    @property
    def remote_address(self) -> str:
        """The client's address as HOST:PORT, with an IPv6 host in brackets."""
        host = f"[{self.remote_host}]" if ":" in self.remote_host else self.remote_host
        return f"{host}:{self.remote_port}"
