"""A highly available qmgr node: two instances, on a PostgreSQL primary that has a synchronous standby."""

import sys
from contextlib import suppress
from pathlib import Path

import qmgr
from benchmarks.cluster import Cluster, format_address
from benchmarks.errors import BenchmarkError
from benchmarks.postgres import start_postgres
from benchmarks.servers import Server, find_free_port, wait_until
from benchmarks.systems.driver import ReplicaSet
from benchmarks.systems.qmgr import QUEUE, QmgrClient, build_routing_config
from benchmarks.workspaces import Workspace
from qmgr.api.ha import GetHaStatus
from qmgr.api.operating import ListQueues
from qmgr.api.tokens import CreateToken, Scope
from qmgr.client.local_connection import LocalConnection
from qmgr.demo.postgres import TemporaryPostgres
from qmgr.errors import NodeNotRunning

_NODE = "A"
_INSTANCES = "a", "b"
#: A standby whose report is at most this many seconds behind has caught up.
_MAX_LAG_SECONDS = 1.0


class QmgrReplicaSet(ReplicaSet):
    """The instances of one node, with default settings. Clients connect over TCP, with the address of each."""

    stores_batches = True
    resends_in_order = True
    client: QmgrClient

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        postgres = _start_replicated_postgres(workspace)
        self.version = (
            f"{qmgr.__version__} on PostgreSQL {str(postgres.execute('SHOW server_version')[0][0]).split()[0]}"
        )
        self._env = {"QMGR_POSTGRES": postgres.get_connection_string()}
        addresses = [format_address(find_free_port()) for _ in _INSTANCES]
        instances = {
            name: {"data": name, "client_listen": address} for name, address in zip(_INSTANCES, addresses, strict=True)
        }
        node = {"ha": {"postgres": {"env": "QMGR_POSTGRES"}, "instances": instances}}
        self._config_file = Cluster(
            workspace, {"nodes": {_NODE: node}, **build_routing_config({QUEUE: _NODE})}
        ).config_file
        self.servers = [self.start_server(index) for index in range(len(_INSTANCES))]
        self.wait_until_replicated()
        with self._connect_locally(self.find_leader()) as client:
            token = client.call(CreateToken("bench", Scope.OPERATE)).token
        self.client = QmgrClient(self._config_file, "mixed", f"qmgr://{','.join(addresses)}", token)

    def prepare(self, size: int, port: int, *, mixed: bool = False) -> None:
        """The node needs no preparation, and the client always puts a mixed load."""

    def get_depth(self) -> int:
        with self._connect_locally(self.find_leader()) as client:
            return sum(info.depth for info in client.call(ListQueues(pattern=QUEUE)))

    def start_server(self, index: int) -> Server:
        name = _INSTANCES[index]
        command: list[str | Path] = [sys.executable, "-m", "qmgr", "-c", self._config_file, "--instance", name, "run"]
        return self._workspace.start_server(name, command, self._env)

    def find_leader(self) -> int:
        for index in range(len(_INSTANCES)):
            with suppress(NodeNotRunning), self._connect_locally(index) as client:
                client.call(GetHaStatus())
                return index
        raise BenchmarkError(f"No instance of {_NODE} is active.")

    def wait_until_replicated(self) -> None:
        for server in self.servers:
            server.wait_until(self._is_standby_current)

    def get_failover_client(self, failed_index: int) -> QmgrClient:
        return self.client

    def _is_standby_current(self) -> bool:
        with suppress(BenchmarkError, NodeNotRunning), self._connect_locally(self.find_leader()) as client:
            return any(
                info.ready and (info.lag or 0) <= _MAX_LAG_SECONDS for info in client.call(GetHaStatus()).instances
            )
        return False

    def _connect_locally(self, index: int) -> qmgr.Client:
        return qmgr.Client(LocalConnection(self._workspace.directory / _INSTANCES[index], _NODE, 30), 0)


def _start_replicated_postgres(workspace: Workspace) -> TemporaryPostgres:
    """Start a primary and its synchronous standby on the workspace's disk, and return the primary."""
    primary = start_postgres(workspace)
    start_postgres(workspace, primary)
    primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
    primary.execute("SELECT pg_reload_conf()")
    wait_until(
        lambda: primary.execute("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"),
        "PostgreSQL's standby to become synchronous",
    )
    return primary
