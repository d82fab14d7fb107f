"""PostgreSQL restarts, fails over to a replica, or loses the end of the log."""

from contextlib import ExitStack, closing

import pytest

from qmgr.api.incidents import ListIncidents
from qmgr.demo.postgres import TemporaryPostgres
from tests.ha.checked_traffic import INSECURE_NETWORK, assert_no_loss_reported, run_checked_traffic
from tests.harness.delivery_checker import DeliveryChecker
from tests.harness.ha_faults import INSTANCE_NAMES, FailoverCluster
from tests.harness.nodes import reserve_port
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.slow


class ReplicatedDatabase:
    """A primary and its streaming replica."""

    def __init__(self, exit_stack):
        self.primary = exit_stack.enter_context(TemporaryPostgres(reserve_port()))
        # Only processes crash in these tests, so the page cache keeps every write. The replica inherits the setting.
        self.primary.execute("ALTER SYSTEM SET fsync = off")
        self.primary.execute("SELECT pg_reload_conf()")
        self.replica = exit_stack.enter_context(TemporaryPostgres(reserve_port(), self.primary))
        self.servers = [self.primary, self.replica]

    def make_replica_synchronous(self):
        self.primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.primary.execute("SELECT pg_reload_conf()")
        wait_until(lambda: self.primary.execute("SELECT sync_state FROM pg_stat_replication") == [("sync",)])

    def suspend_replication(self):
        """The replica keeps all commits so far, and receives no later one."""
        ((position,),) = self.primary.execute("SELECT pg_current_wal_lsn()::text")
        wait_until(lambda: self.replica.execute(f"SELECT pg_last_wal_replay_lsn() >= '{position}'") == [(True,)])
        self.replica.execute("ALTER SYSTEM SET primary_conninfo = ''")
        self.replica.execute("SELECT pg_reload_conf()")
        wait_until(lambda: not self.primary.execute("SELECT 1 FROM pg_stat_replication"))

    def promote_replica(self):
        self.primary.stop()
        assert self.replica.execute("SELECT pg_promote()") == [(True,)]


@pytest.fixture
def database(require_postgres):
    with ExitStack() as exit_stack:
        yield ReplicatedDatabase(exit_stack)


@pytest.fixture
def cluster(database, network):
    with closing(FailoverCluster(network(INSECURE_NETWORK), database.servers)) as cluster:
        shop = cluster.network["SHOP1"].launch()
        cluster.start(*INSTANCE_NAMES)
        shop.wait_until_up()
        yield cluster


class UnreplicatedMessages:
    """Messages of each stream that HQ confirms after `suspend_replication`. All wait in their final queues."""

    def __init__(self, cluster, database):
        self.active, self.standby = cluster.wait_for_roles()
        self.shop = cluster.network["SHOP1"]
        self.checkers = {queue: DeliveryChecker() for queue in ("ORDERS", "PRICES", "LOCAL")}
        self.put_messages(self.active)
        self._wait_for_arrival(10)
        database.suspend_replication()

    def put_messages(self, active):
        assert self.checkers["ORDERS"].put_messages(self.shop.client, "ORDERS@HQ", 10) == "accepted"
        assert self.checkers["PRICES"].put_messages(active.client, "PRICES@SHOP1", 10) == "accepted"
        assert self.checkers["LOCAL"].put_messages(active.client, "LOCAL", 10) == "accepted"

    def put_unreplicated_messages(self):
        self.put_messages(self.active)
        self._wait_for_arrival(20)

    def assert_delivered(self, active, *queues):
        for queue in queues:
            self.checkers[queue].drain_queue(self.shop if queue == "PRICES" else active, queue)
            self.checkers[queue].assert_delivered()

    def _wait_for_arrival(self, depth):
        self.active.wait_for_depth("ORDERS", depth)
        self.shop.wait_for_depth("PRICES", depth)
        self.shop.wait_for_depth("HQ", 0)


def test_restart_and_promotion_of_a_synchronous_standby_lose_nothing(cluster, database):
    database.make_replica_synchronous()
    active, _ = cluster.wait_for_roles()
    active.run_cli("ha", "status", status=None)
    with run_checked_traffic(cluster, active) as traffic:
        database.primary.stop()
        database.primary.start()
        traffic.wait_for_progress()
        # The restart has ended the idle session of the first command.
        assert "PostgreSQL" not in active.run_cli("ha", "status", status=None).stderr
        database.promote_replica()
        traffic.wait_for_progress()
        # The promoted server alone must have every commit.
        cluster.kill_all_and_delete_disks(cluster.wait_for_active())
    assert_no_loss_reported(cluster.wait_for_active(), cluster.network["SHOP1"])


def test_node_confirms_nothing_without_the_database_and_resumes_by_itself(cluster, database):
    active, standby = cluster.wait_for_roles()
    checker, client = DeliveryChecker(), active.connect(timeout=120)
    checker.put_messages(client, "LOCAL")
    database.primary.stop()
    pending_put = client.put_nowait("LOCAL", body := checker.create_body())
    wait_until(lambda: active.read_log_events("lease lost"), cluster.describe)
    assert "PostgreSQL is unavailable" in active.read_log_events("lease lost")[0]["reason"]
    result = active.run_cli("ha", "status", status=3)
    assert "cannot use PostgreSQL" in result.stderr
    assert not pending_put.done()

    standby.stop()
    database.primary.start()
    checker.record_outcome(body, "accepted", pending_put.result())
    checker.drain_queue(active, "LOCAL")
    checker.assert_delivered()
    assert_no_loss_reported(active)


@pytest.mark.parametrize("surviving_role", ["active", "standby"])
def test_lagging_replica_loses_nothing_while_one_store_has_the_commits(cluster, database, surviving_role):
    messages = UnreplicatedMessages(cluster, database)
    messages.put_unreplicated_messages()
    cluster.wait_for_standby(messages.standby)
    failed = messages.standby if surviving_role == "active" else messages.active
    failed.kill()
    failed.delete_disk()
    database.promote_replica()
    failed.launch()
    active, _ = cluster.wait_for_roles()
    assert active is not failed
    messages.put_messages(active)
    messages.assert_delivered(active, "ORDERS", "PRICES", "LOCAL")


def test_commits_that_no_store_has_are_reported_and_the_shop_resends_its_own(cluster, database):
    messages = UnreplicatedMessages(cluster, database)
    messages.put_unreplicated_messages()
    for instance in cluster.instances.values():
        instance.kill()
        instance.delete_disk()
    database.promote_replica()
    active, _ = cluster.start(*INSTANCE_NAMES)
    incident = active.client.call(ListIncidents())[0]
    assert incident.kind == "restored"
    assert "PostgreSQL failed over or was restored" in str(active.get_status().problems)
    active.wait_for_depth("ORDERS", 20)
    messages.put_messages(active)
    messages.assert_delivered(active, "ORDERS", "PRICES")
    messages.checkers["LOCAL"].record_received(active.consume_messages("LOCAL", 20))
    assert messages.checkers["LOCAL"].find_missing() == set(range(10, 20))


def test_diverged_store_is_salvaged_when_its_instance_returns(cluster, database):
    messages = UnreplicatedMessages(cluster, database)
    diverged, standby = messages.active, messages.standby
    standby.stop()
    messages.put_unreplicated_messages()
    diverged.kill()
    database.promote_replica()
    assert cluster.start(standby.instance_name) == [standby]
    assert f"only the store of {diverged.instance_name} had" in str(standby.get_status().problems)
    standby.wait_for_depth("ORDERS", 20)
    assert standby.get_queue("LOCAL").depth == 10

    diverged.launch()
    wait_until(lambda: standby.read_log_events("diverged store salvaged"), cluster.describe)
    messages.assert_delivered(standby, "ORDERS", "PRICES", "LOCAL")
    assert len(list(diverged.data.glob("replaced-*"))) == 1
    incidents = standby.client.call(ListIncidents())

    # The instance that had diverged is as good as any other.
    message_id = standby.client.put("LOCAL", b"after the salvage")
    cluster.wait_for_standby(diverged)
    standby.stop()
    assert cluster.wait_for_active(excluded=standby) is diverged
    assert [(message.id, message.replayed) for message in diverged.client.get("LOCAL", 100)] == [(message_id, False)]
    assert diverged.client.call(ListIncidents()) == incidents
    assert "orphaned store" not in [problem.subject for problem in diverged.get_status().problems]
