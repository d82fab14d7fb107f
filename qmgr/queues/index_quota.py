"""Limits the part of the store that the retained ids and dedupe keys of one contributor may take.

The index never expires a record early, so a store that it fills rejects messages. As with backlogs, the largest
contributor is rejected first, which leaves space for the others.
"""

from typing import Final

from qmgr.config.units import format_duration, format_size
from qmgr.queues.registry import QueueRegistry
from qmgr.store.batch_index import ARCHIVE_TREES

#: A contributor may use this fraction of the space that other live data leaves.
QUOTA_FRACTION: Final = 3 / 4


def get_index_rejection_reason(queues: QueueRegistry, contributor: str) -> str | None:
    """Return why `contributor` may not add a batch to the index, or None if it may. See `BatchRecord.contributor`."""
    store, capacity = queues.store, queues.store.capacity
    if capacity.used_bytes < capacity.free_bytes:
        return None
    size_bytes = int(store.db.get_tree_bytes(*ARCHIVE_TREES) * store.index.archive.get_usage_fraction(contributor))
    if size_bytes <= QUOTA_FRACTION * (size_bytes + capacity.free_bytes + queues.history_bytes):
        return None
    return (
        f"{capacity.describe_state('is nearly full')}, and the ids and dedupe keys of {contributor} take "
        f"{format_size(size_bytes)}. They are kept for history={format_duration(queues.config.history)}: "
        "lower history, or increase the store's capacity"
    )
