"""Damaged stores, and `backup`, `verify` and `restore`, on the instances of a highly available node."""

import os
from contextlib import closing

import pytest

from qmgr.api.incidents import ListIncidents
from qmgr.store.files import DATA_FILE
from tests.ha.checked_traffic import INSECURE_NETWORK, assert_no_loss_reported, fill_log
from tests.harness.damage import damage_row, list_rows
from tests.harness.ha import HA_TABLES, create_database
from tests.harness.ha_faults import INSTANCE_NAMES, FailoverCluster
from tests.harness.stores import assert_store_valid
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.slow
BODY = b"the body that is damaged"


@pytest.fixture
def cluster(network, postgres):
    with closing(FailoverCluster(network(INSECURE_NETWORK), [postgres], create_database(postgres))) as cluster:
        yield cluster


def damage_entry(instance):
    (row,) = list_rows(instance.data, "entries")
    damage_row(instance.data, row, len(row.key), b"\xff" * 8)


def damage_content(instance):
    row = next(row for row in list_rows(instance.data, "blobs") if BODY in row.stored)
    damage_row(instance.data, row, len(row.key) + row.stored.index(BODY), b"\xff" * 8)


def truncate_store(instance):
    os.truncate(instance.data / DATA_FILE, 9000)


def put_and_stop_all(cluster):
    """Return the id of a waiting message, and the instance that was active, whose store file has that message."""
    active, standby = cluster.start(*INSTANCE_NAMES)
    message_id = active.client.put("LOCAL", BODY)
    standby.stop()
    active.stop()
    return message_id, active


def assert_only_message(active, message_id):
    messages = active.client.get("LOCAL", 10, wait=40)
    assert [(message.id, message.body, message.replayed) for message in messages] == [(message_id, BODY, False)]
    assert_no_loss_reported(active)


@pytest.mark.parametrize("damage_store", [damage_entry, damage_content])
def test_active_instance_replaces_its_damaged_store_from_the_database(cluster, damage_store):
    message_id, instance = put_and_stop_all(cluster)
    damage_store(instance)
    cluster.start(instance.instance_name)
    assert_only_message(instance, message_id)
    assert [event["reason"] for event in instance.read_log_events("store set aside")] == ["It is damaged."]
    assert_store_valid(instance)


def test_standby_replaces_a_store_that_cannot_be_opened(cluster):
    message_id, damaged = put_and_stop_all(cluster)
    truncate_store(damaged)
    (active,) = cluster.start(cluster.get_other_instance(damaged).instance_name)
    cluster.wait_for_standby(damaged.launch())
    assert "is truncated" in damaged.read_log_events("store set aside")[0]["reason"]
    active.stop()
    assert_only_message(cluster.wait_for_active(excluded=active), message_id)


def test_damaged_content_that_no_client_has_read_does_not_reach_the_snapshot(cluster):
    message_id, instance = put_and_stop_all(cluster)
    damage_content(instance)
    first_snapshot_id = cluster.database.read_node().snapshot_id
    cluster.start(instance.instance_name)
    fill_log(instance)
    wait_until(lambda: cluster.database.read_node().snapshot_id != first_snapshot_id, cluster.describe)
    instance.kill()
    instance.delete_disk()
    assert_only_message(cluster.start(instance.instance_name)[0], message_id)


@pytest.mark.parametrize(("damage_store", "reload_count"), [(damage_entry, 0), (damage_content, 1)])
def test_damage_that_precedes_the_log_is_reported_as_on_any_node(cluster, damage_store, reload_count):
    """No copy is intact, so reloading the store must not repeat forever."""
    network, instance = cluster.network, cluster["a"]
    network.write('insecure = true\n[nodes.HQ]\ndata = "var/a/HQ"\n[nodes.HQ.queues.LOCAL]\n')
    client = instance.start().client
    damaged_id = client.put("LOCAL", BODY)
    instance.stop()
    damage_store(instance)
    network.write(INSECURE_NETWORK)
    cluster.start("a")
    intact_id = client.put("LOCAL", b"intact")
    assert [message.id for message in instance.consume_messages("LOCAL", 1)] == [intact_id]
    (incident,) = client.call(ListIncidents())
    assert (incident.kind, [message.id for message in incident.messages]) == ("damage", [damaged_id])
    assert len(instance.read_log_events("store set aside")) == reload_count


def test_backup_and_verify_work_in_both_roles_and_restore_does_not_roll_back_the_log(cluster, tmp_path):
    active, standby = cluster.start(*INSTANCE_NAMES)
    active.client.put("LOCAL", b"consumed after the backup")
    cluster.wait_for_standby(standby)
    for instance in active, standby:
        assert "is sound: 1 message waiting" in instance.run_cli("verify").stdout
        assert "1 message waiting" in instance.run_cli("backup", tmp_path / instance.instance_name).stdout
    assert "is running" in standby.run_cli("restore", tmp_path / "a", status=None).stderr
    active.consume_messages("LOCAL", 1)
    message_id = active.client.put("LOCAL", BODY)
    standby.stop()
    active.stop()
    assert "PostgreSQL" in active.run_cli("restore", tmp_path / active.instance_name).stdout
    assert_only_message(cluster.start(active.instance_name)[0], message_id)


def test_backup_of_a_standby_restores_a_node_that_has_lost_everything(cluster, network, postgres, tmp_path):
    active, standby = cluster.start(*INSTANCE_NAMES)
    message_id = active.client.put("LOCAL", BODY)
    cluster.wait_for_standby(standby).run_cli("backup", tmp_path / "backup")
    active.kill()
    standby.kill()
    with closing(FailoverCluster(network(INSECURE_NETWORK), [postgres], create_database(postgres))) as new:
        new["b"].run_cli("restore", tmp_path / "backup")
        restored, _ = new.start(*INSTANCE_NAMES)
        assert [(message.id, message.replayed) for message in restored.client.get("LOCAL", 9)] == [(message_id, True)]
        assert [incident.kind for incident in restored.client.call(ListIncidents())] == ["restored"]


def test_verify_accepts_a_standby_that_shares_its_commit_file_with_the_active_instance(ha_cluster):
    active, standby = ha_cluster("insecure = true\n[nodes.HQ.queues.LOCAL]\n" + HA_TABLES).start("a", "b")
    standby.stop()
    active.client.put("LOCAL", BODY)
    standby.run_cli("verify")
