"""The hash index against a dictionary, through flushes, merges, expiry and restarts."""

from random import Random

import pytest

from qmgr.maintenance.verify import verify_directory
from qmgr.store import filter_builder, hash_index
from qmgr.store.dedupe_keys import MESSAGE_ID_SIZE
from qmgr.store.hash_filter import SHARD_COUNT, HashFilter, compute_word_count
from qmgr.store.hash_index import HashIndex

PERIOD = 1000


@pytest.mark.parametrize("seed", range(3))
def test_entries_are_found_until_they_expire(network, monkeypatch, seed):
    for name, value in {"_CHUNK_BYTES": 40, "_MAX_LOG_ENTRIES": 40, "_MIN_RUN_ENTRIES": 5}.items():
        monkeypatch.setattr(hash_index, name, value)
    for name, value in {"_MIN_UNSAVED_ENTRIES": 100, "_HASHES_PER_STEP": 300, "_STORED_SHARDS_PER_STEP": 400}.items():
        monkeypatch.setattr(filter_builder, name, value)
    monkeypatch.setattr(filter_builder, "_MIN_CAPACITY", 64)
    random, db = Random(seed), network.hq.store.db
    index, added_entries = HashIndex(db, "key_hashes", 2), []
    shared_hashes = [0, (1 << 64) - 1, random.getrandbits(64)]

    def retain_first_value(entries):
        return [entry for entry in entries if entry.endswith(bytes(2))]

    for now in range(0, 3 * PERIOD, 10):
        hashes = [random.getrandbits(64) for _ in range(random.randrange(12))] + [random.choice(shared_hashes)]
        index.add(hashes, [now.to_bytes(2)] * len(hashes), now)
        added_entries += [(hash_value, now) for hash_value in hashes]
        for _ in range(random.randrange(3)):
            index.run_maintenance_step(now, now - PERIOD, retain_first_value)
        if random.random() < 0.05:
            index = HashIndex(db, "key_hashes", 2)
        unexpired_entries = [pair for pair in added_entries if pair[1] >= now - PERIOD or pair[1] == 0]
        for hash_value, added_at in random.choices(unexpired_entries, k=5):
            assert index.select_possible([hash_value]) == {hash_value}
            assert added_at.to_bytes(2) in index.iter_values(hash_value)
    for hash_value, added_at in unexpired_entries:
        assert added_at.to_bytes(2) in index.iter_values_by_prefix(hash_value.to_bytes(8)[:6])

    while index.run_maintenance_step(10 * PERIOD, 9 * PERIOD, retain_first_value):
        pass
    assert set(index.iter_values_by_prefix(b"")) == {bytes(2)}


def test_full_filter_has_no_false_negatives_and_few_false_positives():
    random, hash_filter = Random(0), HashFilter()
    for index in range(SHARD_COUNT):
        hash_filter.reset_shard(index, compute_word_count(40_000))
    added_hashes, unknown_hashes = ([random.getrandbits(64) for _ in range(40_000)] for _ in range(2))
    hash_filter.add_hashes(added_hashes)
    assert hash_filter.select_possible(added_hashes) == added_hashes
    assert len(hash_filter.select_possible(unknown_hashes)) < 0.01 * len(unknown_hashes)


def add_random_hashes(index, random, count):
    hashes = [random.getrandbits(64) for _ in range(count)]
    index.add(hashes, [bytes(2)] * count, 0)
    return hashes


def finish_maintenance(index, now=0):
    while index.run_maintenance_step(now, now - PERIOD):
        pass


def test_runs_are_merged_while_every_iteration_adds_entries(network, monkeypatch):
    monkeypatch.setattr(hash_index, "_MIN_RUN_ENTRIES", 5)
    random, db = Random(0), network.hq.store.db
    index = HashIndex(db, "key_hashes", 2)
    for _ in range(300):
        add_random_hashes(index, random, 10)
        index.run_maintenance_step(0, -PERIOD)
    assert len(db.open_table("key_hashes", hash_index.RUN_PREFIX).keys()) < 24


def test_reopened_index_hashes_only_the_entries_that_its_snapshot_lacks(network, monkeypatch):
    monkeypatch.setattr(filter_builder, "_MIN_UNSAVED_ENTRIES", 1000)
    random, db = Random(0), network.hq.store.db
    index, added_hashes = HashIndex(db, "key_hashes", 2), []
    for count in (20_000, 600):
        added_hashes += add_random_hashes(index, random, count)
        finish_maintenance(index)
    rehashed_values, add_hashes = set(), HashFilter.add_hashes
    monkeypatch.setattr(
        HashFilter, "add_hashes", lambda *arguments: (rehashed_values.update(arguments[1]), add_hashes(*arguments))
    )
    index = HashIndex(db, "key_hashes", 2)
    finish_maintenance(index)
    assert rehashed_values == set(added_hashes[-600:])
    assert index.select_possible(added_hashes) == set(added_hashes)
    assert len(index.select_possible([random.getrandbits(64) for _ in range(1000)])) < 20

    finish_maintenance(index, now=10 * PERIOD)
    assert db.open_table("key_hashes", filter_builder.SHARD_PREFIX).keys() == []


def test_skewed_hashes_are_found_and_do_not_lengthen_a_step(network, monkeypatch):
    monkeypatch.setattr(filter_builder, "_HASHES_PER_STEP", 500)
    db, hashes = network.hq.store.db, list(range(20_000))
    HashIndex(db, "key_hashes", 2).add(hashes, [bytes(2)] * len(hashes), 0)
    counts, add_hashes = [], HashFilter.add_hashes
    monkeypatch.setattr(
        HashFilter, "add_hashes", lambda *arguments: (counts.append(len(arguments[1])), add_hashes(*arguments))
    )
    index = HashIndex(db, "key_hashes", 2)
    finish_maintenance(index)
    assert max(counts) < 3000
    assert index.select_possible(hashes) == set(hashes)


def test_verify_reports_a_snapshot_that_lacks_a_hash(network, monkeypatch):
    monkeypatch.setattr(filter_builder, "_MIN_UNSAVED_ENTRIES", 100)
    hq = network.hq
    index = HashIndex(hq.store.db, "key_hashes", MESSAGE_ID_SIZE)
    index.add(list(range(0, 1 << 64, 1 << 54)), [bytes(MESSAGE_ID_SIZE)] * 1024, 0)
    while hq.store.db.count_rows("key_hashes") < SHARD_COUNT:
        finish_maintenance(index)
    hq.assert_store_valid()
    hq.store.db.open_table("key_hashes", filter_builder.SHARD_PREFIX).put(bytes(8), bytes(8))
    hq.broker.write_checkpoint()
    hq.close()
    (finding,) = verify_directory(hq.store.db.directory).findings
    hq._start()
    assert "The Bloom filter in key_hashes lacks hashes" in str(finding)
