"""Bisecting a batch of inputs that the node refuses."""

import pytest

from qmgr.bridges.publishing import publish_inputs
from qmgr.errors import BadRequest, NoSpace


def publish_numbers(count, invalid_numbers, capacity):
    """Return the finished count, the stored numbers and the rejected ones."""
    stored_numbers, rejected_numbers = [], []

    def commit_numbers(numbers):
        if set(numbers) & invalid_numbers:
            raise BadRequest("invalid")
        if len(stored_numbers) + len(numbers) > capacity:
            raise NoSpace("full")
        stored_numbers.extend(numbers)

    finished_count = publish_inputs(
        list(range(count)), commit_numbers, lambda number, _: rejected_numbers.append(number)
    )
    return finished_count, stored_numbers, rejected_numbers


def test_invalid_inputs_fail_alone_and_the_rest_keep_their_order():
    assert publish_numbers(7, {0, 3, 6}, 100) == (7, [1, 2, 4, 5], [0, 3, 6])


def test_no_input_passes_one_for_which_the_node_has_no_capacity():
    assert publish_numbers(9, {1, 8}, 3) == (4, [0, 2, 3], [1])
    with pytest.raises(NoSpace):
        publish_numbers(9, set(), 0)
