"""Runs the examples of docs/how-to/client.md."""

import pytest

from tests.harness.pages import run_page

START_NODES = """
qmgr init
for node in HQ SHOP1; do
    qmgr -n $node run 2> $node.log &
    qmgr -n $node status --wait 60
done
"""


@pytest.mark.slow
def test_client_manual_examples_run(tmp_path):
    run_page("docs/how-to/client.md", tmp_path, before=START_NODES)


@pytest.mark.slow
def test_delay_manual_examples_run(tmp_path):
    run_page("docs/how-to/delay.md", tmp_path, before=START_NODES)


@pytest.mark.slow
def test_transaction_manual_examples_run(tmp_path):
    run_page("docs/how-to/transactions.md", tmp_path, before=START_NODES)
