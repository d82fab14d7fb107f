"""Evaluates a selector for the messages of a batch, in steps of bounded cost.

A unit of cost is one or two microseconds of CPU time. It is estimated, not measured, so that runs are reproducible.
"""

from collections.abc import Callable
from typing import Final, NamedTuple

from qmgr.api.segment import Segment
from qmgr.codecs.selector_variables import build_selector_variables
from qmgr.selector.compiler import Selector
from qmgr_channels import bitmap
from qmgr_channels.envelope import Envelope

_MESSAGE_COST: Final = 4
#: The amounts of work that cost one unit each.
_NODES_PER_UNIT: Final = 3
_METADATA_BYTES_PER_UNIT: Final = 3
_LIKE_COMPARISONS_PER_UNIT: Final = 512
_SEGMENT_BYTES_PER_UNIT: Final = 2048


class MatchResult(NamedTuple):
    """The result of `match_messages`."""

    evaluated_mask: int
    matched_mask: int
    cost: int


def match_messages(
    selector: Selector,
    envelope: Envelope,
    segment: Segment,
    mask: int,
    *,
    priority: int,
    max_cost: int,
    get_attempt_count: Callable[[int], int] | None = None,
) -> MatchResult:
    """Evaluate `selector` for the messages `mask` in order, and stop after the one whose cost reaches `max_cost`.

    `get_attempt_count` returns the number of earlier deliveries of the message at an index. By default there are none.
    """
    message_cost = _MESSAGE_COST + selector.node_count // _NODES_PER_UNIT
    byte_cost = 1 / _METADATA_BYTES_PER_UNIT + selector.search_width / _LIKE_COMPARISONS_PER_UNIT
    cost = envelope.segment_size * mask.bit_count() / envelope.count / _SEGMENT_BYTES_PER_UNIT
    all_columns = segment.headers, segment.properties, segment.keys, segment.correlation_ids, segment.dedupe_keys
    columns = [column for column in all_columns if column]
    matched_mask = 0
    for index in bitmap.to_indexes(mask):
        attempt = get_attempt_count(index) + 1 if get_attempt_count else 1
        variables = build_selector_variables(segment, index, envelope, priority, attempt, selector.identifiers)
        if selector.matches(variables):
            matched_mask |= 1 << index
        cost += message_cost
        for column in columns:
            cost += byte_cost * len(column[index] or b"")
        if cost >= max_cost:
            mask &= bitmap.full_mask(index + 1)
            break
    return MatchResult(mask, matched_mask, int(cost))
