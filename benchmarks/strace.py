"""Builds strace commands that record a process's sync calls, or delay them to simulate a slow disk.

With `--seccomp-bpf`, only those calls stop the process, so its other system calls keep their speed.
"""

import os
import shutil
from pathlib import Path

from benchmarks.errors import BenchmarkError

SYNC_DELAY_SECONDS = 0.005
_SYNC_CALLS = "fsync,fdatasync,msync,syncfs"


def build_strace_command(*options: str) -> list[str]:
    """Return a command prefix that traces the sync calls. Raises `BenchmarkError` if strace is not installed."""
    if not shutil.which("strace"):
        raise BenchmarkError("strace is not installed.")
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-e", f"trace={_SYNC_CALLS}", "-e", "signal=none", *options]


def build_delay_command(log_file: Path | None = None) -> list[str]:
    """Return a command prefix that adds `SYNC_DELAY_SECONDS` to each sync call. It is a `workspaces.Wrapper`."""
    return build_strace_command(
        "-e", f"inject={_SYNC_CALLS}:delay_exit={round(SYNC_DELAY_SECONDS * 1e6)}", "-o", os.devnull
    )
