"""What the issuer's verification, the cutoffs, the schedule and the invitation code accept and refuse."""

import shutil
from dataclasses import replace
from datetime import timedelta

import pytest
from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from qmgr import config
from qmgr.errors import BadRequest, ConfigError, Forbidden
from qmgr.fleet.certificates.join_protocol import InvitationCode
from qmgr.fleet.certificates.schedule import RenewalSchedule
from qmgr.tls import authority, files, nodes, signing
from qmgr.tls.credentials import Credentials
from qmgr.tls.issuer import load_issuer, verify_issuer_signature
from qmgr.tls.signatures import sign_data, verify_node_signature
from tests.certificates.fixtures import create_released_ca

TEXT = 'managed_by = "HQ"\n[nodes.HQ]\naddress = "hq.example.com:1414"\n[nodes.SHOP1]\n'
CODE = InvitationCode("Магазин", ["hq.example.com:1414", "[::1]:1414"], bytes(range(16)), bytes(range(16, 32)))


class Authority:
    """A CA and its issuer, with no daemon."""

    def __init__(self, directory, create_ca):
        self.network, self.ca_dir = config.parse_network(TEXT, directory / "qmgr.toml"), directory / "tls"
        create_ca(self.ca_dir)
        authority.create_issuer(self.ca_dir, self.ca_dir / "HQ")
        for name in self.network.nodes:
            nodes.issue_node_certificate(self.network, name)
        self.issuer = load_issuer(self.ca_dir / "HQ", self.load("HQ"))

    def load(self, name):
        return Credentials.load(self.ca_dir / name, name)

    def create_renewal(self, credentials, name="SHOP1", lifetime=3600):
        key, enrolled_at = signing.generate_key(), credentials.identity.enrolled_at
        certificate = self.issuer.certify_key(key.public_key(), name, [], lifetime, enrolled_at)
        key_pem = signing.encode_key(key, credentials.contexts.renewal_password)
        return key_pem + signing.KeyPair(certificate, key).certificate_pem + self.issuer.certificate_pem

    def renew(self, credentials, **options):
        credentials.use_renewal(credentials.load_renewal(self.create_renewal(credentials, **options)))
        return credentials


@pytest.fixture(params=[authority.create_ca, create_released_ca], ids=["new CA", "CA of 0.1.0"])
def ca(request, tmp_path):
    return Authority(tmp_path, request.param)


def sign_request(credentials, data=b"new key", purpose="renewal request"):
    contexts = credentials.contexts
    key = signing.decode_key(contexts.key_pem, contexts.key_password)
    return "".join(contexts.identity.chain[:-1]).encode(), data, sign_data(key, purpose, data)


def test_request_needs_signature_of_current_key(ca, tmp_path):
    hq, shop = ca.load("HQ"), ca.renew(ca.load("SHOP1"))
    chain, data, signature = sign_request(shop)
    assert verify_node_signature(chain, data, signature, hq).names == ("SHOP1",)
    other_shop = Authority(tmp_path / "other", authority.create_ca).load("SHOP1")
    own_pair = signing.KeyPair(
        x509.load_pem_x509_certificate((ca.ca_dir / "SHOP1/node.crt").read_bytes()),
        signing.decode_key((ca.ca_dir / "SHOP1/node.key").read_bytes()),
    )
    forged = own_pair.sign_node_certificate("HQ", [], 1)
    for arguments, reason in (
        ((chain, b"another key", signature), "signature is invalid"),
        (sign_request(shop, purpose="revocation notice"), "signature is invalid"),
        (sign_request(other_shop), "not from a CA"),
        (
            (forged.certificate_pem + own_pair.certificate_pem, data, sign_data(forged.key, "renewal request", data)),
            "not that of a node",
        ),
        (
            (forged.certificate_pem + ca.issuer.certificate_pem, data, sign_data(forged.key, "renewal request", data)),
            "chain is broken",
        ),
        ((b"no certificate", data, signature), "not signed by a node"),
        (sign_request(ca.renew(ca.load("SHOP1"), lifetime=-5)), "expired"),
    ):
        with pytest.raises(Forbidden, match=reason):
            verify_node_signature(*arguments, hq)


def test_only_unrevoked_issuer_signs_notices(ca):
    notice = ca.issuer.certificate_pem, b"cutoffs", sign_data(ca.issuer.key, "revocation notice", b"cutoffs")
    verify_issuer_signature(*notice, ca.load("SHOP1"))
    with pytest.raises(Forbidden, match="may not sign"):
        verify_issuer_signature(*sign_request(ca.load("HQ"), purpose="revocation notice"), ca.load("SHOP1"))
    renewed_shop = ca.renew(ca.load("SHOP1"))
    authority.create_issuer(ca.ca_dir, ca.ca_dir / "HQ")
    assert authority.revoke_previous_issuers(ca.ca_dir) == [ca.issuer.certificate.serial_number]
    with pytest.raises(Forbidden, match="issuer is revoked"):
        verify_issuer_signature(*notice, ca.load("SHOP1"))
    assert "revoked" in ca.load("HQ").get_rejection_reason(renewed_shop.identity)
    assert ca.load("HQ").get_rejection_reason(ca.load("SHOP1").identity) is None


def test_ca_revokes_renewals_that_it_has_no_record_of(ca):
    stolen_shop = ca.renew(ca.load("SHOP1"))
    nodes.revoke_node_certificates(ca.network, "SHOP1")
    nodes.issue_node_certificate(ca.network, "SHOP1")
    hq = ca.load("HQ")
    with pytest.raises(Forbidden, match="revoked"):
        verify_node_signature(*sign_request(stolen_shop), hq)
    # A manager that lacks the list may renew it once more.
    assert "revoked" in hq.get_rejection_reason(ca.renew(stolen_shop).identity)
    assert hq.get_rejection_reason(ca.renew(ca.load("SHOP1")).identity) is None
    assert hq.get_rejection_reason(hq.identity) is None


def test_renewal_belongs_to_its_node_and_directory(ca):
    shop, tls_dir = ca.load("SHOP1"), ca.ca_dir / "SHOP1"
    with pytest.raises(ConfigError, match="not of SHOP1"):
        shop.load_renewal(ca.create_renewal(shop, name="HQ"))
    renewal_pem = ca.create_renewal(shop)
    assert b"ENCRYPTED PRIVATE KEY" in renewal_pem
    for content, expected_pem in (renewal_pem, renewal_pem), (renewal_pem[:-300], b""):
        (tls_dir / files.RENEWAL).write_bytes(content)
        assert ca.load("SHOP1").renewal_pem == expected_pem
    nodes.issue_node_certificate(ca.network, "SHOP1")
    reissued_shop = ca.load("SHOP1")
    reissued_shop.offer_renewal(renewal_pem)
    assert reissued_shop.renewal_pem == b""


def test_only_new_ca_gives_manager_an_issuer_by_default(tmp_path):
    network = config.parse_network(TEXT, tmp_path / "qmgr.toml")
    for create_ca, expected_names in (authority.create_ca, ["HQ"]), (create_released_ca, []):
        shutil.rmtree(tmp_path / "tls", ignore_errors=True)
        create_ca(tmp_path / "tls")
        for name in network.nodes:
            nodes.issue_node_certificate(network, name)
        assert [path.parent.name for path in tmp_path.glob(f"tls/*/{files.ISSUER}")] == expected_names


def test_server_certificate_meets_apple_rules(tmp_path):
    certificate = x509.load_pem_x509_certificate(
        Authority(tmp_path, authority.create_ca).load("HQ").identity.chain[0].encode()
    )
    extensions = certificate.extensions
    assert certificate.not_valid_after_utc - certificate.not_valid_before_utc < timedelta(days=825)
    assert certificate.signature_hash_algorithm.name == "sha256"
    assert ExtendedKeyUsageOID.SERVER_AUTH in extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert names.get_values_for_type(x509.DNSName) == ["hq.example.com"]
    with pytest.raises(ConfigError, match=r"certificate_lifetime.*823d"):
        config.parse_network(TEXT + 'certificate_lifetime = "824d"', tmp_path / "qmgr.toml")


@pytest.mark.parametrize("host", ["hq:1414", "https://hq", "", "a b", "a..b", "x" * 64])
def test_invalid_tls_host_is_refused(tmp_path, host):
    with pytest.raises(ConfigError, match="tls_hosts"):
        config.parse_network(f'{TEXT}tls_hosts = ["{host}"]', tmp_path / "qmgr.toml")


def test_renewal_is_due_at_two_thirds_of_shorter_lifetime(tmp_path):
    identity = replace(Authority(tmp_path, authority.create_ca).load("HQ").identity, issued_at=1000, expires_at=1900)
    assert RenewalSchedule.from_identity(identity, 3000).renew_at == pytest.approx(1600)
    assert RenewalSchedule.from_identity(identity, 60).renew_at == pytest.approx(1040)


def test_code_survives_white_space_and_case():
    text = CODE.encode_text()
    wrapped_text = "\r\n> ".join(text[index : index + 7] for index in range(0, len(text), 7))
    for variant in text, wrapped_text, f' "{text.upper()}".\n', text.replace("-", "\u00a0\u2011"):
        assert InvitationCode.decode_text(variant) == CODE


def test_damaged_code_is_refused():
    text = CODE.encode_text()
    mistyped_text = text[:20] + ("a" if text[20] != "a" else "b") + text[21:]
    for variant in mistyped_text, text + "aa", "qmgr1", "", *(text[:length] for length in range(6, len(text) - 1)):
        with pytest.raises(BadRequest, match=r"mistyped|not a code"):
            InvitationCode.decode_text(variant)
