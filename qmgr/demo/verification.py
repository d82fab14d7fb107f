"""Compares the messages that arrived with those that were sent."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple


class DeliveryErrors(NamedTuple):
    """The number of messages with each kind of delivery error."""

    lost: int
    duplicated: int
    out_of_order: int
    never_sent: int


def count_delivery_errors(sent_messages: Sequence[Hashable], received_messages: Sequence[Hashable]) -> DeliveryErrors:
    """Count the messages of `received_messages` that differ from `sent_messages` in presence, number or order."""
    index_by_message = {message: index for index, message in enumerate(sent_messages)}
    distinct_messages = dict.fromkeys(received_messages)
    indexes = [index_by_message[message] for message in distinct_messages if message in index_by_message]
    return DeliveryErrors(
        lost=len(sent_messages) - len(indexes),
        duplicated=len(received_messages) - len(distinct_messages),
        out_of_order=sum(next_index < previous_index for previous_index, next_index in pairwise(indexes)),
        never_sent=len(distinct_messages) - len(indexes),
    )
