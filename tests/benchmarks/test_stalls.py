"""Each operation of the stall benchmark yields: no loop iteration reads or writes more than a few entries."""

from collections import defaultdict

import pytest

from benchmarks.interfaces.stalls import nodes, operations, runner
from qmgr.queues import outcomes
from qmgr.store import subqueues
from qmgr.store.blobs import BlobStore
from tests.harness.steps import limit_steps

MESSAGE_COUNT = 300
STEP_SIZE = 8


@pytest.fixture(scope="module")
def snapshot_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stalls")
    runner.build_snapshots(directory, MESSAGE_COUNT)
    return directory


@pytest.fixture
def work_counts(monkeypatch):
    """Return a list that gets one item for each loop iteration, to which a test adds the work of that iteration."""
    counts, measure_call = [0], nodes.Network.measure_call
    monkeypatch.setattr(
        nodes.Network, "measure_call", lambda *arguments: (counts.append(0), measure_call(*arguments))[1]
    )
    # Each iteration then handles one step of input, however fast the machine is.
    monkeypatch.setattr("qmgr_channels.input_scheduler.TIME_SLICE", 0)
    return counts


def count_calls(monkeypatch, owner, name, counts):
    function = getattr(owner, name)

    def call_function(*arguments):
        counts[-1] += 1
        return function(*arguments)

    monkeypatch.setattr(owner, name, call_function)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(operations.OPERATIONS) - {"large-message", "start", "status"}))
def test_operation_handles_few_entries_in_each_iteration(snapshot_directory, work_counts, monkeypatch, name):
    monkeypatch.setattr("qmgr.store.batch_index._BUCKETS_PER_STEP", 1)
    monkeypatch.setattr(operations, "PIPELINED_COUNT", MESSAGE_COUNT)
    count_calls(monkeypatch, subqueues, "decode_entry", work_counts)
    count_calls(monkeypatch, subqueues, "encode_record", work_counts)
    with limit_steps(STEP_SIZE):
        runner.run_operation(snapshot_directory, MESSAGE_COUNT, name)
    assert sum(work_counts) >= MESSAGE_COUNT
    assert max(work_counts) < MESSAGE_COUNT // 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["start", "status"])
def test_start_and_status_do_not_read_the_backlog(snapshot_directory, work_counts, monkeypatch, name):
    monkeypatch.setattr("qmgr.store.id_buckets.SAMPLES_PER_SWEEP", STEP_SIZE)
    count_calls(monkeypatch, subqueues, "decode_entry", work_counts)
    runner.run_operation(snapshot_directory, MESSAGE_COUNT, name)
    assert max(work_counts) < MESSAGE_COUNT // 3


@pytest.mark.slow
def test_receipts_are_applied_in_steps(snapshot_directory, work_counts, monkeypatch):
    count_calls(monkeypatch, outcomes, "_to_outcome", work_counts)
    monkeypatch.setattr(outcomes, "_RECEIPT_MESSAGE_BYTES", 512)
    runner.run_operation(snapshot_directory, MESSAGE_COUNT, "receipts")
    assert sum(work_counts) == MESSAGE_COUNT
    assert max(work_counts) < 30


@pytest.mark.slow
def test_large_message_is_hashed_in_steps(snapshot_directory, work_counts, monkeypatch):
    monkeypatch.setattr(operations, "MAX_BODY", 32 << 20)
    monkeypatch.setattr("qmgr.store.blob_digests.STEP_BYTES", 1 << 20)
    monkeypatch.setattr("qmgr_channels.sender.SEND_BUDGET", 2 << 20)
    sizes_by_iteration, find_chunk = defaultdict(dict), BlobStore._find_chunk

    def record_chunk(*arguments):
        key, end, data = find_chunk(*arguments)
        sizes_by_iteration[len(work_counts)][key] = len(data)
        return key, end, data

    monkeypatch.setattr(BlobStore, "_find_chunk", record_chunk)
    runner.run_operation(snapshot_directory, MESSAGE_COUNT, "large-message")
    read_sizes = [sum(sizes.values()) for sizes in sizes_by_iteration.values()]
    assert sum(read_sizes) > 32 << 20
    assert max(read_sizes) < 8 << 20
