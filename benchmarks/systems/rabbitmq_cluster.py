"""A RabbitMQ cluster of three brokers, with one quorum queue that has a member on each."""

import json
from functools import partial

import pika

from benchmarks.servers import Server, find_free_port, is_listening, run_subprocess, wait_until
from benchmarks.systems.driver import ReplicaSet
from benchmarks.systems.rabbitmq import ErlangHost, PikaClient, build_parameters
from benchmarks.workspaces import Workspace

_BROKER_NAMES = "r1", "r2", "r3"
_QUEUE = "IN"


class RabbitCluster(ReplicaSet):
    """Three RabbitMQ brokers. Clients connect to the queue's leader."""

    client: PikaClient

    def __init__(self, workspace: Workspace) -> None:
        self._host = ErlangHost(workspace)
        self._ports = [find_free_port() for _ in _BROKER_NAMES]
        self.servers = [self.start_server(index) for index in range(len(_BROKER_NAMES))]
        self._wait_until_listening()
        self.version = run_subprocess(["rabbitmqctl", "version"], self._host.env).strip()

    def prepare(self, size: int, port: int, *, mixed: bool = False) -> None:
        with pika.BlockingConnection(build_parameters(self._ports[0])) as connection:
            channel = connection.channel()
            channel.queue_delete(_QUEUE)
            # The broker that receives the declaration becomes the leader.
            channel.queue_declare(_QUEUE, durable=True, arguments={"x-queue-type": "quorum"})
        self.client = PikaClient(self._ports[0], self._ports[0], mixed, _QUEUE)

    def get_depth(self) -> int:
        with pika.BlockingConnection(build_parameters(self._ports[0])) as connection:
            return connection.channel().queue_declare(_QUEUE, passive=True).method.message_count or 0

    def start_server(self, index: int) -> Server:
        # A killed broker's virtual machine can outlive the script that started it.
        wait_until(lambda: not is_listening(self._ports[index]), "the previous broker to exit")
        settings = "cluster_formation.peer_discovery_backend = classic_config\n" + "".join(
            f"cluster_formation.classic_config.nodes.{number} = {name}@localhost\n"
            for number, name in enumerate(_BROKER_NAMES, 1)
        )
        return self._host.start_broker(_BROKER_NAMES[index], self._ports[index], "", settings)

    def find_leader(self) -> int:
        return next(index for index, state in self._read_raft_states().items() if state == "leader")

    def wait_until_replicated(self) -> None:
        self._wait_until_listening()
        wait_until(
            lambda: sorted(self._read_raft_states().values()) == ["follower", "follower", "leader"],
            "the quorum queue to have a leader and two followers",
        )

    def get_failover_client(self, failed_index: int) -> PikaClient:
        port = self._ports[failed_index - 1]
        return PikaClient(port, port, True, _QUEUE)

    def _wait_until_listening(self) -> None:
        for server, port in zip(self.servers, self._ports, strict=True):
            server.wait_until(partial(is_listening, port))

    def _read_raft_states(self) -> dict[int, str]:
        """Return the Raft state of each member of the queue, by the index of its broker."""
        node_name = f"{_BROKER_NAMES[0]}@localhost"
        command = ["rabbitmq-queues", "-n", node_name, "quorum_status", _QUEUE, "--formatter", "json"]
        members = map(dict, json.loads(run_subprocess(command, self._host.env)))
        return {_BROKER_NAMES.index(member["Node Name"].partition("@")[0]): member["Raft State"] for member in members}
