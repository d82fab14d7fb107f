"""A revocation survives the replacement of `tls/` with an older copy."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from qmgr.server.crl_history import CrlHistory
from qmgr.tls import authority, revocation, serials
from qmgr.tls.credentials import Credentials
from tests.harness import wait_until
from tests.harness.in_process import InProcessNode
from tests.harness.terminal import bind_cli
from tests.tls.loopback import issue_credentials, write_trustme_files

CONFIG = """managed_by = "HQ"
[nodes.HQ]
address = "<HQ>"
[nodes.HQ.queues.ORDERS]
[nodes.SHOP1]
[nodes.SHOP2]
[nodes.SHOP3]
"""


def replace_directory(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)


def is_revoked(tls_dir, identity):
    return revocation.RevocationIndex.load(tls_dir).get_chain_revocation_time(identity.chain) is not None


def list_problems(node):
    return [problem.text for problem in node.get_status().problems if problem.subject == "revocation list"]


@pytest.fixture
def hq(network):
    """A manager that has loaded the revocation of SHOP1, after which `tls/` was replaced with an older copy."""
    net = network(CONFIG)
    net.issue_certificates()
    replace_directory(net.directory / "tls", net.directory / "old-tls")
    node = net["HQ"].start()
    bind_cli(node)("tls", "revoke", "SHOP1")
    node.reload()
    replace_directory(net.directory / "old-tls", net.directory / "tls")
    return node


def assert_shop1_is_rejected(hq):
    shop = hq.network["SHOP1"].start()
    shop.client.put("ORDERS@HQ", b"order")
    wait_until(lambda: "revoked" in shop.get_channel("SHOP1.TO.HQ").reason or hq.get_queue("ORDERS").depth)
    assert hq.get_queue("ORDERS").depth == 0


@pytest.mark.slow
def test_restarted_node_rejects_revoked_peer_and_pushes_its_revocation(hq, network):
    ca_dir = hq.network.directory / "tls"
    hq.kill()
    hq.start()
    assert_shop1_is_rejected(hq)
    assert list_problems(hq) == []
    assert [event["count"] for event in hq.read_log_events("revocations restored")] == [1]

    shop2_network = network(CONFIG, hq.network.addresses)
    replace_directory(hq.network.directory / "old-tls/SHOP2", shop2_network.directory / "tls/SHOP2")
    shop2_network.start("SHOP2")
    bind_cli(hq)("config", "push")
    shop1 = Credentials.load(ca_dir / "SHOP1", "SHOP1").identity
    wait_until(lambda: is_revoked(shop2_network.directory / "tls/SHOP2", shop1))


@pytest.mark.slow
def test_revoke_from_old_directory_keeps_earlier_revocation(hq):
    bind_cli(hq)("tls", "revoke", "SHOP2")
    hq.reload()
    assert_shop1_is_rejected(hq)
    statuses = {row["node"]: row["status"] for row in bind_cli(hq)("tls", "list", "--json").json}
    assert statuses == {"HQ": "valid", "SHOP1": "revoked", "SHOP2": "revoked", "SHOP3": "valid"}

    # A node of release 0.1.0 keeps only the newest CRL, so the next CRL must contain every revocation.
    bind_cli(hq)("tls", "revoke", "SHOP2")
    for directory in ("tls", "tls/HQ", "tls/SHOP3"):
        (crl,) = revocation.load_crls(hq.network.directory / directory)
        assert len([entry for entry in crl if serials.decode_cutoff(entry.serial_number) is None]) == 2


@pytest.mark.slow
def test_status_reports_file_that_lacks_revocations_and_cannot_be_written(hq):
    blocking_directory = hq.network.directory / "tls/HQ/.crl.pem.new"
    blocking_directory.mkdir()
    hq.reload()
    (text,) = list_problems(hq)
    assert "crl.pem lacks 1 of the revocations" in text and "Cannot write to" in text
    assert_shop1_is_rejected(hq)
    blocking_directory.rmdir()
    hq.reload()
    assert list_problems(hq) == []


def test_newer_crl_of_restored_ca_does_not_replace_earlier_revocations(ca_dir, tmp_path):
    shop1, shop2 = issue_credentials(ca_dir, "SHOP1"), issue_credentials(ca_dir, "SHOP2")
    remote_dir = tmp_path / "remote"
    authority.issue_certificate(ca_dir, "FAR", remote_dir)
    replace_directory(ca_dir, tmp_path / "old-tls")
    for node in ("SHOP1", "SHOP2"):
        replace_directory(tmp_path / "old-tls", ca_dir)
        authority.revoke_certificates(ca_dir, node)
        assert revocation.install_revocations(remote_dir, revocation.read_revocations(ca_dir))
    assert is_revoked(remote_dir, shop1.identity) and is_revoked(remote_dir, shop2.identity)


def create_external_crl(ca, certificates, day):
    """Return a PEM CRL, signed by the trustme CA `ca`, that revokes `certificates`."""
    issued_at = datetime(2020, 1, day, tzinfo=UTC)
    serials = [x509.load_pem_x509_certificate(item.cert_chain_pems[0].bytes()).serial_number for item in certificates]
    entries = [x509.RevokedCertificateBuilder(serial, issued_at).build() for serial in serials]
    issuer = x509.load_pem_x509_certificate(ca.cert_pem.bytes()).subject
    builder = x509.CertificateRevocationListBuilder(issuer, issued_at, issued_at + timedelta(days=7), [], entries)
    key = serialization.load_pem_private_key(ca.private_key_pem.bytes(), None)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


class HistoryNode:
    """The revocation history of a node whose certificate is from an external CA."""

    def __init__(self, directory):
        self.node = InProcessNode(directory, "insecure = true\n[nodes.HQ]\n")
        self.history = CrlHistory(self.node.broker.store.db, self.node.broker.log)
        self.tls_dir = directory / "HQ"

    def load_credentials(self, ca, crl):
        write_trustme_files(self.tls_dir, ca.issue_cert("hq"), ca)
        (self.tls_dir / "crl.pem").write_bytes(crl)
        credentials = Credentials.load(self.tls_dir, "HQ")
        self.history.synchronize(credentials, self.tls_dir)
        return credentials


@pytest.fixture
def node(tmp_path):
    history_node = HistoryNode(tmp_path)
    yield history_node
    history_node.node.close()


def test_entry_that_external_ca_removes_stays_revoked_and_its_file_is_unchanged(node):
    ca = trustme.CA()
    shop = ca.issue_cert("shop")
    node.load_credentials(ca, create_external_crl(ca, [shop], day=1))
    newer_crl = create_external_crl(ca, [], day=2)
    credentials = node.load_credentials(ca, newer_crl)
    assert credentials.revocations.get_chain_revocation_time([shop.cert_chain_pems[0].bytes().decode()])
    assert (node.tls_dir / "crl.pem").read_bytes() == newer_crl
    assert list(node.history.get_problems()) == []


def test_stored_crl_does_not_apply_to_new_ca_with_same_name(node):
    old_ca, new_ca = (trustme.CA(organization_name="Acme", organization_unit_name="CA") for _ in range(2))
    # The old CA has revoked a serial that the new one uses again.
    shop = new_ca.issue_cert("shop")
    chain = [shop.cert_chain_pems[0].bytes().decode()]
    node.load_credentials(old_ca, create_external_crl(old_ca, [shop], day=1))
    assert node.load_credentials(new_ca, b"").revocations.get_chain_revocation_time(chain) is None
    assert node.load_credentials(old_ca, b"").revocations.get_chain_revocation_time(chain)


def test_symbolic_link_to_older_crl_is_reported_and_not_replaced(node, tmp_path):
    ca = trustme.CA()
    node.tls_dir.mkdir()
    (node.tls_dir / "crl.pem").symlink_to(tmp_path / "published.crl")
    node.load_credentials(ca, create_external_crl(ca, [ca.issue_cert("shop")], day=2))
    node.load_credentials(ca, create_external_crl(ca, [], day=1))
    (problem,) = node.history.get_problems()
    assert "symbolic link" in problem.text and (node.tls_dir / "crl.pem").is_symlink()
