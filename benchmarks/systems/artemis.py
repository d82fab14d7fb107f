"""ActiveMQ Artemis: a core bridge with duplicate detection moves a queue's messages from A to B."""

import json
from contextlib import closing
from dataclasses import replace
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.servers import HOST, Server, find_free_port, is_listening, run_subprocess
from benchmarks.systems.driver import Pair
from benchmarks.systems.java_clients import JavaClients
from benchmarks.systems.programs import ARTEMIS
from benchmarks.systems.stomp import StompClient, StompConnection
from benchmarks.workspaces import Workspace

_CREATE_OPTIONS = (
    "--silent --user bench --password bench --allow-anonymous --no-web --no-amqp-acceptor --no-hornetq-acceptor "
    f"--no-mqtt-acceptor --no-stomp-acceptor --host {HOST} "
    # A broker pages to disk once its messages take half of the heap, which no workload may cause.
    "--java-memory 4G"
)
# A body of 1 MiB stays in the journal, instead of becoming a file of its own.
_LARGE_MESSAGE_BYTES = 2 << 20


class _ManagementClient:
    def __init__(self, workspace: Workspace, port: int) -> None:
        self._connection = workspace.stack.enter_context(closing(StompConnection(port)))
        self._connection.send(b"SUBSCRIBE\nid:1\ndestination:answers\nsubscription-type:ANYCAST\nreceipt:1")
        self._connection.receive()

    def invoke_operation(self, resource: str, operation: str, *arguments: object) -> Any:
        """Invoke a management `operation` on `resource` and return its result."""
        head = (
            "SEND\ndestination:activemq.management\nreply-to:answers\n"
            f"_AMQ_ResourceName:{resource}\n_AMQ_OperationName:{operation}"
        )
        self._connection.send(head.encode(), json.dumps(arguments).encode())
        reply = self._connection.receive()
        if reply.get_header(b"_AMQ_OperationSucceeded") != b"true":
            raise BenchmarkError(f"Artemis rejected {operation}: {reply.body!r}")
        return json.loads(reply.body or "[null]")[0]


class ArtemisPair(Pair):
    """Two Artemis brokers connected by a core bridge."""

    client: StompClient

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        port_a, port_b = find_free_port(), find_free_port()
        self.client = StompClient(port_a, port_b)
        self.java_clients = JavaClients(workspace, port_b, "bench", "bench", "IN")
        self.link_port = port_b
        # One at a time, because `create` times the disk to tune the journal.
        self._create_broker("A", port_a, "OUT")
        self._create_broker("B", port_b, "IN")
        server_a, server_b = self._start_broker("A"), self._start_broker("B")
        server_a.wait_until(lambda: is_listening(port_a))
        server_b.wait_until(lambda: is_listening(port_b))
        self._management_a, self._management_b = (
            _ManagementClient(workspace, port_a),
            _ManagementClient(workspace, port_b),
        )
        self.version = self._management_a.invoke_operation("broker", "getVersion")
        self._is_linked = False

    def prepare(self, size: int, port: int, *, mixed: bool = False) -> None:
        self.client = replace(self.client, mixed=mixed)
        if self._is_linked:
            self._management_a.invoke_operation("broker", "destroyBridge", "link")
        self._is_linked = False
        self._management_a.invoke_operation("broker", "addConnector", "B", f"tcp://{HOST}:{port}")

    def start_link(self) -> None:
        bridge = {
            "name": "link",
            "queue-name": "OUT",
            "forwarding-address": "IN",
            "static-connectors": ["B"],
            "use-duplicate-detection": True,
            "min-large-message-size": _LARGE_MESSAGE_BYTES,
        }
        self._management_a.invoke_operation("broker", "createBridge", json.dumps(bridge))
        self._is_linked = True

    def get_depth(self) -> int:
        return int(self._management_b.invoke_operation("queue.IN", "getMessageCount"))

    def _create_broker(self, name: str, port: int, queue: str) -> None:
        home = self._workspace.directory / name
        options = [*_CREATE_OPTIONS.split(), "--name", name, "--default-port", str(port), "--queues", queue]
        run_subprocess([ARTEMIS.get_path(), "create", *options, home])
        settings = {
            "securityEnabled": "false",
            "maxDiskUsage": -1,
            "journalBufferSize_NIO": 2 * _LARGE_MESSAGE_BYTES,
            "journalBufferSize_AIO": 2 * _LARGE_MESSAGE_BYTES,
            "acceptorConfigurations.artemis.params.stompMinLargeMessageSize": _LARGE_MESSAGE_BYTES,
            # With the default of 1,000 and 300, link credit would limit a sender before its 1,000 unconfirmed do.
            "acceptorConfigurations.artemis.extraParams.amqpCredits": 4000,
            "acceptorConfigurations.artemis.extraParams.amqpLowCredits": 2000,
            # Its management connection is idle while the other systems run.
            "connectionTTLOverride": 86_400_000,
        }
        (home / "etc/broker.properties").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))

    def _start_broker(self, name: str) -> Server:
        return self._workspace.start_server(name, [self._workspace.directory / name / "bin/artemis", "run"])
