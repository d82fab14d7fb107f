"""The findings of `verify` for each kind of damage."""

from contextlib import closing, contextmanager

import msgspec
import pytest

from qmgr.errors import NotFound
from qmgr.maintenance.verify import verify_database, verify_directory
from qmgr.store.database import UINT64, Database
from qmgr.store.environment import Environment
from qmgr.store.files import DATA_FILE, open_lmdb
from qmgr.store.records import SubqueueState
from qmgr.store.store import Store
from qmgr.store.subqueues import EXPIRY_KEY
from qmgr.store.trees import TREES
from tests.harness.stores import flip_bit


@contextmanager
def open_raw_cursor(data_directory, name):
    with open_lmdb(data_directory) as env, env.begin(write=True) as txn:
        yield txn.cursor(env.open_db(name.encode(), txn=txn))


@contextmanager
def open_table(data_directory, name):
    """Unlike `open_raw_cursor`, this writes rows with valid checksums."""
    with closing(Database(data_directory)) as db:
        yield db.open_table(name)
        db.commit_checkpoint()


def list_findings(data_directory):
    return [(finding.kind, finding.queue, finding.ids) for finding in verify_directory(data_directory).findings]


def test_valid_store_has_no_findings(data_directory):
    result = verify_directory(data_directory)
    assert (result.node, result.messages, result.history, result.findings) == ("SHOP1", 4, 0, [])
    assert result.bytes > 700_000


def test_open_store_can_be_verified(data_directory):
    store = Store(data_directory, "SHOP1", Environment())
    try:
        assert verify_database(store.db).messages == 4
    finally:
        store.close()


def test_flipped_bit_reports_exactly_the_messages_of_its_batch(populated_store, data_directory):
    flip_bit(data_directory, b"price of rye")
    assert list_findings(data_directory) == [("content", "PRICES", populated_store.ids.prices)]


def test_flipped_bit_in_last_chunk_is_detected(populated_store, data_directory):
    flip_bit(data_directory, b"end of the catalogue")
    assert list_findings(data_directory) == [("content", "HQ", [populated_store.ids.large])]


@pytest.mark.parametrize("index_from_end", [0, 1])
def test_missing_chunk_is_detected(populated_store, data_directory, index_from_end):
    with open_raw_cursor(data_directory, "blobs") as rows:
        rows.last()
        if index_from_end:
            rows.prev()
        rows.delete()
    assert list_findings(data_directory) == [("content", "HQ", [populated_store.ids.large])]


def test_missing_blob_is_detected(populated_store, data_directory):
    with open_raw_cursor(data_directory, "blobs") as rows:
        rows.first()
        rows.delete()
    assert list_findings(data_directory) == [("content", "PRICES", populated_store.ids.prices)]


def test_missing_entry_reports_counter_mismatch_and_unreferenced_blob(data_directory):
    with open_raw_cursor(data_directory, "entries") as rows:
        rows.last()
        rows.delete()
    assert list_findings(data_directory) == [("lane", "HQ", []), ("lane", "HQ", []), ("references", None, [])]


def test_wrong_depth_is_detected(data_directory):
    with open_table(data_directory, "state") as rows:
        key = b"l" + UINT64.pack(1)
        subqueue = msgspec.msgpack.decode(rows.get(key), type=SubqueueState)
        subqueue.depth += 1
        rows.put(key, msgspec.msgpack.encode(subqueue))
    (finding,) = verify_directory(data_directory).findings
    assert finding.text == "Subqueue 1 counts 3 messages, and its entries hold 2."


def test_wrong_refcount_is_detected(populated_store, data_directory):
    with open_raw_cursor(data_directory, "blobs") as rows:
        rows.first()
        blob = rows.key()[:8]
    with open_table(data_directory, "refcounts") as rows:
        rows.put(blob, (1).to_bytes(4))
    assert list_findings(data_directory) == [("references", "PRICES", populated_store.ids.prices)]


def test_missing_and_unmatched_expiry_rows_are_detected(populated_store, data_directory):
    with open_table(data_directory, "state") as rows:
        key = b"l" + UINT64.pack(1)
        subqueue = msgspec.msgpack.decode(rows.get(key), type=SubqueueState)
        subqueue.unindexed_deadline = 0
        rows.put(key, msgspec.msgpack.encode(subqueue))
    with open_table(data_directory, "expiry") as rows:
        rows.put(EXPIRY_KEY.pack(1, 1, 99), b"")
    assert list_findings(data_directory) == [("expiry", "PRICES", populated_store.ids.prices), ("expiry", "PRICES", [])]


def test_message_missing_from_index_is_reported(populated_store, data_directory):
    with open_raw_cursor(data_directory, "ids") as rows:
        assert rows.set_key(bytes.fromhex(populated_store.ids.order.replace("-", "")))
        rows.delete()
    assert list_findings(data_directory) == [("index", "HQ", [populated_store.ids.order])]


@pytest.mark.parametrize("name", [name for name in TREES if name != "state"])
def test_malformed_row_in_any_tree_is_reported(data_directory, name):
    with open_raw_cursor(data_directory, name) as rows:
        rows.put(b"garbage", b"\xc1")
    assert list_findings(data_directory)


@pytest.mark.parametrize(
    "damage_content", [lambda content: content[:12288], lambda content: bytes(8192) + content[8192:]]
)
def test_file_unsafe_for_lmdb_is_reported(data_directory, damage_content):
    (data_directory / DATA_FILE).write_bytes(damage_content((data_directory / DATA_FILE).read_bytes()))
    assert {kind for kind, _, _ in list_findings(data_directory)} == {"file"}


def test_directory_without_store_raises_not_found(tmp_path):
    with pytest.raises(NotFound, match="no store"):
        verify_directory(tmp_path)
    assert list(tmp_path.iterdir()) == []
