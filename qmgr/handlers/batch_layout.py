"""Divides a mixed batch into copies, so that each destination receives its own messages, in order, and no others.

Normally each subqueue gets one entry, and subqueues with the same messages share a copy. A message for many
destinations is then stored again for each of them that also has other messages in the batch. Where that takes more
space, the batch is instead cut into runs of messages with the same destinations, which stores each message once.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from qmgr.api.address import Address
from qmgr.api.segment import Segment
from qmgr.handlers.put_parts import ResolvedPart
from qmgr.queues.enqueue import ENTRY_OVERHEAD
from qmgr_channels import bitmap

#: An address and a priority.
SubqueueAddress = tuple[Address, int]


class BatchCopy(NamedTuple):
    """The messages that one blob holds, and the subqueues that get an entry for it."""

    mask: int
    subqueues: list[SubqueueAddress]


class BatchLayout(NamedTuple):
    """The copies of a batch in the order in which to enqueue them, and an estimate of the bytes that they take."""

    copies: list[BatchCopy]
    size_bytes: int


def plan_layout(parts: Sequence[ResolvedPart], segment: Segment, segment_size: int) -> BatchLayout:
    """Return the layout of the messages of `parts`. `segment` holds them, and has `segment_size` bytes when encoded."""
    routes = [
        BatchCopy(
            mask, [(address, part.resolved.limit_priority(address, priority)) for address in part.resolved.destinations]
        )
        for part in parts
        for priority, mask in part.masks_by_priority.items()
    ]
    count = len(segment.bodies)
    copies = _group_by_subqueue(routes)
    if len(copies) <= 1:
        return BatchLayout(copies, segment_size + sum(len(copy.subqueues) for copy in copies) * ENTRY_OVERHEAD)
    route_sizes = _estimate_sizes(routes, segment, segment_size)
    content_bytes = sum(size for copy in copies for mask, size in route_sizes if copy.mask & mask)
    layout = BatchLayout(copies, content_bytes + _estimate_overhead(copies, count))
    if content_bytes <= 2 * segment_size:
        return layout
    runs = _split_into_runs(routes, count)
    run_bytes = segment_size + _estimate_overhead(runs, count)
    return BatchLayout(runs, run_bytes) if run_bytes < layout.size_bytes else layout


def _group_by_subqueue(routes: list[BatchCopy]) -> list[BatchCopy]:
    masks: defaultdict[SubqueueAddress, int] = defaultdict(int)
    for route in routes:
        for subqueue in route.subqueues:
            masks[subqueue] |= route.mask
    subqueues_by_mask: defaultdict[int, list[SubqueueAddress]] = defaultdict(list)
    for subqueue, mask in masks.items():
        subqueues_by_mask[mask].append(subqueue)
    return [BatchCopy(mask, subqueues) for mask, subqueues in subqueues_by_mask.items()]


def _split_into_runs(routes: list[BatchCopy], count: int) -> list[BatchCopy]:
    runs, start = [], 0
    for subqueues, group in groupby(bitmap.build_column(count, routes, [])):
        length = len(list(group))
        if subqueues:
            runs.append(BatchCopy(bitmap.full_mask(length) << start, subqueues))
        start += length
    return runs


def _estimate_sizes(routes: list[BatchCopy], segment: Segment, segment_size: int) -> list[tuple[int, int]]:
    """Return the mask of each route, and the size of its bodies plus an even share of the other columns."""
    body_sizes = list(map(len, segment.bodies))
    field_size = (segment_size - sum(body_sizes)) // len(body_sizes)
    return [
        (mask, sum(map(body_sizes.__getitem__, bitmap.to_indexes(mask))) + mask.bit_count() * field_size)
        for mask, _ in routes
    ]


def _estimate_overhead(copies: list[BatchCopy], count: int) -> int:
    """Return the bytes of the entries of `copies`, with their two masks, and of the blanks in the reduced segments."""
    entry_bytes, blank_bytes = ENTRY_OVERHEAD + count // 4, 4 * count
    return sum(len(copy.subqueues) * entry_bytes + blank_bytes * (copy.mask.bit_count() > 1) for copy in copies)
