"""The temporary directory of a soak, which is kept if the soak fails."""

import os
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import click


@contextmanager
def create_run_directory(seed):
    """Prepare this process for a soak, and yield its directory. An `AssertionError` becomes the command's error."""
    # Otherwise each of hundreds of restarts would recompile the package.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Handle SIGTERM as KeyboardInterrupt, so that the cleanup also kills the daemons.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    directory = Path(tempfile.mkdtemp(prefix="qmgr-soak-"))
    print(f"Seed {seed}, in {directory}", flush=True)
    try:
        yield directory
    except AssertionError as error:
        raise click.ClickException(f"{error}. The logs and stores are in {directory}") from None
    shutil.rmtree(directory)
