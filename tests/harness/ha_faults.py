"""A highly available head office with one shop, and the faults that make it fail over.

Each instance reaches PostgreSQL through a `FaultProxy` of its own, so that it can be partitioned alone.
"""

import os
import shutil
import signal
from contextlib import contextmanager

from qmgr.config.units import split_address
from tests.harness.fault_proxy import FaultProxy
from tests.harness.files import FAST_RETRIES
from tests.harness.ha import HaCluster, Instance
from tests.harness.waiting import wait_until

INSTANCE_NAMES = ("a", "b")
#: SHOP1 has no address, so it dials both of its channels. Prepend `insecure = true`, or issue certificates.
HA_NETWORK = f"""{FAST_RETRIES}
[nodes.HQ]
address = ["<a>", "<b>"]
[nodes.HQ.queues]
ORDERS = {{}}
LOCAL = {{}}
[nodes.HQ.ha]
postgres = {{ env = "QMGR_POSTGRES" }}
[nodes.HQ.ha.instances]
a = {{ data = "var/a/HQ", listen = "<a>", client_listen = "<clients_a>" }}
b = {{ data = "var/b/HQ", listen = "<b>", client_listen = "<clients_b>" }}

[nodes.SHOP1.queues.PRICES]
"""


def shorten_lease(network_text):
    """Return `network_text` with a lease that a freeze soon outlasts. A slow machine may then cause extra failovers."""
    return network_text.replace("[nodes.HQ.ha]\n", '[nodes.HQ.ha]\nlease = "3s"\n')


def list_client_addresses(network):
    """Return the `client_listen` address of each instance in `HA_NETWORK`."""
    return [network.get_address(f"clients_{name}") for name in INSTANCE_NAMES]


def build_client_url(network):
    return "qmgr://" + ",".join(list_client_addresses(network))


class ProxiedInstance(Instance):
    """An instance that tries each of `servers` in turn, through its own proxies."""

    def __init__(self, network, instance_name, servers, database_name):
        super().__init__(network, "HQ", instance_name)
        # The parent directory has the commit file, which instances on separate machines do not share.
        self.data = network.directory / "var" / instance_name / "HQ"
        self.proxies = [
            FaultProxy(network.get_address(f"postgres_{instance_name}_{server.port}"), f"127.0.0.1:{server.port}")
            for server in servers
        ]
        ports = [split_address(proxy.address)[1] for proxy in self.proxies]
        self._connection_string = servers[0].get_connection_string(*ports, database=database_name)

    def launch(self, prefix=(), **popen_options):
        return super().launch(prefix, env=os.environ | {"QMGR_POSTGRES": self._connection_string}, **popen_options)

    def delete_disk(self):
        shutil.rmtree(self.data.parent)

    @contextmanager
    def freeze_process(self):
        """Suspend the daemon for the block. Its sockets stay open, and the kernel still accepts connections."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def partition_from_database(self):
        """Discard all traffic between the instance and PostgreSQL for the block. Neither side is notified."""
        for proxy in self.proxies:
            proxy.drop_traffic()
        try:
            yield
        finally:
            for proxy in self.proxies:
                proxy.clear_faults()

    def close(self):
        super().close()
        for proxy in self.proxies:
            proxy.stop_listening()


class FailoverCluster(HaCluster):
    """The instances of `HA_NETWORK`, on a primary and its replicas in `servers`.

    Each method of `FAILOVERS` injects a fault into the active instance, and returns once both instances run again.
    """

    def __init__(self, network, servers, database_name="postgres"):
        ports = [server.port for server in servers]
        self.connection_string = servers[0].get_connection_string(*ports, database=database_name)
        super().__init__(network, self.connection_string)
        self.instances = {name: ProxiedInstance(network, name, servers, database_name) for name in INSTANCE_NAMES}

    def get_other_instance(self, instance):
        return next(other for other in self.instances.values() if other is not instance)

    def wait_for_roles(self):
        """Return the active instance and the standby, once that can take over."""

        def find_roles():
            active = self.wait_for_active()
            standby = self.get_other_instance(active)
            return self._wait_until_following(standby) and (active, standby)

        return wait_until(find_roles, self.describe)

    def kill_active(self, active):
        active.kill()
        self._wait_for_successor(active)
        active.launch()

    def kill_active_and_delete_disk(self, active):
        active.kill()
        active.delete_disk()
        self._wait_for_successor(active)
        active.launch()

    def kill_active_and_successor(self, active):
        """The second kill hits the successor as soon as it has the lease, while it opens its store."""
        active.kill()
        successor = self._wait_for_successor(active)
        successor.kill()
        active.launch()
        successor.launch()

    def kill_all_and_delete_disks(self, active):
        for instance in self.instances.values():
            instance.kill()
        for instance in self.instances.values():
            instance.delete_disk()
            instance.launch()

    def stop_active(self, active):
        active.stop()
        self._wait_for_successor(active)
        active.launch()

    def switch_over(self, active):
        active.run_cli("ha", "switchover")

    def freeze_active(self, active):
        with active.freeze_process():
            self.wait_for_active(excluded=active)

    def partition_active(self, active):
        with active.partition_from_database():
            self.wait_for_active(excluded=active)

    def _wait_for_successor(self, instance):
        successor = self.get_other_instance(instance)
        wait_until(lambda: self._holds_lease(successor), self.describe)
        return successor

    def _holds_lease(self, instance):
        node_row, _ = self.read_rows() or (None, {})
        return node_row and not node_row.is_lease_free and node_row.holder == instance.instance_name

    def _wait_until_following(self, instance):
        """Return True once `instance` has applied every commit so far, or False if it takes the lease first."""
        assert instance.process.poll() is None, self.describe()
        head = wait_until(self.read_rows)[0].head

        def has_passed_head():
            row = (self.read_rows() or (None, {}))[1].get(instance.instance_name)
            return row and row.report.activity == "following" and row.report.position >= head

        wait_until(lambda: has_passed_head() or self._holds_lease(instance), self.describe)
        return not self._holds_lease(instance)


#: The faults after which another process, or the same one with a new lease, is the active instance.
FAILOVERS = (
    FailoverCluster.kill_active,
    FailoverCluster.kill_active_and_delete_disk,
    FailoverCluster.kill_active_and_successor,
    FailoverCluster.kill_all_and_delete_disks,
    FailoverCluster.stop_active,
    FailoverCluster.switch_over,
    FailoverCluster.freeze_active,
    FailoverCluster.partition_active,
)
