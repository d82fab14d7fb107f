"""The image's command runs a head office as the manifests deploy it."""

import json
import os
import shutil
import signal
import ssl
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from qmgr import config
from qmgr.demo.postgres import TemporaryPostgres
from qmgr.tls import nodes
from tests.containers.pods import (
    CONTAINER,
    MOUNT_PATHS,
    NETWORK_FILE,
    POD_NAMES,
    Pod,
    can_create_namespaces,
    write_projected_volume,
)
from tests.harness import reserve_port, wait_until

pytestmark = pytest.mark.slow


def read_network_text(http_ports):
    """Return the sample file with ports of its own for each pod, and a list of addresses for the load balancer."""
    text = NETWORK_FILE.read_text().replace('"hq.example.com:1414"', '["<pod0>", "<pod1>"]')
    for index, name in enumerate(POD_NAMES):
        # HTTP uses TLS, as the probes expect, unless its address is loopback.
        keys = f'listen = "<pod{index}>"\nclient_listen = "<clients{index}>"\nhttp = "0.0.0.0:{http_ports[name]}"'
        text = text.replace(f"instances.{name}]", f"instances.{name}]\n{keys}")
    return text + 'data = "var/SHOP1"\n'


class HeadOffice:
    def __init__(self, create_network, connection_string):
        self._http_ports = {name: reserve_port() for name in POD_NAMES}
        self.network = create_network(read_network_text(self._http_ports))
        self.network.issue_certificates()
        directory = self.network.directory
        (directory / "postgres.dsn").write_text(connection_string)
        self._config_directory = directory / "config"
        self.update_config()
        self.pods = [Pod(directory, name, self._config_directory) for name in POD_NAMES]

    def update_config(self):
        directory = self.network.directory
        sources = {"hq-network": directory, "hq-postgres": directory, "hq-tls": directory / "tls/HQ"}
        write_projected_volume(self._config_directory, sources)

    def get_probe_status(self, pod, probe_name):
        assert pod.process.poll() is None, pod.log_path.read_text()
        request = CONTAINER[probe_name]["httpGet"]
        url = f"{request['scheme'].lower()}://127.0.0.1:{self._http_ports[pod.name]}{request['path']}"
        tls_context = ssl.create_default_context(cafile=self.network.directory / "tls/HQ/ca.crt")
        with suppress(httpx.TransportError):
            return httpx.get(url, verify=tls_context, trust_env=False).status_code

    def wait_until_ready(self, *pods):
        return wait_until(
            lambda: next((pod for pod in pods if self.get_probe_status(pod, "readinessProbe") == 200), None),
            lambda: [pod.log_path.read_text() for pod in pods],
        )


@pytest.fixture
def head_office(network, require_postgres):
    if not can_create_namespaces():
        pytest.skip("this machine does not allow user, mount and PID namespaces")
    with TemporaryPostgres(reserve_port()) as postgres:
        deployment = HeadOffice(network, postgres.get_connection_string())
        yield deployment
        for pod in deployment.pods:
            pod.kill()


def test_pods_fail_over_reload_and_stop_as_pid_1_with_a_read_only_root(head_office):
    network, pods = head_office.network, [pod.launch() for pod in head_office.pods]
    shop = network["SHOP1"].start()
    active = head_office.wait_until_ready(*pods)
    (standby,) = set(pods) - {active}
    wait_until(lambda: head_office.get_probe_status(standby, "readinessProbe") == 503)
    for pod in pods:
        wait_until(lambda pod=pod: head_office.get_probe_status(pod, "livenessProbe") == 200)
    process_directory = Path(f"/proc/{active.get_init_process().pid}")
    status = dict(line.split(":", 1) for line in (process_directory / "status").read_text().splitlines())
    assert (status["NSpid"].split()[-1], int(status["CapEff"], 16)) == ("1", 0)
    mounts = [line.split() for line in (process_directory / "mounts").read_text().splitlines()]
    writable_paths = {mount[1] for mount in mounts if mount[3].startswith("rw")}
    assert MOUNT_PATHS["data"] in writable_paths
    assert not writable_paths & {"/", "/usr", "/tmp", MOUNT_PATHS["config"]}
    message_ids = shop.client.put_many("ORDERS@HQ", [b"before"] * 100)
    wait_until(lambda: not shop.get_channel("SHOP1.TO.HQ").pending)

    # The kubelet replaces the file and the certificate, and deletes the directory that held the old ones.
    network.write(network.text + "[nodes.HQ.queues.RETURNS]\n")
    nodes.issue_node_certificate(config.load_network(network.path), "HQ")
    head_office.update_config()
    assert config.load_network(network.path).digest in active.run_cli("reload")

    # SIGTERM reaches PID 1 only if it has a handler. The pod comes back with an empty volume.
    os.kill(active.get_init_process().pid, signal.SIGTERM)
    assert active.process.wait(60) == 0
    shutil.rmtree(active.data_volume)
    message_ids += shop.client.put_many("ORDERS@HQ", [b"after"] * 100)
    active, standby = head_office.wait_until_ready(standby), active.launch()
    wait_until(lambda: not shop.get_channel("SHOP1.TO.HQ").pending)
    wait_until(lambda: any(info["ready"] for info in json.loads(active.run_cli("ha", "status", "--json"))))
    active.kill()
    active = head_office.wait_until_ready(standby)
    active.run_cli("put", "RETURNS", "new queue")
    lines = active.run_cli("get", "ORDERS", "--count", "1000", "--json").splitlines()
    assert [json.loads(line)["id"] for line in lines] == message_ids
