"""How a source publishes a batch of inputs: a refused input fails alone, and a full node pauses the source."""

from collections.abc import Callable
from typing import Any, Final, TypeVar

from qmgr.bridges.context import RETRY_DELAY, BridgeContext
from qmgr.bridges.report import BridgeReport
from qmgr.errors import BadRequest, DedupeConflict, NoSpace, PutInhibited, QmgrError, QueueFull, TooLarge

T = TypeVar("T")
#: The errors of a node that cannot take more messages for now.
CAPACITY_ERRORS: Final = (NoSpace, QueueFull, PutInhibited)
#: The errors that a single input can cause.
INPUT_ERRORS: Final = (BadRequest, TooLarge, DedupeConflict)


def publish_inputs(
    inputs: list[T],
    commit_inputs: Callable[[list[T]], None],
    reject_input: Callable[[T, QmgrError], None],
    input_errors: tuple[type[QmgrError], ...] = INPUT_ERRORS,
) -> int:
    """Pass `inputs` to `commit_inputs`, which stores all of them or none. Returns how many of the first are finished.

    If the node refuses them, they are bisected in order. A single input that raises one of `input_errors` goes to
    `reject_input`, and is finished too. The rest is left at the first input for which the node has no capacity. If that
    is the first of all, its error of `CAPACITY_ERRORS` is raised.
    """
    expected_errors: tuple[type[QmgrError], ...] = (*CAPACITY_ERRORS, *input_errors)
    finished_count = 0
    part_ends = [len(inputs)]
    while part_ends:
        part = inputs[finished_count : part_ends[-1]]
        try:
            commit_inputs(part)
        except expected_errors as error:
            if len(part) > 1:
                part_ends.append(finished_count + len(part) // 2)
                continue
            if isinstance(error, CAPACITY_ERRORS) or not part:
                if finished_count:
                    break
                raise
            reject_input(part[0], error)
        finished_count = part_ends.pop()
    return finished_count


def pause_source(context: BridgeContext[Any], error: QmgrError, lag: int | None = None) -> None:
    """Report that the node has no capacity, and wait until the next attempt is due or the bridge is stopped."""
    context.send_report(BridgeReport("paused", str(error), lag))
    context.stopping.wait(RETRY_DELAY)
