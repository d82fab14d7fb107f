"""Consecutive transfers are admitted together, with the result that they would have one at a time."""

import pytest
from msgspec.structs import replace

from qmgr.store.table import Table
from qmgr_channels.wire import Transfer


def put_unbatched_messages(network, queue, count, **options):
    """Put `count` messages on SHOP, each in a separate batch, and return their transfers."""
    for number in range(count):
        network.shop.api.put(f"{queue}@HQ", b"%d" % number, dedupe_key=f"key {number}", **options)
    return network.take_transfers(network.shop, network.hq)


def accept_transfer_group(network, transfers: list[Transfer]):
    result = get_inbound(network).accept_transfers(transfers)
    network.hq.run_until_idle()
    return result


def get_inbound(network):
    return network.hq.broker.inbound_stores.get_peer_store("SHOP")


def consume_numbers(network, queue="ORDERS"):
    return [int(message.body) for message in network.hq.consume_all(queue)]


def test_group_is_stored_in_order_with_few_searches(network, monkeypatch):
    transfers, searches, seek = put_unbatched_messages(network, "ORDERS", 60, expiry=3600), [], Table._seek
    with monkeypatch.context() as patch:
        patch.setattr(Table, "_seek", lambda *arguments, **options: searches.append(1) or seek(*arguments, **options))
        assert get_inbound(network).accept_transfers(transfers) == (60, None)
    assert len(searches) < 20
    assert get_inbound(network).get_position(transfers[0].subqueue_key) == transfers[-1].header.end
    network.hq.assert_store_valid()
    network.hq.api = network.hq.create_client()
    assert consume_numbers(network) == list(range(60))


@pytest.mark.parametrize("is_archived", [False, True])
def test_known_ids_within_group_are_dropped(network, is_archived):
    transfers = put_unbatched_messages(network, "ORDERS", 6)
    accept_transfer_group(network, transfers[1::2])
    assert consume_numbers(network) == [1, 3, 5]
    if is_archived:
        network.hq.advance_time(60)
        assert network.hq.count_rows("ids") == 0
    assert accept_transfer_group(network, transfers) == (6, None)
    assert consume_numbers(network) == [0, 2, 4]
    assert network.hq.broker.queues.counters.duplicates == 3


def test_id_repeated_within_group_is_stored_once(network):
    transfers = put_unbatched_messages(network, "ORDERS", 3)
    assert accept_transfer_group(network, [*transfers[:2], transfers[0], transfers[2]]) == (4, None)
    assert consume_numbers(network) == [0, 1, 2]


def test_dedupe_key_repeated_within_group_is_stored_once(network):
    transfers = put_unbatched_messages(network, "ORDERS", 2)
    network.shop.reinstall()
    network.shop.api = network.shop.create_client()
    transfers += put_unbatched_messages(network, "ORDERS", 3)
    assert accept_transfer_group(network, transfers) == (5, None)
    assert consume_numbers(network) == [0, 1, 2]
    assert network.hq.broker.queues.counters.duplicates == 2


def test_group_ends_at_max_depth(network):
    transfers = put_unbatched_messages(network, "SMALL", 5)
    assert accept_transfer_group(network, transfers) == (2, "queue SMALL@HQ is full (max_depth is 2)")
    assert get_inbound(network).get_position(transfers[0].subqueue_key) == transfers[1].header.end
    assert consume_numbers(network, "SMALL") == [0, 1]
    assert accept_transfer_group(network, transfers[2:])[0] == 2
    assert consume_numbers(network, "SMALL") == [2, 3]


def test_content_that_does_not_match_its_envelope_affects_only_its_batch(network):
    transfers = put_unbatched_messages(network, "ORDERS", 3)
    header = transfers[1].header
    transfers[1].header = replace(header, envelope=replace(header.envelope, checksum=bytes(8)))
    assert accept_transfer_group(network, transfers) == (3, None)
    assert consume_numbers(network) == [0, 2]
    assert network.hq.broker.queues.counters.dead == 1


def test_each_origin_within_group_is_checked(network):
    transfers = put_unbatched_messages(network, "ORDERS", 3)
    header = transfers[1].header
    transfers[1].header = replace(header, envelope=replace(header.envelope, origin="OTHER"))
    accepted_count, reason = accept_transfer_group(network, transfers)
    assert accepted_count == 1
    assert "does not make SHOP a hop for messages from OTHER" in reason
    assert consume_numbers(network) == [0]


def test_nearly_full_store_accepts_the_part_of_a_group_that_fits(network):
    for number in range(40):
        network.shop.api.put("ORDERS@HQ", b"%100000d" % number)
    transfers = network.take_transfers(network.shop, network.hq)
    network.hq.reconfigure(max_bytes="2MiB")
    accepted_count, reason = accept_transfer_group(network, transfers)
    assert 5 < accepted_count < 21
    assert "full" in reason
    assert consume_numbers(network) == list(range(accepted_count))
