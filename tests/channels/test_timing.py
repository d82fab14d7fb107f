"""Timeouts, backoff, slots, linger and flow control, on a simulated clock."""

import json
from itertools import pairwise
from random import Random

import pytest

from qmgr_channels import slots
from qmgr_channels.ping import Ping
from tests.channels.in_memory import TYPE_PAIRS, MemoryNetwork

RANDOM_BYTES = Random(0).randbytes(1 << 20)
JSON_BODY = json.dumps([{"order": number, "shop": "SHOP1", "total": number % 97} for number in range(25_000)]).encode()


def deliver_bodies(network, bodies, **settings):
    """Define a channel, put `bodies`, and return the simulated time until all have arrived."""
    network.define_channel("A", "B", **settings)
    for body in bodies:
        network["A"].put("B", body)
    return network.advance_until(lambda: len(network["B"].inbounds["A"].received_bodies) == len(bodies))


@pytest.mark.parametrize("pair", TYPE_PAIRS)
def test_both_ends_leave_running_after_three_missed_heartbeats(pair):
    network = MemoryNetwork()
    ends = network.define_channel("A", "B", pair, heartbeat=10)
    network["A"].put("B", b"1")
    network.advance_time(123)
    assert [end.state for end in ends] == ["running", "running"]
    network.drop_frames()
    network.refusing_addresses |= {"A", "B"}
    network.advance_until(lambda: all(end.state != "running" for end in ends), timeout=30)


def test_day_long_outage_uses_few_attempts_and_recovers_within_retry_max():
    network = MemoryNetwork()
    network.refusing_addresses.add("B")
    sender, _ = network.define_channel("A", "B", retry_max=30)
    network["A"].put("B", b"1")
    network.advance_time(86400)
    assert 86400 / 30 <= sender.attempts <= 86400 / 15 + 10
    assert sender.failing_since < 1
    attempt_times = [transition.at for transition in sender.transitions if transition.state == "binding"]
    assert len({round(later_time - earlier_time, 2) for earlier_time, later_time in pairwise(attempt_times)}) > 5, (
        "no jitter"
    )
    network.refusing_addresses.clear()
    network.advance_until(lambda: network["B"].inbounds["A"].received_bodies, timeout=30.2)


def test_attempt_at_unresponsive_address_reports_previous_failure():
    network = MemoryNetwork()
    network.unresponsive_addresses.add("B")
    sender, _ = network.define_channel("A", "B")
    network["A"].put("B", b"1")
    network.advance_time(30)
    assert (sender.state, sender.reason) == ("binding", "connecting to B; the last attempt failed: no reply within 20s")


def test_message_put_around_idle_timeout_is_sent():
    for step in range(-10, 20):
        network = MemoryNetwork()
        deliver_bodies(network, [b"1"], disconnect_after=5)
        network.advance_time(5 + step * 0.005)
        network["A"].put("B", b"2")
        network.advance_until(
            lambda network=network: network["B"].inbounds["A"].received_bodies == [b"1", b"2"], timeout=0.2
        )


def test_idle_channel_rebinds_periodically_to_detect_restored_peer():
    network = MemoryNetwork()
    deliver_bodies(network, [b"1"], disconnect_after=60)
    network.advance_time(70)
    network["B"].inbounds["A"].bodies_by_key.clear()
    network.advance_until(lambda: network["B"].inbounds["A"].received_bodies == [b"1", b"1"], timeout=200)


def test_restored_requester_gets_slot_without_new_messages():
    network = MemoryNetwork()
    network["A"].slot_limit = 1
    for peer in "BC":
        network.define_channel("A", peer, "server-requester")
        network["A"].put(peer, b"1")
        network.advance_time(10)
    network["B"].inbounds["A"].bodies_by_key.clear()
    network["B"].restart_process()
    network["B"].apply_specs()
    network.advance_until(lambda: network["B"].inbounds["A"].received_bodies == [b"1", b"1"], timeout=60)


@pytest.mark.parametrize("pair", TYPE_PAIRS)
def test_busy_channels_share_limited_slots_evenly(pair):
    network = MemoryNetwork(bandwidth=100_000)
    network["A"].slot_limit = 2
    ends = [network.define_channel("A", peer, pair)[0] for peer in "BCDEF"]
    for peer in "BCDEF":
        for _ in range(500):
            network["A"].put(peer, RANDOM_BYTES[:20_000])
    network.advance_time(100, lambda: sum(end.state in ("binding", "running", "stopping") for end in ends) > 2)
    delivered_counts = [len(network[peer].inbounds["A"].received_bodies) for peer in "BCDEF"]
    assert network.now == 100
    assert min(delivered_counts) > 0.75 * max(delivered_counts)
    assert sum(delivered_counts) > 0.85 * 2 * 100 * 100_000 / 20_000


def test_paused_channels_keep_slot_for_full_time_slice():
    network = MemoryNetwork()
    network["A"].slot_limit = 1
    ends = [network.define_channel("A", peer)[0] for peer in "BC"]
    for peer in "BC":
        network[peer].inbounds["A"].full_queues.add("Q")
        network["A"].put(peer, b"1")
    network.advance_time(10 * slots.TIME_SLICE)
    assert all(4 * 7 <= end.stats.transitions <= 7 * 7 for end in ends)


def test_unresponsive_peers_do_not_starve_reachable_peer_of_slots():
    network = MemoryNetwork()
    network["A"].slot_limit = 2
    network.unresponsive_addresses |= set("CDEFGH")
    for peer in "CDEFGH":
        network.define_channel("A", peer)
        network["A"].put(peer, b"1")
    network.advance_time(300)
    assert deliver_bodies(network, [b"1"]) < 0.2
    network.unresponsive_addresses.clear()
    network.advance_until(lambda: all(network[peer].inbounds["A"].received_bodies for peer in "CDEFGH"), timeout=50)


def test_lowered_slot_limit_applies_to_running_channels():
    network = MemoryNetwork()
    ends = [network.define_channel("A", peer, "server-requester")[0] for peer in "BCD"]
    network.advance_time(5)
    network["A"].slot_limit = 1
    network["A"].apply_specs()
    network.advance_time(5)
    assert sorted(end.state for end in ends) == ["running", "starting", "starting"]
    requesters = [network[peer].initiator.receiving_ends["A"] for peer in "BCD"]
    waiting_ends = [end for end in requesters if end.state == "requesting"]
    assert [(end.failing_since, "slot" in end.reason) for end in waiting_ends] == [(None, True)] * 2


def test_single_messages_in_quick_succession_share_frames():
    network = MemoryNetwork(latency=0.0001)
    deliver_bodies(network, [b"first"])
    initial_frame_count = network.frames_sent
    for _ in range(100):
        network["A"].put("B", b"x")
        network.advance_time(0.0003)
    network.advance_until(lambda: len(network["B"].inbounds["A"].received_bodies) == 101, timeout=0.003)
    assert network.frames_sent - initial_frame_count < 2 * 20


@pytest.mark.parametrize(("idle_fraction", "expects_linger"), [(0.2, True), (0.5, False)])
def test_only_saturated_node_lingers(idle_fraction, expects_linger):
    network = MemoryNetwork(latency=0.0001)
    deliver_bodies(network, [b"first"])
    received_bodies = network["B"].inbounds["A"].received_bodies
    waiting_counts = []
    for count in range(2, 152):
        network["A"].put("B", b"x")
        network.advance_time(0.001)
        network["A"].context.load.record_idle_time(network.now - 0.001 * idle_fraction, network.now)
        waiting_counts.append(count - len(received_bodies))
    assert (max(waiting_counts[-50:]) > 0) == expects_linger


def test_one_ineffective_linger_does_not_disable_lingering():
    network = MemoryNetwork(latency=0.0001)
    deliver_bodies(network, [b"first"])
    network["A"].put("B", b"lingers alone")
    network.advance_until(lambda: len(network["B"].inbounds["A"].received_bodies) == 2)
    initial_frame_count = network.frames_sent
    for _ in range(60):
        network["A"].put("B", b"x")
        network.advance_time(0.0003)
    assert network.frames_sent - initial_frame_count < 2 * 10


def test_linger_does_not_delay_synchronous_client():
    network = MemoryNetwork(latency=0.0001)
    deliver_bodies(network, [b"first"])
    started_at = network.now
    for count in range(2, 202):
        network["A"].put("B", b"x")
        network.advance_until(lambda count=count: len(network["B"].inbounds["A"].received_bodies) == count)
    assert network.now - started_at < 200 * 0.0002


def test_short_burst_saturates_high_latency_link():
    network = MemoryNetwork(latency=0.1, bandwidth=1_250_000)
    deliver_bodies(network, [b"first"])
    network.advance_time(10)
    for _ in range(5):
        network["A"].put("B", RANDOM_BYTES)
    assert (
        network.advance_until(lambda: len(network["B"].inbounds["A"].received_bodies) == 6)
        < 5 * len(RANDOM_BYTES) / 1_250_000 / 0.92
    )


def test_high_priority_message_precedes_backlog_without_starving_it():
    network = MemoryNetwork(latency=0.1, bandwidth=20_000)
    network.define_channel("A", "B")
    network["A"].put("B", RANDOM_BYTES, priority=0)
    network.advance_time(20)
    network["A"].put("B", b"urgent", priority=9)
    network.advance_until(lambda: network["B"].inbounds["A"].received_bodies == [b"urgent"], timeout=5)
    network.advance_until(lambda: len(network["B"].inbounds["A"].received_bodies) == 2, timeout=40)


@pytest.mark.parametrize(
    ("mode", "rate", "is_compressed"),
    [("on", 1e9, True), ("off", 1e5, False), ("auto", 1e5, True), ("auto", 1e9, False)],
)
def test_compression_depends_on_setting_and_bandwidth(mode, rate, is_compressed):
    network = MemoryNetwork(latency=0.0001, bandwidth=rate)
    count = 4
    deliver_bodies(network, [JSON_BODY] * count, compression=mode)
    size_ratio = network.bytes_sent / (count * len(JSON_BODY))
    assert size_ratio < 0.2 if is_compressed else size_ratio > 0.75
    assert network["B"].inbounds["A"].received_bodies == [JSON_BODY] * count


@pytest.mark.parametrize("rate", [2_000, 200_000])
def test_throughput_matches_max_rate(rate):
    network = MemoryNetwork()
    elapsed_seconds = deliver_bodies(network, [RANDOM_BYTES[: rate * 5]] * 4, max_rate=rate)
    assert network["A"].initiator.sending_ends["B"].stats.bytes / elapsed_seconds == pytest.approx(rate, rel=0.05)


def test_ping_fails_immediately_when_connection_ends():
    network, results = MemoryNetwork(), []
    sender, _ = network.define_channel("A", "B")
    network["A"].put("B", b"1")
    network.advance_until(lambda: sender.state == "running")
    Ping(sender, results.append)
    network.reset_connections()
    network.advance_until(lambda: results, timeout=1)
    network.advance_time(60)
    assert [result.partition(":")[0] for result in results] == ["the connection ended"]
