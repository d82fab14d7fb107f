"""Disconnects, silent packet loss and low bandwidth on the link between two daemons."""

import pytest

from qmgr.api.operating import ShowChannels
from tests.harness import DeliveryChecker, wait_until
from tests.harness.links import start_proxied_network

SHOP_TO_HQ, HQ_TO_SHOP = "SHOP1.TO.HQ", "HQ.TO.SHOP1"


def get_transitions(node, name):
    return node.client.call(ShowChannels(name))[0].transitions


def assert_delivered_once(checker, shop, hq):
    """Wait until no message is unconfirmed, so that no duplicate can be in flight, then check the deliveries."""
    wait_until(lambda: shop.get_channel(SHOP_TO_HQ).pending == 0, lambda: shop.get_channel(SHOP_TO_HQ))
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


@pytest.fixture(scope="module")
def long_heartbeat_network(module_network):
    """Yield proxied nodes with a 10-minute heartbeat, so that no test can pass through a heartbeat timeout."""
    with start_proxied_network(module_network, 'heartbeat = "10m"') as nodes_and_proxy:
        yield nodes_and_proxy


@pytest.fixture
def healthy_network(long_heartbeat_network):
    shop, hq, proxy = long_heartbeat_network
    proxy.clear_faults()
    shop.client.put("ORDERS@HQ", b"")
    hq.consume_messages("ORDERS", 1)
    wait_until(lambda: shop.get_channel(SHOP_TO_HQ).pending == 0)
    return long_heartbeat_network


def test_repeated_mid_frame_disconnects_cause_no_loss_or_duplicates(healthy_network):
    shop, hq, proxy = healthy_network
    checker, initial_connection_count = DeliveryChecker(), proxy.connection_count
    proxy.stop_listening()
    for count in range(1, 60):
        checker.put_messages(shop.client, "ORDERS@HQ", count, 300)
    proxy.clear_faults()
    proxy.cut_after(70_001)
    proxy.cut_connections()
    assert_delivered_once(checker, shop, hq)
    assert proxy.connection_count > initial_connection_count + 5


def test_lost_confirmation_does_not_duplicate_batch(healthy_network):
    shop, hq, proxy = healthy_network
    checker = DeliveryChecker()
    proxy.drop_downstream()
    checker.put_messages(shop.client, "ORDERS@HQ", 100)
    hq.wait_for_depth("ORDERS", 100)
    checker.drain_queue(hq, "ORDERS")
    assert shop.get_channel(SHOP_TO_HQ).pending == 100
    sent_count = shop.get_channel(SHOP_TO_HQ).messages
    proxy.clear_faults()
    assert_delivered_once(checker, shop, hq)
    assert shop.get_channel(SHOP_TO_HQ).messages == sent_count


def test_new_connection_replaces_half_open_connection(healthy_network):
    shop, hq, proxy = healthy_network
    orders_checker, prices_checker = DeliveryChecker(), DeliveryChecker()
    shop.wait_for_state(HQ_TO_SHOP, "running")
    proxy.close_client_side()
    orders_checker.put_messages(shop.client, "ORDERS@HQ", 10)
    prices_checker.put_messages(hq.client, "PRICES@SHOP1", 10)
    assert_delivered_once(orders_checker, shop, hq)
    prices_checker.drain_queue(shop, "PRICES")
    prices_checker.assert_delivered()
    for name in (SHOP_TO_HQ, HQ_TO_SHOP):
        assert "replaced by a new connection from SHOP1" in [
            transition.reason for transition in get_transitions(hq, name)[-6:]
        ]


def test_large_transfer_resumes_across_repeated_disconnects(healthy_network):
    shop, hq, proxy = healthy_network
    checker, initial_bytes, size = DeliveryChecker(), proxy.forwarded_bytes["upstream"], 4 << 20
    proxy.cut_after(size // 8)
    checker.put_messages(shop.client, "ORDERS@HQ", 1, size)
    assert_delivered_once(checker, shop, hq)
    assert proxy.forwarded_bytes["upstream"] - initial_bytes < 1.6 * size


@pytest.mark.parametrize(
    ("settings", "is_compressed"),
    [('compression = "on"', True), ('compression = "off"', False), ('max_rate = "500KiB/s"', True)],
)
def test_compression_follows_channel_settings(healthy_network, settings, is_compressed):
    shop, hq, proxy = healthy_network
    original_config, bodies = (
        shop.network.text,
        [b'{"order": %d, "shop": "SHOP1"} ' % number * 30 for number in range(2000)],
    )
    shop.network.write(original_config.replace("[defaults.channel]", f"[defaults.channel]\n{settings}"))
    shop.reload()
    initial_bytes = proxy.forwarded_bytes["upstream"]
    shop.client.put_many("ORDERS@HQ", bodies)
    assert [message.body for message in hq.consume_messages("ORDERS", len(bodies))] == bodies
    size_ratio = (proxy.forwarded_bytes["upstream"] - initial_bytes) / sum(map(len, bodies))
    shop.network.write(original_config)
    shop.reload()
    assert size_ratio < 0.2 if is_compressed else size_ratio > 1


@pytest.fixture(scope="module")
def short_heartbeat_network(module_network):
    with start_proxied_network(module_network, 'heartbeat = "400ms"') as nodes_and_proxy:
        yield nodes_and_proxy


@pytest.mark.parametrize(
    "directions",
    [("upstream",), pytest.param(("downstream",), marks=pytest.mark.slow), ("upstream", "downstream")],
    ids="+".join,
)
def test_both_ends_detect_silent_packet_loss_by_heartbeat_timeout(short_heartbeat_network, directions):
    shop, hq, proxy = short_heartbeat_network
    checker, channel_ends = (
        DeliveryChecker(),
        [(node, name) for node in (shop, hq) for name in (SHOP_TO_HQ, HQ_TO_SHOP)],
    )
    checker.put_messages(shop.client, "ORDERS@HQ", 5)
    running_since = {(node, name): node.wait_for_state(name, "running").since for node, name in channel_ends}
    proxy.drop_traffic(*directions)
    checker.put_messages(shop.client, "ORDERS@HQ", 5)
    for node, name in channel_ends:
        wait_until(
            lambda node=node, name=name: any(
                transition.at >= running_since[node, name]
                and "no data received for 3 heartbeats of 0.4s" in transition.reason
                for transition in get_transitions(node, name)
            ),
            lambda node=node, name=name: get_transitions(node, name),
        )
        assert node.get_channel(name).state != "running"
    proxy.clear_faults()
    assert_delivered_once(checker, shop, hq)


@pytest.mark.slow
def test_slow_link_does_not_time_out_or_block_other_subqueues(network):
    with start_proxied_network(network, 'heartbeat = "1s"', "[nodes.HQ.queues.URGENT]") as (shop, hq, proxy):
        checker = DeliveryChecker()
        proxy.limit_rate(20 << 10)
        checker.put_messages(shop.client, "ORDERS@HQ", 1, 200 << 10)
        shop.wait_for_state(SHOP_TO_HQ, "running")
        transition_count = len(get_transitions(shop, SHOP_TO_HQ))
        shop.client.put("URGENT@HQ", b"small")
        hq.consume_messages("URGENT", 1)
        assert hq.get_queue("ORDERS").depth == 0
        assert_delivered_once(checker, shop, hq)
        assert get_transitions(shop, SHOP_TO_HQ)[transition_count:] == []


def test_outage_is_reported_with_limited_logging_and_recovers_automatically(network):
    with start_proxied_network(network) as (shop, hq, proxy):
        shop.network.write(shop.network.text.replace('"200ms"', '"20ms"'))
        shop.reload()
        checker = DeliveryChecker()
        proxy.stop_listening()
        checker.put_messages(shop.client, "ORDERS@HQ", 3)
        first_status = shop.wait_for_state(SHOP_TO_HQ, "retrying")
        wait_until(lambda: shop.get_channel(SHOP_TO_HQ).attempts > 40)
        later_status = shop.wait_for_state(SHOP_TO_HQ, "retrying")
        assert later_status.reason == f"{proxy.address} refused the connection"
        assert abs((later_status.since - first_status.since).total_seconds()) < 0.02
        assert (later_status.pending, later_status.since < later_status.next_retry) == (3, True)
        assert len([line for line in shop.read_log_events("channel") if line["channel"] == SHOP_TO_HQ]) < 15
        proxy.clear_faults()
        assert_delivered_once(checker, shop, hq)
        recovered_status = shop.get_channel(SHOP_TO_HQ)
        assert (recovered_status.state, recovered_status.next_retry, recovered_status.attempts) == ("running", None, 0)
        assert recovered_status.since > later_status.since
