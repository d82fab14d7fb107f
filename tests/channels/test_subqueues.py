"""Messages that are blocked, prioritized, expired or dead-lettered in transit."""

import os

import pytest

from qmgr.api.operating import ChangeMessages, ListMessages, StartChannels, StopChannels
from tests.harness import DeliveryChecker, wait_until
from tests.harness.files import FAST_RETRIES, TWO_NODES

TO_HQ = "SHOP1.TO.HQ"
CONFIG = TWO_NODES + "[nodes.HQ.queues.OTHER]\n"


@pytest.fixture(scope="module")
def shared_nodes(module_network):
    """SHOP1 and HQ, each with its own copy of the config."""
    shop_cluster = module_network(CONFIG)
    return *shop_cluster.start("SHOP1"), *module_network(CONFIG, shop_cluster.addresses).start("HQ")


@pytest.fixture
def nodes(shared_nodes):
    yield shared_nodes
    for node in shared_nodes:
        apply_config(node, CONFIG)


def apply_config(node, text):
    node.network.write(text)
    node.reload()


def build_config_with_orders_setting(setting):
    return CONFIG.replace("queues.ORDERS]", f"queues.ORDERS]\n{setting}")


def list_dead_letters(node):
    return node.client.call(ListMessages("DEAD")).messages


@pytest.mark.parametrize(
    ("text", "admitted_count", "expected_text"),
    [
        (build_config_with_orders_setting("max_depth = 7"), 7, "queue ORDERS@HQ is full (max_depth is 7)"),
        (build_config_with_orders_setting("put = false"), 0, "queue ORDERS@HQ is put-inhibited"),
        (CONFIG.replace("[nodes.HQ.queues.ORDERS]", ""), 0, "queue ORDERS@HQ does not exist"),
    ],
    ids=["full", "inhibited", "missing"],
)
def test_blocked_subqueue_keeps_order_and_does_not_block_others(nodes, text, admitted_count, expected_text):
    shop, hq = nodes
    checker = DeliveryChecker()
    apply_config(hq, text)
    for count, size in ((20, 10), (1, 600_000), (20, 10)):
        checker.put_messages(shop.client, "ORDERS@HQ", count, size)
    paused_channel = shop.wait_for_state(TO_HQ, "paused")
    assert (paused_channel.reason, paused_channel.pending) == (expected_text, 41 - admitted_count)
    for node in nodes:
        assert [(subqueue.destination, subqueue.reason) for subqueue in node.get_channel(TO_HQ).held] == [
            ("ORDERS@HQ", expected_text)
        ]
    other_id = shop.client.put("OTHER@HQ", b"")
    assert hq.consume_messages("OTHER", 1)[0].id == other_id
    if not admitted_count:
        apply_config(hq, CONFIG)
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()
    assert shop.wait_for_state(TO_HQ, "running").held == []


def test_high_priority_message_is_sent_before_backlog(nodes):
    shop, hq = nodes
    apply_config(shop, CONFIG.replace("[defaults.channel]", '[defaults.channel]\nmax_rate = "10KiB/s"'))
    backlog_ids = shop.client.put_many("ORDERS@HQ", [os.urandom(10_000) for _ in range(100)], priority=0)
    high_priority_id = shop.client.put("ORDERS@HQ", b"", priority=9)
    assert hq.consume_messages("ORDERS", 1)[0].id == high_priority_id
    assert hq.get_queue("ORDERS").depth == 0
    apply_config(shop, CONFIG)
    assert [message.id for message in hq.consume_messages("ORDERS", 100)] == backlog_ids


def test_expired_message_is_skipped_and_adjacent_messages_are_sent(nodes):
    shop, hq = nodes
    shop.client.call(StopChannels(TO_HQ, force=True))
    first_id = shop.client.put("ORDERS@HQ", b"", expiry=3600)
    expired_id = shop.client.put("ORDERS@HQ", b"", expiry=0.01)
    last_id = shop.client.put("ORDERS@HQ", b"")
    wait_until(lambda: shop.get_channel(TO_HQ).pending == 2)
    shop.client.call(StartChannels(TO_HQ))
    hq.wait_for_depth("ORDERS", 2)
    waiting_messages = hq.client.call(ListMessages("ORDERS")).messages
    assert 3500 < (waiting_messages[0].expires_at - waiting_messages[0].stored_at).total_seconds() < 3600
    assert [message.id for message in hq.consume_messages("ORDERS", 2)] == [first_id, last_id]
    assert shop.client.trace(expired_id)[0].copies[0].status == "cancelled"


def test_expiry_of_blocked_message_unblocks_its_subqueue(nodes):
    shop, hq = nodes
    apply_config(hq, build_config_with_orders_setting("put = false"))
    shop.client.put("ORDERS@HQ", b"", expiry=0.3)
    wait_until(
        lambda: (channel := shop.get_channel(TO_HQ)).pending == 0 and channel.state == "running" and not channel.held
    )
    assert hq.get_queue("ORDERS").depth == 0


def test_only_oversized_message_is_dead_lettered_and_can_be_resent(nodes):
    shop, hq = nodes
    shop.client.call(StartChannels(TO_HQ))
    shop.wait_for_state(TO_HQ, "running")
    apply_config(hq, CONFIG.replace('"<HQ>"', '"<HQ>"\nmax_message_size = "4KiB"'))
    before_id, large_id, after_id = shop.client.put_many("ORDERS@HQ", [b"1", bytes(5000), b"2"])
    assert [message.id for message in hq.consume_messages("ORDERS", 2)] == [before_id, after_id]
    (message,) = list_dead_letters(shop)
    assert (message.id, message.destination) == (large_id, "ORDERS@HQ")
    assert message.reason == "too large: HQ has a max_message_size of 4,096 bytes"
    apply_config(hq, CONFIG)
    assert "max_message_size changed on HQ" in shop.wait_for_state(TO_HQ, "inactive").reason
    assert shop.client.call(ChangeMessages("move", "DEAD")).count == 1
    assert [(message.id, message.body) for message in hq.consume_messages("ORDERS", 1)] == [(large_id, bytes(5000))]


def test_routing_loop_dead_letters_message_which_can_be_resent(network):
    def build_config(via):
        nodes = "".join(f'[nodes.{name}]\naddress = "<{name}>"\n' for name in "ABC")
        return f'insecure = true\n{FAST_RETRIES}{nodes}via = "{via}"\n[nodes.C.queues.Q]\n'

    first_cluster = network(build_config("B"))
    (node_a,), (node_b,) = first_cluster.start("A"), network(build_config("A"), first_cluster.addresses).start("B")
    message_id = node_a.client.put("Q@C", b"routing loop")
    dead_letter_node = wait_until(
        lambda: next((node for node in (node_a, node_b) if list_dead_letters(node)), None),
        lambda: (node_a.get_status(), node_b.get_status()),
    )
    assert [(message.id, "too many hops" in message.reason) for message in list_dead_letters(dead_letter_node)] == [
        (message_id, True)
    ]
    apply_config(node_b, first_cluster.text)
    (node_c,) = first_cluster.start("C")
    dead_letter_node.client.call(ChangeMessages("move", "DEAD"))
    assert node_c.consume_messages("Q", 1)[0].id == message_id
