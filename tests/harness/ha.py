"""Instances of a highly available node, as real daemons on a real PostgreSQL."""

import shutil
from contextlib import suppress
from itertools import count

from qmgr.client.local_connection import LocalConnection
from qmgr.client.sync import Client
from qmgr.errors import NodeNotRunning
from qmgr.ha.database import NodeDatabase
from qmgr.ha.rows import Activity, DatabaseUnavailable
from tests.harness.nodes import Node
from tests.harness.waiting import wait_until

#: The tables that make HQ highly available. Append them to a network file.
HA_TABLES = """
[nodes.HQ.ha]
postgres = { file = "postgres.dsn" }
[nodes.HQ.ha.instances.a]
data = "var/HQ-a"
listen = "<HQ>"
[nodes.HQ.ha.instances.b]
data = "var/HQ-b"
listen = "<HQb>"
"""
_database_numbers = count(1)


def create_database(postgres):
    """Create an empty database on `postgres`, and return its name."""
    name = f"log{next(_database_numbers)}"
    postgres.execute(f"CREATE DATABASE {name}")
    return name


class Instance(Node):
    """One instance of a node, whose `data` must be var/NODE-INSTANCE."""

    def __init__(self, network, name, instance_name):
        super().__init__(network, name)
        self.instance_name = instance_name
        self.data = network.directory / "var" / f"{name}-{instance_name}"
        self.log_path = network.directory / f"{name}-{instance_name}.log"
        self.root_options = [*self.root_options, "--instance", instance_name]

    def connect(self, **options):
        self._clients.append(Client(LocalConnection(self.data, self.name, options.get("timeout", 30)), 0))
        return self._clients[-1]

    def delete_disk(self):
        shutil.rmtree(self.data)


class HaCluster:
    """The instances of the node `name` in `network`, whose file reads the connection string from postgres.dsn."""

    def __init__(self, network, connection_string, name="HQ"):
        self.network, self.name = network, name
        (network.directory / "postgres.dsn").write_text(connection_string)
        self.database = NodeDatabase(connection_string, name, "test", 30)
        self.database.create_node()
        self.instances = {}

    def __getitem__(self, instance_name):
        if instance_name not in self.instances:
            self.instances[instance_name] = Instance(self.network, self.name, instance_name)
        return self.instances[instance_name]

    def start(self, *instance_names):
        """Start these instances, and return the active one and then the others, once those follow it."""
        instances = [self[name].launch() for name in instance_names]
        active = self.wait_for_active()
        return [active, *[self.wait_for_standby(instance) for instance in instances if instance is not active]]

    def read_rows(self):
        """Return the node's row and its instances' rows by name, or None while PostgreSQL is unavailable."""
        with suppress(DatabaseUnavailable):
            return self.database.read_node(), {row.report.name: row for row in self.database.list_instances()}

    def wait_for_active(self, excluded=None):
        """Return the running instance that holds the lease, once it serves clients. It is not `excluded`."""

        def find_active():
            node_row, rows = self.read_rows() or (None, {})
            instance = node_row and not node_row.is_lease_free and self.instances.get(node_row.holder)
            if not instance or instance is excluded or instance.process.poll() is not None:
                return None
            row = rows.get(node_row.holder)
            is_current = row and row.report.activity is Activity.ACTIVE and row.report.position.run == node_row.head.run
            # The rows may be those of a killed process, or of a replica that had lagged.
            if is_current and node_row.timeline == node_row.verified_timeline:
                with suppress(NodeNotRunning):
                    instance.connect().disconnect()
                    return instance
            return None

        active = wait_until(find_active, self.describe)
        # Each `wait_until_up` leaves a client open, and a soak calls this hundreds of times.
        return active if active.client else active.wait_until_up()

    def wait_for_standby(self, instance):
        """Return `instance` once it has applied every commit so far."""
        head = wait_until(self.read_rows)[0].head

        def is_following():
            row = (self.read_rows() or (None, {}))[1].get(instance.instance_name)
            return row and row.report.activity is Activity.FOLLOWING and row.report.position >= head

        wait_until(is_following, self.describe)
        return instance

    def describe(self):
        logs = [
            f"{item.log_path.name}:\n{item.log_path.read_text()[-3000:]}"
            for item in self.instances.values()
            if item.process
        ]
        return "\n".join([str(self.read_rows()), *logs])

    def close(self):
        for instance in self.instances.values():
            instance.close()
        self.database.close()
