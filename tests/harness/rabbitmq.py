"""Runs a real RabbitMQ broker with its shovel plugin, on loopback."""

import os
from contextlib import ExitStack, contextmanager

import httpx

from benchmarks.servers import Server, is_listening
from tests.harness import reserve_port
from tests.harness.amqp_clients import CHECKOUT, require_client

_PROGRAM = CHECKOUT / ".cache" / "peers" / "rabbitmq" / "bin" / "rabbitmq-server"


class RabbitBroker:
    """A broker that accepts both AMQP versions at `url`, for the user guest."""

    def __init__(self, port, management_client):
        self.port = port
        self.url = f"amqp://guest:guest@127.0.0.1:{port}"
        self._management_client = management_client

    def create_shovel(self, name, definition):
        """Start a dynamic shovel. `definition` has RabbitMQ's keys, such as `src-uri`; `amqp://` is this broker."""
        response = self._management_client.put(f"parameters/shovel/%2F/{name}", json={"value": definition})
        assert response.is_success, response.text

    def delete_shovel(self, name):
        self._management_client.delete(f"parameters/shovel/%2F/{name}").raise_for_status()


@contextmanager
def run_rabbitmq(directory):
    """Yield a `RabbitBroker` whose data and rabbitmq.log are in `directory`, and kill it afterwards."""
    require_client("rabbitmq", _PROGRAM)
    directory.mkdir(parents=True, exist_ok=True)
    port, management_port, epmd_port, distribution_port = (reserve_port() for _ in range(4))
    (directory / ".erlang.cookie").touch(0o600)
    (directory / ".erlang.cookie").write_text(os.urandom(16).hex())
    (directory / "plugins").write_text("[rabbitmq_shovel,rabbitmq_management].\n")
    (directory / "rabbitmq.conf").write_text(
        f"listeners.tcp.1 = 127.0.0.1:{port}\n"
        "distribution.listener.interface = 127.0.0.1\n"
        "management.tcp.ip = 127.0.0.1\n"
        f"management.tcp.port = {management_port}\n"
        "log.console = true\n"
    )
    env = {
        "PATH": f"{_PROGRAM.parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(directory),
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_EPMD_PORT": str(epmd_port),
        "RABBITMQ_NODENAME": "test@localhost",
        "RABBITMQ_DIST_PORT": str(distribution_port),
        "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(directory / "data"),
        "RABBITMQ_LOG_BASE": str(directory / "log"),
    }
    with ExitStack() as stack:
        # By default, Erlang starts a port mapper that listens on all interfaces and outlives the broker.
        port_mapper = Server(["epmd"], directory / "epmd.log", env)
        stack.callback(port_mapper.kill)
        port_mapper.wait_until(lambda: is_listening(epmd_port))
        server = Server([_PROGRAM], directory / "rabbitmq.log", env)
        stack.callback(server.kill)
        server.wait_until(lambda: is_listening(port) and is_listening(management_port))
        base_url = f"http://127.0.0.1:{management_port}/api/"
        client = httpx.Client(base_url=base_url, auth=("guest", "guest"), timeout=60, trust_env=False)
        yield RabbitBroker(port, stack.enter_context(client))
