"""Runs the examples of docs/how-to/network-clients.md."""

import pytest

from tests.harness.pages import run_page

START_NODE = """
qmgr init
qmgr -n HQ run 2> HQ.log &
qmgr -n HQ status --wait 60
"""


@pytest.mark.slow
def test_network_clients_manual_examples_run(tmp_path):
    run_page("docs/how-to/network-clients.md", tmp_path, before=START_NODE)
