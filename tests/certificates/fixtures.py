"""A fleet of real daemons with TLS, each in its own directory, whose certificates renew."""

import shutil
import socket
import ssl
from functools import partial
from unittest import mock

from qmgr import config
from qmgr.api.certificates import InviteNode, ListCertificates
from qmgr.api.fleet import ListNodes
from qmgr.tls import authority, nodes
from qmgr.tls.signing import KeyPair
from tests.harness import wait_until
from tests.harness.files import FAST_RETRIES

#: SHOP1 dials HQ. SHOP2 dials the hop REGION.
NETWORK_FILE = f"""managed_by = "HQ"
{FAST_RETRIES}
[nodes.HQ]
address = "<HQ>"
[nodes.HQ.queues.ORDERS]
[nodes.REGION]
address = "<REGION>"
[nodes.SHOP1]
[nodes.SHOP1.queues.PRICES]
[nodes.SHOP2]
via = "REGION"
[nodes.SHOP2.queues.PRICES]
"""


def add_settings(text, name, settings):
    return text.replace(f"[nodes.{name}]\n", f"[nodes.{name}]\n{settings}\n")


def create_released_ca(ca_dir):
    """Create a CA with a path length of 0, as release 0.1.0 did."""
    with mock.patch.object(KeyPair, "create_ca", partial(KeyPair.create_ca, path_length=0)):
        authority.create_ca(ca_dir)


class RenewingFleet:
    """The manager HQ, whose directory has the CA, and a directory for each other node."""

    def __init__(self, create_network, text=NETWORK_FILE, create_ca=authority.create_ca):
        self._create_network, self.text = create_network, text
        self.network = create_network(text)
        self.ca_dir = self.network.directory / "tls"
        create_ca(self.ca_dir)
        for name in config.load_network(self.network.path).nodes:
            self.issue_certificate(name)
        self.hq = self.network["HQ"]
        self._nodes = {"HQ": self.hq}

    def __getitem__(self, name):
        if name not in self._nodes:
            node_network = self._create_network(self.text, self.network.addresses)
            shutil.copytree(self.ca_dir / name, node_network.directory / "tls" / name)
            self._nodes[name] = node_network[name]
        return self._nodes[name]

    def issue_certificate(self, name, **options):
        return nodes.issue_node_certificate(config.load_network(self.network.path), name, **options)

    def start(self, *names):
        """Start these nodes, and return them once HQ, if it runs, has a report of each."""
        started_nodes = [node.wait_until_up() for node in [self[name].launch() for name in names]]
        for name in set(names) - {"HQ"} if self.hq.process and self.hq.process.poll() is None else ():
            wait_until(lambda name=name: self.get_row(name).version, lambda name=name: self.get_row(name))
        return started_nodes

    def get_row(self, name):
        return next(row for row in self.hq.client.call(ListNodes()).nodes if row.name == name)

    def list_signed_serials(self, name):
        certificates = self.hq.client.call(ListCertificates()).certificates
        return [certificate.serial for certificate in certificates if certificate.node == name]

    def request_renewal(self, name, host):
        """Make HQ ask `name` to renew, by adding `host` to its tls_hosts in HQ's file."""
        self.network.write(add_settings(self.text, name, f'tls_hosts = ["{host}"]'))
        self.hq.reload()

    def create_code(self, name, **options):
        return self.hq.client.call(InviteNode(name, **options)).code

    def create_machine(self):
        """Return a network whose directory is empty."""
        machine = self._create_network(self.text, self.network.addresses)
        machine.path.unlink()
        return machine


def list_renewed_serials(node):
    return [event["serial"] for event in node.read_log_events("certificate renewed")]


def wait_for_renewals(node, count=1):
    """Return the serial of the latest renewal, once the node has logged `count` of them and committed the last."""
    wait_until(lambda: len(list_renewed_serials(node)) >= count, lambda: node.log_path.read_text())
    node.get_status()
    return list_renewed_serials(node)[-1]


def find_problem(node, subject, text=""):
    problems = node.get_status().problems
    return next((item.text for item in problems if item.subject == subject and text in item.text), None)


def wait_for_problem(node, subject, text=""):
    return wait_until(lambda: find_problem(node, subject, text), lambda: node.get_status().problems)


def assert_messages_flow(hq, shop):
    shop.client.put("ORDERS@HQ", b"order")
    hq.client.put(f"PRICES@{shop.name}", b"price")
    assert [message.body for message in hq.consume_messages("ORDERS", 1)] == [b"order"]
    assert [message.body for message in shop.consume_messages("PRICES", 1)] == [b"price"]


def fetch_server_serial(port, ca_file, host="localhost"):
    """Return the serial that a strict client, which trusts only `ca_file`, gets from the loopback `port`."""
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with (
        socket.create_connection(("127.0.0.1", port), timeout=40) as connection,
        context.wrap_socket(connection, server_hostname=host) as tls_connection,
    ):
        return f"{int(tls_connection.getpeercert()['serialNumber'], 16):x}"
