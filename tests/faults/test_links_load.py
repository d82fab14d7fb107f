"""Channels under load: many peers, message bursts and very large messages."""

import filecmp
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import qmgr
from benchmarks.servers import raise_open_file_limit
from qmgr import Client, config
from qmgr.client.local_connection import LocalConnection
from tests.harness import DeliveryChecker, wait_until
from tests.harness.files import TWO_NODES
from tests.harness.links import read_anonymous_memory
from tests.harness.pages import ROOT
from tests.harness.waiting import repeat_in_background


@contextmanager
def run_nodes_in_one_process(net, names):
    command = [sys.executable, "-m", "benchmarks.many_nodes", net.path, *names]
    with (
        (net.directory / "shops.log").open("w") as log,
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            assert process.stdout.readline() == b"up\n"
            yield
        finally:
            process.kill()


def build_hub_config(shops, hub_settings=""):
    header = 'insecure = true\n[defaults.channel]\nretry_max = "1s"\n[defaults.node]\nvia = "HQ"\n'
    return (
        f'{header}[nodes.HQ]\naddress = "<HQ>"\n{hub_settings}\n[nodes.HQ.queues.ORDERS]\n[nodes.HQ.queues.LOCAL]\n'
        + "".join(f"[nodes.{shop}.queues.PRICES]\n" for shop in shops)
    )


@pytest.mark.parametrize("shop_count", [20, pytest.param(300, marks=[pytest.mark.slow, pytest.mark.timeout(600)])])
def test_simultaneous_reconnects_succeed_while_local_puts_are_served(network, shop_count):
    raise_open_file_limit()
    names = [f"SHOP{number}" for number in range(shop_count)]
    net, orders_checker, local_checker = network(build_hub_config(names)), DeliveryChecker(), DeliveryChecker()
    (hq,) = net.start("HQ")
    with run_nodes_in_one_process(net, names):
        wait_until(lambda: hq.get_status().channels.get("running") == shop_count, timeout=200)
        nodes = config.load_network(net.path).nodes
        shops = [Client(LocalConnection(nodes[name].data, name, 200), 0) for name in names]
        hq.kill()
        puts = [
            (body, shop.put_nowait("ORDERS@HQ", body))
            for shop in shops
            for body in [orders_checker.create_body(shop.node, 100) for _ in range(20)]
        ]
        for body, put in puts:
            orders_checker.record_outcome(body, "accepted", put.result())
        for shop in shops:
            shop.close()
        hq.start()

        def are_all_channels_running():
            assert local_checker.put_messages(hq.client, "LOCAL") == "accepted"
            return hq.get_status().channels.get("running") == 2 * shop_count

        wait_until(are_all_channels_running, lambda: hq.get_status().channels, timeout=200)
        for checker, queue in ((orders_checker, "ORDERS"), (local_checker, "LOCAL")):
            checker.drain_queue(hq, queue)
            checker.assert_delivered()


def test_nodes_behind_nat_are_all_served_with_fewer_slots_than_channels(network):
    names = [f"SHOP{number}" for number in range(6)]
    net = network(build_hub_config(names, "max_active_channels = 2"))
    (hq,) = net.start("HQ")
    with run_nodes_in_one_process(net, names):
        for _ in range(2):
            for name in names:
                hq.client.put(f"PRICES@{name}", name.encode())

            def is_backlog_empty():
                status = hq.get_status()
                assert status.channels.get("running", 0) <= 2
                return status.waiting == 0

            wait_until(is_backlog_empty)
        for name in names:
            with qmgr.connect(net.path, name) as shop:
                assert [message.body for message in shop.get("PRICES", 10)] == [name.encode()] * 2


@contextmanager
def track_memory_growth(*nodes):
    """Yield a list that is updated with each node's peak memory growth, in MiB."""
    baselines, growth = [*map(read_anonymous_memory, nodes)], [0] * len(nodes)

    def sample_memory():
        growth[:] = (
            max(peak, read_anonymous_memory(node) - baseline)
            for peak, node, baseline in zip(growth, nodes, baselines, strict=True)
        )

    with repeat_in_background(sample_memory, 0.005):
        yield growth


@pytest.mark.slow
def test_bidirectional_bursts_without_consumer_do_not_deadlock_or_exhaust_memory(network):
    text = TWO_NODES.replace("queues.ORDERS]", "queues.ORDERS]\nmax_depth = 8000")
    shop, hq = network(text).start("SHOP1", "HQ")
    orders_checker, prices_checker = DeliveryChecker(), DeliveryChecker()

    def put_burst(checker, node, queue):
        client = node.connect()
        return {checker.put_messages(client, queue, 100, 10_000) for _ in range(150)}

    with track_memory_growth(shop, hq) as growth, ThreadPoolExecutor(2) as pool:
        futures = (
            pool.submit(put_burst, orders_checker, shop, "ORDERS@HQ"),
            pool.submit(put_burst, prices_checker, hq, "PRICES@SHOP1"),
        )
        assert [future.result() for future in futures] == [{"accepted"}] * 2
        shop.wait_for_depth("PRICES", 15_000)
        shop.wait_for_state("SHOP1.TO.HQ", "paused")
    assert max(growth) < 64
    for checker, node, queue in ((orders_checker, hq, "ORDERS"), (prices_checker, shop, "PRICES")):
        checker.drain_queue(node, queue)
        checker.assert_delivered()


@pytest.mark.slow
def test_max_size_message_crosses_hop_in_bounded_memory(network, tmp_path):
    net = network(f'{TWO_NODES}[nodes.SHOP2]\nvia = "SHOP1"\n')
    nodes = shop, _, hq = net.start("SHOP2", "SHOP1", "HQ")
    sent_path, received_path = tmp_path / "sent", tmp_path / "received"
    sent_path.write_bytes(os.urandom(128 << 20))
    with track_memory_growth(*nodes) as growth, sent_path.open("rb") as source, received_path.open("wb") as sink:
        shop.client.put("ORDERS@HQ", source, headers={"name": "x" * 1000})
        (message,) = hq.client.get("ORDERS", wait=100, stream=True)
        hq.client.read_body(message, sink.write)
    is_identical = filecmp.cmp(sent_path, received_path, shallow=False)
    sent_path.unlink()
    received_path.unlink()
    assert is_identical
    assert max(growth) < 64, growth


@pytest.mark.slow
def test_node_releases_memory_after_burst(network):
    shop, hq = network(TWO_NODES).start("SHOP1", "HQ")
    baseline = read_anonymous_memory(shop)
    shop.client.put_many("ORDERS@HQ", [os.urandom(1 << 20) for _ in range(64)])
    hq.wait_for_depth("ORDERS", 64)
    wait_until(lambda: read_anonymous_memory(shop) < baseline + 4, "SHOP1's memory to shrink")
