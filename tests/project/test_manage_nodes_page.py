"""Run the procedures for adding, replacing, restoring and upgrading nodes."""

import pytest

from tests.harness.pages import run_page

#: The page's examples read every queue, so any remaining message is a duplicate.
FINAL_CHECKS = """
qmgr verify
qmgr -c ../new-pc/qmgr.toml verify
for queue in ORDERS erp DEAD; do qmgr get $queue && exit 1 || test $? = 4; done
for queue in till2 DEAD; do qmgr -c ../new-pc/qmgr.toml get $queue && exit 1 || test $? = 4; done
qmgr --on SHOP2 status --timeout 1m --json > shop.json
grep "$(date -u -d '365 days' +%Y)-" shop.json
"""


@pytest.mark.slow
def test_node_procedures_lose_and_duplicate_no_message(tmp_path):
    run_page("docs/how-to/manage-nodes.md", tmp_path, after=FINAL_CHECKS)
