"""Networks of real daemons on free loopback ports."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import qmgr
from qmgr import config
from qmgr.api.operating import GetStatus, ListChannels, ListQueues, Reload
from tests.harness.fork_server import ForkedCommand, can_fork
from tests.harness.waiting import wait_until

QMGR = [sys.executable, "-m", "qmgr"]
_reservations = []


def reserve_port():
    """Return a port below the kernel's ephemeral range, reserved for this test process until it exits."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0qmgr-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            reservation.close()
            continue
        _reservations.append(reservation)
        return port


class Network:
    """A network file in a directory, and its nodes by name.

    In the file's text, each placeholder `<name>` is replaced by the loopback address reserved for that name.
    """

    def __init__(self, directory, text, addresses=None):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.path = directory / "qmgr.toml"
        self.addresses = {} if addresses is None else addresses
        self._nodes = {}
        self.write(text)

    def get_address(self, name):
        if name not in self.addresses:
            self.addresses[name] = f"127.0.0.1:{reserve_port()}"
        return self.addresses[name]

    def write(self, text):
        self.text = text
        self.path.write_text(re.sub(r"<(\w+)>", lambda match: self.get_address(match[1]), text), encoding="utf-8")

    def issue_certificates(self):
        from qmgr.tls import authority, nodes

        network = config.load_network(self.path)
        authority.create_ca(authority.get_ca_directory(self.path))
        for name in network.nodes:
            nodes.issue_node_certificate(network, name)

    def __getitem__(self, name):
        if name not in self._nodes:
            self._nodes[name] = Node(self, name)
        return self._nodes[name]

    def start(self, *names):
        """Start these nodes concurrently, and return them."""
        nodes = [self[name].launch() for name in names]
        return [node.wait_until_up() for node in nodes]

    def close(self):
        for node in self._nodes.values():
            node.close()


class Node:
    def __init__(self, network, name):
        self.network = network
        self.name = name
        self.data = config.load_network(network.path).nodes[name].data
        self.log_path = network.directory / f"{name}.log"
        self.root_options = ["-c", str(network.path), "-n", name]
        self.process = None
        self._clients = []
        self._client = None

    def launch(self, prefix=(), env=os.environ, **popen_options):
        """Start the daemon without waiting for it. `prefix` is a wrapper command, such as strace."""
        with self.log_path.open("ab") as log:
            arguments = [*self.root_options, "run"]
            if not prefix and not popen_options and can_fork(env):
                self.process = ForkedCommand(arguments, log, env)
            else:
                self.process = subprocess.Popen(
                    [*prefix, *QMGR, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=env,
                    **popen_options,
                )
        return self

    def wait_until_up(self):
        def try_connect():
            assert self.process.poll() is None, f"{self.name} exited:\n{self.log_path.read_text()}"
            with suppress(qmgr.NodeNotRunning):
                return self.connect()

        client = wait_until(try_connect, f"{self.name} to start")
        self._client = self._client or client
        return self

    def start(self, **options):
        return self.launch(**options).wait_until_up()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(30) == 0, self.log_path.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def connect(self, **options):
        """Return a new client, which is closed with the network."""
        self._clients.append(qmgr.connect(self.network.path, self.name, **options))
        return self._clients[-1]

    @property
    def client(self):
        """A shared client. It reconnects across restarts."""
        return self._client

    def run_cli(self, *arguments, input=None, status=0):
        """Run `qmgr ARGUMENTS` in a subprocess, and assert that it exits with `status` unless that is None."""
        command = [*QMGR, *self.root_options, *map(str, arguments)]
        is_text = not isinstance(input, bytes)
        result = subprocess.run(
            command, input=input or ("" if is_text else b""), capture_output=True, text=is_text, timeout=90
        )
        assert status is None or result.returncode == status, (result.returncode, result.stdout, result.stderr)
        return result

    def get_status(self):
        return self.client.call(GetStatus())

    def reload(self):
        return self.client.call(Reload())

    def get_channel(self, name):
        return self.client.call(ListChannels(name))[0]

    def get_queue(self, name):
        return self.client.call(ListQueues(name))[0]

    def wait_for_state(self, name, *states):
        def find_channel_in_state():
            channel = self.get_channel(name)
            return channel if channel.state in states else None

        return wait_until(find_channel_in_state, lambda: f"{states}, but {self.get_channel(name)}")

    def wait_for_depth(self, name, depth):
        wait_until(lambda: self.get_queue(name).depth == depth, lambda: f"depth {depth}, but {self.get_queue(name)}")

    def consume_messages(self, queue, count):
        """Get and ack exactly `count` messages."""
        received_messages = []
        while len(received_messages) < count:
            messages = self.client.get(queue, min(count - len(received_messages), 10_000), wait=40)
            assert messages, f"{len(received_messages)} of {count} messages were received. {self.get_status().problems}"
            self.client.ack(messages)
            received_messages += messages
        return received_messages

    def read_log_events(self, event=None):
        # The daemon may be in the middle of writing the last line.
        complete_lines = self.log_path.read_bytes().split(b"\n")[:-1]
        lines = [json.loads(line) for line in complete_lines if line.startswith(b"{")]
        return [line for line in lines if event in (None, line["event"])]

    def close(self):
        if self.process:
            self.kill()
        for client in self._clients:
            client.disconnect()
