"""The active instance's long tasks, each of which runs in a child process: `python -m qmgr.ha.tasks`.

The process reads one `Task` as a line of JSON, and exits when its input closes. It prints the reason for a failure.
"""

import os
import shutil
import sys
import threading
from contextlib import closing
from random import SystemRandom
from typing import Final, Literal

import msgspec

from qmgr.client.discovery import DEFAULT_TIMEOUT
from qmgr.client.local_connection import LocalConnection
from qmgr.client.sync import Client
from qmgr.errors import NoSpace, QmgrError
from qmgr.ha.database import NodeDatabase
from qmgr.ha.rows import DatabaseUnavailable, SnapshotPurpose
from qmgr.ha.settings import InstanceSettings
from qmgr.ha.snapshots import download_snapshot, require_intact_content, upload_snapshot
from qmgr.maintenance.salvage import SalvageResult, salvage_store
from qmgr.platform import fsutil
from qmgr.store.progress import ignore_progress

_SALVAGE_DIRECTORY: Final = "salvaging"
TaskName = Literal["snapshot", "salvage"]


class Task(msgspec.Struct):
    """The input of the process."""

    name: TaskName
    settings: InstanceSettings
    lease_token: int


def publish_snapshot(database: NodeDatabase, task: Task) -> None:
    """Make the store's last checkpoint the start of the log."""
    require_intact_content(task.settings.data_directory)
    node_row = database.read_node()
    snapshot_id = SystemRandom().getrandbits(62)
    snapshot = upload_snapshot(
        database, task.settings.data_directory, SnapshotPurpose.BASE, snapshot_id, ignore_progress
    )
    database.publish_snapshot(task.lease_token, snapshot, node_row.log_bytes if node_row else 0)


def salvage_diverged_stores(database: NodeDatabase, task: Task) -> list[SalvageResult]:
    """Give the node the undelivered messages of each store that a standby has uploaded, and delete the upload."""
    data_directory, results = task.settings.data_directory, []
    directory = data_directory / _SALVAGE_DIRECTORY
    for snapshot in database.list_snapshots(SnapshotPurpose.SALVAGE):
        shutil.rmtree(directory, ignore_errors=True)
        fsutil.ensure_directory(directory)
        download_snapshot(database, snapshot, directory, ignore_progress)
        with Client(LocalConnection(data_directory, database.node, DEFAULT_TIMEOUT), 0) as client:
            result = salvage_store(client, directory)
        shutil.rmtree(directory)
        if result.unplaced:
            raise NoSpace(f"Messages in the store of {snapshot.instance} were rejected: {result.findings[0].text}")
        result.source = snapshot.instance
        results.append(result)
        database.delete_snapshot(snapshot.id)
    return results


def _exit_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    task = msgspec.json.decode(sys.stdin.buffer.readline(), type=Task)
    threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    run_task = publish_snapshot if task.name == "snapshot" else salvage_diverged_stores
    try:
        with closing(task.settings.create_database()) as database:
            sys.stdout.buffer.write(msgspec.json.encode(run_task(database, task) or []))
    except (QmgrError, DatabaseUnavailable, OSError) as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
