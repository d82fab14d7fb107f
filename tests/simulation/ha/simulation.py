"""A simulated network in which one node has several instances."""

from contextlib import ExitStack, closing
from typing import NamedTuple
from unittest.mock import patch

from qmgr.ha import service, snapshots
from qmgr.ha.rows import Activity, SnapshotPurpose
from qmgr.maintenance import salvage_source
from qmgr.store.checksums import STATE
from qmgr.store.database import Database
from qmgr.store.environment import Environment
from qmgr.store.recovery import CHECKPOINT_ID_KEY
from qmgr.store.trees import TREES
from tests.simulation.ha.failover_checker import FailoverChecker
from tests.simulation.ha.instance import Instance
from tests.simulation.ha.postgres import Server
from tests.simulation.ha.service import call_inline
from tests.simulation.scheduler import Violation
from tests.simulation.simulation import Simulation

#: The mean seconds after which a client abandons an instance that has been replaced, and does not reply.
CLIENT_TIMEOUT = 3.0
#: The seconds after the last fault within which the node must serve clients. It covers a lease, a switchover to an
#: instance that is gone, and a survey.
FAILOVER_TIMEOUT = 30.0


class HaOptions(NamedTuple):
    """The node that has instances, and their settings."""

    node: str = "A"
    instance_count: int = 2
    lease_seconds: float = 2.0
    #: The maximum one-way delay to PostgreSQL, in seconds.
    database_latency: float = 0.001


class HaSimulation(Simulation):
    """`machines` has the instance that became active last. On entry, one is active and the others follow it."""

    def __init__(self, config_options, ha_options: HaOptions, scheduler=None, **options):
        self.ha_options = ha_options
        self.instances: list[Instance] = []
        #: The minimum seconds between the steps of an idle standby.
        self.poll_interval = 0.1
        self._patches = ExitStack()
        super().__init__(config_options, scheduler, **options)
        self.failover_checker = FailoverChecker(self)
        self.postgres = Server(self.scheduler, self.failover_checker.record_lease)

    def __enter__(self):
        self._patches.enter_context(patch.object(service, "_call_in_thread", call_inline))
        self._patches.enter_context(patch.object(service, "MIN_LOG_BYTES", 0))
        self._patches.enter_context(patch.object(snapshots, "BLOCK_SIZE", 64 << 10))
        # A salvage would otherwise age the messages by the real clock.
        environment = Environment(
            read_monotonic_time=lambda: self.scheduler.now, read_suspended_seconds=lambda: 0.0, read_boot_id=lambda: 0
        )
        self._patches.enter_context(patch.object(salvage_source, "Environment", lambda: environment))
        with ExitStack() as cleanup:
            cleanup.push(self)
            super().__enter__()
            for instance in self.instances[1:]:
                self.network.listen(instance)
                instance.boot()
            self.wait_until_stable()
            cleanup.pop_all()
        return self

    def __exit__(self, *error):
        with self._patches:
            try:
                for instance in self.instances:
                    instance.kill()
            finally:
                super().__exit__(*error)

    @property
    def active_instance(self) -> Instance:
        return self.machines[self.ha_options.node]

    def list_standbys(self) -> list[Instance]:
        return [instance for instance in self.instances if instance is not self.active_instance]

    def activate_instance(self, instance: Instance):
        """Record that `instance` has started to serve clients. They come to it when their own instance fails them."""
        # An instance that was frozen during its start may have been succeeded already.
        if not self.failover_checker.is_latest_run(instance):
            self.move_clients(instance)
            return
        self.scheduler.log_event(instance.label, "is active at commit", instance.broker.store.meta.commit_number)
        self.machines[instance.name] = instance
        self.failover_checker.record_activation(instance)
        for other_instance in self.list_standbys():
            self.move_clients(other_instance)

    def record_iteration(self, instance: Instance):
        """Record the commits of `instance`, which is active again if PostgreSQL has forgotten its successor."""
        tables = self.postgres.tables
        has_renewed_lease = instance.lease.token == tables.lease_token and tables.renewed_at > self.postgres.promoted_at
        if has_renewed_lease and instance is not self.active_instance:
            self.failover_checker.record_lease(instance.label, tables.lease_token)
            self.activate_instance(instance)
        self.failover_checker.record_durable_commit(instance, instance.broker.store)

    def move_clients(self, instance: Instance):
        """Move the clients of `instance` to the active one: at once if it has no broker, or else after a timeout."""
        for client in instance.clients:
            delay = self.scheduler.random.expovariate(1 / CLIENT_TIMEOUT) if instance.broker else 0
            self.scheduler.call_later(delay, self._move_client, client)

    def wait_until_stable(self):
        """Run until one instance is active, the others follow it, and no diverged store awaits a salvage."""
        self.run_until(self._is_stable, "the instances to agree")

    def drain(self):
        self.poll_interval = 0.5
        self.run_until(self._is_only_holder_active, "only the lease's holder to be active", timeout=FAILOVER_TIMEOUT)
        self.wait_until_stable()
        super().drain()

    def check_guarantees(self):
        """Also check that each standby's store, and one that is loaded from PostgreSQL alone, equal the active one."""
        self.failover_checker.require_salvaged_puts(self.active_instance.committed)
        self.run_until(lambda: not self.active_instance.broker.store.db.pending_commits, "a commit", step=0.01)
        super().check_guarantees()
        self._add_instance().boot()
        self._compare_stores()

    def _create_machine(self, name):
        if name != self.ha_options.node:
            return super()._create_machine(name)
        for _ in range(self.ha_options.instance_count):
            self._add_instance()
        return self.instances[0]

    def _add_instance(self):
        name = self.ha_options.node
        self.instances.append(Instance(self, name, f"{name}.{len(self.instances) + 1}"))
        self.instances[-1].committed = self.instances[0].committed
        return self.instances[-1]

    def _move_client(self, client):
        if client.machine is not self.active_instance and self.active_instance.broker:
            client.move_to(self.active_instance)

    def _is_only_holder_active(self):
        leases = [(instance.lease.token, instance.lease.timeline) for instance in self.instances if instance.broker]
        return leases == [(self.postgres.tables.lease_token, self.postgres.timeline)]

    def _is_stable(self):
        tables = self.postgres.tables
        return (
            self._is_only_holder_active()
            and tables.verified_timeline == self.postgres.timeline
            and all(self._is_following(instance) for instance in self.list_standbys())
            and not any(
                snapshot.purpose is SnapshotPurpose.SALVAGE and snapshot.row.checksum
                for snapshot in tables.snapshots.values()
            )
        )

    def _is_following(self, instance: Instance):
        report = instance.standby and instance.standby.report
        return (
            report
            and report.activity is Activity.FOLLOWING
            and report.position.run == self.postgres.tables.head.run
            and not instance.clients
            and not any(instance.directory.glob("set-aside-*"))
        )

    def _is_drained(self):
        return self._is_stable() and super()._is_drained()

    def _format_channel_states(self):
        reports = [instance.standby.report for instance in self.instances if instance.standby]
        return f"{super()._format_channel_states()}; standbys: {reports}"

    def _compare_stores(self):
        active_instance, tables = self.active_instance, self.postgres.tables
        # No standby may take over while the others catch up.
        self.postgres.run_statement(None, "operator", 0, "request_switchover", "nobody")
        tables.successor_until = float("inf")
        active_instance.shut_down()
        self.run_until(
            lambda: (
                not active_instance.process
                and all(instance.standby.report.position == tables.head for instance in self.list_standbys())
            ),
            "the standbys to apply the whole log",
        )
        for instance in self.instances:
            instance.shut_down()
        self.run_until(lambda: not any(instance.process for instance in self.instances), "the instances to exit")
        expected_rows = _read_rows(active_instance)
        for instance in self.list_standbys():
            if differences := _read_rows(instance) ^ expected_rows:
                raise Violation(
                    f"the stores of {instance.label} and {active_instance.label} differ in {min(differences)}"
                )


def _read_rows(instance: Instance):
    """Return the tree, key and stored value of each replicated row."""
    with closing(Database(instance.directory)) as db:
        return {
            (tree, key, stored_value)
            for tree in set(TREES) - {"mirror"}
            for key, stored_value in db.txn.cursor(db.trees[tree])
            if (tree, key) != (TREES[STATE], CHECKPOINT_ID_KEY)
        }
