"""The chain of a signed fleet message is subject to the key usages that OpenSSL enforces in a handshake."""

from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from qmgr.errors import ConfigError, Forbidden
from qmgr.tls.credentials import Credentials
from qmgr.tls.signatures import sign_data, verify_node_signature
from qmgr.tls.signing import KeyPair, generate_key

CA_CONSTRAINTS = x509.BasicConstraints(ca=True, path_length=None)
SERVER_ONLY = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
SERVER_AND_CLIENT = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
EMAIL_ONLY = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.EMAIL_PROTECTION])
KEY_USAGE_NAMES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def create_key_usage(allowed_name):
    return x509.KeyUsage(**{name: name == allowed_name for name in KEY_USAGE_NAMES})


def create_key_pair(common_name, signer, extensions):
    key, now = generate_key(), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    builder = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(signer.certificate.subject if signer else name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    return KeyPair(builder.sign(signer.key if signer else key, hashes.SHA256()), key)


def load_credentials(directory, name, key_pair, chain_pem, root):
    directory.mkdir()
    (directory / "ca.crt").write_bytes(root.certificate_pem)
    (directory / "node.crt").write_bytes(chain_pem)
    (directory / "node.key").write_bytes(key_pair.key_pem)
    (directory / "node.key").chmod(0o600)
    return Credentials.load(directory, name)


@pytest.mark.parametrize(
    ("intermediate_extensions", "leaf_extensions", "is_valid"),
    [
        ([], [], True),
        ([SERVER_AND_CLIENT, create_key_usage("key_cert_sign")], [create_key_usage("digital_signature")], True),
        ([], [SERVER_ONLY], False),
        ([], [create_key_usage("content_commitment")], False),
        ([EMAIL_ONLY], [SERVER_AND_CLIENT], False),
        ([create_key_usage("crl_sign")], [], False),
    ],
)
def test_signature_and_handshake_accept_same_key_usages(tmp_path, intermediate_extensions, leaf_extensions, is_valid):
    root = create_key_pair("root", None, [CA_CONSTRAINTS])
    intermediate = create_key_pair("intermediate", root, [CA_CONSTRAINTS, *intermediate_extensions])
    hq, shop = create_key_pair("HQ", intermediate, leaf_extensions), create_key_pair("SHOP1", root, [])
    credentials = load_credentials(tmp_path / "SHOP1", "SHOP1", shop, shop.certificate_pem, root)
    chain_pem, signature = hq.certificate_pem + intermediate.certificate_pem, sign_data(hq.key, "fleet message", b"")
    if is_valid:
        load_credentials(tmp_path / "HQ", "HQ", hq, chain_pem, root)
        assert verify_node_signature(chain_pem, b"", signature, credentials, "fleet message").is_node("HQ")
    else:
        with pytest.raises(ConfigError):
            load_credentials(tmp_path / "HQ", "HQ", hq, chain_pem, root)
        with pytest.raises(Forbidden, match="key usage"):
            verify_node_signature(chain_pem, b"", signature, credentials, "fleet message")
