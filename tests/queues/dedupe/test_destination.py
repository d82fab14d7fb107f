"""The destination drops a second copy, and dead-letters a replay that it cannot check."""

import pytest
from msgspec.structs import replace

import qmgr
from qmgr.api.reasons import POSSIBLE_DUPLICATE_TEXT
from qmgr.store.horizons import MAX_RUNS
from tests.queues.dedupe.network import DAY

UNSTAMPED = {"stamp": None, "dedupe_scope": None}
with_and_without_stamp = pytest.mark.parametrize("envelope_changes", [{}, UNSTAMPED], ids=["stamped", "unstamped"])


def list_bodies(node, queue):
    return [message.body for message in node.consume_all(queue)]


@pytest.mark.parametrize("body", [b"sale", b"large" * 150_000], ids=["small", "large"])
def test_key_published_again_by_a_reinstalled_origin_is_delivered_once(network, body):
    hq, shop = network.hq, network.shop
    first_id = shop.api.publish("sale", body, source="till", dedupe_key="S1-17", headers={"attempt": 1})
    network.send_to_hq()
    assert [(message.id, message.dedupe_key) for message in hq.consume_all("erp")] == [(first_id, "S1-17")]
    hq.advance_time(DAY)
    shop.reinstall()
    second_id = shop.api.publish("sale", body, source="till", dedupe_key="S1-17", headers={"attempt": 2})
    network.send_to_hq()
    network.return_receipts()
    assert (list_bodies(hq, "erp"), list_bodies(hq, "crm")) == ([], [body])
    for copy in shop.api.trace(second_id)[0].copies:
        assert copy.remote_status == "cancelled"
        assert copy.reason.startswith(f"duplicate of {first_id}")
    hq.assert_store_valid()


@pytest.mark.parametrize(
    ("queue", "body", "envelope_changes"),
    [("ORDERS", b"other", {}), ("OTHER", b"same", {}), ("ORDERS", b"same", {"copy_id": 5})],
    ids=["another body", "another queue", "a moved copy"],
)
def test_same_key_is_delivered_if_anything_else_differs(network, queue, body, envelope_changes):
    network.shop.api.put("ORDERS@HQ", b"same", dedupe_key="k")
    network.send_to_hq()
    network.hq.api.put("ORDERS", b"same", dedupe_key="k")
    assert list_bodies(network.hq, "ORDERS") == [b"same"] * 2
    network.shop.reinstall()
    network.shop.api.put(f"{queue}@HQ", body, dedupe_key="k")
    network.send_to_hq(**envelope_changes)
    assert list_bodies(network.hq, queue) == [body]


def test_duplicates_do_not_count_towards_max_depth_in_a_partial_admission(network):
    def put_keys(keys):
        network.shop.api.put_many("SMALL@HQ", [qmgr.Outgoing(key.encode(), {"dedupe_key": key}) for key in keys])

    put_keys("ad")
    network.send_to_hq()
    network.hq.consume_all("SMALL")
    network.shop.reinstall()
    put_keys("abcedf")
    transfers = network.take_transfers(network.shop, network.hq)
    assert "is full" in network.deliver_transfers(transfers)[0]
    assert list_bodies(network.hq, "SMALL") == [b"b", b"c"]
    assert network.deliver_transfers(transfers) == [None]
    assert list_bodies(network.hq, "SMALL") == [b"e", b"f"]
    network.shop.reinstall()
    put_keys("abcdef")
    network.send_to_hq()
    assert list_bodies(network.hq, "SMALL") == []


def test_failed_message_keeps_its_dedupe_key(network):
    hq = network.hq
    hq.api.put_many("ORDERS", [qmgr.Outgoing(b"", {"dedupe_key": key}) for key in ("a", None, "c")])
    messages = hq.api.get("ORDERS", 3)
    assert [message.dedupe_key for message in messages] == ["a", None, "c"]
    hq.api.retry(messages[2])
    hq.api.ack(messages[:2])
    assert [message.dedupe_key for message in hq.consume_all("ORDERS")] == ["c"]


@with_and_without_stamp
def test_replay_behind_the_horizon_is_dead_lettered_once_and_a_later_one_is_delivered(network, envelope_changes):
    hq, shop = network.hq, network.shop
    shop.api.put("ORDERS@HQ", b"expired")
    expired_transfers = network.send_to_hq(**envelope_changes)
    shop.api.put("ORDERS@HQ", b"other priority", priority=1)
    hq.consume_all("ORDERS")
    hq.advance_time(8 * DAY)
    hq.assert_store_valid()
    shop.api.put("ORDERS@HQ", b"new")
    for _ in range(2):
        network.deliver_transfers(
            expired_transfers + network.take_transfers(shop, hq), replayed=True, **envelope_changes
        )
    assert list_bodies(hq, "ORDERS") == [b"new", b"other priority"]
    assert hq.list_dead_reasons() == [POSSIBLE_DUPLICATE_TEXT]


@pytest.mark.parametrize(("first_changes", "replay_changes"), [({}, UNSTAMPED), (UNSTAMPED, {})])
def test_replay_is_dead_lettered_when_only_one_of_the_two_transfers_is_stamped(network, first_changes, replay_changes):
    network.shop.api.put("ORDERS@HQ", b"")
    transfers = network.send_to_hq(**first_changes)
    network.hq.consume_all("ORDERS")
    network.hq.advance_time(8 * DAY)
    network.deliver_transfers(transfers, replayed=True, **replay_changes)
    assert network.hq.list_dead_reasons() == [POSSIBLE_DUPLICATE_TEXT]


def test_stamp_detects_an_expired_batch_that_is_not_marked_as_replayed(network):
    hq, shop = network.hq, network.shop
    shop.api.put("ORDERS@HQ", b"expired")
    shop.api.put("ORDERS@HQ", b"later")
    first_transfer, _ = network.send_to_hq()
    hq.consume_all("ORDERS")
    hq.advance_time(8 * DAY)
    shop.api.put("ORDERS@HQ", b"new")
    network.deliver_transfers([first_transfer, *network.take_transfers(shop, hq)])
    assert (list_bodies(hq, "ORDERS"), hq.list_dead_reasons()) == ([b"new"], [POSSIBLE_DUPLICATE_TEXT])


def test_deferred_messages_are_delivered_after_their_batch_record_expired(network):
    hq = network.hq
    network.shop.api.put_many("SMALL@HQ", [b"1", b"2", b"3"])
    (transfer,) = network.take_transfers(network.shop, hq)
    network.deliver_transfers([transfer])
    assert list_bodies(hq, "SMALL") == [b"1", b"2"]
    hq.advance_time(8 * DAY)
    network.deliver_transfers([replace(transfer, header=replace(transfer.header, skip_mask=b"\x03"))])
    assert list_bodies(hq, "SMALL") == [b"3"]


def test_horizon_of_a_stamped_batch_ignores_the_time_in_its_id(network):
    hq, shop = network.hq, network.shop
    shop.api.put("ORDERS@HQ", b"")
    network.send_to_hq(id=b"\xff" * 14 + bytes(2))
    hq.consume_all("ORDERS")
    hq.advance_time(8 * DAY)
    shop.api.put("ORDERS@HQ", b"new")
    network.deliver_transfers(network.take_transfers(shop, hq), replayed=True)
    assert list_bodies(hq, "ORDERS") == [b"new"]


def test_horizon_covers_unlisted_runs_and_excludes_a_reinstalled_origin(network):
    hq, shop = network.hq, network.shop
    transfers = []
    for run in range(MAX_RUNS + 2):
        shop.api.put("ORDERS@HQ", b"")
        (transfer,) = network.take_transfers(shop, hq)
        stamp = replace(transfer.header.envelope.stamp, run=run)
        network.deliver_transfers([transfer], stamp=stamp)
        transfers.append((transfer, stamp))
    hq.consume_all("ORDERS")
    hq.advance_time(8 * DAY)
    for transfer, stamp in transfers:
        network.deliver_transfers([transfer], replayed=True, stamp=stamp)
    shop.reinstall()
    shop.api.put("ORDERS@HQ", b"new")
    network.deliver_transfers(network.take_transfers(shop, hq), replayed=True)
    assert list_bodies(hq, "ORDERS") == [b"new"]
    assert len(hq.list_dead_reasons()) == len(transfers)


def test_content_that_does_not_match_its_envelope_is_dead_lettered(network):
    network.shop.api.put("ORDERS@HQ", b"body")
    network.send_to_hq(checksum=bytes(8))
    assert list_bodies(network.hq, "ORDERS") == []
    assert network.hq.broker.queues.counters.dead == 1
