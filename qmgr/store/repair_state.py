"""The findings of a repair. They are stored, so that the next start finishes an interrupted repair."""

from typing import Final

import msgspec

from qmgr.store.database import UINT64, Database
from qmgr.store.incidents import LostMessages
from qmgr.store.records import Record

REPAIR_STATE_KEY: Final = b"pending repair"


class RepairState(Record):
    """The damage that the stages of a repair have found so far."""

    #: Damaged records that were restored exactly, by correcting a bit or from the mirror.
    restored_count: int = 0
    #: The number of unrecoverable rows, by tree.
    quarantined_counts: dict[str, int] = {}
    #: For each run of lost journal records: their count, and the Unix milliseconds between which they were written.
    lost_commits: list[tuple[int, int, int]] = []
    lost_messages: list[LostMessages] = []
    #: The number of messages by which the stored depths of subqueues exceeded the contents of their entries.
    missing_count: int = 0


class QuarantinedRow(Record):
    """An unrecoverable row, as it was found."""

    tree: str
    key: bytes
    stored: bytes


def load_repair_state(db: Database) -> RepairState | None:
    """Return the state of the repair that is in progress, if there is one."""
    value = db.open_table("state").get(REPAIR_STATE_KEY)
    return None if value is None else msgspec.msgpack.decode(value, type=RepairState)


def save_repair_state(db: Database, state: RepairState) -> None:
    """Write `state` to the open transaction."""
    db.open_table("state").put(REPAIR_STATE_KEY, msgspec.msgpack.encode(state))


def delete_repair_state(db: Database) -> None:
    """Mark the repair as finished."""
    db.open_table("state").delete(REPAIR_STATE_KEY)


def quarantine_row(db: Database, state: RepairState, row: QuarantinedRow) -> None:
    """Keep a copy of a damaged row until the operator clears its incident. The caller deletes the original."""
    state.quarantined_counts[row.tree] = state.quarantined_counts.get(row.tree, 0) + 1
    key = UINT64.pack(db.count_rows("quarantine"))
    db.open_table("quarantine").put(key, msgspec.msgpack.encode(row))
