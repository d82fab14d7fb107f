"""Tests the check of a store file's pages."""

import lmdb
import pytest

from qmgr.store.page_check import find_page_faults


@pytest.fixture
def path(tmp_path):
    """An intact file in which 300 values have replaced larger ones, and kept their overflow pages."""
    with lmdb.open(str(tmp_path / "store"), subdir=False, lib_version=0, map_size=1 << 28) as env:
        page_size = env.stat()["psize"]
        with env.begin(write=True) as txn:
            for number in range(300):
                txn.put(b"%d" % number, bytes(2 * page_size))
                txn.put(b"%d" % number, b"value %d." % number)
    return tmp_path / "store"


def test_value_that_is_smaller_than_its_overflow_pages_is_no_fault(path):
    assert find_page_faults(path) == []


@pytest.mark.parametrize("page_count", [0, 2, 4, 1 << 30])
def test_wrong_count_of_overflow_pages_is_a_fault(path, page_count):
    data = bytearray(path.read_bytes())
    end_offset = data.index(b"value 7.")
    assert data[end_offset - 4 : end_offset] == (3).to_bytes(4, "little")
    data[end_offset - 4 : end_offset] = page_count.to_bytes(4, "little")
    path.write_bytes(data)
    assert find_page_faults(path)
