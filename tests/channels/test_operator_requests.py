"""Stop, start, reset and ping requests, on real daemons."""

import pytest

import qmgr
from qmgr.api.operating import PingChannels, ResetChannels, ShowChannels, StartChannels, StopChannels
from tests.harness import DeliveryChecker, wait_until
from tests.harness.files import TWO_NODES
from tests.harness.links import start_proxied_network

TO_HQ, TO_SHOP = "SHOP1.TO.HQ", "HQ.TO.SHOP1"


@pytest.fixture(scope="module")
def shared_nodes(module_network):
    with start_proxied_network(module_network) as nodes_and_proxy:
        yield nodes_and_proxy


@pytest.fixture
def running_pair(shared_nodes):
    shop, hq, proxy = shared_nodes
    proxy.clear_faults()
    for node in (hq, shop):
        node.client.call(StartChannels("*"))
    for node in (hq, shop):
        node.wait_for_state(TO_HQ, "running")
        node.wait_for_state(TO_SHOP, "running")
    return shared_nodes


def start_large_message(shop, hq, proxy):
    """Put a large message and then a small one, and return while a bandwidth limit keeps the first in flight."""
    checker, initial_byte_count = DeliveryChecker(), proxy.forwarded_bytes["upstream"]
    proxy.limit_rate(20_000)
    checker.put_messages(shop.client, "ORDERS@HQ", 1, 2 << 20)
    checker.put_messages(shop.client, "ORDERS@HQ", 1)
    wait_until(lambda: proxy.forwarded_bytes["upstream"] > initial_byte_count + 2000)
    return checker


@pytest.mark.parametrize("end", ["sending", "receiving"])
def test_stop_finishes_only_batch_in_flight(running_pair, end):
    shop, hq, proxy = running_pair
    checker, node = start_large_message(*running_pair), shop if end == "sending" else hq
    assert node.client.call(StopChannels(TO_HQ))[0].state == "stopping"
    shop.wait_for_state(TO_HQ, "stopping")
    proxy.clear_faults()
    assert "stopped by" in node.wait_for_state(TO_HQ, "stopped").reason
    assert (hq.get_queue("ORDERS").depth, shop.get_channel(TO_HQ).pending) == (1, 1)
    if node is hq:
        wait_until(lambda: f"{TO_HQ} is stopped on HQ (stopped by" in shop.get_channel(TO_HQ).reason)
        assert [problem.text.split()[0] for problem in hq.get_status().problems] == ["stopped"]
    node.client.call(StartChannels(TO_HQ))
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


@pytest.mark.parametrize("end", ["sending", "receiving"])
def test_forced_stop_is_immediate_and_loses_nothing(running_pair, end):
    shop, hq, proxy = running_pair
    checker, node = start_large_message(*running_pair), shop if end == "sending" else hq
    assert node.client.call(StopChannels(TO_HQ, force=True))[0].state == "stopped"
    assert (hq.get_queue("ORDERS").depth, shop.get_channel(TO_HQ).pending) == (0, 2)
    proxy.clear_faults()
    node.client.call(StartChannels(TO_HQ))
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


def test_start_cancels_unfinished_stop(running_pair):
    shop, hq, proxy = running_pair
    checker = start_large_message(*running_pair)
    shop.client.call(StopChannels(TO_HQ))
    assert "stopped by" not in shop.client.call(StartChannels(TO_HQ))[0].reason
    proxy.clear_faults()
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


def test_ping_reports_round_trip_or_error_without_changing_state(running_pair):
    shop, hq, proxy = running_pair
    for node in (shop, hq):
        assert [(item.error, item.round_trip > 0) for item in node.client.call(PingChannels("*"))] == [(None, True)] * 2
    shop.client.call(StopChannels(TO_HQ, force=True))
    hq.wait_for_state(TO_HQ, "inactive")
    assert shop.client.call(PingChannels(TO_HQ))[0].error is None
    assert "Ping the channel from SHOP1" in hq.client.call(PingChannels(TO_HQ))[0].error
    assert (shop.get_channel(TO_HQ).state, hq.get_channel(TO_HQ).state) == ("stopped", "inactive")
    proxy.stop_listening()
    assert shop.client.call(PingChannels(TO_HQ))[0].error == f"{proxy.address} refused the connection"


def test_pattern_selects_channels_and_unknown_name_gets_suggestion(running_pair):
    _, hq, _ = running_pair
    assert [item.name for item in hq.client.call(StopChannels("HQ.TO.*"))] == [TO_SHOP]
    with pytest.raises(qmgr.QmgrError, match=f"Did you mean {TO_SHOP}"):
        hq.client.call(StopChannels("HQ.TO.SHOP"))


def test_stop_persists_across_crash_reload_puts_and_reset(running_pair):
    shop, hq, _ = running_pair
    checker = DeliveryChecker()
    shop.client.call(StopChannels(TO_HQ))
    reason = shop.wait_for_state(TO_HQ, "stopped").reason
    shop.kill()
    shop.start()
    checker.put_messages(shop.client, "ORDERS@HQ", 3)
    shop.reload()
    shop.client.call(ResetChannels("*"))
    shop.wait_for_state(TO_SHOP, "running")
    (detail,) = shop.client.call(ShowChannels(TO_HQ))
    assert ([(item.state, item.reason) for item in detail.transitions], detail.pending) == ([("stopped", reason)], 3)
    shop.client.call(StartChannels(TO_HQ))
    shop.kill()
    shop.start()
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


def build_config(settings):
    return f'{TWO_NODES}[nodes.SHOP1.channels."{TO_HQ}"]\n{settings}\n'


def test_reset_skips_backoff_and_restarts_channel_stopped_by_retry_limit(network):
    cluster = network(build_config('retry_min = "1h"\nretry_max = "1h"\nretry_limit = 1'))
    (shop,) = cluster.start("SHOP1")
    first_attempt = shop.wait_for_state(TO_HQ, "retrying")
    shop.client.call(ResetChannels(TO_HQ))
    assert shop.wait_for_state(TO_HQ, "retrying").next_retry != first_attempt.next_retry
    shop.reload()
    stopped_channel = shop.wait_for_state(TO_HQ, "stopped")
    assert "retry_limit" in stopped_channel.reason and "refused the connection" in stopped_channel.reason
    assert stopped_channel.next_retry is None
    cluster.start("HQ")
    shop.client.call(ResetChannels(TO_HQ))
    shop.wait_for_state(TO_HQ, "running")


def test_messages_put_during_idle_close_are_all_sent(network):
    shop, hq = network(build_config('disconnect_after = "5ms"')).start("SHOP1", "HQ")
    for number in range(20):
        message_id = shop.client.put("ORDERS@HQ", b"")
        assert hq.consume_messages("ORDERS", 1)[0].id == message_id
        if number % 2:
            shop.wait_for_state(TO_HQ, "inactive")
    wait_until(lambda: "disconnect_after" in hq.get_channel(TO_HQ).reason)
