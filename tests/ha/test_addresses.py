"""Shops and network clients follow the active instance, also while the former one is frozen."""

import signal

import pytest

import qmgr
from qmgr.api.tokens import CreateToken, Scope
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.slow
NETWORK = """
[nodes.HQ]
address = ["<a>", "<b>"]
[nodes.HQ.queues.ORDERS]
[nodes.HQ.ha]
postgres = { file = "postgres.dsn" }
[nodes.HQ.ha.instances.a]
data = "var/HQ-a"
listen = "<a>"
client_listen = "<clients_a>"
[nodes.HQ.ha.instances.b]
data = "var/HQ-b"
listen = "<b>"
client_listen = "<clients_b>"
[nodes.SHOP1.queues.PRICES]
[nodes.SHOP2]
address = "<SHOP2>"
[nodes.SHOP2.queues.PRICES]
"""


def test_shops_and_a_client_leave_a_frozen_instance(ha_cluster):
    cluster = ha_cluster(NETWORK)
    network = cluster.network
    network.issue_certificates()
    active, standby = cluster.start("a", "b")
    shops = network.start("SHOP1", "SHOP2")
    token = active.client.call(CreateToken("program", Scope("operate"))).token
    url = f"qmgr://{network.get_address('clients_a')},{network.get_address('clients_b')}"

    def exchange_messages(instance):
        message_ids = [shop.client.put("ORDERS@HQ", b"order") for shop in shops] + [client.put("ORDERS", b"order")]
        assert sorted(message.id for message in instance.consume_messages("ORDERS", 3)) == sorted(message_ids)
        for shop in shops:
            message_id = instance.client.put(f"PRICES@{shop.name}", b"price")
            assert [message.id for message in shop.consume_messages("PRICES", 1)] == [message_id]

    with qmgr.connect(url, token=token, timeout=100) as client:
        exchange_messages(active)
        active.process.send_signal(signal.SIGSTOP)
        price_id = client.put("PRICES@SHOP1", b"during the failover")
        assert cluster.wait_for_active(excluded=active) is standby
        assert [message.id for message in shops[0].consume_messages("PRICES", 1)] == [price_id]
        exchange_messages(standby)
        active.process.send_signal(signal.SIGCONT)
        wait_until(lambda: active.read_log_events("lease lost"))
        exchange_messages(standby)
    assert shops[0].get_channel("SHOP1.TO.HQ").address == network.get_address(standby.instance_name)
    assert not [shop for shop in shops if "clone" in shop.log_path.read_text()]
