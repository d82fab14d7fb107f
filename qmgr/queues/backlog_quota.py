"""Limits the part of the store that the backlog of one queue or peer may take.

A backlog may take four fifths of the space that other live data leaves, however its messages arrive. History counts
as free space, since it is trimmed as the store fills. A publish is stored for all its destinations or for none, so
one backlog at its quota rejects every publish that includes it: the only alternative is to drop that copy.
"""

from collections.abc import Sequence
from typing import Final

from qmgr.api.address import Address
from qmgr.config.units import format_size
from qmgr.queues.registry import QueueRegistry

QUOTA_FRACTION: Final = 4 / 5
#: In a network with routes, the lower quota of single-peer messages, so that they do not block publishes to all peers.
UNICAST_QUOTA_FRACTION: Final = 3 / 4


class BacklogSizes:
    """A snapshot that converts a backlog's content size to its size on disk and its quota."""

    def __init__(self, queues: QueueRegistry) -> None:
        store = queues.store
        self._limit_bytes = store.capacity.limit_bytes
        self._available_bytes = store.capacity.free_bytes + queues.history_bytes
        # Subqueues count only content. Entries, index records and partly filled pages are attributed in proportion.
        self._stored_bytes = min(store.capacity.estimate_entry_storage(), store.capacity.used_bytes)
        waiting_bytes = self._stored_bytes - queues.history_bytes
        content_bytes = sum(subqueue.state.backlog_bytes for subqueue in store.subqueues.by_number.values())
        self._overhead_factor = max(waiting_bytes / content_bytes, 1.0) if content_bytes else 1.0

    def get_disk_bytes(self, content_bytes: int) -> int:
        """Return the estimated size on disk of a backlog with `content_bytes` of content."""
        # Copies for several systems on one peer share their content, but `content_bytes` counts it for each.
        return min(int(content_bytes * self._overhead_factor), self._stored_bytes)

    def get_quota_bytes(self, disk_bytes: int, fraction: float = QUOTA_FRACTION) -> int:
        """Return the size to which a backlog that now takes `disk_bytes` may grow."""
        return int(fraction * max(min(disk_bytes + self._available_bytes, self._limit_bytes), 0))


def get_put_rejection_reason(queues: QueueRegistry, destinations: Sequence[Address], size_bytes: int) -> str | None:
    """Return why `size_bytes` of new messages for `destinations` cannot be stored, or None if they can."""
    capacity = queues.store.capacity
    cause = capacity.get_rejection_reason(size_bytes)
    if cause:
        return cause
    if capacity.used_bytes + size_bytes < capacity.free_bytes:
        return None
    content_bytes, backlog_name = max(queues.get_target_queue(address).get_backlog() for address in destinations)
    is_unicast = len(destinations) == 1 and destinations[0].node != queues.node
    fraction = UNICAST_QUOTA_FRACTION if is_unicast and queues.topology.network.routes else QUOTA_FRACTION
    sizes = BacklogSizes(queues)
    disk_bytes = sizes.get_disk_bytes(content_bytes)
    # A large message is not rejected for its own size alone: only a fraction of it counts against the quota.
    if disk_bytes + fraction * size_bytes <= sizes.get_quota_bytes(disk_bytes, fraction):
        return None
    cause = f"{capacity.describe_state('is nearly full')}, and {backlog_name} already takes {format_size(disk_bytes)}"
    if len(destinations) > 1:
        return f"{cause}. A publish whose recipients exclude that destination is still accepted"
    return cause
