"""The `qmgr tls` commands."""

import json
import shutil

import click
import pytest
from click.testing import CliRunner
from cryptography import x509

from qmgr.cli.tls import tls
from qmgr.errors import UnknownNode
from qmgr.tls.credentials import Credentials

CONFIG = """
[nodes.HQ]
address = "hq.example.com:1414"
http = "[::1]:9414"
tls_dir = "elsewhere"
[nodes."Заказ"]
"""


@pytest.fixture
def run_tls(tmp_path):
    (tmp_path / "qmgr.toml").write_text(CONFIG, encoding="utf-8")
    root = click.Group(commands=[tls], params=[click.Option(["--config"], default=str(tmp_path / "qmgr.toml"))])

    def run_tls(*arguments, expected_exit_code=0):
        result = CliRunner().invoke(root, ["tls", *arguments], catch_exceptions=False)
        assert result.exit_code == expected_exit_code, result.output
        return result.stdout

    run_tls("init")
    return run_tls


def test_issue_revoke_and_list(run_tls, tmp_path):
    assert run_tls("list", "--json") == "[]\n"
    run_tls("issue", "--all")
    shop = Credentials.load(tmp_path / "tls/Заказ", "Заказ")
    run_tls("revoke", "Заказ")
    assert "revoked" in Credentials.load(tmp_path / "elsewhere", "HQ").get_rejection_reason(shop.identity)
    rows = json.loads(run_tls("list", "--json"))
    assert [(row["node"], row["status"]) for row in rows] == [("HQ", "valid"), ("Заказ", "revoked")]
    assert rows[1]["expires_at"] == shop.expires_at
    assert run_tls("list").splitlines()[2].split()[:2] == ["Заказ", "revoked"]


def test_certificate_contains_node_hosts(run_tls, tmp_path):
    run_tls("issue", "HQ", "--host", "console.example.com")
    certificate = x509.load_pem_x509_certificate((tmp_path / "elsewhere/node.crt").read_bytes())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [str(name.value) for name in names][1:] == ["hq.example.com", "::1", "console.example.com"]


def test_unknown_node_name_issues_no_certificate(run_tls):
    with pytest.raises(UnknownNode, match="Did you mean HQ"):
        run_tls("issue", "Заказ", "hq")
    run_tls("issue", expected_exit_code=2)
    run_tls("issue", "HQ", "--all", expected_exit_code=2)
    assert "no certificates" in run_tls("list")


def test_list_without_ca_shows_local_certificates(run_tls, tmp_path):
    run_tls("issue", "--all")
    rows_with_ca = json.loads(run_tls("list", "--json"))
    shutil.rmtree(tmp_path / "tls")
    assert json.loads(run_tls("list", "--json")) == rows_with_ca[:1]
