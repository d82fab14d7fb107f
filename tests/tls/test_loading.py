"""Loading and validating a node's TLS files."""

import shutil
import ssl
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.x509.oid import ExtendedKeyUsageOID

from qmgr.errors import ConfigError
from qmgr.tls import authority
from qmgr.tls.credentials import Credentials
from qmgr.tls.revocation import install_revocations, read_revocations
from tests.tls.loopback import connect_pair, write_trustme_files

pytestmark = pytest.mark.usefixtures("hq", "shop")


def get_load_error(directory, node="HQ"):
    with pytest.raises(ConfigError) as exc_info:
        Credentials.load(directory, node)
    return str(exc_info.value)


@pytest.mark.parametrize("name", ["ca.crt", "node.crt", "node.key"])
@pytest.mark.parametrize("content", [None, b"", b"\xff invalid"])
def test_missing_or_corrupt_file_is_reported_with_remedy(ca_dir, name, content):
    path = ca_dir / "HQ" / name
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)
    assert str(path) in get_load_error(ca_dir / "HQ")
    assert "qmgr tls issue HQ" in get_load_error(ca_dir / "HQ")


def test_another_nodes_directory_is_rejected(ca_dir):
    assert "certificate of SHOP1" in get_load_error(ca_dir / "SHOP1")


def test_another_nodes_key_is_rejected(ca_dir):
    shutil.copy(ca_dir / "SHOP1/node.key", ca_dir / "HQ")
    assert "is not the key of" in get_load_error(ca_dir / "HQ")


def test_another_networks_ca_file_is_rejected(ca_dir, tmp_path):
    authority.create_ca(tmp_path / "other")
    shutil.copy(tmp_path / "other/ca.crt", ca_dir / "HQ")
    assert "is not from a CA in" in get_load_error(ca_dir / "HQ")


def test_key_may_be_group_readable_but_not_world_readable(ca_dir):
    (ca_dir / "HQ/node.key").chmod(0o640)
    Credentials.load(ca_dir / "HQ", "HQ")
    (ca_dir / "HQ/node.key").chmod(0o644)
    assert "chmod 600" in get_load_error(ca_dir / "HQ")


def test_key_with_passphrase_is_rejected_without_prompt(ca_dir):
    path = ca_dir / "HQ/node.key"
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    encryption = serialization.BestAvailableEncryption(b"secret")
    path.write_bytes(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption))
    assert "passphrase" in get_load_error(ca_dir / "HQ")


def test_certificate_without_client_auth_is_rejected_on_load(ca_dir, monkeypatch):
    monkeypatch.setattr(ExtendedKeyUsageOID, "CLIENT_AUTH", ExtendedKeyUsageOID.EMAIL_PROTECTION)
    authority.issue_certificate(ca_dir, "HQ")
    assert "clientAuth" in get_load_error(ca_dir / "HQ")


def test_corrupt_revocation_list_is_rejected(ca_dir):
    (ca_dir / "HQ/crl.pem").write_text("invalid")
    assert "crl.pem is not a revocation list" in get_load_error(ca_dir / "HQ")


def test_files_with_bom_and_crlf_are_loaded(ca_dir):
    authority.revoke_certificates(ca_dir, "SHOP1")
    for path in (ca_dir / "HQ").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Credentials.load(ca_dir / "HQ", "HQ").identity.is_node("HQ")
    assert not install_revocations(ca_dir / "HQ", read_revocations(ca_dir))


def test_expired_certificate_loads_and_reports_expiry(tmp_path):
    ca, expiry = trustme.CA(), datetime(2020, 5, 1, tzinfo=UTC)
    credentials = Credentials.load(
        write_trustme_files(tmp_path / "old", ca.issue_cert("hq", not_after=expiry), ca), "HQ"
    )
    assert credentials.expires_at == expiry.timestamp()
    assert "expired on 2020-05-01" in credentials.get_rejection_reason(credentials.identity)


async def test_loaded_credentials_work_after_files_are_deleted(ca_dir, hq, shop):
    shutil.rmtree(ca_dir)
    shop_result, _ = await connect_pair(shop, hq)
    assert shop_result.peer == hq.identity


def test_system_cas_are_not_trusted(ca_dir, tmp_path, monkeypatch):
    shutil.copy(ca_dir / "ca.crt", tmp_path / "system.crt")
    monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(tmp_path / "system.crt"))
    trustme.CA().cert_pem.write_to_path(ca_dir / "HQ/ca.crt")
    assert "is not from a CA in" in get_load_error(ca_dir / "HQ")


def test_loading_does_not_import_cryptography(ca_dir):
    script = (
        "import sys, pathlib; from qmgr.tls.credentials import Credentials;"
        "Credentials.load(pathlib.Path(sys.argv[1]), 'HQ'); sys.exit('cryptography' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, ca_dir / "HQ"]).returncode == 0
