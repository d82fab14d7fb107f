"""Runs the commands of docs/how-to/backup.md."""

import pytest

from tests.harness.pages import run_page

# This leaves a stopped node with one waiting message.
SETUP_SCRIPT = """
qmgr init
export QMGR_NODE=HQ
qmgr run 2> log & hq=$!
until qmgr put ORDERS tea 2> /dev/null; do sleep 0.1; done
kill $hq; wait $hq
"""


@pytest.mark.slow
def test_backup_page_commands_succeed(tmp_path):
    (output,) = run_page("docs/how-to/backup.md", tmp_path, before=SETUP_SCRIPT)
    assert output.count("1 message waiting") == 3
