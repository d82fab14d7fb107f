"""Creates PostgreSQL servers for a benchmark."""

import tempfile
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.servers import find_free_port
from benchmarks.workspaces import Workspace
from qmgr.demo.postgres import TemporaryPostgres
from qmgr.errors import QmgrError


def start_postgres(workspace: Workspace, primary: TemporaryPostgres | None = None) -> TemporaryPostgres:
    """Start a server on the workspace's disk, as a replica of `primary` if that is given. The workspace stops it."""
    # Under root, PostgreSQL runs as another user, who may be unable to reach the workspace.
    is_same_disk = Path(tempfile.gettempdir()).stat().st_dev == workspace.directory.stat().st_dev
    try:
        server = TemporaryPostgres(find_free_port(), primary, None if is_same_disk else workspace.directory)
        workspace.stack.callback(server.close)
        return server.start()
    except QmgrError as error:
        raise BenchmarkError(str(error)) from None
