"""Revoking certificates and distributing revocation lists."""

from datetime import UTC, datetime

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from qmgr.errors import Forbidden, NotFound
from qmgr.tls import authority
from qmgr.tls.credentials import Credentials
from qmgr.tls.revocation import install_revocations, read_revocations
from tests.tls.loopback import connect_pair, issue_credentials, write_trustme_files


@pytest.fixture
def remote_tls_dir(ca_dir, tmp_path):
    """The TLS directory of a node on another machine."""
    authority.issue_certificate(ca_dir, "FAR", tmp_path / "far")
    return tmp_path / "far"


def create_stale_crl(issuer, signer_key, serial):
    """Return a CRL as an external CA publishes it: in DER, with no CRL number. Its nextUpdate is in the past."""
    issued_at = datetime(2020, 1, 1, tzinfo=UTC)
    entries = [x509.RevokedCertificateBuilder(serial, issued_at).build()]
    builder = x509.CertificateRevocationListBuilder(issuer, issued_at, issued_at.replace(day=8), [], entries)
    key = serialization.load_pem_private_key(signer_key, None)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)


def parse_certificate(pem):
    return x509.load_pem_x509_certificate(pem.bytes())


async def test_revoke_covers_all_certificates_of_one_node_only(ca_dir, hq, shop):
    renewed_credentials, other_credentials = issue_credentials(ca_dir, "SHOP1"), issue_credentials(ca_dir, "SHOP2")
    assert len(authority.revoke_certificates(ca_dir, "SHOP1")) == 2
    reloaded_credentials = Credentials.load(ca_dir / "HQ", "HQ")
    for credentials in (shop, renewed_credentials):
        _, hq_result = await connect_pair(credentials, reloaded_credentials)
        assert "was revoked on" in reloaded_credentials.get_rejection_reason(hq_result.peer)
        assert hq.get_rejection_reason(hq_result.peer) is None
    assert reloaded_credentials.get_rejection_reason(other_credentials.identity) is None


def test_certificate_issued_after_revocation_is_valid_and_includes_crl(ca_dir, shop):
    authority.revoke_certificates(ca_dir, "SHOP1")
    replacement, new_node = issue_credentials(ca_dir, "SHOP1"), issue_credentials(ca_dir, "SHOP2")
    assert new_node.get_rejection_reason(replacement.identity) is None
    assert "revoked" in new_node.get_rejection_reason(shop.identity)
    assert [item.status for item in authority.list_issued_certificates(ca_dir)] == ["revoked", "valid", "valid"]


def test_crl_is_copied_only_to_existing_directories(ca_dir, shop, remote_tls_dir, tmp_path):
    authority.revoke_certificates(ca_dir, "SHOP1", [remote_tls_dir, tmp_path / "absent"])
    assert read_revocations(remote_tls_dir) == read_revocations(ca_dir) != b""
    assert not (tmp_path / "absent").exists()


def test_revoke_is_idempotent_and_rejects_unknown_node(ca_dir, shop):
    first_result, data = authority.revoke_certificates(ca_dir, "SHOP1"), read_revocations(ca_dir)
    assert (authority.revoke_certificates(ca_dir, "SHOP1"), read_revocations(ca_dir)) == (first_result, data)
    with pytest.raises(NotFound, match="SHOP9"):
        authority.revoke_certificates(ca_dir, "SHOP9")


def test_older_crl_never_replaces_newer(ca_dir, hq, shop, remote_tls_dir):
    assert not install_revocations(remote_tls_dir, read_revocations(ca_dir))
    authority.revoke_certificates(ca_dir, "HQ")
    older_crl = read_revocations(ca_dir)
    authority.revoke_certificates(ca_dir, "SHOP1")
    newer_crl = read_revocations(ca_dir)
    install_results = [
        install_revocations(remote_tls_dir, data) for data in (older_crl, newer_crl, older_crl, newer_crl)
    ]
    assert install_results == [True, True, False, False]
    remote_credentials = Credentials.load(remote_tls_dir, "FAR")
    assert remote_credentials.get_rejection_reason(hq.identity) and remote_credentials.get_rejection_reason(
        shop.identity
    )


def test_crl_not_signed_by_ca_is_rejected(ca_dir, hq, shop, remote_tls_dir):
    node_certificate = x509.load_pem_x509_certificate((remote_tls_dir / "node.crt").read_bytes())
    key = (remote_tls_dir / "node.key").read_bytes()
    for data in (
        b"invalid",
        create_stale_crl(node_certificate.issuer, key, 1),
        create_stale_crl(node_certificate.subject, key, 1),
    ):
        with pytest.raises(Forbidden):
            install_revocations(remote_tls_dir, data)
    assert read_revocations(remote_tls_dir) == b""


def test_crl_from_one_ca_keeps_crl_of_another(ca_dir, hq, shop):
    authority.revoke_certificates(ca_dir, "SHOP1")
    external_ca = trustme.CA()
    external_ca.cert_pem.write_to_path(ca_dir / "HQ/ca.crt", append=True)
    data = create_stale_crl(
        parse_certificate(external_ca.cert_pem).subject, external_ca.private_key_pem.bytes(), hq.identity.serial
    )
    assert install_revocations(ca_dir / "HQ", data)
    reloaded_credentials = Credentials.load(ca_dir / "HQ", "HQ")
    assert reloaded_credentials.get_rejection_reason(shop.identity)
    assert reloaded_credentials.get_rejection_reason(hq.identity) is None


async def test_stale_crl_rejects_only_certificates_of_revoked_intermediate(tmp_path):
    root = trustme.CA()
    revoked_intermediate = root.create_child_ca()
    directory = write_trustme_files(tmp_path / "HQ", root.issue_cert("hq"), root)
    serial = parse_certificate(revoked_intermediate.cert_pem).serial_number
    (directory / "crl.pem").write_bytes(
        create_stale_crl(parse_certificate(root.cert_pem).subject, root.private_key_pem.bytes(), serial)
    )
    hq = Credentials.load(directory, "HQ")
    for ca, is_rejected in ((root, False), (revoked_intermediate, True)):
        shop = Credentials.load(write_trustme_files(tmp_path / "shop", ca.issue_cert("shop"), root), "SHOP")
        _, hq_result = await connect_pair(shop, hq)
        assert bool(hq.get_rejection_reason(hq_result.peer)) == is_rejected
