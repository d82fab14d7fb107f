"""Tests which writes survive a crash, and which damaged or foreign stores fail to open."""

import os
import shutil

import pytest

from qmgr.errors import InUse, StoreFailed
from qmgr.store.checksums import FORMAT_KEY, STATE
from qmgr.store.environment import Environment
from qmgr.store.files import DATA_FILE
from qmgr.store.journal import JOURNAL_CAPACITY, JOURNAL_FILE, MIN_PREALLOCATED_SIZE
from qmgr.store.key_value import KeyValueTable
from qmgr.store.store import Store


def open_store(directory, node="HQ"):
    store = Store(directory, node, Environment())
    return store, KeyValueTable(store.db, "test", bytes)


def read_recovered_values(directory):
    store, table = open_store(directory)
    values = table.read_all()
    store.close()
    return values


def commit_values(directory, **values):
    """Commit each value separately, then close the store without a checkpoint, as a crash would."""
    store, table = open_store(directory)
    for name, value in values.items():
        table.put(name, value)
        store.commit()
    store.close()


def test_recovery_restores_only_committed_writes(tmp_path):
    store, table = open_store(tmp_path)
    table.put("kept", b"1")
    table.put("deleted", b"2")
    store.commit()
    table.delete("deleted")
    store.commit()
    table.put("uncommitted", b"3")
    store.close()
    assert read_recovered_values(tmp_path) == {"kept": b"1"}


def test_recovery_discards_torn_last_record(tmp_path):
    commit_values(tmp_path, first=b"1", second=b"torn" * 100)
    journal = tmp_path / JOURNAL_FILE
    journal.write_bytes(journal.read_bytes().replace(b"torn" * 50, bytes(200), 1))
    assert read_recovered_values(tmp_path) == {"first": b"1"}


def test_recovery_ignores_records_before_checkpoint(tmp_path):
    store, table = open_store(tmp_path)
    table.put("name", b"old")
    store.commit()
    table.put("name", b"new")
    store.commit(checkpoint=True)
    store.close()
    assert read_recovered_values(tmp_path) == {"name": b"new"}


def test_recovery_ignores_journal_of_newer_store_file(tmp_path):
    commit_values(tmp_path / "live", early=b"1")
    read_recovered_values(tmp_path / "live")
    shutil.copy(tmp_path / "live" / DATA_FILE, tmp_path / "copy")
    commit_values(tmp_path / "live", late=b"2")
    shutil.copy(tmp_path / "copy", tmp_path / "live" / DATA_FILE)
    assert read_recovered_values(tmp_path / "live") == {"early": b"1"}


def test_journal_grows_in_few_steps_and_its_padding_is_no_record(tmp_path):
    store, table = open_store(tmp_path)
    values, sizes = {}, set()
    for number in range(30):
        values[f"{number}"] = bytes([number]) * 30_000
        table.put(f"{number}", values[f"{number}"])
        store.commit()
        sizes.add((tmp_path / JOURNAL_FILE).stat().st_size)
    store.close()
    assert len({size for size in sizes if size > MIN_PREALLOCATED_SIZE}) <= 2
    store, table = open_store(tmp_path)
    assert store.db.recovered_journal.torn_at is None
    store.close()
    assert read_recovered_values(tmp_path) == values


def test_large_commits_are_recovered_and_journal_size_is_bounded(tmp_path):
    values = {f"{number}": bytes([number]) * (3_000_000 if number == 10 else 100_000) for number in range(100)}
    commit_values(tmp_path, **values)
    assert (tmp_path / JOURNAL_FILE).stat().st_size <= JOURNAL_CAPACITY
    assert read_recovered_values(tmp_path) == values


@pytest.mark.parametrize(
    ("damage", "expected_message"),
    [
        (os.unlink, "missing or empty"),
        (lambda path: os.truncate(path, 0), "missing or empty"),
        (lambda path: os.truncate(path, 8192), "is truncated"),
    ],
)
def test_open_rejects_missing_or_truncated_store_file(tmp_path, damage, expected_message):
    commit_values(tmp_path, confirmed=b"1")
    damage(tmp_path / DATA_FILE)
    for _ in range(2):
        with pytest.raises(StoreFailed, match=expected_message):
            open_store(tmp_path)


def test_open_rejects_newer_format(tmp_path):
    store, _ = open_store(tmp_path)
    store.db.write(STATE, FORMAT_KEY, b"99")
    store.commit(checkpoint=True)
    store.close()
    with pytest.raises(StoreFailed, match="has format 99"):
        open_store(tmp_path)


def test_open_by_wrong_node_leaves_store_unchanged(tmp_path):
    commit_values(tmp_path, journaled=b"1")
    with pytest.raises(InUse, match="belongs to node HQ, not to SHOP1"):
        open_store(tmp_path, "SHOP1")
    assert read_recovered_values(tmp_path) == {"journaled": b"1"}
