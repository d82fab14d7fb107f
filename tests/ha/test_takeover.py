"""A standby takes over with every confirmed message, and an empty instance joins by itself."""

import pytest

from tests.harness.ha import HA_TABLES
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.slow
SINGLE_NODE = """insecure = true
[nodes.HQ]
data = "var/HQ-a"
[nodes.HQ.queues.ORDERS]
"""
NETWORK = SINGLE_NODE + HA_TABLES


def read_all_ids(node):
    return [message.id for message in node.consume_messages("ORDERS", node.get_queue("ORDERS").depth)]


def test_standby_has_every_confirmed_message_after_a_kill(ha_cluster):
    cluster = ha_cluster(NETWORK)
    active, standby = cluster.start("a", "b")
    message_ids = [active.client.put("ORDERS", b"%d" % number) for number in range(20)]
    message_ids += active.client.put_many("ORDERS", [bytes(1000)] * 5000)
    message_ids.append(active.client.put("ORDERS", bytes(20 << 20)))
    active.kill()
    active.delete_disk()
    assert cluster.wait_for_active(excluded=active) is standby
    cluster.wait_for_standby(active.launch())
    standby.stop()
    assert read_all_ids(cluster.wait_for_active(excluded=standby)) == message_ids
    assert {problem.subject for problem in active.get_status().problems} <= {"high availability"}


def test_former_active_instance_continues_its_store_as_a_standby(ha_cluster):
    cluster = ha_cluster(NETWORK)
    active, _ = cluster.start("a", "b")
    pending_puts = [active.client.put_nowait("ORDERS", bytes(100)) for _ in range(20_000)]
    pending_puts[0].result()
    active.kill()
    cluster.wait_for_active(excluded=active)
    cluster.wait_for_standby(active.launch())
    assert active.read_log_events("store set aside") == []


def test_log_is_trimmed_and_a_new_instance_loads_the_snapshot(ha_cluster):
    cluster = ha_cluster(NETWORK)
    active, standby = cluster.start("a", "b")
    standby.kill()
    first_snapshot_id = cluster.database.read_node().snapshot_id
    for _ in range(9):
        active.client.put_many("ORDERS", [bytes(100_000)] * 80)
        read_all_ids(active)
    message_id = active.client.put("ORDERS", b"last")
    wait_until(lambda: cluster.database.read_node().snapshot_id != first_snapshot_id, cluster.describe)
    wait_until(lambda: cluster.database.read_records(0, 1 << 60)[0].previous.number > 30, cluster.describe)
    cluster.wait_for_standby(standby.launch())
    wait_until(lambda: not list(standby.data.glob("set-aside-*")))
    assert list(standby.data.glob("replaced-*")) == []
    active.kill()
    assert read_all_ids(cluster.wait_for_active(excluded=active)) == [message_id]


def test_ha_is_turned_on_and_off_with_messages_intact(ha_cluster):
    cluster = ha_cluster(SINGLE_NODE)
    first, second = cluster["a"].start(), cluster["b"]
    message_ids = [first.client.put("ORDERS", b"before")]
    first.stop()
    cluster.network.write(NETWORK)
    second.launch()
    wait_until(lambda: "b" in cluster.read_rows()[1])
    assert cluster.database.read_node().store_id is None
    assert cluster.start("a") == [first]
    message_ids.append(first.client.put("ORDERS", b"with ha"))
    cluster.wait_for_standby(second).stop()
    first.stop()
    cluster.network.write(SINGLE_NODE.replace("HQ-a", "HQ-b"))
    assert "store of a standby" in second.run_cli("run", status=None).stderr
    cluster.network.write(SINGLE_NODE)
    message_ids.append(first.start().client.put("ORDERS", b"without ha"))
    first.stop()
    cluster.network.write(NETWORK)
    cluster.start("a")
    cluster.wait_for_standby(second.launch())
    first.kill()
    assert read_all_ids(cluster.wait_for_active(excluded=first)) == message_ids
