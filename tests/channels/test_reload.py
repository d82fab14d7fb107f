"""Reloading a changed config while messages are pending."""

import signal
import socket

import pytest

import qmgr
from qmgr.api.operating import ListChannels, ListQueues, ShowChannels
from qmgr.config.units import split_address
from tests.harness import DeliveryChecker, wait_until
from tests.harness.files import TWO_NODES

TO_HQ = "SHOP1.TO.HQ"
SHOP2_CONFIG = '[nodes.SHOP2]\naddress = "<SHOP2>"\n[nodes.SHOP2.queues.PRICES]\n'


@pytest.fixture(scope="module")
def shared_nodes(module_network):
    cluster = module_network(TWO_NODES + SHOP2_CONFIG)
    return cluster.start("SHOP1", "HQ", "SHOP2")


@pytest.fixture
def nodes(shared_nodes):
    yield shared_nodes
    apply_config(TWO_NODES + SHOP2_CONFIG, *shared_nodes)


def apply_config(text, *nodes):
    nodes[0].network.write(text)
    for node in nodes:
        node.reload()


def check_delivery(shop, hq):
    message_id = shop.client.put("ORDERS@HQ", b"")
    assert hq.consume_messages("ORDERS", 1)[0].id == message_id


def test_only_changed_channel_restarts_and_keeps_its_history(nodes):
    shop, hq, _ = nodes
    check_delivery(shop, hq)
    (old_detail,) = shop.client.call(ShowChannels(TO_HQ))
    apply_config(TWO_NODES + SHOP2_CONFIG + "[nodes.HQ.queues.NEW]\n", shop, hq)
    assert len(shop.client.call(ShowChannels(TO_HQ))[0].transitions) == len(old_detail.transitions)
    apply_config(f'{TWO_NODES}{SHOP2_CONFIG}[nodes.SHOP1.channels."{TO_HQ}"]\nheartbeat = "7s"\n', shop, hq)
    check_delivery(shop, hq)
    (new_detail,) = shop.client.call(ShowChannels(TO_HQ))
    assert (new_detail.settings.heartbeat, new_detail.messages) == (7, old_detail.messages + 1)
    assert "its definition changed" in [transition.reason for transition in new_detail.transitions]


def test_new_alias_starts_its_channel_without_message(nodes):
    _, hq, _ = nodes
    assert hq.get_channel("HQ.TO.SHOP2").state == "inactive"
    apply_config(TWO_NODES + SHOP2_CONFIG + '[nodes.HQ.queues.TO_PRICES]\ntarget = "PRICES@SHOP2"\n', hq)
    hq.wait_for_state("HQ.TO.SHOP2", "running")


def test_node_address_can_change(nodes):
    shop, hq, _ = nodes
    check_delivery(shop, hq)
    apply_config((TWO_NODES + SHOP2_CONFIG).replace("<HQ>", "<MOVED>"), hq, shop)
    check_delivery(shop, hq)
    assert shop.get_channel(TO_HQ).address == hq.network.get_address("MOVED")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(split_address(hq.network.get_address("HQ")))


def test_pending_messages_follow_new_via_in_order(nodes):
    shop, hq, shop2 = nodes
    checker, unreachable_config = DeliveryChecker(), (TWO_NODES + SHOP2_CONFIG).replace("<HQ>", "<NOWHERE>")
    apply_config(unreachable_config, shop)
    checker.put_messages(shop.client, "ORDERS@HQ", 10)
    shop.wait_for_state(TO_HQ, "retrying")
    apply_config((TWO_NODES + SHOP2_CONFIG).replace('"<SHOP1>"', '"<SHOP1>"\nvia = "SHOP2"'), hq, shop2, shop)
    checker.put_messages(shop.client, "ORDERS@HQ", 10)
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()
    assert [channel.peer for channel in shop.client.call(ListChannels())] == ["SHOP2", "SHOP2"]
    assert shop2.get_channel("SHOP2.TO.HQ").messages >= 20


def test_messages_of_removed_queue_or_node_are_kept_reported_and_delivered_later(nodes):
    shop, _, shop2 = nodes
    local_checker, remote_checker = DeliveryChecker(), DeliveryChecker()
    apply_config(TWO_NODES + SHOP2_CONFIG.replace("<SHOP2>", "<NOWHERE>"), shop)
    local_checker.put_messages(shop.client, "PRICES", 3)
    remote_checker.put_messages(shop.client, "PRICES@SHOP2", 4)
    apply_config(TWO_NODES.replace("[nodes.SHOP1.queues.PRICES]", ""), shop)
    shop.stop()
    shop.start()
    assert {queue.name: queue.depth for queue in shop.client.call(ListQueues()) if queue.orphaned} == {
        "PRICES": 3,
        "SHOP2": 4,
    }
    assert {"PRICES", "SHOP2"} <= {problem.subject for problem in shop.get_status().problems}
    assert {channel.peer for channel in shop.client.call(ListChannels())} == {"HQ"}
    apply_config(TWO_NODES + SHOP2_CONFIG, shop)
    for checker, node in ((local_checker, shop), (remote_checker, shop2)):
        checker.drain_queue(node, "PRICES")
        checker.assert_delivered()


def test_invalid_config_is_reported_and_old_config_stays_active(nodes):
    shop, hq, _ = nodes
    shop.network.write(TWO_NODES + "[nodes.HQ.queues.NEW]\nmax_dept = 1\n")
    shop.process.send_signal(signal.SIGHUP)
    assert "max_depth" in wait_until(lambda: shop.get_status().config_error)
    assert "max_dept" in shop.run_cli("status").stdout
    assert shop.connect().node == "SHOP1"
    check_delivery(shop, hq)
    with pytest.raises(qmgr.ConfigError, match="max_dept"):
        shop.reload()
    with pytest.raises(qmgr.QmgrError, match="the port is in use by another process"):
        apply_config((TWO_NODES + SHOP2_CONFIG).replace("<SHOP1>", "<HQ>").replace('"<HQ>"', '"<MOVED>"', 1), shop)
    check_delivery(shop, hq)
    apply_config(TWO_NODES + SHOP2_CONFIG, shop)
    assert shop.get_status().config_error is None
