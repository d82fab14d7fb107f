"""The messages that a dispatcher has selected for one get, and the limits of that selection."""

from dataclasses import dataclass

from qmgr.api.limits import MAX_GET_BATCHES, MAX_GET_BYTES
from qmgr.queues.refs import get_base_ref
from qmgr.store.records import Entry
from qmgr.store.subqueues import Subqueue


@dataclass(slots=True)
class DeliveryCandidate:
    """Messages of one entry that are to be delivered together."""

    subqueue: Subqueue
    entry: Entry
    mask: int = 0
    #: The ordering keys by message index. Each message in `mask` owns the lock of its key, or is in the key's run.
    keys: list[str | None] | None = None
    #: It is one suspected poison message.
    is_isolated: bool = False

    @property
    def base_ref(self) -> int:
        """The ref of the entry's message 0."""
        return get_base_ref(self.subqueue, self.entry)


class DispatchResult:
    """The result of one selection, and the limits that remain while it is built."""

    def __init__(self, max_count: int, scan_limit: int, *, is_prefetch: bool, skips_suspects: bool) -> None:
        self.remaining_count = max_count
        self.scan_limit = scan_limit
        self.is_prefetch = is_prefetch
        self.skips_suspects = skips_suspects
        self.size_bytes = 0
        self.scanned_count = 0
        #: The delivery candidates, in order.
        self.candidates: list[DeliveryCandidate] = []
        #: The selection ended at a suspected poison message.
        self.has_reached_suspect = False

    @property
    def is_incomplete(self) -> bool:
        """Whether the selection stopped at `scan_limit`, so that more messages may be deliverable."""
        return self.scanned_count >= self.scan_limit

    @property
    def has_capacity(self) -> bool:
        """Whether another candidate may be added."""
        return (
            self.remaining_count > 0
            and self.size_bytes < MAX_GET_BYTES
            and len(self.candidates) < MAX_GET_BATCHES
            and not self.has_reached_suspect
        )

    def add_candidate(self, candidate: DeliveryCandidate) -> None:
        """Append `candidate`, and count its messages and its estimated size against the limits."""
        envelope, count = candidate.entry.envelope, candidate.mask.bit_count()
        self.candidates.append(candidate)
        self.remaining_count -= count
        # A delivery of at least half a batch carries the whole segment.
        self.size_bytes += envelope.size if 2 * count >= envelope.count else 2 * envelope.size * count // envelope.count
        if envelope.parts:
            self.size_bytes += envelope.get_parts_size()
