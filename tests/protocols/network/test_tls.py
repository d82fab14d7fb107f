"""TLS on `client_listen`, and the Python client's verification of the node."""

import os
import socket
import ssl

import pika
import pytest

import qmgr
from qmgr import config
from qmgr.tls import files
from qmgr.tls.signing import KeyPair
from tests.harness import reserve_port, wait_until
from tests.harness.client_listener import create_login
from tests.protocols.network.fixtures import connect_remote, list_connections

pytestmark = pytest.mark.slow


def build_config(address):
    return f'[nodes.HQ]\nclient_listen = "{address}"\n[nodes.HQ.queues.ORDERS]\n'


@pytest.fixture(scope="module")
def hq(module_network):
    test_network = module_network(build_config(f"0.0.0.0:{reserve_port()}"))
    test_network.issue_certificates()
    (node,) = test_network.start("HQ")
    node.ca_file = config.load_network(test_network.path).nodes["HQ"].tls_dir / files.CA_CERTIFICATE
    return node


def test_messages_travel_over_tls(hq, monkeypatch):
    login = create_login(hq)
    monkeypatch.setenv("QMGR_CA_FILE", str(hq.ca_file))
    bodies = [os.urandom(size) for size in (0, 16 << 10, 200_000, 20 << 20)]
    with connect_remote(login, f"qmgrs://localhost:{login.port}") as client:
        for body in bodies:
            client.put_nowait("ORDERS", body)
        for body in bodies:
            (message,) = client.get("ORDERS", wait=40)
            assert message.body == body
            message.ack()
        assert [info.tls for info in list_connections(hq, login)] == [True]


def test_untrusted_certificate_fails_at_once(hq, tmp_path):
    login = create_login(hq)
    other_ca_file = tmp_path / "other.crt"
    other_ca_file.write_bytes(KeyPair.create_ca().certificate_pem)
    for host, ca_file, reason in (
        ("localhost", other_ca_file, "unable to get local issuer certificate"),
        ("localhost", None, "unable to get local issuer certificate"),
        ("127.0.0.1", hq.ca_file, "IP address mismatch"),
    ):
        with pytest.raises(qmgr.ConfigError, match=reason):
            connect_remote(login, f"qmgrs://{host}:{login.port}", ca_file=ca_file, wait=600)
    assert not list_connections(hq, login)


def test_plain_client_of_tls_listener_is_told_the_scheme(hq):
    with pytest.raises(qmgr.NodeNotRunning, match="qmgrs://"):
        connect_remote(create_login(hq))


def test_loopback_is_plain_and_a_reload_to_tls_ends_plain_connections(network):
    port = reserve_port()
    test_network = network(build_config(f"127.0.0.1:{port}"))
    test_network.issue_certificates()
    (node,) = test_network.start("HQ")
    login = create_login(node)
    with pytest.raises(qmgr.NodeNotRunning, match="write qmgr://"):
        connect_remote(login, f"qmgrs://127.0.0.1:{port}")
    with connect_remote(login, timeout=3, wait=60) as client:
        test_network.write(build_config(f"0.0.0.0:{port}"))
        node.reload()
        wait_until(lambda: not list_connections(node))
        with pytest.raises(qmgr.NodeNotRunning, match="qmgrs://"):
            client.get("ORDERS")


def test_both_amqp_versions_share_the_tls_port(hq):
    login = create_login(hq)
    context = ssl.create_default_context(cafile=hq.ca_file)
    parameters = pika.URLParameters(login.amqp_url)
    parameters.ssl_options = pika.SSLOptions(context, "localhost")
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish("", "ORDERS", b"over TLS")
        assert [(info.protocol, info.tls) for info in list_connections(hq, login)] == [("amqp091", True)]
    assert [message.body for message in hq.consume_messages("ORDERS", 1)] == [b"over TLS"]
    sasl_header = b"AMQP\x03\x01\x00\x00"
    with context.wrap_socket(
        socket.create_connection((login.host, login.port), 40), server_hostname="localhost"
    ) as tls:
        tls.sendall(sasl_header)
        assert tls.recv(len(sasl_header)) == sasl_header
