"""Tests of the strace-based check that a system syncs before it confirms."""

import shutil

import pytest

from benchmarks.sync_check import PUT_COUNT, check_syncs, count_synced_puts, parse_trace
from benchmarks.systems.registry import SYSTEMS

TRACE = """\
71 10.000000 fdatasync(7) = 0 <0.250000>
71 11.000000 fsync(7 <unfinished ...>
72 11.250000 fsync(8)      = -1 EIO (Input/output error) <0.000100>
71 11.500000 <... fsync resumed>) = 0 <0.500000>
"""


def test_parse_trace_returns_spans_of_successful_syncs():
    assert parse_trace(TRACE) == [(10.0, 10.25), (11.0, 11.5)]


@pytest.mark.parametrize(("put", "synced_put_count"), [((9.9, 10.3), 1), ((9.9, 10.1), 0), ((10.1, 10.9), 0)])
def test_count_synced_puts_requires_sync_between_call_and_confirmation(put, synced_put_count):
    assert count_synced_puts([put], parse_trace(TRACE)) == synced_put_count


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_qmgr_syncs_before_it_confirms(tmp_path):
    check = check_syncs(SYSTEMS["qmgr"], tmp_path)
    assert check.synced_put_count == PUT_COUNT
    assert check.observed
