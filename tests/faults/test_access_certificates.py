"""Certificates authenticate peers, and the config determines which origins a peer may forward for."""

import shutil
import socket
import ssl

import pytest

from qmgr import config
from qmgr.api.operating import StartChannels, StopChannels
from qmgr.config.units import split_address
from qmgr.tls import authority, files, nodes
from qmgr_channels import wire
from qmgr_channels.spec import ChannelType
from tests.harness import DeliveryChecker, wait_until
from tests.harness.files import TWO_NODES

CHANNEL = "SHOP1.TO.HQ"
TLS_CONFIG = TWO_NODES.replace("insecure = true", "") + "[nodes.SHOP2]\n"


@pytest.fixture(scope="module")
def node_pair(module_network):
    net = module_network(TLS_CONFIG)
    net.issue_certificates()
    return net.start("SHOP1", "HQ")


def get_tls_directory(node, name=None):
    return config.load_network(node.network.path).nodes[name or node.name].tls_dir


def renew_certificate(node, **options):
    return nodes.issue_node_certificate(config.load_network(node.network.path), node.name, **options)


def restart_channel(shop):
    shop.reload()
    shop.client.call(StopChannels(CHANNEL, force=True))
    shop.client.call(StartChannels(CHANNEL))


def wait_for_rejection_problem(hq, expected_text):
    def list_rejections():
        return [problem.text for problem in hq.get_status().problems if problem.text.startswith("Refused")]

    wait_until(
        lambda: any(expected_text in text for text in list_rejections()),
        lambda: f"{expected_text!r} among {list_rejections()}",
    )


def install_foreign_certificate(shop, hq):
    foreign_ca_directory = shop.network.directory / "other"
    authority.create_ca(foreign_ca_directory)
    authority.issue_certificate(foreign_ca_directory, "SHOP1")
    for name in (files.CERTIFICATE, files.KEY):
        shutil.copy(foreign_ca_directory / "SHOP1" / name, get_tls_directory(shop))
    with (get_tls_directory(shop) / "ca.crt").open("ab") as ca_file:
        ca_file.write((foreign_ca_directory / "ca.crt").read_bytes())


def install_expired_certificate(shop, hq):
    renew_certificate(shop, days=-0.5)


def revoke_certificate(shop, hq):
    nodes.revoke_node_certificates(config.load_network(shop.network.path), "SHOP1")
    hq.reload()


@pytest.mark.parametrize(
    ("invalidate_certificate", "expected_text"),
    [
        (install_foreign_certificate, "another CA"),
        (install_expired_certificate, "expired"),
        (revoke_certificate, "revoked"),
    ],
)
def test_invalid_certificate_is_rejected_with_reason_on_both_ends_until_replaced(
    node_pair, invalidate_certificate, expected_text
):
    shop, hq = node_pair
    checker = DeliveryChecker()
    invalidate_certificate(shop, hq)
    restart_channel(shop)
    checker.put_messages(shop.client, "ORDERS@HQ", 3)
    wait_until(lambda: expected_text in shop.get_channel(CHANNEL).reason, lambda: shop.get_channel(CHANNEL))
    wait_for_rejection_problem(hq, expected_text)
    assert hq.get_queue("ORDERS").depth == 0

    shutil.rmtree(get_tls_directory(shop))
    renew_certificate(shop)
    shop.reload()
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()


def bind_as_shop1(hq, certificate_node):
    """Send a bind with the certificate of `certificate_node` (None for no certificate), and return the reply."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(get_tls_directory(hq) / "ca.crt")
    if certificate_node:
        context.load_cert_chain(
            get_tls_directory(hq, certificate_node) / files.CERTIFICATE,
            get_tls_directory(hq, certificate_node) / files.KEY,
        )
    with context.wrap_socket(socket.create_connection(split_address(hq.network.get_address("HQ")), 30)) as stream:
        if certificate_node:
            stream.sendall(
                wire.encode([wire.Bind(wire.VERSION, CHANNEL, ChannelType.SENDER, "SHOP1", "HQ", 1, 10.0, 1)])
            )
        return wire.decode(memoryview(stream.recv(8192))[4:])[0]


def test_peer_without_certificate_is_rejected(node_pair):
    with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
        bind_as_shop1(node_pair[1], certificate_node=None)
    wait_for_rejection_problem(node_pair[1], "no certificate")


def test_peer_with_certificate_of_another_node_is_rejected(node_pair):
    expected_text = "was presented for node SHOP1, which needs its own"
    assert expected_text in bind_as_shop1(node_pair[1], certificate_node="SHOP2").reason
    wait_for_rejection_problem(node_pair[1], expected_text)


def test_certificate_rotation_under_load_loses_nothing_and_keeps_channel_stopped(node_pair):
    shop, hq = node_pair
    checker = DeliveryChecker()
    hq.client.call(StopChannels("HQ.TO.SHOP1", force=True))
    checker.put_messages(shop.client, "ORDERS@HQ", 100)
    nodes.revoke_node_certificates(config.load_network(shop.network.path), "SHOP1")
    for node in node_pair:
        issued_certificate = renew_certificate(node, days=400)
        checker.put_messages(shop.client, "ORDERS@HQ", 100)
        assert node.reload().certificate_expires.timestamp() == issued_certificate.expires_at
        checker.put_messages(shop.client, "ORDERS@HQ", 100)
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()
    assert hq.get_channel("HQ.TO.SHOP1").state == "stopped"
    hq.client.call(StartChannels("HQ.TO.SHOP1"))


def test_forwarded_messages_are_blocked_until_config_makes_peer_a_hop(network):
    direct_config = TWO_NODES + "[nodes.SHOP2]\n"
    hq_network, checker = network(direct_config), DeliveryChecker()
    shop_network = network(f'{direct_config}via = "SHOP1"\n', hq_network.addresses)
    hq = hq_network["HQ"].launch()
    hop, origin = shop_network.start("SHOP1", "SHOP2")
    hq.wait_until_up()
    checker.put_messages(origin.client, "ORDERS@HQ", 3)
    (blocked_subqueue,) = hop.wait_for_state(CHANNEL, "paused").held
    assert "does not make SHOP1 a hop for messages from SHOP2" in blocked_subqueue.reason
    assert hq.get_queue("ORDERS").depth == 0

    hq_network.write(shop_network.text)
    hq.reload()
    checker.drain_queue(hq, "ORDERS")
    checker.assert_delivered()
