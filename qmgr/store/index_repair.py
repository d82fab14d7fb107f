"""Lists the entries that the id index must refer to, so that lost records can be recreated from them."""

from collections.abc import Iterator

import msgspec

from qmgr.api.address import RECEIPTS
from qmgr.store.database import Database
from qmgr.store.index_records import EntryLocation
from qmgr.store.records import SubqueueState
from qmgr.store.subqueues import ENTRY_KEY, SUBQUEUE_STATE_PREFIX, decode_entry
from qmgr_channels.envelope import Envelope


def iter_indexed_entries(db: Database) -> Iterator[tuple[Envelope, EntryLocation]]:
    """Yield the envelope and location of every stored entry, except those of receipts, which have no record."""
    receipt_subqueues = set()
    for key, value in db.open_table("state", SUBQUEUE_STATE_PREFIX).items():
        send_state = msgspec.msgpack.decode(value, type=SubqueueState).send_state
        if send_state and send_state.destination.queue == RECEIPTS:
            receipt_subqueues.add(int.from_bytes(key))
    for key, value in db.open_table("entries").iter_rows():
        subqueue_number, end = ENTRY_KEY.unpack(key)
        if subqueue_number not in receipt_subqueues:
            entry = decode_entry(value)
            yield entry.envelope, EntryLocation(subqueue_number, end, entry.removed_mask)
