"""A channel's counters."""

from dataclasses import dataclass


@dataclass(slots=True)
class ChannelStats:
    """The totals of one end of a channel since its daemon started."""

    #: Resent messages count again.
    messages: int = 0
    #: Frame bytes after compression on a sending end; uncompressed content bytes on a receiving end.
    bytes: int = 0
    transitions: int = 0
    retries: int = 0
