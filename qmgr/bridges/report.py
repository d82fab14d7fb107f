"""The status report that a bridge's process sends to its supervisor."""

from typing import Literal

import msgspec


class BridgeReport(msgspec.Struct, frozen=True):
    """A bridge's state and the reason for it. The process writes each report as one line of JSON."""

    state: Literal["starting", "running", "paused", "retrying", "stopping", "stopped"]
    reason: str
    #: The number of input records that the bridge has yet to transfer, or None if it is unknown.
    lag: int | None = None
    #: The number of inputs that a source has rejected, and that wait for an operator. None keeps the last number.
    rejected: int | None = None
    #: If `rejected` is positive: full sentences that name an input, the reason and the remedy. `status` shows them.
    rejection: str = ""
