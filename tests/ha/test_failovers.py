"""No failover loses, duplicates or reorders a confirmed message, and a stale instance has no effect."""

from contextlib import closing

import pytest

import qmgr
from qmgr.api.messaging import Get
from qmgr.api.operating import ListChannels, StartChannels, StopChannels
from qmgr.api.tokens import CreateToken, RevokeToken, Scope
from qmgr.client.local_connection import LocalConnection
from qmgr.client.prepared import PreparedRequest
from tests.ha.checked_traffic import (
    INSECURE_NETWORK,
    assert_no_loss_reported,
    connect_to_cluster,
    create_token,
    run_checked_traffic,
)
from tests.harness.ha import create_database
from tests.harness.ha_faults import FAILOVERS, INSTANCE_NAMES, FailoverCluster, shorten_lease
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.slow
#: `test_rolling_upgrade_fails_no_put` covers these two.
PLANNED_FAILOVERS = FailoverCluster.switch_over, FailoverCluster.stop_active


@pytest.fixture(scope="module")
def cluster(module_network, postgres):
    """The tests share it, and leave both instances and the shop running, with empty queues."""
    network = module_network(shorten_lease(INSECURE_NETWORK))
    with closing(FailoverCluster(network, [postgres], create_database(postgres))) as cluster:
        shop = cluster.network["SHOP1"].launch()
        cluster.start(*INSTANCE_NAMES)
        shop.wait_until_up()
        yield cluster


@pytest.mark.parametrize(
    "inject_fault", [fault for fault in FAILOVERS if fault not in PLANNED_FAILOVERS], ids=lambda fault: fault.__name__
)
def test_failover_under_load_keeps_every_message(cluster, inject_fault):
    active, _ = cluster.wait_for_roles()
    lease_token = cluster.database.read_node().lease_token
    with run_checked_traffic(cluster, active):
        inject_fault(cluster, active)
    active, standby = cluster.wait_for_roles()
    assert cluster.database.read_node().lease_token != lease_token
    assert_no_loss_reported(active, cluster.network["SHOP1"])
    assert active.read_log_events("diverged store kept") == standby.read_log_events("diverged store kept") == []


def test_rolling_upgrade_fails_no_put(cluster):
    active, standby = cluster.wait_for_roles()
    with run_checked_traffic(cluster, active) as traffic:
        standby.stop()
        cluster.wait_for_standby(standby.launch())
        standby.run_cli("ha", "switchover")
        traffic.wait_for_progress()
        active.stop()
        cluster.wait_for_standby(active.launch())
        # Stopping the active instance is a switchover too.
        cluster.stop_active(standby)
    assert_no_loss_reported(cluster.wait_for_active(), cluster.network["SHOP1"])


@pytest.mark.parametrize("fault", ["freeze_process", "partition_from_database"])
def test_stale_instance_confirms_and_delivers_nothing(cluster, fault):
    """Its clients are connected to it alone, and their requests reach it while it still has the node open."""
    stale, _ = cluster.wait_for_roles()
    message_ids = stale.client.put_many("LOCAL", [b"consumed elsewhere"] * 5)
    lost_lease_count = len(stale.read_log_events("lease lost"))
    producer = stale.connect(timeout=120)
    with closing(LocalConnection(stale.data, "HQ", 120)) as connection:
        hello = connection.open(0)
        connection.wait_for_reply(hello)
        with getattr(stale, fault)():
            pending_put = producer.put_nowait("LOCAL", b"never confirmed")
            active = cluster.wait_for_active(excluded=stale)
            assert [message.id for message in active.consume_messages("LOCAL", 5)] == message_ids
            pending_get = connection.submit_request(PreparedRequest(Get("LOCAL", 5)))
        wait_until(lambda: len(stale.read_log_events("lease lost")) > lost_lease_count, cluster.describe)
        cluster.wait_for_standby(stale)
    producer.disconnect()
    with pytest.raises(qmgr.OutcomeUnknown):
        pending_put.result()
    with pytest.raises(qmgr.QmgrError, match="closed before the node replied"):
        pending_get.get_result()
    assert active.client.get("LOCAL") == []


def test_tokens_stopped_channels_and_dedupe_keys_survive_the_loss_of_all_disks(cluster):
    active, _ = cluster.wait_for_roles()
    shop, network = cluster.network["SHOP1"], cluster.network
    valid_token, revoked_token = create_token(active), active.client.call(CreateToken("old", Scope.OPERATE)).token
    active.client.call(RevokeToken("old"))
    # The instances of this test share the file that records revocations outside the store.
    (network.directory / "revoked-tokens").unlink()
    active.client.call(StopChannels("HQ.TO.SHOP1"))
    price_id = active.client.put("PRICES@SHOP1", b"price")
    original_id = active.client.put("LOCAL", b"once", dedupe_key="first")
    active.consume_messages("LOCAL", 1)

    cluster.kill_all_and_delete_disks(active)
    active, _ = cluster.wait_for_roles()
    with pytest.raises(qmgr.Unauthorized):
        connect_to_cluster(network, revoked_token)
    with connect_to_cluster(network, valid_token) as client:
        assert client.put("LOCAL", b"once", dedupe_key="first") == original_id
        assert client.get("LOCAL") == []
        assert [channel.state for channel in client.call(ListChannels("HQ.TO.SHOP1"))] == ["stopped"]
        assert shop.get_queue("PRICES").depth == 0
        client.call(StartChannels("HQ.TO.SHOP1"))
    assert [message.id for message in shop.consume_messages("PRICES", 1)] == [price_id]
