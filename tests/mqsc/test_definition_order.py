"""Definitions that IBM MQ accepts although they cannot be used yet."""

import socket

import pytest

import qmgr
from qmgr.api.operating import ListQueues
from tests.harness.in_process import InProcessNode

HOST = socket.gethostname().lower()
RECEIVER = "DEF CHL(HQ.TO.SHOP) CHLTYPE(RCVR)"


def test_queue_with_maxdepth_0_is_defined_and_always_full(runner, tmp_path):
    network = runner.apply("DEF QL(Q) MAXDEPTH(0)")
    assert "MAXDEPTH(0)" in runner.invoke("DIS QL(Q) MAXDEPTH").stdout
    assert "must accept every" in runner.invoke("ALTER QL(DEAD) MAXDEPTH(0)").stdout
    node = InProcessNode(tmp_path, network.text)
    with pytest.raises(qmgr.QueueFull, match="max_depth is 0"):
        node.create_client().put("Q", b"1")
    node.close()


def test_transmission_queue_without_a_channel_is_listed(runner, tmp_path):
    node = InProcessNode(tmp_path, runner.apply("DEF QL(DEPOT) USAGE(XMITQ)\nDEF QL(SHOP) USAGE(XMITQ)").text)
    queues = [queue for queue in node.create_client().call(ListQueues()) if queue.kind == "transmission"]
    assert [(queue.name, queue.target) for queue in queues] == [("SHOP", "SHOP"), ("DEPOT", None)]
    node.close()


def get_shop_addresses(network):
    return *network.nodes["SHOP"].addresses, network.nodes["SHOP"].listen


def test_receiver_gets_the_default_port_until_a_listener_is_defined(runner):
    assert get_shop_addresses(runner.apply(RECEIVER, node="SHOP")) == (f"{HOST}:1414", "0.0.0.0:1414")
    network = runner.apply("DEF LISTENER(L) TRPTYPE(TCP) PORT(1415)", node="SHOP")
    assert get_shop_addresses(network) == (f"{HOST}:1415", "0.0.0.0:1415")
    assert "Assumed" not in network.text


def test_listener_on_the_default_port_is_not_moved_once_it_is_defined(runner):
    for script in RECEIVER, "DEF LISTENER(L) PORT(1414)", "DEF LISTENER(M) PORT(1415)":
        network = runner.apply(script, node="SHOP")
    assert get_shop_addresses(network) == (f"{HOST}:1414", "0.0.0.0:1414")


def test_conname_of_the_sender_replaces_the_assumed_address_and_port(runner):
    runner.apply(RECEIVER, node="SHOP")
    network = runner.apply("DEF CHL(HQ.TO.SHOP) CHLTYPE(SDR) XMITQ(SHOP) CONNAME('shop(1500)')")
    assert get_shop_addresses(network) == ("shop:1500", "0.0.0.0:1500")


def test_receiver_is_defined_on_a_node_in_an_inline_table(runner):
    runner.path.write_text('[nodes]\nHQ = { address = "hq:1414" }\nSHOP = { history = "1d" }\n')
    assert get_shop_addresses(runner.apply(RECEIVER, node="SHOP")) == (f"{HOST}:1414", "0.0.0.0:1414")
