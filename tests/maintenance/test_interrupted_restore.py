"""A killed restore leaves the old or the new store intact, and `replaced-TIME/` is a separate copy or absent."""

import os
import shutil
import sys
from itertools import count
from pathlib import Path

import pytest

from qmgr.maintenance.backup import create_backup
from qmgr.maintenance.replaced import finish_restore
from qmgr.maintenance.restore import restore_store
from qmgr.maintenance.verify import verify_directory
from qmgr.store.files import DATA_FILE
from tests.harness.files import ONE_NODE

KILLED_STATUS = 9
FILE_OPERATIONS = {"open", "os.link", "os.rename", "os.remove", "os.mkdir", "os.rmdir"}


def restore_in_child(data_directory, backup_file, operation_limit):
    """Restore in a process that exits before file operation `operation_limit`. Returns whether it exited early."""
    child_pid = os.fork()
    if child_pid == 0:
        operation_numbers = count()

        def exit_at_limit(event, arguments):
            is_in_data = event in FILE_OPERATIONS and str(arguments[0]).startswith(str(data_directory))
            if is_in_data and next(operation_numbers) == operation_limit:
                os._exit(KILLED_STATUS)

        status = 1
        try:
            sys.addaudithook(exit_at_limit)
            restore_store("HQ", data_directory, backup_file)
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    assert status in (0, KILLED_STATUS)
    return status == KILLED_STATUS


def count_messages(directory):
    verification = verify_directory(directory)
    assert verification.findings == []
    return verification.messages


@pytest.mark.slow
def test_restore_killed_at_any_file_operation_leaves_intact_stores(network, tmp_path):
    (hq,) = network(ONE_NODE.replace("[nodes.HQ]", '[nodes.HQ]\nmax_bytes = "2MiB"')).start("HQ")
    hq.client.put("ORDERS", b"in the backup")
    backup_file = Path(create_backup("HQ", hq.data, tmp_path / "backups").path)
    hq.client.put("ORDERS", b"only in the journal")
    hq.kill()
    outcomes = set()
    for operation_limit in count():
        data_directory = shutil.copytree(hq.data, tmp_path / "data", ignore=shutil.ignore_patterns("*.sock"))
        was_killed = restore_in_child(data_directory, backup_file, operation_limit)
        for replaced_directory in data_directory.glob("replaced-*"):
            assert not (replaced_directory / DATA_FILE).samefile(data_directory / DATA_FILE)
            assert count_messages(replaced_directory) == 2
        # The next start or restore also calls `finish_restore`.
        finish_restore(data_directory)
        outcomes.add((count_messages(data_directory), *map(count_messages, data_directory.glob("replaced-*"))))
        assert list(data_directory.glob(".*")) == list(data_directory.glob("*.partial")) == []
        shutil.rmtree(data_directory)
        if not was_killed:
            break
    assert outcomes == {(2,), (1, 2)}
