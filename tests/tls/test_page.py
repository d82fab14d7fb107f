"""Runs the commands of the TLS page of the manual."""

import pytest

from tests.harness.pages import run_page


@pytest.mark.slow
def test_tls_page_commands_succeed(tmp_path):
    run_page("docs/how-to/tls.md", tmp_path, before="qmgr init; rm -r tls", after="qmgr tls issue --all")
    assert (tmp_path / "work" / "tls" / "SHOP1" / "ca.crt").read_text().count("BEGIN CERTIFICATE") == 2
