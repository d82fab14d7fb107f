"""Ids and dedupe keys are retained for the `history` period, with a bounded index size per message."""

import uuid

import pytest

import qmgr
from qmgr.api.messaging import Verdict
from qmgr.broker.index_health import get_index_metrics, get_index_problems
from qmgr.queues import retention
from qmgr.queues.copies import find_waiting_entry
from qmgr.store import dedupe_keys, id_buckets
from qmgr.store.id_buckets import SAMPLES_PER_SWEEP
from tests.queues.dedupe.network import DAY


def put_unbatched_messages(node, queue, count):
    """Put `count` messages, each in its own batch, and return their ids by dedupe key."""
    keys = [str(uuid.uuid4()) for _ in range(count)]
    return {key: node.api.put(queue, key.encode(), dedupe_key=key) for key in keys}


def put_keyed_batch(node, queue):
    node.api.put_many(queue, [qmgr.Outgoing(b"", {"dedupe_key": str(uuid.uuid4())}) for _ in range(200)])
    node.consume_all(queue)


def get_metric(node, name):
    return next(family.samples[0].value for family in get_index_metrics(node.broker.queues) if family.name == name)


def test_key_lasts_for_history_and_its_space_is_then_freed(create_network):
    hq = create_network(history_bytes="1KiB").hq
    ids = put_unbatched_messages(hq, "ORDERS", 100)
    hq.consume_all("ORDERS")
    hq.advance_time(7 * DAY - 60)
    hq.assert_store_valid()
    assert hq.count_rows("ids") == 0
    assert {key: hq.api.put("ORDERS", key.encode(), dedupe_key=key) for key in ids} == ids
    key, message_id = ids.popitem()
    for trace in (*hq.api.trace(key), *hq.api.trace(message_id)):
        assert (trace.id, trace.dedupe_key, trace.copies[0].status) == (message_id, key, "processed")

    hq.advance_time(DAY)
    assert hq.get_index_bytes() == 0
    assert hq.api.put("ORDERS", b"another body", dedupe_key=key) != message_id


@pytest.mark.slow
def test_unbatched_message_with_uuid_key_takes_at_most_150_bytes_on_both_nodes(network):
    message_count = 2000
    for _ in range(10):
        put_unbatched_messages(network.shop, "ORDERS@HQ", message_count // 10)
        network.send_to_hq()
        network.hq.consume_all("ORDERS")
        network.return_receipts()
        for node in (network.hq, network.shop):
            node.advance_time(60)
    assert network.hq.get_index_bytes() / message_count <= 150
    assert network.shop.get_index_bytes() / message_count <= 150


def test_key_of_a_waiting_message_outlasts_history(create_network):
    hq = create_network(history="1h").hq
    first_id = hq.api.put("ORDERS", b"", dedupe_key="waiting")
    hq.advance_time(DAY)
    assert hq.api.put("ORDERS", b"", dedupe_key="waiting") == first_id


def test_late_receipt_and_replay_find_an_archived_batch(network):
    hq, shop = network.hq, network.shop
    message_id = shop.api.publish("sale", b"", source="till", dedupe_key="S1-17")
    transfers = network.send_to_hq()
    for system in ("erp", "crm"):
        shop.advance_time(DAY)
        assert shop.count_rows("ids") == 0
        hq.consume_all(system)
        network.return_receipts()
    for _ in ("unarchived", "archived"):
        (trace,) = shop.api.trace("S1-17")
        assert (trace.id, [copy.remote_status for copy in trace.copies]) == (message_id, ["processed"] * 2)
        shop.advance_time(60)
    assert shop.count_rows("outcomes") == 0
    shop.assert_store_valid()

    hq.advance_time(DAY)
    network.deliver_transfers(transfers, replayed=True)
    assert (hq.consume_all("erp"), hq.list_dead_reasons(), hq.broker.queues.counters.duplicates) == ([], [], 2)


def test_colliding_key_hashes_cause_no_false_match(network, monkeypatch):
    monkeypatch.setattr(dedupe_keys, "xxh3_64_intdigest", lambda data: 1)
    hq, targets = network.hq, [(queue, key) for queue in ("ORDERS", "OTHER") for key in "abc"]
    ids = [hq.api.put(queue, b"", dedupe_key=key) for queue, key in targets]
    assert len(set(ids)) == len(targets)
    assert [hq.api.put(queue, b"", dedupe_key=key) for queue, key in targets] == ids


@pytest.mark.slow
def test_sweep_cost_does_not_grow_with_waiting_messages(network, monkeypatch):
    hq = network.hq
    monkeypatch.setattr(id_buckets, "BUCKET_SIZE", 4)
    for _ in range(1200):
        hq.api.put("ORDERS", b"")
    hq.advance_time(60)
    examined_ends = []

    def record_lookup(store, subqueue_number, end):
        examined_ends.append(end)
        return find_waiting_entry(store, subqueue_number, end)

    monkeypatch.setattr(retention, "find_waiting_entry", record_lookup)
    hq.run_until_idle(6)
    assert 0 < len(examined_ends) <= SAMPLES_PER_SWEEP + 4

    hq.consume_all("ORDERS")
    hq.advance_time(60)
    assert hq.count_rows("ids") == 0


@pytest.mark.slow
def test_full_index_warns_then_rejects_its_largest_contributor_until_history_is_lowered(create_network):
    hq = create_network(max_bytes="4MiB").hq
    first_id = hq.api.put("ORDERS", b"", dedupe_key="first")
    warned_batch_count = 0
    with pytest.raises(qmgr.NoSpace, match=r"ids and dedupe keys of queue ORDERS@HQ .* history=7d"):
        for _ in range(1000):
            put_keyed_batch(hq, "ORDERS")
            hq.run_until_idle(3)
            warned_batch_count += bool(list(get_index_problems(hq.broker.queues)))
    assert warned_batch_count > 50
    assert get_metric(hq, "qmgr_index_archive_ratio") > 0.6
    assert get_metric(hq, "qmgr_dedupe_window_seconds") == 7 * DAY
    assert hq.api.put("ORDERS", b"", dedupe_key="first") == first_id
    put_keyed_batch(hq, "OTHER")

    hq.advance_time(3600)
    hq.reconfigure(max_bytes="4MiB", history="10m")
    assert (hq.get_index_bytes(), list(get_index_problems(hq.broker.queues))) == (0, [])
    put_keyed_batch(hq, "ORDERS")
    hq.reconfigure(max_bytes="4MiB")
    assert 3500 < get_metric(hq, "qmgr_dedupe_window_seconds") < 3700


def test_messages_acked_one_by_one_share_an_outcome_row(network):
    hq = network.hq
    ids = hq.api.put_many("ORDERS", [b""] * 20)
    for index, message in enumerate(hq.api.get("ORDERS", 20)):
        hq.api.settle(message, Verdict.FAIL if index == 7 else Verdict.ACK)
    assert hq.count_rows("outcomes") == 2
    statuses = [hq.api.trace(message_id)[0].copies[0].status for message_id in ids]
    assert statuses == ["processed"] * 7 + ["error"] + ["processed"] * 12
