"""`qmgr ha`, the probes and metrics of both roles, and changes to the network file."""

import json
import shutil
import sys
from contextlib import closing

import httpx
import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from qmgr import config
from qmgr.api.incidents import ListIncidents
from qmgr.maintenance.commit_file import delete_commit_files
from tests.harness.ha import HA_TABLES, HaCluster, Instance, create_database
from tests.harness.nodes import Network
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.slow
NETWORK = """insecure = true
[nodes.HQ.queues.ORDERS]
[systems.erp]
node = "HQ"
[systems.crm]
node = "HQ"
[classes.order]
""" + HA_TABLES.replace('-a"\n', '-a"\nhttp = "<a>"\n').replace('-b"\n', '-b"\nhttp = "<b>"\n')
#: Runs `python -m qmgr ARGUMENTS`, and logs the number of brokers in memory at each start of one.
BROKER_COUNTER = """
import runpy, sys, weakref
from qmgr.server.runtime import Runtime
brokers, start = weakref.WeakSet(), Runtime.start
def count_and_start(runtime):
    brokers.add(runtime.broker)
    runtime.broker.log.log_event("live brokers", count=len(brokers))
    start(runtime)
Runtime.start = count_and_start
del sys.argv[:3]
runpy.run_module("qmgr", run_name="__main__")
"""


def get_roles(instance):
    return {info["name"]: info["role"] for info in json.loads(instance.run_cli("ha", "status", "--json").stdout)}


def fetch_path(instance, path):
    return httpx.get(f"http://{instance.network.get_address(instance.instance_name)}{path}", timeout=40)


def test_switchover_exchanges_the_roles(ha_cluster):
    cluster = ha_cluster(NETWORK)
    active, standby = cluster.start("a", "b")
    message_id = active.client.put("ORDERS", b"1")
    assert get_roles(standby) == {active.instance_name: "active", standby.instance_name: "standby"}
    assert "is a standby" in standby.run_cli("status", status=3).stderr
    assert [fetch_path(standby, path).status_code for path in ("/healthz", "/readyz", "/v1/status")] == [200, 503, 503]
    assert f"The active one is {active.instance_name}" in fetch_path(standby, "/readyz").json()["detail"]
    assert "qmgr_ha_active 0.0" in fetch_path(standby, "/metrics").text
    wait_until(lambda: "qmgr_ha_ready_standbys 1.0" in fetch_path(active, "/metrics").text)

    active.run_cli("ha", "switchover")
    assert cluster.wait_for_active() is standby
    wait_until(lambda: fetch_path(standby, "/readyz").status_code == 200)
    cluster.wait_for_standby(active)
    assert fetch_path(active, "/readyz").status_code == 503
    assert [message.id for message in standby.consume_messages("ORDERS", 1)] == [message_id]


def test_missing_standby_is_a_problem_until_it_is_forgotten(ha_cluster):
    active, standby = ha_cluster(NETWORK).start("a", "b")
    assert "is running" in active.run_cli("ha", "forget", standby.instance_name, status=None).stderr
    standby.stop()
    wait_until(lambda: "is missing" in str(active.get_status().problems))
    assert "No standby" in active.run_cli("ha", "switchover", status=None).stderr
    active.run_cli("ha", "forget", standby.instance_name)
    wait_until(lambda: "has no standby" in str(active.get_status().problems))


def test_empty_instance_starts_the_log_only_on_request(ha_cluster):
    cluster = ha_cluster(NETWORK)
    instance = cluster["b"].launch()
    wait_until(lambda: "b" in cluster.read_rows()[1])
    assert "qmgr ha init" in instance.run_cli("ha", "status", status=3).stdout
    instance.run_cli("ha", "init")
    assert cluster.wait_for_active() is instance
    assert "already has a store" in instance.run_cli("ha", "init", status=None).stderr


def test_route_that_was_added_survives_a_failover(ha_cluster):
    cluster = ha_cluster(NETWORK)
    active, standby = cluster.start("a", "b")
    original_text = cluster.network.path.read_text()
    active.run_cli("route", "add", "order", "erp", "crm")
    standby.stop()
    active.kill()
    # The standby's machine has the file as it was before.
    cluster.network.path.write_text(original_text)
    assert cluster.start(standby.instance_name) == [standby]
    standby.client.publish("order", b"1", source="erp")
    assert standby.get_queue("crm").depth == 1
    assert cluster.network.path.with_name("qmgr.toml.replaced").read_text() == original_text


def test_instance_without_tls_files_does_not_start_as_a_standby(ha_cluster):
    instance = ha_cluster("[nodes.HQ.queues.ORDERS]" + HA_TABLES)["b"].launch()
    assert instance.process.wait(60) == 2
    assert "has no TLS files" in instance.log_path.read_text()


def test_status_names_the_missing_privilege(ha_cluster, postgres):
    cluster, database_name = ha_cluster(NETWORK), create_database(postgres)
    postgres.execute("CREATE ROLE restricted LOGIN PASSWORD 'secret'")
    connection_string = make_conninfo(
        postgres.get_connection_string(database=database_name), user="restricted", password="secret"
    )
    with psycopg.connect(postgres.get_connection_string(database=database_name)) as connection:
        connection.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    (cluster.network.directory / "postgres.dsn").write_text(connection_string)
    instance = cluster["a"].launch()
    wait_until(lambda: "permission denied for schema" in instance.run_cli("ha", "status", status=3).stderr)


def test_change_of_role_frees_the_previous_broker(ha_cluster):
    cluster = ha_cluster(NETWORK)
    instance = cluster["a"].launch(prefix=[sys.executable, "-c", BROKER_COUNTER])
    other_instance = cluster["b"].launch()
    for successor, predecessor in (instance, other_instance), (other_instance, instance), (instance, other_instance):
        if cluster.wait_for_active() is predecessor:
            cluster.wait_for_standby(successor).run_cli("ha", "switchover")
    assert cluster.wait_for_active() is instance
    broker_counts = [event["count"] for event in instance.read_log_events("live brokers")]
    assert len(broker_counts) >= 2
    assert set(broker_counts) == {1}


def test_standby_refuses_to_edit_its_own_file(ha_cluster):
    cluster = ha_cluster(NETWORK)
    _, standby = cluster.start("a", "b")
    original_text = cluster.network.path.read_text()
    assert "is a standby" in standby.run_cli("route", "add", "order", "erp", "crm", status=None).stderr
    assert "is a standby" in standby.run_cli("node", "add", "SHOP9", status=None).stderr
    assert cluster.network.path.read_text() == original_text


def test_second_instance_with_the_same_name_is_reported_and_still_takes_over(ha_cluster, tmp_path):
    cluster = ha_cluster(NETWORK)
    active, standby = cluster.start("a", "b")
    standby.stop()
    message_id = active.client.put("ORDERS", b"1")
    other_network = Network(tmp_path / "other", NETWORK)
    shutil.copy(cluster.network.directory / "postgres.dsn", other_network.directory)
    with closing(Instance(other_network, "HQ", active.instance_name).launch()) as duplicate:
        wait_until(lambda: duplicate.read_log_events("duplicate instance name"))
        active.kill()
        assert [message.id for message in duplicate.wait_until_up().client.get("ORDERS", 9)] == [message_id]


def test_store_that_ran_without_ha_and_returns_late_raises_an_incident(ha_cluster):
    cluster = ha_cluster(NETWORK)
    former_active, standby = cluster.start("a", "b")
    standby.stop()
    former_active.stop()
    cluster.network.write(f'insecure = true\n[nodes.HQ]\ndata = "{former_active.data}"\nqueues.ORDERS = {{}}')
    message_id = former_active.start().connect().put("ORDERS", b"1")
    former_active.stop()
    cluster.network.write(NETWORK)
    # On separate machines, the standby would not see the commit files.
    delete_commit_files(config.load_network(cluster.network.path), "HQ")
    # The survey does not wait for an instance that it does not know.
    cluster.database._execute("DELETE FROM qmgr_instances")
    cluster.start(standby.instance_name)
    assert standby.client.call(ListIncidents()) == []
    former_active.launch()
    assert [message.id for message in standby.consume_messages("ORDERS", 1)] == [message_id]
    (incident,) = standby.client.call(ListIncidents())
    assert f"instance {former_active.instance_name} has commits that the log lacks" in incident.text


def test_standby_with_another_database_waits_for_the_instance_that_was_active(ha_cluster, postgres):
    cluster = ha_cluster(NETWORK)
    active, standby = cluster.start("a", "b")
    message_id = active.client.put("ORDERS", b"1")
    standby.stop()
    new_connection_string = postgres.get_connection_string(database=create_database(postgres))
    with closing(HaCluster(cluster.network, new_connection_string)) as new_cluster:
        new_cluster[standby.instance_name].launch()
        wait_until(lambda: "may be using another database" in str(new_cluster.read_rows()))
        active.stop()
        new_cluster[active.instance_name].launch()
        assert [message.id for message in new_cluster.wait_for_active().client.get("ORDERS", 9)] == [message_id]
