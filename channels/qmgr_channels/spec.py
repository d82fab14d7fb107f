"""The definition of one end of a channel."""

from enum import StrEnum
from typing import Literal

import msgspec


class ChannelType(StrEnum):
    """The role of one end. Senders and servers send messages; receivers and requesters receive them."""

    SENDER = "sender"
    RECEIVER = "receiver"
    SERVER = "server"
    REQUESTER = "requester"

    @property
    def is_sending(self) -> bool:
        return self in (ChannelType.SENDER, ChannelType.SERVER)


class ChannelSettings(msgspec.Struct, frozen=True, kw_only=True):
    """A channel's tunable settings. Times are in seconds, and `max_rate` is in bytes a second."""

    heartbeat: float = 10.0
    retry_min: float = 0.25
    retry_max: float = 30.0
    retry_limit: int | None = None
    disconnect_after: float = 600.0
    message_retry: float = 1.0
    max_rate: int | None = None
    compression: Literal["auto", "on", "off"] = "auto"


class ChannelSpec(msgspec.Struct, frozen=True, kw_only=True):
    """One end of a channel, as derived from the network file."""

    name: str
    type: ChannelType
    peer: str
    #: Each "host:port" that this end dials, in turn. Empty for an end that only accepts connections.
    addresses: tuple[str, ...] = ()
    #: The peer has several addresses or a standby, so it may soon reply again on a new connection.
    can_fail_over: bool = False
    #: The host's settings for dialling through a proxy. A channel only compares them, and reconnects if they change.
    proxy: object = None
    #: The transmission queue's name, on a sending end.
    xmitq: str | None = None
    #: A route, an alias or a channel entry requires this channel, so it starts without waiting for a message.
    is_required: bool = False
    settings: ChannelSettings = ChannelSettings()
