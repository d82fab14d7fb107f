"""The mutual TLS handshake: peer identities, and the error that each end reports."""

import ssl
import time
import unicodedata
from datetime import UTC, datetime, timedelta

import pytest
import trio
import trustme

from qmgr.tls import authority
from qmgr.tls.credentials import Credentials
from qmgr.tls.errors import TlsHandshakeError, describe_tls_error
from tests.tls.loopback import (
    connect_pair,
    exchange_bind,
    issue_credentials,
    open_socket_pair,
    run_concurrently,
    write_trustme_files,
)

NOW = datetime.now(UTC)
DAY = timedelta(days=1)


def load_trustme_credentials(tmp_path, node, ca, *trusted_cas, **options):
    leaf = ca.issue_cert("host.example", common_name=node, **options)
    return Credentials.load(write_trustme_files(tmp_path / node, leaf, *trusted_cas), node)


@pytest.mark.parametrize("name", ["SHOP1", "Заказ", "Café_7", "магазин" * 7])
async def test_each_end_gets_peer_identity(ca_dir, hq, name):
    shop_result, hq_result = await connect_pair(issue_credentials(ca_dir, name), hq)
    assert shop_result.peer.is_node("HQ")
    assert hq_result.peer.is_node(name)
    assert hq_result.peer.is_node(unicodedata.normalize("NFD", name))
    assert not hq_result.peer.is_node("HQ")
    assert name in str(hq_result.peer)
    assert hq.get_rejection_reason(hq_result.peer) is None


async def test_dns_name_does_not_identify_node_that_has_node_uri(ca_dir, hq):
    _, hq_result = await connect_pair(issue_credentials(ca_dir, "SHOP1", hosts=["hq"]), hq)
    assert not hq_result.peer.is_node("HQ")
    assert not hq_result.peer.is_node("hq")


@pytest.mark.parametrize("untrusted_node_dials", [True, False])
async def test_both_ends_report_untrusted_ca(tmp_path, untrusted_node_dials):
    local_ca, other_ca = trustme.CA(), trustme.CA()
    credentials_pair = (
        load_trustme_credentials(tmp_path, "SHOP1", other_ca, local_ca, other_ca),
        load_trustme_credentials(tmp_path, "HQ", local_ca, local_ca),
    )
    untrusted_result, hq_result = (
        await connect_pair(*credentials_pair)
        if untrusted_node_dials
        else reversed(await connect_pair(*reversed(credentials_pair)))
    )
    assert "refused this node's certificate: it is from another CA" in untrusted_result.error_text
    assert "other side's certificate is from another CA" in hq_result.error_text


async def test_nodes_of_different_networks_both_report_untrusted_ca(tmp_path, hq):
    authority.create_ca(tmp_path / "other")
    for result in await connect_pair(issue_credentials(tmp_path / "other", "SHOP1"), hq):
        assert "another CA" in result.error_text


@pytest.mark.parametrize("invalid_end_dials", [True, False])
@pytest.mark.parametrize(
    ("not_before", "expected_text"), [(NOW - 3 * DAY, "has expired"), (NOW + DAY, "not yet valid")]
)
async def test_both_ends_report_certificate_outside_validity_period(
    tmp_path, not_before, expected_text, invalid_end_dials
):
    ca = trustme.CA()
    invalid_credentials = load_trustme_credentials(
        tmp_path, "SHOP1", ca, ca, not_before=not_before, not_after=not_before + DAY
    )
    credentials_pair = invalid_credentials, load_trustme_credentials(tmp_path, "HQ", ca, ca)
    invalid_result, valid_result = (
        await connect_pair(*credentials_pair)
        if invalid_end_dials
        else reversed(await connect_pair(*reversed(credentials_pair)))
    )
    assert expected_text in invalid_result.error_text and "this node's certificate" in invalid_result.error_text
    assert expected_text in valid_result.error_text and "other side's certificate" in valid_result.error_text


@pytest.mark.parametrize(
    ("version", "expected_text"), [(ssl.TLSVersion.TLSv1_3, "no certificate"), (ssl.TLSVersion.TLSv1_2, "TLS 1.3")]
)
async def test_generic_tls_client_receives_rejection_reason(ca_dir, hq, version, expected_text):
    context = ssl.create_default_context(cafile=ca_dir / "ca.crt")
    context.check_hostname = False
    context.maximum_version = version

    async def read_client_error(socket):
        async with socket:
            with pytest.raises(trio.BrokenResourceError) as exc_info:
                await trio.SSLStream(socket, context).receive_some()
        return describe_tls_error(exc_info.value.__cause__)

    async with open_socket_pair() as (client_socket, server_socket):
        client_error_text, hq_result = await run_concurrently(
            read_client_error(client_socket), exchange_bind(hq.accept(server_socket))
        )
    assert expected_text in client_error_text
    assert expected_text in hq_result.error_text


@pytest.mark.parametrize("is_dialer", [True, False])
@pytest.mark.parametrize("data", [b"", b"\0\0\0\x20" + bytes(32), b"GET / HTTP/1.1\r\n\r\n", b"SSH-2.0-x\r\n"])
async def test_non_tls_peer_is_reported(hq, data, is_dialer):
    async with open_socket_pair() as (client_socket, server_socket):
        await server_socket.send_all(data)
        await server_socket.send_eof()
        with pytest.raises(TlsHandshakeError, match="does not use TLS"):
            await (hq.connect(client_socket, "SHOP1") if is_dialer else hq.accept(client_socket))
        assert client_socket.socket.fileno() == -1


async def test_oversized_client_hello_is_rejected_at_header(hq, autojump_clock):
    async with open_socket_pair() as (client_socket, server_socket):
        await client_socket.send_all(b"\x16\x03\x01\x00\x04\x01\xff\xff\xff")
        with pytest.raises(TlsHandshakeError, match="excessive message size"):
            await hq.accept(server_socket)


async def test_handshake_timeout_closes_socket(hq, autojump_clock):
    async with open_socket_pair() as (client_socket, server_socket):
        with trio.move_on_after(10):
            await hq.accept(server_socket)
        assert await client_socket.receive_some() == b""


async def test_external_ca_with_intermediates_and_rsa_keys_is_supported(tmp_path):
    root = trustme.CA(key_type=trustme.KeyType.RSA)
    issuing_ca = root.create_child_ca()
    common_name_credentials = load_trustme_credentials(
        tmp_path, "Заказ", issuing_ca, root, key_type=trustme.KeyType.RSA
    )
    dns_name_credentials = Credentials.load(
        write_trustme_files(tmp_path / "HQ", issuing_ca.issue_cert("hq"), issuing_ca), "HQ"
    )
    shop_result, hq_result = await connect_pair(common_name_credentials, dns_name_credentials)
    assert shop_result.peer.is_node("HQ")
    assert hq_result.peer.is_node("Заказ")


def test_dns_name_supports_any_script_but_not_wildcards(tmp_path):
    ca = trustme.CA()
    identity = Credentials.load(write_trustme_files(tmp_path, ca.issue_cert("заказ", "*.shops"), ca), "Заказ").identity
    assert not identity.is_node("one.shops")
    assert not identity.is_node("x" * 100)


async def test_certificates_of_two_trusted_cas_interoperate(tmp_path):
    old_ca, new_ca = trustme.CA(), trustme.CA()
    shop_result, hq_result = await connect_pair(
        load_trustme_credentials(tmp_path, "SHOP1", old_ca, old_ca, new_ca),
        load_trustme_credentials(tmp_path, "HQ", new_ca, old_ca, new_ca),
    )
    assert shop_result.peer.is_node("HQ") and hq_result.peer.is_node("SHOP1")


async def test_certificate_that_expires_after_handshake_is_rejected(hq, shop, monkeypatch):
    _, hq_result = await connect_pair(shop, hq)
    monkeypatch.setattr(time, "time", lambda: shop.expires_at + 1)
    assert hq.get_rejection_reason(hq_result.peer).endswith("qmgr tls issue SHOP1")
    assert "expired on" in hq.get_rejection_reason(hq_result.peer)
