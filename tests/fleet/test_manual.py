"""Runs the examples of the fleet's how-to page."""

import pytest

from tests.harness.pages import run_page

SETUP_SCRIPT = """
qmgr init
for node in HQ SHOP1; do qmgr -n $node run 2>$node.log & done
export QMGR_NODE=HQ
qmgr --on SHOP1 status --wait 40 --timeout 40s
"""


@pytest.mark.slow
def test_documented_fleet_examples_run(tmp_path):
    commands_output, add_output = run_page("docs/how-to/fleet.md", tmp_path, before=SETUP_SCRIPT)
    assert "SHOP1 is running" in commands_output
    assert "Added SHOP301" in add_output
