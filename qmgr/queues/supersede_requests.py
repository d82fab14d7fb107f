"""The destinations whose backlogs must be examined for superseded messages."""

from typing import Final, NamedTuple

from qmgr.api.address import Address

#: The maximum seconds after a bind for which a destination sends nothing until its backlog has been examined.
MAX_HOLD_TIME: Final = 3.0


class BacklogKey(NamedTuple):
    """Identifies the send subqueues of all priorities that go to one destination through one peer."""

    peer: str
    destination: Address


class SupersedeRequests:
    """Transmission queues add requests, and `SupersedeTask` serves them."""

    def __init__(self) -> None:
        #: Whether any class has `supersede`. No request is added otherwise.
        self.is_enabled = False
        #: The backlogs to examine, each with whether to do so even if no message has been appended.
        self.pending_backlogs: dict[BacklogKey, bool] = {}
        #: The backlogs that must send nothing, each with the monotonic time at which that ends.
        self.hold_deadlines: dict[BacklogKey, float] = {}

    def hold_backlog(self, key: BacklogKey, now: float) -> None:
        """Request an examination that precedes any sending. Only a bind shows which messages were never sent."""
        self.pending_backlogs[key] = True
        self.hold_deadlines[key] = now + MAX_HOLD_TIME
