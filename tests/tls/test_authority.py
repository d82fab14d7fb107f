"""Creating a CA and issuing certificates."""

import errno
import os
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from qmgr.errors import BadRequest, ConfigError, Conflict
from qmgr.tls import authority
from qmgr.tls.credentials import Credentials
from tests.tls.loopback import connect_pair, issue_credentials, open_socket_pair, run_concurrently


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_keys_are_private_and_ca_key_is_not_distributed(ca_dir, hq):
    assert {(ca_dir / key).stat().st_mode & 0o777 for key in ("ca.key", "HQ/node.key")} == {0o600}
    assert set(read_directory(ca_dir / "HQ")) == {"ca.crt", "node.crt", "node.key"}
    for directory in (ca_dir, ca_dir.parent):
        with pytest.raises(ConfigError, match="contains the CA's key"):
            authority.issue_certificate(ca_dir, "HQ", directory)


@pytest.mark.parametrize("missing_file", [None, "ca.key", "ca.crt"])
def test_existing_ca_is_never_overwritten(ca_dir, missing_file):
    if missing_file:
        (ca_dir / missing_file).unlink()
    original_files = read_directory(ca_dir)
    with pytest.raises(Conflict):
        authority.create_ca(ca_dir)
    assert read_directory(ca_dir) == original_files


def test_issuing_without_ca_names_init_command(tmp_path):
    with pytest.raises(ConfigError, match="qmgr tls init"):
        authority.issue_certificate(tmp_path / "tls", "HQ")
    assert not (tmp_path / "tls").exists()


async def test_old_and_renewed_certificates_are_both_accepted(ca_dir, hq, shop):
    renewed_credentials = issue_credentials(ca_dir, "SHOP1")
    assert renewed_credentials.identity.serial != shop.identity.serial
    for credentials in (shop, renewed_credentials):
        _, hq_result = await connect_pair(credentials, hq)
        assert hq_result.peer == credentials.identity


def test_full_disk_leaves_existing_files_unchanged(ca_dir, hq, monkeypatch):
    original_files, fsync = read_directory(ca_dir / "HQ"), os.fsync

    def fail_on_last_file(descriptor):
        if (ca_dir / "HQ/.node.crt.new").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_on_last_file)
    with pytest.raises(ConfigError, match="No space left"):
        authority.issue_certificate(ca_dir, "HQ")
    assert read_directory(ca_dir / "HQ") == original_files


def test_concurrently_issued_certificates_are_all_recorded(ca_dir):
    nodes = [f"SHOP{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        issued_certificates = set(pool.map(lambda node: authority.issue_certificate(ca_dir, node), nodes))
    assert set(authority.list_issued_certificates(ca_dir)) == issued_certificates


@pytest.mark.parametrize("host", ["hq.example.com", "127.0.0.1", "::1", "офис.example"])
async def test_certificate_is_accepted_by_strict_https_client(ca_dir, host):
    authority.issue_certificate(ca_dir, "HQ", hosts=[host])
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(ca_dir / "HQ/node.crt", ca_dir / "HQ/node.key")
    client = ssl.create_default_context(cafile=ca_dir / "ca.crt")
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    async with open_socket_pair() as (client_socket, server_socket):
        client_stream = trio.SSLStream(client_socket, client, server_hostname=host)
        _, response = await run_concurrently(
            trio.SSLStream(server_socket, server, server_side=True).send_all(b"ok"), client_stream.receive_some()
        )
    assert response == b"ok"


def test_invalid_host_is_rejected(ca_dir):
    with pytest.raises(BadRequest, match="neither a host name"):
        authority.issue_certificate(ca_dir, "HQ", hosts=["a..b"])


async def test_ca_rotation_keeps_nodes_connected(ca_dir, hq, shop):
    old_ca = (ca_dir / "ca.crt").read_text()
    (ca_dir / "ca.crt").unlink()
    (ca_dir / "ca.key").unlink()
    authority.create_ca(ca_dir)
    with open(ca_dir / "ca.crt", "a") as file:
        file.write(old_ca)
    shutil.copy(ca_dir / "ca.crt", ca_dir / "SHOP1")
    shop_result, hq_result = await connect_pair(
        Credentials.load(ca_dir / "SHOP1", "SHOP1"), issue_credentials(ca_dir, "HQ")
    )
    assert hq_result.peer == shop.identity
    assert shop_result.peer.chain[-1] != old_ca


def test_issue_overwrites_corrupt_certificate_but_not_another_cas(ca_dir, hq, tmp_path):
    original_files = read_directory(ca_dir / "HQ")
    authority.create_ca(tmp_path / "other")
    with pytest.raises(Conflict, match="another CA"):
        authority.issue_certificate(tmp_path / "other", "HQ", ca_dir / "HQ")
    assert read_directory(ca_dir / "HQ") == original_files
    (ca_dir / "HQ/node.crt").write_text("invalid")
    assert issue_credentials(ca_dir, "HQ").identity.is_node("HQ")
