"""Nodes with inconsistent configs: both ends report why they cannot connect."""

import socket

import pytest

from qmgr.config.units import split_address
from tests.harness import wait_until
from tests.harness.files import TWO_NODES

TO_HQ = "SHOP1.TO.HQ"


def get_problem_text(node):
    return " ".join(problem.text for problem in node.get_status().problems)


def test_mismatched_name_or_type_is_rejected_until_configs_agree(network):
    def build_config(name, channel_type):
        return f'{TWO_NODES}[nodes.SHOP1.channels.{name}]\ntype = "{channel_type}"\n'

    hq_cluster = network(build_config("LINK", "sender"))
    shop_cluster = network(build_config("LYNK", "sender"), hq_cluster.addresses)
    (hq,), (shop,) = hq_cluster.start("HQ"), shop_cluster.start("SHOP1")
    message_id = shop.client.put("ORDERS@HQ", b"")
    expected_text = "HQ has no channel named LYNK: its channel is named LINK"
    wait_until(
        lambda: (
            expected_text in shop.get_channel("LYNK").reason
            and expected_text in hq.get_channel("LINK").reason
            and expected_text in get_problem_text(hq)
        )
    )
    problem_text = wait_until(lambda: expected_text in (text := get_problem_text(shop)) and text)
    assert "running?" not in problem_text

    shop_cluster.write(build_config("LINK", "requester"))
    shop.reload()
    expected_text = "type receiver on HQ and type requester on SHOP1"
    wait_until(
        lambda: expected_text in shop.get_channel("LINK").reason and expected_text in hq.get_channel("LINK").reason
    )

    shop_cluster.write(hq_cluster.text)
    shop.reload()
    assert hq.consume_messages("ORDERS", 1)[0].id == message_id
    assert hq.get_status().problems == []


@pytest.mark.parametrize("tls_node", ["SHOP1", "HQ"])
def test_plaintext_and_tls_nodes_both_report_insecure_setting(network, tls_node):
    plaintext_cluster = network(TWO_NODES)
    tls_cluster = network(TWO_NODES.replace("insecure = true", ""), plaintext_cluster.addresses)
    tls_cluster.issue_certificates()
    shop, hq = [(tls_cluster if name == tls_node else plaintext_cluster)[name].launch() for name in ("SHOP1", "HQ")]
    shop.wait_until_up().client.put("ORDERS@HQ", b"")
    hq.wait_until_up()
    wait_until(lambda: "insecure = true" in shop.get_channel(TO_HQ).reason, lambda: shop.get_channel(TO_HQ))
    wait_until(lambda: "insecure = true" in get_problem_text(hq), lambda: get_problem_text(hq))
    assert hq.get_queue("ORDERS").depth == 0


def test_port_check_is_not_reported_as_rejected_client(network):
    cluster = network(TWO_NODES.replace("insecure = true", ""))
    cluster.issue_certificates()
    shop, hq = cluster.start("SHOP1", "HQ")
    socket.create_connection(split_address(cluster.get_address("HQ"))).close()
    shop.client.put("ORDERS@HQ", b"")
    hq.consume_messages("ORDERS", 1)
    assert hq.read_log_events("caller refused") == []
