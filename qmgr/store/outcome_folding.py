"""Combines the outcome rows of a batch whose messages were settled under many different leases.

A row is larger than a small message, so a consumer that takes one message at a time would fill the store by draining
it. A folded row keeps each message's status, reason and entry. It loses the lease, and has the latest timestamp.
"""

from typing import Final

from msgspec.structs import replace

from qmgr.store.index_records import Outcome
from qmgr_channels import bitmap

#: The newest rows keep their lease, by which a settlement that a client resends is recognized.
UNFOLDED_ROW_COUNT: Final = 16


def fold_outcomes(outcomes: list[Outcome]) -> tuple[list[Outcome], list[Outcome]]:
    """Return the rows to delete and the rows to write instead, given the rows of one batch."""
    local_outcomes = sorted(
        (outcome for outcome in outcomes if not outcome.is_remote), key=lambda outcome: -outcome.order
    )
    seen_masks: dict[object, int] = {}
    obsolete_rows: list[Outcome] = []
    folded_rows: dict[object, Outcome] = {}
    for row_index, outcome in enumerate(local_outcomes):
        copy_key = (outcome.destination, outcome.copy_id)
        seen_mask = seen_masks.get(copy_key, 0)
        mask = bitmap.unpack(outcome.packed_mask) & ~seen_mask
        seen_masks[copy_key] = seen_mask | mask
        if row_index < UNFOLDED_ROW_COUNT or outcome.published_ids:
            continue
        obsolete_rows.append(outcome)
        if mask:
            location = outcome.location and (outcome.location.subqueue_number, outcome.location.end)
            cause = (copy_key, outcome.status, outcome.reason, outcome.reason_code, location)
            row = folded_rows.setdefault(cause, replace(outcome, packed_mask=b"", lease=0))
            row.packed_mask = bitmap.pack(bitmap.unpack(row.packed_mask) | mask)
    return obsolete_rows, list(folded_rows.values())
