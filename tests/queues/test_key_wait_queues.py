"""The per-key wait queues, with pages that are small enough to be spilled to the store."""

import heapq
from random import Random

import pytest

from qmgr.queues import key_wait_queues
from qmgr.queues.key_wait_queues import KeyWaitQueues

REFS_PER_PAGE = 2


@pytest.fixture
def db(queue_node, monkeypatch):
    monkeypatch.setattr(key_wait_queues, "REFS_PER_PAGE", REFS_PER_PAGE)
    return queue_node.store.db


def create_wait_queues(db, queue_name="ORDERS", *, are_messages_removed=False):
    return KeyWaitQueues(db, queue_name, lambda first_ref, last_ref: are_messages_removed)


def push_refs(wait_queues, refs):
    for ref in refs:
        wait_queues.push_ref("key", ref)


def pop_all_refs(wait_queues, key="key"):
    return list(iter(lambda: wait_queues.pop_ref(key), None))


@pytest.mark.parametrize("seed", range(3))
def test_refs_are_popped_in_the_order_of_a_heap_for_each_key(db, seed):
    random, wait_queues = Random(seed), create_wait_queues(db)
    expected_heaps = {"x": [], "y": []}
    for ref in random.sample(range(1000), 500):
        key = random.choice("xy")
        expected_heap = expected_heaps[key]
        if random.random() < 0.6:
            wait_queues.push_ref(key, ref)
            heapq.heappush(expected_heap, ref)
        else:
            assert wait_queues.pop_ref(key) == (heapq.heappop(expected_heap) if expected_heap else None)
    assert db.count_rows("scratch") > 0
    for key, expected_heap in expected_heaps.items():
        assert pop_all_refs(wait_queues, key) == sorted(expected_heap)
    assert db.count_rows("scratch") == 0


def test_long_wait_queue_is_spilled_without_a_sync(db):
    push_refs(create_wait_queues(db), range(100))
    assert db.count_rows("scratch") == 100 // REFS_PER_PAGE - 1
    assert not db.needs_sync


def test_pages_of_removed_messages_do_not_accumulate(db):
    push_refs(create_wait_queues(db, are_messages_removed=True), range(100))
    assert db.count_rows("scratch") == 1


def test_new_instance_deletes_only_the_pages_of_its_own_queue(db):
    other_wait_queues = create_wait_queues(db, "OTHER")
    push_refs(other_wait_queues, range(10))
    push_refs(create_wait_queues(db), range(10))
    assert create_wait_queues(db).pop_ref("key") is None
    assert pop_all_refs(other_wait_queues) == list(range(10))
    assert db.count_rows("scratch") == 0
