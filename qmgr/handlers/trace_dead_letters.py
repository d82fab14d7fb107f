"""Presents a dead-lettered message as one copy in a trace.

A node stores it as two: the original, which has failed, and a new copy in DEAD. A resend from DEAD makes a third.
"""

from qmgr.api.address import DEAD, Address
from qmgr.api.reports import CopyInfo
from qmgr.api.status import Status
from qmgr.store.clock import to_datetime
from qmgr.store.index_records import Outcome

#: Identifies a copy of a message: its destination, and its `Envelope.copy_id`.
CopyKey = tuple[Address, int]


def get_status_node(outcome: Outcome, local_node: str) -> str:
    """Return the node that has recorded `outcome`."""
    return (outcome.reported_by or outcome.destination.node) if outcome.is_remote else local_node


def merge_dead_letters(copies: dict[CopyKey, CopyInfo], outcomes: list[Outcome], local_node: str) -> list[CopyInfo]:
    """Return `copies` without those in DEAD that only stand for another. `outcomes` are the message's, oldest first."""
    latest_outcomes = {(outcome.destination, outcome.copy_id): outcome for outcome in outcomes}
    for key, outcome in latest_outcomes.items():
        if outcome.status is Status.AWAITING_SEND and key not in copies:
            for (address, _), copy in copies.items():
                if address == key[0]:
                    copy.replaces = [*copy.replaces, key[1]]
    merged_keys: set[CopyKey] = set()
    for node in {address.node for address, _ in copies if address.queue == DEAD}:
        dead_keys = [key for key in copies if key[0] == Address(DEAD, node)]
        node_outcomes = [
            outcome for outcome in outcomes if get_status_node(outcome, local_node) == node and outcome.location is None
        ]
        merged_keys.update(_merge_node_letters(copies, dead_keys, node_outcomes, latest_outcomes))
    return [copy for key, copy in copies.items() if key not in merged_keys]


def _merge_node_letters(
    copies: dict[CopyKey, CopyInfo],
    dead_keys: list[CopyKey],
    outcomes: list[Outcome],
    latest_outcomes: dict[CopyKey, Outcome],
) -> list[CopyKey]:
    """Return those of one node's `dead_keys` that stand for another copy, and apply their removal to that copy."""
    merged_keys: list[CopyKey] = []
    removals: list[Outcome] = []
    failed_copies: dict[CopyKey, CopyInfo] = {}
    resend_count = 0
    for outcome in outcomes:
        key = outcome.destination, outcome.copy_id
        if key not in dead_keys:
            resend_count += outcome.status is Status.AWAITING_SEND
            if outcome.status is Status.ERROR and key in copies and latest_outcomes[key] is outcome:
                failed_copies[key] = copies[key]
        elif outcome.status is Status.CANCELLED and resend_count:
            # A resend records its outcome just before it removes the letter.
            resend_count -= 1
            merged_keys.append(key)
        elif outcome.status is Status.CANCELLED:
            removals.append(outcome)
    other_keys = [key for key in dead_keys if key not in merged_keys]
    if len(other_keys) > len(failed_copies):
        # An operator or a client has put the message in DEAD.
        return merged_keys
    waiting_keys = [key for key in other_keys if key not in latest_outcomes or latest_outcomes[key].location]
    if len(removals) == len(failed_copies):
        for copy, removal in zip(failed_copies.values(), removals, strict=True):
            if removal.is_remote or copy.remote_status:
                copy.remote_status = Status.CANCELLED
            if not removal.is_remote:
                copy.status = Status.CANCELLED
            copy.reason, copy.updated_at = removal.reason, to_datetime(removal.occurred_at)
            merged_keys.append((removal.destination, removal.copy_id))
    return merged_keys + waiting_keys
