"""The methods of a table that read or write several rows agree with those for one row."""

from contextlib import closing
from random import Random

import pytest

from qmgr.store.database import Database
from qmgr.store.errors import DamagedRecord
from qmgr.store.trees import TREES


@pytest.fixture
def db(tmp_path):
    with closing(Database(tmp_path)) as db:
        yield db


def test_bulk_reads_return_exactly_the_requested_rows(db):
    random, table = Random(1), db.open_table("ids", b"m")
    all_keys = [bytes((first_byte, second_byte)) for first_byte in range(12) for second_byte in range(4)]
    rows = {key: random.randbytes(random.randrange(3)) for key in sorted(random.sample(all_keys, 16))}
    table.put_many(list(rows), rows.values())
    for adjacent_prefix in (b"a", b"z"):
        db.open_table("ids", adjacent_prefix).put(all_keys[0], b"another table")
    assert dict(table.items()) == rows
    for count in range(len(all_keys)):
        keys = random.choices(all_keys, k=count)
        assert table.get_many(keys) == {key: rows[key] for key in keys if key in rows}
        prefixes = [key[:1] for key in keys]
        expected = {prefix: table.items(prefix) for prefix in prefixes if table.items(prefix)}
        assert table.get_by_prefixes(prefixes) == expected


@pytest.mark.parametrize("method", ["get_many", "get_by_prefixes"])
@pytest.mark.parametrize("damaged_key", [b"b", b"y"])
def test_missing_keys_next_to_a_damaged_row_report_the_damage(db, method, damaged_key):
    table = db.open_table("ids")
    table.put_many([b"b", b"y"], [b"before", b"after"])
    db.write(TREES.index("ids"), damaged_key, b"no valid checksum")
    with pytest.raises(DamagedRecord):
        getattr(table, method)([b"m", b"n"])


def test_rows_are_written_even_if_the_append_hint_is_wrong(db):
    db.write_rows(TREES.index("blobs"), [b"b", b"a", b"c"], [b"2", b"1", b"3"], append=True)
    assert list(db.txn.cursor(db.trees["blobs"])) == [(b"a", b"1"), (b"b", b"2"), (b"c", b"3")]
