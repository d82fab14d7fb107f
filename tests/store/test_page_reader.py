"""The page reader, which reads an LMDB file without LMDB."""

import random
from contextlib import closing

import lmdb
import pytest

from qmgr.errors import Corrupt
from qmgr.store.page_reader import PageReader

PAGE_SIZE = 4096


@pytest.fixture(scope="module")
def lmdb_file(tmp_path_factory):
    """A file with a tree of three levels and some overflow pages, and the rows that LMDB reads from it."""
    path, generator = tmp_path_factory.mktemp("pages") / "store.mdb", random.Random(0)
    with lmdb.open(str(path), subdir=False, lock=False, max_dbs=4, lib_version=0) as env:
        tree = env.open_db(b"tree")
        for _ in range(3):
            with env.begin(write=True, db=tree) as txn:
                for _ in range(150):
                    txn.put(generator.randbytes(300), generator.randbytes(generator.choice([0, 10, 10, 10, 9000])))
        with env.begin(db=tree) as txn:
            assert txn.stat(tree)["depth"] == 3
            return path, list(txn.cursor())


def test_rows_and_values_match_those_that_lmdb_reads(lmdb_file):
    path, rows = lmdb_file
    with closing(PageReader(path)) as reader:
        assert list(reader.iter_rows("tree")) == rows
        assert [(key, reader.get("tree", key)) for key, _ in rows] == rows
        assert [reader.get("tree", key[:-1]) for key, _ in rows] == [None] * len(rows)
        for prefix in (bytes([byte]) for byte in range(256)):
            assert list(reader.iter_rows("tree", prefix)) == [row for row in rows if row[0].startswith(prefix)]
        assert (list(reader.iter_rows("missing")), reader.get("missing", b"key"), reader.damaged_pages) == (
            [],
            None,
            {},
        )


def test_random_damage_raises_nothing_but_corrupt(lmdb_file, tmp_path):
    path, rows = lmdb_file
    content, generator, damaged_count = path.read_bytes(), random.Random(0), 0
    for _ in range(20):
        damaged_content = bytearray(content)
        for offset in generator.sample(range(0, len(content), PAGE_SIZE), 40):
            damaged_content[offset + generator.randrange(40)] ^= 1 << generator.randrange(8)
        (tmp_path / "damaged").write_bytes(damaged_content)
        with closing(PageReader(tmp_path / "damaged")) as reader:
            read_count = len(list(reader.iter_rows("tree")))
            damaged_count += 0 < read_count < len(rows) and bool(reader.damaged_pages)
    assert damaged_count


def test_file_without_header_is_rejected(tmp_path):
    (tmp_path / "text").write_bytes(b"not a store" * 1000)
    with pytest.raises(Corrupt, match="not a store"):
        PageReader(tmp_path / "text")


def test_damaged_key_hides_no_other_row(lmdb_file, tmp_path):
    path, rows = lmdb_file
    damaged_key = rows[200][0]
    content = path.read_bytes().replace(damaged_key, bytes([damaged_key[0] ^ 0x80]) + damaged_key[1:])
    (tmp_path / "damaged").write_bytes(content)
    with closing(PageReader(tmp_path / "damaged")) as reader:
        assert [key for key, value in rows if reader.get("tree", key) != value] == [damaged_key]
