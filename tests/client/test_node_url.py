"""The URL, token and CA file with which the client connects over the network. No test here opens a connection."""

import subprocess
import sys

import pytest

import qmgr
from qmgr.client.node_url import parse_node_url


@pytest.mark.parametrize(
    ("url", "addresses", "is_tls"),
    [
        ("qmgr://hq", ["hq:5672"], False),
        ("QMGRS://hq/", ["hq:5671"], True),
        ("qmgrs://hq-a:1, hq-b,10.0.0.1:2", ["hq-a:1", "hq-b:5671", "10.0.0.1:2"], True),
        ("qmgr://[::1],[fe80::1]:7", ["[::1]:5672", "[fe80::1]:7"], False),
    ],
)
def test_url_gives_addresses_in_order(url, addresses, is_tls):
    node_url = parse_node_url(url)
    assert (list(map(str, node_url.addresses)), node_url.is_tls) == (addresses, is_tls)


@pytest.mark.parametrize(
    "url",
    [
        *("qmgr://", "qmgr://hq,", "qmgr://hq:0", "qmgr://hq:port", "qmgr://::1", "qmgr://hq/vhost"),
        *("amqp://user:secret@hq", "qmgrs://user:secret@hq", "qmgrs://hq?token=secret"),
    ],
)
def test_invalid_url_is_rejected_without_quoting_a_secret(url):
    with pytest.raises(qmgr.BadRequest, match="Invalid URL") as error:
        parse_node_url(url)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("config", "options", "error_type", "text"),
    [
        ("qmgr://hq", {}, qmgr.Unauthorized, "QMGR_TOKEN"),
        ("qmgr://hq", {"token": "x" * 2000}, qmgr.Unauthorized, "Invalid token"),
        ("qmgr://hq", {"token": b"x"}, qmgr.BadRequest, "not bytes"),
        ("qmgr://hq", {"token": "x", "ca_file": "ca.crt"}, qmgr.BadRequest, "Write qmgrs://"),
        ("qmgrs://hq", {"token": "x", "ca_file": "missing.crt"}, qmgr.ConfigError, "No such file"),
        ("qmgrs://hq", {"token": "x", "ca_file": __file__}, qmgr.ConfigError, "no PEM certificate"),
        ("qmgr.toml", {"token": "x"}, qmgr.BadRequest, "only to a qmgr:// or qmgrs:// URL"),
    ],
)
def test_invalid_options_are_rejected_before_connecting(monkeypatch, config, options, error_type, text):
    monkeypatch.delenv("QMGR_TOKEN", raising=False)
    with pytest.raises(error_type, match=text):
        qmgr.connect_async(config, **options)


@pytest.mark.slow
def test_importing_qmgr_does_not_import_tls():
    subprocess.run([sys.executable, "-c", "import qmgr, sys; assert 'ssl' not in sys.modules"], check=True, timeout=60)
