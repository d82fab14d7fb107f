"""A transmission queue returns consecutive entries together, and stops at an entry that needs preparation."""

import pytest

from qmgr.api.address import DEAD
from qmgr.queues.local import WAITING_KINDS
from qmgr.store.checksums import BLOBS
from qmgr_channels.envelope import START_POSITION, SubqueueKey
from tests.harness.in_process import InProcessNode

CONFIG_TEXT = """insecure = true
[nodes.SHOP]
queues = { PRICES = {} }
[nodes.HQ]
address = "127.0.0.1:1"
"""
KEY = SubqueueKey("PRICES", "SHOP", 4)
NO_LIMIT = 1 << 20


@pytest.fixture
def node(tmp_path):
    node = InProcessNode(tmp_path, CONFIG_TEXT)
    yield node
    node.close()


def put_unbatched_messages(node, expiries):
    """Put one message for each of `expiries`, each in a separate batch, and return the transmission queue."""
    client = node.create_client()
    for expiry in expiries:
        client.put("PRICES@SHOP", bytes(100), expiry=expiry, priority=KEY.priority)
    return node.broker.queues.get_transmission_queue("SHOP")


def read_transfers(queue, position=START_POSITION, size_limit=NO_LIMIT, max_entry_size=NO_LIMIT, max_count=100):
    return queue.read_transfers(KEY, position, size_limit, max_entry_size, max_count)


def list_ends(transfers):
    return [transfer.header.end.seq for transfer in transfers]


def test_transfers_equal_those_that_are_prepared_singly(node):
    queue = put_unbatched_messages(node, [None, 60, 3600])
    node.now += 1
    transfers = read_transfers(queue)
    assert [transfer.header.ttl for transfer in transfers] == [None, 59_000, 3_599_000]
    position = START_POSITION
    for transfer in transfers:
        header = queue.find_next_header(KEY, position.seq)
        assert (transfer.previous_position, transfer.header) == (position, header)
        assert (transfer.data, transfer.checksum) == queue.read_chunk(KEY, header, 0, NO_LIMIT)
        position = header.end


def test_limits_end_the_transfers(node):
    queue = put_unbatched_messages(node, [None] * 5)
    assert list_ends(read_transfers(queue, max_entry_size=100)) == []
    assert list_ends(read_transfers(queue, size_limit=150)) == [1, 2]
    assert list_ends(read_transfers(queue, max_count=3)) == [1, 2, 3]
    assert queue.send_subqueues[KEY].offered_seq == 3


def test_expired_entry_is_not_sent(node):
    queue = put_unbatched_messages(node, [60, 1, 60])
    node.now += 2
    (first_transfer,) = read_transfers(queue)
    assert queue.find_next_header(KEY, 1).end.seq == 3
    assert list_ends(read_transfers(queue, first_transfer.header.end)) == [3]
    assert node.broker.queues.counters.expired == 1


def test_damaged_entry_is_dead_lettered_and_its_neighbours_are_sent(node):
    queue, db = put_unbatched_messages(node, [None] * 3), node.broker.store.db
    blob_key, content = list(db.txn.cursor(db.trees["blobs"]))[1]
    db.write(BLOBS, blob_key, content[:-1] + b"\xff")
    (first_transfer,) = read_transfers(queue)
    assert queue.read_chunk(KEY, queue.find_next_header(KEY, 1), 0, NO_LIMIT) is None
    assert list_ends(read_transfers(queue, first_transfer.header.end)) == [3]
    assert node.broker.queues.local_queues[DEAD].count_messages(*WAITING_KINDS) == 1


def test_search_removes_a_bounded_number_of_expired_entries(node, monkeypatch):
    monkeypatch.setattr("qmgr.queues.transmission._MAX_SKIPPED_ENTRIES", 2)
    queue = put_unbatched_messages(node, [1, 1, 1, None])
    node.now += 2
    queue.take_appended_keys()
    assert queue.find_next_header(KEY, 0) is None
    assert (queue.depth, list(queue.take_appended_keys())) == (2, [KEY])
    assert queue.find_next_header(KEY, 0).end.seq == 4


@pytest.mark.parametrize("min_drained_count", [4, 100])
def test_archiving_is_postponed_only_while_a_backlog_drains(node, monkeypatch, min_drained_count):
    monkeypatch.setattr("qmgr.queues.retention._MIN_DRAINED_COUNT", min_drained_count)
    monkeypatch.setattr("qmgr.store.batch_index._BUCKETS_PER_STEP", 1)
    monkeypatch.setattr("qmgr.store.id_buckets.BUCKET_SIZE", 2)
    queue, db = put_unbatched_messages(node, [None] * 8), node.broker.store.db
    node.now += 5
    node.broker.run_iteration()
    queue.confirm_position(KEY, read_transfers(queue)[-1].header.end, 0, final=False)
    node.run_until_idle(5)
    assert db.count_rows("ids") == (6 if min_drained_count == 4 else 0)
    node.run_until_idle(0.25)
    assert db.count_rows("ids") == 0
