"""The collaborators that all queues of a node share. A queue gets these, and has no reference to its registry."""

from dataclasses import dataclass

from qmgr.queues.counters import Counters
from qmgr.queues.dead_letters import DeadLetterWriter
from qmgr.queues.message_log import MessageLog
from qmgr.queues.outcomes import OutcomeRecorder
from qmgr.queues.supersede_requests import SupersedeRequests
from qmgr.store.store import Store
from qmgr_channels.timers import Timers


class Wakeups:
    """The queues, peers and requests woken in this loop iteration. The broker serves their consumers and channels."""

    def __init__(self) -> None:
        # The dictionaries are ordered sets, which keep a simulation deterministic.
        self._queue_names: dict[str, None] = {}
        self._peers: dict[str, None] = {}
        self._request_ids: list[bytes] = []

    @property
    def is_pending(self) -> bool:
        """Whether a queue or a peer has been woken and not yet taken."""
        return bool(self._queue_names or self._peers)

    def wake_queue(self, name: str) -> None:
        """Schedule the pending gets of the local queue `name`."""
        self._queue_names[name] = None

    def wake_peer(self, peer: str) -> None:
        """Schedule the channel to `peer` to check its transmission queue."""
        self._peers[peer] = None

    def wake_requester(self, request_id: bytes) -> None:
        """Wake the client that waits for the reply to the batch `request_id`."""
        self._request_ids.append(request_id)

    def take_queue_names(self) -> dict[str, None]:
        """Return and clear the names of the woken local queues."""
        names, self._queue_names = self._queue_names, {}
        return names

    def take_peers(self) -> dict[str, None]:
        """Return and clear the names of the woken peers."""
        peers, self._peers = self._peers, {}
        return peers

    def take_request_id(self) -> bytes | None:
        """Return and remove the id of one request whose reply is available, or None if there is none."""
        return self._request_ids.pop() if self._request_ids else None


@dataclass(slots=True)
class HistoryUsage:
    """The total size of the history of all send subqueues."""

    size_bytes: int = 0


@dataclass(frozen=True, slots=True)
class QueueContext:
    """The dependencies of a local queue or a transmission queue."""

    #: The name of this node.
    node: str
    store: Store
    timers: Timers
    counters: Counters
    outcomes: OutcomeRecorder
    dead_letters: DeadLetterWriter
    log: MessageLog
    wakeups: Wakeups
    history: HistoryUsage
    supersede_requests: SupersedeRequests
